"""A Kalman filter for the target's 3D position, from planes that each measure two coordinates.

The state is the position, the velocity and a slowly varying error of each plane's tracker. The
acceleration is random, with a covariance between the axes that is learned from the path. An
innovation along a measured axis thereby corrects the axis that the frame cannot see.
"""

import math
from collections import deque
from collections.abc import Sequence

import numpy as np

from hil_controllers.estimation.interface import Estimate
from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.clock import SECOND
from hil_drivers.core.jit import compile_kernel

NOISE_MM = 0.1  # SD of a measured coordinate's independent error, at a confidence of 1
BIAS_MM, BIAS_MEMORY_S = 0.1, 4.0  # SD and time constant of its slowly varying error
VELOCITY_MEMORY_S = 0.5
STATISTICS_MEMORY_S = 20.0  # time constant of the mean position and the acceleration's covariance
ACCELERATION_LAG_S = 0.4  # over a shorter interval, a second difference would be mostly noise
ACCELERATION_TIME_S = 0.5  # correlation time that converts that covariance to a spectral density
INDEPENDENT_FRACTION = 0.02  # of the acceleration's variance, which is added to every axis
INITIAL_SD = 10.0  # of the position in mm, and of the velocity in mm/s
RETURN_DELAY_S = 1.0  # after this long without a measurement, the position decays to its mean


class PositionFilter:
    """Fuses the estimates of the planes with the indices `slices`, which are acquired in turn.

    It starts at the first of the learning `times_ns`, with the statistics of the (n, 3) `path_mm`.
    """

    def __init__(self, slices: Sequence[int], times_ns: Sequence[int], path_mm: FloatArray) -> None:
        self._bias_indices = {index: 6 + 2 * i for i, index in enumerate(slices)}
        times_s = np.array(times_ns) / SECOND
        cycle_s = len(slices) * float(np.median(np.diff(times_s)))
        # Whole cycles, so that one plane measured all three positions of a second difference.
        self._lag = len(slices) * max(round(ACCELERATION_LAG_S / cycle_s), 1)
        self._path: deque[tuple[float, FloatArray]] = deque(maxlen=2 * self._lag + 1)
        self._mean_mm, self._acceleration_covariance = path_mm.mean(axis=0), np.eye(3)
        self._sample_count = 0
        for time_s, position_mm in zip(times_s.tolist(), path_mm, strict=True):
            self._learn_statistics(time_s, position_mm)
        self._path.clear()
        self._path.append((times_s[0], path_mm[0]))
        variances = [INITIAL_SD**2] * 6 + [BIAS_MM**2] * 2 * len(slices)
        self._state, self._covariance = np.zeros(len(variances)), np.diag(variances)
        self._state[:3] = path_mm[0]

    def predict_position_mm(self, time_ns: int) -> FloatArray:
        """Return the (3,) position at `time_ns`, extrapolated from the last measurement."""
        step_s = max(time_ns / SECOND - self._path[-1][0], 0.0)
        position_mm = self._state[:3] + _integrate_decay_s(step_s) * self._state[3:6]
        if step_s <= RETURN_DELAY_S:
            return position_mm
        return self._mean_mm + (position_mm - self._mean_mm) * math.exp(1 - step_s / RETURN_DELAY_S)

    def observe_estimate(self, slice: int, estimate: Estimate) -> FloatArray:
        """Return the (3,) position after `estimate`, which is from the plane with index `slice`.

        Only the components of its position within that plane are used.
        """
        time_s, axes = (
            estimate.acquired_ns / SECOND,
            np.array(estimate.geometry.axes, float, order="C"),
        )
        state, step_s = (self._state, self._covariance), max(time_s - self._path[-1][0], 0.0)
        _advance_state(*state, self._acceleration_covariance, step_s)
        noise_mm = NOISE_MM / float(estimate.confidence)
        _correct_state(
            *state, self._bias_indices[slice], axes, axes @ estimate.position_mm, noise_mm
        )
        self._learn_statistics(time_s, position_mm := self._state[:3].copy())
        return position_mm

    def _learn_statistics(self, time_s: float, position_mm: FloatArray) -> None:
        path = self._path
        path.append((time_s, position_mm))
        if len(path) != path.maxlen:
            return
        (first_s, first_mm), (middle_s, middle_mm) = path[0], path[self._lag]
        if first_s < middle_s < time_s:
            earlier = (middle_mm - first_mm) / (middle_s - first_s)
            later = (position_mm - middle_mm) / (time_s - middle_s)
            acceleration = (later - earlier) * (2 / (time_s - first_s))
            self._sample_count += 1
            rate = max(
                min((time_s - path[-2][0]) / STATISTICS_MEMORY_S, 0.1), 1 / self._sample_count
            )
            covariance = self._acceleration_covariance
            covariance += rate * (acceleration[:, None] * acceleration - covariance)
            self._mean_mm += rate * (position_mm - self._mean_mm)


