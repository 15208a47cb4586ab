"""The predictor interface and its output type."""

import math
from dataclasses import dataclass
from typing import Protocol

from hil_controllers.estimation.interface import Estimate
from hil_drivers.core.arrays import FloatArray


@dataclass(frozen=True, slots=True, eq=False)
class Forecast:
    """The predicted (3,) position of the target at `time_ns`, in LPS mm."""

    time_ns: int
    position_mm: FloatArray
    uncertainty_mm: float = math.nan  # expected RMS 3D error, relative to later estimates


class Predictor(Protocol):
    """The predictor interface."""

    def observe(self, estimate: Estimate) -> None:
        """Add the next valid `estimate`. Estimates arrive in order, but some may be missing."""

    def at(self, time_ns: int) -> Forecast:
        """Return the forecast for `time_ns`, which is later than the latest estimate.

        It is never called before `observe`.
        """
