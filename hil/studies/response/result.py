"""The result of a response study: its metrics, notes, tables, files and report."""

from dataclasses import asdict, astuple, dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from hil.notebook import NotebookDisplay
from hil.recording.output_directory import ResultWriter, write_atomically
from hil.recording.result import Metrics
from hil.recording.tables import write_csv, write_numbers
from hil.reports.figures.tracking import draw_target_and_beam
from hil.reports.html import (
    BLUE,
    GREY,
    ORANGE,
    RED,
    add_legend,
    create_subplots,
    render_page,
)
from hil.studies.response.measurement import FrequencyPoint, StepResponse, find_crossing

HALF_POWER_GAIN = 0.5**0.5
UNITY_TOLERANCE = 0.05  # an estimator gain or a final step level further from 1 gets a note
COLUMN_FORMATS = {
    "Hz": "{:.3g}",
    "Gain": "{:.3f}",
    "Phase, °": "{:.1f}",
    "Lag, ms": "{:.1f}",
    "Error gain": "{:.3f}",
    "Residual, mm": "{:.2f}",
    "Estimator gain": "{:.3f}",
}
STEP_METRIC_FORMATS = {
    "step_delay_ms": ("Step delay, to 50 %", "{:.0f} ms"),
    "step_rise_ms": ("Step rise, 10 to 90 %", "{:.0f} ms"),
    "step_overshoot": ("Step overshoot", "{:.1%}"),
}


@dataclass(frozen=True, eq=False)
class Response(NotebookDisplay):
    """The result of `hil.response`, with the output directory as `folder`."""

    PAGE_RENDERER = "hil.studies.response.result:render_response_page"

    folder: Path
    scenario: str
    seed: int
    amplitude_mm: float
    points: list[FrequencyPoint]
    steps: StepResponse
    conditions: list[str]  # sentences about the measurement conditions

    @property
    def is_complete(self) -> bool:
        """Whether the steps and every frequency were scored."""
        return not (self.steps.unscored or any(point.unscored for point in self.points))

    @cached_property
    def crossings(self) -> dict[str, tuple[float | None, str]]:
        """The bandwidth and the break-even frequency, each in Hz (None if unknown) and in words."""
        points = self.points
        return {
            "bandwidth": find_crossing(points, [point.gain - HALF_POWER_GAIN for point in points]),
            "break_even": find_crossing(points, [1 - point.error_gain for point in points]),
        }

    @cached_property
    def metrics(self) -> Metrics:
        """The crossing frequencies and step metrics, without those that could not be measured."""
        metrics = {f"{name}_hz": hz for name, (hz, _) in self.crossings.items() if hz is not None}
        if np.isfinite(self.steps.duty_cycle):
            metrics["step_duty_cycle"] = self.steps.duty_cycle
        return metrics | self.steps.compute_metrics()

    @property
    def notes(self) -> list[str]:
        """The measurement conditions, followed by warnings about the results."""
        notes = list(self.conditions)
        if not self.is_complete:
            notes.append("A run in which the beam was off, or which was aborted, is not scored.")
        if outliers := [p for p in self.points if abs(p.estimator_gain - 1) > UNITY_TOLERANCE]:
            frequencies = ", ".join(f"{point.frequency_hz:.3g}" for point in outliers)
            notes.append(
                f"At {frequencies} Hz the estimator's gain differs from 1 by over "
                f"{UNITY_TOLERANCE:.0%}, and is part of the loop's gain. Set estimator.kind=truth "
                "to exclude it."
            )
        if abs((final_level := self.metrics.get("step_final", 1)) - 1) > UNITY_TOLERANCE:
            notes.append(
                f"The beam ended at {final_level:.0%} of a step. If it was still moving, increase "
                "the settling time."
            )
        return notes

    def format_tables(self) -> dict[str, list[tuple[str, ...]]]:
        """Return the results as text tables by title, each with its header as the first row."""
        metric_rows: list[tuple[str, ...]] = [
            ("Metric", "Value"),
            ("Bandwidth, where the gain falls to −3 dB", self.crossings["bandwidth"][1]),
            ("Break-even, where a static beam is as good", self.crossings["break_even"][1]),
            *map(self._format_step_row, STEP_METRIC_FORMATS),
        ]
        point_rows = [(*COLUMN_FORMATS, "Beam on"), *map(_format_point_row, self.points)]
        return {"Sinusoids": point_rows, "Loop": metric_rows}

    def write_files(self, writer: ResultWriter) -> None:
        """Write frequencies.csv, steps.csv if scored, and the summary of `writer`."""
        rows, steps = [*map(_serialise_point, self.points)], self.steps
        write_csv(self.folder / "frequencies.csv", list(rows[0]), rows)
        if not steps.unscored:
            curves = {
                "time_ms": steps.offsets_ms,
                "target": steps.target.mean(axis=0),
                "beam_mean": steps.beam.mean(axis=0),
                "beam_min": steps.beam.min(axis=0),
                "beam_max": steps.beam.max(axis=0),
            }
            write_numbers(
                self.folder / "steps.csv", dict.fromkeys(curves, "%.5g"), *curves.values()
            )
        writer.write_summary(
            seed=self.seed,
            amplitude_mm=self.amplitude_mm,
            complete=self.is_complete,
            metrics=self.metrics,
            notes=self.notes,
            bandwidth=self.crossings["bandwidth"][1],
            break_even=self.crossings["break_even"][1],
            frequencies=rows,
            steps_unscored=steps.unscored,
        )

    def _format_step_row(self, metric: str) -> tuple[str, str]:
        label, template = STEP_METRIC_FORMATS[metric]
        if self.steps.unscored:
            return label, f"not scored; {self.steps.unscored}"
        if metric not in self.metrics:
            return label, "not reached in every step"
        return label, f"{template} on average, {template} at most".format(
            self.metrics[metric], self.metrics[f"{metric}_max"]
        )


