"""The HIFU modality: focal steering and, optionally, heating under MR thermometry."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hil_controllers.delivery import VolumeForecaster
from hil_controllers.estimation.interface import Estimate, Prescription
from hil_controllers.hifu.delivery import HeatingController, HifuDelivery
from hil_controllers.hifu.power import SetpointOptions
from hil_controllers.hifu.servos import PlanningServo, ServoContext
from hil_controllers.thermometry.readings import TemperatureReading, Thermometer
from hil_drivers.core.arrays import BoolArray, FloatArray, IntArray
from hil_drivers.core.clock import SECOND, ms_to_ns
from hil_drivers.core.errors import InputError
from hil_drivers.devices.hifu import HifuDriver, HifuReadback
from hil_drivers.devices.scanner import Frame
from hil_scenarios.config.components import THERMOMETERS
from hil_scenarios.config.limits import Feature
from hil_scenarios.config.schema import Scenario
from hil_scenarios.devices.connector import DeviceConnector
from hil_scenarios.modalities.base import Modality
from hil_scenarios.sources.base import ImageSource
from hil_scenarios.sources.patient import HeatDeposition
from hil_simulators.thermal.tissue import ThermalSection

HEATING_SECTIONS = ("thermometry", "array", "tissue")
COOLING_S = 30.0  # simulated after the run, since dose still grows while the tissue cools
AFTER_RAMP_S = 1e6  # the setpoint is the ramp's final value, even if the run ends before it
SECTION_NORMAL_AXES = (1, 0)  # of the sections across the beam and along it
STRAY_NOTE = "The focus went beyond tissue.fine_reach_mm, where heat is under-read. Raise that key."


@dataclass(frozen=True, eq=False)
class HeatRecord:
    """The temperatures of a heating run, as rises over the body's, and its thermal dose."""

    time_ns: IntArray  # each k-space centre
    voxel_c: FloatArray  # true, as the mean over the control voxel
    centre_c: FloatArray  # true, at the target
    wanted_c: FloatArray  # the setpoint, or NaN
    measured_ns: IntArray
    measured_c: FloatArray
    trusted: BoolArray  # whether each measurement was valid
    sections: list[ThermalSection]
    target_radius_mm: float
    totals: dict[str, float]  # from the tissue after cooling, by metric name


class GuardedThermometer:
    """Returns the readings of `plugin`, with the map from `guard` that the interlock needs."""

    def __init__(self, plugin: Thermometer, guard: Thermometer) -> None:
        self._plugin, self._guard = plugin, guard

    def learn(
        self, frames: Sequence[Frame], estimates: Sequence[Estimate], prescription: Prescription
    ) -> None:
        """Train both thermometers on `frames`, their `estimates` and the `prescription`."""
        for thermometer in (self._plugin, self._guard):
            thermometer.learn(frames, estimates, prescription)

    def update(self, frame: Frame, estimate: Estimate) -> TemperatureReading:
        """Return the plug-in's reading of `frame` with `estimate`, valid only if both are."""
        reading, guard = self._plugin.update(frame, estimate), self._guard.update(frame, estimate)
        return replace(
            reading,
            hottest_c=max(reading.hottest_c, guard.hottest_c),
            invalid_reason=reading.invalid_reason or guard.invalid_reason,
            pixel_map=guard.pixel_map,
        )


