"""Run report figures of the trajectories, tracking error, latency and anatomy."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hil.metrics.latency_stages import compute_frame_stages
from hil.metrics.timeline import (
    Timeline,
    collect_from_chunks,
    compute_sample_times,
    sample_timeline,
)
from hil.recording.record import Record
from hil.recording.result import Metrics
from hil.reports.html import BLUE, GREEN, ORANGE, RED, add_legend, create_figure, create_subplots
from hil_controllers.beam_hold import BeamHoldReason
from hil_drivers.core.arrays import AnyArray, BoolArray, FloatArray, IntArray
from hil_drivers.core.clock import SECOND
from hil_scenarios.config.limits import Limits

AXES = ((2, "Foot to head, mm"), (1, "Front to back, mm"), (0, "Right to left, mm"))
HOLD_COLOURS = {
    BeamHoldReason.GATED: "#d9dde3",
    BeamHoldReason.STALE: "#e5d4f5",
    BeamHoldReason.OUT_OF_RANGE: "#ffe9b3",
    BeamHoldReason.SUDDEN_MOTION: "#bfe8d4",
    BeamHoldReason.LEAVES: "#ffe9b3",
    BeamHoldReason.THERMOMETRY: "#cfe6f9",
}
STAGE_COLOURS = {  # by the prefix of a stage's name
    "acquisition": BLUE,
    "transport": GREEN,
    "processor queue": "#7b52ab",
    "processing": ORANGE,
}
DEFAULT_HOLD_COLOUR = "#f9cfcf"
CLOSE_UP_NS = 6 * SECOND
DECIMATION_BINS = 2000  # a curve is reduced to its minimum and maximum in each bin


def decimate_timeline(record: Record) -> Timeline:
    """Return the timeline of `record`, downsampled with every peak and state change preserved."""
    bin_size = max(record.treatment_ms // DECIMATION_BINS, 1)
    return sample_timeline(
        record,
        collect_from_chunks(
            record, lambda timeline: timeline.time_ns[_select_decimated_indices(timeline, bin_size)]
        ),
    )


def _select_decimated_indices(timeline: Timeline, bin_size: int) -> IntArray:
    """Return the indices of the end points, the state changes and each bin's extrema."""
    if not (sample_count := len(timeline.time_ns)):
        return np.empty(0, int)
    error_mm = np.where(timeline.beam_on, timeline.error_mm, np.nan)
    optional_curves = (
        timeline.target_mm,
        timeline.focus_mm,
        error_mm,
        timeline.power_w,
        timeline.wrong_mm2,
        timeline.floor_mm2,
    )
    curves = np.column_stack([curve for curve in optional_curves if curve is not None])
    states = np.column_stack([timeline.hold, timeline.beam_on, np.isnan(curves)])
    change_indices = np.flatnonzero(np.diff(states, axis=0).any(axis=1))
    bins = np.pad(curves, ((0, -sample_count % bin_size), (0, 0)), "edge").reshape(
        -1, bin_size, len(curves.T)
    )
    bin_starts = np.arange(0, sample_count, bin_size)[:, None]
    extremum_indices = [
        bin_starts + np.fmax(sign * bins, -np.inf).argmax(axis=1) for sign in (1, -1)
    ]
    return np.unique(
        np.r_[0, sample_count - 1, change_indices, change_indices + 1, np.ravel(extremum_indices)]
    )


