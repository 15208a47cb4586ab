"""The Arduino sketch as a beam gate, in lockstep on simavr, with its pin as ground truth."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest

from hil_drivers.core.clock import MS, SECOND
from hil_drivers.devices.hifu import HifuCommand
from hil_drivers.devices.serial_protocol.drivers import SerialHifuDriver
from hil_drivers.devices.serial_protocol.messages import (
    COMMAND_HEADER,
    FLAG_ACTIVE,
    MessageType,
    pack_floats,
)
from hil_drivers.links.simulated import ByteFault
from simulated_uno import GATE_PIN

BEAM_ON = HifuCommand(np.ones(3), True, 50)


@pytest.fixture
def connect_gate(connect_uno, gate_build):
    """Return a factory of a gate and its harness. The gate's clock wraps at about 200 ms."""
    return partial(connect_uno, gate_build, partial(SerialHifuDriver, centre_mm=np.zeros(3)))


def get_edges_ns(uno):
    """Return the times of the gate pin's edges. The first one rises, and they alternate."""
    return uno.get_edges(GATE_PIN)[0]


def test_pin_switches_when_predicted_and_as_reported(connect_gate):
    uno, harness = connect_gate()
    states = harness.run_for_ms(400, lambda n: HifuCommand(np.ones(3), n % 8 < 4, n))
    switches = [b for a, b in pairwise(states) if a.beam_on != b.beam_on]
    assert [(s.sequence, s.power_w) for s in switches] == [(n, n) for n in range(0, 40, 4)]
    assert get_edges_ns(uno) == pytest.approx([s.time_ns for s in switches], abs=0.2 * MS)
    assert get_edges_ns(uno) == pytest.approx(harness.expected_ns[::4], abs=0.5 * MS)


def test_focus_is_fixed_by_first_beam_on(connect_gate):
    _, harness = connect_gate()
    states = harness.run_for_ms(100, lambda n: HifuCommand(np.array([n, 0, 0.0]), n >= 3))
    assert {state.focus_mm[0] for state in states if state.beam_on} == {3}


@pytest.mark.parametrize("direction", ["to_device", "from_device", "both"])
def test_pin_drops_in_outage_and_rises_after_it(connect_gate, direction):
    outage = ByteFault("missing", 150 * MS, 400 * MS, 1, direction)
    uno, harness = connect_gate(faults=[outage])
    harness.run_for_ms(700, BEAM_ON)
    _, off_ns, on_again_ns = get_edges_ns(uno)
    assert 100 * MS < off_ns - outage.start_ns <= harness.driver.beam_off_timeout_ns < 250 * MS
    assert on_again_ns > outage.end_ns


@pytest.mark.parametrize("drift_ppm", [-5000, 5000])
def test_pin_drops_at_deadline_across_clock_wrap(connect_gate, drift_ppm):
    uno, harness = connect_gate(drift_ppm, faults=[ByteFault("missing", 180 * MS, SECOND, 1)])
    harness.driver.set_deadline(220 * MS)
    harness.run_for_ms(600, BEAM_ON)
    _, off_ns = get_edges_ns(uno)
    assert 220 * MS < off_ns <= 220 * MS + harness.driver.beam_off_delay_ns
    assert harness.driver.session.clock.to_device(off_ns) > 2**32 * 1000


def test_watchdog_drops_pin_without_deadline(connect_gate):
    uno, harness = connect_gate()
    body = COMMAND_HEADER.pack(0, FLAG_ACTIVE) + pack_floats(0, 0, 0, 1)
    harness.driver.session.write_message(MessageType.COMMAND, body)
    harness.run_for_ms(200)
    assert np.diff(get_edges_ns(uno)) == pytest.approx([120 * MS], abs=2 * MS)
    assert harness.driver.session.watchdog_trip_count == 1


def test_command_past_its_deadline_does_not_raise_pin(connect_gate):
    uno, harness = connect_gate()
    harness.driver.set_deadline(harness.now_ns)
    assert harness.run_for_ms(100, BEAM_ON)[-1].sequence > 5
    assert len(get_edges_ns(uno)) == 0


@pytest.mark.parametrize(
    ("message_type", "body"),
    [
        (MessageType.HALT, b""),
        (MessageType.HELLO, b""),
        (MessageType.COMMAND, COMMAND_HEADER.pack(9, FLAG_ACTIVE) + pack_floats(0, np.nan, 0, 1)),
    ],
    ids=["halt", "hello", "non-finite"],
)
def test_message_drops_pin(connect_gate, message_type, body):
    uno, harness = connect_gate()
    harness.run_for_ms(50, BEAM_ON)
    harness.run_tick()
    harness.driver.session.write_message(message_type, body)
    harness.run_tick()
    _, off_ns = get_edges_ns(uno)
    assert off_ns > harness.now_ns - harness.tick_ns


def test_reset_drops_pin_until_new_handshake(connect_gate):
    uno, harness = connect_gate(resets_ns=[100 * MS])
    harness.run_for_ms(600, BEAM_ON)
    _, off_ns, on_again_ns = get_edges_ns(uno)
    assert off_ns == pytest.approx(100 * MS, abs=0.1 * MS)
    assert (harness.driver.session.reset_count, on_again_ns > 130 * MS) == (1, True)


def test_hardware_watchdog_drops_pin_when_firmware_hangs(connect_gate):
    uno, harness = connect_gate()
    harness.run_for_ms(50, BEAM_ON)
    uno.set_limit_switch(0, is_closed=False)  # raises pin 9, on which this build hangs
    hung_ns = harness.now_ns
    harness.run_for_ms(100, BEAM_ON)
    _, off_ns = get_edges_ns(uno)
    assert off_ns - hung_ns == pytest.approx(64 * MS, abs=3 * MS)
