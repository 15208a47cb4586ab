"""Ridge regression from the past path to the future one, by recursive least squares.

An example's gain vector depends only on its features, so it is computed once. Each horizon's
weights are then updated as soon as the example's displacement at that horizon is observed.
"""

import numpy as np

from hil_controllers.prediction.history import (
    BASELINE_MEMORY_S,
    HISTORY_CAPACITY,
    HORIZON_COUNT,
    MEAN,
    PositionHistory,
)
from hil_drivers.core.arrays import FloatArray, IntArray
from hil_drivers.core.jit import compile_kernel

LAG_COUNT = 10  # number of past positions used as features
NONLINEAR_LAGS = (1, 2, 3, 5, 8)  # lags whose weight also depends on breathing depth and speed
FEATURE_COUNT = 3 * LAG_COUNT + 3 + 2 * len(NONLINEAR_LAGS) + 8
# An example with this multiple of the typical squared error, as in a cough, has half the weight.
OUTLIER_RATIO = 10.0
MIN_VARIANCE_MM2 = 0.01  # keeps ratios finite for a static target


class RecursiveRidgeRegression:
    """Learns from `history` with the penalty `ridge_mm2`, forgetting over `memory_s`."""

    def __init__(self, history: PositionHistory, ridge_mm2: float, memory_s: float) -> None:
        self._history, self._ridge_mm2, self._memory_s = history, ridge_mm2, memory_s
        self._motion_statistics = np.zeros((4, 3))  # main axis, covariance
        # Initial axis, not orthogonal to any typical motion.
        self._motion_statistics[0] = (0.1, 0.2, 0.97)
        self._inverse = np.eye(FEATURE_COUNT) / ridge_mm2  # inverse Gram matrix
        self._examples = np.zeros((HISTORY_CAPACITY, 2, FEATURE_COUNT))  # features and gain
        self._weights = np.zeros((HORIZON_COUNT, 3, FEATURE_COUNT))
        self._error_statistics = np.zeros(2)  # mean squared one-step error, and sample count

    def predict_path(self, past: FloatArray) -> FloatArray:
        """Update the weights, and return the (horizon, 3) path in mm.

        `past` is the result of `sample_past` for lag 0 and `LAG_COUNT` further lags.
        """
        history, examples, weights = self._history, self._examples, self._weights
        count, mean = history.count, history.extent_mm[MEAN]
        forgetting = min(history.step_s / self._memory_s, 0.1)  # a higher rate would lose precision
        _apply_forgetting(self._inverse, count % FEATURE_COUNT, forgetting, self._ridge_mm2)
        _update_weights(
            weights,
            self._inverse,
            examples,
            self._error_statistics,
            history.displacements_mm,
            history.resolved_ranges,
        )
        rate = max(1 / count, min(history.step_s / BASELINE_MEMORY_S, 1.0))
        return _predict_from_features(
            weights, examples[history.row], self._motion_statistics, past, mean, rate
        )


@compile_kernel
def _compute_dot_product(a: FloatArray, b: FloatArray) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@compile_kernel
def _add_example(
    inverse: FloatArray, features: FloatArray, weight: float, gain: FloatArray
) -> None:
    """Update the `inverse` Gram matrix with `features` (Sherman-Morrison), and fill `gain`."""
    for i in range(FEATURE_COUNT):
        gain[i] = _compute_dot_product(inverse[i], features)
    scale = weight / (1 + weight * _compute_dot_product(gain, features))
    for i in range(FEATURE_COUNT):
        scaled = scale * gain[i]
        for j in range(FEATURE_COUNT):
            inverse[i, j] -= scaled * gain[j]
    for i in range(FEATURE_COUNT):
        gain[i] *= scale


@compile_kernel
def _apply_forgetting(
    inverse: FloatArray, feature_index: int, forgetting: float, ridge: float
) -> None:
    """Decay the Gram matrix by the fraction `forgetting`, by updating its `inverse`.

    The ridge and symmetry are restored for `feature_index` only, which cycles over the features.
    """
    growth, unit = 1 / (1 - forgetting), np.zeros(FEATURE_COUNT)
    for i in range(FEATURE_COUNT):
        inverse[i, feature_index] = inverse[feature_index, i]
    for i in range(FEATURE_COUNT):
        for j in range(FEATURE_COUNT):
            inverse[i, j] *= growth
    unit[feature_index] = 1
    _add_example(inverse, unit, FEATURE_COUNT * forgetting * ridge, np.empty(FEATURE_COUNT))


