"""A run's report.html, the registry of its figures, and `hil.report`."""

from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from hil.errors import InputError, is_disk_full
from hil.loader import Run, load
from hil.metrics.checks import format_check
from hil.metrics.latency_stages import compute_frame_stages, summarize_stages
from hil.metrics.latency_test import LatencyTest
from hil.metrics.registry import get_metrics
from hil.metrics.timeline import Timeline
from hil.metrics.tracking import compute_errors_mm
from hil.recording.record import Record
from hil.recording.result import Metrics
from hil.recording.signals import read_signals
from hil.reports.figures import hifu, latency_test, mlc, planes, signals, tracking, volume
from hil.reports.html import write_page
from hil_scenarios.config.limits import Feature, Limits


class FigureInputs(NamedTuple):
    """What the figures of a run are drawn from."""

    record: Record
    metrics: Metrics
    limits: Limits
    timeline: Timeline  # decimated, with every peak and every change of state


type CaptionedFigures = Iterator[tuple[str, str, Figure]]  # each with its title and caption
type FigurePlotter = Callable[[FigureInputs], CaptionedFigures]

_PLOTTERS: list[tuple[str | None, FigurePlotter]] = []


def register_figures(modality: str | None = None) -> Callable[[FigurePlotter], FigurePlotter]:
    """Return a decorator that adds a function's figures to the reports of `modality`, or to all."""

    def register_function(plot: FigurePlotter) -> FigurePlotter:
        _PLOTTERS.append((modality, plot))
        return plot

    return register_function


def write_report(path: Path, run: Run) -> None:
    """Write the report of `run` to the HTML file `path`."""
    record, result = run.record, run.result
    write_page(
        path,
        "run.html",
        result=result,
        checks=[(format_check(check, result.realtime), check.status) for check in result.checks],
        declarations=get_metrics(),
        description=run.scenario.get("description"),
        treatment_s=record and record.treatment_ms / 1000,
        figures=iter_figures(run),
        plane_rows=record and planes.format_plane_rows(record),
        machine=record and record.mlc,
        stages=record and summarize_stages([compute_frame_stages(record)], run.scenario["limits"]),
    )


def iter_figures(run: Run, plotters: Container[FigurePlotter] | None = None) -> CaptionedFigures:
    """Yield the figures of `run`: all of them, or those of the registered `plotters`."""
    record, metrics = run.record, run.result.metrics
    if not (record and metrics):
        return
    limits = Limits.model_construct(**record.scenario["limits"])
    inputs = FigureInputs(record, metrics, limits, tracking.decimate_timeline(record))
    for modality, plot in _PLOTTERS:
        if modality in (None, record.modality) and (plotters is None or plot in plotters):
            yield from plot(inputs)


@register_figures()
def _plot_latency_test(inputs: FigureInputs) -> CaptionedFigures:
    if test := LatencyTest.from_record(inputs.record):
        caption = (
            "The last whole cycle, along the motion, and the mean of the steps from the time at "
            "which the true target crosses the gate's boundary. The beam is drawn where it was on."
        )
        yield "Sinusoid and steps", caption, latency_test.plot_latency_test(test)


@register_figures("hifu")
def _plot_heating(inputs: FigureInputs) -> CaptionedFigures:
    if (heat := inputs.record.heat) and inputs.record.treatment_ms:
        caption = (
            "The control voxel moves with the target. It reads less than the true peak, which "
            f"was {inputs.metrics['peak_rise_c']:.1f} °C above the body's temperature."
        )
        yield "Temperature and power", caption, hifu.plot_temperature(inputs.timeline, heat)
        caption = (
            "In the tissue's frame, after cooling. The lesion covers {target_coverage:.0%} of the "
            "target, and {burned_outside_mm3:.0f} mm³ outside it."
        ).format_map(inputs.metrics)
        yield "Thermal dose", caption, hifu.plot_dose(heat)


@register_figures("mlc")
def _plot_exposure(inputs: FigureInputs) -> CaptionedFigures:
    if (record := inputs.record).exposure and record.fluence:
        caption = "Three times, ranked by exposure error. The reference moves with the true target."
        yield "Beam's eye view", caption, mlc.plot_beams_eye_view(record, record.exposure)
        caption = (
            "In the target's frame, summed over the beam. It is not dose: it has no penumbra, "
            "transmission or scatter."
        )
        yield "Fluence", caption, mlc.plot_fluence(record.fluence)
        caption = "Under- plus over-exposure. That of the instant fit is due to the leaves' width."
        yield "Exposure error", caption, mlc.plot_exposure_error(inputs.timeline)


