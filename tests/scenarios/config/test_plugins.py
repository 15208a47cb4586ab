"""Tests of user plug-ins, with the examples of docs/plugins.md."""

import json
import math
import re
from pathlib import Path

import h5py
import numpy as np
import pytest

import hil
from hil.cli.app import main

PAGE = (Path(__file__).parents[3] / "docs/plugins.md").read_text(encoding="utf-8")
EXAMPLES = dict(re.findall(r"```python\n# (\w+\.py)\n(.*?)```", PAGE, re.DOTALL))


@pytest.fixture(autouse=True)
def write_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in EXAMPLES.items():
        Path(name).write_text(text)


def test_documented_examples_have_at_most_30_lines():
    assert len(EXAMPLES) == 4
    assert max(text.count("\n") for text in EXAMPLES.values()) <= 30


@pytest.mark.parametrize(("fraction", "built_in"), [(0, "hold"), (1, "linear")])
def test_plugin_predictor_matches_built_in_predictor(run_scenario, fraction, built_in):
    result = run_scenario(predictor={"kind": "damped.py:Damped", "share": fraction})
    expected_mm = run_scenario(predictor__kind=built_in).metrics["error_mm_rms"]
    assert result.metrics["error_mm_rms"] == pytest.approx(expected_mm, rel=1e-6)
    assert "predictor.kind" in result.inputs


def test_plugin_path_resolves_from_original_and_saved_scenario(run_scenario, monkeypatch, tmp_path):
    Path("mine.yaml").write_text(
        "controller: {kind: sure.py:Sure}\ndevice: {kind: instant.py:Instant}"
    )
    monkeypatch.chdir(tmp_path.parent)
    first = run_scenario(tmp_path / "mine.yaml")
    assert first.metrics["end_to_end_ms_max"] == first.metrics["latency_ms_max"]
    rerun = run_scenario(first.folder / "scenario.yaml")
    assert rerun.metrics["error_mm_rms"] == first.metrics["error_mm_rms"] < 0.5


def test_predict_scores_plugin_with_built_in_predictors():
    rows = (f"{i / 10},{5 * math.sin(i / 7)}" for i in range(500))
    Path("trace.csv").write_text("\n".join(["time_s,z_mm", *rows]))
    scores = hil.predict("trace.csv", 200, predictor="damped.py:Damped", report=False).comparison
    error_mm = [
        scores[kind][200]["error_mm_rms"] for kind in ("linear", "damped.py:Damped", "hold")
    ]
    assert error_mm == sorted(error_mm)


def test_controller_passed_as_class_drives_an_mlc(run_scenario):
    class HalfDutyController:
        def plan(self, path_mm):
            return path_mm.mean(axis=0)

        def step(self, now_ns, outlook, readback):
            return hil.Aim(list(outlook.forecast.position_mm), now_ns % 4e9 < 2e9)

    metrics = run_scenario("liver-mlc", controller__kind=HalfDutyController).metrics
    assert metrics["duty_cycle"] == pytest.approx(0.5 - 0.2 / 8, abs=0.01)


def test_plugin_exception_turns_beam_off_and_prints_only_plugin_frames(capsys):
    failing_source = EXAMPLES["sure.py"].replace(
        "outlook.forecast", "outlook.at(now_ns) if now_ns < 12e9 else 1 / 0"
    )
    Path("sure.py").write_text(failing_source)
    assert main(["run", "liver-hifu", "--set", "controller.kind=sure.py:Sure", "--out", "run"]) == 3
    stderr = capsys.readouterr().err
    assert re.findall(r'File ".*?(\w+\.py)"', stderr) == ["sure.py"]
    assert "ZeroDivisionError" in stderr
    assert json.loads(Path("run/summary.json").read_text())["verdict"] == "aborted"
    with h5py.File("run/run.h5") as file:
        assert file["device/beam_on"][-3:].tolist() != [True] * 3
        assert not file["device/beam_on"][-1]


def test_system_exit_in_plugin_gives_exit_code_3():
    Path("sure.py").write_text(
        EXAMPLES["sure.py"].replace("return path_mm.mean(axis=0)", "raise SystemExit")
    )
    assert main(["run", "liver-hifu", "--set", "controller.kind=sure.py:Sure"]) == 3


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"predictor": {"kind": "absent.py:Damped"}}, "there is no file"),
        ({"predictor": {"kind": "damped.py:Dampd"}}, "did you mean Damped"),
        ({"predictor": {"kind": "sure.py:Sure"}}, r"needs the method\(s\) observe, at"),
        ({"predictor": {"kind": "damped.py:Damped", "share": 2}}, "predictor.share"),
        ({"controller": {"kind": "sure.py:Sure", "gain": 2}}, "takes no options"),
        ({"predictor": {"kind": "typo.py:A"}}, r"(?s)typo.py\", line 1.*SyntaxError"),
    ],
)
def test_invalid_plugin_raises_input_error_with_cause(section, message):
    Path("typo.py").write_text("class A(:")
    with pytest.raises(hil.InputError, match=message):
        hil.run("liver-hifu", section)


def test_servos_compensate_device_lag(run_scenario):
    sinusoid = {
        "kind": "sinusoid",
        "amplitude_mm": 5,
        "period_s": 4.4,
    }  # zero when treatment starts
    ground_truth = {"breathing": sinusoid, "estimator__kind": "truth", "predictor__kind": "truth"}
    device, model = {"delay_ms": 40, "time_constant_ms": 100}, {"time_constant_ms": 100}
    servos = {"none": {}, "pi": {}, "feed-forward": model, "smith": model}
    error_mm = {
        kind: run_scenario(**ground_truth, device=device, servo={"kind": kind} | options).metrics[
            "error_mm_rms"
        ]
        for kind, options in servos.items()
    }
    phase_lag_rad = 2 * 3.1416 / 4.4 * 0.105  # the time constant plus half a command period
    assert error_mm["none"] == pytest.approx(
        5 / 2**0.5 * phase_lag_rad / (1 + phase_lag_rad**2) ** 0.5, rel=0.1
    )
    assert error_mm["pi"] < 0.6 * error_mm["none"]
    assert max(error_mm["feed-forward"], error_mm["smith"]) < 0.3 * error_mm["none"]


def test_system_exit_after_broken_pipe_in_plugin_gives_exit_code_3():
    exiting_plugin = """
class ExitingController(Sure):
    def __init__(self, *arguments):
        try:
            raise BrokenPipeError
        except OSError:
            raise SystemExit(1)
"""
    Path("sure.py").write_text(EXAMPLES["sure.py"] + exiting_plugin)
    assert main(["run", "liver-hifu", "--set", "controller.kind=sure.py:ExitingController"]) == 3


def test_estimator_with_only_a_position_tracks_for_hifu_and_mlc(run_scenario):
    for scenario in ("liver-hifu", "liver-mlc"):
        result = run_scenario(scenario, duration_s=3, estimator__kind="template.py:Template")
        assert result.metrics["error_mm_rms"] < 1
        assert result.metrics["duty_cycle"] > 0.7
    run = hil.load(result.folder)
    assert set(run.signals["shift_px"].time_ns) <= set(run.frames["acquired_ns"])


def test_estimator_with_only_a_position_tracks_a_cine(make_sheet):
    sheet = make_sheet(duration_s=4)
    options = {"learning_s": 2, "estimator": "template.py:Template", "animation": False}
    tracks = hil.track(sheet.save_cine(Path("cine.npz")), [(30, 20), (40, 30)], **options)
    assert tracks.points_px[:, 1] == pytest.approx(np.add(sheet.shifts_px, (40, 30)), abs=0.1)
