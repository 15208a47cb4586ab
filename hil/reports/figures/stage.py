"""The figure in the report of `hil stage play`."""

import numpy as np
from matplotlib.figure import Figure

from hil.reports.html import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    RED,
    create_subplots,
)
from hil_drivers.core.arrays import FloatArray


def plot_stage_motion(
    times_s: FloatArray, commanded_mm: FloatArray, reported_mm: FloatArray
) -> Figure:
    """Plot (sample, axis) `commanded_mm` and `reported_mm`, and their distance, over `times_s`."""
    figure, (motion_panel, deviation_panel) = create_subplots(
        6, 2, sharex=True, height_ratios=[2, 1]
    )
    lines = motion_panel.plot(times_s, commanded_mm, color=GREY, linewidth=4, alpha=0.4)
    lines[0].set_label("commanded")
    for axis, positions_mm in enumerate(reported_mm.T):
        colour, label = (BLUE, ORANGE, GREEN)[axis % 3], f"reported, axis {axis + 1}"
        motion_panel.plot(times_s, positions_mm, color=colour, linewidth=1, label=label)
    motion_panel.set(ylabel="Position (mm)")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    distance_mm = np.linalg.norm(reported_mm - commanded_mm, axis=1)
    deviation_panel.plot(times_s, distance_mm, color=RED, linewidth=0.7)
    deviation_panel.set(xlabel="Time (s)", ylabel="Deviation (mm)", ylim=(0, None))
    return figure
