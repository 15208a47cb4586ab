"""The byte-stream interface between a driver and a device, and waiting for a handshake."""

import time
from collections.abc import Callable
from typing import Protocol

from hil_drivers.core.clock import MS, SECOND
from hil_drivers.core.errors import InputError

TimedChunk = tuple[int, bytes]  # (arrival time of the last byte in ns, data)


class LinkError(Exception):
    """The link failed, as when its cable is unplugged. The message names the port."""


class Link(Protocol):
    """The host's end of a non-blocking byte stream to a device."""

    name: str
    baud: int

    def write(self, now_ns: int, data: bytes) -> None:
        """Queue `data` for transmission at `now_ns`, without blocking."""

    def read(self, now_ns: int) -> list[TimedChunk]:
        """Return the chunks received since the last read, timestamped on the clock of `now_ns`."""

    def close(self) -> None:
        """Release the port."""


class Emulator(Protocol):
    """The device's end of a link. Its time may start at any value, and never decreases."""

    def receive_bytes(self, now_ns: int, data: bytes) -> None:
        """Process `data`, which arrives from the host at `now_ns`."""

    def advance_to(self, now_ns: int) -> list[TimedChunk]:
        """Run up to `now_ns`, and return the chunks written since the last call."""

    def reset_device(self, now_ns: int) -> None:
        """Reset the device to its power-on state at `now_ns`."""


def compute_transmission_ns(byte_count: int, baud: int) -> int:
    """Return the time in ns to transmit `byte_count` bytes at `baud`, at ten bits a byte (8N1)."""
    return byte_count * 10 * SECOND // baud


class ConnectableDriver(Protocol):
    """A driver that completes its handshake as it is polled."""

    @property
    def ready(self) -> bool:
        """Whether the handshake is complete."""

    def poll(self, now_ns: int) -> object:
        """Exchange messages with the device at `now_ns`."""


def wait_for_handshake(
    driver: ConnectableDriver,
    link: Link,
    wall_clock: Callable[[], int] | None = None,
    start_ns: int = 0,
    timeout_ns: int = 6 * SECOND,  # opening its port restarts an Arduino
) -> int:
    """Poll `driver` until it is ready, and return that time in ns.

    On failure, or after `timeout_ns`, close `link` and raise `InputError`. Time is virtual and
    starts at `start_ns`, unless a `wall_clock` such as `time.monotonic_ns` is given.
    """
    now_ns = wall_clock() if wall_clock else start_ns
    deadline_ns = now_ns + timeout_ns
    try:
        while now_ns <= deadline_ns:
            driver.poll(now_ns)
            if driver.ready:
                return now_ns
            if wall_clock:
                time.sleep(MS / SECOND)
            now_ns = wall_clock() if wall_clock else now_ns + MS
        raise InputError(
            f"No handshake from {link.name} within {timeout_ns / SECOND:g} s. Check that the "
            f"device is on, is of this kind and runs at {link.baud} baud."
        )
    except (InputError, LinkError) as error:
        link.close()
        raise InputError(str(error)) from None
