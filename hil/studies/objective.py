"""The metric by which strategies are ranked, and the sentence that names the winner."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from hil.errors import InputError
from hil.studies.figures import get_metric
from hil.studies.results import SampleMean, StrategyResult, compute_sample_mean
from hil_drivers.core.arrays import FloatArray

type Goal = Literal["min", "max"]
MIN_DUTY_CYCLE_DIFFERENCE = 0.01  # a smaller one is not remarked on


def validate_goal(goal: object) -> None:
    """Raise `InputError` unless `goal` is "min", "max" or None."""
    if goal not in (None, "min", "max"):
        raise InputError(f"`goal` must be min or max, got {goal!r}.")


@dataclass(frozen=True)
class Objective:
    """The name of a `metric`, and the `goal` for it: "min" or "max"."""

    metric: str
    goal: Goal

    @classmethod
    def from_metric(cls, metric: str, goal: Goal | None) -> Self:
        """Return the objective of `metric`, with its declared direction if `goal` is None."""
        validate_goal(goal)
        return cls(metric, goal or ("max" if get_metric(metric).higher_is_better else "min"))

    @property
    def sign(self) -> int:
        """The factor that turns the metric into a cost to minimise."""
        return 1 if self.goal == "min" else -1

    def format_mean(self, strategy: StrategyResult) -> str:
        """Return the mean of the metric in `strategy`, with its unit."""
        return self._format_quantity(strategy.means[self.metric].value or 0)

    def format_difference(self, difference: SampleMean) -> str:
        """Return the size of `difference` with its 95 % interval, if it has one, and its unit."""
        size = abs(difference.value or 0)
        if difference.ci95 is None:
            return self._format_quantity(size)
        return f"{size:.3g} ± {self._format_quantity(difference.ci95, 2)}"

    def _format_quantity(self, value: float, digit_count: int = 3) -> str:
        unit = get_metric(self.metric).unit
        rounded = float(f"{value:.{digit_count}g}")
        return f"{rounded:g} {'' if unit == 'fraction' else unit}".rstrip()


def find_winner(
    strategies: Sequence[StrategyResult], samples: FloatArray, objective: Objective, scope: str
) -> tuple[int | None, str]:
    """Return the index of the one of `strategies` that won, or None, and a sentence that says why.

    `samples` is the objective's metric as (strategies, samples), and `scope` names the samples, as
    in "5 seeds". The winner's paired difference from every other strategy excludes zero at 95 %,
    and it fails no check more often than another does.
    """
    metric, undecided = objective.metric, "The data do not tell which strategy is best"
    for strategy in strategies:
        if missing_count := strategy.means[metric].missing:
            return (
                None,
                f"{undecided}: {strategy.name} lacks {metric} in {missing_count} of {scope}.",
            )
    order = (objective.sign * samples.mean(axis=1)).argsort(kind="stable")
    best, *others = (strategies[index] for index in order)
    differences = [compute_sample_mean(samples[index] - samples[order[0]]) for index in order[1:]]
    closest = next((i for i, d in enumerate(differences) if not d.is_significant), 0)
    other, difference = others[closest], differences[closest]
    evidence = (
        f"{objective.format_mean(best)} against {objective.format_mean(other)} for {other.name}, "
        f"a difference of {objective.format_difference(difference)} over {scope}"
    )
    if not difference.is_significant:
        return None, f"{undecided}: {best.name} has {metric} {evidence}."
    advantage = f"the {'lowest' if objective.goal == 'min' else 'highest'} {metric} ({evidence})"
    for other in others:
        for check, count in best.tally.failed_checks.items():
            if count > (other_count := other.tally.failed_checks.get(check, 0)):
                return None, (
                    f"No strategy wins outright: {best.name} has {advantage}, but it failed the "
                    f"check {check} in {count} of {best.tally.runs} runs, and {other.name} in "
                    f"{other_count}."
                )
    sentence = f"{best.name} wins, with {advantage}.{describe_duty_cycle_loss(best, others)}"
    if best.tally.passed < best.tally.runs:
        sentence += f" It passed only {best.tally.passed} of {best.tally.runs} runs."
    return int(order[0]), sentence


def describe_duty_cycle_loss(strategy: StrategyResult, others: Sequence[StrategyResult]) -> str:
    """Return a space and a sentence if the duty cycle of `strategy` is below one of `others`."""
    own, *rest = (result.means["duty_cycle"].value for result in (strategy, *others))
    highest = max(value or 0 for value in rest)
    if own is None or highest - own < MIN_DUTY_CYCLE_DIFFERENCE:
        return ""
    return f" Its duty cycle is {100 * own:.0f} %, against {100 * highest:.0f} %."
