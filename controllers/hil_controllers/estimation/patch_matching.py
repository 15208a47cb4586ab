"""Match a small patch of an image to a template, by Lucas-Kanade with free gain and offset."""

import numpy as np

from hil_controllers.estimation.images import compute_gradient, sample_bilinear
from hil_drivers.core.arrays import Float32Array, FloatArray
from hil_drivers.core.jit import compile_kernel, f32, i32

PATCH_SIDE, WINDOW_SIGMA_PX = 16, 6.0  # patch size in pixels, and σ of its Gaussian window
TEMPLATE_SIDE = PATCH_SIDE + 2  # the margin gives the gradient
MAX_STEP_PX, CONVERGENCE_PX = 1.5, 0.05
# A shift of this multiple of its noise is weighted by 0.5, and a larger one by more.
HALF_GAIN_SNR = 1.9

_WINDOW, _TEMPLATE, _STEP_ROW, _STEP_COL = range(4)  # row indices of the filters

PATCH_OFFSETS = np.indices((PATCH_SIDE,) * 2, np.float32).reshape(2, -1) - (PATCH_SIDE - 1) / 2
GAUSSIAN_WINDOW = np.exp(-(PATCH_OFFSETS**2).sum(axis=0) / (2 * WINDOW_SIGMA_PX**2))
GAUSSIAN_WINDOW /= GAUSSIAN_WINDOW.sum()


@compile_kernel
def extract_patch(image: Float32Array, row: float, col: float, side: int) -> Float32Array:
    """Return the `side` × `side` pixels of `image` around (`row`, `col`), flattened."""
    buffer, half = np.empty((3, side * side), np.float32), f32((side - 1) / 2)
    for i in range(side):
        for j in range(side):
            buffer[0, i * side + j] = row - half + f32(i)
            buffer[1, i * side + j] = col - half + f32(i32(j))
    sample_bilinear(image, buffer[0], buffer[1], buffer[2])
    return buffer[2]


def build_filters(
    template: Float32Array, window: Float32Array, stretch_direction: FloatArray, is_shaded: bool
) -> Float32Array:
    """Return filters whose dot products with a patch give its mean, gain, and shift times gain.

    `template` is flat with `TEMPLATE_SIDE` pixels per side, and `window` has a sum of 1.

    Tissue stretches along the main motion, out of phase with it. In a patch with more features at
    one end, that appears as a lead or lag of the centre, so the shift is made invariant to stretch
    along `stretch_direction`. If `is_shaded`, it is also invariant to a gain that varies linearly:
    a large patch that moves through the coils' sensitivity would otherwise seem to move 4 % less.
    """
    square = template.reshape(TEMPLATE_SIDE, TEMPLATE_SIDE)
    gradient = compute_gradient(square)[:, 1:-1, 1:-1].reshape(2, -1)
    values, offsets = square[1:-1, 1:-1].ravel().astype(float), PATCH_OFFSETS / WINDOW_SIGMA_PX
    stretch = (stretch_direction @ gradient) * (stretch_direction @ offsets)
    centred = values - window @ values
    design = np.vstack([gradient, centred, stretch, is_shaded * offsets * values])
    design = np.vstack([design / (np.sqrt(window @ centred**2) + 1e-30), np.ones_like(values)])
    weighted = design * window
    solution = np.linalg.lstsq(weighted @ design.T + 1e-6 * np.eye(len(design)), weighted)[0]
    return np.array([window, weighted[2], solution[0], solution[1]], np.float32)


@compile_kernel
def match_patch(
    image: Float32Array, row: float, col: float, filters: Float32Array, max_iterations: int
) -> tuple[float, float, float]:
    """Return the row, column and correlation of the match to `filters` in `image`.

    The search starts at (`row`, `col`), and takes at most `max_iterations` steps.
    """
    correlation = f32(0)
    for _ in range(max_iterations):
        patch = extract_patch(image, row, col, PATCH_SIDE)
        mean = power = gain = row_shift = col_shift = f32(0)
        # The filters are invariant to an offset; subtracting this one preserves precision.
        centre = patch[len(patch) // 2]
        for i in range(len(patch)):
            value = patch[i] - centre
            mean += filters[_WINDOW, i] * value
            power += filters[_WINDOW, i] * value * value
            gain += filters[_TEMPLATE, i] * value
            row_shift += filters[_STEP_ROW, i] * value
            col_shift += filters[_STEP_COL, i] * value
        if not (gain > 0 and power > mean * mean):
            return row, col, f32(0)
        correlation = f32(min(gain / np.sqrt(power - mean * mean), 1))
        row -= f32(min(max(row_shift / gain, -MAX_STEP_PX), MAX_STEP_PX))
        col -= f32(min(max(col_shift / gain, -MAX_STEP_PX), MAX_STEP_PX))
        if abs(row_shift) + abs(col_shift) < CONVERGENCE_PX * gain:
            break
    return row, col, correlation


@compile_kernel
def denoise_shift(
    row_shift: float, col_shift: float, correlation: float, filters: Float32Array
) -> tuple[float, float]:
    """Return the part of (`row_shift`, `col_shift`) that exceeds the noise of a match to `filters`.

    The noise follows from the match's `correlation`. The Wiener gain (I + noise / signal)⁻¹ also
    suppresses a shift along a single edge.
    """
    rr = rc = cc = f32(0)
    for i in range(filters.shape[1]):
        rr += filters[_STEP_ROW, i] * filters[_STEP_ROW, i]
        rc += filters[_STEP_ROW, i] * filters[_STEP_COL, i]
        cc += filters[_STEP_COL, i] * filters[_STEP_COL, i]
    mismatch = 1 / max(correlation * correlation, 1e-6) - 1
    power = (row_shift * row_shift + col_shift * col_shift) / HALF_GAIN_SNR**2
    ratio = mismatch / (power * power / (2 * mismatch * (rr + cc) + 1e-9) + 1e-4)
    a, b, c = 1 + ratio * rr, ratio * rc, 1 + ratio * cc
    determinant = a * c - b * b
    return (
        f32((c * row_shift - b * col_shift) / determinant),
        f32((a * col_shift - b * row_shift) / determinant),
    )
