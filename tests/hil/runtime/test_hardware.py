"""Tests of whole runs with serial devices, a motion stage, injected faults and the wall clock."""

import json
import runpy
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import hil
from hil.cli.app import main
from hil_simulators.patient.deformation import TARGET_MM

HIL_COMMAND = [sys.executable, "-c", "import sys, hil.cli.app; sys.exit(hil.cli.app.main())"]
SHORT_RUN = {"learning": {"duration_s": 2.5, "budget_ms": 300}, "duration_s": 1}
FAULT_BENCHMARK = runpy.run_path(Path(__file__).parents[3] / "benchmarks/faults.py")


@pytest.mark.parametrize(("scenario", "kind"), [("liver-hifu", "hifu"), ("liver-mlc", "mlc")])
def test_serial_device_matches_error_of_its_mock(run_scenario, scenario, kind):
    mock, serial = (
        run_scenario(scenario, device__kind=f"{variant}-{kind}") for variant in ("mock", "serial")
    )
    assert serial.metrics["error_mm_rms"] == pytest.approx(mock.metrics["error_mm_rms"], abs=0.05)
    wire_ms, delay_ms = {"hifu": (2, 10), "mlc": (5, 30)}[kind]
    assert (
        serial.metrics["end_to_end_ms_p50"] > serial.metrics["latency_ms_p50"] + wire_ms + delay_ms
    )
    assert (mock.origins["device"], serial.origins["device"]) == ("simulated", "emulated")


def test_ground_truth_equals_true_stage_position():
    with hil.ClosedLoop("bench-phantom", {"duration_s": 10}) as loop:
        loop.run_until(np.inf)
    record, connector = loop.recorded_run.record, loop.connector
    is_in_treatment = (record.target_ns > record.treatment_ns[0]) & (record.target_ns < 20.7e9)
    true_mm = connector.emulators["stage"].get_true_positions_mm(
        connector.clock.epoch_ns + record.target_ns[is_in_treatment]
    )
    assert record.target_mm[is_in_treatment] - TARGET_MM == pytest.approx(
        true_mm[:, ::-1], abs=0.02
    )


def test_stopped_stage_fails_stage_check(run_scenario, get_failed_checks):
    reset = {"kind": "device-reset", "link": "stage", "at_s": 12}
    result = run_scenario("bench-phantom", stage__kind="hil", faults=[reset])
    assert result.metrics["error_mm_rms"] < 0.5
    assert get_failed_checks(result) == {"stage"}


@pytest.mark.parametrize("delay_ms", [10, 47])
def test_latency_test_recovers_device_delay(run_scenario, get_failed_checks, delay_ms):
    result = run_scenario("latency-test", duration_s=91, device__delay_ms=delay_ms)
    metrics, expected_ms = result.metrics, 50 + 10.75 + 5 + delay_ms + 0.5
    assert not get_failed_checks(result)
    assert metrics["measured_end_to_end_ms"] == pytest.approx(expected_ms, abs=2)
    assert metrics["effective_lag_ms_ci95"] < 2
    for switch in ("on", "off"):
        tolerance_ms = metrics[f"beam_{switch}_delay_ms_ci95"]
        assert metrics[f"beam_{switch}_delay_ms"] == pytest.approx(
            expected_ms + 50, abs=tolerance_ms
        )


def test_phase_lag_of_surrounding_organs_does_not_bias_system_lag(run_scenario):
    """The image features of subject 1 lie on one side of the target."""
    result = run_scenario("latency-test", duration_s=41, anatomy__subject=1)
    assert result.metrics["lag_mismatch_ms"] < 2


