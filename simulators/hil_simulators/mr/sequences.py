"""MR protocols: slice geometry, timing and tissue contrast."""

from itertools import combinations
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.options import Options, make_key_error
from hil_drivers.geometry.slices import (
    VIEW_DIRECTIONS,
    Orientation,
    SliceGeometry,
    are_parallel,
    get_direction_vectors,
)
from hil_simulators.patient.anatomy import TissueSignals
from hil_simulators.patient.deformation import TARGET_MM


class Plane(Options):
    """The orientation of a slice, three rotations from it, and an offset from the target."""

    orientation: Orientation = Field("coronal", description="Orientation before any rotation.")
    tilt_deg: float | None = Field(
        None,
        ge=-90,
        le=90,
        description="Rotation of the image's downward axis towards its normal (back, right or head "
        "for a coronal, sagittal or axial slice). By default a coronal or sagittal "
        "slice is tilted to contain the principal direction of the true motion, unless there are "
        "`cross_planes`.",
    )
    swivel_deg: float = Field(
        0, ge=-90, le=90, description="Rotation of the image's rightward axis towards its normal."
    )
    spin_deg: float = Field(
        0,
        ge=-180,
        le=180,
        description="In-plane rotation of the image's rightward axis towards its downward axis.",
    )
    offset_mm: tuple[float, float, float] = Field(
        (0, 0, 0),
        description="Offset of the slice centre from the target's mean position (left, back, "
        "head).",
    )

    def compute_tilt_deg(self, motion_direction: FloatArray) -> float:
        """Return `tilt_deg` or, if that is None, the tilt that contains `motion_direction`."""
        if self.tilt_deg is not None:
            return self.tilt_deg
        down, right = get_direction_vectors(VIEW_DIRECTIONS[self.orientation])
        through_plane, in_plane = motion_direction @ np.cross(right, down), motion_direction @ down
        is_tilted = through_plane and in_plane and self.orientation != "axial"
        return float(np.degrees(np.arctan(through_plane / in_plane))) if is_tilted else 0.0

    def compute_axes(self, motion_direction: FloatArray) -> FloatArray:
        """Return the (2, 3) row and column directions, tilted for `motion_direction` by default."""
        down, right = get_direction_vectors(VIEW_DIRECTIONS[self.orientation])
        tilt_deg = self.compute_tilt_deg(motion_direction)
        down, normal = _rotate_axes(down, np.cross(right, down), tilt_deg)
        right, _ = _rotate_axes(right, normal, self.swivel_deg)
        right, down = _rotate_axes(right, down, self.spin_deg)
        return np.array([down, right])


class SagittalPlane(Plane):
    """A slice plane that is sagittal by default."""

    orientation: Orientation = Field("sagittal", description="Orientation before any rotation.")


class CrossPlane(Plane):
    """A plane that crosses the first one. It is untilted by default."""

    orientation: Orientation = Field(description="Orientation before any rotation.")
    tilt_deg: float = Field(0, ge=-90, le=90, description="As for the first plane.")


def _rotate_axes(
    axis: FloatArray, towards: FloatArray, angle_deg: float
) -> tuple[FloatArray, FloatArray]:
    """Return the orthogonal vectors `axis` and `towards`, rotated by `angle_deg` in their plane."""
    cos, sin = np.cos(np.radians(angle_deg)), np.sin(np.radians(angle_deg))
    return cos * axis + sin * towards, cos * towards - sin * axis


MatrixSide = Annotated[int, Field(ge=32, le=512)]
Matrix = Annotated[
    tuple[MatrixSide, MatrixSide], Field(description="Image size in rows and columns.")
]
Thickness = Annotated[float, Field(ge=1, le=20, description="Slice thickness.")]
SliceCount = Annotated[
    int, Field(ge=1, le=32, description="Number of parallel slices. Each frame is one slice.")
]
FrameRate = Annotated[float, Field(ge=1, le=50, description="Frames per second.")]
Snr = Annotated[
    float,
    Field(ge=0.1, description="Liver signal at the target divided by each channel's noise SD."),
]