@register_figures()
def plot_tracking(inputs: FigureInputs) -> CaptionedFigures:
    """Yield the figures of the paths and of the error in `inputs`."""
    record, metrics, limits, timeline = inputs
    if np.isfinite(timeline.focus_mm).any():
        caption = "From the beam's mean position. The beam is off where the background is shaded."
        in_plane = Feature.PHANTOM not in record.features
        yield "Target and beam", caption, tracking.plot_paths(record, timeline, in_plane)
    if "error_mm_rms" in metrics:
        caption = (
            "The distance to the target in every millisecond, from the device's actual focus or "
            "from the centroid of the area that an MLC exposes."
        )
        errors_mm = compute_errors_mm(record)
        yield "Error", caption, tracking.plot_error(timeline, errors_mm, metrics, limits)


@register_figures()
def plot_logged_signals(inputs: FigureInputs) -> CaptionedFigures:
    """Yield the figure of the signals that plug-ins logged in `inputs`, if there are any."""
    if logged := read_signals(inputs.record):
        caption = "Logged by plug-ins. The beam is off where the background is shaded."
        yield "Signals", caption, signals.plot_signals(logged, inputs.timeline)


@register_figures()
def _plot_forecasts(inputs: FigureInputs) -> CaptionedFigures:
    if (record := inputs.record).forecasts.size:
        caption = (
            f"Each frame's forecast for {record.scenario['forecast']['horizon_ms']:g} ms after its "
            "k-space centre, against the true volume then, whether or not the beam was on."
        )
        yield "Forecast volume", caption, volume.plot_forecast_scores(record, inputs.limits)
    if record.slice_views:
        caption = "The last image of each slice, with the forecast that was made for its time."
        figure = volume.plot_slice_views(record.slice_views, record.geometry.pixel_mm)
        yield "Forecast contours", caption, figure


@register_figures()
def _plot_latency_and_anatomy(inputs: FigureInputs) -> CaptionedFigures:
    record, metrics, limits, _ = inputs
    if "end_to_end_ms_max" in metrics:
        caption = (
            "From the k-space centre until the command reaches the driver. The device acted at "
            f"most {metrics['end_to_end_ms_max']:.1f} ms after the k-space centre."
        )
        yield "Latency", caption, tracking.plot_latency(record, limits)
    if record.snapshots:
        caption = "The reference frame, and the two ends of the target's tracked path."
        yield "Anatomy", caption, planes.plot_anatomy(record)
    if np.isfinite(record.get_frame_column("slice_shift_mm")).any():
        caption = (
            "Along each plane's normal, from its position during learning. A plane keeps the "
            "distance from the target that it had on the reference frame."
        )
        yield "Slice tracking", caption, planes.plot_slice_tracking(record)


class Report(NamedTuple):
    """The paths of the HTML page and the optional GIF that `report` wrote."""

    page: Path
    animation: Path | None = None
    images: str | None = None  # the source of the animation's images, or why it has none


def report(
    run: str | Path,
    *,
    animation: bool = False,
    start_s: float | None = None,
    end_s: float | None = None,
    out: str | Path | None = None,
) -> Report:
    """Rewrite report.html in the run directory `run`, or write it to the .html file `out`.

    With `animation`, a GIF with the same stem shows `start_s` to `end_s` on the run's clock: by
    default the first 10 s of treatment. Raises `InputError` for bad input.
    """
    page = Path(out or Path(run, "report.html"))
    if page.suffix.lower() != ".html":
        raise InputError(
            f"`out` must be an .html file, got {page}. An animation is written beside it."
        )
    if not animation and (start_s, end_s) != (None, None):
        raise InputError("`start_s` and `end_s` set the animation's interval; add `animation`.")
    saved_run, result = load(run), Report(page)
    try:
        page.parent.mkdir(parents=True, exist_ok=True)
        if animation:
            from hil.reports.animation import write_animation

            gif_path = page.with_suffix(".gif")
            result = Report(page, gif_path, write_animation(gif_path, saved_run, start_s, end_s))
        write_report(page, saved_run)
    except OSError as error:
        if is_disk_full(error):
            raise
        raise InputError(f"Cannot write {page}: {error.strerror}. Choose another `out`.") from None
    return result
