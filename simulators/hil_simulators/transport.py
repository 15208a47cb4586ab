"""The simulated path from the scanner to the processor: its stages, its loss and its faults."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import Field, field_validator

from hil_drivers.core.clock import ms_to_ns
from hil_drivers.core.options import Options
from hil_drivers.devices.scanner import Frame
from hil_simulators.delays import Delay, DelaySeries, ReplacingOptions, UniformDelay
from hil_simulators.faults import Fault, FrameFault, LateFrames
from hil_simulators.noise import create_rng

MAX_STAGES = 12
MAX_NAME_LENGTH = 40
LEARNING_QUANTILE = 0.99  # of each stage's delay, for which learning waits for its last frame


class TransportStageOptions(Options):
    """One stage of the transport, such as the reconstruction or the network."""

    name: str = Field(description="The stage's name in reports and in dotted keys.")
    delay: Delay = Field(description="The time that a frame takes, without any waiting.")
    serial: bool = Field(
        False, description="Whether it serves one frame at a time, in the order of arrival."
    )

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str) -> str:
        if not (name[:1].isalnum() and len(name) <= MAX_NAME_LENGTH) or not all(
            character.isalnum() or character in " -_" for character in name
        ):
            raise ValueError(
                f"{name!r:.60} is not allowed; use up to {MAX_NAME_LENGTH} letters, digits, "
                "spaces, - and _, starting with a letter or a digit"
            )
        return name


class ScannerClock(Options):
    """The error of the clock with which the scanner stamps its frames."""

    offset_ms: float = Field(
        0,
        ge=-5000,
        le=5000,
        description="How far the scanner's clock is ahead of the controller's at time 0.",
    )
    drift_ppm: float = Field(
        0, ge=-10_000, le=10_000, description="How much faster the scanner's clock runs."
    )

    def convert_to_scanner_ns(self, time_ns: int) -> int:
        """Return the scanner's timestamp for the run's time `time_ns`."""
        return time_ns + ms_to_ns(self.offset_ms) + round(time_ns * self.drift_ppm * 1e-6)

    def convert_to_run_ns(self, timestamp_ns: int) -> int:
        """Return the run's time, to within 1 ns, for the scanner's `timestamp_ns`."""
        return round((timestamp_ns - ms_to_ns(self.offset_ms)) / (1 + self.drift_ppm * 1e-6))


class TransportOptions(ReplacingOptions):
    """The `transport` section: the delays and the loss from the scanner to the processor."""

    REPLACING_KEY, REPLACED_KEYS = "stages", ("delay_ms", "jitter_ms")

    delay_ms: float = Field(
        10, ge=0, le=5000, description="Minimum delay from the scanner to the processor."
    )
    jitter_ms: float = Field(
        1.5, ge=0, le=5000, description="Maximum additional delay, which is uniformly distributed."
    )
    stages: tuple[TransportStageOptions, ...] | None = Field(
        None,
        description="[Named stages](latency.md#transport-stages), each with a `name`, a `delay` "
        "and optionally `serial`. They replace `delay_ms` and `jitter_ms`.",
    )
    loss: float = Field(0, ge=0, le=1, description="Fraction of frames that are lost.")
    scanner_clock: ScannerClock = Field(default_factory=ScannerClock)

    @field_validator("stages", mode="before")
    @classmethod
    def _validate_stage_count(cls, stages: object) -> object:
        if isinstance(stages, list | tuple) and not 1 <= len(stages) <= MAX_STAGES:
            raise ValueError(f"give 1 to {MAX_STAGES} stages, got {len(stages)}")
        return stages

    @field_validator("stages")
    @classmethod
    def _validate_unique_names(cls, stages: Any) -> Any:
        names = [stage.name for stage in stages or ()]
        if len(set(names)) < len(names):
            raise ValueError(f"the name {max(names, key=names.count)} is given twice; rename one")
        return stages

    def compute_learning_wait_ms(self) -> float:
        """Return how long after the end of its acquisition the last learning frame is awaited."""
        if self.stages is None:
            return self.delay_ms + self.jitter_ms
        return sum(stage.delay.compute_quantile_ms(LEARNING_QUANTILE) for stage in self.stages)


class TransportStage:
    """Delays each frame by its value in `series`. If it `is_serial`, frames queue for it."""

    def __init__(self, series: DelaySeries, is_serial: bool = False) -> None:
        self._series, self._is_serial, self._idle_ns = series, is_serial, 0
        self._log = array("q")  # triples of frame index, waiting time and service time

    def admit_frame(self, now_ns: int, frame_index: int) -> int:
        """Return the time at which the frame with `frame_index`, entering at `now_ns`, leaves.

        Frames must be admitted in the order of their `now_ns`.
        """
        wait_ns = max(self._idle_ns - now_ns, 0) if self._is_serial else 0
        service_ns = self._series.get_delay_ns(frame_index)
        self._log.extend((frame_index, wait_ns, service_ns))
        self._idle_ns = now_ns + wait_ns + service_ns
        return self._idle_ns

    def create_record_group(self) -> dict[str, Any]:
        """Return the index, the waiting time and the service time of each admitted frame."""
        frame, wait_ns, service_ns = np.array(self._log).reshape(-1, 3).T
        return {"frame": frame, "wait_ns": wait_ns, "service_ns": service_ns}


class FrameTransport:
    """Delays, loses and stamps frames as `options` state, and applies the frame `faults`.

    `seed` seeds its noise. A replayed table starts at the frame with `first_index`.
    """

    def __init__(
        self,
        options: TransportOptions,
        seed: int,
        faults: Sequence[Fault] = (),
        first_index: int = 0,
    ) -> None:
        self.options = options
        jitter = UniformDelay(min_ms=options.delay_ms, max_ms=options.delay_ms + options.jitter_ms)
        self._stages = [
            TransportStage(DelaySeries(s.delay, seed, f"stage {s.name}", first_index), s.serial)
            for s in options.stages or ()
        ] or [TransportStage(DelaySeries(jitter, seed, "jitter"))]
        self._faults = [fault for fault in faults if isinstance(fault, FrameFault)]
        self._loss_rng, self._corruption_rng = create_rng(seed, "loss"), create_rng(seed, "damage")
        self._learning_wait_ns = ms_to_ns(options.compute_learning_wait_ms())
        self._last_delivered: Frame | None = None

    def transmit_frame(
        self, now_ns: int, frame: Frame, is_protected: bool
    ) -> tuple[Iterator[int], Frame | None]:
        """Return the times at which `frame`, sent at `now_ns`, leaves each stage, and what arrives.

        The caller waits until each time before it takes the next, so that frames queue in the
        order of arrival. A lost frame is None, and still occupies the stages. `is_protected` is set
        for the reference frames: they are exempt from loss and faults, and learning awaits them.
        """
        is_lost = self._loss_rng.random() < self.options.loss and not is_protected
        delivered, fault_delay_ms = None if is_lost else frame, 0.0
        for fault in self._faults:
            if delivered and not is_protected and fault.start_ns <= now_ns < fault.end_ns:
                delivered = fault.apply_to(
                    delivered, self._last_delivered or frame, self._corruption_rng
                )
                fault_delay_ms += fault.by_ms if isinstance(fault, LateFrames) else 0
        self._last_delivered = delivered or self._last_delivered
        times_ns = self._iter_exit_times_ns(now_ns, frame.index, ms_to_ns(fault_delay_ms))
        if is_protected:
            times_ns = iter([min(max(times_ns), now_ns + self._learning_wait_ns)])
        timestamp_ns = self.options.scanner_clock.convert_to_scanner_ns(frame.acquired_ns)
        return times_ns, delivered and replace(delivered, acquired_ns=timestamp_ns)

    def create_record_groups(self) -> dict[str, Any]:
        """Return the group `transport` of a run's record, if the stages are named."""
        groups = {str(i): stage.create_record_group() for i, stage in enumerate(self._stages)}
        return {"transport": groups} if self.options.stages else {}

    def _iter_exit_times_ns(self, time_ns: int, frame_index: int, extra_ns: int) -> Iterator[int]:
        for stage in self._stages:
            time_ns = stage.admit_frame(time_ns, frame_index)
            yield time_ns + extra_ns * (stage is self._stages[-1])
