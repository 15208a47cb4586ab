"""Converts a path to position-velocity-time (PVT) points, and keeps those on the host's clock."""

from bisect import bisect
from math import ceil
from typing import NamedTuple

import numpy as np

from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.clock import SECOND
from hil_drivers.core.errors import InputError
from hil_drivers.devices.stage.base import StageLimits, StagePath
from hil_drivers.devices.stage.lag import StageLagFilter, clip_magnitude

SEGMENT_S, TIME_RESOLUTION_S = 0.05, 0.0001
LOOKAHEAD_S = 1.0  # duration of the points that are sent in advance
MIN_LEAD_IN_S = 0.1  # so that the second point arrives well before the first is reached
MIN_QUEUED_S = 0.02  # with less motion queued, the next point may arrive too late
MAX_CORRECTION_FRACTION = 0.01  # of a segment's duration, that may be used to correct the lag
# A slower stage says little about its lag, and a larger deviation is a stall, not a lag.
MIN_OBSERVED_SPEED_MM_PER_S, MAX_OBSERVED_DEVIATION_MM = 0.5, 1.0
RAMP_DURATIONS_S = SEGMENT_S * 1.2 ** np.arange(60)  # the candidates for an untimed segment
SAMPLE_FRACTIONS = np.linspace(0, 1, 9)[:, None, None]  # where a segment is checked


class PvtPoint(NamedTuple):
    """A position and a velocity for each axis. Each may also be an (n, axes) array of points."""

    position_mm: FloatArray
    velocity_mm_per_s: FloatArray

    @classmethod
    def create_at_rest(cls, position_mm: FloatArray) -> PvtPoint:
        """Return the point at `position_mm` with no velocity."""
        return cls(position_mm, np.zeros_like(position_mm))


