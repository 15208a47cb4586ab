"""Find how much delay a scenario tolerates, and which component adds the most error (the error
ladder).
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from hil.errors import InputError
from hil.metrics.latency_stages import FrameDelays
from hil.recording.redaction import PathRedactor
from hil.reports.figures.latency import plot_frame_timeline, plot_latency_tail
from hil.studies.commissioning import (
    Commissioning,
    LimitMargin,
    compute_limit_margins,
    measure_frame_delays,
    summarize_commissioning,
)
from hil.studies.delay_search import (
    EXPECTED_VARIANT_COUNT,
    DelayMargin,
    DelayMeasurement,
    DelaySearch,
    LimitGroup,
    compute_latency_slack_ms,
    get_limit_group,
    interpolate_crossing_ms,
    measure_delay,
)
from hil.studies.execution.jobs import AbortCause
from hil.studies.execution.runner import StudyRunner, start_study
from hil.studies.execution.variants import ScenarioVariant, build_grid
from hil.studies.figures import plot_metric_curves
from hil.studies.results import (
    SampleMean,
    StrategyResult,
    StudyPlot,
    StudyResult,
    StudyTable,
    build_strategy_plot,
    build_strategy_table,
    collect_notes,
    collect_samples,
    combine_verdicts,
    compare_strategies,
    count_verdicts,
    select_metrics,
)
from hil_scenarios.config.components import DEVICES
from hil_scenarios.config.loader import ScenarioSource

RUNG_BY_COMPONENT = {
    "estimator": "true estimator",
    "predictor": "true predictor",
    "device": "ideal device",
}
COMPONENTS_BY_RUNG = {
    "as stated": [],
    **{rung: [component] for component, rung in RUNG_BY_COMPONENT.items()},
    "all three": list(RUNG_BY_COMPONENT),
}
IDEAL_DEVICE_OPTIONS: dict[str, dict[str, float | None]] = {
    "hifu": {
        "delay_ms": 0,
        "update_rate_hz": 10_000,
        "time_constant_ms": 0,
        "speed_mm_per_s": None,
    },
    "mlc": {
        "delay_ms": 0,
        "cycle_ms": 1,
        "beam_on_delay_ms": 0,
        "beam_off_delay_ms": 0,
        "speed_mm_per_s": 10_000,
        "acceleration_mm_per_s2": 1_000_000,
    },
}


def build_ladder(baseline: ScenarioVariant) -> tuple[dict[str, ScenarioVariant], list[str]]:
    """Return the variant of each rung that `baseline` allows, and a note for each other rung."""
    rungs, notes = {}, []
    for name, components in COMPONENTS_BY_RUNG.items():
        try:
            changes = {
                key: value
                for component in components
                for key, value in _idealize_component(component, baseline).items()
            }
            rungs[name] = baseline.apply_changes({"ladder": name}, changes)
        except InputError as error:
            notes.append(f'The ladder lacks "{name}": {error}')
    return rungs, notes


def get_error_changes(ladder: Sequence[StrategyResult]) -> dict[str, SampleMean]:
    """Return the change in RMS error from idealising each component, where `ladder` has it."""
    by_rung = {rung.name: rung.differences.get("error_mm_rms") for rung in ladder}
    changes = {component: by_rung.get(rung) for component, rung in RUNG_BY_COMPONENT.items()}
    return {name: change for name, change in changes.items() if change and change.value is not None}


def find_costliest_component(ladder: Sequence[StrategyResult]) -> str | None:
    """Return the component whose rung lowers the RMS error most, if `ladder` has all three."""
    changes_mm = {name: change.value or 0 for name, change in get_error_changes(ladder).items()}
    if len(changes_mm) < len(RUNG_BY_COMPONENT) or min(changes_mm.values()) >= 0:
        return None
    return min(changes_mm, key=changes_mm.__getitem__)


def _idealize_component(component: str, baseline: ScenarioVariant) -> dict[str, Any]:
    if component == "device":
        no_servo = {"servo": {"kind": "none"}} if "servo" in baseline.data else {}
        device = _idealize_device(baseline.data["device"])
        return {"device": device, "control.tick_ms": 1, **no_servo}
    return {component: {"kind": "truth"}}


def _idealize_device(device: dict[str, Any]) -> dict[str, Any]:
    """Return `device` with no delay and no serial link. Its range and leaf widths are kept."""
    family = device["kind"].removeprefix("mock-").removeprefix("serial-")
    if family not in IDEAL_DEVICE_OPTIONS:
        raise InputError("A plug-in device has no ideal counterpart.")
    _, options = DEVICES.load_classes(f"mock-{family}")
    kept = {key: value for key, value in device.items() if key in options.model_fields}
    return kept | IDEAL_DEVICE_OPTIONS[family] | {"kind": f"mock-{family}", "delay": None}


GROUP_NAMES = {"latency": "the latency limit", "error": "the error limits"}
METRIC_BY_CHECK = {"gross_error": "error_over_3mm_share", "through_plane": "through_plane_mm_rms"}


@dataclass
class Budget(StudyResult):
    """The result of `budget`. `margin_ms` to `limited_by` are `DelayMargin`'s, for all limits."""

    KIND = "budget"
    TEMPLATE = "budget.html"

    key: str
    stated: DelayMeasurement
    lowest: DelayMeasurement  # the lowest value tried
    margin_ms: float | None
    largest: DelayMeasurement | None
    first_failing_ms: float | None
    limited_by: list[str]
    binding: list[LimitGroup]  # the groups of the checks in `limited_by`
    latency_margin: DelayMargin
    error_margin: DelayMargin
    latency_slack_ms: float | None  # as stated: the tightest latency check's limit minus its value
    crossing_end_to_end_ms: float | None  # at which an error limit is reached
    costliest: str | None
    ladder: list[StrategyResult]
    limit_margins: list[LimitMargin]  # as stated
    commissioning: Commissioning | None  # as stated; None if no frame was processed

    def list_findings(self) -> list[str]:
        lines = [self._describe_margins(), f"As stated: {self._describe_delay(self.stated)}."]
        if self.commissioning:
            lines += self.commissioning.list_findings()
        if self.largest:
            lines.append(f"Largest that met every limit: {self._describe_delay(self.largest)}.")
        checks_by_delay: dict[float, list[str]] = {}
        for margin in (self.latency_margin, self.error_margin):
            if margin.first_failing_ms is not None:
                checks_by_delay.setdefault(margin.first_failing_ms, []).extend(margin.limited_by)
        for delay_ms, checks in checks_by_delay.items():
            condition = "As stated" if delay_ms == self.stated.value_ms else f"At {delay_ms:g} ms"
            lines.append(f"{condition} it fails: {', '.join(dict.fromkeys(checks))}.")
        if (crossing_ms := self.crossing_end_to_end_ms) is not None:
            lines.append(
                "Interpolated between the device's updates, an error limit is reached at an "
                f"end-to-end latency of {crossing_ms:.1f} ms."
            )
        if self.costliest:
            is_significant = get_error_changes(self.ladder)[self.costliest].is_significant
            caveat = "" if is_significant else " It takes more seeds to be sure of that."
            lines.append(f"The RMS error falls most with a perfect {self.costliest}.{caveat}")
        return list(dict.fromkeys(lines))

    def build_table(self) -> StudyTable:
        return build_strategy_table("Error ladder", self.ladder, "seed")

    def _describe_margins(self) -> str:
        if self.binding:
            names = " and ".join(GROUP_NAMES[group] for group in self.binding)
            binding = f"{names.capitalize()} {'binds' if self.binding == ['latency'] else 'bind'}."
        else:
            binding = "An aborted run ended the search." if self.limited_by else "No limit binds."
        margins = {"latency": self.latency_margin, "error": self.error_margin}
        amounts = {
            GROUP_NAMES[group]: self._describe_margin(margin)
            for group, margin in margins.items()
            if margin.margin_ms is not None or margin.limited_by == ["aborted"]
        }
        sentences = []
        if failing := [name for name in GROUP_NAMES.values() if name not in amounts]:
            sentences.append(self._describe_failure(failing))
        if amounts:
            (name, amount), *others = amounts.items()
            rest = "".join(f", and to {name} {amount}" for name, amount in others)
            sentences.append(f"The margin to {name} is {amount}{rest}.")
        return " ".join(sentences if failing else [*sentences, binding])

    def _describe_failure(self, group_names: Sequence[str]) -> str:
        """Return a sentence on the limits in `group_names`, which no value of the key met."""
        slack_ms, latency = self.latency_slack_ms or 0, GROUP_NAMES["latency"]
        names = " and ".join(
            f"{name} (by {-slack_ms:.1f} ms)" if name == latency and slack_ms < 0 else name
            for name in group_names
        )
        lowest = self._describe_delay(self.lowest)
        if self.lowest.value_ms == self.stated.value_ms:
            return f"It fails {names} as stated, which is the lowest delay tried: {lowest}."
        return f"It fails {names} as stated, and also at the lowest delay tried: {lowest}."

    def _describe_margin(self, margin: DelayMargin) -> str:
        if margin.margin_ms is None:
            return "unknown"
        is_lower_bound = margin.limited_by in ([], ["aborted"])
        return f"{'at least ' * is_lower_bound}{margin.margin_ms:+g} ms"

    def _describe_delay(self, delay: DelayMeasurement) -> str:
        medians = {"latency": delay.latency_ms, "end-to-end latency": delay.end_to_end_ms}
        known = [f"median {name} {ms:.1f} ms" for name, ms in medians.items() if ms is not None]
        return ", ".join([f"{self.key} {delay.value_ms:g}", *known])


