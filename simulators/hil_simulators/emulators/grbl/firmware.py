"""Grbl's main program, as a generator that yields wherever the real firmware would wait."""

import re
from collections.abc import Callable, Generator
from contextlib import suppress
from math import ceil, inf

from hil_drivers.links.base import TimedChunk
from hil_simulators.emulators.grbl.gcode import (
    GcodeLineError,
    GcodeParser,
    GrblErrorCode,
    LinearMove,
)
from hil_simulators.emulators.grbl.motion import GrblPlanner, StepGenerator
from hil_simulators.emulators.grbl.settings import GrblSettings, GrblVariant
from hil_simulators.emulators.grbl.status import GrblStatusReporter

# Each yielded value is a delay in s, during which real-time commands are not handled, or `inf`
# to wait for the next input or stepper event.
Delays = Generator[float]

STATUS, HOLD, RESUME, RESET, CANCEL_JOG = b"?!~\x18\x85"
HARD_LIMIT, SOFT_LIMIT, RESET_IN_MOTION, RESET_IN_HOMING = 1, 2, 3, 6
HOMING_REQUIRED, ALARM_SUBSTATE_BIT = 11, 1024  # grblHAL's alarm, and the bit of $10 that shows it
BOOT_S, LINE_S, REACTION_S, DWELL_STEP_S = 0.02, 0.0017, 0.0002, 0.05
MAX_LINE_LENGTH = 79
LINE_ENDING = re.compile(rb"[\r\n]")
IGNORED_TEXT = re.compile(r"\(.*?(\)|$)|;.*|[\x00- /]")
CONFIG_QUERY = re.compile(rb"\$(/[\w/]+)\s*")  # of FluidNC; Grbl ignores every slash
HELP = "[HLP:$$ $# $G $I $N $x=val $Nx=line $J=line $SLP $C $X $H ~ ! ? ctrl-x]"
COORDINATE_SYSTEMS = ("G54", "G55", "G56", "G57", "G58", "G59", "G28", "G30")


class SoftResetError(Exception):
    """Raised to unwind the main program for a soft reset."""


