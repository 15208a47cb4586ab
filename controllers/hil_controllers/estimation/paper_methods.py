"""The direct-PCA paper (doi:10.1109/TMI.2014.2371995) as published, with its two baselines."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from pydantic import Field
from scipy.ndimage import correlate, correlate1d

from hil_controllers.estimation.images import (
    build_flow_pyramid,
    build_pixel_grid,
    build_pyramid,
    compute_gradient,
    compute_magnitude,
    compute_nearest_distances_mm,
    invert_flow,
    map_points_to_reference,
    sample_bilinear,
    sample_flow,
    warp_flows,
    warp_image,
)
from hil_controllers.estimation.interface import Estimate, Prescription
from hil_controllers.estimation.motion_modes import (
    ModeLabel,
    PrincipalModes,
    compute_principal_modes,
    count_physiological_modes,
    find_mid_breath_index,
    get_frame_times_s,
    label_modes,
    validate_learning_frames,
)
from hil_controllers.estimation.optical_flow import compute_optical_flow
from hil_drivers.core import options
from hil_drivers.core.arrays import AnyArray, BoolArray, Float32Array
from hil_drivers.devices.scanner import Frame

MAX_LEVEL_COUNT, MAX_MODE_COUNT = 4, 16
FLOW_ITERATION_COUNT = 40

CONVERGENCE_TOLERANCE = 1e-2  # on the change in the descriptor's norm
MAX_ITERATIONS = 50
LAPLACIAN = np.array([[[[0, 1, 0], [1, -4, 1], [0, 1, 0]]]]) / 4


class TrainingSet:
    """The learning `frames`, with their mid-breath reference, flows and motion modes.

    `alpha` is the flow's smoothness weight. The region of interest (ROI) extends `roi_mm` from the
    points of `prescription`.
    """

    def __init__(
        self, frames: Sequence[Frame], prescription: Prescription, alpha: float, roi_mm: float
    ) -> None:
        validate_learning_frames(frames)
        self.frames, self.prescription, self.alpha = frames, prescription, alpha
        # Normalise the intensities, since the effect of α depends on their scale.
        self._gain = 1 / float(
            np.percentile([compute_magnitude(frame.image) for frame in frames], 99.5)
        )
        self._pyramids = [self.build_frame_pyramid(frame) for frame in frames]
        self.reference_index = find_mid_breath_index([pyramid[2] for pyramid in self._pyramids])
        self.reference = self._pyramids[self.reference_index]
        shape, pixel_mm = self.reference[0].shape, prescription.frame.geometry.pixel_mm
        distance_mm = compute_nearest_distances_mm(
            build_pixel_grid(shape), prescription.points_px, np.array(pixel_mm)
        )
        self.roi = distance_mm.reshape(shape) <= roi_mm

    def build_frame_pyramid(self, frame: Frame) -> list[Float32Array]:
        """Return the intensity-normalised pyramid of `frame`, finest level first."""
        return build_pyramid(compute_magnitude(frame.image) * self._gain, MAX_LEVEL_COUNT)

    def compute_flow(self, pyramid: Sequence[Float32Array]) -> Float32Array:
        """Return the flow (Eq. 1) from the reference to `pyramid`, which may omit coarse levels."""
        return compute_optical_flow(
            self.reference[: len(pyramid)],
            pyramid,
            alpha=self.alpha,
            iteration_count=FLOW_ITERATION_COUNT,
        )

    @cached_property
    def flows(self) -> Float32Array:
        """The (frame, 2, row, col) flows from the reference to the learning frames."""
        return np.array([self.compute_flow(pyramid) for pyramid in self._pyramids])

    @cached_property
    def modes(self) -> PrincipalModes:
        """The principal modes of `flows` within the ROI."""
        return compute_principal_modes(self.flows, MAX_MODE_COUNT, roi=self.roi)

    def compute_basis(self, mode_count: int | None) -> Float32Array:
        """Return `mode_count` modes, orthonormal in the ROI. None selects the spectral rule."""
        mode_count = mode_count or count_physiological_modes(
            self.modes.coefficients, get_frame_times_s(self.frames)
        )
        basis = self.modes.basis[:mode_count]
        norms = np.sqrt((basis[:, :, self.roi] ** 2).sum(axis=(1, 2))) + 1e-12
        return np.asarray(basis / norms[:, None, None, None], np.float32)


class FlowOptions(options.Options):
    """Options common to the direct-PCA paper's three methods."""

    alpha: float = Field(0.4, gt=0, le=10, description="Smoothness weight of the optical flow.")
    levels: int = Field(
        4,
        ge=1,
        le=MAX_LEVEL_COUNT,
        description="Number of pyramid levels, each at half the resolution of the last.",
    )
    roi_mm: float = Field(
        80, ge=20, description="Radius in mm of the region of interest around the target."
    )


