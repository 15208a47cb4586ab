"""The commissioning test: the beam's lag on a sinusoid, and its switching delays after a step."""

from typing import Self

import numpy as np
from scipy.special import stdtrit

from hil.metrics.registry import CheckSpec, Metric, register_metrics
from hil.metrics.timeline import (
    Timeline,
    collect_from_chunks,
    compute_sample_times,
    sample_timeline,
)
from hil.recording.record import Record
from hil.recording.result import Metrics
from hil_drivers.core.arrays import BoolArray, FloatArray, IntArray
from hil_drivers.core.clock import MS, SECOND, seconds_to_ns
from hil_simulators.patient.breathing import SineAndSteps

CONFIDENCE_LEVEL = 0.95
STATISTICS = {"": "mean", "_ci95": "half-width of the 95 % interval", "_max": "maximum"}
DELAY_LABELS = {
    "effective_lag_ms": "Lag on the sinusoid",
    "beam_off_delay_ms": "Beam-off delay",
    "beam_on_delay_ms": "Beam-on delay",
}
CHECKS = {  # the lag is judged by its mean, and a gate by its slowest step
    "effective_lag_ms": CheckSpec("effective_lag", "limits.effective_lag_ms"),
    "beam_off_delay_ms_max": CheckSpec("beam_off_delay", "limits.beam_off_delay_ms"),
    "beam_on_delay_ms_max": CheckSpec("beam_on_delay", "limits.beam_on_delay_ms"),
}


