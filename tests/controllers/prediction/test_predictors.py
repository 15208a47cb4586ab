"""Tests of the position predictors."""

import numpy as np
import pytest

from hil_controllers.prediction.history import HISTORY_CAPACITY
from hil_drivers.core.errors import InputError
from hil_drivers.core.options import validate_options
from hil_scenarios.config.components import REAL_PREDICTORS

DIRECTION = np.array([1.0, -2.0, 5.0])
LEARNING_KINDS = ["adaptive", "ar", "kalman"]
KINDS = [*LEARNING_KINDS, "hold", "linear"]


@pytest.fixture
def build_predictor(make_estimate):
    def build_predictor(kind, times_s=(), path=()):
        predictor = REAL_PREDICTORS.resolve_section({"kind": kind}).build_component()
        for time_s, position_mm in zip(times_s, path, strict=True):
            predictor.observe(make_estimate(time_s, position_mm))
        return predictor

    return build_predictor


@pytest.fixture
def run_predictor(build_predictor, make_estimate):
    def run_predictor(kind, times_s, path, horizons_s):
        """Return a row for each sample: the position forecast after it, and the uncertainty."""
        predictor, rows = build_predictor(kind), []
        for time_s, position_mm, horizon_s in zip(times_s, path, horizons_s, strict=True):
            predictor.observe(make_estimate(time_s, position_mm))
            forecast = predictor.at(round((time_s + horizon_s) * 1e9))
            rows.append([*forecast.position_mm, forecast.uncertainty_mm])
        return np.array(rows)

    return run_predictor


@pytest.fixture
def measure_errors_mm(run_predictor):
    def measure_errors_mm(kind, path, times_s, horizon_s):
        forecast_rows = run_predictor(kind, times_s, map(path, times_s), [horizon_s] * len(times_s))
        return np.linalg.norm(forecast_rows[:, :3] - [path(t + horizon_s) for t in times_s], axis=1)

    return measure_errors_mm


def compute_rms(values):
    return np.sqrt(np.mean(np.square(values)))


def sample_sinusoid(time_s):
    return DIRECTION * np.sin(2 * np.pi * time_s / 4) + (100, 50, -20)


def test_hold_lags_ramp_and_linear_does_not(measure_errors_mm):
    times_s = [0, 0.1, 0.35, 0.4]
    assert measure_errors_mm("hold", lambda t: DIRECTION * t, times_s, 0.2) == pytest.approx(
        0.2 * 30**0.5
    )
    assert measure_errors_mm("linear", lambda t: DIRECTION * t, times_s, 0.2)[1:] == pytest.approx(
        0, abs=1e-9
    )


@pytest.mark.parametrize("horizon_s", [0.085, 0.13, 0.45])
def test_adaptive_learns_a_sinusoid_at_any_horizon(measure_errors_mm, horizon_s):
    assert (
        measure_errors_mm("adaptive", sample_sinusoid, np.arange(400) / 10, horizon_s)[200:].max()
        < 0.06
    )


def test_adaptive_handles_jittered_and_missing_estimates(measure_errors_mm):
    rng = np.random.default_rng(0)
    times_s = (np.arange(600) + rng.uniform(-0.1, 0.1, 600))[rng.random(600) > 0.15] / 10
    adaptive, hold = (
        measure_errors_mm(kind, sample_sinusoid, times_s, 0.13)[200:]
        for kind in ("adaptive", "hold")
    )
    assert adaptive.mean() < 0.15 * hold.mean()


def test_adaptive_recovers_from_a_jump_and_a_long_gap(measure_errors_mm):
    times_s = np.r_[0:300, 400:800] / 10
    errors_mm = measure_errors_mm(
        "adaptive", lambda t: sample_sinusoid(t) + 8 * (t > 20), times_s, 0.13
    )
    assert errors_mm.max() < 20
    assert errors_mm[-200:].max() < 0.2


@pytest.mark.parametrize("rate_hz", [25, 50])
@pytest.mark.parametrize("horizon_s", [0.03, 0.6, 1.5])
def test_adaptive_predicts_long_horizons_at_high_frame_rate(measure_errors_mm, rate_hz, horizon_s):
    times_s = np.arange(40 * rate_hz) / rate_hz
    assert (
        measure_errors_mm("adaptive", sample_sinusoid, times_s, horizon_s)[30 * rate_hz :].max()
        < 0.3
    )


def test_adaptive_outperforms_ar_on_breathing_with_exhale_pauses(measure_errors_mm):
    def sample_breathing(time_s):
        return 2 * DIRECTION * np.sin(np.pi * time_s / 4 + 0.6 * np.sin(time_s / 2.3)) ** 4

    noise = np.random.default_rng(0).normal(0, 0.1, (1000, 3))
    adaptive, ar = (
        measure_errors_mm(
            kind, lambda t: sample_breathing(t) + noise[round(5 * t)], np.arange(900) / 5, 0.4
        )[450:]
        for kind in ("adaptive", "ar")
    )
    assert compute_rms(adaptive) < 0.8 * compute_rms(ar)


def test_ar_is_least_squares_of_order_7_on_the_last_90_samples(build_predictor):
    path = np.random.default_rng(0).normal(size=(200, 3)).cumsum(axis=0)
    forecast_mm = (
        build_predictor("ar", np.arange(200) / 3, path).at(round(200 / 3 * 1e9)).position_mm
    )
    for axis, window in enumerate(path[-90:].T):
        windows = np.lib.stride_tricks.sliding_window_view(window - window.mean(), 8)
        weights = np.linalg.lstsq(windows[:, :7], windows[:, 7])[0]
        assert forecast_mm[axis] == pytest.approx(
            window.mean() + windows[-1, 1:] @ weights, abs=1e-5
        )


