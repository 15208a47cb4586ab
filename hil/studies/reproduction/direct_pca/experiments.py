"""The measurements for Figs. 1-6 of the direct-PCA paper."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from time import perf_counter

import numpy as np

from hil.studies.reproduction.direct_pca.subjects import (
    DirectPcaSubject,
    ThermometryData,
    count_blocks,
)
from hil.tools.track import iter_estimates
from hil_controllers.estimation.direct_pca import DirectPcaEstimator
from hil_controllers.estimation.images import build_pixel_grid
from hil_controllers.estimation.interface import Estimator
from hil_controllers.estimation.motion_modes import (
    ModeLabel,
    compute_principal_modes,
    get_frame_times_s,
    label_modes,
)
from hil_controllers.estimation.paper_methods import (
    FlowEstimator,
    HornSchunckEstimator,
    PaperDirectPcaEstimator,
    PcaMinimisationEstimator,
)
from hil_controllers.thermometry.thermometers import (
    HybridThermometer,
    LinearModelThermometer,
    UncorrectedThermometer,
)
from hil_drivers.core.arrays import AnyArray, BoolArray, FloatArray
from hil_drivers.devices.scanner import Frame
from hil_simulators.mr.scanner import apply_signal_loss

MODE_COUNTS, LEVEL_COUNTS = range(1, 9), range(1, 5)
SCORED_FRAME_STRIDE = 5
HEATED_HALF_WIDTH_MM = 15

FLOW, MINIMISATION, DIRECT = "Horn-Schunck", "minimisation", "direct, one pass"
CONVERGED, DEFAULT = "direct, converged", "hil's default"
ESTIMATOR_FACTORIES: dict[str, Callable[[], Estimator]] = {
    FLOW: lambda: HornSchunckEstimator(HornSchunckEstimator.Options()),
    MINIMISATION: lambda: PcaMinimisationEstimator(PcaMinimisationEstimator.Options()),
    DIRECT: lambda: PaperDirectPcaEstimator(PaperDirectPcaEstimator.Options()),
    CONVERGED: lambda: PaperDirectPcaEstimator(PaperDirectPcaEstimator.Options(converge=True)),
    DEFAULT: lambda: DirectPcaEstimator(DirectPcaEstimator.Options()),
}


@dataclass(frozen=True, eq=False)
class MethodComparison:
    """One subject's modes, and each method's mean endpoint error in each scored frame."""

    mode_count: int  # selected by the spectral rule
    mode_labels: list[ModeLabel]  # of the first eight modes
    svd_s: float  # compute time of the SVD
    frame_times_s: FloatArray
    agreement_mm: dict[str, FloatArray]  # against offline Horn-Schunck flow: the paper's measure
    accuracy_mm: dict[str, FloatArray]  # against the true flow; empty for a recording
    heating_mm: dict[str, FloatArray]  # with signal loss, against the same method without it


@dataclass(frozen=True, eq=False)
class ModeLevelSweep:
    """One subject's data for Figs. 2 and 4, for the minimisation and the direct method."""

    frame_times_s: FloatArray  # of the scored frames, from the start of learning
    agreement_mm: dict[str, FloatArray]  # (level count, mode count, frame)
    compute_ms: dict[str, list[FloatArray]]  # per mode count, at the method's default level count


