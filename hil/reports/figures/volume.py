"""Run report figures of the 3D target forecast."""

from collections.abc import Mapping, Sequence
from math import ceil

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hil.recording.record import Record, SliceView
from hil.reports.figures.tracking import show_image
from hil.reports.html import BLUE, ORANGE, RED, add_legend, create_figure, create_subplots
from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.clock import SECOND
from hil_scenarios.config.limits import Limits

TRUE_COLOUR, MARGIN_MM, MAX_COLUMNS = "#5fe08f", 25, 5


def plot_forecast_scores(record: Record, limits: Limits) -> Figure:
    """Plot each forecast's Dice score and centroid error in `record`, with their `limits`."""
    figure, panels = create_subplots(3.6, 2, sharex=True)
    time_ns, dice, centroid_mm = record.forecasts.T
    for panel, values, limit, label in (
        (panels[0], dice, limits.dice_3d, "3D Dice"),
        (panels[1], centroid_mm, limits.centroid_mm_mean, "Centroid error, mm"),
    ):
        panel.plot(time_ns / SECOND, values, ".", color=BLUE, markersize=2)
        panel.axhline(values.mean(), color=ORANGE, label="mean")
        if limit:
            panel.axhline(limit, color=RED, linestyle="--", label="limit on the mean")
        for i, change_ns in enumerate(record.pattern_changes_ns):
            panel.axvline(
                change_ns / SECOND, color="k", label=None if i else "pattern change detected"
            )
        panel.set(ylabel=label, xmargin=0)
    panels[1].set(xlabel="Time, s", ylim=(0, None))
    add_legend(figure, 3, panels[0])
    return figure


def plot_slice_views(views: Sequence[SliceView], pixel_mm: tuple[float, float]) -> Figure:
    """Plot the true and forecast contours on each of `views`, whose pixel size is `pixel_mm`."""
    contours = [
        {"truth": (view.true_px, TRUE_COLOUR), "forecast": (view.forecast_px, ORANGE)}
        for view in views
    ]
    titles = [f"Slice {view.slice}, at {view.time_ns / SECOND:.1f} s" for view in views]
    return plot_contours_on_slices([view.image for view in views], contours, titles, pixel_mm)


def plot_contours_on_slices(
    images: Sequence[FloatArray],
    contours: Sequence[Mapping[str, tuple[FloatArray | None, str]]],
    titles: Sequence[str],
    pixel_mm: tuple[float, float],
) -> Figure:
    """Plot `images` in a grid with `titles`, each cropped to the region of all the contours.

    For each image, `contours` maps a legend label to an (n, 2) contour in pixels (or None) and its
    colour. `pixel_mm` is the (row, column) pixel size.
    """
    row_count = ceil(len(images) / MAX_COLUMNS)
    figure = create_figure(2.4 * row_count + 0.4)
    contours_px = [
        points_px
        for image_contours in contours
        for points_px, _ in image_contours.values()
        if points_px is not None
    ]
    panels, handles = (
        figure.subplots(row_count, ceil(len(images) / row_count), squeeze=False).ravel(),
        {},
    )
    for panel, image, image_contours, title in zip(panels, images, contours, titles, strict=False):
        show_image(panel, image, pixel_mm)
        panel.set_title(title, fontsize="medium")
        for name, (contour_px, colour) in image_contours.items():
            if contour_px is not None:
                closed_px = np.vstack([contour_px, contour_px[:1]])
                handles[name] = panel.plot(*closed_px.T[::-1], color=colour, linewidth=1.1)[0]
        if contours_px:
            _zoom_to_points(panel, np.vstack(contours_px), MARGIN_MM / np.array(pixel_mm))
    for panel in panels[len(images) :]:
        panel.set_axis_off()
    figure.legend(handles.values(), handles, loc="outside upper left", ncols=7, frameon=False)
    return figure


def _zoom_to_points(panel: Axes, points_px: FloatArray, margin_px: FloatArray) -> None:
    """Set the axis limits of `panel` to the bounding box of `points_px` plus `margin_px`."""
    (top, left), (bottom, right) = points_px.min(0) - margin_px, points_px.max(0) + margin_px
    panel.set(xlim=(left, right), ylim=(bottom, top))
