from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from scipy.interpolate import PchipInterpolator

from hil.staging import Bench
from hil.tools.stage.paths import load_path
from hil_drivers.core.clock import MS, SECOND
from hil_drivers.core.errors import InputError
from hil_drivers.devices.stage.base import (
    StagePath,
    StageReadback,
    estimate_position_mm,
    interpolate_readbacks,
)
from hil_drivers.devices.stage.grbl.driver import GrblStage
from hil_drivers.devices.stage.grbl.machine import GrblMachineLimits, GrblMotionProfile
from hil_drivers.devices.stage.grbl.pacing import PathPacer
from hil_drivers.devices.stage.grbl.protocol import GrblError
from hil_drivers.links.base import wait_for_handshake
from hil_drivers.links.simulated import MemoryLink
from hil_simulators.emulators.grbl.emulator import GrblEmulator
from hil_simulators.emulators.process import EmulatorProcess

HOMING = {"settings": {20: 1, 22: 1, 24: 300}, "switches_mm": 5}


def open_emulated_stage(options=None, **board):
    return Bench(options=options, emulator_options=board)


def get_true_positions_mm(bench, times_ns):
    return bench.emulator.get_true_positions_mm(np.atleast_1d(times_ns))[
        ..., : bench.driver.axis_count
    ]


def compute_max_distance_mm(differences_mm):
    return np.linalg.norm(differences_mm, axis=1).max()


def start_path(bench, source="sine", after_s=1):
    path, _ = load_path(source, bench.driver.axis_count, duration_s=20)
    bench.move_to(path.positions_mm[0])
    bench.path_start_ns = bench.clock.now_ns
    bench.driver.play_path(bench.clock.now_ns, path)
    poll_for_s(bench, after_s)
    return path


def poll_for_s(bench, seconds):
    for _ in range(round(100 * seconds)):
        bench.poll_readbacks()


@pytest.mark.parametrize(
    ("source", "axes", "board"),
    [
        ("sin4", "Y", {"clock_error_ppm": -5000}),
        ("sin6", "X", {"settings": {100: 80}}),
        ("irregular", "XYZ", {"clock_error_ppm": 5000}),
        ("irregular", "XYZ", {"flavour": "grblhal"}),
        ("irregular", "XYZ", {"settings": {10: 2, 13: 1}}),
        ("breath-hold", "X", {"clock_error_ppm": 5000}),
    ],
)
def test_stage_stays_on_schedule_and_readbacks_match_position(source, axes, board):
    path, _ = load_path(source, len(axes), duration_s=63)
    with open_emulated_stage({"axes": axes}, **board) as bench:
        bench.play_path(path)
    times_ns = np.arange(10 * SECOND, 62 * SECOND, 3 * MS)
    columns = ["XYZ".index(axis) for axis in axes]
    truth_mm = bench.emulator.get_true_positions_mm(bench.path_start_ns + times_ns)[:, columns]
    assert compute_max_distance_mm(truth_mm - path.interpolate_mm(times_ns / SECOND)) < 0.12
    interpolated_mm = interpolate_readbacks(
        bench.readbacks, bench.path_start_ns + times_ns, bench.driver
    )
    assert compute_max_distance_mm(truth_mm - interpolated_mm) < 0.025


def test_profile_ramps_and_stops_at_reversal():
    settings = {11: 0.01, 13: 0, 20: 0, 22: 0, 23: 0, 100: 250, 110: 6000, 120: 100, 130: 100}
    machine = GrblMachineLimits([f"${key}={value}" for key, value in settings.items()], "X")
    # At 10 mm/s a ramp takes 0.1 s and 0.5 mm. The way back is too short to reach its feed.
    profile = GrblMotionProfile(
        np.array([[0], [5], [10], [9.75]]), np.array([0.5, 0.5, 0.001]), machine
    )
    assert profile.times_s == pytest.approx([0, 0.55, 1.1, 1.2])
    positions_mm = profile.compute_positions_mm(np.array([-1, 0.05, 0.6, 1.05, 1.15, 9]))[:, 0]
    assert positions_mm == pytest.approx([0, 0.125, 5.5, 9.875, 9.875, 9.75])


def make_jerky_path(axes):
    """Return a path with a random step of up to 2 mm on each of `axes` axes every 0.15 s."""
    times_s, steps_mm = 0.15 * np.arange(80), np.random.default_rng(0).uniform(-1, 1, (80, axes))
    grid_s = np.arange(0, times_s[-1], 0.01)
    return StagePath(grid_s, PchipInterpolator(times_s, steps_mm)(grid_s))


