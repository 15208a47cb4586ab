"""A Grbl machine's limits, parsed from its settings, and a model of its motion planner."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.errors import InputError
from hil_drivers.devices.stage.base import StageLimits, StagePath

SETTING_PATTERN = re.compile(r"\$(\d+)=(\d+\.?\d*)")
OPTIONS_PATTERN = re.compile(r"\[OPT:([^,\]]*)")
SETS_ORIGIN_BIT = 8  # of grblHAL's $22
AXIS_SETTINGS = {
    "resolution": (100, "steps/mm"),
    "speed": (110, "mm/min"),
    "acceleration": (120, "mm/s²"),
    "travel": (130, "mm"),
}

EPSILON = 1e-9


class GrblMachineLimits:
    """The settings of the axes named in `letters`, from `listing`: the output of `$I` and `$$`.

    The constructor raises `KeyError` for a setting that is missing.
    """

    MIN_STEPS_PER_S = 30.5  # an Arduino Uno runs any slower move too fast

    def __init__(self, listing: Sequence[str], letters: str) -> None:
        self._letters, self._axes = letters, ["XYZ".index(letter) for letter in letters]
        self._settings = settings = self._parse_settings(listing)
        self.steps_per_mm, feed, self.acceleration, self.travel_mm = (
            np.array([settings[base_key + axis] for axis in self._axes])
            for base_key, _ in AXIS_SETTINGS.values()
        )
        self.speed, self.junction_deviation_mm = feed / 60, settings[11]
        self.is_homing_enabled, self._soft_limits = bool(int(settings[22]) & 1), bool(settings[20])
        self.inward_signs = np.array(
            [1 if int(settings[23]) >> axis & 1 else -1 for axis in self._axes]
        )
        self._soft_start_mm, self._soft_travel_mm = self._compute_soft_limits_mm(listing)
        self._steps_per_unit = self.steps_per_mm * (25.4 if settings[13] else 1)
        self._move_template = "G53G1" + "".join(f"{letter}{{:.4f}}" for letter in letters)

    def describe_settings(self) -> dict[str, str]:
        """Return the limits, and whether homing and soft limits are on, as text for display."""
        limits = {
            quantity: ", ".join(self._format_setting(quantity, i) for i in range(len(self._axes)))
            for quantity in AXIS_SETTINGS
        }
        features = {"homing": self.is_homing_enabled, "soft limits": self._soft_limits}
        return limits | {
            name: "on" if is_enabled else "off" for name, is_enabled in features.items()
        }

    def convert_report_to_mm(self, reported: list[float]) -> FloatArray:
        """Convert `reported` coordinates to mm, rounded to whole steps to undo print rounding."""
        steps = self._steps_per_unit * [reported[axis] for axis in self._axes]
        return np.rint(steps) / self.steps_per_mm

    def round_to_steps(self, target_mm: FloatArray) -> FloatArray:
        """Return `target_mm` rounded to whole motor steps."""
        return np.rint(target_mm * self.steps_per_mm) / self.steps_per_mm

    def format_move(self, target_mm: Iterable[float], duration_s: float) -> str:
        """Return the G-code for a linear move to `target_mm` that takes `duration_s`.

        It uses machine coordinates, so that no stored work offset applies.
        """
        return f"{self._move_template.format(*target_mm)}F{60 / duration_s:.3f}"

    def check_path(self, path: StagePath, zero_mm: FloatArray) -> None:
        """Raise `InputError`, naming the setting, if `path` from `zero_mm` exceeds a limit."""
        limits = StageLimits(
            self._soft_travel_mm, self.speed, self.acceleration, self._soft_start_mm - zero_mm
        )
        try:
            limits.check_path(path)
        except InputError as error:
            if excess := re.search(rf"of ({'|'.join(AXIS_SETTINGS)}).* on axis (\d)", str(error)):
                setting = self._format_setting(excess[1], int(excess[2]) - 1)
                raise InputError(f"{error} The limit is Grbl's setting for {setting}.") from None
            raise

    def _parse_settings(self, listing: Iterable[str]) -> dict[int, float]:
        matches = filter(None, map(SETTING_PATTERN.fullmatch, listing))
        return {int(match[1]): float(match[2]) for match in matches}

    def _compute_soft_limits_mm(self, listing: Iterable[str]) -> tuple[FloatArray, FloatArray]:
        """Return the lowest machine position of each axis, or NaN for no limit, and its range."""
        settings, travel_mm = self._settings, self.travel_mm
        if not self._soft_limits:
            return np.full_like(travel_mm, np.nan), travel_mm
        # With hard limits on, grblHAL keeps the pull-off distance from the ends.
        margin_mm = settings[27] if "[FIRMWARE:grblHAL]" in listing and int(settings[21]) & 1 else 0
        build_options = filter(None, map(OPTIONS_PATTERN.match, listing))
        if int(settings[22]) & SETS_ORIGIN_BIT or any("Z" in match[1] for match in build_options):
            return np.where(self.inward_signs > 0, 0, margin_mm - travel_mm), travel_mm - margin_mm
        return margin_mm - travel_mm, travel_mm - 2 * margin_mm

    def _format_setting(self, quantity: str, index: int) -> str:
        base_key, unit = AXIS_SETTINGS[quantity]
        key = base_key + self._axes[index]
        return f"{self._letters[index]} ${key}={self._settings[key]:g} {unit}"


class GrblMotionProfile:
    """Grbl's trapezoidal speed profile through a chain of moves, from rest to rest.

    Each move accelerates to its feed rate, and decelerates to the speed that its junction allows.
    """

    def __init__(
        self, points_mm: FloatArray, feeds_s: FloatArray, machine: GrblMachineLimits
    ) -> None:
        """Plan moves through `points_mm` on `machine`; without ramps each would take `feeds_s`."""
        moves_mm = np.diff(points_mm, axis=0)
        length = np.maximum(np.linalg.norm(moves_mm, axis=1), EPSILON)
        self._starts_mm, self._heading = points_mm[:-1], moves_mm / length[:, None]
        self._acceleration = acceleration = _project_limits(self._heading, machine.acceleration)
        feed = np.minimum(length / feeds_s, _project_limits(self._heading, machine.speed))
        corners = np.minimum(
            _compute_junction_speeds_squared(self._heading, machine),
            np.fmin(feed[1:], feed[:-1]) ** 2,
        )
        speeds_squared = _limit_speeds_squared(np.pad(corners, 1), 2 * acceleration * length)
        self._peak = peak = np.fmin(
            feed, np.sqrt((speeds_squared[:-1] + speeds_squared[1:]) / 2 + acceleration * length)
        )
        self._up_s, self._down_s = (
            peak - np.sqrt([speeds_squared[:-1], speeds_squared[1:]])
        ) / acceleration
        self._durations_s = (length + acceleration / 2 * (self._up_s**2 + self._down_s**2)) / peak
        self.times_s = np.append(0, np.cumsum(self._durations_s))  # at which each point is passed

    def compute_positions_mm(self, times_s: FloatArray) -> FloatArray:
        """Return the (n, axes) positions at `times_s`, on Grbl's clock."""
        move = np.searchsorted(self.times_s[1:-1], times_s)
        up_s, durations_s = self._up_s[move], self._durations_s[move]
        elapsed_s = np.clip(times_s - self.times_s[move], 0, durations_s)
        braked_s = np.maximum(elapsed_s - durations_s + self._down_s[move], 0)
        ramps = up_s**2 - np.maximum(up_s - elapsed_s, 0) ** 2 + braked_s**2
        distance_mm = self._peak[move] * elapsed_s - self._acceleration[move] / 2 * ramps
        return self._starts_mm[move] + distance_mm[:, None] * self._heading[move]


