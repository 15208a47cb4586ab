"""Grbl's line protocol: error codes, flow control, and timestamped status reports."""

import re
from collections import deque
from typing import NamedTuple

from hil_drivers.core.clock import SECOND
from hil_drivers.links.base import Link, LinkError
from hil_drivers.links.lines import LineChannel, TimedLine

GARBLED_LINE = "a line reached it garbled; check the cable"
SYNTAX_ERROR_CODES = (1, 2, 3, 4, 11, 14, *range(20, 40))  # the driver's own lines cause none
GRBLHAL_CODE_PATTERN = re.compile(r"error:[45]\d|ALARM:1\d")  # FluidNC numbers these otherwise
CODE_DESCRIPTIONS = {
    **dict.fromkeys((f"error:{code}" for code in SYNTAX_ERROR_CODES), GARBLED_LINE),
    "error:5": "homing is off ($22)",
    "error:7": "its stored settings could not be read",
    "error:8": "the command is valid only in the Idle state",
    "error:9": "it is locked by an alarm; home it",
    "error:15": "the move goes beyond its travel ($130 to $132)",
    "error:13": "its safety door is open",
    "error:45": "a limit switch is closed; move the stage off it",
    "error:46": "it must be homed first, and cannot be unlocked; set `if_locked` to home",
    "error:50": "its emergency stop is pressed",
    "error:51": "a motor driver reports a fault",
    "ALARM:1": "it hit a limit switch, and its position is lost; home it",
    "ALARM:2": "a move goes beyond its soft limits ($20, $130 to $132)",
    "ALARM:3": "it was reset while moving, and its position is lost; home it",
    "ALARM:6": "it was reset while homing",
    "ALARM:7": "its safety door opened while homing",
    "ALARM:8": "a limit switch stayed closed while homing; check the wiring, or raise $27",
    "ALARM:9": "it found no limit switch while homing; check the wiring and $23",
    "ALARM:10": "its emergency stop is pressed",
    "ALARM:11": "it must be homed first",
    "ALARM:12": "a limit switch is closed; move the stage off it",
    "ALARM:17": "a motor driver reports a fault",
}
FLUIDNC_CODE_DESCRIPTIONS = {
    **{
        code: text
        for code, text in CODE_DESCRIPTIONS.items()
        if not GRBLHAL_CODE_PATTERN.match(code)
    },
    "error:5": "no axis has a homing cycle in config.yaml",
    "ALARM:2": "a move goes beyond its soft limits (max_travel_mm and mpos_mm in config.yaml)",
    "ALARM:8": "a limit switch stayed closed while homing; check the wiring, or raise pulloff_mm",
    "ALARM:9": "it found no limit switch while homing; check the wiring and positive_direction",
    "ALARM:10": "its spindle control failed",
    "ALARM:11": "a control pin was active at start-up; release its button or switch",
    "ALARM:12": "it cannot tell which limit switch is closed; move the stage off the switch",
    "ALARM:13": "it made a hard stop, and its position is lost; home it",
    "ALARM:14": "it must be homed first",
}

RESPONSE_TIMEOUT_NS = 2 * SECOND
RECEIVE_BUFFER_BYTES = 127  # Grbl silently drops bytes that do not fit
COORDINATES_PATTERN = r"(-?\d+\.\d+(?:,-?\d+\.\d+){2,})"
STATUS_PATTERN = re.compile(
    rf"<([\w:]+)\|([MW])Pos:{COORDINATES_PATTERN}(?=[|>])(?:.*\|WCO:{COORDINATES_PATTERN})?.*>"
)
HELP_PATTERN = re.compile(r" \[?'\$'.*")  # the end of a banner
# Every other line: a response, an alarm, a banner, a setting, a message or a start-up line's echo.
LINE_PATTERN = re.compile(r"ok|error:(\d+|[A-Z][ -~]+)|ALARM:\d+|(Grbl|[$>])[ -~]+|\[[ -~]*\]")


class GrblError(LinkError):
    """Grbl reported an error or stopped following commands. The driver is stopping the stage."""


class GrblStatus(NamedTuple):
    """A status report, with the estimated time at which it was sampled."""

    time_ns: int
    state: str
    position: list[float]  # in machine coordinates, in mm or inches

    @property
    def is_locked(self) -> bool:
        """Whether an alarm locks the machine. grblHAL may add its code, as in `Alarm:11`."""
        return self.state.startswith("Alarm")

    @property
    def is_stationary(self) -> bool:
        """Whether the machine is at rest."""
        return self.is_locked or self.state in ("Idle", "Hold:0")


