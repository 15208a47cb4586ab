"""The lag of an MLC's exposed area behind the target, measured on any motion."""

import numpy as np

from hil.metrics.latency_test import LatencyTest
from hil.metrics.registry import Metric, register_metrics
from hil.metrics.timeline import interpolate_target_mm, sample_timeline
from hil.recording.record import Record
from hil.recording.result import Metrics
from hil_drivers.core.arrays import FloatArray, IntArray
from hil_drivers.core.clock import MS

MIN_STEP_MS = 7  # coprime with the usual frame periods and control cycles
MIN_SAMPLES, MAX_SAMPLES = 200, 20_000
SLOPE_HALF_STEP_NS = 50 * MS
MAX_ITERATIONS, TOLERANCE_MS = 20, 0.05
MIN_GAIN = MIN_EXPLAINED_VARIANCE = 0.5  # below either, the beam does not follow the target


@register_metrics(
    Metric("aperture_lag_ms", "ms", "Lag of the exposed area behind the target"), modality="mlc"
)
def compute_aperture_lag(record: Record) -> Metrics:
    """Return the time shift that best aligns the exposed area in `record` with the target.

    It is fitted head to foot while the beam is on, together with a gain and an offset. It is left
    out if the beam does not follow the target, and in a latency test, which has its own lag.
    """
    if LatencyTest.from_record(record):
        return {}
    start_ns, end_ns = record.treatment_ns
    step_ms = MIN_STEP_MS + 10 * (record.treatment_ms // (10 * MAX_SAMPLES))
    timeline = sample_timeline(record, np.arange(start_ns + MS // 2, end_ns, step_ms * MS))
    is_scored = timeline.beam_on & np.isfinite(timeline.focus_mm[:, 2])
    lag_ms = _fit_lag_ms(record, timeline.time_ns[is_scored], timeline.focus_mm[is_scored, 2])
    return {} if lag_ms is None else {"aperture_lag_ms": lag_ms}


def _fit_lag_ms(record: Record, time_ns: IntArray, beam_mm: FloatArray) -> float | None:
    """Fit `beam_mm` = gain × target(`time_ns` − lag) + offset by Gauss-Newton iteration."""
    lag_ms = 0.0
    for _ in range(MAX_ITERATIONS):
        before_mm, target_mm, after_mm = (
            interpolate_target_mm(record, time_ns - round(lag_ms * MS) + shift_ns)[:, 2]
            for shift_ns in (-SLOPE_HALF_STEP_NS, 0, SLOPE_HALF_STEP_NS)
        )
        speed_mm_per_ms = (after_mm - before_mm) / (2 * SLOPE_HALF_STEP_NS / MS)
        columns = np.column_stack([target_mm, speed_mm_per_ms, beam_mm])
        if len(columns := columns[np.isfinite(columns).all(axis=1)]) < MIN_SAMPLES:
            return None
        columns -= columns.mean(axis=0)
        (gain, slope_ms), residual, rank, _ = np.linalg.lstsq(columns[:, :2], columns[:, 2])
        if rank < 2:
            return None
        lag_ms -= (change_ms := float(slope_ms / max(gain, MIN_GAIN)))
        if abs(change_ms) < TOLERANCE_MS:
            is_explained = residual[0] < (1 - MIN_EXPLAINED_VARIANCE) * np.sum(columns[:, 2] ** 2)
            return lag_ms if gain >= MIN_GAIN and is_explained else None
    return None