def plot_paths(record: Record, timeline: Timeline, in_plane: bool) -> Figure:
    """Plot the target and beam positions in `timeline`, with a close-up of the largest error.

    With `in_plane`, a patient axis that is normal to the slice is omitted.
    """
    figure, normal = create_figure(6), record.geometry.normal
    # A recording has no information about the axis normal to its slice.
    visible_axes = [
        (axis, label) for axis, label in AXES if not (in_plane and abs(normal[axis]) > 0.999)
    ]
    heights = [2] + [1] * (len(visible_axes) - 1)
    panels = figure.subplots(
        len(visible_axes),
        2,
        sharex="col",
        squeeze=False,
        width_ratios=(5, 2),
        height_ratios=heights,
    )
    centre_mm = _compute_mean_focus_mm(timeline)
    for column, interval in zip(
        panels.T, (timeline, _sample_around_max_error(record, timeline)), strict=True
    ):
        time_s = interval.time_ns / SECOND
        for panel, (axis, _) in zip(column, visible_axes, strict=True):
            draw_target_and_beam(
                panel,
                time_s,
                *(np.array([interval.target_mm, interval.focus_mm]) - centre_mm)[..., axis],
            )
            shade_holds(panel, time_s, interval.hold)
            panel.margins(x=0)
        column[-1].set_xlabel("Time, s")
    for panel, (_, label) in zip(panels[:, 0], visible_axes, strict=True):
        panel.set_ylabel(label)
    panels[0, 1].set_title("Around the largest error", fontsize="medium")
    add_legend(figure, 6, panels[0, 0])
    return figure


def draw_target_and_beam(
    panel: Axes, times: AnyArray, target: FloatArray, beam: FloatArray
) -> None:
    """Draw the `target` and `beam` positions against `times` on `panel`."""
    panel.plot(times, target, color=BLUE, linewidth=2, label="target")
    panel.plot(times, beam, color=ORANGE, linewidth=0.9, label="beam")


def _compute_mean_focus_mm(timeline: Timeline) -> FloatArray:
    """Return the time-weighted mean of the finite focus positions in `timeline`."""
    is_finite, durations_ns = (
        np.isfinite(timeline.focus_mm[:, 0]),
        np.diff(timeline.time_ns, append=timeline.time_ns[-1] + 1),
    )
    return np.average(timeline.focus_mm[is_finite], axis=0, weights=durations_ns[is_finite])


