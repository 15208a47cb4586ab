"""Servos that correct the commanded focus of a device that lags its commands."""

import math
from bisect import bisect
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from pydantic import Field

from hil_drivers.core import options
from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.clock import MS, SECOND
from hil_drivers.devices.hifu import HifuReadback, SteeringRange


class FocusServo(Protocol):
    """Converts the aim into the focus to command, with the device's readback as feedback."""

    def step(self, acts_ns: int, wanted_mm: FloatArray, readback: HifuReadback) -> FloatArray:
        """Return the position to command, so that the focus is at `wanted_mm` from `acts_ns` on."""


class ServoContext(NamedTuple):
    """The device's range and timing, and the forecast, for a servo that plans ahead."""

    steering_range: SteeringRange
    update_period_ns: int  # of the device
    command_period_ns: int  # the time for which a command is in force
    # Returns the forecast (3,) position for a time in ns; the home position if the aim never moves.
    predict_mm: Callable[[int], FloatArray]


@runtime_checkable
class PlanningServo(Protocol):
    """A servo that needs a `ServoContext`."""

    def start_treatment(self, context: ServoContext) -> None:
        """Store `context`. It is called once, before the first `step`."""


class PassThroughServo:
    """No servo: the aim is commanded unchanged."""

    Options = options.NoOptions

    def __init__(self, options: options.NoOptions) -> None:
        pass

    def step(self, acts_ns: int, wanted_mm: FloatArray, readback: HifuReadback) -> FloatArray:
        return wanted_mm


class _PositionHistory:
    """The recent values of a position that changes at each command."""

    def __init__(self) -> None:
        self._entries: deque[tuple[int, FloatArray]] = deque()

    def append_and_look_up(
        self, acts_ns: int, position_mm: FloatArray, query_ns: int
    ) -> FloatArray:
        """Append `position_mm` at `acts_ns`, and return the position in force at `query_ns`."""
        entries = self._entries
        entries.append((acts_ns, position_mm))
        for _ in range(bisect(entries, query_ns, key=lambda entry: entry[0]) - 1):
            entries.popleft()
        return entries[0][1]


class _FirstOrderModel:
    """The position of a device with a first-order lag, given the commands so far."""

    def __init__(self, time_constant_ms: float) -> None:
        self._time_constant_ns = time_constant_ms * MS
        self._state: tuple[int, FloatArray] | None = None

    def predict_position_mm(
        self, time_ns: int, commanded_mm: FloatArray, readback: HifuReadback
    ) -> FloatArray:
        """Advance to `time_ns` under `commanded_mm`. The first call starts from `readback`."""
        previous_ns, previous_mm = self._state or (time_ns, readback.focus_mm)
        decay = math.exp((previous_ns - time_ns) / self._time_constant_ns)
        self._state = time_ns, commanded_mm + decay * (previous_mm - commanded_mm)
        return self._state[1]


class PiServo:
    """PI control of the readback's position error, which is as old as the device's delay."""

    class Options(options.Options):
        """The gains and the anti-windup limit."""

        gain: float = Field(
            1, ge=0, le=100, description="Proportional gain, in mm per mm of error."
        )
        integral_per_s: float = Field(2, ge=0, le=1000, description="Integral gain.")
        most_mm: float = Field(5, gt=0, description="Anti-windup limit of the integral term.")

    def __init__(self, options: Any) -> None:
        self._options, self._history = options, _PositionHistory()
        self._integral_mm, self._last_ns = np.zeros(3), 0

    def step(self, acts_ns: int, wanted_mm: FloatArray, readback: HifuReadback) -> FloatArray:
        error_mm = (
            self._history.append_and_look_up(acts_ns, wanted_mm, readback.time_ns)
            - readback.focus_mm
        )
        return wanted_mm + self._compute_correction_mm(acts_ns, error_mm)

    def _compute_correction_mm(self, acts_ns: int, error_mm: FloatArray) -> FloatArray:
        options, elapsed_s = self._options, (acts_ns - (self._last_ns or acts_ns)) / SECOND
        self._last_ns, integral_mm = (
            acts_ns,
            self._integral_mm + options.integral_per_s * elapsed_s * error_mm,
        )
        self._integral_mm = np.clip(integral_mm, -options.most_mm, options.most_mm)
        return options.gain * error_mm + self._integral_mm


class _LagOptions(options.Options):
    time_constant_ms: float = Field(
        gt=0, le=10_000, description="Assumed time constant of the device's lag."
    )
    gain: float = Field(
        4, ge=0, le=100, description="Proportional gain. The lag is divided by about 1 + gain."
    )


class FeedForwardServo:
    """Overdrives the device in proportion to the error that a model of its lag predicts."""

    Options = _LagOptions

    def __init__(self, options: _LagOptions) -> None:
        self._gain, self._model = options.gain, _FirstOrderModel(options.time_constant_ms)
        self._commanded_mm: FloatArray = np.zeros(3)

    def step(self, acts_ns: int, wanted_mm: FloatArray, readback: HifuReadback) -> FloatArray:
        error_mm = wanted_mm - self._model.predict_position_mm(
            acts_ns, self._commanded_mm, readback
        )
        self._commanded_mm = wanted_mm + self._gain * error_mm
        return self._commanded_mm


class SmithPredictorServo(PiServo):
    """Smith predictor: PI control of the readback, advanced over the delay by a lag model."""

    class Options(_LagOptions, PiServo.Options):
        """The PI options, and the time constant of the device's model."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._model = _FirstOrderModel(options.time_constant_ms)
        self._commanded_mm: FloatArray = np.zeros(3)

    def step(self, acts_ns: int, wanted_mm: FloatArray, readback: HifuReadback) -> FloatArray:
        modelled_mm = self._model.predict_position_mm(acts_ns, self._commanded_mm, readback)
        unmodelled_mm = readback.focus_mm - self._history.append_and_look_up(
            acts_ns, modelled_mm, readback.time_ns
        )
        error_mm = wanted_mm - modelled_mm - unmodelled_mm
        self._commanded_mm = wanted_mm + self._compute_correction_mm(acts_ns, error_mm)
        return self._commanded_mm
