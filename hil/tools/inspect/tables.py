"""Inspect text files: traces, reference tracks, element tables, scenarios and a run's summary."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hil.tools.inspect.result import Inspection, describe_timing, format_values, read_with_fallbacks
from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.errors import InputError
from hil_drivers.core.options import validate_options
from hil_drivers.io.cine.reader import Cine, CineOptions, read_slices
from hil_drivers.io.common import prefix_errors_with_path
from hil_drivers.io.tables.elements import RADIUS_RANGE_MM, read_elements
from hil_drivers.io.tables.parser import read_table
from hil_drivers.io.tables.trace import (
    BreathingTrace,
    TraceOptions,
    describe_axes_choices,
    read_trace,
    read_trace_table,
)
from hil_drivers.io.tables.track import TrackRows, read_track, read_track_rows
from hil_scenarios.config.layers import read_scenario_file

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_POINTS_SHOWN = 10
PERIOD_RANGE_S = (1, 20)
PERIOD_WINDOW_S = 120


def inspect_trace(path: Path, **reader_options: Any) -> Inspection:
    """Describe the trace at `path`, read with `reader_options` (fields of `TraceOptions`)."""
    trace, _, missing = read_with_fallbacks(
        lambda options: read_trace(path, validate_options(TraceOptions.model_validate, options)),
        reader_options,
    )
    needs = {f"breathing.{option}": reason for option, reason in missing.items()}
    if not trace or len("".join(trace.directions)) != trace.positions_mm.shape[1]:
        hint = describe_axes_choices(trace) if trace else "one letter each"
        needs["breathing.axes"] = (
            f"the patient direction of each column: {hint} (`hil predict` needs none)"
        )
    if trace is None:
        table, layout = read_trace_table(path, TraceOptions())
        size = f"{len(table.line_numbers)} rows of {len(table.names)} columns"
        return Inspection("trace", {"Format": layout.format_name, "Size": size}, needs)
    is_timed, unit = "rate_hz" not in missing, "unknown units" if "unit" in missing else "mm"
    facts = trace.format_details | {
        "Samples": f"{len(trace.times_s)}, with {trace.skipped_row_count} row(s) skipped"
    }
    if "amplitude_mm" in missing:
        facts["Unit"], unit = "arbitrary", "arbitrary units"
    else:
        facts |= {
            "Starts at": format_values(trace.positions_mm[0], unit),
            "Mean": format_values(trace.positions_mm.mean(axis=0), unit),
            "Range": format_values(np.ptp(trace.positions_mm, axis=0), unit),
        }
    if is_timed:
        facts |= describe_timing(trace.times_s) | _describe_period(trace)
    axis_names = trace.directions or ("xyz" if trace.positions_mm.shape[1] > 1 else ["Position"])

    def draw_preview(figure: Figure) -> None:
        panels = figure.subplots(trace.positions_mm.shape[1], sharex=True, squeeze=False)[:, 0]
        for index, (axes, values) in enumerate(zip(panels, trace.positions_mm.T, strict=True)):
            axes.plot(trace.times_s, values, linewidth=0.7)
            axes.set_ylabel(f"{axis_names[index]}, {unit}")
        panels[-1].set_xlabel("Time, s" if is_timed else "Sample")

    return Inspection("trace", facts, needs, draw_preview)


def _describe_period(trace: BreathingTrace) -> dict[str, str]:
    """Return the fact `Period`: of the sinusoid that best fits the start of `trace`, if any."""
    times_s = np.linspace(0, min(trace.times_s[-1], PERIOD_WINDOW_S), 600)
    widest_mm = max(trace.positions_mm.T, key=np.std)
    values_mm = np.interp(times_s, trace.times_s, widest_mm)
    if len(trace.times_s) < 10 or not np.ptp(values_mm):
        return {}
    periods_s = np.geomspace(*PERIOD_RANGE_S, 600)
    phases = 2 * np.pi * times_s / periods_s[:, None]
    bases = np.linalg.qr(np.stack([np.sin(phases), np.cos(phases), np.ones_like(phases)], -1)).Q
    index = np.linalg.norm((values_mm - values_mm.mean()) @ bases, axis=1).argmax()
    if index in (0, len(periods_s) - 1):
        return {}
    return {"Period": f"about {periods_s[index]:.1f} s, in the first {times_s[-1]:.3g} s"}


def inspect_track(path: Path, cine: str | Path | None = None, **reader_options: Any) -> Inspection:
    """Describe the reference track at `path`.

    If `cine` is given, read it with `reader_options` and check the track against it.
    """
    rows, needs = read_track_rows(path), {"scanner.file": "the cine that the track belongs to"}
    point_ids = np.unique(rows.point_ids)
    facts = {
        "Rows": f"{len(rows.point_ids)}, of {len(point_ids)} point(s)",
        "Placed by": f"{rows.key_column}, from {rows.key_values.min():g} to "
        f"{rows.key_values.max():g}",
    }
    frame_count = len(np.unique(rows.key_values))
    if cine is not None:
        options = validate_options(CineOptions.model_validate, reader_options)
        cines = dict(enumerate(read_slices(Path(cine), options), options.slice or 0))
        listed: list[tuple[Cine, int | None]] = [
            (cines[i], i) for i in rows.slice_ids if i in cines
        ]
        frame_count = sum(
            len(read_track(path, *pair).points_px) for pair in listed or [(cines[min(cines)], None)]
        )
        facts["Cine"], needs = f"the track matches the cine's {frame_count} frames", {}
    elif rows.slice_ids[1:]:
        frame_count = len(rows.point_ids) // len(point_ids)
    if rows.slice_ids[1:]:
        facts["Slices"] = format_values(rows.slice_ids)
    for point in point_ids[:MAX_POINTS_SHOWN]:
        facts[f"Point {point}"] = _describe_point(
            rows.positions_px[rows.point_ids == point], frame_count
        )
    return Inspection("track", facts, needs, partial(_draw_track, rows))


def _describe_point(positions_px: FloatArray, frame_count: int) -> str:
    if not len(valid_px := positions_px[~np.isnan(positions_px[:, 0])]):
        return "only gaps"
    description = (
        f"around {format_values(valid_px.mean(axis=0))} (row, col), range "
        f"{format_values(np.ptp(valid_px, axis=0))}"
    )
    return f"{description} px, {frame_count - len(valid_px)} gap(s)"


def _draw_track(rows: TrackRows, figure: Figure) -> None:
    panels = figure.subplots(2, sharex=True)
    for axes, name, values in zip(panels, ("row_px", "col_px"), rows.positions_px.T, strict=True):
        for point in np.unique(rows.point_ids)[:MAX_POINTS_SHOWN]:
            is_selected = rows.point_ids == point
            axes.plot(
                rows.key_values[is_selected],
                values[is_selected],
                ".",
                markersize=2,
                label=f"Point {point}",
            )
        axes.set_ylabel(name)
    panels[1].set_xlabel(rows.key_column)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper", markerscale=4)


def inspect_elements(path: Path) -> Inspection:
    """Describe the phased-array element table at `path`."""
    elements = read_elements(path, RADIUS_RANGE_MM[0])
    centres_mm, radii_mm = elements.centres_mm, elements.radii_mm
    distances_mm, has_radii = (
        np.linalg.norm(centres_mm, axis=1),
        any(radii_mm != RADIUS_RANGE_MM[0]),
    )
    radii = f"{radii_mm.min():g} to {radii_mm.max():g} mm"
    facts = {
        "Elements": f"{len(centres_mm)}, with the beam along +y",
        "Middle": f"{format_values(centres_mm.mean(axis=0).round(2), 'mm')} (x, y, z)",
        "From the focus": f"{distances_mm.min():.4g} to {distances_mm.max():.4g} mm",
        "Radius": radii if has_radii else "not given, so element_radius_mm applies",
    }

    def draw_preview(figure: Figure) -> None:
        for axes, vertical_axis in zip(figure.subplots(1, 2), (2, 1), strict=True):
            axes.plot(centres_mm[:, 0], centres_mm[:, vertical_axis], "o", markersize=3)
            axes.plot(0, 0, "+")
            axes.set(xlabel="x, mm", ylabel=f"{'xyz'[vertical_axis]}, mm", aspect="equal")
        figure.suptitle("Element centres, and the natural focus")

    return Inspection("elements", facts, draw_preview=draw_preview)


SUMMARY_KEYS = ("verdict", "scenario", "seed", "uses_truth", "estimator", "predictor")
PREVIEW_COLUMNS = ("x_mm", "y_mm", "z_mm", "confidence")


def inspect_scenario(path: Path) -> Inspection:
    """List the keys of the scenario file at `path` as written; `hil show` validates them."""
    facts = dict(_flatten_keys(read_scenario_file(path).data))
    is_replay = facts.get("extends") == "recorded-hifu" and "scanner.file" not in facts
    return Inspection(
        "scenario", facts, {"scanner.file": "the cine to replay"} if is_replay else {}
    )


def _flatten_keys(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in section.items():
        if isinstance(value, dict) and value:
            yield from _flatten_keys(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", json.dumps(value, ensure_ascii=False).replace('"', "")


def inspect_run(path: Path) -> Inspection:
    """Describe summary.json and frames.csv of the run directory that is, or contains, `path`."""
    directory = path if path.is_dir() else path.parent
    facts, csv_path = _read_summary(directory / "summary.json"), directory / "frames.csv"
    with prefix_errors_with_path(csv_path):
        if (
            not csv_path.is_file() or csv_path.read_bytes().count(b"\n") < 2
        ):  # the run has no frames
            return Inspection("run", facts)
        table = read_table(csv_path)
        curves = {
            name: table.parse_column(table.names.index(name))
            for name in PREVIEW_COLUMNS
            if name in table.names
        }
    counts = Counter(table.columns[table.names.index("fate")] if "fate" in table.names else ())
    facts["frames.csv"] = ", ".join(
        [f"{len(table.line_numbers)} frames", *(f"{n} {fate}" for fate, n in counts.items())]
    )
    return Inspection(
        "run", facts, draw_preview=partial(_draw_estimates, curves) if curves else None
    )


def _read_summary(path: Path) -> dict[str, str]:
    with prefix_errors_with_path(path):
        try:
            summary = json.loads(path.read_bytes())
            facts = {
                key: str(summary[key])
                for key in ("format", *filter(summary.__contains__, SUMMARY_KEYS))
            }
            facts |= {
                f"check {check['name']}": check["status"] for check in summary.get("checks", [])
            }
            return facts | {
                name: _format_metric(value) for name, value in summary.get("metrics", {}).items()
            }
        except AttributeError, KeyError, TypeError, ValueError:
            raise InputError(
                "the file is corrupt or was not written by hil; pass a run directory"
            ) from None


def _format_metric(value: object) -> str:
    if isinstance(value, float) and not np.isfinite(value):
        raise ValueError(value)
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _draw_estimates(curves: Mapping[str, Any], figure: Figure) -> None:
    panels = figure.subplots(len(curves), sharex=True, squeeze=False)[:, 0]
    for axes, (name, values) in zip(panels, curves.items(), strict=True):
        axes.plot(values, ".-", markersize=2, linewidth=0.5)
        axes.set_ylabel(name)
    panels[-1].set_xlabel("Frame")
    figure.suptitle("Each frame's estimate")
