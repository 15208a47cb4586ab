"""Register each frame to the reference frame of its slice."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.ndimage import uniform_filter

from hil_controllers.estimation.direct_pca import DirectPcaEstimator
from hil_controllers.estimation.images import compute_magnitude
from hil_controllers.estimation.interface import Estimate, Prescription
from hil_controllers.estimation.loft import resample_contour
from hil_controllers.estimation.motion_modes import MIN_IMAGE_SIDE_PX
from hil_drivers.core.arrays import Float32Array, FloatArray
from hil_drivers.devices.scanner import Frame
from hil_drivers.geometry.slices import SliceGeometry
from hil_drivers.geometry.volume import compute_area_and_centroid

MEAN_FILTER_PX = 6  # the paper's mean filter, after which every third pixel is sufficient
MIN_LEARNING_CONFIDENCE = 0.5  # images with a lower confidence are excluded from learning
FIELD_SAMPLES_PER_SIDE = 8


@dataclass(frozen=True, eq=False)
class SliceObservation:
    """One registered frame. Its points and contour are in the prescription image's pixels."""

    frame: Frame  # cropped to the region around the target
    registration: Estimate  # in the cropped image's pixels
    features: Float32Array
    points_px: FloatArray
    contour_px: FloatArray | None

    @property
    def is_valid(self) -> bool:
        """Whether the registration's confidence is high enough to learn from this frame."""
        return self.registration.confidence >= MIN_LEARNING_CONFIDENCE

    @cached_property
    def field_samples_px(self) -> FloatArray:
        """The displacement field, sampled on a coarse grid over the crop and flattened."""
        field = self.registration.field()
        row_step, col_step = (side // FIELD_SAMPLES_PER_SIDE for side in field.shape[1:])
        return field[:, row_step // 2 :: row_step, col_step // 2 :: col_step].ravel().astype(float)


class SliceMotionTracker:
    """Crops the frames of one slice around the target, and registers them by direct PCA."""

    def __init__(self, frames: Sequence[Frame], prescription: Prescription, crop_mm: float) -> None:
        """Learn from one slice's `frames`, cropped to about `crop_mm` around the target.

        The slice need not be that of `prescription`, nor intersect the target.
        """
        self.geometry, plane = frames[0].geometry, prescription.frame.geometry
        self.height_mm = float(plane.compute_height_mm(self.geometry.origin_mm))
        self.origin_px = plane.to_pixel(self.geometry.origin_mm)
        self.reference_frame, points_px, contour_px = _select_delineation(
            frames, prescription, self.origin_px
        )

        self._shape = frames[0].image.shape
        self._crop_box = _compute_crop_box(prescription, self.geometry, crop_mm)
        corner_px = np.array([axis_range.start for axis_range in self._crop_box])
        self.corner_px = corner_px + self.origin_px

        cropped = [self._crop_frame(frame) for frame in frames]
        self.cropped_prescription = Prescription(
            cropped[frames.index(self.reference_frame)],
            points_px - corner_px,
            None if contour_px is None else resample_contour(contour_px) - corner_px,
        )
        self.registration = DirectPcaEstimator(DirectPcaEstimator.Options())
        self.registration.learn(cropped, self.cropped_prescription)

    def register_frame(self, frame: Frame) -> SliceObservation:
        """Crop and register `frame`, and return its observation."""
        cropped = self._crop_frame(frame)
        registration = self.registration.update(cropped)
        blurred = uniform_filter(cropped.image, MEAN_FILTER_PX)[
            :: MEAN_FILTER_PX // 2, :: MEAN_FILTER_PX // 2
        ].ravel()
        contour_px = registration.contour_px(self.cropped_prescription)
        return SliceObservation(
            cropped,
            registration,
            np.nan_to_num(blurred / (blurred.mean() or 1)),  # normalised to remove flicker
            registration.points_px + self.corner_px,
            None if contour_px is None else contour_px + self.corner_px,
        )

    def pad_field(self, field: Float32Array) -> Float32Array:
        """Extend the cropped (2, row, col) `field` to the full image by repeating its edges."""
        margins = [
            (axis_range.start, side - axis_range.stop)
            for axis_range, side in zip(self._crop_box, self._shape, strict=True)
        ]
        return np.pad(field, [(0, 0), *margins], "edge")

    def _crop_frame(self, frame: Frame) -> Frame:
        return replace(frame, image=compute_magnitude(frame.image[self._crop_box]))


def _select_delineation(
    frames: Sequence[Frame], prescription: Prescription, origin_px: FloatArray
) -> tuple[Frame, FloatArray, FloatArray | None]:
    """Return the reference frame among one slice's `frames`, its points, and its contour."""
    if prescription.frame in frames:
        return prescription.frame, prescription.points_px, prescription.contour_px
    points_px = prescription.points_px - origin_px
    outline = next(
        (candidate for candidate in prescription.other_slices if candidate.frame in frames), None
    )
    if outline is None:
        return _find_median_frame(frames), points_px, None
    centre_px = compute_area_and_centroid(outline.contour_px)[1]
    return outline.frame, points_px - points_px[0] + centre_px, outline.contour_px


def _find_median_frame(frames: Sequence[Frame]) -> Frame:
    """Return the frame nearest to the median of `frames`, which excludes corrupt ones."""
    images = np.array([np.abs(frame.image[::4, ::4]) for frame in frames], np.float32)
    return frames[int(np.abs(images - np.median(images, axis=0)).sum(axis=(1, 2)).argmin())]


def _compute_crop_box(
    prescription: Prescription, geometry: SliceGeometry, side_mm: float
) -> tuple[slice, ...]:
    """Return the row and column ranges of the crop, which is the same for every slice.

    It is about `side_mm` wide, lies inside the image, and leaves a margin around every point and
    contour of `prescription`.
    """
    frame, side_px = prescription.frame, side_mm / np.array(geometry.pixel_mm)
    outlines = [(frame, prescription.points_px), *prescription.outlines]
    prescribed_px = geometry.to_pixel(
        np.vstack(
            [outline_frame.geometry.to_patient(points_px) for outline_frame, points_px in outlines]
        )
    )
    shape = frame.image.shape
    low_px, high_px = prescribed_px.min(axis=0), prescribed_px.max(axis=0)
    side_px = np.maximum(np.maximum(side_px, high_px - low_px + side_px / 2), MIN_IMAGE_SIDE_PX)
    sides = np.minimum(np.rint(side_px), shape).astype(int)
    starts = np.clip(np.rint((low_px + high_px - sides) / 2), 0, shape - sides).astype(int)
    return tuple(slice(start, start + side) for start, side in zip(starts, sides, strict=True))
