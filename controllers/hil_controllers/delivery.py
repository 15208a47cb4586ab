"""The delivery interface, and the volume forecasts from which it shapes an aperture."""

from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, Protocol, cast, runtime_checkable

from hil_controllers.aiming import Aim, CommandTimes
from hil_controllers.beam_hold import BeamHoldReason
from hil_controllers.estimation.interface import Estimate, Prescription
from hil_controllers.estimation.loft import TargetVolumeBuilder
from hil_controllers.prediction.interface import Predictor
from hil_drivers.core.arrays import FloatArray
from hil_drivers.geometry.volume import Volume


@runtime_checkable
class VolumePredictor(Protocol):
    """A predictor that also forecasts the target's volume."""

    def predict_volume(self, time_ns: int) -> Volume:
        """Return the forecast volume of the target at `time_ns`."""


class VolumeForecaster:
    """Wraps a predictor, and supplies volumes if it or the estimator provides none."""

    def __init__(self, prescription: Prescription, predictor: Predictor) -> None:
        self._prescription, self._predictor = prescription, predictor
        self._predicts_volumes = isinstance(predictor, VolumePredictor)

    def observe_estimate(self, estimate: Estimate) -> None:
        """Pass the valid `estimate` to the predictor, with a volume if there is a contour."""
        if estimate.volume is None and self._prescription.contour_px is not None:
            estimate = replace(estimate, volume=cache(partial(self._build_volume, estimate)))
        self._latest_estimate = estimate
        self._predictor.observe(estimate)

    @property
    def latest_position_mm(self) -> FloatArray:
        """The target position of the latest estimate."""
        return self._latest_estimate.position_mm

    def predict_position_mm(self, time_ns: int) -> FloatArray:
        """Return the forecast (3,) position of the target at `time_ns`."""
        return self._predictor.at(time_ns).position_mm

    def predict_volume(self, time_ns: int) -> Volume:
        """Return the volume at `time_ns`: the predictor's, or else the latest, translated."""
        if self._predicts_volumes:
            return cast(VolumePredictor, self._predictor).predict_volume(time_ns)
        assert self._latest_estimate.volume
        return self._latest_estimate.volume().translate_by(
            self.predict_position_mm(time_ns) - self.latest_position_mm
        )

    @cached_property
    def _volume_builder(self) -> TargetVolumeBuilder:
        return TargetVolumeBuilder(self._prescription)

    def _build_volume(self, estimate: Estimate) -> Volume:
        return self._volume_builder.build_volume(estimate)


class Delivery(Protocol):
    """Converts a controller's aim into device commands."""

    @property
    def is_finished(self) -> bool:
        """Whether the whole prescription has been delivered."""

    def compute_command_times(self, now_ns: int) -> CommandTimes:
        """Return the times at which a command sent at `now_ns` takes effect."""

    def set_home_position(self, home_mm: FloatArray) -> None:
        """Store `home_mm`, the home position that the controller chose after learning."""

    def update_aperture(self, now_ns: int, forecaster: VolumeForecaster) -> None:
        """Update the aperture from `forecaster`. Called at `now_ns` for each new estimate."""

    def compute_command(self, now_ns: int, aim: Aim, readback: Any) -> tuple[Any, BeamHoldReason]:
        """Return the command for `aim` at `now_ns`, and a beam hold reason.

        The reason is `NONE` unless the device, whose state is `readback`, cannot deliver the
        requested beam.
        """

    def build_beam_off_command(self) -> Any:
        """Return the last valid command, with the beam off."""
