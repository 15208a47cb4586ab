"""Grbl's motion control: the look-ahead planner and the step generator."""

from array import array
from collections import deque
from dataclasses import dataclass
from math import ceil, hypot, inf, sqrt

import numpy as np

from hil_drivers.core.arrays import FloatArray
from hil_simulators.emulators.grbl.gcode import LinearMove
from hil_simulators.emulators.grbl.settings import GrblSettings

MIN_SPEED_MM_PER_S = 1 / 60
Vector = tuple[float, float, float]
Ramp = tuple[float, float, float]  # acceleration, and the block's remaining mm and speed at its end

SLICE_S = 0.01  # a step segment lasts a whole number of these, unless its block ends
MIN_SEGMENT_STEPS = 1.25
SEGMENT_BUFFER_SIZE = 5  # so a feed hold starts braking about 50 ms late


@dataclass(slots=True)
class PlannerBlock:
    """One planned linear move. Lengths are in mm and times in s."""

    end: Vector  # in steps
    step_ratios: Vector  # steps of each axis per step of the dominant axis
    remaining_steps: float  # of the dominant axis, that are not yet in a segment
    step_mm: float
    direction: Vector
    speed: float
    acceleration: float
    junction_speed: float = 0  # maximum speed at the junction with the previous block
    entry_speed: float = 0  # maximum entry speed that allows a stop by the end of the queue
    carried_s: float = 0  # time of the partial step that the last segment left to the next


class GrblPlanner:
    """The queue of planned moves, with look-ahead over their junctions."""

    def __init__(self, settings: GrblSettings) -> None:
        self.settings = settings
        self.blocks: deque[PlannerBlock] = deque()
        self._end: Vector = (0, 0, 0)

    def reset_queue(self, steps: Vector) -> None:
        """Discard all blocks, and plan the next move from the step count `steps`."""
        self.blocks.clear()
        self._end = steps

    def add_move(self, move: LinearMove) -> None:
        """Append `move` to the queue. A move of zero steps is dropped and takes no time."""
        (x, y, z), (per_x, per_y, per_z) = move.target_mm, self.settings.get_axis_values(100)
        end = round(x * per_x), round(y * per_y), round(z * per_z)
        x, y, z = end[0] - self._end[0], end[1] - self._end[1], end[2] - self._end[2]
        if not (steps := int(max(abs(x), abs(y), abs(z)))):
            return
        length = hypot(x / per_x, y / per_y, z / per_z)
        direction = x / per_x / length, y / per_y / length, z / per_z / length
        feed = min(
            move.feed * length if move.is_inverse_time else move.feed,
            self._compute_limit(110, direction),
        )
        speed, step_ratios = max(feed / 60, MIN_SPEED_MM_PER_S), (x / steps, y / steps, z / steps)
        block = PlannerBlock(
            end,
            step_ratios,
            steps,
            length / steps,
            direction,
            speed,
            self._compute_limit(120, direction),
        )
        if self.blocks:
            last = self.blocks[-1]
            block.junction_speed = min(
                speed, last.speed, self._compute_junction_speed(last.direction, direction)
            )
        self.blocks.append(block)
        self._end = end
        self._update_entry_speeds()

    def _compute_limit(self, setting: int, direction: Vector) -> float:
        """Return the largest value along `direction` that keeps each axis within its limit.

        `setting` is the number of the X axis's limit: 110 for speed or 120 for acceleration.
        """
        (x, y, z), (max_x, max_y, max_z) = direction, self.settings.get_axis_values(setting)
        return 1 / max(abs(x) / max_x, abs(y) / max_y, abs(z) / max_z)

    def _compute_junction_speed(self, incoming: Vector, outgoing: Vector) -> float:
        """Return the maximum speed on an arc that deviates from the corner by $11."""
        x, y, z = outgoing[0] - incoming[0], outgoing[1] - incoming[1], outgoing[2] - incoming[2]
        if (direction_change := hypot(x, y, z)) < 1e-3:
            return inf
        cosine = sqrt(max(1 - direction_change**2 / 4, 0))  # cosine of half the change of direction
        radius = self.settings[11] * cosine / (1 - cosine)
        return sqrt(
            self._compute_limit(
                120, (x / direction_change, y / direction_change, z / direction_change)
            )
            * radius
        )

    def _update_entry_speeds(self) -> None:
        """Update the entry speeds backwards, so that the motion can stop at the queue's end."""
        speed = 0.0
        for block in reversed(self.blocks):
            braking = 2 * block.acceleration * block.remaining_steps * block.step_mm
            speed = min(block.junction_speed, sqrt(speed**2 + braking))
            if speed == block.entry_speed:
                break
            block.entry_speed = speed


