"""The leaf servo, which drives leaves to their setpoints in minimum time without collisions."""

import math

import numpy as np

from hil_drivers.core import clock
from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.jit import compile_inline, compile_kernel
from hil_drivers.devices.mlc import LeafTravelLimits, MlcLimits, clamp_leaf_pair

CHORD_ERROR_MM = 0.05  # maximum error of linear interpolation between servo steps
RAMP_MM_PER_S = 10.0  # typical speed of a breathing target, at which the lag is evaluated

# The step duration, the maximum speed change per step, and the maximum speed.
DriveLimits = tuple[float, float, float]


class LeafServo:
    """Drives the leaves to their setpoints in minimum time within `limits`, without collisions.

    A leaf's acceleration is constant within a step. Its stopping point, where it would come to rest
    if it braked now, only ever moves towards its setpoint, so the leaf neither overshoots nor
    leaves its travel range. Opposing leaves keep their stopping points the minimum gap apart, which
    keeps the leaves apart too.

    The leaves start closed on the axis. A control cycle of `cycle_ns` has `steps_per_cycle` steps.
    """

    def __init__(self, limits: MlcLimits, cycle_ns: int) -> None:
        cycle_s, acceleration = cycle_ns / clock.SECOND, limits.acceleration_mm_per_s2
        self.steps_per_cycle = math.ceil(cycle_s / math.sqrt(8 * CHORD_ERROR_MM / acceleration))
        step_s = cycle_s / self.steps_per_cycle
        self._drive = step_s, acceleration * step_s, float(limits.speed_mm_per_s)
        self._leaf_range = limits.room
        self.leaves_mm = np.outer([-0.5, 0.5], np.full(limits.pairs, limits.min_gap_mm))
        self._setpoints_mm = self.leaves_mm.copy()
        self._speeds = np.zeros_like(self.leaves_mm)
        self._stuck_mm: dict[tuple[int, int], float] = {}

    def update_setpoints(self, leaves_mm: FloatArray) -> None:
        """Set the setpoints to the nearest allowed `leaves_mm`; pairs with a NaN keep theirs."""
        _update_setpoints(self._setpoints_mm, leaves_mm, self._leaf_range)
        self._constrain_stuck_leaves()

    def jam_leaf(self, bank: int, pair: int) -> None:
        """Make leaf `pair` of `bank` brake and stop permanently."""
        leaf = bank, pair
        self._stuck_mm[leaf] = _get_stopping_point(
            self.leaves_mm[leaf], self._speeds[leaf], self._drive
        )
        self._constrain_stuck_leaves()

    def advance_step(self) -> None:
        """Advance the leaves by one servo step."""
        self.leaves_mm = self._compute_next_leaves_mm(self._speeds)

    def interpolate_leaves_mm(self, elapsed_s: float) -> FloatArray:
        """Return the (2, pairs) leaf positions `elapsed_s` into the next step."""
        step_s = self._drive[0]
        quadratic_mm = (
            self._compute_next_leaves_mm(self._speeds.copy())
            - self.leaves_mm
            - self._speeds * step_s
        )
        return self.leaves_mm + self._speeds * elapsed_s + quadratic_mm * (elapsed_s / step_s) ** 2

    def compute_lag_ns(self) -> int:
        """Return the lag of a leaf that follows a constant-speed ramp.

        The lag grows with speed by about speed / (2 × acceleration), for the braking distance.
        """
        speed = min(RAMP_MM_PER_S, self._drive[2] / 2)
        return clock.seconds_to_ns(_compute_ramp_lag_s(speed, self.steps_per_cycle, self._drive))

    def _constrain_stuck_leaves(self) -> None:
        """Hold each stuck leaf at its stopping point, and its opposite the minimum gap away."""
        for (bank, pair), position in self._stuck_mm.items():
            side, opposite = 1 - 2 * bank, (1 - bank, pair)
            gap_limit = side * position + self._leaf_range[0]
            self._setpoints_mm[opposite] = side * max(
                side * self._setpoints_mm[opposite], gap_limit
            )
            self._setpoints_mm[bank, pair] = position

    def _compute_next_leaves_mm(self, speeds: FloatArray) -> FloatArray:
        """Return the leaf positions after one step, and update `speeds` in place."""
        leaves_mm = self.leaves_mm.copy()
        _advance_leaves(leaves_mm, speeds, self._setpoints_mm, self._leaf_range[0], self._drive)
        return leaves_mm


