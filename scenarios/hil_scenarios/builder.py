"""Build and connect the components that a scenario describes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from hil_controllers.aiming import Controller
from hil_controllers.estimation.interface import Estimator
from hil_controllers.estimation.plane_fusion import PlaneFusionEstimator
from hil_controllers.interlock import Interlock
from hil_controllers.prediction.interface import Predictor
from hil_controllers.slice_tracking import SliceTracker
from hil_controllers.warm_up import compile_fusion_kernels, compile_kernels
from hil_drivers.core.clock import MS, SECOND, ms_to_ns
from hil_drivers.core.errors import InputError
from hil_drivers.geometry.slices import SliceGeometry, are_parallel
from hil_scenarios.config.components import ESTIMATORS, PREDICTORS
from hil_scenarios.config.limits import Feature
from hil_scenarios.config.plugins import hash_plugin_source
from hil_scenarios.config.registry import ComponentSpec
from hil_scenarios.config.schema import Scenario
from hil_scenarios.devices.connector import DeviceConnector
from hil_scenarios.devices.delays import LoopDelays
from hil_scenarios.devices.outputs import PositionOutput
from hil_scenarios.modalities.base import Modality
from hil_scenarios.sources.base import ImageSource, build_source, require_contour


@runtime_checkable
class ChangeReporter(Protocol):
    """An estimator that lists the times at which it detected a new breathing pattern."""

    changes_ns: list[int]


@dataclass(frozen=True)
class LoopComponents:
    """The components of one run, and the `features` that they give it."""

    source: ImageSource
    delays: LoopDelays
    estimator: Estimator
    predictor: Predictor
    controller: Controller
    slice_tracker: SliceTracker | None
    interlock: Interlock
    modality: Modality
    output: PositionOutput
    features: frozenset[Feature]
    resolved_scenario: dict[str, Any]  # with the slice's actual tilt

    @property
    def pattern_changes_ns(self) -> Sequence[int]:
        """The times at which the estimator detected a new breathing pattern."""
        return self.estimator.changes_ns if isinstance(self.estimator, ChangeReporter) else ()


def build_components(scenario: Scenario, connector: DeviceConnector) -> LoopComponents:
    """Return the components of `scenario`, compiled, and connected through `connector`."""
    clock, provenance = connector.clock, connector.provenance
    features = scenario.features - (set() if clock.realtime else {Feature.WALL_CLOCK})
    scenario.validate_limits(features)
    if is_live := scenario.source_class.IS_LIVE:
        _compile_tracking_kernels(scenario)  # first, since time counts from the first live frame
    source: ImageSource = build_source(scenario, connector)
    _validate_against_source(scenario, source)
    if not is_live:
        _compile_tracking_kernels(scenario)
    modality_class: Any = next(iter(scenario.modality_classes.values()))
    modality: Modality = modality_class(scenario, source, connector)
    scenario.validate_limits(features := features - modality.missing_features)
    if is_live and clock.read_run_ns() > scenario.learning_end_ns:
        raise InputError(
            f"The device was ready {clock.read_run_ns() / SECOND:.1f} s after the first frame, "
            "when learning was over. Raise learning.duration_s, or run again: a first run compiles."
        )
    for role, spec in scenario.component_specs.items():
        if spec.is_plugin and (sha256 := hash_plugin_source(spec.kind)):
            provenance.hashes[f"{role}.kind"] = sha256
        if spec.instance is not None:
            provenance.notes.append(f"The {role} was an instance, whose state is not saved.")
    if count := sum(fault.start_ns >= source.end_ns for fault in connector.faults):
        provenance.notes.append(f"{count} scripted fault(s) lie past the end and did not happen.")
    resolved_scenario = scenario.to_dict(features)
    if source.patient:
        resolved_scenario["scanner"]["plane"]["tilt_deg"] = source.patient.tilt_deg
    predictor = scenario.predictor
    built_predictor = predictor.build_component(*[source] * predictor.capabilities.uses_truth)
    periods_ns = source.scanner.period_ns, ms_to_ns(scenario.control.tick_ms)
    return LoopComponents(
        source,
        LoopDelays(scenario, connector, modality.device, source.scanner.period_ns, source.end_ns),
        _build_estimator(scenario.estimator, source),
        built_predictor,
        scenario.controller.build_component(),
        SliceTracker(scanner, built_predictor) if (scanner := source.steerable_scanner) else None,
        Interlock(scenario.interlock, modality.device, modality.delivery, *periods_ns),
        modality,
        scenario.output.build_component(connector, built_predictor),
        source.added_features.union(features),
        resolved_scenario,
    )


def _build_estimator(spec: ComponentSpec[Estimator], source: ImageSource) -> Estimator:
    if spec.capabilities.uses_truth:
        return spec.build_component(source)
    return build_image_estimator(spec, source.scanner.geometries)


def build_image_estimator(
    spec: ComponentSpec[Estimator], geometries: Sequence[SliceGeometry]
) -> Estimator:
    """Return the estimator of `spec`; if `geometries` cross, one for each plane, fused."""
    if are_parallel(geometries) or (spec.is_plugin and spec.capabilities.many_slices):
        return spec.build_component()
    if spec.instance is not None:
        raise InputError(
            "estimator.kind: each of the crossing planes needs its own estimator, so give its "
            "class and not an instance."
        )
    compile_fusion_kernels()
    return PlaneFusionEstimator(spec.build_component)


def _compile_tracking_kernels(scenario: Scenario) -> None:
    """The synthetic frames have no truth and may not suit a plug-in, so defaults replace those."""
    pairs: Any = (scenario.estimator, ESTIMATORS), (scenario.predictor, PREDICTORS)
    specs = (
        registry.resolve_section({}) if spec.is_plugin or spec.capabilities.uses_truth else spec
        for spec, registry in pairs
    )
    compile_kernels(*(spec.build_component() for spec in specs))


def _validate_against_source(scenario: Scenario, source: ImageSource) -> None:
    if ms_to_ns(scenario.control.tick_ms) > source.scanner.period_ns:
        raise InputError(
            f"control.tick_ms: {scenario.control.tick_ms:g} is longer than the frame period, so a "
            f"stale stream would leave the beam on. Lower it to {source.scanner.period_ns / MS:g}."
        )
    slice_count, is_stack = len(source.scanner.geometries), are_parallel(source.scanner.geometries)
    if slice_count > 1 and is_stack and not scenario.estimator.capabilities.many_slices:
        fix = "scanner.slices=1" if source.patient else "scanner.slice"
        raise InputError(
            f"estimator.kind: {scenario.estimator.kind} follows one slice, and the scanner gives "
            f"{slice_count}. Set estimator.kind=manifold, or set {fix}."
        )
    if scenario.predictor.capabilities.needs_shape:
        require_contour(source, f"predictor.kind: {scenario.predictor.kind}")
    if scenario.forecast.horizon_ms:
        require_contour(source, "forecast.horizon_ms")
