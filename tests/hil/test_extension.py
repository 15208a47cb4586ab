"""A modality, a metric with a limit and a stage driver each take a module and two more lines."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hil
import hil_scenarios

LASER_MODULE = """
from dataclasses import dataclass

import numpy as np
from matplotlib.figure import Figure

from hil.metrics.registry import CheckSpec, Metric, register_metrics
from hil.reports.run_report import register_figures
from hil_controllers.aiming import CommandTimes
from hil_controllers.beam_hold import BeamHoldReason
from hil_drivers.devices.base import Driver
from hil_scenarios.modalities.base import Modality


@dataclass(slots=True)
class LaserState:
    time_ns: int
    sequence: int
    focus_mm: np.ndarray
    beam_on: bool


class LaserDriver(Driver):
    update_period_ns = 10_000_000

    def __init__(self):
        self.states = [LaserState(0, -1, np.zeros(3), False)]
        self.command_count = 0

    def acts_at(self, now_ns):
        return now_ns

    def send(self, now_ns, command):
        self.states.append(LaserState(now_ns, self.command_count, *command))
        self.command_count += 1
        return self.command_count - 1

    def poll(self, now_ns):
        states, self.states = self.states, []
        return states


class LaserDelivery:
    is_finished = False

    def compute_command_times(self, now_ns):
        return CommandTimes(*[now_ns + 5_000_000] * 3)

    def set_home_position(self, home_mm): ...

    def update_aperture(self, now_ns, forecaster): ...

    def compute_command(self, now_ns, aim, readback):
        return aim, BeamHoldReason.NONE

    def build_beam_off_command(self):
        return np.zeros(3), False


class LaserModality(Modality):
    DRIVER = LaserDriver

    def __init__(self, scenario, source, connector):
        self.device = connector.connect_component("device", scenario.device)
        self.delivery = LaserDelivery()

    def create_record_groups(self, end_ns):
        return {"laser": {"wavelength_nm": 980}}


WAVELENGTH = Metric("wavelength_nm", "nm", "Wavelength", CheckSpec("colour", 900))


@register_metrics(WAVELENGTH, modality="laser")
def get_laser_metrics(record):
    return record.groups["laser"]


@register_figures("laser")
def plot_laser(inputs):
    yield "Laser spot", "An empty figure.", Figure()
"""
METRIC_MODULE = """
from hil.metrics.registry import CheckSpec, Metric, register_metrics


@register_metrics(Metric("switches", "", "Beam switches", CheckSpec("switches", "limits.switches")))
def count_switches(record):
    return {"switches": int((record.device.beam_on[1:] != record.device.beam_on[:-1]).sum())}
"""
STAGE_MODULE = """
from hil_drivers.devices.stage.streamed import MockStage
from hil_scenarios.config.components import StageOptions
from hil_simulators.devices.stage import StepperStage


class ToyStageFactory:
    Options = StageOptions

    @staticmethod
    def connect_driver(options, connector):
        return MockStage(StepperStage(StepperStage.Options()))
"""
# The file, the text after which a line is inserted, and that line.
INSERTIONS = [
    (
        "hil_scenarios/config/components.py",
        'MlcModality",\n',
        '"laser": "hil.laser:LaserModality",',
    ),
    ("hil/metrics/registry.py", '"hil.metrics.hifu": [],\n', '"hil.laser": [],'),
    ("hil/metrics/registry.py", '"hil.metrics.hifu": [],\n', '"hil.metrics.switches": [],'),
    ("hil_scenarios/config/limits.py", 'its check needs."""\n', "switches: int | None = None"),
    (
        "hil_scenarios/config/components.py",
        'MockStageFactory",\n',
        '"toy": "hil_scenarios.toy:ToyStageFactory",',
    ),
]
SCRIPT = """
import json, hil, hil.laser
quick = {"duration_s": 1, "learning.duration_s": 3}
hil.run("liver-hifu", quick | {"device.kind": hil.laser.LaserDriver}, out="laser")
hil.run("liver-hifu", quick | {"stage.kind": "toy", "limits.switches": 1}, out="stage")
print(json.dumps(hil.load("laser").compute_metrics()))
"""


@pytest.fixture(scope="module")
def extended_runs(tmp_path_factory):
    """Run a copy of hil with the three extensions. Return its directory and rescored metrics."""
    root = tmp_path_factory.mktemp("extended")
    for package in (hil, hil_scenarios):
        shutil.copytree(Path(package.__file__).parent, root / package.__name__)
    (root / "hil/laser.py").write_text(LASER_MODULE)
    (root / "hil/metrics/switches.py").write_text(METRIC_MODULE)
    (root / "hil_scenarios/toy.py").write_text(STAGE_MODULE)
    for name, anchor, line in INSERTIONS:
        text = (root / name).read_text(encoding="utf-8")
        assert text.count(anchor) == 1
        (root / name).write_text(text.replace(anchor, f"{anchor}    {line}\n"), encoding="utf-8")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(root), *sys.path])}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=root, env=environment)
    return root, json.loads(output)


def read_checks(directory):
    summary = json.loads((directory / "summary.json").read_text())
    return {check["name"]: (check["value"], check["status"]) for check in summary["checks"]}


def test_third_modality_is_run_scored_saved_and_reported(extended_runs):
    root, rescored = extended_runs
    checks = read_checks(root / "laser")
    assert checks["colour"] == (rescored["wavelength_nm"], "fail") == (980, "fail")
    assert 0 < checks["error"][0] == rescored["error_mm_rms"] < 1
    assert "Laser spot" in (root / "laser/report.html").read_text()


def test_new_metric_is_checked_against_its_limit(extended_runs):
    assert read_checks(extended_runs[0] / "stage")["switches"] == (2, "fail")


def test_new_stage_kind_moves_the_phantom(extended_runs):
    checks = read_checks(extended_runs[0] / "stage")
    assert checks["stage"][1] == checks["stage_coverage"][1] == "pass"
    assert "colour" not in checks
