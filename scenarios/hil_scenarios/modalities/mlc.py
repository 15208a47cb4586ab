"""The MLC modality: leaves that deliver a simple aperture or a plan's beam to a moving target."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hil_controllers.aiming import Aim
from hil_controllers.delivery import VolumeForecaster
from hil_controllers.mlc.aperture_sequences import (
    CircularAperture,
    ContourAperture,
    ControlPointSequence,
    SingleAperture,
)
from hil_controllers.mlc.delivery import MlcDelivery
from hil_drivers.core.arrays import AnyArray, FloatArray, IntArray
from hil_drivers.core.clock import MS, SECOND, ms_to_ns
from hil_drivers.core.errors import InputError
from hil_drivers.core.options import make_key_error
from hil_drivers.devices.mlc import MlcDriver, MlcLimits, MlcReadback
from hil_drivers.geometry.aperture import Aperture
from hil_drivers.geometry.beam import BeamsEyeView, PlannedBeam
from hil_scenarios.config.limits import Feature
from hil_scenarios.config.schema import Scenario
from hil_scenarios.devices.connector import DeviceConnector
from hil_scenarios.modalities.base import Modality
from hil_scenarios.sources.base import ImageSource, require_contour

SHAPE_STEP_NS = 250 * MS  # between samples of the true target's shape, which changes slowly


@dataclass(frozen=True, eq=False)
class ReferenceApertures:
    """What a single aperture should expose in each `SHAPE_STEP_NS` of the treatment.

    The apertures are centred on the target and concatenated. The last one holds until the end.
    """

    view: BeamsEyeView
    strips_mm: FloatArray  # (n, 3): each strip's lower edge, and the two ends of its span
    offsets: IntArray  # each aperture's first row of `strips_mm`, and then the row count

    def get_aperture(self, step_index: int) -> Aperture:
        """Return the aperture of the step with `step_index`, counted from the treatment's start."""
        index = min(step_index, len(self.offsets) - 2)
        strips_mm = self.strips_mm[self.offsets[index] : self.offsets[index + 1]]
        return Aperture(strips_mm[:, 0].copy(), strips_mm[:-1, 1:].T.copy())


@dataclass(frozen=True, eq=False)
class MlcRecord:
    """What an MLC was to deliver. It has `beam` or `reference`, unless 0.3 or earlier saved it."""

    boundaries_mm: FloatArray
    prescribed_mu: float  # infinite for an aperture that is delivered until the time is up
    is_finished: bool
    preset: str | None = None  # of a built-in machine
    parameters: AnyArray | None = None  # (n, 3) text: each of the preset's keys, values and sources
    limits: MlcLimits | None = None
    beam: PlannedBeam | None = None
    reference: ReferenceApertures | None = None