class StepGenerator:
    """Executes the blocks of `planner` as step segments, and records the true position.

    `max_step_period_s` is the longest time between steps, and `second_ns` the true duration of one
    second of the board's clock.
    """

    def __init__(self, planner: GrblPlanner, max_step_period_s: float, second_ns: float) -> None:
        self._planner, self._longest_step_s, self._second_ns = planner, max_step_period_s, second_ns
        self._segments: deque[tuple[float, Vector]] = deque()  # end time and step count of each
        self._last: tuple[float, Vector] = (0, (0, 0, 0))  # end of the last finished segment
        self._step_offset = (0.0, 0.0, 0.0)  # true position in steps minus the step count
        self._history = array("d", [0, 0, 0, 0])
        self.speed = 0.0  # in mm/s, at the end of the newest segment
        self.is_braking = False
        self.due_ns = inf  # end time of the running segment

    @property
    def is_running(self) -> bool:
        """Whether a segment is being executed."""
        return bool(self._segments)

    def start_motion(self, now_ns: float) -> None:
        """Start executing the planner's blocks at `now_ns`, or refill the segments if running."""
        if not self._segments:
            self._record_position(now_ns, self._last[1])
        self._fill_segments()

    def finish_segment(self) -> None:
        """Complete the running segment, which ends at `due_ns`, and refill the segment buffer."""
        self._record_position(*self._segments.popleft())
        self._fill_segments()

    def abort_motion(self, now_ns: float) -> None:
        """Stop instantly at `now_ns`, and discard all segments and planner blocks."""
        self._record_position(now_ns, self.get_step_count(now_ns))
        self._segments.clear()
        self._planner.reset_queue(self._last[1])
        self.speed, self.is_braking, self.due_ns = 0.0, False, inf

    def set_step_count(self, now_ns: float, steps: Vector) -> None:
        """Assign the step count `steps` to the position at `now_ns`, without moving."""
        x, y, z = np.subtract(self.get_true_steps(now_ns), steps).tolist()
        self._step_offset, self._last = (x, y, z), (now_ns, steps)
        self._planner.reset_queue(steps)

    def get_step_count(self, now_ns: float) -> Vector:
        """Return the firmware's step count of each axis at `now_ns`."""
        start_ns, start = self._last
        end_ns, end = self._segments[0] if self._segments else (inf, start)
        fraction = (now_ns - start_ns) / (end_ns - start_ns)
        x, y, z = (round(a + fraction * (b - a)) for a, b in zip(start, end, strict=True))
        return x, y, z

    def get_true_steps(self, now_ns: float) -> list[float]:
        """Return the true position of each axis at `now_ns`, in steps from the initial one."""
        return [a + b for a, b in zip(self.get_step_count(now_ns), self._step_offset, strict=True)]

    def interpolate_history(self, times_ns: FloatArray) -> FloatArray:
        """Return the true (n, 3) positions at `times_ns`, in whole steps from the initial one."""
        pending_knots = [[ns, *np.add(steps, self._step_offset)] for ns, steps in self._segments]
        knots_ns, *axes = np.vstack([np.reshape(self._history.tolist(), (-1, 4)), *pending_knots]).T
        return np.rint(np.column_stack([np.interp(times_ns, knots_ns, axis) for axis in axes]))

    def _record_position(self, time_ns: float, steps: Vector) -> None:
        self._last = time_ns, steps
        (x, y, z), (dx, dy, dz) = steps, self._step_offset
        self._history.extend((time_ns, x + dx, y + dy, z + dz))

    def _fill_segments(self) -> None:
        blocks, segments = self._planner.blocks, self._segments
        while (
            blocks and len(segments) < SEGMENT_BUFFER_SIZE and (self.speed or not self.is_braking)
        ):
            block = blocks[0]
            duration_s = self._take_segment(block, blocks[1].entry_speed if len(blocks) > 1 else 0)
            (x, y, z), (dx, dy, dz) = block.end, block.step_ratios
            remaining = ceil(block.remaining_steps)
            end_ns = (segments[-1] if segments else self._last)[0] + duration_s * self._second_ns
            steps = x - remaining * dx, y - remaining * dy, z - remaining * dz
            if duration_s:
                segments.append((end_ns, steps))
            if not remaining:
                blocks.popleft()
        self.due_ns = segments[0][0] if segments else inf

    def _take_segment(self, block: PlannerBlock, exit_speed: float) -> float:
        """Remove one segment from `block`, and return the duration in s of its whole steps."""
        whole_steps = ceil(block.remaining_steps)
        ramps = _plan_ramps(block, self.speed, None if self.is_braking else exit_speed)
        duration_s, remaining_mm, self.speed = _integrate_segment(block, self.speed, ramps)
        block.remaining_steps = round(remaining_mm / block.step_mm, 6)
        if (step_count := whole_steps - ceil(block.remaining_steps)) <= 0:  # a hold ends mid-step
            return 0.0
        step_s = (duration_s + block.carried_s) / (whole_steps - block.remaining_steps)
        block.carried_s = (ceil(block.remaining_steps) - block.remaining_steps) * step_s
        return step_count * min(step_s, self._longest_step_s)