class FlowEstimator(ABC):
    """Estimates a dense flow from the mid-breath reference, and samples it at the points."""

    def __init__(self, options: Any) -> None:
        self.options = options

    @abstractmethod
    def estimate_flow(self, pyramid: Sequence[Float32Array]) -> tuple[Float32Array, AnyArray]:
        """Return the (2, row, col) flow from the reference to `pyramid`, and its descriptor."""

    def learn(self, frames: Sequence[Frame], prescription: Prescription) -> None:
        self.initialise_model(
            TrainingSet(frames, prescription, self.options.alpha, self.options.roi_mm)
        )

    def initialise_model(self, training_set: TrainingSet) -> None:
        """Initialise the model from `training_set`, which several estimators may share."""
        self.training_set = training_set
        prescription_flow, _ = self.estimate_flow(
            self._build_pyramid(training_set.prescription.frame)
        )
        self._origins_px = map_points_to_reference(
            prescription_flow, training_set.prescription.points_px
        )
        self._prescription_flow, self._inverse_flow = (
            prescription_flow,
            invert_flow(prescription_flow),
        )

    def update(self, frame: Frame) -> Estimate:
        pyramid, training_set = self._build_pyramid(frame), self.training_set
        flow, descriptor = self.estimate_flow(pyramid)
        relative_flow = flow - self._prescription_flow
        points_px = training_set.prescription.points_px + sample_flow(
            relative_flow, self._origins_px
        )
        return Estimate(
            frame.acquired_ns,
            frame.geometry,
            frame.geometry.to_patient(points_px[0]),
            points_px,
            _compute_correlation(
                warp_image(pyramid[0], flow)[training_set.roi],
                training_set.reference[0][training_set.roi],
            ),
            descriptor,
            partial(self._compute_field, relative_flow),
        )

    def _build_pyramid(self, frame: Frame) -> list[Float32Array]:
        return self.training_set.build_frame_pyramid(frame)[: self.options.levels]

    def _compute_field(self, relative_flow: Float32Array) -> Float32Array:
        return warp_flows(relative_flow[None], self._inverse_flow)[0]


class HornSchunckEstimator(FlowEstimator):
    """Full optical flow on every frame: the direct-PCA paper's reference and first baseline."""

    Options = FlowOptions

    def estimate_flow(self, pyramid: Sequence[Float32Array]) -> tuple[Float32Array, AnyArray]:
        return self.training_set.compute_flow(pyramid), np.empty(0)


def _compute_correlation(a: Float32Array, b: Float32Array) -> float:
    a, b = a - a.mean(), b - b.mean()
    norm_product = float(np.sqrt((a @ a) * (b @ b)))
    return max(float(a @ b) / norm_product, 0) if norm_product > 0 else 0


@dataclass(frozen=True, eq=False)
class RoiModelLevel:
    """One pyramid level of the motion model, restricted to the pixels of the ROI."""

    grid_px: Float32Array  # (2, pixel)
    reference: Float32Array
    gradient: Float32Array  # (2, pixel), of the reference image
    basis: Float32Array  # (mode, 2, pixel)
    laplacian: Float32Array  # (mode, 2, pixel), of the basis

    @classmethod
    def from_roi(
        cls, roi: BoolArray, reference: Float32Array, basis: Float32Array
    ) -> RoiModelLevel:
        """Build a level from the pixels of `reference` and `basis` within the mask `roi`."""
        laplacian = correlate(basis, LAPLACIAN, mode="nearest")
        arrays = np.indices(roi.shape), reference, compute_gradient(reference), basis, laplacian
        return cls(*(np.ascontiguousarray(array[..., roi], np.float32) for array in arrays))

    def sample_images(
        self, images: Sequence[Float32Array], descriptor: Float32Array
    ) -> Float32Array:
        """Return the (image, pixel) values of `images` at the pixels displaced by `descriptor`."""
        positions = self.grid_px + (descriptor @ self.basis.reshape(len(descriptor), -1)).reshape(
            2, -1
        )
        sampled = np.empty((len(images), len(self.reference)), np.float32)
        for image, values in zip(images, sampled, strict=True):
            rows, cols = positions.copy()
            sample_bilinear(image, rows, cols, values)
        return sampled

    def compute_jacobian(self, gradient: Float32Array) -> Float32Array:
        """Return each mode's intensity derivative, Ix·φ + Iy·ψ, for the (2, pixel) `gradient`."""
        return self.basis[:, 0] * gradient[0] + self.basis[:, 1] * gradient[1]


class PcaOptions(FlowOptions):
    """Options of the direct-PCA paper's two PCA methods."""

    modes: int | None = Field(
        None,
        ge=1,
        le=MAX_MODE_COUNT,
        description="Number of motion modes (the paper's M). By default its spectral rule "
        "selects it.",
    )


