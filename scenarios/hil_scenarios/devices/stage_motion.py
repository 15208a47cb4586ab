"""Blocking control of a motion stage, and the motion of a phantom that a stage carries."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from hil_drivers.core.arrays import AnyArray, FloatArray, IntArray
from hil_drivers.core.clock import MS, SECOND
from hil_drivers.core.errors import InputError
from hil_drivers.devices.stage.base import (
    MAX_READBACK_GAP_NS,
    PATH_TOLERANCE_MM,
    StageDriver,
    StagePath,
    StageReadback,
    estimate_position_mm,
    interpolate_readbacks,
)
from hil_drivers.geometry.slices import get_direction_vectors
from hil_drivers.links.base import LinkError
from hil_scenarios.config.registry import ComponentSpec
from hil_scenarios.devices.connector import DeviceConnector
from hil_simulators.patient.deformation import (
    POSE_SIZE,
    TARGET_MM,
    PoseIndex,
    compute_target_positions,
)
from hil_simulators.patient.motion import PatientMotion

READBACK_PERIOD_NS, STOP_TIMEOUT_NS, READBACK_TIMEOUT_NS = 100 * MS, 5 * SECOND, 150 * SECOND
PROGRESS_TIMEOUT_NS = 5 * SECOND
SETTLING_READBACK_COUNT = 5
PATH_STEP_S = 0.01
PATH_OVERRUN_S = 1.0  # the path continues after the treatment, so that it ends at speed
DEFAULT_DIRECTIONS = "LPS"


class ProgressWatchdog:
    """Detects a stage that reports motion after `start_ns`, but stays where it is."""

    def __init__(self, start_ns: int) -> None:
        self._last_ns, self._stalled_ns = start_ns, 0
        self._reference_mm: FloatArray | float = np.inf

    def check_readback(self, readback: StageReadback) -> None:
        """Raise `LinkError` if `readback` ends `PROGRESS_TIMEOUT_NS` without progress."""
        if readback.time_ns <= self._last_ns or not readback.moving:
            return
        # A longer gap is no evidence of a stall: Grbl does not report while it homes.
        self._stalled_ns += min(readback.time_ns - self._last_ns, MAX_READBACK_GAP_NS)
        self._last_ns = readback.time_ns
        if np.abs(readback.position_mm - self._reference_mm).max() > PATH_TOLERANCE_MM:
            self._reference_mm, self._stalled_ns = readback.position_mm, 0
        if self._stalled_ns >= PROGRESS_TIMEOUT_NS:
            raise LinkError(
                f"The stage's move timed out: it made no progress for "
                f"{PROGRESS_TIMEOUT_NS / SECOND:g} s. Check the motor's power, and that nothing "
                "blocks the stage."
            )


class BlockingStageClient:
    """Connects the stage that `spec` names. Each method returns when its motion is complete.

    Times are on the clock of `connector`, which stops the stage when it is left. A motion that
    makes no progress raises `LinkError`; a path may pause for any time before its end.
    """

    def __init__(self, spec: ComponentSpec[Any], connector: DeviceConnector) -> None:
        self.driver: StageDriver = connector.connect_component("stage", spec)
        self.clock, self.path_start_ns = connector.clock, connector.clock.now_ns
        self.readbacks: list[StageReadback] = []
        self.driver.schedule_readbacks(0, READBACK_PERIOD_NS)
        connector.callback(self.stop_motion)

    def run_homing(self) -> None:
        """Run the stage's homing cycle."""
        self.driver.start_homing(self.clock.wait_for_poll())
        self.wait_until_stopped()

    def move_to(self, position_mm: FloatArray) -> None:
        """Move to `position_mm`, which has one value for each axis."""
        self.driver.move_to(self.clock.wait_for_poll(), position_mm)
        self.wait_until_stopped()

    def move_to_start(self, path: StagePath) -> None:
        """Move to the first point of `path`, or raise `InputError` if it cannot be followed."""
        self.driver.check_path(path)
        self.move_to(path.positions_mm[0])
        self.wait_until_settled()  # otherwise the arrival makes the interpolating spline ring

    def play_path(self, path: StagePath, progress: Callable[[float], None] | None = None) -> None:
        """Follow `path` from its first point, and pass the completed fraction to `progress`."""
        self.move_to_start(path)
        self.path_start_ns = start_ns = self.clock.wait_for_poll()
        self.driver.play_path(start_ns, path)
        watchdog = ProgressWatchdog(start_ns + round(path.times_s[-1] * SECOND))
        while not self._is_stopped_after(start_ns):
            self.poll_readbacks(watchdog)
            if progress:
                progress(min((self.clock.now_ns - start_ns) / SECOND / path.times_s[-1], 1))

    def stop_motion(self) -> None:
        """Brake and wait until the stage stops, unless the link fails or it times out."""
        with suppress(LinkError):
            self.driver.stop_motion(start_ns := self.clock.wait_for_poll())
            deadline_ns = start_ns + STOP_TIMEOUT_NS
            while not self._is_stopped_after(start_ns) and self.clock.now_ns < deadline_ns:
                self.poll_readbacks()

    def wait_until_stopped(self) -> FloatArray:
        """Wait for a new readback that shows the stage stopped, and return its position in mm."""
        start_ns = self.clock.now_ns
        watchdog = ProgressWatchdog(start_ns)
        while not self._is_stopped_after(start_ns):
            self.poll_readbacks(watchdog)
        return self.readbacks[-1].position_mm

    def wait_until_settled(self) -> None:
        """Wait for several readbacks that show the stage stopped."""
        for _ in range(SETTLING_READBACK_COUNT):
            self.wait_until_stopped()

    def poll_readbacks(self, watchdog: ProgressWatchdog | None = None) -> None:
        """Wait one poll period, append the new readbacks, and show the newest to `watchdog`.

        Raise `LinkError` if the readbacks cease.
        """
        now_ns = self.clock.wait_for_poll()
        self.readbacks += self.driver.poll(now_ns)
        if watchdog and self.readbacks:
            watchdog.check_readback(self.readbacks[-1])
        last_ns = max(self.readbacks[-1].time_ns if self.readbacks else 0, self.path_start_ns)
        if now_ns - last_ns > READBACK_TIMEOUT_NS:
            raise LinkError("The stage no longer reports. Check its power and cable.")

    def _is_stopped_after(self, time_ns: int) -> bool:
        return any(not last.moving and last.time_ns > time_ns for last in self.readbacks[-1:])