def _format_point_row(point: FrequencyPoint) -> tuple[str, ...]:
    frequency_hz, duty_cycle, *values, unscored = astuple(point)
    columns = zip(COLUMN_FORMATS.values(), (frequency_hz, *values), strict=True)
    cells = (template.format(value) if np.isfinite(value) else "–" for template, value in columns)
    percentage = f"{np.floor(1000 * duty_cycle) / 10:g} %" if np.isfinite(duty_cycle) else ""
    return *cells, "; ".join(filter(None, [percentage, unscored]))


def _serialise_point(point: FrequencyPoint) -> dict[str, object]:
    """Return the fields of `point`, with None for NaN."""
    return {key: value if value == value else None for key, value in asdict(point).items()}


def write_response_report(result: Response) -> None:
    """Write report.html to the output directory of `result`."""
    write_atomically(result.folder / "report.html", render_response_page(result).encode())


def render_response_page(result: Response) -> str:
    """Return the HTML report of `result`."""
    caption = (
        "From the true target to the device's actual beam. A delay leaves the gain at 1, so judge "
        "tracking by the error gain: above 0 dB, a static beam would have a smaller error."
    )
    figures = [("Frequency response", caption, _plot_bode(result.points))]
    if not result.steps.unscored:
        caption = "The steps are spread evenly over the frame period. Each is measured separately."
        figures.append(("Step response", caption, _plot_steps(result.steps)))
    return render_page("response.html", result=result, figures=figures)


def _plot_bode(points: list[FrequencyPoint]) -> Figure:
    figure, (gain_panel, phase_panel) = create_subplots(5.6, 2, sharex=True)
    frequencies_hz = [point.frequency_hz for point in points]
    for name, colour, label in (
        ("gain", ORANGE, "beam"),
        ("error_gain", BLUE, "error"),
        ("estimator_gain", GREY, "estimator alone"),
    ):
        gains = np.maximum([getattr(point, name) for point in points], 1e-3)
        gain_panel.plot(frequencies_hz, 20 * np.log10(gains), ".-", color=colour, label=label)
    gain_panel.axhline(20 * np.log10(HALF_POWER_GAIN), color=RED, linestyle="--", label="−3 dB")
    for index, point in enumerate(point for point in points if point.unscored):
        gain_panel.axvline(
            point.frequency_hz, color=RED, linestyle=":", label=None if index else "not scored"
        )
    phase_panel.plot(frequencies_hz, [point.phase_deg for point in points], ".-", color=ORANGE)
    gain_panel.set(ylabel="Gain, dB")
    phase_panel.set(
        xlabel="Frequency, Hz",
        ylabel="Phase, °",
        xlim=(frequencies_hz[0] / 1.2, frequencies_hz[-1] * 1.2),
    )
    phase_panel.set_xscale("log")
    for panel in (gain_panel, phase_panel):
        panel.grid(which="both", alpha=0.3)
    add_legend(figure, 5)
    return figure


def _plot_steps(steps: StepResponse) -> Figure:
    figure, panel = create_subplots(3.4)
    lines = panel.plot(steps.offsets_ms, steps.beam.T, color=GREY, linewidth=0.5, alpha=0.5)
    lines[0].set_label("beam in each step")
    draw_target_and_beam(
        panel, steps.offsets_ms, steps.target.mean(axis=0), steps.beam.mean(axis=0)
    )
    panel.lines[-1].set(linewidth=2, label="mean beam")
    panel.set(xlabel="Time since the step, ms", ylabel="Fraction of the step", xmargin=0)
    add_legend(figure, 3)
    return figure
