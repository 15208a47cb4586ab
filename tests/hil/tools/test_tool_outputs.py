"""What `hil track`, `predict`, `stage` and `response` may and may not state in their results."""

import json
from pathlib import Path

import numpy as np
import pytest

import hil
from hil.cli.app import main

PATIENT = "Doe_Jane"
PLUGINS = """
import numpy as np
import hil

class StaticEstimator:
    confidence, offset = 1, 0

    def learn(self, frames, prescription):
        self.points_px = prescription.points_px + self.offset

    def update(self, frame):
        state = np.zeros(3), self.points_px, self.confidence, np.zeros(1), None
        return hil.Estimate(frame.acquired_ns, frame.geometry, *state)

class UnconfidentEstimator(StaticEstimator):
    confidence = 0

class NanEstimator(StaticEstimator):
    offset = np.nan

class HoldPredictor:
    def observe(self, estimate):
        self.position_mm = estimate.position_mm

    def at(self, time_ns):
        return hil.Forecast(time_ns, self.position_mm)

class NanPredictor(HoldPredictor):
    def at(self, time_ns):
        return hil.Forecast(time_ns, np.full(3, np.nan))

class FailingPredictor(HoldPredictor):
    def observe(self, estimate):
        raise hil.InputError(f"Cannot read the weights beside {__file__}.")
"""


@pytest.fixture(autouse=True)
def _create_patient_directory(tmp_path, monkeypatch, make_sheet):
    """Change to a directory that holds `PATIENT`, with plug-ins, a cine and a trace in it."""
    monkeypatch.chdir(tmp_path)
    (directory := tmp_path / PATIENT).mkdir()
    (directory / "plugins.py").write_text(PLUGINS)
    make_sheet(duration_s=11).save_cine(directory / "cine.npz")
    samples = (f"{i / 10},{np.sin(i / 7)}" for i in range(100))
    (directory / "trace.csv").write_text("\n".join(["time_s,z_mm", *samples]))


def run_command(line):
    """Run `line`, in which @ stands for the patient's directory, and return the exit code."""
    return main(f"{line} --out @/out".replace("@", PATIENT).split())


def read_summary():
    return json.loads(Path(PATIENT, "out/summary.json").read_text())


def read_shareable_text():
    """Return the content of summary.json and, if there is one, of report.html."""
    paths = (Path(PATIENT, "out", name) for name in ("summary.json", "report.html"))
    return "".join(path.read_text(encoding="utf-8") for path in paths if path.exists())


@pytest.mark.parametrize(
    ("line", "expected_text"),
    [
        (
            "track @/cine.npz --point 30,20 --estimator @/plugins.py:StaticEstimator",
            "plugins.py:StaticEstimator",
        ),
        (
            "predict @/trace.csv --horizon-ms 200 --settle-s 1 "
            "--predictor @/plugins.py:HoldPredictor",
            "plugins.py:HoldPredictor",
        ),
        ("stage play @/trace.csv --duration-s 1", "trace.csv"),
    ],
)
def test_summary_and_report_omit_directory_names(line, expected_text):
    assert run_command(line) == 0
    assert expected_text in read_shareable_text()
    assert PATIENT not in read_shareable_text()


def test_response_omits_directory_names_from_plugin_kind_and_error_text():
    overrides = {
        "scanner.matrix": [32, 32],
        "learning.duration_s": 4,
        "estimator.kind": "truth",
        "predictor.kind": f"{PATIENT}/plugins.py:FailingPredictor",
    }
    hil.response("liver-hifu", overrides, frequencies_hz=[0.5], out=f"{PATIENT}/out")
    assert "plugins.py:FailingPredictor" in read_shareable_text()
    assert "aborted" in read_summary()["steps_unscored"]
    assert PATIENT not in read_shareable_text()


@pytest.mark.parametrize("estimator", ["UnconfidentEstimator", "NanEstimator"])
def test_track_exits_with_1_when_no_frame_has_a_valid_position(estimator, capsys):
    assert run_command(f"track @/cine.npz --point 30,20 --estimator @/plugins.py:{estimator}") == 1
    assert "Tracking failed" in capsys.readouterr().out
    assert read_summary()["metrics"]["frames_rejected"] == 55


def test_track_states_when_all_frames_are_learning_frames(capsys):
    estimator = "--estimator @/plugins.py:StaticEstimator"
    assert run_command(f"track @/cine.npz --point 30,20 --learning-s 20 {estimator}") == 0
    assert "in hindsight" in capsys.readouterr().out


def test_predict_refuses_nan_forecasts_on_a_trace_too_short_to_score():
    predictor = "--predictor @/plugins.py:NanPredictor"
    assert run_command(f"predict @/trace.csv --horizon-ms 200 {predictor}") == 2
    assert read_summary()["status"] == "aborted"
