"""The Grbl stage driver. Each operation is a generator that runs one step at every poll."""

from functools import partial
from typing import Literal

import numpy as np
from pydantic import Field, field_validator

from hil_drivers.core import options
from hil_drivers.core.arrays import AnyArray, FloatArray
from hil_drivers.core.clock import MS, SECOND
from hil_drivers.core.errors import InputError
from hil_drivers.devices.stage.base import PATH_TOLERANCE_MM, StagePath, StageReadback
from hil_drivers.devices.stage.grbl.fluidnc import FluidNcMachineLimits, list_config_queries
from hil_drivers.devices.stage.grbl.machine import GrblMachineLimits
from hil_drivers.devices.stage.grbl.pacing import PathPacer
from hil_drivers.devices.stage.grbl.protocol import (
    RESPONSE_TIMEOUT_NS,
    GrblError,
    GrblProtocol,
    GrblStatus,
)
from hil_drivers.devices.stage.polled import PolledStage, StageTask
from hil_drivers.links.base import Link

BOOT_TIMEOUT_NS, HOMING_TIMEOUT_NS = 2500 * MS, 120 * SECOND
FLUIDNC_BOOT_TIMEOUT_NS = 30 * SECOND  # it may try to join a network first
MAX_MISSED_REPORTS = 10  # status reports that may be missing, or show no progress
MIN_STATUS_PERIOD_NS = 100 * MS  # more frequent requests would disturb the motion
LOST_RESPONSE = "did not acknowledge a move; the move or its reply was lost or garbled"
MODAL_GCODE = "G21G90G93"  # mm, absolute coordinates, inverse-time feed (F = 60 / seconds)


