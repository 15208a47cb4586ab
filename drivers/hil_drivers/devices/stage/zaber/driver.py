"""The Zaber stage driver. Each operation is a generator that runs one step at every poll."""

import re
from dataclasses import replace
from typing import Literal

import numpy as np
from pydantic import Field, field_validator

from hil_drivers.core import options
from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.clock import MS, SECOND
from hil_drivers.core.errors import InputError
from hil_drivers.devices.stage.base import StagePath, StageReadback, check_start_distance
from hil_drivers.devices.stage.polled import PolledStage, StageTask
from hil_drivers.devices.stage.zaber import protocol, trajectory
from hil_drivers.devices.stage.zaber.machine import (
    LIMIT_SETTINGS,
    MicrostepSizes,
    ZaberMachine,
    expand_microsteps_mm,
)
from hil_drivers.devices.stage.zaber.protocol import ZaberError, ZaberReply, ZaberRequest
from hil_drivers.devices.stage.zaber.trajectory import PvtPacer, PvtPoint, PvtTrajectory
from hil_drivers.links.base import Link

READBACK_PERIOD_NS, REPLY_TIMEOUT_NS, HOMING_TIMEOUT_NS = 20 * MS, SECOND, 300 * SECOND
MAX_MISSED_READBACKS = 40  # fewer than would reuse a message ID
MIN_BAUD, MIN_FIRMWARE = 57_600, (7, 33)
ARRIVAL_TOLERANCE_MM = 0.1  # between the encoder and the position at which a motion ends
INTERRUPTION_FLAGS = {*protocol.STALL_FLAGS, "FB", "ND"}
CONNECTION_HINT = "check the `address`, the `baud` and its power"


