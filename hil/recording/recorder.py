"""Build the record of a run from its events."""

import math
from array import array
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from hil.recording import events
from hil.recording.events import EventBus, LoopPhase
from hil.recording.record import DeviceTrace, FrameRecord, Record, SliceView, Snapshot
from hil.recording.signals import SignalLog
from hil_controllers.beam_hold import BeamHoldReason
from hil_drivers.core.clock import MS
from hil_drivers.devices.scanner import Frame
from hil_drivers.geometry.overlap import compute_dice_3d
from hil_drivers.geometry.slices import are_parallel
from hil_drivers.geometry.volume import Volume
from hil_scenarios.builder import LoopComponents
from hil_scenarios.config.schema import Scenario
from hil_scenarios.sources.base import ImageSource

READBACK_TYPECODES = {"leaves_mm": "f", "jaws_mm": "f"}  # other fields have double precision


class Recorder:
    """Subscribes to `bus`, and stores compactly what the run on `source` publishes there.

    The record also holds the `signals` that plug-ins log.
    """

    def __init__(self, bus: EventBus, source: ImageSource, signals: SignalLog) -> None:
        self._source, self._signals, self._phase = source, signals, LoopPhase.LEARNING
        self.frames: list[FrameRecord] = []
        self.holds = [(0, BeamHoldReason.LEARNING)]
        self.forecast_scorer, self._readbacks = ForecastScorer(source), _ReadbackLog()
        self._learning_ms: list[float] = []
        self._ticks_ns = array("q")  # pairs of time and compute time
        self._plan: events.TreatmentPlanned | None = None
        self._pending_frames: deque[tuple[int, FrameRecord]] = deque()  # by command sequence
        # By slice, the frames with the target highest and lowest.
        self._extremes: dict[int, list[events.FrameProcessed]] = {}
        bus.add_subscriber(lambda e: self.frames.append(e.frame_record), events.FrameAcquired)
        bus.add_subscriber(lambda e: self._learning_ms.append(e.compute_ms), events.ModelLearned)
        bus.add_subscriber(self.forecast_scorer.pending.append, events.VolumeForecast)
        bus.add_subscriber(self._record_phase, events.PhaseChanged)
        bus.add_subscriber(self._record_plan, events.TreatmentPlanned)
        bus.add_subscriber(self._record_estimate, events.FrameProcessed)
        bus.add_subscriber(self._record_command, events.CommandSent)
        bus.add_subscriber(self._record_readback, events.ReadbackReceived)

    def create_record(
        self,
        scenario: Scenario,
        components: LoopComponents,
        end_ns: int,
        lateness_ns: Sequence[int],
    ) -> Record:
        """Return the record of the run of `scenario` and `components` that ended at `end_ns`.

        `lateness_ns` holds the lateness of each event on the wall clock.
        """
        source, device = self._source, components.modality.device
        if source.ground_truth:
            target_ns, target_mm = source.ground_truth.sample_positions(end_ns)
        else:
            target_ns = np.array([frame.acquired_ns for frame in self.frames], np.int64)
            target_mm = np.full((len(target_ns), 3), np.nan)
        stage = source.patient.stage if source.patient else None
        hold_ns, hold_reasons = np.array(self.holds).T
        tick_ns, tick_compute_ns = np.array(self._ticks_ns).reshape(-1, 2).T
        return Record(
            scenario=components.resolved_scenario,
            modality=next(iter(scenario.modality_classes)),
            features=components.features,
            treatment_ns=(min(scenario.treatment_start_ns, end_ns), end_ns),
            geometry=source.geometry,
            planes=source.scanner.geometries,
            frames=self.frames,
            target_ns=target_ns,
            target_mm=target_mm,
            commanded_mm=stage.compute_commanded_mm(target_ns) if stage else None,
            home_mm=self._plan.home_mm if self._plan else np.full(3, np.nan),
            device=self._readbacks.create_trace(device.beam_off_timeout_ns),
            link_metrics=device.get_link_metrics(),
            hold_ns=hold_ns,
            hold_reasons=hold_reasons,
            learning_ms=np.array(self._learning_ms),
            pattern_changes_ns=components.pattern_changes_ns,
            tick_ns=tick_ns,
            tick_compute_ms=tick_compute_ns / MS,
            lateness_ms=np.array(lateness_ns) / MS,
            snapshots=self._create_snapshots(),
            forecasts=np.reshape(self.forecast_scorer.scores, (-1, 3)),
            slice_views=self.forecast_scorer.create_views(),
            groups=components.modality.create_record_groups(end_ns)
            | components.delays.create_record_groups()
            | self._signals.create_record_groups(),
        )

    def _record_phase(self, event: events.PhaseChanged) -> None:
        self._phase = event.phase
        if event.phase is LoopPhase.FINISHED and self.holds[-1][1] is not BeamHoldReason.STOPPED:
            self.holds.append((event.time_ns, BeamHoldReason.STOPPED))

    def _record_plan(self, event: events.TreatmentPlanned) -> None:
        self._plan = event

    def _record_estimate(self, event: events.FrameProcessed) -> None:
        if not (event.is_valid and self._phase is LoopPhase.TREATMENT):
            return
        assert self._plan
        frame, reference = event.frame, self._plan.prescription.frame
        if frame.slice == reference.slice or not are_parallel([frame.geometry, reference.geometry]):
            candidates = [*self._extremes.get(frame.slice, ()), event]
            by_row = sorted(candidates, key=lambda e: e.estimate.points_px[0, 0])
            self._extremes[frame.slice] = [by_row[0], by_row[-1]]

    def _record_command(self, event: events.CommandSent) -> None:
        if event.hold_reason is not self.holds[-1][1]:
            self.holds.append((event.time_ns, event.hold_reason))
        if event.frame_record:
            self._pending_frames.append((event.sequence, event.frame_record))
        elif self._phase is LoopPhase.TREATMENT:
            self._ticks_ns.extend((event.time_ns, event.compute_ns))

    def _record_readback(self, event: events.ReadbackReceived) -> None:
        self._readbacks.append_readback(readback := event.readback)
        while self._pending_frames and self._pending_frames[0][0] <= readback.sequence:
            self._pending_frames.popleft()[1].acted_ns = readback.time_ns

    def _create_snapshots(self) -> list[Snapshot]:
        if self._plan is None:
            return []
        drawn = self._plan.prescription
        views = [(drawn.frame, drawn.contour_px)]
        for index in sorted(self._extremes, key=lambda index: index != drawn.frame.slice):
            views += [(e.frame, e.estimate.contour_px(drawn)) for e in self._extremes[index]]
        true_ns = {f.index: f.acquired_ns for f in self.frames}  # the scanner's clock may be off
        return [
            Snapshot(true_ns[frame.index], np.abs(frame.image), contour_px, frame.slice)
            for frame, contour_px in views
        ]