@compile_kernel
def _update_setpoints(
    setpoints: FloatArray, requested: FloatArray, leaf_range: LeafTravelLimits
) -> None:
    for i in range(requested.shape[1]):
        if not (math.isnan(requested[0, i]) or math.isnan(requested[1, i])):
            setpoints[0, i], setpoints[1, i] = clamp_leaf_pair(
                requested[0, i], requested[1, i], leaf_range
            )


@compile_inline
def _compute_stopping_point(position: float, speed: float, drive: DriveLimits) -> float:
    """Return where a leaf at `position` with `speed` would stop if it braked now."""
    step_s, max_delta_v, _ = drive
    # The number of steps at full deceleration. One more step removes the remaining speed.
    full_steps = np.floor(abs(speed) / max_delta_v)
    distance = step_s * (
        abs(speed) * (full_steps + 0.5) - max_delta_v * full_steps * (full_steps + 1) / 2
    )
    return position + math.copysign(distance, speed)


@compile_kernel
def _get_stopping_point(position: float, speed: float, drive: DriveLimits) -> float:
    """Call the inlined `_compute_stopping_point` from Python."""
    return _compute_stopping_point(position, speed, drive)


@compile_inline
def _advance_leaf(
    position: float, speed: float, setpoint: float, drive: DriveLimits
) -> tuple[float, float]:
    """Return the next position and speed that bring the stopping point nearest to `setpoint`."""
    step_s, max_delta_v, max_speed = drive
    remaining = (setpoint - position - speed * step_s / 2) / (max_delta_v * step_s)
    full_steps = np.floor((math.sqrt(1 + 8 * abs(remaining)) - 1) / 2)
    desired_speed = math.copysign(
        max_delta_v * (full_steps / 2 + abs(remaining) / (full_steps + 1)), remaining
    )
    new_speed = min(
        max(desired_speed, speed - max_delta_v, -max_speed), speed + max_delta_v, max_speed
    )
    return position + (speed + new_speed) * step_s / 2, new_speed


@compile_kernel
def _advance_leaves(
    leaves: FloatArray, speeds: FloatArray, setpoints: FloatArray, gap: float, drive: DriveLimits
) -> None:
    for i in range(leaves.shape[1]):
        # The leaf that obstructs the other moves first, and the other keeps the minimum gap.
        low_obstructs = (
            _compute_stopping_point(leaves[0, i], speeds[0, i], drive) + gap > setpoints[1, i]
        )
        first, second, side = (0, 1, 1.0) if low_obstructs else (1, 0, -1.0)
        position, speed = _advance_leaf(
            leaves[first, i], speeds[first, i], setpoints[first, i], drive
        )
        leaves[first, i], speeds[first, i] = position, speed
        gap_limit = side * _compute_stopping_point(position, speed, drive) + gap
        setpoint = side * max(side * setpoints[second, i], gap_limit)
        position, speed = _advance_leaf(leaves[second, i], speeds[second, i], setpoint, drive)
        leaves[second, i], speeds[second, i] = position, speed


@compile_kernel
def _compute_ramp_lag_s(ramp_speed: float, steps_per_cycle: int, drive: DriveLimits) -> float:
    """Return the steady-state lag behind a ramp of `ramp_speed`, averaged over one cycle.

    The setpoint is updated once in each control cycle of `steps_per_cycle` steps.
    """
    step_s, max_delta_v, _ = drive
    position = speed = error_sum = 0.0
    for cycle in range(200 + int(50 * ramp_speed / max_delta_v)):
        setpoint, error_sum = ramp_speed * cycle * steps_per_cycle * step_s, 0.0
        for step in range(1, steps_per_cycle + 1):
            position, speed = _advance_leaf(position, speed, setpoint, drive)
            error_sum += setpoint + ramp_speed * step * step_s - position
    return error_sum / steps_per_cycle / ramp_speed
