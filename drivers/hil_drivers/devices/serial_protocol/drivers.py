"""The serial HIFU, MLC and stage drivers, and the encoding of their message bodies."""

import math
from collections.abc import Callable
from struct import Struct

import numpy as np

from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.clock import MS, SECOND, US
from hil_drivers.devices.hifu import HifuCommand, HifuDriver, HifuReadback, SteeringRange
from hil_drivers.devices.mlc import MlcCommand, MlcDriver, MlcLimits, MlcReadback
from hil_drivers.devices.serial_protocol.base import BodySizes, SerialDriver
from hil_drivers.devices.serial_protocol.messages import (
    FLAG_ACTIVE,
    PROTOCOL_VERSION,
    DeviceKind,
    MessageType,
    pack_floats,
    unpack_decimals,
)
from hil_drivers.devices.serial_protocol.session import DeviceReport
from hil_drivers.devices.stage.base import StageLimits, StagePath, StageReadback
from hil_drivers.devices.stage.streamed import StageCommand, StageState, StreamedStage
from hil_drivers.links.base import Link, LinkError

FOCUS_AND_POWER = Struct("<4f")  # the body of a command, and of a state
MAX_HIFU_VALUE = 1e9

MLC_DELAYS = Struct("<IIi")  # beam on, beam off and lag, in µs
DOSE_COMMAND = Struct("<fI")  # dose rate in MU/s, and the MU count at which to stop
DOSE_REPORT = Struct("<I")  # the MU count delivered
COUNTS_PER_MU, MAX_MU_COUNTS = 10_000, 2**32 - 1
COUNTS_PER_MM, MAX_POSITION_COUNTS, NAN_COUNTS = 100, 2**15 - 1, -(2**15)

MOVE_REPORT_TIMEOUT_NS = 5 * SECOND


class SerialHifuDriver(SerialDriver[HifuCommand, HifuReadback], HifuDriver):
    """A HIFU driver over `link`.

    `centre_mm` is the centre of the steering range, in LPS. On the wire, the focus is relative to
    it.
    """

    kind = DeviceKind.HIFU

    def __init__(self, link: Link, tick_ns: int, centre_mm: FloatArray) -> None:
        super().__init__(link, tick_ns)
        self._centre_mm = centre_mm

    def _apply_limits(self, limits: bytes) -> BodySizes:
        reach_mm = unpack_decimals(limits)
        if len(reach_mm) != 3 or not (reach_mm > 0).all():
            raise ValueError(f"the steering range must be three positive numbers, got {reach_mm}")
        self.steering_range = SteeringRange(self._centre_mm, reach_mm)
        return BodySizes(FOCUS_AND_POWER.size, FOCUS_AND_POWER.size, FOCUS_AND_POWER.size)

    def _compute_delays(self) -> None:
        delay_ns = self.session.timing.delay_us * US
        self.beam_off_delay_ns = self.transit_ns + delay_ns + self.update_period_ns

    def _encode_command(self, command: HifuCommand) -> tuple[bool, bytes]:
        """Encode `command`. One with a value that is not finite turns the beam off."""
        values = [*(command.focus_mm - self._centre_mm).tolist(), command.power_w]
        if not sum(map(abs, values)) < MAX_HIFU_VALUE:
            return False, bytes(FOCUS_AND_POWER.size)
        return bool(command.beam_on), FOCUS_AND_POWER.pack(*values)

    def _decode_report(self, report: DeviceReport, sequence: int) -> list[HifuReadback]:
        *offset_mm, power_w = FOCUS_AND_POWER.unpack(report.body)
        focus_mm, beam_on = self._centre_mm + offset_mm, bool(report.header.flags & FLAG_ACTIVE)
        return [HifuReadback(report.time_ns, sequence, focus_mm, beam_on, power_w)]


def pack_limits(limits: MlcLimits) -> bytes:
    """Encode `limits` as the float32 values of an MLC's WELCOME."""
    dynamics = limits.speed_mm_per_s, limits.acceleration_mm_per_s2
    rates = limits.max_mu_per_s, limits.gantry_deg_per_s
    return pack_floats(*dynamics, *limits.room, *rates, limits.boundaries_mm)


def pack_field(jaws_mm: FloatArray, leaves_mm: FloatArray) -> bytes:
    """Encode `jaws_mm` and `leaves_mm` as int16 in 0.01 mm, clipped to range, keeping NaN."""
    counts = np.rint(np.concatenate((jaws_mm, leaves_mm), axis=None) * COUNTS_PER_MM)
    clipped = np.maximum(np.minimum(counts, MAX_POSITION_COUNTS), -MAX_POSITION_COUNTS)
    return np.fmax(clipped, NAN_COUNTS).astype("<i2").tobytes()


