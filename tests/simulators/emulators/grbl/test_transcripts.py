"""Tests of the Grbl emulator against transcripts of the real firmware.

The timestamps are the host's, and the firmware ran slower than real time by a varying factor.
Intervals are therefore scaled by each transcript's mean factor, and only its RESULT line gives
exact times.
"""

import re
from ast import literal_eval
from collections import deque

import numpy as np
import pytest

from hil_drivers.core.clock import MS, SECOND, seconds_to_ns
from hil_drivers.devices.stage.grbl.machine import GrblMachineLimits, GrblMotionProfile
from hil_drivers.links.base import compute_transmission_ns
from hil_simulators.emulators.grbl.emulator import GrblEmulator

IN_MOTION = re.compile(r"<(Run|Jog|Hold:1)")


class TranscriptReplay:
    """Replays the Grbl transcript `number` from the directory `data` against the emulator."""

    def __init__(self, data, number, **options):
        self.text = next((data / "grbl").glob(f"{number}_*")).read_text()
        rows = re.findall(r"^ *([\d.]+) ([<>]) (b.*)$", self.text, re.MULTILINE)
        self.rows = [(float(at), direction, literal_eval(data)) for at, direction, data in rows]
        self.grbl = GrblEmulator(GrblEmulator.Options(blank=True, clock_error_ppm=0, **options))
        self.now_ns, self.received_lines = 0, deque()
        self.advance_time(0)

    def parse_value(self, pattern):
        """Return the number in the transcript that matches `#` in `pattern`."""
        return float(re.search(pattern.replace("#", r"([\d.]+)"), self.text)[1])

    def advance_time(self, duration_ns):
        self.now_ns += duration_ns
        self.received_lines += [
            line.decode().strip() for _, line in self.grbl.advance_to(self.now_ns)
        ]

    def send_bytes(self, data):
        for byte in data:
            self.advance_time(compute_transmission_ns(1, 115200))
            self.grbl.receive_bytes(self.now_ns, bytes([byte]))

    def read_reply(self):
        deadline_ns = self.now_ns + 2 * SECOND
        while not self.received_lines:
            assert self.now_ns < deadline_ns
            self.advance_time(MS // 2)
        return self.received_lines.popleft()

    def replay_rows(self, rows, time_scale):
        """Replay `rows`; yield each real reply, the emulator's, and its extra delay in s."""
        previous_s = 0
        for at_s, direction, data in rows:
            gap_s, previous_s, start_ns = (at_s - previous_s) * time_scale, at_s, self.now_ns
            if direction == ">":
                self.advance_time(seconds_to_ns(gap_s))
                assert not self.received_lines
                self.send_bytes(data)
            else:
                line = self.read_reply()
                self.advance_time(compute_transmission_ns(len(line) + 2, 115200))
                yield data.decode().strip(), line, (self.now_ns - start_ns) / SECOND - gap_s

    def stream_moves(self, stall_index):
        """Send the transcript's lines with character counting; return the first move's time."""
        lines = [data for _, direction, data in self.rows if direction == ">" and data != b"?"]
        moves = [line for line in lines if line.startswith(b"G1X")]
        self.advance_time(SECOND)
        self.received_lines.clear()
        for line in lines[: lines.index(moves[0])]:
            self.send_bytes(line)
            while self.read_reply() != "ok":
                pass
        start_ns, unacknowledged = self.now_ns, deque()
        for index, line in enumerate(moves):
            while sum(unacknowledged) + len(line) > 127:
                assert self.read_reply() == "ok"
                unacknowledged.popleft()
            self.advance_time(1500 * MS * (index == stall_index))
            self.send_bytes(line)
            unacknowledged.append(len(line))
        self.advance_time(8 * SECOND)
        return start_ns


def parse_x_mm(report):
    return float(re.search(r"Pos:([^,]+)", report)[1])


@pytest.mark.parametrize(("number", "switches_mm"), [("01", 50), ("02", 2), ("03", 50), ("05", 1)])
def test_emulator_replies_match_transcript(data_directory, number, switches_mm):
    replay = TranscriptReplay(data_directory, number, switches_mm=switches_mm)
    time_scale = replay.parse_value("sim=#s") / replay.parse_value("wall=#s")
    early_stop_count = 0
    for real, emulated, extra_delay_s in replay.replay_rows(replay.rows, time_scale):
        assert abs(extra_delay_s) < 0.12
        if number in ("02", "05") and real.startswith("<"):
            assert parse_x_mm(emulated) == pytest.approx(
                parse_x_mm(real), abs=1.3 if IN_MOTION.match(real) else 0.7
            )
            inexact_fields = r"Pos:[^,]+|FS:\d+|Bf:\d+" if IN_MOTION.match(real) else r"Pos:[^,]+"
            real, emulated = re.sub(inexact_fields, "", real), re.sub(inexact_fields, "", emulated)
            if real.startswith("<Hold:1") and emulated.startswith("<Hold:0"):
                # The hold arrives within 1 ms of a segment's end, so braking may start 10 ms early.
                early_stop_count += 1
                continue
        assert emulated == real
    assert early_stop_count <= 1
    assert not replay.received_lines


@pytest.mark.parametrize("number", ["10", "11", "15", "17", "18"])
def test_stream_duration_matches_transcript(data_directory, number):
    replay = TranscriptReplay(data_directory, number)
    start_ns = replay.stream_moves(stall_index=80 if number == "17" else None)
    path_mm = replay.grbl.get_true_positions_mm(np.arange(start_ns, replay.now_ns, MS))[:, 0]
    first_ms, *_, last_ms = np.flatnonzero(np.diff(path_mm))
    assert first_ms == pytest.approx(replay.parse_value("first step # ms"), abs=7)
    assert last_ms / 1000 == pytest.approx(replay.parse_value("last step # s"), rel=1e-3)
    assert np.ptp(path_mm) == replay.parse_value("p-p # mm")


@pytest.mark.parametrize(("number", "tolerance"), [("10", 1e-3), ("11", 1e-2)])
def test_driver_profile_duration_matches_transcript(data_directory, number, tolerance):
    replay = TranscriptReplay(data_directory, number)
    machine = GrblMachineLimits([data.decode().strip() for _, _, data in replay.rows], "X")
    x_mm, feeds = np.array(re.findall(r"G1X([-\d.]+)F([\d.]+)", replay.text), float).T
    profile = GrblMotionProfile(np.append(0, x_mm)[:, None], 60 / feeds, machine)
    assert profile.times_s[-1] == pytest.approx(replay.parse_value("last step # s"), rel=tolerance)


def test_grblhal_boot_errors_and_reset_match_transcript(data_directory):
    replay = TranscriptReplay(
        data_directory, "40", flavour="grblhal", settings={110: 6000, 120: 500}
    )
    tail = replay.rows[[row[2] for row in replay.rows].index(b"G94\n") :]
    for real, emulated, _ in replay.replay_rows(replay.rows[:3] + tail, time_scale=1):
        # grblHAL supports G5, which the emulator rejects, so the error codes differ.
        compared_prefix = r"error|<[^|]+|.*"
        assert re.match(compared_prefix, emulated)[0] == re.match(compared_prefix, real)[0]
    assert emulated.partition("|Bf")[2] == real.partition("|Bf")[2]
