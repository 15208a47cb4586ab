"""Tune scenario keys on one set of runs, and report on another."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from hil.errors import InputError
from hil.metrics.registry import get_metrics
from hil.studies.execution.cohort import CaseSource, Cohort, identify_breathing, load_cohort
from hil.studies.execution.jobs import is_host_dependent
from hil.studies.execution.runner import StudyRunner, start_study
from hil.studies.execution.variants import MAX_GRID_POINTS, MAX_RUNS, ScenarioVariant
from hil.studies.objective import Goal, Objective
from hil.studies.results import (
    DEFAULT_METRICS,
    StudyPlot,
    build_case_plot,
    build_strategy_plot,
    collect_notes,
    collect_samples,
    combine_verdicts,
    compare_strategies,
    list_seed_caveats,
    select_metrics,
)
from hil.studies.tuning.result import Tuning, TuningSplit, plot_trials, write_trials_csv
from hil.studies.tuning.search import ParameterSearch, SearchRange
from hil.studies.tuning.trials import TrialRunner, get_key_value, parse_ranges
from hil_drivers.core.options import suggest_choice
from hil_scenarios.config.loader import ScenarioSource

DEFAULT_TRIALS_PER_KEY = 24
DEFAULT_SEED_COUNT, DEFAULT_HELD_OUT_SEED_COUNT = 3, 5
BOUND_TOLERANCE_FRACTION = 0.01  # of a range


def tune(
    scenario: ScenarioSource,
    vary: Mapping[str, tuple[float, float] | str],
    set: Mapping[str, object] | None = None,
    *,
    metric: str = "error_mm_rms",
    goal: Goal | None = None,
    trials: int | None = None,
    seeds: int | None = None,
    traces: Sequence[str | Path] = (),
    cases: CaseSource | None = None,
    holdout: int | None = None,
    **execution: Any,
) -> Tuning:
    """Search the keys in `vary` for the best mean of `metric` at which `scenario` passes.

    `vary` maps dotted keys to their (low, high) bounds. `goal` is "min" or "max", by default the
    metric's own direction. The search tries `trials` sets of values, by default 24 for each key.
    Each runs on `seeds` seeds: by default 3, or 1 on each of several `traces` or `cases`.
    The tuned and untuned scenarios are then compared on `holdout` further seeds, by default 5, or
    on the last `holdout` traces or cases, by default half of them, which the search does not see.
    The other parameters are those of `sweep`.
    """
    objective, cohort = _parse_objective(metric, goal), load_cohort(traces, cases)
    if seeds is None:
        seeds = DEFAULT_SEED_COUNT if cohort.unit == "seed" else 1
    (untuned,) = cohort.build_groups([scenario], {}, set or {}, seeds)
    ranges = parse_ranges(vary, untuned[0])
    if shared := [key for key in vary if any(key in case for case in cohort.cases.values())]:
        raise InputError(f"`cases` sets {shared[0]}; do not also tune it.")
    training, held_out, held_out_seed_count = _split_cohort(cohort, untuned, seeds, holdout)
    trials = DEFAULT_TRIALS_PER_KEY * len(ranges) if trials is None else trials
    run_count = (trials + 1) * len(training) * seeds + 2 * len(held_out) * held_out_seed_count
    if not 1 <= trials <= MAX_GRID_POINTS or run_count > MAX_RUNS:
        raise InputError(
            f"`trials` must be from 1 to {MAX_GRID_POINTS:,} and give at most {MAX_RUNS:,} runs, "
            f"got {trials:,} trials and {run_count:,} runs."
        )
    identity = [list(vars(item).values()) for item in (objective, *ranges)], len(training)
    with start_study(Tuning.KIND, untuned, seeds, execution, identity) as runner:
        first_seed = runner.seeds.stop
        held_out_runner = runner.replace_seeds(range(first_seed, first_seed + held_out_seed_count))
        _run_untuned(runner, training, run_count)
        _run_untuned(held_out_runner, held_out, run_count)
        untuned_values = {key: get_key_value(untuned[0], key) for key in vary}
        trial_runner = TrialRunner(runner, training, list(vary), objective, run_count / seeds)
        values = _search_values(trial_runner, ranges, untuned_values, trials)
        training_split, _, _ = _compare_split(runner, cohort, training, values, metric, run_count)
        split, variants, plot = _compare_split(
            held_out_runner, cohort, held_out, values, metric, run_count
        )
        verdict = combine_verdicts([split.tuned.tally, training_split.tuned.tally])
        notes = [
            *_iter_search_notes(trial_runner, ranges, values),
            *cohort.list_notes([untuned]),
            *list_seed_caveats(untuned[0], cohort.unit, split.tuned.means[metric].count),
            *collect_notes(held_out_runner, variants),
        ]
        result = Tuning(
            runner.output_directory,
            untuned[0].name,
            "aborted" if trial_runner.has_host_failure else verdict,
            notes,
            values=values,
            untuned_values=untuned_values,
            objective=objective,
            ranges=ranges,
            trial_count=len(trial_runner.trials),
            unit=cohort.unit,
            is_breathing_held_out=not _share_breathing(training, held_out),
            held_out=split,
            training=training_split,
        )
        write_trials_csv(result.folder / "trials.csv", trial_runner.trials, metric)
        result.write_files(
            held_out_runner, variants, [plot, plot_trials(result, trial_runner.trials)]
        )
    return result


def _parse_objective(metric: str, goal: Goal | None) -> Objective:
    if metric not in get_metrics():
        hint = suggest_choice(metric, get_metrics())
        hint = hint if hint.endswith("?") else f"choose one such as {', '.join(DEFAULT_METRICS)}"
        raise InputError(f"`metric` {metric} is unknown; {hint}")
    if is_host_dependent(metric):
        raise InputError(f"`metric` {metric} depends on the computer's load, so cannot be tuned.")
    return Objective.from_metric(metric, goal)


def _split_cohort(
    cohort: Cohort, variants: Sequence[ScenarioVariant], seed_count: int, holdout: int | None
) -> tuple[Sequence[ScenarioVariant], Sequence[ScenarioVariant], int]:
    """Return the `variants` to tune on, those to hold out, and the seed count of the latter."""
    has_cases = cohort.unit != "seed"
    if holdout is None:
        holdout = len(variants) // 2 if has_cases else DEFAULT_HELD_OUT_SEED_COUNT
    maximum = len(variants) - 1 if has_cases else MAX_RUNS
    if not 1 <= holdout <= maximum:
        raise InputError(f"`holdout` must be from 1 to {maximum:,} {cohort.unit}s, got {holdout}.")
    if has_cases:
        return variants[:-holdout], variants[-holdout:], seed_count
    return variants, variants, holdout


def _share_breathing(first: Sequence[ScenarioVariant], second: Sequence[ScenarioVariant]) -> bool:
    """Return whether one of `first` has the same breathing as one of `second`, on any seed."""
    return any(set(map(identify_breathing, first)) & set(map(identify_breathing, second)))


def _run_untuned(runner: StudyRunner, variants: Sequence[ScenarioVariant], run_count: int) -> None:
    """Run `variants`, and raise `InputError` if one is refused, as its trials would be too."""
    runner.run_variants(variants, run_count / len(runner.seeds))
    for variant in variants:
        runner.require_valid_input([variant])


def _search_values(
    trial_runner: TrialRunner,
    ranges: Sequence[SearchRange],
    untuned_values: Mapping[str, Any],
    trial_count: int,
) -> dict[str, float]:
    """Return the best values. `untuned_values` are the first trial, if they lie within `ranges`."""
    search = ParameterSearch(ranges, trial_runner.score_batch, trial_runner.runner.seeds.start)
    start = tuple(untuned_values.values())
    is_in_range = all(
        v is not None and r.low <= v <= r.high for r, v in zip(ranges, start, strict=True)
    )
    best = search.find_best_values(trial_count, start if is_in_range else None)
    return dict(zip(untuned_values, best, strict=True))


def _compare_split(
    runner: StudyRunner,
    cohort: Cohort,
    untuned: Sequence[ScenarioVariant],
    values: Mapping[str, float],
    metric: str,
    run_count: int,
) -> tuple[TuningSplit, list[ScenarioVariant], StudyPlot]:
    """Run `untuned` with and without `values`. Return the comparison, its variants and its plot."""
    groups = {
        name: [v.apply_changes({"strategy": name, **v.labels}, changes) for v in untuned]
        for name, changes in {"untuned": {}, "tuned": values}.items()
    }
    runner.run_variants(variants := list(chain(*groups.values())), run_count / len(runner.seeds))
    runs = {name: runner.get_outcomes(*group) for name, group in groups.items()}
    metrics = select_metrics(chain(*runs.values()), ())
    repeat_count = cohort.count_repeats(len(runner.seeds))
    samples = collect_samples(runs, list(dict.fromkeys([metric, *metrics])), repeat_count)
    names = [variant.labels[cohort.column] for variant in untuned if cohort.cases]
    title = f"Held-out {cohort.unit}s"
    plot = (
        build_strategy_plot(title, runs, samples, "seed")
        if cohort.unit == "seed"
        else build_case_plot(title, runs, list(samples), names)
    )
    split = TuningSplit(list(runner.seeds), names, *compare_strategies(runs, samples))
    return split, variants, plot


def _iter_search_notes(
    trial_runner: TrialRunner, ranges: Sequence[SearchRange], values: Mapping[str, float]
) -> Iterator[str]:
    if aborted := [trial for trial in trial_runner.trials if trial.tally.aborted]:
        yield (
            f"{len(aborted)} of {len(trial_runner.trials)} trials had an aborted run and were "
            f"ranked last. The first: {aborted[0].error_message}"
        )
    if trial_runner.has_host_failure:
        yield "A host failure affected the search. Repeat the study with the same `out` to retry."
    for search_range in ranges:
        fraction = search_range.compute_fraction(values[search_range.key])
        if min(fraction, 1 - fraction) <= BOUND_TOLERANCE_FRACTION:
            end = "lower" if fraction < 0.5 else "upper"
            yield f"{search_range.key} is at its {end} bound. A wider range may be better."
