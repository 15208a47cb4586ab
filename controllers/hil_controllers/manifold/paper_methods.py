"""The manifold paper as published: its estimator, its predictor and its four benchmarks."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import Field

from hil_controllers.estimation.interface import Estimate, Prescription
from hil_controllers.estimation.loft import resample_contour
from hil_controllers.manifold.atlas import (
    DEFAULT_THICKNESS_MM,
    ManifoldAtlas,
    ManifoldOptions,
    TrackedSliceStack,
)
from hil_controllers.manifold.embedding import (
    NeighbourCombination,
    find_nearest_indices,
    fit_convex_combination,
    solve_simplex_weights,
)
from hil_controllers.manifold.registration import SliceObservation
from hil_controllers.prediction.history import HORIZON_COUNT, PositionHistory
from hil_controllers.prediction.path_predictors import PathPredictor
from hil_drivers.core import options
from hil_drivers.core.arrays import AnyArray, BoolArray, Float32Array, FloatArray
from hil_drivers.devices.scanner import Frame
from hil_drivers.geometry.slices import SliceGeometry
from hil_drivers.geometry.volume import (
    Volume,
    compute_cross_sections,
    extrude_contours,
    rasterise_polygon,
)
from hil_drivers.io.cine.mask import find_contours_px

MASK_MARGIN_MM = 40.0  # margin of the masks around the first volume

AR_ORDER, AR_SAMPLE_COUNT = 7, 90


class PaperManifoldEstimator:
    """Eq. 1 to 7 of the manifold paper: each slice's contour follows from the embedding."""

    Options = ManifoldOptions
    MANY_SLICES = True

    def __init__(self, options: ManifoldOptions) -> None:
        self.options = options

    def learn(self, frames: Sequence[Frame], prescription: Prescription) -> None:
        self._plane, self._is_centred = prescription.frame.geometry, prescription.centred
        self._stack = TrackedSliceStack(frames, prescription, self.options)
        self.relearn_model()()

    def update(self, frame: Frame) -> Estimate:
        stack, atlas = self._stack, self.atlas
        observation = stack.observe_frame(frame)
        combination, _ = atlas.reconstruct_image(observation)
        transfer_to_slice = partial(atlas.transfer_combination, combination, frame.slice)
        points_px = transfer_to_slice(stack.prescribed_slice).combine_values(self._points_px)
        position_mm, volume = self._plane.to_patient(points_px[0]), None
        if stack.contoured_slices:
            contours_px = [
                transfer_to_slice(slice_index).combine_values(self._contours_px[slice_index])
                for slice_index in stack.contoured_slices
            ]
            heights_mm = stack.heights_mm[stack.contoured_slices]
            volume = extrude_contours(self._plane, contours_px, heights_mm, stack.spacing_mm)
            position_mm += (
                self._is_centred
                * self._plane.compute_height_mm(volume.centroid_mm)
                * self._plane.normal
            )
        field_on = partial(self._compute_field, atlas, transfer_to_slice)
        return Estimate(
            frame.acquired_ns,
            frame.geometry,
            position_mm,
            points_px - stack.trackers[frame.slice].origin_px,
            observation.registration.confidence,
            combination.combine_values(atlas.embeddings[frame.slice]),
            partial(field_on, frame.slice),
            None if volume is None else lambda: volume,
            field_on,
        )

    @property
    def is_outdated(self) -> bool:
        return self._stack.is_outdated

    def relearn_model(self) -> Callable[[], None]:
        stack = self._stack
        atlas = ManifoldAtlas(stack.take_snapshot(), self.options)

        def activate_model() -> None:
            self.atlas = atlas
            self._points_px = np.array(
                [observation.points_px for observation in atlas.banks[stack.prescribed_slice]]
            )
            self._contours_px = {i: atlas.get_contours_px(i) for i in stack.contoured_slices}

        return activate_model

    def _compute_field(
        self,
        atlas: ManifoldAtlas,
        transfer_to_slice: Callable[[int], NeighbourCombination],
        slice_index: int,
    ) -> Float32Array:
        return self._stack.trackers[slice_index].pad_field(
            atlas.compute_field(transfer_to_slice(slice_index), slice_index)
        )