@pytest.mark.parametrize(
    ("fault", "counter", "frame_count", "hold_reason"),
    [
        ({"kind": "lost-frames"}, "frames_lost", 10, "stale"),
        ({"kind": "repeated-frames"}, "frames_repeated", 10, "stale"),
        ({"kind": "stalled-processor"}, "frames_dropped", 9, "stale"),
        ({"kind": "late-frames", "by_ms": 950}, "frames_dropped", 9, "stale"),
        *[
            ({"kind": "corrupt-frames", "how": corruption}, "frames_rejected", 10, "incoherent")
            for corruption in ("noise", "spike")
        ],
    ],
)
def test_one_second_of_faulty_frames_holds_the_beam(
    run_scenario, fault, counter, frame_count, hold_reason
):
    metrics = run_scenario(faults=[fault | {"at_s": 13.05}]).metrics
    assert frame_count <= metrics[counter] <= frame_count + 2 * (hold_reason == "incoherent")
    assert 0.7 < metrics[f"held_{hold_reason}_s"] < 1.8
    assert metrics["duty_cycle"] > 0.7


def test_link_outage_does_not_count_as_beam_on(run_scenario):
    outage = {"kind": "missing-bytes", "at_s": 13, "duration_s": 2, "share": 1}
    metrics = run_scenario(device__kind="serial-hifu", faults=[outage]).metrics
    assert metrics["link_watchdog_trips"] == 1
    assert metrics["duty_cycle"] == pytest.approx(1 - 2 / 8, abs=0.025)


@pytest.mark.parametrize("kind", ["mock-mlc", "serial-mlc"])
def test_stuck_leaf_holds_the_beam(run_scenario, kind):
    metrics = run_scenario(
        "liver-mlc", device__kind=kind, faults=[{"kind": "stuck-leaf", "at_s": 0}]
    ).metrics
    assert metrics["held_leaves_s"] > 7.5


@pytest.mark.parametrize("device", FAULT_BENCHMARK["DEVICES"].values())
def test_random_faults_turn_beam_off_within_250_ms(device):
    results = [FAULT_BENCHMARK["run_with_faults"](seed, device) for seed in (606, 627, 666)]
    assert max(max(frame_ms, reply_ms) for _, frame_ms, reply_ms, _ in results) <= 250
    assert sum(on_ms for *_, on_ms in results) > 3000


def make_link_outage(at_s, direction):
    """Return a fault that drops every byte sent in `direction` from `at_s`."""
    return {"kind": "missing-bytes", "at_s": at_s, "share": 1, "direction": direction}


@pytest.mark.parametrize(
    "device", [*FAULT_BENCHMARK["DEVICES"].values(), {"kind": "serial-mlc", "preset": "agility"}]
)
@pytest.mark.parametrize(
    "faults",
    [
        [{"kind": "lost-frames", "at_s": 5.55}, make_link_outage(5.64, "to_device")],
        [{"kind": "lost-frames", "at_s": 5.55}, make_link_outage(5.72, "to_device")],
        [make_link_outage(5.5, "from_device"), make_link_outage(5.57, "to_device")],
    ],
)
def test_link_outage_just_before_a_hold_turns_beam_off_within_250_ms(device, faults):
    _, *ages_ms, _ = FAULT_BENCHMARK["run_with_faults"](0, device, faults)
    assert 100 < max(ages_ms) <= 250