class HifuModality(Modality):
    """Steers a HIFU focus and, if the scenario has a `power`, controls the heating."""

    DRIVER, SECTIONS = HifuDriver, ("servo", "power", *HEATING_SECTIONS)

    device: HifuDriver

    def __init__(self, scenario: Scenario, source: ImageSource, connector: DeviceConnector) -> None:
        self._scenario, self._notes = scenario, connector.provenance.notes
        tick_ns = ms_to_ns(scenario.control.tick_ms)
        self.device = device = connector.connect_component(
            "device", scenario.device, source.centre_mm, tick_ns=tick_ns
        )
        self._heat = source.patient.heat if source.patient else None
        self.heating = self._build_heating(source, self._heat) if self._heat else None
        self._servo = scenario.servo.build_component()
        self.delivery = HifuDelivery(device, tick_ns, self._servo, self.heating)

    @classmethod
    def list_features(cls, scenario: Scenario) -> set[Feature]:
        power = scenario.power
        if power.is_plugin or isinstance(power.options, SetpointOptions):
            return {Feature.HEATING, Feature.SETPOINT}
        return {Feature.HEATING} if scenario.has_heating else set()

    @classmethod
    def find_unused_sections(cls, scenario: Scenario) -> dict[str, str]:
        return {} if scenario.has_heating else dict.fromkeys(HEATING_SECTIONS, "power kind none")

    def learn_baseline(
        self, frames: Sequence[Frame], estimates: Sequence[Estimate], prescription: Prescription
    ) -> None:
        if self.heating:
            self.heating.thermometer.learn(frames, estimates, prescription)

    def start_treatment(
        self, now_ns: int, home_mm: FloatArray, forecaster: VolumeForecaster
    ) -> None:
        if isinstance(self._servo, PlanningServo):
            scenario, update_period_ns = self._scenario, self.device.update_period_ns
            moves = scenario.controller.capabilities.moves
            context = ServoContext(
                self.device.steering_range,
                update_period_ns,
                max(ms_to_ns(scenario.control.tick_ms), update_period_ns),
                forecaster.predict_position_mm if moves else lambda _: home_mm,
            )
            self._servo.start_treatment(context)
        super().start_treatment(now_ns, home_mm, forecaster)

    def measure_frame(self, frame: Frame, estimate: Estimate) -> TemperatureReading | None:
        return self.heating.thermometer.update(frame, estimate) if self.heating else None

    def apply_measurement(self, measurement: TemperatureReading) -> None:
        assert self.heating
        self.heating.observe(measurement)

    def observe_readback(self, readback: HifuReadback) -> None:
        if self._heat:
            self._heat.readbacks.append(readback)

    def create_record_groups(self, end_ns: int) -> dict[str, Any]:
        if not (self._heat and self.heating):
            return {}
        scenario, tissue = self._scenario, self._heat.tissue
        self._heat.advance_to(end_ns)
        tissue.advance_to(tissue.time_s + COOLING_S)
        totals = _compute_totals(scenario, self._heat, self.heating)
        self._notes += [STRAY_NOTE] * bool(tissue.stray_j)
        time_ns, voxel_c, centre_c = np.reshape(self._heat.samples, (-1, 3)).T
        measured_ns, measured_c, is_valid = np.reshape(self.heating.readings, (-1, 3)).T
        times_s = [*(time_ns - scenario.treatment_start_ns) / SECOND, AFTER_RAMP_S]
        setpoints_c = np.array(list(map(self.heating.strategy.wanted_c, times_s)), float)
        if np.isfinite(setpoints_c).any():
            totals["set_point_c"] = float(np.nanmax(setpoints_c))
        record = HeatRecord(
            time_ns.astype(np.int64),
            voxel_c,
            centre_c,
            setpoints_c[:-1],
            measured_ns.astype(np.int64),
            measured_c,
            is_valid.astype(bool),
            [tissue.sample_section(axis) for axis in SECTION_NORMAL_AXES],
            scenario.anatomy.lesion_diameter_mm / 2,
            totals,
        )
        return {"heat": record}

    def _build_heating(self, source: ImageSource, heat: HeatDeposition) -> HeatingController:
        if (slice_count := len(source.scanner.geometries)) > 1:
            raise InputError(
                f"power: thermometry follows one slice, got {slice_count}; set scanner.slices=1, "
                "and no scanner.cross_planes."
            )
        scenario, sequence = self._scenario, self._scenario.scanner.options
        heat.beam_off_timeout_ns = self.device.beam_off_timeout_ns
        strategy = scenario.power.build_component()
        times_s = [*np.linspace(0, scenario.duration_s or 0, 100), AFTER_RAMP_S]
        if all(strategy.wanted_c(time_s) is None for time_s in times_s):
            self.missing_features = frozenset({Feature.SETPOINT})
        constants = sequence.field_t, sequence.echo_time_ms
        thermometer = scenario.thermometry.build_component(*constants)
        if scenario.thermometry.is_plugin:
            guard = THERMOMETERS.resolve_section({}).build_component(*constants)
            thermometer = GuardedThermometer(thermometer, guard)
        return HeatingController(
            scenario.power.options,
            strategy,
            thermometer,
            heat.array,
            source.centre_mm,
            scenario.treatment_start_ns,
            scenario.tissue.body_c,
        )


def _compute_totals(
    scenario: Scenario, heat: HeatDeposition, heating: HeatingController
) -> dict[str, float]:
    tissue = heat.tissue
    lesion = tissue.measure_lesion(scenario.anatomy.lesion_diameter_mm / 2)
    totals = {
        "peak_rise_c": tissue.peak_rise_c,
        "peak_temperature_c": scenario.tissue.body_c + tissue.peak_rise_c,
        "emitted_j": tissue.emitted_j,
        "stray_j": tissue.stray_j,
        "target_dose_cem43": tissue.target_dose_cem43,
        "measured_dose_cem43": heating.dose_cem43,
        "lesion_mm3": lesion.volume_mm3,
        "target_coverage": lesion.coverage,
        "burned_outside_mm3": lesion.outside_mm3,
    }
    if prescribed_cem43 := scenario.power.options.stop_at_cem43:
        delivered_cem43 = min(tissue.target_dose_cem43, heating.dose_cem43)
        totals["delivered_share"] = delivered_cem43 / prescribed_cem43
    delivered_peak_c, emitted_peak_c = tissue.compute_stationary_peaks_c()
    if delivered_peak_c:
        totals["heating_efficiency"] = tissue.peak_rise_c / delivered_peak_c
        totals["heating_efficiency_emitted"] = tissue.peak_rise_c / emitted_peak_c
    return totals
