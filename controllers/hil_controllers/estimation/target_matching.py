"""Match the tissue around the target on a plane whose distance from the target is known.

A plane shows other tissue as the target moves through it, and other surroundings as the plane
follows the target. A crossing plane measures that distance, the height, so there is a template for
each height. A wide window gives a precise position, and a narrow one corrects it for deformation.
"""

import math
from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter

from hil_controllers.estimation.images import sample_bilinear
from hil_drivers.core.arrays import Float32Array, FloatArray
from hil_drivers.core.jit import compile_kernel, f32

MARGIN_MM = 50.0  # the patch extends this far beyond the target
WIDE_FRACTION = 0.55  # σ of the wide Gaussian window, relative to the patch's half-width
NARROW_MARGIN_MM = 3.0  # σ of the narrow window exceeds the target's radius by this
MAX_HALF_SAMPLES = 40
HEIGHT_STEP_MM, HEIGHT_SIGMA_MM = 1.0, 2.0  # spacing of the templates, and the frames' weighting
MIN_TEMPLATE_FRAMES = 10  # the weighting is widened until it covers this many frames
# For the wide and the narrow window: the prior SD of each term of the patch's deformation.
STRAIN_SDS, CURVATURE_SDS_PER_MM = (0.02, 0.1), (1e-7, 1e-3)
DEFORMATION_RIDGE_MM2, MEMORY_FRAMES = 20.0, 60  # of the regression in `DeformationCorrector`
HALF_GAIN_SD = 4.0  # a correction of this many SDs of its noise is weighted by 0.5
MAX_ITERATIONS, CONVERGENCE_MM, MAX_STEP_MM = 8, 0.02, 3.0
# The score is the narrow window's correlation, relative to its median during learning.
ZERO_CONFIDENCE_SCORE, FULL_CONFIDENCE_SCORE = 0.5, 0.9
MIN_TYPICAL_CORRELATION = 0.5  # a patch of pure noise correlates with its template by less

_WEIGHT, _GAIN, _ROW_SHIFT, _COL_SHIFT = range(4)  # indices of a window's filters
_get_correlation = itemgetter(4)  # of the result of `_match_template`


class TargetMatch(NamedTuple):
    """The target's (row, col), and the confidence in it from 0 to 1."""

    point_px: FloatArray
    confidence: float


class DeformationCorrector:
    """Regresses the narrow window's correction, which is noisy, on the wide window's position.

    It starts from the (n, 2) `matched_px` and `corrections_px` of the learning frames, whose pixel
    size is `pixel_mm`, and keeps learning.
    """

    def __init__(
        self, matched_px: FloatArray, corrections_px: FloatArray, pixel_mm: FloatArray
    ) -> None:
        self._mean_px = matched_px.mean(axis=0)
        self._ridge = np.diag([*DEFORMATION_RIDGE_MM2 / pixel_mm**2, 1e-6])
        features = np.column_stack([matched_px - self._mean_px, np.ones(len(matched_px))])
        self._moments = features.T @ np.hstack([features, corrections_px])
        residuals_px = corrections_px - features @ self._solve_regression()
        self._noise_px = 1.48 * np.median(np.abs(residuals_px), axis=0) + 1e-3  # a robust SD

    def correct_match(self, match: FloatArray, weight: float) -> FloatArray:
        """Learn from `match` with `weight`, and return its corrected (row, col).

        The correction is the regression's, plus the rest of its own if that is more than noise.
        """
        sample = np.array([*(match[:2] - self._mean_px), 1.0, *match[2:4]])
        self._moments += weight * (sample[:3, None] * sample - self._moments / MEMORY_FRAMES)
        learned_px = sample[:3] @ self._solve_regression()
        excess_px = match[2:4] - learned_px
        power = (excess_px / (HALF_GAIN_SD * self._noise_px)) ** 4
        return match[:2] + learned_px + excess_px * power / (1 + power)

    def _solve_regression(self) -> FloatArray:
        return np.linalg.solve(self._moments[:, :3] + self._ridge, self._moments[:, 3:])


