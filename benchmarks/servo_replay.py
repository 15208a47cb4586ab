"""Replay the HIFU servos on recorded forecasts, for the device grid of servos.py.

The estimates and the interlock's holds do not depend on the servo, so one run of a trace serves
every device. Positions are relative to the centre of the steering range, and a tick is one update
of the device. servos.py checks the replay against the closed loop.
"""

import math
from typing import NamedTuple

import numba
import numpy as np

import hil
from hil_controllers.hifu.predictive_servo import (
    ITERATION_COUNT,
    ModelPredictiveServo,
    build_nodes,
    plan_path,
)
from hil_controllers.prediction.adaptive import AdaptivePredictor
from hil_drivers.core.clock import MS

TICK_MS = 10
REACH_MM = (15.0, 25.0, 15.0)  # semi-axes of the default device's range
PREVIEW_ITERATION_COUNT = 500


class Device(NamedTuple):
    """The options of a mock HIFU. `delay_ms` is a positive multiple of `TICK_MS`."""

    time_constant_ms: float
    delay_ms: float
    speed_mm_per_s: float


class Recording(NamedTuple):
    """The inputs of a servo and the true target in one run, with times from its first tick."""

    available_ms: np.ndarray  # (estimate,) when its forecast replaces the previous one
    knots_ms: np.ndarray  # (estimate, knot); the first is the acquisition time
    forecasts_mm: np.ndarray  # (estimate, knot, 3), linear between knots
    is_permitted: np.ndarray  # (ms,) whether the interlock permits the beam
    target_mm: np.ndarray  # (ms, 3)


class Replay(NamedTuple):
    """The aim commanded at each tick, and the beam state and target in the middle of each."""

    aims_mm: np.ndarray
    is_on: np.ndarray
    target_mm: np.ndarray


def run_trace(path, overrides, seed, commands=None):
    """Return the `hil.Run` of liver-hifu on the trace `path`, and append its `commands`."""
    breathing = {"kind": "trace", "file": path, "axes": "LSA"}
    with hil.ClosedLoop("liver-hifu", {"breathing": breathing} | overrides, seed=seed) as loop:
        if commands is not None:
            loop.subscribe(commands.append, hil.CommandSent)
        loop.run_until(math.inf)
    return loop.recorded_run


