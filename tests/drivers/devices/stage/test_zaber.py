"""Tests of the Zaber driver on its emulator, starting with the contract of every stage."""

import inspect
import json
import runpy
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from hil import staging
from hil.cli.app import main
from hil.errors import RunAbortedError
from hil.tools.stage.paths import load_path
from hil_drivers.core.clock import MS, SECOND
from hil_drivers.core.errors import InputError
from hil_drivers.devices.stage.base import StagePath, interpolate_readbacks
from hil_drivers.devices.stage.zaber.driver import ZaberStage
from hil_drivers.devices.stage.zaber.protocol import ZaberError, encode_request
from hil_drivers.links.base import wait_for_handshake
from hil_drivers.links.serial_port import SerialLink
from hil_drivers.links.simulated import ByteFault
from hil_simulators.emulators.process import EmulatorProcess
from hil_simulators.emulators.zaber.controller import ZaberController
from hil_simulators.emulators.zaber.emulator import ZaberEmulator

BAUD, DIRECTORY = 115_200, Path(__file__).parent
CONTRACT = runpy.run_path(DIRECTORY / "test_stage_contract.py")
DriverHarness = runpy.run_path(DIRECTORY.parent / "conftest.py")["DriverHarness"]
globals().update(
    (name, test)
    for name, test in CONTRACT.items()
    if name.startswith("test_") and "harness" in inspect.signature(test).parameters
)

make_emulator = partial(
    ZaberEmulator,
    ZaberController.Options(axes=2, travel_mm=40, microstep_um=10, microsteps_per_count=1),
)


def make_driver(link, tick_ns=None):
    return ZaberStage(link, ZaberStage.Options(axes="12", microstep_um=10))


@pytest.fixture(params=["memory", "pty"])
def harness(request, connect_in_memory, close_at_teardown):
    if request.param == "memory":
        harness = connect_in_memory(make_emulator(), make_driver, BAUD)
        harness.run_until(CONTRACT["is_stationary"])
        yield harness
        return
    link = SerialLink(request.getfixturevalue("zaber_port"), BAUD)
    driver = close_at_teardown(make_driver(link))
    now_ns = wait_for_handshake(driver, link, time.monotonic_ns)
    harness = DriverHarness(driver, now_ns, 100 * MS, uses_wall_clock=True)
    harness.run_until(CONTRACT["is_stationary"])
    yield harness
    driver.stop_motion(harness.now_ns)
    harness.run_until(CONTRACT["is_stationary"])
    driver.move_to(harness.now_ns, np.zeros(2))  # the next test shares the emulator
    harness.run_until(CONTRACT["is_stationary"])


@pytest.fixture(scope="module")
def zaber_port():
    with EmulatorProcess(make_emulator, BAUD) as process:
        yield process.port


def open_stage(options=None, **controller):
    return staging.Bench(protocol="zaber", options=options, emulator_options=controller)


def get_true_mm(bench, times_s):
    return bench.emulator.get_true_positions_mm(bench.path_start_ns + times_s * SECOND)


def test_request_has_the_checksum_of_the_protocol():
    assert encode_request(1, 1, 0, "get encoder.pos") == b"/1 1 00 get encoder.pos:1E\n"


@pytest.mark.parametrize(
    ("options", "controller"),
    [
        ({"axes": "123", "microstep_um": 0.047625}, {"clock_error_ppm": 1000}),  # two packets
        ({"axes": "312", "microstep_um": [0.1, 0.5, 0.2]}, {"queue_points": 4}),
    ],
)
def test_stage_keeps_schedule_and_limits_and_readbacks_match_position(options, controller):
    path, _ = load_path("irregular", 3, duration_s=20)
    with open_stage(options, **controller) as bench:
        bench.play_path(path)
    times_s, columns = np.arange(0, 20.3, 0.005), [int(axis) - 1 for axis in options["axes"]]
    true_mm = get_true_mm(bench, times_s)[:, columns]
    assert np.abs(np.diff(true_mm, 2, axis=0)).max() / 0.005**2 < 600
    times_s, true_mm = times_s[:4000], true_mm[:4000]
    assert np.abs(true_mm - path.interpolate_mm(times_s))[1000:].max() < 0.04
    reported_mm = interpolate_readbacks(bench.readbacks, bench.path_start_ns + times_s * SECOND)
    assert np.abs(true_mm - reported_mm).max() < 0.02


