"""Tests of the Grbl emulator's move timing, buffers and reset."""

import numpy as np
import pytest

from hil import staging
from hil_drivers.core.clock import MS, SECOND, seconds_to_ns
from hil_simulators.emulators.grbl.emulator import GrblEmulator


class GrblTerminal:
    """A serial terminal that is connected to a Grbl emulator in virtual time."""

    def __init__(self, **options):
        self.grbl = GrblEmulator(GrblEmulator.Options(**{"clock_error_ppm": 0} | options))
        self.now_ns = 0
        self.startup_lines = self.send_text("")

    def send_text(self, text, wait_s=0.1):
        """Send `text`, wait for `wait_s`, and return the lines received."""
        self.grbl.receive_bytes(self.now_ns, text.encode())
        self.now_ns += seconds_to_ns(wait_s)
        return [line.decode().strip() for _, line in self.grbl.advance_to(self.now_ns)]

    def measure_duration_s(self, text):
        """Send `text` and return the time in s until the last step."""
        start_ns = self.now_ns
        self.send_text(text, 15)
        path_mm = self.grbl.get_true_positions_mm(np.arange(start_ns, self.now_ns, MS))
        return np.flatnonzero(np.diff(path_mm, axis=0).any(axis=1))[-1] * MS / SECOND


@pytest.mark.parametrize(
    ("settings", "text", "duration_s"),
    [
        ({120: 10}, "G1X20F600\n", 3),  # d/v + v/a
        ({120: 10}, "G1X2.5F6000\n", 1),  # 2 √(d/a)
        ({110: 300}, "G1X20F6000\n", 4.01),
        ({120: 10}, "G1X10F600\nX20\n", 3),  # no deceleration between collinear moves
        ({120: 10}, "G1X10F600\nX0\n", 4),  # a full stop at a reversal
        ({120: 10, 121: 10, 11: 0}, "G1X10F600\nY10\n", 4),
        ({}, "G93G1X10F30\n", 2.01),
        ({}, "G93G1X0F6\nX0.001F6\nX10F30\n", 2.01),  # moves of zero steps take no time
        ({}, "G93G1X0.4F6\n", 99.5 / 30.52),  # 100 steps at the minimum rate, not in 10 s
    ],
)
def test_move_duration_matches_closed_form(settings, text, duration_s):
    assert GrblTerminal(settings=settings).measure_duration_s(text) == pytest.approx(
        duration_s, abs=0.025
    )


def test_sine_near_acceleration_limit_matches_firmware(tmp_path):
    """Grbl 1.1h on a simulated ATmega328P gives 0.113 mm and -53 ms."""
    board = {"blank": True, "clock_error_ppm": 0}
    with staging.Bench(options={"axes": "X"}, emulator_options=board) as bench:
        playback = staging.play(bench, "sine", scale=0.3, duration_s=12, out=tmp_path, report=False)
    metrics = playback.metrics
    assert (metrics["deviation_mm_rms"], metrics["drift_ms"]) == pytest.approx((0.113, -53), 0.05)


def test_feed_hold_and_resume_at_random_times_end_on_target():
    random = np.random.default_rng(0)
    terminal = GrblTerminal(settings={120: 10})
    for target_mm, feed in zip(
        random.integers(-50, 50, 40) / 50, random.uniform(5, 300, 40), strict=True
    ):
        terminal.send_text(f"G1X{target_mm}F{feed:.1f}\n", random.uniform(0, 0.4))
        terminal.send_text("!", 1)
        terminal.send_text("~", 20)
        assert terminal.send_text("?")[0].startswith(f"<Idle|MPos:{target_mm:.3f},")


def test_fast_clock_shortens_move():
    duration_s = GrblTerminal(clock_error_ppm=10_000).measure_duration_s("G93G1X10F6\n")
    assert duration_s == pytest.approx(10 / 1.01, abs=0.01)


def test_receive_buffer_overflow_drops_bytes_silently():
    terminal = GrblTerminal()
    terminal.send_text("!")
    terminal.send_text("G91G0X1\n" * 20)  # 127 bytes hold 15 of these lines
    assert terminal.send_text("~", 5) == ["ok"] * 15
    assert "MPos:15.000," in terminal.send_text("?")[0]


def test_full_planner_delays_acknowledgement():
    terminal = GrblTerminal()
    responses = [terminal.send_text("G91G1X1F60\n", 0.01) for _ in range(16)]
    assert responses == [["ok"]] * 15 + [[]]
    assert terminal.send_text("", 1) == ["ok"]


def test_power_cycle_resets_step_count_but_not_true_position():
    terminal = GrblTerminal(settings={22: 1})
    assert terminal.startup_lines[-1] == "[MSG:'$H'|'$X' to unlock]"
    terminal.send_text("$X\nG0X-4\n", 1)
    terminal.grbl.reset_device(terminal.now_ns)
    terminal.send_text("")
    assert terminal.send_text("?")[0].startswith("<Alarm|MPos:0.000,")
    assert terminal.grbl.get_true_positions_mm(np.array([terminal.now_ns])).tolist() == [[-4, 0, 0]]