class StageDrivenMotion:
    """Patient motion whose command is `planned` and whose ground truth is a stage's readback.

    The stage of `client` follows `duration_s` of it, with its axes along the patient `directions`.
    """

    def __init__(
        self,
        planned: PatientMotion,
        duration_s: float,
        client: BlockingStageClient,
        directions: str | None,
    ) -> None:
        self._client, self._is_started = client, False
        axis_count = client.driver.axis_count
        self._axes = get_direction_vectors(directions or DEFAULT_DIRECTIONS[-axis_count:])
        if not len(self._axes) == np.linalg.matrix_rank(self._axes) == axis_count:
            raise InputError(
                f"stage.directions: give {axis_count} letter(s), one for each of the stage's "
                f"axes and no two parallel; got {directions}."
            )
        self.direction = planned.direction @ self._axes.T @ self._axes
        times_s = np.arange(0, duration_s + PATH_OVERRUN_S, PATH_STEP_S)
        positions_mm = (planned.compute_target_mm(times_s) - TARGET_MM) @ self._axes.T
        self._path = StagePath(times_s, positions_mm)
        client.driver.check_path(self._path)

    def prepare_path(self, first_centre_ns: int, period_ns: int) -> None:
        """Move to the path's start. The path then plays from the run's start.

        Readbacks are requested at `first_centre_ns` and every `period_ns`: the k-space centres.
        """
        client = self._client

        def start_path() -> None:
            client.path_start_ns, self._is_started = client.clock.epoch_ns, True
            client.driver.schedule_readbacks(client.path_start_ns + first_centre_ns, period_ns)
            client.driver.play_path(client.path_start_ns, self._path)

        client.move_to_start(self._path)
        client.clock.start_callbacks.append(start_path)

    def poll_readbacks(self, now_ns: int) -> None:
        """Service the stage at the run's time `now_ns`, and keep its new readbacks."""
        self._client.readbacks += self._client.driver.poll(self._client.path_start_ns + now_ns)

    def compute_poses(self, times_s: FloatArray) -> FloatArray:
        """Return the poses at `times_s` from the readbacks so far, or as commanded before a run."""
        client, positions_mm = self._client, self._path.interpolate_mm(times_s)
        if self._is_started:
            times_ns = (client.path_start_ns + np.rint(times_s * SECOND).astype(int)).tolist()
            positions_mm = np.array(
                [estimate_position_mm(client.readbacks, t, self._sample_path) for t in times_ns]
            )
        poses = np.zeros((len(times_s), POSE_SIZE))
        poses[:, PoseIndex.BREATH : PoseIndex.SHIFT] = positions_mm @ self._axes
        return poses

    def compute_target_mm(self, times_s: FloatArray) -> FloatArray:
        """Return the target's (n, 3) positions at `times_s`, from the readbacks so far."""
        return compute_target_positions(self.compute_poses(times_s))

    def interpolate_reported_mm(self, times_ns: IntArray) -> FloatArray:
        """Return the target at `times_ns` from all readbacks, with NaN where they have a gap."""
        client = self._client
        times_ns = client.path_start_ns + times_ns
        return (
            interpolate_readbacks(client.readbacks, times_ns, client.driver) @ self._axes
            + TARGET_MM
        )

    def compute_commanded_mm(self, times_ns: IntArray) -> FloatArray:
        """Return the target's (n, 3) commanded positions at the run's `times_ns`."""
        return self._sample_path(self._client.path_start_ns + times_ns) @ self._axes + TARGET_MM

    def _sample_path(self, device_times_ns: AnyArray) -> FloatArray:
        return self._path.interpolate_mm((device_times_ns - self._client.path_start_ns) / SECOND)
