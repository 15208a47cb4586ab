"""The model that direct PCA learns from working images, and its fit to one image."""

from collections.abc import Sequence
from copy import copy
from functools import cached_property, partial
from typing import NamedTuple, Self

import numpy as np

from hil_controllers.estimation.bulk_shift import BulkShiftTracker, ShiftTrackerState, track_shift
from hil_controllers.estimation.confidence import (
    create_confidence_states,
    find_anchored_points,
    find_points_in_tissue,
    update_confidence,
)
from hil_controllers.estimation.descriptor_fit import DescriptorFitter, append_shift_modes
from hil_controllers.estimation.images import (
    build_contrast_pyramid,
    invert_flow,
    map_points_to_reference,
    sample_flow,
    warp_flows,
    warp_image,
)
from hil_controllers.estimation.motion_modes import compute_principal_modes, find_mid_breath_index
from hil_controllers.estimation.optical_flow import compute_optical_flow
from hil_controllers.estimation.point_locator import (
    PointPatches,
    learn_patches,
    locate_points,
    measure_patch_coverage,
    recalibrate_patches,
)
from hil_controllers.estimation.preprocessing import FramePreprocessor
from hil_drivers.core.arrays import Float32Array, FloatArray
from hil_drivers.core.jit import compile_kernel

ALPHA_FACTOR = 0.7  # less smoothing at coarse levels preserves sliding along the body wall
# The fraction of a patch that may be interpolated across a dark band, for the patch to be matched
# and for its point to be trusted. Interpolated pixels do not move with the tissue.
MAX_MATCHED_COVERAGE, MAX_TRUSTED_COVERAGE = 0.15, 0.35


class FrameFit(NamedTuple):
    """The result of fitting a `PcaModel` to one image."""

    descriptor: Float32Array
    points_px: FloatArray  # (n, 2) in the frame's own pixels
    confidences: FloatArray  # (n,)
    match_score: float  # mean over the points: about 1 for the learning frames


