"""The host's side of the protocol for any device: handshake, clock and link supervision."""

import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from hil_drivers.core.clock import MS, SECOND, US, compute_next_update_ns
from hil_drivers.core.errors import InputError
from hil_drivers.devices.serial_protocol.device_clock import RemoteClockEstimator
from hil_drivers.devices.serial_protocol.messages import (
    DEVICE_HEADER,
    FLAG_ACTIVE,
    FLAG_DEADLINE,
    HOST_HEADER,
    PROTOCOL_VERSION,
    TIMING,
    DeviceHeader,
    DeviceKind,
    DeviceTiming,
    MessageType,
    SerialFrameParser,
    compute_frame_size,
    encode_frame,
    unwrap_counter,
)
from hil_drivers.links.base import Link, LinkError, compute_transmission_ns

HELLO_INTERVAL_NS = 100 * MS
HALT_INTERVAL_NS = 10 * MS
CLOCK_SYNC_EXCHANGES = 4  # needed after a WELCOME to estimate the device's clock
GARBLED_TIMEOUT_NS = 5 * SECOND  # until the first valid message; a bootloader may send anything
MAX_QUOTED_BYTES = 40


class DeviceReport(NamedTuple):
    """A decoded message from the device."""

    time_ns: int  # on the host's clock
    header: DeviceHeader
    body: bytes


class _SentMessage(NamedTuple):
    number: int
    start_ns: int
    end_ns: int


