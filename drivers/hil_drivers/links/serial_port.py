"""A link through a real serial port, a pseudo-terminal or a socket."""

import select
import socket
import threading
from collections import deque
from contextlib import suppress
from queue import SimpleQueue
from time import monotonic_ns

import serial

from hil_drivers.core.errors import InputError
from hil_drivers.links.base import LinkError, TimedChunk

READ_TIMEOUT_S = 0.05  # bounds how long the reader thread takes to notice a closed link
WRITE_TIMEOUT_S = 1.0  # of a blocking write, on a port with no file descriptor
MAX_BUFFER_BYTES = 4096  # in one read, or queued for a port that accepts no data
MAX_QUEUED_WRITES = 500  # for the writer thread
STALLED_PORT = "the port accepts no more bytes"
OPEN_ERROR_HINTS = {
    "lock": "Another program has it open; close that one.",
    "busy": "Another program has it open; close that one.",
    "denied": "Close any program that has it open. On Linux, join the port's group (dialout).",
    "refused": "Nothing listens there; start the emulator first.",
}
DEFAULT_OPEN_ERROR_HINT = (
    "Check the cable, and the name: /dev/ttyACM0, COM3 or socket://127.0.0.1:PORT."
)


class SerialLink:
    """A link through `port`, which is a device name or a pyserial URL.

    A thread timestamps arrivals on the monotonic clock, and `read` converts those times to the
    caller's clock. A port with no file descriptor, as on Windows, is written by a second thread:
    pyserial's non-blocking write there reports bytes as sent that are still pending.
    """

    def __init__(self, port: str, baud: int) -> None:
        self.name, self.baud = port, baud
        self._port = _open_port(port, baud)
        self._selectable = _has_descriptor(self._port)
        self._arrivals: deque[TimedChunk] = deque()
        self._clock_offset_ns = -(2**63)
        self._unsent = b""
        self._outbox: SimpleQueue[bytes] = SimpleQueue()  # for the writer thread; b"" ends it
        self._failure: object = None
        self._writer = threading.Thread(target=self._write_continuously, name=port, daemon=True)
        if not self._selectable:
            self._port.timeout, self._port.write_timeout = READ_TIMEOUT_S, WRITE_TIMEOUT_S
            self._writer.start()
        self._reader = threading.Thread(target=self._read_continuously, name=port, daemon=True)
        self._reader.start()

    def write(self, now_ns: int, data: bytes) -> None:
        self._unsent += data
        self._flush_unsent()
        self._raise_failure()

    def read(self, now_ns: int) -> list[TimedChunk]:
        arrivals = [self._arrivals.popleft() for _ in range(len(self._arrivals))]
        # `now_ns` is stale if the caller was preempted, and would date the arrivals too early.
        clock_offset_ns = max(self._clock_offset_ns, now_ns - monotonic_ns())
        self._clock_offset_ns = clock_offset_ns
        self._flush_unsent()
        if not arrivals:
            self._raise_failure()
        return [(timestamp_ns + clock_offset_ns, data) for timestamp_ns, data in arrivals]

    def close(self) -> None:
        self._flush_unsent()
        if self._writer.is_alive():
            self._outbox.put(b"")
            self._writer.join(WRITE_TIMEOUT_S)  # the last bytes may be a command to stop
        self._failure = self._failure or "it is closed"
        self._reader.join()
        with suppress(OSError):
            self._port.close()

    def _flush_unsent(self) -> None:
        if self._failure or not self._unsent:
            return
        try:
            if not self._selectable:
                self._outbox.put(self._unsent)
                self._unsent = b""
            # pyserial busy-waits on a full port, even with a write timeout of 0.
            elif select.select([], [self._port], [], 0)[1]:
                self._unsent = self._unsent[self._port.write(self._unsent) :]
        except OSError as error:
            self._failure = error
        if len(self._unsent) > MAX_BUFFER_BYTES or self._outbox.qsize() > MAX_QUEUED_WRITES:
            self._failure = STALLED_PORT

    def _write_continuously(self) -> None:
        try:
            while (data := self._outbox.get()) and not self._failure:
                self._port.write(data)
        except Exception as error:
            is_stalled = isinstance(error, serial.SerialTimeoutException)
            self._failure = self._failure or (STALLED_PORT if is_stalled else error)

    def _read_continuously(self) -> None:
        try:
            while not self._failure:
                if data := self._wait_for_bytes():
                    self._arrivals.append((monotonic_ns(), data))
        except Exception as error:  # a disconnect raises many types, depending on the platform
            self._failure = error

    def _wait_for_bytes(self) -> bytes:
        if not self._selectable:
            return self._port.read(self._port.in_waiting or 1)
        select.select([self._port], [], [], READ_TIMEOUT_S)
        return self._port.read(MAX_BUFFER_BYTES)

    def _raise_failure(self) -> None:
        if self._failure:
            raise LinkError(f"The link to {self.name} is lost: {self._failure}")


def _open_port(name: str, baud: int) -> serial.Serial:
    try:
        port = serial.serial_for_url(name, baud, timeout=0, write_timeout=0, exclusive=True)
    except (OSError, ValueError) as error:
        cause = str(error).replace(name, "").lower()
        hint = next(
            (hint for word, hint in OPEN_ERROR_HINTS.items() if word in cause),
            DEFAULT_OPEN_ERROR_HINT,
        )
        raise InputError(f"Cannot open the port {name}. {hint} ({error})") from None
    with suppress(AttributeError, NotImplementedError, OSError, ValueError):
        port.set_low_latency_mode(True)  # or an FTDI adapter holds bytes for 16 ms
    if connection := getattr(port, "_socket", None):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return port


def _has_descriptor(port: serial.Serial) -> bool:
    """Return whether `port` has a file descriptor. A Windows COM port has none."""
    try:
        return port.fileno() >= 0
    except OSError:
        return False
