"""The device's side of the loop: predictor, controller, interlock and driver, and the readback."""

from contextlib import suppress
from time import perf_counter_ns

from hil.recording.events import CommandSent, LoopPhase, ReadbackReceived
from hil.recording.record import FrameRecord
from hil.runtime.clocks import LoopState, Process
from hil_controllers.aiming import Controller, Outlook
from hil_controllers.beam_hold import BeamHoldReason
from hil_controllers.interlock import Interlock
from hil_controllers.prediction.interface import Predictor
from hil_drivers.core.clock import SECOND
from hil_drivers.links.base import LinkError
from hil_scenarios.devices.connector import DeviceClock
from hil_scenarios.modalities.base import Modality

BEAM_OFF_TIMEOUT_NS = 6 * SECOND  # for the device to confirm that the beam is off


class ControlLoop:
    """Commands the device of `modality` on each tick, and as soon as a frame is processed."""

    def __init__(
        self,
        state: LoopState,
        modality: Modality,
        predictor: Predictor,
        controller: Controller,
        interlock: Interlock,
    ) -> None:
        self._state, self._device, self._delivery = state, modality.device, modality.delivery
        self._predictor, self._controller, self._interlock = predictor, controller, interlock
        self._publish_event, self._is_stopped = state.events.publish_event, False

    def read_initial_state(self, now_ns: int) -> None:
        """Take the device's newest readback at `now_ns`, and discard those from before the run."""
        self._readback = self._device.poll(now_ns)[-1]
        self._publish_event(ReadbackReceived(now_ns, self._readback))

    def run_ticks(self, tick_ns: int) -> Process:
        """Send a command at every multiple of `tick_ns`, until delivery is complete or aborted."""
        clock = self._state.clock
        while not (self._delivery.is_finished or self._state.abort_reason):
            self.send_command(clock.now_ns)
            yield clock.wait_until((clock.now_ns // tick_ns + 1) * tick_ns)

    def send_command(self, now_ns: int, frame_record: FrameRecord | None = None) -> None:
        """Compute and send the command for `now_ns`, the first to use `frame_record` if given."""
        start_ns, state = perf_counter_ns(), self._state
        self._poll_device(now_ns)
        if state.phase is LoopPhase.TREATMENT:
            times = self._delivery.compute_command_times(now_ns)
            outlook = Outlook(times, state.forecaster.latest_position_mm, self._predictor.at)
            aim = self._controller.step(now_ns, outlook, self._readback)
            command, reason = self._interlock.build_safe_command(now_ns, aim, self._readback)
        else:
            command, reason = self._delivery.build_beam_off_command(), BeamHoldReason.LEARNING
        if state.abort_reason:
            command, reason = self._delivery.build_beam_off_command(), BeamHoldReason.STOPPED
        sequence = self._device.send(now_ns, command)
        compute_ns = perf_counter_ns() - start_ns
        self._publish_event(
            CommandSent(now_ns, command, sequence, reason, frame_record, compute_ns)
        )

    def stop_beam(self, now_ns: int, device_clock: DeviceClock) -> None:
        """End the run at `now_ns`: turn the beam off, and wait on `device_clock` to see it off.

        The command is sent before any subscriber runs. A failed link ends the wait. If an exception
        interrupts the wait, the next call repeats it.
        """
        if self._is_stopped:
            return
        device_clock.now_ns = max(device_clock.now_ns, device_clock.epoch_ns + now_ns)
        now_ns = device_clock.now_ns - device_clock.epoch_ns
        command = self._delivery.build_beam_off_command()
        with suppress(LinkError):
            try:
                sequence = self._device.send(now_ns, command)
            finally:
                self._state.enter_phase(LoopPhase.FINISHED, now_ns)
            while self._readback.beam_on or self._readback.sequence < sequence:
                later_ns = device_clock.wait_for_poll() - device_clock.epoch_ns
                self._poll_device(later_ns)
                if later_ns > now_ns + BEAM_OFF_TIMEOUT_NS or not self._device.ready:
                    break
                self._device.send(later_ns, command)
        self._is_stopped = True

    def _poll_device(self, now_ns: int) -> None:
        for readback in self._device.poll(now_ns):
            self._readback = readback
            self._publish_event(ReadbackReceived(now_ns, readback))