def budget(
    scenario: ScenarioSource,
    set: Mapping[str, object] | None = None,
    *,
    key: str = "transport.delay_ms",
    seeds: int = 3,
    max_ms: float | None = None,
    **execution: Any,
) -> Budget:
    """Find how far the delay `key` can grow before any of `seeds` runs of `scenario` fails a check.

    The margins to the latency limit and to the error limits are also found separately. The search
    ends at `max_ms`, by default 1000 ms above the scenario's value. Where a distribution replaces
    `key`, its `offset_ms` is searched. The result also has the statistics of each stage of the
    latency, and the worst frame. The other parameters are those of `sweep`.
    """
    (baseline,) = build_grid([scenario], {}, set or {}, seeds)
    search = DelaySearch(baseline, key, max_ms)
    key, limits = search.key, baseline.data["limits"]
    rungs, ladder_notes = build_ladder(baseline)
    idealized = list(rungs.values())[1:]
    with start_study(Budget.KIND, [baseline], seeds, execution, key, search.max_ms) as runner:
        runner.run_variants([baseline], EXPECTED_VARIANT_COUNT)
        runner.require_valid_input([baseline])
        baseline_runs = runner.get_outcomes(baseline)
        if any(not run.abort_cause and "error" not in run.assessed_checks for run in baseline_runs):
            raise InputError("A budget needs the error to be assessed. Give a reference.file.")
        runner.run_variants(idealized, EXPECTED_VARIANT_COUNT)
        minimum_runs = search.run_delay(runner, search.min_ms)  # the plotted curve starts there
        latency, error = search.find_margin(runner, "latency"), search.find_margin(runner, "error")
        overall = search.find_margin(runner)  # reuses their runs unless failures are not monotonic
        variants = [*search.tried_variants, *idealized]
        notes = [
            "A delay passes if every seed meets every limit. The error limits include the floor of "
            f"{limits['duty_cycle']:g} on the duty cycle."
        ]
        if overall.largest and any(run.verdict != "pass" for run in minimum_runs):
            notes.append("The minimum delay fails, so not every delay below the largest passes.")
        notes += map(PathRedactor(runner.input_hashes).redact_text, ladder_notes)
        runs = {name: runner.get_outcomes(rung) for name, rung in rungs.items()}
        samples = collect_samples(runs, select_metrics(chain(*runs.values()), ()))
        ladder = compare_strategies(runs, samples)
        is_incomplete = "aborted" in overall.limited_by or any(
            run.abort_cause is AbortCause.HOST for _, run in runner.iter_outcomes(variants)
        )
        outcomes_by_seed = dict(zip(runner.seeds, baseline_runs, strict=True))
        frame_delays = measure_frame_delays(baseline, outcomes_by_seed)
        result = Budget(
            runner.output_directory,
            baseline.name,
            "aborted" if is_incomplete else combine_verdicts([count_verdicts(baseline_runs)]),
            notes + collect_notes(runner, variants),
            key=key,
            stated=measure_delay(search.configured_ms, baseline_runs),
            lowest=measure_delay(search.min_ms, minimum_runs),
            **vars(overall),
            binding=sorted({get_limit_group(c) for c in overall.limited_by if c != "aborted"}),
            latency_margin=latency,
            error_margin=error,
            latency_slack_ms=compute_latency_slack_ms(baseline_runs),
            crossing_end_to_end_ms=_find_error_crossing_ms(runner, search, error),
            costliest=find_costliest_component(ladder),
            ladder=ladder,
            limit_margins=compute_limit_margins(outcomes_by_seed, limits),
            commissioning=summarize_commissioning(frame_delays, baseline.data),
        )
        plots = [
            *_iter_commissioning_plots(result.commissioning, frame_delays, limits),
            _plot_error_curve(runner, search.tried_variants, result, limits),
            build_strategy_plot("The ladder", runs, samples, "seed"),
        ]
        result.write_files(runner, variants, plots, baseline)
    return result