class PaperManifoldPredictor(PathPredictor):
    """Eq. 8 of the manifold paper on two consecutive masks. It always predicts one frame."""

    class Options(options.Options):
        """The neighbour count and the length of the history."""

        neighbours: int = Field(
            25,
            ge=1,
            le=100,
            description="Number of nearest past states that are combined (the paper's K).",
        )
        history: int = Field(
            1000, ge=10, le=5000, description="Number of most recent frames that are searched."
        )

    NEEDS_SHAPE = True

    def __init__(self, options: Options) -> None:
        super().__init__()
        self._neighbour_count = options.neighbours
        self._masks: deque[AnyArray] = deque(maxlen=options.history)  # bit-packed

    def observe(self, estimate: Estimate) -> None:
        assert estimate.volume
        volume = estimate.volume()
        if not self._masks:
            self._voxel_grid = _VoxelGrid(estimate.geometry, volume)
        self._masks.append(self._voxel_grid.rasterise_volume(volume))
        self._next_volume = (len(self._masks) > 2 and self._predict_next_volume()) or volume
        self._displacement_mm = self._next_volume.centroid_mm - volume.centroid_mm
        super().observe(estimate)

    def predict_volume(self, time_ns: int) -> Volume:
        """Return the volume predicted for the next frame, regardless of `time_ns`."""
        return self._next_volume

    def _predict_path(self, history: PositionHistory) -> FloatArray:
        return np.tile(history.position_mm + self._displacement_mm, (HORIZON_COUNT, 1))

    def _predict_next_volume(self) -> Volume | None:
        masks = np.array(self._masks)
        states = np.hstack([masks[1:], masks[:-1]])
        squared_distances = _compute_hamming_distances(states[:-1], states[-1])
        neighbours = find_nearest_indices(squared_distances, self._neighbour_count)
        pairwise_distances = _compute_hamming_distances(
            states[neighbours, None], states[neighbours]
        )
        weights = solve_simplex_weights(
            (
                squared_distances[neighbours, None]
                + squared_distances[neighbours]
                - pairwise_distances
            )
            / 2
        )
        successors = np.unpackbits(masks[neighbours + 2][weights > 0].view(np.uint8), axis=1)
        return self._voxel_grid.build_volume(weights[weights > 0] @ successors >= 0.5)


def _compute_hamming_distances(a: AnyArray, b: AnyArray) -> FloatArray:
    return np.bitwise_count(a ^ b).sum(axis=-1).astype(float)