class Epi(Options):
    """Single-shot gradient-echo EPI, as in the direct-PCA paper."""

    TISSUES: ClassVar = TissueSignals()

    matrix: Matrix = (128, 84)
    pixel_mm: float = Field(2, ge=0.5, le=5, description="Side length of a pixel.")
    thickness_mm: Thickness = 6
    slices: SliceCount = 1
    slice_gap_mm: float = Field(0, ge=0, le=100, description="Gap between adjacent slices.")
    slice_order: Literal["interleaved", "ascending"] = Field(
        "interleaved",
        description="Acquisition order. Interleaved acquires every other slice, then the remaining "
        "ones.",
    )
    frame_rate_hz: FrameRate = 10
    acquisition_ms: float | None = Field(
        None, gt=0, description="Acquisition time of a frame. The default is the frame period."
    )
    readout_ms: float | None = Field(
        46, ge=0, description="Duration of the echo train, which is centred on the k-space centre."
    )
    snr: Snr = 12
    field_t: float = Field(
        1.5, ge=0.05, le=12, description="Main field strength. Used for EPI with heating."
    )
    echo_time_ms: float = Field(
        26, ge=1, le=100, description="Echo time. Used for EPI with heating."
    )
    field_drift_ppm_per_min: float = Field(
        0.01,
        ge=-1,
        le=1,
        description="Drift of the main field at the target. Used for EPI with heating.",
    )
    plane: Plane = Field(
        default_factory=Plane, description="Position and orientation of the slice."
    )
    cross_planes: tuple[CrossPlane, ...] = Field(
        (),
        max_length=3,
        description="Planes that cross the first, such as [{orientation: coronal}], each with the "
        "keys of `plane`. The frames cycle through all planes.",
    )
    cross_band_loss: float = Field(
        0.4,
        ge=0,
        le=1,
        description="Fraction of the signal that is lost where another plane has saturated the "
        "tissue.",
    )
    slice_tracking: bool = Field(
        False,
        description="Move each plane along its normal with the forecast target. It needs "
        "`cross_planes`.",
    )
    slice_delay_ms: float = Field(
        20,
        ge=0,
        le=5000,
        description="Time until the scanner has a command to move a plane. The command applies to "
        "acquisitions that start after that.",
    )

    @property
    def planes(self) -> list[Plane]:
        """The first plane, which has no default tilt if others cross it, and `cross_planes`."""
        if not self.cross_planes:
            return [self.plane]
        first = self.plane.model_copy(update={"tilt_deg": self.plane.tilt_deg or 0.0})
        return [first, *self.cross_planes]

    @property
    def effective_acquisition_ms(self) -> float:
        """The acquisition time of a frame: `acquisition_ms`, or by default the frame period."""
        return self.acquisition_ms or 1000 / self.frame_rate_hz

    @property
    def effective_readout_ms(self) -> float:
        """The readout duration: `readout_ms`, or the acquisition time if that is None."""
        return self.effective_acquisition_ms if self.readout_ms is None else self.readout_ms

    @property
    def order(self) -> list[int]:
        """The slice indices in acquisition order."""
        slices = list(range(self.slices + len(self.cross_planes)))
        is_interleaved = self.slice_order == "interleaved" and not self.cross_planes
        return slices[::2] + slices[1::2] if is_interleaved else slices

    def build_geometries(self, motion_direction: FloatArray) -> list[SliceGeometry]:
        """Return each slice's geometry. A default tilt contains `motion_direction`."""
        first, *others = (
            SliceGeometry.from_centre(
                np.add(TARGET_MM, plane.offset_mm),
                plane.compute_axes(motion_direction),
                self.matrix,
                (self.pixel_mm, self.pixel_mm),
                self.thickness_mm,
            )
            for plane in self.planes
        )
        spacing_mm = self.thickness_mm + self.slice_gap_mm
        offsets = np.arange(self.slices) - (self.slices - 1) / 2
        return [*(first.shift_by(offset * spacing_mm) for offset in offsets), *others]

    @model_validator(mode="after")
    def _validate_planes(self) -> Self:
        if self.slice_tracking and not self.cross_planes:
            raise make_key_error(
                "slice_tracking",
                "needs cross_planes, since a plane cannot see the motion along its own normal",
            )
        if not self.cross_planes:
            return self
        if self.slices > 1:
            raise make_key_error("cross_planes", f"needs slices to be 1, got {self.slices}")
        if any(map(are_parallel, combinations(self.build_geometries(np.zeros(3)), 2))):
            raise make_key_error(
                "cross_planes",
                "two planes are within 10° of parallel; change an orientation, or use slices",
            )
        return self

    @model_validator(mode="after")
    def _validate_timing(self) -> Self:
        if self.effective_acquisition_ms > 1000 / self.frame_rate_hz:
            raise ValueError(
                f"acquisition_ms ({self.effective_acquisition_ms:g}) is longer than "
                "the frame period "
                f"({1000 / self.frame_rate_hz:g} ms); lower acquisition_ms or frame_rate_hz"
            )
        if self.effective_readout_ms > self.effective_acquisition_ms:
            raise ValueError(
                f"readout_ms ({self.effective_readout_ms:g}) is longer than the acquisition; "
                f"lower readout_ms to {self.effective_acquisition_ms:g}"
            )
        return self


class Bssfp(Epi):
    """Balanced SSFP at 0.35 T, as in the manifold paper. The signal is weighted by T2/T1."""

    TISSUES: ClassVar = TissueSignals(
        bone=90, fat=245, muscle=75, medulla=185, spleen=150, cortex=165, blood=205, fluid=255
    )

    matrix: Matrix = (128, 96)
    thickness_mm: Thickness = 4.5
    slices: SliceCount = 10
    frame_rate_hz: FrameRate = 3
    readout_ms: float | None = Field(
        None,
        ge=0,
        description="Time over which the phase-encoding lines are read. The default is the "
        "acquisition time.",
    )
    snr: Snr = 6
    plane: SagittalPlane = Field(
        default_factory=SagittalPlane, description="Position and orientation of the slice stack."
    )
