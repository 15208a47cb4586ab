"""One axis of a Zaber controller: its trajectory, its motor and its encoder, in microsteps."""

from bisect import bisect
from math import copysign, inf, sqrt
from typing import NamedTuple


class CubicSegment(NamedTuple):
    """Motion at a constant jerk from `start_s`. The last segment of an axis is at rest."""

    start_s: float
    position: float
    velocity: float = 0
    acceleration: float = 0
    jerk: float = 0

    def evaluate_at(self, time_s: float) -> tuple[float, float]:
        """Return the position and the velocity at `time_s`."""
        t = time_s - self.start_s
        mean_velocity = self.velocity + t * (self.acceleration / 2 + t * self.jerk / 6)
        velocity = self.velocity + t * (self.acceleration + t * self.jerk / 2)
        return self.position + t * mean_velocity, velocity


class ZaberAxis:
    """An axis that starts in the middle of `travel`, with `max_speed` and `acceleration`.

    From `blocked_s` on, its carriage no longer follows its trajectory.
    """

    def __init__(self, travel: int, max_speed: float, acceleration: float) -> None:
        self.travel, self.max_speed, self.acceleration = travel, max_speed, acceleration
        self.blocked_s = inf
        self.flags: set[str] = set()
        self._segments = [CubicSegment(0, travel // 2)]

    @property
    def idle_s(self) -> float:
        """The time from which the trajectory is at rest."""
        return self._segments[-1].start_s

    def get_state(self, time_s: float) -> tuple[float, float]:
        """Return the trajectory's position and velocity at `time_s`."""
        index = max(bisect(self._segments, time_s, key=lambda segment: segment.start_s) - 1, 0)
        return self._segments[index].evaluate_at(time_s)

    def get_true_position(self, time_s: float) -> float:
        """Return the carriage's position at `time_s`."""
        return self.get_state(min(time_s, self.blocked_s))[0]

    def add_point(self, start_s: float, duration_s: float, position: float, speed: float) -> None:
        """From `start_s`, reach `position` at `speed` in `duration_s`, and then brake."""
        start, start_speed = self._truncate_segments(start_s)
        excess_speed = (position - start) / duration_s - start_speed
        acceleration = (6 * excess_speed - 2 * (speed - start_speed)) / duration_s
        jerk = (6 * (speed - start_speed) - 12 * excess_speed) / duration_s**2
        self._segments.append(CubicSegment(start_s, start, start_speed, acceleration, jerk))
        self._append_braking(start_s + duration_s, position, speed)

    def apply_braking(self, time_s: float) -> None:
        """Discard the trajectory after `time_s`, and decelerate to rest."""
        self._append_braking(time_s, *self._truncate_segments(time_s))

    def halt_at_carriage(self, time_s: float) -> None:
        """End the trajectory at `time_s`, at once and where the carriage is."""
        position = self.get_true_position(time_s)
        self._truncate_segments(time_s)
        self._segments.append(CubicSegment(time_s, position))

    def move_to(self, time_s: float, target: float) -> None:
        """Brake at `time_s`, and then move to `target` with a trapezoidal speed profile."""
        self.apply_braking(time_s)
        start_s, start, *_ = self._segments.pop()
        if distance := abs(target - start):
            peak = min(self.max_speed, sqrt(distance * self.acceleration))
            ramp_s, velocity = peak / self.acceleration, copysign(peak, target - start)
            self._segments += [
                CubicSegment(start_s, start, 0, velocity / ramp_s),
                CubicSegment(start_s + ramp_s, start + velocity * ramp_s / 2, velocity),
            ]
            cruise_end_s = start_s + max(distance / peak, ramp_s)
            self._append_braking(cruise_end_s, target - velocity * ramp_s / 2, velocity)
        else:
            self._segments.append(CubicSegment(start_s, start))

    def _truncate_segments(self, time_s: float) -> tuple[float, float]:
        """Remove the segments that start after `time_s`, and return the state at that time."""
        state = self.get_state(time_s)
        while self._segments[-1].start_s > time_s:
            self._segments.pop()
        return state

    def _append_braking(self, time_s: float, position: float, speed: float) -> None:
        duration_s = abs(speed) / self.acceleration
        self._segments += [
            CubicSegment(time_s, position, speed, -copysign(self.acceleration, speed)),
            CubicSegment(time_s + duration_s, position + speed * duration_s / 2),
        ]


class PvtSequence:
    """A live PVT sequence on `axes`, which executes its points one after the other."""

    def __init__(self, axes: list[ZaberAxis]) -> None:
        self.axes, self.is_corked = axes, False
        self._held: list[tuple[list[float], list[float], float]] = []  # while it is corked
        self._end_times_s: list[float] = []  # of the points that were started or scheduled
        self._ends_at_speed = False

    def count_queued_points(self, time_s: float) -> int:
        """Return the number of points that are not yet reached at `time_s`."""
        return len(self._held) + len(self._end_times_s) - bisect(self._end_times_s, time_s)

    def flag_underrun(self, time_s: float) -> None:
        """Set the flag ND if the points have run out at speed by `time_s`."""
        if self._ends_at_speed and time_s > self._end_times_s[-1]:
            self._ends_at_speed = False
            for axis in self.axes:
                axis.flags.add("ND")

    def add_point(
        self, time_s: float, positions: list[float], speeds: list[float], duration_s: float
    ) -> None:
        """Queue, at `time_s`, a point of `positions` and `speeds` that takes `duration_s`."""
        if self.is_corked:
            self._held.append((positions, speeds, duration_s))
            return
        is_running = self._end_times_s and self._end_times_s[-1] >= time_s
        idle_s = max(time_s, *(axis.idle_s for axis in self.axes))
        start_s = self._end_times_s[-1] if is_running else idle_s
        for axis, position, speed in zip(self.axes, positions, speeds, strict=True):
            axis.add_point(start_s, duration_s, position, speed)
        self._end_times_s.append(start_s + duration_s)
        self._ends_at_speed = any(speeds)

    def uncork(self, time_s: float) -> None:
        """Start executing the held points at `time_s`."""
        held, self._held, self.is_corked = self._held, [], False
        for point in held:
            self.add_point(time_s, *point)