def compare_methods(subject: DirectPcaSubject) -> MethodComparison:
    """Run every method on `subject` with and without signal loss, and measure endpoint errors."""
    training_set, organ_mask = subject.training_set, subject.organ_mask
    frames = subject.frames[subject.learning_frame_count :]
    scored_frames, heated_mask = frames[::SCORED_FRAME_STRIDE], _build_heated_mask(subject)
    heated_frames, union_mask = _add_signal_loss(subject, frames), organ_mask | heated_mask
    agreement_mm, accuracy_mm, heating_mm = {}, {}, {}
    true_flows = subject.compute_true_flow and list(map(subject.compute_true_flow, scored_frames))
    for method, build_estimator in ESTIMATOR_FACTORIES.items():
        flows, _ = _estimate_flows(build_estimator(), subject, frames, union_mask)
        organ_flows = flows[..., organ_mask[union_mask]]
        if method == FLOW:
            offline_flows = organ_flows
        else:
            agreement_mm[method] = _compute_endpoint_error_mm(subject, organ_flows, offline_flows)
        if true_flows:
            accuracy_mm[method] = _compute_endpoint_error_mm(
                subject, organ_flows, np.array(true_flows)
            )
        if method != CONVERGED:
            heated_flows, _ = _estimate_flows(
                build_estimator(), subject, heated_frames, heated_mask
            )
            heating_mm[method] = _compute_endpoint_error_mm(
                subject, heated_flows, flows[..., heated_mask[union_mask]]
            )

    start_s = perf_counter()
    modes = compute_principal_modes(training_set.flows, max(MODE_COUNTS), training_set.roi)
    svd_s = perf_counter() - start_s
    labels = label_modes(modes.coefficients, get_frame_times_s(training_set.frames))
    mode_count = len(training_set.compute_basis(None))
    return MethodComparison(
        mode_count,
        labels,
        svd_s,
        get_frame_times_s(scored_frames),
        agreement_mm,
        accuracy_mm,
        heating_mm,
    )


def sweep_modes_and_levels(
    subject: DirectPcaSubject, advance_progress: Callable[[], None]
) -> ModeLevelSweep:
    """Run the minimisation and the direct method on `subject` with every mode and level count.

    `advance_progress` is called after each level count of each method.
    """
    frames, organ_mask = subject.frames, subject.organ_mask
    offline_flows, _ = _estimate_flows(ESTIMATOR_FACTORIES[FLOW](), subject, frames, organ_mask)
    agreement_mm: dict[str, FloatArray] = {}
    compute_ms: dict[str, list[FloatArray]] = {}
    for method, cls in (
        (MINIMISATION, PcaMinimisationEstimator),
        (DIRECT, PaperDirectPcaEstimator),
    ):
        shape = len(LEVEL_COUNTS), len(MODE_COUNTS), len(offline_flows)
        agreement_mm[method], compute_ms[method] = np.empty(shape), []
        for row, level_count in enumerate(LEVEL_COUNTS):
            for column, mode_count in enumerate(MODE_COUNTS):
                estimator = cls(cls.Options(levels=level_count, modes=mode_count))
                flows, elapsed_ms = _estimate_flows(estimator, subject, frames, organ_mask)
                agreement_mm[method][row, column] = _compute_endpoint_error_mm(
                    subject, flows, offline_flows
                )
                if level_count == cls.Options().levels:
                    compute_ms[method].append(elapsed_ms)
            advance_progress()
    return ModeLevelSweep(
        get_frame_times_s(frames[::SCORED_FRAME_STRIDE]), agreement_mm, compute_ms
    )


def train_estimator(estimator: Estimator, subject: DirectPcaSubject) -> Estimator:
    """Train `estimator` on the training set of `subject`, and return it."""
    if isinstance(estimator, FlowEstimator):
        estimator.initialise_model(subject.training_set)
    else:
        estimator.learn(subject.training_set.frames, subject.training_set.prescription)
    return estimator


def _estimate_flows(
    estimator: Estimator, subject: DirectPcaSubject, frames: Sequence[Frame], mask: BoolArray
) -> tuple[AnyArray, FloatArray]:
    """Return the (frame, 2, pixel) flows in `mask` and the compute times in ms of scored frames."""
    train_estimator(estimator, subject)
    if isinstance(
        estimator, HornSchunckEstimator | PaperDirectPcaEstimator
    ):  # stateless, so frames can be skipped
        results = iter_estimates(estimator, frames[::SCORED_FRAME_STRIDE])
    else:
        results = islice(iter_estimates(estimator, frames), None, None, SCORED_FRAME_STRIDE)
    flows, compute_ms = zip(*((e.field()[:, mask], ms) for e, ms in results), strict=True)
    return np.array(flows), np.array(compute_ms)


def _compute_endpoint_error_mm(
    subject: DirectPcaSubject, flows: AnyArray, reference_flows: AnyArray
) -> FloatArray:
    """Return each frame's mean distance of `flows` from `reference_flows` (the paper's Eq. 9)."""
    pixel_mm = np.array(subject.frames[0].geometry.pixel_mm)[:, None]
    return np.linalg.norm((flows - reference_flows) * pixel_mm, axis=1).mean(axis=1)


