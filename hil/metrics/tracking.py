"""Metrics of the beam against the target, of forecast volumes, and of a motion stage."""

from functools import partial

import numpy as np

from hil.metrics.registry import CheckSpec, Metric, register_metrics
from hil.metrics.statistics import compute_percentiles, compute_rms
from hil.metrics.timeline import Timeline, collect_from_chunks, iter_timeline_chunks
from hil.recording.record import Record
from hil.recording.result import Metrics
from hil_controllers.beam_hold import BeamHoldReason
from hil_drivers.core.arrays import FloatArray
from hil_scenarios.config.limits import Feature

GROSS_ERROR_MM = 3.0
MIN_STAGE_COVERAGE = 0.99
HOLD_METRICS = {
    reason: Metric(f"held_{reason.name.lower()}_s", "s", f"Beam held: {reason.display_name}")
    for reason in BeamHoldReason
    if reason not in (BeamHoldReason.NONE, BeamHoldReason.LEARNING, BeamHoldReason.STOPPED)
}


@register_metrics(
    Metric(
        "stage_deviation_mm_rms",
        "mm",
        "Stage readback from its command, RMS",
        CheckSpec("stage", "limits.stage_mm_rms", is_optional=True),
    ),
    Metric(
        "stage_reported_share",
        "fraction",
        "Time with the stage's position known",
        CheckSpec("stage_coverage", MIN_STAGE_COVERAGE, is_optional=True),
        higher_is_better=True,
    ),
)
def compute_stage_metrics(record: Record) -> Metrics:
    """Return how well the stage in `record` followed. A stalled one would flatter the tracking."""
    start_ns, end_ns = record.treatment_ns
    in_treatment = (record.target_ns >= start_ns) & (record.target_ns < end_ns)
    if record.commanded_mm is None or not in_treatment.any():
        return {}
    deviations_mm = np.linalg.norm(record.target_mm - record.commanded_mm, axis=1)[in_treatment]
    known = np.isfinite(deviations_mm)
    metrics = {"stage_deviation_mm_rms": compute_rms(deviations_mm[known])} if known.any() else {}
    return metrics | {"stage_reported_share": float(known.mean())}


@register_metrics(
    Metric(
        "error_mm_rms",
        "mm",
        "Error while the beam is on, RMS",
        CheckSpec("error", "limits.error_mm_rms"),
        is_study_default=True,
    ),
    Metric("error_mm_p95", "mm", "Error, 95th percentile", is_study_default=True),
    Metric(
        "through_plane_mm_rms",
        "mm",
        "Through-plane error, RMS",
        CheckSpec("through_plane", "limits.through_plane_mm_rms"),
    ),
    Metric(
        "error_over_3mm_share",
        "fraction",
        "Beam-on time with an error over 3 mm",
        CheckSpec("gross_error", "limits.error_over_3mm_share"),
    ),
    Metric("error_mm_max", "mm", "Error, maximum", CheckSpec("worst_error", "limits.error_mm_max")),
    Metric(
        "duty_cycle",
        "fraction",
        "Duty cycle",
        CheckSpec("duty_cycle", "limits.duty_cycle"),
        higher_is_better=True,
    ),
    Metric(
        "scored_share",
        "fraction",
        "Beam-on time with a reference",
        CheckSpec("reference_coverage", "limits.reference_coverage", is_optional=True),
        higher_is_better=True,
    ),
    *HOLD_METRICS.values(),
)
def compute_beam_metrics(record: Record) -> Metrics:
    """Return the duty cycle in `record`, its beam holds, and the error while the beam was on."""
    if not record.treatment_ms:
        return {}
    held_ms, on_ms = np.zeros(len(BeamHoldReason), int), 0
    errors_mm, through_plane_mm2 = [], 0.0
    for chunk in iter_timeline_chunks(record):
        held_ms += np.bincount(chunk.hold, minlength=len(BeamHoldReason))
        on_ms += int(chunk.beam_on.sum())
        errors_mm.append(
            _compute_distances_mm(record, vectors_mm := _select_error_vectors_mm(chunk))
        )
        through_plane_mm2 += np.sum((vectors_mm @ record.geometry.normal) ** 2)
    metrics = {"duty_cycle": on_ms / record.treatment_ms}
    metrics |= {metric.name: int(held_ms[reason]) / 1000 for reason, metric in HOLD_METRICS.items()}
    if not (error_mm := np.concatenate(errors_mm)).size:
        return metrics
    metrics |= {
        "error_mm_rms": compute_rms(error_mm),
        **compute_percentiles("error_mm", error_mm, 95),
    }
    metrics["error_over_3mm_share"] = float(np.mean(error_mm > GROSS_ERROR_MM))
    if Feature.PHANTOM in record.features:
        return metrics | {"through_plane_mm_rms": float(np.sqrt(through_plane_mm2 / len(error_mm)))}
    return metrics | {"scored_share": len(error_mm) / on_ms}


