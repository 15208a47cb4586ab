"""A model-predictive servo for a HIFU whose focus has a first-order lag and a speed limit."""

import math
from collections import deque
from itertools import pairwise

import numpy as np
from pydantic import Field

from hil_controllers.hifu.servos import ServoContext
from hil_drivers.core import options
from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.clock import MS, SECOND
from hil_drivers.core.jit import compile_kernel
from hil_drivers.devices.hifu import HifuReadback

NODE_COUNT = 12
ITERATION_COUNT = 50  # fixed, so that every tick takes the same time
# The first step, which is commanded, may exceed the assumed speed by this factor. The device
# clips it, and so reaches its true maximum speed even if the model underestimates speed or lag.
OVERDRIVE_FACTOR = 2.5


class ModelPredictiveServo:
    """Plans the path nearest to the forecast that the device's speed and range allow."""

    class Options(options.Options):
        """The model of the device, and the planning horizon."""

        time_constant_ms: float = Field(
            ge=0, le=10_000, description="Assumed time constant of the device's lag."
        )
        speed_mm_per_s: float = Field(
            gt=0, le=100_000, description="Assumed maximum speed of the focus."
        )
        horizon_ms: float = Field(
            1500, ge=0, le=8000, description="Duration of the forecast that each plan covers."
        )

    def __init__(self, options: Options) -> None:
        self._options = options
        self._commands: deque[tuple[int, FloatArray]] = deque()  # by the time at which each acts
        # Compile the kernels before the run is timed.
        plan_path(np.zeros((1, 3)), np.ones(1), np.ones(1), 1)
        _clamp_setpoints(np.zeros((1, 3)), np.zeros(3), np.ones(3))
        _advance_focus(np.zeros(3), np.zeros(3), 0, 1, 1.0, 1.0)

    def start_treatment(self, context: ServoContext) -> None:
        """Space the plan's nodes for the periods in `context`, and store it."""
        options, period_ns = self._options, context.command_period_ns
        self._context, steering_range = context, context.steering_range
        self._range_mm = [*np.array([steering_range.centre_mm, steering_range.reach_mm], float)]
        # A time constant of 1 ns is no lag, and needs no special case.
        time_constant_ns = max(options.time_constant_ms * MS, 1.0)
        self._model = context.update_period_ns, time_constant_ns, options.speed_mm_per_s / SECOND
        self._lag_fraction = -math.expm1(-period_ns / time_constant_ns)
        nodes_ns, self._weights, self._max_steps_mm = build_nodes(options, period_ns)
        # The focus rests for one update, so a node is compared with the middle of that interval.
        node_offsets_ns = np.rint(nodes_ns).astype(np.int64) + context.update_period_ns // 2
        self._offsets_ns = [period_ns // 2, *node_offsets_ns.tolist()]  # first, that of the aim

    def step(self, acts_ns: int, wanted_mm: FloatArray, readback: HifuReadback) -> FloatArray:
        """Return the command that starts the best path from `acts_ns` on.

        The setpoints are `wanted_mm` plus the forecast displacement. The path starts from
        `readback`, advanced through the commands that are still in transit.
        """
        predict_mm, steering_range = self._context.predict_mm, self._context.steering_range
        forecast_mm = np.array([predict_mm(acts_ns + offset) for offset in self._offsets_ns], float)
        focus_mm = self._predict_focus_mm(acts_ns, readback)
        setpoints_mm = forecast_mm[1:] + (wanted_mm - forecast_mm[0])
        _clamp_setpoints(setpoints_mm, *self._range_mm)
        setpoints_mm -= focus_mm
        move_mm = plan_path(setpoints_mm, self._weights, self._max_steps_mm, ITERATION_COUNT)[0]
        command_mm = steering_range.nearest(focus_mm + move_mm / self._lag_fraction)
        if math.isfinite(sum(command_mm.tolist())):  # otherwise the last command stays in force
            if self._commands[-1][0] == acts_ns:
                self._commands.pop()
            self._commands.append((acts_ns, command_mm))
        return command_mm

    def _predict_focus_mm(self, acts_ns: int, readback: HifuReadback) -> FloatArray:
        """Return the modelled focus at `acts_ns`, starting from `readback`."""
        commands, focus_mm = self._commands, np.array(readback.focus_mm, float)
        if not commands:
            commands.append((readback.time_ns, focus_mm.copy()))
        while len(commands) > 1 and commands[1][0] <= readback.time_ns:
            commands.popleft()
        for (start_ns, command_mm), (end_ns, _) in pairwise([*commands, (acts_ns, focus_mm)]):
            duration_ns = end_ns - max(start_ns, readback.time_ns)
            _advance_focus(focus_mm, command_mm, duration_ns, *self._model)
        return focus_mm


def build_nodes(
    options: ModelPredictiveServo.Options, period_ns: int
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the time in ns, the weight and the maximum step in mm of each node of a plan.

    The times run from `period_ns` to the horizon in `options`, with steps that grow geometrically.
    """
    horizon_ns = max(options.horizon_ms * MS, period_ns)
    count = min(int(horizon_ns // period_ns), NODE_COUNT)
    nodes_ns = np.geomspace(3 * period_ns, horizon_ns + 2 * period_ns, count) - 2 * period_ns
    steps_s = np.diff(nodes_ns, prepend=0) / SECOND
    max_steps_mm = options.speed_mm_per_s * steps_s
    max_steps_mm[0] *= OVERDRIVE_FACTOR
    return nodes_ns, (steps_s + np.append(steps_s[1:], 0)) / 2, max_steps_mm


@compile_kernel
def _clamp_setpoints(setpoints_mm: FloatArray, centre_mm: FloatArray, reach_mm: FloatArray) -> None:
    """Apply `SteeringRange.nearest` in place to each row of `setpoints_mm`.

    The range is convex, so the best path between such setpoints also stays inside it.
    """
    for setpoint_mm in setpoints_mm:
        squared_fraction = 0.0
        for axis in range(3):
            squared_fraction += ((setpoint_mm[axis] - centre_mm[axis]) / reach_mm[axis]) ** 2
        if squared_fraction > 1:
            setpoint_mm[:] = centre_mm + (setpoint_mm - centre_mm) / np.sqrt(squared_fraction)


@compile_kernel
def _advance_focus(
    focus_mm: FloatArray,
    command_mm: FloatArray,
    duration_ns: int,
    update_period_ns: int,
    time_constant_ns: float,
    speed_mm_per_ns: float,
) -> None:
    """Move `focus_mm` in place towards `command_mm` for `duration_ns`, one update at a time."""
    for elapsed_ns in range(0, duration_ns, update_period_ns):
        step_ns = min(duration_ns - elapsed_ns, update_period_ns)
        error_mm = command_mm - focus_mm
        max_fraction = speed_mm_per_ns * step_ns / (np.sqrt(np.sum(error_mm**2)) + 1e-12)
        focus_mm += min(-math.expm1(-step_ns / time_constant_ns), max_fraction) * error_mm


@compile_kernel
def plan_path(
    setpoints_mm: FloatArray, weights: FloatArray, max_steps_mm: FloatArray, iteration_count: int
) -> FloatArray:
    """Return the (n, 3) path from the origin that is nearest to the (n, 3) `setpoints_mm`.

    It minimises Σ weights[i]·|path[i] − setpoints_mm[i]|², subject to |path[i] − path[i − 1]| ≤
    `max_steps_mm[i]`. A limit on a Euclidean norm is not linear, so this is no quadratic program.
    For fixed Lagrange multipliers, one backward and one forward pass give the optimum. Each
    multiplier is then scaled by the ratio of its step to the limit, `iteration_count` times.
    """
    count = len(weights)
    multipliers, curvatures = np.zeros(count), np.empty(count)
    path_mm, linear_terms = np.zeros((count + 1, 3)), np.empty((count, 3))
    for iteration in range(iteration_count):
        # The cost from node i on is curvatures[i]·|x|² − 2·linear_terms[i]·x, plus a constant.
        for i in range(count - 1, -1, -1):
            curvatures[i] = weights[i]
            for axis in range(3):
                linear_terms[i, axis] = weights[i] * setpoints_mm[i, axis]
            if i + 1 < count:
                coupling = multipliers[i + 1] / (multipliers[i + 1] + curvatures[i + 1])
                curvatures[i] += coupling * curvatures[i + 1]
                for axis in range(3):
                    linear_terms[i, axis] += coupling * linear_terms[i + 1, axis]
        for i in range(count):
            free_step_mm2 = 0.0  # the squared step to the minimum of that cost
            for axis in range(3):
                path_mm[i + 1, axis] = linear_terms[i, axis] / curvatures[i] - path_mm[i, axis]
                free_step_mm2 += path_mm[i + 1, axis] ** 2
            free_ratio = np.sqrt(free_step_mm2) / max_steps_mm[i]
            fraction = curvatures[i] / (curvatures[i] + multipliers[i])
            # A lower bound on the step's curvature, which lets a multiplier leave and reach 0.
            floor = min(weights[i], weights[max(i - 1, 0)]) / 2
            multipliers[i] = max((multipliers[i] + floor) * fraction * free_ratio - floor, 0.0)
            if iteration == iteration_count - 1:  # meet the limits exactly
                fraction = 1 / max(free_ratio, 1.0)
            for axis in range(3):
                path_mm[i + 1, axis] = path_mm[i, axis] + fraction * path_mm[i + 1, axis]
    return path_mm[1:]
