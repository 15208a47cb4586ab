"""Relate the slices to each other: a common scale of in-plane motion, and through-plane motion."""

from collections.abc import Sequence

import numpy as np
from scipy.interpolate import Akima1DInterpolator

from hil_controllers.estimation.images import (
    build_pixel_grid,
    compute_gradient,
    sample_bilinear,
    sample_flow,
)
from hil_controllers.manifold.atlas import TrackedSliceStack
from hil_controllers.manifold.registration import SliceMotionTracker, SliceObservation
from hil_drivers.core.arrays import Float32Array, FloatArray
from hil_drivers.core.clock import SECOND

DIFFERENCE_ORDER = 3  # order of the finite differences that are minimised
HALF_WEIGHT_PATH_MM = 4.0  # a path segment of this length has half the weight, and longer ones less
GAIN_SD_PER_MM = 0.02  # prior SD of the change in motion amplitude per mm of slice height
JERK_SD_MM = 1.5
# Within this distance of the prescribed slice, tissue moves like the target.
NEAR_SLICE_DISTANCE_MM = 25.0
SURROGATE_RIDGE = 0.003

WINDOW_SIGMA_MM = 20.0  # σ of the Gaussian weight around the target; the window extends to 2σ
# About half of a measurement's residual from the breathing model is noise.
RESIDUAL_SIGNAL_FRACTION = 0.5
MAX_SLICE_SPACING_MM = 10.0  # slices further apart show different anatomy


class SliceAlignment:
    """Maps an observation of any slice to the target's position in the prescribed slice.

    It is fitted to `banks`, the observations of each slice of `stack`.

    Matching N images per slice one to one would err by about 5 % of the breathing amplitude, since
    no two slices sample the same times. Consecutive frames constrain their slices much more
    tightly.
    """

    def __init__(
        self, banks: Sequence[Sequence[SliceObservation]], stack: TrackedSliceStack
    ) -> None:
        near_slices = [
            i
            for i, height_mm in enumerate(stack.heights_mm)
            if abs(height_mm) <= NEAR_SLICE_DISTANCE_MM or i in stack.contoured_slices
        ]
        observations = sorted(
            (observation for i in near_slices for observation in banks[i]), key=_get_time_s
        )
        self._near_alignment = _NearSliceAlignment(
            observations,
            near_slices,
            stack.heights_mm[near_slices],
            near_slices.index(stack.prescribed_slice),
            stack.pixel_mm,
        )
        self._far_regressions = {
            slice_index: _SurrogateRegression(bank, observations, self._near_alignment)
            for slice_index, bank in enumerate(banks)
            if slice_index not in near_slices
        }

    def __call__(self, observation: SliceObservation) -> FloatArray:
        """Return the target's (row, col) in the prescribed slice at the time of `observation`."""
        return self._far_regressions.get(observation.frame.slice, self._near_alignment)(observation)


class _NearSliceAlignment:
    """Aligns the slices near the target, with an offset each and a gain linear in height."""

    def __init__(
        self,
        observations: Sequence[SliceObservation],
        near_slices: list[int],
        heights_mm: FloatArray,
        prescribed_slice: int,
        pixel_mm: FloatArray,
    ) -> None:
        """Fit the offsets and gains that minimise the jerk of the path through `observations`."""
        self._near_slices = near_slices
        slice_indices = np.array(
            [near_slices.index(observation.frame.slice) for observation in observations]
        )
        times = np.array([_get_time_s(observation) for observation in observations])
        times /= np.median(np.diff(times))
        points_px = np.array([observation.points_px[0] for observation in observations])
        membership = np.eye(len(heights_mm))[slice_indices]
        self._means_px = membership.T @ points_px / membership.sum(axis=0)[:, None]
        displacements_mm = (points_px - self._means_px[slice_indices]) * pixel_mm
        centred_heights_mm = heights_mm - heights_mm.mean()

        design = np.column_stack([membership, np.zeros(len(slice_indices))])
        prior = np.diag([1e-6] * len(heights_mm) + [(JERK_SD_MM / GAIN_SD_PER_MM) ** 2])
        path_mm, solution = displacements_mm.copy(), np.zeros((len(prior), 2))
        for _ in range(3):
            arc_lengths_mm = np.r_[0, np.linalg.norm(np.diff(path_mm, axis=0), axis=1).cumsum()]
            weight = 1 / (
                1
                + (
                    (arc_lengths_mm[DIFFERENCE_ORDER:] - arc_lengths_mm[:-DIFFERENCE_ORDER])
                    / HALF_WEIGHT_PATH_MM
                )
                ** 2
            )
            # Exclude frame gaps.
            weight *= times[DIFFERENCE_ORDER:] - times[:-DIFFERENCE_ORDER] < DIFFERENCE_ORDER + 2.5
            for axis, displacement_mm in enumerate(displacements_mm.T):
                design[:, -1] = displacement_mm * centred_heights_mm[slice_indices]
                jerks = _compute_jerks(np.column_stack([design, displacement_mm]), times)
                normal_equations = (jerks[:, :-1].T * weight) @ jerks
                solution[:, axis] = -np.linalg.solve(
                    normal_equations[:, :-1] + prior, normal_equations[:, -1]
                )
                path_mm[:, axis] = displacement_mm + design @ solution[:, axis]

        gains = np.clip(1 + np.outer(centred_heights_mm, solution[-1]), 0.25, 4)
        offsets_px = (solution[:-1] - solution[prescribed_slice]) / pixel_mm
        self._gains = gains / gains[prescribed_slice]
        self._centres_px = self._means_px[prescribed_slice] + offsets_px / gains[prescribed_slice]

    def __call__(self, observation: SliceObservation) -> FloatArray:
        slice_index = self._near_slices.index(observation.frame.slice)
        displacement_px = observation.points_px[0] - self._means_px[slice_index]
        return self._centres_px[slice_index] + self._gains[slice_index] * displacement_px