class LatencyTest:
    """The analysis of `record`, whose breathing is `sine-and-steps`."""

    def __init__(self, record: Record) -> None:
        values = {key: v for key, v in record.scenario["breathing"].items() if key != "kind"}
        waveform = SineAndSteps(options := SineAndSteps.Options(**values))
        self.record, self.axis, self._gate = (
            record,
            waveform.direction,
            record.scenario["controller"],
        )
        self.period_s, self.step_period_ms = options.period_s, round(1000 * options.step_period_s)
        self._sinusoid_end_ns = seconds_to_ns(options.steps_from_s // self.period_s * self.period_s)

    @classmethod
    def from_record(cls, record: Record) -> Self | None:
        """Return the analysis of `record`, or None if it is not of a latency test."""
        is_test = record.scenario.get("breathing", {}).get("kind") == "sine-and-steps"
        return cls(record) if is_test and record.treatment_ms else None

    def list_cycles_ns(self) -> list[tuple[int, int]]:
        """Return the start and end of each whole cycle in the treatment, the last one first."""
        (start_ns, end_ns), cycle_ns = self.record.treatment_ns, round(1000 * self.period_s) * MS
        ends_ns = range(min(self._sinusoid_end_ns, end_ns), start_ns + cycle_ns - 1, -cycle_ns)
        return [(until_ns - cycle_ns, until_ns) for until_ns in ends_ns]

    def find_gate_crossings(self) -> tuple[IntArray, IntArray] | None:
        """Return the milliseconds at which steps leave and re-enter the gate, if there is one."""
        if (window_mm := self._gate.get("window_mm")) is None:
            return None
        closing_mm = window_mm + self._gate.get("hysteresis_mm", 0)

        def classify_positions(chunk: Timeline) -> BoolArray:
            distance_mm = np.linalg.norm(chunk.target_mm - self.record.home_mm, axis=1)
            is_step = chunk.time_ns >= self._sinusoid_end_ns
            return np.c_[
                is_step & (distance_mm > closing_mm), ~is_step | (distance_mm <= window_mm)
            ]

        is_outside, is_inside = collect_from_chunks(self.record, classify_positions).T
        return find_rising_edges(is_outside), find_rising_edges(is_inside)

    def compute_lag_metrics(self) -> Metrics:
        """Return the lag from the phase shift in each whole cycle with the beam on."""
        record, period_ms, lags_ms, implied_ms, gains = (
            self.record,
            1000 * self.period_s,
            [],
            [],
            [],
        )
        acted_ns, acquired_ns = map(record.get_frame_column, ("acted_ns", "acquired_ns"))
        for cycle_ns in self.list_cycles_ns():
            cycle = sample_timeline(record, compute_sample_times(record, *cycle_ns))
            ratio = compute_transfer_ratio(
                cycle.time_ns, *project_on_axis(cycle, self.axis), self.period_s
            )
            if np.isfinite(ratio):
                implied_ms.append(
                    _compute_frame_ages_ms(acted_ns, acquired_ns, cycle.time_ns).mean()
                )
                lag_ms = -np.angle(ratio) / (2 * np.pi) * 1000 * self.period_s
                # A phase gives the lag only up to whole cycles, which the event log counts.
                cycle_count = max(0, np.floor((implied_ms[-1] - lag_ms) / period_ms + 0.25))
                lags_ms.append(lag_ms + cycle_count * period_ms)
                gains.append(abs(ratio))
        metrics = _summarise_delays("effective_lag_ms", np.array(lags_ms))
        if metrics and np.isfinite(implied := float(np.mean(implied_ms))):
            half_period_ms = float(np.diff(acquired_ns).mean() / MS / 2)
            metrics["lag_gain"], metrics["implied_lag_ms"] = float(np.mean(gains)), implied
            metrics["lag_mismatch_ms"] = abs(metrics["effective_lag_ms"] - implied)
            metrics["measured_end_to_end_ms"] = metrics["effective_lag_ms"] - half_period_ms
        return metrics

    def compute_step_metrics(self) -> Metrics:
        """Return the gate's two delays, and the counts of steps on which it did not switch."""
        if not (crossings := self.find_gate_crossings()) or not crossings[0].size:
            return {}
        beam_on = collect_from_chunks(self.record, lambda chunk: chunk.beam_on)
        metrics: Metrics = {}
        for name, steps, state in zip(("off", "on"), crossings, (~beam_on, beam_on), strict=True):
            delays_ms = self._compute_switch_delays_ms(steps, find_rising_edges(state))
            metrics |= _summarise_delays(f"beam_{name}_delay_ms", delays_ms[np.isfinite(delays_ms)])
            metrics[f"beam_{name}_steps_missed"] = int(np.isinf(delays_ms).sum())
        missed_count = metrics["beam_off_steps_missed"] + metrics["beam_on_steps_missed"]
        return metrics | {"missed_steps": missed_count}

    def _compute_switch_delays_ms(self, crossings: IntArray, switches: IntArray) -> FloatArray:
        """Return the delay from each of `crossings` to its one of `switches`, in ms.

        A switch belongs to a crossing for one step period. Only a predictive gate can switch
        before it, by up to a quarter of that. With no switch the delay is infinite, or NaN if the
        run ended first.
        """
        from_ms = crossings - self._gate.get("predictive", True) * (self.step_period_ms // 4)
        until_ms = from_ms + self.step_period_ms
        switch_ms = np.r_[switches, np.inf][np.searchsorted(switches, from_ms)]
        missed = np.where(until_ms <= self.record.treatment_ms, np.inf, np.nan)
        return np.where(switch_ms < until_ms, switch_ms - crossings, missed)


@register_metrics(
    *(
        Metric(name + suffix, "ms", f"{label}, {statistic}", CHECKS.get(name + suffix))
        for name, label in DELAY_LABELS.items()
        for suffix, statistic in STATISTICS.items()
    ),
    Metric("lag_gain", "", "The beam's amplitude over the target's"),
    Metric("implied_lag_ms", "ms", "Lag that the event log implies"),
    Metric(
        "lag_mismatch_ms",
        "ms",
        "Measured lag from the event log's",
        CheckSpec("lag", "limits.lag_mismatch_ms"),
    ),
    Metric("measured_end_to_end_ms", "ms", "Lag less half a frame period"),
    Metric("beam_off_steps_missed", "steps", "Steps on which the beam did not go off"),
    Metric("beam_on_steps_missed", "steps", "Steps on which the beam did not come on"),
    Metric(
        "missed_steps",
        "steps",
        "Steps on which the beam did not switch",
        CheckSpec("gate_steps", 0, is_optional=True),
    ),
)
def compute_latency_test_metrics(record: Record) -> Metrics:
    """Return the lag and the gate's delays, if `record` is of a latency test."""
    test = LatencyTest.from_record(record)
    return test.compute_lag_metrics() | test.compute_step_metrics() if test else {}


def project_on_axis(timeline: Timeline, axis: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the target and the beam of `timeline` along `axis`. A beam that is off is NaN."""
    return timeline.target_mm @ axis, np.where(timeline.beam_on, timeline.focus_mm @ axis, np.nan)


def compute_transfer_ratio(
    time_ns: IntArray | FloatArray, stimulus: FloatArray, response: FloatArray, period_s: float
) -> complex:
    """Return `response` over `stimulus` at the frequency 1 / `period_s`, or NaN if one has a gap.

    `time_ns` must span whole cycles.
    """
    phasor = np.exp(-2j * np.pi * time_ns / (period_s * SECOND))
    denominator, numerator = (complex((v - v.mean()) @ phasor) for v in (stimulus, response))
    return numerator / denominator if denominator else complex(np.nan)


def find_rising_edges(state: BoolArray) -> IntArray:
    """Return the indices at which `state` changes from false to true."""
    return np.flatnonzero(~state[:-1] & state[1:]) + 1


def sample_around_steps(record: Record, steps_ms: IntArray, offsets_ms: IntArray) -> list[Timeline]:
    """Return `record` at `offsets_ms` from each of `steps_ms` that has them all in treatment."""
    first_ns = record.treatment_ns[0] + MS // 2
    return [
        sample_timeline(record, first_ns + (step_ms + offsets_ms) * MS)
        for step_ms in steps_ms
        if step_ms + offsets_ms[0] >= 0 and step_ms + offsets_ms[-1] < record.treatment_ms
    ]


def _compute_frame_ages_ms(
    acted_ns: FloatArray, acquired_ns: FloatArray, time_ns: IntArray
) -> FloatArray:
    """Return the age, by the event log, of the frame on which the device acts at `time_ns`."""
    known = np.isfinite(acted_ns)
    in_force = np.searchsorted(acted_ns[known], time_ns, side="right")
    return (time_ns - np.r_[np.nan, acquired_ns[known]][in_force]) / MS


def _summarise_delays(name: str, delays_ms: FloatArray) -> Metrics:
    if (count := len(delays_ms)) < 2:
        return {}
    t_value = stdtrit(count - 1, (1 + CONFIDENCE_LEVEL) / 2)
    values = delays_ms.mean(), delays_ms.std(ddof=1) / np.sqrt(count) * t_value, delays_ms.max()
    return {name + suffix: float(value) for suffix, value in zip(STATISTICS, values, strict=True)}
