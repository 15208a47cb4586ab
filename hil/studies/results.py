"""The statistics and the result that all studies share, and paired comparisons of strategies.

A missing run voids a mean, since the remaining runs would bias it in the scenario's favour.
"""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from hil.metrics.registry import get_metrics
from hil.notebook import NotebookDisplay
from hil.recording.output_directory import write_summary
from hil.recording.redaction import label_path, number_duplicates
from hil.recording.result import Verdict
from hil.recording.tables import write_csv
from hil.reports.html import write_page
from hil.studies.execution.cohort import identify_breathing
from hil.studies.execution.inputs import DISTRIBUTION
from hil.studies.execution.jobs import JobOutcome, StudyJob
from hil.studies.execution.runner import StudyRunner
from hil.studies.execution.variants import ScenarioVariant
from hil.studies.figures import MetricSamples, compute_ci95, plot_cases, plot_paired_samples
from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.options import suggest_choice

DEFAULT_METRICS = [name for name, metric in get_metrics().items() if metric.is_study_default]


@dataclass(frozen=True)
class SampleMean:
    """The mean of `count` samples. `value` is None if any of them is `missing`."""

    value: float | None
    ci95: float | None  # the half-width of Student's 95 % interval
    count: int
    missing: int

    @property
    def is_significant(self) -> bool:
        """Whether the 95 % interval excludes zero."""
        return self.value is not None and self.ci95 is not None and abs(self.value) > self.ci95

    def format_cell(self, sign: str = "") -> str:
        """Return the mean and its interval as table text. `sign` is the format's sign option."""
        if self.value is None:
            return f"missing in {self.missing} of {self.count}"
        return f"{self.value:{sign}.3f}" + ("" if self.ci95 is None else f" ± {self.ci95:.3f}")


@dataclass(frozen=True)
class VerdictCounts:
    """How many of some runs passed or were aborted, and how many failed each check."""

    runs: int
    passed: int
    aborted: int
    failed_checks: dict[str, int]
    timing_only: int  # of those that passed, with the error not assessed

    def format_cells(self) -> tuple[str, str]:
        """Return the table text for the runs that passed, and that for the failures."""
        failures = self.failed_checks | ({"aborted": self.aborted} if self.aborted else {})
        passed = f"{self.passed} of {self.runs}" + " (timing only)" * bool(self.timing_only)
        return passed, ", ".join(f"{name} ({count})" for name, count in failures.items())


def compute_sample_mean(samples: FloatArray) -> SampleMean:
    """Return the mean of `samples` with its 95 % interval. NaN marks a missing sample."""
    count, missing_count = len(samples), int(np.isnan(samples).sum())
    if missing_count:
        return SampleMean(None, None, count, missing_count)
    if count == 1:
        return SampleMean(float(samples[0]), None, count, 0)
    return SampleMean(float(samples.mean()), float(compute_ci95(samples)), count, 0)


def collect_metric(outcomes: Iterable[JobOutcome], metric: str) -> FloatArray:
    """Return the value of `metric` in each of `outcomes`, or NaN where it is missing."""
    return np.array([outcome.metrics.get(metric, np.nan) for outcome in outcomes], float)


def select_metrics(outcomes: Iterable[JobOutcome], requested: Sequence[str]) -> list[str]:
    """Return `requested`, or else the default metrics in `outcomes`, and always the duty cycle."""
    present = {name for outcome in outcomes for name in outcome.metrics}
    selected = requested or [name for name in DEFAULT_METRICS if name in present]
    return list(dict.fromkeys([*selected, "duty_cycle"]))


def count_verdicts(outcomes: Sequence[JobOutcome]) -> VerdictCounts:
    """Count the verdicts and the failed checks of `outcomes`."""
    verdicts = Counter(outcome.verdict for outcome in outcomes)
    failed = Counter(name for outcome in outcomes for name in outcome.failed_checks)
    timing_only = sum(outcome.is_timing_only for outcome in outcomes)
    return VerdictCounts(
        len(outcomes), verdicts["pass"], verdicts["aborted"], dict(failed), timing_only
    )


def combine_verdicts(counts: Sequence[VerdictCounts]) -> Verdict:
    """Return the worst verdict in `counts`: aborted, then fail, then pass."""
    if any(count.aborted for count in counts):
        return "aborted"
    return "pass" if all(count.passed == count.runs for count in counts) else "fail"


MAX_NOTES = 10
MEAN_CAPTION = "{color} is the mean with its 95 % interval, where no run is missing."
HOST_NOTE = "Verdicts leave out the compute checks, which depend on the computer and its load."


type StudyPlot = tuple[str, str, Figure]  # the title, the caption and the figure


