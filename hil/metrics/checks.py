"""Compute the metrics of a record, and hold them against its scenario's limits."""

from collections.abc import Collection
from dataclasses import replace
from operator import attrgetter
from typing import Any

from hil.metrics.registry import (
    CheckSpec,
    Metric,
    get_metrics,
    get_modality_scoring,
    list_metric_groups,
)
from hil.recording.record import Record
from hil.recording.result import Check, CheckStatus, Metrics
from hil_scenarios.config.limits import Feature, Limits
from hil_scenarios.config.schema import Scenario


def complete_record(record: Record) -> Record:
    """Return `record` with the groups that its modality derives from it, such as `exposure`."""
    return replace(
        record, groups={**record.groups, **get_modality_scoring(record).derive_groups(record)}
    )


def compute_metrics(record: Record) -> Metrics:
    """Return every metric that can be computed from `record`, which has been completed."""
    groups = (group for group in list_metric_groups() if group.modality in (None, record.modality))
    return {name: value for group in groups for name, value in group.compute(record).items()}


def evaluate_checks(
    metrics: Metrics, scenario: Scenario, features: Collection[Feature]
) -> list[Check]:
    """Return the checks of `metrics` for a run of `scenario` that has `features`.

    The host-dependent ones come last.
    """
    own_modalities = (None, *scenario.modality_classes)
    declared = [
        metric
        for group in list_metric_groups()
        for metric in group.metrics
        if group.modality in own_modalities or metric.name in metrics or _has_limit_key(metric)
    ]
    declared.sort(key=lambda metric: metric.is_host_dependent)
    checks = (_evaluate_check(m, m.check, metrics, scenario, features) for m in declared if m.check)
    return [check for check in checks if check]


def format_check(check: Check, on_wall_clock: bool) -> tuple[str, str, str]:
    """Return the label, value and limit of `check` as text, for a run `on_wall_clock` or not."""
    candidates = (m for m in get_metrics().values() if m.check and m.check.name == check.name)
    metric = next(
        (m for m in candidates if m.check and m.check.on_wall_clock in (None, on_wall_clock)),
        Metric(check.name, check.unit, check.name),  # saved by a version with other checks
    )
    scale, unit = (100, "%") if check.unit == "fraction" else (1, check.unit)
    digits = 0 if unit == "steps" else 2 if unit else 3
    value = "none" if check.value is None else f"{check.value * scale:.{digits}f} {unit}"
    sign = "≥" if metric.higher_is_better else "≤"
    label = metric.label
    if check.percentile:
        label = f"{label.rpartition(',')[0]}, percentile {check.percentile:g}"
    return label, value, f"{sign} {check.limit * scale:g} {unit}"


def _has_limit_key(metric: Metric) -> bool:
    """A run can inherit such a limit from a scenario of another modality."""
    return metric.check is not None and isinstance(metric.check.limit, str)


def _evaluate_check(
    metric: Metric,
    spec: CheckSpec,
    metrics: Metrics,
    scenario: Scenario,
    features: Collection[Feature],
) -> Check | None:
    limit: Any = spec.limit
    percentile = scenario.limits.latency_percentile if spec.percentile_metric else None
    value = metrics.get(spec.percentile_metric or "" if percentile else metric.name)
    is_applicable = value is not None or not spec.is_optional
    if isinstance(limit, str):
        section, _, key = limit.partition(".")
        is_applicable = section != "limits" or not Limits.find_missing_features(key, features)
        limit = attrgetter(limit)(scenario)
    is_for_clock = spec.on_wall_clock in (None, Feature.WALL_CLOCK in features)
    if limit is None or not is_for_clock or (spec.is_optional and not is_applicable):
        return None
    is_met = value is not None and (value >= limit if metric.higher_is_better else value <= limit)
    status: CheckStatus = "pass" if is_met else "fail" if is_applicable else "not-assessed"
    return Check(spec.name, value, limit, metric.unit, status, percentile)
