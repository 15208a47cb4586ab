"""Score an MLC's actual leaves against the true target, in every millisecond with the beam on."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from hil.metrics.mlc.apertures import ApertureSeries, compute_best_fit_mismatch, compute_mismatch
from hil.metrics.mlc.fluence import FluenceAccumulator
from hil.metrics.mlc.gamma import compute_gamma_pass_rate
from hil.metrics.registry import (
    MODALITY_SCORING,
    CheckSpec,
    Metric,
    ModalityScoring,
    register_metrics,
)
from hil.metrics.timeline import interpolate_target_mm, iter_timeline_chunks
from hil.recording.record import (
    VIEW_QUANTILES,
    ApertureView,
    DeviceTrace,
    Exposure,
    FluenceMaps,
    Record,
)
from hil.recording.result import Metrics
from hil_controllers.mlc.aperture_sequences import OUTWARD_SIGNS, ControlPointSequence
from hil_drivers.core.arrays import FloatArray, IntArray
from hil_drivers.core.clock import MS
from hil_drivers.devices.mlc import MlcLimits
from hil_drivers.geometry.aperture import Aperture
from hil_drivers.geometry.beam import BeamsEyeView
from hil_scenarios.modalities.mlc import SHAPE_STEP_NS, MlcRecord

PIXEL_MM = 0.5
SECTOR_DEG = 30  # an arc's fluence is compared by sector, so that errors cannot cancel
FLOOR_INTERVAL_MS = 10  # the instant fit follows the true target, which is smooth
JAW_CLEARANCE_MM = 10.0  # of the jaws under which the leaves alone limit the instant fit
GRID_MARGIN_MM, MAX_FIELD_MM = 30.0, 200.0


class MlcScoring(ModalityScoring):
    """Derives an MLC's exposure and fluence, and locates its beam by the exposed area."""

    def derive_groups(self, record: Record) -> dict[str, Any]:
        mlc, trace = record.mlc, record.device
        if not (mlc and mlc.limits):  # saved by 0.3 or earlier, with these groups
            return {}
        indices = [np.unique(trace.find_readback_indices(t)) for t, _ in _iter_scored_steps(record)]
        if not indices:
            return {}
        bounds_mm = _compute_grid_bounds_mm(trace.values["jaws_mm"][np.concatenate(indices)])
        accumulator = _ExposureAccumulator(record, mlc, mlc.limits, bounds_mm)
        for time_ns, target_mm in _iter_scored_steps(record):
            accumulator.add_samples(time_ns, target_mm)
        return accumulator.create_groups()

    def sample_beam(
        self, record: Record, time_ns: IntArray, target_mm: FloatArray
    ) -> dict[str, Any]:
        if (exposure := record.exposure) is None:
            return {"focus_mm": target_mm + np.nan}
        index = record.compute_millisecond_indices(time_ns)
        return {
            "focus_mm": target_mm + exposure.centroid_error_mm[index],
            "wrong_mm2": exposure.under_mm2[index] + exposure.over_mm2[index],
            "floor_mm2": exposure.floor_mm2[index],
        }


MODALITY_SCORING["mlc"] = MlcScoring()


@register_metrics(
    Metric("exposure_error_cm2", "cm²", "Under- plus over-exposure, mean", is_study_default=True),
    Metric("exposure_under_cm2", "cm²", "Under-exposure, mean"),
    Metric("exposure_over_cm2", "cm²", "Over-exposure, mean"),
    Metric(
        "exposure_excess_cm2",
        "cm²",
        "Exposure error above an instant fit's, mean",
        CheckSpec("exposure", "limits.exposure_excess_cm2"),
        is_study_default=True,
    ),
    Metric(
        "gamma_pass_rate",
        "fraction",
        "Fluence within 2 % and 2 mm",
        CheckSpec("gamma", "limits.gamma_pass_rate"),
        higher_is_better=True,
        is_study_default=True,
    ),
    Metric("error_along_mm_rms", "mm", "Centroid error along the leaves, RMS"),
    Metric("error_across_mm_rms", "mm", "Centroid error across the leaves, RMS"),
    Metric("delivered_mu", "MU", "MU delivered", is_study_default=True),
    Metric("delivery_time_s", "s", "Time to deliver them", is_study_default=True),
    # A HIFU's thermal dose is reported under this name too.
    Metric(
        "delivered_share",
        "fraction",
        "Prescription delivered",
        CheckSpec("delivery", 1, is_optional=True),
        higher_is_better=True,
    ),
    modality="mlc",
)
def compute_mlc_metrics(record: Record) -> Metrics:
    """Return the MU that the MLC in `record` delivered, and its exposure errors."""
    mlc, delivered_mu = record.mlc, float(record.device.values["delivered_mu"][-1])
    assert mlc
    metrics = {"delivered_mu": delivered_mu}
    if np.isfinite(mlc.prescribed_mu):
        metrics["delivered_share"] = delivered_mu / mlc.prescribed_mu
    if mlc.is_finished or np.isinf(mlc.prescribed_mu):
        metrics["delivery_time_s"] = record.treatment_ms / 1000
    if (exposure := record.exposure) is None:
        return metrics
    areas_mm2 = exposure.under_mm2, exposure.over_mm2, exposure.floor_mm2
    under, over, floor = (float(np.nanmean(area_mm2, dtype=float)) / 100 for area_mm2 in areas_mm2)
    metrics |= {
        "exposure_error_cm2": under + over,
        "exposure_under_cm2": under,
        "exposure_over_cm2": over,
        "exposure_excess_cm2": max(under + over - floor, 0),
    }
    if metrics.get("delivered_share", 1) >= 1:  # the maps hold only the MU that were delivered
        metrics["gamma_pass_rate"] = exposure.gamma_pass_rate
    if np.isfinite(exposure.centroid_error_mm_rms).all():
        along_mm, across_mm = exposure.centroid_error_mm_rms.tolist()
        metrics |= {"error_along_mm_rms": along_mm, "error_across_mm_rms": across_mm}
    return metrics


