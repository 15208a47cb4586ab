"""A predictor's past estimates, and the displacements that followed each of them.

A step is the typical interval between estimates. A path is a position at each of `HORIZON_COUNT`
horizons: 0, then multiples of the step, then geometrically spaced up to at least 8 s.
"""

import numpy as np

from hil_drivers.core.arrays import FloatArray, IntArray
from hil_drivers.core.jit import compile_kernel

HISTORY_CAPACITY = 4096  # estimate n is stored in row n % HISTORY_CAPACITY
MIN_HORIZONS_S = np.r_[0, np.geomspace(0.02, 8, 24)]
HORIZON_COUNT = len(MIN_HORIZONS_S)
DEFAULT_STEP_S = 0.1  # assumed until there are two estimates
BASELINE_MEMORY_S = 20.0  # time constant of the mean position and of the range
MEAN, LOW, HIGH = range(3)


class PositionHistory:
    """A ring buffer of position estimates, with their running statistics."""

    def __init__(self) -> None:
        self.count, self.row, self.step_s = 0, 0, DEFAULT_STEP_S  # `row` holds the latest estimate
        # The interval before the latest estimate, and whether it was a dropout.
        self.gap_s, self.is_after_dropout = 0.0, False
        self.samples = np.zeros((HISTORY_CAPACITY, 4))  # time in s, then position
        self.extent_mm = np.zeros((3, 3))  # MEAN, LOW and HIGH
        self.horizons_s = np.zeros(HORIZON_COUNT)
        # From each estimate to each horizon after it. An entry may hold a forecast until observed.
        self.displacements_mm = np.zeros((HISTORY_CAPACITY, HORIZON_COUNT, 3))
        # For each horizon, the range of estimates whose displacement has just been observed.
        self.resolved_ranges = np.zeros((HORIZON_COUNT, 2), np.int64)

    def add_sample(self, time_s: float, position_mm: FloatArray) -> None:
        """Append the (3,) `position_mm` at `time_s`, and update the statistics."""
        self.count, self.row = self.count + 1, self.count % HISTORY_CAPACITY
        self.samples[self.row, 0], self.samples[self.row, 1:] = time_s, position_mm
        state = self.extent_mm, self.horizons_s, self.displacements_mm, self.resolved_ranges
        self.step_s, self.gap_s, self.is_after_dropout = _update_statistics(
            self.samples, self.count, *state
        )

    @property
    def position_mm(self) -> FloatArray:
        """The latest (3,) position."""
        return self.samples[self.row, 1:]

    def sample_past(self, lags_s: FloatArray) -> FloatArray:
        """Return the interpolated positions at the ascending `lags_s` before the latest sample.

        The result is (lag, 4). Its last column is 0 within a dropout or before the history, else 1.
        """
        return _interpolate_past(self.samples, self.count, self.step_s, lags_s)

    def clamp_path(self, path_mm: FloatArray) -> FloatArray:
        """Clamp `path_mm` in place near the recent range, end it at the mean, and return it."""
        _clamp_to_extent(path_mm, self.extent_mm)
        return path_mm


