"""Play a path on a stage, and measure the deviation and lag of its reported motion."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import minimize_scalar

from hil.errors import RunAbortedError
from hil.metrics.statistics import compute_percentiles, compute_rms
from hil.notebook import NotebookDisplay
from hil.recording.output_directory import ResultWriter
from hil.recording.redaction import strip_directories
from hil.recording.result import Metrics
from hil.recording.tables import write_numbers
from hil.tools.stage.bench import Bench
from hil.tools.stage.paths import load_path
from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.clock import MS, SECOND
from hil_drivers.devices.stage.base import StagePath, interpolate_readbacks

CANDIDATE_LAGS_S = np.arange(-1, 1.01, 0.05)
MIN_MOTION_MM = 0.5  # peak to peak; less motion does not determine a lag
MAX_FIT_SAMPLE_COUNT = 5000
METRIC_FORMATS = {
    "played_s": ("Played", "{:.1f} s"),
    "deviation_mm_rms": ("Deviation, RMS", "{:.3f} mm"),
    "deviation_mm_max": ("Deviation, maximum", "{:.3f} mm"),
    "lag_ms": ("Lag", "{:.1f} ms"),
    "drift_ms": ("Timing drift, first third to last", "{:.1f} ms"),
    "unknown_share": ("Time with no position", "{:.1%}"),
    "round_trip_ms_p50": ("Round trip, median", "{:.1f} ms"),
    "round_trip_ms_max": ("Round trip, maximum", "{:.1f} ms"),
}


def compare_with_path(path: StagePath, times_s: FloatArray, reported_mm: FloatArray) -> Metrics:
    """Return the deviation, lag and drift of (sample, axis) `reported_mm` from `path` at `times_s`.

    The deviation is the distance over all axes, not corrected for lag. The drift is the lag of the
    last third minus that of the first. Rows with NaN are counted in `unknown_share`.
    """
    is_known = np.isfinite(reported_mm).all(axis=1)
    metrics: Metrics = {"unknown_share": float(1 - is_known.mean())}
    if not is_known.any():
        return metrics
    times_s, reported_mm = times_s[is_known], reported_mm[is_known]
    metrics |= compute_distance_metrics("deviation_mm", reported_mm - path.interpolate_mm(times_s))
    third = max(len(times_s) // 3, 1)
    lag_ms, first_lag_ms, last_lag_ms = (
        _fit_lag_ms(path, times_s[span], reported_mm[span])
        for span in (slice(None), slice(third), slice(-third, None))
    )
    timing = {"lag_ms": lag_ms, "drift_ms": last_lag_ms - first_lag_ms}
    return metrics | {name: ms for name, ms in timing.items() if np.isfinite(ms)}


def compute_distance_metrics(name: str, differences_mm: FloatArray) -> Metrics:
    """Return the RMS and maximum norm of the rows of `differences_mm`, with the prefix `name`."""
    norms_mm = np.linalg.norm(differences_mm, axis=1)
    return {f"{name}_rms": compute_rms(norms_mm), f"{name}_max": float(norms_mm.max())}


def _fit_lag_ms(path: StagePath, times_s: FloatArray, reported_mm: FloatArray) -> float:
    """Return the delay of `path` that best fits `reported_mm`, or NaN if none is within 1 s."""
    indices = np.sort(np.random.default_rng(0).permutation(len(times_s))[:MAX_FIT_SAMPLE_COUNT])
    times_s, reported_mm = times_s[indices], reported_mm[indices]

    def compute_cost(lag_s: float) -> float:
        return float(np.sum((reported_mm - path.interpolate_mm(times_s - lag_s)) ** 2))

    best = int(np.argmin([compute_cost(lag_s) for lag_s in CANDIDATE_LAGS_S]))
    if np.ptp(reported_mm, axis=0).max() < MIN_MOTION_MM or best in (0, len(CANDIDATE_LAGS_S) - 1):
        return np.nan
    bounds_s = CANDIDATE_LAGS_S[best - 1], CANDIDATE_LAGS_S[best + 1]
    return 1000 * float(minimize_scalar(compute_cost, bounds=bounds_s).x)


def format_playback_metrics(metrics: Metrics) -> list[tuple[str, str]]:
    """Return a playback's `metrics` as (label, formatted value) rows."""
    return [
        (label, template.format(metrics[name]) if name in metrics else "not measurable")
        for name, (label, template) in METRIC_FORMATS.items()
    ]


