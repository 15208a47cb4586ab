"""The ground truth of a run, and the simulated patient: its motion, its lesion and its heat."""

import math
from collections import deque
from typing import NamedTuple, Protocol

import numpy as np

from hil_drivers.core.arrays import FloatArray, IntArray
from hil_drivers.core.clock import SECOND, seconds_to_ns
from hil_drivers.devices.hifu import HifuReadback
from hil_drivers.devices.phased_array import PhasedArray
from hil_drivers.geometry.volume import RING_POINT_COUNT, Volume
from hil_scenarios.config.schema import Scenario
from hil_scenarios.devices.connector import DeviceConnector
from hil_scenarios.devices.stage_motion import (
    PATH_OVERRUN_S,
    BlockingStageClient,
    StageDrivenMotion,
)
from hil_simulators.patient.deformation import TARGET_MM, map_to_pose, map_to_rest
from hil_simulators.patient.motion import POSE_STEP_S, PatientMotion, PoseSource
from hil_simulators.thermal.tissue import HeatedTissue

LESION_RING_COUNT = 33
PULSE_S = 0.01  # a focus that is held for longer is split, since the tissue moves under it


class GroundTruth(Protocol):
    """The target's true position, against which the beam is scored."""

    def compute_target_mm(self, time_ns: int) -> FloatArray:
        """Return the position at `time_ns`, as far as it is known during the run."""

    def sample_positions(self, end_ns: int) -> tuple[IntArray, FloatArray]:
        """Return times that cover a finished run up to `end_ns`, and (n, 3) positions or NaN."""


class PatientModel:
    """The simulated patient of `scenario`, until `end_ns`. It implements `GroundTruth`.

    If the scenario has a stage, that is connected through `connector` and moves the patient.
    """

    def __init__(self, scenario: Scenario, connector: DeviceConnector, end_ns: int) -> None:
        client = None
        if scenario.stage.kind != "none":
            client = BlockingStageClient(scenario.stage, connector)
        self.waveform, end_s = scenario.breathing.build_component(), end_ns / SECOND
        events = [event.options for event in scenario.events]
        overrun_s = PATH_OVERRUN_S if client else POSE_STEP_S
        planned = PatientMotion(self.waveform, events, end_s + overrun_s, scenario.seed)
        self.stage = (
            StageDrivenMotion(planned, end_s, client, scenario.stage.options.directions)
            if client
            else None
        )
        self.motion = self.stage or planned
        self.heat = HeatDeposition(scenario, self.motion) if scenario.has_heating else None
        plane = scenario.scanner.options.planes[0]
        self.tilt_deg: float = plane.compute_tilt_deg(self.motion.direction)
        sphere = _build_unit_sphere(plane.compute_axes(self.motion.direction))
        self._lesion_mm = np.array(TARGET_MM) + scenario.anatomy.lesion_diameter_mm / 2 * sphere

    def compute_target_mm(self, time_ns: int) -> FloatArray:
        """Return the position of the lesion's centre at `time_ns`."""
        return self.motion.compute_target_mm(np.array([time_ns / SECOND]))[0]

    def sample_positions(self, end_ns: int) -> tuple[IntArray, FloatArray]:
        """Return evenly spaced times up to just after `end_ns`, and the lesion's centre at each."""
        times_ns = np.arange(0, end_ns + (step_ns := seconds_to_ns(POSE_STEP_S)), step_ns)
        if self.stage:
            return times_ns, self.stage.interpolate_reported_mm(times_ns)
        return times_ns, self.motion.compute_target_mm(times_ns / SECOND)

    def compute_pose(self, time_ns: int) -> FloatArray:
        """Return the parameters of the abdomen's deformation at `time_ns`."""
        return self.motion.compute_poses(np.array([time_ns / SECOND]))[0]

    def compute_volume(self, time_ns: int) -> Volume:
        """Return the lesion's surface at `time_ns`."""
        rings_mm = map_to_pose(self._lesion_mm.reshape(-1, 3), self.compute_pose(time_ns))
        return Volume(rings_mm.reshape(self._lesion_mm.shape))


class TrueTemperature(NamedTuple):
    """The true temperature rise at one k-space centre."""

    time_ns: int
    voxel_c: float  # the mean over the control voxel
    centre_c: float  # at the target itself


class HeatDeposition:
    """Heats the tissue of `scenario`, which has `motion`, at each focus that the device reports.

    The tissue is advanced only to the newest k-space centre, so that no frame sees later heat.
    """

    def __init__(self, scenario: Scenario, motion: PoseSource) -> None:
        self.array, self._motion = PhasedArray(scenario.array), motion
        self._centre_mm = np.array(TARGET_MM)
        start_s = scenario.scanner.options.effective_acquisition_ms / 2000
        self.tissue = HeatedTissue(scenario.tissue, self.array, self._centre_mm, start_s=start_s)
        self.samples: list[TrueTemperature] = []
        self.readbacks: deque[HifuReadback] = deque()  # not yet deposited; the first is in force
        self.beam_off_timeout_ns = math.inf  # the driver's

    def advance_to(self, time_ns: int) -> None:
        """Deposit the energy of the `readbacks`, and let it diffuse, until `time_ns`."""
        readbacks = self.readbacks
        while len(readbacks) > 1 and readbacks[1].time_ns <= time_ns:
            self._deposit_energy(readbacks.popleft(), readbacks[0].time_ns / SECOND)
        if readbacks:
            self._deposit_energy(readbacks[0], time_ns / SECOND)

    def _deposit_energy(self, state: HifuReadback, until_s: float) -> None:
        tissue, end_s = (
            self.tissue,
            min(until_s, (state.time_ns + self.beam_off_timeout_ns) / SECOND),
        )
        while state.beam_on and state.power_w > 0 and (remaining_s := end_s - tissue.time_s) > 1e-6:
            duration_s = remaining_s if remaining_s < 1.5 * PULSE_S else PULSE_S
            pose = self._motion.compute_poses(np.array([tissue.time_s + duration_s / 2]))[0]
            rest_mm = map_to_rest(state.focus_mm[None], pose)[0]
            steering_mm = state.focus_mm - self._centre_mm
            tissue.deposit_energy(duration_s, rest_mm, steering_mm, state.power_w)
        tissue.advance_to(until_s)


def _build_unit_sphere(axes: FloatArray) -> FloatArray:
    """Return a sphere as rings that are parallel to the slice with the row and column `axes`."""
    azimuth = np.linspace(0, 2 * np.pi, RING_POINT_COUNT, endpoint=False)
    circle = np.column_stack([np.cos(azimuth), np.sin(azimuth)]) @ axes
    polar = np.linspace(0, np.pi, LESION_RING_COUNT)[:, None, None]
    return np.sin(polar) * circle - np.cos(polar) * np.cross(axes[1], axes[0])
