"""The conversion between image (row, col) and DICOM patient coordinates (LPS, mm)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from hil_drivers.core.arrays import AnyArray, FloatArray

Orientation = Literal["coronal", "sagittal", "axial"]

# The LPS unit vector of each anatomical direction letter.
DIRECTION_VECTORS = {
    "L": (1.0, 0.0, 0.0),
    "R": (-1.0, 0.0, 0.0),
    "P": (0.0, 1.0, 0.0),
    "A": (0.0, -1.0, 0.0),
    "S": (0.0, 0.0, 1.0),
    "I": (0.0, 0.0, -1.0),
}
# The directions in which the row index and the column index increase in each standard view.
VIEW_DIRECTIONS: dict[Orientation, str] = {"coronal": "IL", "sagittal": "IP", "axial": "PL"}
_VIEWS_BY_NORMAL_AXIS: tuple[Orientation, ...] = ("sagittal", "coronal", "axial")
MIN_PARALLEL_COSINE = 0.985  # slices within 10° of each other count as parallel


def get_direction_vectors(letters: str) -> FloatArray:
    """Return the LPS unit vector of each anatomical letter in `letters`, shaped (n, 3)."""
    return np.array([DIRECTION_VECTORS[letter] for letter in letters])


@dataclass(frozen=True, eq=False)
class SliceGeometry:
    """The position, orientation and pixel spacing of an image slice, in LPS."""

    pixel_mm: tuple[float, float]  # spacing between rows, and between columns
    origin_mm: FloatArray  # centre of pixel (0, 0)
    axes: FloatArray  # (2, 3) unit vectors along which the row and the column index increase
    thickness_mm: float | None = None

    @classmethod
    def from_centre(
        cls,
        centre_mm: FloatArray,
        axes: FloatArray,
        shape: tuple[int, int],
        pixel_mm: tuple[float, float],
        thickness_mm: float | None = None,
    ) -> Self:
        """Return the geometry of an image of `shape` whose centre is at `centre_mm`.

        `axes`, `pixel_mm` and `thickness_mm` are the fields of the same names.
        """
        half_extent_mm = (np.array(shape) - 1) / 2 * pixel_mm
        return cls(pixel_mm, centre_mm - half_extent_mm @ axes, axes, thickness_mm)

    @cached_property
    def steps_mm(self) -> FloatArray:
        """The LPS displacements of a step of one row and of one column, shaped (2, 3)."""
        return self.axes * np.array(self.pixel_mm)[:, None]

    @cached_property
    def normal(self) -> FloatArray:
        """DICOM's slice normal: the direction along a row, crossed with that down a column."""
        (a, b, c), (x, y, z) = self.axes[::-1].tolist()  # np.cross takes 20 times as long
        return np.array([b * z - c * y, c * x - a * z, a * y - b * x], float)

    @property
    def nearest_view(self) -> Orientation:
        """The standard view whose normal is nearest to the slice's."""
        return _VIEWS_BY_NORMAL_AXIS[int(np.abs(self.normal).argmax())]

    @property
    def obliquity_deg(self) -> float:
        """The angle between the slice and its `nearest_view`."""
        return float(np.degrees(np.arccos(min(np.abs(self.normal).max(), 1))))

    def to_patient(self, points_px: AnyArray) -> FloatArray:
        """Convert `points_px`, shaped (..., 2) as (row, col), to LPS positions in mm."""
        return np.asarray(points_px).dot(self.steps_mm) + self.origin_mm

    def compute_height_mm(self, points_mm: FloatArray) -> Any:
        """Return the signed distance of each of `points_mm` from the slice, along its normal."""
        return (points_mm - self.origin_mm) @ self.normal

    def to_pixel(self, points_mm: FloatArray) -> FloatArray:
        """Return the (row, col) of the projection of each of `points_mm` onto the slice."""
        return (points_mm - self.origin_mm) @ self.axes.T / self.pixel_mm

    def shift_by(self, shift_mm: float) -> Self:
        """Return the slice moved by `shift_mm` along its normal."""
        if not shift_mm:
            return self
        return replace(self, origin_mm=self.origin_mm + shift_mm * self.normal)


def are_parallel(geometries: Sequence[SliceGeometry]) -> bool:
    """Return whether all of `geometries` are parallel, as opposed to planes that cross."""
    first_normal = geometries[0].normal
    return all(abs(g.normal @ first_normal) > MIN_PARALLEL_COSINE for g in geometries[1:])
