"""Run report figures of MLC apertures, exposure error and fluence."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from hil.metrics.mlc.apertures import ApertureSeries
from hil.metrics.mlc.exposure import interpolate_leaves
from hil.metrics.timeline import Timeline
from hil.recording.record import VIEW_QUANTILES, Exposure, FluenceMaps, Record
from hil.reports.figures.tracking import shade_holds
from hil.reports.html import BLUE, GREEN, GREY, ORANGE, add_legend, create_figure, create_subplots
from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.clock import SECOND
from hil_drivers.geometry.aperture import Aperture

ALONG_LABEL, ACROSS_LABEL = "Along the leaves, mm", "Across the leaves, mm"
MARGIN_MM, LEAF_MM = 14, 1000  # leaves are drawn long enough to extend past the axes
CROP_THRESHOLD = 0.1  # fluence maps are cropped to this fraction of the planned maximum


def plot_beams_eye_view(record: Record, exposure: Exposure) -> Figure:
    """Plot the leaves in `record` and the ideal aperture at each of `exposure.views`."""
    assert record.mlc
    figure = create_figure(4.3)
    for panel, title, view in zip(
        figure.subplots(1, 3), VIEW_QUANTILES, exposure.views, strict=True
    ):
        time_ns = np.array([view.time_ns])
        actual = interpolate_leaves(record.device, record.mlc.boundaries_mm, time_ns)
        _draw_leaves(panel, actual, Aperture(view.edges_mm, view.spans_mm))
        panel.plot(*view.target_mm, "+", color=BLUE, markersize=11, label="target")
        panel.set(xlabel=ALONG_LABEL, aspect="equal")
        index = record.compute_millisecond_indices(time_ns)[0]
        error_cm2 = (exposure.under_mm2[index] + exposure.over_mm2[index]) / 100
        subtitle = f"{error_cm2:.2f} cm² at {view.time_ns / SECOND:.1f} s"
        panel.set_title(f"{title}: {subtitle}", fontsize="medium")
    figure.axes[0].set_ylabel(ACROSS_LABEL)
    add_legend(figure, 4, figure.axes[0])
    return figure


def _draw_leaves(panel: Axes, actual: ApertureSeries, ideal: Aperture) -> None:
    """Draw the first sample of `actual` and the `ideal` aperture on `panel`."""
    edges_mm, (low_mm, high_mm) = actual.boundaries_mm, actual.leaves_mm[0]
    for bank_mm, side, label in ((low_mm, -1, "leaves"), (high_mm, 1, None)):
        style = {"color": "#c5cad3", "edgecolor": GREY, "linewidth": 0.5, "label": label}
        panel.barh(edges_mm[:-1], side * LEAF_MM, np.diff(edges_mm), bank_mm, align="edge", **style)  # type: ignore[arg-type]
    corner_mm, size_mm = actual.jaws_mm[0, :, 0], np.diff(actual.jaws_mm[0])[:, 0]
    panel.add_patch(Rectangle(tuple(corner_mm), *size_mm, fill=False, linestyle="--", label="jaws"))
    spans_mm = np.repeat([ideal.spans_mm[0], ideal.spans_mm.max(axis=0)], 2, axis=1)
    style = {"color": GREEN, "alpha": 0.45, "linewidth": 0, "label": "ideal aperture"}
    panel.fill_betweenx(np.repeat(ideal.edges_mm, 2)[1:-1], *spans_mm, **style)  # type: ignore[arg-type]
    _set_square_limits(panel, ideal.bounds_mm)


def plot_exposure_error(timeline: Timeline) -> Figure:
    """Plot the exposure error in `timeline`, for the actual leaves and an instantaneous fit."""
    assert timeline.wrong_mm2 is not None
    assert timeline.floor_mm2 is not None
    figure, panel = create_subplots(2.8)
    time_s = timeline.time_ns / SECOND
    for area_mm2, colour, label in (
        (timeline.wrong_mm2, BLUE, "actual leaves"),
        (timeline.floor_mm2, ORANGE, "instantaneous fit"),
    ):
        panel.plot(time_s, area_mm2 / 100, color=colour, linewidth=0.8, label=label)
    shade_holds(panel, time_s, timeline.hold)
    panel.set(xlabel="Time, s", ylabel="Exposure error, cm²", xmargin=0, ylim=(0, None))
    add_legend(figure, 6)
    return figure


def plot_fluence(maps: FluenceMaps) -> Figure:
    """Plot the planned and delivered fluence in `maps`, and their difference."""
    figure, panels = create_subplots(4, 1, 3, sharex=True, sharey=True)
    planned, delivered = maps.planned_mu, maps.delivered_mu
    max_mu, extent = planned.max() or 1, tuple(maps.bounds_mm.ravel())
    difference_percent = 100 * (delivered - planned) / max_mu
    range_percent = max(np.abs(difference_percent).max(), 5)
    for panel, values, title in (
        (panels[0], planned, "Planned"),
        (panels[1], delivered, "Delivered"),
    ):
        image = panel.imshow(values, "inferno", origin="lower", extent=extent, vmin=0, vmax=max_mu)
        panel.set(title=title, xlabel=ALONG_LABEL)
    figure.colorbar(image, ax=panels[:2], label="MU", shrink=0.7)
    image = panels[2].imshow(
        difference_percent,
        "RdBu_r",
        origin="lower",
        extent=extent,
        vmin=-range_percent,
        vmax=range_percent,
    )
    figure.colorbar(image, ax=panels[2], label="% of the planned maximum", shrink=0.7)
    panels[2].set(title="Delivered − planned", xlabel=ALONG_LABEL)
    panels[0].set_ylabel(ACROSS_LABEL)
    pixel_indices = np.argwhere(np.maximum(planned, delivered) >= CROP_THRESHOLD * planned.max())[
        :, ::-1
    ]
    relative_bounds = (
        np.column_stack([pixel_indices.min(axis=0), pixel_indices.max(axis=0) + 1])
        / np.array(planned.shape)[::-1, None]
    )
    _set_square_limits(panels[0], maps.bounds_mm[:, :1] + relative_bounds * np.diff(maps.bounds_mm))
    return figure


def _set_square_limits(panel: Axes, bounds_mm: FloatArray) -> None:
    """Set the axis limits of `panel` to a square around the (2, 2) `bounds_mm`, plus a margin."""
    half_width_mm = np.diff(bounds_mm).max() / 2 + MARGIN_MM
    along, across = (bounds_mm.mean(axis=1)[:, None] + [-half_width_mm, half_width_mm]).tolist()
    panel.set(xlim=along, ylim=across)
