"""HIFU commands and readbacks, the HIFU driver interface and its mock."""

import math
from dataclasses import dataclass
from typing import Protocol

from hil_drivers.core.arrays import FloatArray
from hil_drivers.devices.base import DeviceModel, Driver, MockDriver


@dataclass(frozen=True, slots=True, eq=False)
class HifuCommand:
    """A HIFU's setpoints: the focus in LPS, the beam state and the acoustic power."""

    focus_mm: FloatArray
    beam_on: bool
    power_w: float = 0.0  # applies only if `beam_on` is set


@dataclass(frozen=True, slots=True, eq=False)
class HifuReadback:
    """A HIFU's state from `time_ns` until its next update."""

    time_ns: int
    sequence: int  # of the command in effect; -1 before the first
    focus_mm: FloatArray
    beam_on: bool
    power_w: float = 0.0  # applies only if `beam_on` is set


@dataclass(frozen=True, eq=False)
class SteeringRange:
    """The ellipsoid that the focus can reach."""

    centre_mm: FloatArray
    reach_mm: FloatArray  # semi-axes, along the patient's axes

    def used(self, focus_mm: FloatArray) -> float:
        """Return the fraction of the range that `focus_mm` needs; above 1 it is out of reach."""
        return math.hypot(*((focus_mm - self.centre_mm) / self.reach_mm).tolist())

    def nearest(self, focus_mm: FloatArray) -> FloatArray:
        """Return `focus_mm`, moved towards the centre onto the ellipsoid if it is outside."""
        centre_mm, fraction = self.centre_mm, self.used(focus_mm)
        return focus_mm.copy() if fraction <= 1 else centre_mm + (focus_mm - centre_mm) / fraction


class HifuDriver(Driver[HifuCommand, HifuReadback]):
    """The base class of HIFU drivers. A subclass sets `steering_range`."""

    steering_range: SteeringRange


class HifuModel(DeviceModel[HifuCommand, HifuReadback], Protocol):
    """A simulated HIFU, which acts on a command no sooner than `delay_ns` after receiving it."""

    steering_range: SteeringRange
    delay_ns: int


class MockHifu(MockDriver[HifuCommand, HifuReadback], HifuDriver):
    """A HIFU driver that calls a simulated transducer `model` directly."""

    def __init__(self, model: HifuModel) -> None:
        super().__init__(model)
        self.steering_range = model.steering_range
        self.beam_off_delay_ns = model.delay_ns + model.update_period_ns
