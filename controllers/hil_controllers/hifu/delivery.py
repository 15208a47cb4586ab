"""HIFU delivery: steer the focus to the aim, and control the power from MR thermometry."""

import math
from typing import NamedTuple

from hil_controllers.aiming import Aim, CommandTimes
from hil_controllers.beam_hold import BeamHoldReason
from hil_controllers.delivery import VolumeForecaster
from hil_controllers.hifu.power import PowerOptions, PowerStrategy
from hil_controllers.hifu.servos import FocusServo
from hil_controllers.hifu.thermal_interlock import ThermalInterlock
from hil_controllers.thermometry.readings import TemperatureReading, Thermometer
from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.clock import SECOND
from hil_drivers.devices.hifu import HifuCommand, HifuDriver, HifuReadback
from hil_drivers.devices.phased_array import PhasedArray
from hil_drivers.physics.thermal_dose import compute_cem43_per_s

DOSE_SMOOTHING_S = 0.3  # time constant of the filter that keeps noise from inflating the dose


class ControlVoxelSample(NamedTuple):
    """One measurement of the control voxel's temperature rise."""

    time_ns: int
    rise_c: float
    is_valid: bool


class HeatingController:
    """Runs a power strategy on the thermometer's readings, and sums the measured thermal dose.

    `centre_mm` is the array's natural focus, `start_ns` the start of treatment, and `body_c` the
    temperature before heating.
    """

    def __init__(
        self,
        options: PowerOptions,
        strategy: PowerStrategy,
        thermometer: Thermometer,
        array: PhasedArray,
        centre_mm: FloatArray,
        start_ns: int,
        body_c: float,
    ) -> None:
        self.strategy, self.thermometer = strategy, thermometer
        self._options, self._array, self._centre_mm = options, array, centre_mm
        self._start_ns, self._body_c = start_ns, body_c
        self.readings: list[ControlVoxelSample] = []
        self.dose_cem43 = self._smoothed_c = self._dose_time_s = 0.0
        self._interlock = ThermalInterlock(options, array)

    @property
    def is_finished(self) -> bool:
        """Whether the measured dose has reached `stop_at_cem43`."""
        return self.dose_cem43 >= (self._options.stop_at_cem43 or math.inf)

    def observe(self, temperature: TemperatureReading) -> None:
        """Record `temperature` and pass it to the interlock.

        If it is valid, update the strategy and the dose.
        """
        rise_c, time_s = temperature.rise_c, (temperature.acquired_ns - self._start_ns) / SECOND
        self.readings.append(
            ControlVoxelSample(temperature.acquired_ns, rise_c, temperature.is_valid)
        )
        self._interlock.observe(temperature)
        if not temperature.is_valid:
            return
        self.strategy.observe(time_s, rise_c, temperature.noise_c)
        elapsed_s, self._dose_time_s = max(time_s - self._dose_time_s, 0), time_s
        self._smoothed_c += (rise_c - self._smoothed_c) * elapsed_s / (elapsed_s + DOSE_SMOOTHING_S)
        self.dose_cem43 += elapsed_s * float(compute_cem43_per_s(self._body_c + self._smoothed_c))

    def compute_power_w(
        self, now_ns: int, focus_mm: FloatArray, readback: HifuReadback
    ) -> tuple[float, BeamHoldReason]:
        """Return the power to emit at `now_ns`, and the reason to hold the beam, if there is one.

        The power is raised for the loss in steering, so that the strategy's watts reach `focus_mm`.
        `readback` gives the power that was delivered since the last call.
        """
        efficiency = self._array.compute_efficiency(focus_mm - self._centre_mm)
        delivered_w = readback.beam_on * readback.power_w * efficiency
        self._interlock.add_deposit(readback.time_ns, readback.focus_mm, delivered_w)
        requested_w = self.strategy.watts((now_ns - self._start_ns) / SECOND, delivered_w)
        emitted_w = requested_w / max(efficiency, 1 / self._options.max_compensation)
        if not math.isfinite(emitted_w):
            return 0.0, BeamHoldReason.NOT_FINITE
        return min(max(emitted_w, 0.0), self._options.max_w), self._interlock.check_focus(focus_mm)


class HifuDelivery:
    """Steers the focus of `device` through `servo`, and takes the power from `heating`, if any."""

    def __init__(
        self,
        device: HifuDriver,
        tick_ns: int,
        servo: FocusServo,
        heating: HeatingController | None = None,
    ) -> None:
        self._servo, self._heating = servo, heating
        self._device, self._focus_mm = device, device.steering_range.centre_mm
        self._command_duration_ns = max(tick_ns, device.update_period_ns)

    @property
    def is_finished(self) -> bool:
        """Whether the prescribed thermal dose has been measured."""
        return self._heating is not None and self._heating.is_finished

    def compute_command_times(self, now_ns: int) -> CommandTimes:
        """Return the middle of the interval in which a command sent at `now_ns` is in force."""
        middle_ns = self._device.acts_at(now_ns) + self._command_duration_ns // 2
        return CommandTimes(middle_ns, middle_ns, middle_ns)

    def set_home_position(self, home_mm: FloatArray) -> None:
        """Do nothing: the array's natural focus is fixed."""

    def update_aperture(self, now_ns: int, forecaster: VolumeForecaster) -> None:
        """Do nothing: a focus has no aperture."""

    def compute_command(
        self, now_ns: int, aim: Aim, readback: HifuReadback
    ) -> tuple[HifuCommand, BeamHoldReason]:
        """Return the command for `aim`, and the reason to hold the beam, if there is one."""
        hold, power_w = self._steer_focus(now_ns, aim.position_mm, readback), 0.0
        if self._heating:
            power_w, thermal_hold = self._heating.compute_power_w(now_ns, self._focus_mm, readback)
            hold = hold or thermal_hold
        return HifuCommand(self._focus_mm, aim.beam_on, power_w), hold

    def _steer_focus(
        self, now_ns: int, aim_mm: FloatArray, readback: HifuReadback
    ) -> BeamHoldReason:
        """Update the commanded focus from `aim_mm`, and return the reason for any beam hold.

        The servo also runs while the aim is out of range, since its last command may overdrive.
        """
        steering_range = self._device.steering_range
        is_out_of_range = steering_range.used(aim_mm) > 1
        focus_mm = self._servo.step(self._device.acts_at(now_ns), aim_mm, readback)
        if focus_mm is aim_mm and is_out_of_range:  # with no servo, the focus stays where it is
            return BeamHoldReason.OUT_OF_RANGE
        if focus_mm is not aim_mm and not math.isfinite(steering_range.used(focus_mm)):
            return BeamHoldReason.NOT_FINITE
        self._focus_mm = focus_mm if focus_mm is aim_mm else steering_range.nearest(focus_mm)
        return BeamHoldReason.OUT_OF_RANGE if is_out_of_range else BeamHoldReason.NONE

    def build_beam_off_command(self) -> HifuCommand:
        """Return a command with the last valid focus and the beam off."""
        return HifuCommand(self._focus_mm, beam_on=False)
