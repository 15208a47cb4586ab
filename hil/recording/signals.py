"""Named time series that a plug-in logs during a run."""

import math
import re
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hil.errors import InputError
from hil.recording.record import Record
from hil_controllers.estimation.interface import ACTIVE_PLANE
from hil_drivers.core.arrays import AnyArray, FloatArray, IntArray

GROUP_NAME = "signals"  # in a record, and in run.h5
NAME_PATTERN = re.compile(r"\w[\w.-]{0,63}")
MAX_SIGNAL_COUNT, MAX_COMPONENT_COUNT = 32, 16

_ACTIVE_LOG: ContextVar[SignalLog | None] = ContextVar("signal_log", default=None)


class Signal(NamedTuple):
    """The samples of a logged signal in time order: `values` is (n,), or (n, k) for a vector."""

    time_ns: IntArray
    values: FloatArray


def log_signal(name: str, value: ArrayLike, time_ns: int | None = None) -> None:
    """Add `value`, a number or a vector, to the signal `name` of the run that calls the plug-in.

    `time_ns` is the sample's time, by default the run's current time. Outside a run the call has
    no effect. Raises `InputError` if `name` is invalid or the shape of `value` changes.
    """
    if signal_log := _ACTIVE_LOG.get():
        plane = ACTIVE_PLANE.get()
        signal_log.append_sample(name if plane is None else f"{name}.slice{plane}", value, time_ns)


def read_signals(record: Record) -> dict[str, Signal]:
    """Return the signals in `record`, sorted by name."""
    groups = sorted(record.groups.get(GROUP_NAME, {}).items())
    return {name: Signal(group["time_ns"], group["values"]) for name, group in groups}


class SignalLog:
    """Collects the signals of one run. `get_time_ns` returns that run's current time."""

    def __init__(self, get_time_ns: Callable[[], int]) -> None:
        self._get_time_ns = get_time_ns
        # By name: the shape of a value, and rows that hold a time and a value.
        self._buffers: dict[str, tuple[tuple[int, ...], array[float]]] = {}

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Direct the calls of `log_signal` within this context to this log."""
        with _ACTIVE_LOG.set(self):
            yield

    def append_sample(self, name: str, value: ArrayLike, time_ns: int | None) -> None:
        """Validate and store a sample. The parameters are those of `log_signal`."""
        try:
            values = np.asarray(value).astype(float, casting="same_kind")
        except TypeError, ValueError:
            raise InputError(
                f"log_signal: `value` of {name!r:.70} must be a real number or a vector of them, "
                f"got {value!r:.60}."
            ) from None
        time_ns = self._get_time_ns() if time_ns is None else time_ns
        if not math.isfinite(time_ns):
            raise InputError(f"log_signal: `time_ns` of {name!r} must be finite, got {time_ns}.")
        shape, buffer = self._buffers.get(name) or self._create_buffer(name, values.shape)
        if values.shape != shape:
            raise InputError(
                f"log_signal: `value` of {name!r} had the shape {shape}, and now {values.shape}."
            )
        buffer.fromlist([time_ns, *values.ravel().tolist()])  # one call, as threads share the log

    def create_record_groups(self) -> dict[str, dict[str, dict[str, AnyArray]]]:
        """Return the samples as a group of the record, or no group if nothing was logged."""
        signals = {}
        for name, (shape, buffer) in list(self._buffers.items()):
            rows = np.array(buffer[:]).reshape(-1, 1 + math.prod(shape))
            rows = rows[np.argsort(rows[:, 0], kind="stable")]
            time_ns, values = rows[:, 0].astype(np.int64), rows[:, 1:].reshape(-1, *shape)
            signals[name] = {"time_ns": time_ns, "values": values}
        return {GROUP_NAME: signals} if signals else {}

    def _create_buffer(
        self, name: str, shape: tuple[int, ...]
    ) -> tuple[tuple[int, ...], array[float]]:
        if not (isinstance(name, str) and NAME_PATTERN.fullmatch(name)):
            raise InputError(
                "log_signal: `name` must be 1 to 64 letters, digits or underscores, with any . or "
                f"- after the first, such as speed_mm_per_s; got {name!r:.70}."
            )
        if len(shape) > 1 or not 1 <= math.prod(shape) <= MAX_COMPONENT_COUNT:
            raise InputError(
                f"log_signal: `value` of {name!r} must be a number or a vector of 1 to "
                f"{MAX_COMPONENT_COUNT} numbers, got the shape {shape}."
            )
        if len(self._buffers) >= MAX_SIGNAL_COUNT:
            raise InputError(
                f"log_signal: a run can have {MAX_SIGNAL_COUNT} signals, and {name!r} is one more."
            )
        return self._buffers.setdefault(name, (shape, array("d")))
