"""The default predictor, with its kernel regression and damped extrapolation."""

import numpy as np
from pydantic import Field

from hil_controllers.prediction.history import (
    HISTORY_CAPACITY,
    HORIZON_COUNT,
    MEAN,
    PositionHistory,
)
from hil_controllers.prediction.path_predictors import (
    PathPredictor,
    PredictionErrorTracker,
    extrapolate_linearly,
)
from hil_controllers.prediction.ridge_regression import LAG_COUNT, RecursiveRidgeRegression
from hil_drivers.core import options
from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.jit import compile_kernel, f32

COMPARED_LAGS = (1, 2, 4, 6, 9)
STATE_SIZE = 3 * len(COMPARED_LAGS) + 3
# Weight of the offset from the mean position, relative to the mean displacement per lag.
OFFSET_WEIGHT = 0.2
MIN_LAG_SPACING_S = 0.1  # estimates that are closer in time are searched with a stride
MAX_CANDIDATE_COUNT = 1200
KERNEL_CUTOFF = 5.0  # states beyond this multiple of the smallest squared distance have no weight

VELOCITY_DECAY_S = 0.5  # time constant of the velocity's decay
SWITCHING_MEMORY_S = 0.2  # time constant of the errors that compare the two candidates
# In typical squared errors, so that extrapolation dominates only when clearly better.
EXTRAPOLATION_PENALTY = 2.0
LEARNED, EXTRAPOLATED = range(2)

BLEND_MEMORY_S = 10.0  # time constant of the errors that weight ridge against kernel regression


class KernelRegressionPredictor:
    """Predicts a path from the states in `history` that are most similar to the current one."""

    def __init__(self, history: PositionHistory) -> None:
        self._history = history
        self._states = np.zeros((HISTORY_CAPACITY, STATE_SIZE), np.float32)

    def predict_path(self, past: FloatArray) -> FloatArray:
        """Return the (horizon, 3) path in mm for `past`, the result of `sample_past`."""
        history = self._history
        _fill_state(self._states[history.row], past, history.extent_mm[MEAN])
        stride = max(round(MIN_LAG_SPACING_S / history.step_s), 1)
        return _predict_from_similar_states(
            self._states, history.displacements_mm, history.count, stride, past[0]
        )


@compile_kernel
def _fill_state(state: FloatArray, past: FloatArray, mean: FloatArray) -> None:
    for axis in range(3):
        state[axis] = OFFSET_WEIGHT * (past[0, axis] - mean[axis])
        for i, lag in enumerate(COMPARED_LAGS):
            state[3 * i + 3 + axis] = (past[lag, axis] - past[0, axis]) / lag


@compile_kernel
def _predict_from_similar_states(
    states: FloatArray, displacements: FloatArray, count: int, stride: int, position: FloatArray
) -> FloatArray:
    current_row, flat_displacements = (
        (count - 1) % HISTORY_CAPACITY,
        displacements.reshape(HISTORY_CAPACITY, 3 * HORIZON_COUNT),
    )
    newest_candidate = count - 1 - stride * COMPARED_LAGS[-1]
    distances = np.empty(
        max(
            min(
                min(newest_candidate, HISTORY_CAPACITY + newest_candidate - count) // stride,
                MAX_CANDIDATE_COUNT,
            ),
            0,
        )
    )
    min_distance = np.inf
    for i in range(len(distances)):
        row, distance = (newest_candidate - i * stride) % HISTORY_CAPACITY, f32(0)
        for j in range(STATE_SIZE):
            distance += (states[row, j] - states[current_row, j]) ** 2
        distances[i], min_distance = distance, min(min_distance, distance)
    bandwidth, total_weight, weighted_sum = min_distance + 1e-4, 1e-9, np.zeros(3 * HORIZON_COUNT)
    for i in range(len(distances)):
        if distances[i] < KERNEL_CUTOFF * bandwidth:
            row, weight = (
                (newest_candidate - i * stride) % HISTORY_CAPACITY,
                np.exp(-distances[i] / bandwidth),
            )
            total_weight += weight
            for j in range(3 * HORIZON_COUNT):
                weighted_sum[j] += weight * flat_displacements[row, j]
    path = np.empty((HORIZON_COUNT, 3))
    for horizon in range(HORIZON_COUNT):
        for axis in range(3):
            # The forecast substitutes for this state's displacements until they are observed.
            displacements[current_row, horizon, axis] = (
                weighted_sum[3 * horizon + axis] / total_weight
            )
            path[horizon, axis] = position[axis] + displacements[current_row, horizon, axis]
    return path


