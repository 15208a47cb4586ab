"""Multileaf collimator (MLC) commands and readbacks, the driver interface and its mock.

Lengths are in the leaves' frame at the isocentre plane: "along" is the direction of leaf travel.
Leaf positions are (2, n): the low bank, then the high bank. Jaw positions are (2, 2): (along,
across) × (low, high).
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.jit import compile_inline
from hil_drivers.devices.base import DeviceModel, Driver, MockDriver

LeafTravelLimits = tuple[float, float, float]  # (minimum gap, retraction, overtravel) in mm


@dataclass(frozen=True, eq=False)
class MlcLimits:
    """The leaf geometry, and the mechanical and dose-rate limits, of an MLC and its linac."""

    boundaries_mm: FloatArray  # (n + 1,) leaf boundaries across, increasing
    speed_mm_per_s: float
    acceleration_mm_per_s2: float
    min_gap_mm: float
    retraction_mm: float  # how far a leaf can retract from the central axis
    overtravel_mm: float  # how far a leaf can travel past the central axis
    max_mu_per_s: float = math.inf
    gantry_deg_per_s: float = math.inf

    @property
    def pairs(self) -> int:
        """The number of leaf pairs."""
        return len(self.boundaries_mm) - 1

    def check_shapes(self, command: MlcCommand) -> None:
        """Raise `ValueError` unless the leaf and jaw arrays of `command` fit this MLC."""
        if np.shape(command.leaves_mm) != (2, self.pairs) or np.shape(command.jaws_mm) != (2, 2):
            raise ValueError(
                f"leaves_mm must have shape (2, {self.pairs}) and jaws_mm (2, 2), "
                f"got {np.shape(command.leaves_mm)} and {np.shape(command.jaws_mm)}"
            )

    @cached_property
    def room(self) -> LeafTravelLimits:
        """The minimum gap, retraction and overtravel in mm, as a tuple that kernels accept."""
        return float(self.min_gap_mm), float(self.retraction_mm), float(self.overtravel_mm)


@compile_inline
def clamp_leaf_pair(
    low: float, high: float, travel_limits: LeafTravelLimits
) -> tuple[float, float]:
    """Return the leaf pair (`low`, `high`) in mm, clamped to `travel_limits`.

    A pair that is crossed, or closer than the minimum gap, is opened to that gap about its
    midpoint.
    """
    gap, retraction, overtravel = travel_limits
    low, high = min(max(low, -retraction), overtravel), min(max(high, -overtravel), retraction)
    if high - low >= gap:
        return low, high
    max_midpoint = min(overtravel + gap / 2, retraction - gap / 2)
    midpoint = min(max((low + high) / 2, -max_midpoint), max_midpoint)
    return midpoint - gap / 2, midpoint + gap / 2


@dataclass(frozen=True, slots=True, eq=False)
class MlcCommand:
    """An MLC's setpoints: leaf and jaw positions, beam state, dose rate and MU limit.

    `mu_per_s` and `stop_at_mu` apply only if `beam_on` is set, and act after the beam-on delay.
    """

    leaves_mm: FloatArray
    jaws_mm: FloatArray
    beam_on: bool
    mu_per_s: float
    stop_at_mu: float  # counted from the start of the run


@dataclass(frozen=True, slots=True, eq=False)
class MlcReadback:
    """An MLC's state at `time_ns`.

    Leaf positions and MU change linearly up to the next readback; jaws and beam state stay constant
    until it.
    """

    time_ns: int
    sequence: int  # of the command that the leaves follow; -1 before the first
    leaves_mm: FloatArray
    jaws_mm: FloatArray
    beam_on: bool  # whether MU are being delivered
    delivered_mu: float


class MlcDriver(Driver[MlcCommand, MlcReadback]):
    """The base class of MLC drivers. A subclass sets the attributes below."""

    limits: MlcLimits
    beam_on_delay_ns: int  # from sending a command, like `beam_off_delay_ns`
    lag_ns: int  # servo lag after `acts_at`, for leaves on a ramp that is commanded every cycle


class MlcModel(DeviceModel[MlcCommand, MlcReadback], Protocol):
    """A simulated MLC and linac. Its delays count from the receipt of a command."""

    limits: MlcLimits
    beam_on_delay_ns: int
    beam_off_delay_ns: int
    lag_ns: int


class MockMlc(MockDriver[MlcCommand, MlcReadback], MlcDriver):
    """An MLC driver that calls a simulated collimator `model` directly."""

    def __init__(self, model: MlcModel) -> None:
        super().__init__(model)
        self.limits, self.lag_ns = model.limits, model.lag_ns
        self.beam_on_delay_ns = model.beam_on_delay_ns
        self.beam_off_delay_ns = model.beam_off_delay_ns
