"""The commands and settings of an emulated Zaber controller."""

import re
from collections.abc import Sequence
from math import inf

import numpy as np
from pydantic import Field

from hil_drivers.core import options
from hil_drivers.core.arrays import FloatArray
from hil_drivers.devices.stage.zaber.machine import MicrostepSizes, expand_microsteps_mm
from hil_drivers.devices.stage.zaber.protocol import (
    ACCELERATION_FACTOR,
    MAX_PACKET_BYTES,
    SPEED_FACTOR,
)
from hil_simulators.emulators.zaber.motion import PvtSequence, ZaberAxis

FIRMWARE_VERSION = "7.38"
STALL_THRESHOLD_MICROSTEPS = 128  # two full steps
FLAG_PRIORITY = ("FS", "FB", "WR", "ND")
NUMBERS = r"((?:-?\d{1,12}(?:\.\d+)? )+)"
POINT_PATTERN = re.compile(rf"abs p {NUMBERS}v {NUMBERS}t (\d{{1,12}}(?:\.\d+)?)")


class CommandRejectedError(Exception):
    """Raised to reject a command. The message is the protocol's reason, such as BADDATA."""


class ZaberController:
    """A controller whose axes start in the middle of their travel. Its time is in s."""

    class Options(options.Options):
        """The axes, encoders and faults of the emulated controller."""

        axes: int = Field(3, ge=1, le=4, description="Number of axes.")
        microstep_um: MicrostepSizes = Field(
            [0.49609375], description="Distance of one microstep, for all axes or for each."
        )
        microsteps_per_count: int = Field(
            16, ge=0, le=1000, description="Resolution of each encoder; 0 for no encoder."
        )
        travel_mm: float = Field(100, ge=1, le=2000, description="Total travel of each axis.")
        speed_mm_per_s: float = Field(50, ge=0.1, le=2000, description="The setting maxspeed.")
        acceleration_mm_per_s2: float = Field(
            600, ge=1, le=100_000, description="The setting accel."
        )
        homed: bool = Field(True, description="Whether the axes start with a reference position.")
        queue_points: int = Field(64, ge=3, description="Capacity of the queue of PVT points.")
        clock_error_ppm: float = Field(
            50, ge=-5000, le=5000, description="Rate error of its clock. Positive is fast."
        )
        stall_at_s: float | None = Field(
            None, ge=0, description="Time from power-up at which axis 1 is blocked for good."
        )
        detects_stall: bool = Field(
            True, description="Whether a stall stops the motion and sets the warning flag FS."
        )

    def __init__(self, options: Options) -> None:
        self._options, self._time_s = options, 0.0
        self._microstep_mm = expand_microsteps_mm(options.microstep_um, options.axes)
        self._axes: list[ZaberAxis] = []
        for size_mm in self._microstep_mm.tolist():
            speed = round(options.speed_mm_per_s / size_mm * SPEED_FACTOR) or 1
            acceleration = (
                round(options.acceleration_mm_per_s2 / size_mm * ACCELERATION_FACTOR) or 1
            )
            limits = speed / SPEED_FACTOR, acceleration / ACCELERATION_FACTOR
            self._axes.append(ZaberAxis(round(options.travel_mm / size_mm), *limits))
            self._axes[-1].flags = set() if options.homed else {"WR"}
        self._axes[0].blocked_s = inf if options.stall_at_s is None else options.stall_at_s
        self._sequence: PvtSequence | None = None
        self._homing: set[ZaberAxis] = set()

    def get_true_positions_mm(self, time_s: float) -> FloatArray:
        """Return each carriage's position at `time_s`, from its initial one."""
        positions = [axis.get_true_position(time_s) - axis.travel // 2 for axis in self._axes]
        return np.multiply(positions, self._microstep_mm)

    def cycle_power(self, time_s: float) -> None:
        """Stop every axis at `time_s`, and discard its reference position."""
        self._sequence, self._homing = None, set()
        for axis in self._axes:
            axis.halt_at_carriage(time_s)
            axis.flags = {"WR"}

    def advance_to(self, time_s: float) -> None:
        """Make `time_s` the time of the next commands, and update the warning flags."""
        self._time_s = time_s
        if self._sequence:
            self._sequence.flag_underrun(time_s)
        for axis in self._axes:
            slip = abs(axis.get_state(time_s)[0] - axis.get_true_position(time_s))
            if self._options.detects_stall and slip > STALL_THRESHOLD_MICROSTEPS:
                self._interrupt_axes([axis])
                axis.halt_at_carriage(time_s)
                axis.flags.add("FS")
            if axis in self._homing and time_s >= axis.idle_s:
                self._homing.remove(axis)
                axis.flags.discard("WR")

    def format_status(self, axis_number: int) -> str:
        """Return the status and the most severe warning flag of `axis_number`, or of all for 0."""
        axes = self._select_axes(axis_number)
        status = "BUSY" if any(axis.idle_s > self._time_s for axis in axes) else "IDLE"
        return f"{status} {[*self._list_flags(axes), '--'][0]}"

    def execute_command(self, axis_number: int, words: list[str]) -> str:
        """Execute the command `words` on `axis_number`, or on all for 0, and return its data."""
        if not (axes := self._select_axes(axis_number)):
            raise CommandRejectedError("BADAXIS")
        match words:
            case []:
                pass
            case ["get", name]:
                return self._format_setting(name, axis_number)
            case ["warnings"] | ["warnings", "clear"]:
                flags = self._list_flags(axes)
                for axis in axes * (words[-1] == "clear"):
                    axis.flags &= {"WR"}
                return " ".join([f"{len(flags):02d}", *flags])
            case ["stop"]:
                self._interrupt_axes(axes)
            case ["home"]:
                self._move_axes(axes, [0] * len(axes))
                self._homing.update(axes)
            case ["move", "abs" | "rel" as mode, value] if re.fullmatch(r"-?\d{1,12}", value):
                starts = [round(axis.get_state(self._time_s)[0]) * (mode == "rel") for axis in axes]
                targets = [start + int(value) for start in starts]
                if not self._is_reachable(axes, targets):
                    raise CommandRejectedError("BADDATA")
                self._move_axes(axes, targets)
            case ["pvt", "1", *arguments] if axis_number == 0:
                return self._execute_pvt_command(arguments)
            case _:
                raise CommandRejectedError("BADCOMMAND")
        return "0"

    def _execute_pvt_command(self, words: list[str]) -> str:
        sequence = self._sequence
        match words:
            case ["setup", "disable"]:
                self._interrupt_axes(sequence.axes if sequence else [])
            case ["setup", "live", *numbers] if not sequence:
                by_number = {str(number): axis for number, axis in enumerate(self._axes, 1)}
                axes = [by_number.pop(number) for number in numbers if number in by_number]
                if not 0 < len(axes) == len(numbers) or "WR" in self._list_flags(axes):
                    raise CommandRejectedError("BADDATA")
                self._sequence = PvtSequence(axes)
            case ["fifo", "cork"] if sequence and not sequence.count_queued_points(self._time_s):
                sequence.is_corked = True
            case ["fifo", "uncork"] if sequence and sequence.is_corked:
                sequence.uncork(self._time_s)
            case ["point", *arguments] if sequence:
                self._queue_point(sequence, " ".join(arguments))
            case ["setup" | "fifo" | "point", *_]:
                raise CommandRejectedError("STATUSBUSY" if sequence else "BADDATA")
            case _:
                raise CommandRejectedError("BADCOMMAND")
        return "0"

    def _queue_point(self, sequence: PvtSequence, text: str) -> None:
        if not (match := POINT_PATTERN.fullmatch(text)):
            raise CommandRejectedError("BADDATA")
        positions, speeds, (duration_ms,) = (list(map(float, x.split())) for x in match.groups())
        if not len(positions) == len(speeds) == len(sequence.axes) or duration_ms < 0.1:
            raise CommandRejectedError("BADDATA")
        if (free := self._options.queue_points - sequence.count_queued_points(self._time_s)) <= 0:
            raise CommandRejectedError("AGAIN")
        if not self._is_reachable(sequence.axes, positions):
            self._interrupt_axes(sequence.axes)
            for axis in sequence.axes:
                axis.flags.add("FB")
            return
        speeds = [speed / SPEED_FACTOR for speed in speeds]
        sequence.add_point(self._time_s, positions, speeds, duration_ms / 1000)
        if free == 1:
            sequence.uncork(self._time_s)

    def _format_setting(self, name: str, axis_number: int) -> str:
        device_settings = {
            "version": FIRMWARE_VERSION,
            "system.axiscount": len(self._axes),
            "pvt.numseqs": 1,
            "comm.packet.size.max": MAX_PACKET_BYTES,
        }
        if name in device_settings:
            if axis_number:
                raise CommandRejectedError("DEVICEONLY")
            return str(device_settings[name])
        axes = self._select_axes(axis_number)
        return " ".join(str(round(self._get_axis_setting(axis, name))) for axis in axes)

    def _get_axis_setting(self, axis: ZaberAxis, name: str) -> float:
        match name:
            case "encoder.pos" if count := self._options.microsteps_per_count:
                return count * round(axis.get_true_position(self._time_s) / count)
            case "pos":
                return axis.get_state(self._time_s)[0]
            case "limit.min":
                return 0
            case "limit.max":
                return axis.travel
            case "maxspeed":
                return axis.max_speed * SPEED_FACTOR
            case "accel":
                return axis.acceleration * ACCELERATION_FACTOR
        raise CommandRejectedError("BADCOMMAND")

    def _move_axes(self, axes: list[ZaberAxis], targets: list[int]) -> None:
        self._interrupt_axes(axes)
        for axis, target in zip(axes, targets, strict=True):
            axis.flags.discard("FS")
            axis.move_to(self._time_s, target)

    def _interrupt_axes(self, axes: list[ZaberAxis]) -> None:
        """Brake `axes`. If the sequence has one of them, brake all of its axes and disable it."""
        if self._sequence and set(axes) & set(self._sequence.axes):
            axes, self._sequence = [*axes, *self._sequence.axes], None
        for axis in axes:
            self._homing.discard(axis)
            axis.apply_braking(self._time_s)

    def _select_axes(self, axis_number: int) -> list[ZaberAxis]:
        return self._axes[axis_number - 1 : axis_number] if axis_number else self._axes

    @staticmethod
    def _is_reachable(axes: list[ZaberAxis], positions: Sequence[float]) -> bool:
        pairs = zip(axes, positions, strict=True)
        return all("WR" not in axis.flags and 0 <= x <= axis.travel for axis, x in pairs)

    @staticmethod
    def _list_flags(axes: list[ZaberAxis]) -> list[str]:
        return [flag for flag in FLAG_PRIORITY if any(flag in axis.flags for axis in axes)]
