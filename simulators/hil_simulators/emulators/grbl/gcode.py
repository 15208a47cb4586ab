"""A G-code parser for linear moves. Arcs, probing, spindles and stored offsets are rejected."""

import re
from dataclasses import dataclass, replace
from enum import IntEnum
from math import inf
from typing import NamedTuple

NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)"
WORD = re.compile(rf"(.)({NUMBER})?")
MODAL_GROUPS = {
    0: "motion",
    1: "motion",
    4: "non-modal",
    53: "non-modal",
    92: "non-modal",
    17: "plane",
    54: "frame",
    20: "unit",
    21: "unit",
    90: "distance",
    91: "distance",
    93: "feed-mode",
    94: "feed-mode",
}


class GrblErrorCode(IntEnum):
    """The numbers that Grbl reports as `error:<code>`."""

    NO_LETTER = 1
    BAD_NUMBER = 2
    BAD_STATEMENT = 3
    NEGATIVE = 4
    HOMING_OFF = 5
    NOT_IDLE = 8
    LOCKED = 9
    SOFT_LIMITS_NEED_HOMING = 10
    TOO_LONG = 11
    BEYOND_TRAVEL = 15
    BAD_JOG = 16
    UNSUPPORTED = 20
    SAME_GROUP = 21
    NO_FEED = 22
    REPEATED = 25
    NO_VALUE = 28
    HOMING_REQUIRED = 46


class GcodeLineError(Exception):
    """Raised when Grbl rejects a line with the error `code`."""

    def __init__(self, code: GrblErrorCode) -> None:
        self.code = code


class LinearMove(NamedTuple):
    """A straight move to a machine position at a feed rate."""

    target_mm: list[float]  # machine position
    feed: float  # mm/min, or moves per minute in inverse-time mode (G93)
    is_inverse_time: bool = False


@dataclass
class GcodeParser:
    """The modal G-code state that persists between lines. A rejected line does not change it."""

    position_mm: list[float]
    offset_mm: tuple[float, ...] = (0.0, 0.0, 0.0)
    motion: int = 0
    unit: int = 21
    distance: int = 90
    feed_mode: int = 94
    feed: float = 0

    def format_modes(self) -> str:
        """Return the modal state as the response to `$G`."""
        active_modes = f"G{self.motion} G54 G17 G{self.unit} G{self.distance} G{self.feed_mode}"
        return f"[GC:{active_modes} M5 M9 T0 F{self.feed:.0f} S0]"

    def execute_line(self, line: str) -> LinearMove | float | None:
        """Apply `line` to the modal state; return its move, its dwell in seconds, or None."""
        modes, values = _parse_words(line)
        motion, unit = modes.get("motion", self.motion), modes.get("unit", self.unit)
        feed_mode, distance = (
            modes.get("feed-mode", self.feed_mode),
            modes.get("distance", self.distance),
        )
        non_modal, scale = modes.get("non-modal"), 25.4 if unit == 20 else 1.0
        coordinates_mm = {i: values[axis] * scale for i, axis in enumerate("XYZ") if axis in values}
        feed = self.feed if feed_mode == self.feed_mode == 94 else 0
        if "F" in values:
            feed = values["F"] * (scale if feed_mode == 94 else 1)
        if motion == 1 and not feed and non_modal != 92 and (coordinates_mm or "motion" in modes):
            raise GcodeLineError(GrblErrorCode.NO_FEED)
        if non_modal == 4 and "P" not in values:
            raise GcodeLineError(GrblErrorCode.NO_VALUE)
        self.motion, self.unit, self.feed_mode, self.distance = motion, unit, feed_mode, distance
        self.feed = feed
        if non_modal == 4:
            return values["P"]
        if non_modal == 92:
            offsets = {i: self.position_mm[i] - mm for i, mm in coordinates_mm.items()}
            self.offset_mm = tuple(offsets.get(i, mm) for i, mm in enumerate(self.offset_mm))
            return None
        return (
            self._plan_move(coordinates_mm, in_machine_coordinates=non_modal == 53)
            if coordinates_mm
            else None
        )

    def parse_jog(self, line: str) -> LinearMove:
        """Return the move of the jog `line`, which has its own feed and changes no modal state."""
        move = replace(self, motion=1, feed_mode=94, feed=0).execute_line(line)
        if not isinstance(move, LinearMove) or move.is_inverse_time:
            raise GcodeLineError(GrblErrorCode.BAD_JOG)
        return move

    def _plan_move(
        self, coordinates_mm: dict[int, float], in_machine_coordinates: bool
    ) -> LinearMove:
        origin = self.position_mm if self.distance == 91 else self.offset_mm
        target = self.position_mm.copy()
        for i, mm in coordinates_mm.items():
            target[i] = mm if in_machine_coordinates else origin[i] + mm
        self.position_mm = target
        return (
            LinearMove(target, self.feed, self.feed_mode == 93)
            if self.motion
            else LinearMove(target, inf)
        )


def parse_number(text: str) -> float:
    """Return `text` as a float, or raise `GcodeLineError` if it is not a G-code number."""
    if not re.fullmatch(NUMBER, text):
        raise GcodeLineError(GrblErrorCode.BAD_NUMBER)
    return float(text)


def _parse_words(line: str) -> tuple[dict[str, int], dict[str, float]]:
    """Return the G codes of `line` by modal group, and its other values by letter."""
    modes: dict[str, int] = {}
    values: dict[str, float] = {}
    for letter, text in WORD.findall(line):
        if not letter.isalpha():
            raise GcodeLineError(GrblErrorCode.NO_LETTER)
        if not text:
            raise GcodeLineError(GrblErrorCode.BAD_NUMBER)
        value = float(text)
        if letter == "G" and value in MODAL_GROUPS:
            if (group := MODAL_GROUPS[int(value)]) in modes:
                raise GcodeLineError(GrblErrorCode.SAME_GROUP)
            modes[group] = int(value)
        elif letter not in "XYZFPN":
            raise GcodeLineError(GrblErrorCode.UNSUPPORTED)
        elif letter in values:
            raise GcodeLineError(GrblErrorCode.REPEATED)
        elif value < 0 and letter in "FPN":
            raise GcodeLineError(GrblErrorCode.NEGATIVE)
        else:
            values[letter] = value
    return modes, values
