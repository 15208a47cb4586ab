"""Build a volume from contours on parallel slices."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from hil_controllers.estimation.interface import Estimate, Prescription
from hil_drivers.core.arrays import FloatArray
from hil_drivers.geometry.slices import SliceGeometry, are_parallel
from hil_drivers.geometry.volume import RING_POINT_COUNT, Volume, compute_area_and_centroid

RING_COUNT = 21


def resample_contour(contour_px: FloatArray) -> FloatArray:
    """Return `contour_px` as `RING_POINTS` evenly spaced points that correspond between contours.

    They start from the centroid's column at the bottom of the image, and continue to the right.
    """
    area, centre_px = compute_area_and_centroid(contour_px)
    closed = np.vstack([contour_px, contour_px[:1]])[:: 1 if area > 0 else -1]
    arc_lengths = np.r_[0, np.cumsum(np.linalg.norm(np.diff(closed, axis=0), axis=1))]
    angles = np.unwrap(np.arctan2(*(closed - centre_px).T[::-1]))
    start_angle = 2 * np.pi * np.ceil(angles[0] / (2 * np.pi))
    start_length = np.interp(start_angle, np.maximum.accumulate(angles), arc_lengths)
    sample_lengths = (
        start_length + np.arange(RING_POINT_COUNT) * arc_lengths[-1] / RING_POINT_COUNT
    ) % arc_lengths[-1]
    return np.column_stack(
        [np.interp(sample_lengths, arc_lengths, coordinates) for coordinates in closed.T]
    )


class ContourLoft:
    """Interpolates contours on parallel slices into a volume.

    The area varies smoothly between contours, and closes like a sphere beyond the outermost ones. A
    target delineated on one slice is therefore assumed to be as deep as it is wide.
    """

    def __init__(
        self,
        plane: SliceGeometry,
        contours_px: FloatArray,
        heights_mm: FloatArray,
        empty_heights_mm: ArrayLike = (),
        depth_mm: float | None = None,
    ) -> None:
        """Precompute the weights for `contours_px` at ascending `heights_mm` above `plane`.

        The contours come from `resample_contour`. The volume does not extend beyond
        `empty_heights_mm`, the heights of slices without a contour. If `depth_mm` is given, the
        volume is stretched along the normal to that extent.
        """
        self._plane = plane
        areas_px, centres_px = map(
            np.array, zip(*map(compute_area_and_centroid, contours_px), strict=True)
        )
        radii_squared_mm2 = areas_px * np.prod(plane.pixel_mm) / np.pi
        bottom_mm = -_compute_pole_height_mm(
            -heights_mm[::-1], radii_squared_mm2[::-1], -np.array(empty_heights_mm)
        )
        top_mm = _compute_pole_height_mm(heights_mm, radii_squared_mm2, np.array(empty_heights_mm))
        levels_mm = (
            bottom_mm + (top_mm - bottom_mm) * np.sin(np.linspace(0, np.pi / 2, RING_COUNT)) ** 2
        )
        ring_radii_squared_mm2 = _interpolate_with_curvature(
            levels_mm, np.r_[bottom_mm, heights_mm, top_mm], np.r_[0, radii_squared_mm2, 0]
        )

        # Each ring is a linear combination of the contours' centroids and centred shapes.
        identity = np.eye(len(heights_mm))
        self._centre_weights = np.array(
            [np.interp(levels_mm, heights_mm, indicator) for indicator in identity]
        ).T
        radius_ratios = np.sqrt(np.maximum(ring_radii_squared_mm2, 0)[:, None] / radii_squared_mm2)
        self._shape_weights = self._centre_weights * radius_ratios
        self._centroid_offsets_px = centres_px - contours_px.mean(axis=1)
        stretch = depth_mm / (top_mm - bottom_mm) if depth_mm else 1
        self._normal_offsets_mm = stretch * levels_mm[:, None, None] * plane.normal

    def __call__(self, contours_px: FloatArray) -> Volume:
        """Return the volume for `contours_px`, the contours after in-plane motion."""
        centres_px = contours_px.mean(axis=1) + self._centroid_offsets_px
        shapes_px = (contours_px - centres_px[:, None]).reshape(len(centres_px), -1)
        rings_px = (self._shape_weights @ shapes_px).reshape(RING_COUNT, -1, 2)
        rings_px += (self._centre_weights @ centres_px)[:, None]
        in_plane_mm = self._plane.to_patient(rings_px.reshape(-1, 2))
        return Volume(in_plane_mm.reshape(RING_COUNT, -1, 3) + self._normal_offsets_mm)


class TargetVolumeBuilder:
    """Builds the target's volume from its tracked contour on the frame of `prescription`.

    The target is as deep as a contour on a crossing plane shows, or else as deep as it is wide.
    """

    def __init__(self, prescription: Prescription) -> None:
        frame, contour_px = prescription.outlines[0]
        contour_px, plane = resample_contour(contour_px), frame.geometry
        self._prescription = replace(prescription, contour_px=contour_px)
        depths_mm = [
            np.ptp(plane.compute_height_mm(other.geometry.to_patient(other_px)))
            / np.linalg.norm(other.geometry.axes @ plane.normal)
            for other, other_px in prescription.other_slices
            if not are_parallel([plane, other.geometry])
        ]
        self._loft = ContourLoft(
            plane, contour_px[None], np.zeros(1), depth_mm=max(depths_mm, default=None)
        )

    def build_volume(self, estimate: Estimate) -> Volume:
        """Return the volume for `estimate`, centred on the plane of the prescription's frame.

        An estimate from a crossing plane only translates the contour.
        """
        delineation, plane = self._prescription, self._prescription.frame.geometry
        if not are_parallel([plane, estimate.geometry]):
            estimate = Estimate.from_position(
                delineation.frame, delineation, estimate.position_mm, 1
            )
        contour_px = estimate.contour_px(delineation)
        assert contour_px is not None
        return self._loft(contour_px[None])


def _interpolate_with_curvature(
    positions: FloatArray, knots: FloatArray, values: FloatArray
) -> FloatArray:
    """Interpolate `values` from `knots` to `positions`, with their fitted quadratic term.

    This is exact for the squared radii of an ellipsoid.
    """
    curvature = np.polyfit(knots - knots.mean(), values, 2)[0]
    return np.interp(positions, knots, values - curvature * knots**2) + curvature * positions**2


def _compute_pole_height_mm(
    heights_mm: FloatArray, radii_squared_mm2: FloatArray, empty_heights_mm: FloatArray
) -> float:
    """Return the top of the sphere through the two highest contours, limited by empty slices."""
    last_mm, centre_mm = heights_mm[-1], heights_mm[-1]
    if len(heights_mm) > 1:
        step_mm = last_mm - heights_mm[-2]
        centre_mm += min((radii_squared_mm2[-1] - radii_squared_mm2[-2]) / step_mm - step_mm, 0) / 2
    pole_mm = centre_mm + np.sqrt(radii_squared_mm2[-1] + (last_mm - centre_mm) ** 2)
    return max(min([pole_mm, *empty_heights_mm[empty_heights_mm > last_mm]]), last_mm + 1e-3)
