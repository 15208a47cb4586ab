"""Emulators that put the simulated HIFU, MLC and stage behind the binary serial protocol."""

import math
from dataclasses import replace

import numpy as np

from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.clock import MS, US
from hil_drivers.devices.hifu import HifuCommand, HifuReadback
from hil_drivers.devices.mlc import MlcCommand, MlcReadback
from hil_drivers.devices.serial_protocol import drivers
from hil_drivers.devices.serial_protocol.drivers import FOCUS_AND_POWER
from hil_drivers.devices.serial_protocol.messages import DeviceKind, MessageType, pack_floats
from hil_drivers.devices.stage.streamed import StageCommand, StageSetpoint, StageState
from hil_simulators.devices.mlc import Collimator
from hil_simulators.devices.mlc_options import MlcMachineOptions
from hil_simulators.devices.stage import REPORT_PERIOD_NS, StepperStage
from hil_simulators.devices.transducer import Transducer
from hil_simulators.emulators.firmware import EmulatedBoard, SerialFirmware, StateCallback

HIFU_BOARD = EmulatedBoard(drift_ppm=50)
MLC_BOARD = EmulatedBoard(clock_starts_us=2**32 - 7_000_000, drift_ppm=-30)
STAGE_BOARD = EmulatedBoard(clock_starts_us=2**32 - 3_000_000, drift_ppm=500, takes_deadlines=False)


class HifuEmulator(SerialFirmware[Transducer]):
    """A HIFU emulator. It repeats its last state every report period in which no command acts."""

    kind, report_period_ns, _command_size = DeviceKind.HIFU, 20 * MS, FOCUS_AND_POWER.size

    def __init__(
        self,
        options: Transducer.Options,
        board: EmulatedBoard = HIFU_BOARD,
        on_state: StateCallback | None = None,
    ) -> None:
        super().__init__(lambda: Transducer(options, np.zeros(3)), board, on_state)

    def _power_up(self) -> None:
        super()._power_up()
        self._state = HifuReadback(0, -1, np.zeros(3), beam_on=False)

    def _run_model(self, device_ns: int) -> None:
        for state in self.model.advance_to(device_ns):
            self._repeat_state_until(state.time_ns)
            self._state = state
            self._report_state(state)
        self._repeat_state_until(device_ns)

    def _repeat_state_until(self, device_ns: int) -> None:
        """Report the current state again at each report period before `device_ns`."""
        while (due_ns := self._state.time_ns + self.report_period_ns) < device_ns:
            self._state = replace(self._state, time_ns=due_ns)
            self._report_state(self._state)

    def _encode_limits(self) -> bytes:
        return pack_floats(self.model.steering_range.reach_mm)

    def _decode_command(self, active: bool, body: bytes) -> HifuCommand:
        *focus_mm, power_w = values = FOCUS_AND_POWER.unpack(body)
        if not math.isfinite(sum(values)):
            return HifuCommand(self._state.focus_mm, False, self._state.power_w)
        return HifuCommand(np.array(focus_mm), active, power_w)

    def _encode_state(self, state: HifuReadback) -> tuple[MessageType, bool, bytes]:
        body = FOCUS_AND_POWER.pack(*state.focus_mm.tolist(), state.power_w)
        return MessageType.STATE, state.beam_on, body


class MlcEmulator(SerialFirmware[Collimator]):
    """An MLC emulator. A reset closes the leaves instantly and clears the MU counter."""

    kind = DeviceKind.MLC

    def __init__(
        self,
        options: MlcMachineOptions,
        boundaries_mm: FloatArray | None = None,
        board: EmulatedBoard = MLC_BOARD,
        on_state: StateCallback | None = None,
    ) -> None:
        self._stuck_leaves: list[tuple[int, int, int]] = []
        super().__init__(lambda: Collimator(options, boundaries_mm), board, on_state)
        self.report_period_ns = self.model.step_ns
        self._command_size = drivers.DOSE_COMMAND.size + drivers.compute_field_size(
            self.model.limits.pairs
        )

    def jam_leaf(self, now_ns: int, bank: int, pair: int) -> None:
        """Jam leaf `pair` of `bank` from `now_ns` on the host's clock, even after a reset."""
        self._stuck_leaves.append((now_ns, bank, pair))

    def _power_up(self) -> None:
        super()._power_up()
        self._leaves_due_ns = self._applied_stuck_count = 0

    def _run_model(self, device_ns: int) -> None:
        for now_ns, bank, pair in self._stuck_leaves[self._applied_stuck_count :]:
            self.model.jam_leaf(self._to_device_time(now_ns), bank, pair)
        self._applied_stuck_count = len(self._stuck_leaves)
        super()._run_model(device_ns)

    def _encode_limits(self) -> bytes:
        delays_ns = self.model.beam_on_delay_ns, self.model.beam_off_delay_ns, self.model.lag_ns
        delays = drivers.MLC_DELAYS.pack(*(delay_ns // US for delay_ns in delays_ns))
        return delays + drivers.pack_limits(self.model.limits)

    def _decode_command(self, active: bool, body: bytes) -> MlcCommand:
        mu_per_s, stop_counts = drivers.DOSE_COMMAND.unpack_from(body)
        jaws_mm, leaves_mm = drivers.unpack_field(body[drivers.DOSE_COMMAND.size :])
        return MlcCommand(leaves_mm, jaws_mm, active, mu_per_s, stop_counts / drivers.COUNTS_PER_MU)

    def _encode_state(self, state: MlcReadback) -> tuple[MessageType, bool, bytes]:
        dose = drivers.DOSE_REPORT.pack(round(state.delivered_mu * drivers.COUNTS_PER_MU))
        if state.time_ns < self._leaves_due_ns:
            return MessageType.DOSE, state.beam_on, dose
        self._leaves_due_ns = state.time_ns + self.report_period_ns
        return (
            MessageType.STATE,
            state.beam_on,
            dose + drivers.pack_field(state.jaws_mm, state.leaves_mm),
        )


class StageEmulator(SerialFirmware[StepperStage]):
    """A stage emulator.

    After a reset it treats its current position as mid-travel, as a stepper without an encoder
    must.
    """

    kind, report_period_ns = DeviceKind.STAGE, REPORT_PERIOD_NS
    activity_labels = "stage stopped", "stage moving"

    def __init__(
        self,
        options: StepperStage.Options,
        board: EmulatedBoard = STAGE_BOARD,
        on_state: StateCallback | None = None,
    ) -> None:
        super().__init__(lambda: StepperStage(options), board, on_state)
        self._command_size = 8 * options.axes

    def _encode_limits(self) -> bytes:
        limits = self.model.limits
        drive = limits.speed_mm_per_s, limits.acceleration_mm_per_s2
        return pack_floats(self.model.step_mm, limits.travel_mm, *drive)

    def _decode_command(self, active: bool, body: bytes) -> StageCommand:
        return StageSetpoint(*np.frombuffer(body, "<f4").reshape(2, -1)) if active else None

    def _encode_state(self, state: StageState) -> tuple[MessageType, bool, bytes]:
        return MessageType.STATE, state.moving, pack_floats(state.position_mm)
