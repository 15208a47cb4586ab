"""The report of the direct-PCA reproduction, with the paper's Figs. 1-6."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from hil.reports.figures.tracking import show_image
from hil.reports.html import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    RED,
    create_figure,
    create_subplots,
    write_page,
)
from hil.studies.reproduction.common import Reproduction, draw_grouped_bars
from hil.studies.reproduction.direct_pca.experiments import (
    ESTIMATOR_FACTORIES,
    LEVEL_COUNTS,
    MODE_COUNTS,
    UNCORRECTED,
    MethodComparison,
    ModeLevelSweep,
    TemperatureStability,
)
from hil.studies.reproduction.direct_pca.subjects import (
    LEARNING_S,
    DirectPcaSubject,
    ThermometryData,
)
from hil_controllers.estimation.motion_modes import compute_spectrum, get_frame_times_s, label_modes
from hil_drivers.core.arrays import FloatArray
from hil_simulators.mr.scanner import apply_signal_loss

METHOD_COLOURS = dict(
    zip(ESTIMATOR_FACTORIES, (GREY, "#222222", BLUE, "#8fc1ea", ORANGE), strict=True)
)


def plot_modes(subject: DirectPcaSubject) -> Figure:
    """Plot Fig. 1: the magnitude, time series and spectrum of the first six modes of `subject`."""
    training_set = subject.training_set
    figure, panels = create_subplots(6.6, 3, 6, height_ratios=(2.4, 1, 1), sharey="row")
    learning_s, pixel_mm = (
        get_frame_times_s(training_set.frames),
        subject.frames[0].geometry.pixel_mm,
    )
    modes = training_set.modes
    labels = label_modes(modes.coefficients, learning_s)
    for k, (image_panel, time_panel, spectrum_panel) in enumerate(panels.T):
        norm = np.where(training_set.roi, np.linalg.norm(modes.basis[k], axis=0), np.nan)
        show_image(image_panel, training_set.reference[0], pixel_mm)
        image_panel.imshow(norm, cmap="inferno", alpha=0.6, vmin=0, aspect=image_panel.get_aspect())
        image_panel.contour(subject.organ_mask, [0.5], colors="white", linewidths=0.6)
        image_panel.set_title(f"Mode {k + 1}: {labels[k]}", fontsize="medium")
        time_panel.plot(learning_s, modes.coefficients[:, k], color=BLUE, linewidth=1)
        spectrum_panel.plot(
            *compute_spectrum(modes.coefficients[:, k], learning_s), color=BLUE, linewidth=1
        )
        time_panel.set_xlabel("Time, s")
        spectrum_panel.set_xlabel("Frequency, Hz")
    panels[1, 0].set_ylabel("Descriptor")
    panels[2, 0].set_ylabel("Amplitude")
    return figure


def plot_sweep(sweep: ModeLevelSweep) -> Figure:
    """Plot Fig. 2: the error in `sweep` against the mode count, for each method and level count."""
    elapsed_s = sweep.frame_times_s - LEARNING_S
    figure, panels = create_subplots(5, 2, len(LEVEL_COUNTS), sharex=True, sharey=True)
    windows = {"learning": (elapsed_s < 0, "k--")}
    for thirds, colour in zip((1, 2, 3), (RED, GREEN, BLUE), strict=True):
        end_s = elapsed_s[-1] * thirds / 3
        windows[f"first {end_s:.0f} s"] = (elapsed_s >= 0) & (elapsed_s <= end_s), colour
    for row, (method, errors_mm) in zip(panels, sweep.agreement_mm.items(), strict=True):
        row[0].set_ylabel(f"{method}\nEndpoint error, mm")
        for panel, level_errors_mm in zip(row, errors_mm, strict=True):
            for label, (window, style) in windows.items():
                panel.plot(MODE_COUNTS, level_errors_mm[:, window].mean(axis=1), style, label=label)
    for level_count, top, bottom in zip(LEVEL_COUNTS, *panels, strict=True):
        top.set_title(f"{level_count} level(s)", fontsize="medium")
        bottom.set(xlabel="Modes, M", xticks=MODE_COUNTS)
    panels[0, 0].set_ylim(bottom=0)
    panels[0, -1].legend()
    return figure


def plot_errors(
    measures: dict[str, dict[str, FloatArray]], tick_labels: list[str], x_label: str
) -> Figure:
    """Plot Fig. 3: one bar chart of each method's errors in mm for each title in `measures`."""
    figure = create_figure(2.8 * len(measures) + 0.3)
    panels = figure.subplots(len(measures), squeeze=False)[:, 0]
    for panel, (title, errors_mm) in zip(panels, measures.items(), strict=True):
        draw_grouped_bars(panel, errors_mm, tick_labels, METHOD_COLOURS)
        panel.set(ylabel=f"{title}, mm", xlabel=x_label)
    return figure