class _SurrogateRegression:
    """Regresses the target's path on the motion of a distant slice, which shows other organs."""

    def __init__(
        self,
        bank: Sequence[SliceObservation],
        near_observations: Sequence[SliceObservation],
        align: _NearSliceAlignment,
    ) -> None:
        near_times_s, times_s = (
            np.array([_get_time_s(observation) for observation in group])
            for group in (near_observations, bank)
        )
        path = Akima1DInterpolator(
            near_times_s, np.array([align(observation) for observation in near_observations])
        )
        targets_px = path(np.clip(times_s, near_times_s[0], near_times_s[-1]))
        motions_px = np.array([observation.field_samples_px for observation in bank])
        self._mean_px, self._centre_px = motions_px.mean(axis=0), targets_px.mean(axis=0)
        motions_px -= self._mean_px
        gram = motions_px.T @ motions_px
        gram += (SURROGATE_RIDGE * gram.trace() + 1e-9) * np.eye(len(gram))
        self._weights = np.linalg.solve(gram, motions_px.T @ (targets_px - self._centre_px))

    def __call__(self, observation: SliceObservation) -> FloatArray:
        return self._centre_px + (observation.field_samples_px - self._mean_px) @ self._weights


def _get_time_s(observation: SliceObservation) -> float:
    return observation.frame.acquired_ns / SECOND


def _compute_jerks(values: FloatArray, times: FloatArray) -> FloatArray:
    """Return the divided differences of `values`, scaled to equal plain ones for unit `times`."""
    for order in range(1, DIFFERENCE_ORDER + 1):
        values = order * np.diff(values, axis=0) / (times[order:] - times[:-order])[:, None]
    return values


class DepthEstimator:
    """Estimates through-plane displacement by one Lucas-Kanade step.

    Through-plane motion makes an image resemble that of the adjacent slice, so the gradient is
    taken between the mean images of the slices.
    """

    def __init__(
        self,
        trackers: Sequence[SliceMotionTracker],
        banks: Sequence[Sequence[SliceObservation]],
        targets_px: Sequence[FloatArray],
    ) -> None:
        """Build filters for each slice from its entry in `trackers` and its images in `banks`.

        `targets_px` holds the position of the target's centre in each of those images.
        """
        pixel_mm = np.array(trackers[0].geometry.pixel_mm)
        self._shape = tuple(2 * np.ceil(2 * WINDOW_SIGMA_MM / pixel_mm).astype(int) + 1)
        offsets_px = build_pixel_grid(self._shape) - np.array(self._shape) // 2
        self._prescribed_px = [tracker.cropped_prescription.points_px[:1] for tracker in trackers]
        self._grids_px = [
            prescribed_px
            + offsets_px
            + np.mean(targets - [observation.points_px[0] for observation in bank], axis=0)
            for prescribed_px, bank, targets in zip(
                self._prescribed_px, banks, targets_px, strict=True
            )
        ]
        means = np.array(
            [
                np.mean([self._extract_window(observation) for observation in bank], axis=0)
                for bank in banks
            ]
        )
        means /= means.mean(axis=(1, 2), keepdims=True)
        heights_mm = np.array([tracker.height_mm for tracker in trackers])
        through_plane_gradient = np.gradient(means, heights_mm, axis=0)
        weight = np.exp(-((offsets_px * pixel_mm / WINDOW_SIGMA_MM) ** 2).sum(axis=1) / 2)
        self._filters = [
            _build_depth_filters(*pair, weight)
            for pair in zip(means, through_plane_gradient, strict=True)
        ]

    def __call__(self, observation: SliceObservation) -> float:
        """Return the displacement in mm of `observation` from the mean, along the slice normal."""
        scaled_shift, gain = (
            self._filters[observation.frame.slice] @ self._extract_window(observation).ravel()
        )
        return float(-scaled_shift / gain) if gain > 0 else 0.0

    def _extract_window(self, observation: SliceObservation) -> Float32Array:
        """Return the region around the target in `observation`, corrected for in-plane motion."""
        grid_px, registration = self._grids_px[observation.frame.slice], observation.registration
        positions_px = grid_px + sample_flow(registration.field(), grid_px)
        out = np.empty(len(grid_px), np.float32)
        rows, cols = np.array(positions_px.T, np.float32, order="C")
        sample_bilinear(observation.frame.image, rows, cols, out)
        return out.reshape(self._shape)


def denoise_depths(depths_mm: FloatArray, targets_px: FloatArray) -> FloatArray:
    """Return consecutive `depths_mm`, shrunk towards their regression on the breathing state.

    The state is the position and velocity of the (n, 2) `targets_px`. The fit is not causal.
    """
    displacements_px = targets_px - targets_px.mean(axis=0)
    breathing_terms = np.column_stack(
        [displacements_px, np.gradient(displacements_px, axis=0), np.ones(len(displacements_px))]
    )
    fitted_mm = breathing_terms @ np.linalg.lstsq(breathing_terms, depths_mm)[0]
    return fitted_mm + RESIDUAL_SIGNAL_FRACTION * (depths_mm - fitted_mm)


def _build_depth_filters(
    mean: Float32Array, through_plane_gradient: Float32Array, weight: FloatArray
) -> FloatArray:
    """Return filters whose dot products with a window give its shift times gain, and its gain."""
    design = np.array(
        [through_plane_gradient, mean, *compute_gradient(mean), np.ones_like(mean)]
    ).reshape(5, -1)
    return np.linalg.lstsq((design * weight) @ design.T, design * weight)[0][:2]