@dataclass(frozen=True, eq=False)
class Playback(NotebookDisplay):
    """The result of `play`: both motions and their metrics, and the output directory `folder`."""

    folder: Path
    times_s: FloatArray  # a 1 ms grid
    commanded_mm: FloatArray  # (sample, axis)
    reported_mm: FloatArray  # (sample, axis), interpolated; NaN where the stage did not report
    metrics: Metrics


def play(
    bench: Bench,
    source: str | Path,
    *,
    out: str | Path | None = None,
    report: bool = True,
    progress: Callable[[float], None] | None = None,
    **options: Any,
) -> Playback:
    """Play the waveform or trace file `source` around the zero of `bench`, and return there.

    The results are written to the directory `out`, with `report` also report.html. `progress` is
    called with the completed fraction. `options` takes `duration_s`, `scale`, `seed`, and metadata
    that a trace lacks: `rate_hz`, `time_column`, `time_unit`, `unit`, `amplitude_mm` and `columns`.
    """
    path, input_hashes = load_path(source, bench.driver.axis_count, **options)
    bench.driver.check_path(path)
    port, previous_start_ns = bench.port, bench.path_start_ns
    writer = ResultWriter(
        out,
        "stage",
        source=strip_directories(source),
        options=options,
        inputs=input_hashes,
        emulated=port is None,
        port=port if port is None or port.startswith("/dev/") else strip_directories(port),
        stage=bench.driver.device_info,
    )
    try:
        bench.play_path(path, progress)
        bench.wait_until_settled()
        bench.move_to(np.zeros(bench.driver.axis_count))
    except BaseException as error:
        played_s = min((bench.clock.now_ns - bench.path_start_ns) / SECOND, path.times_s[-1])
        bench.stop_motion()
        if bench.path_start_ns != previous_start_ns:
            _save_playback(bench, path, played_s, writer, report, is_completed=False)
        if isinstance(error, Exception):
            raise RunAbortedError(writer.directory, error) from error
        raise
    return _save_playback(bench, path, path.times_s[-1], writer, report, is_completed=True)


def _save_playback(
    bench: Bench,
    path: StagePath,
    played_s: float,
    writer: ResultWriter,
    has_report: bool,
    *,
    is_completed: bool,
) -> Playback:
    """Score the first `played_s` of `path` on the readbacks of `bench`, and write the files."""
    times_ns = MS * np.arange(int(played_s * 1000) + 1)
    times_s = times_ns / SECOND
    reported_mm = interpolate_readbacks(bench.readbacks, bench.path_start_ns + times_ns)
    metrics = {"played_s": float(played_s), **compare_with_path(path, times_s, reported_mm)}
    metrics |= compute_percentiles(
        "round_trip_ms", np.array(bench.driver.round_trips_ns) / MS, 50, 99
    )
    playback = Playback(
        writer.directory, times_s, path.interpolate_mm(times_s), reported_mm, metrics
    )
    _write_readbacks(bench, path, played_s, writer.directory / "motion.csv")
    writer.write_summary(is_completed=is_completed, metrics=metrics)
    if has_report:
        from hil.reports.figures.stage import plot_stage_motion
        from hil.reports.html import write_page  # matplotlib is slow to import

        write_page(
            writer.directory / "report.html",
            "stage.html",
            **writer.header,
            is_completed=is_completed,
            metric_rows=format_playback_metrics(metrics),
            figure=plot_stage_motion(times_s, playback.commanded_mm, reported_mm),
        )
    return playback


def _write_readbacks(bench: Bench, path: StagePath, played_s: float, csv_path: Path) -> None:
    """Write one row per readback in the first `played_s` to `csv_path`, without interpolation."""
    times_s = (
        np.array([readback.time_ns - bench.path_start_ns for readback in bench.readbacks]) / SECOND
    )
    reported_mm = np.array([readback.position_mm for readback in bench.readbacks])
    table = np.column_stack([times_s, path.interpolate_mm(times_s), reported_mm])
    axes = range(1, bench.driver.axis_count + 1)
    columns = [f"{prefix}_{axis}_mm" for prefix in ("commanded", "reported") for axis in axes]
    is_playing = (times_s >= 0) & (times_s <= played_s)
    write_numbers(csv_path, dict.fromkeys(["time_s", *columns], "%.4f"), table[is_playing])