def test_ar_rejects_too_few_samples_for_order():
    with pytest.raises(InputError, match=r"samples: must be at least 60 .*got 30"):
        validate_options(
            REAL_PREDICTORS.resolve_section, {"kind": "ar", "order": 20, "samples": 30}
        )


@pytest.mark.parametrize("period_s", [2, 4, 7])
def test_kalman_learns_period_from_irregular_samples(measure_errors_mm, period_s):
    times_s = np.random.default_rng(0).uniform(0.03, 0.2, 1000).cumsum()
    kalman, hold = (
        measure_errors_mm(kind, lambda t: sample_sinusoid(4 * t / period_s), times_s, 0.3)[700:]
        for kind in ("kalman", "hold")
    )
    assert compute_rms(kalman) < 0.35 * compute_rms(hold)


def test_hold_uncertainty_on_ramp_equals_lag_error(build_predictor):
    times_s = np.arange(600) / 10
    hold = build_predictor("hold", times_s, np.outer(times_s, DIRECTION))
    for horizon_s in (0.04, 0.25, 3):
        uncertainty_mm = hold.at(round((times_s[-1] + horizon_s) * 1e9)).uncertainty_mm
        assert uncertainty_mm == pytest.approx(horizon_s * 30**0.5, rel=1e-3)


@pytest.mark.parametrize(("kind", "variances"), [("hold", 2), ("linear", 6)])
def test_uncertainty_on_white_noise_matches_the_closed_form(build_predictor, kind, variances):
    noise = np.random.default_rng(0).normal(0, 0.5, (3000, 3))
    forecast = build_predictor(kind, np.arange(3000) / 50, noise).at(60 * 10**9)
    assert forecast.uncertainty_mm == pytest.approx(0.5 * np.sqrt(3 * variances), rel=0.05)


@pytest.mark.parametrize("kind", KINDS)
def test_uncertainty_is_calibrated_and_rises_after_a_dropout(build_predictor, make_estimate, kind):
    times_s = np.arange(1203) / 10
    path = sample_sinusoid(times_s[:, None]) + np.random.default_rng(0).normal(0, 0.2, (1203, 3))
    predictor, ratios = build_predictor(kind, times_s[:400], path[:400]), []
    for i in range(400, 1200):
        predictor.observe(make_estimate(times_s[i], path[i]))
        forecast = predictor.at(round(times_s[i + 3] * 1e9))
        ratios.append(np.linalg.norm(forecast.position_mm - path[i + 3]) / forecast.uncertainty_mm)
    assert compute_rms(ratios) == pytest.approx(1, abs=0.1)
    predictor.observe(make_estimate(131, sample_sinusoid(131)))
    assert predictor.at(131_300_000_000).uncertainty_mm > 1.5 * forecast.uncertainty_mm


@pytest.mark.parametrize("kind", LEARNING_KINDS)
def test_forecast_at_long_horizon_is_mean_position(build_predictor, kind):
    times_s = np.arange(1200) / 10
    forecast = build_predictor(kind, times_s, sample_sinusoid(times_s[:, None])).at(3600 * 10**9)
    assert forecast.position_mm == pytest.approx(sample_sinusoid(0), abs=0.2)
    assert forecast.uncertainty_mm == pytest.approx(15**0.5, rel=0.1)


@pytest.mark.parametrize("kind", KINDS)
def test_forecast_of_static_target_is_constant_beyond_history_capacity(build_predictor, kind):
    predictor = build_predictor(
        kind, np.arange(HISTORY_CAPACITY + 200) / 3, np.tile(DIRECTION, (HISTORY_CAPACITY + 200, 1))
    )
    forecast = predictor.at(round((HISTORY_CAPACITY + 200) / 3 * 1e9))
    assert [*forecast.position_mm, forecast.uncertainty_mm] == pytest.approx(
        [*DIRECTION, 0], abs=1e-6
    )


def generate_irregular_trace(seed):
    """Return times and positions with jitter, dropouts, a cough, a breath hold and a long gap."""
    rng = np.random.default_rng(seed)
    steps_s = rng.uniform(0.7, 1.3, 500) * rng.geometric(0.8, 500) / rng.choice([3, 10, 50, 500])
    steps_s[rng.integers(1, 500)] = 1000
    times_s = steps_s.cumsum()
    path = sample_sinusoid(times_s[:, None]) + rng.normal(0, rng.choice([0, 0.3]), (500, 3))
    path[150:158] += rng.normal(0, 12, (8, 3))
    path[250:400] = path[250]
    return times_s, path


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("kind", LEARNING_KINDS)
def test_forecasts_stay_near_observed_range(run_predictor, kind, seed):
    times_s, path = generate_irregular_trace(seed)
    forecast_rows = run_predictor(
        kind, times_s, path, np.random.default_rng(seed).exponential(1, 500)
    )
    low, high = np.minimum.accumulate(path), np.maximum.accumulate(path)
    assert (abs(forecast_rows[:, :3] - (low + high) / 2) <= high - low + 1e-6).all()
    assert ((forecast_rows[:, 3] >= 0) & (forecast_rows[:, 3] < 60)).all()


@pytest.mark.parametrize("kind", KINDS)
def test_forecasts_are_invariant_to_space_and_time_origin(run_predictor, kind):
    times_s, path = generate_irregular_trace(1)
    times_s, horizons_s = np.round(times_s * 512) / 512, np.full(500, 0.25)
    shifted = run_predictor(kind, times_s + 2**20, path + 300, horizons_s) - (300, 300, 300, 0)
    assert shifted == pytest.approx(run_predictor(kind, times_s, path, horizons_s), abs=0.01)
