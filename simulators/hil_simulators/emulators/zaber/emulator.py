"""The emulated Zaber controller's serial port: packets in, and one reply for each request."""

import re

import numpy as np

from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.clock import SECOND, US
from hil_drivers.devices.stage.zaber.protocol import (
    MAX_PACKET_BYTES,
    append_checksum,
    split_checksum,
)
from hil_drivers.links.base import TimedChunk
from hil_simulators.emulators.zaber.controller import CommandRejectedError, ZaberController

# The address, the axis and the message ID are optional, from the last to the first.
REQUEST_PATTERN = re.compile(r" *(?:(\d+)(?: +(\d+)(?: +(\d\d?))?)?(?: +|$))?([ -~]*)")
RESPONSE_TIME_NS = 500 * US


class ZaberEmulator:
    """A Zaber controller with `options`, at address 1. It powers up at the first time it gets."""

    def __init__(self, options: ZaberController.Options) -> None:
        self.controller = ZaberController(options)
        self._second_ns = SECOND / (1 + options.clock_error_ppm / 1e6)
        self._origin_ns: int | None = None
        self._partial_line = b""
        self._parts: list[str] = []  # of a command that is continued in further packets
        self._written: list[TimedChunk] = []

    def get_true_positions_mm(self, times_ns: FloatArray) -> FloatArray:
        """Return the true (n, axes) positions at the past `times_ns`, from the initial position."""
        times_s = [self._to_device_s(time_ns) for time_ns in times_ns.tolist()]
        return np.array([self.controller.get_true_positions_mm(time_s) for time_s in times_s])

    def reset_device(self, now_ns: int) -> None:
        """Power-cycle the controller at `now_ns`, so that it loses its reference position."""
        self.controller.cycle_power(self._to_device_s(now_ns))
        self._partial_line, self._parts = b"", []

    def receive_bytes(self, now_ns: int, data: bytes) -> None:
        """Process the bytes `data` that arrive at `now_ns`. An invalid packet gets no reply."""
        *lines, rest = re.split(rb"[\r\n]", self._partial_line + data)
        self._partial_line = rest[:MAX_PACKET_BYTES]
        for line in lines:
            if line.startswith(b"/") and len(line) < MAX_PACKET_BYTES:
                self._handle_packet(now_ns + RESPONSE_TIME_NS, line[1:].decode("latin-1"))

    def advance_to(self, now_ns: int) -> list[TimedChunk]:
        """Return the timestamped bytes written since the last call, up to `now_ns`."""
        self._to_device_s(now_ns)
        written, self._written = self._written, []
        return written

    def _to_device_s(self, time_ns: int) -> float:
        self._origin_ns = time_ns if self._origin_ns is None else self._origin_ns
        return (time_ns - self._origin_ns) / self._second_ns

    def _handle_packet(self, time_ns: int, text: str) -> None:
        body, has_checksum = split_checksum(text)
        if body is None or not (request := REQUEST_PATTERN.fullmatch(body)):
            return
        address, axis, message_id, command = request.groups("0")
        if int(address) > 1:
            return
        parts, self._parts = self._parts, []
        continuation = f"cont {len(parts)} "
        parts = parts if command.startswith(continuation) else []
        parts.append(command.removeprefix(continuation).removesuffix("\\"))
        if command.endswith("\\"):
            self._parts = parts
            return
        outcome = self._execute_command(time_ns, int(axis), " ".join(parts))
        reply = f"01 {int(axis)} " + f"{int(message_id):02d} " * bool(request[3]) + outcome
        reply = append_checksum(reply) if has_checksum else reply
        self._written.append((time_ns, f"@{reply}\r\n".encode()))

    def _execute_command(self, time_ns: int, axis: int, command: str) -> str:
        """Execute `command`, and return the reply's outcome, status, warning flag and data."""
        controller = self.controller
        controller.advance_to(self._to_device_s(time_ns))
        try:
            outcome, data = "OK", controller.execute_command(axis, command.split())
        except CommandRejectedError as error:
            outcome, data = "RJ", str(error)
        return f"{outcome} {controller.format_status(axis)} {data}"
