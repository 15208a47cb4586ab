"""The short pages that a notebook shows for a run and for tracks."""

from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure

from hil.errors import InputError
from hil.loader import Run, load
from hil.metrics.checks import format_check
from hil.recording.result import Result
from hil.reports.html import BLUE, add_legend, create_subplots, render_page
from hil.reports.run_report import iter_figures, plot_logged_signals, plot_tracking

if TYPE_CHECKING:
    from hil.tools.track import Tracks

MAX_PLOTTED_POINTS = 10


def render_result_page(result: Result) -> str:
    """Return the checks of `result`, with figures if its run directory still holds that run."""
    with suppress(InputError):
        if result.folder and (run := load(result.folder)).result.metrics == result.metrics:
            return render_run_page(run)
    return render_run_page(Run(result, {}, [], None))


def render_run_page(run: Run) -> str:
    """Return the checks of `run`, and its figures of the paths, the error and logged signals."""
    result = run.result
    return render_page(
        "run_summary.html",
        result=result,
        checks=[(format_check(check, result.realtime), check.status) for check in result.checks],
        figures=iter_figures(run, [plot_tracking, plot_logged_signals]),
    )


def render_tracks_page(tracks: Tracks) -> str:
    """Return the metrics of `tracks`, and a figure of its displacements and confidence."""
    caption = "From each point's median position."
    if (point_count := tracks.points_px.shape[1]) > MAX_PLOTTED_POINTS:
        caption += f" The first {MAX_PLOTTED_POINTS} of {point_count} points are drawn."
    figures = [("Displacement", caption, _plot_tracks(tracks))]
    return render_page("tracks.html", tracks=tracks, figures=figures)


def _plot_tracks(tracks: Tracks) -> Figure:
    figure, (*axis_panels, confidence_panel) = create_subplots(5, 3, sharex=True)
    for slice_index in (slices := np.unique(tracks.slices)):
        is_own = tracks.slices == slice_index
        points_px = np.ma.masked_invalid(tracks.points_px[is_own, :MAX_PLOTTED_POINTS])
        for index, moved_px in enumerate((points_px - np.ma.median(points_px, 0)).swapaxes(0, 1)):
            label = f"point {index}" + f", slice {slice_index}" * (len(slices) > 1)
            for panel, values_px in zip(axis_panels, moved_px.T, strict=True):
                panel.plot(tracks.times_s[is_own], values_px, linewidth=1, label=label)
    for panel, label in zip(axis_panels, ("Row, px", "Column, px"), strict=True):
        panel.set_ylabel(label)
    confidence_panel.plot(tracks.times_s, tracks.confidence, color=BLUE, linewidth=1)
    confidence_panel.set(xlabel="Time, s", ylabel="Confidence", ylim=(-0.05, 1.05))
    add_legend(figure, 5, axis_panels[0])
    return figure
