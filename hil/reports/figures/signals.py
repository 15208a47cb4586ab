"""The figure of the signals that plug-ins logged."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from hil.metrics.timeline import Timeline
from hil.recording.signals import Signal
from hil.reports.figures.tracking import DECIMATION_BINS, shade_holds
from hil.reports.html import add_legend, create_subplots
from hil_drivers.core.arrays import FloatArray, IntArray
from hil_drivers.core.clock import SECOND

MAX_MARKED_SAMPLES = 300  # up to this count each sample has a marker, so that a lone one shows


def plot_signals(signals: Mapping[str, Signal], timeline: Timeline) -> Figure:
    """Plot each of `signals` in a panel of its own, over the beam holds of `timeline`."""
    figure, _ = create_subplots(0.8 + 1.4 * len(signals), len(signals), sharex=True)
    for panel, (name, signal) in zip(figure.axes, signals.items(), strict=True):
        marker, lines = "." if len(signal.time_ns) <= MAX_MARKED_SAMPLES else "", []
        for values in np.atleast_2d(signal.values.T):
            indices = _select_extremum_indices(values)
            time_s = signal.time_ns[indices] / SECOND
            lines += panel.plot(time_s, values[indices], marker=marker, linewidth=0.9)
        if len(lines) > 1:
            labels = [f"[{index}]" for index in range(len(lines))]
            panel.legend(lines, labels, loc=(1.01, 0), ncols=-(-len(lines) // 4), frameon=False)
        if timeline.time_ns.size:
            shade_holds(panel, timeline.time_ns / SECOND, timeline.hold)
        panel.set_title(name, loc="left", fontsize="medium")
    figure.axes[-1].set_xlabel("Time, s")
    if figure.axes[0].get_legend_handles_labels()[0]:
        add_legend(figure, 6, figure.axes[0])
    return figure


def _select_extremum_indices(values: FloatArray) -> IntArray:
    """Return the indices of the minimum and the maximum in each bin of `values`."""
    bin_size = max(len(values) // DECIMATION_BINS, 1)
    bins = np.pad(values, (0, -len(values) % bin_size), "edge").reshape(-1, bin_size)
    offsets = [np.fmax(sign * bins, -np.inf).argmax(axis=1) for sign in (1, -1)]
    return np.unique(np.arange(0, len(values), bin_size) + offsets)
