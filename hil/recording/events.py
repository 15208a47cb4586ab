"""The events that a closed loop publishes. Each has its `time_ns` on the run's clock."""

from collections import defaultdict
from collections.abc import Callable
from enum import StrEnum, auto
from typing import Any, NamedTuple, get_args

from hil.errors import InputError
from hil.recording.record import FrameRecord
from hil_controllers.beam_hold import BeamHoldReason
from hil_controllers.estimation.interface import Estimate, Prescription
from hil_drivers.core.arrays import FloatArray
from hil_drivers.devices.scanner import Frame
from hil_drivers.geometry.volume import Volume


class LoopPhase(StrEnum):
    """The phases of a run, in order. The beam can be on only in `TREATMENT`."""

    LEARNING = auto()
    TREATMENT = auto()
    FINISHED = auto()


class PhaseChanged(NamedTuple):
    """The run has entered `phase`."""

    time_ns: int
    phase: LoopPhase


class FrameAcquired(NamedTuple):
    """An acquisition has ended. The loop goes on to fill in its `frame_record`."""

    time_ns: int
    frame_record: FrameRecord


class FrameReceived(NamedTuple):
    """`frame` has arrived at the processor."""

    time_ns: int
    frame: Frame


class FrameProcessed(NamedTuple):
    """The `estimate` of `frame` is ready. The predictor is given it only if it `is_valid`."""

    time_ns: int
    frame: Frame
    estimate: Estimate
    is_valid: bool


class ModelLearned(NamedTuple):
    """The estimator has built a motion model, in `compute_ms` of real time."""

    time_ns: int
    compute_ms: float


class TreatmentPlanned(NamedTuple):
    """The target has been delineated as `prescription`, and the controller has chosen `home_mm`."""

    time_ns: int
    prescription: Prescription
    home_mm: FloatArray


class CommandSent(NamedTuple):
    """The device's driver was sent `command`, which it numbered `sequence`."""

    time_ns: int
    command: Any  # a HifuCommand or an MlcCommand
    sequence: int
    hold_reason: BeamHoldReason  # why the beam is commanded off, or NONE
    frame_record: FrameRecord | None  # the frame that this is the first command of; None on a tick
    compute_ns: int  # real time


class ReadbackReceived(NamedTuple):
    """The device has reported `readback`, which has its own, earlier `time_ns`."""

    time_ns: int
    readback: Any  # a HifuReadback or an MlcReadback


class VolumeForecast(NamedTuple):
    """The target is forecast to be `volume` at `forecast_ns`. It needs `forecast.horizon_ms`."""

    time_ns: int
    forecast_ns: int
    volume: Volume


LoopEvent = (
    PhaseChanged
    | FrameAcquired
    | FrameReceived
    | FrameProcessed
    | ModelLearned
    | TreatmentPlanned
    | CommandSent
    | ReadbackReceived
    | VolumeForecast
)


class EventBus:
    """Passes each event to the callbacks for its type: hil's own, and then users' in order."""

    def __init__(self) -> None:
        self._callbacks: dict[type, list[Callable[[Any], object]]] = defaultdict(list)

    def add_subscriber(
        self, callback: Callable[[Any], object], *event_types: type, is_users: bool = False
    ) -> None:
        """Have `callback` called with each event of `event_types`, or with none given, of all.

        If it `is_users`, it is called after the others, so that it cannot delay or prevent them.
        """
        for event_type in event_types or get_args(LoopEvent):
            if event_type not in get_args(LoopEvent):
                names = ", ".join(f"hil.{cls.__name__}" for cls in get_args(LoopEvent))
                raise InputError(f"{event_type!r} is not an event type; choose from {names}.")
            callbacks = self._callbacks[event_type]
            callbacks.insert(len(callbacks) if is_users else 0, callback)

    def publish_event(self, event: LoopEvent) -> None:
        """Call the subscribers to the type of `event`."""
        for callback in self._callbacks[type(event)]:
            callback(event)