class GrblStage(PolledStage[PathPacer]):
    """A driver for a stage that runs Grbl 1.1, grblHAL or FluidNC on `link`.

    It never writes a Grbl setting. After a `GrblError`, keep polling to complete the stop.
    """

    class Options(options.Options):
        """The axes in use, and how the stage is unlocked, homed and moved."""

        axes: str = Field(
            "XYZ",
            description="Letters of the Grbl axes that have a motor, in the order of the path.",
        )
        if_locked: Literal["wait", "home", "unlock"] = Field(
            "wait",
            description="Action if Grbl starts in the Alarm state, as it does with homing on.",
        )
        clearance_mm: float = Field(
            30,
            ge=0,
            description="Distance from the end of homing to the stage's zero; at most half the "
            "travel is used.",
        )
        jog_mm_per_s: float = Field(10, gt=0, description="Speed of point-to-point moves.")
        move_ms: float = Field(
            50,
            ge=20,
            le=200,
            description="Duration of each linear move that a path is divided into.",
        )

        @field_validator("axes")
        @classmethod
        def _validate_axes(cls, axes: str) -> str:
            if not axes or len(set(axes.upper()) & set("XYZ")) != len(axes):
                raise ValueError(f"give one to three different letters of X, Y and Z, got {axes!r}")
            return axes.upper()

    def __init__(self, link: Link, options: Options) -> None:
        super().__init__(link, self._run_handshake(), MIN_STATUS_PERIOD_NS)
        self.options, self.axis_count = options, len(options.axes)
        self._grbl = GrblProtocol(link)
        self._pacer: PathPacer | None = None
        self._last_pacer: PathPacer | None = None  # kept after its path ends
        self._status = GrblStatus(0, "", [])
        self._identity: dict[str, str] = {}
        self._is_polling_status = self._is_homing = False

    @property
    def device_info(self) -> dict[str, str]:
        return self._identity | {"state": self._status.state}

    @property
    def round_trips_ns(self) -> list[int]:
        return list(self._grbl.round_trips_ns)

    def start_homing(self, now_ns: int) -> None:
        if not self._machine.is_homing_enabled:
            raise InputError(
                "Homing is off ($22=0, or no homing cycle in FluidNC's config.yaml). Jog the stage "
                "to the middle of its travel."
            )
        self._start_task(now_ns, self._run_homing())

    def move_to(self, now_ns: int, position_mm: FloatArray) -> None:
        self._validate_path(StagePath(np.zeros(1), np.array([position_mm])))
        self._start_task(now_ns, self._run_move(self._zero_mm + position_mm))

    def play_path(self, now_ns: int, path: StagePath) -> None:
        pacer = self._take_plan(path)
        first_mm, last_mm = self._machine.round_to_steps(path.positions_mm[[0, -1]] + self._zero_mm)
        if np.abs(first_mm - self._get_position_mm()).max() > PATH_TOLERANCE_MM:
            raise InputError("The stage is not at the path's first point. Move it there first.")
        self._start_task(now_ns, self._run_path(pacer, last_mm))

    def poll(self, now_ns: int) -> list[StageReadback]:
        self._now_ns = now_ns
        if self._is_polling_status and self._scheduler.claim_due_request(now_ns):
            self._grbl.request_status(now_ns)  # first, so that no move is ahead of it on the wire
        reports = self._grbl.read_status_reports(now_ns)
        if reports:
            self._status = reports[-1]
        try:
            self._check_health()
            self._step_task()
        except GrblError:
            if not self._is_stopping:
                self._grbl.error_message = ""
                self._start_stop_task()
            raise
        return [self._make_readback(status) for status in reports if self._ready]

    def compute_spline_correction_mm(
        self, timestamps_ns: AnyArray, reported_mm: FloatArray, times_ns: AnyArray
    ) -> FloatArray | float:
        if not self._last_pacer:
            return 0.0
        return self._last_pacer.compute_spline_correction_mm(
            timestamps_ns, reported_mm + self._zero_mm, times_ns
        )

    def _check_health(self) -> None:
        if self._is_stopping or not self._identity:
            return
        if self._grbl.error_message:
            raise self._make_error(self._grbl.error_message)
        if self._grbl.unanswered_count > MAX_MISSED_REPORTS:
            raise self._make_error("has stopped answering; check its cable and its power")
        if self._grbl.has_lost_response(self._status):
            raise self._make_error(LOST_RESPONSE)
        if self._task and self._ready and self._status.state.startswith(("Hold", "Door")):
            raise self._make_error("was paused by its hold button or its door switch")

    def _make_readback(self, status: GrblStatus) -> StageReadback:
        position_mm = self._machine.convert_report_to_mm(status.position)
        if self._pacer:
            self._pacer.observe_position(status.time_ns, position_mm.tolist())
        moving = self._task is not None or not status.is_stationary
        return StageReadback(status.time_ns, position_mm - self._zero_mm, moving)

    def _run_handshake(self) -> StageTask:
        """Wait for Grbl to start, stop and reset it, and read its settings and position.

        Opening its port restarts an Arduino Uno. A banner does not prove a restart: grblHAL on
        native USB sends one whenever the port is opened, even while it moves.
        """
        grbl = self._grbl
        yield from self._wait_until(lambda: grbl.banner, BOOT_TIMEOUT_NS)
        if grbl.is_fluidnc:
            yield from self._wait_until(lambda: grbl.banner, FLUIDNC_BOOT_TIMEOUT_NS)
        yield from self._run_brake()
        grbl.channel.garbled_count = 0  # a boot loader may have printed anything
        yield from self._run_reset()
        if grbl.banner.startswith("Grbl 0"):
            raise InputError(f"{grbl.link.name} runs {grbl.banner}. Install Grbl 1.1.")
        yield from self._wait_until(lambda: False, 100 * MS)  # for the lines after the banner
        grbl.error_message = ""
        try:
            self._machine = yield from self._read_machine_limits()
        except KeyError as key:
            raise self._make_error(f"did not list its setting ${key.args[0]}") from None
        self._identity = {"firmware": grbl.banner, **self._machine.describe_settings()}
        yield from self._wait_for_status()
        self._zero_mm = self._get_position_mm()
        if self._status.is_locked and self.options.if_locked == "home":
            yield from self._run_homing()
        elif self._status.is_locked and self.options.if_locked == "unlock":
            yield from self._run_command("$X")
            yield from self._wait_for_status()
        self._ready = True

    def _read_machine_limits(self) -> StageTask[GrblMachineLimits]:
        grbl, letters = self._grbl, self.options.axes
        grbl.info_lines.clear()
        yield from self._run_command("$I")
        if not grbl.is_fluidnc:
            yield from self._run_command("$$")
            return GrblMachineLimits(grbl.info_lines, letters)
        for query in list_config_queries(letters):
            yield from self._wait_for_response(query)
            grbl.error_message = ""  # it rejects an item of a section that config.yaml omits
        return FluidNcMachineLimits(grbl.info_lines, letters)

    def _run_homing(self) -> StageTask:
        self._prepared = self._last_pacer = None  # the zero moves
        self._is_polling_status, self._is_homing = False, True  # Grbl is silent while homing
        yield from self._run_command("$H", HOMING_TIMEOUT_NS)
        self._is_homing = False
        yield from self._wait_for_status()
        machine = self._machine
        clearance_mm = np.minimum(self.options.clearance_mm, machine.travel_mm / 2)
        self._zero_mm = machine.round_to_steps(
            self._get_position_mm() + machine.inward_signs * clearance_mm
        )
        yield from self._run_move(self._zero_mm)

    def _run_move(self, target_mm: FloatArray) -> StageTask:
        duration_s = (
            float(np.linalg.norm(target_mm - self._get_position_mm())) / self.options.jog_mm_per_s
        )
        self._grbl.send_line(
            self._now_ns, MODAL_GCODE + self._machine.format_move(target_mm, max(duration_s, 0.01))
        )
        yield from self._wait_for_arrival(target_mm)

    def _run_path(self, pacer: PathPacer, end_mm: FloatArray) -> StageTask:
        self._pacer, pacer.start_ns, grbl = pacer, self._now_ns, self._grbl
        grbl.send_line(self._now_ns, MODAL_GCODE)
        while not pacer.is_finished:
            move = pacer.format_next_move(self._now_ns)
            if not (yield from self._wait_until(partial(grbl.has_buffer_space, move), 10 * SECOND)):
                raise self._make_error("accepts no more moves; check the cable")
            grbl.send_line(self._now_ns, move)
            self._last_pacer = pacer
            while not pacer.needs_next_move(self._now_ns):
                yield
        yield from self._wait_for_arrival(end_mm)
        self._pacer = None

    def _wait_for_arrival(self, target_mm: FloatArray) -> StageTask:
        for _ in range(MAX_MISSED_REPORTS):
            yield from self._wait_for_status()
            while self._status.state != "Idle":
                yield
            error_steps = np.abs(self._get_position_mm() - target_mm) * self._machine.steps_per_mm
            if self._grbl.is_acknowledged and error_steps.max() <= 1:
                return
        raise self._make_error(
            "stopped before reaching its target; a move was lost or garbled on the way to it"
            if self._grbl.is_acknowledged
            else LOST_RESPONSE
        )

    def _start_stop_task(self) -> None:
        self._is_stopping, self._task = True, self._run_stop()
        self._pacer = self._prepared = None
        self._step_task()

    def _run_stop(self) -> StageTask:
        """Brake, then reset Grbl to clear its queue. A reset in motion would lose the position."""
        try:
            yield from self._run_brake()
            yield from self._run_reset()
            yield from self._wait_for_status()
        finally:
            self._is_stopping = self._is_homing = False

    def _run_brake(self) -> StageTask:
        self._grbl.send_feed_hold(start_ns := self._now_ns)
        if not self._is_homing:  # only a reset stops homing
            self._is_polling_status = True
            yield from self._wait_until(lambda: self._is_stationary_since(start_ns), 2 * SECOND)

    def _run_reset(self) -> StageTask:
        """Reset Grbl, twice if necessary: it ignores input for half a second after an alarm."""
        self._is_polling_status = False
        for _ in range(2):
            self._grbl.send_soft_reset(self._now_ns)
            if (yield from self._wait_until(lambda: self._grbl.banner, SECOND)):
                return
        raise self._make_error(
            f"does not answer; check that it runs at {self._grbl.link.baud} baud"
        )

    def _run_command(self, line: str, timeout_ns: int = RESPONSE_TIMEOUT_NS) -> StageTask:
        yield from self._wait_for_response(line, timeout_ns)
        if self._grbl.error_message:
            raise self._make_error(self._grbl.error_message)

    def _wait_for_response(self, line: str, timeout_ns: int = RESPONSE_TIMEOUT_NS) -> StageTask:
        self._grbl.send_line(self._now_ns, line)
        if not (yield from self._wait_until(lambda: self._grbl.is_acknowledged, timeout_ns)):
            raise self._make_error(f"did not answer {line}")

    def _wait_for_status(self) -> StageTask:
        self._is_polling_status, previous = True, self._status
        if not (yield from self._wait_until(lambda: self._status is not previous, 4 * SECOND)):
            raise self._make_error("does not report its position")

    def _is_stationary_since(self, time_ns: int) -> bool:
        return self._status.time_ns > time_ns and self._status.is_stationary

    def _get_position_mm(self) -> FloatArray:
        return self._machine.convert_report_to_mm(self._status.position)

    def _make_plan(self, path: StagePath) -> PathPacer:
        self._validate_path(path)
        machine_path = StagePath(path.times_s, path.positions_mm + self._zero_mm)
        return PathPacer(machine_path, self._machine, self.options.move_ms / 1000)

    def _validate_path(self, path: StagePath) -> None:
        if self._status.is_locked:
            raise InputError(
                "Grbl is locked by an alarm, as it is at the start when homing is on. Home the "
                "stage, or set `if_locked` to home or unlock."
            )
        self._machine.check_path(path, self._zero_mm)

    def _make_error(self, description: str) -> GrblError:
        garbled_lines = self._grbl.channel.describe_garbled_lines()
        return GrblError(f"Grbl on {self._grbl.link.name} {description}.{garbled_lines}")