class TargetMatcher:
    """Locates the target on one plane, by templates that depend on its height above the plane."""

    def __init__(
        self,
        images: Sequence[Float32Array],
        path_px: FloatArray,
        heights_mm: FloatArray,
        reference_index: int,
        pixel_mm: tuple[float, float],
        radius_mm: float,
    ) -> None:
        """Learn from `images`, in which the target is near `path_px` and at `heights_mm`.

        The path is exact on the image with `reference_index`. `radius_mm` is the target's.
        """
        self._pixel_mm, half_width_mm = np.array(pixel_mm, float), radius_mm + MARGIN_MM
        step_mm = max(min(pixel_mm), half_width_mm / MAX_HALF_SAMPLES)
        half_count = round(half_width_mm / step_mm)
        grid_mm = step_mm * (np.indices((2 * half_count + 1,) * 2) - half_count)
        grid_px = grid_mm.reshape(2, -1) / self._pixel_mm[:, None]
        self._grid_px = np.ascontiguousarray(grid_px, np.float32)
        sigmas_mm = np.array([WIDE_FRACTION * half_width_mm, radius_mm + NARROW_MARGIN_MM])
        windows = np.exp(-(grid_mm**2).sum(axis=0).ravel() / (2 * sigmas_mm[:, None] ** 2))
        self._min_height_mm = heights_mm.min()
        levels_mm = np.arange(heights_mm.min(), heights_mm.max() + HEIGHT_STEP_MM, HEIGHT_STEP_MM)

        matched_px = path_px
        for _ in range(2):  # the second pass sharpens the templates
            patches = np.array(list(map(self._sample_patch, images, matched_px, strict=True)))
            patches /= patches.mean(axis=1, keepdims=True) + 1e-30
            self._filters = [
                _build_filters(patches, _weight_frames(heights_mm - level_mm), grid_mm, windows)
                for level_mm in levels_mm
            ]
            matches = np.array(
                list(map(self._match_patch, images, matched_px, heights_mm, strict=True))
            )
            matched_px, corrections_px = matches[:, :2], matches[:, 2:4]
        self._typical_correlation = max(float(np.median(matches[:, 4])), MIN_TYPICAL_CORRELATION)

        self._corrector = DeformationCorrector(matched_px, corrections_px, self._pixel_mm)
        located_px = self._corrector.correct_match(matches[reference_index], 0.0)
        self._offset_px = path_px[reference_index] - located_px

    def locate_target(
        self, image: Float32Array, starts_px: Iterable[FloatArray], height_mm: float
    ) -> TargetMatch:
        """Return the best match in `image` at `height_mm`, from each of `starts_px` in turn."""
        best = np.full(5, -np.inf)
        for start_px in starts_px:
            best = max(best, self._match_patch(image, start_px, height_mm), key=_get_correlation)
            if self._compute_confidence(best) == 1:
                break
        confidence = self._compute_confidence(best)
        point_px = self._corrector.correct_match(best, weight=confidence**4)
        return TargetMatch(point_px + self._offset_px, confidence)

    def _compute_confidence(self, match: FloatArray) -> float:
        score = float(_get_correlation(match)) / self._typical_correlation - ZERO_CONFIDENCE_SCORE
        return min(max(score / (FULL_CONFIDENCE_SCORE - ZERO_CONFIDENCE_SCORE), 0.0), 1.0)

    def _sample_patch(self, image: Float32Array, centre_px: FloatArray) -> Float32Array:
        return _sample_patch(image, np.array(centre_px, float), self._grid_px)

    def _match_patch(
        self, image: Float32Array, start_px: FloatArray, height_mm: float
    ) -> FloatArray:
        level = round((height_mm - self._min_height_mm) / HEIGHT_STEP_MM)
        filters = self._filters[min(max(level, 0), len(self._filters) - 1)]
        return _match_template(
            image, np.array(start_px, float), self._grid_px, self._pixel_mm, filters
        )


def _weight_frames(distances_mm: FloatArray) -> FloatArray:
    """Return weights with a sum of 1, for frames at `distances_mm` from a template's height."""
    nearest_mm = np.sort(np.abs(distances_mm))[:MIN_TEMPLATE_FRAMES]
    weights = np.exp(-((distances_mm / max(HEIGHT_SIGMA_MM, nearest_mm[-1] / 1.5)) ** 2) / 2)
    return (weights / weights.sum()).astype(np.float32)