def _plan_ramps(block: PlannerBlock, speed: float, exit_speed: float | None) -> list[Ramp]:
    """Return the ramps that take the rest of `block` from `speed` to `exit_speed`, last first.

    An `exit_speed` of None is a feed hold, which brakes at once.
    """
    acceleration, length_mm = block.acceleration, block.remaining_steps * block.step_mm
    gain = 2 * acceleration * length_mm  # the most that the squared speed can change
    if exit_speed is None:
        stop_mm = max(length_mm - speed**2 / (2 * acceleration), 0)
        return [(-acceleration, stop_mm, sqrt(max(speed**2 - gain, 0)))]
    if speed**2 + gain <= exit_speed**2:
        return [(acceleration, 0, sqrt(speed**2 + gain))]
    peak = min(block.speed, sqrt((speed**2 + exit_speed**2 + gain) / 2))
    braking_mm = min((peak**2 - exit_speed**2) / (2 * acceleration), length_mm)
    ramps = [(-acceleration, 0.0, exit_speed), (0.0, braking_mm, peak)]
    if peak > speed + 1e-9:
        cruise_mm = length_mm - (peak**2 - speed**2) / (2 * acceleration)
        ramps.append((acceleration, max(cruise_mm, braking_mm), peak))
    return ramps


def _integrate_segment(
    block: PlannerBlock, speed: float, ramps: list[Ramp]
) -> tuple[float, float, float]:
    """Follow `ramps` from `speed` for one segment of `block`, as Grbl does.

    Return the segment's duration in s, and the block's remaining mm and the speed at its end.
    A segment is extended slice by slice until it has `MIN_SEGMENT_STEPS`. Grbl times the end of an
    acceleration ramp over the distance from the segment's start, so it counts that of any earlier
    slice twice. Each ramp that ends below about 125 steps/s therefore takes longer than planned.
    """
    start_mm = remaining_mm = block.remaining_steps * block.step_mm
    last_mm, required_mm = ramps[0][1], start_mm - MIN_SEGMENT_STEPS * block.step_mm
    elapsed_s, slice_end_s = 0.0, SLICE_S
    while True:
        acceleration, end_mm, end_speed = ramps[-1]
        span_s = slice_end_s - elapsed_s
        next_speed = speed + acceleration * span_s
        next_mm = remaining_mm - span_s * (speed + next_speed) / 2
        if next_mm > end_mm and next_speed > 0:
            elapsed_s, remaining_mm, speed = slice_end_s, next_mm, next_speed
        else:
            timed_mm = (start_mm if acceleration > 0 else remaining_mm) - end_mm
            elapsed_s += 2 * timed_mm / (speed + end_speed)
            remaining_mm, speed = end_mm, end_speed
            ramps.pop()
        if remaining_mm <= last_mm or (elapsed_s >= slice_end_s and remaining_mm <= required_mm):
            return elapsed_s, remaining_mm, speed
        if elapsed_s >= slice_end_s:
            slice_end_s += SLICE_S