def unpack_field(data: bytes) -> tuple[FloatArray, FloatArray]:
    """Decode `data` into the (2, 2) jaw positions and (2, n) leaf positions, in mm."""
    counts = np.frombuffer(data, "<i2")
    positions_mm = counts / COUNTS_PER_MM
    positions_mm[counts == NAN_COUNTS] = np.nan
    return positions_mm[:4].reshape(2, 2), positions_mm[4:].reshape(2, -1)


def compute_field_size(pair_count: int) -> int:
    """Return the size in bytes of the encoded jaws and `pair_count` leaf pairs."""
    return 2 * (4 + 2 * pair_count)


class SerialMlcDriver(SerialDriver[MlcCommand, MlcReadback], MlcDriver):
    """An MLC driver over `link`. MU count from the first handshake, and continue after a reset.

    `unaccounted_mu` bounds the MU that a reset kept the device from reporting. They are not in
    `delivered_mu`, so the patient may have received that much more.
    """

    kind = DeviceKind.MLC

    def __init__(self, link: Link, tick_ns: int) -> None:
        super().__init__(link, tick_ns)
        self.unaccounted_mu = 0.0
        self._delivered_counts = 0  # in counts
        self._count_offset: int | None = None  # the device's count at 0 MU of this run
        self._state: MlcReadback | None = None
        self._beam_switches: list[tuple[int, bool, float]] = []  # since `_state`
        self._peak_mu_per_s, self._beam_off_by_ns = 0.0, -math.inf

    def get_link_metrics(self) -> dict[str, float]:
        return super().get_link_metrics() | {"unaccounted_mu": self.unaccounted_mu}

    def _apply_limits(self, limits: bytes) -> BodySizes:
        on_us, off_us, lag_us = MLC_DELAYS.unpack_from(limits)
        values = unpack_decimals(limits[MLC_DELAYS.size :])
        if len(values) < 9 or not ((values[:7] >= 0).all() and (np.diff(values[7:]) > 0).all()):
            raise ValueError(
                f"expected seven non-negative values, then increasing leaf boundaries, got {values}"
            )
        self.limits = MlcLimits(values[7:], *values[:7].tolist())
        if max(self.limits.room) > MAX_POSITION_COUNTS / COUNTS_PER_MM:
            raise ValueError(
                f"leaves can travel at most {MAX_POSITION_COUNTS / COUNTS_PER_MM} mm either way, "
                f"got {max(self.limits.room):g}"
            )
        self._delays_ns, self.lag_ns = (on_us * US, off_us * US), lag_us * US
        field = compute_field_size(self.limits.pairs)
        return BodySizes(DOSE_COMMAND.size + field, DOSE_REPORT.size + field, DOSE_REPORT.size)

    def _compute_delays(self) -> None:
        on_ns, off_ns = (delay_ns + self.transit_ns for delay_ns in self._delays_ns)
        self.beam_on_delay_ns, self.beam_off_delay_ns = on_ns, off_ns

    def _encode_command(self, command: MlcCommand) -> tuple[bool, bytes]:
        self.limits.check_shapes(command)
        field = pack_field(command.jaws_mm, command.leaves_mm)
        if not (command.beam_on and command.mu_per_s > 0 and command.stop_at_mu > 0):
            return False, DOSE_COMMAND.pack(0, 0) + field
        mu_per_s = min(command.mu_per_s, self.limits.max_mu_per_s, MAX_MU_COUNTS)
        self._peak_mu_per_s = max(self._peak_mu_per_s, mu_per_s)
        self._beam_off_by_ns = self.session.now_ns + self.halt_timeout_ns + self.beam_off_delay_ns
        stop = min(command.stop_at_mu * COUNTS_PER_MU + (self._count_offset or 0), MAX_MU_COUNTS)
        # Rounded up, so that the MU delivered do reach the stop.
        return True, DOSE_COMMAND.pack(mu_per_s, max(math.ceil(stop - 1e-6), 0)) + field

    def _decode_report(self, report: DeviceReport, sequence: int) -> list[MlcReadback]:
        beam = (
            bool(report.header.flags & FLAG_ACTIVE),
            self._update_delivered_mu(DOSE_REPORT.unpack_from(report.body)[0]),
        )
        if report.header.type == MessageType.DOSE:
            self._beam_switches.append((report.time_ns, *beam))
            return []
        jaws_mm, leaves_mm = unpack_field(report.body[DOSE_REPORT.size :])
        state = MlcReadback(report.time_ns, sequence, leaves_mm, jaws_mm, *beam)
        last, switches, self._state, self._beam_switches = (
            self._state,
            self._beam_switches,
            state,
            [],
        )
        return [
            *(_interpolate_readback(last or state, state, *switch) for switch in switches),
            state,
        ]

    def _update_delivered_mu(self, count: int) -> float:
        """Record the device's MU `count`, and return the MU delivered in this run."""
        if self._count_offset is None or not self._has_connected:
            self._count_offset = count - self._delivered_counts
        self._delivered_counts = count - self._count_offset
        return self._delivered_counts / COUNTS_PER_MU

    def _handle_reset(self) -> None:
        if self._state and self._count_offset is not None:
            unreported_ns = min(self.session.now_ns, self._beam_off_by_ns) - self._state.time_ns
            self.unaccounted_mu += self._peak_mu_per_s * max(unreported_ns, 0) / SECOND
        self._count_offset = None