def test_unplugged_device_aborts_run_without_traceback(tmp_path, capsys):
    settings = ["device.kind=serial-hifu", "faults=[{kind: unplug, at_s: 13}]"]
    arguments = [argument for setting in settings for argument in ("--set", setting)]
    assert main(["run", "bench-phantom", *arguments, "--out", str(tmp_path)]) == 3
    assert "unplugged" in (stderr := capsys.readouterr().err)
    assert "Traceback" not in stderr
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["verdict"], summary["metrics"]["simulated_s"]) == ("aborted", 13)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": {"kind": "serial-mlc", "baud": 115200}}, "Use 460800 baud"),
        ({"device": {"kind": "serial-hifu", "port": "no-such-port"}}, "no-such-port"),
        ({"device": {"kind": "serial-hifu", "port": "p", "delay_ms": 5}}, "describes the emulator"),
        ({"faults": [{"kind": "unplug", "at_s": 1}]}, "needs a serial link"),
        ({"faults": [{"kind": "stuck-leaf", "at_s": 1}]}, "needs a built-in MLC"),
        ({"stage": {"kind": "grbl", "directions": "SI"}}, "give 3 letter"),
        ({"stage": {"kind": "grbl", "emulator": {"blank": True}}}, r"\$11"),
    ],
)
def test_invalid_hardware_settings_are_rejected_before_the_run(tmp_path, settings, message):
    with pytest.raises(hil.InputError, match=message):
        hil.run("liver-hifu", settings, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_realtime_run_follows_the_wall_clock(tmp_path):
    status_lines, start_s = [], time.monotonic()
    settings = SHORT_RUN | {"device.kind": "serial-hifu", "duration_s": 2}
    result = hil.run(
        "bench-phantom", settings, realtime=True, out=tmp_path, status=status_lines.append
    )
    assert time.monotonic() - start_s > result.metrics["simulated_s"] > 4.8
    assert result.origins | {"stage": "emulated", "clock": "real"} == result.origins
    assert result.metrics["latency_ms_p50"] >= 65
    assert result.metrics["lateness_ms_p50"] >= 0
    assert "lateness" in {check.name for check in result.checks}
    assert "beam off (learning)" in status_lines[0]


def restore_default_sigint():
    """Restore the default action of SIGINT, which a shell's background jobs ignore."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@contextmanager
def start_hil(*arguments):
    """Yield a `hil` subprocess with a pipe on its stdout, and kill it on exit."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    command = [*HIL_COMMAND, *arguments]
    with subprocess.Popen(command, preexec_fn=restore_default_sigint, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition):
    deadline_s = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.01)


@pytest.fixture(scope="module")
def hifu_emulator():
    """Yield the port of a `hil emulate hifu` process, and a list that receives its event lines."""
    events = []

    def read_events(process):
        for line in process.stdout:
            events.append(line)

    with ThreadPoolExecutor() as pool, start_hil("emulate", "hifu") as process:
        port = process.stdout.readline().split()[-1]
        reader = pool.submit(read_events, process)
        yield port, events
        process.terminate()
        reader.result()


@pytest.mark.parametrize(
    ("signal_number", "expected_event"),
    [(signal.SIGINT, "beam off"), (signal.SIGKILL, "watchdog tripped")],
)
def test_interrupted_or_killed_run_leaves_beam_off(
    hifu_emulator, tmp_path, read_csv_rows, signal_number, expected_event
):
    port, events = hifu_emulator
    events.clear()
    settings = [f"device={{kind: serial-hifu, port: {port}}}", f"learning={SHORT_RUN['learning']}"]
    flags = [f"--set={setting}" for setting in settings]
    with start_hil("run", "liver-hifu", *flags, f"--out={tmp_path}") as runner:
        wait_until(lambda: any("beam on" in event for event in events))
        del events[: ["beam on" in event for event in events].index(True)]
        time.sleep(0.4)
        runner.send_signal(signal_number)
        assert runner.wait(120) == (3 if signal_number == signal.SIGINT else -signal_number)
    time.sleep(0.3)  # longer than the watchdog's timeout
    wait_until(lambda: any(expected_event in event for event in events))
    wait_until(lambda: "beam off" in events[-1])
    assert json.loads((tmp_path / "summary.json").read_text())["verdict"] == "aborted"
    assert np.isfinite(float(read_csv_rows(tmp_path / "frames.csv")[0]["z_mm"]))


@pytest.mark.parametrize("corruption", ["nan", "blank"])
def test_corrupt_learning_frames_are_excluded(run_scenario, get_failed_checks, corruption):
    assert not get_failed_checks(
        run_scenario(faults=[{"kind": "corrupt-frames", "at_s": 5, "how": corruption}])
    )