def _build_filters(
    patches: Float32Array, frame_weights: FloatArray, grid_mm: FloatArray, windows: FloatArray
) -> Float32Array:
    """Return (window, 4, sample) filters, which give a patch's mean, gain and shift times gain.

    The template is the mean of `patches` by `frame_weights`. The shift, in mm, is fitted together
    with a small deformation and the coils' shading, either of which would otherwise bias it.
    """
    shape, offsets_mm = grid_mm.shape[1:], grid_mm.reshape(2, -1)
    template = frame_weights @ patches
    variance = gaussian_filter((frame_weights @ (patches - template) ** 2).reshape(shape), 1.5)
    step_mm = grid_mm[0, 1, 0] - grid_mm[0, 0, 0]
    gradient = np.reshape(np.gradient(template.reshape(shape), step_mm), (2, -1))
    strain = (gradient[:, None] * offsets_mm).reshape(4, -1)
    curvature = (strain[:, None] * offsets_mm).reshape(8, -1)[[0, 1, 3, 4, 5, 7]]
    intensity = [template, np.ones_like(template), *offsets_mm * template]
    design, filters = np.vstack([gradient, strain, curvature, intensity]), []
    settings = windows / (variance.ravel() + 1e-6), STRAIN_SDS, CURVATURE_SDS_PER_MM
    for weights, strain_sd, curvature_sd in zip(*settings, strict=True):
        prior = np.diag(np.repeat([1e3, strain_sd, curvature_sd, 10], [2, 4, 6, 4]) ** -2)
        shifts = np.linalg.inv((design * weights) @ design.T + prior)[:2] @ design * weights
        weights /= weights.sum()
        centred = template - weights @ template
        norm = math.sqrt(weights @ centred**2) + 1e-30
        filters.append([weights, weights * centred / norm, *shifts * norm])
    return np.array(filters, np.float32)


@compile_kernel
def _sample_patch(
    image: Float32Array, centre_px: FloatArray, grid_px: Float32Array
) -> Float32Array:
    buffer = np.empty((3, grid_px.shape[1]), np.float32)
    for axis in range(2):
        for i in range(grid_px.shape[1]):
            buffer[axis, i] = grid_px[axis, i] + f32(centre_px[axis])
    sample_bilinear(image, buffer[0], buffer[1], buffer[2])
    return buffer[2]


@compile_kernel
def _apply_filters(patch: Float32Array, filters: Float32Array) -> tuple[float, float, float]:
    """Return the row and column shifts in mm that align `patch`, and its correlation."""
    mean = power = gain = row_shift = col_shift = 0.0
    for i in range(len(patch)):
        value = np.float64(patch[i])
        mean += filters[_WEIGHT, i] * value
        power += filters[_WEIGHT, i] * value * value
        gain += filters[_GAIN, i] * value
        row_shift -= filters[_ROW_SHIFT, i] * value
        col_shift -= filters[_COL_SHIFT, i] * value
    if not (gain > 0 and power > 1.0001 * mean * mean):
        return 0.0, 0.0, 0.0
    return (
        min(max(row_shift / gain, -MAX_STEP_MM), MAX_STEP_MM),
        min(max(col_shift / gain, -MAX_STEP_MM), MAX_STEP_MM),
        gain / math.sqrt(power - mean * mean),
    )


@compile_kernel
def _match_template(
    image: Float32Array,
    point_px: FloatArray,
    grid_px: Float32Array,
    pixel_mm: FloatArray,
    filters: Float32Array,
) -> FloatArray:
    """Match by Lucas-Kanade from `point_px`, which is overwritten.

    Return the wide window's row and column, the narrow one's corrections, and its correlation.
    """
    for _ in range(MAX_ITERATIONS):
        patch = _sample_patch(image, point_px, grid_px)
        row_mm, col_mm, _ = _apply_filters(patch, filters[0])
        point_px[0] += row_mm / pixel_mm[0]
        point_px[1] += col_mm / pixel_mm[1]
        if abs(row_mm) + abs(col_mm) < CONVERGENCE_MM:
            break
    row_mm, col_mm, correlation = _apply_filters(
        _sample_patch(image, point_px, grid_px), filters[1]
    )
    return np.array(
        [point_px[0], point_px[1], row_mm / pixel_mm[0], col_mm / pixel_mm[1], correlation]
    )
