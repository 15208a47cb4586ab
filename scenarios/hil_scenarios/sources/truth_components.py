"""An estimator and a predictor that read the ground truth, for tests and error analysis."""

from collections.abc import Sequence
from functools import partial

from hil_controllers.estimation.interface import Estimate, Prescription
from hil_controllers.prediction.interface import Forecast
from hil_drivers.core.errors import InputError
from hil_drivers.core.options import NoOptions
from hil_drivers.devices.scanner import Frame
from hil_scenarios.sources.base import ImageSource


class TruthEstimator:
    """Returns the target's true 3D position at each k-space centre, with a rigid motion field."""

    Options = NoOptions
    USES_TRUTH = MANY_SLICES = True

    def __init__(self, options: NoOptions, source: ImageSource) -> None:
        if source.ground_truth is None:
            raise InputError("estimator.kind: truth needs the phantom or a reference.file.")
        self._truth, self._patient = source.ground_truth, source.patient
        self._scanner_clock = source.scanner_clock

    def learn(self, frames: Sequence[Frame], prescription: Prescription) -> None:
        """Store `prescription`. The `frames` are not used."""
        self._prescription = prescription

    def update(self, frame: Frame) -> Estimate:
        """Return the true position at the time of `frame`, whose image is not used."""
        true_ns = self._scanner_clock.convert_to_run_ns(frame.acquired_ns)
        position_mm = self._truth.compute_target_mm(true_ns)
        estimate = Estimate.from_position(frame, self._prescription, position_mm, confidence=1)
        if self._patient:
            estimate.volume = partial(self._patient.compute_volume, true_ns)
        return estimate


class TruthPredictor:
    """Adds the true future displacement to each estimate, which leaves the estimate's own error."""

    Options = NoOptions
    USES_TRUTH = True

    def __init__(self, options: NoOptions, source: ImageSource) -> None:
        if source.ground_truth is None or (source.patient and source.patient.stage):
            raise InputError(
                "predictor.kind: truth needs a reference.file, or a phantom with no stage."
            )
        self._truth, self._end_ns = source.ground_truth, source.end_ns
        self._scanner_clock = source.scanner_clock

    def observe(self, estimate: Estimate) -> None:
        """Store the difference between `estimate` and the true position."""
        true_ns = self._scanner_clock.convert_to_run_ns(estimate.acquired_ns)
        self._error_mm = estimate.position_mm - self._truth.compute_target_mm(true_ns)

    def at(self, time_ns: int) -> Forecast:
        """Return the true position at `time_ns` plus the error of the newest estimate."""
        true_mm = self._truth.compute_target_mm(min(time_ns, self._end_ns))
        return Forecast(time_ns, true_mm + self._error_mm, 0.0)
