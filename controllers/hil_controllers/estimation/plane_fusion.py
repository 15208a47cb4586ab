"""Estimate the target in 3D from planes that cross, with a single-plane estimator for each."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from hil_controllers.estimation.crossing_band import CrossingBand
from hil_controllers.estimation.direct_pca import DirectPcaEstimator
from hil_controllers.estimation.interface import (
    ACTIVE_PLANE,
    Estimate,
    Estimator,
    Prescription,
    Relearner,
)
from hil_controllers.estimation.loft import TargetVolumeBuilder
from hil_controllers.estimation.position_filter import PositionFilter
from hil_controllers.estimation.target_matching import TargetMatcher
from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.errors import InputError
from hil_drivers.devices.scanner import Frame
from hil_drivers.geometry.slices import SliceGeometry, are_parallel
from hil_drivers.geometry.volume import Volume

FOUND_CONFIDENCE = 0.5  # a plane with at least this has found the target
MIN_FUSED_CONFIDENCE = 0.2  # a position with less is ignored
MAX_AGE_CYCLES = 2.25  # of a crossing plane's last find, after which one axis counts as unknown
DEFAULT_RADIUS_MM = 8.0  # of a target that has no contour


class PlaneTracker:
    """Tracks the target on one plane with `estimator`, from that plane's learning `frames`."""

    def __init__(
        self, estimator: Estimator, frames: Sequence[Frame], prescription: Prescription
    ) -> None:
        self.estimator, self._frames, self._prescription = estimator, frames, prescription
        estimator.learn(frames, prescription)
        self.learning_estimates = [estimator.update(frame) for frame in frames]
        # The learning frames still to come to `track_frame`, which need not track them again.
        self._pending = deque(zip(frames, self.learning_estimates, strict=True))
        # The newest estimate whose field can be trusted to deform the contour.
        self.shape_estimate = self.learning_estimates[frames.index(prescription.frame)]
        self._matcher: TargetMatcher | None = None

    def interpolate_points_mm(self, times_ns: Sequence[int]) -> FloatArray:
        """Return the (time, point, 3) positions at `times_ns`, between the learning frames."""
        found = [e for e in self.learning_estimates if _is_usable(e)] or [self.shape_estimate]
        points_mm = np.array([e.geometry.to_patient(e.points_px) for e in found])
        interpolate = partial(np.interp, times_ns, [e.acquired_ns for e in found])
        return np.apply_along_axis(interpolate, 0, points_mm)

    def learn_heights(self, path_mm: FloatArray) -> None:
        """Learn how the plane's image depends on `path_mm`, the 3D position at each frame.

        This refines only the default estimator, so that another is scored on its own results.
        """
        if not isinstance(self.estimator, DirectPcaEstimator):
            return
        delineation, geometry = self._prescription, self._frames[0].geometry
        path_px = np.array([estimate.points_px[0] for estimate in self.learning_estimates])
        path_px[reference_index := self._frames.index(delineation.frame)] = delineation.points_px[0]
        radius_mm = DEFAULT_RADIUS_MM
        if delineation.contour_px is not None:
            offsets_mm = (delineation.contour_px - delineation.points_px[0]) * geometry.pixel_mm
            radius_mm = float(np.linalg.norm(offsets_mm, axis=1).max())
        self._matcher = TargetMatcher(
            [frame.image for frame in self._frames],
            path_px,
            np.array(
                [
                    f.geometry.compute_height_mm(mm)
                    for f, mm in zip(self._frames, path_mm, strict=True)
                ]
            ),
            reference_index,
            geometry.pixel_mm,
            radius_mm,
        )

    def track_frame(self, frame: Frame, expected_mm: FloatArray) -> Estimate:
        """Return the in-plane estimate for `frame`, whose target should be near `expected_mm`."""
        estimate = self._take_learning_estimate(frame) or self.estimator.update(frame)
        if estimate.confidence >= FOUND_CONFIDENCE:
            self.shape_estimate = estimate
        if self._matcher is None:
            return estimate
        geometry = frame.geometry
        starts_px = geometry.to_pixel(expected_mm), estimate.points_px[0]
        height_mm = geometry.compute_height_mm(expected_mm)
        point_px, confidence = self._matcher.locate_target(frame.image, starts_px, height_mm)
        if confidence < FOUND_CONFIDENCE <= estimate.confidence:
            return estimate
        confidences = estimate.point_confidences
        if confidences is None:
            confidences = np.full(len(estimate.points_px), estimate.confidence)
        return replace(
            estimate,
            position_mm=geometry.to_patient(point_px),
            points_px=np.concatenate([point_px[None], estimate.points_px[1:]]),
            confidence=confidence,
            point_confidences=np.concatenate([[confidence], confidences[1:]]),
        )

    def _take_learning_estimate(self, frame: Frame) -> Estimate | None:
        """Return the estimate of `frame` if that is the next learning frame."""
        if self._pending:
            learned, estimate = self._pending.popleft()
            is_simultaneous = learned.acquired_ns == frame.acquired_ns
            if is_simultaneous and np.array_equal(learned.image, frame.image):
                return estimate
            self._pending.clear()
        return None


