"""Search for the delay at which a scenario stops meeting its latency limit or its error limits."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from hil.errors import InputError
from hil.studies.execution.jobs import JobOutcome
from hil.studies.execution.runner import StudyRunner
from hil.studies.execution.variants import ScenarioVariant, locate_key
from hil.studies.results import collect_metric, count_verdicts
from hil_drivers.core.options import suggest_choice
from hil_scenarios.config.layers import index_by_name
from hil_simulators.devices.mlc_options import MlcMachineOptions

LimitGroup = Literal["latency", "error"]
LATENCY_CHECKS = (  # all others are error limits
    "latency",
    "end_to_end",
    "lateness",
    "lag",
    "effective_lag",
    "beam_off_delay",
    "beam_on_delay",
)
FIRST_STEP_MS, RESOLUTION_MS = 32, 1
DEFAULT_SEARCH_RANGE_MS = 1000
EXPECTED_VARIANT_COUNT = 24  # for the progress bar


@dataclass(frozen=True)
class DelayMeasurement:
    """One value of the key, and the median latencies that it gave: the minimum over seeds."""

    value_ms: float
    latency_ms: float | None
    end_to_end_ms: float | None


@dataclass(frozen=True)
class DelayMargin:
    """How much the key can grow before a group of limits is exceeded."""

    margin_ms: float | None  # negative if it is exceeded already; None if no value passes
    largest: DelayMeasurement | None  # the largest value that passed
    first_failing_ms: float | None  # None if every value passes, so `margin_ms` is a lower bound
    limited_by: list[str]  # the checks that fail at `first_failing_ms`, and "aborted" if a run is


class DelaySearch:
    """Runs `baseline` at any value of the delay `key` up to `max_ms`, each when first needed."""

    def __init__(self, baseline: ScenarioVariant, key: str, max_ms: float | None) -> None:
        self._baseline, self.key = baseline, (key := resolve_delay_key(baseline, key))
        self.configured_ms = get_configured_delay_ms(baseline, key)
        default_max_ms = self.configured_ms + DEFAULT_SEARCH_RANGE_MS
        self.min_ms = min(0.0, self.configured_ms)  # an offset can be negative
        self.max_ms = default_max_ms if max_ms is None else float(max_ms)
        if not self.max_ms > self.configured_ms:
            raise InputError(
                f"`max_ms` must be above the scenario's own {self.configured_ms:g} ms, "
                f"got {self.max_ms:g}."
            )
        try:
            self._build_variant(self.max_ms)
        except InputError as error:
            raise InputError(f"Lower `max_ms`: {error}") from None
        try:
            self._build_variant(0)
        except InputError:  # some delays must be positive
            self.min_ms = min(1.0, self.configured_ms)
        labels = {key: f"{self.configured_ms:g}"}
        self._variants = {self.configured_ms: replace(baseline, labels=labels)}

    @property
    def tried_variants(self) -> list[ScenarioVariant]:
        """The variants that have been run, by increasing delay."""
        return [self._variants[value_ms] for value_ms in sorted(self._variants)]

    def run_delay(
        self, runner: StudyRunner, value_ms: float, group: LimitGroup | None = None
    ) -> list[JobOutcome]:
        """Run every seed with the searched delay set to `value_ms`, and return the outcomes.

        Only the limits in `group` count as failures, or all limits if `group` is None.
        """
        if value_ms not in self._variants:
            self._variants[value_ms] = self._build_variant(value_ms)
            runner.run_variants([self._variants[value_ms]], EXPECTED_VARIANT_COUNT)
        return [
            replace(
                outcome,
                failed_checks=[
                    c for c in outcome.failed_checks if group in (None, get_limit_group(c))
                ],
            )
            for outcome in runner.get_outcomes(self._variants[value_ms])
        ]

    def find_margin(self, runner: StudyRunner, group: LimitGroup | None = None) -> DelayMargin:
        """Return the margin within which every seed meets the limits of `group`, or all limits."""

        def is_passing(value_ms: float) -> bool:
            return all(run.verdict == "pass" for run in self.run_delay(runner, value_ms, group))

        low_ms, high_ms = bracket_failure(is_passing, self.min_ms, self.configured_ms, self.max_ms)
        failures = count_verdicts([] if high_ms is None else self.run_delay(runner, high_ms, group))
        return DelayMargin(
            None if low_ms is None else low_ms - self.configured_ms,
            None if low_ms is None else measure_delay(low_ms, self.run_delay(runner, low_ms)),
            high_ms,
            [*failures.failed_checks, *["aborted"] * bool(failures.aborted)],
        )

    def _build_variant(self, value_ms: float) -> ScenarioVariant:
        return self._baseline.apply_changes({self.key: f"{value_ms:g}"}, {self.key: value_ms})


def get_limit_group(check: str) -> LimitGroup:
    """Return the group of limits to which `check` belongs."""
    return "latency" if check in LATENCY_CHECKS else "error"


def resolve_delay_key(variant: ScenarioVariant, key: str) -> str:
    """Return `key`, or the `offset_ms` of the distribution that replaces it in `variant`.

    For `transport.delay_ms` it is that of the last stage that is not serial, or else of the last.
    """
    data = variant.data
    if key == "transport.delay_ms" and (stages := data["transport"]["stages"]):
        stage = ([stage for stage in stages if not stage["serial"]] or stages)[-1]
        return f"transport.stages.{stage['name']}.delay.offset_ms"
    offset_key = f"{key.partition('.')[0]}.delay.offset_ms"
    is_replaceable = key in ("processing.budget_ms", "device.delay_ms")
    return offset_key if is_replaceable and offset_key in _iter_delay_keys(data) else key


def _iter_delay_keys(section: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in section.items():
        if name == "stages" and isinstance(value, list):
            value = index_by_name(value)
        if isinstance(value, dict) and name != "limits":
            yield from _iter_delay_keys(value, f"{prefix}{name}.")
        elif name.endswith("_ms"):
            yield prefix + name


def get_configured_delay_ms(variant: ScenarioVariant, key: str) -> float:
    """Return the value of the delay `key` in `variant`, which for an MLC may be its preset's."""
    data = variant.data
    delay_keys = list(_iter_delay_keys(data))
    if key not in delay_keys:
        raise InputError(
            f"`key` {key} is not a delay of this scenario; {suggest_choice(key, delay_keys)}"
        )
    section, name = locate_key(data, key)
    if section[name] is None and "preset" in section:
        return float(MlcMachineOptions(preset=section["preset"]).get_value(name))
    if section[name] is None:
        raise InputError(f"`key` {key} has no value to start from; give it one with `set`.")
    return float(section[name])