class StudyTable(NamedTuple):
    """A table of text, for the terminal and the report."""

    title: str
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass
class StudyResult(NotebookDisplay):
    """The content of a study's summary.json, and the `folder` that holds it."""

    KIND: ClassVar[str]
    TEMPLATE: ClassVar[str] = "study.html"

    folder: Path
    scenario: str
    verdict: Verdict
    notes: list[str]
    timing_only: bool = field(default=False, init=False)  # a run passed with no error assessed
    compute_over_budget: list[str] = field(default_factory=list, init=False)  # the failed checks

    @property
    def passed(self) -> bool:
        """Whether the verdict is a pass. It leaves out `compute_over_budget`."""
        return self.verdict == "pass"

    @property
    def qualified_verdict(self) -> str:
        """The verdict in capitals, followed by what it does not cover."""
        return self.verdict.upper() + self._format_qualifiers()

    @property
    def badge_style(self) -> str:
        """The style of the badge that shows `qualified_verdict` in the report."""
        return self.verdict

    def _format_qualifiers(self) -> str:
        qualifiers = []
        if self.timing_only:
            qualifiers.append("timing only" if self.passed else "passes are timing only")
        if self.compute_over_budget:
            qualifiers.append(
                f"over budget on this computer: {', '.join(self.compute_over_budget)}"
            )
        return f" ({'; '.join(qualifiers)})" if qualifiers else ""

    @property
    def headline(self) -> str:
        """The qualified verdict, the scenario and the main finding, on one line."""
        return f"{self.qualified_verdict} {self.scenario}: {self.list_findings()[0]}"

    def list_findings(self) -> list[str]:
        """Return the study's findings as lines of text, the main one first."""
        raise NotImplementedError

    def build_table(self) -> StudyTable:
        """Return the table of the study's means."""
        raise NotImplementedError

    def rows(self) -> Iterator[dict[str, str]]:
        """Yield each row of results.csv, with its cells as text."""
        with (self.folder / "results.csv").open(newline="", encoding="utf-8") as file:
            yield from csv.DictReader(file)

    def write_files(
        self,
        runner: StudyRunner,
        variants: Sequence[ScenarioVariant],
        plots: Sequence[StudyPlot],
        baseline: ScenarioVariant | None = None,
    ) -> None:
        """Write results.csv for `variants`, report.html with `plots`, and last summary.json.

        First qualify the verdict, which covers only `baseline` if that is given.
        """
        judged = [baseline] if baseline else variants
        self.timing_only = any(run.is_timing_only for _, run in runner.iter_outcomes(judged))
        self.compute_over_budget = sorted(
            {name for _, run in runner.iter_outcomes(judged) for name in run.failed_host_checks}
        )
        _write_results_csv(runner, variants)
        write_page(self.folder / "report.html", self.TEMPLATE, study=self, plots=plots)
        summary = {"study": self.KIND, "headline": self.headline, **asdict(self)}
        del summary["folder"]
        hashes = runner.input_hashes
        names = number_duplicates([p if p == DISTRIBUTION else label_path(p) for p in hashes])
        summary |= {
            "seeds": list(runner.seeds),
            "uses_truth": any(run.uses_truth for _, run in runner.iter_outcomes(variants)),
            "inputs": dict(zip(names, hashes.values(), strict=True)),
        }
        write_summary(self.folder, summary)


def collect_notes(
    runner: StudyRunner, variants: Sequence[ScenarioVariant], requested_metrics: Sequence[str] = ()
) -> list[str]:
    """Return the notes of the runs of `variants`, each with its count, and aborts first.

    Each of `requested_metrics` that no run has gets a note too.
    """
    counts, known_metrics = Counter[tuple[bool, str]](), dict[str, None]()
    for _, outcome in runner.iter_outcomes(variants):
        counts.update((outcome.abort_cause is None, note) for note in _iter_run_notes(outcome))
        known_metrics |= dict.fromkeys(outcome.metrics)
    run_count = len(variants) * len(runner.seeds)
    ranked = sorted(counts, key=lambda key: (key[0], -counts[key]))
    notes = [f"In {counts[key]} of {run_count} runs: {key[1]}" for key in ranked[:MAX_NOTES]]
    if len(counts) > MAX_NOTES:
        notes.append(f"{len(counts) - MAX_NOTES} more notes are in journal.jsonl.")
    notes += [
        f"No run has {metric} to show; {suggest_choice(metric, known_metrics)}"
        for metric in requested_metrics
        if known_metrics and metric not in known_metrics
    ]
    return [*notes, HOST_NOTE]


