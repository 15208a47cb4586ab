"""Models of unheated tissue's phase: a motion-dependent baseline and a smooth background."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.polynomial.legendre import legvander
from scipy.spatial.distance import pdist

from hil_drivers.core.arrays import AnyArray, BoolArray, Float32Array, FloatArray

MOTION_SAMPLE_COUNT = 400
MAX_MODE_COUNT = 8
MIN_MODE_MM = 1e-4
MIN_RANGE_MM = 2

TWO_PI = np.float32(2 * np.pi)

MIN_SD_RAD = 0.01
OUTLIER_SDS = 3
MAX_REFERENCE_SAMPLES = 3000


class BaselineMotionBasis:
    """The principal components of the learning fields, in mm RMS over the tissue.

    A PCA estimator's field is linear in its descriptor, so a model that is linear in one is linear
    in the other. But the field always starts from the prescription's frame, while the descriptor
    means something else after each relearning.
    """

    def __init__(
        self, fields: Sequence[Float32Array], tissue: BoolArray, pixel_mm: FloatArray
    ) -> None:
        indices = np.flatnonzero(tissue)
        self._indices = indices[np.linspace(0, len(indices) - 1, MOTION_SAMPLE_COUNT).astype(int)]
        self._scale_mm = pixel_mm[:, None] / np.sqrt(MOTION_SAMPLE_COUNT)
        learned_mm = np.array([self._sample_field_mm(field) for field in fields])
        self._mean_mm = learned_mm.mean(axis=0)
        self._learned_mm = learned_mm - self._mean_mm
        self._learned_mm2 = np.vecdot(self._learned_mm, self._learned_mm)
        _, singular_values, modes = np.linalg.svd(self._learned_mm, full_matrices=False)
        mode_count = min(MAX_MODE_COUNT, len(fields) // 4)
        self._modes = modes[singular_values > MIN_MODE_MM * np.sqrt(len(fields))][:mode_count]
        self._range_mm = max(pdist(self._learned_mm).max(), MIN_RANGE_MM)

    def project_field(self, field: Float32Array) -> FloatArray:
        """Return the weight in mm of each mode in the (2, row, col) displacement `field`."""
        return self._modes @ (self._sample_field_mm(field) - self._mean_mm)

    def is_in_learned_range(self, field: Float32Array) -> bool:
        """Return whether `field` is as near to a learning field as those are to each other."""
        sample_mm = self._sample_field_mm(field) - self._mean_mm
        distances_mm2 = (
            self._learned_mm2 - 2 * (self._learned_mm @ sample_mm) + sample_mm @ sample_mm
        )
        return bool(distances_mm2.min() <= self._range_mm**2)

    def _sample_field_mm(self, field: Float32Array) -> FloatArray:
        return (field.reshape(2, -1).take(self._indices, axis=1) * self._scale_mm).ravel()


def wrap_phase(phase: AnyArray) -> Float32Array:
    """Return `phase` in radians, wrapped into [-π, π]."""
    return phase - TWO_PI * np.rint(phase / TWO_PI)


class BaselineModel(Protocol):
    """Predicts the phase at each sample point from the motion."""

    residuals: Float32Array  # (frame, sample): leave-one-out errors of the learning frames

    def __call__(self, motion: FloatArray) -> Float32Array:
        """Return the unheated phase at each sample point, for the mode weights `motion`."""


class RegressionBaseline:
    """Fits each sample point's phase as a linear function of the motion.

    `motions` is (frame, mode) and `phases` is (frame, sample), wrapped. Modes weaker than
    `damping_mm` are damped by a ridge penalty.
    """

    def __init__(self, motions: FloatArray, phases: Float32Array, damping_mm: float = 0) -> None:
        design = np.column_stack([np.ones(len(motions)), motions])
        penalty = np.diag([0, *[len(motions) * damping_mm**2] * motions.shape[1]])
        pseudoinverse = np.linalg.solve(design.T @ design + penalty, design.T).astype(np.float32)
        design = design.astype(np.float32)
        self._slopes = pseudoinverse @ _unwrap_phases(motions, phases)
        for _ in range(2):  # corrects the unwrapping errors that noise caused
            self._slopes += pseudoinverse @ wrap_phase(phases - design @ self._slopes)
        leverage = (design * pseudoinverse.T).sum(axis=1, keepdims=True)
        self.residuals = wrap_phase(phases - design @ self._slopes) / np.maximum(1 - leverage, 0.1)

    def __call__(self, motion: FloatArray) -> Float32Array:
        return (
            self._slopes[0] + motion[: len(self._slopes) - 1].astype(np.float32) @ self._slopes[1:]
        )


class LookupBaseline:
    """Averages the phase of the `neighbour_count` learning frames with the most similar motion."""

    def __init__(self, motions: FloatArray, phases: Float32Array, neighbour_count: int) -> None:
        self._motions, self._phases = motions, phases
        self._neighbour_count = min(neighbour_count, len(motions) - 1)
        predictions = [
            self._average_phases(self._rank_by_similarity(motion)[1:]) for motion in motions
        ]
        self.residuals = wrap_phase(phases - np.array(predictions))

    def __call__(self, motion: FloatArray) -> Float32Array:
        return self._average_phases(self._rank_by_similarity(motion))

    def _rank_by_similarity(self, motion: FloatArray) -> list[int]:
        return np.linalg.norm(self._motions - motion, axis=1).argsort().tolist()

    def _average_phases(self, frames: list[int]) -> Float32Array:
        phases = self._phases[frames[: self._neighbour_count]]
        return phases[0] + wrap_phase(phases - phases[0]).mean(axis=0)


def _unwrap_phases(motions: FloatArray, phases: Float32Array) -> Float32Array:
    """Unwrap `phases` in the order of the first mode, whose steps are small at any frame rate."""
    order = motions[:, 0].argsort() if motions.size else np.arange(len(phases))
    unwrapped = np.empty_like(phases)
    running = phases[order[0]]
    for frame in order:
        unwrapped[frame] = running + wrap_phase(phases[frame] - running)
        running = (running + unwrapped[frame]) / 2
    return unwrapped


class PhaseBackground:
    """A polynomial over the image, fitted to unheated reference samples."""

    def __init__(
        self,
        positions_px: FloatArray,
        unheated: BoolArray,
        residuals: Float32Array,
        degree: int | None,
    ) -> None:
        """Prepare the weighted fit to the `unheated` ones of the (sample, 2) `positions_px`.

        `residuals` is the baseline's (frame, sample) error in learning. With `degree` None, nothing
        is fitted.
        """
        references = np.flatnonzero(unheated)
        self._references = references[:: 1 + len(references) // MAX_REFERENCE_SAMPLES]
        self._terms = _build_polynomial_terms(positions_px, -1 if degree is None else degree)
        self._reference_terms = np.ascontiguousarray(self._terms[:, self._references])
        self.initial_coefficients = np.zeros(len(self._terms), np.float32)
        self.sd_rad = _compute_rms_rad(residuals)  # of each sample, with the background removed
        for _ in range(2):
            weights = 1 / self.sd_rad[self._references]
            pseudoinverse = (
                np.linalg.pinv((self._reference_terms * weights).astype(float), 1e-4)
                * weights[:, None]
            )
            self._pseudoinverse = np.ascontiguousarray(pseudoinverse.T, np.float32)
            self.sd_rad = _compute_rms_rad(
                residuals - residuals[:, self._references] @ self._pseudoinverse.T @ self._terms
            )

    def fit_coefficients(self, phase: Float32Array, previous: Float32Array) -> Float32Array:
        """Return the polynomial's coefficients for each sample's `phase`, ignoring outliers.

        Starting from the `previous` coefficients follows a drift through any number of wraps.
        """
        phase, limit = phase[self._references], OUTLIER_SDS * self.sd_rad[self._references]
        coefficients = previous + self._pseudoinverse @ wrap_phase(
            phase - previous @ self._reference_terms
        )
        for _ in range(3):  # excludes reference samples that turn out to be heated
            residual = wrap_phase(phase - coefficients @ self._reference_terms)
            coefficients += self._pseudoinverse @ (residual * (abs(residual) < limit))
        return coefficients

    def compute_phase(self, coefficients: Float32Array) -> Float32Array:
        """Return the background phase in radians at each sample, for `coefficients`."""
        return coefficients @ self._terms


def _compute_rms_rad(residuals: Float32Array) -> Float32Array:
    return np.maximum(np.sqrt((residuals**2).mean(axis=0)), np.float32(MIN_SD_RAD))


def _build_polynomial_terms(positions_px: FloatArray, degree: int) -> Float32Array:
    """Return the (term, sample) products of row and column Legendre polynomials up to `degree`."""
    scaled = 2 * (positions_px - positions_px.min(axis=0)) / np.ptp(positions_px, axis=0) - 1
    down, across = (legvander(axis, max(degree, 0)).T for axis in scaled.T)
    terms = [down[i] * across[j] for i in range(degree + 1) for j in range(degree + 1 - i)]
    return np.array(terms, np.float32).reshape(-1, len(positions_px))
