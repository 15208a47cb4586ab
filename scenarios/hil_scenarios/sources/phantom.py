"""The image source that simulates MR imaging of the digital abdomen."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import takewhile
from typing import ClassVar

import numpy as np

from hil_controllers.estimation.interface import Prescription
from hil_drivers.core.clock import ms_to_ns, seconds_to_ns
from hil_drivers.core.errors import InputError
from hil_drivers.devices.scanner import Acquisition, Frame, MockScanner
from hil_scenarios.config.limits import Feature
from hil_scenarios.config.schema import Scenario
from hil_scenarios.devices.connector import DeviceConnector, Provenance
from hil_scenarios.sources.base import (
    ImageSource,
    TargetDelineation,
    compute_end_ns,
    select_contour_frames,
)
from hil_scenarios.sources.patient import PatientModel, TrueTemperature
from hil_simulators.mr.scanner import PhantomScanner
from hil_simulators.mr.sequences import Bssfp, Epi
from hil_simulators.patient.anatomy import Anatomy
from hil_simulators.patient.breathing import TraceBreathing
from hil_simulators.patient.deformation import TARGET_MM

_render_voxels = lru_cache(1)(Anatomy.render_voxels)  # a study runs one anatomy many times


class PhantomSource(ImageSource):
    """Simulated EPI of the digital abdomen."""

    Options: ClassVar[type[Epi]] = Epi
    UNUSED_SECTIONS = ("reference",)
    patient: PatientModel

    def __init__(self, scenario: Scenario, connector: DeviceConnector) -> None:
        self._scenario, options, self.end_ns = (
            scenario,
            scenario.scanner.options,
            compute_end_ns(scenario),
        )
        for key in ("point_px", "file", "slice"):
            if getattr(scenario.target, key) is not None:
                raise InputError(f"target.{key}: the phantom's target is its lesion; omit it.")
        self.ground_truth = self.patient = patient = PatientModel(scenario, connector, self.end_ns)
        voxels, tissue = (
            _render_voxels(scenario.anatomy, options.TISSUES),
            patient.heat.tissue if patient.heat else None,
        )
        self._model = PhantomScanner(options, voxels, patient.motion, scenario.seed, tissue)
        period_ns = seconds_to_ns(1 / options.frame_rate_hz)
        times_ns = map(ms_to_ns, (options.effective_acquisition_ms, options.slice_delay_ms))
        self.scanner = scanner = MockScanner(self._model, period_ns, *times_ns)
        self.steerable_scanner = scanner if options.slice_tracking else None
        self.centre_mm = np.array(TARGET_MM)
        self._learning = self.list_learning_acquisitions(scenario)
        self.delineation = self._delineate_target()
        self.geometry = self.scanner.geometries[self._learning[self.delineation.frame_index].slice]
        self._describe_inputs(connector.provenance)

    @classmethod
    def list_features(cls, scenario: Scenario) -> set[Feature]:
        return {Feature.TRUTH, Feature.PHANTOM, *[Feature.STAGE] * (scenario.stage.kind != "none")}

    def prepare_acquisition(self) -> None:
        if stage := self.patient.stage:
            stage.prepare_path(self._learning[0].centre_ns, self.scanner.period_ns)

    def iter_prerendered_acquisitions(self) -> Iterator[Acquisition]:
        acquisitions = self.scanner.iter_acquisitions()
        if self.patient.stage or self.steerable_scanner:  # their motion is not known in advance
            return acquisitions
        return self._model.prerender_frames(
            takewhile(lambda a: a.end_ns <= self.end_ns, acquisitions)
        )

    def read_frame(self, acquisition: Acquisition) -> Frame:
        if heat := self.patient.heat:
            heat.advance_to(time_ns := acquisition.centre_ns)
            target_mm = self.patient.compute_target_mm(time_ns)
            voxel_c = self._model.compute_voxel_rise_c(target_mm, time_ns)
            heat.samples.append(TrueTemperature(time_ns, voxel_c, heat.tissue.target_rise_c))
        return self.scanner.read_frame(acquisition)

    def create_prescription(self, frames: Sequence[Frame]) -> Prescription:
        """Delineate the target on `frames` again, since a stage may deviate from its command."""
        planned, actual = self.delineation, self._delineate_target()
        contours_px = {i: actual.contours_px.get(i, px) for i, px in planned.contours_px.items()}
        return replace(actual, contours_px=contours_px).create_prescription(frames)

    def _delineate_target(self) -> TargetDelineation:
        """Return the lesion's centre and contours, projected onto the slices."""
        planes, learning, patient = self.scanner.geometries, self._learning, self.patient
        if (index := self._scenario.target.frame) is None:
            heights_mm = [
                round(abs(plane.compute_height_mm(self.centre_mm)), 6) for plane in planes
            ]
            index = min(learning, key=lambda acquisition: heights_mm[acquisition.slice]).index
        target_mm = patient.compute_target_mm(learning[index].centre_ns)
        point_px = planes[learning[index].slice].to_pixel(target_mm)
        if not ((point_px >= 0) & (point_px < self._scenario.scanner.options.matrix)).all():
            raise InputError(
                f"scanner.plane.offset_mm puts the target outside the image, at pixel "
                f"{point_px.round().tolist()}; lower it."
            )
        sections_px = {
            a.index: patient.compute_volume(a.centre_ns).compute_section_px(planes[a.slice])
            for a in select_contour_frames(learning, index)
        }
        contours_px = {i: px for i, px in sections_px.items() if px is not None}
        return TargetDelineation(index, point_px, contours_px, centred=True)

    def _describe_inputs(self, provenance: Provenance) -> None:
        scenario, patient, notes = self._scenario, self.patient, provenance.notes
        default_plane = scenario.scanner.options.plane.model_copy(update={"tilt_deg": None})
        if 0 != patient.tilt_deg == default_plane.compute_tilt_deg(patient.motion.direction):
            notes.append(
                f"The slice is tilted by {patient.tilt_deg:.1f}°, chosen from the true motion. For "
                "a machine that cannot tilt, set scanner.plane.tilt_deg to 0."
            )
        if isinstance(patient.waveform, TraceBreathing):
            provenance.hashes["breathing.file"] = patient.waveform.trace.sha256
            if row_count := patient.waveform.trace.skipped_row_count:
                notes.append(f"{row_count} row(s) of the trace were left out.")
        if patient.heat and (sha256 := patient.heat.array.elements.sha256):
            provenance.hashes["array.file"] = sha256
        if count := sum(seconds_to_ns(e.options.at_s) >= self.end_ns for e in scenario.events):
            notes.append(f"{count} scripted event(s) lie past the end and did not happen.")
        if scenario.forecast.horizon_ms and len(self.scanner.geometries) == 1:
            notes.append(
                "From one slice the target is taken to be as deep as it is wide. The phantom's "
                "lesion is a sphere, so its 3D Dice is higher than another shape's would be."
            )


class BssfpPhantomSource(PhantomSource):
    """Simulated bSSFP of the digital abdomen at 0.35 T, by default in ten slices."""

    Options = Bssfp