def record_trace(path, overrides, seed):
    """Return the `Recording` of the trace `path` with `overrides` and `seed`."""
    rows, commands = [], []

    class RecordingPredictor(AdaptivePredictor):
        def observe(self, estimate):
            super().observe(estimate)
            knots_ms = estimate.acquired_ns / MS + 1000 * self._history.horizons_s
            rows.append((len(commands), knots_ms, self._path_mm))

    unlimited_range = {"device.lateral_range_mm": 200, "device.axial_range_mm": 200}
    overrides = overrides | unlimited_range | {"predictor.kind": RecordingPredictor}
    run = run_trace(path, overrides, seed, commands)
    timeline, centre_mm = run.timeline(), run.beam.focus_mm[0]
    first = -(timeline.time_ns[0] // MS) % TICK_MS  # treatment may start between two ticks
    times_ms = timeline.time_ns[first:] / MS
    sent_ms = np.array([command.time_ns for command in commands]) / MS
    is_permitted = np.array([command.command.beam_on for command in commands])
    command_indices, knots_ms, forecasts_mm = map(np.array, zip(*rows, strict=True))
    return Recording(
        np.append(sent_ms, np.inf)[command_indices] - times_ms[0],
        knots_ms - times_ms[0],
        forecasts_mm - centre_mm,
        is_permitted[np.searchsorted(sent_ms, times_ms, "right") - 1],
        timeline.target_mm[first:] - centre_mm,
    )


@numba.njit
def sample_forecasts_mm(recording, period_ms, offsets_ms):
    """Return the (time, offset, 3) forecasts for ascending `offsets_ms`, every `period_ms`."""
    times_ms = np.arange(len(recording.target_mm) // period_ms) * period_ms
    samples_mm = np.empty((len(times_ms), len(offsets_ms), 3))
    for i, row in enumerate(np.searchsorted(recording.available_ms, times_ms, "right") - 1):
        knots_ms, path_mm, knot = recording.knots_ms[row], recording.forecasts_mm[row], 1
        for j, offset_ms in enumerate(offsets_ms):
            time_ms = min(times_ms[i] + offset_ms, knots_ms[-1])
            while knots_ms[knot] < time_ms:
                knot += 1
            fraction = (knots_ms[knot] - time_ms) / (knots_ms[knot] - knots_ms[knot - 1])
            for axis in range(3):
                step_mm = path_mm[knot, axis] - path_mm[knot - 1, axis]
                samples_mm[i, j, axis] = path_mm[knot, axis] - fraction * step_mm
    return samples_mm


def build_replay(recording, delay_ms, tick_ms=TICK_MS):
    """Return the `Replay` of `recording` for a device with `delay_ms`, commanded each `tick_ms`."""
    middle_ms, delay_ticks = tick_ms // 2, int(delay_ms // tick_ms)
    aims_mm = sample_forecasts_mm(recording, tick_ms, np.array([delay_ms + middle_ms], float))[:, 0]
    count, is_in_range = len(aims_mm), np.linalg.norm(aims_mm / REACH_MM, axis=1) <= 1
    is_requested = is_in_range & recording.is_permitted[::tick_ms][:count]
    is_on = np.append(np.zeros(delay_ticks, bool), is_requested)[:count]
    target_mm = recording.target_mm[middle_ms::tick_ms][:count].copy()
    return Replay(aims_mm, is_on, target_mm)


@numba.njit(fastmath=True)
def compute_error_mm(replay, focus_mm):
    """Return the RMS distance of `focus_mm` from the target of `replay` while the beam is on."""
    total_mm2 = 0.0
    for i, is_on in enumerate(replay.is_on):
        for axis in range(3):
            total_mm2 += is_on * (focus_mm[i, axis] - replay.target_mm[i, axis]) ** 2
    return math.sqrt(total_mm2 / replay.is_on.sum())


def replay_without_lag(recording, delay_ms, tick_ms=TICK_MS):
    """Return the RMS error of a device with `delay_ms`, and no lag or speed limit."""
    replay = build_replay(recording, delay_ms, tick_ms)
    return compute_error_mm(replay, np.roll(replay.aims_mm, int(delay_ms // tick_ms), axis=0))


def replay_full_preview(recording, replay, speed_mm_per_s):
    """Return the RMS error of the best path within `speed_mm_per_s`, given all future estimates.

    It ignores the lag, the delay and the range, and also knows when the beam will be held.
    """
    times_ms = (np.arange(len(replay.is_on)) + 0.5) * TICK_MS
    acquired_ms, estimates_mm = recording.knots_ms[:, 0], recording.forecasts_mm[:, 0]
    setpoints_mm = np.column_stack([np.interp(times_ms, acquired_ms, x) for x in estimates_mm.T])
    max_steps_mm = np.full(len(times_ms), speed_mm_per_s * TICK_MS / 1000)
    max_steps_mm[0] = 100  # the start is free
    path_mm = plan_path(setpoints_mm, replay.is_on + 1e-3, max_steps_mm, PREVIEW_ITERATION_COUNT)
    return compute_error_mm(replay, path_mm)


@numba.njit(inline="always")
def clamp_to_range(x, y, z):
    """Return the position (`x`, `y`, `z`), scaled into the steering range."""
    squared_fraction = (x / REACH_MM[0]) ** 2 + (y / REACH_MM[1]) ** 2 + (z / REACH_MM[2]) ** 2
    scale = 1 / math.sqrt(squared_fraction) if squared_fraction > 1 else 1.0
    return scale * x, scale * y, scale * z


@numba.njit(inline="always")
def advance_focus(focus_mm, command_mm, lag_fraction, speed_mm_per_s):
    """Return the tuple `focus_mm` after one update towards `command_mm`."""
    x, y, z = focus_mm
    dx, dy, dz = command_mm[0] - x, command_mm[1] - y, command_mm[2] - z
    distance_mm = math.sqrt(dx * dx + dy * dy + dz * dz) + 1e-12
    fraction = min(lag_fraction, speed_mm_per_s * TICK_MS / 1000 / distance_mm)
    return x + fraction * dx, y + fraction * dy, z + fraction * dz


@numba.njit(fastmath=True)
def replay_smith(replay, device, parameters):
    """Return the RMS error of `smith` with `parameters`, or 1000 if its own model diverges."""
    time_constant_ms, gain, integral_per_s, most_mm = parameters
    count, delay = len(replay.is_on), int(device.delay_ms // TICK_MS)
    device_fraction = -math.expm1(-TICK_MS / device.time_constant_ms)
    model_fraction = -math.expm1(-TICK_MS / time_constant_ms)
    focus_mm, model_mm = np.zeros((count + delay + 1, 3)), np.zeros((count + delay + 1, 3))
    integral_mm, command_mm, latest_mm = np.zeros(3), np.zeros(3), (0.0, 0.0, 0.0)
    for i in range(count):
        for axis in range(3):
            modelled_mm, aim_mm = model_mm[i + delay, axis], replay.aims_mm[i, axis]
            error_mm = aim_mm - modelled_mm - (focus_mm[i, axis] - model_mm[i, axis])
            total_mm = integral_mm[axis] + integral_per_s * TICK_MS / 1000 * error_mm
            integral_mm[axis] = min(max(total_mm, -most_mm), most_mm)
            command_mm[axis] = aim_mm + gain * error_mm + integral_mm[axis]
            if abs(modelled_mm) > 1e6:
                return 1000.0
            step_mm = model_fraction * (command_mm[axis] - modelled_mm)
            model_mm[i + delay + 1, axis] = modelled_mm + step_mm
        clamped_mm = clamp_to_range(command_mm[0], command_mm[1], command_mm[2])
        latest_mm = advance_focus(latest_mm, clamped_mm, device_fraction, device.speed_mm_per_s)
        for axis in range(3):
            focus_mm[i + delay + 1, axis] = latest_mm[axis]
    return compute_error_mm(replay, focus_mm)


def replay_mpc(recording, device, **servo_options):
    """Return the RMS error of `mpc` with `servo_options` on `device`."""
    options = ModelPredictiveServo.Options(**servo_options)
    nodes_ns, *plan = build_nodes(options, TICK_MS * MS)
    offsets_ms = device.delay_ms + nodes_ns / MS + TICK_MS / 2
    setpoints_mm = sample_forecasts_mm(recording, TICK_MS, offsets_ms)
    setpoints_mm /= np.maximum(np.linalg.norm(setpoints_mm / REACH_MM, axis=2, keepdims=True), 1)
    replay = build_replay(recording, device.delay_ms)
    model = -math.expm1(-TICK_MS / options.time_constant_ms), float(options.speed_mm_per_s)
    return compute_error_mm(replay, simulate_mpc(replay, device, setpoints_mm, *model, *plan))


@numba.njit
def simulate_mpc(replay, device, setpoints_mm, lag_fraction, speed_mm_per_s, weights, steps_mm):
    """Return the focus at each tick, for a servo that assumes `lag_fraction` and that speed."""
    count, delay = len(replay.is_on), int(device.delay_ms // TICK_MS)
    device_fraction = -math.expm1(-TICK_MS / device.time_constant_ms)
    focus_mm, commands_mm = np.zeros((count, 3)), np.zeros((count + delay, 3))
    readback_mm = (0.0, 0.0, 0.0)
    for i in range(count):
        focus_mm[i] = modelled_mm = readback_mm
        for command_mm in commands_mm[i : i + delay]:
            modelled_mm = advance_focus(modelled_mm, command_mm, lag_fraction, speed_mm_per_s)
        start_mm = np.array(modelled_mm)
        move_mm = plan_path(setpoints_mm[i] - start_mm, weights, steps_mm, ITERATION_COUNT)[0]
        x, y, z = start_mm + move_mm / lag_fraction
        commands_mm[i + delay] = clamp_to_range(x, y, z)
        speed = device.speed_mm_per_s
        readback_mm = advance_focus(readback_mm, commands_mm[i], device_fraction, speed)
    return focus_mm
