"""TCP connections that send OpenIGTLink messages, and receive timestamped images."""

import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

from pydantic import Field

from hil_drivers.core.errors import InputError
from hil_drivers.core.options import Options
from hil_drivers.devices.openigtlink.messages import (
    IgtlMessage,
    IgtlStreamParser,
    ProtocolError,
    SliceImage,
    decode_image,
)

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 18944
RETRY_INTERVAL_S = 0.1  # between connection attempts; it delays no message
CONNECT_TIMEOUT_S = 1.0
MAX_PEERS = 8

CLOSE_TIMEOUT_S = 0.2  # for a reader to receive the last message

READ_BYTES = 2**20


class TcpAddress(Options):
    """The TCP address to listen on or to connect to."""

    host: str = Field(
        LOOPBACK,
        min_length=1,
        description="The IPv4 address to listen on, or to connect to. There is no "
        "authentication, so use a non-loopback address only on a closed network.",
    )
    port: int = Field(
        DEFAULT_PORT, ge=0, le=65_535, description="The TCP port; 0 listens on any free port."
    )
    connect: bool = Field(
        False, description="Connect to a server at this address, instead of listening."
    )


class TcpEndpoint:
    """A TCP server or client at `address`.

    It calls `serve` with each connection, on a separate thread, and closes the connection
    afterwards.
    """

    def __init__(self, address: TcpAddress, serve: Callable[[socket.socket], None]) -> None:
        self._serve, self._closed = serve, threading.Event()
        self._peers: dict[socket.socket, threading.Thread] = {}
        self._socket_address, self._listener = _open_listener(address)
        self.name = "{}:{}".format(*self._socket_address)
        self.description = f"{'listening on' if self._listener else 'connecting to'} {self.name}"
        self._connector = threading.Thread(
            target=self._connect_continuously, name=self.name, daemon=True
        )
        self._connector.start()

    def close(self, timeout_s: float = 0) -> None:
        """Stop connecting, and give each open connection `timeout_s` to end before closing it."""
        self._closed.set()
        self._connector.join()
        if self._listener:
            self._listener.close()
        for peer, thread in self._peers.copy().items():
            thread.join(timeout_s)
            with suppress(OSError):
                peer.shutdown(socket.SHUT_RDWR)
            thread.join()

    def _connect_continuously(self) -> None:
        while not self._closed.is_set():
            try:
                peer = self._open_connection()
            except OSError:
                self._closed.wait(RETRY_INTERVAL_S)
                continue
            if peer:
                self._peers[peer] = threading.Thread(
                    target=self._serve_peer, args=[peer], daemon=True
                )
                self._peers[peer].start()

    def _open_connection(self) -> socket.socket | None:
        if len(self._peers) >= (MAX_PEERS if self._listener else 1):
            self._closed.wait(RETRY_INTERVAL_S)
            return None
        if not self._listener:
            self._closed.wait(RETRY_INTERVAL_S)
            return socket.create_connection(self._socket_address, CONNECT_TIMEOUT_S)
        readable = select.select([self._listener], [], [], RETRY_INTERVAL_S)[0]
        return self._listener.accept()[0] if readable else None

    def _serve_peer(self, peer: socket.socket) -> None:
        with peer, suppress(OSError):
            peer.settimeout(None)
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            self._serve(peer)
        del self._peers[peer]


def _open_listener(address: TcpAddress) -> tuple[tuple[str, int], socket.socket | None]:
    if address.connect and not address.port:
        raise InputError(
            "Cannot connect to port 0, which is for listening. Give the server's port."
        )
    try:
        socket_address = socket.gethostbyname(address.host), address.port
        if address.connect:
            return socket_address, None
        listener = socket.create_server(socket_address)
    except (OSError, UnicodeError, TypeError) as error:
        raise InputError(
            f"Cannot use {address.host}:{address.port}. Check the host, and close any program "
            f"that listens on that port or pick another. ({error})"
        ) from None
    listener.setblocking(False)
    return listener.getsockname(), listener


