"""Run a scenario over a grid of values, seeds and cases."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from matplotlib.colors import LinearSegmentedColormap

from hil.reports.html import create_subplots
from hil.studies.execution.cohort import CaseSource, Cohort, load_cohort
from hil.studies.execution.runner import StudyRunner, start_study
from hil.studies.execution.variants import GridAxes, ScenarioVariant
from hil.studies.figures import (
    GridLabels,
    MetricSamples,
    format_metric_label,
    get_metric,
    plot_metric_curves,
)
from hil.studies.results import (
    MEAN_CAPTION,
    SampleMean,
    StudyPlot,
    StudyResult,
    StudyTable,
    VerdictCounts,
    build_case_plot,
    collect_notes,
    collect_samples,
    combine_verdicts,
    compute_sample_mean,
    count_verdicts,
    select_metrics,
)
from hil_drivers.core.arrays import BoolArray
from hil_scenarios.config.loader import ScenarioSource

PASS_COLORMAP = LinearSegmentedColormap.from_list("passed", ["#f0907f", "#fff6e0", "#7fbde8"])
METRIC_COLORMAP = LinearSegmentedColormap.from_list("metric", ["#fff6e0", "#f5c26b", "#d9772b"])
MAX_CASE_PLOT_POINTS = 10  # each needs a colour of its own


@dataclass(frozen=True)
class SweepPoint:
    """One grid point: its value of each varied key, its verdict counts and its means."""

    labels: dict[str, str]
    tally: VerdictCounts
    means: dict[str, SampleMean]


@dataclass
class Sweep(StudyResult):
    """The result of `sweep`."""

    KIND = "sweep"

    points: list[SweepPoint]
    unit: str  # what the means are over: "seed" or "case"

    def list_findings(self) -> list[str]:
        counts = [point.tally for point in self.points]
        return [
            f"{sum(c.passed for c in counts)} of {sum(c.runs for c in counts)} runs passed. "
            f"Every {self.unit} passed at {sum(c.passed == c.runs for c in counts)} of "
            f"{len(counts)} grid points."
        ]

    def build_table(self) -> StudyTable:
        header = [*self.points[0].labels, *self.points[0].means, "Passed", "Failed"]
        rows = [
            [
                *point.labels.values(),
                *(mean.format_cell() for mean in point.means.values()),
                *point.tally.format_cells(),
            ]
            for point in self.points
        ]
        title = " × ".join(self.points[0].labels) or self.scenario
        return StudyTable(title, f"Means over {self.unit}s, with 95 % intervals.", header, rows)


def sweep(
    scenario: ScenarioSource,
    vary: GridAxes | None = None,
    set: Mapping[str, object] | None = None,
    *,
    seeds: int = 1,
    cases: CaseSource | None = None,
    metrics: Sequence[str] = (),
    **execution: Any,
) -> Sweep:
    """Run `scenario` at every combination of the values in `vary`, and write the study's files.

    `scenario` is a bundled name, a YAML file or a dict. `vary` maps dotted keys to lists of values,
    and `set` maps them to fixed values. Each grid point runs on `seeds` seeds of each of `cases`,
    which is the path of a table of cases, or a dict of each case's keys by its name. `metrics`
    selects the metrics of the report.
    `execution` takes `workers`, `scheduler`, `patience_s`, `keep_runs`, `out` and `progress`.
    With the `out` of an interrupted sweep, it resumes.
    Raises `InputError` for bad input, and `OSError` if the disk is full.
    """
    cohort = load_cohort((), cases)
    groups = cohort.build_groups([scenario], vary or {}, set or {}, seeds)
    variants, notes = list(chain(*groups)), cohort.list_notes(groups)
    with start_study(Sweep.KIND, variants, seeds, execution) as runner:
        runner.run_variants(variants)
        runner.require_valid_input(variants)
        selected = select_metrics((run for _, run in runner.iter_outcomes(variants)), metrics)
        plots = []
        if cohort.cases and len(groups) <= MAX_CASE_PLOT_POINTS:
            runs = {cohort.describe_point(g[0]): runner.get_outcomes(*g) for g in groups}
            plots.append(build_case_plot("By case", runs, selected, list(cohort.cases)))
        if not vary:  # each case is a point of its own
            groups, cohort = [(variant,) for variant in variants], load_cohort((), None)
        points, samples, passed = _summarize_grid(runner, cohort, groups, selected)
        if len(points[0].labels) > 1:
            plots[:0] = _plot_grid(points)
        elif vary or not plots:
            plots[:0] = [_plot_axis(points, samples, passed, cohort.unit)]
        verdict = combine_verdicts([point.tally for point in points])
        notes += collect_notes(runner, variants, metrics)
        name = variants[0].name
        result = Sweep(runner.output_directory, name, verdict, notes, points, cohort.unit)
        result.write_files(runner, variants, plots)
    return result


def _summarize_grid(
    runner: StudyRunner,
    cohort: Cohort,
    groups: Sequence[Sequence[ScenarioVariant]],
    metrics: Sequence[str],
) -> tuple[list[SweepPoint], MetricSamples, BoolArray]:
    """Return the point of each of `groups`, their samples of `metrics`, and which ones passed."""
    repeat_count, points, rows, passed = cohort.count_repeats(len(runner.seeds)), [], [], []
    for group in groups:
        outcomes = runner.get_outcomes(*group)
        rows.append(samples := collect_samples({"": outcomes}, metrics, repeat_count))
        means = {metric: compute_sample_mean(samples[metric][0]) for metric in metrics}
        labels = cohort.get_point_labels(group[0])
        points.append(SweepPoint(labels, count_verdicts(outcomes), means))
        passed.append([run.verdict == "pass" for run in outcomes])
    stacked = {metric: np.concatenate([row[metric] for row in rows]) for metric in metrics}
    return points, stacked, np.reshape(passed, (len(groups), -1, repeat_count)).all(axis=2)


def _plot_axis(
    points: Sequence[SweepPoint], samples: MetricSamples, passed: BoolArray, unit: str
) -> StudyPlot:
    labels = ["".join(point.labels.values()) for point in points]
    figure = plot_metric_curves("".join(points[0].labels), labels, samples, passed)
    return "Curves", f"A mark for each {unit}. {MEAN_CAPTION.format(color='Grey')}", figure


def _plot_grid(points: Sequence[SweepPoint]) -> list[StudyPlot]:
    """Return a map of the runs that passed at `points`, and one of each metric's mean."""
    first_key, *other_keys = points[0].labels
    columns = list(dict.fromkeys(point.labels[first_key] for point in points))
    first_column = points[: len(points) // len(columns)]
    rows = [", ".join(point.labels[key] for key in other_keys) for point in first_column]
    grid = GridLabels(first_key, columns, other_keys, rows)
    counts = [point.tally for point in points]
    figure, axes = create_subplots(grid.height_in)
    image = grid.draw_map(
        axes,
        [100 * count.passed / count.runs for count in counts],
        [f"{count.passed}/{count.runs}" + "!" * bool(count.aborted) for count in counts],
        cmap=PASS_COLORMAP,
        vmin=0,
        vmax=100,
    )
    figure.colorbar(image, label="Runs that passed, %")
    plots = [("Pass or fail", "The runs that passed at each point. ! marks aborted runs.", figure)]
    for metric in points[0].means:
        means = [point.means[metric] for point in points]
        if any(mean.value is not None for mean in means):
            figure, axes = create_subplots(grid.height_in)
            texts = [_format_map_cell(mean) for mean in means]
            image = grid.draw_map(axes, [mean.value for mean in means], texts, cmap=METRIC_COLORMAP)
            figure.colorbar(image, label=format_metric_label(metric))
            caption = f"The mean of {metric} with its 95 % interval. A blank point lacks a run."
            plots.append((get_metric(metric).label, caption, figure))
    return plots


def _format_map_cell(mean: SampleMean) -> str:
    if mean.value is None:
        return ""
    return f"{mean.value:.3g}" + ("" if mean.ci95 is None else f"\n± {mean.ci95:.2g}")
