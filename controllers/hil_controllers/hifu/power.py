"""Power strategies for HIFU heating.

Powers are those of an unsteered focus. Temperatures are rises in the control voxel.
"""

from collections import deque
from typing import Any, Protocol

import numpy as np
from pydantic import Field

from hil_drivers.core import options

# The power is capped or held if less than this fraction of every recent request is delivered.
REQUEST_HISTORY_TICKS, SATURATION_FRACTION = 6, 0.95


class PowerOptions(options.Options):
    """The limits that apply to every power strategy."""

    max_w: float = Field(150, gt=0, le=2000, description="Maximum power that the array emits.")
    max_compensation: float = Field(
        2,
        ge=1,
        le=10,
        description="Maximum factor by which the power is raised to compensate for steering.",
    )
    too_hot_c: float = Field(
        35,
        gt=0,
        le=70,
        description="The beam is off while a voxel near the target, or near any position that the "
        "focus has heated, reads a rise above this.",
    )
    min_response: float = Field(
        0.2,
        ge=0,
        le=1,
        description="The beam stays off for the rest of the run once heated tissue reads less than "
        "this fraction of the rise expected in soft tissue. With 0, only cooling does that.",
    )
    stop_at_cem43: float | None = Field(
        None, gt=0, description="The run ends at this measured dose in the control voxel."
    )


class PowerStrategy(Protocol):
    """Chooses the power from temperature readings. Times are in s from the start of treatment."""

    def wanted_c(self, time_s: float) -> float | None:
        """Return the setpoint at `time_s`, or None if the strategy has none."""

    def observe(self, acquired_s: float, rise_c: float, noise_c: float) -> None:
        """Take a valid reading of `rise_c`, acquired at `acquired_s`, with SD `noise_c`."""

    def watts(self, now_s: float, given_w: float) -> float:
        """Return the power that should reach the focus from `now_s` on.

        `given_w` is the power that has reached it since the last call: 0 while the beam is held.
        """


class NoHeating:
    """The beam is only steered, and nothing is heated."""

    Options = options.NoOptions


class ConstantPower:
    """Constant power, whatever the temperature."""

    class Options(PowerOptions):
        """The power limits and the constant power."""

        power_w: float = Field(
            25, ge=0, le=2000, description="Power, as if the focus were unsteered."
        )

    def __init__(self, options: Any) -> None:
        self._power_w = options.power_w

    def wanted_c(self, time_s: float) -> None:
        return None

    def observe(self, acquired_s: float, rise_c: float, noise_c: float) -> None:
        """Ignore the reading, since the power is not feedback-controlled."""

    def watts(self, now_s: float, given_w: float) -> float:
        return self._power_w


class DoseLimitedPower(ConstantPower):
    """Constant power, until the control voxel has the prescribed thermal dose."""

    class Options(ConstantPower.Options):
        """The constant power, and the thermal dose at which it stops."""

        power_w: float = Field(
            40, ge=0, le=2000, description="Power, as if the focus were unsteered."
        )
        stop_at_cem43: float | None = Field(
            240, gt=0, description="The run ends at this measured dose in the control voxel."
        )


class SetpointOptions(PowerOptions):
    """The options of a strategy that ramps to a temperature setpoint."""

    rise_c: float = Field(20, gt=0, le=60, description="Setpoint, as a rise over body temperature.")
    ramp_s: float = Field(15, gt=0, description="Duration of the setpoint's linear ramp.")


class _RampedSetpoint:
    """A setpoint that rises linearly to `rise_c` over `ramp_s`, and then stays there."""

    def __init__(self, options: Any) -> None:
        self._options = options

    def wanted_c(self, time_s: float) -> float:
        return self._options.rise_c * min(max(time_s / self._options.ramp_s, 0), 1)


class PidPower(_RampedSetpoint):
    """PID on the smoothed reading. The integral is frozen while the power is capped or held."""

    class Options(SetpointOptions):
        """The setpoint, the PID gains and the smoothing of the reading."""

        p_w_per_c: float = Field(8, ge=0, description="Proportional gain.")
        i_w_per_c_s: float = Field(3, ge=0, description="Integral gain.")
        d_w_s_per_c: float = Field(0, ge=0, description="Derivative gain, on the reading alone.")
        smoothing_s: float = Field(0.25, ge=0, description="Time constant of the reading's filter.")

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._reading_s = self._now_s = self._rise_c = self._slope_c_per_s = 0.0
        self._integral_w = 0.0
        self._requested_w = deque([0.0], maxlen=REQUEST_HISTORY_TICKS)

    def observe(self, acquired_s: float, rise_c: float, noise_c: float) -> None:
        elapsed_s, self._reading_s = max(acquired_s - self._reading_s, 1e-3), acquired_s
        self._slope_c_per_s = (rise_c - self._rise_c) / (elapsed_s + self._options.smoothing_s)
        self._rise_c += self._slope_c_per_s * elapsed_s

    def watts(self, now_s: float, given_w: float) -> float:
        options, error_c = self._options, self.wanted_c(now_s) - self._rise_c
        is_saturated = given_w < SATURATION_FRACTION * min(self._requested_w)
        if not (is_saturated and error_c > 0):
            increment_w = options.i_w_per_c_s * error_c * (now_s - self._now_s)
            self._integral_w = max(self._integral_w + increment_w, 0)
        self._now_s = now_s
        pd_term_w = options.p_w_per_c * error_c - options.d_w_s_per_c * self._slope_c_per_s
        self._requested_w.append(self._integral_w + pd_term_w)
        return self._requested_w[-1]


