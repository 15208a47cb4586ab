"""Estimate when live frames were acquired, from their timestamps and arrival times."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from hil_drivers.core import options
from hil_drivers.core.arrays import IntArray
from hil_drivers.core.clock import MS, SECOND, ms_to_ns
from hil_drivers.core.errors import InputError
from hil_drivers.devices.openigtlink.connections import ImageArrival
from hil_drivers.devices.openigtlink.messages import ProtocolError

CLOCK_TOLERANCE_NS = 2 * MS
MAX_INITIAL_AGE_NS = 5 * SECOND  # an older initial timestamp means that the clocks disagree
MAX_CLOCK_DRIFT = 2e-4  # between the sender's clock and this computer's
MIN_PERIOD_NS = MS
PERIOD_TOLERANCE = 0.2
VALID_INTERVAL_PERIODS = 0.25, 1.5  # range of the time between frames, in frame periods


class FrameTiming:
    """Estimates when live frames were acquired, from their timestamps or arrival times.

    When uncertain, it errs early, never late. The frame period is measured on `initial_arrivals`,
    which cycle through `plane_count` planes.
    """

    class Options(options.Options):
        """What is known about the timing of the image stream."""

        period_ms: float | None = Field(
            None,
            ge=1,
            le=5000,
            description="Time from one frame to the next, of any plane; by default it is "
            "measured on the first frames.",
        )
        acquisition_ms: float | None = Field(
            None, gt=0, description="Time to acquire a frame; if unknown, the whole frame period."
        )
        transport_ms: float | None = Field(
            None,
            ge=0,
            le=5000,
            description="The longest time from an acquisition's end to its arrival, with "
            "reconstruction; if unknown, a frame period.",
        )
        stamps: Literal["relative", "ignored", "centre", "end"] = Field(
            "relative",
            description="The use of the sender's timestamps. relative takes only their intervals, "
            "to time frames that come in bursts. centre and end say which instant of the "
            "acquisition they mark, and need a clock that agrees with this computer's.",
        )

        @model_validator(mode="after")
        def _check_transport_source(self) -> Self:
            if self.stamps in ("centre", "end") and self.transport_ms is not None:
                raise options.make_key_error(
                    "transport_ms", "is measured by the stamps; leave it out"
                )
            return self

    def __init__(
        self, options: Options, initial_arrivals: Sequence[ImageArrival], plane_count: int = 1
    ) -> None:
        self.options, self._plane_count = options, plane_count
        self._is_synchronised = options.stamps in ("centre", "end")
        arrivals_ns = np.array([arrival.time_ns for arrival in initial_arrivals])
        timestamps_ns = np.array([arrival.timestamp_ns or 0 for arrival in initial_arrivals])
        if self._is_synchronised:
            _check_timestamps(arrivals_ns, timestamps_ns)
        self._uses_timestamps = self._is_synchronised or (
            options.stamps == "relative" and self._are_clock_readings(timestamps_ns, arrivals_ns)
        )
        # The smallest difference from a timestamp to its arrival: that of a frame never queued.
        self._offset_ns = int((arrivals_ns - timestamps_ns).min())
        self.period_ns = self._resolve_period_ns(
            timestamps_ns if self._uses_timestamps else arrivals_ns
        )
        self.acquisition_ns = ms_to_ns(options.acquisition_ms or 0) or self.period_ns
        if self.acquisition_ns > (1 + PERIOD_TOLERANCE) * self.period_ns:
            raise InputError(
                f"scanner.acquisition_ms of {options.acquisition_ms} is longer than the frame "
                "period of "
                f"{self.period_ns / MS:.1f} ms; lower it."
            )
        configured_ms = options.transport_ms
        self._transport_ns = self.period_ns if configured_ms is None else ms_to_ns(configured_ms)
        self._last_ns: int | None = None  # the previous frame's timestamp, or else its arrival
        self._last_end_ns: int | None = None

    def estimate_end_ns(self, arrival: ImageArrival) -> int:
        """Return when the acquisition of `arrival` ended, which is after the previous one's end.

        Call it with the frames in order. It raises `ProtocolError` if the time cannot be trusted.
        """
        time_ns = arrival.timestamp_ns if self._uses_timestamps else arrival.time_ns
        if time_ns is None:
            raise ProtocolError("it has no time stamp")
        estimate = (
            self._estimate_from_timestamp if self._is_synchronised else self._estimate_from_delay
        )
        end_ns = estimate(time_ns, arrival.time_ns)
        if self._last_end_ns is not None and end_ns <= self._last_end_ns:
            raise ProtocolError("its time does not follow the last frame's")
        self._last_end_ns = end_ns
        return end_ns

    def describe_timing(self) -> str:
        """Return a note for the report on which times were measured, stated or assumed."""

        def describe_source(configured_ms: float | None, fallback: str = "assumed") -> str:
            return fallback if configured_ms is None else "stated"

        configured = self.options
        basis = (
            f"the sender's time stamp, taken as the acquisition's {configured.stamps} on a clock "
            "that is said to agree with this computer's"
            if self._is_synchronised
            else "its arrival, less "
            + "the time for which its time stamp shows that it was queued, " * self._uses_timestamps
            + f"half the acquisition and {self._transport_ns / MS:.1f} ms of "
            f"transport ({describe_source(configured.transport_ms)}). A longer steady delay "
            "cannot be seen"
        )
        return (
            f"The frame period is {self.period_ns / MS:.1f} ms "
            f"({describe_source(configured.period_ms, 'measured')}), and an acquisition takes "
            f"{self.acquisition_ns / MS:.1f} ms ({describe_source(configured.acquisition_ms)}). "
            f"A frame's latency counts from {basis}."
        )

    def _measure_period_ns(self, times_ns: IntArray) -> float:
        """Return the median time of a cycle of the planes at `times_ns`, divided by their count."""
        count = self._plane_count
        return float(np.median(times_ns[count:] - times_ns[:-count])) / count

    def _are_clock_readings(self, timestamps_ns: IntArray, arrivals_ns: IntArray) -> bool:
        """Return whether `timestamps_ns` advance in real time, as far as `arrivals_ns` can show."""
        if np.diff(timestamps_ns).min() < MIN_PERIOD_NS / 2:
            return False
        ratio = self._measure_period_ns(arrivals_ns) / self._measure_period_ns(timestamps_ns)
        return abs(ratio - 1) <= PERIOD_TOLERANCE or _has_bursts(arrivals_ns, np.min)

    def _resolve_period_ns(self, times_ns: IntArray) -> int:
        if _has_bursts(times_ns, np.median):
            raise InputError(
                "The first frames came in bursts, and no time stamps show when each was acquired. "
                "Send each as it is acquired or with its own timestamp, and omit scanner.stamps."
            )
        measured_ms = self._measure_period_ns(times_ns) / MS
        period_ms = self.options.period_ms or measured_ms
        if abs(measured_ms - period_ms) > PERIOD_TOLERANCE * period_ms:
            raise InputError(
                f"The first frames came {measured_ms:.1f} ms apart. Send each as it is acquired, "
                "with its own timestamp, and set scanner.period_ms to match or omit it."
            )
        return ms_to_ns(period_ms)

    def _estimate_from_timestamp(self, timestamp_ns: int, arrival_ns: int) -> int:
        end_ns = timestamp_ns + (self.options.stamps == "centre") * (self.acquisition_ns // 2)
        if end_ns > arrival_ns + CLOCK_TOLERANCE_NS:
            raise ProtocolError(
                "by its time stamp it arrived before its acquisition ended; check the clocks, "
                "scanner.stamps and scanner.acquisition_ms"
            )
        end_ns = min(end_ns, arrival_ns)
        if (
            self._last_ns is not None
            and end_ns - self._last_ns < VALID_INTERVAL_PERIODS[0] * self.period_ns
        ):
            raise ProtocolError("its time stamp does not follow the last one's")
        self._last_ns = end_ns
        return end_ns

    def _estimate_from_delay(self, time_ns: int, arrival_ns: int) -> int:
        """Estimate the end from when the frame would have arrived had it not been queued or late.

        `time_ns` is its timestamp or, if there are none, `arrival_ns`. A frame after a gap in those
        times, or in the burst that follows one, has an unknown delay and is refused.
        """
        interval_ns = self.period_ns if self._last_ns is None else time_ns - self._last_ns
        self._last_ns, offset_ns = time_ns, arrival_ns - time_ns
        if interval_ns >= 0 and self._uses_timestamps:  # otherwise the sender's clock was set back
            offset_ns = min(offset_ns, self._offset_ns + int(MAX_CLOCK_DRIFT * interval_ns))
        self._offset_ns = offset_ns
        low, high = VALID_INTERVAL_PERIODS
        if not low <= interval_ns / self.period_ns <= high:
            raise ProtocolError("it came after a gap or in a burst, so its age is unknown")
        lateness_ns = max(interval_ns - self.period_ns, 0)
        return time_ns + offset_ns - lateness_ns - self._transport_ns


def _check_timestamps(arrivals_ns: IntArray, timestamps_ns: IntArray) -> None:
    """Raise `InputError` unless `timestamps_ns` are on the same clock as `arrivals_ns`."""
    if np.ptp(timestamps_ns) < MIN_PERIOD_NS:
        raise InputError(
            "scanner.stamps: the sender does not stamp its images with their times, and 3D Slicer "
            "never does. Leave scanner.stamps out, and set scanner.transport_ms."
        )
    if abs(arrivals_ns - timestamps_ns).max() > MAX_INITIAL_AGE_NS:
        raise InputError(
            "scanner.stamps: the sender's clock does not agree with this computer's. "
            "Synchronise them, or leave scanner.stamps out."
        )


def _has_bursts(times_ns: IntArray, statistic: Callable[[IntArray], Any]) -> bool:
    """Return whether the `statistic` of the intervals of `times_ns` is far below their mean."""
    intervals_ns = np.diff(times_ns)
    threshold_ns = max(VALID_INTERVAL_PERIODS[0] * intervals_ns.mean(), MIN_PERIOD_NS / 2)
    return bool(statistic(intervals_ns) < threshold_ns)