class DampedExtrapolator:
    """Blends a learned path with a damped linear extrapolation of `history`."""

    def __init__(self, history: PositionHistory) -> None:
        self._history = history
        # For each candidate: next position, recent squared error.
        self._candidates = np.zeros((2, 4))

    def blend_into_path(self, path: FloatArray, typical_error_mm2: float) -> None:
        """Move `path` in place towards the extrapolation, according to recent one-step errors.

        `typical_error_mm2` is the learned path's long-term mean squared one-step error.
        """
        history = self._history
        can_score = history.count > 2 and history.gap_s < 1.5 * history.step_s
        rate = min(history.step_s / SWITCHING_MEMORY_S, 1.0) if can_score else 0.0
        state = history.samples, history.count, history.horizons_s
        _blend_extrapolation(path, self._candidates, *state, rate, typical_error_mm2)


@compile_kernel
def _blend_extrapolation(
    path: FloatArray,
    candidates: FloatArray,
    samples: FloatArray,
    count: int,
    horizons_s: FloatArray,
    rate: float,
    typical_error_mm2: float,
) -> None:
    # Times in which the undamped velocity covers the damped displacement.
    durations_s = np.empty(HORIZON_COUNT)
    for horizon in range(HORIZON_COUNT):
        durations_s[horizon] = VELOCITY_DECAY_S * (
            1 - np.exp(-horizons_s[horizon] / VELOCITY_DECAY_S)
        )
    extrapolated = extrapolate_linearly(samples, count, durations_s)
    for candidate, forecast in ((LEARNED, path), (EXTRAPOLATED, extrapolated)):
        squared_error = 0.0
        for axis in range(3):
            squared_error += (candidates[candidate, axis] - extrapolated[0, axis]) ** 2
            candidates[candidate, axis] = forecast[1, axis]
        candidates[candidate, 3] += rate * (squared_error - candidates[candidate, 3])
    learned_cost = candidates[LEARNED, 3] ** 2
    extrapolated_cost = (
        4 * (candidates[EXTRAPOLATED, 3] + EXTRAPOLATION_PENALTY * typical_error_mm2) ** 2
    )
    weight = learned_cost / (learned_cost + extrapolated_cost + 1e-30)
    for horizon in range(HORIZON_COUNT):
        for axis in range(3):
            path[horizon, axis] += weight * (extrapolated[horizon, axis] - path[horizon, axis])


class AdaptivePredictor(PathPredictor):
    """Blends ridge and kernel regression, and extrapolates while the motion is unfamiliar."""

    class Options(options.Options):
        """The regularisation and the memory of the ridge regression."""

        ridge_mm2: float = Field(
            1,
            ge=1e-3,
            description="Ridge penalty in mm², which shrinks the forecast towards the latest "
            "position.",
        )
        memory_s: float = Field(
            120,
            ge=5,
            description="Time constant in s with which the regression forgets older samples.",
        )

    def __init__(self, options: Options) -> None:
        super().__init__()
        self._ridge_regression = RecursiveRidgeRegression(
            self._history, options.ridge_mm2, options.memory_s
        )
        self._kernel_regression = KernelRegressionPredictor(self._history)
        self._ridge_errors = PredictionErrorTracker(self._history, BLEND_MEMORY_S)
        self._kernel_errors = PredictionErrorTracker(self._history, BLEND_MEMORY_S)
        self._extrapolator = DampedExtrapolator(self._history)

    def _predict_path(self, history: PositionHistory) -> FloatArray:
        past = history.sample_past(_compute_lags_s(history.step_s))
        ridge_path, kernel_path = (
            self._ridge_regression.predict_path(past),
            self._kernel_regression.predict_path(past),
        )
        errors_mm2 = (
            self._ridge_errors.record_path(ridge_path),
            self._kernel_errors.record_path(kernel_path),
        )
        path = _blend_paths(ridge_path, kernel_path, *errors_mm2)
        self._extrapolator.blend_into_path(path, typical_error_mm2=errors_mm2[0][1])
        return history.clamp_path(path)


@compile_kernel
def _compute_lags_s(step_s: float) -> FloatArray:
    """Return lags `step_s` apart, or about `MIN_LAG_SPACING_S` apart if that is longer."""
    lags_s = np.empty(LAG_COUNT + 1)
    for lag in range(LAG_COUNT + 1):
        lags_s[lag] = max(lag * step_s, (lag - 1) * MIN_LAG_SPACING_S)
    return lags_s


@compile_kernel
def _blend_paths(
    first: FloatArray, second: FloatArray, first_mm2: FloatArray, second_mm2: FloatArray
) -> FloatArray:
    """Average the paths `first` and `second`, weighted by their inverse mean squared errors."""
    path = np.empty((HORIZON_COUNT, 3))
    for horizon in range(HORIZON_COUNT):
        weight = first_mm2[horizon] / (first_mm2[horizon] + second_mm2[horizon] + 1e-30)
        for axis in range(3):
            path[horizon, axis] = first[horizon, axis] + weight * (
                second[horizon, axis] - first[horizon, axis]
            )
    return path
