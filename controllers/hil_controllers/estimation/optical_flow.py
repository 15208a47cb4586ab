"""Coarse-to-fine Horn-Schunck optical flow: Eq. 1 of the direct-PCA paper."""

from collections.abc import Sequence

import numpy as np

from hil_controllers.estimation.images import compute_gradient, upsample_flow, warp_image
from hil_drivers.core.arrays import Float32Array
from hil_drivers.core.jit import compile_kernel, f32

WARPS_PER_LEVEL = 2  # each warp is a new linearisation


def compute_optical_flow(
    reference: Sequence[Float32Array],
    moving: Sequence[Float32Array],
    *,
    alpha: float,
    alpha_factor: float = 1,
    iteration_count: int = 12,
) -> Float32Array:
    """Return the (2, row, col) flow in pixels from the pyramid `reference` to `moving`.

    `alpha` is the smoothness weight at the finest level, and is multiplied by `alpha_factor` at
    each coarser one. `iteration_count` is for the finest level; coarser ones are cheap and get up
    to nine times as many.
    """
    flow = np.zeros((2, *reference[-1].shape), np.float32)
    for level in reversed(range(len(reference))):
        fixed = reference[level]
        if flow.shape[1:] != fixed.shape:
            flow = upsample_flow(flow, *fixed.shape)
        for _ in range(WARPS_PER_LEVEL):
            warped = warp_image(moving[level], flow)
            gradient = compute_gradient((fixed + warped) / 2)
            alpha_squared = (alpha * alpha_factor**level) ** 2
            flow = _relax_flow(
                flow, gradient, warped - fixed, alpha_squared, iteration_count * 3 ** min(level, 2)
            )
    return flow


@compile_kernel
def _relax_flow(
    flow: Float32Array,
    gradient: Float32Array,
    difference: Float32Array,
    alpha_squared: float,
    iteration_count: int,
) -> Float32Array:
    """Iterate the Euler-Lagrange equations, linearised about `flow`, one row at a time.

    Ix²u + IxIy·v − α²Δu = −IxIt and IxIy·u + Iy²v − α²Δv = −IyIt, where Δ is the mean of the four
    neighbours minus the centre.
    """
    rows, cols = difference.shape
    flow = flow.copy()
    offset = difference - gradient[0] * flow[0] - gradient[1] * flow[1]
    damping = f32(1) / (f32(alpha_squared) + gradient[0] * gradient[0] + gradient[1] * gradient[1])
    means = np.empty((2, cols), np.float32)
    for iteration in range(iteration_count):
        for step in range(rows):
            i = rows - 1 - step if iteration % 2 else step
            up, down = max(i - 1, 0), min(i + 1, rows - 1)
            for k in range(2):
                for j in range(cols - 2):
                    horizontal_sum = flow[k, i, j] + flow[k, i, j + 2]
                    means[k, j + 1] = (
                        horizontal_sum + flow[k, up, j + 1] + flow[k, down, j + 1]
                    ) * f32(0.25)
                means[k, 0], means[k, -1] = means[k, 1], means[k, -2]
            for j in range(cols):
                u, v, iu, iv = means[0, j], means[1, j], gradient[0, i, j], gradient[1, i, j]
                residual = (iu * u + iv * v + offset[i, j]) * damping[i, j]
                flow[0, i, j], flow[1, i, j] = u - iu * residual, v - iv * residual
    return flow
