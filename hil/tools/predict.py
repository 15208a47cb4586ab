"""Forecast a recorded breathing trace, and compare the predictors on it (`hil predict`)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from hil.notebook import NotebookDisplay
from hil.recording.output_directory import ResultWriter, validate_output_directory, write_atomically
from hil.recording.redaction import strip_directories
from hil.recording.result import Metrics
from hil.recording.tables import write_numbers
from hil.tools.replay import (
    detect_dropouts,
    interpolate_future_positions,
    list_position_predictors,
    replay_trace,
)
from hil_controllers.prediction.interface import Predictor
from hil_drivers.core.arrays import BoolArray, FloatArray
from hil_drivers.core.errors import InputError
from hil_drivers.core.jit import limit_blas_threads
from hil_drivers.core.options import validate_options
from hil_drivers.io.tables.trace import BreathingTrace, TraceOptions, read_trace
from hil_drivers.io.tables.trace_arrays import build_trace
from hil_scenarios.config.components import REAL_PREDICTORS
from hil_scenarios.config.registry import ComponentSpec

COMPARED_HORIZONS_MS = (50, 100, 200, 300, 400, 500, 600, 800, 1000)  # besides the requested one
MAX_HORIZON_MS = 10_000
MIN_SCORED_FORECASTS, MAX_COMPARED_FORECASTS = 20, 20_000
METRIC_BY_COLUMN = {
    "RMS": "error_mm_rms",
    "Mean": "error_mm_mean",
    "95 %": "error_mm_p95",
    "Max": "error_mm_max",
    "Stated RMS": "uncertainty_mm_rms",
}

type PredictorScores = dict[str, dict[float, Metrics]]  # by kind, then by horizon in ms


@dataclass(frozen=True, eq=False)
class Prediction(NotebookDisplay):
    """The result of `predict`: forecasts and scores, and the output directory as `folder`."""

    PAGE_RENDERER = "hil.reports.figures.forecast:render_forecast_page"

    folder: Path
    predictor: str
    horizon_ms: float
    times_s: FloatArray
    trace_mm: FloatArray  # (sample, 3)
    forecast_mm: FloatArray  # (sample, 3), made at each of `times_s` for `horizon_ms` later
    uncertainty_mm: FloatArray
    error_mm: FloatArray  # NaN where a forecast is not scored
    metrics: Metrics
    comparison: PredictorScores  # empty if the trace is too short to score
    notes: list[str]

    @property
    def is_after_dropout(self) -> BoolArray:
        """Whether each sample is the first after a dropout."""
        return detect_dropouts(self.times_s)

    def format_tables(self) -> dict[str, list[list[str]]]:
        """Return the comparison as text tables by title, each with its header as the first row."""
        if not self.comparison:
            return {}
        by_metric = [["Predictor", *METRIC_BY_COLUMN]]
        by_horizon = [["Predictor", *(f"{ms:g}" for ms in self.comparison[self.predictor])]]
        for kind, scores in self.comparison.items():
            name = f"{kind} *" if kind == self.predictor else kind
            values = (scores[self.horizon_ms].get(metric) for metric in METRIC_BY_COLUMN.values())
            by_metric.append([name, *("" if value is None else f"{value:.3f}" for value in values)])
            by_horizon.append([name, *(f"{s['error_mm_rms']:.2f}" for s in scores.values())])
        return {
            f"Error in mm, {self.horizon_ms:g} ms ahead (* is in forecast.csv)": by_metric,
            "RMS error in mm, by horizon in ms": by_horizon,
        }


@limit_blas_threads()
def predict(
    trace: str | Path | ArrayLike,
    horizon_ms: float,
    *,
    times_s: ArrayLike | None = None,
    predictor: str | type | Mapping[str, object] = "adaptive",
    settle_s: float = 30,
    out: str | Path | None = None,
    report: bool = True,
    progress: Callable[[float], None] | None = None,
    **trace_options: Any,
) -> Prediction:
    """Forecast `trace` by `horizon_ms` with `predictor`, and compare all predictors on it.

    `trace` is a file, or an array of positions in mm, shaped (n,) or (n, 3), with NaN for a lost
    sample. An array needs `times_s` or `rate_hz`. `predictor` is a kind, a plug-in class, or a dict
    with a `kind` and its options.

    Each forecast depends only on its own sample and earlier ones. The first `settle_s` seconds are
    not scored. The results are written to the directory `out`, with `report` also report.html.
    `progress` is called with the completed fraction. `trace_options` gives metadata that the file
    lacks: `rate_hz`, `time_column`, `time_unit`, `unit`, `amplitude_mm` and `columns`.
    """
    validate_output_directory(out)
    horizon_ms, settle_s = float(horizon_ms), float(settle_s)
    spec = _resolve_predictor(predictor)
    if not 0 < horizon_ms <= MAX_HORIZON_MS:
        raise InputError(
            f"`horizon_ms` must be above 0 and at most {MAX_HORIZON_MS}, got {horizon_ms:g}."
        )
    if not 0 <= settle_s < np.inf:
        raise InputError(f"`settle_s` must be finite and at least 0, got {settle_s:g}.")
    recording = _load_trace(trace, times_s, trace_options)
    times_s, axis_count = recording.times_s, recording.positions_mm.shape[1]
    positions_mm = np.pad(recording.positions_mm, ((0, 0), (0, 3 - axis_count)))
    future_mm = interpolate_future_positions(times_s, positions_mm, horizon_ms, settle_s)
    scored_indices = np.flatnonzero(~np.isnan(future_mm[:, 0]))[:MAX_COMPARED_FORECASTS]
    compared_count = scored_indices[-1] + 1 if len(scored_indices) >= MIN_SCORED_FORECASTS else 0

    name, inputs = strip_directories(spec.kind), {"trace": recording.sha256}
    writer = ResultWriter(
        out, "predict", predictor=name, horizon_ms=horizon_ms, settle_s=settle_s, inputs=inputs
    )
    if options := spec.options.model_dump(mode="json", exclude_defaults=True):
        writer.header["predictor_options"] = options
    specs = {kind: _resolve_predictor(kind) for kind in list_position_predictors()} | {name: spec}
    advance_progress = _build_progress_counter(progress, len(times_s) + compared_count * len(specs))
    forecasts = replay_trace(
        spec.build_component(), times_s, positions_mm, [horizon_ms], advance_progress
    )[horizon_ms]
    if not np.isfinite(forecasts.positions_mm[-1]).all():
        raise InputError(f"`predictor` {name} returned a position that is not a finite number.")
    metrics: Metrics = {
        "samples": len(times_s),
        "samples_scored": 0,
        "rows_left_out": recording.skipped_row_count,
        "dropouts": int(detect_dropouts(times_s).sum()),
        "step_ms": 1000 * float(np.median(np.diff(times_s))),
    }
    comparison: PredictorScores = {}
    if compared_count:
        metrics |= forecasts.compute_metrics(future_mm)
        horizons_ms = _select_horizons_ms(horizon_ms, metrics["step_ms"])
        comparison = _compare_predictors(
            specs, times_s, positions_mm, horizons_ms, settle_s, compared_count, advance_progress
        )
    prediction = Prediction(
        writer.directory,
        name,
        horizon_ms,
        times_s,
        positions_mm,
        forecasts.positions_mm,
        forecasts.uncertainty_mm,
        forecasts.compute_error_mm(future_mm),
        metrics,
        comparison,
        _build_notes(metrics, times_s[-1], axis_count, horizon_ms, settle_s),
    )
    _write_results(writer, prediction)
    if report:
        from hil.reports.figures.forecast import render_forecast_page  # slow to import

        write_atomically(
            writer.directory / "report.html", render_forecast_page(prediction).encode()
        )
    return prediction


def _load_trace(
    trace: str | Path | ArrayLike, times_s: ArrayLike | None, trace_options: dict[str, Any]
) -> BreathingTrace:
    options = validate_options(TraceOptions.model_validate, trace_options)
    if not isinstance(trace, str | PathLike):
        return build_trace(trace, times_s, options)
    if times_s is not None:
        raise InputError("`times_s` is for an array, and `trace` is a file; omit `times_s`.")
    return read_trace(Path(trace), options)


def _resolve_predictor(predictor: str | type | Mapping[str, object]) -> ComponentSpec[Predictor]:
    """Validate `predictor`, which must not be an instance or need contours."""
    section = dict(predictor) if isinstance(predictor, Mapping) else {"kind": predictor}
    spec = validate_options(REAL_PREDICTORS.resolve_section, section)
    if spec.instance is not None:
        raise InputError(
            f"`predictor` is an instance, but each pass needs a new one; give {spec.cls.__name__}."
        )
    if getattr(spec.cls, "NEEDS_SHAPE", False):
        raise InputError(
            f"`predictor` {spec.kind} needs contours, and a trace has none. "
            f"Choose from {', '.join(list_position_predictors())}."
        )
    return spec


def _build_progress_counter(
    progress: Callable[[float], None] | None, total_count: int
) -> Callable[[int], None]:
    """Return a callback that sums sample counts and reports their fraction of `total_count`."""
    completed_count = 0

    def advance_progress(sample_count: int) -> None:
        nonlocal completed_count
        completed_count += sample_count
        if progress:
            progress(completed_count / total_count)

    return advance_progress


def _select_horizons_ms(requested_ms: float, step_ms: float) -> set[float]:
    """Return `requested_ms` and the compared horizons, rounded to multiples of `step_ms`.

    They are rounded because a position interpolated between samples is smoother than the trace.
    """
    rounded_ms = {round(max(round(ms / step_ms), 1) * step_ms) for ms in COMPARED_HORIZONS_MS}
    distinct_ms = (float(ms) for ms in rounded_ms if abs(ms - requested_ms) > 0.02 * requested_ms)
    return {requested_ms, *distinct_ms}


def _compare_predictors(
    specs: Mapping[str, ComponentSpec[Predictor]],
    times_s: FloatArray,
    positions_mm: FloatArray,
    horizons_ms: set[float],
    settle_s: float,
    sample_count: int,
    advance_progress: Callable[[int], None],
) -> PredictorScores:
    """Score `specs` on the first `sample_count` samples, at each horizon with enough forecasts."""
    compared, comparison = slice(sample_count), {}
    futures_mm = {
        ms: future_mm
        for ms in sorted(horizons_ms)
        for future_mm in [
            interpolate_future_positions(times_s, positions_mm, ms, settle_s)[compared]
        ]
        if np.isfinite(future_mm[:, 0]).sum() >= MIN_SCORED_FORECASTS
    }
    for name, spec in specs.items():
        forecasts = replay_trace(
            spec.build_component(),
            times_s[compared],
            positions_mm[compared],
            list(futures_mm),
            advance_progress,
        )
        comparison[name] = {
            ms: forecasts[ms].compute_metrics(future_mm) for ms, future_mm in futures_mm.items()
        }
    return comparison


def _build_notes(
    metrics: Metrics, duration_s: float, axis_count: int, horizon_ms: float, settle_s: float
) -> list[str]:
    """Return the sentences that qualify the scores in `metrics`."""
    scored_count, step_ms = metrics["samples_scored"], metrics["step_ms"]
    is_interpolated = abs(horizon_ms / step_ms - max(round(horizon_ms / step_ms), 1)) > 0.05
    conditions = {
        f"Scored {scored_count} of {metrics['samples']} forecasts, from {settle_s:g} s on.": (
            scored_count
        ),
        f"The trace is too short to score: it lasts {duration_s:.1f} s, and scoring needs "
        f"{MIN_SCORED_FORECASTS} forecasts after the settling time of {settle_s:g} s. Use a longer "
        "trace or a shorter settling time. forecast.csv is complete.": not scored_count,
        f"The predictors are compared on the first {MAX_COMPARED_FORECASTS} of them. On the whole "
        f"trace, the selected one has an RMS error of {metrics.get('error_mm_rms', 0):.3f} mm.": (
            scored_count > MAX_COMPARED_FORECASTS
        ),
        f"No forecast is scored across the {metrics['dropouts']} dropout(s).": metrics["dropouts"],
        f"{metrics['rows_left_out']} row(s) have no position and therefore no forecast.": (
            metrics["rows_left_out"]
        ),
        f"The samples are {step_ms:.4g} ms apart, and the horizon falls between them. Its score "
        "uses interpolation, which can understate the error.": scored_count and is_interpolated,
        "The trace has one coordinate. It is x_mm; y_mm and z_mm are 0.": axis_count == 1,
    }
    return [note for note, is_applicable in conditions.items() if is_applicable]


def _write_results(writer: ResultWriter, prediction: Prediction) -> None:
    """Write forecast.csv, uncertainty.csv and summary.json."""
    for file_name, columns, values in (
        ("forecast.csv", ("x_mm", "y_mm", "z_mm"), prediction.forecast_mm),
        ("uncertainty.csv", ("uncertainty_mm",), prediction.uncertainty_mm),
    ):
        formats = dict.fromkeys(("time_s", *columns), "%.6f")
        write_numbers(writer.directory / file_name, formats, prediction.times_s, values)
    comparison = [
        {"predictor": kind, "horizon_ms": horizon_ms, **metrics}
        for kind, scores in prediction.comparison.items()
        for horizon_ms, metrics in scores.items()
    ]
    writer.write_summary(metrics=prediction.metrics, comparison=comparison, notes=prediction.notes)
