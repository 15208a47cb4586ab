"""The commissioning results of a budget: stages, margins to the limits, and the worst frame."""

import math
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from io import StringIO
from typing import Any

import numpy as np

from hil.metrics.checks import format_check
from hil.metrics.latency_stages import (
    DEVICE_STAGE,
    FrameDelays,
    LatencyBreakdown,
    compute_frame_stages,
    summarize_stages,
)
from hil.metrics.proportions import estimate_exceedance
from hil.metrics.registry import get_metrics
from hil.recording.late_frames import format_late_fraction
from hil.recording.result import Check
from hil.runtime.closed_loop import ClosedLoop
from hil.studies.execution.jobs import JobOutcome
from hil.studies.execution.variants import ScenarioVariant
from hil_drivers.core.clock import SECOND
from hil_drivers.core.options import validate_options
from hil_scenarios.config.schema import Scenario

MAX_POOLED_SEEDS = 5


@dataclass(frozen=True)
class LimitMargin:
    """A check on the `seed` on which it is closest to failing, or fails by most."""

    check: str
    seed: int
    value: float | None  # None if it could not be computed, which fails the check
    limit: float
    unit: str
    margin: float | None  # negative if the limit is exceeded
    percentile: float | None  # that was judged, if the scenario chose one

    @property
    def status(self) -> str:
        """The check's result, as "pass" or "fail"."""
        return "pass" if self.margin is not None and self.margin >= 0 else "fail"

    def format_cells(self) -> tuple[str, ...]:
        """Return the check's label, value, limit and margin as text."""
        check = Check(self.check, self.value, self.limit, self.unit, "pass", self.percentile)
        scale, unit = (100, "points") if self.unit == "fraction" else (1, self.unit)
        margin = "none" if self.margin is None else f"{self.margin * scale:+.2f} {unit}"
        return *format_check(check, on_wall_clock=False), margin


@dataclass(frozen=True)
class WorstFrame:
    """The frame with the longest latency, and its time in each stage that it reached."""

    seed: int
    frame: int
    acquired_s: float
    status: str  # a value of `FrameStatus`
    latency_ms: float
    end_to_end_ms: float | None
    stages_ms: dict[str, float]


@dataclass(frozen=True)
class Commissioning:
    """The latency of a scenario as stated, over the frames of `seeds`."""

    seeds: list[int]
    breakdown: LatencyBreakdown
    latency_over_limit_fraction: float
    latency_over_limit_ci95: tuple[float, float]
    table_row_count: int | None  # of the measured table that widened that interval, if one did
    worst_frame: WorstFrame

    def list_findings(self) -> list[str]:
        """Return sentences on the late frames, their main cause, and the worst frame."""
        breakdown, worst = self.breakdown, self.worst_frame
        lines = [
            format_late_fraction(
                self.latency_over_limit_fraction, self.latency_over_limit_ci95, self.table_row_count
            ),
            f"The worst of {breakdown.frame_count} frames took {worst.latency_ms:.1f} ms.",
        ]
        cause = max(breakdown.stages, key=lambda stage: stage.late_frame_fraction or 0)
        if cause.late_frame_fraction:
            lines.append(
                f'The stage "{cause.name}" caused {100 * cause.late_frame_fraction:.0f} % of the '
                f"{breakdown.late_frame_count} late frame(s)."
            )
        elif breakdown.is_late_at_medians:
            lines.append("The stages' medians alone add up to more than the limit.")
        return lines


def compute_limit_margins(
    outcomes: Mapping[int, JobOutcome], limits: Mapping[str, Any]
) -> list[LimitMargin]:
    """Return each check's smallest margin in `outcomes`, the runs by seed under `limits`."""
    metrics = {metric.check.name: metric for metric in get_metrics().values() if metric.check}
    margins: dict[str, list[LimitMargin]] = {}
    for seed, outcome in outcomes.items():
        for name, (value, limit) in outcome.assessed_checks.items():
            metric = metrics[name]
            low, high = (limit, value) if metric.higher_is_better else (value, limit)
            margin = None if low is None or high is None else high - low
            has_percentile = metric.check and metric.check.percentile_metric
            percentile = limits["latency_percentile"] if has_percentile else None
            margins.setdefault(name, []).append(
                LimitMargin(name, seed, value, limit, metric.unit, margin, percentile)
            )
    return [
        min(by_seed, key=lambda m: -math.inf if m.margin is None else m.margin)
        for by_seed in margins.values()
    ]


def measure_frame_delays(
    baseline: ScenarioVariant, outcomes: Mapping[int, JobOutcome]
) -> dict[int, FrameDelays]:
    """Return the frames' delays by seed, for the first seeds of `outcomes` and the slowest one.

    An outcome holds no frames, so those seeds of `baseline` are run again in this process.
    """
    maxima_ms = {
        seed: outcome.metrics["latency_ms_max"]
        for seed, outcome in outcomes.items()
        if "latency_ms_max" in outcome.metrics
    }
    slowest_first = sorted(maxima_ms, key=maxima_ms.__getitem__, reverse=True)
    delays = {}
    for seed in sorted({*list(maxima_ms)[:MAX_POOLED_SEEDS], *slowest_first[:1]}):
        data = baseline.build_scenario_data() | {"seed": seed}
        with (
            redirect_stdout(StringIO()),  # a plug-in's output was shown when its worker ran it
            ClosedLoop(validate_options(Scenario.model_validate, data)) as loop,
        ):
            loop.run_until(math.inf)
        assert loop.recorded_run.record
        delays[seed] = compute_frame_stages(loop.recorded_run.record)
    return delays


def summarize_commissioning(
    delays: Mapping[int, FrameDelays], scenario: Mapping[str, Any]
) -> Commissioning | None:
    """Return the results for the frames' `delays` by seed, or None if there is no frame.

    `scenario` is the resolved scenario of those runs.
    """
    runs, limit_ms = list(delays.values()), scenario["limits"]["latency_ms"]
    if not (breakdown := summarize_stages(runs, scenario["limits"])):
        return None
    samples_ms = [run.latency_ms[np.isfinite(run.latency_ms)] for run in runs]
    late = estimate_exceedance(samples_ms, limit_ms, runs[0].latency_tables)
    return Commissioning(list(delays), breakdown, *late, _find_worst_frame(delays))


def _find_worst_frame(delays: Mapping[int, FrameDelays]) -> WorstFrame:
    """Of frames with equal latency, the one with the longest end-to-end latency is the worst."""
    _, _, seed, index = max(
        (run.latency_ms[i], np.nan_to_num(run.end_to_end_ms[i]), seed, i)
        for seed, run in delays.items()
        for i in np.flatnonzero(run.latency_ms == np.nanmax(run.latency_ms, initial=0)).tolist()
    )
    run = delays[seed]
    frame, end_to_end_ms = run.frames[index], float(run.end_to_end_ms[index])
    stages_ms = {name: float(ms[index]) for name, ms in run.stages_ms.items()}
    stages_ms[DEVICE_STAGE] = end_to_end_ms - float(run.latency_ms[index])  # or a newer frame's
    return WorstFrame(
        seed,
        frame.index,
        frame.acquired_ns / SECOND,
        str(frame.status),
        float(run.latency_ms[index]),
        end_to_end_ms if math.isfinite(end_to_end_ms) else None,
        {name: ms for name, ms in stages_ms.items() if math.isfinite(ms)},
    )
