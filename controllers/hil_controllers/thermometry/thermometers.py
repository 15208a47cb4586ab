"""The PRF thermometers, which convert each frame's phase to a validated temperature rise."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from hil_controllers.estimation.images import compute_nearest_distances_mm
from hil_controllers.estimation.interface import Estimate, Prescription
from hil_controllers.thermometry.phase_models import (
    BaselineModel,
    BaselineMotionBasis,
    LookupBaseline,
    PhaseBackground,
    RegressionBaseline,
    wrap_phase,
)
from hil_controllers.thermometry.readings import (
    InvalidReason,
    PhaseSampler,
    TemperatureMap,
    TemperatureReading,
)
from hil_drivers.core.arrays import AnyArray, BoolArray, Float32Array, FloatArray
from hil_drivers.core.errors import InputError
from hil_drivers.core.options import Options
from hil_drivers.devices.scanner import Frame

GAMMA_MHZ_PER_T = 42.576
MIN_FRAME_COUNT, MIN_UNHEATED_PX = 8, 200
MIN_SNR = 4
FIT_CHECK_PX = 400  # the unheated pixels nearest the target, on which the fit is checked
MAX_RESIDUAL_RATIO = 2  # to the residuals in learning
NORMAL_MEDIAN = 0.6745  # of the absolute value of unit normal noise
MAX_STEP_RAD = 2.0
UNWRAP_SMOOTHING = 0.5  # a single bad frame cannot then shift the unwrapping by 2π

PolynomialDegree = Annotated[
    int | None,
    Field(
        ge=0, le=10, description="Degree of the polynomial fitted to unheated tissue in each frame."
    ),
]


class PrfOptions(Options):
    """The options of every PRF thermometer."""

    ppm_per_c: float = Field(
        0.009, ge=0.001, le=0.02, description="Magnitude of the PRF coefficient."
    )
    heat_turns_phase: Literal["down", "up"] = Field(
        "down", description="Direction in which heat changes the phase. It differs between vendors."
    )
    heated_margin_mm: float = Field(
        15,
        ge=5,
        le=100,
        description="Tissue within this distance of a prescribed point or the contour is left out "
        "of the background fit.",
    )
    background_degree: PolynomialDegree = 1


class PrfThermometer(ABC):
    """Converts the registered phase, less a baseline and a background, to a temperature rise.

    This is Eq. 10 of the direct-PCA paper. `field_t` and `echo_time_ms` are the scanner's.
    """

    def __init__(self, options: Any, field_t: float, echo_time_ms: float) -> None:
        self.options = options
        cycles_per_c = GAMMA_MHZ_PER_T * field_t * options.ppm_per_c * echo_time_ms / 1000
        self.c_per_rad = 1 / (2 * math.pi * cycles_per_c)
        self._sign = -1 if options.heat_turns_phase == "down" else 1

    @abstractmethod
    def fit_baseline(self, motions: FloatArray, phases: Float32Array) -> BaselineModel:
        """Return the baseline for the learning frames' `motions` and wrapped `phases`.

        They are (frame, mode) and (frame, sample).
        """

    def learn(
        self, frames: Sequence[Frame], estimates: Sequence[Estimate], prescription: Prescription
    ) -> None:
        _check_learnable(frames)
        self._sampler = sampler = PhaseSampler(prescription)
        fields = [estimate.field() for estimate in estimates]
        inputs = zip(frames, fields, estimates, strict=True)
        samples = [
            sampler.sample_image(frame.image, field, estimate.points_px)
            for frame, field, estimate in inputs
        ]
        signals, phases = map(np.array, zip(*samples, strict=True))
        if not np.isfinite(signals).all():
            raise InputError("A learning frame has NaN or infinite pixels; replace them with 0.")
        self._mean_signal = signals.mean(axis=0)
        self._min_signal = MIN_SNR * _estimate_noise(signals[:, sampler.map])
        self._tissue = self._mean_signal > self._min_signal
        unheated = self._find_unheated(prescription)

        self._motion = BaselineMotionBasis(fields, self._tissue[sampler.map], sampler.pixel_mm)
        self._baseline = self.fit_baseline(
            np.array(list(map(self._motion.project_field, fields))), phases
        )
        degree = self.options.background_degree
        self._background = PhaseBackground(
            sampler.positions_px, unheated, self._baseline.residuals, degree
        )
        self._coefficients = self._background.initial_coefficients
        self._noise_map_c = self.c_per_rad * self._background.sd_rad
        self._is_interior = (
            (sampler.positions_px > 0) & (sampler.positions_px + 1 < sampler.shape)
        ).all(axis=1)
        self._smoothed_rad = np.zeros(len(self._tissue), np.float32)  # each sample's rise

    def update(self, frame: Frame, estimate: Estimate) -> TemperatureReading:
        _check_complex(frame)
        sampler, field = self._sampler, estimate.field()
        if not all(np.isfinite(part).all() for part in (frame.image, field, estimate.points_px)):
            return self._build_invalid_reading(frame)
        signal, phase = sampler.sample_image(frame.image, field, estimate.points_px)
        baseline = self._baseline(self._motion.project_field(field))
        phase -= baseline
        coefficients = self._background.fit_coefficients(phase, self._coefficients)
        background = self._background.compute_phase(coefficients)
        phase = self._sign * (phase - background)
        step = wrap_phase(phase - self._smoothed_rad)
        rise_c = (self._smoothed_rad + step) * self.c_per_rad
        has_signal = self._tissue & (signal > self._min_signal)

        # Earlier frames choose the voxel, so that this frame's noise does not inflate it.
        hottest = np.where(
            has_signal[sampler.near], self._smoothed_rad[sampler.near], -np.inf
        ).argmax()
        hottest_c = max(rise_c[0], rise_c[sampler.near][hottest])
        maps: tuple[AnyArray, ...] = (
            baseline + background,
            rise_c,
            self._smoothed_rad,
            self._noise_map_c,
            has_signal & self._is_interior,
        )
        pixels = TemperatureMap(
            estimate,
            frame.image,
            np.ascontiguousarray(field, np.float32),
            self._sign * self.c_per_rad,
            *(values[sampler.map].reshape(sampler.shape) for values in maps),
        )
        if not (reason := self._validate_frame(phase, field)):
            self._coefficients = coefficients
            self._smoothed_rad = np.maximum(
                self._smoothed_rad + (1 - UNWRAP_SMOOTHING) * step * has_signal, 0
            )
        return TemperatureReading(
            frame.acquired_ns,
            float(rise_c[0]),
            float(hottest_c),
            self._estimate_noise_c(float(signal[0])),
            reason or _validate_voxel(has_signal[0], step[0]),
            np.where(self._tissue[sampler.points], rise_c[sampler.points], np.nan),
            partial(self._build_map_c, rise_c),
            pixels,
        )

    def _find_unheated(self, prescription: Prescription) -> BoolArray:
        """Return the mask of map samples in tissue that lies away from all of `prescription`."""
        sampler = self._sampler
        drawn_px = np.vstack(
            [prescription.points_px, *(outline.contour_px for outline in prescription.outlines)]
        )
        distance_mm = compute_nearest_distances_mm(sampler.positions_px, drawn_px, sampler.pixel_mm)
        from_target_mm = compute_nearest_distances_mm(
            sampler.positions_px, drawn_px[:1], sampler.pixel_mm
        )
        unheated = self._tissue & (distance_mm > self.options.heated_margin_mm)
        if prescription.contour_px is not None:
            radius_mm = np.linalg.norm(
                (prescription.contour_px - drawn_px[0]) * sampler.pixel_mm, axis=1
            )
            unheated &= from_target_mm > radius_mm.max()
        unheated[: sampler.map.start] = False
        if unheated.sum() < MIN_UNHEATED_PX:
            raise InputError(
                f"Thermometry needs {MIN_UNHEATED_PX} pixels with an SNR of {MIN_SNR} away "
                f"from the target, and finds {unheated.sum()}. Mark fewer points, or raise the SNR."
            )
        self._fit_check_samples = np.flatnonzero(unheated)[
            from_target_mm[unheated].argsort()[:FIT_CHECK_PX]
        ]
        return unheated

    def _validate_frame(self, phase: Float32Array, field: Float32Array) -> InvalidReason | None:
        if not self._motion.is_in_learned_range(field):
            return "unfamiliar motion"
        residuals = (
            abs(wrap_phase(phase[self._fit_check_samples]))
            / self._background.sd_rad[self._fit_check_samples]
        )
        inlier_count = np.count_nonzero(residuals <= MAX_RESIDUAL_RATIO * NORMAL_MEDIAN)
        return None if 2 * inlier_count > len(residuals) else "poor fit"

    def _estimate_noise_c(self, signal: float) -> float:
        """Return the control voxel's SD in learning, scaled up if its `signal` has since fallen."""
        darkening = max(float(self._mean_signal[0]) / signal, 1) if signal else math.inf
        return self.c_per_rad * float(self._background.sd_rad[0]) * darkening

    def _build_map_c(self, rise_c: Float32Array) -> Float32Array:
        return np.where(self._tissue, rise_c, np.nan)[self._sampler.map].reshape(
            self._sampler.shape
        )

    def _build_invalid_reading(self, frame: Frame) -> TemperatureReading:
        nans = np.full_like(self._smoothed_rad, np.nan)
        points_c, map_c = nans[self._sampler.points], partial(self._build_map_c, nans)
        return TemperatureReading(
            frame.acquired_ns, np.nan, np.nan, np.inf, "not finite", points_c, map_c
        )


