"""A simulated HIFU transducer with electronic steering of the focus."""

import math
from collections import deque
from dataclasses import replace

import numpy as np
from pydantic import Field

from hil_drivers.core import clock, options
from hil_drivers.core.arrays import FloatArray
from hil_drivers.devices.hifu import HifuCommand, HifuReadback, SteeringRange


class Transducer:
    """A HIFU transducer model whose steering range is centred on `centre_mm`.

    A command acts at the first device update after its delay. If several are due, the newest is
    used. The focus jumps at an update and is stationary in between. With a time constant or a speed
    limit, each update covers only part of the distance. The beam axis runs front to back.
    """

    class Options(options.Options):
        """The timing, steering range and focus dynamics of the transducer."""

        delay_ms: float = Field(
            10, ge=0, le=5000, description="Delay from receiving a command to acting on it."
        )
        update_rate_hz: float = Field(100, ge=1, le=10_000, description="Focus updates per second.")
        lateral_range_mm: float = Field(
            15,
            gt=0,
            le=200,
            description="Maximum steering distance from the centre, perpendicular to the beam "
            "axis.",
        )
        axial_range_mm: float = Field(
            25,
            gt=0,
            le=200,
            description="Maximum steering distance from the centre, along the beam axis.",
        )
        time_constant_ms: float = Field(
            0, ge=0, le=10_000, description="Time constant of the first-order lag of the focus."
        )
        speed_mm_per_s: float | None = Field(None, gt=0, description="Maximum speed of the focus.")

    def __init__(self, options: Options, centre_mm: FloatArray) -> None:
        lateral, axial = options.lateral_range_mm, options.axial_range_mm
        self.steering_range = SteeringRange(centre_mm, np.array([lateral, axial, lateral]))
        self.update_period_ns = clock.seconds_to_ns(1 / options.update_rate_hz)
        self.delay_ns = self.command_delay_ns = clock.ms_to_ns(options.delay_ms)
        self._state = HifuReadback(0, -1, centre_mm, beam_on=False)
        self._pending = deque([self._state])
        period_s, lag_s = 1 / options.update_rate_hz, options.time_constant_ms / 1000
        self._lag_fraction = -math.expm1(-period_s / lag_s) if lag_s else 1
        self._max_step_mm = (options.speed_mm_per_s or math.inf) * period_s
        self._focus_mm, self._next_update_ns = centre_mm, 0

    def acts_at(self, now_ns: int) -> int:
        """Return the time at which a command received at `now_ns` takes effect."""
        return clock.compute_next_update_ns(now_ns + self.delay_ns, self.update_period_ns)

    def receive_command(self, now_ns: int, sequence: int, command: HifuCommand) -> None:
        """Queue `command`, received at `now_ns` with the number `sequence`."""
        action_ns = self.acts_at(now_ns + self.command_delay_ns - self.delay_ns)
        while self._pending and self._pending[-1].time_ns >= action_ns:
            self._pending.pop()
        focus_mm = self.steering_range.nearest(command.focus_mm)
        state = HifuReadback(action_ns, sequence, focus_mm, command.beam_on, command.power_w)
        self._pending.append(state)

    def halt_output(self, now_ns: int) -> None:
        """Turn the beam off at `now_ns`, and discard the commands that have not yet acted."""
        while self._pending and self._pending[-1].time_ns > now_ns:
            self._pending.pop()
        state = self._pending[-1] if self._pending else self._state
        if state.beam_on:
            self._pending.append(HifuReadback(now_ns, state.sequence, state.focus_mm, False))

    def advance_to(self, now_ns: int) -> list[HifuReadback]:
        """Simulate until `now_ns` and return the readbacks since the last call, oldest first."""
        if self._lag_fraction == 1 and self._max_step_mm == math.inf:
            return self._take_commands(now_ns)
        updates = []
        while self._next_update_ns <= now_ns:
            updates += self._apply_lag(self._take_commands(self._next_update_ns - 1))
            # The focus has moved towards the command that was active before this update.
            move_mm = self._lag_fraction * (self._state.focus_mm - self._focus_mm)
            speed_factor = min(self._max_step_mm / (math.hypot(*move_mm) or 1), 1)
            self._focus_mm = self._focus_mm + speed_factor * move_mm
            self._take_commands(self._next_update_ns)
            updates += self._apply_lag([replace(self._state, time_ns=self._next_update_ns)])
            self._next_update_ns += self.update_period_ns
        return updates + self._apply_lag(self._take_commands(now_ns))

    def _apply_lag(self, states: list[HifuReadback]) -> list[HifuReadback]:
        """Return `states` with the commanded focus replaced by the actual, lagging focus."""
        return [replace(state, focus_mm=self._focus_mm) for state in states]

    def _take_commands(self, now_ns: int) -> list[HifuReadback]:
        updates = []
        while self._pending and self._pending[0].time_ns <= now_ns:
            self._state = self._pending.popleft()
            updates.append(self._state)
        return updates
