import subprocess
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from hil_drivers.core.clock import MS
from hil_drivers.core.errors import InputError
from hil_drivers.devices.hifu import HifuCommand
from hil_drivers.devices.serial_protocol.drivers import SerialHifuDriver
from hil_drivers.links.base import LinkError, wait_for_handshake
from hil_drivers.links.serial_port import SerialLink
from hil_drivers.links.simulated import ByteFault, FaultyLink, MemoryLink
from hil_simulators.devices.transducer import Transducer
from hil_simulators.emulators.devices import HifuEmulator
from hil_simulators.emulators.firmware import EmulatedBoard
from hil_simulators.emulators.process import EmulatorProcess
from hil_simulators.emulators.server import Pty

BAUD = 115_200
make_hifu_emulator = partial(HifuEmulator, Transducer.Options())

HIFU_CLIENT = Path(__file__).with_name("hifu_client.py")


class EchoEmulator:
    def __init__(self):
        self.written = []

    def receive_bytes(self, now_ns, data):
        self.written.append((now_ns, data))

    def advance_to(self, now_ns):
        written, self.written = self.written, []
        return written


def wait_until(condition):
    deadline_s = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.005)


def get_event_names(process):
    return [event.description for event in process.events]


def start_hifu_client(port=""):
    return subprocess.Popen(
        [sys.executable, HIFU_CLIENT, port], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def test_memory_link_queues_bytes_in_both_directions():
    link = MemoryLink(EchoEmulator(), 10_000)
    link.write(-50 * MS, b"abc")
    link.write(-49 * MS, b"d")
    assert link.read(-44 * MS - 1) == []
    assert link.read(0) == [(-44 * MS, b"abc"), (-43 * MS, b"d")]


@pytest.mark.parametrize("kind", ["corrupt", "split", "missing"])
def test_byte_fault_is_seeded_and_limited_to_its_interval(kind):
    def run_echo(seed, now_ns):
        link = FaultyLink(
            MemoryLink(EchoEmulator(), BAUD), [ByteFault(kind, 0, 50 * MS, 0.1)], seed
        )
        link.write(now_ns, bytes(range(99)))
        return [data for ms in range(100) for _, data in link.read(now_ns + ms * MS)]

    assert run_echo(1, 0) == run_echo(1, 0) != run_echo(2, 0)
    assert run_echo(1, 50 * MS) == [bytes(range(99))]
    assert (b"".join(run_echo(1, 0)) == bytes(range(99))) == (kind == "split")


def test_open_error_names_port_and_fix(tmp_path):
    with pytest.raises(InputError, match=r"ttyNone. Check the cable"):
        SerialLink(str(tmp_path / "ttyNone"), BAUD)
    with (
        closing(Pty()) as pty,
        closing(SerialLink(pty.name, BAUD)),
        pytest.raises(InputError, match=f"{pty.name}. Another program"),
    ):
        SerialLink(pty.name, BAUD)


def test_stale_time_does_not_date_arrival_before_its_write():
    with closing(Pty()) as pty, closing(SerialLink(pty.name, BAUD)) as link:
        before_ns = time.monotonic_ns()
        link.read(before_ns)
        first_read_ns = time.monotonic_ns() - before_ns  # bounds the error of the link's offset
        time.sleep(0.05)
        written_ns = time.monotonic_ns()
        pty.write(b"x")
        arrivals = []
        wait_until(lambda: arrivals.extend(link.read(before_ns)) or arrivals)
    assert arrivals[0][0] >= written_ns - first_read_ns


def test_write_to_full_port_raises_without_blocking():
    with closing(Pty()) as pty, closing(SerialLink(pty.name, BAUD)) as link:
        link.write(0, bytes(300))
        with pytest.raises(LinkError, match="no more bytes"):
            list(map(link.write, range(9999), [bytes(300)] * 9999, strict=True))


def test_close_turns_beam_off_and_lost_port_raises():
    with EmulatorProcess(
        partial(make_hifu_emulator, EmulatedBoard(watchdog_ns=60_000 * MS)), BAUD
    ) as process:
        driver = SerialHifuDriver(link := SerialLink(process.port, BAUD), 10 * MS, np.zeros(3))
        driver.send(
            wait_for_handshake(driver, link, time.monotonic_ns), HifuCommand(np.zeros(3), True)
        )
        wait_until(
            lambda: driver.poll(time.monotonic_ns()) and get_event_names(process) == ["beam on"]
        )
        driver.close()
        wait_until(lambda: get_event_names(process) == ["beam on", "beam off"])
        link = SerialLink(process.port, BAUD)
    with closing(link), pytest.raises(LinkError, match=process.port):
        wait_until(lambda: link.read(0) is None)


@pytest.mark.parametrize("tcp_port", [None, 0], ids=["pty", "socket"])
def test_watchdog_ends_killed_client_beam_and_next_client_connects(tcp_port):
    with EmulatorProcess(make_hifu_emulator, BAUD, tcp_port) as process:
        with start_hifu_client(process.port) as client:
            try:
                wait_until(lambda: get_event_names(process)[-1:] == ["beam on"])
            finally:
                client.kill()
        wait_until(lambda: get_event_names(process)[-2:] == ["watchdog tripped", "beam off"])
        link = SerialLink(process.port, BAUD)
        with closing(SerialHifuDriver(link, 10 * MS, np.zeros(3))) as driver:
            state = driver.poll(wait_for_handshake(driver, link, time.monotonic_ns))[-1]
    assert (state.beam_on, state.sequence) == (False, -1)


def test_emulator_process_does_not_rerun_unguarded_script():
    completed = subprocess.run(
        [sys.executable, HIFU_CLIENT, "--once"], capture_output=True, text=True, timeout=60
    )
    assert (completed.stdout, completed.stderr) == ("once\n", "")


def test_emulator_trips_watchdog_and_exits_after_parent_is_killed():
    with start_hifu_client() as parent:
        try:
            assert b"beam on" in parent.stdout.readline()
        finally:
            parent.kill()
        output = parent.communicate(timeout=30)[0]  # the pipe closes when the emulator ends
    assert b"watchdog tripped" in output
    assert b"beam off" in output.splitlines()[-1]
