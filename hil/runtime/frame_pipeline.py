"""The processor: from a frame's arrival, through the estimator, to its first command.

A frame's result is published when its budget has passed or, on the wall clock, when its job ends
if that is later. The real compute time is recorded beside that.
"""

from collections.abc import Callable
from functools import partial
from time import perf_counter_ns
from typing import Any

import simpy

from hil.recording.events import FrameProcessed, FrameReceived, LoopPhase, VolumeForecast
from hil.recording.record import FrameRecord, FrameStatus
from hil.runtime.clocks import LoopState, Process, WallClock
from hil_controllers.estimation.interface import Estimate, Estimator
from hil_controllers.estimation.motion_modes import is_learnable
from hil_controllers.interlock import Interlock
from hil_controllers.slice_tracking import SliceTracker
from hil_drivers.core.clock import MS, ms_to_ns
from hil_drivers.devices.scanner import Frame
from hil_scenarios.config.schema import Scenario
from hil_scenarios.devices.delays import LoopDelays
from hil_scenarios.modalities.base import Modality
from hil_scenarios.sources.base import TargetDelineation


class FramePipeline:
    """Buffers frames in the learning phase. In treatment it processes them, the newest first.

    `send_command` is called with the time and the record of each processed frame.
    """

    def __init__(
        self,
        state: LoopState,
        scenario: Scenario,
        delineation: TargetDelineation,
        estimator: Estimator,
        interlock: Interlock,
        modality: Modality,
        slice_tracker: SliceTracker | None,
        send_command: Callable[[int, FrameRecord], None],
        delays: LoopDelays,
    ) -> None:
        self._delays = delays
        self._state, self._clock, self._delineation = state, state.clock, delineation
        self._estimator, self._interlock, self._modality = estimator, interlock, modality
        self._slice_tracker = slice_tracker
        self._options, self._learning_end_ns = scenario.processing, scenario.learning_end_ns
        self._horizon_ns, self._send_command = (
            ms_to_ns(scenario.forecast.horizon_ms or 0),
            send_command,
        )
        self.processor = simpy.Resource(state.clock)
        self.learning_frames: list[tuple[Frame, FrameRecord]] = []
        self._newest_index, self._command_compute_ns = -1, 0

    def receive_frame(self, frame: Frame, record: FrameRecord) -> Process:
        """Buffer, process or discard `frame`, which has just arrived, and update its `record`."""
        self._state.events.publish_event(FrameReceived(self._clock.now_ns, frame))
        is_reference = self._delineation.is_reference_frame(frame.index)
        if self._interlock.is_repeated_frame(frame) and not is_reference:
            record.status = FrameStatus.REPEATED
            return
        self._newest_index = max(self._newest_index, frame.index)
        if self._state.phase is LoopPhase.TREATMENT:
            with self.processor.request() as request:
                yield request
                if frame.index < self._newest_index:
                    record.status = FrameStatus.DROPPED
                else:
                    yield from self._process_frame(frame, record)
        elif not (is_reference or is_learnable(frame)):
            record.status = FrameStatus.REJECTED
        elif frame.index == self._newest_index or self._clock.now_ns <= self._learning_end_ns:
            self.learning_frames.append((frame, record))
        else:
            record.status = FrameStatus.DROPPED

    def observe_estimate(self, estimate: Estimate, record: FrameRecord, now_ns: int) -> bool:
        """Store `estimate` in `record`, and return whether the interlock accepts it at `now_ns`.

        Only then is the predictor given it.
        """
        record.x_mm, record.y_mm, record.z_mm = estimate.position_mm.tolist()
        record.row_px, record.col_px = estimate.points_px[0].tolist()
        record.confidence = float(estimate.confidence)
        if is_valid := self._interlock.observe_estimate(now_ns, estimate, record.arrived_ns or 0):
            self._state.forecaster.observe_estimate(estimate)
        return is_valid

    def stall_processor(self, start_ns: int, end_ns: int) -> Process:
        """Occupy the processor from `start_ns`, or as soon after as it is free, until `end_ns`."""
        yield self._clock.wait_until(start_ns)
        with self.processor.request() as request:
            yield request
            yield self._clock.wait_until(end_ns)

    def _process_frame(self, frame: Frame, record: FrameRecord) -> Process:
        clock, state, job = self._clock, self._state, partial(self._measure_frame, frame)
        record.started_ns = clock.now_ns
        (estimate, measurement), estimation_ns = yield from clock.run_job("processor", job)
        budget_ns = self._delays.get_processing_ns(frame.index)
        if self._options.charge == "measured":
            # In virtual time the previous frame's command time substitutes for this one's.
            budget_ns = (
                0 if isinstance(clock, WallClock) else estimation_ns + self._command_compute_ns
            )
        yield clock.wait_until(record.started_ns + budget_ns)
        start_ns = perf_counter_ns()
        queued_ns = record.started_ns - (record.arrived_ns or 0)  # waiting makes it no fresher
        if is_valid := self.observe_estimate(estimate, record, clock.now_ns - queued_ns):
            self._modality.delivery.update_aperture(clock.now_ns, state.forecaster)
        if measurement is not None:
            self._modality.apply_measurement(measurement)
        state.events.publish_event(FrameProcessed(clock.now_ns, frame, estimate, is_valid))
        self._delays.update_device_delay(clock.now_ns, frame.index)
        self._send_command(clock.now_ns, record)
        record.commanded_ns = clock.now_ns
        if self._slice_tracker:
            record.slice_shift_mm = self._slice_tracker.measure_shift_mm(frame)
            self._slice_tracker.shift_slices(clock.now_ns, estimate, is_valid)
        if self._horizon_ns:
            volume = state.forecaster.predict_volume(
                time_ns := frame.acquired_ns + self._horizon_ns
            )
            state.events.publish_event(VolumeForecast(clock.now_ns, time_ns, volume))
        self._command_compute_ns = perf_counter_ns() - start_ns
        record.compute_ms = (estimation_ns + self._command_compute_ns) / MS
        record.status = FrameStatus.USED if is_valid else FrameStatus.REJECTED

    def _measure_frame(self, frame: Frame) -> tuple[Estimate, Any]:
        estimate = self._estimator.update(frame)
        is_valid = self._interlock.is_valid(estimate)
        return estimate, self._modality.measure_frame(frame, estimate) if is_valid else None
