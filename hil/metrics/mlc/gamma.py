"""The global gamma test between two fluence maps.

The evaluated map is interpolated bilinearly between pixel centres, so it is piecewise linear on any
line parallel to an axis. The search is exact on such lines at any gradient, and uses closely spaced
lines in both directions. Skipping the space between them is conservative: it can only fail a point
that would marginally have passed.
"""

import math

import numpy as np
from scipy.ndimage import maximum_filter, minimum_filter

from hil.metrics.mlc.apertures import validate_array
from hil_drivers.core.arrays import BoolArray, FloatArray
from hil_drivers.core.jit import compile_inline, compile_kernel

LINES_PER_DISTANCE = 16


def compute_gamma_pass_rate(
    planned: FloatArray,
    delivered: FloatArray,
    pixel_mm: float,
    tolerance: float = 0.02,
    distance_mm: float = 2.0,
    threshold: float = 0.1,
) -> float:
    """Return the fraction of pixels that pass, among those above `threshold` in either map.

    `tolerance` and `threshold` are fractions of the maximum of `planned`, and `distance_mm` is the
    distance to agreement. The result is NaN if `planned` has no positive value.

    A pixel above the threshold in `planned` is searched for in `delivered`. A pixel above it only
    in `delivered` is searched for in `planned`: in the other direction, a narrow leak would pass by
    matching the adjacent zeros.
    """
    planned, delivered = (
        validate_array(planned, planned.shape[:2]),
        validate_array(delivered, planned.shape),
    )
    if not (min(pixel_mm, tolerance, distance_mm) > 0 and 0 <= threshold < 1):
        raise ValueError(
            "`pixel_mm`, `tolerance` and `distance_mm` must be positive and `threshold` in [0, 1), "
            f"got {pixel_mm}, {tolerance}, {distance_mm} and {threshold}"
        )
    if planned.max() <= 0:
        return math.nan
    tolerance_mu, distance_px = tolerance * planned.max(), distance_mm / pixel_mm
    in_plan = planned > threshold * planned.max()
    unplanned = (delivered > threshold * planned.max()) & ~in_plan
    passed = _count_passes(planned / tolerance_mu, delivered / tolerance_mu, in_plan, distance_px)
    passed += _count_passes(
        delivered / tolerance_mu, planned / tolerance_mu, unplanned, distance_px
    )
    return passed / int(np.count_nonzero(in_plan | unplanned))


def _count_passes(
    reference: FloatArray, evaluated: FloatArray, mask: BoolArray, distance_px: float
) -> int:
    """Count the pixels of `reference` in `mask` that have a gamma of at most 1 in `evaluated`.

    Both maps are in units of the tolerance, and `distance_px` is the distance to agreement.
    """
    passed, window_size = (
        mask & (np.abs(reference - evaluated) <= 1),
        2 * math.ceil(distance_px) + 1,
    )
    candidates = mask & (reference >= minimum_filter(evaluated, window_size, mode="nearest") - 1)
    candidates &= reference <= maximum_filter(evaluated, window_size, mode="nearest") + 1
    passed |= _search_rows(reference, evaluated, candidates & ~passed, distance_px)
    undecided = candidates & ~passed
    passed |= _search_rows(
        reference.T.copy(), evaluated.T.copy(), undecided.T.copy(), distance_px
    ).T
    return int(np.count_nonzero(passed))


@compile_kernel
def _search_rows(
    reference: FloatArray, evaluated: FloatArray, mask: BoolArray, distance_px: float
) -> BoolArray:
    """Return which pixels in `mask` pass on a search line parallel to the rows of `evaluated`."""
    passed = np.zeros_like(mask)
    lines_per_pixel = math.ceil(LINES_PER_DISTANCE / distance_px)
    for row, column in zip(*np.nonzero(mask)):  # noqa: B905  numba has no `strict`
        for k in range(2 * int(distance_px * lines_per_pixel) + 1):
            offset = (k + 1) // 2 * (1 if k % 2 else -1) / lines_per_pixel  # nearest first
            if _search_line(evaluated, reference[row, column], row, column, offset, distance_px):
                passed[row, column] = True
                break
    return passed


@compile_inline
def _search_line(
    evaluated: FloatArray, value: float, row: int, column: int, offset: float, distance_px: float
) -> bool:
    """Return whether `value` at (`row`, `column`) passes on the line `offset` rows away."""
    rows, columns = evaluated.shape
    if not 0 <= row + offset <= rows - 1:
        return False
    below = int(row + offset)
    above, weight = min(below + 1, rows - 1), row + offset - below
    limit = 1 + 1e-9 - (offset / distance_px) ** 2  # on gamma squared, less the offset's term
    radius, dx = math.ceil(distance_px * math.sqrt(max(limit - 1e-9, 1e-12))), 1 / distance_px
    first = max(column - radius, 0)
    end = evaluated[below, first] * (1 - weight) + evaluated[above, first] * weight - value
    for j in range(first + 1, min(column + radius + 1, columns)):
        start, end = end, evaluated[below, j] * (1 - weight) + evaluated[above, j] * weight - value
        x, dy = (j - 1 - column) * dx, end - start
        nearest = min(max(-(x * dx + start * dy) / (dx * dx + dy * dy), 0.0), 1.0)
        if (x + nearest * dx) ** 2 + (start + nearest * dy) ** 2 <= limit:
            return True
    return False
