"""A bounded, derivative-free search: a Halton design, then CMA-ES from its best point.

Both propose batches of a fixed size, and use only the order of the scores. The trials therefore do
not depend on the number of workers, and an unstable trial's large error does not mislead them.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from cmaes import CMA
from scipy.stats.qmc import Halton

from hil.errors import InputError
from hil_drivers.core.arrays import FloatArray

DESIGN_POINTS_PER_KEY = 8
POPULATION_SIZE = 6
INITIAL_STEP_FRACTION = 0.08  # of each range

type KeyValues = tuple[float, ...]  # one for each range


@dataclass(frozen=True)
class SearchRange:
    """The values of the dotted `key` from `low` to `high`; only whole ones if `is_integer`."""

    key: str
    low: float
    high: float
    is_integer: bool = False

    @classmethod
    def parse_bounds(cls, key: str, bounds: Any) -> Self:
        """Return the range of `key` from `bounds`: a pair of numbers, or the text LOW..HIGH."""
        try:
            is_text = isinstance(bounds, str) and "..." not in bounds
            low, high = map(float, bounds.split("..") if is_text else bounds)
        except TypeError, ValueError:
            example = "0..10" if isinstance(bounds, str) else "(0, 10)"
            raise InputError(
                f"`vary` {key}: expected a range of numbers, such as {example}; got {bounds!r:.60}."
            ) from None
        if not 0 < high - low < math.inf:
            raise InputError(
                f"`vary` {key}: the bounds must be finite and increasing, got {low:g} and {high:g}."
            )
        return cls(key, low, high)

    @property
    def is_logarithmic(self) -> bool:
        """Whether the search is uniform in the logarithm, as it is if `low` is positive."""
        return self.low > 0

    def compute_value(self, fraction: float) -> float:
        """Return the value at `fraction` of the range, rounded to 0.1 % of the range or finer."""
        span = self.high - self.low
        if self.is_logarithmic:
            value = self.low * (self.high / self.low) ** fraction
            span = min(span, value)
        else:
            value = self.low + span * fraction
        if self.is_integer:
            return round(value)
        return min(max(round(value, 3 - math.floor(math.log10(span))), self.low), self.high)

    def compute_fraction(self, value: float) -> float:
        """Return the position of `value` in the range, from 0 to 1."""
        if self.is_logarithmic:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


class TrialScore(NamedTuple):
    """Orders trials, best first: by complete runs, then by the checks, then by the metric."""

    missing_count: float  # the runs that were aborted or lack the metric
    violation: float  # the sum, over failed checks, of the excess as a fraction of the limit
    cost: float  # the mean of the metric, negated if it is maximised


@dataclass
class ParameterSearch:
    """Searches `ranges` for the lowest score, with `seed` for its random numbers.

    `score_batch` returns a score for each of its trials. `scores` holds the trials in their order.
    """

    ranges: Sequence[SearchRange]
    score_batch: Callable[[list[KeyValues]], list[TrialScore]]
    seed: int
    scores: dict[KeyValues, TrialScore] = field(default_factory=dict)
    _remaining_count: int = 0

    def find_best_values(self, trial_count: int, start: KeyValues | None = None) -> KeyValues:
        """Score up to `trial_count` distinct trials, and return the earliest of the best ones.

        `start`, if given, is the first trial. Whenever CMA-ES converges, the search restarts with
        further points of the design.
        """
        self._remaining_count = trial_count
        design = Halton(len(self.ranges), rng=self.seed)
        point_count, given = DESIGN_POINTS_PER_KEY * len(self.ranges), [start] if start else []
        while batch := self._run_batch(design.random(point_count), given):
            self._refine_values(min(batch, key=self.scores.__getitem__))
            given = []
        return min(self.scores, key=self.scores.__getitem__)

    def _refine_values(self, start: KeyValues) -> None:
        mean = np.array(list(map(SearchRange.compute_fraction, self.ranges, start, strict=True)))
        optimizer = CMA(
            mean, INITIAL_STEP_FRACTION, seed=self.seed % 2**32, population_size=POPULATION_SIZE
        )
        while batch := self._run_batch(
            points := np.array([optimizer.ask() for _ in range(POPULATION_SIZE)])
        ):
            # Clipping lets a trial reach a bound exactly. The excess keeps the mean near the range.
            excess = np.abs(points - points.clip(0, 1)).sum(axis=1)
            order = sorted(range(len(batch)), key=lambda i: (self.scores[batch[i]], excess[i]))
            if self._remaining_count:
                optimizer.tell([(points[index], rank) for rank, index in enumerate(order)])

    def _run_batch(self, points: FloatArray, given: Sequence[KeyValues] = ()) -> list[KeyValues]:
        """Score `given` and `points` of the unit cube. Return their values, if any is new."""
        batch = list(given) + [
            tuple(map(SearchRange.compute_value, self.ranges, point, strict=True))
            for point in points.clip(0, 1).tolist()
        ]
        new = [v for v in dict.fromkeys(batch) if v not in self.scores][: self._remaining_count]
        if not new:
            return []
        self.scores |= zip(new, self.score_batch(new), strict=True)
        self._remaining_count -= len(new)
        return [values for values in batch if values in self.scores]
