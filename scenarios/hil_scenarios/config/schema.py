"""Every key of a scenario, with its default, its range and the rules that relate the keys."""

from collections.abc import Collection
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, model_validator

from hil_controllers.aiming import Controller
from hil_controllers.estimation.interface import Estimator
from hil_controllers.hifu.power import PowerStrategy
from hil_controllers.hifu.servos import FocusServo
from hil_controllers.interlock import Interlock
from hil_controllers.mlc.delivery import MlcDelivery
from hil_controllers.prediction.interface import Predictor
from hil_controllers.thermometry.readings import Thermometer
from hil_drivers.core.clock import ms_to_ns, seconds_to_ns
from hil_drivers.core.errors import InputError
from hil_drivers.core.options import Options, make_key_error
from hil_drivers.devices.phased_array import PhasedArray
from hil_scenarios.config import components
from hil_scenarios.config.limits import Feature, Limits
from hil_scenarios.config.registry import ComponentSpec, UnimportedPlugin
from hil_simulators.delays import Delay
from hil_simulators.faults import LinkFault
from hil_simulators.patient.anatomy import Anatomy
from hil_simulators.thermal.tissue import HeatedTissue
from hil_simulators.transport import TransportOptions

if TYPE_CHECKING:
    from hil_scenarios.modalities.base import Modality
    from hil_scenarios.sources.base import ImageSource

SCENARIO_FORMAT = 1
MAX_DURATION_S = 4 * 3600


class LearningOptions(Options):
    """The `learning` section: the phase before treatment, in which the motion model is built."""

    duration_s: float = Field(10, ge=2, le=1200, description="How long frames are collected.")
    budget_ms: float = Field(
        1000, gt=0, le=60_000, description="Time allowed to build the motion model."
    )


class ReferenceOptions(Options):
    """The `reference` section: the ground truth of a recording."""

    file: Path | None = Field(None, description="The target's track in a recording.")
    point: int | None = Field(
        None, description="Which of the track's points; by default the first."
    )


class TargetOptions(Options):
    """The `target` section: where the target is delineated."""

    frame: int | None = Field(
        None,
        ge=0,
        description="Index of the learning frame on which the target is delineated. By default "
        "the first, or with a reference track the frame nearest to its most frequent position.",
    )
    point_px: tuple[float, float] | None = Field(
        None,
        description="The target's (row, col), except on the phantom. By default it is taken from "
        "the reference track.",
    )
    file: Path | None = Field(
        None, description="The target's mask, as an image, array or volume, except on the phantom."
    )
    slice: int | None = Field(
        None,
        ge=0,
        description="Index of the recorded or live slice that holds the point and the track.",
    )


class ProcessingOptions(Options):
    """The `processing` section: the time that a frame occupies the processor."""

    budget_ms: float = Field(5, gt=0, le=5000, description="Time allowed to process a frame.")
    charge: Literal["budget", "measured"] = Field(
        "budget",
        description="Whether a frame takes its budget or its real compute time on the run's clock.",
    )
    delay: Delay | None = Field(
        None,
        description="A [kind of delay](#delay) that a frame takes instead of its budget. The real "
        "compute time is still checked against `budget_ms`.",
    )


class ControlOptions(Options):
    """The `control` section: the rate of commands."""

    tick_ms: float = Field(
        10, ge=1, le=1000, description="Time between commands; at most the frame period."
    )


class PlanOptions(Options):
    """The `plan` section: a treatment plan for an MLC."""

    file: Path | None = Field(None, description="A DICOM RT Plan, which replaces `aperture`.")
    beam: int | str | None = Field(
        None,
        description="A beam's number or name; by default the first treatment beam with an MLC.",
    )


class ForecastOptions(Options):
    """The `forecast` section: scoring of the target's forecast volume."""

    horizon_ms: float | None = Field(
        None,
        gt=0,
        le=5000,
        description="Score the volume that is forecast for this long after each k-space centre.",
    )


DEFAULT_SECTION: Any = Field(default_factory=dict)


