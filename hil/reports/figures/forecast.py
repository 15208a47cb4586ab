"""The report of `hil predict`, and its figures."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hil.reports.html import (
    BLUE,
    GREY,
    ORANGE,
    add_legend,
    create_figure,
    create_subplots,
    render_page,
)
from hil_drivers.core.arrays import BoolArray, FloatArray

if TYPE_CHECKING:
    from hil.tools.predict import Prediction

WINDOW_S = 30.0
MIN_BIN_S, MAX_BIN_COUNT = 2.0, 400


def render_forecast_page(result: Prediction) -> str:
    """Return the HTML report of `result`."""
    trace_mm, dropouts = result.trace_mm, result.is_after_dropout
    caption = (
        "Each forecast is drawn at its target time, along the axis with the most motion. "
        "The band is ± its stated uncertainty: the expected RMS error over all axes."
    )
    figures = [("Forecast and trace", caption, _plot_windows(result, trace_mm, dropouts))]
    if result.comparison:
        caption = "The dashed line marks the requested horizon."
        figures.insert(0, ("Error against horizon", caption, _plot_error_by_horizon(result)))
        caption = "The uncertainty is estimated from earlier errors, so it lags a rise in error."
        figures.append(("Error and uncertainty", caption, _plot_calibration(result)))
    return render_page("predict.html", result=result, figures=figures)


def _plot_error_by_horizon(result: Prediction) -> Figure:
    figure, panel = create_subplots(4)
    for kind, by_horizon in result.comparison.items():
        errors_mm = [metrics["error_mm_rms"] for metrics in by_horizon.values()]
        width = 3 if kind == result.predictor else 1.2
        panel.plot(list(by_horizon), errors_mm, "o-", linewidth=width, markersize=4, label=kind)
    panel.axvline(result.horizon_ms, color=GREY, linestyle="--")
    panel.set(xlabel="Horizon, ms", ylabel="RMS error, mm", xlim=(0, None), ylim=(0, None))
    panel.grid(alpha=0.3)
    panel.legend(frameon=False)
    return figure


def _plot_windows(result: Prediction, trace_mm: FloatArray, dropouts: BoolArray) -> Figure:
    """Plot the first scored forecasts and the largest error, or else the trace's start."""
    starts_s = {"The start": 0.0}
    if result.comparison:
        first_s = result.times_s[np.isfinite(result.error_mm).argmax()]
        worst_s = result.times_s[np.nanargmax(result.error_mm)] - WINDOW_S / 2
        starts_s = {"The first scored forecasts": first_s, "Around the largest error": worst_s}
    figure, _ = create_subplots(2.8 * len(starts_s), len(starts_s))
    for panel, (title, start_s) in zip(figure.axes, starts_s.items(), strict=True):
        _draw_window(panel, start_s, result, trace_mm, dropouts)
        panel.set_title(title, fontsize="medium")
    figure.axes[-1].set_xlabel("Time, s")
    add_legend(figure, 3, figure.axes[0])
    return figure


def _draw_window(
    panel: Axes, start_s: float, result: Prediction, trace_mm: FloatArray, dropouts: BoolArray
) -> None:
    """Draw `WINDOW_S` of the trace and forecast from `start_s`, with gaps at dropouts."""
    axis = int(trace_mm.std(axis=0).argmax())
    curves = (
        result.times_s,
        trace_mm[:, axis],
        result.forecast_mm[:, axis],
        result.uncertainty_mm,
    )
    in_window = (result.times_s >= start_s) & (result.times_s <= start_s + WINDOW_S)
    gap_indices = np.flatnonzero(dropouts[in_window])
    times_s, trace_mm, forecast_mm, uncertainty_mm = (
        np.insert(curve[in_window], gap_indices, np.nan) for curve in curves
    )
    future_s = times_s + result.horizon_ms / 1000
    panel.plot(times_s, trace_mm, color=BLUE, linewidth=2, label="trace")
    panel.plot(future_s, forecast_mm, color=ORANGE, linewidth=1, label="forecast")
    bounds_mm = forecast_mm - uncertainty_mm, forecast_mm + uncertainty_mm
    panel.fill_between(
        future_s, *bounds_mm, color=ORANGE, alpha=0.25, linewidth=0, label="uncertainty"
    )
    panel.set_ylabel(f"{'xyz'[axis]}, mm")
    panel.margins(x=0)


def _plot_calibration(result: Prediction) -> Figure:
    """Plot the RMS of the error and of the stated uncertainty, in time bins."""
    figure, is_scored = create_figure(3), np.isfinite(result.error_mm)
    panel, bin_s = figure.subplots(), max(MIN_BIN_S, result.times_s[-1] / MAX_BIN_COUNT)
    bins = (result.times_s[is_scored] / bin_s).astype(int)
    counts = np.bincount(bins)
    centres_s = (np.arange(len(counts)) + 0.5) * bin_s
    for values_mm, colour, label in (
        (result.error_mm, BLUE, "error"),
        (result.uncertainty_mm, ORANGE, "stated uncertainty"),
    ):
        mean_mm2 = np.bincount(bins, values_mm[is_scored] ** 2) / np.where(counts, counts, np.nan)
        panel.plot(centres_s, mean_mm2**0.5, color=colour, label=label)
    panel.set(xlabel="Time, s", ylabel=f"RMS over {bin_s:.0f} s, mm", ylim=(0, None))
    add_legend(figure, 2)
    return figure
