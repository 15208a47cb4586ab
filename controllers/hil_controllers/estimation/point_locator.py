"""Locate each point from the descriptor, and refine it by matching a patch around it.

The modes describe the whole slice and miss local motion, such as sliding. A patch captures it, but
is noisier, and stops matching its learned template when its tissue is heated.
"""

from typing import NamedTuple

import numpy as np

from hil_controllers.estimation.images import downsample_image
from hil_controllers.estimation.patch_matching import (
    GAUSSIAN_WINDOW,
    PATCH_SIDE,
    TEMPLATE_SIDE,
    build_filters,
    denoise_shift,
    extract_patch,
    match_patch,
)
from hil_drivers.core.arrays import BoolArray, Float32Array, FloatArray
from hil_drivers.core.jit import compile_kernel

MIN_TEMPLATE_CORRELATION = 0.65  # pure noise correlates with its own template by about 0.5
MAX_ITERATIONS = 3
# The template weights frames by their distance from the reference frame's breathing phase.
PHASE_SIGMA_PX = 3
RIDGE_WEIGHT = 0.002
MAX_CORRECTION_PX = 4  # a match further than this from the modes' position is an outlier
# A match's weight is linear between these fractions of the patch's correlation during learning.
ZERO_WEIGHT_SCORE, FULL_WEIGHT_SCORE = 0.75, 0.95

# By point: the filters, the position model, and the scale with the typical correlation. It is a
# plain tuple, because a kernel is slow to accept a named one.
PointPatches = tuple[Float32Array, Float32Array, Float32Array]


class LearnedPatch(NamedTuple):
    """What is learned about one point."""

    filters: Float32Array
    position_model: FloatArray  # (2, mode + 1) linear map from (descriptor, 1) to the position
    scale: int  # 1, or 2 for a patch of the image at half resolution
    typical_correlation: float


def measure_patch_coverage(mask: Float32Array, paths_px: FloatArray) -> FloatArray:
    """Return the mean of `mask` over each point's patch, along its (point, frame, 2) `paths_px`."""
    patches = [
        [extract_patch(mask, row, col, PATCH_SIDE) for row, col in path_px]
        for path_px in paths_px.astype(np.float32)
    ]
    return np.mean(patches, axis=1) @ GAUSSIAN_WINDOW


def learn_patches(
    images: Float32Array,
    descriptors: Float32Array,
    paths_px: FloatArray,
    reference_index: int,
    is_occluded: BoolArray,
) -> PointPatches:
    """Learn each point's patch and position model from `images` and their `descriptors`.

    `paths_px` is (point, frame, 2): the positions that the modes give during learning.
    `reference_index` is the index of the image on which the points were prescribed. A point for
    which `is_occluded` is true follows the modes alone.
    """
    features = _append_constant(descriptors)
    patches = [
        _select_patch(images, features, path_px, reference_index, flag)
        for path_px, flag in zip(paths_px, is_occluded, strict=True)
    ]
    return (
        np.array([patch.filters for patch in patches]),
        np.array([patch.position_model for patch in patches], np.float32),
        np.array([(patch.scale, patch.typical_correlation) for patch in patches], np.float32),
    )


def recalibrate_patches(
    patches: PointPatches,
    descriptors: Float32Array,
    paths_px: FloatArray,
    located_px: FloatArray,
    is_inlier: BoolArray,
) -> PointPatches:
    """Return `patches` with position models for the `descriptors` and `paths_px` of new modes.

    Their positions agree with the (point, frame, 2) `located_px` where `is_inlier` is true.
    """
    (filters, _, parameters), features = patches, _append_constant(descriptors)
    models = [
        _calibrate_position_model(features, *arrays).T
        for arrays in zip(paths_px, located_px, is_inlier, strict=True)
    ]
    return filters, np.array(models, np.float32), parameters


def _append_constant(descriptors: Float32Array) -> FloatArray:
    return np.column_stack([descriptors, np.ones(len(descriptors))])


def _select_patch(
    images: Float32Array,
    features: FloatArray,
    path_px: FloatArray,
    reference_index: int,
    is_occluded: bool,
) -> LearnedPatch:
    """Return a patch around `path_px` that has features, or else one that never matches.

    In the middle of a large lesion, only a patch at half resolution reaches the lesion's edge.
    """
    patch = _learn_patch(images, features, path_px, reference_index, scale=1)
    if patch.typical_correlation < MIN_TEMPLATE_CORRELATION:
        half_images = np.array([downsample_image(image) for image in images])
        patch = _learn_patch(half_images, features, path_px, reference_index, scale=2)
    if is_occluded or patch.typical_correlation < MIN_TEMPLATE_CORRELATION:
        return LearnedPatch(patch.filters, np.linalg.lstsq(features, path_px)[0].T, 1, np.inf)
    return patch


