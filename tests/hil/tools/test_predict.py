"""Tests of `hil predict`: its files, scores, causality and input validation."""

import json
import runpy
from itertools import count
from pathlib import Path

import numpy as np
import pytest

import hil
from hil.cli.app import main
from hil.tools import predict
from hil.tools.replay import list_position_predictors
from hil_controllers.prediction.linear_models import KalmanPredictor

TIMES_S = np.arange(450) / 10
SINUSOID_MM = np.outer(np.sin(2 * np.pi * TIMES_S / 4), [0, 3, 4]) + np.array([10, 20, 30])


@pytest.fixture
def write_trace(tmp_path):
    counter = count()

    def write_trace(*columns, header="time_s,x_mm,y_mm,z_mm"):
        path = tmp_path / f"trace-{next(counter)}.csv"
        table = np.column_stack(columns or (TIMES_S, SINUSOID_MM))
        np.savetxt(path, table, delimiter=",", header=header, comments="")
        return path

    return write_trace


@pytest.fixture
def run_predict(tmp_path):
    counter = count()

    def run_predict(path, horizon_ms=300, **options):
        out = tmp_path / f"out-{next(counter)}"
        return hil.predict(path, horizon_ms, out=out, report=False, **options)

    return run_predict


@pytest.fixture
def run_command(tmp_path, capsys):
    def run_command(path, flags):
        exit_code = main(["predict", str(path), *flags.split(), "--out", str(tmp_path / "out")])
        return exit_code, *capsys.readouterr()

    return run_command


def test_predict_writes_the_forecast_for_one_horizon_later_in_each_row(
    write_trace, run_command, tmp_path, read_csv_rows
):
    exit_code, stdout, _ = run_command(write_trace(), "--horizon-ms 300")
    assert exit_code == 0
    assert all(kind in stdout for kind in ("adaptive *", "hold", "linear", "ar", "kalman"))
    table = read_csv_rows(tmp_path / "out/forecast.csv")
    assert list(table[0]) == ["time_s", "x_mm", "y_mm", "z_mm"]
    table = np.array([list(row.values()) for row in table], float)
    assert table[:, 0] == pytest.approx(TIMES_S)
    assert table[300:-3, 1:] == pytest.approx(SINUSOID_MM[303:], abs=0.05)
    assert len(read_csv_rows(tmp_path / "out/uncertainty.csv")) == 450
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert (summary["predictor"], summary["metrics"]["samples_scored"]) == ("adaptive", 147)
    assert (tmp_path / "out/report.html").read_text().count("<img") == 3


def test_hold_predictor_error_on_a_sinusoid_matches_the_closed_form(write_trace, run_predict):
    result = run_predict(write_trace(), 500, predictor="hold", settle_s=4.5)
    assert result.metrics == result.metrics | result.comparison["hold"][500]
    for horizon_ms, score in result.comparison["hold"].items():
        expected_mm = np.sqrt(2) * 5 * np.sin(np.pi * horizon_ms / 4000)
        assert score["error_mm_rms"] == pytest.approx(expected_mm, rel=0.01)


@pytest.mark.parametrize("kind", list_position_predictors())
def test_forecasts_do_not_depend_on_later_samples(write_trace, run_predict, kind):
    noisy_mm = SINUSOID_MM + np.random.default_rng(0).normal(0, 0.2, SINUSOID_MM.shape)
    modified_columns = (
        np.r_[TIMES_S[:200], 30 + 3 * TIMES_S[200:]],
        np.r_[noisy_mm[:200], -SINUSOID_MM[200:]],
    )
    original, modified = (
        run_predict(write_trace(*columns), predictor=kind, settle_s=1000)
        for columns in ((TIMES_S, noisy_mm), modified_columns)
    )
    assert (original.forecast_mm[:200] == modified.forecast_mm[:200]).all()
    assert (original.uncertainty_mm[:200] == modified.uncertainty_mm[:200]).all()
    assert (original.forecast_mm[200] != modified.forecast_mm[200]).any()


def test_predict_does_not_score_across_a_dropout(write_trace, run_predict):
    path_mm = np.outer(TIMES_S + 50 * (TIMES_S > 36), [1, 0, 0])
    path_mm[350:370] = np.nan
    result = run_predict(write_trace(TIMES_S, path_mm), predictor="hold")
    assert len(result.forecast_mm) == 430
    assert result.metrics["error_mm_max"] == pytest.approx(0.3)
    assert (result.metrics["dropouts"], result.metrics["samples_scored"]) == (1, 47 + 77)


def test_predict_rounds_compared_horizons_and_flags_interpolation(write_trace, run_predict):
    result = run_predict(write_trace(TIMES_S[::2], SINUSOID_MM[::2]), 130)
    assert list(result.comparison["hold"]) == [130, 200, 400, 600, 800, 1000]
    assert "interpolation" in result.notes[-1]


def test_predict_scores_a_long_trace_fully_and_truncates_the_comparison(
    write_trace, run_predict, monkeypatch
):
    monkeypatch.setattr(predict, "MAX_COMPARED_FORECASTS", 50)
    result = run_predict(write_trace())
    assert result.metrics["samples_scored"] == 147
    assert {scores[300]["samples_scored"] for scores in result.comparison.values()} == {50}
    assert "compared on the first 50" in result.notes[1]


