"""Tests of the model-predictive servo against a general optimiser and closed forms."""

import math

import numpy as np
import pytest
from scipy.optimize import minimize

from hil_controllers.aiming import Aim
from hil_controllers.beam_hold import BeamHoldReason
from hil_controllers.hifu.delivery import HifuDelivery
from hil_controllers.hifu.predictive_servo import (
    ITERATION_COUNT,
    OVERDRIVE_FACTOR,
    ModelPredictiveServo,
    plan_path,
)
from hil_controllers.hifu.servos import ServoContext
from hil_drivers.core.clock import MS, SECOND
from hil_drivers.devices.hifu import HifuCommand, MockHifu
from hil_simulators.devices.transducer import Transducer

CENTRE_MM = np.array([10.0, -20, 30])
DIRECTION = np.array([2, 1, 2]) / 3


def follow_target(get_offset_mm, duration_s, device=None, tick_ms=10, **servo_options):
    """Return the times, the focus's offsets and the commands for a target with a true forecast."""
    model = {"time_constant_ms": 100, "speed_mm_per_s": 10}
    hifu = MockHifu(Transducer(Transducer.Options(**model | (device or {})), CENTRE_MM))
    servo = ModelPredictiveServo(ModelPredictiveServo.Options(**model | servo_options))
    period_ns, readbacks, commands_mm = max(tick_ms * MS, hifu.update_period_ns), [], []

    def predict_mm(time_ns):
        return CENTRE_MM + get_offset_mm(time_ns / SECOND)

    context = ServoContext(hifu.steering_range, hifu.update_period_ns, period_ns, predict_mm)
    servo.start_treatment(context)
    for now_ns in range(0, duration_s * SECOND, tick_ms * MS):
        readbacks += hifu.poll(now_ns)
        acts_ns = hifu.acts_at(now_ns)
        commands_mm.append(servo.step(acts_ns, predict_mm(acts_ns + period_ns // 2), readbacks[-1]))
        if np.isfinite(commands_mm[-1]).all():
            hifu.send(now_ns, HifuCommand(commands_mm[-1], beam_on=True))
    times_s = np.array([r.time_ns + hifu.update_period_ns / 2 for r in readbacks]) / SECOND
    offsets_mm = np.array([readback.focus_mm for readback in readbacks]) - CENTRE_MM
    return times_s, offsets_mm, np.array(commands_mm) - CENTRE_MM


@pytest.mark.parametrize("seed", range(6))
def test_planned_path_is_feasible_and_matches_a_general_optimiser(seed):
    rng, times_s = np.random.default_rng(seed), np.geomspace(0.03, 1.5, 8) - 0.02
    weights = np.diff(times_s, prepend=0)
    setpoints_mm = np.sin(2 * times_s)[:, None] * rng.normal(0, 5, 3) + rng.normal(0, 0.3, 3)
    max_steps_mm = 8 * weights

    def compute_cost(path_mm):
        return weights @ np.sum((path_mm - setpoints_mm) ** 2, axis=1)

    expected = minimize(
        lambda steps: compute_cost(np.cumsum(steps.reshape(-1, 3) * max_steps_mm[:, None], axis=0)),
        np.zeros(setpoints_mm.size),
        constraints={"type": "ineq", "fun": lambda steps: 1 - (steps.reshape(-1, 3) ** 2).sum(1)},
        options={"ftol": 1e-9, "maxiter": 300},
    )
    path_mm = plan_path(setpoints_mm, weights, max_steps_mm, ITERATION_COUNT)
    steps_mm = np.linalg.norm(np.diff(path_mm, axis=0, prepend=0), axis=1)
    assert (steps_mm <= max_steps_mm * (1 + 1e-9)).all()
    assert compute_cost(path_mm) == pytest.approx(expected.fun, rel=1e-3, abs=1e-6)


@pytest.mark.parametrize(
    ("device", "tick_ms", "tolerance_mm"),
    [
        ({}, 10, 1e-6),
        ({"delay_ms": 120}, 10, 1e-6),
        ({"update_rate_hz": 25}, 10, 1e-6),
        ({"time_constant_ms": 0}, 10, 1e-6),
        ({"update_rate_hz": 500}, 20, 0.005),
    ],
)
def test_servo_cancels_the_lag_below_the_speed_limit(device, tick_ms, tolerance_mm):
    model = {"time_constant_ms": device.get("time_constant_ms", 100)}
    times_s, offsets_mm, _ = follow_target(
        lambda t: 4 * math.sin(t) * DIRECTION, 2, device, tick_ms, **model
    )
    errors_mm = offsets_mm - np.outer(4 * np.sin(times_s), DIRECTION)
    assert abs(errors_mm[times_s > 1]).max() < tolerance_mm


@pytest.mark.parametrize(("horizon_ms", "expected_ratio"), [(0, 1), (1500, 0.25)])
def test_forecast_centres_the_slew_on_a_step(horizon_ms, expected_ratio):
    """A step h at speed v costs h³/3v if the slew starts with it, and a quarter if centred."""
    times_s, offsets_mm, _ = follow_target(
        lambda t: 6 * (t > 1.5) * DIRECTION, 3, horizon_ms=horizon_ms
    )
    errors_mm = offsets_mm - np.outer(6 * (times_s > 1.5), DIRECTION)
    cost = np.trapezoid(np.sum(errors_mm**2, axis=1), times_s)
    assert cost / (6**3 / 30) == pytest.approx(expected_ratio, abs=0.04)


def test_servo_bounds_the_overdrive_and_keeps_to_the_range_on_a_device_with_no_speed_limit():
    _, offsets_mm, commands_mm = follow_target(
        lambda t: 30 * math.sin(t) * DIRECTION, 5, {"speed_mm_per_s": None}
    )
    steps_mm = np.linalg.norm(np.diff(offsets_mm, axis=0), axis=1)
    assert steps_mm.max() == pytest.approx(OVERDRIVE_FACTOR * 10 * 0.01)
    assert np.linalg.norm(commands_mm / [15, 25, 15], axis=1).max() == pytest.approx(1)


@pytest.mark.parametrize("time_constant_ms", [50, 150])
@pytest.mark.parametrize("delay_ms", [10, 60])
def test_servo_settles_with_a_wrong_time_constant(time_constant_ms, delay_ms):
    _, offsets_mm, _ = follow_target(
        lambda t: 3 * DIRECTION, 3, {"delay_ms": delay_ms}, time_constant_ms=time_constant_ms
    )
    assert abs(offsets_mm[-20:] - 3 * DIRECTION).max() < 0.01


@pytest.mark.parametrize(("time_constant_ms", "speed_mm_per_s"), [(70, 10), (100, 7), (70, 7)])
def test_servo_reaches_the_true_speed_limit_with_an_underestimated_model(
    time_constant_ms, speed_mm_per_s
):
    model = {"time_constant_ms": time_constant_ms, "speed_mm_per_s": speed_mm_per_s}
    _, offsets_mm, _ = follow_target(lambda t: 8 * DIRECTION, 2, **model)
    assert offsets_mm[60] - offsets_mm[10] == pytest.approx(10 * 0.5 * DIRECTION)
    assert offsets_mm[-1] == pytest.approx(8 * DIRECTION)


@pytest.mark.parametrize("delay_ms", [10, 100])
@pytest.mark.parametrize("speed_mm_per_s", [7, 14, 30, None])
def test_servo_settles_with_a_wrong_speed_limit(speed_mm_per_s, delay_ms):
    device = {"speed_mm_per_s": speed_mm_per_s, "delay_ms": delay_ms}
    _, offsets_mm, _ = follow_target(lambda t: 3 * DIRECTION, 3, device)
    assert abs(offsets_mm[-20:] - 3 * DIRECTION).max() < 0.01


def test_servo_recovers_from_a_forecast_that_is_not_finite():
    _, offsets_mm, commands_mm = follow_target(lambda t: DIRECTION * (t > 1 or math.nan), 2)
    assert np.isnan(commands_mm[:90]).all()
    assert offsets_mm[-1] == pytest.approx(DIRECTION)


def test_servo_in_the_loop_follows_the_forecast_only_if_the_aim_moves(run_scenario):
    model = {"time_constant_ms": 100, "speed_mm_per_s": 8}
    settings = {"duration_s": 4, "scanner__matrix": [32, 32], "device": model}
    settings |= {"estimator__kind": "truth", "predictor__kind": "truth"}
    settings |= {"breathing": {"kind": "sinusoid", "amplitude_mm": 8, "period_s": 4.4}}

    def compute_error_mm(servo, controller):
        result = run_scenario(**settings, servo=servo, controller__kind=controller)
        return result.metrics["error_mm_rms"]

    mpc = {"kind": "mpc"} | model
    assert compute_error_mm(mpc, "track") < 0.8 * compute_error_mm(mpc | {"horizon_ms": 0}, "track")
    expected_mm = compute_error_mm({"kind": "none"}, "static")
    assert compute_error_mm(mpc, "static") == pytest.approx(expected_mm, rel=0.01)


def test_servo_follows_the_range_boundary_while_the_aim_is_out_of_range():
    model = {"time_constant_ms": 100, "speed_mm_per_s": 20}
    hifu = MockHifu(Transducer(Transducer.Options(**model), CENTRE_MM))
    servo = ModelPredictiveServo(ModelPredictiveServo.Options(**model))
    aim = Aim(CENTRE_MM + np.array([18, 0, 0]), beam_on=True)
    context = ServoContext(hifu.steering_range, 10 * MS, 10 * MS, lambda _: aim.position_mm)
    servo.start_treatment(context)
    delivery = HifuDelivery(hifu, 10 * MS, servo)
    for now_ns in range(0, 2 * SECOND, 10 * MS):
        readback = hifu.poll(now_ns)[-1]
        assert delivery.compute_command(now_ns, aim, readback)[1] is BeamHoldReason.OUT_OF_RANGE
        hifu.send(now_ns, delivery.build_beam_off_command())
    assert readback.focus_mm - CENTRE_MM == pytest.approx([15, 0, 0], abs=0.01)