class PlaneFusionEstimator:
    """Tracks each plane with its own estimator from `create_estimator`, and fuses the results.

    Every estimate has a 3D `position_mm`. Its points and its field are those of its frame's plane.
    """

    def __init__(self, create_estimator: Callable[[], Estimator]) -> None:
        self._create_estimator = create_estimator

    def learn(self, frames: Sequence[Frame], prescription: Prescription) -> None:
        """Learn each plane's model from `frames`, and the correlation between the axes.

        On a plane where `prescription` has no contour, its points are projected from its frame.
        """
        self._geometries = {frame.slice: frame.geometry for frame in frames}
        if are_parallel(list(self._geometries.values())):
            raise InputError(
                "The learning frames need two planes that cross, told apart by `slice`."
            )
        self._bands = {
            (index, other): CrossingBand([f for f in frames if f.slice == index], geometry)
            for index, own in self._geometries.items()
            for other, geometry in self._geometries.items()
            if not are_parallel([own, geometry])
        }
        restored = {frame.index: self._remove_bands(frame) for frame in frames}
        self._primary_slice, self._primary_plane = (
            prescription.frame.slice,
            prescription.frame.geometry,
        )
        self._trackers: dict[int, PlaneTracker] = {}
        for index in sorted(self._geometries, key=lambda index: index != self._primary_slice):
            own_frames = [restored[frame.index] for frame in frames if frame.slice == index]
            delineation = self._delineate_plane(
                prescription, [f for f in frames if f.slice == index]
            )
            delineation = replace(
                delineation, frame=restored[delineation.frame.index], other_slices=()
            )
            with ACTIVE_PLANE.set(index):
                self._trackers[index] = PlaneTracker(
                    self._create_estimator(), own_frames, delineation
                )

        times_ns, slices = [f.acquired_ns for f in frames], np.array([f.slice for f in frames])
        path_mm = _combine_paths(self._trackers, self._geometries, times_ns)
        for index, tracker in self._trackers.items():
            tracker.learn_heights(path_mm[slices == index])
        self._filter = PositionFilter(list(self._trackers), times_ns, path_mm)
        cycle_ns = np.median(np.diff(np.array(times_ns)[slices == self._primary_slice]))
        self._max_age_ns = MAX_AGE_CYCLES * float(cycle_ns)
        self._found_ns = dict.fromkeys(self._trackers, times_ns[0])
        has_contour = prescription.contour_px is not None
        self._volume_builder = TargetVolumeBuilder(prescription) if has_contour else None

    def update(self, frame: Frame) -> Estimate:
        """Return the 3D estimate for `frame`.

        Its confidence is that of the frame's plane, or 0 if no crossing plane has found the target
        recently.
        """
        if frame.slice not in self._trackers:
            raise InputError(f"Slice {frame.slice} had no usable frame during learning.")
        time_ns = frame.acquired_ns
        position_mm = self._filter.predict_position_mm(time_ns)
        with ACTIVE_PLANE.set(frame.slice):
            estimate = self._trackers[frame.slice].track_frame(
                self._remove_bands(frame), position_mm
            )
        if not _is_usable(estimate):
            confidence = 0.0
        else:
            position_mm = self._filter.observe_estimate(frame.slice, estimate)
            if estimate.confidence >= FOUND_CONFIDENCE:
                self._found_ns[frame.slice] = time_ns
            confidence = estimate.confidence * any(
                (frame.slice, other) in self._bands and time_ns - found_ns <= self._max_age_ns
                for other, found_ns in self._found_ns.items()
            )
        shape_estimate = self._trackers[self._primary_slice].shape_estimate
        volume = cache(partial(self._build_volume, shape_estimate, position_mm))
        return replace(
            estimate,
            position_mm=position_mm,
            confidence=confidence,
            volume=volume if self._volume_builder else None,
        )

    @property
    def is_outdated(self) -> bool:
        """Whether the model of any plane no longer fits its recent frames."""
        return bool(self._list_outdated())

    def relearn_model(self) -> Callable[[], None]:
        """Relearn each outdated plane, and return a callback that activates the new models."""
        callbacks = [estimator.relearn_model() for estimator in self._list_outdated()]

        def activate_models() -> None:
            for callback in callbacks:
                callback()

        return activate_models

    def _list_outdated(self) -> list[Relearner]:
        estimators = (tracker.estimator for tracker in self._trackers.values())
        return [e for e in estimators if isinstance(e, Relearner) and e.is_outdated]

    def _remove_bands(self, frame: Frame) -> Frame:
        """Note where the plane of `frame` is, and return it without the other planes' bands.

        It becomes slice 0, since its estimator sees no other.
        """
        self._geometries[frame.slice], image = frame.geometry, frame.image
        for other, geometry in self._geometries.items():
            if band := self._bands.get((frame.slice, other)):
                image = band.remove_from(image, frame.geometry, geometry)
        return replace(frame, image=image, slice=0)

    def _delineate_plane(self, prescription: Prescription, frames: Sequence[Frame]) -> Prescription:
        """Return the prescription for the plane of `frames`. The primary plane must come first."""
        delineation = prescription.select_plane(frames[0].geometry)
        is_centred = delineation is prescription or prescription.centred
        if delineation and delineation.frame.slice == frames[0].slice and is_centred:
            return delineation
        frame = min(frames, key=lambda f: abs(f.acquired_ns - prescription.frame.acquired_ns))
        points_mm = self._trackers[self._primary_slice].interpolate_points_mm([frame.acquired_ns])
        points_px = frame.geometry.to_pixel(points_mm[0])
        if not ((points_px >= 0) & (points_px <= np.array(frame.image.shape) - 1)).all():
            raise InputError(
                f"The target projects onto slice {frame.slice} outside its image, at pixels "
                f"{points_px.round().tolist()}. Check the planes' positions, or use one slice."
            )
        return Prescription(frame, points_px)

    def _build_volume(self, estimate: Estimate, position_mm: FloatArray) -> Volume:
        assert self._volume_builder
        volume = self._volume_builder.build_volume(estimate)
        return volume.translate_by(
            position_mm - self._primary_plane.to_patient(estimate.points_px[0])
        )


def _is_usable(estimate: Estimate) -> bool:
    return estimate.confidence >= MIN_FUSED_CONFIDENCE and math.isfinite(estimate.position_mm.sum())


def _combine_paths(
    trackers: Mapping[int, PlaneTracker],
    geometries: Mapping[int, SliceGeometry],
    times_ns: Sequence[int],
) -> FloatArray:
    """Return the (n, 3) path at the learning `times_ns` that best fits every plane's own."""
    axes = [geometries[index].axes for index in trackers]
    paths_mm = (tracker.interpolate_points_mm(times_ns)[:, 0] for tracker in trackers.values())
    coordinates_mm = [own @ path_mm.T for own, path_mm in zip(axes, paths_mm, strict=True)]
    return np.linalg.lstsq(np.vstack(axes), np.vstack(coordinates_mm))[0].T
