"""Keeps Grbl on a path's schedule, and reconstructs its motion between status reports."""

from bisect import bisect
from math import ceil, dist

import numpy as np

from hil_drivers.core.arrays import AnyArray, FloatArray
from hil_drivers.core.clock import SECOND
from hil_drivers.devices.stage.base import StagePath
from hil_drivers.devices.stage.grbl.machine import GrblMachineLimits, GrblMotionProfile
from hil_drivers.devices.stage.lag import POSITION_SD_MM, StageLagFilter, clip_magnitude

LEAD_NOISE_SD_S = 0.002  # standard deviation of the change in Grbl's lead between reports
GUESS_SD_S = 0.05  # standard deviation of an initial guess; a larger jump between two is a pause
DERIVATIVE_STEP_S, ITERATION_COUNT = 0.002, 5
# How far a report's position, and the interval between two reports, may differ from the profile.
POSITION_TOLERANCE_MM, INTERVAL_TOLERANCE = 0.05, 0.1

LOOKAHEAD_S = 1.0  # duration of the moves that are sent in advance
START_DELAY_S = 0.005  # from sending a move to a stage at rest until it starts
MAX_CORRECTION_FRACTION = 0.1  # of a move's duration, that may be used to correct the lag


def compute_profile_correction_mm(
    profile: GrblMotionProfile,
    timestamps_s: FloatArray,
    reported_mm: FloatArray,
    guess_s: FloatArray,
    times_s: FloatArray,
) -> FloatArray:
    """Return `profile` at `times_s`, less a spline through its positions at the status reports.

    Reports are too sparse to show a jerk, but Grbl's step count cannot leave the moves that it was
    sent. The reports, `reported_mm` at `timestamps_s`, show when it passed along them; `guess_s` is
    the approximate profile time of each. The correction is 0 at every report, and between two
    reports that do not both match the profile.
    """
    from scipy.interpolate import CubicSpline  # slow to import

    profile_times_s = timestamps_s + _fit_leads_s(
        profile, timestamps_s, reported_mm, guess_s - timestamps_s
    )
    expected_mm = profile.compute_positions_mm(profile_times_s)
    on_path = np.linalg.norm(reported_mm - expected_mm, axis=1) < POSITION_TOLERANCE_MM
    on_path &= profile_times_s > 0  # the start depends on when each of the first moves arrived
    on_time = np.abs(np.diff(profile_times_s) / np.diff(timestamps_s) - 1) < INTERVAL_TOLERANCE
    is_confirmed = (on_path[:-1] & on_path[1:] & on_time)[
        np.searchsorted(timestamps_s[1:-1], times_s)
    ]
    modelled_mm = profile.compute_positions_mm(np.interp(times_s, timestamps_s, profile_times_s))
    return is_confirmed[:, None] * (modelled_mm - CubicSpline(timestamps_s, expected_mm)(times_s))


def _fit_leads_s(
    profile: GrblMotionProfile,
    timestamps_s: FloatArray,
    reported_mm: FloatArray,
    guess_s: FloatArray,
) -> FloatArray:
    """Fit how far the profile's time is ahead of `timestamps_s`, by Gauss-Newton from `guess_s`.

    A report at high speed determines its own lead, and one at low speed takes that of its
    neighbours.
    """
    from scipy.linalg import solveh_banded

    coupling = np.pad(np.abs(np.diff(guess_s)) < GUESS_SD_S, 1) / LEAD_NOISE_SD_S**2
    leads_s = guess_s
    for _ in range(ITERATION_COUNT):
        profile_times_s = timestamps_s + leads_s
        velocity = (
            profile.compute_positions_mm(profile_times_s + DERIVATIVE_STEP_S)
            - profile.compute_positions_mm(profile_times_s - DERIVATIVE_STEP_S)
        ) / (2 * DERIVATIVE_STEP_S)
        weight = (velocity**2).sum(axis=1) / POSITION_SD_MM**2
        gradient = (velocity * (reported_mm - profile.compute_positions_mm(profile_times_s))).sum(
            axis=1
        ) / POSITION_SD_MM**2
        bands = -coupling[:-1], coupling[:-1] + coupling[1:] + weight + 1 / GUESS_SD_S**2
        leads_s = solveh_banded(bands, weight * leads_s + gradient + guess_s / GUESS_SD_S**2)
    return leads_s


