"""The interface of a treatment modality."""

from collections.abc import Sequence
from typing import Any, ClassVar

from hil_controllers.delivery import Delivery, VolumeForecaster
from hil_controllers.estimation.interface import Estimate, Prescription
from hil_drivers.core.arrays import FloatArray
from hil_drivers.devices.base import Driver
from hil_drivers.devices.scanner import Frame
from hil_scenarios.config.limits import Feature
from hil_scenarios.config.schema import Scenario


class Modality:
    """All that is specific to one kind of treatment device. Every method is an optional hook.

    A subclass is constructed from the scenario, the image source and the device connector, and
    sets `device` and `delivery`. Its metrics and figures are registered under its name.
    """

    DRIVER: ClassVar[type[Any]]  # the base class of its drivers, by which it is selected
    SECTIONS: ClassVar[tuple[str, ...]] = ()  # of a scenario, which no other modality uses

    device: Driver[Any, Any]
    delivery: Delivery
    missing_features: frozenset[Feature] = frozenset()  # of `list_features`, once it is built

    @classmethod
    def list_features(cls, scenario: Scenario) -> set[Feature]:
        """Return the features that this modality may give to a run of `scenario`."""
        return set()

    @classmethod
    def find_unused_sections(cls, scenario: Scenario) -> dict[str, str]:
        """Return the `SECTIONS` that have no effect in `scenario`, each with the cause."""
        return {}

    @classmethod
    def validate_scenario(cls, scenario: Scenario) -> None:
        """Raise a key error if the modality's sections of `scenario` contradict each other."""

    def learn_baseline(
        self, frames: Sequence[Frame], estimates: Sequence[Estimate], prescription: Prescription
    ) -> None:
        """Prepare `measure_frame` from the valid learning `frames` and their `estimates`."""

    def start_treatment(
        self, now_ns: int, home_mm: FloatArray, forecaster: VolumeForecaster
    ) -> None:
        """Set up the delivery at `now_ns` for the controller's `home_mm` and the `forecaster`."""
        self.delivery.set_home_position(home_mm)
        self.delivery.update_aperture(now_ns, forecaster)

    def measure_frame(self, frame: Frame, estimate: Estimate) -> Any:
        """Return a measurement from `frame`, whose `estimate` is valid, or None.

        On the wall clock this runs on the processor's thread, so it must not change the delivery.
        """

    def apply_measurement(self, measurement: Any) -> None:
        """Pass a `measurement` from `measure_frame` to the delivery, once its budget has passed."""

    def observe_readback(self, readback: Any) -> None:
        """Pass the device's `readback` to any simulation of the beam's effect."""

    def create_record_groups(self, end_ns: int) -> dict[str, Any]:
        """Return what the record of a run that ended at `end_ns` stores, by group of run.h5."""
        return {}
