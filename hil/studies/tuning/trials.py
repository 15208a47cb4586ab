"""Turn a trial's values into scenarios, run them and score them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hil.errors import InputError
from hil.studies.execution.jobs import AbortCause, JobOutcome
from hil.studies.execution.runner import StudyRunner
from hil.studies.execution.variants import ScenarioVariant, locate_key
from hil.studies.objective import Objective
from hil.studies.results import (
    VerdictCounts,
    collect_metric,
    compute_sample_mean,
    count_verdicts,
)
from hil.studies.tuning.search import KeyValues, SearchRange, TrialScore

MAX_KEYS = 8


def parse_ranges(vary: Mapping[str, object], untuned: ScenarioVariant) -> list[SearchRange]:
    """Return the range of each key in `vary`. The scenario `untuned` must accept its bounds."""
    if not (isinstance(vary, Mapping) and 1 <= len(vary) <= MAX_KEYS):
        raise InputError(
            f"`vary` needs 1 to {MAX_KEYS} keys, each with its range, such as servo.gain=0..10."
        )
    ranges = [SearchRange.parse_bounds(key, bounds) for key, bounds in vary.items()]
    for key in vary:
        if key == "seed" or key.startswith("limits."):
            raise InputError(f"`vary` {key}: tuning it would change the test, not the strategy.")
        get_key_value(untuned, key)
    for bounds in ({r.key: r.high for r in ranges}, {r.key: r.low for r in ranges}):
        try:
            variant = untuned.apply_changes({}, bounds)
        except InputError as error:
            raise InputError(f"`vary`: {error}") from None
    return [replace(r, is_integer=isinstance(get_key_value(variant, r.key), int)) for r in ranges]


def get_key_value(variant: ScenarioVariant, key: str) -> Any:
    """Return the value of the dotted `key` in `variant`, which must be a number or None."""
    try:
        section, name = locate_key(variant.data, key)
        value = section.get(name)
    except LookupError, TypeError, AttributeError, ValueError:
        raise InputError(f"`vary` {key}: the scenario has no such key.") from None
    if type(value) not in (int, float, type(None)):
        raise InputError(f"`vary` {key}: only numbers can be tuned, and it is {value!r:.60}.")
    return value


def score_outcomes(outcomes: Sequence[JobOutcome], objective: Objective) -> TrialScore:
    """Return the score of a trial whose runs had `outcomes`, under `objective`."""
    samples = collect_metric(outcomes, objective.metric)
    failures = [run.assessed_checks[name] for run in outcomes for name in run.failed_checks]
    violation = sum(
        1 if value is None else abs(value - limit) / (abs(limit) or 1) for value, limit in failures
    )
    missing_count = int(np.isnan(samples).sum())
    return TrialScore(
        missing_count, violation, 0 if missing_count else objective.sign * float(samples.mean())
    )


@dataclass(frozen=True)
class TuningTrial:
    """A trial's `values` by key, its metric's `mean` and `duty_cycle`, and its verdict counts."""

    values: dict[str, float]
    mean: float | None
    duty_cycle: float | None
    tally: VerdictCounts
    error_message: str  # of the first run that was aborted


@dataclass
class TrialRunner:
    """Runs trials of `keys` on each of the `untuned` variants with `runner`, and lists them.

    `expected_count` is that of `StudyRunner.run_variants`.
    """

    runner: StudyRunner
    untuned: Sequence[ScenarioVariant]
    keys: Sequence[str]
    objective: Objective
    expected_count: float
    trials: list[TuningTrial] = field(default_factory=list)
    has_host_failure: bool = False

    def score_batch(self, batch: list[KeyValues]) -> list[TrialScore]:
        """Run the trials in `batch` together, and return their scores.

        Raises `InputError` if no trial so far has the objective's metric.
        """
        changes = [dict(zip(self.keys, values, strict=True)) for values in batch]
        groups = list(map(self._build_variants, changes))
        runnable = [v for group in groups if not isinstance(group, str) for v in group]
        self.runner.run_variants(runnable, self.expected_count)
        scores = list(map(self._record_trial, changes, groups, strict=True))
        if all(trial.mean is None for trial in self.trials):
            cause = next(filter(None, (trial.error_message for trial in self.trials)), None)
            raise InputError(
                f"None of the first {len(self.trials)} trials has {self.objective.metric} in every "
                f"run. {cause or 'Choose a `metric` that this scenario measures.'}"
            )
        return scores

    def _build_variants(self, changes: dict[str, float]) -> list[ScenarioVariant] | str:
        """Return the variants with `changes`, or the reason why that combination is invalid."""
        try:
            return [variant.apply_changes(variant.labels, changes) for variant in self.untuned]
        except InputError as error:
            return str(error)

    def _record_trial(
        self, values: dict[str, float], group: list[ScenarioVariant] | str
    ) -> TrialScore:
        if isinstance(group, str):
            refused = JobOutcome(abort_cause=AbortCause.INVALID_INPUT, error_message=group)
            outcomes = [refused] * (len(self.untuned) * len(self.runner.seeds))
        else:
            outcomes = self.runner.get_outcomes(*group)
        self.has_host_failure |= any(run.abort_cause is AbortCause.HOST for run in outcomes)
        mean, duty_cycle = (
            compute_sample_mean(collect_metric(outcomes, metric)).value
            for metric in (self.objective.metric, "duty_cycle")
        )
        message = next((run.error_message for run in outcomes if run.abort_cause), "")
        self.trials.append(TuningTrial(values, mean, duty_cycle, count_verdicts(outcomes), message))
        return score_outcomes(outcomes, self.objective)
