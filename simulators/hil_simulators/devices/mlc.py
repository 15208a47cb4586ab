"""A simulated MLC and linac: leaves, jaws, beam switch and monitor unit (MU) counter."""

import math
from bisect import insort
from collections import deque
from typing import NamedTuple

import numpy as np

from hil_drivers.core import clock
from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.errors import InputError
from hil_drivers.devices.mlc import MlcCommand, MlcReadback
from hil_simulators.devices.leaf_servo import LeafServo
from hil_simulators.devices.mlc_options import MlcMachineOptions

NEVER_NS = 2**63


class BeamSetting(NamedTuple):
    """A dose rate, and the cumulative MU at which the beam stops."""

    mu_per_s: float
    stop_at_mu: float


BEAM_OFF = BeamSetting(0.0, 0.0)


class LinacBeam:
    """A beam that switches on after `on_delay_ns` and off after `off_delay_ns`, and counts MU.

    The dose rate is limited to `max_mu_per_s`. The rate and MU limit of a beam-off command are
    ignored, because they would bypass the beam-off delay.
    """

    def __init__(self, on_delay_ns: int, off_delay_ns: int, max_mu_per_s: float) -> None:
        self._on_delay_ns, self._off_delay_ns = on_delay_ns, off_delay_ns
        self._max_mu_per_s = max_mu_per_s
        self._pending: deque[tuple[int, BeamSetting]] = deque()
        self._setting, self._last_event_ns, self._last_event_mu = BEAM_OFF, 0, 0.0
        self._stop_ns = NEVER_NS
        self.mu_per_s = 0.0

    @property
    def next_event_ns(self) -> int:
        """The time of the next pending setting or of reaching the MU limit, whichever is first."""
        return min(self._pending[0][0], self._stop_ns) if self._pending else self._stop_ns

    def receive_command(self, now_ns: int, command: MlcCommand) -> None:
        """Queue the beam setting of `command`, received at `now_ns`."""
        if command.beam_on and command.mu_per_s > 0 and command.stop_at_mu > 0:
            rate = min(command.mu_per_s, self._max_mu_per_s)
            self._queue_setting(now_ns + self._on_delay_ns, BeamSetting(rate, command.stop_at_mu))
        else:
            self.turn_off(now_ns)

    def turn_off(self, now_ns: int) -> None:
        """Queue a beam-off after its delay, and cancel any beam-on that is due after `now_ns`."""
        if self._pending:
            self._pending = deque(
                (at_ns, setting)
                for at_ns, setting in self._pending
                if setting is BEAM_OFF or at_ns <= now_ns
            )
        self._queue_setting(now_ns + self._off_delay_ns, BEAM_OFF)

    def compute_delivered_mu(self, now_ns: int) -> float:
        """Return the cumulative MU at `now_ns`."""
        if not self.mu_per_s:
            return self._last_event_mu
        if now_ns >= self._stop_ns:
            return self._setting.stop_at_mu
        total_mu = (
            self._last_event_mu + self.mu_per_s * (now_ns - self._last_event_ns) / clock.SECOND
        )
        return min(total_mu, self._setting.stop_at_mu)

    def process_events(self, now_ns: int) -> bool:
        """Apply the events at `now_ns` (`next_event_ns`); return whether the dose rate changed."""
        self._last_event_mu, self._last_event_ns = self.compute_delivered_mu(now_ns), now_ns
        while self._pending and self._pending[0][0] <= now_ns:
            self._setting = self._pending.popleft()[1]
        previous_rate, remaining_mu = self.mu_per_s, self._setting.stop_at_mu - self._last_event_mu
        self.mu_per_s = self._setting.mu_per_s if remaining_mu > 0 else 0.0
        remaining_ns = remaining_mu / self.mu_per_s * clock.SECOND if self.mu_per_s else math.inf
        self._stop_ns = now_ns + max(round(min(remaining_ns, NEVER_NS)), 1)
        return self.mu_per_s != previous_rate

    def _queue_setting(self, at_ns: int, setting: BeamSetting) -> None:
        """Queue `setting` for `at_ns`, in order, so that a beam-on cannot overtake a beam-off."""
        last_ns, last = self._pending[-1] if self._pending else (0, self._setting)
        if setting != last:
            self._pending.append((max(at_ns, last_ns), setting))