@compile_kernel
def _update_weights(
    weights: FloatArray,
    inverse: FloatArray,
    examples: FloatArray,
    error_statistics: FloatArray,
    displacements: FloatArray,
    resolved_ranges: IntArray,
) -> None:
    errors = np.empty(3)
    for horizon in range(1, HORIZON_COUNT):
        for n in range(resolved_ranges[horizon, 0], resolved_ranges[horizon, 1]):
            features, gain = examples[n % HISTORY_CAPACITY, 0], examples[n % HISTORY_CAPACITY, 1]
            for axis in range(3):
                errors[axis] = displacements[
                    n % HISTORY_CAPACITY, horizon, axis
                ] - _compute_dot_product(weights[horizon, axis], features)
            if horizon == 1:
                _add_example(
                    inverse,
                    features,
                    _compute_example_weight(_compute_dot_product(errors, errors), error_statistics),
                    gain,
                )
            for axis in range(3):
                for i in range(FEATURE_COUNT):
                    weights[horizon, axis, i] += errors[axis] * gain[i]


@compile_kernel
def _compute_example_weight(error_mm2: float, error_statistics: FloatArray) -> float:
    weight = 1 / (1 + error_mm2 / (MIN_VARIANCE_MM2 + OUTLIER_RATIO * error_statistics[0]))
    error_statistics[1] += 1
    error_statistics[0] += max(1 / error_statistics[1], 0.02) * (error_mm2 - error_statistics[0])
    return weight


@compile_kernel
def _predict_from_features(
    weights: FloatArray,
    example: FloatArray,
    motion_statistics: FloatArray,
    past: FloatArray,
    mean: FloatArray,
    rate: float,
) -> FloatArray:
    features, offset, path = example[0], np.empty(3), np.empty((HORIZON_COUNT, 3))
    for axis in range(3):
        offset[axis] = past[0, axis] - mean[axis]
    amplitude_mm = _update_motion_statistics(motion_statistics, offset, rate)
    _fill_features(features, past, offset, motion_statistics[0], amplitude_mm)
    for horizon in range(HORIZON_COUNT):
        for axis in range(3):
            path[horizon, axis] = past[0, axis] + _compute_dot_product(
                weights[horizon, axis], features
            )
    for lag in range(1, LAG_COUNT + 1):
        if not past[lag, 3]:
            features[:] = 0  # do not learn from interpolated dropouts
    return path


@compile_kernel
def _update_motion_statistics(
    motion_statistics: FloatArray, offset: FloatArray, rate: float
) -> float:
    """Update the covariance and its main axis with `offset`; return the RMS amplitude in mm."""
    main_axis, covariance, next_axis, variance = (
        motion_statistics[0],
        motion_statistics[1:],
        np.empty(3),
        MIN_VARIANCE_MM2,
    )
    for i in range(3):
        for j in range(3):
            covariance[i, j] += rate * (offset[i] * offset[j] - covariance[i, j])
        # One step of power iteration.
        next_axis[i] = _compute_dot_product(covariance[i], main_axis) + 1e-9 * main_axis[i]
        variance += covariance[i, i]
    for i in range(3):
        main_axis[i] = next_axis[i] / np.sqrt(_compute_dot_product(next_axis, next_axis))
    return np.sqrt(variance)


@compile_kernel
def _fill_features(
    features: FloatArray,
    past: FloatArray,
    offset: FloatArray,
    main_axis: FloatArray,
    amplitude: float,
) -> None:
    """Fill `features` from `past`. Features of larger scale are regularised less."""
    for axis in range(3):
        features[axis] = offset[axis]
        for lag in range(1, LAG_COUNT + 1):
            features[3 * lag + axis] = 3 * (past[lag, axis] - past[lag - 1, axis]) / np.sqrt(lag)
    axial_position, index = _compute_dot_product(main_axis, past[0]), 3 * LAG_COUNT + 3
    depth = np.tanh(_compute_dot_product(main_axis, offset) / (2 * amplitude))
    speed = np.tanh((axial_position - _compute_dot_product(main_axis, past[3])) / amplitude)
    for lag in NONLINEAR_LAGS:
        displacement = _compute_dot_product(main_axis, past[lag]) - axial_position
        features[index], features[index + 1] = depth * displacement, speed * displacement
        index += 2
        if lag <= 2:
            for quadratic_term in (depth * depth, depth * speed, speed * speed):
                features[index] = quadratic_term * displacement
                index += 1
    features[index], features[index + 1] = 3 * amplitude * depth * depth, amplitude