def test_predict_writes_forecasts_for_a_trace_too_short_to_score(
    write_trace, run_command, tmp_path, read_csv_rows
):
    path = write_trace(np.array([0.1, 0.2, 0.3]), header="belt")
    exit_code, stdout, _ = run_command(
        path, "--horizon-ms 80 --rate-hz 25 --unit cm --predictor linear"
    )
    assert exit_code == 0
    assert "too short to score" in stdout
    last_row = read_csv_rows(tmp_path / "out/forecast.csv")[-1]
    assert [float(value) for value in last_row.values()] == pytest.approx([0.08, 5, 0, 0])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--horizon-ms 0", "--horizon-ms must be above 0"),
        ("--horizon-ms nan", "got nan"),
        ("--horizon-ms 1e9", "at most 10000"),
        ("--horizon-ms 300 --settle-s inf", "--settle-s must be finite"),
        ("--horizon-ms 300 --predictor kalmann", "did you mean kalman?"),
        ("--horizon-ms 300 --unit inch", "'inch' is not allowed"),
        ("--horizon-ms 300 --columns x,y", "one or three"),
        ("--horizon-ms 300 --rate-hz 50", "give 10 Hz"),
    ],
)
def test_predict_rejects_bad_input_in_one_line_without_output(
    write_trace, run_command, tmp_path, flags, message
):
    exit_code, _, stderr = run_command(write_trace(), flags)
    assert (exit_code, stderr.count("\n")) == (2, 1)
    assert message in stderr
    assert not (tmp_path / "out").exists()


def test_predict_rejects_or_skips_a_predictor_that_needs_contours(
    write_trace, run_predict, monkeypatch
):
    monkeypatch.setattr(KalmanPredictor, "NEEDS_SHAPE", True, raising=False)
    with pytest.raises(hil.InputError, match="needs contours"):
        run_predict(write_trace(), predictor="kalman")
    assert "kalman" not in run_predict(write_trace()).comparison


@pytest.fixture(scope="module")
def forecasting_benchmark():
    return runpy.run_path(Path(__file__).parents[3] / "benchmarks/forecasting.py")


@pytest.mark.parametrize("name", ["markers", "tumour"])
def test_adaptive_predictor_outperforms_ridge_baseline_on_real_traces(
    data_directory, forecasting_benchmark, name
):
    for file in sorted((data_directory / "traces" / name).iterdir()):
        errors = forecasting_benchmark["score_predictors"](
            file, forecasting_benchmark["HORIZONS_MS"][name], ["adaptive"]
        )
        assert (forecasting_benchmark["compute_gains"]([errors]) > 0).all(), file.name


def test_adaptive_predictor_forecasts_the_phantom_at_3_hz(forecasting_benchmark):
    assert (
        np.mean(
            [
                forecasting_benchmark["compute_slow_loop_error_mm"]("adaptive", seed)
                for seed in range(3)
            ]
        )
        < 0.9
    )


@pytest.mark.parametrize("timing", [{"times_s": TIMES_S + 7}, {"rate_hz": 10}])
def test_array_gives_the_same_forecasts_as_its_file(timing, write_trace, run_predict):
    positions_mm = SINUSOID_MM[:100].copy()
    positions_mm[40, 1] = np.nan
    timing = {key: value[:100] if key == "times_s" else value for key, value in timing.items()}
    expected = run_predict(write_trace(TIMES_S[:100], positions_mm))
    result = run_predict(np.ma.masked_invalid(positions_mm), **timing)
    assert result.forecast_mm == pytest.approx(expected.forecast_mm, abs=1e-6)
    assert result.metrics == pytest.approx(expected.metrics)
    assert result.metrics["rows_left_out"] == 1


def test_predictor_class_takes_its_options(run_predict):
    class OffsetPredictor:
        class Options(hil.Options):
            offset_mm: float = 0

        def __init__(self, options):
            self.offset_mm = options.offset_mm

        def observe(self, estimate):
            self.position_mm = estimate.position_mm + np.array([self.offset_mm, 0, 0])

        def at(self, time_ns):
            return hil.Forecast(time_ns, self.position_mm)

    predictor = {"kind": OffsetPredictor, "offset_mm": 2}
    result = run_predict([1] * 40, rate_hz=10, unit="cm", settle_s=0, predictor=predictor)
    assert result.forecast_mm[-1].tolist() == [12, 0, 0]
    assert result.comparison[result.predictor][300]["error_mm_rms"] == pytest.approx(2)
    summary = json.loads((result.folder / "summary.json").read_text())
    assert summary["predictor_options"] == {"offset_mm": 2}


@pytest.mark.parametrize(
    ("trace", "options", "message"),
    [
        (SINUSOID_MM, {}, "give its `times_s` or its `rate_hz`"),
        (SINUSOID_MM.T, {"rate_hz": 10}, r"got \(3, 450\)"),
        (5, {"rate_hz": 10}, r"got \(\)"),
        ([], {"rate_hz": 10}, "0 complete sample"),
        (["1", "2"], {"rate_hz": 10}, "real numbers"),
        ([0, np.inf], {"rate_hz": 10}, "infinite"),
        ([0, 2000], {"rate_hz": 10}, "check their unit"),
        ([0, 1, 2], {"times_s": [0, 1]}, r"must have the shape \(3,\)"),
        ([0, 1, 2], {"times_s": [0, 1, 1]}, "does not at index 2"),
        ([0, 1, 2], {"times_s": [0, 100, 200]}, "check the time unit"),
        ([0, 1, 2], {"times_s": [0, 1, 2], "rate_hz": 10}, "omit `rate_hz`"),
        ([0, 1, 2], {"rate_hz": 10, "columns": [0]}, "describe a file"),
        ([0, 1, 2], {"rate_hz": 10, "predictor": hil.create_predictor()}, "is an instance"),
        ("trace.csv", {"times_s": TIMES_S}, "omit `times_s`"),
    ],
)
def test_invalid_array_is_refused_before_writing(trace, options, message, run_predict, tmp_path):
    with pytest.raises(hil.InputError, match=message):
        run_predict(trace, **options)
    assert not any(tmp_path.iterdir())
