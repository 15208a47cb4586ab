"""Tests of `hil response` against closed-form transfer functions, and of its validation."""

import json

import numpy as np
import pytest

import hil
from hil.cli.app import main

DELAY_S, FRAME_PERIOD_S = 0.08, 0.1
HOLD_OVERRIDES = {
    "scanner.matrix": [32, 32],
    "learning.duration_s": 4,
    "estimator.kind": "truth",
    "predictor.kind": "hold",
    "transport.jitter_ms": 0,
}


@pytest.fixture
def measure_response(tmp_path):
    def measure_response(frequencies_hz, overrides=None, **options):
        options = {"settle_s": 1, "report": False, "out": tmp_path / "out"} | options
        overrides = HOLD_OVERRIDES | (overrides or {})
        return hil.response("liver-hifu", overrides, frequencies_hz=frequencies_hz, **options)

    return measure_response


def test_response_of_a_hold_and_a_delay_matches_the_closed_form(measure_response, read_csv_rows):
    hz = np.array([0.5, 4, 4.8])
    result = measure_response(hz.tolist(), report=True)
    table = read_csv_rows(result.folder / "frequencies.csv")
    assert [float(row["gain"]) for row in table] == pytest.approx(
        np.sinc(hz * FRAME_PERIOD_S), abs=0.003
    )
    phases_deg = -360 * hz * (DELAY_S + FRAME_PERIOD_S / 2)  # the last two exceed 180°
    assert [float(row["phase_deg"]) for row in table] == pytest.approx(phases_deg, abs=0.2)
    metrics = json.loads((result.folder / "summary.json").read_text())["metrics"]
    assert metrics["bandwidth_hz"] == pytest.approx(0.443 / FRAME_PERIOD_S, abs=0.02)
    assert metrics["step_delay_ms"] == pytest.approx(1000 * (DELAY_S + FRAME_PERIOD_S / 2), abs=3)
    assert metrics["step_rise_ms"] == 0
    assert metrics["step_overshoot_max"] == pytest.approx(0, abs=1e-6)
    assert (result.folder / "report.html").read_text().count("<img") == 2


def test_response_of_a_first_order_device_matches_the_closed_form(measure_response):
    time_constant_s, hz, update_s = 0.1, np.array([0.3, 1]), 0.01
    result = measure_response(hz.tolist(), {"device.time_constant_ms": 1000 * time_constant_s})
    delay_s = DELAY_S + FRAME_PERIOD_S / 2 + update_s / 2  # the device holds each update
    s = 2j * np.pi * hz
    expected = np.sinc(hz * FRAME_PERIOD_S) * np.exp(-s * delay_s) / (1 + s * time_constant_s)
    assert [p.gain for p in result.points] == pytest.approx(abs(expected), abs=0.003)
    assert [p.phase_deg for p in result.points] == pytest.approx(np.angle(expected, True), abs=0.2)
    assert result.metrics["step_rise_ms"] == pytest.approx(
        1000 * time_constant_s * np.log(9), abs=10
    )
    assert result.metrics["step_delay_ms"] == pytest.approx(
        1000 * (delay_s + time_constant_s * np.log(2)), abs=8
    )
    assert result.crossings["bandwidth"] == (None, "above the highest frequency tried, 1 Hz")


def test_response_reports_and_does_not_score_runs_with_the_beam_off(measure_response):
    gated = {"controller.kind": "track-gate", "controller.window_mm": 1, "predictor.kind": "ar"}
    result = measure_response([0.5], gated)
    assert not result.is_complete
    assert result.points[0].unscored == result.steps.unscored == "beam off: gated"
    assert 0 < result.points[0].duty_cycle < 0.7
    assert np.isnan(result.points[0].gain)
    assert list(result.metrics) == ["step_duty_cycle"]
    assert any("not a linear system" in note for note in result.notes)


@pytest.mark.parametrize(
    "arguments",
    [
        "recorded-hifu",
        "bench-phantom",
        "liver-hifu --frequencies-hz 5",
        "liver-hifu --frequencies-hz fast",
        "liver-hifu --amplitude-mm 0",
        "liver-hifu --set breathing.depth_mm=3",
    ],
)
def test_response_rejects_bad_input_before_running(arguments, tmp_path):
    assert main(["response", *arguments.split(), "--out", str(tmp_path / "out")]) == 2
    assert not (tmp_path / "out").exists()


def test_response_of_a_static_beam_has_no_lag_and_no_break_even(measure_response):
    result = measure_response([0.5], {"controller.kind": "static"})
    assert np.isnan(result.points[0].lag_ms)
    assert result.crossings["break_even"] == (None, "below the lowest frequency tried, 0.5 Hz")
