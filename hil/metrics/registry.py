"""The declaration of every metric: its unit, label and direction, and the check that limits it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, NamedTuple

from hil.recording.record import Record
from hil.recording.result import Metrics
from hil_drivers.core.arrays import FloatArray, IntArray


class CheckSpec(NamedTuple):
    """A check that holds a metric against `limit`: a number, or a dotted scenario key.

    There is no check if the key's value is None. If the metric cannot be computed although the run
    has the features that the limit needs, the check fails.
    """

    name: str
    limit: str | float
    is_optional: bool = False  # left out, rather than "not-assessed", where it does not apply
    on_wall_clock: bool | None = None  # if not None, the check is only for runs on that clock
    percentile_metric: str | None = None  # judged instead, if limits.latency_percentile is set


@dataclass(frozen=True)
class Metric:
    """The declaration of a metric. A limit is a minimum if `higher_is_better`, else a maximum."""

    name: str
    unit: str
    label: str
    check: CheckSpec | None = None
    higher_is_better: bool = False
    is_host_dependent: bool = False  # it depends on the computer and its load
    is_study_default: bool = False  # a study shows it unless other metrics are asked for


class MetricGroup(NamedTuple):
    """The function that computes `metrics` from a record, for one `modality` or, if None, all."""

    compute: Callable[[Record], Metrics]
    metrics: tuple[Metric, ...]
    modality: str | None


class ModalityScoring:
    """Derives a modality's beam position and extra groups. This base class reads `focus_mm`."""

    def derive_groups(self, record: Record) -> dict[str, Any]:
        """Return further groups for `record`, which are computed from it and saved with it."""
        return {}

    def sample_beam(
        self, record: Record, time_ns: IntArray, target_mm: FloatArray
    ) -> dict[str, Any]:
        """Return `focus_mm` and any other fields of a timeline, at `time_ns` with `target_mm`."""
        # The trace has every update and the focus jumps, so interpolation would hide error.
        return {
            "focus_mm": record.device.values["focus_mm"][
                record.device.find_readback_indices(time_ns)
            ]
        }


# By module, in the order of a run's checks. A new module of metrics takes one line here.
_GROUPS: dict[str, list[MetricGroup]] = {
    "hil.metrics.timing": [],
    "hil.metrics.latency_test": [],
    "hil.metrics.tracking": [],
    "hil.metrics.mlc.exposure": [],
    "hil.metrics.mlc.lag": [],
    "hil.metrics.hifu": [],
}
MODALITY_SCORING: dict[str, ModalityScoring] = {}  # by name, where the default does not serve


def register_metrics[Compute: Callable[[Record], Metrics]](
    *metrics: Metric, modality: str | None = None
) -> Callable[[Compute], Compute]:
    """Return a decorator that declares `metrics` as the results of a function of the record.

    The function omits a metric that it cannot compute. With `modality`, it serves only those runs.
    """

    def register_function(compute: Compute) -> Compute:
        _GROUPS.setdefault(compute.__module__, []).append(MetricGroup(compute, metrics, modality))
        return compute

    return register_function


def list_metric_groups() -> list[MetricGroup]:
    """Import the modules of metrics, and return their groups in order."""
    for module in list(_GROUPS):
        import_module(module)
    return [group for groups in _GROUPS.values() for group in groups]


def get_metrics() -> dict[str, Metric]:
    """Return the declaration of every metric, by name."""
    return {metric.name: metric for group in list_metric_groups() for metric in group.metrics}


def get_modality_scoring(record: Record) -> ModalityScoring:
    """Return the scoring that is registered for the modality of `record`, or else the default."""
    list_metric_groups()
    return MODALITY_SCORING.get(record.modality) or ModalityScoring()


def declare_percentiles(
    base: Metric, percentiles: Iterable[int], **checks: CheckSpec
) -> Iterator[Metric]:
    """Yield `base` for each of `percentiles` and the maximum. `checks` are by suffix, as `p99`."""
    labels = {f"p{p}": "median" if p == 50 else f"{p}th percentile" for p in percentiles}
    for suffix, label in (labels | {"max": "maximum"}).items():
        name = f"{base.name}_{suffix}"
        yield replace(base, name=name, label=f"{base.label}, {label}", check=checks.get(suffix))