class Collimator:
    """An MLC and linac model. `boundaries_mm`, if given, replaces the leaf widths of `options`.

    A command acts at the first control cycle after its delay. If several are due, the newest is
    used, and the leaves then servo to it. The jaws are ideal: they start closed and move instantly.
    There is a readback at every servo step and whenever the dose rate changes.
    """

    Options = MlcMachineOptions

    def __init__(self, options: MlcMachineOptions, boundaries_mm: FloatArray | None = None) -> None:
        self.limits = options.build_limits(boundaries_mm)
        self.update_period_ns = clock.ms_to_ns(options.get_value("cycle_ms"))
        self.beam_on_delay_ns = clock.ms_to_ns(options.get_value("beam_on_delay_ms"))
        self.beam_off_delay_ns = clock.ms_to_ns(options.get_value("beam_off_delay_ms"))
        self.delay_ns = self.command_delay_ns = clock.ms_to_ns(options.get_value("delay_ms"))
        self._beam = LinacBeam(
            self.beam_on_delay_ns, self.beam_off_delay_ns, self.limits.max_mu_per_s
        )
        self._servo = LeafServo(self.limits, self.update_period_ns)
        self.lag_ns = self._servo.compute_lag_ns()
        self.step_ns = self.update_period_ns // self._servo.steps_per_cycle
        self._step_count, self._last_step_ns = 0, 0
        self._pending_jams: list[tuple[int, int, int]] = []
        self._sequence, self._jaws_mm = -1, np.zeros((2, 2))
        self._pending = deque([(0, self._sequence, self._servo.leaves_mm, self._jaws_mm)])
        self._servo.interpolate_leaves_mm(0)  # compile the kernel before the clock starts

    def acts_at(self, now_ns: int) -> int:
        """Return the time at which the leaf positions of a command received at `now_ns` act."""
        return clock.compute_next_update_ns(now_ns + self.delay_ns, self.update_period_ns)

    def receive_command(self, now_ns: int, sequence: int, command: MlcCommand) -> None:
        """Queue `command`, received at `now_ns` with the number `sequence`."""
        self.limits.check_shapes(command)
        leaves_mm, jaws_mm = np.array(command.leaves_mm, float), np.array(command.jaws_mm, float)
        action_ns = self.acts_at(now_ns + self.command_delay_ns - self.delay_ns)
        while self._pending and self._pending[-1][0] >= action_ns:
            self._pending.pop()
        self._pending.append((action_ns, sequence, leaves_mm, jaws_mm))
        self._beam.receive_command(now_ns, command)

    def halt_output(self, now_ns: int) -> None:
        """Turn the beam off at `now_ns` plus the beam-off delay."""
        self._beam.turn_off(now_ns)

    def jam_leaf(self, now_ns: int, bank: int, pair: int) -> None:
        """Make leaf `pair` of `bank` brake and stop permanently, from the first step at `now_ns`.

        If no servo step falls on `now_ns`, the next one is used.
        """
        if bank not in (0, 1) or not 0 <= pair < self.limits.pairs:
            raise InputError(
                f"There is no leaf {pair} in bank {bank}: the banks are 0 and 1, "
                f"and the pairs run from 0 to {self.limits.pairs - 1}."
            )
        insort(self._pending_jams, (now_ns, bank, pair))

    def advance_to(self, now_ns: int) -> list[MlcReadback]:
        """Simulate until `now_ns` and return the readbacks since the last call, oldest first."""
        updates: list[MlcReadback] = []
        while True:
            while self._pending_jams and self._pending_jams[0][0] <= self._last_step_ns:
                self._servo.jam_leaf(*self._pending_jams.pop(0)[1:])
            step_ns = (self._step_count + 1) * self.update_period_ns // self._servo.steps_per_cycle
            command_ns = self._pending[0][0] if self._pending else step_ns
            beam_ns = self._beam.next_event_ns
            if (time_ns := min(step_ns, command_ns, beam_ns)) > now_ns:
                return updates
            if time_ns == step_ns:
                self._servo.advance_step()
                self._step_count, self._last_step_ns = self._step_count + 1, step_ns
            if time_ns == command_ns and self._pending:
                _, self._sequence, leaves_mm, self._jaws_mm = self._pending.popleft()
                self._servo.update_setpoints(leaves_mm)
            switched = time_ns == beam_ns and self._beam.process_events(time_ns)
            if switched or time_ns in (step_ns, command_ns):
                updates.append(self._make_readback(time_ns))

    def _make_readback(self, now_ns: int) -> MlcReadback:
        elapsed_s = (now_ns - self._last_step_ns) / clock.SECOND
        leaves_mm = (
            self._servo.interpolate_leaves_mm(elapsed_s) if elapsed_s else self._servo.leaves_mm
        )
        beam_on, delivered_mu = self._beam.mu_per_s > 0, self._beam.compute_delivered_mu(now_ns)
        return MlcReadback(now_ns, self._sequence, leaves_mm, self._jaws_mm, beam_on, delivered_mu)
