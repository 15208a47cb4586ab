"""The estimator interface, with its input and output types."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple, NoReturn, Protocol, Self, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from hil_controllers.estimation.images import sample_flow
from hil_drivers.core.arrays import AnyArray, Float32Array, FloatArray
from hil_drivers.core.errors import InputError
from hil_drivers.devices.scanner import Frame
from hil_drivers.geometry.slices import SliceGeometry, are_parallel, get_direction_vectors
from hil_drivers.geometry.volume import Volume, compute_area_and_centroid

SAMPLE_GEOMETRY = SliceGeometry((1.0, 1.0), np.zeros(3), get_direction_vectors("IL"))
# The index of the crossing plane whose estimator is running, which itself sees only a slice 0.
ACTIVE_PLANE: ContextVar[int | None] = ContextVar("active_plane", default=None)


class SliceContour(NamedTuple):
    """The target's (n, 2) contour in pixels, and the frame on which it was delineated."""

    frame: Frame
    contour_px: FloatArray


@dataclass(frozen=True, eq=False)
class Prescription:
    """The clinician's delineation on the learning frames: a controller's only ground truth."""

    frame: Frame
    points_px: FloatArray  # (n, 2) as (row, col); the first is the target
    contour_px: FloatArray | None = None  # (n, 2) around the target
    other_slices: Sequence[
        SliceContour
    ] = ()  # contours on the other slices that intersect the target
    # Whether the target is the contours' centroid, which may lie between slices.
    centred: bool = False

    def __post_init__(self) -> None:
        """Convert the lists that a user's program may give to arrays."""
        for name in ("points_px", "contour_px"):
            if (value := getattr(self, name)) is not None:
                if (points_px := np.asarray(value, float)).shape[1:] != (2,):
                    raise InputError(f"`{name}` must have the shape (n, 2), got {points_px.shape}.")
                object.__setattr__(self, name, points_px)

    @property
    def outlines(self) -> list[SliceContour]:
        """The contours of all slices, starting with that of `frame` if it has one."""
        own_contours = (
            [] if self.contour_px is None else [SliceContour(self.frame, self.contour_px)]
        )
        return [*own_contours, *self.other_slices]

    def select_plane(self, geometry: SliceGeometry) -> Prescription | None:
        """Return the delineation that is parallel to `geometry`, or None if there is none.

        On a plane that crosses that of `frame`, the only point is the contour's centroid.
        """
        if are_parallel([self.frame.geometry, geometry]):
            return self
        for frame, contour_px in self.other_slices:
            if are_parallel([frame.geometry, geometry]):
                centroid_px = compute_area_and_centroid(contour_px)[1]
                return Prescription(frame, centroid_px[None], contour_px, centred=True)
        return None


@dataclass(slots=True, eq=False)
class Estimate:
    """The target's position and the motion at the acquisition time of a frame."""

    acquired_ns: int
    geometry: SliceGeometry
    position_mm: FloatArray  # (3,) target position, LPS
    points_px: FloatArray  # (n, 2) positions of the prescribed points
    confidence: float  # in the target's position, from 0 (lost) to 1
    descriptor: AnyArray  # the estimator's low-dimensional representation of the motion
    # Returns the (2, row, col) displacement in pixels from the prescription's frame to this one.
    field: Callable[[], Float32Array]
    # Returns the target's volume; None if no contour was prescribed.
    volume: Callable[[], Volume] | None = None
    # Returns the inferred `field` of a slice index.
    field_on: Callable[[int], Float32Array] | None = None
    # (n,) confidence in each of `points_px`; None if `confidence` applies to all of them.
    point_confidences: FloatArray | None = None

    @classmethod
    def from_position(
        cls, frame: Frame, prescription: Prescription, position_mm: ArrayLike, confidence: float
    ) -> Self:
        """Return the estimate of `frame` for a target at the LPS `position_mm`, with `confidence`.

        The points of `prescription`, its contour and the motion field move rigidly with the target.
        """
        position_mm = _convert_position(position_mm)
        shift_px = frame.geometry.to_pixel(position_mm) - prescription.points_px[0]
        return cls(
            frame.acquired_ns,
            frame.geometry,
            position_mm,
            prescription.points_px + shift_px,
            float(confidence),
            descriptor=shift_px,
            field=lambda: np.full((2, *frame.image.shape), shift_px[:, None, None], np.float32),
        )

    @classmethod
    def from_sample(cls, acquired_ns: int, position_mm: ArrayLike) -> Self:
        """Return a predictor's input for `position_mm`, measured at `acquired_ns` with no image."""
        position_mm, no_points = _convert_position(position_mm), np.empty((0, 2))
        return cls(
            int(acquired_ns),
            SAMPLE_GEOMETRY,
            position_mm,
            no_points,
            1,
            position_mm,
            _raise_no_field,
        )

    def contour_px(self, prescription: Prescription) -> FloatArray | None:
        """Return the (n, 2) contour of `prescription` in this frame, or None if it has none.

        The contour is deformed by `field`, then translated to the estimated target position.
        """
        delineation = prescription.select_plane(self.geometry)
        if delineation is None or delineation.contour_px is None:
            return None
        field, target_px = self.field(), delineation.points_px[:1]
        deformed_px = delineation.contour_px + sample_flow(field, delineation.contour_px)
        return deformed_px - (target_px + sample_flow(field, target_px)) + self.points_px[0]


def _convert_position(position_mm: ArrayLike) -> FloatArray:
    if (converted_mm := np.array(position_mm, float)).shape != (3,):
        raise InputError(
            f"`position_mm` must be (x, y, z), got the shape {converted_mm.shape}. "
            "`frame.geometry.to_patient` converts (row, col)."
        )
    return converted_mm


def _raise_no_field() -> NoReturn:
    raise TypeError("a trace has no motion field")


class Estimator(Protocol):
    """The estimator interface."""

    def learn(self, frames: Sequence[Frame], prescription: Prescription) -> None:
        """Build the motion model from `frames`, which include the frame of `prescription`."""

    def update(self, frame: Frame) -> Estimate:
        """Return the estimate for `frame`."""


@runtime_checkable
class Relearner(Protocol):
    """An estimator that can detect an outdated model and relearn it."""

    @property
    def is_outdated(self) -> bool:
        """Whether the model no longer fits the recent frames."""

    def relearn_model(self) -> Callable[[], None]:
        """Learn a model from the recent frames, and return a callback that activates it.

        The current model stays in use until the callback is called.
        """
