"""Run report figure of the commissioning latency test."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from hil.metrics.latency_test import LatencyTest, project_on_axis, sample_around_steps
from hil.metrics.timeline import Timeline, compute_sample_times, sample_timeline
from hil.reports.figures.tracking import draw_target_and_beam
from hil.reports.html import GREEN, GREY, create_figure
from hil_drivers.core.arrays import IntArray
from hil_drivers.core.clock import SECOND

MAX_STEPS = 200


def plot_latency_test(test: LatencyTest) -> Figure:
    """Plot one sinusoid cycle of `test`, and its mean steps out of and into the gate."""
    figure, record = create_figure(3.4), test.record
    sinusoid_panel, *step_panels = figure.subplots(1, 3, width_ratios=(4, 3, 3))
    sinusoid_panel.set(
        title="Sinusoid", xlabel="Time, s", ylabel="Displacement from home, mm", xmargin=0
    )
    for cycle_ns in test.list_cycles_ns()[:1]:
        timeline = sample_timeline(record, compute_sample_times(record, *cycle_ns))
        draw_target_and_beam(
            sinusoid_panel,
            timeline.time_ns / SECOND,
            *project_on_axis(timeline, test.axis) - record.home_mm @ test.axis,
        )
    offsets_ms = np.arange(-300, test.step_period_ms - 300)
    crossings = test.find_gate_crossings() or (np.empty(0, int),) * 2
    for panel, direction, crossing_indices in zip(
        step_panels, ("out of", "into"), crossings, strict=True
    ):
        if timelines := sample_around_steps(record, crossing_indices[:MAX_STEPS], offsets_ms):
            panel.set_title(f"{len(timelines)} steps {direction} the gate")
            _draw_mean_step(panel, timelines, offsets_ms, test)
        else:
            panel.set_axis_off()
    handles = {
        str(handle.get_label()): handle
        for panel in figure.axes
        for handle in panel.get_legend_handles_labels()[0]
    }
    figure.legend(handles.values(), handles, loc="outside upper left", ncols=3, frameon=False)
    return figure


def _draw_mean_step(
    panel: Axes, timelines: list[Timeline], offsets_ms: IntArray, test: LatencyTest
) -> None:
    """Draw the mean of `timelines`, one per step, against `offsets_ms` from the gate crossing.

    The mean beam position is drawn only where the beam was on in every step.
    """
    target_and_beam_mm = np.mean(
        [project_on_axis(timeline, test.axis) for timeline in timelines], axis=0
    )
    draw_target_and_beam(panel, offsets_ms, *target_and_beam_mm - test.record.home_mm @ test.axis)
    panel.axvline(0, color=GREY, linewidth=0.7)
    panel.set(xlabel="Time since the gate crossing, ms", xmargin=0)
    beam_on_panel = panel.twinx()
    beam_on_percent = 100 * np.mean([timeline.beam_on for timeline in timelines], axis=0)
    beam_on_panel.plot(
        offsets_ms, beam_on_percent, color=GREEN, label="steps with the beam on, % (right)"
    )
    beam_on_panel.set(ylim=(-5, 105), xmargin=0)
    beam_on_panel.tick_params(axis="y", colors=GREEN)
