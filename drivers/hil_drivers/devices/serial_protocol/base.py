"""The base class of the drivers that use the serial protocol."""

import math
import statistics
import struct
from abc import abstractmethod
from typing import ClassVar, NamedTuple

from hil_drivers.core.clock import MS, SECOND, US
from hil_drivers.core.errors import InputError
from hil_drivers.devices.base import Driver
from hil_drivers.devices.serial_protocol.messages import (
    COMMAND_HEADER,
    DEADLINE,
    DEVICE_HEADER,
    FLAG_ACTIVE,
    FLAG_DEADLINE,
    FLAG_SEQUENCE_VALID,
    HOST_HEADER,
    DeviceHeader,
    DeviceKind,
    MessageType,
    compute_frame_size,
    unwrap_counter,
)
from hil_drivers.devices.serial_protocol.session import DeviceReport, ProtocolSession
from hil_drivers.links.base import Link, LinkError, compute_transmission_ns

MAX_LINK_UTILISATION = 0.9
CLOCK_MARGIN_NS = MS  # deadlines are this much early, to allow for the device clock's drift
STANDARD_BAUD_RATES = 9600, 19_200, 38_400, 57_600, 115_200, 230_400, 460_800, 921_600, 2_000_000


class BodySizes(NamedTuple):
    """The sizes in bytes of a device's message bodies."""

    command: int
    state: int
    change: int | None = None  # of the extra report, if any, that a command can trigger


class _PendingCommand(NamedTuple):
    queued_ns: int
    active: bool
    message: bytes


