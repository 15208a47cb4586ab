"""A target's three-dimensional shape, and polygon operations on its contours."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from hil_drivers.core.arrays import AnyArray, BoolArray, FloatArray
from hil_drivers.core.jit import compile_kernel
from hil_drivers.geometry.slices import SliceGeometry

RING_POINT_COUNT = 48


@dataclass(frozen=True, eq=False)
class Volume:
    """A closed surface through rings that are stacked along the slice normal.

    The rings' points correspond, so volumes of one target can be blended point by point. Rings may
    be concave.
    """

    rings_mm: FloatArray  # (ring, point, 3)

    @cached_property
    def centroid_mm(self) -> FloatArray:
        """The centroid of the enclosed volume, in LPS."""
        return _compute_centroid(self.rings_mm)

    def translate_by(self, offset_mm: FloatArray) -> Volume:
        """Return a copy translated by `offset_mm`."""
        return Volume(self.rings_mm + offset_mm)

    def compute_section_px(self, geometry: SliceGeometry) -> FloatArray | None:
        """Return the (row, col) contour in the mid-plane of `geometry`, or None if it misses."""
        heights_mm = geometry.compute_height_mm(self.rings_mm)
        bottom_mm, top_mm = heights_mm[0].mean(), heights_mm[-1].mean()
        if top_mm - bottom_mm < 0.9 * np.ptp(heights_mm):  # the plane cuts across the rings
            return _compute_oblique_section(geometry.to_pixel(self.rings_mm), heights_mm)
        if not bottom_mm < 0 < top_mm:
            return None
        return geometry.to_pixel(compute_cross_sections(self.rings_mm, heights_mm, np.zeros(1))[0])


def _compute_oblique_section(rings_px: FloatArray, heights_mm: FloatArray) -> FloatArray | None:
    """Return the largest contour on which the surface `rings_px` has zero `heights_mm`."""
    import shapely
    from contourpy import contour_generator
    from scipy.ndimage import map_coordinates

    surface = np.dstack([rings_px, heights_mm])
    caps = np.broadcast_to(surface[[0, -1]].mean(axis=1, keepdims=True), surface[:2].shape)
    surface = np.concatenate([caps[:1], surface, caps[1:]])
    *coordinates, closed_heights_mm = np.moveaxis(np.hstack([surface, surface[:, :1]]), -1, 0)
    lines: Any = contour_generator(z=closed_heights_mm).lines(1e-9)  # as (point, ring) indices
    sampled = ([map_coordinates(c, line.T[::-1], order=1) for c in coordinates] for line in lines)
    pieces = [shapely.LineString(np.transpose(values).round(6)) for values in sampled]
    largest = max(shapely.polygonize(pieces).geoms, key=lambda polygon: polygon.area, default=None)
    return None if largest is None else shapely.get_coordinates(largest.boundary)[:-1]


def extrude_contours(
    plane: SliceGeometry,
    contours_px: Sequence[FloatArray],
    heights_mm: FloatArray,
    thickness_mm: float,
) -> Volume:
    """Return the volume made by extruding each of `contours_px` through `thickness_mm`.

    Each slab is centred on its entry of `heights_mm`, measured along the normal of `plane`.
    """
    faces_mm = (heights_mm[:, None] + np.array([-0.5, 0.5]) * thickness_mm).ravel()
    flat_mm = np.repeat([plane.to_patient(contour_px) for contour_px in contours_px], 2, axis=0)
    return Volume(flat_mm + faces_mm[:, None, None] * plane.normal)


def compute_area_and_centroid(contour: FloatArray) -> tuple[float, FloatArray]:
    """Return the signed area and the centroid of the (n, 2) polygon `contour`.

    The sign of the area gives the winding direction.
    """
    mean = contour.mean(axis=0)
    vertices = contour - mean
    next_vertices = np.roll(vertices, -1, axis=0)
    cross_products = vertices[:, 0] * next_vertices[:, 1] - vertices[:, 1] * next_vertices[:, 0]
    total = float(cross_products.sum())
    return total / 2, mean + (
        cross_products @ (vertices + next_vertices) / (3 * total) if total else 0
    )


@compile_kernel
def compute_cross_sections(
    rings: FloatArray, heights: FloatArray, levels: FloatArray
) -> FloatArray:
    """Return the contour of the surface `rings` at each of `levels`, as (level, point, axis).

    `heights` is the height of each ring point, and `levels` must increase. A ring-to-ring polyline
    that does not reach a level contributes its nearer end.
    """
    out = np.empty((len(levels), *rings.shape[1:]))
    for point in range(rings.shape[1]):
        ring = 0
        for i, level in enumerate(levels):
            while ring < len(rings) - 2 and heights[ring + 1, point] < level:
                ring += 1
            rise = max(heights[ring + 1, point] - heights[ring, point], 1e-12)
            fraction = min(max((level - heights[ring, point]) / rise, 0.0), 1.0)
            for axis in range(rings.shape[2]):
                below = rings[ring, point, axis]
                out[i, point, axis] = below + fraction * (rings[ring + 1, point, axis] - below)
    return out


@compile_kernel
def compute_row_crossings(contour: FloatArray, rows: FloatArray) -> tuple[FloatArray, AnyArray]:
    """Return the columns at which the polygon `contour` crosses each of `rows`, and their counts.

    `rows` must increase. Row `i` has the increasing crossings `columns[i, : counts[i]]`, and each
    successive pair of them bounds a span of the interior. The other entries are uninitialised.
    """
    columns, counts = np.empty((len(rows), len(contour))), np.zeros(len(rows), np.uint64)
    index = 0
    for i in range(len(contour)):
        row, col = contour[i, 0], contour[i, 1]
        last_row, last_col = contour[i - 1, 0], contour[i - 1, 1]
        while index and rows[index - 1] >= min(row, last_row):  # each edge starts near the last
            index -= 1
        while index < len(rows) and rows[index] < min(row, last_row):
            index += 1
        while index < len(rows) and rows[index] < max(row, last_row):
            crossing = col + (rows[index] - row) * (last_col - col) / (last_row - row)
            target, count = np.uint64(index), counts[np.uint64(index)]  # unsigned: no wraparound
            for k in range(count):  # insertion sort
                other = columns[target, k]
                columns[target, k], crossing = min(other, crossing), max(other, crossing)
            columns[target, count], counts[target] = crossing, count + np.uint64(1)
            index += 1
    return columns, counts


@compile_kernel
def rasterise_polygon(contour: FloatArray, rows: FloatArray, cols: FloatArray) -> BoolArray:
    """Return the mask of the points of the grid `rows` × `cols` inside the polygon `contour`.

    `rows` must increase.
    """
    columns, counts = compute_row_crossings(contour, rows)
    mask = np.zeros((len(rows), len(cols)), np.bool_)
    for row in range(len(rows)):
        for i in range(1, counts[row], 2):
            mask[row] |= (columns[row, i - 1] <= cols) & (cols <= columns[row, i])
    return mask


@compile_kernel
def _compute_centroid(rings: FloatArray) -> FloatArray:
    """Return the centroid of `rings`, by summing signed tetrahedra from one vertex to each face.

    Each end ring is closed by a fan of triangles from its first point.
    """
    ring_count, point_count = rings.shape[:2]
    apex, total, moment, face = rings[0, 0], 0.0, np.zeros(3), np.empty((3, 3))
    for ring in range(ring_count):
        for point in range(point_count):
            next_point, top = (point + 1) % point_count, min(ring + 1, ring_count - 1)
            above, beyond = (point, next_point) if top > ring else (0, 0)
            for half in range(2):
                for axis in range(3):
                    face[0, axis] = rings[ring, point, axis] - apex[axis]
                    face[1, axis] = rings[
                        top if half else ring, beyond if half else next_point, axis
                    ]
                    face[2, axis] = rings[top, above if half else beyond, axis] - apex[axis]
                    face[1, axis] -= apex[axis]
                determinant = 0.0
                for axis in range(3):
                    i, j = (axis + 1) % 3, (axis + 2) % 3
                    determinant += face[0, axis] * (
                        face[1, i] * face[2, j] - face[1, j] * face[2, i]
                    )
                total += determinant
                for axis in range(3):
                    moment[axis] += (
                        determinant * (face[0, axis] + face[1, axis] + face[2, axis]) / 4
                    )
    return apex + moment / total