def list_seed_caveats(variant: ScenarioVariant, unit: str, sample_count: int) -> list[str]:
    """Return a note if `sample_count` samples of `unit` do not generalise beyond `variant`."""
    if sample_count == 1:
        return [f"One {unit} gives no interval. Use more {unit}s."]
    if unit == "seed" and identify_breathing(variant):
        return ["Every seed has the same breathing, so the intervals hold for that breathing only."]
    return []


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, in the plural unless `count` is 1."""
    return f"{count} {noun}{'s' * (count != 1)}"


def _iter_run_notes(outcome: JobOutcome) -> Iterator[str]:
    yield from outcome.notes
    if outcome.abort_cause:
        yield f"Aborted. {outcome.error_message}"
    elif "error" not in outcome.assessed_checks:
        yield "The error was not assessed, so a pass is of timing only."
    if outcome.failed_host_checks:
        yield "Real compute was over its budget. Check it with `hil run` on an idle machine."


def _write_results_csv(runner: StudyRunner, variants: Sequence[ScenarioVariant]) -> None:
    column_groups: list[dict[str, object]] = [{}, {}, {}, {}]
    for run in runner.iter_outcomes(variants):
        for columns, cells in zip(column_groups, _build_row_groups(*run), strict=True):
            columns |= cells
    rows = (
        {column: cell for cells in _build_row_groups(*run) for column, cell in cells.items()}
        for run in runner.iter_outcomes(variants)
    )
    header = [name for group in column_groups for name in group]
    write_csv(runner.output_directory / "results.csv", header, rows)


def _build_row_groups(job: StudyJob, outcome: JobOutcome) -> list[Mapping[str, object]]:
    """Return a run's row as four groups of columns. Only the last depends on the computer."""
    status = {
        "seed": job.seed,
        "verdict": outcome.verdict,
        "failed_checks": " ".join(outcome.failed_checks),
        "error": outcome.error_message,
        "uses_truth": outcome.uses_truth,
        "timing_only": outcome.is_timing_only,
    }
    status |= {"folder": f"runs/{job.run_id}"} if job.runs_directory else {}
    host = {"compute_over_budget": bool(outcome.failed_host_checks), **outcome.host_metrics}
    return [job.variant.labels, status, outcome.metrics, host]


OutcomesByStrategy = Mapping[str, Sequence[JobOutcome]]  # all in the same order of seeds


@dataclass(frozen=True)
class StrategyResult:
    """One strategy's verdict counts, its metrics' means, and their paired differences."""

    name: str
    tally: VerdictCounts
    means: dict[str, SampleMean]
    differences: dict[str, SampleMean]  # from the first strategy, which has none


def collect_samples(
    runs: OutcomesByStrategy, metrics: Sequence[str], repeat_count: int = 1
) -> MetricSamples:
    """Return each of `metrics` in `runs`, as an array of shape (strategies, samples).

    `repeat_count` consecutive runs share one trace or case, so their mean is one sample.
    """
    return {
        metric: np.array(
            [
                collect_metric(outcomes, metric).reshape(-1, repeat_count)
                for outcomes in runs.values()
            ]
        ).mean(2)
        for metric in metrics
    }


def compare_strategies(runs: OutcomesByStrategy, samples: MetricSamples) -> list[StrategyResult]:
    """Return the result of each strategy in `runs`, with its `samples` paired with the first's."""
    return [
        StrategyResult(
            name,
            count_verdicts(outcomes),
            {metric: compute_sample_mean(rows[i]) for metric, rows in samples.items()},
            {
                metric: compute_sample_mean(rows[i] - rows[0])
                for metric, rows in samples.items()
                if i
            },
        )
        for i, (name, outcomes) in enumerate(runs.items())
    ]


def build_strategy_table(title: str, strategies: Sequence[StrategyResult], unit: str) -> StudyTable:
    """Return a table of `strategies`, with a row for each metric so that it fits a terminal.

    `unit` is what was paired: "seed", "trace" or "case".
    """
    rows = []
    for strategy in strategies:
        passed, failed = strategy.tally.format_cells()
        rows.append([strategy.name, "runs passed", passed, failed and f"failed: {failed}"])
        for metric, mean in strategy.means.items():
            difference = strategy.differences.get(metric)
            difference_cell = difference.format_cell("+") if difference else ""
            rows.append(["", metric, mean.format_cell(), difference_cell])
    caption = f"Means and paired differences, with 95 % intervals over {unit}s."
    return StudyTable(title, caption, ["", "Metric", "Mean", "Difference from the first"], rows)


def build_strategy_plot(
    title: str, runs: OutcomesByStrategy, samples: MetricSamples, unit: str
) -> StudyPlot:
    """Return a plot of `samples` across the strategies in `runs`, with a line for each `unit`."""
    caption = f"A grey line for each {unit}. {MEAN_CAPTION.format(color='Blue')}"
    return title, caption, plot_paired_samples(list(runs), samples)


def build_case_plot(
    title: str, runs: OutcomesByStrategy, metrics: Sequence[str], case_names: Sequence[str]
) -> StudyPlot:
    """Return a plot of `metrics` with a row for each of `case_names`, and a colour by strategy.

    Each strategy in `runs` has its outcomes by case, and within a case by seed.
    """
    shape = len(runs), len(case_names), -1
    samples = {name: rows.reshape(shape) for name, rows in collect_samples(runs, metrics).items()}
    passed = np.reshape([[run.verdict == "pass" for run in row] for row in runs.values()], shape)
    caption = (
        "A mark for the mean over seeds, and a bar for their range. A hollow mark had a run that "
        "failed a check. There is no mark where a run is missing."
    )
    return title, caption, plot_cases(list(runs), case_names, samples, passed.all(axis=2))
