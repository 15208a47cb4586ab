"""A simulated stepper stage that follows a moving setpoint."""

import math
from collections import deque

import numpy as np
from pydantic import Field

from hil_drivers.core import clock, options
from hil_drivers.devices.stage.base import StageLimits
from hil_drivers.devices.stage.streamed import StageCommand, StageState

STEP_NS = 2 * clock.MS
STEP_S = STEP_NS / clock.SECOND
REPORT_PERIOD_NS = 5 * STEP_NS


class _StageAxis:
    """One axis with limits on travel (±`end_mm`), speed and acceleration, in mm and s."""

    def __init__(self, end_mm: float, max_speed: float, acceleration: float) -> None:
        self._end_mm, self._max_speed, self._max_delta_v = (
            end_mm,
            max_speed,
            acceleration * STEP_S,
        )
        self.position_mm = self.speed = 0.0
        self.setpoint_mm: float | None = None  # None makes the axis brake
        self.setpoint_speed = 0.0

    def advance_step(self) -> None:
        """Advance the axis by `STEP_S` towards its setpoint."""
        desired_speed = 0.0
        if self.setpoint_mm is not None:
            desired_speed = self.setpoint_speed + self._limit_speed(
                self.setpoint_mm - self.position_mm
            )
            self.setpoint_mm += self.setpoint_speed * STEP_S
        lower_bound = max(self._limit_speed(-self._end_mm - self.position_mm), -self._max_speed)
        upper_bound = min(self._limit_speed(self._end_mm - self.position_mm), self._max_speed)
        desired_speed = min(max(desired_speed, lower_bound), upper_bound)
        self.speed = min(
            max(desired_speed, self.speed - self._max_delta_v), self.speed + self._max_delta_v
        )
        self.position_mm += self.speed * STEP_S

    def _limit_speed(self, distance: float) -> float:
        """Return the highest signed speed from which the axis can stop within `distance` mm."""
        braking_speed = self._max_delta_v * (
            math.sqrt(0.25 + 2 * abs(distance) / (self._max_delta_v * STEP_S)) - 0.5
        )
        return math.copysign(min(braking_speed, abs(distance) / STEP_S), distance)


class StepperStage:
    """A stage model that starts at mid-travel, updates every 2 ms and reports every 10 ms."""

    class Options(options.Options):
        """The axes, drive limits and delay of the stage."""

        axes: int = Field(1, ge=1, le=3, description="Number of axes.")
        travel_mm: float = Field(100, ge=1, le=2000, description="Total travel of each axis.")
        speed_mm_per_s: float = Field(50, ge=0.1, le=2000, description="Maximum speed.")
        acceleration_mm_per_s2: float = Field(
            500, ge=1, le=100_000, description="Maximum acceleration."
        )
        step_mm: float = Field(0.0125, ge=1e-4, le=1, description="Distance of one motor step.")
        delay_ms: float = Field(
            2, ge=0, le=1000, description="Delay from receiving a command to acting on it."
        )

    update_period_ns = STEP_NS

    def __init__(self, options: Options) -> None:
        travel, drive = options.travel_mm, (options.speed_mm_per_s, options.acceleration_mm_per_s2)
        self.limits = StageLimits(*np.outer([travel, *drive], np.ones(options.axes)))
        self.step_mm, self.delay_ns = options.step_mm, clock.ms_to_ns(options.delay_ms)
        self._axes = [_StageAxis(travel / 2, *drive) for _ in range(options.axes)]
        self._pending: deque[tuple[int, int, StageCommand]] = deque()
        self._sequence, self._next_ns = -1, 0

    def acts_at(self, now_ns: int) -> int:
        """Return the time at which a command received at `now_ns` takes effect."""
        return clock.compute_next_update_ns(now_ns + self.delay_ns, STEP_NS)

    def receive_command(self, now_ns: int, sequence: int, command: StageCommand) -> None:
        """Queue `command`, received at `now_ns` with the number `sequence`."""
        self._pending.append((self.acts_at(now_ns), sequence, command))

    def halt_output(self, now_ns: int) -> None:
        """Discard the pending commands and brake all axes from the next step."""
        self._pending.clear()
        self._apply_command(None)

    def advance_to(self, now_ns: int) -> list[StageState]:
        """Simulate until `now_ns` and return the states reported since the last call."""
        states = []
        while self._next_ns <= now_ns:
            self._advance_step()
            if self._next_ns % REPORT_PERIOD_NS == 0:
                states.append(self._get_state())
            self._next_ns += STEP_NS
        return states

    def _advance_step(self) -> None:
        """Simulate the step that ends at `_next_ns`, with the commands active at its start."""
        while self._pending and self._pending[0][0] < self._next_ns:
            _, self._sequence, command = self._pending.popleft()
            self._apply_command(command)
        for axis in self._axes:
            axis.advance_step()

    def _apply_command(self, command: StageCommand) -> None:
        for index, axis in enumerate(self._axes):
            axis.setpoint_mm = None
            if command and math.isfinite(
                command.position_mm[index] + command.velocity_mm_per_s[index]
            ):
                axis.setpoint_mm = float(command.position_mm[index])
                axis.setpoint_speed = float(command.velocity_mm_per_s[index])

    def _get_state(self) -> StageState:
        position_mm = np.array([round(axis.position_mm / self.step_mm) for axis in self._axes])
        moving = any(abs(axis.speed) > 1e-9 for axis in self._axes)
        return StageState(self._next_ns, self._sequence, position_mm * self.step_mm, moving)