def _find_error_crossing_ms(
    runner: StudyRunner, search: DelaySearch, margin: DelayMargin
) -> float | None:
    if margin.largest is None or margin.first_failing_ms is None:
        return None
    passing = search.run_delay(runner, margin.largest.value_ms, "error")
    failing = search.run_delay(runner, margin.first_failing_ms, "error")
    return interpolate_crossing_ms(passing, failing)


def _iter_commissioning_plots(
    commissioning: Commissioning | None,
    frame_delays: Mapping[int, FrameDelays],
    limits: Mapping[str, Any],
) -> Iterator[StudyPlot]:
    if commissioning is None:
        return
    worst = commissioning.worst_frame
    caption = f"Frame {worst.frame} of seed {worst.seed}, acquired at {worst.acquired_s:.2f} s."
    if worst.status == "dropped":
        caption += " A newer frame superseded it, so it ends with that frame's command."
    if worst.end_to_end_ms is None:
        caption += " The run ended before the device acted on it."
    medians_ms = {stage.name: stage.median_ms for stage in commissioning.breakdown.stages}
    yield "The worst frame", caption, plot_frame_timeline(worst.stages_ms, medians_ms, limits)
    caption = (
        f"Left: the frames of seed {worst.seed}, in which bursts show. Right: the fraction of all "
        "frames that exceed each delay. Dashed lines are limits."
    )
    runs = list(frame_delays.values())
    yield "Latency and its tail", caption, plot_latency_tail(frame_delays[worst.seed], runs, limits)


def _plot_error_curve(
    runner: StudyRunner,
    variants: Sequence[ScenarioVariant],
    result: Budget,
    limits: Mapping[str, Any],
) -> StudyPlot:
    runs = {variant.labels[result.key]: runner.get_outcomes(variant) for variant in variants}
    limiting = [METRIC_BY_CHECK[c] for c in result.error_margin.limited_by if c in METRIC_BY_CHECK]
    samples = collect_samples(runs, [*limiting, *result.ladder[0].means])
    passed = np.array([[run.verdict == "pass" for run in outcomes] for outcomes in runs.values()])
    figure = plot_metric_curves(result.key, list(runs), samples, passed)
    for axes, metric in zip(figure.axes, samples, strict=True):
        if limits.get(metric) is not None:
            axes.axhline(limits[metric], c="black", ls="--", lw=0.8)
            axes.set_ylim(top=max(axes.get_ylim()[1], 1.08 * limits[metric]))
        if result.largest:
            axes.axvline(result.largest.value_ms, c="black", ls=":", lw=0.8)
    caption = (
        "A mark for each run. Dashed lines are limits; dotted is the largest delay that meets "
        "every limit, the latency limit included."
    )
    return "Error against delay", caption, figure
