"""Feed a trace to a predictor sample by sample, and score the forecasts against later samples."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from hil.metrics.statistics import compute_rms
from hil_controllers.estimation.interface import Estimate
from hil_controllers.prediction.interface import Predictor
from hil_drivers.core.arrays import BoolArray, FloatArray
from hil_drivers.core.clock import SECOND, ms_to_ns
from hil_drivers.core.errors import InputError
from hil_scenarios.config.components import REAL_PREDICTORS

MAX_GAP_STEPS = 2.5  # a longer gap, in median sampling intervals, is a dropout: not interpolated
CHUNK_SAMPLE_COUNT = 2000  # samples between progress reports


@dataclass(frozen=True, eq=False)
class ForecastSeries:
    """The forecast made at each sample of a trace, for one horizon later."""

    positions_mm: FloatArray  # (sample, 3)
    uncertainty_mm: FloatArray

    def compute_metrics(self, future_mm: FloatArray) -> dict[str, float]:
        """Return error statistics against the (sample, 3) `future_mm`, omitting its NaN rows."""
        is_scored = ~np.isnan(future_mm[:, 0])
        error_mm = self.compute_error_mm(future_mm)[is_scored]
        uncertainty_mm = self.uncertainty_mm[is_scored]
        if not np.isfinite(error_mm).all():
            raise InputError("The predictor returned a position that is not a finite number.")
        calibration = {
            "uncertainty_mm_rms": compute_rms(uncertainty_mm),
            "within_twice_uncertainty_share": float(np.mean(error_mm <= 2 * uncertainty_mm)),
        }
        return {
            "error_mm_rms": compute_rms(error_mm),
            "error_mm_mean": float(error_mm.mean()),
            "error_mm_p95": float(np.percentile(error_mm, 95)),
            "error_mm_max": float(error_mm.max()),
            **(calibration if np.isfinite(uncertainty_mm).all() else {}),
            "samples_scored": len(error_mm),
        }

    def compute_error_mm(self, future_mm: FloatArray) -> FloatArray:
        """Return each forecast's distance from the matching row of the (sample, 3) `future_mm`."""
        return np.linalg.norm(self.positions_mm - future_mm, axis=1)


def list_position_predictors() -> list[str]:
    """Return the kinds of the built-in predictors that need positions only, and no contours."""
    classes = {kind: REAL_PREDICTORS.load_classes(kind)[0] for kind in REAL_PREDICTORS.classes}
    return [kind for kind, cls in classes.items() if not getattr(cls, "NEEDS_SHAPE", False)]


def replay_trace(
    kind: str | Predictor,
    times_s: FloatArray,
    positions_mm: FloatArray,
    horizons_ms: Sequence[float],
    advance_progress: Callable[[int], None] | None = None,
) -> dict[float, ForecastSeries]:
    """Feed (sample, 3) `positions_mm` to a predictor, and return its forecasts by horizon.

    `kind` is the name of a predictor, or a new instance. `advance_progress` is called with the
    number of samples processed since its last call.
    """
    predictor: Predictor = REAL_PREDICTORS.resolve_section({"kind": kind}).build_component()
    horizons_ns = [ms_to_ns(horizon_ms) for horizon_ms in horizons_ms]
    times_ns = np.rint(times_s * SECOND).astype(np.int64)
    table = np.empty((len(times_s), len(horizons_ns), 4))
    for start in range(0, len(times_s), CHUNK_SAMPLE_COUNT):
        chunk, values = slice(start, start + CHUNK_SAMPLE_COUNT), []
        for time_ns, sample_mm in zip(times_ns[chunk].tolist(), positions_mm[chunk], strict=True):
            predictor.observe(Estimate.from_sample(time_ns, sample_mm))
            for horizon_ns in horizons_ns:
                forecast = predictor.at(time_ns + horizon_ns)
                values += [*np.asarray(forecast.position_mm).tolist(), forecast.uncertainty_mm]
        table[chunk] = np.reshape(values, table[chunk].shape)
        if advance_progress:
            advance_progress(len(table[chunk]))
    return {ms: ForecastSeries(table[:, i, :3], table[:, i, 3]) for i, ms in enumerate(horizons_ms)}


def interpolate_future_positions(
    times_s: FloatArray, positions_mm: FloatArray, horizon_ms: float, settle_s: float
) -> FloatArray:
    """Interpolate `positions_mm` at `horizon_ms` after each of `times_s`.

    A row is NaN before `settle_s`, and where the horizon crosses a dropout or the trace's end.
    """
    future_s = times_s + horizon_ms / 1000
    future_mm = np.column_stack([np.interp(future_s, times_s, axis) for axis in positions_mm.T])
    segments = np.r_[np.cumsum(detect_dropouts(times_s)), -1]
    future_segments = segments[np.searchsorted(times_s, future_s - 1e-7)]
    future_mm[(future_segments != segments[:-1]) | (times_s < settle_s)] = np.nan
    return future_mm


def detect_dropouts(times_s: FloatArray) -> BoolArray:
    """Return a mask over `times_s` that is true for the first sample after each dropout."""
    steps_s = np.diff(times_s)
    return np.r_[False, steps_s > MAX_GAP_STEPS * np.median(steps_s)]
