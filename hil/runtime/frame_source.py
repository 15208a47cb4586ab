"""How frames reach the processor: through the simulated transport, or live."""

from collections.abc import Callable, Iterator
from functools import partial

from hil.recording.events import FrameAcquired
from hil.recording.record import FrameRecord, FrameStatus
from hil.runtime.clocks import LoopState, Process
from hil_drivers.devices.openigtlink.scanner import LiveScanner
from hil_drivers.devices.scanner import Acquisition, Frame
from hil_scenarios.devices.connector import POLL_PERIOD_NS
from hil_scenarios.devices.stage_motion import StageDrivenMotion
from hil_scenarios.sources.base import TargetDelineation
from hil_simulators.transport import FrameTransport


class FrameSource:
    """Publishes each acquisition, and starts `receive_frame` for each frame that arrives."""

    def __init__(
        self, state: LoopState, receive_frame: Callable[[Frame, FrameRecord], Process]
    ) -> None:
        self._clock, self._events, self._receive_frame = state.clock, state.events, receive_frame

    def receive_live_frames(self, scanner: LiveScanner) -> Process:
        """Pass on the frames of `scanner` as they arrive, until it is closed."""
        while received := (yield from self._clock.run_job("scanner", scanner.receive_frame))[0]:
            record = self._publish_acquisition(received.acquisition)
            record.arrived_ns = received.arrived_ns
            if received.frame:
                self._clock.process(self._receive_frame(received.frame, record))
            else:
                record.status = FrameStatus.LOST

    def transmit_frames(
        self,
        acquisitions: Iterator[Acquisition],
        read_frame: Callable[[Acquisition], Frame],
        transport: FrameTransport,
        delineation: TargetDelineation,
    ) -> Process:
        """Call `read_frame` as each of `acquisitions` ends, and send the frame by `transport`.

        The reference frames of `delineation` are never lost or corrupted.
        """
        for acquisition in acquisitions:
            yield self._clock.wait_until(sent_ns := acquisition.end_ns)
            record = self._publish_acquisition(acquisition)
            frame, _ = yield from self._clock.run_job("scanner", partial(read_frame, acquisition))
            is_reference = delineation.is_reference_frame(acquisition.index)
            exits_ns, delivered = transport.transmit_frame(sent_ns, frame, is_reference)
            self._clock.process(self._deliver_frame(delivered, record, exits_ns))
            if not delivered:
                record.status = FrameStatus.LOST

    def poll_stage(self, stage: StageDrivenMotion, acquisitions: Iterator[Acquisition]) -> Process:
        """Service `stage` every poll period, and at each k-space centre of `acquisitions`."""
        clock = self._clock
        for acquisition in acquisitions:
            while clock.now < acquisition.centre_ns:
                yield clock.wait_until(min(clock.now_ns + POLL_PERIOD_NS, acquisition.centre_ns))
                stage.poll_readbacks(clock.now_ns)

    def _deliver_frame(
        self, frame: Frame | None, record: FrameRecord, exits_ns: Iterator[int]
    ) -> Process:
        for exit_ns in exits_ns:  # from each stage of the transport
            yield self._clock.wait_until(exit_ns)
        if frame:
            record.arrived_ns = self._clock.now_ns
            yield from self._receive_frame(frame, record)

    def _publish_acquisition(self, acquisition: Acquisition) -> FrameRecord:
        times_ns = acquisition.centre_ns, acquisition.end_ns
        record = FrameRecord(acquisition.index, *times_ns, slice=acquisition.slice)
        self._events.publish_event(FrameAcquired(self._clock.now_ns, record))
        return record
