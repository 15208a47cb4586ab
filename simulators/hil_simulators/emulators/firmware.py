"""The device side of the binary serial protocol, for any device model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol

from hil_drivers.core.clock import MS, SECOND, US, compute_next_update_ns
from hil_drivers.devices.base import DeviceModel
from hil_drivers.devices.serial_protocol.messages import (
    COMMAND_HEADER,
    DEADLINE,
    DEVICE_HEADER,
    FLAG_ACTIVE,
    FLAG_DEADLINE,
    FLAG_SEQUENCE_VALID,
    HOST_HEADER,
    PROTOCOL_VERSION,
    TIMING,
    DeviceKind,
    MessageType,
    SerialFrameParser,
    encode_frame,
    unwrap_counter,
)
from hil_drivers.links.base import TimedChunk
from hil_simulators.emulators.server import EmulatorEvent

BOOTED_PERIOD_NS = 50 * MS


class HaltableModel(DeviceModel[Any, Any], Protocol):
    """A device model with a command delay, whose output the firmware can stop."""

    delay_ns: int

    def halt_output(self, now_ns: int) -> None:
        """Stop the output (the beam or the motion) at `now_ns`."""


StateCallback = Callable[[Any], object]


@dataclass(frozen=True)
class EmulatedBoard:
    """The clock, watchdog and capabilities of the emulated microcontroller.

    By default its 32-bit clock wraps 5 s after power-up, so that every run tests a wraparound.
    """

    clock_starts_us: int = 2**32 - 5 * SECOND // US
    drift_ppm: float = 50
    watchdog_ns: int = 120 * MS
    takes_deadlines: bool = True


class SerialFirmware[Device: HaltableModel](ABC):
    """Protocol firmware that runs the model from `build` on the clock of `board`.

    It powers up at the first call that passes a time. `on_state` receives every true state, with
    its time on the host's clock, whether or not the state is reported to the host.
    """

    kind: ClassVar[DeviceKind]
    activity_labels: ClassVar[tuple[str, str]] = "beam off", "beam on"
    report_period_ns: int
    _command_size: int

    def __init__(
        self, build: Callable[[], Device], board: EmulatedBoard, on_state: StateCallback | None
    ) -> None:
        self.events: list[EmulatorEvent] = []
        self._build, self._board, self._on_state = build, board, on_state
        self._clock_rate = 1 + board.drift_ppm / 1e6
        self._booted_ns: int | None = None
        self._written: list[TimedChunk] = []
        self._active = False
        self._power_up()

    @abstractmethod
    def _encode_limits(self) -> bytes:
        """Return the device-specific limits that end the WELCOME message."""

    @abstractmethod
    def _decode_command(self, active: bool, body: bytes) -> Any:
        """Return the model's command for the flag `active` and a `_command_size`-byte `body`."""

    @abstractmethod
    def _encode_state(self, state: Any) -> tuple[MessageType, bool, bytes]:
        """Return the message type, the active flag and the body of the report of `state`."""

    def receive_bytes(self, now_ns: int, data: bytes) -> None:
        """Process the bytes `data` that arrive from the host at `now_ns`."""
        device_ns = self._run_until(now_ns)
        for message in self._parser.parse_bytes(data):
            if len(message) >= HOST_HEADER.size:
                self._handle_message(device_ns, message)

    def advance_to(self, now_ns: int) -> list[TimedChunk]:
        """Run until `now_ns` and return the timestamped bytes written since the last call."""
        self._run_until(now_ns)
        written, self._written = self._written, []
        return written

    def reset_device(self, now_ns: int) -> None:
        """Reset the device to its power-on state at `now_ns`."""
        self._run_until(now_ns)
        self.events.append(EmulatorEvent(now_ns, "reset"))
        self._set_active(now_ns, active=False)
        self._booted_ns = now_ns
        self._power_up()

    def _power_up(self) -> None:
        self.model = self._build()
        self._parser = SerialFrameParser()
        self._handshake_count = self._message_count = self._trip_count = 0
        self._ack_number = self._ack_ns = 0  # number and arrival time of the host's last message
        self._reporting = False
        self._watchdog_due_ns: int | None = None
        self._next_booted_ns = 0

    def _to_device_time(self, now_ns: int) -> int:
        if self._booted_ns is None:
            self._booted_ns = now_ns
        return round((now_ns - self._booted_ns) * self._clock_rate)

    def _to_host_time(self, device_ns: int) -> int:
        return (self._booted_ns or 0) + round(device_ns / self._clock_rate)

    def _to_timestamp_us(self, device_ns: int) -> int:
        return (self._board.clock_starts_us + device_ns // US) & 0xFFFFFFFF

    def _run_until(self, now_ns: int) -> int:
        """Run the watchdog and the model until the host time `now_ns`; return the device time."""
        device_ns = self._to_device_time(now_ns)
        if self._watchdog_due_ns is not None and self._watchdog_due_ns <= device_ns:
            self._trip_watchdog(self._watchdog_due_ns)
        self._run_model(device_ns)
        while not self._handshake_count and self._next_booted_ns <= device_ns:
            self._write_message(self._next_booted_ns, MessageType.BOOTED)
            self._next_booted_ns += BOOTED_PERIOD_NS
        return device_ns

    def _run_model(self, device_ns: int) -> None:
        for state in self.model.advance_to(device_ns):
            self._report_state(state)

    def _trip_watchdog(self, device_ns: int) -> None:
        self._run_model(device_ns)
        self.events.append(EmulatorEvent(self._to_host_time(device_ns), "watchdog tripped"))
        self._trip_count += 1
        self._halt_model(device_ns)

    def _halt_model(self, device_ns: int) -> None:
        self._watchdog_due_ns = None
        self.model.halt_output(device_ns)

    def _handle_message(self, device_ns: int, message: bytes) -> None:
        (message_type, number), body = HOST_HEADER.unpack_from(message), message[HOST_HEADER.size :]
        is_command = message_type == MessageType.COMMAND and self._has_command_length(body)
        if message_type == MessageType.HELLO or (
            self._handshake_count and (is_command or message_type == MessageType.HALT)
        ):
            self._ack_number, self._ack_ns, self._reporting = (
                number,
                device_ns,
                message_type != MessageType.HELLO,
            )
            if is_command:
                self._execute_command(device_ns, body)
            else:
                self._halt_model(device_ns)
            if message_type == MessageType.HELLO:
                self._send_welcome(device_ns)

    def _has_command_length(self, body: bytes) -> bool:
        """Return whether `body` has the length of a command, including any deadline."""
        extra_bytes = len(body) - COMMAND_HEADER.size - self._command_size
        return extra_bytes >= 0 and extra_bytes == DEADLINE.size * self._has_deadline(body)

    def _has_deadline(self, body: bytes) -> bool:
        return self._board.takes_deadlines and bool(
            COMMAND_HEADER.unpack_from(body)[1] & FLAG_DEADLINE
        )

    def _execute_command(self, device_ns: int, body: bytes) -> None:
        """Pass the command in `body` to the model, and restart or stop the watchdog.

        The model's sequence number includes the handshake count, which distinguishes this host's
        commands from those of earlier connections.
        """
        sequence, flags = COMMAND_HEADER.unpack_from(body)
        timeout_ns, command_end = self._board.watchdog_ns, COMMAND_HEADER.size + self._command_size
        if self._has_deadline(body):
            now_us = self._to_timestamp_us(device_ns)
            deadline_us = unwrap_counter(DEADLINE.unpack_from(body, command_end)[0], now_us, 32)
            timeout_ns = min(timeout_ns, (deadline_us - now_us) * US)
        active = bool(flags & FLAG_ACTIVE) and timeout_ns > 0
        command = self._decode_command(active, body[COMMAND_HEADER.size : command_end])
        self.model.receive_command(device_ns, self._handshake_count << 16 | sequence, command)
        self._watchdog_due_ns = device_ns + timeout_ns if active else None

    def _send_welcome(self, device_ns: int) -> None:
        self._handshake_count += 1
        period_ns = self.model.update_period_ns
        durations_ns = self._board.watchdog_ns, self.report_period_ns, self.model.delay_ns
        durations_us = (duration_ns // US for duration_ns in durations_ns)
        update_us = self._to_timestamp_us(compute_next_update_ns(device_ns, period_ns))
        timing = TIMING.pack(PROTOCOL_VERSION, self.kind, *durations_us, period_ns, update_us)
        self._write_message(device_ns, MessageType.WELCOME, timing + self._encode_limits())

    def _report_state(self, state: Any) -> None:
        message_type, active, body = self._encode_state(state)
        time_ns = self._to_host_time(state.time_ns)
        self._set_active(time_ns, active)
        if self._on_state:
            self._on_state(replace(state, time_ns=time_ns))
        if self._reporting:
            self._write_message(state.time_ns, message_type, body, state.sequence)

    def _set_active(self, now_ns: int, active: bool) -> None:
        if active != self._active:
            self._active = active
            self.events.append(EmulatorEvent(now_ns, self.activity_labels[active]))

    def _write_message(
        self, device_ns: int, message_type: MessageType, body: bytes = b"", sequence: int = -1
    ) -> None:
        is_following = sequence >> 16 == self._handshake_count
        header = DEVICE_HEADER.pack(
            message_type,
            self._message_count & 0xFF,
            self._ack_number,
            self._to_timestamp_us(self._ack_ns),
            self._to_timestamp_us(device_ns),
            self._trip_count & 0xFF,
            FLAG_ACTIVE * self._active
            | FLAG_SEQUENCE_VALID * is_following
            | FLAG_DEADLINE * self._board.takes_deadlines,
            sequence & 0xFFFF if is_following else 0,
        )
        self._message_count += 1
        self._written.append((self._to_host_time(device_ns), encode_frame(header + body)))