class SerialDriver[Command, Readback](Driver[Command, Readback]):
    """A driver for a device on `link` that is sent a command every `tick_ns`.

    Its limits and timing are known once it has been `ready`. A command that finds the wire busy is
    queued, and the next one replaces it. Only a command that turns the beam off is written at once,
    behind the one frame in transit.
    """

    kind: ClassVar[DeviceKind]

    def __init__(self, link: Link, tick_ns: int) -> None:
        self.session = ProtocolSession(link, self.kind, tick_ns, self._handle_welcome)
        self._limits: bytes | None = None
        self._sequence = self._applied_sequence = -1
        self._pending: _PendingCommand | None = None
        self._is_active = self._has_connected = False
        self._readbacks: list[Readback] = []
        self._deadline_ns, self._state_ns = math.inf, 0

    @abstractmethod
    def _apply_limits(self, limits: bytes) -> BodySizes:
        """Parse `limits` from the first WELCOME. Raise `ValueError` if they are invalid."""

    @abstractmethod
    def _encode_command(self, command: Command) -> tuple[bool, bytes]:
        """Return whether `command` requests the beam or motion, and its message body."""

    @abstractmethod
    def _decode_report(self, report: DeviceReport, sequence: int) -> list[Readback]:
        """Return the readbacks in `report`, during which command `sequence` was in effect."""

    def _compute_delays(self) -> None:
        """Set the delays that depend on the link's latency, now that it is known."""

    def _handle_reset(self) -> None:
        """Handle a device reset, in which the device lost its state."""

    @property
    def ready(self) -> bool:
        return self.session.ready

    @property
    def transit_ns(self) -> int:
        """The time from writing a command on an idle wire until the device has received it."""
        return self._command_ns + self.session.clock.latency_ns

    @property
    def halt_timeout_ns(self) -> int:
        """The longest time from the last valid command or reply until the device starts to halt."""
        session = self.session
        detection_ns = session.reply_timeout_ns + session.tick_ns
        return max(session.timing.watchdog_us * US, detection_ns + self.transit_ns)

    @property
    def beam_off_timeout_ns(self) -> float:
        return self.halt_timeout_ns + self.beam_off_delay_ns

    def get_link_metrics(self) -> dict[str, float]:
        return {
            "link_resets": self.session.reset_count,
            "link_watchdog_trips": self.session.watchdog_trip_count,
            "link_reports_lost": self.session.lost_report_count,
            "link_frames_garbled": self.session.garbled_frame_count,
            "link_round_trip_ms_p50": statistics.median(self.session.round_trips_ns) / MS,
        }

    def acts_at(self, now_ns: int) -> int:
        return self.session.acts_at(int(max(now_ns, self.session.wire_idle_ns)) + self.transit_ns)

    def set_deadline(self, time_ns: int) -> None:
        self._deadline_ns = time_ns

    def send(self, now_ns: int, command: Command) -> int:
        if now_ns != self.session.now_ns or not self.ready:
            self._exchange_messages(now_ns)
        if self.ready:
            active, body = self._encode_command(command)
            flags = FLAG_ACTIVE * active
            if self.session.uses_deadlines:
                flags, body = flags | FLAG_DEADLINE, body + self._pack_deadline()
            header = COMMAND_HEADER.pack((self._sequence + 1) & 0xFFFF, flags)
            self._pending = _PendingCommand(now_ns, active, header + body)
            if now_ns >= self.session.wire_idle_ns or (self._is_active and not active):
                self._write_command(self._pending)
        self._sequence += 1
        return self._sequence

    def poll(self, now_ns: int) -> list[Readback]:
        """Return the readbacks received up to `now_ns`, oldest first.

        There are none until the driver has been ready; the next poll then starts with the device's
        current state.
        """
        self._exchange_messages(now_ns)
        if not self._has_connected:
            del self._readbacks[:-1]
            if self.ready:
                self._has_connected = True
                self._compute_delays()
            return []
        if self._pending and now_ns >= self._compute_flush_time_ns(self._pending):
            self._write_command(self._pending)
        readbacks, self._readbacks = self._readbacks, []
        return readbacks

    def close(self) -> None:
        self.session.close()

    def _pack_deadline(self) -> bytes:
        """Encode the time at which a stop would reach the device if no new deadline or state came.

        It is on the device's clock, so that a delayed command cannot extend it.
        """
        stop_ns = min(self._deadline_ns + self.transit_ns, self._state_ns + self.halt_timeout_ns)
        clock = self.session.clock
        device_ns = clock.to_device(int(stop_ns) - clock.latency_ns - CLOCK_MARGIN_NS)
        return DEADLINE.pack(device_ns // US & 0xFFFFFFFF)

    def _compute_flush_time_ns(self, pending: _PendingCommand) -> float:
        """Return when to write `pending` if no newer command has replaced it.

        Written sooner, it would delay the next tick's command, and that one the next.
        """
        return max(self.session.wire_idle_ns, pending.queued_ns + self.session.tick_ns * 3 // 2)

    def _write_command(self, pending: _PendingCommand) -> None:
        self._pending, self._is_active = None, pending.active
        self.session.write_message(MessageType.COMMAND, pending.message)

    def _exchange_messages(self, now_ns: int) -> None:
        for report in self.session.exchange_messages(now_ns):
            if len(report.body) == self._body_sizes.get(report.header.type):
                self._readbacks += self._decode_report(
                    report, self._update_applied_sequence(report.header)
                )
                if report.header.type == MessageType.STATE:
                    self._state_ns = report.time_ns
        if not self.ready:
            self._pending, self._is_active = None, False

    def _update_applied_sequence(self, header: DeviceHeader) -> int:
        """Return the unwrapped sequence number of the last command known to have taken effect."""
        if (
            header.flags & FLAG_SEQUENCE_VALID
            and (header.sequence - self._applied_sequence) & 0xFFFF
        ):
            self._applied_sequence = unwrap_counter(header.sequence, self._sequence, 16)
        return self._applied_sequence

    def _handle_welcome(self, limits: bytes) -> None:
        name = self.session.link.name
        if self._limits is None:
            try:
                sizes = self._apply_limits(limits)
            except (ValueError, struct.error) as error:
                raise InputError(f"Invalid limits from the device on {name}: {error}") from None
            self._configure_traffic(sizes)
            self._limits = limits
        elif limits != self._limits:
            raise LinkError(f"The device on {name} reported different limits after reconnecting.")
        else:
            self._handle_reset()

    def _configure_traffic(self, sizes: BodySizes) -> None:
        session, timing = self.session, self.session.timing
        deadline_size = DEADLINE.size * session.uses_deadlines
        command_size = compute_frame_size(
            HOST_HEADER.size + COMMAND_HEADER.size + sizes.command + deadline_size
        )
        state_size = compute_frame_size(DEVICE_HEADER.size + sizes.state)
        change_size = (
            0 if sizes.change is None else compute_frame_size(DEVICE_HEADER.size + sizes.change)
        )
        report_bytes_per_ns = state_size / (timing.report_us * US) + change_size / session.tick_ns
        _check_baud(session, SECOND * max(command_size / session.tick_ns, report_bytes_per_ns))
        self._command_ns = compute_transmission_ns(command_size, session.link.baud)
        _check_tick(session, self._command_ns)
        self.update_period_ns = timing.period_ns
        self._body_sizes: dict[int, int | None] = {
            MessageType.STATE: sizes.state,
            MessageType.DOSE: sizes.change,
        }


def _check_baud(session: ProtocolSession, bytes_per_s: float) -> None:
    required_baud = round(10 * bytes_per_s / MAX_LINK_UTILISATION)
    if required_baud > session.link.baud:
        standard_baud = next(
            (baud for baud in STANDARD_BAUD_RATES if baud >= required_baud), required_baud
        )
        raise InputError(
            f"{session.link.name} runs at {session.link.baud} baud, but the commands and readbacks "
            f"of a {session.tick_ns / MS:g} ms tick need {required_baud}. Use {standard_baud} baud."
        )


def _check_tick(session: ProtocolSession, command_ns: int) -> None:
    watchdog_ns = session.timing.watchdog_us * US
    if session.tick_ns + command_ns >= watchdog_ns:
        raise InputError(
            f"The watchdog on {session.link.name} trips after {watchdog_ns / MS:g} ms without a "
            f"command. Use a tick under {(watchdog_ns - command_ns) / MS:.0f} ms."
        )
