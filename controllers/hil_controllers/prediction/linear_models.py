"""Predictors with a linear model of the motion: a Kalman filter and an autoregressive model."""

import numpy as np
from pydantic import Field, model_validator

from hil_controllers.prediction.history import BASELINE_MEMORY_S, HORIZON_COUNT, PositionHistory
from hil_controllers.prediction.path_predictors import PathPredictor
from hil_drivers.core import options
from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.jit import compile_kernel

BASELINE, DISPLACEMENT, VELOCITY = range(3)
MIN_OMEGA, MAX_OMEGA = 2 * np.pi / 60, 2 * np.pi / 0.5  # rad/s


class KalmanPredictor(PathPredictor):
    """A Kalman filter for a damped, randomly driven oscillator about a drifting baseline."""

    class Options(options.Options):
        """The oscillator's period, damping and amplitude, and the noise levels."""

        period_s: float = Field(
            4, ge=0.5, le=60, description="Initial breathing period in s, which is then adapted."
        )
        damping: float = Field(
            0.3,
            ge=0.001,
            lt=1,
            description="Damping ratio of the oscillator; 1 is critical damping.",
        )
        swing_mm: float = Field(
            3, ge=0.01, le=100, description="RMS amplitude of the oscillation in mm."
        )
        wander_mm: float = Field(
            0.2, ge=0, le=100, description="RMS drift of the baseline in 1 s, in mm."
        )
        noise_mm: float = Field(
            0.1, ge=0.001, le=100, description="RMS measurement noise of an estimate in mm."
        )

    def __init__(self, options: Options) -> None:
        super().__init__()
        self._options, self._omega = options, 2 * np.pi / options.period_s
        self._state = np.zeros((3, 3))  # BASELINE, DISPLACEMENT and VELOCITY along each axis
        # Shared by all axes.
        self._covariance = options.swing_mm**2 * np.diag([1, 1, self._omega**2])
        self._mean_squares = options.swing_mm**2 * np.array([1, self._omega**2])

    def _predict_path(self, history: PositionHistory) -> FloatArray:
        options, state, covariance = self._options, self._state, self._covariance
        if history.count == 1:
            state[BASELINE] = history.position_mm
        oscillator = self._omega, options.damping
        _propagate_state(
            state, covariance, history.gap_s, options.swing_mm, options.wander_mm, *oscillator
        )
        _correct_state(state, covariance, history.position_mm, options.noise_mm**2)
        self._omega = _update_frequency(
            self._mean_squares, state, min(history.step_s / BASELINE_MEMORY_S, 0.5)
        )
        return history.clamp_path(_predict_positions(state, history.horizons_s, *oscillator))


@compile_kernel
def _update_frequency(mean_squares: FloatArray, state: FloatArray, rate: float) -> float:
    """Update `mean_squares` from `state`; return RMS velocity / RMS displacement in rad/s."""
    for i, row in enumerate((DISPLACEMENT, VELOCITY)):
        mean_squares[i] += rate * (
            state[row, 0] ** 2 + state[row, 1] ** 2 + state[row, 2] ** 2 - mean_squares[i]
        )
    return min(max(np.sqrt(mean_squares[1] / (mean_squares[0] + 1e-12)), MIN_OMEGA), MAX_OMEGA)


@compile_kernel
def _compute_transition_matrix(duration_s: float, omega: float, damping: float) -> FloatArray:
    decay, damped_omega = damping * omega, omega * np.sqrt(1 - damping**2)
    envelope = np.exp(-decay * duration_s)
    cos, sin = (
        envelope * np.cos(damped_omega * duration_s),
        envelope * np.sin(damped_omega * duration_s) / damped_omega,
    )
    matrix = np.zeros((3, 3))
    matrix[BASELINE, BASELINE] = 1
    matrix[DISPLACEMENT, DISPLACEMENT], matrix[DISPLACEMENT, VELOCITY] = cos + decay * sin, sin
    matrix[VELOCITY, DISPLACEMENT], matrix[VELOCITY, VELOCITY] = (
        -(omega**2) * sin,
        cos - decay * sin,
    )
    return matrix


@compile_kernel
def _propagate_state(
    state: FloatArray,
    covariance: FloatArray,
    duration_s: float,
    swing_mm: float,
    wander_mm: float,
    omega: float,
    damping: float,
) -> None:
    """Propagate `state` and `covariance` in place by `duration_s`.

    The process noise is such that the covariance tends to the oscillator's stationary one.
    """
    transition, stationary = (
        _compute_transition_matrix(duration_s, omega, damping),
        np.zeros((3, 3)),
    )
    stationary[DISPLACEMENT, DISPLACEMENT], stationary[VELOCITY, VELOCITY] = (
        swing_mm**2,
        (omega * swing_mm) ** 2,
    )
    propagated_state = transition @ state
    propagated_covariance = transition @ (covariance - stationary) @ transition.T
    for i in range(3):
        for j in range(3):
            state[i, j], covariance[i, j] = (
                propagated_state[i, j],
                propagated_covariance[i, j] + stationary[i, j],
            )
    covariance[BASELINE, BASELINE] += wander_mm**2 * duration_s


