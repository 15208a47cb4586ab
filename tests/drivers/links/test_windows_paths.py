"""Tests of the code paths that Windows takes, on stand-ins with its documented behaviour."""

import io
import math
import threading
import time
from contextlib import closing
from queue import Empty
from types import SimpleNamespace

import pytest
import serial

from hil.runtime.clocks import WallClock
from hil_drivers.core import waiting
from hil_drivers.core.clock import MS, SECOND
from hil_drivers.links.base import LinkError
from hil_drivers.links.serial_port import SerialLink

TIMER_TICK_NS = 15_625_000


class WindowsComPort(io.RawIOBase):
    """A port with no file descriptor, whose non-blocking write reports pending bytes as sent."""

    def __init__(self):
        self.timeout = self.write_timeout = self.in_waiting = 0
        self.can_send, self.sent = threading.Event(), b""

    def read(self, size):
        time.sleep(self.timeout)
        return b""

    def write(self, data):
        if self.can_send.wait(self.write_timeout):
            self.sent += data
        elif self.write_timeout:
            raise serial.SerialTimeoutException("Write timeout")
        return len(data)


@pytest.fixture
def com_port(monkeypatch):
    port = WindowsComPort()
    monkeypatch.setattr(serial, "serial_for_url", lambda *_, **__: port)
    return port


def test_com_port_gets_every_byte_in_order_before_it_closes(com_port):
    with closing(SerialLink("COM3", 115_200)) as link:
        for byte in range(100):
            link.write(0, bytes([byte]))  # none may block, although the port does
        com_port.can_send.set()
    assert com_port.sent == bytes(range(100))


@pytest.mark.parametrize("write_count", [1, 600], ids=["timeout", "backlog"])
def test_stalled_com_port_raises(com_port, write_count):
    def write_and_poll(link):
        for _ in range(write_count):
            link.write(0, b"x")
        for _ in range(3000 * (write_count == 1)):
            link.read(0)
            time.sleep(0.01)

    with closing(SerialLink("COM3", 115_200)) as link, pytest.raises(LinkError, match="no more"):
        write_and_poll(link)


def test_link_reads_a_port_without_a_descriptor():
    with closing(SerialLink("loop://", 115_200)) as link:
        link.write(0, b"echo")
        received, deadline_s = b"", time.monotonic() + 30
        while len(received) < 4 and time.monotonic() < deadline_s:
            received += b"".join(data for _, data in link.read(0))
            time.sleep(0.001)
    assert received == b"echo"


@pytest.mark.parametrize(("overrun_s", "is_on_time"), [(0, False), (0.016, True)])
def test_wall_clock_is_on_time_with_a_coarse_timer(monkeypatch, overrun_s, is_on_time):
    """Time is simulated. A wait on the queue ends at a timer tick, and a sleep ends on time."""
    host = SimpleNamespace(now_ns=0)

    def sleep(duration_s):
        host.now_ns += math.ceil(duration_s * SECOND)

    def wait_on_empty_queue(timeout):
        sleep(timeout)
        host.now_ns += -host.now_ns % TIMER_TICK_NS if timeout else 0
        raise Empty

    monkeypatch.setattr(waiting, "TIMEOUT_OVERRUN_S", overrun_s)
    monkeypatch.setattr(waiting, "time", SimpleNamespace(sleep=sleep))
    clock = WallClock(SimpleNamespace(read_run_ns=lambda: host.now_ns))
    clock._completed = SimpleNamespace(get=wait_on_empty_queue)
    for time_ms in (10, 20, 30, 100, 103, 400):
        clock.wait_until(time_ms * MS)
    clock.run(401 * MS)
    assert (max(clock.lateness_ns) < MS // 100) == is_on_time
