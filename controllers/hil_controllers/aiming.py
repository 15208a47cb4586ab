"""Controllers, which choose the aim position and request the beam for any device."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from pydantic import Field

from hil_controllers.prediction.interface import Forecast
from hil_drivers.core import options
from hil_drivers.core.arrays import FloatArray


class Aim(NamedTuple):
    """A controller's output: the (3,) aim position in LPS mm and whether to turn the beam on."""

    position_mm: FloatArray
    beam_on: bool


class CommandTimes(NamedTuple):
    """The times at which the aim, a beam-on and a beam-off take effect if commanded now."""

    aim_ns: int
    beam_on_ns: int
    beam_off_ns: int


@dataclass(slots=True, eq=False)
class Outlook:
    """A controller's input: the command times, the latest estimate and the predictor."""

    moments: CommandTimes
    seen_mm: FloatArray  # position of the latest valid estimate
    at: Callable[[int], Forecast]  # returns the forecast for a time in ns

    @property
    def forecast(self) -> Forecast:
        """The forecast for `moments.aim_ns`, when this command's aim takes effect."""
        return self.at(self.moments.aim_ns)


class Controller(Protocol):
    """The controller interface. `MOVES = False` declares that it always aims at home."""

    def plan(self, path_mm: FloatArray) -> FloatArray:
        """Return the home position for `path_mm`, the (n, 3) estimates from learning."""

    def step(self, now_ns: int, outlook: Outlook, readback: object) -> Aim:
        """Return the aim at `now_ns`, given `outlook` and the device's latest `readback`."""


class TrackingController:
    """Aims at the forecast position, with the beam always on."""

    Options = options.NoOptions
    MOVES = True

    def __init__(self, options: options.NoOptions) -> None:
        pass

    def plan(self, path_mm: FloatArray) -> FloatArray:
        return path_mm.mean(axis=0)

    def step(self, now_ns: int, outlook: Outlook, readback: object) -> Aim:
        return Aim(outlook.forecast.position_mm, beam_on=True)


class StaticController:
    """Aims at the target's mean position, with the beam always on."""

    Options = options.NoOptions
    MOVES = False

    def __init__(self, options: options.NoOptions) -> None:
        self._home_mm = np.full(3, np.nan)

    def plan(self, path_mm: FloatArray) -> FloatArray:
        self._home_mm = path_mm.mean(axis=0)
        return self._home_mm

    def step(self, now_ns: int, outlook: Outlook, readback: object) -> Aim:
        return Aim(self._home_mm, beam_on=True)


class GatingController:
    """Aims at the target's most frequent position, with the beam on while it is there."""

    class Options(options.Options):
        """The size and hysteresis of the gating window, and whether it uses forecasts."""

        window_mm: float = Field(2, gt=0, le=50, description="Radius in mm of the gating window.")
        hysteresis_mm: float = Field(
            0,
            ge=0,
            le=50,
            description="Added to the window's radius while the gate is open, in mm.",
        )
        predictive: bool = Field(
            True,
            description="Gate on the forecast for the time at which the beam would switch, "
            "instead of on the latest estimate.",
        )

    MOVES = False

    def __init__(self, options: Options) -> None:
        self._options, self._home_mm = options, np.full(3, np.nan)
        self._open_since_ns: int | None = None

    def plan(self, path_mm: FloatArray) -> FloatArray:
        """Return the mean position in the gating window that holds most of `path_mm`."""
        window_masks = (
            np.linalg.norm(path_mm - centre_mm, axis=1) <= self._options.window_mm
            for centre_mm in path_mm
        )
        self._home_mm = path_mm[max(window_masks, key=np.count_nonzero)].mean(axis=0)
        return self._home_mm

    def step(self, now_ns: int, outlook: Outlook, readback: object) -> Aim:
        return Aim(self._home_mm, self._update_gate(outlook))

    def _update_gate(self, outlook: Outlook) -> bool:
        """Update the gate state from `outlook`, and return whether the gate is open."""
        radius_mm, switch_time_ns = self._options.window_mm, outlook.moments.beam_on_ns
        if self._open_since_ns is not None:
            radius_mm += self._options.hysteresis_mm
            switch_time_ns = max(outlook.moments.beam_off_ns, self._open_since_ns)
        is_predictive = self._options.predictive
        position_mm = outlook.at(switch_time_ns).position_mm if is_predictive else outlook.seen_mm
        is_inside = math.dist(position_mm, self._home_mm) <= radius_mm
        self._open_since_ns = (self._open_since_ns or switch_time_ns) if is_inside else None
        return is_inside


class TrackingGatingController(GatingController):
    """Aims at the forecast, with the beam on near the target's most frequent position."""

    class Options(GatingController.Options):
        """The gating options, with a wider default window."""

        window_mm: float = Field(6, gt=0, le=50, description="Radius in mm of the gating window.")

    MOVES = True

    def step(self, now_ns: int, outlook: Outlook, readback: object) -> Aim:
        return Aim(outlook.forecast.position_mm, self._update_gate(outlook))
