"""Fit a frame's motion descriptor by Eq. 4 of the direct-PCA paper."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.ndimage import gaussian_filter

from hil_controllers.estimation.images import (
    CONTRAST_LEVEL_COUNT,
    ContrastPyramid,
    build_flow_pyramid,
    build_pixel_grid,
    compute_gradient,
    compute_nearest_distances_mm,
    sample_bilinear,
    sample_flow,
    warp_image,
)
from hil_drivers.core.arrays import Float32Array, FloatArray
from hil_drivers.core.jit import compile_inline, compile_kernel, f32


class FitLevelSettings(NamedTuple):
    """The settings of the descriptor fit at one pyramid level."""

    pixel_count: int  # number of pixels used, the most informative first
    outlier_sd: float  # residual with the greatest influence, in standard deviations
    weight_sigma_mm: float  # σ of the Gaussian weight around the prescribed points
    background_weight: float  # weight added to every pixel
    prior_sd_px: float  # expected difference between this level's fit and the next finer one's


LEVEL_SETTINGS = (  # finest first
    FitLevelSettings(512, outlier_sd=5, weight_sigma_mm=20, background_weight=0.1, prior_sd_px=0),
    FitLevelSettings(
        320, outlier_sd=2, weight_sigma_mm=40, background_weight=0.05, prior_sd_px=0.03
    ),
    FitLevelSettings(192, outlier_sd=4, weight_sigma_mm=80, background_weight=0.2, prior_sd_px=0.1),
    FitLevelSettings(96, outlier_sd=4, weight_sigma_mm=80, background_weight=0.2, prior_sd_px=1),
)
PIXEL_COUNTS = tuple(level.pixel_count for level in LEVEL_SETTINGS)
ITERATION_COUNTS = (2, 2, 3, 3)
MODE_BLOCK_SIZE = 4  # modes per pass over the pixels; the mode count is a multiple of this
# Heating may change the tissue within the first distance of a point, so the fit and the near
# correlation discount it. The far correlation ignores the tissue within the second.
HEATED_RADIUS_MM, OCCLUDED_RADIUS_MM = 7, 24
# Distant tissue counts for little in a correlation, since the modes fit it poorly in a deep breath.
CORRELATION_BACKGROUND_WEIGHT = 0.03
MOTION_FLOOR_PX = 0.1  # added to the RMS motion of a pixel and of a point before they are compared
# Prior variances. Mode coefficients have unit RMS during learning, and only the first, which is
# breathing, may greatly exceed that.
BREATHING_VARIANCE, OTHER_MODE_VARIANCE = 20.0, 0.4

# Row indices of a level's table. Rows 0 and 1 are the pixel coordinates. From _MODES on follow the
# modes' row components, their column components, and the gains from residuals to descriptor.
_TEMPLATE, _OUTLIER_SCALE, _WEIGHT, _MODES = range(2, 6)

SHIFT_MODE_PX = 0.15  # amplitude of the two translation modes that are appended to the learned ones
SEARCH_LEVEL = 2  # the pyramid level on which translations are compared


class DescriptorFitter:
    """Fits the coefficients of the motion modes directly to an image.

    The descriptor is the vector of mode coefficients. Gradients come from the reference image, so
    each level's solution matrix is computed once. An iteration then samples the frame at a few
    hundred informative pixels and takes one dot product per mode. Each level's result is the prior
    of the next.
    """

    def __init__(
        self,
        pyramids: Sequence[ContrastPyramid],
        flows: Float32Array,
        basis: Float32Array,
        points_px: FloatArray,
        pixel_mm: FloatArray,
    ) -> None:
        """Precompute each level's tables from the learning frames' `pyramids` and `flows`.

        `basis` is (mode, 2, row, col), `points_px` holds the (n, 2) prescribed points in the
        reference image, and `pixel_mm` is the pixel size.
        """
        mode_count = len(basis)
        self.tables = np.zeros(
            (CONTRAST_LEVEL_COUNT, _MODES + 3 * mode_count, PIXEL_COUNTS[0]), np.float32
        )
        self.prior_gains = np.zeros((CONTRAST_LEVEL_COUNT, mode_count, mode_count), np.float32)
        flows_by_level, bases_by_level = (
            build_flow_pyramid(flows, CONTRAST_LEVEL_COUNT),
            build_flow_pyramid(basis, CONTRAST_LEVEL_COUNT),
        )
        max_variances = np.array([BREATHING_VARIANCE] + [OTHER_MODE_VARIANCE] * (mode_count - 1))
        prior = np.diag(1 / max_variances)
        point_motion_px = np.median(np.hypot(*sample_flow(basis[0], points_px).T))
        for level, settings in reversed(list(enumerate(LEVEL_SETTINGS))):
            template, variance = _compute_template(
                [pyramid[level] for pyramid in pyramids], flows_by_level[level]
            )
            grid_px, gradient = (
                build_pixel_grid(template.shape),
                compute_gradient(template).reshape(2, -1),
            )
            distance_mm = compute_nearest_distances_mm(grid_px * 2**level, points_px, pixel_mm)
            weight = (
                np.exp(-((distance_mm / settings.weight_sigma_mm) ** 2) / 2)
                + settings.background_weight
            ) / variance
            weight *= 1 - np.exp(-((distance_mm / HEATED_RADIUS_MM) ** 2) / 2)
            # The body wall has the sharpest edges, but says nothing about a point that moves.
            motion_px = 2**level * np.hypot(*bases_by_level[level][0]).ravel()
            motion_ratio = (motion_px + MOTION_FLOOR_PX) / (point_motion_px + MOTION_FLOOR_PX)
            information = weight * (gradient**2).sum(axis=0) * np.minimum(motion_ratio, 1) + 1e-12
            selected = np.sort(np.argsort(-information)[: settings.pixel_count])

            modes = bases_by_level[level].reshape(mode_count, 2, -1)[:, :, selected]
            jacobian = (modes * gradient[:, selected]).sum(axis=1)
            weighted = jacobian * weight[selected]
            covariance = np.linalg.inv(weighted @ jacobian.T + prior)
            outlier_scale = 1 / (settings.outlier_sd**2 * variance[selected])
            pixel_rows = [
                *grid_px[selected].T,
                template.ravel()[selected],
                outlier_scale,
                weight[selected],
            ]
            table = np.vstack([pixel_rows, modes[:, 0], modes[:, 1], covariance @ weighted])
            self.tables[level, :, : len(selected)] = table  # zero-padded for a small image
            self.prior_gains[level] = covariance @ prior

            size_px2 = (
                4**level * np.average((modes**2).sum(axis=1), 1, information[selected]) + 1e-12
            )
            added_variances = np.minimum(settings.prior_sd_px**2 / size_px2, max_variances)
            prior = np.linalg.inv(covariance + np.diag(added_variances))

        # (point, near or far, pixel) weights of the finest level's pixels in each correlation
        self.point_weights = np.zeros((len(points_px), 2, PIXEL_COUNTS[0]), np.float32)
        self.point_weights[:, :, : len(selected)] = (
            _compute_point_weights(grid_px[selected], points_px, pixel_mm) / variance[selected]
        )


def _compute_point_weights(
    grid_px: Float32Array, points_px: FloatArray, pixel_mm: FloatArray
) -> FloatArray:
    """Return the (point, 2, pixel) weights of `grid_px` in the near and the far correlation."""
    settings = LEVEL_SETTINGS[0]
    distances_mm = np.linalg.norm((grid_px - points_px[:, None]) * pixel_mm, axis=2)
    near = np.exp(-((distances_mm / settings.weight_sigma_mm) ** 2) / 2)
    near += CORRELATION_BACKGROUND_WEIGHT / len(points_px)
    near *= np.where(distances_mm.min(axis=0) > HEATED_RADIUS_MM, 1, 0.01)
    return np.stack([near, near * (distances_mm > OCCLUDED_RADIUS_MM)], axis=1)


def _compute_template(
    images: Sequence[Float32Array], flows: Float32Array
) -> tuple[Float32Array, Float32Array]:
    """Return the mean and the per-pixel variance of `images` after registration by `flows`."""
    registered = np.array(
        [warp_image(image, flow) for image, flow in zip(images, flows, strict=True)]
    )
    variance = gaussian_filter(registered.var(axis=0), 1).ravel()
    return registered.mean(axis=0), variance + np.median(variance) / 2 + 1e-6


@compile_kernel
def fit_descriptor(
    pyramid: ContrastPyramid,
    initial_descriptor: Float32Array,
    tables: Float32Array,
    prior_gains: Float32Array,
    point_weights: Float32Array,
) -> tuple[Float32Array, Float32Array]:
    """Return the descriptor of `pyramid`, and each point's near and far correlation as (point, 2).

    `initial_descriptor` is both the initial guess and the mean of the prior. `tables`,
    `prior_gains` and `point_weights` are those of a `DescriptorFitter`.
    """
    mode_count, descriptor = len(initial_descriptor), initial_descriptor.copy()
    level_change, step = np.zeros(mode_count, np.float32), np.zeros(mode_count, np.float32)
    positions, sampled = (
        np.empty((2, PIXEL_COUNTS[0]), np.float32),
        np.empty(PIXEL_COUNTS[0], np.float32),
    )
    robust_residuals = np.empty(PIXEL_COUNTS[0], np.float32)
    for level in range(CONTRAST_LEVEL_COUNT - 1, -1, -1):
        table, pixel_count = tables[level], PIXEL_COUNTS[level]
        level_change[:] = 0
        for _ in range(ITERATION_COUNTS[level]):
            _displace_pixels(table, descriptor, pixel_count, positions)
            sample_bilinear(pyramid[level], positions[0], positions[1], sampled[:pixel_count])
            for i in range(pixel_count):
                residual = sampled[i] - table[_TEMPLATE, i]
                robust_residuals[i] = residual / (
                    f32(1) + residual * residual * table[_OUTLIER_SCALE, i]
                )
            _project_residuals(
                table[_MODES + 2 * mode_count :], robust_residuals[:pixel_count], step
            )
            for k in range(mode_count):
                for other in range(mode_count):
                    step[k] += prior_gains[level, k, other] * level_change[other]
            for k in range(mode_count):
                descriptor[k] -= step[k]
                level_change[k] -= step[k]
    correlations = np.empty((len(point_weights), 2), np.float32)
    for point in range(len(point_weights)):
        for k in range(2):
            correlations[point, k] = _compute_weighted_correlation(
                sampled, tables[0, _TEMPLATE], point_weights[point, k], PIXEL_COUNTS[0]
            )
    return descriptor, correlations


@compile_kernel
def search_translation(
    pyramid: ContrastPyramid, descriptor: Float32Array, tables: Float32Array, radius_px: int
) -> tuple[float, float]:
    """Return the change in the translation coefficients of `descriptor` that best fits `pyramid`.

    It tries whole pixels of `SEARCH_LEVEL`, up to `radius_px` along each axis. `tables` are those
    of a `DescriptorFitter`.
    """
    table, count = tables[SEARCH_LEVEL], PIXEL_COUNTS[SEARCH_LEVEL]
    positions, buffer = np.empty((2, count), np.float32), np.empty((3, count), np.float32)
    _displace_pixels(table, descriptor, count, positions)
    best_correlation, best_row, best_col = f32(0), 0, 0
    for row in range(-radius_px, radius_px + 1):
        for col in range(-radius_px, radius_px + 1):
            for i in range(count):
                buffer[0, i], buffer[1, i] = positions[0, i] + f32(row), positions[1, i] + f32(col)
            sample_bilinear(pyramid[SEARCH_LEVEL], buffer[0], buffer[1], buffer[2])
            correlation = _compute_weighted_correlation(
                buffer[2], table[_TEMPLATE], table[_WEIGHT], count
            )
            if correlation > best_correlation:
                best_correlation, best_row, best_col = correlation, row, col
    scale = 2**SEARCH_LEVEL / SHIFT_MODE_PX
    return best_row * scale, best_col * scale


@compile_inline
def _displace_pixels(
    table: Float32Array, descriptor: Float32Array, pixel_count: int, positions: Float32Array
) -> None:
    for axis in range(2):
        for i in range(pixel_count):
            positions[axis, i] = table[axis, i]
        for k in range(0, len(descriptor), MODE_BLOCK_SIZE):
            a, b, c, d = descriptor[k], descriptor[k + 1], descriptor[k + 2], descriptor[k + 3]
            row = _MODES + axis * len(descriptor) + k
            for i in range(pixel_count):
                first_two = a * table[row, i] + b * table[row + 1, i]
                positions[axis, i] += first_two + c * table[row + 2, i] + d * table[row + 3, i]


@compile_inline
def _project_residuals(
    gains: Float32Array, robust_residuals: Float32Array, out: Float32Array
) -> None:
    for k in range(0, len(out), MODE_BLOCK_SIZE):
        a = b = c = d = f32(0)
        for i in range(len(robust_residuals)):
            a, b = a + gains[k, i] * robust_residuals[i], b + gains[k + 1, i] * robust_residuals[i]
            c, d = (
                c + gains[k + 2, i] * robust_residuals[i],
                d + gains[k + 3, i] * robust_residuals[i],
            )
        out[k], out[k + 1], out[k + 2], out[k + 3] = a, b, c, d


@compile_inline
def _compute_weighted_correlation(
    a: Float32Array, b: Float32Array, weight: Float32Array, count: int
) -> float:
    ab = aa = bb = f32(0)
    for i in range(count):
        ab += weight[i] * a[i] * b[i]
        aa += weight[i] * a[i] * a[i]
        bb += weight[i] * b[i] * b[i]
    return ab / np.sqrt(aa * bb) if aa * bb > 1e-20 else f32(0)  # NaN also gives 0


def append_shift_modes(basis: Float32Array) -> Float32Array:
    """Return `basis` with two translation modes appended.

    Zero modes before those two pad the mode count to a multiple of `MODE_BLOCK_SIZE`.
    """
    added = np.zeros((2 + -(len(basis) + 2) % MODE_BLOCK_SIZE, *basis.shape[1:]), np.float32)
    added[-2, 0] = added[-1, 1] = SHIFT_MODE_PX
    return np.concatenate([basis, added])
