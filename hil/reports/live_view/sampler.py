"""Turn a loop's events into updates of the page.

The loop only stores its events here. `create_update` does the rest, on another thread.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import numpy as np

from hil.metrics.timeline import MAX_STEP_RATIO
from hil.recording import events
from hil.recording.record import DeviceTrace, FrameRecord, FrameStatus
from hil.reports.live_view.panels import MAX_WINDOW_S, ModalityView, PageUpdate
from hil.reports.live_view.planes import compute_contour_mm, create_plane_drawing
from hil_controllers.beam_hold import BeamHoldReason
from hil_controllers.estimation.interface import Prescription
from hil_drivers.core.arrays import FloatArray, IntArray
from hil_drivers.core.clock import MS, SECOND
from hil_scenarios.builder import LoopComponents
from hil_scenarios.config.limits import Feature

SAMPLE_STEP_NS = 23 * MS  # a prime, so that a held focus is sampled at every age
POSITION_STRIDE = 3  # positions are smooth, so they are plotted at fewer samples than distances
MAX_WAIT_NS = 2 * SECOND  # for the readback or the estimate that follows a sample's time
MAX_QUEUED_COUNT = 10_000  # of each kind of event; the oldest are dropped if the server stalls
MAX_HOLD_COUNT = 200  # changes of the hold reason that the page is given
HOLD_EXPLANATIONS = {
    BeamHoldReason.LEARNING: "The motion model is being learned.",
    BeamHoldReason.GATED: "The controller requests no beam.",
    BeamHoldReason.STALE: "No valid estimate has arrived in time.",
    BeamHoldReason.INCOHERENT: "The estimate's confidence is too low.",
    BeamHoldReason.SUDDEN_MOTION: "The target jumped from its path.",
    BeamHoldReason.OUT_OF_RANGE: "The target is outside the steering range.",
    BeamHoldReason.LINK_LOST: "The device's readback is overdue.",
    BeamHoldReason.NOT_FINITE: "The requested position or power is not finite.",
    BeamHoldReason.LEAVES: "The leaves are too far from their setpoints.",
    BeamHoldReason.TOO_HOT: "A voxel reads above power.too_hot_c.",
    BeamHoldReason.THERMOMETRY: "The temperature cannot be monitored.",
}

type FrameEvent = events.FrameReceived | events.FrameProcessed
_get_time_ns = attrgetter("time_ns")


class LoopSampler:
    """Samples the run of `components` for the page. `modality_view` locates its beam."""

    def __init__(self, components: LoopComponents, modality_view: ModalityView) -> None:
        self._source, self._modality_view = components.source, modality_view
        self._beam_off_timeout_ns = components.modality.device.beam_off_timeout_ns
        self._is_in_plane = Feature.REFERENCE in components.features
        # Written by the loop. Each operation on these is atomic.
        self.now_ns, self._treatment_start_ns = 0, np.inf
        self._prescription: Prescription | None = None
        self._new_frames: dict[int, FrameEvent] = {}  # the newest of each slice
        self._new_readbacks: deque[Any] = deque(maxlen=MAX_QUEUED_COUNT)
        self._new_records: deque[FrameRecord] = deque(maxlen=MAX_QUEUED_COUNT)
        self._new_estimates: deque[tuple[int, FloatArray]] = deque(maxlen=MAX_QUEUED_COUNT)
        self._holds = deque([(0, BeamHoldReason.LEARNING)], MAX_HOLD_COUNT)
        # Used only by `create_update`.
        self._readbacks: list[Any] = []
        self._pending_records: list[FrameRecord] = []
        self._estimates = np.empty((0, 4))  # time in ns, and position
        self._next_sample_ns = MS // 2

    def store_event(self, event: events.LoopEvent) -> None:
        """Keep what the page needs of `event`. It runs in the loop, and never blocks."""
        match event:
            case events.ReadbackReceived():
                self._new_readbacks.append(event.readback)
            case events.CommandSent():
                self.now_ns = event.time_ns
                if event.hold_reason is not self._holds[-1][1]:
                    self._holds.append((event.time_ns, event.hold_reason))
            case events.FrameAcquired():
                self._new_records.append(event.frame_record)
            case events.FrameReceived() if not self._prescription:  # it has no estimate yet
                self._new_frames[event.frame.slice] = event
            case events.FrameProcessed():
                self._new_frames[event.frame.slice] = event
                if event.is_valid:
                    estimate = event.estimate
                    self._new_estimates.append((estimate.acquired_ns, estimate.position_mm))
            case events.TreatmentPlanned():
                self._modality_view.start_treatment(event.home_mm)
                self._prescription, self._treatment_start_ns = event.prescription, event.time_ns

    def create_update(self, phase: events.LoopPhase) -> PageUpdate:
        """Return what has happened since the previous call, in a loop that is now in `phase`."""
        update, now_ns = PageUpdate(), self.now_ns
        self._readbacks += _drain_queue(self._new_readbacks)
        if not self._readbacks:
            return update
        self._add_estimates(update)
        self._add_beam_samples(update, now_ns)
        self._add_latencies(update)
        for index in list(self._new_frames):
            self._add_plane(update, self._new_frames.pop(index))
        update.state["status"] = self._describe_status(now_ns) | {"phase": phase.value}
        oldest_ns = self._next_sample_ns - MAX_WAIT_NS
        del self._readbacks[: self._find_readback_index(oldest_ns)]
        self._estimates = self._estimates[self._estimates[:, 0] >= oldest_ns - MAX_WAIT_NS]
        return update

    def _add_estimates(self, update: PageUpdate) -> None:
        rows = [(time_ns, *mm) for time_ns, mm in _drain_queue(self._new_estimates)]
        estimates = np.reshape(rows, (-1, 4))
        self._estimates = np.vstack([self._estimates, estimates])
        self._add_positions(update, "estimate", estimates[:, 0], estimates[:, 1:])

    def _add_positions(
        self, update: PageUpdate, name: str, time_ns: Any, positions_mm: FloatArray
    ) -> None:
        for axis, offsets_mm in enumerate((positions_mm - self._source.centre_mm).T):
            update.add_samples(f"{name}_{axis}", time_ns, offsets_mm)

    def _add_beam_samples(self, update: PageUpdate, now_ns: int) -> None:
        """Sample beam and target at even steps, as far as both are known."""
        known_ns = self._readbacks[-1].time_ns
        if not self._source.ground_truth:
            known_ns = min(known_ns, int(self._estimates[:, 0].max(initial=0)))
        until_ns = min(max(known_ns, now_ns - MAX_WAIT_NS), now_ns)
        time_ns = np.arange(self._next_sample_ns, until_ns, SAMPLE_STEP_NS)
        time_ns = time_ns[
            time_ns >= max(self._readbacks[0].time_ns, now_ns - MAX_WINDOW_S * SECOND)
        ]
        if not time_ns.size:
            return
        self._next_sample_ns = int(time_ns[-1]) + SAMPLE_STEP_NS
        trace, target_mm = self._build_trace(time_ns), self._locate_target(time_ns)
        beam_mm = self._modality_view.locate_beam(trace, time_ns, target_mm)
        is_undefined = self._modality_view.find_undefined_axes(trace, time_ns)
        plotted = time_ns // SAMPLE_STEP_NS % POSITION_STRIDE == 0
        plotted_mm = np.where(is_undefined, np.nan, beam_mm)[plotted]
        self._add_positions(update, "beam", time_ns[plotted], plotted_mm)
        if self._source.ground_truth:
            self._add_positions(update, "target", time_ns[plotted], target_mm[plotted])
        self._modality_view.update_panels(update, trace, time_ns, target_mm)

        is_treated = time_ns >= self._treatment_start_ns
        time_ns, offsets_mm = time_ns[is_treated], (beam_mm - target_mm)[is_treated]
        if self._is_in_plane:
            offsets_mm = offsets_mm @ self._source.geometry.axes.T
        distances_mm, is_on = np.linalg.norm(offsets_mm, axis=1), trace.is_beam_on(time_ns)
        update.add_samples("distance_on", time_ns, np.where(is_on, distances_mm, np.nan))
        update.add_samples("distance_off", time_ns, np.where(is_on, np.nan, distances_mm))
        update.add_samples("duty_cycle", time_ns, 100.0 * is_on)

    def _locate_target(self, time_ns: IntArray) -> FloatArray:
        """Return the ground truth at `time_ns`, or else the interpolated estimates; NaN in gaps."""
        if truth := self._source.ground_truth:
            return np.array(list(map(truth.compute_target_mm, time_ns.tolist())))
        if len(self._estimates) < 2:
            return np.full((len(time_ns), 3), np.nan)
        knots_ns, *coordinates_mm = self._estimates.T
        target_mm = np.column_stack(
            [np.interp(time_ns, knots_ns, mm, np.nan, np.nan) for mm in coordinates_mm]
        )
        steps_ns = np.diff(knots_ns).take(np.searchsorted(knots_ns, time_ns) - 1, mode="clip")
        target_mm[steps_ns > MAX_STEP_RATIO * self._source.scanner.period_ns] = np.nan
        return target_mm

    def _find_readback_index(self, time_ns: int) -> int:
        return max(bisect_right(self._readbacks, time_ns, key=_get_time_ns) - 1, 0)

    def _build_trace(self, time_ns: IntArray) -> DeviceTrace:
        """Return the readbacks from the one in force at `time_ns[0]` to the one after the last."""
        first, last = map(self._find_readback_index, (int(time_ns[0]), int(time_ns[-1])))
        readbacks = self._readbacks[first : last + 2]
        fields = {
            name: np.array([getattr(readback, name) for readback in readbacks], float)
            for name in readbacks[0].__slots__
        }
        times_ns, beam_on = fields.pop("time_ns").astype(np.int64), fields.pop("beam_on") > 0
        return DeviceTrace(times_ns, beam_on, fields, self._beam_off_timeout_ns)

    def _add_latencies(self, update: PageUpdate) -> None:
        """As in the metrics, a superseded frame counts until a newer one has been commanded."""
        records = [*self._pending_records, *_drain_queue(self._new_records)]
        samples: dict[str, list[tuple[int, int]]] = {"latency": [], "superseded": []}
        self._pending_records, newer_ns = [], None
        for record in reversed(records):
            status = record.status  # first, since the loop sets it after `commanded_ns`
            is_superseded = (
                status is FrameStatus.DROPPED
                and (record.arrived_ns or 0) >= self._treatment_start_ns
            )
            if record.commanded_ns is not None:
                samples["latency"].append((record.acquired_ns, newer_ns := record.commanded_ns))
            elif is_superseded and newer_ns is not None:
                until_ns = max(record.arrived_ns or 0, newer_ns)
                samples["superseded"].append((record.acquired_ns, until_ns))
            elif is_superseded or status is FrameStatus.UNFINISHED:
                self._pending_records.append(record)
        self._pending_records.reverse()
        for source, intervals_ns in samples.items():
            acquired_ns, until_ns = np.reshape(intervals_ns[::-1], (-1, 2)).T
            update.add_samples(source, acquired_ns, (until_ns - acquired_ns) / MS)

    def _add_plane(self, update: PageUpdate, event: FrameEvent) -> None:
        """Draw the frame of `event`, with beam and target as they were at its k-space centre."""
        frame, status, points_mm = event.frame, "learning", {}
        time_ns = np.array([frame.acquired_ns])
        trace, target_mm = self._build_trace(time_ns), self._locate_target(time_ns)
        if self._source.ground_truth:
            points_mm["target"] = target_mm
        if isinstance(event, events.FrameProcessed):
            estimate = event.estimate
            status = "rejected, " * (not event.is_valid) + f"confidence {estimate.confidence:.2f}"
            if event.is_valid:
                points_mm["estimate"] = estimate.position_mm[None]
            if event.is_valid and self._prescription:
                points_mm["contour"] = compute_contour_mm(frame, estimate, self._prescription)
        source = "beam_on" if trace.is_beam_on(time_ns)[0] else "beam_off"
        points_mm[source] = self._modality_view.locate_beam(trace, time_ns, target_mm)
        drawing = create_plane_drawing(frame, status, points_mm, self._source.centre_mm)
        update.state[f"plane {frame.slice}"] = drawing

    def _describe_status(self, now_ns: int) -> dict[str, Any]:
        changes, time_ns = self._holds.copy(), np.array([now_ns])
        ends_ns = [*(start_ns for start_ns, _ in changes), max(now_ns, changes[-1][0])][1:]
        reason = changes[-1][1]
        return {
            "time_s": now_ns / SECOND,
            "beam_on": bool(self._build_trace(time_ns).is_beam_on(time_ns)[0]),
            "hold_reason": reason.display_name if reason else "",
            "hold_explanation": HOLD_EXPLANATIONS.get(reason, ""),
            "holds": [
                (start_ns / SECOND, end_ns / SECOND, hold.display_name)
                for (start_ns, hold), end_ns in zip(changes, ends_ns, strict=True)
                if hold
            ],
        }


def _drain_queue[Item](queue: deque[Item]) -> Iterator[Item]:
    """Remove and yield the items that are in `queue` now, while the loop may append more."""
    for _ in range(len(queue)):
        yield queue.popleft()
