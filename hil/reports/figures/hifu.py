"""Run report figures of HIFU temperature, power and thermal dose."""

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Circle

from hil.metrics.timeline import Timeline
from hil.reports.figures.tracking import shade_holds
from hil.reports.html import BLUE, GREY, ORANGE, RED, add_legend, create_subplots
from hil_drivers.core.clock import SECOND
from hil_drivers.physics.thermal_dose import LETHAL_CEM43
from hil_scenarios.modalities.hifu import HeatRecord

# For each section: its title, and the axis labels of its rows and columns.
SECTION_LABELS = (
    ("Across the beam", "Right to left, mm", "Foot to head, mm"),
    ("Along the beam", "Front to back, mm", "Foot to head, mm"),
)
DOSE_RANGE_CEM43 = 0.1, 1e5
TARGET_COLOUR, LESION_COLOUR = "#3ddc84", "#35c5ff"


def plot_temperature(timeline: Timeline, heat: HeatRecord) -> Figure:
    """Plot the control voxel's temperature rise in `heat`, and the emitted power in `timeline`."""
    figure, (temperature_panel, power_panel) = create_subplots(
        5, 2, sharex=True, height_ratios=(2, 1)
    )
    measured_s, true_s, time_s = (
        heat.measured_ns / SECOND,
        heat.time_ns / SECOND,
        timeline.time_ns / SECOND,
    )
    for mask, style, label in (
        (heat.trusted, ".", "measured"),
        (~heat.trusted, "x", "rejected"),
    ):
        if mask.any():
            temperature_panel.plot(
                measured_s[mask], heat.measured_c[mask], style, color=GREY, ms=3, label=label
            )
    temperature_panel.plot(true_s, heat.voxel_c, color=BLUE, linewidth=2, label="true, voxel mean")
    temperature_panel.plot(
        true_s, heat.centre_c, color=RED, linewidth=1, label="true, voxel centre"
    )
    if np.isfinite(heat.wanted_c).any():
        temperature_panel.plot(true_s, heat.wanted_c, "--", color=ORANGE, label="setpoint")
    temperature_panel.set(ylabel="Temperature rise, °C", xlim=(time_s[0] - 1, time_s[-1]))
    assert timeline.power_w is not None
    power_panel.plot(time_s, timeline.power_w, color=BLUE, linewidth=0.7)
    power_panel.set(xlabel="Time, s", ylabel="Emitted power, W", ylim=(0, None))
    shade_holds(power_panel, time_s, timeline.hold)
    add_legend(figure, 6)
    return figure


def plot_dose(heat: HeatRecord) -> Figure:
    """Plot the two thermal dose sections in `heat`, with the target and the lethal isodose line."""
    figure, panels = create_subplots(4.8, 1, 2)
    colour_norm = LogNorm(*DOSE_RANGE_CEM43)
    for panel, section, (title, x_label, y_label) in zip(
        panels, heat.sections, SECTION_LABELS, strict=True
    ):
        offsets_mm, dose_cem43 = (
            section.offsets_mm,
            np.maximum(section.dose_cem43.T, colour_norm.vmin or 0),
        )
        image = panel.pcolormesh(
            offsets_mm, offsets_mm, dose_cem43, cmap="inferno", norm=colour_norm
        )
        if dose_cem43.max() > LETHAL_CEM43:
            panel.contour(offsets_mm, offsets_mm, dose_cem43, [LETHAL_CEM43], colors=LESION_COLOUR)
        panel.add_patch(
            Circle((0, 0), heat.target_radius_mm, fill=False, color=TARGET_COLOUR, lw=1.5)
        )
        panel.set(title=title, xlabel=x_label, ylabel=y_label, aspect="equal")
    figure.colorbar(image, ax=panels, label="True dose, CEM43", extend="both")
    handles = [Line2D([], [], color=colour) for colour in (TARGET_COLOUR, LESION_COLOUR)]
    figure.legend(
        handles, ["target", "240 CEM43"], loc="outside upper left", ncols=2, frameon=False
    )
    return figure