def _project_limits(headings: FloatArray, limits: FloatArray) -> FloatArray:
    """Return the largest magnitude along each of `headings` that keeps every axis in `limits`."""
    return 1 / np.maximum((np.abs(headings) / limits).max(axis=1), EPSILON)


def _compute_junction_speeds_squared(
    headings: FloatArray, machine: GrblMachineLimits
) -> FloatArray:
    """Return the squared speed on an arc that misses each corner by the junction deviation, $11."""
    turns = np.diff(headings, axis=0)
    size = np.maximum(np.linalg.norm(turns, axis=1), EPSILON)
    cosine = np.sqrt(np.maximum(1 - size**2 / 4, 0))  # of half the change of heading
    radius_mm = machine.junction_deviation_mm * cosine / np.maximum(1 - cosine, EPSILON)
    return _project_limits(turns / size[:, None], machine.acceleration) * radius_mm


def _limit_speeds_squared(speeds_squared: FloatArray, gains: FloatArray) -> FloatArray:
    """Lower `speeds_squared` until no move changes it by more than its entry of `gains`."""
    total = np.append(0, np.cumsum(gains))
    forward_pass = np.minimum.accumulate(speeds_squared - total) + total
    backward_pass = np.minimum.accumulate((speeds_squared + total)[::-1])[::-1] - total
    return np.minimum(forward_pass, backward_pass).clip(0)