@compile_kernel
def _correct_state(
    state: FloatArray, covariance: FloatArray, position: FloatArray, noise_mm2: float
) -> None:
    # Of each state with the position.
    cross_covariance = covariance[BASELINE] + covariance[DISPLACEMENT]
    variance = cross_covariance[BASELINE] + cross_covariance[DISPLACEMENT] + noise_mm2
    for j in range(3):
        innovation = position[j] - state[BASELINE, j] - state[DISPLACEMENT, j]
        for i in range(3):
            state[i, j] += cross_covariance[i] / variance * innovation
            covariance[i, j] -= cross_covariance[i] / variance * cross_covariance[j]


@compile_kernel
def _predict_positions(
    state: FloatArray, horizons_s: FloatArray, omega: float, damping: float
) -> FloatArray:
    path = np.zeros((HORIZON_COUNT, 3))
    for horizon in range(HORIZON_COUNT):
        transition = _compute_transition_matrix(horizons_s[horizon], omega, damping)
        for i in range(3):
            for axis in range(3):
                path[horizon, axis] += (
                    transition[BASELINE, i] + transition[DISPLACEMENT, i]
                ) * state[i, axis]
    return path


class AutoregressivePredictor(PathPredictor):
    """The manifold paper's least-squares autoregression, applied recursively on each axis."""

    class Options(options.Options):
        """The model's order, and the number of samples that it is fitted to."""

        order: int = Field(
            7, ge=1, le=30, description="Number of past samples from which the next is predicted."
        )
        samples: int = Field(
            90,
            le=2000,
            description="Number of most recent samples to which the weights are fitted.",
        )

        @model_validator(mode="after")
        def _validate_sample_count(self) -> AutoregressivePredictor.Options:
            if self.samples < 3 * self.order:
                raise options.make_key_error(
                    "samples", f"must be at least {3 * self.order} (3 × order), got {self.samples}"
                )
            return self

    def __init__(self, options: Options) -> None:
        super().__init__()
        self._order, self._lags = options.order, np.arange(options.samples, dtype=float)

    def _predict_path(self, history: PositionHistory) -> FloatArray:
        past = history.sample_past(self._lags * history.step_s)
        return history.clamp_path(
            _predict_recursively(past, self._order, history.horizons_s / history.step_s)
        )


@compile_kernel
def _predict_recursively(past: FloatArray, order: int, horizon_steps: FloatArray) -> FloatArray:
    """Return the (horizon, 3) path at `horizon_steps`, from a model of `order` fitted to `past`.

    Horizons of more steps than `past` has samples get the mean position.
    """
    sample_count, path = len(past), np.empty((HORIZON_COUNT, 3))
    # Past samples, oldest first, followed by the predicted ones.
    series = np.empty(2 * sample_count)
    for axis in range(3):
        mean = 0.0
        for lag in range(sample_count):
            mean += past[lag, axis] / sample_count
        for lag in range(sample_count):
            series[sample_count - 1 - lag] = past[lag, axis] - mean
        weights = _fit_weights(series, past[:, 3], order)
        for i in range(sample_count, min(sample_count + int(horizon_steps[-1]) + 1, len(series))):
            value = 0.0
            for j in range(order):
                value += weights[j] * series[i - order + j]
            series[i] = min(max(value, -1e6), 1e6)  # an unstable fit must not overflow
        for horizon in range(HORIZON_COUNT):
            i, fraction = sample_count - 1 + int(horizon_steps[horizon]), horizon_steps[horizon] % 1
            path[horizon, axis] = mean
            if i + 1 < len(series):
                path[horizon, axis] += series[i] + fraction * (series[i + 1] - series[i])
    return path


@compile_kernel
def _fit_weights(series: FloatArray, is_observed: FloatArray, order: int) -> FloatArray:
    """Return the weights, oldest lag first, fitted to the runs of `series` without dropouts.

    With fewer than 2 × `order` equations, return the weights of a zero-order hold.
    """
    sums, run_length, equation_count = np.zeros((order, order + 1)), 0, 0
    for i in range(len(is_observed)):
        run_length = run_length + 1 if is_observed[-1 - i] else 0
        if run_length > order:
            equation_count += 1
            for j in range(order):
                for k in range(j, order + 1):
                    sums[j, k] += series[i - order + j] * series[i - order + k]
    weights = np.zeros(order)
    if equation_count < 2 * order:
        weights[-1] = 1
        return weights
    for j in range(order):
        sums[j, j] += 1e-10 * sums[j, j] + 1e-12  # a constant or noiseless axis has no unique fit
    for j in range(order):  # Gaussian elimination, on the upper triangle
        for row in range(j + 1, order):
            for k in range(row, order + 1):
                sums[row, k] -= sums[j, row] / sums[j, j] * sums[j, k]
    for j in range(order - 1, -1, -1):
        for k in range(j + 1, order):
            sums[j, order] -= sums[j, k] * weights[k]
        weights[j] = sums[j, order] / sums[j, j]
    return weights