def evaluate_segment(
    start: PvtPoint, end: PvtPoint, duration_s: FloatArray | float, fraction: FloatArray | float
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the position, velocity and acceleration at `fraction` of a cubic segment.

    The segment leads from `start` to `end` in `duration_s`.
    """
    (start_mm, start_velocity), (end_mm, end_velocity) = start, end
    mean_velocity = (end_mm - start_mm) / duration_s
    quadratic = 3 * mean_velocity - 2 * start_velocity - end_velocity
    cubic = start_velocity + end_velocity - 2 * mean_velocity
    travelled = fraction * (start_velocity + fraction * (quadratic + fraction * cubic))
    return (
        start_mm + duration_s * travelled,
        start_velocity + fraction * (2 * quadratic + 3 * fraction * cubic),
        (2 * quadratic + 6 * fraction * cubic) / duration_s,
    )


def compute_limit_fractions(
    start: PvtPoint, end: PvtPoint, durations_s: FloatArray, limits: StageLimits
) -> FloatArray:
    """Return the fraction of the travel, speed and acceleration in `limits` that segments use.

    The segments lead from `start` to `end` in `durations_s`. The result is (3, segment, axis).
    """
    assert limits.travel_start_mm is not None
    motion = evaluate_segment(start, end, durations_s[:, None], SAMPLE_FRACTIONS)
    half_mm = limits.travel_mm / 2
    fractions = (
        (motion[0] - limits.travel_start_mm - half_mm) / half_mm,
        motion[1] / limits.speed_mm_per_s,
        motion[2] / limits.acceleration_mm_per_s2,
    )
    return np.abs(fractions).max(axis=1) - 1e-9


def find_ramp_duration_s(start: PvtPoint, position_mm: FloatArray, limits: StageLimits) -> float:
    """Return a short duration of a segment from `start` to rest at `position_mm`, within `limits`.

    Only the limits on speed and acceleration apply.
    """
    end = PvtPoint.create_at_rest(position_mm)
    fractions = compute_limit_fractions(start, end, RAMP_DURATIONS_S, limits)[1:].max(axis=(0, 2))
    return float(RAMP_DURATIONS_S[np.append(fractions[:-1] <= 1, True).argmax()])


class PvtTrajectory:
    """A cubic spline through `path` with a point every `SEGMENT_S`, which ends at rest.

    If the path ends at speed, a last segment overshoots its end and returns. The constructor raises
    `InputError` if the spline exceeds `limits`.
    """

    def __init__(self, path: StagePath, limits: StageLimits) -> None:
        from scipy.interpolate import CubicSpline  # slow to import

        limits.check_path(path)
        end_s = max(float(path.times_s[-1]), SEGMENT_S)
        times_s = np.linspace(0, end_s, ceil(end_s / SEGMENT_S - 1e-9) + 1)
        positions_mm = path.interpolate_mm(times_s)
        velocities = np.array(CubicSpline(times_s, positions_mm)(times_s, 1), float)
        last = PvtPoint(positions_mm[-1], velocities[-1])
        run_out_s = find_ramp_duration_s(last, last.position_mm, limits)
        self.limits, self.times_s = limits, np.append(times_s, end_s + run_out_s)
        self._points = np.pad([positions_mm, velocities], ((0, 0), (0, 1), (0, 0)))
        self._points[0, -1] = last.position_mm
        self._check_limits()

    def get_points(self, index: int | slice) -> PvtPoint:
        """Return the point at `index`, or the points in a slice."""
        return PvtPoint(*self._points[:, index])

    def _check_limits(self) -> None:
        starts, ends = self.get_points(slice(-1)), self.get_points(slice(1, None))
        fractions = compute_limit_fractions(starts, ends, np.diff(self.times_s), self.limits)
        for name, fraction in zip(("travel", "speed", "acceleration"), fractions, strict=True):
            index, axis = np.unravel_index(fraction.argmax(), fraction.shape)
            if fraction.max() > 1:
                raise InputError(
                    f"A smooth curve through the path needs {fraction.max():.1%} of the stage's "
                    f"{name} on axis {axis + 1}, at {self.times_s[index]:.2f} s. Use a smaller, "
                    "slower or smoother motion."
                )


class PvtPacer:
    """Times the points of `trajectory`, whose time 0 is `start_ns`, for a stage at `position_mm`.

    The stage is at rest until it receives the first point at `arrival_ns`. That point is the
    earliest one that it can reach on schedule. Later segments are lengthened or shortened to cancel
    the drift of the controller's clock.
    """

    def __init__(
        self, trajectory: PvtTrajectory, start_ns: int, arrival_ns: int, position_mm: FloatArray
    ) -> None:
        self._trajectory, self._start_ns, self._lag = trajectory, start_ns, StageLagFilter()
        self._points = [PvtPoint.create_at_rest(position_mm)]  # the start, and those sent so far
        self._end_times_s = [self._to_path_time_s(arrival_ns)]  # of each point, with no lag
        self._index, self._lead_in_s = self._plan_lead_in()

    @property
    def is_finished(self) -> bool:
        """Whether every point has been taken."""
        return self._index == len(self._trajectory.times_s)

    def get_queued_s(self, now_ns: int) -> float:
        """Return the predicted duration of the motion that is still queued at `now_ns`."""
        return self._predict_queue_end_s() - self._to_path_time_s(now_ns)

    def take_next_point(self) -> tuple[PvtPoint, float]:
        """Return the next point, and the duration in s of the segment that leads to it."""
        times_s, index = self._trajectory.times_s, self._index
        duration_s = self._lead_in_s
        if len(self._points) > 1:
            nominal_s = times_s[index] - times_s[index - 1]
            remaining_s = (times_s[index] - self._predict_queue_end_s()) / (1 + self._lag.rate)
            bound_s = MAX_CORRECTION_FRACTION * nominal_s
            duration_s = nominal_s + clip_magnitude(remaining_s - nominal_s, bound_s)
        duration_s = round(duration_s / TIME_RESOLUTION_S) * TIME_RESOLUTION_S
        self._points.append(self._trajectory.get_points(index))
        self._end_times_s.append(self._end_times_s[-1] + duration_s)
        self._index += 1
        return self._points[-1], duration_s

    def observe_position(self, time_ns: int, position_mm: FloatArray) -> None:
        """Correct the lag estimate with the encoder's `position_mm` at `time_ns`."""
        time_s = self._to_path_time_s(time_ns)
        time_s -= self._lag.predict_lag_s(time_s)
        if not 0 < (index := bisect(self._end_times_s, time_s)) < len(self._end_times_s):
            return
        start_s, end_s = self._end_times_s[index - 1 : index + 1]
        start, end = self._points[index - 1 : index + 1]
        fraction = (time_s - start_s) / (end_s - start_s)
        expected_mm, velocity, _ = evaluate_segment(start, end, end_s - start_s, fraction)
        speed, behind_mm = float(velocity @ velocity) ** 0.5, expected_mm - position_mm
        if speed > MIN_OBSERVED_SPEED_MM_PER_S and max(abs(behind_mm)) < MAX_OBSERVED_DEVIATION_MM:
            self._lag.update_lag(time_s, float(behind_mm @ velocity) / speed**2, speed)

    def _plan_lead_in(self) -> tuple[int, float]:
        """Return the index of the first point to send, and the duration of its segment."""
        trajectory, start, start_s = self._trajectory, self._points[0], self._end_times_s[0]
        first = int(np.searchsorted(trajectory.times_s, start_s + MIN_LEAD_IN_S))
        for window_start in range(first, len(trajectory.times_s), 100):
            window = slice(window_start, window_start + 100)
            durations_s = trajectory.times_s[window] - start_s
            ends = trajectory.get_points(window)
            fractions = compute_limit_fractions(start, ends, durations_s, trajectory.limits)
            for offset in np.flatnonzero(fractions.max(axis=(0, 2)) <= 1):
                return window_start + int(offset), float(durations_s[offset])
        end_mm = trajectory.get_points(-1).position_mm
        return len(trajectory.times_s) - 1, find_ramp_duration_s(start, end_mm, trajectory.limits)

    def _predict_queue_end_s(self) -> float:
        return self._end_times_s[-1] + self._lag.predict_lag_s(self._end_times_s[-1])

    def _to_path_time_s(self, now_ns: int) -> float:
        return (now_ns - self._start_ns) / SECOND
