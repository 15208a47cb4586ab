"""The limits of a Zaber controller's axes, and the conversion between mm and its native units."""

from collections.abc import Mapping
from typing import Annotated

import numpy as np
from pydantic import BeforeValidator, Field

from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.errors import InputError
from hil_drivers.devices.stage.base import StageLimits, format_values
from hil_drivers.devices.stage.zaber.protocol import ACCELERATION_FACTOR, SPEED_FACTOR
from hil_drivers.devices.stage.zaber.trajectory import PvtPoint

LIMIT_SETTINGS = ("limit.min", "limit.max", "maxspeed", "accel")

MicrostepSizes = Annotated[  # in µm; a single number applies to every axis
    list[Annotated[float, Field(ge=1e-4, le=100)]],
    Field(min_length=1),
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value]),
]


def expand_microsteps_mm(microstep_um: list[float] | None, axis_count: int) -> FloatArray:
    """Return the microstep size in mm of each of `axis_count` axes, from `microstep_um`."""
    if microstep_um is None:
        raise InputError(
            "Give `microstep_um`, the microstep size on the stage's data sheet. A Zaber does not "
            "report it, and it scales both the motion and the encoder's reading."
        )
    if len(microstep_um) not in (1, axis_count):
        raise InputError(
            f"Give one `microstep_um`, or one for each axis ({axis_count}); got {microstep_um}."
        )
    return np.full(axis_count, microstep_um) / 1000


class ZaberMachine:
    """The axes whose microsteps measure `microstep_mm`, with the native `settings` by name.

    Positions in mm are measured from `zero_mm`, which is measured from the home position.
    """

    def __init__(self, settings: Mapping[str, FloatArray], microstep_mm: FloatArray) -> None:
        self.microstep_mm, self.zero_mm = microstep_mm, np.zeros_like(microstep_mm)
        self._min_mm, self._max_mm, speed, acceleration = (
            settings[name] * microstep_mm for name in LIMIT_SETTINGS
        )
        self._speed = speed / SPEED_FACTOR
        self._acceleration = np.where(acceleration, acceleration / ACCELERATION_FACTOR, np.inf)

    @property
    def limits(self) -> StageLimits:
        """The limits, with the travel measured from the zero."""
        travel_mm, start_mm = self._max_mm - self._min_mm, self._min_mm - self.zero_mm
        return StageLimits(travel_mm, self._speed, self._acceleration, start_mm)

    def describe_limits(self) -> dict[str, str]:
        """Return the limits and the microstep size of each axis, as text for display."""
        return self.limits.describe_limits() | {"step_mm": format_values(self.microstep_mm)}

    def centre_zero(self) -> None:
        """Make the middle of the travel the zero, to the nearest microstep."""
        middle_mm = (self._min_mm + self._max_mm) / 2
        self.zero_mm = np.rint(middle_mm / self.microstep_mm) * self.microstep_mm

    def convert_to_mm(self, microsteps: FloatArray) -> FloatArray:
        """Return the native positions `microsteps` in mm from the zero."""
        return microsteps * self.microstep_mm - self.zero_mm

    def format_point(self, point: PvtPoint, duration_s: float) -> str:
        """Return the command that queues `point`, to be reached `duration_s` after the last one."""
        native = np.rint(
            [
                (point.position_mm + self.zero_mm) / self.microstep_mm,
                point.velocity_mm_per_s / self.microstep_mm * SPEED_FACTOR,
            ]
        )
        positions, velocities = (" ".join(map(str, row)) for row in native.astype(int).tolist())
        return f"pvt 1 point abs p {positions} v {velocities} t {1000 * duration_s:.1f}"