@register_metrics(
    Metric("reference_gap_frames", "", "Treatment frames that the reference lacks"),
    Metric("gap_agreement_mm_rms", "mm", "Focus from the estimates in those gaps, RMS"),
    Metric("gap_agreement_over_3mm_share", "fraction", "Time in those gaps with more than 3 mm"),
)
def compute_gap_metrics(record: Record) -> Metrics:
    """Return the reference's gaps in `record`, and the focus against the estimates in them."""
    if Feature.REFERENCE not in record.features:
        return {}
    start_ns, end_ns = record.treatment_ns
    in_treatment = (record.target_ns >= start_ns) & (record.target_ns <= end_ns)
    metrics: Metrics = {
        "reference_gap_frames": int(np.isnan(record.target_mm[in_treatment, 0]).sum())
    }
    acquired_ns, estimates_mm = get_estimates(record)
    select = partial(_compute_gap_distances_mm, acquired_ns, estimates_mm)
    if acquired_ns.size and (distances_mm := collect_from_chunks(record, select)).size:
        metrics["gap_agreement_mm_rms"] = compute_rms(distances_mm)
        metrics["gap_agreement_over_3mm_share"] = float(np.mean(distances_mm > GROSS_ERROR_MM))
    return metrics


@register_metrics(
    Metric(
        "beam_left_on",
        "",
        "Beam not confirmed off after the run",
        CheckSpec("beam_off", 0, is_optional=True),
    )
)
def detect_beam_left_on(record: Record) -> Metrics:
    """Return `beam_left_on` only if the device's last readback in `record` has the beam on."""
    return {"beam_left_on": 1} if record.device.beam_on[-1] else {}


@register_metrics(Metric("slice_tilt_deg", "°", "Tilt of the phantom's slice"))
def get_tilt_metric(record: Record) -> Metrics:
    """Return the slice's tilt from the resolved scenario of `record`, if it is on the phantom."""
    tilt_deg = (
        Feature.PHANTOM in record.features and record.scenario["scanner"]["plane"]["tilt_deg"]
    )
    return {"slice_tilt_deg": tilt_deg} if isinstance(tilt_deg, float) else {}


@register_metrics(
    Metric(
        "dice_3d",
        "",
        "Dice of the forecast volume, mean",
        CheckSpec("dice_3d", "limits.dice_3d"),
        higher_is_better=True,
        is_study_default=True,
    ),
    Metric("dice_3d_p5", "", "Dice of the forecast volume, 5th percentile", higher_is_better=True),
    Metric(
        "centroid_mm_mean",
        "mm",
        "Centroid error of the forecast, mean",
        CheckSpec("centroid", "limits.centroid_mm_mean"),
        is_study_default=True,
    ),
    Metric("centroid_mm_p95", "mm", "Centroid error of the forecast, 95th percentile"),
    Metric("centroid_mm_max", "mm", "Centroid error of the forecast, maximum"),
)
def compute_volume_metrics(record: Record) -> Metrics:
    """Return the overlap and the centroid error of the volume forecasts in `record`."""
    _, dice, centroid_mm = record.forecasts.T
    if not dice.size:
        return {}
    return {
        "dice_3d": float(dice.mean()),
        "dice_3d_p5": float(np.percentile(dice, 5)),
        "centroid_mm_mean": float(centroid_mm.mean()),
        **compute_percentiles("centroid_mm", centroid_mm, 95),
    }


def compute_errors_mm(record: Record) -> FloatArray:
    """Return the error in each millisecond of `record` with the beam on and the target known."""
    return collect_from_chunks(
        record, lambda c: _compute_distances_mm(record, _select_error_vectors_mm(c))
    )


def get_estimates(record: Record) -> tuple[FloatArray, FloatArray]:
    """Return the treatment's k-space centres in `record` with an estimate, and those positions."""
    positions_mm = np.column_stack([record.get_frame_column(f"{axis}_mm") for axis in "xyz"])
    known = np.isfinite(positions_mm).all(axis=1)
    return record.get_frame_column("acquired_ns")[known], positions_mm[known]


def _select_error_vectors_mm(chunk: Timeline) -> FloatArray:
    vectors_mm = chunk.focus_mm - chunk.target_mm
    return vectors_mm[chunk.beam_on & np.isfinite(vectors_mm[:, 0])]


def _compute_distances_mm(record: Record, vectors_mm: FloatArray) -> FloatArray:
    """A reference track on one plane does not give the position along the slice normal."""
    if not {Feature.PHANTOM, Feature.REFERENCE_3D} & record.features:
        vectors_mm = vectors_mm @ (np.eye(3) - np.outer(*[record.geometry.normal] * 2))
    return np.linalg.norm(vectors_mm, axis=1)


def _compute_gap_distances_mm(
    acquired_ns: FloatArray, estimates_mm: FloatArray, chunk: Timeline
) -> FloatArray:
    in_gap = chunk.beam_on & np.isnan(chunk.target_mm[:, 0]) & np.isfinite(chunk.focus_mm[:, 0])
    axes = [np.interp(chunk.time_ns[in_gap], acquired_ns, axis) for axis in estimates_mm.T]
    return np.linalg.norm(chunk.focus_mm[in_gap] - np.column_stack(axes), axis=1)