def interpolate_leaves(
    trace: DeviceTrace, boundaries_mm: FloatArray, time_ns: IntArray
) -> ApertureSeries:
    """Return the leaves, with `boundaries_mm`, and the jaws that `trace` gives for `time_ns`."""
    jaws_mm = trace.values["jaws_mm"][trace.find_readback_indices(time_ns)]
    return ApertureSeries(boundaries_mm, trace.interpolate_field("leaves_mm", time_ns), jaws_mm)


class _ExposureAccumulator:
    """The controller's home position is at the isocentre."""

    def __init__(
        self, record: Record, mlc: MlcRecord, limits: MlcLimits, bounds_mm: FloatArray
    ) -> None:
        self._record, self._limits, self._trace = record, limits, record.device
        self._reference: Any = ControlPointSequence(mlc.beam, limits) if mlc.beam else mlc.reference
        self._beam = mlc.beam
        self._areas_mm2 = np.full((3, record.treatment_ms), np.nan, np.float32)
        self._centroid_error_mm = np.full((record.treatment_ms, 3), np.nan, np.float32)
        self._squares_mm2, self._sample_count = np.zeros(2), 0
        self._sectors: dict[int, list[FluenceAccumulator]] = defaultdict(
            lambda: [FluenceAccumulator(bounds_mm, PIXEL_MM) for _ in range(2)]
        )

    def add_samples(self, time_ns: IntArray, target_mm: FloatArray) -> None:
        """Score `time_ns`, which lie in one `SHAPE_STEP_NS`, with the target at `target_mm`."""
        index = self._record.compute_millisecond_indices(time_ns)
        start_mu, mu, end_mu = (
            self._trace.interpolate_field("delivered_mu", time_ns + i * MS // 2) for i in (-1, 0, 1)
        )
        reference, view = self._get_reference(time_ns, mu), self._get_view(mu)
        shifts_mm = view.project_points(target_mm - self._record.home_mm)
        actual = interpolate_leaves(self._trace, self._limits.boundaries_mm, time_ns)
        under_mm2, over_mm2, error_mm = compute_mismatch(actual, reference, shifts_mm)
        floor_mm2 = _compute_floor_mm2(self._limits, actual.jaws_mm, reference, shifts_mm)
        self._areas_mm2[:, index] = under_mm2, over_mm2, floor_mm2
        self._centroid_error_mm[index] = (error_mm[:, None] @ view.axes[..., :2, :])[:, 0]
        self._squares_mm2 += np.nansum(error_mm**2, axis=0)
        self._sample_count += int(np.isfinite(error_mm[:, 0]).sum())
        planned, delivered = self._sectors[int(np.mean(view.gantry_deg) // SECTOR_DEG)]
        planned.add_apertures(reference, end_mu - start_mu)
        delivered.add_apertures(actual, end_mu - start_mu, shifts_mm)

    def create_groups(self) -> dict[str, Any]:
        pairs, readback_ns = list(self._sectors.values()), self._trace.time_ns
        maps_mu = np.array([[fluence.compute_map_mu() for fluence in pair] for pair in pairs])
        under_mm2, over_mm2, floor_mm2 = self._areas_mm2
        error_mm2, quantiles = under_mm2 + over_mm2, list(VIEW_QUANTILES.values())
        levels_mm2 = np.quantile(error_mm2[np.isfinite(error_mm2)], quantiles, method="lower")
        chunks_ns = np.array_split(readback_ns, len(readback_ns) // 10_000 + 1)
        exposure = Exposure(
            under_mm2,
            over_mm2,
            floor_mm2,
            self._centroid_error_mm,
            np.sqrt(self._squares_mm2 / (self._sample_count or np.nan)),
            np.concatenate([self._project_target_mm(time_ns) for time_ns in chunks_ns], dtype="f4"),
            _compute_pooled_gamma(maps_mu),
            [self._create_view(int(np.argmax(error_mm2 == level))) for level in levels_mm2],
        )
        fluence = FluenceMaps(pairs[0][0].bounds_mm, *maps_mu.sum(axis=0))
        return {"exposure": exposure, "fluence": fluence}

    def _get_view(self, mu: FloatArray) -> BeamsEyeView:
        return self._reference.get_view(mu) if self._beam else self._reference.view

    def _get_reference(self, time_ns: IntArray, mu: FloatArray) -> Aperture | ApertureSeries:
        """Return what should be exposed of a stationary target at `time_ns`, after `mu`."""
        if beam := self._beam:
            arrays = self._reference.interpolate_arrays(mu, beam.leaves_mm, beam.jaws_mm)
            return ApertureSeries(beam.boundaries_mm, *arrays)
        first_step = self._record.treatment_ns[0] // SHAPE_STEP_NS
        return self._reference.get_aperture(int(time_ns[0]) // SHAPE_STEP_NS - first_step)

    def _project_target_mm(self, time_ns: IntArray) -> FloatArray:
        view = self._get_view(self._trace.interpolate_field("delivered_mu", time_ns))
        return view.project_points(
            interpolate_target_mm(self._record, time_ns) - self._record.home_mm
        )

    def _create_view(self, millisecond: int) -> ApertureView:
        time_ns = np.array([self._record.treatment_ns[0] + millisecond * MS + MS // 2])
        reference = self._get_reference(
            time_ns, self._trace.interpolate_field("delivered_mu", time_ns)
        )
        if isinstance(reference, ApertureSeries):
            boundaries_mm, leaves_mm, jaws_mm = reference
            reference = Aperture.from_leaves(boundaries_mm, leaves_mm[0], jaws_mm[0])
        moved = reference.translate_by(target_mm := self._project_target_mm(time_ns)[0])
        return ApertureView(int(time_ns[0]), target_mm, moved.edges_mm, moved.spans_mm)


def _iter_scored_steps(record: Record) -> Iterator[tuple[IntArray, FloatArray]]:
    """Yield each `SHAPE_STEP_NS`'s times with the beam on and the target known, and the target."""
    for chunk in iter_timeline_chunks(record):
        if (scored := np.flatnonzero(chunk.beam_on & np.isfinite(chunk.target_mm[:, 0]))).size:
            steps = chunk.time_ns[scored] // SHAPE_STEP_NS
            for indices in np.split(scored, np.flatnonzero(np.diff(steps)) + 1):
                yield chunk.time_ns[indices], chunk.target_mm[indices]


def _compute_grid_bounds_mm(jaws_mm: FloatArray) -> FloatArray:
    widest_mm = np.column_stack([jaws_mm[:, :, 0].min(axis=0), jaws_mm[:, :, 1].max(axis=0)])
    return np.clip(widest_mm, -MAX_FIELD_MM, MAX_FIELD_MM) + GRID_MARGIN_MM * OUTWARD_SIGNS


def _compute_floor_mm2(
    limits: MlcLimits,
    jaws_mm: FloatArray,
    reference: Aperture | ApertureSeries,
    shifts_mm: FloatArray,
) -> FloatArray:
    """Return the error of the better instant fit: under the actual jaws, or under clear ones."""
    count = len(shifts_mm)
    subset = slice(min(FLOOR_INTERVAL_MS, count) // 2, None, FLOOR_INTERVAL_MS)
    if isinstance(reference, ApertureSeries):
        reference = ApertureSeries(
            reference.boundaries_mm, reference.leaves_mm[subset], reference.jaws_mm[subset]
        )
    bounds_mm = reference.jaws_mm if isinstance(reference, ApertureSeries) else reference.bounds_mm
    clear_mm = bounds_mm + shifts_mm[subset, :, None] + JAW_CLEARANCE_MM * OUTWARD_SIGNS
    fits = (
        compute_best_fit_mismatch(limits, j, reference, shifts_mm[subset])
        for j in (jaws_mm[subset], clear_mm)
    )
    min_mm2 = np.min([fit.under_mm2 + fit.over_mm2 for fit in fits], axis=0)
    return np.interp(np.arange(count), np.arange(count)[subset], min_mm2)


def _compute_pooled_gamma(maps_mu: FloatArray) -> float:
    """Return the sectors' mean pass rate, weighted by their planned fluence."""
    pairs = [pair for pair in maps_mu if pair[0].any()]
    rates = [compute_gamma_pass_rate(planned, delivered, PIXEL_MM) for planned, delivered in pairs]
    return float(np.average(rates, weights=[pair[0].sum() for pair in pairs])) if pairs else 0.0