class _ReadbackLog:
    """Readbacks of any dataclass with slots, as one growing buffer for each field."""

    def __init__(self) -> None:
        self._times_and_states = array("q")
        self._columns: list[tuple[str, array[float], tuple[int, ...]]] = []  # with a value's shape

    def append_readback(self, readback: Any) -> None:
        if not self._times_and_states:
            self._columns = [
                (name, array(READBACK_TYPECODES.get(name, "d")), np.shape(getattr(readback, name)))
                for name in sorted(set(readback.__slots__) - {"time_ns", "sequence", "beam_on"})
            ]
        for name, buffer, shape in self._columns:
            if shape:
                buffer.frombytes(np.asarray(getattr(readback, name), buffer.typecode).tobytes())
            else:
                buffer.append(getattr(readback, name))
        self._times_and_states.extend((readback.time_ns, readback.beam_on))  # last, for Ctrl-C

    def create_trace(self, beam_off_timeout_ns: float) -> DeviceTrace:
        time_ns, beam_on = np.array(self._times_and_states).reshape(-1, 2).T.copy()
        values = {
            name: np.asarray(buffer).reshape(-1, *shape)[: len(time_ns)]
            for name, buffer, shape in self._columns
        }
        return DeviceTrace(time_ns, beam_on.astype(bool), values, beam_off_timeout_ns)


class ForecastScorer:
    """Compares each volume forecast with the true volume in `source`, once its time has come.

    Only the scores are kept, since an hour of volumes would take 400 MB.
    """

    def __init__(self, source: ImageSource) -> None:
        self._patient, self._period_ns = source.patient, source.scanner.period_ns
        self._plane = source.geometry  # to which the rings of both volumes are parallel
        self.pending: deque[events.VolumeForecast] = deque()
        self.scores: list[tuple[int, float, float]] = []  # time, Dice and centroid error in mm
        self._latest: dict[int, tuple[Frame, Volume, Volume]] = {}  # by slice

    def score_forecasts(self, now_ns: int, frame: Frame) -> None:
        """Score the forecasts for times up to `now_ns`, when `frame` has just been acquired."""
        while self._patient and self.pending and self.pending[0].forecast_ns <= now_ns:
            _, time_ns, forecast = self.pending.popleft()
            truth = self._patient.compute_volume(time_ns)
            error_mm = math.dist(forecast.centroid_mm, truth.centroid_mm)
            self.scores.append((time_ns, compute_dice_3d(forecast, truth, self._plane), error_mm))
            if abs(time_ns - frame.acquired_ns) <= self._period_ns / 2:
                self._latest[frame.slice] = frame, forecast, truth

    def create_views(self) -> list[SliceView]:
        """Return the last image of each slice, with the contours of the forecast for its time."""
        return [
            SliceView(
                index,
                frame.acquired_ns,
                np.abs(frame.image),
                forecast.compute_section_px(frame.geometry),
                truth.compute_section_px(frame.geometry),
            )
            for index, (frame, forecast, truth) in sorted(self._latest.items())
        ]
