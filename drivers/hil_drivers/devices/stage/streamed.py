"""A stage driver that sends a setpoint at every poll, so the stage follows the host's clock."""

import math
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.clock import MS, SECOND
from hil_drivers.devices.base import DeviceModel, Driver, MockDriver
from hil_drivers.devices.stage.base import (
    StageDriver,
    StageLimits,
    StagePath,
    StageReadback,
    check_start_distance,
)


@dataclass(frozen=True, slots=True, eq=False)
class StageSetpoint:
    """A position from the middle of the travel, extrapolated at its velocity until the next one."""

    position_mm: FloatArray
    velocity_mm_per_s: FloatArray


@dataclass(frozen=True, slots=True, eq=False)
class StageState:
    """The state that a stage reports, in its own coordinates."""

    time_ns: int
    sequence: int  # of the command in effect; -1 before the first
    position_mm: FloatArray  # from the middle of the travel
    moving: bool


StageCommand = StageSetpoint | None  # None brakes


class StageModel(DeviceModel[StageCommand, StageState], Protocol):
    """A simulated stage whose positions are multiples of `step_mm`."""

    limits: StageLimits
    step_mm: float


class StreamedStage(StageDriver):
    """A stage driver that streams setpoints to `device`, one every `tick_ns`.

    Its home is the middle of its travel. After a host stall the stage catches up with the path.
    """

    def __init__(self, device: Driver[StageCommand, StageState], name: str, tick_ns: int) -> None:
        self._device, self._name, self._tick_ns = device, name, tick_ns
        self._zero_mm: FloatArray | None = None  # from the middle of the travel
        self._position_mm: FloatArray | float = 0.0
        self._path: StagePath | None = None
        self._start_ns = 0
        self._last_sequence: float = -1  # of the command that ends the current motion

    @property
    def ready(self) -> bool:
        return self._device.ready

    @property
    def device_info(self) -> dict[str, str]:
        identity = {"device": self._name, "axes": str(self.axis_count)}
        return identity | self._limits.describe_limits() | {"step_mm": f"{self._step_mm:g}"}

    @property
    def round_trips_ns(self) -> list[int]:
        return []

    def check_path(self, path: StagePath) -> None:
        replace(
            self._limits, travel_start_mm=-self._limits.travel_mm / 2 - self._zero_or_middle_mm
        ).check_path(path)

    def start_homing(self, now_ns: int) -> None:
        self._position_mm, self._zero_mm = (
            self._position_mm + self._zero_or_middle_mm,
            np.zeros(self.axis_count),
        )
        self.move_to(now_ns, np.zeros(self.axis_count))

    def move_to(self, now_ns: int, position_mm: FloatArray) -> None:
        path = StagePath(np.zeros(1), np.array([position_mm], float))
        self.check_path(path)
        self._start_path(now_ns, path)

    def play_path(self, now_ns: int, path: StagePath) -> None:
        """Start following `path` at `now_ns`.

        Call `check_path` first: it is too slow to call here, while the clock runs.
        """
        check_start_distance(path, self._position_mm)
        self._start_path(now_ns, path)

    def schedule_readbacks(self, time_ns: int, period_ns: int) -> None:
        """Do nothing: this stage reports without being asked."""

    def poll(self, now_ns: int) -> list[StageReadback]:
        readbacks = [self._make_readback(state) for state in self._device.poll(now_ns)]
        if readbacks and not readbacks[-1].moving:
            self._path = None
        if self.ready:
            self._send_setpoint(now_ns)
        return readbacks

    def stop_motion(self, now_ns: int) -> None:
        self._start_path(now_ns, None)

    def close(self) -> None:
        self._device.close()

    @property
    def _zero_or_middle_mm(self) -> FloatArray:
        return np.zeros(self.axis_count) if self._zero_mm is None else self._zero_mm

    def _apply_limits(self, limits: StageLimits, step_mm: float) -> None:
        self._limits, self._step_mm, self.axis_count = limits, step_mm, len(limits.travel_mm)

    def _start_path(self, now_ns: int, path: StagePath | None) -> None:
        if path:  # column-major, or each interpolation would copy a whole axis
            path = StagePath(path.times_s, np.asfortranarray(path.positions_mm, float))
        self._path, self._start_ns, self._last_sequence = path, now_ns, math.inf
        self._send_setpoint(now_ns)

    def _send_setpoint(self, now_ns: int) -> None:
        setpoint, has_ended = None, True
        if self._path:
            time_s = (self._device.acts_at(now_ns) - self._start_ns) / SECOND
            tick_s, has_ended = self._tick_ns / SECOND, time_s >= self._path.times_s[-1]
            current_mm, next_mm = self._path.interpolate_mm(np.array([time_s, time_s + tick_s]))
            setpoint = StageSetpoint(
                current_mm + self._zero_or_middle_mm, (next_mm - current_mm) / tick_s
            )
        sequence = self._device.send(now_ns, setpoint)
        if has_ended:
            self._last_sequence = min(self._last_sequence, sequence)

    def _make_readback(self, state: StageState) -> StageReadback:
        if self._zero_mm is None:
            self._zero_mm = state.position_mm - self._position_mm
        self._position_mm = position_mm = state.position_mm - self._zero_mm
        moving = state.moving or state.sequence < self._last_sequence
        return StageReadback(state.time_ns, position_mm, moving)

    def _reset_reference(self) -> None:
        """Discard the path, and assume that the next state is at the last reported position."""
        self._path, self._zero_mm, self._last_sequence = None, None, -1


class MockStage(StreamedStage):
    """A stage driver that calls a simulated stage `model` directly."""

    def __init__(self, model: StageModel, tick_ns: int = 10 * MS) -> None:
        super().__init__(MockDriver(model), "simulated stage", tick_ns)
        self._apply_limits(model.limits, model.step_mm)
        self._zero_mm = np.zeros(self.axis_count)