@pytest.mark.parametrize(("axes", "stall_ms"), [("X", 0), ("XYZ", 0), ("XYZ", 1500)])
def test_spline_correction_recovers_jerks_between_readbacks(axes, stall_ms):
    with open_emulated_stage({"axes": axes}, clock_error_ppm=5000) as bench:
        bench.move_to_start(path := make_jerky_path(len(axes)))
        bench.driver.play_path(start_ns := bench.clock.wait_for_poll(), path)
        poll_for_s(bench, 2)
        bench.clock.now_ns += stall_ms * MS
        bench.wait_until_stopped()
    times_ns = start_ns + np.arange(500 + 3 * stall_ms, 11_500) * MS
    spline_mm, corrected_mm = (
        compute_max_distance_mm(
            interpolate_readbacks(bench.readbacks, times_ns, driver)
            - get_true_positions_mm(bench, times_ns)
        )
        for driver in (None, bench.driver)
    )
    assert corrected_mm < 0.05 < 0.15 < spline_mm


@pytest.mark.parametrize("fault", ["stalls", "deviates"])
def test_spline_correction_is_zero_when_readbacks_contradict_moves(fault):
    with open_emulated_stage() as bench:
        bench.play_path(make_jerky_path(3))
    after_ns, readbacks = bench.path_start_ns + 5 * SECOND, bench.readbacks
    last = max(i for i, readback in enumerate(readbacks) if readback.time_ns < after_ns)
    for i, readback in enumerate(readbacks[last:], last):
        position_mm = readbacks[last].position_mm if fault == "stalls" else readback.position_mm + 3
        readbacks[i] = replace(readback, position_mm=position_mm)
    times_ns = np.arange(after_ns, after_ns + 6 * SECOND, MS)
    assert interpolate_readbacks(readbacks, times_ns, bench.driver) == pytest.approx(
        interpolate_readbacks(readbacks, times_ns)
    )


def test_stationary_pause_keeps_its_duration():
    path = StagePath(np.array([0.0, 10, 40, 41]), np.array([[-45.0], [5], [5], [0]]))
    with open_emulated_stage({"axes": "X"}, clock_error_ppm=5000) as bench:
        bench.play_path(path)
    assert (
        compute_max_distance_mm(
            get_true_positions_mm(bench, bench.path_start_ns + np.arange(11, 39, 0.01) * SECOND) - 5
        )
        < 0.009
    )
    assert get_true_positions_mm(bench, bench.path_start_ns + 40.5 * SECOND) == pytest.approx(
        2.5, abs=0.1
    )


def test_stage_catches_up_after_host_stall():
    with open_emulated_stage() as bench:
        path = start_path(bench)
        bench.clock.now_ns += 1500 * MS
        poll_for_s(bench, 16)
        times_s = np.arange(14, 18, 0.01)
        assert (
            compute_max_distance_mm(
                get_true_positions_mm(bench, bench.path_start_ns + times_s * SECOND)
                - path.interpolate_mm(times_s)
            )
            < 0.3
        )


@pytest.mark.parametrize(("period_ms", "step_ms"), [(100, 100), (50, 100), (150, 150), (240, 120)])
def test_status_requests_follow_schedule_up_to_10_hz(period_ms, step_ms):
    with open_emulated_stage() as bench:
        first_ns = bench.clock.now_ns // SECOND * SECOND + 1030 * MS
        bench.driver.schedule_readbacks(first_ns, period_ms * MS)
        poll_for_s(bench, 3)
        timestamps_ms = [
            (r.time_ns - first_ns) / MS for r in bench.readbacks if r.time_ns > first_ns
        ]
    assert timestamps_ms[:8] == pytest.approx(step_ms * np.arange(8), abs=0.5)


@pytest.mark.parametrize(
    ("board", "setting"),
    [
        ({"blank": True}, r"X \$110=500 mm/min"),
        ({"settings": {120: 10}}, r"X \$120=10 mm/s²"),
        ({"settings": {130: 15}}, r"X \$130=15 mm"),
    ],
)
def test_limit_error_names_grbl_setting(board, setting):
    with open_emulated_stage(**board) as bench, pytest.raises(InputError, match=setting):
        bench.driver.check_path(load_path("sine", 3)[0])


def test_locked_stage_moves_only_after_homing_and_within_soft_limits():
    with open_emulated_stage(**HOMING) as bench:
        with pytest.raises(InputError, match="locked"):
            bench.move_to(np.zeros(3))
        bench.run_homing()
        assert bench.wait_until_stopped().tolist() == [0, 0, 0]
        assert get_true_positions_mm(bench, bench.clock.now_ns).tolist() == [[5 - 1 - 30] * 3]
        with pytest.raises(InputError, match=r"\$131"):
            bench.move_to(np.array([0, 32.0, 0]))


@pytest.mark.parametrize(("if_locked", "zero_mm"), [("home", -26), ("unlock", 0)])
def test_handshake_clears_alarm_lock(if_locked, zero_mm):
    with open_emulated_stage({"if_locked": if_locked}, **HOMING) as bench:
        bench.move_to(np.full(3, -2.0))
        assert get_true_positions_mm(bench, bench.clock.now_ns).tolist() == [[zero_mm - 2] * 3]