class IgtlSender:
    """Sends messages to every reader at `address`, without blocking.

    A slow reader gets only the newest `backlog` messages. `buffer_bytes` sets the size of the
    socket's send buffer.
    """

    def __init__(self, address: TcpAddress, backlog: int, buffer_bytes: int | None = None) -> None:
        self._backlog, self._buffer_bytes = backlog, buffer_bytes
        self._unsent: dict[socket.socket, deque[bytes]] = {}
        self._condition, self._closed = threading.Condition(), False
        self.endpoint = TcpEndpoint(address, self._send_queued)

    @property
    def has_reader(self) -> bool:
        """Whether any reader is connected."""
        return bool(self._unsent)

    def send_message(self, data: bytes) -> None:
        """Queue `data` for every connected reader."""
        with self._condition:
            for unsent in self._unsent.values():
                unsent.append(data)
            self._condition.notify_all()

    def close(self) -> None:
        """Give the readers a short time to receive what is queued, then close the connections."""
        with self._condition:
            self._closed = True
            self._condition.notify_all()
        self.endpoint.close(CLOSE_TIMEOUT_S)

    def _send_queued(self, reader: socket.socket) -> None:
        if self._buffer_bytes:
            reader.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, self._buffer_bytes)
        with self._condition:
            unsent = self._unsent.setdefault(reader, deque(maxlen=self._backlog))
        try:
            while data := self._wait_for_message(unsent):
                reader.sendall(data)
        finally:
            with self._condition:
                del self._unsent[reader]
        reader.setblocking(False)
        with suppress(OSError):  # closing with unread input would discard the last message
            reader.recv(2**20)

    def _wait_for_message(self, unsent: deque[bytes]) -> bytes:
        with self._condition:
            self._condition.wait_for(lambda: unsent or self._closed)
            return unsent.popleft() if unsent else b""


class ImageArrival(NamedTuple):
    """A received image, or the reason why it is unusable. Times are on `time.monotonic_ns`."""

    time_ns: int
    # The sender's timestamp, if it gave one. It is offset by any error of the sender's clock.
    timestamp_ns: int | None = None
    image: SliceImage | None = None
    problem: str = ""


class IgtlReceiver:
    """Queues every image that some OpenIGTLink devices send to `address`.

    Those are the named `devices`, or else the first one to send a valid image.
    """

    def __init__(self, address: TcpAddress, devices: Sequence[str] = ()) -> None:
        self.devices = tuple(devices)
        self.skipped: set[tuple[str, str]] = set()  # up to eight ignored (type, device) pairs
        self._arrivals: SimpleQueue[ImageArrival | None] = SimpleQueue()
        self.endpoint = TcpEndpoint(address, self._receive_messages)

    def wait_for_arrival(self, timeout_s: float | None = None) -> ImageArrival | None:
        """Wait for the next arrival. Return None after `timeout_s`, or once closed."""
        try:
            return self._arrivals.get(timeout=timeout_s)
        except Empty:
            return None

    def close(self) -> None:
        """Close the connections, and wake a caller that is waiting for an arrival."""
        self.endpoint.close()
        self._arrivals.put(None)

    def _receive_messages(self, sender: socket.socket) -> None:
        parser = IgtlStreamParser()
        try:
            with suppress(OSError):
                while data := sender.recv(READ_BYTES):
                    now_ns, epoch_ns = time.monotonic_ns(), time.time_ns()
                    for message in parser.parse_bytes(data):
                        self._handle_message(message, now_ns, now_ns - epoch_ns)
            if parser.pending:
                raise ProtocolError("the connection ended in the middle of it")
        except ProtocolError as error:
            self._arrivals.put(ImageArrival(time.monotonic_ns(), problem=str(error)))

    def _handle_message(self, message: IgtlMessage, now_ns: int, epoch_offset_ns: int) -> None:
        if message.type != "IMAGE" or (self.devices and message.device not in self.devices):
            if len(self.skipped) < 8:
                self.skipped = self.skipped | {(message.type, message.device)}
            return
        timestamp_ns = message.timestamp_ns + epoch_offset_ns if message.timestamp_ns else None
        try:
            arrival = ImageArrival(now_ns, timestamp_ns, decode_image(message.extract_content()))
            self.devices = self.devices or (message.device,)
        except ProtocolError as error:
            arrival = ImageArrival(now_ns, problem=str(error))
        self._arrivals.put(arrival)
