"""The result of tuning: its findings, its table of trials and its figure."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hil.recording.tables import write_csv
from hil.reports.html import BLUE, GREY, ORANGE, RED, add_legend, create_figure
from hil.studies.figures import compute_panel_shape, format_key_label, format_metric_label
from hil.studies.objective import Objective, describe_duty_cycle_loss
from hil.studies.results import (
    StrategyResult,
    StudyPlot,
    StudyResult,
    StudyTable,
    build_strategy_table,
    format_count,
)
from hil.studies.tuning.search import SearchRange
from hil.studies.tuning.trials import TuningTrial

MIN_LOG_AXIS_RATIO = 10  # of the largest value to the smallest


@dataclass(frozen=True)
class TuningSplit:
    """The `seeds` and `cases` of one set of runs, and the `untuned` and `tuned` results on it."""

    seeds: list[int]
    cases: list[str]
    untuned: StrategyResult
    tuned: StrategyResult  # its `differences` are from `untuned`


@dataclass
class Tuning(StudyResult):
    """The result of `tune`. `values` maps each key to its tuned value, and can be passed as `set`.

    `held_out` has the results to report. Those in `training` chose `values`, so are optimistic.
    """

    KIND = "tune"

    values: dict[str, float]
    untuned_values: dict[str, float | None]
    objective: Objective
    ranges: list[SearchRange]
    trial_count: int
    unit: str  # what is held out: "seed", "trace" or "case"
    is_breathing_held_out: bool  # False if a held-out run repeats a cine or trace that was tuned on
    held_out: TuningSplit
    training: TuningSplit

    def list_findings(self) -> list[str]:
        """Return the effect on the held-out runs, the values, and what each set of runs was."""
        values = ", ".join(
            f"{key}={value} (untuned {self.untuned_values[key]})"
            for key, value in self.values.items()
        )
        return [
            self._describe_effect(),
            f"Best of {format_count(self.trial_count, 'trial')}: {values}.",
            self._describe_split("Held out", self.held_out),
            self._describe_split("Tuned on", self.training),
        ]

    def build_table(self) -> StudyTable:
        """Return the means of the untuned and the tuned scenario on the held-out runs."""
        strategies = [self.held_out.untuned, self.held_out.tuned]
        return build_strategy_table(f"Held-out {self.unit}s", strategies, self.unit)

    def _describe_effect(self) -> str:
        objective, untuned, tuned = self.objective, self.held_out.untuned, self.held_out.tuned
        metric, difference = objective.metric, tuned.differences[objective.metric]
        scope = format_count(difference.count, f"held-out {self.unit}")
        if not self.is_breathing_held_out:
            scope += " (with breathing that was tuned on)"
        if self.training.tuned.tally.passed < self.training.tuned.tally.runs:
            prefix = "No trial passed every check, so these values are only the closest. "
        elif self.values == self.untuned_values:
            return "No trial was better than the untuned scenario."
        else:
            prefix = ""
        if difference.value is None:
            name = "tuned" if tuned.means[metric].missing else "untuned"
            return f"{prefix}The {name} scenario lacks {metric} on some of the {scope}."
        change = (
            f"{metric} from {objective.format_mean(untuned)} to {objective.format_mean(tuned)}, "
            f"a difference of {objective.format_difference(difference)}"
        )
        if difference.is_significant:
            verb = "lowered" if difference.value < 0 else "raised"
            outcome = "" if objective.sign * difference.value < 0 else ", which is worse"
            sentence = f"On {scope}, tuning {verb} {change}{outcome}."
        else:
            sentence = f"On {scope}, the data do not tell whether tuning helped: {change}."
        return prefix + sentence + describe_duty_cycle_loss(tuned, [untuned])

    def _describe_split(self, title: str, split: TuningSplit) -> str:
        first, last = split.seeds[0], split.seeds[-1]
        seeds = f"seed {first}" if first == last else f"seeds {first} to {last}"
        results = [
            f"{strategy.name} passed {strategy.tally.format_cells()[0]} runs, with a mean of "
            + ("none" if mean.value is None else self.objective.format_mean(strategy))
            for strategy in (split.tuned, split.untuned)
            for mean in [strategy.means[self.objective.metric]]
        ]
        return f"{title}: {', '.join([*split.cases, seeds])}. {'; '.join(results).capitalize()}."


def write_trials_csv(path: Path, trials: Sequence[TuningTrial], metric: str) -> None:
    """Write a row for each of `trials` to `path`, with its mean of `metric`."""
    rows: list[dict[str, Any]] = [
        {
            "trial": number,
            **trial.values,
            metric: trial.mean,
            "duty_cycle": trial.duty_cycle,
            "runs": trial.tally.runs,
            "passed": trial.tally.passed,
            "failed_checks": " ".join(trial.tally.failed_checks),
            "error": trial.error_message,
        }
        for number, trial in enumerate(trials, 1)
    ]
    write_csv(path, list(rows[0]), rows)


def plot_trials(result: Tuning, trials: Sequence[TuningTrial]) -> StudyPlot:
    """Plot the mean metric of `trials` against their order, and against each key of `result`."""
    means = np.array([trial.mean for trial in trials], float)
    passed = np.array([trial.tally.passed == trial.tally.runs for trial in trials])
    best = [trial.values for trial in trials].index(result.values)
    columns = {"Trial": np.arange(1, len(trials) + 1)}
    columns |= {key: np.array([trial.values[key] for trial in trials]) for key in result.values}
    row_count, column_count = compute_panel_shape(len(columns))
    figure = create_figure(0.4 + 3.4 * row_count)
    untuned_mean = result.training.untuned.means[result.objective.metric].value
    is_logarithmic = np.nanmax(means) > MIN_LOG_AXIS_RATIO * np.nanmin(means) > 0
    for index, (key, x) in enumerate(columns.items()):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        axes.plot(x[passed], means[passed], "o", c=BLUE, ms=4, label="passed every run")
        axes.plot(x[~passed], means[~passed], "x", c=RED, ms=5, label="failed a check")
        axes.plot(x[best], means[best], "*", c=ORANGE, mec="black", ms=15, label="chosen")
        if untuned_mean is not None:
            axes.axhline(untuned_mean, c=GREY, ls="--", lw=1, label="untuned")
        axes.set_xlabel(format_key_label(key), parse_math=False)
        axes.set_yscale("log" if is_logarithmic else "linear")
        if index and x.max() > MIN_LOG_AXIS_RATIO * result.ranges[index - 1].low > 0:
            axes.set_xscale("log")
        if index % column_count == 0:
            axes.set_ylabel(format_metric_label(result.objective.metric))
        axes.spines[["top", "right"]].set_visible(False)
    add_legend(figure, 4, figure.axes[0])
    caption = "A mark for each trial's mean over the runs that were tuned on, as in trials.csv."
    return "The search", caption, figure
