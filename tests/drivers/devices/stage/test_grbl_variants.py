"""Tests of the Grbl driver on grblHAL and FluidNC, and on a link that garbles lines."""

import numpy as np
import pytest

from hil.staging import Bench
from hil_drivers.core.clock import MS, SECOND
from hil_drivers.core.errors import InputError
from hil_drivers.devices.stage.base import StagePath
from hil_drivers.devices.stage.grbl.driver import GrblStage
from hil_drivers.devices.stage.grbl.protocol import GrblError
from hil_drivers.links.base import wait_for_handshake
from hil_drivers.links.simulated import ByteFault, FaultyLink, MemoryLink
from hil_simulators.emulators.grbl.emulator import GrblEmulator

# X homes towards negative, on 20 mm of travel with soft limits.
HOMING = {20: 1, 22: 1, 23: 1, 24: 3000, 25: 3000, 26: 1, 130: 20}
GRBLHAL_LOCKED = {"flavour": "grblhal", "switches_mm": 2, "settings": HOMING | {10: 1025, 22: 5}}


def open_stage(options=None, **board):
    return Bench(options={"axes": "X"} | (options or {}), emulator_options=board)


def rewrite_output(bench, monkeypatch, old, new):
    """Make the emulator of `bench` send the bytes `new` in place of `old`."""
    advance_to = bench.emulator.advance_to
    monkeypatch.setattr(
        bench.emulator,
        "advance_to",
        lambda now_ns: [(ns, data.replace(old, new)) for ns, data in advance_to(now_ns)],
    )


@pytest.mark.parametrize(
    ("board", "settings", "lowest_mm", "highest_mm"),
    [
        ({}, {}, -11, 9),
        ({"home_mm": 0}, {}, -10, 10),
        ({"flavour": "grblhal"}, {22: 13}, -10, 10),
        ({"flavour": "grblhal"}, {22: 13, 21: 1}, -10, 9),
        ({"flavour": "grblhal"}, {22: 5, 21: 1}, -10, 8),
        ({"flavour": "fluidnc", "home_mm": 150}, {}, -10, 10),
        ({"flavour": "fluidnc", "home_mm": -7}, {23: 0}, -10, 10),
    ],
)
def test_driver_allows_exactly_the_soft_limits(board, settings, lowest_mm, highest_mm):
    options = {"if_locked": "home", "jog_mm_per_s": 100}
    with open_stage(options, switches_mm=2, settings=HOMING | settings, **board) as bench:
        bench.emulator.settings[21] = 0  # the emulated switch is not at the end of the travel
        for end_mm in (lowest_mm, highest_mm):
            bench.move_to(np.array([end_mm]))
            assert bench.wait_until_stopped().tolist() == [end_mm]
            with pytest.raises(InputError, match=r"(\$130|max_travel_mm)=20"):
                bench.move_to(np.array([end_mm * 1.01]))


def test_banner_of_a_running_grblhal_is_not_taken_for_a_reset():
    emulator = GrblEmulator(GrblEmulator.Options(flavour="grblhal"))
    link = MemoryLink(emulator, 115200)
    link.read(0)
    link.write(SECOND, b"G1X-100F600\n")
    link.read(2 * SECOND)
    chunks, read = [(2 * SECOND, b"GrblHAL 1.1f ['$' or '$HELP' for help]\r\n")], link.read
    link.read = lambda now_ns: [chunks.pop()] if chunks else read(now_ns)
    stage = GrblStage(link, GrblStage.Options())
    ready_ns = wait_for_handshake(stage, link, start_ns=2 * SECOND)
    assert stage.device_info["state"] == "Idle"
    assert emulator.get_true_positions_mm(np.array([ready_ns]))[0, 0] == pytest.approx(
        -10.5, abs=0.3
    )


def test_grblhal_alarm_with_a_code_locks_the_stage():
    with open_stage(**GRBLHAL_LOCKED) as bench:
        bench.wait_until_stopped()
        assert bench.driver.device_info["state"] == "Alarm:11"
        with pytest.raises(InputError, match="locked"):
            bench.move_to(np.ones(1))
    with open_stage({"if_locked": "home"}, **GRBLHAL_LOCKED) as bench:
        assert bench.driver.device_info["state"] == "Idle"
    with pytest.raises(InputError, match="error:46: it must be homed first"):
        open_stage({"if_locked": "unlock"}, **GRBLHAL_LOCKED)


def test_fluidnc_without_homing_plays_a_path_in_inches():
    path = StagePath(np.array([0, 1.0, 2]), np.array([[0, 0], [3.0, -2], [3, -2]]))
    with open_stage({"axes": "ZX"}, flavour="fluidnc", settings={13: 1, 122: 300}) as bench:
        identity = bench.driver.device_info
        bench.play_path(path)
        assert bench.wait_until_stopped().tolist() == [3, -2]
        with pytest.raises(InputError, match=r"config\.yaml"):
            bench.run_homing()
    assert identity["firmware"] == "Grbl 3.9 FluidNC v3.9.3 (noradio)"
    assert identity["acceleration"].startswith("Z acceleration_mm_per_sec2=300, X")


@pytest.mark.parametrize(
    ("flavour", "alarm", "text"),
    [
        ("grblhal", 10, "emergency stop"),
        ("grblhal", 11, "homed first"),
        ("fluidnc", 10, "spindle"),
        ("fluidnc", 11, "control pin"),
        ("fluidnc", 14, "homed first"),
    ],
)
def test_alarm_is_described_for_its_firmware(flavour, alarm, text, monkeypatch):
    with open_stage(flavour=flavour) as bench:
        rewrite_output(bench, monkeypatch, b"ok", b"ALARM:%d" % alarm)
        with pytest.raises(GrblError, match=f"ALARM:{alarm}: .*{text}"):
            bench.move_to(np.ones(1))


@pytest.mark.parametrize("duration_s", [0.05, 3])
def test_garbled_acknowledgement_is_named_and_escaped(duration_s, monkeypatch):
    with open_stage() as bench:
        bench.move_to_start(path := StagePath(np.array([0, duration_s]), np.array([[0], [0.1]])))
        rewrite_output(bench, monkeypatch, b"ok", b"o\x1b")
        bench.driver.play_path(bench.clock.now_ns, path)
        with pytest.raises(GrblError, match=r"did not acknowledge.* garbled, the last as 'o\\x1b'"):
            bench.wait_until_stopped()


def test_handshake_names_garbled_lines_and_the_baud_rate():
    noise = ByteFault("corrupt", 0, probability=0.5, direction="from_device")
    link = FaultyLink(MemoryLink(GrblEmulator(GrblEmulator.Options()), 115200), [noise])
    with pytest.raises(InputError, match=r"arrived garbled.* 115200 baud"):
        wait_for_handshake(GrblStage(link, GrblStage.Options()), link, timeout_ns=9000 * MS)
