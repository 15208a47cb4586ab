"""Serving an emulator in wall-clock time on a pty or a loopback socket."""

import os
import select
import socket
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from time import monotonic_ns
from typing import NamedTuple, Protocol, runtime_checkable

from hil_drivers.core.clock import MS, SECOND
from hil_drivers.core.errors import InputError
from hil_drivers.core.waiting import wait_briefly
from hil_drivers.links.base import Emulator
from hil_drivers.links.simulated import MemoryLink

MAX_READ_BYTES = 4096

POLL_INTERVAL_NS = MS // 2  # the longest sleep, which bounds the delay of the emulator's output


class Pty:
    """The device end of a pseudo-terminal, whose client end has the path `name`.

    It keeps the client end open too, so that clients can disconnect and reconnect.
    """

    def __init__(self) -> None:
        if sys.platform == "win32":
            raise InputError("Windows has no pty. Set `tcp_port` to use a socket.")
        import tty

        self._device_fd, self._client_fd = os.openpty()
        tty.setraw(self._client_fd)
        os.set_blocking(self._device_fd, False)
        self.name = os.ttyname(self._client_fd)

    def read(self, timeout_s: float) -> bytes:
        """Return the bytes available within `timeout_s`, which may be none."""
        with suppress(BlockingIOError):
            if select.select([self._device_fd], [], [], timeout_s)[0]:
                return os.read(self._device_fd, MAX_READ_BYTES)
        return b""

    def write(self, data: bytes) -> None:
        """Write `data` without blocking. Bytes that do not fit the buffer are discarded."""
        with suppress(BlockingIOError):
            os.write(self._device_fd, data)

    def close(self) -> None:
        """Close both ends of the pseudo-terminal."""
        os.close(self._device_fd)
        os.close(self._client_fd)


class LoopbackServer:
    """A TCP server on 127.0.0.1 for one client at a time. A `port` of 0 selects a free port."""

    def __init__(self, port: int) -> None:
        try:
            self._server = socket.create_server(("127.0.0.1", port))
        except (OSError, OverflowError) as error:
            raise InputError(f"Cannot listen on port {port}; choose another. ({error})") from None
        self._client: socket.socket | None = None
        self.name = f"socket://127.0.0.1:{self._server.getsockname()[1]}"

    def read(self, timeout_s: float) -> bytes:
        """Accept a client or return its bytes, waiting for at most `timeout_s`."""
        if not select.select([self._client or self._server], [], [], timeout_s)[0]:
            return b""
        if not self._client:
            self._client = self._server.accept()[0]
            self._client.setblocking(False)
            self._client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            return b""
        with suppress(ConnectionError):
            if data := self._client.recv(MAX_READ_BYTES):
                return data
        self._disconnect_client()
        return b""

    def write(self, data: bytes) -> None:
        """Send `data` without blocking. It is discarded if there is no client or buffer space."""
        if self._client:
            with suppress(BlockingIOError, ConnectionError):
                self._client.send(data)

    def close(self) -> None:
        """Disconnect the client and stop listening."""
        self._disconnect_client()
        self._server.close()

    def _disconnect_client(self) -> None:
        if self._client:
            self._client.close()
        self._client = None


class EmulatorEvent(NamedTuple):
    """An observable change in an emulated device, such as the beam turning on."""

    time_ns: int  # on the clock that runs the emulator
    description: str


@runtime_checkable
class EventLoggingEmulator(Protocol):
    """An emulator that logs its observable changes in `events`."""

    events: list[EmulatorEvent]


def serve_emulator(
    emulator: Emulator,
    baud: int,
    on_port: Callable[[str], object],
    on_event: Callable[[EmulatorEvent], object] = lambda event: None,
    tcp_port: int | None = None,
    should_stop: Callable[[], bool] = lambda: False,
) -> None:
    """Run `emulator` on `time.monotonic_ns` behind a port of `baud`, until `should_stop()`.

    The port is a loopback socket on `tcp_port` (0 selects a free port). If `tcp_port` is None it is
    a new pty, or a free socket on a system without ptys. `on_port` receives the port's name once it
    is open, and `on_event` each of the emulator's events.
    """
    link = MemoryLink(emulator, baud)
    events = emulator.events if isinstance(emulator, EventLoggingEmulator) else []
    use_pty = tcp_port is None and hasattr(os, "openpty")
    port = Pty() if use_pty else LoopbackServer(tcp_port or 0)
    with closing(port):
        link.read(monotonic_ns())
        on_port(port.name)
        while not should_stop():
            _transfer_bytes(port, link)
            while events:
                on_event(events.pop(0))


def _transfer_bytes(port: Pty | LoopbackServer, link: MemoryLink) -> None:
    """Wait briefly for input, then exchange pending bytes between `port` and `link`."""
    due_ns = link.next_arrival_ns
    timeout_ns = (
        POLL_INTERVAL_NS
        if due_ns is None
        else min(max(due_ns - monotonic_ns(), 0), POLL_INTERVAL_NS)
    )
    data = wait_briefly(port.read, timeout_ns / SECOND)
    now_ns = monotonic_ns()
    if data:
        link.write(now_ns, data)
    for _, reply in link.read(now_ns):
        port.write(reply)