def _interpolate_readback(
    before: MlcReadback, after: MlcReadback, time_ns: int, beam_on: bool, delivered_mu: float
) -> MlcReadback:
    """Return the readback of a beam switch at `time_ns`.

    A DOSE message has no leaf positions, so they are interpolated between the states `before` and
    `after`.
    """
    fraction = (time_ns - before.time_ns) / max(after.time_ns - before.time_ns, 1)
    leaves_mm = before.leaves_mm + fraction * (after.leaves_mm - before.leaves_mm)
    return MlcReadback(time_ns, before.sequence, leaves_mm, before.jaws_mm, beam_on, delivered_mu)


class SerialStageDriver(StreamedStage):
    """A stage driver over `link`.

    A device reset discards the path, and offsets the zero by the distance moved since the last
    report. A move that gets no report for `MOVE_REPORT_TIMEOUT_NS` raises `LinkError`, whereas a
    path outlasts a link outage.
    """

    def __init__(self, link: Link, tick_ns: int = 10 * MS) -> None:
        device = _SerialSetpointDriver(link, tick_ns, self._apply_limits, self._reset_reference)
        super().__init__(device, f"stage on {link.name}, protocol {PROTOCOL_VERSION}", tick_ns)
        self.session = device.session
        self._report_due_ns = math.inf  # finite during a move

    @property
    def round_trips_ns(self) -> list[int]:
        return list(self.session.round_trips_ns)

    def move_to(self, now_ns: int, position_mm: FloatArray) -> None:
        super().move_to(now_ns, position_mm)
        self._report_due_ns = now_ns + MOVE_REPORT_TIMEOUT_NS

    def play_path(self, now_ns: int, path: StagePath) -> None:
        super().play_path(now_ns, path)
        self._report_due_ns = math.inf

    def poll(self, now_ns: int) -> list[StageReadback]:
        readbacks = super().poll(now_ns)
        if readbacks and self._report_due_ns < math.inf:
            is_moving = readbacks[-1].moving
            self._report_due_ns = now_ns + MOVE_REPORT_TIMEOUT_NS if is_moving else math.inf
        if now_ns > self._report_due_ns:
            cause = self.session.describe_garbled_input() or "Check its power and cable."
            raise LinkError(
                f"The move timed out: the stage on {self.session.link.name} sent no valid report "
                f"for {MOVE_REPORT_TIMEOUT_NS / SECOND:g} s. {cause}"
            )
        return readbacks


class _SerialSetpointDriver(SerialDriver[StageCommand, StageState]):
    kind = DeviceKind.STAGE

    def __init__(
        self,
        link: Link,
        tick_ns: int,
        on_limits: Callable[[StageLimits, float], None],
        on_restart: Callable[[], None],
    ) -> None:
        super().__init__(link, tick_ns)
        self._on_limits, self._on_restart = on_limits, on_restart
        self._is_tracking = False  # whether the newest command was a setpoint
        self._halt_count, self._halted_sequence = 0, -1  # the last command sent before a halt

    def _apply_limits(self, limits: bytes) -> BodySizes:
        values = unpack_decimals(limits)
        if len(values) not in (4, 7, 10) or not (values > 0).all():
            raise ValueError(
                f"expected a step size and three limits for each of 1 to 3 axes, all positive, "
                f"got {values}"
            )
        self._on_limits(StageLimits(*values[1:].reshape(3, -1)), float(values[0]))
        self._vector_bytes = 4 * (len(values) // 3)
        return BodySizes(2 * self._vector_bytes, self._vector_bytes)

    def _encode_command(self, command: StageCommand) -> tuple[bool, bytes]:
        self._is_tracking = command is not None
        if command is None:
            return False, bytes(2 * self._vector_bytes)
        return True, pack_floats(command.position_mm, command.velocity_mm_per_s)

    def _decode_report(self, report: DeviceReport, sequence: int) -> list[StageState]:
        position_mm = np.frombuffer(report.body, "<f4").astype(float)
        halt_count = self.session.watchdog_trip_count + self.session.halt_message_count
        if halt_count != self._halt_count:
            self._halt_count, self._halted_sequence = halt_count, self._sequence
        # A stage that was halted on its way has not arrived. The next setpoint resumes its motion.
        is_interrupted = self._is_tracking and sequence <= self._halted_sequence
        moving = bool(report.header.flags & FLAG_ACTIVE) or is_interrupted
        return [StageState(report.time_ns, sequence, position_mm, moving)]

    def _handle_reset(self) -> None:
        self._readbacks.clear()  # they are relative to the origin before the reset
        self._on_restart()
