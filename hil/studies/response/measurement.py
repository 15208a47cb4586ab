"""Measure gain and phase on sinusoids, and delay, rise time and overshoot on steps."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import nan

import numpy as np

from hil.metrics.latency_test import (
    compute_transfer_ratio,
    find_rising_edges,
    project_on_axis,
    sample_around_steps,
)
from hil.metrics.statistics import compute_rms
from hil.metrics.timeline import Timeline, collect_from_chunks, interpolate_target_mm
from hil.metrics.tracking import get_estimates
from hil.recording.record import Record
from hil.recording.result import Metrics
from hil_controllers.beam_hold import BeamHoldReason
from hil_drivers.core.arrays import FloatArray, IntArray
from hil_drivers.core.clock import SECOND

EPSILON = 1e-9  # a gain, or a difference of gains, below this is rounding error


@dataclass(frozen=True)
class FrequencyPoint:
    """The response at one frequency: a row of frequencies.csv, whose columns are these fields.

    If the beam was ever off, `unscored` gives the reason, and the gains and phases are NaN.
    """

    frequency_hz: float
    duty_cycle: float = nan
    gain: float = nan
    phase_deg: float = nan  # negative for a beam that lags; NaN for one that does not move
    lag_ms: float = nan
    error_gain: float = nan  # of the target minus the beam; 1 for a static beam
    residual_mm_rms: float = nan  # the beam's motion at all other frequencies
    estimator_gain: float = nan
    unscored: str = ""


def measure_sinusoid(
    record: Record, samples: Timeline, axis: FloatArray, frequency_hz: float
) -> FrequencyPoint:
    """Measure the response at `frequency_hz` along `axis`, in `samples` of `record`.

    `samples` must span whole cycles and whole frames, so that no alias leaks into the result.
    """
    duty_cycle, (target_mm, beam_mm) = float(samples.beam_on.mean()), project_on_axis(samples, axis)
    if reason := describe_beam_off([samples]):
        return FrequencyPoint(frequency_hz, duty_cycle, unscored=reason)
    ratio = compute_transfer_ratio(samples.time_ns, target_mm, beam_mm, 1 / frequency_hz)
    phasor = np.exp(2j * np.pi * frequency_hz * samples.time_ns / SECOND)
    centred_mm = beam_mm - beam_mm.mean()
    residual_mm = centred_mm - 2 * (np.mean(centred_mm / phasor) * phasor).real
    return FrequencyPoint(
        frequency_hz,
        duty_cycle,
        gain=abs(ratio),
        phase_deg=float(np.angle(ratio, deg=True)) if abs(ratio) > EPSILON else nan,
        error_gain=abs(1 - ratio),
        residual_mm_rms=compute_rms(residual_mm),
        estimator_gain=_measure_estimator_gain(record, samples, axis, frequency_hz),
    )


def describe_beam_off(windows: Sequence[Timeline]) -> str:
    """Return why the beam was off in `windows`, or "" if it was always on at a known position."""
    if all(window.beam_on.all() and np.isfinite(window.focus_mm).all() for window in windows):
        return ""
    holds = np.unique(np.concatenate([window.hold for window in windows]))
    reasons = ", ".join(BeamHoldReason(hold).display_name for hold in holds if hold)
    return f"beam off: {reasons or 'not commanded'}"


def _measure_estimator_gain(
    record: Record, samples: Timeline, axis: FloatArray, frequency_hz: float
) -> float:
    """Return the gain from the true target to the estimates acquired during `samples`."""
    acquired_ns, estimated_mm = get_estimates(record)
    in_window = (acquired_ns >= samples.time_ns[0]) & (acquired_ns <= samples.time_ns[-1])
    time_ns = acquired_ns[in_window].astype(np.int64)
    true_mm = interpolate_target_mm(record, time_ns) @ axis
    return abs(
        compute_transfer_ratio(time_ns, true_mm, estimated_mm[in_window] @ axis, 1 / frequency_hz)
    )


def unwrap_phases(points: Sequence[FrequencyPoint], delay_ms: float) -> list[FrequencyPoint]:
    """Return `points` with their phases unwrapped and their `lag_ms` set.

    Each phase is shifted by the multiple of 360° that best continues the preceding slope. The
    initial slope is that of a pure delay of `delay_ms`.
    """
    last_hz, last_deg, deg_per_hz, unwrapped = 0.0, 0.0, -0.36 * delay_ms, []
    for point in points:
        if np.isfinite(point.phase_deg):
            hz = point.frequency_hz
            expected_deg = last_deg + deg_per_hz * (hz - last_hz)
            deg = point.phase_deg + 360 * round((expected_deg - point.phase_deg) / 360)
            last_hz, last_deg, deg_per_hz = hz, deg, (deg - last_deg) / (hz - last_hz)
            point = replace(point, phase_deg=deg, lag_ms=-deg / hz / 0.36)
        unwrapped.append(point)
    return unwrapped


def find_crossing(
    points: Sequence[FrequencyPoint], margins: Sequence[float]
) -> tuple[float | None, str]:
    """Return the frequency in Hz at which `margins`, one for each of `points`, first reaches 0.

    The frequency is None if it is not known. The second result describes the outcome in words.
    """
    for index, (point, margin) in enumerate(zip(points, margins, strict=True)):
        hz = point.frequency_hz
        if point.unscored:
            return None, f"not known, since {hz:.3g} Hz was not scored"
        if margin < EPSILON and index == 0:
            return None, f"below the lowest frequency tried, {hz:.3g} Hz"
        if margin < EPSILON:
            previous_hz = points[index - 1].frequency_hz
            crossing_hz = float(np.interp(0, [margin, margins[index - 1]], [hz, previous_hz]))
            return crossing_hz, f"{crossing_hz:.3g} Hz, between {previous_hz:.3g} and {hz:.3g} Hz"
    return None, f"above the highest frequency tried, {points[-1].frequency_hz:.3g} Hz"


STEP_COUNT = 20  # their onsets are spread evenly over the frame period
PRE_STEP_MS = 300  # recorded before each step
LEVEL_WINDOW_MS = 150  # averaged to get the initial and the final level


@dataclass(frozen=True, eq=False)
class StepResponse:
    """The target and the beam in each step, normalised to a step from 0 to 1.

    If the beam was ever off, `unscored` gives the reason, and the arrays are empty.
    """

    offsets_ms: IntArray = field(default_factory=lambda: np.empty(0, int))
    target: FloatArray = field(default_factory=lambda: np.empty((0, 0)))  # (step, offset)
    beam: FloatArray = field(default_factory=lambda: np.empty((0, 0)))
    duty_cycle: float = np.nan
    unscored: str = ""

    def compute_metrics(self) -> Metrics:
        """Return the final level, and the mean and maximum of delay, rise time and overshoot.

        Each step is measured separately, since averaging the curves would smooth them. A time is
        omitted unless every step reaches its level.
        """
        if self.unscored:
            return {}
        per_step = {
            "step_delay_ms": self._find_crossings_ms(0.5),
            "step_rise_ms": self._find_crossings_ms(0.9) - self._find_crossings_ms(0.1),
            "step_overshoot": np.maximum(self.beam.max(axis=1) - 1, 0),
        }
        metrics = {"step_final": float(self.beam[:, -LEVEL_WINDOW_MS:].mean())}
        for name, values in per_step.items():
            if np.isfinite(values).all():
                metrics |= {name: float(values.mean()), f"{name}_max": float(values.max())}
        return metrics

    def _find_crossings_ms(self, level: float) -> FloatArray:
        """Return the offset at which the beam first reaches `level` in each step, or NaN."""
        is_reached = self.beam >= level
        return np.where(is_reached.any(axis=1), self.offsets_ms[is_reached.argmax(axis=1)], np.nan)


def measure_steps(
    record: Record, axis: FloatArray, step_mm: float, start_ns: int, interval_ms: int
) -> StepResponse:
    """Extract the steps of `step_mm` along `axis` that follow `start_ns`, `interval_ms` apart.

    Each step is timed from when the true target in `record` has moved half way.
    """
    target_mm = collect_from_chunks(record, lambda samples: samples.target_mm @ axis)
    first_index = int(record.compute_millisecond_indices(np.array([start_ns]))[0]) - PRE_STEP_MS
    is_displaced = target_mm[first_index:] > target_mm[first_index] + step_mm / 2
    onsets = (
        first_index
        + np.union1d(find_rising_edges(is_displaced), find_rising_edges(~is_displaced))[:STEP_COUNT]
    )
    offsets_ms = np.arange(-PRE_STEP_MS, interval_ms - PRE_STEP_MS)
    windows = sample_around_steps(record, onsets, offsets_ms)
    duty_cycle = float(np.mean([window.beam_on for window in windows]))
    if reason := describe_beam_off(windows):
        return StepResponse(duty_cycle=duty_cycle, unscored=reason)
    target, beam = np.stack([_normalise_step(window, axis) for window in windows], axis=1)
    return StepResponse(offsets_ms, target, beam, duty_cycle)


def _normalise_step(window: Timeline, axis: FloatArray) -> FloatArray:
    """Return the target and beam in `window`, minus their initial levels, over the true step."""
    curves_mm = np.array(project_on_axis(window, axis))
    curves_mm -= curves_mm[:, :LEVEL_WINDOW_MS].mean(axis=1, keepdims=True)
    return curves_mm / curves_mm[0, -1]
