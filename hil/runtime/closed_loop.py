"""The closed loop, as SimPy processes on a clock of whole nanoseconds.

each frame:  scanner -> transport -> estimator -> predictor
each tick, and when a frame is processed:  predictor -> controller -> interlock -> device
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from time import perf_counter
from typing import Any, Self

from simpy.core import StopSimulation

from hil.errors import InputError, LinkError
from hil.garbage_collection import raise_gc_threshold
from hil.loader import Run
from hil.metrics.checks import complete_record, compute_metrics, evaluate_checks
from hil.metrics.registry import list_metric_groups
from hil.recording.events import (
    CommandSent,
    FrameProcessed,
    LoopEvent,
    LoopPhase,
    PhaseChanged,
    ReadbackReceived,
)
from hil.recording.recorder import Recorder
from hil.recording.redaction import PathRedactor, strip_directories
from hil.recording.result import Result
from hil.recording.signals import SignalLog
from hil.runtime.clocks import LoopState, Process, VirtualClock, WallClock
from hil.runtime.control_loop import ControlLoop
from hil.runtime.frame_pipeline import FramePipeline
from hil.runtime.frame_source import FrameSource
from hil.runtime.learning import LearningProcess
from hil_controllers.beam_hold import BeamHoldReason
from hil_drivers.core.clock import MS, SECOND, ms_to_ns
from hil_drivers.core.jit import limit_blas_threads
from hil_drivers.devices.openigtlink.scanner import LiveScanner
from hil_drivers.devices.scanner import Acquisition, Frame
from hil_scenarios.builder import build_components
from hil_scenarios.config.layers import find_named_files
from hil_scenarios.config.loader import ScenarioSource, load_scenario
from hil_scenarios.config.schema import Scenario
from hil_scenarios.devices.connector import DeviceClock, DeviceConnector
from hil_simulators.faults import StalledProcessor

REPORTED_SECTIONS = (
    "scanner",
    "stage",
    "estimator",
    "predictor",
    "controller",
    "servo",
    "power",
    "thermometry",
    "device",
)
TRUTH_NOTE = "A component was given the ground truth. These metrics do not describe a real system."


class ClosedLoop:
    """A run of `scenario` that the caller advances. It writes no files.

    `scenario` is a bundled name, a YAML file's path or a dict. `overrides` maps dotted keys to
    values, and a `kind` may be a class or an instance. `seed` replaces the scenario's own. With
    `realtime`, or with a real port, it runs on the wall clock. Raises `InputError` for bad input.

    Entering the context builds the components and connects the devices, and the first step starts
    the clock. Leaving it turns the beam off and computes `result`.
    """

    def __init__(
        self,
        scenario: ScenarioSource | Scenario,
        overrides: Mapping[str, object] | None = None,
        *,
        seed: int | None = None,
        realtime: bool = False,
    ) -> None:
        if seed is not None and "seed" in (overrides or {}):
            raise InputError(f"The seed is given as `seed` {seed} and in `overrides`; keep one.")
        if not isinstance(scenario, Scenario):
            overrides = overrides if seed is None else {**(overrides or {}), "seed": seed}
            scenario = load_scenario(scenario, overrides)
        self.scenario, self._tick_ns = scenario, ms_to_ns(scenario.control.tick_ms)
        device_clock = DeviceClock(realtime or scenario.needs_wall_clock)
        self.connector = DeviceConnector(
            device_clock, [f.options for f in scenario.faults], scenario.seed
        )
        self._state = LoopState(
            (WallClock if device_clock.realtime else VirtualClock)(device_clock)
        )
        self._signals = SignalLog(lambda: self._state.clock.now_ns)
        self._resources: ExitStack | None = None
        self._control: ControlLoop | None = None  # once the clock has started
        self._run: Run | None = None
        self._is_running = False
        list_metric_groups()  # imports them, so that a broken one fails before the run

    def __enter__(self) -> Self:
        if self._resources is not None:
            raise RuntimeError("A ClosedLoop can be entered only once; create another.")
        self._build_start_s = perf_counter()
        with ExitStack() as resources:
            resources.enter_context(limit_blas_threads())
            resources.enter_context(self.connector)
            with raise_gc_threshold():
                self.components = build_components(self.scenario, self.connector)
            self.recorder = Recorder(self._state.events, self.components.source, self._signals)
            self._resources, self._loop_start_s = resources.pop_all(), perf_counter()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        assert self._resources is not None
        with self._resources:
            if not self.is_finished:
                self.abort_run(error or "the loop was left before its end")
        with limit_blas_threads():
            self._run = self._score_run(perf_counter() - self._loop_start_s)

    @property
    def now_ns(self) -> int:
        """The time up to which the loop has run, from the first acquisition."""
        return int(self._state.clock.now)

    @property
    def phase(self) -> LoopPhase:
        """Whether the loop is learning, treating or finished."""
        return self._state.phase

    @property
    def is_finished(self) -> bool:
        """Whether the time is up, the prescription is delivered, or the run was aborted."""
        return self._state.phase is LoopPhase.FINISHED

    @property
    def recorded_run(self) -> Run:
        """The run's traces, as `hil.load` returns them, once the context has been left."""
        if self._run is None:
            raise RuntimeError("A ClosedLoop has its result only after its `with` block.")
        return self._run

    @property
    def result(self) -> Result:
        """The verdict, checks and metrics, once the context has been left.

        The verdict is "aborted" if the run did not reach its end.
        """
        return self.recorded_run.result

    def subscribe(self, callback: Callable[[Any], object], *event_types: type) -> None:
        """Call `callback` with each event of `event_types`, or of every type if none is given.

        It runs inside the loop, so its time can count as compute time. An exception from it aborts
        the run, after which no callback is called.
        """

        def notify_subscriber(event: LoopEvent) -> None:
            if not self._state.abort_reason:
                callback(event)
            if self._state.abort_reason:
                self._state.clock.timeout(0).callbacks.append(StopSimulation.callback)

        self._state.events.add_subscriber(notify_subscriber, *event_types, is_users=True)

    def step(self) -> None:
        """Advance by one control tick: run until the next multiple of `control.tick_ms`."""
        self.run_until((self.now_ns // self._tick_ns + 1) * self._tick_ns)

    def run_until(self, time_ns: float) -> None:
        """Process every event before `time_ns`, or until the loop is finished.

        An exception turns the beam off and finishes the run before it is raised.
        """
        if self._resources is None:
            raise RuntimeError("A ClosedLoop runs only inside its `with` block.")
        if self.is_finished:
            return
        end_ns = self.components.source.end_ns
        until_ns = round(min(time_ns, end_ns))
        try:
            self._is_running = True
            control = self._control or self._start_processes(self._resources)
            if until_ns > self.now_ns:
                with self._signals.capture_signals():
                    self._state.clock.run(until_ns)
            if self.now_ns >= end_ns or self._ticks.triggered or self._state.abort_reason:
                control.stop_beam(self._state.clock.now_ns, self.connector.clock)
        except BaseException as error:
            self._is_running = False
            self.abort_run(error)
            raise
        self._is_running = False

    def abort_run(self, reason: str | BaseException) -> None:
        """Turn the beam off, finish the run as "aborted", and give `reason` in its notes.

        From a callback it takes effect when that returns, and from a plug-in or another thread by
        the next control tick.
        """
        if not isinstance(reason, str | InputError | LinkError):
            reason = type(reason).__name__
        state = self._state
        state.abort_reason = state.abort_reason or str(reason) or "no reason was given"
        if not self._is_running:
            if self._control:
                self._control.stop_beam(state.clock.now_ns, self.connector.clock)
            state.phase = LoopPhase.FINISHED

    def create_provisional_result(self) -> Result:
        """Return a result that describes the run, with no metrics and the verdict "aborted"."""
        specs, provenance = self.scenario.component_specs, self.connector.provenance
        uses_truth = any(spec.capabilities.uses_truth for spec in specs.values())
        sections = [name for name in REPORTED_SECTIONS if name in self.components.resolved_scenario]
        return Result(
            None,
            self.scenario.display_name,
            self.scenario.seed,
            uses_truth,
            {
                name: strip_directories(specs[name].kind)
                for name in sections
                if specs[name].kind != "none"
            },
            provenance.hashes,
            [TRUTH_NOTE] * uses_truth + provenance.notes,
            provenance.origins
            | {"clock": "real" if self.connector.clock.realtime else "simulated"},
        )

    def format_status(self) -> str:
        """Return a line with the time, the beam's state, the newest estimate and the lateness."""
        reason = self.recorder.holds[-1][1]
        items = [
            f"{self.now_ns / SECOND:.0f} s",
            f"beam off ({reason.display_name})" if reason else "beam on",
        ]
        for frame in [f for f in self.recorder.frames[-20:] if f.commanded_ns][-1:]:
            latency_ms = ((frame.commanded_ns or 0) - frame.acquired_ns) / MS
            items.append(f"target at z = {frame.z_mm:.1f} mm, latency {latency_ms:.1f} ms")
        lateness_ms = max(self._state.clock.lateness_ns[-100:], default=0) / MS
        return ", ".join([*items, f"late by {lateness_ms:.1f} ms"])

    def _start_processes(self, resources: ExitStack) -> ControlLoop:
        state, clock, components = self._state, self._state.clock, self.components
        source, modality, interlock = components.source, components.modality, components.interlock
        control = ControlLoop(
            state, modality, components.predictor, components.controller, interlock
        )
        pipeline = FramePipeline(
            state,
            self.scenario,
            source.delineation,
            components.estimator,
            interlock,
            modality,
            components.slice_tracker,
            control.send_command,
            components.delays,
        )
        frames = FrameSource(state, pipeline.receive_frame)
        source.prepare_acquisition()
        resources.enter_context(clock.start_clock())
        control.read_initial_state(clock.now_ns)
        self._control = control
        state.events.add_subscriber(
            lambda e: modality.observe_readback(e.readback), ReadbackReceived
        )
        if self.scenario.output.kind != "none":
            state.events.add_subscriber(self._forward_to_output)
        clock.process(self._acquire_frames(frames))
        clock.process(LearningProcess(state, pipeline, components).run_learning(self.scenario))
        self._ticks = clock.process(control.run_ticks(self._tick_ns))
        self._ticks.callbacks.append(StopSimulation.callback)
        if stage := source.patient and source.patient.stage:
            clock.process(frames.poll_stage(stage, source.scanner.iter_acquisitions()))
        for fault in self.connector.faults:
            if isinstance(fault, StalledProcessor):
                clock.process(pipeline.stall_processor(fault.start_ns, fault.end_ns))
        return control

    def _forward_to_output(self, event: LoopEvent) -> None:
        output = self.components.output
        match event:
            case FrameProcessed(is_valid=True):
                output.observe_estimate(event.estimate)
            case CommandSent():
                output.publish_state(event.time_ns, event.hold_reason)
            case PhaseChanged(phase=LoopPhase.FINISHED):
                output.publish_state(event.time_ns, BeamHoldReason.STOPPED)

    def _acquire_frames(self, frames: FrameSource) -> Process:
        source = self.components.source
        if isinstance(source.scanner, LiveScanner):
            return frames.receive_live_frames(source.scanner)

        def read_frame(acquisition: Acquisition) -> Frame:
            frame = source.read_frame(acquisition)
            self.recorder.forecast_scorer.score_forecasts(acquisition.end_ns, frame)
            return frame

        realtime = self.connector.clock.realtime
        acquisitions = (
            source.scanner.iter_acquisitions()
            if realtime
            else source.iter_prerendered_acquisitions()
        )
        return frames.transmit_frames(
            acquisitions, read_frame, self.components.delays.transport, source.delineation
        )

    def _score_run(self, loop_wall_s: float) -> Run:
        scenario, components, lateness_ns = (
            self.scenario,
            self.components,
            self._state.clock.lateness_ns,
        )
        record = None
        if self._control:
            record = complete_record(
                self.recorder.create_record(scenario, components, self.now_ns, lateness_ns)
            )
        result = self.create_provisional_result()
        if self._state.abort_reason:
            reason = PathRedactor(find_named_files(components.resolved_scenario)).redact_text(
                self._state.abort_reason
            )
            result.notes.append(f"Cut short at {self.now_ns / SECOND:.2f} s: {reason}")
        if record:
            result.metrics = compute_metrics(record)
            result.checks = evaluate_checks(result.metrics, scenario, record.features)
            result.metrics |= {
                "wall_s": perf_counter() - self._build_start_s,
                "loop_wall_s": loop_wall_s,
            }
        if not self._state.abort_reason:
            result.verdict = "fail" if any(c.status == "fail" for c in result.checks) else "pass"
        return Run(result, components.resolved_scenario, self.recorder.frames, record)