class ModelBasedPower(_RampedSetpoint):
    """Model-based control: the power that would reach the setpoint after `horizon_s`.

    A Kalman filter on three first-order lags estimates the tissue's gain, and predicts across each
    frame's delay.
    """

    class Options(SetpointOptions):
        """The setpoint, the prediction horizon and the initial gain of the model."""

        horizon_s: float = Field(
            1,
            ge=0.2,
            le=60,
            description="Prediction horizon. A shorter one is faster and noisier.",
        )
        gain_c_per_w: float = Field(
            1, gt=0, description="Initial estimate of the steady-state rise per watt."
        )

    # The voxel's step response, as three first-order lags and their weights.
    TIME_CONSTANTS_S, LAG_WEIGHTS = np.array([2, 10, 60]), np.array([0.12, 0.39, 0.49])
    PROCESS_VARIANCE_PER_S = np.array(
        [0.1, 0.03, 0.01, 1e-3]
    )  # variance of each lag, and of the gain

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._state = np.array([0, 0, 0, options.gain_c_per_w], float)  # as of the last reading
        self._covariance = np.diag([0.01, 0.01, 0.01, (options.gain_c_per_w / 2) ** 2])
        self._reading_s = self._now_s = 0.0
        self._deposits: deque[tuple[float, float]] = deque()  # (time_s, joules) since then
        self._lags_c = np.zeros(3)  # predicted for the present
        self._horizon_decay = np.exp(-options.horizon_s / self.TIME_CONSTANTS_S)  # of each lag
        self._horizon_response = float(self.LAG_WEIGHTS @ (1 - self._horizon_decay))

    def observe(self, acquired_s: float, rise_c: float, noise_c: float) -> None:
        elapsed_s, transition = max(acquired_s - self._reading_s, 0), np.eye(4)
        transition[:3] = self._compute_transition(self._reading_s + elapsed_s)
        self._reading_s += elapsed_s
        while self._deposits and self._deposits[0][0] <= self._reading_s:
            self._deposits.popleft()
        state = transition @ self._state
        covariance = transition @ self._covariance @ transition.T + np.diag(
            self.PROCESS_VARIANCE_PER_S * elapsed_s
        )
        cross_covariance = covariance[:, :3].sum(axis=1)
        kalman_gain = cross_covariance / (cross_covariance[:3].sum() + noise_c**2 + 1e-6)
        self._state = state + kalman_gain * (rise_c - state[:3].sum())
        self._state[3] = max(self._state[3], self._options.gain_c_per_w / 20)
        self._covariance = covariance - np.outer(kalman_gain, cross_covariance)
        self._lags_c = self._compute_transition(self._now_s) @ self._state

    def watts(self, now_s: float, given_w: float) -> float:
        elapsed_s, self._now_s, gain = now_s - self._now_s, now_s, self._state[3]
        self._deposits.append((now_s, given_w * elapsed_s))
        self._lags_c += (gain * given_w * self.LAG_WEIGHTS - self._lags_c) * -np.expm1(
            -elapsed_s / self.TIME_CONSTANTS_S
        )
        setpoint_c = self.wanted_c(now_s + self._options.horizon_s)
        return float(
            (setpoint_c - self._horizon_decay.dot(self._lags_c)) / (gain * self._horizon_response)
        )

    def _compute_transition(self, until_s: float) -> Any:
        """Return the (3, 4) matrix from the state at the last reading to the lags at `until_s`."""
        times_s, joules = np.reshape(
            [deposit for deposit in self._deposits if deposit[0] <= until_s], (-1, 2)
        ).T
        input_response = (
            joules
            @ np.exp((times_s[:, None] - until_s) / self.TIME_CONSTANTS_S)
            * self.LAG_WEIGHTS
            / self.TIME_CONSTANTS_S
        )
        return np.column_stack(
            [np.diag(np.exp((self._reading_s - until_s) / self.TIME_CONSTANTS_S)), input_response]
        )
