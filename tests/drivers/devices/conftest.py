"""A harness that runs a driver on a mock, an in-memory emulator or a pseudo-terminal."""

import time
from functools import partial

import numpy as np
import pytest

from hil_drivers.core.clock import MS, SECOND
from hil_drivers.links.base import wait_for_handshake
from hil_drivers.links.serial_port import SerialLink
from hil_drivers.links.simulated import FaultyLink, MemoryLink
from hil_simulators.emulators.firmware import EmulatedBoard
from hil_simulators.emulators.process import EmulatorProcess

BAUD, TICK_NS = 460_800, 10 * MS


class DriverHarness:
    """Polls a driver at every tick and sends it a command.

    A callable command is called with the number of commands sent so far.
    """

    def __init__(self, driver, now_ns=0, tolerance_ns=0, uses_wall_clock=False, tick_ns=TICK_NS):
        self.driver, self.now_ns, self.tolerance_ns = driver, now_ns, tolerance_ns
        self.uses_wall_clock, self.tick_ns = uses_wall_clock, tick_ns
        self.states, self.expected_ns = [], []

    def run_tick(self, command=None):
        if self.uses_wall_clock:
            time.sleep(self.tick_ns / SECOND)
        self.now_ns = time.monotonic_ns() if self.uses_wall_clock else self.now_ns + self.tick_ns
        states = self.driver.poll(self.now_ns)
        self.states += states
        if command is not None:
            command_count = len(self.expected_ns)
            self.expected_ns.append(self.driver.acts_at(self.now_ns))
            sequence = self.driver.send(
                self.now_ns, command(command_count) if callable(command) else command
            )
            assert sequence == command_count
        return states

    def run_for_ms(self, duration_ms, command=None):
        return [
            state
            for _ in range(duration_ms * MS // self.tick_ns)
            for state in self.run_tick(command)
        ]

    def run_until(self, predicate, command=None):
        for _ in range(1000):
            if matches := [state for state in self.run_tick(command) if predicate(state)]:
                return matches[0]
        pytest.fail("no readback satisfied the predicate within 1000 ticks")

    def run_until_settled(self, command):
        """Send `command` until the leaves have followed it and stopped, and return that state."""
        first = len(self.expected_ns)
        self.run_until(lambda state: state.sequence >= first, command)
        self.run_until(lambda state: state.sequence >= first + 4, command)
        return self.run_until(
            lambda _: not np.ptp([s.leaves_mm for s in self.states[-3:]], 0).any(), command
        )

    def compute_median_lateness_ns(self, states):
        """Return the median time from `acts_at` to each command's first readback in `states`."""
        first_times_ns = {state.sequence: state.time_ns for state in reversed(states)}
        return np.median([time_ns - self.expected_ns[n] for n, time_ns in first_times_ns.items()])


@pytest.fixture(scope="module")
def pty_port(make_emulator):
    """The port of an emulator shared by a module's tests.

    Its watchdog allows for a busy machine.
    """
    with EmulatorProcess(
        partial(make_emulator, board=EmulatedBoard(watchdog_ns=5 * SECOND)), BAUD
    ) as process:
        yield process.port


@pytest.fixture
def connect_in_memory():
    """A factory of harnesses on an in-memory link with faults. The handshake ends before time 0."""

    def connect_in_memory(device, make_driver, baud=BAUD, tick_ns=TICK_NS, **faults):
        link = FaultyLink(MemoryLink(device, baud), **faults)
        driver = make_driver(link, tick_ns)
        now_ns = wait_for_handshake(driver, link, start_ns=-300 * MS)
        return DriverHarness(driver, now_ns, MS // 50, tick_ns=tick_ns)

    return connect_in_memory


@pytest.fixture
def connect_to_serial_port(close_at_teardown):
    """A factory of harnesses on the wall clock."""

    def connect_to_serial_port(port, make_driver, baud=BAUD):
        link = SerialLink(port, baud)
        driver = close_at_teardown(make_driver(link, TICK_NS))
        now_ns = wait_for_handshake(driver, link, time.monotonic_ns)
        return DriverHarness(driver, now_ns, 100 * MS, uses_wall_clock=True)

    return connect_to_serial_port


@pytest.fixture(params=["mock", "memory", "pty"])
def make_harness(request, make_emulator, connect_in_memory, connect_to_serial_port):
    def make_harness(mock_driver, make_driver):
        if request.param == "mock":
            return DriverHarness(mock_driver)
        if request.param == "memory":
            return connect_in_memory(make_emulator(), make_driver)
        return connect_to_serial_port(request.getfixturevalue("pty_port"), make_driver)

    return make_harness