class GrblProtocol:
    """The host's side of Grbl's line protocol on `link`, with character-counting flow control."""

    def __init__(self, link: Link) -> None:
        self.link, self.channel = link, LineChannel(link)
        self.is_fluidnc = False  # set by any banner or message that names it
        self.banner = ""  # the start-up line received since the last reset
        self.info_lines: deque[str] = deque(maxlen=1000)  # settings, and messages in [brackets]
        self.error_message = ""  # the first error since this was last cleared
        self.round_trips_ns: deque[int] = deque(maxlen=1000)
        self.unanswered_count = 0  # consecutive status requests without a reply
        self._pending_line_sizes: deque[int] = deque()  # of the lines awaiting `ok`
        self._work_offset: list[float] | None = None
        self._request_sent_ns = self._request_arrival_ns = self._line_arrival_ns = -(2**63)

    @property
    def is_acknowledged(self) -> bool:
        """Whether Grbl has acknowledged every line sent."""
        return not self._pending_line_sizes

    def has_lost_response(self, status: GrblStatus) -> bool:
        """Return whether `status` shows Grbl idle long after a line that it has not answered."""
        is_overdue = status.time_ns > self._line_arrival_ns + RESPONSE_TIMEOUT_NS
        return status.state == "Idle" and is_overdue and not self.is_acknowledged

    def has_buffer_space(self, line: str) -> bool:
        """Return whether `line` fits in Grbl's receive buffer."""
        return sum(self._pending_line_sizes) + len(line) + 1 <= RECEIVE_BUFFER_BYTES

    def send_line(self, now_ns: int, line: str) -> None:
        """Send `line` and a newline at `now_ns`."""
        self._pending_line_sizes.append(len(line) + 1)
        self._line_arrival_ns = self.channel.write_bytes(now_ns, f"{line}\n".encode())

    def request_status(self, now_ns: int) -> None:
        """Request a status report at `now_ns`."""
        self._request_sent_ns = now_ns
        self._request_arrival_ns = self.channel.write_bytes(now_ns, b"?")
        self.unanswered_count += 1

    def send_feed_hold(self, now_ns: int) -> None:
        """Send a feed hold at `now_ns`, which brakes the stage."""
        self.channel.write_bytes(now_ns, b"!")

    def send_soft_reset(self, now_ns: int) -> None:
        """Send a soft reset at `now_ns`, which clears Grbl's queue of moves."""
        self.banner = ""
        self.channel.write_bytes(now_ns, b"\x18")

    def read_status_reports(self, now_ns: int) -> list[GrblStatus]:
        """Process the lines received by `now_ns`, and return the status reports among them."""
        reports = []
        for line in self.channel.iter_lines(now_ns):
            if report := STATUS_PATTERN.fullmatch(line.text):
                if self.unanswered_count and (status := self._parse_status(line, report)):
                    reports.append(status)
            elif LINE_PATTERN.fullmatch(line.text):
                self._handle_line(line.text)
            else:
                self.channel.record_garbled_line(line.text)
        return reports

    def _handle_line(self, line: str) -> None:
        self.is_fluidnc = self.is_fluidnc or "FluidNC" in line
        if line.startswith(("ok", "error:")) and self._pending_line_sizes:
            self._pending_line_sizes.popleft()
        if line.startswith(("error:", "ALARM:")):
            descriptions = FLUIDNC_CODE_DESCRIPTIONS if self.is_fluidnc else CODE_DESCRIPTIONS
            description = descriptions.get(line, "see the list of codes of this firmware")
            self.error_message = self.error_message or f"reports {line}: {description}"
        elif line.startswith("Grbl"):
            self.error_message = "restarted, and its position is lost" if self.banner else ""
            self.banner = HELP_PATTERN.sub("", line).replace("[", "")
            self._work_offset, self.unanswered_count = None, 0
            self._pending_line_sizes.clear()
        elif line.startswith(("$", "[")):
            self.info_lines.append(line)

    def _parse_status(self, line: TimedLine, report: re.Match[str]) -> GrblStatus | None:
        """Return the status in `report`, or None if it lacks a work offset that is yet unknown."""
        self.unanswered_count = 0
        self.round_trips_ns.append(line.arrived_ns - self._request_sent_ns)
        state, coordinate_system, numbers, offset = report.groups()
        position = [float(number) for number in numbers.split(",")]
        if offset:
            self._work_offset = [float(number) for number in offset.split(",")]
        if coordinate_system == "W":
            if self._work_offset is None:
                return None
            position = [a + b for a, b in zip(position, self._work_offset, strict=False)]
        return GrblStatus(line.estimate_sample_ns(self._request_arrival_ns), state, position)