class ZaberStage(PolledStage[PvtTrajectory]):
    """A driver for the axes of one Zaber controller on `link`. Its readbacks are the encoder's.

    It never writes a setting. If a motor stalls on a path, the readbacks continue until the path's
    time is over, and only then does `poll` raise. After a `ZaberError`, keep polling to complete
    the stop.
    """

    class Options(options.Options):
        """The controller and axes in use, their scale, and how the stage is homed and moved."""

        address: int = Field(1, ge=1, le=99, description="The controller's device address.")
        axes: str = Field("1", description="Numbers of its axes in the path's order, such as 12.")
        microstep_um: MicrostepSizes | None = Field(
            None,
            description="Distance of one microstep, from the stage's data sheet: one value, or a "
            "list with one for each axis. Required with a port.",
        )
        if_locked: Literal["wait", "home"] = Field(
            "wait", description="Action if an axis has no reference position, as after power-up."
        )
        jog_mm_per_s: float = Field(10, ge=0.1, description="Top speed of point-to-point moves.")

        @field_validator("axes", mode="before")
        @classmethod
        def _validate_axes(cls, axes: object) -> str:
            text = str(axes)
            if not re.fullmatch("[1-9]{1,3}", text) or len(set(text)) < len(text):
                raise ValueError(f"give one to three different digits, such as 12; got {axes!r}")
            return text

    def __init__(self, link: Link, options: Options) -> None:
        super().__init__(link, self._run_handshake(), READBACK_PERIOD_NS)
        self.options, self.axis_count = options, len(options.axes)
        self._zaber = protocol.ZaberProtocol(link, options.address)
        self._axes = [int(digit) for digit in options.axes]
        self._queries: list[ZaberRequest] = []  # of the position, awaiting their replies
        self._readback = StageReadback(-(2**63), np.zeros(self.axis_count), moving=True)
        self._pacer: PvtPacer | None = None
        self._identity: dict[str, str] = {}
        self._flags: set[str] = set()  # of the axes in use, when they last came to rest
        self._slip_mm = 0.0  # between the encoder and the controller's own position, likewise
        self._is_armed = False

    @property
    def device_info(self) -> dict[str, str]:
        return self._identity | {"warnings": protocol.describe_flags(self._flags) or "none"}

    @property
    def round_trips_ns(self) -> list[int]:
        return list(self._zaber.round_trips_ns)

    def start_homing(self, now_ns: int) -> None:
        self._start_task(now_ns, self._run_homing())

    def move_to(self, now_ns: int, position_mm: FloatArray) -> None:
        target = StagePath(np.zeros(1), np.array([position_mm], float))
        self._check_reference()
        self._machine.limits.check_path(target)
        self._start_task(now_ns, self._run_move(target.positions_mm[0]))

    def play_path(self, now_ns: int, path: StagePath) -> None:
        planned = self._take_plan(path)
        check_start_distance(path, self._readback.position_mm)
        self._start_task(now_ns, self._run_path(planned))

    def poll(self, now_ns: int) -> list[StageReadback]:
        self._now_ns = now_ns
        self._zaber.read_replies(now_ns)
        try:
            readbacks = self._take_readbacks()
            if self._identity and self._scheduler.claim_due_request(now_ns):
                self._request_position()  # first, so that no point is ahead of it on the wire
            self._step_task()
        except ZaberError:
            if not self._is_stopping:
                self._start_stop_task()
            raise
        return readbacks if self._ready else []

    def _request_position(self) -> None:
        if len(self._queries) >= MAX_MISSED_READBACKS:
            self._queries.clear()
            raise self._make_error("has stopped answering; check its cable and its power")
        self._queries.append(self._zaber.send_request(self._now_ns, "get encoder.pos"))

    def _take_readbacks(self) -> list[StageReadback]:
        replies = [query.reply for query in self._queries if query.reply]
        while any(query.reply for query in self._queries):
            del self._queries[0]
        readbacks = []
        for reply in replies:
            position_mm = self._machine.convert_to_mm(self._parse_axis_values(reply, "encoder.pos"))
            self._readback = StageReadback(reply.time_ns, position_mm, reply.is_busy)
            readbacks.append(replace(self._readback, moving=reply.is_busy or bool(self._task)))
            if self._pacer:
                self._pacer.observe_position(reply.time_ns, position_mm)
        return readbacks

    def _run_handshake(self) -> StageTask:
        if self._link.baud < MIN_BAUD:
            raise InputError(f"A Zaber needs a `baud` from {MIN_BAUD}, got {self._link.baud}.")
        microstep_mm = expand_microsteps_mm(self.options.microstep_um, self.axis_count)
        version = (yield from self._run_command("get version")).data
        sequences = yield from self._wait_for_reply("get pvt.numseqs")
        is_recent = tuple(map(int, re.findall(r"\d+", version))) >= MIN_FIRMWARE
        if not (is_recent and sequences.is_accepted and sequences.data != "0"):
            raise self._make_error(f"has firmware {version}, and needs 7.33 or later with PVT")
        settings = {}
        for name in (*LIMIT_SETTINGS, "encoder.pos"):
            reply = yield from self._wait_for_reply(f"get {name}")
            settings[name] = self._parse_axis_values(reply, name)
        self._machine = ZaberMachine(settings, microstep_mm)
        self._identity = {"firmware": f"Zaber {version}", **self._machine.describe_limits()}
        yield from self._run_stop()
        self._machine.zero_mm = self._readback.position_mm
        self._readback = replace(self._readback, position_mm=np.zeros(self.axis_count))
        if "WR" in self._flags and self.options.if_locked == "home":
            yield from self._run_homing()
        self._ready = True

    def _run_homing(self) -> StageTask:
        self._prepared, self._is_armed = None, False
        yield from self._run_command("pvt 1 setup disable")
        for axis in self._axes:
            yield from self._run_command("warnings clear", axis)
            yield from self._run_command("home", axis)
        yield from self._wait_until_idle()
        self._raise_faults()
        self._machine.centre_zero()
        yield from self._wait_until_idle()  # for a readback from the new zero
        yield from self._run_move(np.zeros(self.axis_count))

    def _run_move(self, target_mm: FloatArray) -> StageTask:
        yield from self._arm_sequence()
        limits, start = self._machine.limits, PvtPoint.create_at_rest(self._readback.position_mm)
        speed = np.minimum(limits.speed_mm_per_s, self.options.jog_mm_per_s)
        duration_s = trajectory.find_ramp_duration_s(
            start, target_mm, replace(limits, speed_mm_per_s=speed)
        )
        yield from self._queue_point(PvtPoint.create_at_rest(target_mm), duration_s)
        yield from self._wait_until_idle()
        self._check_arrival(target_mm)

    def _run_path(self, planned: PvtTrajectory) -> StageTask:
        """Stream `planned`. If the queue runs empty, stop and rejoin the path further on."""
        start_ns = self._now_ns
        while not (yield from self._stream_points(planned, start_ns)):
            yield from self._halt_axes()
            if self._get_faults() or self._slip_mm > ARRIVAL_TOLERANCE_MM:
                break
        else:
            yield from self._wait_until_idle()
        if self._flags & protocol.STALL_FLAGS or self._slip_mm > ARRIVAL_TOLERANCE_MM:
            end_ns = start_ns + round(planned.times_s[-1] * SECOND)
            yield from self._wait_until(lambda: False, end_ns - self._now_ns)
        self._check_arrival(planned.get_points(-1).position_mm)

    def _stream_points(self, planned: PvtTrajectory, start_ns: int) -> StageTask[bool]:
        """Queue the points of `planned` that are still ahead, and return whether all were."""
        yield from self._arm_sequence()
        position_mm = self._readback.position_mm
        typical_point = self._machine.format_point(PvtPoint.create_at_rest(position_mm), 0.1)
        arrival_ns = self._zaber.predict_arrival_ns(self._now_ns, typical_point)
        self._pacer = pacer = PvtPacer(planned, start_ns, arrival_ns, position_mm)
        while (yield from self._queue_point(*pacer.take_next_point())):
            if pacer.is_finished:
                return True
            while pacer.get_queued_s(self._now_ns) > trajectory.LOOKAHEAD_S:
                yield
            if pacer.get_queued_s(self._now_ns) < trajectory.MIN_QUEUED_S:
                break
        return False

    def _queue_point(self, point: PvtPoint, duration_s: float) -> StageTask[bool]:
        """Queue `point`, and return whether the sequence is still intact.

        One point is sent at a time, since a full queue rejects a point but may accept the next.
        """
        command = self._machine.format_point(point, duration_s)
        while (reply := (yield from self._wait_for_reply(command))).data == "AGAIN":
            yield
        if not reply.is_accepted:
            yield from self._halt_axes()
            if not self._get_faults() and "ND" not in self._flags:
                raise self._make_error(f"rejected {command!r} with {reply.data}")
        return reply.is_accepted and reply.flag not in INTERRUPTION_FLAGS

    def _arm_sequence(self) -> StageTask:
        """Clear the warnings and set up a live PVT sequence, unless one is set up."""
        if not self._is_armed:
            for axis in self._axes:
                yield from self._run_command("warnings clear", axis)
            yield from self._run_command("pvt 1 setup disable")
            yield from self._run_command(f"pvt 1 setup live {' '.join(self.options.axes)}")
            self._is_armed = True

    def _start_stop_task(self) -> None:
        self._task, self._prepared = self._run_stop(), None
        self._step_task()

    def _run_stop(self) -> StageTask:
        """Stop, and then prepare the sequence if possible, so that a path can start at once."""
        self._is_stopping = True
        try:
            yield from self._halt_axes()
            if not self._get_faults():
                yield from self._arm_sequence()
        finally:
            self._is_stopping = False

    def _halt_axes(self) -> StageTask:
        self._is_armed = False
        yield from self._run_command("stop")
        yield from self._wait_until_idle()

    def _wait_until_idle(self) -> StageTask:
        """Wait for a new readback that shows no motion, and then read the warnings and slip."""
        start_ns, self._pacer = self._now_ns, None
        while self._readback.moving or self._readback.time_ns <= start_ns:
            yield
        flags: set[str] = set()
        for axis in self._axes:
            flags.update((yield from self._run_command("warnings", axis)).data.split()[1:])
        microsteps = self._parse_axis_values((yield from self._run_command("get pos")), "pos")
        self._flags, self._slip_mm = (
            flags,
            self._measure_distance_mm(self._machine.convert_to_mm(microsteps)),
        )

    def _run_command(self, command: str, axis: int = 0) -> StageTask[ZaberReply]:
        reply = yield from self._wait_for_reply(command, axis)
        if not reply.is_accepted:
            cause = protocol.describe_flags({reply.flag} - {"--"})
            raise self._make_error(f"rejected {command!r} with {reply.data}{cause and '; '}{cause}")
        return reply

    def _wait_for_reply(self, command: str, axis: int = 0) -> StageTask[ZaberReply]:
        request = self._zaber.send_request(self._now_ns, command, axis)
        yield from self._wait_until(lambda: request.reply, REPLY_TIMEOUT_NS)
        if request.reply is None:
            hint = "it or its reply was lost or garbled" if self._identity else CONNECTION_HINT
            raise self._make_error(f"did not answer {command!r}; {hint}")
        return request.reply

    def _parse_axis_values(self, reply: ZaberReply, name: str) -> FloatArray:
        words = dict(enumerate(reply.data.split() if reply.is_accepted else [], 1))
        for axis in self._axes:
            if not re.fullmatch(r"-?\d+(\.\d+)?", words.get(axis, "")):
                missing = "an encoder" if name == "encoder.pos" else "a stage"
                raise self._make_error(f"gives no {name} for axis {axis}, which needs {missing}")
        return np.array([float(words[axis]) for axis in self._axes])

    def _get_faults(self) -> set[str]:
        return {flag for flag in self._flags if flag[0] == "F" or flag in ("WR", "NC")}

    def _raise_faults(self) -> None:
        if faults := self._get_faults():
            raise self._make_error(f"reports {protocol.describe_flags(faults)}")

    def _check_arrival(self, target_mm: FloatArray) -> None:
        self._raise_faults()
        if (distance_mm := self._measure_distance_mm(target_mm)) > ARRIVAL_TOLERANCE_MM:
            raise self._make_error(
                f"ended {distance_mm:.2f} mm from its target by its encoder; its motor stalled"
            )

    def _measure_distance_mm(self, position_mm: FloatArray) -> float:
        return float(np.abs(position_mm - self._readback.position_mm).max())

    def _check_reference(self) -> None:
        if "WR" in self._flags:
            raise InputError(
                "The Zaber has no reference position, as after power-up. Home the stage, or set "
                "`if_locked` to home."
            )
        if self._slip_mm > ARRIVAL_TOLERANCE_MM:  # a segment would start with a jump
            raise InputError(
                f"The Zaber's encoder is {self._slip_mm:.2f} mm from its motor's position, as "
                "after a stall. Remove any obstruction, and home the stage."
            )

    def _make_plan(self, path: StagePath) -> PvtTrajectory:
        self._check_reference()
        return PvtTrajectory(path, self._machine.limits)

    def _make_error(self, description: str) -> ZaberError:
        garbled_lines = self._zaber.channel.describe_garbled_lines()
        return ZaberError(f"The Zaber on {self._link.name} {description}.{garbled_lines}")