def _learn_patch(
    images: Float32Array,
    features: FloatArray,
    path_px: FloatArray,
    reference_index: int,
    scale: int,
) -> LearnedPatch:
    """Learn the patch around `path_px` from `images`, which are downsampled by `scale`."""
    matched_px, distance_px = path_px, np.linalg.norm(path_px - path_px[reference_index], axis=1)
    phase_weights = np.exp(-((distance_px / PHASE_SIGMA_PX) ** 2) / 2) + 0.01
    main_direction = np.linalg.eigh(np.cov(path_px.T)).eigenvectors[:, -1]
    window, is_large = GAUSSIAN_WINDOW, scale > 1
    for iteration in range(3):  # each iteration sharpens the template
        starts = list(zip(images, (matched_px / scale).astype(np.float32), strict=True))
        patches = np.array([extract_patch(i, r, c, TEMPLATE_SIDE) for i, (r, c) in starts])
        template = np.average(patches, axis=0, weights=phase_weights).astype(np.float32)
        if is_large and iteration == 0:  # discount tissue that does not move with the point
            variance = patches.var(axis=0).reshape(TEMPLATE_SIDE, -1)[1:-1, 1:-1].ravel()
            window = window / (variance / (variance.mean() + 1e-30) + 1)
            window /= window.sum()
        filters = build_filters(template, window, main_direction, is_shaded=is_large)
        results = np.array(
            [match_patch(i, r, c, filters, 2 * MAX_ITERATIONS) for i, (r, c) in starts]
        )
        matched_px, typical = results[:, :2] * scale, max(float(np.median(results[:, 2])), 1e-3)
        is_near = np.abs(matched_px - path_px).max(axis=1) < MAX_CORRECTION_PX
        is_inlier = is_near & (results[:, 2] > FULL_WEIGHT_SCORE * typical)
        model = _calibrate_position_model(features, path_px, matched_px, is_inlier)
        matched_px = np.where(is_inlier[:, None], matched_px, features @ model)
    # Without the invariance to stretch, a single frame's match is less noisy.
    filters = build_filters(template, window, np.zeros(2), is_shaded=is_large)
    return LearnedPatch(filters, model.T, scale, typical)


def _calibrate_position_model(
    features: FloatArray, path_px: FloatArray, matched_px: FloatArray, is_inlier: BoolArray
) -> FloatArray:
    """Return the linear map from `features` to `path_px`, corrected towards `matched_px`."""
    # Breathing, other modes, offset.
    prior_variances = [10] + [0.1] * (features.shape[1] - 2) + [1e6]
    gram = features[is_inlier].T @ features[is_inlier] + np.diag(
        RIDGE_WEIGHT * len(features) / np.array(prior_variances)
    )
    correction = np.linalg.solve(gram, features[is_inlier].T @ (matched_px - path_px)[is_inlier])
    return np.linalg.lstsq(features, path_px)[0] + correction


@compile_kernel
def locate_points(
    image: Float32Array, descriptor: Float32Array, patches: PointPatches
) -> Float32Array:
    """Return the row, column and weight of each of `patches` in `image`, given its `descriptor`.

    The weight falls from 1 to 0 as the patch stops matching its learned template.
    """
    filters, models, parameters = patches
    located, half_image = np.empty((len(filters), 3), np.float32), image
    for point in range(len(filters)):
        row, col = models[point, 0, -1], models[point, 1, -1]
        for k in range(len(descriptor)):
            row += models[point, 0, k] * descriptor[k]
            col += models[point, 1, k] * descriptor[k]
        scale, typical_correlation = parameters[point, 0], parameters[point, 1]
        if scale > 1 and len(half_image) == len(image):
            half_image = downsample_image(image)
        source, start_row, start_col = half_image if scale > 1 else image, row / scale, col / scale
        matched_row, matched_col, correlation = match_patch(
            source, start_row, start_col, filters[point], MAX_ITERATIONS
        )
        row_shift, col_shift = denoise_shift(
            matched_row - start_row, matched_col - start_col, correlation, filters[point]
        )
        excess = correlation / typical_correlation - ZERO_WEIGHT_SCORE
        weight = min(max(excess / (FULL_WEIGHT_SCORE - ZERO_WEIGHT_SCORE), 0.0), 1.0)
        located[point, 0] = row + weight * scale * row_shift
        located[point, 1] = col + weight * scale * col_shift
        located[point, 2] = weight
    return located
