"""A planned beam, and the IEC 61217 projection from patient coordinates to its leaves."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.errors import InputError
from hil_drivers.core.jit import compile_kernel
from hil_drivers.geometry.slices import get_direction_vectors

DeliveryTechnique = Literal["static", "step-and-shoot", "sliding-window", "vmat"]
LeafAxis = Literal["x", "y"]

# The couch's X, Y and Z axes in LPS, by patient position. A decubitus is named for the lower side.
COUCH_AXES = {
    "HFS": get_direction_vectors("LSA"),
    "HFP": get_direction_vectors("RSP"),
    "HFDL": get_direction_vectors("ASR"),
    "HFDR": get_direction_vectors("PSL"),
    "FFS": get_direction_vectors("RIA"),
    "FFP": get_direction_vectors("LIP"),
    "FFDL": get_direction_vectors("PIR"),
    "FFDR": get_direction_vectors("AIL"),
}


@dataclass(frozen=True, eq=False)
class PlannedBeam:
    """A planned beam: `n` leaf pairs at `k` control points, interpolated linearly between them.

    "Along" is the direction of leaf travel (IEC beam limiting device X for MLCX, Y for MLCY) and
    "across" is perpendicular to it. Both are in mm at the isocentre plane.
    """

    number: int
    name: str
    technique: DeliveryTechnique
    leaves_along: LeafAxis
    boundaries_mm: FloatArray  # (n + 1,) across, increasing
    meterset_mu: FloatArray  # (k,) cumulative from 0; constant where the beam is off for a move
    leaves_mm: FloatArray  # (k, 2, n) as (low bank, high bank)
    jaws_mm: FloatArray  # (k, 2, 2) as (along, across) × (low, high); finite even if absent
    gantry_deg: FloatArray  # (k,) IEC 61217 and unwrapped, as are the next two
    collimator_deg: FloatArray
    couch_deg: FloatArray
    dose_rate_mu_per_min: float | None
    source_mm: float  # distance from the source to the isocentre
    patient_position: str  # as in DICOM, such as HFS
    sha256: str  # hash of the delivery parameters, not of the file
    notes: list[str]  # assumptions made in reading the plan, shown in the report


@dataclass(frozen=True, eq=False)
class BeamsEyeView:
    """The beam's eye view at one set of machine angles, or at many if the angles are arrays.

    Facing the gantry, the room's X points right, Y at the gantry and Z up (IEC 61217). Every angle
    is a right-handed rotation: the gantry about Y, the couch about Z, and the collimator about the
    line from the isocentre to the source. `source_mm` is the length of that line.
    """

    gantry_deg: float | FloatArray
    collimator_deg: float | FloatArray
    couch_deg: float | FloatArray
    leaves_along: LeafAxis = "x"
    patient_position: str = "HFS"
    source_mm: float = 1000

    def __post_init__(self) -> None:
        if self.patient_position not in COUCH_AXES:
            positions = ", ".join(COUCH_AXES)
            raise InputError(f"Unknown patient position {self.patient_position}; use {positions}.")
        if self.leaves_along not in ("x", "y"):
            raise InputError(f"Unknown leaf travel axis {self.leaves_along}; use x or y.")

    @cached_property
    def axes(self) -> FloatArray:
        """The unit vectors along, across and towards the source, in LPS, shaped (..., 3, 3)."""
        angles_deg = self.gantry_deg, self.collimator_deg, self.couch_deg
        shape = np.broadcast(*angles_deg).shape
        angles = np.empty((3, *shape))
        angles[0], angles[1], angles[2] = angles_deg
        couch_axes, along_y = COUCH_AXES[self.patient_position], self.leaves_along == "y"
        return _compute_view_axes(angles.reshape(3, -1), couch_axes, along_y).reshape(*shape, 3, 3)

    def project_points(self, offsets_mm: FloatArray) -> FloatArray:
        """Project points from the source onto the isocentre plane, as (..., 2) (along, across).

        `offsets_mm` is (..., 3), in LPS from the isocentre, and broadcasts against the angles.
        """
        axes = self.axes
        rotated_mm = (
            offsets_mm @ axes.T if axes.ndim == 2 else (axes @ offsets_mm[..., None])[..., 0]
        )
        projected_mm = _project_to_isocentre_plane(rotated_mm.reshape(-1, 3), float(self.source_mm))
        return projected_mm.reshape(*rotated_mm.shape[:-1], 2)


@compile_kernel
def _project_to_isocentre_plane(points_mm: FloatArray, source_mm: float) -> FloatArray:
    out = np.empty((len(points_mm), 2))
    for i in range(len(points_mm)):
        for axis in range(2):
            out[i, axis] = points_mm[i, axis] / (1 - points_mm[i, 2] / source_mm)
    return out


@compile_kernel
def _compute_view_axes(angles_deg: FloatArray, couch_axes: FloatArray, along_y: bool) -> FloatArray:
    """Rotate `couch_axes` by each column of `angles_deg`: (gantry, collimator, couch)."""
    views = np.empty((angles_deg.shape[1], 3, 3))
    for i, axes in enumerate(views):
        axes[:] = couch_axes
        _rotate_axes(axes, 0, 1, -angles_deg[2, i])
        _rotate_axes(axes, 2, 0, angles_deg[0, i])
        _rotate_axes(axes, 0, 1, angles_deg[1, i])
        if along_y:
            for k in range(3):
                axes[0, k], axes[1, k] = axes[1, k], axes[0, k]
    return views


@compile_kernel
def _rotate_axes(axes: FloatArray, first: int, second: int, degrees: float) -> None:
    """Rotate rows `first` and `second` of `axes` in place, from the first towards the second."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    for k in range(3):
        a, b = axes[first, k], axes[second, k]
        axes[first, k], axes[second, k] = a * cos + b * sin, b * cos - a * sin
