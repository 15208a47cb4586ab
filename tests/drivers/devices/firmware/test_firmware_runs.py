"""The Arduino sketch on simavr in runs of `bench-phantom`, and with a host that is killed."""

import re
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np

import hil
from hil_drivers.core.clock import MS
from hil_simulators.emulators.process import EmulatorProcess
from hil_simulators.patient.deformation import TARGET_MM
from simulated_uno import INSTANT_BAUD, SimulatedUno, UnoLink

STEPS_PER_MM = 200  # as in config.h
HIFU_CLIENT = Path(__file__).parents[2] / "links/hifu_client.py"


def wait_for_gate(gate, description):
    """Wait until the newest event of the process `gate` has `description`, and return its time."""
    deadline_s = time.monotonic() + 60
    while not (events := [e for e in gate.events[-1:] if e.description == description]):
        assert time.monotonic() < deadline_s
        time.sleep(0.005)
    return events[0].time_ns


def test_tutorial_scenario_passes_on_patient_trace(
    stage_build, data_directory, pytestconfig, tmp_path, monkeypatch, get_failed_checks
):
    page = (pytestconfig.rootpath / "docs/bench.md").read_text(encoding="utf-8")
    scenario_path = tmp_path / "patient.yaml"
    scenario_path.write_text(re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)[0])
    (tmp_path / "patient.txt").symlink_to(data_directory / "traces/tumour/liver-1.txt")
    uno = SimulatedUno(stage_build, drift_ppm=3000)
    monkeypatch.setattr("hil_scenarios.devices.connector.MemoryLink", lambda *_: UnoLink(uno))
    with hil.ClosedLoop(scenario_path, {"stage.port": None, "duration_s": 8}) as loop:
        loop.run_until(np.inf)
    assert get_failed_checks(loop.result) == set()
    record = loop.recorded_run.record
    is_known = np.isfinite(record.target_mm).all(axis=1)
    true_mm = uno.count_steps(record.target_ns + loop.connector.clock.epoch_ns) / STEPS_PER_MM
    errors_mm = np.linalg.norm(record.target_mm - TARGET_MM - true_mm, axis=1)[is_known]
    assert (is_known.mean() > 0.99, np.ptp(true_mm, axis=0).min() > 0.5) == (True, True)
    assert errors_mm.max() < 0.05


def test_bench_phantom_runs_on_pty(stage_build):
    """The verdict depends on the machine's load, so it is left to benchmarks/firmware.py."""
    with EmulatorProcess(partial(SimulatedUno, stage_build), INSTANT_BAUD) as stage:
        overrides = {
            "stage": {"kind": "hil", "port": stage.port},
            "estimator.kind": "truth",
            "learning": {"duration_s": 2, "budget_ms": 100},
            "duration_s": 0.5,
        }
        with hil.ClosedLoop("bench-phantom", overrides) as loop:
            loop.run_until(np.inf)
    record, origins = loop.recorded_run.record, loop.result.origins
    assert (origins["stage"], origins["clock"]) == ("real", "real")
    assert np.ptp(record.commanded_mm[:, 2]) > 5
    assert np.nanmedian(np.linalg.norm(record.target_mm - record.commanded_mm, axis=1)) < 0.5


def test_gate_pin_drops_within_250_ms_of_killing_host(gate_build):
    """The edge is timed on the chip's clock, so a late simulation does not delay it."""
    with EmulatorProcess(partial(SimulatedUno, gate_build), INSTANT_BAUD) as gate:
        with subprocess.Popen([sys.executable, HIFU_CLIENT, gate.port]) as host:
            try:
                wait_for_gate(gate, "beam on")
            finally:
                host.kill()
                killed_ns = time.monotonic_ns()
        time.sleep(0.4)
        assert wait_for_gate(gate, "beam off") - killed_ns < 250 * MS
