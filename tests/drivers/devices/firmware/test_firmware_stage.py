"""The Arduino sketch as a stage, in lockstep on simavr, with its step pulses as ground truth."""

import numpy as np
import pytest

from hil_drivers.core.clock import MS, SECOND, US
from hil_drivers.core.errors import InputError
from hil_drivers.devices.serial_protocol.drivers import SerialStageDriver
from hil_drivers.devices.serial_protocol.messages import (
    COMMAND_HEADER,
    DEVICE_HEADER,
    FLAG_ACTIVE,
    HOST_HEADER,
    DeviceHeader,
    MessageType,
    SerialFrameParser,
    encode_frame,
    pack_floats,
)
from hil_drivers.devices.stage.base import StagePath
from hil_drivers.links.simulated import ByteFault
from simulated_uno import DIRECTION_PINS, STEP_PINS, SimulatedUno

STEPS_PER_MM = 200  # as in config.h
RAMP = StagePath(np.array([0.0, 2]), np.array([[0.0, 0, 0], [20, -10, 0]]))
HELLO = HOST_HEADER.pack(MessageType.HELLO, 0)


def make_command(position_mm, velocity_mm_per_s=(0, 0, 0), number=1):
    headers = HOST_HEADER.pack(MessageType.COMMAND, number) + COMMAND_HEADER.pack(0, FLAG_ACTIVE)
    return headers + pack_floats(position_mm, velocity_mm_per_s)


def send_messages(uno, start_ns, messages, period_ns=10 * MS):
    """Send `messages` from `start_ns`, one every `period_ns`, and return the replies' headers."""
    for index, message in enumerate(messages):
        uno.receive_bytes(start_ns + index * period_ns, encode_frame(message))
    data = b"".join(data for _, data in uno.advance_to(start_ns + len(messages) * period_ns))
    replies = SerialFrameParser().parse_bytes(data)
    return [DeviceHeader._make(DEVICE_HEADER.unpack_from(reply)) for reply in replies]


def get_true_mm(uno, times_ns):
    return uno.count_steps(np.array(times_ns)) / STEPS_PER_MM


def is_stationary(state):
    return not state.moving


@pytest.fixture
def uno(stage_build):
    """A stage that has received HELLO by time 0."""
    uno = SimulatedUno(stage_build)
    uno.advance_to(-20 * MS)
    send_messages(uno, -10 * MS, [HELLO])
    return uno


def test_reported_position_matches_pulses_at_full_speed_with_clock_drift(connect_uno, stage_build):
    uno, harness = connect_uno(stage_build, SerialStageDriver, drift_ppm=-5000)
    for position_mm in ([12, -12, 12], [-9.003, 7.007, 0]):
        harness.driver.move_to(harness.now_ns, np.array(position_mm))
        harness.run_until(is_stationary)
    true_mm = get_true_mm(uno, [state.time_ns for state in harness.states])
    assert np.abs([state.position_mm for state in harness.states] - true_mm).max() < 0.011
    assert true_mm[-1].tolist() == [-9.005, 7.005, 0]
    assert harness.driver.session.lost_report_count == 0


def test_pulses_keep_limits_under_random_setpoints(uno):
    setpoints = np.random.default_rng(0).normal(0, 40, (6, 2, 3))
    setpoints[:2], setpoints[2:5, 0] = [[3e38, 99, -99], [0, 1e30, 0]], [-99, -99, 99]
    headers = send_messages(uno, 0, [make_command(*row) for row in setpoints.repeat(50, axis=0)])
    true_mm = get_true_mm(uno, range(0, 3 * SECOND, 20 * MS))
    assert true_mm[:, 1].max() == -true_mm[:, 1].min() == np.abs(true_mm).max() == 25
    assert np.abs(np.diff(true_mm, axis=0)).max() / 0.02 == pytest.approx(50, abs=0.3)
    assert np.abs(np.diff(true_mm, 2, axis=0)).max() / 0.02**2 == pytest.approx(500, abs=26)
    assert set(np.diff([header.time_us for header in headers])) == {10_000}
    assert len(headers) >= 299  # so the timer has lost no tick
    for step_pin, direction_pin in zip(STEP_PINS, DIRECTION_PINS, strict=True):
        edges_ns, reversals_ns = uno.get_edges(step_pin)[0], uno.get_edges(direction_pin)[0]
        assert np.diff(edges_ns).min() >= 1900  # a DRV8825's pulse width
        assert np.abs(edges_ns[::2, None] - reversals_ns).min() >= 650  # its setup and hold time


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_setpoint_brakes_only_its_axis(uno, value):
    commands = [make_command([20, 20, 2])] * 5 + [make_command([value, 20, 2], [0, value, 0])] * 15
    headers = send_messages(uno, 0, commands)
    # 50 ms of acceleration at 500 mm/s², and as much braking.
    assert get_true_mm(uno, [200 * MS])[0] == pytest.approx([1.25, 1.25, 2], abs=0.01)
    assert not headers[-1].flags & FLAG_ACTIVE