def bracket_failure(
    is_passing: Callable[[float], bool], min_ms: float, start_ms: float, max_ms: float
) -> tuple[float | None, float | None]:
    """Return the passing and failing delays around the first failure from `start_ms` to `max_ms`.

    If `start_ms` fails, search down to `min_ms` instead. A side that does not exist is None.
    Steps start small, since periodic breathing passes again once the delay is a whole cycle.
    """
    low_ms, high_ms, step_ms = start_ms, start_ms, FIRST_STEP_MS
    if not is_passing(start_ms):
        if not is_passing(min_ms):
            return None, min_ms
        low_ms = min_ms
    while is_passing(high_ms):
        if high_ms == max_ms:
            return max_ms, None
        low_ms, high_ms, step_ms = high_ms, min(start_ms + step_ms, max_ms), 2 * step_ms
    while high_ms - low_ms > RESOLUTION_MS:
        middle_ms = low_ms + math.ceil((high_ms - low_ms) / 2 / RESOLUTION_MS) * RESOLUTION_MS
        low_ms, high_ms = (middle_ms, high_ms) if is_passing(middle_ms) else (low_ms, middle_ms)
    return low_ms, high_ms


def measure_delay(value_ms: float, outcomes: Sequence[JobOutcome]) -> DelayMeasurement:
    """Return the median latencies of `outcomes`, the runs with the key at `value_ms`."""
    metrics = ("latency_ms_p50", "end_to_end_ms_p50")
    minima_ms = (float(collect_metric(outcomes, metric).min()) for metric in metrics)
    return DelayMeasurement(value_ms, *(None if math.isnan(ms) else ms for ms in minima_ms))


def compute_latency_slack_ms(outcomes: Sequence[JobOutcome]) -> float | None:
    """Return the minimum of limit minus value over the latency checks of `outcomes`."""
    slacks_ms = (
        limit - value
        for outcome in outcomes
        for check, (value, limit) in outcome.assessed_checks.items()
        if check in LATENCY_CHECKS and value is not None
    )
    return min(slacks_ms, default=None)


def interpolate_crossing_ms(
    passing: Sequence[JobOutcome], failing: Sequence[JobOutcome]
) -> float | None:
    """Return the end-to-end latency at which a limit is reached, between two delays' runs.

    The device acts on a grid of updates, so the `passing` and `failing` runs step over it.
    """
    crossings_ms = []
    for before, after in zip(passing, failing, strict=True):
        low_ms, high_ms = collect_metric([before, after], "end_to_end_ms_p50")
        for check in after.failed_checks:
            low, limit = before.assessed_checks.get(check, (None, 0))
            high, _ = after.assessed_checks[check]
            fraction = 0 if low is None or high is None else (limit - low) / (high - low)
            crossings_ms.append(low_ms + fraction * (high_ms - low_ms))
    return float(min(crossings_ms)) if crossings_ms and np.isfinite(crossings_ms).all() else None
