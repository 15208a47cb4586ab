"""Grbl's firmware variants and numbered settings."""

from dataclasses import dataclass
from math import inf

from hil_simulators.emulators.grbl.gcode import GcodeLineError, GrblErrorCode, parse_number


@dataclass(frozen=True)
class GrblVariant:
    """The identification, buffer sizes and timing of one firmware variant."""

    banner: str
    build_info: tuple[str, ...]  # the response to $I
    block_capacity: int
    buffer_bytes: int
    reported_buffer_bytes: int  # free bytes that a status report gives for an empty buffer
    max_step_period_s: float  # limited by the range of the step timer
    status_mask: int  # factory value of $10
    alarm_pause_s: float
    is_grblhal: bool = False
    is_fluidnc: bool = False


GRBL_VARIANTS = {
    "grbl": GrblVariant(
        banner="Grbl 1.1h ['$' for help]",
        build_info=("[VER:1.1h.20190830:]", "[OPT:V,15,128]"),
        block_capacity=15,
        buffer_bytes=127,
        reported_buffer_bytes=128,
        max_step_period_s=8 * 2**16 / 16e6,
        status_mask=1,
        alarm_pause_s=0.5,
    ),
    "grblhal": GrblVariant(
        banner="GrblHAL 1.1f ['$' or '$HELP' for help]",
        build_info=("[VER:1.1f.20260817:]", "[OPT:VNML+,100,1024,3,0]", "[FIRMWARE:grblHAL]"),
        block_capacity=100,
        buffer_bytes=1023,
        reported_buffer_bytes=1023,
        max_step_period_s=inf,
        status_mask=511,
        alarm_pause_s=0.1,
        is_grblhal=True,
    ),
    "fluidnc": GrblVariant(
        banner="Grbl 3.9 [FluidNC v3.9.3 (noradio) '$' for help]",
        build_info=("[VER:3.9 FluidNC v3.9.3:]", "[OPT:PHS]"),
        block_capacity=15,
        buffer_bytes=255,
        reported_buffer_bytes=256,
        max_step_period_s=8 * 2**16 / 20e6,
        status_mask=1,
        alarm_pause_s=0.5,
        is_fluidnc=True,
    ),
}


def _repeat_for_axes(first: int, value: float) -> dict[int, float]:
    return dict.fromkeys(range(first, first + 3), value)


FACTORY_SETTINGS: dict[int, float] = {
    **{0: 10, 1: 25, 2: 0, 3: 0, 4: 0, 5: 0, 6: 0, 10: 1, 11: 0.01, 12: 0.002, 13: 0},
    **{20: 0, 21: 0, 22: 0, 23: 0, 24: 25, 25: 500, 26: 250, 27: 1, 30: 1000, 31: 0, 32: 0},
    **_repeat_for_axes(100, 250),
    **_repeat_for_axes(110, 500),
    **_repeat_for_axes(120, 10),
    **_repeat_for_axes(130, 200),
}
BENCH_SETTINGS = _repeat_for_axes(110, 6000) | _repeat_for_axes(120, 500)  # 100 mm/s and 500 mm/s²
DECIMAL_SETTINGS = {11, 12, 24, 25, 27, *range(100, 133)}
FLUIDNC_SETTINGS = {10, 20, 21, 22, 23, 30, 32, *range(100, 133)}  # those that it lists
FLUIDNC_AXIS_ITEMS = {
    100: "steps_per_mm",
    110: "max_rate_mm_per_min",
    120: "acceleration_mm_per_sec2",
    130: "max_travel_mm",
}