@compile_kernel
def _update_statistics(
    samples: FloatArray,
    count: int,
    extent: FloatArray,
    horizons_s: FloatArray,
    displacements: FloatArray,
    resolved_ranges: IntArray,
) -> tuple[float, float, bool]:
    latest, previous = (
        samples[(count - 1) % HISTORY_CAPACITY],
        samples[max(count - 2, 0) % HISTORY_CAPACITY],
    )
    step_s, gap_s = _estimate_step_s(samples, count), latest[0] - previous[0]
    is_after_dropout = _is_dropout(gap_s, step_s)
    _update_extent(extent, latest[1:], max(1 / count, min(step_s / BASELINE_MEMORY_S, 1.0)))
    for horizon in range(HORIZON_COUNT):
        horizons_s[horizon] = max(horizon * step_s, MIN_HORIZONS_S[horizon])
        # Skip the first forecast, made before the step was known, and any across a dropout.
        n = (
            count - 1
            if is_after_dropout
            else max(resolved_ranges[horizon, 1], count - HISTORY_CAPACITY, 1)
        )
        resolved_ranges[horizon, 0] = n
        while horizon and n < count - 1:
            overshoot_s = latest[0] - samples[n % HISTORY_CAPACITY, 0] - horizons_s[horizon]
            if overshoot_s < -0.2 * gap_s:  # tolerate jitter, to avoid waiting a whole step
                break
            fraction = min(overshoot_s / gap_s, 1.0) if gap_s > 0 else 0.0
            for axis in range(1, 4):
                reached = latest[axis] + fraction * (previous[axis] - latest[axis])
                displacements[n % HISTORY_CAPACITY, horizon, axis - 1] = (
                    reached - samples[n % HISTORY_CAPACITY, axis]
                )
            n += 1
        resolved_ranges[horizon, 1] = n
    return step_s, gap_s, is_after_dropout


@compile_kernel
def _is_dropout(gap_s: float, step_s: float) -> bool:
    """Return whether `gap_s` is too long, for a step of `step_s`, to interpolate linearly."""
    return gap_s > max(2.5 * step_s, 0.25)


@compile_kernel
def _estimate_step_s(samples: FloatArray, count: int) -> float:
    """Return the mean interval between recent `samples`, iteratively excluding long gaps."""
    step_s = np.inf
    for _ in range(4):
        total_s, step_count = 0.0, 0
        for n in range(max(count - 64, 1), count):
            gap_s = samples[n % HISTORY_CAPACITY, 0] - samples[(n - 1) % HISTORY_CAPACITY, 0]
            if 0 < gap_s < 1.6 * step_s:
                total_s += gap_s
                step_count += 1
        step_s = total_s / step_count if step_count else DEFAULT_STEP_S
    return step_s


@compile_kernel
def _update_extent(extent: FloatArray, position: FloatArray, rate: float) -> None:
    for axis in range(3):
        for row in range(3):
            extent[row, axis] += rate * (position[axis] - extent[row, axis])
        extent[LOW, axis] = min(extent[LOW, axis], position[axis])
        extent[HIGH, axis] = max(extent[HIGH, axis], position[axis])


@compile_kernel
def _clamp_to_extent(path: FloatArray, extent: FloatArray) -> None:
    for axis in range(3):
        low, high = extent[LOW, axis], extent[HIGH, axis]
        margin = (high - low) / 2
        for horizon in range(HORIZON_COUNT):
            path[horizon, axis] = min(max(path[horizon, axis], low - margin), high + margin)
        path[-1, axis] = extent[MEAN, axis]


@compile_kernel
def _interpolate_past(
    samples: FloatArray, count: int, step_s: float, lags_s: FloatArray
) -> FloatArray:
    past, n, oldest = np.empty((len(lags_s), 4)), count - 1, max(count - HISTORY_CAPACITY, 0)
    for lag in range(len(lags_s)):
        # The offset keeps rounding from selecting an adjacent gap.
        time_s = samples[(count - 1) % HISTORY_CAPACITY, 0] - lags_s[lag] + 1e-9
        while n > oldest and samples[(n - 1) % HISTORY_CAPACITY, 0] > time_s:
            n -= 1
        newer, older = n % HISTORY_CAPACITY, max(n - 1, oldest) % HISTORY_CAPACITY
        gap_s = samples[newer, 0] - samples[older, 0]
        fraction = max(samples[newer, 0] - time_s, 0.0) / gap_s if gap_s > 0 else 0.0
        for axis in range(1, 4):
            past[lag, axis - 1] = samples[newer, axis] + fraction * (
                samples[older, axis] - samples[newer, axis]
            )
        past[lag, 3] = n > oldest and not _is_dropout(gap_s, step_s)
    return past