class ProtocolSession:
    """A connection over `link` to a device of `kind` that is sent a command every `tick_ns`.

    `on_welcome` is called with the encoded limits at each handshake. While the session is not
    `ready`, it repeatedly tells the device to halt.
    """

    timing: DeviceTiming
    clock: RemoteClockEstimator

    def __init__(
        self, link: Link, kind: DeviceKind, tick_ns: int, on_welcome: Callable[[bytes], None]
    ) -> None:
        self.link, self.tick_ns = link, tick_ns
        self.uses_deadlines = kind != DeviceKind.STAGE
        self.ready = False
        self.reset_count = self.watchdog_trip_count = self.lost_report_count = 0
        self.halt_message_count = 0
        self.round_trips_ns: deque[int] = deque(maxlen=1000)
        self.now_ns = 0
        self.wire_idle_ns: float = -math.inf  # when the last byte written will have left
        self._kind, self._on_welcome = kind, on_welcome
        self._parser = SerialFrameParser()
        self._failure: LinkError | None = None
        self._message_number = -1
        self._unacknowledged: deque[_SentMessage] = deque(maxlen=1000)
        self._last_header: DeviceHeader | None = None  # None until a WELCOME
        self._device_us = self._update_ns = self._replied_ns = self._exchange_count = 0
        self._reported_ns = -(2**63)
        self._first_message_due_ns = math.inf
        self._boot_garbled_count: int | None = None  # None until the first valid message

    @property
    def garbled_frame_count(self) -> int:
        """The number of frames that failed their CRC or decoding, since the first valid one."""
        return self._parser.garbled_count - (self._boot_garbled_count or 0)

    @property
    def reply_timeout_ns(self) -> int:
        """The time without a reply after which the session is no longer `ready`.

        A HALT then goes out at about the time that the device's watchdog would trip.
        """
        return max(self.timing.watchdog_us * US - self.tick_ns, self.timing.report_us * US * 5 // 2)

    def acts_at(self, arrival_ns: int) -> int:
        """Return the host time at which a command that arrives at `arrival_ns` takes effect."""
        ready_ns = self.clock.to_device(arrival_ns) + self.timing.delay_us * US
        return self.clock.to_host(
            compute_next_update_ns(ready_ns, self.timing.period_ns, self._update_ns)
        )

    def exchange_messages(self, now_ns: int) -> list[DeviceReport]:
        """Return the reports received by `now_ns`, update `ready`, and send any HELLO or HALT."""
        self.now_ns = now_ns
        reports = []
        for arrived_ns, data in self._call_link(self.link.read, now_ns):
            for message in self._parser.parse_bytes(data):
                if report := self._handle_message(arrived_ns, message):
                    reports.append(report)
        if self._boot_garbled_count is None:
            self._check_first_message()
        self._supervise_link()
        return reports

    def describe_garbled_input(self) -> str:
        """Return error sentences on the input since the last valid message, or "" if none came."""
        data = self._parser.garbled_frame
        if self._boot_garbled_count is None:  # text, such as another firmware's, has no zeros
            data = data or self._parser.partial_frame
        if not data:
            return ""
        return (
            f"Its input is garbled, as in {data[:MAX_QUOTED_BYTES].decode('latin-1')!a}. Check the "
            f"cable, and that the firmware uses hil's protocol at {self.link.baud} baud."
        )

    def write_message(self, type: MessageType, body: bytes = b"") -> None:
        """Send a message of `type` with `body`."""
        self._message_number = (self._message_number + 1) & 0xFFFF
        self.halt_message_count += type == MessageType.HALT
        data = encode_frame(HOST_HEADER.pack(type, self._message_number) + body)
        self._call_link(self.link.write, self.now_ns, data)
        start_ns = int(max(self.now_ns, self.wire_idle_ns))
        self.wire_idle_ns = start_ns + compute_transmission_ns(len(data), self.link.baud)
        self._unacknowledged.append(_SentMessage(self._message_number, start_ns, self.wire_idle_ns))

    def close(self) -> None:
        """Tell the device to halt, and close the link."""
        with suppress(LinkError):
            self.write_message(MessageType.HALT)
        self.ready = False
        self._failure = self._failure or LinkError(f"The link to {self.link.name} is closed.")
        self.link.close()

    def _call_link[Result](self, function: Callable[..., Result], *arguments: object) -> Result:
        if self._failure:
            raise self._failure.with_traceback(None)
        try:
            return function(*arguments)
        except LinkError as error:
            self._failure, self.ready = error, False
            raise

    def _check_first_message(self) -> None:
        """Raise `InputError` if all input has been garbled for `GARBLED_TIMEOUT_NS`."""
        due_ns = min(self._first_message_due_ns, self.now_ns + GARBLED_TIMEOUT_NS)
        self._first_message_due_ns = due_ns
        if self.now_ns >= due_ns and (description := self.describe_garbled_input()):
            raise InputError(f"No handshake from {self.link.name}. {description}")

    def _supervise_link(self) -> None:
        was_ready, idle_ns = self.ready, self.now_ns - self.wire_idle_ns
        self.ready = self._exchange_count >= CLOCK_SYNC_EXCHANGES and self._is_link_healthy()
        if not self._last_header:
            if was_ready or idle_ns >= HELLO_INTERVAL_NS:
                self.write_message(MessageType.HELLO)
        elif self.ready:
            if idle_ns > 2 * self.timing.watchdog_us * US:
                # The device has halted anyway. This exchange keeps its clock estimate current.
                self.write_message(MessageType.HALT)
        elif was_ready or idle_ns >= HALT_INTERVAL_NS:
            self.write_message(MessageType.HALT)

    def _is_link_healthy(self) -> bool:
        overdue_ns = self.now_ns - self.reply_timeout_ns
        is_unacknowledged = self._unacknowledged and self._unacknowledged[0].end_ns < overdue_ns
        return self._replied_ns >= overdue_ns and not is_unacknowledged

    def _handle_message(self, arrived_ns: int, message: bytes) -> DeviceReport | None:
        if len(message) < DEVICE_HEADER.size:
            return None
        if self._boot_garbled_count is None:
            self._boot_garbled_count = self._parser.garbled_count
        header = DeviceHeader._make(DEVICE_HEADER.unpack_from(message))
        body, sent = message[DEVICE_HEADER.size :], self._pop_acknowledged(header)
        if header.type == MessageType.BOOTED:
            self.reset_count += self._last_header is not None
            self._last_header, self._exchange_count = None, 0
        elif header.type == MessageType.WELCOME and sent:
            self._handle_welcome(header, body, arrived_ns)
        if not self._last_header:
            return None
        time_ns = self._update_clock(header, sent, arrived_ns, compute_frame_size(len(message)))
        self._update_counters(self._last_header, header)
        return None if header.type == MessageType.WELCOME else DeviceReport(time_ns, header, body)

    def _pop_acknowledged(self, header: DeviceHeader) -> _SentMessage | None:
        """Remove and return the sent message that `header` acknowledges for the first time, if any.

        Before WELCOME, an acknowledgement may refer to another host's message.
        """
        if not self._unacknowledged or not (
            self._last_header or header.type == MessageType.WELCOME
        ):
            return None
        index = (header.heard - self._unacknowledged[0].number) & 0xFFFF
        if index >= len(self._unacknowledged):
            return None
        for _ in range(index):
            self._unacknowledged.popleft()
        return self._unacknowledged.popleft()

    def _handle_welcome(self, header: DeviceHeader, body: bytes, arrived_ns: int) -> None:
        self.timing = self._parse_timing(body)
        if self.uses_deadlines and not header.flags & FLAG_DEADLINE:
            raise InputError(
                f"The {self._kind.name} firmware on {self.link.name} does not support command "
                "deadlines, so a lost stop could leave the beam on for over 250 ms. Upgrade the "
                "firmware to obey deadline_us and to set bit 2 of its flags (see Deadlines in "
                "docs/protocol.md)."
            )
        self._device_us = header.time_us
        self._update_ns = unwrap_counter(self.timing.update_us, header.time_us, 32) * US
        self.clock = RemoteClockEstimator(header.time_us * US, arrived_ns)
        self._call_link(self._on_welcome, body[TIMING.size :])
        self._last_header, self._exchange_count = header._replace(number=header.number - 1), 0

    def _parse_timing(self, body: bytes) -> DeviceTiming:
        timing = DeviceTiming._make(TIMING.unpack_from(body.ljust(TIMING.size, b"\0")))
        device = f"The device on {self.link.name}"
        if timing.version != PROTOCOL_VERSION:
            raise InputError(
                f"{device} uses version {timing.version} of the protocol, and this driver "
                f"version {PROTOCOL_VERSION}. Update the older of the two."
            )
        if timing.kind != self._kind:
            actual_kind = next(
                (kind.name for kind in DeviceKind if kind == timing.kind), timing.kind
            )
            raise InputError(
                f"{device} is of kind {actual_kind}, not {self._kind.name}. Check the port."
            )
        if not (timing.watchdog_us and timing.report_us and timing.period_ns):
            raise InputError(f"{device} reports a watchdog time or a period of 0: {timing}.")
        return timing

    def _update_clock(
        self, header: DeviceHeader, sent: _SentMessage | None, arrived_ns: int, frame_size: int
    ) -> int:
        """Update the clock estimate from `header`, and return its time on the host's clock."""
        self._device_us = unwrap_counter(header.time_us, self._device_us, 32)
        device_ns, self._replied_ns = self._device_us * US, arrived_ns
        if sent:
            acknowledged_ns = unwrap_counter(header.heard_us, self._device_us, 32) * US
            self.clock.add_lower_bound(acknowledged_ns, sent.end_ns)
            self.round_trips_ns.append(arrived_ns - sent.start_ns - (device_ns - acknowledged_ns))
            # A beam that an earlier host left on must end before the session is ready.
            self._exchange_count += not header.flags & FLAG_ACTIVE
        self.clock.add_upper_bound(
            device_ns, arrived_ns - compute_transmission_ns(frame_size, self.link.baud)
        )
        self._reported_ns = max(self._reported_ns, min(self.clock.to_host(device_ns), arrived_ns))
        return self._reported_ns

    def _update_counters(self, previous: DeviceHeader, header: DeviceHeader) -> None:
        self.lost_report_count += (header.number - previous.number - 1) & 0xFF
        self.watchdog_trip_count += (header.trips - previous.trips) & 0xFF
        self._last_header = header