def test_stage_rejoins_the_path_after_a_host_stall():
    stalls_ns = [1500 * MS]

    def stall_host(fraction):
        bench.clock.now_ns += stalls_ns.pop() if stalls_ns and fraction > 0.1 else 0

    with open_stage() as bench:
        bench.play_path(path := load_path("sine", 1, duration_s=6)[0], stall_host)
    times_s = np.arange(0, 6, 0.005)
    true_mm = get_true_mm(bench, times_s)[:, :1]
    errors_mm = np.abs(true_mm - path.interpolate_mm(times_s))
    assert errors_mm[times_s > 3.5].max() < 0.05 < 1 < errors_mm.max()
    assert np.abs(np.diff(true_mm, 2, axis=0)).max() / 0.005**2 < 610


@pytest.mark.parametrize("detects_stall", [True, False])
def test_stalled_motor_fails_the_stage_check(run_scenario, get_failed_checks, detects_stall):
    emulator = {"stall_at_s": 6, "detects_stall": detects_stall}
    settings = {"estimator__kind": "truth", "learning__duration_s": 3, "duration_s": 5}
    result = run_scenario(stage={"kind": "zaber", "emulator": emulator}, **settings)
    assert get_failed_checks(result) == {"stage"}
    assert result.metrics["stage_reported_share"] == 1


@pytest.mark.parametrize(
    ("detects_stall", "message"), [(True, "FS: its motor stalled"), (False, "by its encoder")]
)
def test_stall_aborts_a_playback_and_a_move(detects_stall, message, tmp_path):
    with open_stage(stall_at_s=3, detects_stall=detects_stall) as bench:
        with pytest.raises(RunAbortedError, match=message):
            staging.play(bench, "sine", duration_s=3, out=tmp_path, report=False)
        with pytest.raises(ZaberError if detects_stall else InputError, match="stall"):
            bench.move_to(np.array([20.0]))
    assert json.loads((tmp_path / "summary.json").read_text())["metrics"]["deviation_mm_rms"] > 1


def test_stage_without_a_reference_moves_only_after_homing():
    with open_stage(homed=False, travel_mm=4) as bench:
        with pytest.raises(InputError, match="no reference position"):
            bench.move_to(np.ones(1))
        bench.run_homing()
        bench.move_to(np.ones(1))
        bench.emulator.reset_device(bench.clock.now_ns)
        with pytest.raises(ZaberError, match="WR: it has no reference"):
            bench.move_to(np.zeros(1))
    with open_stage({"if_locked": "home"}, homed=False, travel_mm=4) as bench:
        assert bench.driver.device_info["warnings"] == "none"


def test_path_whose_spline_exceeds_the_acceleration_is_refused():
    corner = StagePath(np.array([0.0, 0.2, 0.4]), np.array([[0.0], [1.9], [0]]))
    with (
        open_stage() as bench,
        pytest.raises(InputError, match=r"acceleration on axis 1, at 0\.[12]"),
    ):
        bench.driver.check_path(corner)


@pytest.mark.parametrize("direction", ["to_device", "from_device"])
def test_garbled_line_is_named_and_never_becomes_a_readback(connect_in_memory, direction):
    noise = ByteFault("corrupt", SECOND, probability=0.01, direction=direction)
    harness = connect_in_memory(make_emulator(), make_driver, BAUD, faults=[noise])
    harness.driver.play_path(harness.now_ns, CONTRACT["RAMP"])
    with pytest.raises(ZaberError, match="garbled"):
        harness.run_for_ms(4000)
    positions_mm = np.array([state.position_mm for state in harness.states])
    assert not positions_mm[:, 0].any()
    assert np.diff(positions_mm[:, 1]).min() >= 0


@pytest.mark.parametrize(
    ("options", "controller", "message"),
    [
        ({}, {"microsteps_per_count": 0}, "needs an encoder"),
        ({"axes": 13}, {"axes": 2}, "axis 3, which needs a stage"),
        ({"axes": "X"}, {}, "different digits"),
        ({"address": 2}, {}, "check the `address`"),
        ({"baud": 9600}, {}, "from 57600"),
        ({"microstep_um": [1, 2]}, {}, "one for each axis"),
    ],
)
def test_unusable_controller_or_option_is_refused(options, controller, message):
    with pytest.raises(InputError, match=message):
        open_stage(options, **controller)


def test_command_needs_the_microstep_size_on_a_port(zaber_port, capsys):
    command = ["stage", "jog", "-1", "--protocol", "zaber", "--port", zaber_port]
    assert main(command) == 2
    assert "Give --microstep-um" in capsys.readouterr().err
    assert main([*command, "--microstep-um", "10"]) == 0
    assert "Moved by -1.000 mm" in capsys.readouterr().out