class MotionModel:
    """`mode_count` modes of the optical flows of `images`, whose smoothness weight is `alpha`.

    Their fit is weighted towards the (n, 2) `points_px` of the image at `reference_index`.
    `pixel_mm` is the (row, col) pixel size.
    """

    def __init__(
        self,
        images: Float32Array,
        reference_index: int,
        points_px: FloatArray,
        pixel_mm: FloatArray,
        mode_count: int,
        alpha: float,
    ) -> None:
        pyramids = [build_contrast_pyramid(image) for image in images]
        mid_breath_pyramid = pyramids[find_mid_breath_index([levels[2] for levels in pyramids])]
        register = partial(
            compute_optical_flow, mid_breath_pyramid, alpha=alpha, alpha_factor=ALPHA_FACTOR
        )
        flows = np.array([register(levels) for levels in pyramids])
        self.modes = compute_principal_modes(flows, mode_count)
        self.basis = append_shift_modes(self.modes.basis)
        stride = max(len(images) // 12, 1)
        self.template = np.mean(
            [warp_image(images[i], flows[i]) for i in range(0, len(images), stride)], axis=0
        )

        # The points in `template`, and their (point, frame, 2) positions according to the modes.
        self.origins_px = map_points_to_reference(flows[reference_index], points_px)
        fitter = DescriptorFitter(pyramids, flows, self.basis, self.origins_px, pixel_mm)
        self.shift_tracker = BulkShiftTracker(fitter, pyramids, pixel_mm)
        self.descriptors = self.shift_tracker.learning_descriptors
        point_modes = np.stack([sample_flow(mode, self.origins_px) for mode in self.basis], axis=1)
        self.paths_px = self.origins_px[:, None] + self.descriptors @ point_modes
        self.reference_descriptor = self.descriptors[reference_index]


class PcaModel:
    """Learns from the working `images` of `preprocessor`, to track its points.

    The points are on the image at `reference_index`. `thickness_mm` is the slice thickness, and
    `mode_count` and `alpha` are those of the `MotionModel`.
    """

    def __init__(
        self,
        preprocessor: FramePreprocessor,
        images: Float32Array,
        reference_index: int,
        thickness_mm: float | None,
        mode_count: int,
        alpha: float,
    ) -> None:
        self._preprocessor, self._thickness_mm = preprocessor, thickness_mm
        self._learn_motion = partial(
            MotionModel, pixel_mm=preprocessor.pixel_mm, mode_count=mode_count, alpha=alpha
        )
        motion = self._learn_motion(images, reference_index, preprocessor.points_px)
        mask = preprocessor.build_interpolation_mask(images.shape[1:])
        coverage = measure_patch_coverage(mask, motion.paths_px)
        self._patches = learn_patches(
            images,
            motion.descriptors,
            motion.paths_px,
            reference_index,
            coverage > MAX_MATCHED_COVERAGE,
        )
        pairs = zip(images, motion.descriptors, strict=True)
        located_px = np.array([locate_points(*pair, self._patches)[:, :2] for pair in pairs])
        self._offsets_px = preprocessor.points_px - located_px[reference_index]

        breathing = motion.descriptors[:, 0] - motion.descriptors[:, 0].mean()
        weights = breathing / (len(breathing) * breathing.std() + 1e-30)
        is_anchored = find_anchored_points(
            np.tensordot(weights @ motion.descriptors, motion.basis, 1),
            motion.origins_px,
            np.tensordot(weights, located_px, 1),
            preprocessor.pixel_mm,
        )
        is_in_tissue = find_points_in_tissue(motion.template, motion.origins_px)
        self._is_trackable = is_in_tissue & ~is_anchored & (coverage <= MAX_TRUSTED_COVERAGE)
        self._set_motion(motion, baseline_field=None)

    def fit_image(self, image: Float32Array, similarity: float = 1.0) -> FrameFit:
        """Fit the next working `image`. `similarity` scales the scores behind the confidences."""
        return FrameFit._make(
            _fit_image(
                image,
                self.motion.shift_tracker.state,
                self._patches,
                self._offsets_px,
                self._preprocessor.to_stored_matrix,
                self._confidence_states,
                similarity,
            )
        )

    def relearn_motion(self, images: Float32Array, fits: Sequence[FrameFit]) -> Self:
        """Return a copy with the motion of `images`, to which this model gave `fits`.

        It keeps this model's patches, and agrees with its positions on the images that it fits
        best. A heated target or a new artefact therefore never becomes part of a point's template.
        """
        scores, midpoint = np.array([fit.match_score for fit in fits]), len(fits) // 2
        index = midpoint + int(scores[midpoint:].argmax())
        located = np.stack(
            [locate_points(images[i], fit.descriptor, self._patches) for i, fit in enumerate(fits)],
            axis=1,
        )
        motion, model = self._learn_motion(images, index, located[:, index, :2]), copy(self)
        is_inlier = (located[..., 2] > 0.5) | (scores >= np.median(scores))
        model._patches = recalibrate_patches(
            self._patches, motion.descriptors, motion.paths_px, located[..., :2], is_inlier
        )
        model._set_motion(motion, self.compute_field(fits[index].descriptor))
        return model

    def compute_field(self, descriptor: Float32Array) -> Float32Array:
        """Return the (2, row, col) displacement in the frames' own pixels for `descriptor`.

        It is relative to the frame on which the target was first delineated.
        """
        basis = self._reference_basis
        change = descriptor - self.motion.reference_descriptor
        field = (change @ basis.reshape(len(basis), -1)).reshape(basis.shape[1:])
        if self._baseline_field is not None:
            field += self._baseline_field
        return field

    def _set_motion(self, motion: MotionModel, baseline_field: Float32Array | None) -> None:
        """Use `motion`, whose reference image has moved by `baseline_field` since delineation."""
        self.motion, self._baseline_field = motion, baseline_field
        self._confidence_states = create_confidence_states(
            motion.shift_tracker.learning_scores[..., 0], self._thickness_mm, self._is_trackable
        )
        vars(self).pop("_reference_basis", None)

    @cached_property
    def _reference_basis(self) -> Float32Array:
        """The modes at full resolution, on the grid of the original prescription's frame."""
        basis = self.motion.basis
        inverse_flow = invert_flow(np.tensordot(self.motion.reference_descriptor, basis, 1))
        basis = self._preprocessor.to_stored_flows(warp_flows(basis, inverse_flow))
        return basis if self._baseline_field is None else warp_flows(basis, self._baseline_field)


@compile_kernel
def _fit_image(
    image: Float32Array,
    shift_state: ShiftTrackerState,
    patches: PointPatches,
    offsets_px: FloatArray,
    matrix: FloatArray,
    states: FloatArray,
    similarity: float,
) -> tuple[Float32Array, FloatArray, FloatArray, float]:
    """Return the fields of a `FrameFit`, and update `shift_state` and the confidence `states`.

    It is one kernel, because each call from Python adds about 5 % to the time of a small frame.
    """
    descriptor, scores = track_shift(image, shift_state)
    located = locate_points(image, descriptor, patches)
    mean_score = scores[:, 0].mean()
    points_px, confidences, total_score = np.empty((len(located), 2)), np.empty(len(located)), 0.0
    for i in range(len(located)):
        row, col = located[i, 0] + offsets_px[i, 0], located[i, 1] + offsets_px[i, 1]
        for axis in range(2):
            points_px[i, axis] = row * matrix[0, axis] + col * matrix[1, axis] + matrix[2, axis]
        # A matching patch confirms the position, so only through-plane motion is in doubt, which
        # all points share. If it is occluded, the more distant tissue confirms the modes' position.
        near_score, far_score, patch_weight = scores[i, 0], scores[i, 1], located[i, 2]
        score = max(near_score, patch_weight * mean_score + (1 - patch_weight) * far_score)
        score, confidences[i] = update_confidence(states[i], score, similarity)
        total_score += score
    return descriptor, points_px, confidences, total_score / len(located)