def plot_compute_times(sweep: ModeLevelSweep) -> Figure:
    """Plot Fig. 4: box plots of the compute time per frame in `sweep` against the mode count."""
    figure, panels = create_subplots(3, 1, 2, sharey=True)
    for panel, (method, times_ms) in zip(panels, sweep.compute_ms.items(), strict=True):
        panel.boxplot(times_ms, flierprops={"marker": "+", "markeredgecolor": RED})
        panel.set(title=method, xlabel="Modes, M")
    panels[0].set(ylabel="Time per frame, ms", ylim=(0, None))
    return figure


def plot_thermometry(
    data: ThermometryData,
    stabilities: dict[str, TemperatureStability],
    sd_samples_c: dict[str, FloatArray],
    tick_labels: list[str],
    x_label: str,
) -> Figure:
    """Plot Fig. 5: one subject's SD maps in `stabilities`, and a bar chart of `sd_samples_c`."""
    figure = create_figure(6.6)
    grid = figure.add_gridspec(2, height_ratios=(4, 3))
    top, bottom = map(figure.add_subfigure, (grid[0], grid[1]))
    height_mm, width_mm = data.frames[0].geometry.pixel_mm
    panels = top.subplots(1, len(stabilities))
    for panel, (method, stability) in zip(panels, stabilities.items(), strict=True):
        image = panel.imshow(
            stability.sd_map_c, cmap="inferno", vmin=0, vmax=5, aspect=height_mm / width_mm
        )
        panel.contour(data.liver_mask, [0.5], colors="cyan", linewidths=0.6)
        panel.set(title=method, xticks=[], yticks=[], facecolor=GREY)
    top.colorbar(image, ax=panels, label="Temperature SD, °C", extend="max")
    panel = bottom.subplots()
    draw_grouped_bars(panel, sd_samples_c, tick_labels, METHOD_COLOURS | {UNCORRECTED: GREY})
    panel.set(ylabel="SD over 75 % of the liver, °C", xlabel=x_label)
    return figure


def plot_signal_loss(
    subject: DirectPcaSubject,
    errors_mm: dict[str, FloatArray],
    tick_labels: list[str],
    x_label: str,
) -> Figure:
    """Plot Fig. 6: an image of `subject` with signal loss, and a bar chart of `errors_mm`."""
    training_set = subject.training_set
    figure, (image_panel, bar_panel) = create_subplots(3.6, 1, 2, width_ratios=(1, 4))
    point_px, pixel_mm = training_set.prescription.points_px[0], subject.frames[0].geometry.pixel_mm
    show_image(
        image_panel, apply_signal_loss(training_set.reference[0], point_px, pixel_mm), pixel_mm
    )
    image_panel.plot(*point_px[::-1], "o", color=RED, fillstyle="none", markersize=18)
    draw_grouped_bars(bar_panel, errors_mm, tick_labels, METHOD_COLOURS)
    bar_panel.set(ylabel="Change of the flow, mm", xlabel=x_label)
    return figure


def write_direct_pca_report(
    result: Reproduction,
    samples: dict[str, dict[str, FloatArray]],
    subject: DirectPcaSubject,
    cohort: Sequence[MethodComparison],
    sweep: ModeLevelSweep,
    stabilities: dict[str, TemperatureStability],
) -> None:
    """Write report.html. `subject`, `sweep` and `stabilities` are the first subject's."""
    if len(cohort) > 1:
        x_axis = [f"{i} ({s.mode_count})" for i, s in enumerate(cohort, 1)], "Subject (M)"
    else:
        block_count = len(next(iter(samples["heating_mm"].values())))
        x_label = f"Block of about 10 s (M = {cohort[0].mode_count})"
        x_axis = [str(i + 1) for i in range(block_count)], x_label
    titles = {"agreement_mm": "From offline flow", "accuracy_mm": "From the truth"}
    errors_mm = {title: samples[measure] for measure, title in titles.items() if samples[measure]}
    write_page(
        result.folder / "report.html",
        "direct-pca.html",
        result=result,
        subject_count=len(cohort),
        methods=list(ESTIMATOR_FACTORIES),
        modes_figure=plot_modes(subject),
        sweep_figure=plot_sweep(sweep),
        errors_figure=plot_errors(errors_mm, *x_axis),
        compute_figure=plot_compute_times(sweep),
        thermometry_figure=subject.thermometry
        and plot_thermometry(
            subject.thermometry, stabilities, samples["temperature_sd_c"], *x_axis
        ),
        signal_loss_figure=plot_signal_loss(subject, samples["heating_mm"], *x_axis),
    )
