"""Run report figures and tables of the imaging planes: their geometry, images and shifts."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hil.metrics.timeline import interpolate_target_mm
from hil.recording.record import Record, Snapshot
from hil.reports.figures.tracking import show_image
from hil.reports.html import BLUE, ORANGE, add_legend, create_figure, create_subplots
from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.clock import SECOND
from hil_drivers.geometry.slices import SliceGeometry


def format_plane_rows(record: Record) -> list[list[str]]:
    """Return a table of the geometry of each plane in `record`, with its header first."""

    def format_vector(vector: FloatArray, digits: int) -> str:
        return ", ".join(f"{value:z.{digits}f}" for value in vector)

    header = ["Slice", "View", "Pixel, mm", "Thickness, mm", "First pixel, mm", "Down", "Right"]
    rows = [header]
    for index, plane in enumerate(record.planes):
        angle_deg = plane.obliquity_deg
        rows.append(
            [
                str(index),
                plane.nearest_view + f", {angle_deg:.1f}° oblique" * bool(angle_deg >= 0.05),
                " × ".join(f"{size_mm:.3g}" for size_mm in plane.pixel_mm),
                f"{plane.thickness_mm:g}" if plane.thickness_mm else "unknown",
                format_vector(plane.origin_mm, 1),
                *(format_vector(axis, 2) for axis in plane.axes),
            ]
        )
    return rows


def plot_anatomy(record: Record) -> Figure:
    """Plot the snapshots of `record`, with the tracked contour, the target and any focus."""
    column_count = max(len(record.snapshots), 3)
    figure = create_figure(min(5.4, 0.9 + 14 / column_count))
    titles = ["Reference frame", *["Highest", "Lowest"] * column_count]
    panels = figure.subplots(1, column_count)
    for panel, snapshot, title in zip(panels, record.snapshots, titles, strict=False):
        plane = record.geometry if snapshot.slice is None else record.planes[snapshot.slice]
        _draw_snapshot(panel, record, snapshot, plane)
        time_s = snapshot.time_ns / SECOND
        panel.set_title(f"{title}\n{plane.nearest_view}, {time_s:.1f} s", fontsize="medium")
    for panel in panels[len(record.snapshots) :]:
        panel.set_axis_off()
    handles = panels[min(len(record.snapshots) - 1, 1)].get_legend_handles_labels()
    figure.legend(*handles, loc="outside upper center", ncols=3, frameon=False)
    return figure


def _draw_snapshot(panel: Axes, record: Record, snapshot: Snapshot, plane: SliceGeometry) -> None:
    time_ns = np.array([snapshot.time_ns])
    show_image(panel, snapshot.image, plane.pixel_mm)
    if snapshot.contour_px is not None:
        outline_px = np.vstack([snapshot.contour_px, snapshot.contour_px[:1]])
        panel.plot(*outline_px.T[::-1], color="#5fe08f", linewidth=1, label="tracked contour")
    row, col = plane.to_pixel(interpolate_target_mm(record, time_ns)[0])
    panel.plot(col, row, "+", color="#2196f3", markersize=11, label="target")
    if snapshot.time_ns >= record.treatment_ns[0] and not record.mlc:
        focus_mm = record.device.values["focus_mm"][record.device.find_readback_indices(time_ns)[0]]
        row, col = plane.to_pixel(focus_mm)
        panel.plot(col, row, "o", color=ORANGE, fillstyle="none", label="focus")


def plot_slice_tracking(record: Record) -> Figure:
    """Plot each plane's shift in `record`, and the target's position along its normal."""
    count = len(record.planes)
    figure, panels = create_subplots(0.8 + 1.5 * count, count, 1, sharex=True)
    times_ns, slices, shifts_mm = map(
        record.get_frame_column, ("acquired_ns", "slice", "slice_shift_mm")
    )
    for index, (panel, plane) in enumerate(zip(panels, record.planes, strict=True)):
        own_ns = times_ns[slices == index].astype(np.int64)
        heights_mm = plane.compute_height_mm(interpolate_target_mm(record, own_ns))
        panel.plot(own_ns / SECOND, heights_mm, color=BLUE, linewidth=1.4, label="target")
        panel.plot(own_ns / SECOND, shifts_mm[slices == index], color=ORANGE, lw=0.9, label="plane")
        panel.set(ylabel=f"{plane.nearest_view.capitalize()}, mm", xmargin=0)
    panels[-1].set_xlabel("Time, s")
    add_legend(figure, 2, panels[0])
    return figure
