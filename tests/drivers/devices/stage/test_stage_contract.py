"""The contract of every stage driver that streams setpoints."""

from functools import partial

import numpy as np
import pytest

from hil_drivers.core.clock import MS, SECOND
from hil_drivers.core.errors import InputError
from hil_drivers.devices.serial_protocol.drivers import SerialStageDriver
from hil_drivers.devices.stage.base import StagePath
from hil_drivers.devices.stage.streamed import MockStage, StageSetpoint
from hil_drivers.links.simulated import ByteFault
from hil_simulators.devices.stage import StepperStage
from hil_simulators.emulators.devices import StageEmulator

OPTIONS = StepperStage.Options(axes=2, travel_mm=40, step_mm=0.01)
RAMP = StagePath(np.array([0.0, 4]), np.array([[0.0, 0], [0, 16]]))


@pytest.fixture(scope="module")
def make_emulator():
    return partial(StageEmulator, OPTIONS)


@pytest.fixture
def harness(make_harness):
    harness = make_harness(MockStage(StepperStage(OPTIONS)), SerialStageDriver)
    harness.run_until(is_stationary)
    return harness


def is_stationary(state):
    return not state.moving


def test_stage_reports_limits_and_starts_at_zero(harness):
    stage = harness.driver
    assert (stage.ready, stage.axis_count, stage.device_info["travel_mm"]) == (True, 2, "40, 40")
    assert harness.states[-1].position_mm.tolist() == [0, 0]
    assert all(trip_ns > 0 for trip_ns in stage.round_trips_ns)


def test_stage_moves_to_whole_step_and_homes(harness):
    harness.driver.move_to(harness.now_ns, np.array([2.004, -1]))
    assert harness.run_until(is_stationary).position_mm == pytest.approx([2, -1], abs=1e-5)
    harness.driver.start_homing(harness.now_ns)
    assert harness.run_until(is_stationary).position_mm == pytest.approx([0, 0])


def test_stage_follows_path_timing_through_pause(harness):
    times_s = np.linspace(0, 0.9, 91)
    breath_mm = np.sin(np.pi * np.clip(times_s - 0.2, 0, 0.6) / 0.6) ** 2
    path, start_ns = StagePath(times_s, np.outer(breath_mm, [2, -1])), harness.now_ns
    harness.driver.check_path(path)
    harness.states.clear()
    harness.driver.play_path(start_ns, path)
    assert (
        harness.run_until(is_stationary).time_ns - start_ns >= 0.9 * SECOND - harness.tolerance_ns
    )
    expected_mm = path.interpolate_mm(
        np.array([state.time_ns - start_ns for state in harness.states]) / SECOND
    )
    errors_mm = np.abs([state.position_mm for state in harness.states] - expected_mm)
    assert np.median(errors_mm) < 0.2 if harness.uses_wall_clock else errors_mm.max() < 0.015


def test_stop_ends_path_early(harness):
    harness.driver.play_path(harness.now_ns, RAMP)
    harness.run_until(lambda state: state.position_mm[1] > 0.3)
    harness.driver.stop_motion(harness.now_ns)
    stopped_mm = harness.run_until(is_stationary).position_mm
    assert stopped_mm[1] < 10
    assert harness.run_until(is_stationary).position_mm.tolist() == stopped_mm.tolist()


def test_stage_rejects_unreachable_position_and_distant_path(harness):
    with pytest.raises(InputError, match="travel from the middle on axis 1"):
        harness.driver.move_to(harness.now_ns, np.array([25, 0]))
    with pytest.raises(InputError, match="from the path's start"):
        harness.driver.play_path(harness.now_ns, StagePath(RAMP.times_s, RAMP.positions_mm + 3))


def test_model_keeps_limits_under_random_setpoints():
    model, random = (
        StepperStage(StepperStage.Options(travel_mm=10, step_mm=1e-4)),
        np.random.default_rng(0),
    )
    for n in range(100):
        model.receive_command(n * 300 * MS, n, StageSetpoint(*random.normal(0, 20, (2, 1))))
    positions_mm = np.array([state.position_mm[0] for state in model.advance_to(30 * SECOND)])
    assert np.abs(positions_mm).max() == pytest.approx(5, abs=1e-3)
    assert np.abs(np.diff(positions_mm)).max() / 0.01 == pytest.approx(50, abs=0.02)
    assert np.abs(np.diff(positions_mm, 2)).max() / 0.01**2 == pytest.approx(500, abs=3)


def test_watchdog_stops_stage_and_stage_catches_up(connect_in_memory, make_emulator):
    device, outage = make_emulator(), ByteFault("missing", SECOND, 2 * SECOND, 1, "to_device")
    harness = connect_in_memory(device, SerialStageDriver, faults=[outage])
    harness.driver.play_path(harness.now_ns, RAMP)
    assert harness.run_until(is_stationary).position_mm == pytest.approx([0, 16], abs=1e-5)
    _, tripped, stopped, *_ = device.events
    assert (tripped.description, stopped.description) == ("watchdog tripped", "stage stopped")
    assert stopped.time_ns < 1150 * MS


def test_reset_discards_path_and_keeps_zero(connect_in_memory, make_emulator):
    harness = connect_in_memory(make_emulator(), SerialStageDriver, resets_ns=[SECOND])
    start_ns = harness.now_ns
    harness.driver.play_path(start_ns, RAMP)
    state = harness.run_for_ms(3000)[-1]
    assert (state.moving, harness.driver.ready, harness.driver.session.reset_count) == (
        False,
        True,
        1,
    )
    assert state.position_mm[1] == pytest.approx(4 * (1 - start_ns / SECOND), abs=0.05)