class MlcModality(Modality):
    """Fits an MLC's leaves to the planned aperture, which it moves with the aim."""

    DRIVER, SECTIONS = MlcDriver, ("aperture", "plan", "leaves")
    device: MlcDriver
    delivery: MlcDelivery

    def __init__(self, scenario: Scenario, source: ImageSource, connector: DeviceConnector) -> None:
        self._source, self._start_ns = source, scenario.treatment_start_ns
        spec, tick_ns = scenario.device, ms_to_ns(scenario.control.tick_ms)
        self._beam: PlannedBeam | None = None
        self._machine: Any = None
        self._first_aperture: Aperture | None = None
        if scenario.plan.file:
            from hil_drivers.io.dicom.plan import read_plan  # pydicom is slow to import

            self._beam = read_plan(scenario.plan.file, scenario.plan.beam)
        elif scenario.aperture.cls is ContourAperture:
            require_contour(source, "aperture.kind: contour")
        boundaries_mm = self._beam.boundaries_mm if self._beam else None
        if not spec.is_plugin:
            self._machine = spec.options.resolve_preset(boundaries_mm)
            spec = replace(spec, options=self._machine)
        self.device = connector.connect_component("device", spec, boundaries_mm, tick_ns=tick_ns)
        if self._beam:
            sequence = self._build_plan_sequence(self._beam, connector)
        else:
            leaves_along = self._machine.get_value("leaves_along") if self._machine else "x"
            sequence = scenario.aperture.build_component(self.device.limits, leaves_along)
        _compile_kernels(self.device, tick_ns)
        is_tracking = scenario.controller.capabilities.moves
        self.delivery = MlcDelivery(scenario.leaves, self.device, sequence, tick_ns, is_tracking)

    @classmethod
    def list_features(cls, scenario: Scenario) -> set[Feature]:
        return {Feature.LEAVES}

    @classmethod
    def find_unused_sections(cls, scenario: Scenario) -> dict[str, str]:
        return {"aperture": "plan.file"} if scenario.plan.file else {}

    @classmethod
    def validate_scenario(cls, scenario: Scenario) -> None:
        if scenario.plan.beam is not None and not scenario.plan.file:
            raise make_key_error("plan.beam", f"{scenario.plan.beam} needs a plan.file; give one")

    def start_treatment(
        self, now_ns: int, home_mm: FloatArray, forecaster: VolumeForecaster
    ) -> None:
        super().start_treatment(now_ns, home_mm, forecaster)
        if isinstance(sequence := self.delivery.aperture_sequence, SingleAperture):
            self._first_aperture = sequence.aperture

    def create_record_groups(self, end_ns: int) -> dict[str, Any]:
        machine, limits, parameters = self._machine, self.device.limits, None
        if machine:
            items = machine.get_parameters().items()
            parameters = np.array([(key, str(value), s) for key, (value, s) in items], object)
        record = MlcRecord(
            limits.boundaries_mm,
            self.delivery.aperture_sequence.total_mu,
            self.delivery.is_finished,
            machine and machine.preset,
            parameters,
            limits,
            self._beam,
            self._sample_reference_apertures(end_ns),
        )
        return {"mlc": record}

    def _sample_reference_apertures(self, end_ns: int) -> ReferenceApertures | None:
        """A contour's reference is the true target's if that is known, or else the first fitted."""
        sequence, patient = self.delivery.aperture_sequence, self._source.patient
        if not (self._first_aperture and isinstance(sequence, SingleAperture)):
            return None
        apertures = [self._first_aperture]
        if patient and isinstance(sequence, ContourAperture):
            steps = range(self._start_ns // SHAPE_STEP_NS, end_ns // SHAPE_STEP_NS + 1)
            times_ns = (
                min(i * SHAPE_STEP_NS + SHAPE_STEP_NS // 2, self._source.end_ns) for i in steps
            )
            apertures = [
                sequence.build_aperture(patient.compute_volume(t), patient.compute_target_mm(t))
                for t in times_ns
            ]
        offsets = np.cumsum([0, *(len(aperture.edges_mm) for aperture in apertures)])
        strips_mm = np.zeros((offsets[-1], 3))
        for aperture, rows in zip(apertures, np.split(strips_mm, offsets[1:-1]), strict=True):
            rows[:, 0], rows[:-1, 1:] = aperture.edges_mm, aperture.spans_mm.T
        return ReferenceApertures(sequence.view, strips_mm, offsets)

    def _build_plan_sequence(self, beam: PlannedBeam, connector: DeviceConnector) -> Any:
        boundaries_mm, machine = self.device.limits.boundaries_mm, self._machine
        planned_mm = beam.boundaries_mm
        if boundaries_mm.shape != planned_mm.shape or abs(boundaries_mm - planned_mm).max() > 0.1:
            raise InputError(
                f"plan.file: its {len(planned_mm) - 1} leaf pairs differ from the device's."
            )
        sequence = ControlPointSequence(beam, self.device.limits)
        if sequence.beam_on_s > (allowed_s := (self._source.end_ns - self._start_ns) / SECOND):
            raise InputError(
                f"plan.file: beam {beam.number} takes {sequence.beam_on_s:.0f} s with no pause, "
                f"and the treatment may last {allowed_s:.0f} s. Raise duration_s, or use a longer "
                "recording."
            )
        connector.provenance.hashes["plan.file"] = beam.sha256
        connector.provenance.notes += [
            f'Beam {beam.number}, "{beam.name}": {beam.technique}, {sequence.total_mu:.1f} MU, '
            f"{sequence.beam_on_s:.1f} s with no pause. Its whole aperture moves with the target.",
            *beam.notes,
        ]
        if machine and not machine.matches_boundaries(planned_mm):
            connector.provenance.notes.append(
                f"The plan's leaves are not those of device.preset {machine.preset}. Their widths "
                "come from the plan, and their speed and delays from that preset."
            )
        return sequence


def _compile_kernels(device: MlcDriver, tick_ns: int) -> None:
    """Compute one command on a spare delivery, without sending it."""
    circle = CircularAperture(CircularAperture.Options(), device.limits, "x")
    delivery = MlcDelivery(MlcDelivery.Options(), device, circle, tick_ns, is_tracking=True)
    command = delivery.build_beam_off_command()
    readback = MlcReadback(0, 0, command.leaves_mm, command.jaws_mm, False, 0.0)
    delivery.compute_command(0, Aim(np.zeros(3), True), readback)
