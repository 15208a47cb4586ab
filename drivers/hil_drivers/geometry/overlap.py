"""The Dice coefficient of two contours or of two volumes, which may be concave."""

from typing import Any

import numpy as np

from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.jit import compile_kernel
from hil_drivers.geometry.slices import SliceGeometry
from hil_drivers.geometry.volume import Volume, compute_cross_sections, compute_row_crossings

SAMPLE_COUNT = 48  # cross-sections through a volume, and rows across each cross-section
HALF_INTEGERS = np.arange(SAMPLE_COUNT) + 0.5


def compute_dice_2d(a: FloatArray, b: FloatArray) -> float:
    """Return the exact Dice coefficient of the (n, 2) polygons `a` and `b`; 0 if both are empty.

    A polygon may touch or cross itself: its interior follows the even-odd rule.
    """
    import shapely  # only studies need it, so a run does not pay for the import

    first, second = (shapely.make_valid(shapely.Polygon(contour)) for contour in (a, b))
    total_area = first.area + second.area
    return 2 * first.intersection(second).area / total_area if total_area else 0.0


def compute_dice_3d(a: Volume, b: Volume, plane: SliceGeometry) -> float:
    """Return the Dice coefficient of the volumes `a` and `b`, by the midpoint rule.

    The rings of both must be about parallel to `plane`.
    """
    a_px, b_px = plane.to_pixel(a.rings_mm), plane.to_pixel(b.rings_mm)
    return _compute_ring_dice(
        a_px, b_px, plane.compute_height_mm(a.rings_mm), plane.compute_height_mm(b.rings_mm)
    )


@compile_kernel
def _compute_ring_dice(
    a: FloatArray, b: FloatArray, heights_a: FloatArray, heights_b: FloatArray
) -> float:
    """Return the Dice coefficient of the (ring, point, 2) surfaces `a` and `b`."""
    intersection = _compute_intersection_volume(a, b, heights_a, heights_b)
    return 2 * intersection / (_compute_volume(a, heights_a) + _compute_volume(b, heights_b))


@compile_kernel
def _compute_midpoints(low: Any, high: Any) -> FloatArray:
    """Return the midpoints of `SAMPLE_COUNT` equal intervals from `low` to `high`."""
    return low + (high - low) * HALF_INTEGERS / SAMPLE_COUNT


@compile_kernel
def _compute_volume(rings: FloatArray, heights: FloatArray) -> float:
    """Return the volume inside `rings`, sampled like an intersection so that self-Dice is 1."""
    low, high, total = heights[0].mean(), heights[-1].mean(), 0.0
    for section in compute_cross_sections(rings, heights, _compute_midpoints(low, high)):
        top, bottom = section[:, 0].min(), section[:, 0].max()
        columns, counts = compute_row_crossings(section, _compute_midpoints(top, bottom))
        widths = np.zeros(SAMPLE_COUNT)
        for row in range(SAMPLE_COUNT):
            for i in range(1, counts[row], 2):
                widths[row] += columns[row, i] - columns[row, i - 1]
        total += widths.sum() * (bottom - top) / SAMPLE_COUNT
    return total * (high - low) / SAMPLE_COUNT


@compile_kernel
def _compute_intersection_volume(
    a: FloatArray, b: FloatArray, heights_a: FloatArray, heights_b: FloatArray
) -> float:
    """Return the volume that lies inside both of the surfaces `a` and `b`."""
    low = max(heights_a[0].mean(), heights_b[0].mean())
    high = min(heights_a[-1].mean(), heights_b[-1].mean())
    if low >= high:
        return 0.0
    levels, total = _compute_midpoints(low, high), 0.0
    sections_a = compute_cross_sections(a, heights_a, levels)
    sections_b = compute_cross_sections(b, heights_b, levels)
    for i in range(SAMPLE_COUNT):
        total += _compute_intersection_area(sections_a[i], sections_b[i])
    return total * (high - low) / SAMPLE_COUNT


@compile_kernel
def _compute_intersection_area(a: FloatArray, b: FloatArray) -> float:
    """Return the area that lies inside both of the (n, 2) polygons `a` and `b`."""
    low, high = min(a[:, 0].min(), b[:, 0].min()), max(a[:, 0].max(), b[:, 0].max())
    rows, widths = _compute_midpoints(low, high), np.zeros(SAMPLE_COUNT)
    columns_a, counts_a = compute_row_crossings(a, rows)
    columns_b, counts_b = compute_row_crossings(b, rows)
    for row in range(SAMPLE_COUNT):
        for i in range(1, counts_a[row], 2):
            for j in range(1, counts_b[row], 2):
                start = max(columns_a[row, i - 1], columns_b[row, j - 1])
                widths[row] += max(min(columns_a[row, i], columns_b[row, j]) - start, 0)
    return widths.sum() * (high - low) / SAMPLE_COUNT