def _build_heated_mask(subject: DirectPcaSubject) -> BoolArray:
    """Return the square within `HEATED_HALF_WIDTH_MM` of the prescribed point of `subject`."""
    prescription, shape = subject.training_set.prescription, subject.organ_mask.shape
    offsets_px = build_pixel_grid(shape) - prescription.points_px[0]
    offsets_mm = offsets_px * prescription.frame.geometry.pixel_mm
    return (np.abs(offsets_mm) <= HEATED_HALF_WIDTH_MM).all(axis=1).reshape(shape)


def _add_signal_loss(subject: DirectPcaSubject, frames: Sequence[Frame]) -> list[Frame]:
    """Return `frames` with the paper's signal loss centred on the tracked prescribed point."""
    tracker = train_estimator(ESTIMATOR_FACTORIES[DEFAULT](), subject)
    return [
        replace(f, image=apply_signal_loss(f.image, estimate.points_px[0], f.geometry.pixel_mm))
        for f, (estimate, _) in zip(frames, iter_estimates(tracker, frames), strict=True)
    ]


UNCORRECTED = "uncorrected"
PUBLISHED_OPTIONS = LinearModelThermometer.Options(background_degree=None)
THERMOMETRY_METHODS = {  # estimator, thermometer class, thermometer options
    UNCORRECTED: (DIRECT, UncorrectedThermometer, UncorrectedThermometer.Options()),
    MINIMISATION: (MINIMISATION, LinearModelThermometer, PUBLISHED_OPTIONS),
    DIRECT: (DIRECT, LinearModelThermometer, PUBLISHED_OPTIONS),
    DEFAULT: (DEFAULT, HybridThermometer, HybridThermometer.Options()),
}


@dataclass(frozen=True, eq=False)
class TemperatureStability:
    """The temporal SD of temperature after learning, for one subject and one method."""

    sd_map_c: FloatArray
    sd_p75_c: float  # the 75th percentile of `sd_map_c` over the liver
    block_sd_p75_c: list[float]  # the same within each block of time


def measure_stabilities(subject: DirectPcaSubject) -> dict[str, TemperatureStability]:
    """Return the stability of each thermometry method on `subject`; empty if it has no phase."""
    data = subject.thermometry
    return {m: _measure_stability(subject, data, m) for m in THERMOMETRY_METHODS} if data else {}


def collect_sd_samples(cohort: list[dict[str, TemperatureStability]]) -> dict[str, FloatArray]:
    """Return each method's `sd_p75_c` per subject, or per block in a `cohort` of one."""
    if len(cohort) > 1:
        return {m: np.array([subject[m].sd_p75_c for subject in cohort]) for m in cohort[0]}
    return {m: np.array(stability.block_sd_p75_c) for m, stability in cohort[0].items()}


def _measure_stability(
    subject: DirectPcaSubject, data: ThermometryData, method: str
) -> TemperatureStability:
    estimator_name, thermometer_class, options = THERMOMETRY_METHODS[method]
    estimator = train_estimator(ESTIMATOR_FACTORIES[estimator_name](), subject)
    estimates = [estimate for estimate, _ in iter_estimates(estimator, subject.frames)]
    thermometer = thermometer_class(options, data.field_t, data.echo_time_ms)
    start = subject.learning_frame_count
    thermometer.learn(data.frames[:start], estimates[:start], subject.training_set.prescription)
    measurements = map(thermometer.update, data.frames[start:], estimates[start:], strict=True)
    maps_c = np.array([measurement.build_map_c() for measurement in measurements])
    liver_c = maps_c[:, data.liver_mask & np.isfinite(maps_c[0])]
    blocks = np.array_split(liver_c, count_blocks(get_frame_times_s(subject.frames[start:])))
    return TemperatureStability(
        maps_c.std(axis=0), _compute_sd_p75_c(liver_c), list(map(_compute_sd_p75_c, blocks))
    )


def _compute_sd_p75_c(time_series_c: FloatArray) -> float:
    """Return the 75th percentile over pixels of the SD of (frame, pixel) `time_series_c`."""
    return float(np.percentile(time_series_c.std(axis=0), 75))
