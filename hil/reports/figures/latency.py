"""Figures of the commissioning page: the timeline of one frame, and the tail of the latency."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from hil.metrics.latency_stages import FrameDelays
from hil.reports.html import BLUE, GREY, ORANGE, RED, add_legend, create_subplots
from hil_drivers.core.clock import SECOND

# By limit key and field of `FrameDelays`: the label, and the colour of its limit.
DELAY_STYLES = {"latency_ms": ("latency", RED), "end_to_end_ms": ("end-to-end latency", BLUE)}


def plot_frame_timeline(
    stages_ms: Mapping[str, float], medians_ms: Mapping[str, float], limits: Mapping[str, Any]
) -> Figure:
    """Plot one frame's time in each of `stages_ms`, over the stages' `medians_ms` and `limits`."""
    figure, panel = create_subplots(1.3 + 0.38 * len(stages_ms))
    names, durations_ms = list(stages_ms), np.array(list(stages_ms.values()))
    ends_ms, rows = np.cumsum(durations_ms), np.arange(len(names))
    starts_ms, typical_ms = ends_ms - durations_ms, [medians_ms.get(name, 0) for name in names]
    panel.barh(rows - 0.1, durations_ms, 0.5, starts_ms, color=ORANGE, label="this frame")
    panel.barh(rows + 0.25, typical_ms, 0.14, starts_ms, color=GREY, label="the stage's median")
    for row, duration_ms, end_ms in zip(rows, durations_ms, ends_ms, strict=True):
        panel.annotate(
            f"{duration_ms:.1f} ms, until {end_ms:.1f}",
            (end_ms, row - 0.1),
            xytext=(5, 0),
            textcoords="offset points",
            va="center",
            fontsize="small",
            bbox={"color": "white", "pad": 1},
            zorder=4,
        )
    for key, (label, colour) in DELAY_STYLES.items():
        if limits.get(key):
            panel.axvline(limits[key], c=colour, ls="--", label=f"limit on {label}")
    panel.set_yticks(rows, names)
    panel.invert_yaxis()
    panel.set_xlim(0, max(1.2 * ends_ms[-1], panel.get_xlim()[1]))
    panel.set_xlabel("Time since the k-space centre, ms")
    add_legend(figure, 4)
    return figure


def plot_latency_tail(
    shown: FrameDelays, runs: Sequence[FrameDelays], limits: Mapping[str, Any]
) -> Figure:
    """Plot the delays of `shown` over time, and their exceedance in all `runs`, with `limits`."""
    figure, (time_panel, tail_panel) = create_subplots(3.4, 1, 2, width_ratios=(3, 2))
    time_s = np.array([frame.acquired_ns for frame in shown.frames]) / SECOND
    for key, (label, colour) in reversed(DELAY_STYLES.items()):
        time_panel.plot(time_s, getattr(shown, key), ".", color=colour, markersize=2.5)
        delays_ms = np.concatenate([getattr(run, key) for run in runs])
        delays_ms = np.sort(delays_ms[np.isfinite(delays_ms)])
        fractions = np.linspace(1, 0, len(delays_ms), endpoint=False)
        tail_panel.step(delays_ms, fractions, color=colour, label=label)
        if limits.get(key):
            time_panel.axhline(limits[key], color=colour, linestyle="--", linewidth=1)
            tail_panel.axvline(limits[key], color=colour, linestyle="--", linewidth=1)
    time_panel.set(xlabel="Time, s", ylabel="Delay, ms", ylim=(0, 1.05 * time_panel.get_ylim()[1]))
    tail_panel.set(xlabel="Delay, ms", ylabel="Frames with at least that delay", yscale="log")
    tail_panel.yaxis.set_major_formatter(PercentFormatter(1, decimals=2))
    tail_panel.grid(color=GREY, alpha=0.25)
    add_legend(figure, 2)
    return figure