class GrblSettings(dict[int, float]):
    """The `$` settings of the firmware `variant`, which start as `values`, by number.

    `home_mm` is the machine position that homing sets, or None if the variant's default applies.
    """

    def __init__(
        self, values: dict[int, float], variant: GrblVariant, home_mm: float | None
    ) -> None:
        super().__init__(values)
        self._variant, self._home_mm = variant, home_mm

    @property
    def origin_mm(self) -> float | None:
        """The position that homing sets on every axis, or None if all positions are negative."""
        sets_origin = self._variant.is_fluidnc or (self._variant.is_grblhal and int(self[22]) & 8)
        return 0.0 if self._home_mm is None and sets_origin else self._home_mm

    @property
    def locks_at_start(self) -> bool:
        """Whether the firmware starts in the Alarm state. grblHAL has a bit of $22 for that."""
        return int(self[22]) & 5 == 5 if self._variant.is_grblhal else bool(self[22])

    def get_switch_side(self, axis: int) -> int:
        """Return 1 if the limit switch of `axis` is at its positive end, or else -1."""
        return -1 if int(self[23]) >> axis & 1 else 1

    def get_home_position_mm(self, axis: int) -> float:
        """Return the machine position of `axis` at the end of homing."""
        if self.origin_mm is not None:
            return self.origin_mm
        return -self[27] if self.get_switch_side(axis) > 0 else self[27] - self[130 + axis]

    def get_axis_values(self, first: int) -> tuple[float, float, float]:
        """Return the X, Y and Z values of the three settings that start at number `first`."""
        return self[first], self[first + 1], self[first + 2]

    def format_lines(self) -> list[str]:
        """Return the lines of the response to `$$`."""
        keys = [key for key in self if key in FLUIDNC_SETTINGS or not self._variant.is_fluidnc]
        return [f"${key}={self[key]:.{3 * (key in DECIMAL_SETTINGS)}f}" for key in keys]

    def format_build_info(self) -> list[str]:
        """Return the lines of the response to `$I`, where the option Z says that homing sets 0."""
        option = "Z" * (self.origin_mm is not None and not self._variant.is_fluidnc)
        return [line.replace("[OPT:V", f"[OPT:V{option}") for line in self._variant.build_info]

    def answer_config_query(self, path: str) -> list[str]:
        """Return the lines of FluidNC's response to a query of the config.yaml item `path`."""
        items = {"/junction_deviation_mm": self[11], "/report_inches": bool(self[13])}
        for axis, letter in enumerate("xyz"):
            axis_items = {name: self[key + axis] for key, name in FLUIDNC_AXIS_ITEMS.items()}
            axis_items["soft_limits"] = bool(self[20])
            if self[22]:
                axis_items["homing/cycle"] = 1 if letter == "z" else 2
                axis_items["homing/positive_direction"] = self.get_switch_side(axis) > 0
                axis_items["homing/mpos_mm"] = self.get_home_position_mm(axis)
            items |= {f"/axes/{letter}/{name}": value for name, value in axis_items.items()}
        if path not in items:
            return [f"error:{GrblErrorCode.BAD_STATEMENT}"]
        return [f"${path}={items[path]}".lower(), "ok"]

    def apply_assignment(self, assignment: str) -> int:
        """Validate and store an `assignment` such as `110=500`; return the setting's number."""
        name, equals, text = assignment.partition("=")
        key = int(parse_number(name))
        if not equals or key not in self:
            raise GcodeLineError(GrblErrorCode.BAD_STATEMENT)
        if (value := parse_number(text)) < 0:
            raise GcodeLineError(GrblErrorCode.NEGATIVE)
        if key == 20 and value and not self[22]:
            raise GcodeLineError(GrblErrorCode.SOFT_LIMITS_NEED_HOMING)
        self[key] = value
        if not self[22]:
            self[20] = 0
        return key

    def is_within_soft_limits(self, target_mm: list[float]) -> bool:
        """Return whether the soft limits allow the machine position `target_mm`."""
        return not self[20] or all(map(self._is_within_travel, range(3), target_mm, strict=True))

    def _is_within_travel(self, axis: int, position_mm: float) -> bool:
        margin_mm = self[27] if self._variant.is_grblhal and self[21] else 0
        reach_mm = self[130 + axis] - margin_mm
        if self.origin_mm is None:
            return margin_mm <= -position_mm <= reach_mm
        return 0 <= (self.origin_mm - position_mm) * self.get_switch_side(axis) <= reach_mm
