"""Compare strategies on the same seeds, traces or cases."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from hil.errors import InputError
from hil.recording.tables import write_csv
from hil.studies.execution.cohort import CaseSource, identify_breathing, load_cohort
from hil.studies.execution.runner import start_study
from hil.studies.execution.variants import GridAxes
from hil.studies.objective import Goal, Objective, find_winner, validate_goal
from hil.studies.results import (
    StrategyResult,
    StudyResult,
    StudyTable,
    build_case_plot,
    build_strategy_plot,
    build_strategy_table,
    collect_notes,
    collect_samples,
    combine_verdicts,
    compare_strategies,
    format_count,
    list_seed_caveats,
    select_metrics,
)
from hil_scenarios.config.loader import ScenarioSource

DEFAULT_SEED_COUNT = 5


@dataclass
class Comparison(StudyResult):
    """The result of `compare`. `winner` names the strategy that won, and is None if none did."""

    KIND = "compare"

    varied: list[str]  # the keys in which the strategies differ
    unit: str  # what is paired: "seed", "trace" or "case"
    count: int  # of those
    strategies: list[StrategyResult]
    objective: Objective  # by which the winner is chosen
    winner: str | None
    conclusion: str

    @property
    def qualified_verdict(self) -> str:
        """Whether a strategy won or a run was aborted, followed by what that does not cover."""
        outcome = "WINNER" if self.winner else "NO WINNER"
        return ("ABORTED" if self.verdict == "aborted" else outcome) + self._format_qualifiers()

    @property
    def badge_style(self) -> str:
        """The style of the report's badge, which is neutral unless a run was aborted."""
        return "aborted" if self.verdict == "aborted" else "neutral"

    def list_findings(self) -> list[str]:
        """Return the conclusion, what was compared, and how many runs each strategy passed."""
        tallies = (f"{s.name} {s.tally.format_cells()[0]}" for s in self.strategies)
        return [
            self.conclusion,
            f"{len(self.strategies)} strategies for {', '.join(self.varied)} on the same "
            f"{format_count(self.count, self.unit)}. Runs that passed: {'; '.join(tallies)}.",
        ]

    def build_table(self) -> StudyTable:
        """Return each strategy's means, and their differences from the first strategy's."""
        return build_strategy_table("Strategies", self.strategies, self.unit)


def compare(
    scenarios: ScenarioSource | Sequence[ScenarioSource],
    vary: GridAxes | None = None,
    set: Mapping[str, object] | None = None,
    *,
    seeds: int | None = None,
    traces: Sequence[str | Path] = (),
    cases: CaseSource | None = None,
    metrics: Sequence[str] = (),
    goal: Goal | None = None,
    **execution: Any,
) -> Comparison:
    """Compare strategies by paired differences over seeds, `traces` or `cases`, and name a winner.

    A strategy is one of `scenarios` with one combination of the values in `vary`. `seeds` is 5 by
    default, or 1 with several `traces` or `cases`. The first of `metrics` decides, and `goal` is
    "min" or "max" to override its direction. The other parameters are those of `sweep`.
    """
    validate_goal(goal)
    cohort = load_cohort(traces, cases)
    unit = cohort.unit
    if seeds is None:
        seeds = DEFAULT_SEED_COUNT if unit == "seed" else 1
    scenarios = [scenarios] if isinstance(scenarios, str | Path | Mapping) else scenarios
    if not scenarios or len({*map(str, scenarios)}) < len(scenarios):
        raise InputError(f"Give one or more scenarios, each once; got {list(map(str, scenarios))}.")
    groups = cohort.build_groups(scenarios, vary or {}, set or {}, seeds)
    if len(groups) < 2:
        raise InputError(
            "A comparison needs two strategies: give `vary` two values, or give two scenarios."
        )
    variants, count = list(chain(*groups)), seeds if unit == "seed" else len(cohort.cases)
    with start_study(Comparison.KIND, variants, seeds, execution) as runner:
        runner.run_variants(variants)
        runner.require_valid_input(variants)
        runs = {cohort.name_point(group[0]): runner.get_outcomes(*group) for group in groups}
        selected = select_metrics(chain(*runs.values()), metrics)
        samples = collect_samples(runs, selected, cohort.count_repeats(seeds))
        strategies = compare_strategies(runs, samples)
        objective = Objective.from_metric(selected[0], goal)
        names = [cohort.describe_point(group[0]) for group in groups]
        described = [replace(s, name=name) for s, name in zip(strategies, names, strict=True)]
        scope = format_count(count, unit)
        if unit == "seed" and identify_breathing(variants[0]):
            scope += " of the same breathing"
        index, conclusion = find_winner(described, samples[objective.metric], objective, scope)
        notes = list_seed_caveats(variants[0], unit, count) + cohort.list_notes(groups)
        result = Comparison(
            runner.output_directory,
            variants[0].name,
            combine_verdicts([strategy.tally for strategy in strategies]),
            notes + collect_notes(runner, variants, metrics),
            list(cohort.get_point_labels(variants[0])),
            unit,
            count,
            strategies,
            objective,
            None if index is None else strategies[index].name,
            conclusion,
        )
        _write_comparison_csv(result)
        plots = [build_strategy_plot("Run by run", runs, samples, unit)]
        if unit != "seed":
            named_runs = dict(zip(names, runs.values(), strict=True))
            plots.insert(0, build_case_plot(f"By {unit}", named_runs, selected, list(cohort.cases)))
        result.write_files(runner, variants, plots)
    return result


def _write_comparison_csv(result: Comparison) -> None:
    rows = [
        {
            "strategy": strategy.name,
            "metric": metric,
            f"{result.unit}s": mean.count,
            "missing": mean.missing,
            "mean": mean.value,
            "mean_ci95": mean.ci95,
            "difference": (difference := strategy.differences.get(metric)) and difference.value,
            "difference_ci95": difference and difference.ci95,
            "duty_cycle": strategy.means["duty_cycle"].value,
        }
        for strategy in result.strategies
        for metric, mean in strategy.means.items()
    ]
    write_csv(result.folder / "comparison.csv", list(rows[0]), rows)