class PathPacer:
    """Generates the G-code that keeps Grbl, which follows a path and not a clock, on schedule.

    The path is divided into timed moves. Each has enough steps for Grbl to honour its duration, and
    is lengthened or shortened to end on schedule, using a lag estimate that the status reports
    correct.
    """

    def __init__(self, path: StagePath, machine: GrblMachineLimits, move_s: float) -> None:
        """Divide `path`, in the coordinates of `machine`, into moves that last `move_s`."""
        self.start_ns = 0
        self._machine, self._move_s = machine, move_s
        times_s = move_s * np.arange(max(ceil(path.times_s[-1] / move_s - 1e-9), 1) + 1)
        min_steps = ceil(move_s * (1 + MAX_CORRECTION_FRACTION) * machine.MIN_STEPS_PER_S)
        steps = enforce_minimum_steps(
            path.interpolate_mm(times_s) * machine.steps_per_mm, min_steps
        )
        points_mm = steps / machine.steps_per_mm
        self._points_mm: list[list[float]] = points_mm.tolist()
        self._ramps_s = _estimate_ramp_losses_s(points_mm, move_s, machine.acceleration).tolist()
        self._end_times_s = [0.0]  # when each point sent so far would be reached with no lag
        self._lag = StageLagFilter()
        self._lags_s = [(0.0, START_DELAY_S)]  # (time, predicted lag) at each report

    @property
    def is_finished(self) -> bool:
        """Whether every move has been generated."""
        return len(self._end_times_s) == len(self._points_mm)

    def needs_next_move(self, now_ns: int) -> bool:
        """Return whether less than `LOOKAHEAD_S` of motion is queued at `now_ns`."""
        return self._predict_queue_end_s() < self._to_path_time_s(now_ns) + LOOKAHEAD_S

    def format_next_move(self, now_ns: int) -> str:
        """Return the G-code of the next move, sent at `now_ns` and timed to end on schedule."""
        underrun_s = self._to_path_time_s(now_ns) + START_DELAY_S - self._predict_queue_end_s()
        if underrun_s > 0:
            self._lag.restart_from_rest(underrun_s)
        index = len(self._end_times_s)
        remaining_s = (index * self._move_s - self._predict_queue_end_s()) / (1 + self._lag.rate)
        duration_s = self._move_s + clip_magnitude(
            remaining_s - self._move_s, MAX_CORRECTION_FRACTION * self._move_s
        )
        self._end_times_s.append(self._end_times_s[-1] + duration_s)
        return self._machine.format_move(
            self._points_mm[index], duration_s - self._ramps_s[index - 1]
        )

    def observe_position(self, time_ns: int, position_mm: list[float]) -> None:
        """Correct the lag estimate with a report of `position_mm` at `time_ns`."""
        timestamp_s = self._to_path_time_s(time_ns)
        time_s = timestamp_s - self._lag.predict_lag_s(
            timestamp_s - self._lag.predict_lag_s(timestamp_s)
        )
        self._lags_s.append((timestamp_s, timestamp_s - time_s))
        if not 0 < (index := bisect(self._end_times_s, time_s)) < len(self._end_times_s):
            return
        move_start_s, move_end_s = self._end_times_s[index - 1 : index + 1]
        start_mm, end_mm = self._points_mm[index - 1 : index + 1]
        if length_mm := dist(start_mm, end_mm):
            axes = zip(start_mm, end_mm, position_mm, strict=True)
            fraction = sum((end - start) * (mm - start) for start, end, mm in axes) / length_mm**2
            residual_s = time_s - move_start_s - fraction * (move_end_s - move_start_s)
            self._lag.update_lag(time_s, residual_s, length_mm / (move_end_s - move_start_s))

    def compute_spline_correction_mm(
        self, timestamps_ns: AnyArray, reported_mm: FloatArray, times_ns: AnyArray
    ) -> FloatArray:
        """Return the correction at `times_ns` to a spline through the status reports.

        The reports are `reported_mm` at `timestamps_ns`, and the correction follows the moves sent
        so far.
        """
        timestamps_s, times_s = ((ns - self.start_ns) / SECOND for ns in (timestamps_ns, times_ns))
        sent_count = len(self._end_times_s) - 1
        feeds_s = np.diff(self._end_times_s) - self._ramps_s[:sent_count]
        profile = GrblMotionProfile(
            np.array(self._points_mm[: sent_count + 1]), feeds_s, self._machine
        )
        unlagged_s = timestamps_s - np.interp(timestamps_s, *np.transpose(self._lags_s))
        guess_s = unlagged_s + np.interp(
            unlagged_s, self._end_times_s, profile.times_s - self._end_times_s
        )
        return compute_profile_correction_mm(profile, timestamps_s, reported_mm, guess_s, times_s)

    def _predict_queue_end_s(self) -> float:
        return self._end_times_s[-1] + self._lag.predict_lag_s(self._end_times_s[-1])

    def _to_path_time_s(self, now_ns: int) -> float:
        return (now_ns - self.start_ns) / SECOND


def enforce_minimum_steps(ideal_steps: FloatArray, min_steps: int) -> FloatArray:
    """Round `ideal_steps`, shaped (n, axes), so that each move but the last has `min_steps`.

    During a pause, the axis with the largest range steps back and forth.
    """
    steps, main_axis = np.rint(ideal_steps), int(np.ptp(ideal_steps, axis=0).argmax())
    rows, targets = steps.tolist(), ideal_steps[:, main_axis].tolist()
    for previous, row, target in zip(rows, rows[1:-1], targets[1:], strict=False):
        if max(abs(a - b) for a, b in zip(row, previous, strict=True)) < min_steps:
            row[main_axis] = previous[main_axis] + (
                min_steps if target > previous[main_axis] else -min_steps
            )
    return np.array(rows)


def _estimate_ramp_losses_s(
    points_mm: FloatArray, move_s: float, acceleration: FloatArray
) -> FloatArray:
    """Estimate the time that each move loses to ramps. Grbl takes a corner at the lower speed."""
    velocity = np.pad(np.diff(points_mm, axis=0) / move_s, ((1, 1), (0, 0)))
    speed = np.maximum(np.linalg.norm(velocity, axis=1), 1e-9)
    heading = velocity / speed[:, None]
    is_forward = (heading[1:] * heading[:-1]).sum(axis=1) > 0
    corner, speed = np.minimum(speed[1:], speed[:-1]) * is_forward, speed[1:-1]
    ramps = (speed - corner[:-1]) ** 2 + (speed - corner[1:]) ** 2
    losses_s = ramps / (2 * speed) * (np.abs(heading[1:-1]) / acceleration).max(axis=1)
    return np.minimum(losses_s, move_s / 3)