class Scenario(Options):
    """A validated scenario."""

    format: int = Field(
        SCENARIO_FORMAT, ge=1, le=SCENARIO_FORMAT, description="Version of the scenario format."
    )
    description: str | None = Field(None, description="A line for the report. It is not inherited.")
    seed: int = Field(0, ge=0, description="Seeds every noise source.")
    duration_s: float | None = Field(
        120,
        ge=0.1,
        le=MAX_DURATION_S,
        description="Treatment time after learning; null plays a recording to its end.",
    )
    learning: LearningOptions = DEFAULT_SECTION
    anatomy: Anatomy = DEFAULT_SECTION
    breathing: Annotated[ComponentSpec[Any], components.BREATHING] = DEFAULT_SECTION
    events: tuple[Annotated[ComponentSpec[Any], components.EVENTS], ...] = Field(
        (), max_length=1000
    )
    stage: Annotated[ComponentSpec[Any], components.STAGES] = DEFAULT_SECTION
    scanner: Annotated[ComponentSpec[Any], components.SCANNERS] = DEFAULT_SECTION
    reference: ReferenceOptions = DEFAULT_SECTION
    target: TargetOptions = DEFAULT_SECTION
    transport: TransportOptions = DEFAULT_SECTION
    processing: ProcessingOptions = DEFAULT_SECTION
    control: ControlOptions = DEFAULT_SECTION
    estimator: Annotated[ComponentSpec[Estimator], components.ESTIMATORS] = DEFAULT_SECTION
    predictor: Annotated[ComponentSpec[Predictor], components.PREDICTORS] = DEFAULT_SECTION
    controller: Annotated[ComponentSpec[Controller], components.CONTROLLERS] = DEFAULT_SECTION
    servo: Annotated[ComponentSpec[FocusServo], components.SERVOS] = DEFAULT_SECTION
    interlock: Interlock.Options = DEFAULT_SECTION
    device: Annotated[ComponentSpec[Any], components.DEVICES] = DEFAULT_SECTION
    power: Annotated[ComponentSpec[PowerStrategy], components.POWERS] = DEFAULT_SECTION
    thermometry: Annotated[ComponentSpec[Thermometer], components.THERMOMETERS] = DEFAULT_SECTION
    array: PhasedArray.Options = DEFAULT_SECTION
    tissue: HeatedTissue.Options = DEFAULT_SECTION
    aperture: Annotated[ComponentSpec[Any], components.APERTURES] = DEFAULT_SECTION
    plan: PlanOptions = DEFAULT_SECTION
    leaves: MlcDelivery.Options = DEFAULT_SECTION
    faults: tuple[Annotated[ComponentSpec[Any], components.FAULTS], ...] = Field(
        (), max_length=1000
    )
    output: Annotated[ComponentSpec[Any], components.OUTPUTS] = DEFAULT_SECTION
    forecast: ForecastOptions = DEFAULT_SECTION
    limits: Limits = DEFAULT_SECTION
    _name: str = PrivateAttr("scenario")
    _stated_limits: dict[str, str] = PrivateAttr({})

    @property
    def display_name(self) -> str:
        """The bundled name or the file's stem."""
        return self._name

    @property
    def stated_limits(self) -> dict[str, str]:
        """The source location of each limit that the user stated and did not inherit."""
        return self._stated_limits

    @property
    def learning_end_ns(self) -> int:
        """The time by which the last learning frame has arrived, at a long transport delay."""
        delay_ms = 0 if self.source_class.IS_LIVE else self.transport.compute_learning_wait_ms()
        return seconds_to_ns(self.learning.duration_s) + ms_to_ns(delay_ms)

    @property
    def treatment_start_ns(self) -> int:
        """The time at which the motion model is due and the beam may come on."""
        return self.learning_end_ns + ms_to_ns(self.learning.budget_ms)

    @property
    def source_class(self) -> type[ImageSource]:
        """The class of the image source that `scanner` names."""
        return (
            resolve_name(components.PLUGIN_SOURCE) if self.scanner.is_plugin else self.scanner.cls
        )

    @property
    def modality_classes(self) -> dict[str, type[Modality]]:
        """The device's modality by name, or every modality if its plug-in was not imported."""
        driver = self.device.cls if self.device.is_plugin else self.device.cls.DRIVER
        return {
            name: modality
            for name, modality in _load_modalities().items()
            if issubclass(driver, (modality.DRIVER, UnimportedPlugin))
        }

    @property
    def has_heating(self) -> bool:
        """Whether tissue is heated."""
        return self.power.kind != "none"

    @property
    def component_specs(self) -> dict[str, ComponentSpec[Any]]:
        """The specification of each section that has a `kind`, by the section's name."""
        return {role: spec for role, spec in self if isinstance(spec, ComponentSpec)}

    @property
    def needs_wall_clock(self) -> bool:
        """Whether a component is real hardware, or is connected through a port."""
        return any(
            spec.capabilities.real or (not spec.is_plugin and dict(spec.options).get("port"))
            for spec in self.component_specs.values()
        )

    @property
    def features(self) -> set[Feature]:
        """The features that a run may have. It may yet lack the wall clock or a setpoint."""
        providers = [self.source_class, *self.modality_classes.values()]
        return {Feature.WALL_CLOCK}.union(*(cls.list_features(self) for cls in providers))  # type: ignore[attr-defined]

    def set_origin(self, name: str, stated_limits: dict[str, str]) -> None:
        """Set the `name` to display, and the locations of the user's `stated_limits` by key."""
        self._name, self._stated_limits = name, stated_limits

    def validate_limits(self, features: Collection[Feature]) -> None:
        """Raise `InputError` if the user stated a limit that cannot be assessed with `features`."""
        for key, location in self._stated_limits.items():
            value = getattr(self.limits, key)
            if value is not None and (missing := Limits.find_missing_features(key, features)):
                raise InputError(
                    f"{location}: limits.{key}: {value:g} cannot be assessed, since it needs "
                    f"{' and '.join(missing)}. Provide that, or omit the limit."
                )

    def to_dict(self, features: Collection[Feature] | None = None) -> dict[str, Any]:
        """Return every key that applies, as plain data that loads to an equivalent scenario.

        An optional limit that cannot be assessed with `features`, by default its own, is None.
        """
        data = self.model_dump(mode="json", exclude=set(self._find_unused_sections()))
        features = self.features if features is None else features
        for key, field in Limits.model_fields.items():
            if field.default is None and Limits.find_missing_features(key, features):
                data["limits"][key] = None
        return data

    def _find_unused_sections(self) -> dict[str, str]:
        """Return each section that would have no effect, and the setting that makes it so."""
        own = self.modality_classes
        unused = {
            section: f"device kind {self.device.kind}"
            for name, modality in _load_modalities().items()
            for section in modality.SECTIONS
            if name not in own or (len(own) > 1 and section not in self.model_fields_set)
        }
        for modality in own.values():
            unused |= modality.find_unused_sections(self)
        cause = f"scanner kind {self.scanner.kind}"
        return unused | dict.fromkeys(self.source_class.UNUSED_SECTIONS, cause)

    @model_validator(mode="after")
    def _validate_sections(self) -> Self:
        if not self.modality_classes:
            drivers = " or ".join(f"hil.{m.DRIVER.__name__}" for m in _load_modalities().values())
            problem = f"{self.device.cls.__name__} must be a subclass of {drivers}"
            raise make_key_error("device.kind", problem)
        for section, cause in self._find_unused_sections().items():
            if section in self.model_fields_set:
                raise make_key_error(section, f"has no effect with {cause}; omit it")
        for modality in self.modality_classes.values():
            modality.validate_scenario(self)
        for fault in self.faults:
            if isinstance(fault.options, LinkFault):
                spec = self.component_specs[role := fault.options.link]
                if spec.is_plugin or "port" not in dict(spec.options):
                    problem = f"{fault.kind} needs a serial link, and {role}.kind is {spec.kind}"
                    raise make_key_error("faults", problem)
            if fault.kind == "stuck-leaf" and self.device.kind not in ("mock-mlc", "serial-mlc"):
                problem = f"stuck-leaf needs a built-in MLC, and device.kind is {self.device.kind}"
                raise make_key_error("faults", problem)
        has_gate = self.controller.is_plugin or "window_mm" in dict(self.controller.options)
        for key in ("lag_mismatch_ms", "effective_lag_ms", "beam_off_delay_ms", "beam_on_delay_ms"):
            if getattr(self.limits, key) and self.breathing.kind != "sine-and-steps":
                raise make_key_error(f"limits.{key}", "needs breathing.kind: sine-and-steps")
            if getattr(self.limits, key) and key.startswith("beam") and not has_gate:
                raise make_key_error(f"limits.{key}", "needs controller.kind: gate or track-gate")
        if self.processing.delay and self.processing.charge == "measured":
            raise make_key_error("processing.delay", "contradicts charge: measured; keep one")
        if (self.limits.dice_3d or self.limits.centroid_mm_mean) and not self.forecast.horizon_ms:
            raise make_key_error("forecast.horizon_ms", "is needed by the limits on forecasts")
        return self


def _load_modalities() -> dict[str, type[Modality]]:
    return {name: resolve_name(path) for name, path in components.MODALITIES.items()}