def _sample_around_max_error(record: Record, timeline: Timeline) -> Timeline:
    """Return `CLOSE_UP_NS` of `record` at full resolution, around the largest beam-on error."""
    start_ns, end_ns = record.treatment_ns
    max_error_ns = timeline.time_ns[np.argmax(np.nan_to_num(timeline.error_mm) * timeline.beam_on)]
    from_ns = max(min(max_error_ns - CLOSE_UP_NS // 2, end_ns - CLOSE_UP_NS), start_ns)
    return sample_timeline(record, compute_sample_times(record, from_ns, from_ns + CLOSE_UP_NS))


def plot_error(
    timeline: Timeline, scored_mm: FloatArray, metrics: Metrics, limits: Limits
) -> Figure:
    """Plot the beam-on error of `timeline` over time, and the percentiles of `scored_mm`.

    Horizontal lines mark the RMS error in `metrics` and its limit in `limits`.
    """
    figure, (time_panel, percentile_panel) = create_subplots(
        3, 1, 2, sharey=True, width_ratios=(5, 2)
    )
    time_s, error_mm = (
        timeline.time_ns / SECOND,
        np.where(timeline.beam_on, timeline.error_mm, np.nan),
    )
    time_panel.plot(time_s, error_mm, color=BLUE, linewidth=0.6)
    shade_holds(time_panel, time_s, timeline.hold)
    _shade_intervals(
        time_panel,
        time_s,
        timeline.beam_on & np.isnan(timeline.target_mm[:, 0]),
        "#e6e6e6",
        "no reference",
    )
    time_panel.set(xlabel="Time, s", ylabel="Error with the beam on, mm", xmargin=0)
    percent = np.linspace(0, 100, 501)
    percentile_panel.plot(percent, np.percentile(scored_mm, percent), color=BLUE)
    percentile_panel.set(xlabel="Percentile of beam-on time", xlim=(0, 101))
    for panel in (time_panel, percentile_panel):
        panel.axhline(limits.error_mm_rms, color=RED, linestyle="--", label="RMS limit")
        panel.axhline(metrics["error_mm_rms"], color=ORANGE, label="RMS")
    percentile_panel.set_ylim(bottom=0)
    add_legend(figure, 6, time_panel)
    return figure


def plot_latency(record: Record, limits: Limits) -> Figure:
    """Plot the latency in `record` against the limit in `limits`.

    One panel has the stages of the median and slowest processed frames, and one the latency over
    time.
    """
    figure, (stage_panel, time_panel) = create_subplots(2.8, 1, 2, width_ratios=(4, 3))
    delays = compute_frame_stages(record)
    is_processed = np.array([frame.commanded_ns is not None for frame in delays.frames])
    latency_ms = delays.latency_ms[is_processed]
    sorted_indices = np.flatnonzero(is_processed)[np.argsort(latency_ms)]
    selected_indices, left_ms = sorted_indices[[-1, len(sorted_indices) // 2]], np.zeros(2)
    for name, colour in STAGE_COLOURS.items():
        stages_ms = [ms for stage, ms in delays.stages_ms.items() if stage.startswith(name)]
        widths_ms = np.nansum(stages_ms, axis=0)[selected_indices]
        bar = stage_panel.barh(
            ["maximum", "median"], widths_ms, left=left_ms, color=colour, label=name
        )
        labels = [f"{ms:.1f}" if ms > 0.04 * latency_ms.max() else "" for ms in widths_ms]
        stage_panel.bar_label(bar, labels, label_type="center", color="white", fontsize="small")
        left_ms = left_ms + widths_ms
    stage_panel.axvline(limits.latency_ms, color=RED, linestyle="--")
    stage_panel.set(xlabel="Time since the k-space centre, ms", ylabel="Processed frame")
    stage_panel.set_xlim(0, 1.05 * max(limits.latency_ms, *left_ms))
    acquired_s = np.array([frame.acquired_ns for frame in delays.frames]) / SECOND
    time_panel.plot(acquired_s[is_processed], latency_ms, ".", color=ORANGE, markersize=2)
    if not is_processed.all():
        time_panel.plot(
            acquired_s[~is_processed],
            delays.latency_ms[~is_processed],
            "x",
            color=RED,
            label="unprocessed frame",
        )
    time_panel.axhline(limits.latency_ms, color=RED, linestyle="--", label="latency limit")
    time_panel.set(xlabel="Time, s", ylabel="Latency, ms")
    time_panel.set_ylim(0, 1.1 * time_panel.get_ylim()[1])
    figure.legend(loc="outside upper center", ncols=6, frameon=False)
    return figure


def show_image(panel: Axes, image: AnyArray, pixel_mm: tuple[float, float]) -> None:
    """Show `image` on `panel` in greyscale, with the aspect ratio of `pixel_mm` (row, column)."""
    max_intensity = np.percentile(image, 99.5)
    panel.imshow(image, cmap="gray", vmin=0, vmax=max_intensity, aspect=pixel_mm[0] / pixel_mm[1])
    panel.set(xticks=[], yticks=[])


def shade_holds(panel: Axes, time_s: FloatArray, holds: AnyArray) -> None:
    """Shade the beam holds on `panel`; `holds` has a `BeamHoldReason` for each of `time_s`."""
    for hold in map(BeamHoldReason, np.unique(holds[holds > BeamHoldReason.LEARNING])):
        label = f"off: {hold.display_name}"
        _shade_intervals(
            panel, time_s, holds == hold, HOLD_COLOURS.get(hold, DEFAULT_HOLD_COLOUR), label
        )


def _shade_intervals(
    panel: Axes, time_s: FloatArray, mask: BoolArray, colour: str, label: str
) -> None:
    """Shade the full height of `panel` over the intervals of `time_s` where `mask` is true."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
    starts_s, ends_s = time_s[edges[::2]], time_s[edges[1::2] - 1]
    spans = list(zip(starts_s, ends_s - starts_s, strict=True))
    if spans:
        full_height = panel.get_xaxis_transform()
        panel.broken_barh(spans, (0, 1), transform=full_height, color=colour, label=label)