def _validate_voxel(has_signal: bool, step_rad: float) -> InvalidReason | None:
    if not has_signal:
        return "weak signal"
    return "phase jump" if abs(step_rad) > MAX_STEP_RAD else None


def _estimate_noise(signals: Float32Array) -> float:
    """Return the median SD of a pixel over time, ignoring air that the scanner has blanked."""
    sd = signals.std(axis=0)
    return float(np.median(sd[sd > 0])) if sd.any() else 0


def _check_complex(frame: Frame) -> None:
    if frame.image.dtype.kind != "c":
        raise InputError(
            "Thermometry needs the phase, and these frames are magnitude only. Give complex "
            "frames, an .npz with `phase`, or DICOM with phase images and the option `phase`."
        )


def _check_learnable(frames: Sequence[Frame]) -> None:
    if len(frames) < MIN_FRAME_COUNT:
        raise InputError(
            f"Thermometry needs {MIN_FRAME_COUNT} learning frames, got {len(frames)}; "
            "learn for longer."
        )
    if (slice_count := len({frame.slice for frame in frames})) > 1:
        raise InputError(
            f"Thermometry works on one slice, got {slice_count}; use only the target's slice."
        )
    _check_complex(frames[0])


class HybridThermometer(PrfThermometer):
    """The default: a damped linear baseline, and a polynomial background for the remainder.

    Hysteresis, the heartbeat and breaths deeper than any in learning change the field smoothly in
    space, so the unheated tissue of the same frame shows them.
    """

    class Options(PrfOptions):
        """The PRF options, and the regularisation of the baseline regression."""

        background_degree: PolynomialDegree = 4
        damping_mm: float = Field(
            0.3, ge=0, le=100, description="Motion modes with a smaller RMS are damped in the fit."
        )

    def fit_baseline(self, motions: FloatArray, phases: Float32Array) -> BaselineModel:
        return RegressionBaseline(motions, phases, self.options.damping_mm)


class LinearModelThermometer(PrfThermometer):
    """The direct-PCA paper's linear model. The paper removes no drift: `background_degree` null."""

    Options = PrfOptions

    def fit_baseline(self, motions: FloatArray, phases: Float32Array) -> BaselineModel:
        return RegressionBaseline(motions, phases)


class MultiBaselineThermometer(PrfThermometer):
    """The baseline is the mean of the learning frames with the most similar motion."""

    class Options(PrfOptions):
        """The PRF options, and the number of baselines that are averaged."""

        baselines: int = Field(5, ge=1, le=100, description="Number of learning frames averaged.")

    def fit_baseline(self, motions: FloatArray, phases: Float32Array) -> BaselineModel:
        return LookupBaseline(motions, phases, self.options.baselines)


class UncorrectedThermometer(PrfThermometer):
    """Frames are registered, but the only baseline is the mean phase in learning."""

    class Options(PrfOptions):
        """The PRF options, with no background fit by default."""

        background_degree: PolynomialDegree = None

    def fit_baseline(self, motions: FloatArray, phases: Float32Array) -> BaselineModel:
        return RegressionBaseline(motions[:, :0], phases)