class PcaEstimator(FlowEstimator):
    """Estimates the flow as a combination of the learned modes, coarse to fine."""

    @abstractmethod
    def refine_descriptor(
        self, level: RoiModelLevel, image: Float32Array, descriptor: Float32Array
    ) -> Float32Array:
        """Return `descriptor` refined to fit `image` at the resolution of `level`."""

    def initialise_model(self, training_set: TrainingSet) -> None:
        self.basis = training_set.compute_basis(self.options.modes)
        self._model_levels = [
            RoiModelLevel.from_roi(
                training_set.roi[:: 2**i, :: 2**i], training_set.reference[i], basis
            )
            for i, basis in enumerate(build_flow_pyramid(self.basis, self.options.levels))
        ]
        self._initial_descriptor = np.zeros(len(self.basis), np.float32)
        super().initialise_model(training_set)

    @property
    def mode_labels(self) -> list[ModeLabel]:
        """The classification of each mode in use."""
        coefficients = self.training_set.modes.coefficients[:, : len(self.basis)]
        return label_modes(coefficients, get_frame_times_s(self.training_set.frames))

    def estimate_flow(self, pyramid: Sequence[Float32Array]) -> tuple[Float32Array, AnyArray]:
        descriptor = self._initial_descriptor
        for level, image in zip(self._model_levels[::-1], pyramid[::-1], strict=True):
            descriptor = self.refine_descriptor(level, image, descriptor)
        return np.tensordot(descriptor, self.basis, 1), descriptor


class PaperDirectPcaEstimator(PcaEstimator):
    """The direct-PCA paper's method: Eq. 8 by least squares per level, frame by frame."""

    class Options(PcaOptions):
        """The PCA options, and whether each level iterates to convergence."""

        converge: bool = Field(
            False, description="Iterate each level to convergence, instead of once."
        )

    def refine_descriptor(
        self, level: RoiModelLevel, image: Float32Array, descriptor: Float32Array
    ) -> Float32Array:
        images, mode_count = [image, *compute_gradient(image)], len(descriptor)
        smoothing = self.options.alpha**2 * level.laplacian.reshape(mode_count, -1)
        for _ in range(MAX_ITERATIONS if self.options.converge else 1):
            sampled = level.sample_images(images, descriptor)
            gradient, difference = (sampled[1:] + level.gradient) / 2, sampled[0] - level.reference
            a = (level.compute_jacobian(gradient)[:, None] * gradient).reshape(
                mode_count, -1
            ) - smoothing
            b_plus_c = descriptor @ smoothing - (gradient * difference).ravel()
            previous, descriptor = (
                descriptor,
                descriptor + _solve_normal_equations(a @ a.T, a @ b_plus_c),
            )
            if _has_converged(previous, descriptor):
                break
        return descriptor


class PcaMinimisationEstimator(PcaEstimator):
    """The paper's second baseline: Eq. 3 by Levenberg-Marquardt, from the previous solution."""

    class Options(PcaOptions):
        """The PCA options, with this method's pyramid level count."""

        levels: int = Field(
            1,
            ge=1,
            le=4,
            description="Number of pyramid levels, each at half the resolution of the last.",
        )

    def estimate_flow(self, pyramid: Sequence[Float32Array]) -> tuple[Float32Array, AnyArray]:
        flow, descriptor = super().estimate_flow(pyramid)
        if np.isfinite(descriptor).all():
            self._initial_descriptor = descriptor
        return flow, descriptor

    def refine_descriptor(
        self, level: RoiModelLevel, image: Float32Array, descriptor: Float32Array
    ) -> Float32Array:
        for axis in (0, 1):  # the paper's 3 × 3 Gaussian
            image = correlate1d(image, [0.25, 0.5, 0.25], axis)
        images, damping = [image, *compute_gradient(image)], 1e-3
        sampled = level.sample_images(images, descriptor)
        for _ in range(MAX_ITERATIONS):
            residual, jacobian = sampled[0] - level.reference, level.compute_jacobian(sampled[1:])
            normal = jacobian @ jacobian.T
            damped = normal + damping * np.diag(normal.diagonal())
            candidate = descriptor - _solve_normal_equations(damped, jacobian @ residual)
            candidate_sampled, previous = level.sample_images(images, candidate), descriptor
            if np.sum((candidate_sampled[0] - level.reference) ** 2) < residual @ residual:
                descriptor, sampled, damping = candidate, candidate_sampled, damping / 10
            else:
                damping *= 10
            if _has_converged(previous, candidate):
                break
        return descriptor


def _solve_normal_equations(normal: AnyArray, right_side: AnyArray) -> Float32Array:
    """Solve `normal` @ x = `right_side`, with a ridge that keeps unobservable modes unchanged."""
    ridge = 1e-7 * normal.trace() / len(normal) + 1e-30
    return np.linalg.solve(normal + ridge * np.eye(len(normal)), right_side).astype(np.float32)


def _has_converged(previous: Float32Array, current: Float32Array) -> bool:
    return not abs(np.linalg.norm(current) - np.linalg.norm(previous)) >= CONVERGENCE_TOLERANCE
