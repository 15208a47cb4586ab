"""The default manifold estimator, and its detection of breathing pattern changes."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from functools import cache, partial
from statistics import median

import numpy as np

from hil_controllers.estimation.interface import Estimate, Prescription
from hil_controllers.estimation.loft import ContourLoft
from hil_controllers.manifold.alignment import (
    MAX_SLICE_SPACING_MM,
    DepthEstimator,
    SliceAlignment,
    denoise_depths,
)
from hil_controllers.manifold.atlas import ManifoldAtlas, ManifoldOptions, TrackedSliceStack
from hil_controllers.manifold.embedding import NeighbourCombination
from hil_controllers.manifold.registration import SliceObservation
from hil_drivers.core.arrays import Float32Array, FloatArray
from hil_drivers.core.clock import SECOND
from hil_drivers.devices.scanner import Frame
from hil_drivers.geometry.volume import Volume

# Errors accumulate above the slack, and are capped so that one deep breath is not a change.
CUSUM_SLACK_SD, MAX_EXCESS_SD = 0.75, 3.0
CUSUM_THRESHOLD_SD_S = 7.0
RECENT_CHANGE_NS = 60 * SECOND


class PatternChangeDetector:
    """A CUSUM test on the excess of the log reconstruction error over its slice's median.

    The images of a new breathing pattern lie off the learned manifolds. `reconstruction_errors`
    holds each slice's errors during learning. Detection times are appended to `changes_ns`.
    """

    def __init__(self, reconstruction_errors: Sequence[FloatArray]) -> None:
        log_errors = [np.log(np.maximum(values, 1e-12)) for values in reconstruction_errors]
        self._recent_log_errors = [deque(values.tolist(), len(values)) for values in log_errors]
        self._sd = max(
            1.48
            * np.mean([np.median(np.abs(values - np.median(values))) for values in log_errors]),
            0.1,
        )
        self._cusum, self._now_ns = 0.0, 0
        self.changes_ns: list[int] = []

    @property
    def has_recent_change(self) -> bool:
        """Whether a change was detected within the last `RECENT_CHANGE_NS`."""
        return bool(self.changes_ns) and self._now_ns - self.changes_ns[-1] < RECENT_CHANGE_NS

    def add_error(self, frame: Frame, reconstruction_error: float) -> None:
        """Update the cumulative sum with the `reconstruction_error` of `frame`."""
        recent_log_errors, log_error = (
            self._recent_log_errors[frame.slice],
            math.log(max(reconstruction_error, 1e-12)),
        )
        excess = (
            min((log_error - median(recent_log_errors)) / self._sd, MAX_EXCESS_SD) - CUSUM_SLACK_SD
        )
        recent_log_errors.append(log_error)
        elapsed_s, self._now_ns = (frame.acquired_ns - self._now_ns) / SECOND, frame.acquired_ns
        self._cusum = (
            0.0 if self.has_recent_change else max(self._cusum + excess * min(elapsed_s, 1), 0.0)
        )
        if self._cusum > CUSUM_THRESHOLD_SD_S:
            self.changes_ns.append(frame.acquired_ns)


class _ManifoldModel:
    """The alignment, atlas and contour shapes that result from one learning step."""

    def __init__(self, stack: TrackedSliceStack, options: ManifoldOptions) -> None:
        banks = stack.take_snapshot()
        self.alignment = SliceAlignment(banks, stack)
        self.targets_px = [
            np.array([self.alignment(observation) for observation in bank]) for bank in banks
        ]
        self.atlas = ManifoldAtlas(
            banks, options, [targets_px - self.targets_px[0][0] for targets_px in self.targets_px]
        )
        self.shapes_px = {  # contours relative to the target position
            slice_index: self.atlas.get_contours_px(slice_index)
            - self.targets_px[slice_index][:, None]
            for slice_index in stack.contoured_slices
        }


class ManifoldEstimator:
    """Locates the target in each frame, and infers its shape from the aligned manifolds."""

    Options = ManifoldOptions
    MANY_SLICES = True

    def __init__(self, options: ManifoldOptions) -> None:
        self.options = options
        self.changes_ns: list[int] = []  # detection times of breathing pattern changes

    def learn(self, frames: Sequence[Frame], prescription: Prescription) -> None:
        self._plane = prescription.frame.geometry
        self._stack = stack = TrackedSliceStack(frames, prescription, self.options)
        self._model = model = _ManifoldModel(stack, self.options)
        self._change_detector = PatternChangeDetector(model.atlas.reconstruction_errors)
        self.changes_ns = self._change_detector.changes_ns
        self._estimate_depth_mm: Callable[[SliceObservation], float] = lambda _: 0.0
        if len(stack.trackers) > 2 and np.diff(stack.heights_mm).max() <= MAX_SLICE_SPACING_MM:
            self._estimate_depth_mm = DepthEstimator(
                stack.trackers, model.atlas.banks, model.targets_px
            )

        # Slice heights in the target's frame of reference.
        self._slice_heights_mm = stack.heights_mm - self._estimate_reference_depths_mm()
        self._height_mm = self._slice_heights_mm[stack.prescribed_slice]
        if stack.contoured_slices:
            shapes_px = np.array([shapes.mean(axis=0) for shapes in model.shapes_px.values()])
            empty_heights_mm = np.delete(self._slice_heights_mm, stack.contoured_slices)
            self._loft = ContourLoft(
                self._plane,
                shapes_px,
                self._slice_heights_mm[stack.contoured_slices],
                empty_heights_mm,
            )
            if prescription.centred:
                self._height_mm = self._plane.compute_height_mm(self._loft(shapes_px).centroid_mm)

    @property
    def atlas(self) -> ManifoldAtlas:
        """The aligned manifolds of the active model."""
        return self._model.atlas

    def update(self, frame: Frame) -> Estimate:
        observation, model = self._stack.observe_frame(frame), self._model
        combination, reconstruction_error = model.atlas.reconstruct_image(observation)
        if frame.index not in self._stack.learning_observations:
            self._change_detector.add_error(frame, reconstruction_error)
        target_px, depth_mm = model.alignment(observation), self._estimate_depth_mm(observation)
        normal_offset_mm = (self._height_mm + depth_mm) * self._plane.normal
        points_px = observation.points_px - observation.points_px[0] + target_px
        field_on = partial(self._compute_field, model, observation, combination)
        volume = partial(self._build_volume, model, observation, combination, target_px, depth_mm)
        return Estimate(
            frame.acquired_ns,
            frame.geometry,
            self._plane.to_patient(target_px) + normal_offset_mm,
            points_px - self._stack.trackers[frame.slice].origin_px,
            observation.registration.confidence,
            combination.combine_values(model.atlas.embeddings[frame.slice]),
            partial(field_on, frame.slice),
            cache(volume) if self._stack.contoured_slices else None,
            field_on,
        )

    @property
    def is_outdated(self) -> bool:
        """Whether relearning is due. After a pattern change, one new image per slice suffices."""
        is_urgent = self._change_detector.has_recent_change and self._stack.new_image_count >= len(
            self._stack.trackers
        )
        return self._stack.is_outdated or is_urgent

    def relearn_model(self) -> Callable[[], None]:
        model, activate_registration = (
            _ManifoldModel(self._stack, self.options),
            self._stack.relearn_one_registration(),
        )

        def activate_model() -> None:
            self._model = model
            activate_registration()

        return activate_model

    def _estimate_reference_depths_mm(self) -> list[float]:
        """Return the through-plane displacement in each slice's reference frame.

        An error in these values is a constant offset for the whole treatment.
        """
        reference_indices = [tracker.reference_frame.index for tracker in self._stack.trackers]
        observations = {
            index: observation
            for index, observation in self._stack.learning_observations.items()
            if observation.is_valid or index in reference_indices
        }
        measured_mm = np.array(
            [self._estimate_depth_mm(observation) for observation in observations.values()]
        )
        targets_px = np.array(
            [self._model.alignment(observation) for observation in observations.values()]
        )
        depths_mm = dict(zip(observations, denoise_depths(measured_mm, targets_px), strict=True))
        return [depths_mm[index] for index in reference_indices]

    def _compute_field(
        self,
        model: _ManifoldModel,
        observation: SliceObservation,
        combination: NeighbourCombination,
        slice_index: int,
    ) -> Float32Array:
        tracker = self._stack.trackers[slice_index]
        if slice_index == observation.frame.slice:
            return tracker.pad_field(observation.registration.field())
        transferred = model.atlas.transfer_combination(
            combination, observation.frame.slice, slice_index
        )
        return tracker.pad_field(model.atlas.compute_field(transferred, slice_index))

    def _build_volume(
        self,
        model: _ManifoldModel,
        observation: SliceObservation,
        combination: NeighbourCombination,
        target_px: FloatArray,
        depth_mm: float,
    ) -> Volume:
        shapes_px = [
            model.atlas.transfer_combination(
                combination, observation.frame.slice, slice_index
            ).combine_values(shapes_px)
            for slice_index, shapes_px in model.shapes_px.items()
        ]
        return self._loft(target_px + np.array(shapes_px)).translate_by(
            depth_mm * self._plane.normal
        )
