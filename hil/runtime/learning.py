"""The learning phase, which builds the motion model, and relearning during the treatment."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from hil.recording.events import FrameProcessed, LoopPhase, ModelLearned, TreatmentPlanned
from hil.recording.record import FrameRecord, FrameStatus
from hil.runtime.clocks import LoopState, Process
from hil.runtime.frame_pipeline import FramePipeline
from hil_controllers.delivery import VolumeForecaster
from hil_controllers.estimation.interface import Estimate, Prescription, Relearner
from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.clock import MS, ms_to_ns
from hil_drivers.devices.scanner import Frame
from hil_scenarios.builder import LoopComponents
from hil_scenarios.config.schema import Scenario


class LearningProcess:
    """Trains the `components` on the frames that `pipeline` buffers, and starts the treatment."""

    def __init__(
        self, state: LoopState, pipeline: FramePipeline, components: LoopComponents
    ) -> None:
        self._state, self._clock, self._pipeline = state, state.clock, pipeline
        self._source, self._modality = components.source, components.modality
        self._estimator, self._predictor = components.estimator, components.predictor
        self._controller, self._interlock = components.controller, components.interlock
        self._slice_tracker = components.slice_tracker
        self._processed: list[FrameProcessed] = []  # by the learner's thread, not yet published

    def run_learning(self, scenario: Scenario) -> Process:
        """Learn at the times that `scenario` gives, and then relearn whenever that is needed."""
        clock, state = self._clock, self._state
        yield clock.wait_until(scenario.learning_end_ns)
        yield clock.timeout(0)  # after any frame that arrives at this same time
        plan, compute_ns = yield from clock.run_job(
            "learner", partial(self._learn_model, self._take_frames())
        )
        yield clock.wait_until(scenario.treatment_start_ns)
        while self._pipeline.learning_frames:  # those that arrived meanwhile
            job = partial(self._track_frames, self._take_frames())
            compute_ns += (yield from clock.run_job("learner", job))[1]
        self._modality.start_treatment(clock.now_ns, plan[1], state.forecaster)
        while self._processed:
            state.events.publish_event(self._processed.pop(0)._replace(time_ns=clock.now_ns))
        state.events.publish_event(ModelLearned(clock.now_ns, compute_ns / MS))
        state.events.publish_event(TreatmentPlanned(clock.now_ns, *plan))
        state.enter_phase(LoopPhase.TREATMENT, clock.now_ns)
        if isinstance(self._estimator, Relearner):
            yield from self._run_relearning(self._estimator, ms_to_ns(scenario.learning.budget_ms))

    def _take_frames(self) -> list[tuple[Frame, FrameRecord]]:
        frames, self._pipeline.learning_frames = self._pipeline.learning_frames, []
        return sorted(frames, key=lambda pair: pair[0].index)

    def _learn_model(
        self, buffered: Sequence[tuple[Frame, FrameRecord]]
    ) -> tuple[Prescription, FloatArray]:
        """Learn, track the learning frames, and plan the home position on their path."""
        frames = [frame for frame, _ in buffered]
        prescription = self._source.create_prescription(frames)
        self._state.forecaster = VolumeForecaster(prescription, self._predictor)
        self._estimator.learn(frames, prescription)
        estimates = [self._estimator.update(frame) for frame in frames]
        valid = self._interlock.calibrate_jump_threshold(estimates)
        pairs = zip(frames, estimates, strict=True)
        valid_frames = [frame for frame, estimate in pairs if self._interlock.is_valid(estimate)]
        self._modality.learn_baseline(valid_frames, valid, prescription)
        self._track_frames(buffered, estimates)
        if self._slice_tracker:
            reference = estimates[frames.index(prescription.frame)]
            self._slice_tracker.set_reference(reference.position_mm)
        return prescription, self._controller.plan(np.array([e.position_mm for e in valid]))

    def _track_frames(
        self, buffered: Sequence[tuple[Frame, FrameRecord]], known: Sequence[Estimate] = ()
    ) -> None:
        estimates = known or (self._estimator.update(frame) for frame, _ in buffered)
        for (frame, record), estimate in zip(buffered, estimates, strict=True):
            # Dated by its arrival, so that an old invalid estimate does not hold the beam now.
            is_valid = self._pipeline.observe_estimate(estimate, record, record.arrived_ns or 0)
            record.status = FrameStatus.LEARNING
            self._processed.append(FrameProcessed(0, frame, estimate, is_valid))

    def _run_relearning(self, estimator: Relearner, budget_ns: int) -> Process:
        clock = self._clock
        while True:
            yield clock.timeout(self._source.scanner.period_ns)
            if estimator.is_outdated:
                due_ns = clock.now_ns + budget_ns
                adopt_model, compute_ns = yield from clock.run_job(
                    "learner", estimator.relearn_model
                )
                self._state.events.publish_event(ModelLearned(clock.now_ns, compute_ns / MS))
                yield clock.wait_until(due_ns)
                with self._pipeline.processor.request() as request:  # between two frames
                    yield request
                    adopt_model()
