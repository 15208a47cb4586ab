"""A beam aperture in the beam's eye view.

Lengths are in mm at the isocentre plane. "Along" is the direction of leaf travel, and "across" is
perpendicular to it.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.jit import compile_inline, compile_kernel

MAX_STRIP_HEIGHT_MM = 0.25
MAX_COORDINATE_MM = 10_000  # no point this far from the axis is in a patient


@dataclass(frozen=True, slots=True, eq=False)
class Aperture:
    """An aperture as a stack of m strips that run along the leaf travel.

    A strip is closed if its high end is not above its low end, or if it has no height.
    """

    edges_mm: FloatArray  # (m + 1,) strip boundaries across, increasing
    spans_mm: FloatArray  # (2, m) low and high end of each strip, along

    @classmethod
    def from_leaves(
        cls, boundaries_mm: FloatArray, leaves_mm: FloatArray, jaws_mm: FloatArray
    ) -> Self:
        """Return the aperture that the leaves leave open between the jaws.

        For n leaf pairs, `boundaries_mm` is (n + 1,), `leaves_mm` is (2, n) and `jaws_mm` is (2,
        2).
        """
        if leaves_mm.shape != (2, len(boundaries_mm) - 1) or jaws_mm.shape != (2, 2):
            raise ValueError(
                f"leaves_mm must have shape (2, {len(boundaries_mm) - 1}) and jaws_mm (2, 2), "
                f"got {leaves_mm.shape} and {jaws_mm.shape}"
            )
        edges, spans = np.empty(len(boundaries_mm)), np.empty(leaves_mm.shape)
        _clip_unshifted(boundaries_mm, leaves_mm, jaws_mm, edges, spans)
        return cls(edges, spans)

    @classmethod
    def from_outline(cls, points_mm: FloatArray, margin_mm: float) -> Self:
        """Return the outline of a projected surface, expanded by `margin_mm`.

        The surface is lofted through the closed rings `points_mm`, shaped (rings, points, 2). Each
        strip spans the outermost extent on its centre line, which leaves the area unbiased. It
        covers any concavity between its ends, as the opening of one leaf pair must.
        """
        points_mm = np.ascontiguousarray(points_mm, float)
        if points_mm.ndim != 3 or points_mm.shape[2] != 2 or not points_mm.size:
            raise ValueError(f"points_mm must have shape (rings, points, 2), got {points_mm.shape}")
        if not (np.abs(points_mm).max() < MAX_COORDINATE_MM and 0 <= margin_mm < MAX_COORDINATE_MM):
            raise ValueError(
                f"points_mm must be within {MAX_COORDINATE_MM} mm of the axis and margin_mm "
                f"from 0 to {MAX_COORDINATE_MM}, got {abs(points_mm).max():g} and {margin_mm:g}"
            )
        return cls(*_compute_outline_strips(points_mm, float(margin_mm)))

    def translate_by(self, shift_mm: FloatArray) -> Self:
        """Return a copy translated by `shift_mm`, given as (along, across)."""
        return type(self)(self.edges_mm + shift_mm[1], self.spans_mm + shift_mm[0])

    @property
    def area_mm2(self) -> float:
        """The open area."""
        return float(self._compute_strip_areas_mm2().sum())

    @property
    def bounds_mm(self) -> FloatArray:
        """The bounding box as (2, 2) jaw positions; all zero if the aperture is closed."""
        strips = np.flatnonzero(self._compute_strip_areas_mm2())
        if not strips.size:
            return np.zeros((2, 2))
        along = self.spans_mm[0, strips].min(), self.spans_mm[1, strips].max()
        return np.array([along, (self.edges_mm[strips[0]], self.edges_mm[strips[-1] + 1])], float)

    def _compute_strip_areas_mm2(self) -> FloatArray:
        widths = np.maximum(self.spans_mm[1] - self.spans_mm[0], 0)
        return widths * (self.edges_mm[1:] - self.edges_mm[:-1])


@compile_inline
def clip_leaves_to_jaws(
    boundaries: FloatArray,
    leaves: FloatArray,
    jaws: FloatArray,
    shift: tuple[float, float],
    edges: FloatArray,
    spans: FloatArray,
) -> None:
    """Write the strips that `leaves` and `jaws` leave open into `edges` and `spans`.

    `boundaries` are the leaf boundaries. The result is translated by `shift`, given as (along,
    across). All lengths are in mm.
    """
    left, right, bottom, top = jaws[0, 0], jaws[0, 1], jaws[1, 0], jaws[1, 1]
    for i in range(len(edges)):
        edges[i] = min(max(boundaries[i], bottom), top) + shift[1]
    for bank in range(2):
        for i in range(len(edges) - 1):
            spans[bank, i] = min(max(leaves[bank, i], left), right) + shift[0]


@compile_kernel
def _clip_unshifted(
    boundaries: FloatArray,
    leaves: FloatArray,
    jaws: FloatArray,
    edges: FloatArray,
    spans: FloatArray,
) -> None:
    clip_leaves_to_jaws(boundaries, leaves, jaws, (0.0, 0.0), edges, spans)


@compile_kernel
def _compute_outline_strips(points: FloatArray, margin: float) -> tuple[FloatArray, FloatArray]:
    """Return the strip edges and spans that cover the mesh `points` plus a round `margin`.

    The expanded outline consists of the mesh's edges, offset outwards, and a disc at each vertex.
    """
    bottom, top = points[:, :, 1].min() - margin, points[:, :, 1].max() + margin
    strip_count = max(math.ceil((top - bottom) / MAX_STRIP_HEIGHT_MM), 1)
    height = max(float(top - bottom) / strip_count, 1e-9)
    # From here on lengths are in strips, and the centre line of strip k is at k.
    x, y = points[:, :, 0] / height, (points[:, :, 1] - bottom) / height - 0.5
    radius, (ring_count, vertex_count) = margin / height, x.shape
    spans = np.empty((2, strip_count))
    spans[0], spans[1] = np.inf, -np.inf
    for i in range(ring_count):
        for j in range(vertex_count):
            vertex, next_j = (x[i, j], y[i, j]), j + 1 if j + 1 < vertex_count else 0
            _add_line(spans, vertex, (x[i, next_j], y[i, next_j]), radius)
            if i:
                _add_line(spans, vertex, (x[i - 1, j], y[i - 1, j]), radius)
            _add_disc(spans, vertex, radius)
    spans = np.where(np.abs(spans) < np.inf, spans * height, 0.0)
    return np.linspace(bottom, top, strip_count + 1), spans


@compile_inline
def _get_strip_range(bottom: float, top: float, strip_count: int) -> range:
    """Return the indices of the strips whose centre lines lie from `bottom` to `top`.

    They are unsigned, since a check for negative indices keeps a loop from vectorising.
    """
    first, stop = max(math.ceil(bottom), 0), max(min(math.floor(top) + 1, strip_count), 0)
    return range(np.uint64(first), np.uint64(stop))


@compile_inline
def _add_line(
    spans: FloatArray, start: tuple[float, float], end: tuple[float, float], radius: float
) -> None:
    (x, y), (end_x, end_y) = (start, end) if start[1] < end[1] else (end, start)
    run, rise = end_x - x, end_y - y
    if rise < 1e-9:
        return
    scale, slope = radius / math.sqrt(run * run + rise * rise), run / rise
    offset_x, offset_y = scale * rise, -scale * run
    for k in _get_strip_range(y - offset_y, end_y - offset_y, spans.shape[1]):
        spans[0, k] = min(spans[0, k], x - offset_x + slope * (k - y + offset_y))
    for k in _get_strip_range(y + offset_y, end_y + offset_y, spans.shape[1]):
        spans[1, k] = max(spans[1, k], x + offset_x + slope * (k - y - offset_y))


@compile_inline
def _add_disc(spans: FloatArray, centre: tuple[float, float], radius: float) -> None:
    x, y = centre
    for k in _get_strip_range(y - radius, y + radius, spans.shape[1]):
        half_chord = math.sqrt(max(radius * radius - (k - y) * (k - y), 0.0))
        spans[0, k], spans[1, k] = (
            min(spans[0, k], x - half_chord),
            max(spans[1, k], x + half_chord),
        )