class _VoxelGrid:
    """The scanner's voxel grid around the target, for converting volumes to and from masks."""

    def __init__(self, plane: SliceGeometry, volume: Volume) -> None:
        self._plane, self._thickness_mm = plane, plane.thickness_mm or DEFAULT_THICKNESS_MM
        rings_px, margin_px = (
            plane.to_pixel(volume.rings_mm),
            MASK_MARGIN_MM / np.array(plane.pixel_mm),
        )
        low, high = rings_px.min(axis=(0, 1)) - margin_px, rings_px.max(axis=(0, 1)) + margin_px
        self._rows, self._cols = (
            np.arange(*ends, dtype=float) for ends in zip(low // 1, high, strict=True)
        )
        layers = plane.compute_height_mm(volume.rings_mm) / self._thickness_mm
        self._heights_mm = np.arange(layers.min() // 1, layers.max() + 1) * self._thickness_mm
        self._shape = len(self._heights_mm), len(self._rows), len(self._cols)

    def rasterise_volume(self, volume: Volume) -> AnyArray:
        """Return the binary mask of `volume`, packed into 64-bit words."""
        rings_px, ring_heights_mm = (
            self._plane.to_pixel(volume.rings_mm),
            self._plane.compute_height_mm(volume.rings_mm),
        )
        flat_mask = np.zeros(-(-np.prod(self._shape) // 64) * 64, bool)
        layers = flat_mask[: np.prod(self._shape)].reshape(self._shape)
        sections_px = compute_cross_sections(rings_px, ring_heights_mm, self._heights_mm)
        for layer, section_px, height_mm in zip(layers, sections_px, self._heights_mm, strict=True):
            if ring_heights_mm[0, 0] < height_mm < ring_heights_mm[-1, 0]:
                layer[:] = rasterise_polygon(section_px, self._rows, self._cols)
        return np.packbits(flat_mask).view(np.uint64)

    def build_volume(self, flat_mask: BoolArray) -> Volume | None:
        """Return the volume of the flattened binary mask `flat_mask`, or None if it is empty."""
        mask = flat_mask[: np.prod(self._shape)].reshape(self._shape)
        is_filled, corner_px = mask.any(axis=(1, 2)), np.array([self._rows[0], self._cols[0]])
        if not is_filled.any():
            return None
        contours_px = [
            resample_contour(max(find_contours_px(layer), key=len) + corner_px)
            for layer in mask[is_filled]
        ]
        return extrude_contours(
            self._plane, contours_px, self._heights_mm[is_filled], self._thickness_mm
        )


class BenchmarkPredictors:
    """Predicts a slice's next contour by each of the manifold paper's four benchmark methods."""

    def __init__(
        self, frames: Sequence[Frame], prescription: Prescription, options: ManifoldOptions
    ) -> None:
        self._stack, self._neighbour_count = (
            TrackedSliceStack(frames, prescription, options),
            options.neighbours,
        )
        self._recent_observations: deque[SliceObservation] = deque(maxlen=2)
        # For each slice: its registered contours, and the features of the two frames before each.
        self._contours: dict[int, deque[FloatArray]] = defaultdict(
            lambda: deque(maxlen=options.images)
        )
        self._states: dict[int, deque[FloatArray]] = defaultdict(
            lambda: deque(maxlen=options.images)
        )

    def observe_frame(self, frame: Frame) -> None:
        """Register `frame`, and add its contour to the history of its slice."""
        observation = self._stack.observe_frame(frame)
        if observation.contour_px is not None and len(self._recent_observations) == 2:
            self._contours[frame.slice].append(observation.contour_px)
            self._states[frame.slice].append(self._build_state())
        self._recent_observations.append(observation)

    def predict_contours(self, slice_index: int) -> dict[str, FloatArray]:
        """Return each method's next contour of `slice_index`, in the prescribed slice's pixels."""
        contours_px, states = (
            np.array(self._contours[slice_index]),
            np.array(self._states[slice_index]),
        )
        return {
            "image similarity": fit_convex_combination(
                states, self._build_state(), self._neighbour_count
            ).combine_values(contours_px),
            "AR": predict_autoregressive(contours_px[-AR_SAMPLE_COUNT:]),
            "extrapolation": 2 * contours_px[-1] - contours_px[-2],
            "none": contours_px[-1],
        }

    def _build_state(self) -> FloatArray:
        return np.concatenate([observation.features for observation in self._recent_observations])


def predict_autoregressive(samples: FloatArray) -> FloatArray:
    """Return the sample that follows `samples` by Eq. 9, with weights shared by all coordinates."""
    mean, order = samples.mean(axis=0), min(AR_ORDER, len(samples) // 2)
    windows = sliding_window_view(samples - mean, order + 1, axis=0)
    table = windows.reshape(-1, order + 1)
    sums = table.T @ table
    return mean + windows[-1, ..., 1:] @ np.linalg.lstsq(sums[:-1, :-1], sums[:-1, -1])[0]