class GrblFirmware:
    """The state machine of Grbl's main program, for the variant `flavour`.

    `switches_mm` is the distance from the initial position to each limit switch, and `second_ns`
    the true duration of one second of the board's clock.
    """

    def __init__(
        self, flavour: GrblVariant, settings: GrblSettings, switches_mm: float, second_ns: float
    ) -> None:
        self.flavour, self.settings, self._switches_mm = flavour, settings, switches_mm
        self.planner = GrblPlanner(settings)
        self.stepper = StepGenerator(self.planner, flavour.max_step_period_s, second_ns)
        self.now_ns = 0.0
        self.received = bytearray()
        self.written: list[TimedChunk] = []
        self._pending_commands: set[int] = set()  # real-time commands not yet handled
        self._state, self._alarm, self._last_alarm = "Idle", 0, 0

    def receive_realtime_command(self, command: int) -> None:
        """Register the real-time command byte `command`. A reset during motion raises an alarm."""
        self._pending_commands.add(command)
        if command == RESET and self._state == "Home":
            self._trigger_alarm(RESET_IN_HOMING)
        elif command == RESET and self.stepper.is_running:
            self._trigger_alarm(RESET_IN_MOTION)

    def check_limit_switches(self) -> None:
        """Raise the hard-limit alarm if a limit switch is closed during a move or a jog."""
        if self._state in ("Run", "Jog") and self._get_closed_switches():
            self._trigger_alarm(HARD_LIMIT)

    def power_up(self, blank: bool) -> Delays:
        """Run the main program from power-on. `blank` emulates an uninitialised EEPROM."""
        self.stepper.abort_motion(self.now_ns)
        self.stepper.set_step_count(self.now_ns, (0, 0, 0))
        self._state, self._alarm = "Alarm" if self.settings.locks_at_start else "Idle", 0
        self._last_alarm = HOMING_REQUIRED if self.flavour.is_grblhal else 0
        if blank:
            self._write_lines(
                "error:7", *([] if self.flavour.is_grblhal else self.settings.format_lines())
            )
        while True:
            yield from self._run_boot_sequence()
            if blank and not self.flavour.is_grblhal:
                self._write_lines(">:error:7", ">:error:7")  # two unreadable start-up lines
            blank = False
            with suppress(SoftResetError):
                yield from self._process_input()

    def _run_boot_sequence(self) -> Delays:
        self.stepper.abort_motion(self.now_ns)
        self.received.clear()
        self._pending_commands.clear()
        self._parser = GcodeParser(self._get_position_mm())
        self._reporter = GrblStatusReporter(self.settings, self.flavour.is_grblhal)
        yield BOOT_S
        self._write_lines("", self.flavour.banner)
        if self.settings[21] and self._get_closed_switches():
            self._state = "Alarm"
            self._write_lines("[MSG:Check Limits]")
        if self._state == "Alarm":
            self._write_lines("[MSG:'$H'|'$X' to unlock]")
        else:
            self._state = "Idle"

    def _process_input(self) -> Delays:
        text, previous_text, response = b"", b"", "ok"
        while True:
            yield from self._wait_until(lambda: self.received)
            line_end = LINE_ENDING.search(self.received)
            size = line_end.end() if line_end else len(self.received)
            text += self.received[:size]
            del self.received[:size]
            if self.flavour.is_grblhal and text == b"\n" and previous_text.endswith(b"\r"):
                text = previous_text = b""  # only grblHAL treats CR LF as one line ending
            elif line_end and self.flavour.is_fluidnc and (query := CONFIG_QUERY.fullmatch(text)):
                self._write_lines(*self.settings.answer_config_query(query[1].decode().lower()))
                text = b""
            elif line_end:
                line, previous_text, text = IGNORED_TEXT.sub("", text.decode()).upper(), text, b""
                repeats_error = (
                    self.flavour.is_grblhal and response != "ok" and line[:1] not in ("", "$")
                )
                response = response if repeats_error else (yield from self._execute_line(line))
                self._write_lines(response)
            if not self.received:
                self._start_cycle()

    def _execute_line(self, line: str) -> Generator[float, None, str]:
        """Execute `line` and return its response: `ok` or `error:<code>`."""
        try:
            if len(line) > MAX_LINE_LENGTH:
                raise GcodeLineError(GrblErrorCode.TOO_LONG)
            if line:
                yield LINE_S
                yield from (
                    self._execute_system_command(line[1:])
                    if line[0] == "$"
                    else self._execute_gcode(line)
                )
        except GcodeLineError as error:
            return f"error:{error.code}"
        except SoftResetError:
            self._write_lines("ok")  # a line that a reset interrupts is acknowledged too
            raise
        return "ok"

    def _execute_gcode(self, line: str) -> Delays:
        if self._state in ("Alarm", "Jog"):
            raise GcodeLineError(GrblErrorCode.LOCKED)
        offset_mm = self._parser.offset_mm
        action = self._parser.execute_line(line)
        if self._parser.offset_mm != offset_mm:
            self._reporter.schedule_offset_report()
        if isinstance(action, LinearMove):
            if not self.settings.is_within_soft_limits(action.target_mm):
                self.stepper.is_braking = True
                yield from self._wait_until(lambda: not self.stepper.is_running)
                self._trigger_alarm(SOFT_LIMIT)
            yield from self._queue_move(action)
        elif action is not None:
            self._start_cycle()
            yield from self._wait_until(lambda: self._state == "Idle")
            for _ in range(ceil(action / DWELL_STEP_S)):
                yield from self._wait_until(lambda: True)
                yield DWELL_STEP_S

    def _execute_system_command(self, command: str) -> Delays:
        """Execute a system `command`: a line that started with `$`, without that character."""
        if command in ("", "G"):
            self._write_lines(self._parser.format_modes() if command else HELP)
        elif command.startswith("J=") and self._state in ("Idle", "Jog"):
            yield from self._execute_jog(self._parser.parse_jog(command[2:]))
        elif command == "X":
            if self._state == "Alarm" and self._last_alarm == HOMING_REQUIRED:
                raise GcodeLineError(GrblErrorCode.HOMING_REQUIRED)
            if self._state == "Alarm":
                self._state = "Idle"
                self._write_lines("[MSG:Caution: Unlocked]")
        elif self._state not in ("Idle", "Alarm") or command.startswith("J="):
            raise GcodeLineError(GrblErrorCode.NOT_IDLE)
        elif command == "H":
            yield from self._run_homing_cycle()
        elif command in ("$", "I"):
            settings = self.settings
            lines = settings.format_build_info() if command == "I" else settings.format_lines()
            self._write_lines(*lines)
        elif command == "#":
            zero, offset = map(self._reporter.format_lengths, ((0, 0, 0), self._parser.offset_mm))
            self._write_lines(*(f"[{frame}:{zero}]" for frame in COORDINATE_SYSTEMS))
            self._write_lines(f"[G92:{offset}]", "[TLO:0.000]", f"[PRB:{zero}:0]")
        elif self.settings.apply_assignment(command) == 13:
            self._reporter.schedule_offset_report()

    def _execute_jog(self, move: LinearMove) -> Delays:
        if not self.settings.is_within_soft_limits(move.target_mm):
            raise GcodeLineError(GrblErrorCode.BEYOND_TRAVEL)
        self._parser.position_mm = move.target_mm
        yield from self._queue_move(move)
        self._start_cycle("Jog")

    def _run_homing_cycle(self) -> Delays:
        """Home Z, then X and Y together: seek the switch, pull off, approach slowly, pull off."""
        settings = self.settings
        if not settings[22]:
            raise GcodeLineError(GrblErrorCode.HOMING_OFF)
        self._state = "Home"
        for axes in ([2], [0, 1]):
            for gap_mm, feed in ((0, 25), (settings[27], 25), (0, 24), (settings[27], 25)):
                target_mm, distances_mm = self._get_position_mm(), self._get_switch_distances_mm()
                for i in axes:
                    target_mm[i] += self.settings.get_switch_side(i) * (distances_mm[i] - gap_mm)
                self.planner.add_move(LinearMove(target_mm, settings[feed] * len(axes) ** 0.5))
                self.stepper.start_motion(self.now_ns)
                while self.stepper.is_running:
                    yield inf
                if self._alarm:
                    yield from self._report_alarm()
                yield settings[26] / 1000
        x, y, z = (round(settings.get_home_position_mm(i) * settings[100 + i]) for i in range(3))
        self.stepper.set_step_count(self.now_ns, (x, y, z))
        self._parser.position_mm = self._get_position_mm()
        yield from self._wait_until(lambda: True)
        self._state = "Idle"

    def _queue_move(self, move: LinearMove) -> Delays:
        if len(self.planner.blocks) == self.flavour.block_capacity:
            self._start_cycle()
        yield from self._wait_until(lambda: len(self.planner.blocks) < self.flavour.block_capacity)
        self.planner.add_move(move)
        if self.stepper.is_running:
            self.stepper.start_motion(self.now_ns)

    def _start_cycle(self, state: str = "Run") -> None:
        if self._state == "Idle" and self.planner.blocks:
            self._state = state
            self.stepper.start_motion(self.now_ns)

    def _wait_until(self, condition: Callable[[], object]) -> Delays:
        """Handle real-time commands until `condition()` is true and no feed hold is active."""
        while True:
            if self._pending_commands:
                yield REACTION_S
            if self._alarm:
                yield from self._report_alarm()
            if self._state in ("Run", "Jog") and not self.stepper.is_running:
                self._finish_motion()
            if self._pending_commands:
                self._handle_realtime_commands()
            if self._state != "Hold" and condition():
                return
            yield inf

    def _finish_motion(self) -> None:
        if self.stepper.is_braking:
            self.stepper.abort_motion(self.now_ns)
            self._parser.position_mm = self._get_position_mm()
        self._state = "Idle"
        self._start_cycle()

    def _handle_realtime_commands(self) -> None:
        commands, self._pending_commands = self._pending_commands, set()
        if RESET in commands:
            raise SoftResetError
        if STATUS in commands:
            self._report_status()
        if self._state == "Jog" and commands & {HOLD, CANCEL_JOG}:
            self.stepper.is_braking = True
        elif HOLD in commands and self._state in ("Idle", "Run"):
            self._state, self.stepper.is_braking = "Hold", True
        elif RESUME in commands and self._state == "Hold" and not self.stepper.is_running:
            self._state, self.stepper.is_braking = "Idle", False
            self._write_lines(*(["[MSG:]"] if self.flavour.is_grblhal else []))
            self._start_cycle()

    def _trigger_alarm(self, alarm: int) -> None:
        self.stepper.abort_motion(self.now_ns)
        self._alarm = alarm

    def _report_alarm(self) -> Delays:
        alarm, self._alarm, self._state = self._alarm, 0, "Alarm"
        self._last_alarm = alarm
        self._write_lines(f"ALARM:{alarm}")
        yield self.flavour.alarm_pause_s
        if alarm in (HARD_LIMIT, SOFT_LIMIT):
            self._write_lines("[MSG:Reset to continue]")
            self._pending_commands.clear()  # a reset during the pause is lost
            while RESET not in self._pending_commands:
                yield inf
        raise SoftResetError

    def _report_status(self) -> None:
        state = f"Hold:{self.stepper.is_running:d}" if self._state == "Hold" else self._state
        if (
            state == "Alarm"
            and self.flavour.is_grblhal
            and int(self.settings[10]) & ALARM_SUBSTATE_BIT
        ):
            state = f"Alarm:{self._last_alarm}"
        free_blocks = self.flavour.block_capacity - len(self.planner.blocks)
        free_space = free_blocks, self.flavour.reported_buffer_bytes - len(self.received)
        coordinates = self._get_position_mm(), self._parser.offset_mm
        self._write_lines(
            self._reporter.format_report(
                state, *coordinates, free_space, self.stepper.speed, self._get_closed_switches()
            )
        )

    def _write_lines(self, *lines: str) -> None:
        self.written += [(int(self.now_ns), f"{line}\r\n".encode()) for line in lines]

    def _get_position_mm(self) -> list[float]:
        return [
            n / self.settings[100 + i]
            for i, n in enumerate(self.stepper.get_step_count(self.now_ns))
        ]

    def _get_switch_distances_mm(self) -> list[float]:
        """Return the distance of each axis from its limit switch."""
        steps = enumerate(self.stepper.get_true_steps(self.now_ns))
        return [
            self._switches_mm - self.settings.get_switch_side(i) * n / self.settings[100 + i]
            for i, n in steps
        ]

    def _get_closed_switches(self) -> str:
        """Return the letters of the axes whose limit switch is closed."""
        return "".join(
            [
                axis
                for axis, mm in zip("XYZ", self._get_switch_distances_mm(), strict=True)
                if mm <= 0
            ]
        )