@compile_kernel
def _integrate_decay_s(step_s: float) -> float:
    """Return the time in which a constant velocity covers what a decaying one does in `step_s`."""
    return VELOCITY_MEMORY_S * (1 - math.exp(-step_s / VELOCITY_MEMORY_S))


@compile_kernel
def _advance_state(
    state: FloatArray, covariance: FloatArray, acceleration_covariance: FloatArray, step_s: float
) -> None:
    size, span_s = len(state), _integrate_decay_s(step_s)
    velocity_decay = math.exp(-step_s / VELOCITY_MEMORY_S)
    bias_decay = math.exp(-step_s / BIAS_MEMORY_S)
    _apply_transition(state, span_s, velocity_decay, bias_decay)
    for i in range(size):
        _apply_transition(covariance[i], span_s, velocity_decay, bias_decay)
    for i in range(size):
        _apply_transition(covariance[:, i], span_s, velocity_decay, bias_decay)
    floor = 1e-3
    for i in range(3):
        floor += INDEPENDENT_FRACTION * acceleration_covariance[i, i] / 3
    for i in range(3):
        for j in range(3):
            density = ACCELERATION_TIME_S * (acceleration_covariance[i, j] + floor * (i == j))
            covariance[i, j] += density * step_s**3 / 3
            covariance[i, j + 3] += density * step_s**2 / 2
            covariance[i + 3, j] += density * step_s**2 / 2
            covariance[i + 3, j + 3] += density * step_s
    for i in range(6, size):
        covariance[i, i] += BIAS_MM**2 * (1 - bias_decay**2)


@compile_kernel
def _apply_transition(
    vector: FloatArray, span_s: float, velocity_decay: float, bias_decay: float
) -> None:
    for i in range(3):
        vector[i] += span_s * vector[i + 3]
        vector[i + 3] *= velocity_decay
    for i in range(6, len(vector)):
        vector[i] *= bias_decay


@compile_kernel
def _correct_state(
    state: FloatArray,
    covariance: FloatArray,
    first_bias_index: int,
    axes: FloatArray,
    coordinates_mm: FloatArray,
    noise_mm: float,
) -> None:
    """Apply the two `coordinates_mm` along `axes`, each with an SD of `noise_mm`, in turn."""
    size = len(state)
    cross_covariance = np.empty(size)
    for axis in range(2):
        bias_index = first_bias_index + axis
        for i in range(size):
            cross_covariance[i] = covariance[i, bias_index]
            for j in range(3):
                cross_covariance[i] += covariance[i, j] * axes[axis, j]
        innovation = coordinates_mm[axis] - state[bias_index]
        variance = cross_covariance[bias_index] + noise_mm**2
        for j in range(3):
            innovation -= axes[axis, j] * state[j]
            variance += axes[axis, j] * cross_covariance[j]
        for i in range(size):
            state[i] += cross_covariance[i] * innovation / variance
            for j in range(size):
                covariance[i, j] -= cross_covariance[i] * cross_covariance[j] / variance
