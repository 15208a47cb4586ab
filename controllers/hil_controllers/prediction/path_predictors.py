"""The base class of position predictors, its error tracking, and the model-free predictors."""

from abc import ABC, abstractmethod

import numpy as np

from hil_controllers.estimation.interface import Estimate
from hil_controllers.prediction.history import HISTORY_CAPACITY, HORIZON_COUNT, PositionHistory
from hil_controllers.prediction.interface import Forecast
from hil_drivers.core.arrays import FloatArray, IntArray
from hil_drivers.core.clock import SECOND
from hil_drivers.core.jit import compile_kernel
from hil_drivers.core.options import NoOptions

# The error assumed before any is measured: that of an unpredicted breath.
INITIAL_ERROR_MM_PER_S, MAX_INITIAL_ERROR_MM = 15.0, 10.0

UNCERTAINTY_MEMORY_S = 15.0


class PredictionErrorTracker:
    """Tracks the mean squared error at each horizon, with the time constant `memory_s`."""

    def __init__(self, history: PositionHistory, memory_s: float) -> None:
        self._history, self._memory_s = history, memory_s
        self._forecast_mm = np.zeros((HISTORY_CAPACITY, HORIZON_COUNT, 3))
        self._scored_counts = np.zeros(HORIZON_COUNT)
        self._mean_mm2 = np.zeros(HORIZON_COUNT)

    def record_path(self, path_mm: FloatArray) -> FloatArray:
        """Store `path_mm`, the latest prediction; return each horizon's mean squared 3D error."""
        history = self._history
        self._forecast_mm[history.row] = path_mm
        if history.is_after_dropout:
            self._scored_counts[:] = 0
        rate = min(history.step_s / self._memory_s, 1.0)
        history_arrays = (
            history.samples,
            history.displacements_mm,
            history.resolved_ranges,
            history.horizons_s,
        )
        _update_mean_errors(
            self._mean_mm2, self._scored_counts, self._forecast_mm, *history_arrays, rate
        )
        return self._mean_mm2


@compile_kernel
def _update_mean_errors(
    mean: FloatArray,
    scored_counts: FloatArray,
    forecast: FloatArray,
    samples: FloatArray,
    displacements: FloatArray,
    resolved_ranges: IntArray,
    horizons_s: FloatArray,
    rate: float,
) -> None:
    for horizon in range(1, HORIZON_COUNT):
        if not scored_counts[horizon]:
            mean[horizon] = max(
                mean[horizon],
                min(INITIAL_ERROR_MM_PER_S * horizons_s[horizon], MAX_INITIAL_ERROR_MM) ** 2,
            )
        for n in range(resolved_ranges[horizon, 0], resolved_ranges[horizon, 1]):
            row, squared_error = n % HISTORY_CAPACITY, 0.0
            for axis in range(3):
                observed = samples[row, axis + 1] + displacements[row, horizon, axis]
                squared_error += (forecast[row, horizon, axis] - observed) ** 2
            scored_counts[horizon] += 1
            mean[horizon] += max(rate, 3 / (scored_counts[horizon] + 3)) * (
                squared_error - mean[horizon]
            )
    # Horizons below one step cannot be scored, so extrapolate from the first two that can.
    mean[0] = min(max(2 * np.sqrt(mean[1]) - np.sqrt(mean[2]), 0.0) ** 2, mean[1])


class PathPredictor(ABC):
    """Predicts a path after each estimate, and interpolates it at any requested time."""

    def __init__(self, options: NoOptions | None = None) -> None:
        self._history = PositionHistory()
        self._error_tracker = PredictionErrorTracker(self._history, UNCERTAINTY_MEMORY_S)
        self._first_ns = self._latest_ns = 0
        self._path_mm: FloatArray = np.full((HORIZON_COUNT, 3), np.nan)
        self._errors_mm2: FloatArray = np.full(HORIZON_COUNT, np.nan)

    @abstractmethod
    def _predict_path(self, history: PositionHistory) -> FloatArray:
        """Return the (horizon, 3) positions at the horizons of `history`, once per estimate."""

    def observe(self, estimate: Estimate) -> None:
        self._latest_ns = estimate.acquired_ns
        if not self._history.count:
            self._first_ns = self._latest_ns
        self._history.add_sample((self._latest_ns - self._first_ns) / SECOND, estimate.position_mm)
        self._path_mm = self._predict_path(self._history)
        self._errors_mm2 = self._error_tracker.record_path(self._path_mm)

    def at(self, time_ns: int) -> Forecast:
        horizon_s, position_mm = (time_ns - self._latest_ns) / SECOND, np.empty(3)
        prediction = self._history.horizons_s, self._path_mm, self._errors_mm2
        return Forecast(
            time_ns, position_mm, _interpolate_path(position_mm, horizon_s, *prediction)
        )


@compile_kernel
def _interpolate_path(
    position: FloatArray,
    horizon_s: float,
    horizons_s: FloatArray,
    path: FloatArray,
    errors_mm2: FloatArray,
) -> float:
    """Fill `position` with `path` at `horizon_s`, and return the RMS error there.

    Both are constant beyond the last of `horizons_s`.
    """
    horizon = 1
    while horizon < HORIZON_COUNT - 1 and horizons_s[horizon] < horizon_s:
        horizon += 1
    fraction = min(
        max(
            (horizons_s[horizon] - horizon_s) / (horizons_s[horizon] - horizons_s[horizon - 1]), 0.0
        ),
        1.0,
    )
    for axis in range(3):
        position[axis] = path[horizon, axis] + fraction * (
            path[horizon - 1, axis] - path[horizon, axis]
        )
    return fraction * np.sqrt(errors_mm2[horizon - 1]) + (1 - fraction) * np.sqrt(
        errors_mm2[horizon]
    )


class ZeroOrderHoldPredictor(PathPredictor):
    """No prediction: holds the latest estimated position."""

    Options = NoOptions

    def _predict_path(self, history: PositionHistory) -> FloatArray:
        return history.position_mm[None].repeat(HORIZON_COUNT, axis=0)


class LinearPredictor(PathPredictor):
    """Extrapolates with the velocity between the last two estimates."""

    Options = NoOptions

    def _predict_path(self, history: PositionHistory) -> FloatArray:
        return extrapolate_linearly(history.samples, history.count, history.horizons_s)


@compile_kernel
def extrapolate_linearly(samples: FloatArray, count: int, durations_s: FloatArray) -> FloatArray:
    """Return the (n, 3) positions after `durations_s` at the latest velocity.

    `samples` and `count` are those of a `PositionHistory`.
    """
    latest, previous = (
        samples[(count - 1) % HISTORY_CAPACITY],
        samples[max(count - 2, 0) % HISTORY_CAPACITY],
    )
    path, gap_s = np.empty((len(durations_s), 3)), latest[0] - previous[0]
    for axis in range(1, 4):
        velocity = (latest[axis] - previous[axis]) / gap_s if gap_s > 0 else 0.0
        for horizon in range(len(durations_s)):
            path[horizon, axis - 1] = latest[axis] + velocity * durations_s[horizon]
    return path