def test_invalid_frames_are_ignored(stage_build):
    uno, random, command = (
        SimulatedUno(stage_build),
        np.random.default_rng(0),
        make_command([5] * 3),
    )
    uno.advance_to(0)
    assert send_messages(uno, 50 * MS, [command] * 2)[-1].type == MessageType.BOOTED
    send_messages(uno, 70 * MS, [HELLO])
    corrupted = bytearray(encode_frame(command))
    corrupted[-4] ^= 0x10
    uno.receive_bytes(80 * MS, bytes(corrupted) + random.bytes(2000) + b"\xff" * 300)
    wrong_messages = [command[:-1], command + b"\0", command * 3, HELLO + b"\0", b"\x7f\1\0", b"\1"]
    assert send_messages(uno, 300 * MS, wrong_messages) == []
    assert len(uno.get_edges(STEP_PINS[0])[0]) == 0
    assert send_messages(uno, 360 * MS, [make_command([5] * 3, number=9)] * 3)[-1].heard == 9


def test_watchdog_brakes_stage_and_stage_catches_up(connect_uno, stage_build):
    outage = ByteFault("missing", 200 * MS, 600 * MS, 1, "to_device")
    uno, harness = connect_uno(stage_build, SerialStageDriver, faults=[outage])
    start_ns = harness.now_ns
    harness.driver.play_path(start_ns, RAMP)
    harness.run_for_ms(1200)
    pulses_ns = uno.get_edges(STEP_PINS[0])[0]
    # The last command arrives by 203 ms. Then come the watchdog's 120 ms, and 20 ms of braking.
    assert 320 * MS < pulses_ns[pulses_ns < outage.end_ns].max() < 350 * MS
    assert harness.driver.session.watchdog_trip_count == 1
    expected_mm = RAMP.interpolate_mm(np.array([harness.now_ns - start_ns]) / SECOND)
    assert get_true_mm(uno, [harness.now_ns]) == pytest.approx(expected_mm, abs=0.01)


def test_reset_stops_pulses_and_keeps_zero(connect_uno, stage_build):
    uno, harness = connect_uno(stage_build, SerialStageDriver, resets_ns=[200 * MS])
    harness.driver.play_path(harness.now_ns, RAMP)
    state = harness.run_for_ms(800)[-1]
    assert (state.moving, harness.driver.session.reset_count) == (False, 1)
    assert uno.get_edges(STEP_PINS[0])[0].max() < 200 * MS + 100 * US
    # At 10 mm/s, the steps of up to 14 ms are never reported.
    assert state.position_mm == pytest.approx(get_true_mm(uno, [state.time_ns])[0], abs=0.14)


def test_limit_switch_stops_axis_and_lets_it_retreat(connect_uno, stage_build):
    uno, harness = connect_uno(stage_build, SerialStageDriver)
    harness.driver.move_to(harness.now_ns, np.array([3, -20, 0]))
    harness.run_for_ms(100)
    uno.set_limit_switch(1, is_closed=True)
    closed_ns, state = harness.now_ns, harness.run_for_ms(200)[-1]
    assert uno.get_edges(STEP_PINS[1])[0].max() < closed_ns + 4.1 * MS
    assert (state.moving, state.position_mm[0]) == (True, 3)  # the move has not ended
    harness.driver.move_to(harness.now_ns, np.array([3, -1, 0]))
    harness.run_until(is_stationary)
    assert get_true_mm(uno, [harness.now_ns]).tolist() == [[3, -1, 0]]


def test_build_refuses_speed_above_step_rate(build_sketch):
    with pytest.raises(InputError, match="SPEED_MM_PER_S at most 16000"):
        build_sketch(SPEED_MM_PER_S="{50, 50, 81}")
