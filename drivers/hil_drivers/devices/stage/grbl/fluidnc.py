"""The limits of a FluidNC machine, which keeps them in config.yaml and not in numbered settings."""

import re
from collections.abc import Iterable

import numpy as np

from hil_drivers.core.arrays import FloatArray
from hil_drivers.devices.stage.grbl.machine import AXIS_SETTINGS, GrblMachineLimits

ITEM_PATTERN = re.compile(r"\$/([\w/]+)=(true|false|-?\d+\.?\d*)")
AXIS_ITEMS = {  # by the number of the equivalent Grbl setting of the X axis
    100: "steps_per_mm",
    110: "max_rate_mm_per_min",
    120: "acceleration_mm_per_sec2",
    130: "max_travel_mm",
}
# The values that apply to an axis with no `homing` section.
HOMING_DEFAULTS = {"homing/cycle": 0.0, "homing/positive_direction": 1.0, "homing/mpos_mm": 0.0}


def list_config_queries(letters: str) -> list[str]:
    """Return the commands that read the configuration of the axes named in `letters`."""
    names = [*AXIS_ITEMS.values(), "soft_limits", *HOMING_DEFAULTS]
    axis_queries = [f"$/axes/{letter}/{name}" for letter in letters.lower() for name in names]
    return ["$/junction_deviation_mm", "$/report_inches", *axis_queries]


class FluidNcMachineLimits(GrblMachineLimits):
    """The limits of the axes in `letters`, from `listing`: the replies to `list_config_queries`.

    The constructor raises `KeyError` for an item that is missing.
    """

    MIN_STEPS_PER_S = 38.2  # the range of its step timer

    def _parse_settings(self, listing: Iterable[str]) -> dict[int, float]:
        self._items = {
            f"/{match[1]}": float({"true": 1, "false": 0}.get(match[2], match[2]))
            for match in filter(None, map(ITEM_PATTERN.fullmatch, listing))
        }
        settings = {
            base_key + axis: value
            for base_key, name in AXIS_ITEMS.items()
            for axis, value in zip(self._axes, self._get_axis_items(name).tolist(), strict=True)
        }
        homes_negative = self._get_axis_items("homing/positive_direction") == 0
        return settings | {
            11: self._items["/junction_deviation_mm"],
            13: self._items["/report_inches"],
            20: float(self._get_axis_items("soft_limits").any()),
            22: float((self._get_axis_items("homing/cycle") > 0).any()),
            23: float(homes_negative @ 2 ** np.array(self._axes)),
        }

    def _compute_soft_limits_mm(self, listing: Iterable[str]) -> tuple[FloatArray, FloatArray]:
        start_mm = self._get_axis_items("homing/mpos_mm") - self.travel_mm * (self.inward_signs < 0)
        return np.where(self._get_axis_items("soft_limits"), start_mm, np.nan), self.travel_mm

    def _format_setting(self, quantity: str, index: int) -> str:
        name = AXIS_ITEMS[AXIS_SETTINGS[quantity][0]]
        return f"{self._letters[index]} {name}={self._get_axis_items(name)[index]:g}"

    def _get_axis_items(self, name: str) -> FloatArray:
        keys = [f"/axes/{letter}/{name}" for letter in self._letters.lower()]
        if name in HOMING_DEFAULTS:
            return np.array([self._items.get(key, HOMING_DEFAULTS[name]) for key in keys])
        return np.array([self._items[key] for key in keys])