def test_handshake_stops_and_resets_running_board_without_alarm():
    link = MemoryLink(GrblEmulator(GrblEmulator.Options()), 115200)
    link.read(0)
    link.write(SECOND, b"G1X-100F600\n")
    link.read(2 * SECOND)
    stage = GrblStage(link, GrblStage.Options())
    wait_for_handshake(stage, link, start_ns=2 * SECOND)
    assert stage.device_info["state"] == "Idle"


@pytest.mark.parametrize("flavour", ["grbl", "grblhal"])
def test_stop_keeps_position_and_settings(flavour):
    with open_emulated_stage(flavour=flavour) as bench:
        settings = dict(bench.emulator.settings)
        start_path(bench)
        before_mm = get_true_positions_mm(bench, bench.clock.now_ns)
        bench.stop_motion()
        assert 0 < compute_max_distance_mm(bench.wait_until_stopped() - before_mm) < 1.5
        bench.move_to(np.ones(3))
        assert get_true_positions_mm(bench, bench.clock.now_ns).tolist() == [[1, 1, 1]]
        assert bench.emulator.settings == settings


@pytest.mark.parametrize(
    ("fault", "message", "state"),
    [
        (
            lambda grbl, now_ns: grbl.receive_bytes(now_ns, b"G5\n"),
            "error:20: a line reached it garbled",
            "Idle",
        ),
        (lambda grbl, now_ns: grbl.receive_bytes(now_ns, b"!"), "paused", "Idle"),
        (lambda grbl, now_ns: grbl.reset_device(now_ns), "restarted", "Idle"),
        (lambda grbl, now_ns: grbl.settings.update({21: 1}), "ALARM:1: it hit", "Alarm"),
    ],
)
def test_fault_raises_described_error_and_stops_stage(fault, message, state):
    with open_emulated_stage(switches_mm=8) as bench:
        start_path(bench)
        fault(bench.emulator, bench.clock.now_ns)
        with pytest.raises(GrblError, match=message):
            poll_for_s(bench, 2)
        raised_ns = bench.clock.now_ns
        poll_for_s(bench, 4)
        assert (
            np.ptp(
                get_true_positions_mm(
                    bench, np.arange(raised_ns + 200 * MS, bench.clock.now_ns, MS)
                )[:, 0]
            )
            == 0
        )
        assert bench.driver.device_info["state"] == state
        assert not bench.readbacks[-1].moving


def test_keyboard_interrupt_in_driver_stops_stage(monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with open_emulated_stage() as bench:
        start_path(bench)
        monkeypatch.setattr(PathPacer, "format_next_move", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            poll_for_s(bench, 1)
        before_mm = get_true_positions_mm(bench, bench.clock.now_ns)
    assert (
        compute_max_distance_mm(get_true_positions_mm(bench, bench.clock.now_ns) - before_mm) < 1.5
    )


def test_missing_status_reports_raise_error(monkeypatch):
    with open_emulated_stage() as bench:
        monkeypatch.setattr(bench.emulator, "receive_bytes", lambda now_ns, data: None)
        with pytest.raises(GrblError, match="stopped answering"):
            poll_for_s(bench, 1.3)


def test_driver_moves_stage_over_pty():
    build = partial(GrblEmulator, GrblEmulator.Options())
    with EmulatorProcess(build, 115200) as process, Bench(process.port) as bench:
        bench.play_path(StagePath(np.array([0, 0.5]), np.array([[0, 0, 0], [1, -2, 0.5]])))
        assert bench.wait_until_stopped().tolist() == [1, -2, 0.5]


def test_interpolations_are_exact_on_cubic_and_limit_extrapolation():
    times_ms = [0, 100, 210, 300, 400, 1000]
    readbacks = [StageReadback(ms * MS, np.array([(ms / 100) ** 3]), True) for ms in times_ms]
    spline_mm = interpolate_readbacks(readbacks, MS * np.array([-1, 150, 700, 1001]))[:, 0]
    assert spline_mm == pytest.approx([np.nan, 1.5**3, np.nan, np.nan], nan_ok=True)
    for ms, expected in [(-50, 0), (150, 1.5**3), (425, 4.25**3), (900, 4.25**3)]:
        assert estimate_position_mm(readbacks[:5], ms * MS) == pytest.approx([expected])


def test_position_estimate_adds_fitted_deviation_to_plan():
    def get_planned_mm(times_ns):
        return np.sin(times_ns[:, None] / (30 * MS))

    times_ns = 100 * MS * np.arange(5)
    readbacks = list(
        map(StageReadback, times_ns.tolist(), get_planned_mm(times_ns) + 2, [True] * 5, strict=True)
    )
    assert estimate_position_mm(readbacks, 420 * MS, get_planned_mm) == pytest.approx(
        [np.sin(14) + 2]
    )
