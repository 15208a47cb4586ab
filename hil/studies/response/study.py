"""Run a scenario on sinusoids and on steps (`hil response`)."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hil.errors import InputError
from hil.loader import load
from hil.metrics.timeline import compute_sample_times, sample_timeline
from hil.recording.output_directory import ResultWriter
from hil.recording.record import Record
from hil.recording.redaction import strip_directories
from hil.runtime.closed_loop import TRUTH_NOTE
from hil.runtime.runner import run
from hil.studies.response.measurement import (
    STEP_COUNT,
    FrequencyPoint,
    StepResponse,
    measure_sinusoid,
    measure_steps,
    unwrap_phases,
)
from hil.studies.response.result import Response, write_response_report
from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.clock import SECOND, seconds_to_ns
from hil_scenarios.config.loader import ScenarioSource, load_scenario
from hil_scenarios.config.schema import Scenario
from hil_simulators.patient.breathing import Sinusoid
from hil_simulators.patient.motion import POSE_STEP_S

SCORED_FRAME_COUNT = 100  # the window in which a sinusoid is scored
DEFAULT_CYCLE_COUNTS = (1, 2, 3, 5, 8, 12, 17, 24, 32, 40, 48)  # in that window
MIN_FREQUENCY_HZ, MAX_FREQUENCY_HZ = 1 / 60, 5.0  # the phantom's range
REPLACED_KEYS = ("breathing", "events", "duration_s")
LINEAR_PREDICTORS = ("hold", "linear", "truth")
DISABLED_JUMP_MM = 1000  # an interlock.jump_mm that no step exceeds


def response(
    scenario: ScenarioSource,
    set: Mapping[str, object] | None = None,
    *,
    frequencies_hz: Sequence[float] | None = None,
    amplitude_mm: float = 2,
    settle_s: float = 3,
    seed: int | None = None,
    out: str | Path | None = None,
    report: bool = True,
    progress: Callable[[float], None] | None = None,
) -> Response:
    """Measure the response of `scenario`'s loop, from the true target to the device's actual beam.

    `set` maps dotted scenario keys to values. The scenario's motion is replaced by sinusoids of
    `amplitude_mm` and steps of that size. The loop settles for `settle_s` before a sinusoid is
    scored, and after each step. `frequencies_hz` are rounded to a hundredth of the frame rate.

    The results are written to the directory `out`, with `report` also report.html. `progress` is
    called with the completed fraction. Raises `InputError` for bad input.
    """
    overrides = dict(set or {})
    if seed is not None and overrides.setdefault("seed", seed) != seed:
        raise InputError(
            f"`seed` is {seed}, but the key seed is set to {overrides['seed']}; give only one."
        )
    config = load_scenario(scenario, overrides)
    _validate_arguments(config, overrides, amplitude_mm, settle_s)
    selected_hz = _select_frequencies_hz(config, frequencies_hz)
    name = config.display_name
    writer = ResultWriter(out, f"response-{name}", scenario=name, complete=False)
    runner = _ResponseRunner(scenario, config, overrides, amplitude_mm, settle_s, writer.directory)
    points = []
    for frequency_hz in selected_hz:
        points.append(runner.run_sinusoid(frequency_hz))
        if progress:
            progress(len(points) / (len(selected_hz) + 2))
    steps = runner.run_steps()
    points = unwrap_phases(points, steps.compute_metrics().get("step_delay_ms", 0))
    conditions = runner.describe_conditions()
    result = Response(writer.directory, name, config.seed, amplitude_mm, points, steps, conditions)
    result.write_files(writer)
    if report:
        write_response_report(result)
    return result


def _validate_arguments(
    config: Scenario, overrides: Mapping[str, object], amplitude_mm: float, settle_s: float
) -> None:
    if "breathing" not in config.to_dict():
        raise InputError(
            f"A response needs the phantom, but scanner.kind is {config.scanner.kind}, whose "
            "motion cannot be replaced."
        )
    if config.stage.kind != "none":
        raise InputError(
            f"stage.kind is {config.stage.kind}, but a stage cannot make a step. Set "
            "stage.kind=none to measure the rest of the loop."
        )
    for key in overrides:
        if key.partition(".")[0] in REPLACED_KEYS:
            raise InputError(f"Setting {key} has no effect, since a response replaces the motion.")
    if not 0.1 <= amplitude_mm <= 25:
        raise InputError(f"`amplitude_mm` must be from 0.1 to 25, got {amplitude_mm:g}.")
    if not 1 <= settle_s <= 25:
        raise InputError(f"`settle_s` must be from 1 to 25, got {settle_s:g}.")


def _select_frequencies_hz(config: Scenario, requested_hz: Sequence[float] | None) -> list[float]:
    """Return `requested_hz`, or else the defaults, rounded to whole cycles in the scored window."""
    resolution_hz = config.scanner.options.frame_rate_hz / SCORED_FRAME_COUNT
    valid_counts = [
        count
        for count in range(1, SCORED_FRAME_COUNT // 2)
        if MIN_FREQUENCY_HZ <= count * resolution_hz <= MAX_FREQUENCY_HZ
    ]
    if not requested_hz:  # learning must include a whole cycle, to cover the range of motion
        defaults_hz = (n * resolution_hz for n in DEFAULT_CYCLE_COUNTS if n in valid_counts)
        return [hz for hz in defaults_hz if hz * config.learning.duration_s > 0.999]
    cycle_counts = np.unique(np.rint(np.divide(requested_hz, resolution_hz)))
    if not np.isin(cycle_counts, valid_counts).all():
        raise InputError(
            f"`frequencies_hz` must be from {valid_counts[0] * resolution_hz:.3g} to "
            f"{valid_counts[-1] * resolution_hz:.3g} (under half the frame rate and at most "
            f"{MAX_FREQUENCY_HZ:g} Hz), got {list(requested_hz)}."
        )
    return (cycle_counts * resolution_hz).tolist()


@dataclass
class _ResponseRunner:
    """Runs one scenario with each test waveform, into subdirectories of `directory`/runs."""

    source: ScenarioSource
    config: Scenario
    overrides: Mapping[str, object]
    amplitude_mm: float
    settle_s: float
    directory: Path
    uses_truth: bool = False

    @property
    def motion_axis(self) -> FloatArray:
        """The direction of the scenario's own sinusoid if it has one, or else head to foot."""
        options = self.config.breathing.options
        is_sinusoid = isinstance(options, Sinusoid.Options)
        return Sinusoid(options if is_sinusoid else Sinusoid.Options()).direction

    @property
    def frame_period_s(self) -> float:
        return 1 / self.config.scanner.options.frame_rate_hz

    @property
    def is_jump_check_disabled(self) -> bool:
        return not {"interlock", "interlock.jump_mm"} & self.overrides.keys()

    def run_sinusoid(self, frequency_hz: float) -> FrequencyPoint:
        """Run the scenario on a sinusoid of `frequency_hz`, and measure the response."""
        waveform = {"kind": "sinusoid", "period_s": 1 / frequency_hz}
        duration_s = self.settle_s + SCORED_FRAME_COUNT * self.frame_period_s
        record = self._run_waveform(f"{frequency_hz:.4g}-hz", waveform, duration_s)
        if isinstance(record, str):
            return FrequencyPoint(frequency_hz, unscored=record)
        samples = sample_timeline(
            record,
            compute_sample_times(record, record.treatment_ns[0] + seconds_to_ns(self.settle_s)),
        )
        return measure_sinusoid(record, samples, self.motion_axis, frequency_hz)

    def run_steps(self) -> StepResponse:
        """Run the scenario on steps, and measure the response.

        The estimator learns from a sinusoid, which ends `settle_s` before the first step.
        """
        treatment_start_s, period_s = self.config.treatment_start_ns / SECOND, 4 + self.settle_s
        frame_period_s = self.frame_period_s
        interval_s = (np.ceil(self.settle_s / frame_period_s) + 1 / STEP_COUNT) * frame_period_s
        first_step_s = np.ceil(treatment_start_s / period_s) * period_s + self.settle_s
        waveform = {
            "kind": "sine-and-steps",
            "period_s": period_s,
            "steps_from_s": first_step_s,
            "step_mm": self.amplitude_mm,
            "step_period_s": 2 * interval_s,
            "ramp_ms": 1000 * POSE_STEP_S,
        }
        duration_s = first_step_s - treatment_start_s + STEP_COUNT * interval_s
        record = self._run_waveform("steps", waveform, duration_s)
        if isinstance(record, str):
            return StepResponse(unscored=record)
        return measure_steps(
            record,
            self.motion_axis,
            self.amplitude_mm,
            seconds_to_ns(first_step_s),
            int(1000 * interval_s),
        )

    def describe_conditions(self) -> list[str]:
        """Return sentences about the conditions that limit what the measurement shows."""
        kind, notes = self.config.predictor.kind, [TRUTH_NOTE] * self.uses_truth
        if kind not in LINEAR_PREDICTORS:
            notes.append(
                f"The predictor is {strip_directories(kind)}. A predictor that learns is not a "
                "linear system: each point shows how it follows one pure sinusoid, which is far "
                "easier than breathing, and the curves do not give its error on other motion."
            )
        if self.is_jump_check_disabled:
            notes.append("The interlock's check for sudden motion was disabled, to allow steps.")
        return [
            *notes,
            f"The results are for an amplitude of {self.amplitude_mm:g} mm. A limit on speed or "
            "range makes them depend on the amplitude.",
        ]

    def _run_waveform(
        self, name: str, waveform: Mapping[str, object], duration_s: float
    ) -> Record | str:
        """Run `waveform` for `duration_s`, and return the record, or why it is incomplete."""
        direction = self.motion_axis.tolist()
        breathing = {**waveform, "amplitude_mm": self.amplitude_mm, "direction": direction}
        overrides = {
            **self.overrides,
            "breathing": breathing,
            "events": [],
            "duration_s": duration_s,
        }
        if self.config.limits.lag_mismatch_ms:
            overrides["limits.lag_mismatch_ms"] = None
        if self.is_jump_check_disabled:
            overrides["interlock.jump_mm"] = DISABLED_JUMP_MM
        run_directory = self.directory / "runs" / name
        try:
            self.uses_truth = run(
                self.source, overrides, out=run_directory, report=False
            ).uses_truth
        except InputError as error:
            if not (run_directory / "run.h5").exists():
                raise
            # For example, motion that could not be learned. A message with a path is not quoted.
            has_path = strip_directories(str(error)) != str(error)
            return f"aborted; see runs/{name}" if has_path else f"aborted: {error}"
        record = load(run_directory).record
        assert record
        return "the delivery ended early" if record.treatment_ms < 1000 * duration_s - 1 else record
