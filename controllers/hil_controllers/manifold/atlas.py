"""The observations of all slices, and the aligned manifolds that are learned from them."""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
from pydantic import Field

from hil_controllers.estimation.interface import Prescription
from hil_controllers.estimation.motion_modes import MIN_LEARNING_FRAMES
from hil_controllers.manifold.embedding import (
    NeighbourCombination,
    NeighbourReconstructor,
    compute_embeddings,
)
from hil_controllers.manifold.registration import SliceMotionTracker, SliceObservation
from hil_drivers.core.arrays import Float32Array, FloatArray
from hil_drivers.core.errors import InputError
from hil_drivers.core.options import Options
from hil_drivers.devices.scanner import Frame

DEFAULT_THICKNESS_MM = 5.0


class ManifoldOptions(Options):
    """Options of the manifold estimators."""

    images: int = Field(
        100,
        ge=MIN_LEARNING_FRAMES,
        le=500,
        description="Number of most recent images kept per slice (the paper's N).",
    )
    neighbours: int = Field(
        25,
        ge=4,
        le=100,
        description="Number of nearest images that reconstruct an image (the paper's K).",
    )
    mu: float = Field(5, gt=0, le=1000, description="Weight of the alignment between slices.")
    sigma: float = Field(
        1,
        ge=0.05,
        description="Width of the Gaussian kernel that matches images of adjacent slices.",
    )
    relearn_every: int = Field(
        10,
        ge=1,
        description="Number of new images per slice after which the manifolds are relearned.",
    )
    crop_mm: float = Field(
        128, ge=32, description="Side in mm of the square image region around the target."
    )


class ManifoldAtlas:
    """The locally linear embeddings of all slices, aligned to a common space."""

    def __init__(
        self,
        banks: Sequence[Sequence[SliceObservation]],
        options: ManifoldOptions,
        matching_features: Sequence[FloatArray] | None = None,
    ) -> None:
        """Embed `banks`, the observations of each slice.

        Images of adjacent slices are matched by `matching_features`, by default their intensities.
        """
        self.banks = banks
        features = [np.array([observation.features for observation in bank]) for bank in banks]
        self._image_reconstructors = [
            NeighbourReconstructor(samples, options.neighbours) for samples in features
        ]
        weights, self.reconstruction_errors = zip(
            *(
                reconstructor.compute_weight_matrix()
                for reconstructor in self._image_reconstructors
            ),
            strict=True,
        )
        self.embeddings = compute_embeddings(
            weights, matching_features or features, options.mu, options.sigma
        )
        self._embedding_reconstructors = [
            NeighbourReconstructor(states, options.neighbours) for states in self.embeddings
        ]

    def reconstruct_image(
        self, observation: SliceObservation
    ) -> tuple[NeighbourCombination, float]:
        """Return `observation` as a combination of its slice's images, and the squared error."""
        return self._image_reconstructors[observation.frame.slice].reconstruct_sample(
            observation.features
        )

    def transfer_combination(
        self, combination: NeighbourCombination, source_slice: int, target_slice: int
    ) -> NeighbourCombination:
        """Return the combination in `target_slice` whose embedding matches `combination` (Eq. 6).

        `combination` refers to the images of `source_slice`.
        """
        return (
            combination
            if target_slice == source_slice
            else self._embedding_reconstructors[target_slice].reconstruct_sample(
                combination.combine_values(self.embeddings[source_slice])
            )[0]
        )

    def get_contours_px(self, slice_index: int) -> FloatArray:
        """Return the (image, point, 2) contours of the images of `slice_index`."""
        return np.array([observation.contour_px for observation in self.banks[slice_index]])

    def compute_field(self, combination: NeighbourCombination, slice_index: int) -> Float32Array:
        """Return the flow of `combination` in the cropped region of `slice_index` (Eq. 7)."""
        fields = [self.banks[slice_index][i].registration.field() for i in combination.neighbours]
        return np.tensordot(combination.weights.astype(np.float32), fields, 1)


class TrackedSliceStack:
    """A tracker and a bank of recent valid observations for each slice in `frames`."""

    def __init__(
        self, frames: Sequence[Frame], prescription: Prescription, options: ManifoldOptions
    ) -> None:
        self._options, self.trackers = options, []
        for slice_index in range(max(frame.slice for frame in frames) + 1):
            slice_frames = [frame for frame in frames if frame.slice == slice_index]
            _validate_frame_count(len(slice_frames), slice_index, "arrived")
            self.trackers.append(SliceMotionTracker(slice_frames, prescription, options.crop_mm))
        plane, self.prescribed_slice = prescription.frame.geometry, prescription.frame.slice
        self.heights_mm = np.array([tracker.height_mm for tracker in self.trackers])
        self.pixel_mm = np.array(plane.pixel_mm)
        self.spacing_mm = float(
            np.median(np.diff(self.heights_mm))
            if len(self.trackers) > 1
            else plane.thickness_mm or DEFAULT_THICKNESS_MM
        )
        self.contoured_slices = [
            i
            for i, tracker in enumerate(self.trackers)
            if tracker.cropped_prescription.contour_px is not None
        ]
        self.learning_observations = {
            frame.index: self.trackers[frame.slice].register_frame(frame) for frame in frames
        }
        self._banks = [deque[SliceObservation](maxlen=options.images) for _ in self.trackers]
        self.new_image_count = 0
        for observation in self.learning_observations.values():
            self._store_if_valid(observation)
        for slice_index, bank in enumerate(self._banks):
            _validate_frame_count(len(bank), slice_index, "could be tracked")

    def observe_frame(self, frame: Frame) -> SliceObservation:
        """Return the observation of `frame`, and add it to its slice's bank if new and valid."""
        if frame.index in self.learning_observations:
            return self.learning_observations[frame.index]
        observation = self.trackers[frame.slice].register_frame(frame)
        self._store_if_valid(observation)
        return observation

    @property
    def is_outdated(self) -> bool:
        """Whether `relearn_every` new images per slice have arrived since the last snapshot."""
        return self.new_image_count >= self._options.relearn_every * len(self.trackers)

    def take_snapshot(self) -> list[list[SliceObservation]]:
        """Return a copy of each slice's bank to learn from, and reset `new_image_count`."""
        self.new_image_count = 0
        return [list(bank) for bank in self._banks]

    def relearn_one_registration(self) -> Callable[[], None]:
        """Relearn the first outdated registration, and return a callback that activates it.

        Relearning more than one would exceed the learning job's time budget.
        """
        outdated = (
            tracker.registration for tracker in self.trackers if tracker.registration.is_outdated
        )
        return next((registration.relearn_model() for registration in outdated), lambda: None)

    def _store_if_valid(self, observation: SliceObservation) -> None:
        if observation.is_valid:
            self._banks[observation.frame.slice].append(observation)
            self.new_image_count += 1


def _validate_frame_count(count: int, slice_index: int, condition: str) -> None:
    if count < MIN_LEARNING_FRAMES:
        raise InputError(
            f"Only {count} learning frame(s) of slice {slice_index} {condition}; at least "
            f"{MIN_LEARNING_FRAMES} are needed. Increase the learning duration, and check that the "
            "slice shows moving anatomy."
        )
