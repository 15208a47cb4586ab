"""The kinds of delay that a scenario can state, and the series of each frame's delay."""

from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import (
    Field,
    PlainSerializer,
    PlainValidator,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)
from scipy.special import ndtr, ndtri

from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.clock import ms_to_ns
from hil_drivers.core.options import Options, make_key_error, suggest_choice
from hil_drivers.io.tables.delays import MAX_DELAY_MS, DelayTable, read_delays
from hil_simulators.noise import create_rng

MAX_PROBABILITY = 1 - 1e-6  # the quantile at which an unbounded distribution is truncated
DRAW_BLOCK_SIZE = 1024


class DelayDistribution(Options):
    """The base class of the kinds of delay. Each is defined by its quantile function."""

    kind: str
    offset_ms: float = Field(
        0,
        ge=-MAX_DELAY_MS,
        le=MAX_DELAY_MS,
        description="Added to every delay. A negative sum counts as 0.",
    )

    def compute_quantiles_ms(self, probabilities: FloatArray) -> FloatArray:
        """Return the delay at each of the cumulative `probabilities`, with `offset_ms` added."""
        return self.apply_offset(self._invert_cdf(probabilities))

    def compute_quantile_ms(self, probability: float) -> float:
        """Return the delay at the cumulative `probability`: 0.5 for the median, 1 for the bound."""
        return float(self.compute_quantiles_ms(np.array([probability]))[0])

    def apply_offset(self, delays_ms: FloatArray) -> FloatArray:
        """Return `delays_ms` plus `offset_ms`, limited to the range from 0 to `MAX_DELAY_MS`."""
        return np.clip(delays_ms + self.offset_ms, 0, MAX_DELAY_MS)

    def _invert_cdf(self, probabilities: FloatArray) -> FloatArray:
        raise NotImplementedError


class ConstantDelay(DelayDistribution):
    """The same delay for every frame."""

    kind: str = "constant"
    delay_ms: float = Field(ge=0, le=MAX_DELAY_MS, description="The delay.")

    def _invert_cdf(self, probabilities: FloatArray) -> FloatArray:
        return np.full_like(probabilities, self.delay_ms, float)


class UniformDelay(DelayDistribution):
    """A delay that is uniformly distributed between two bounds."""

    kind: str = "uniform"
    min_ms: float = Field(ge=0, le=MAX_DELAY_MS, description="The minimum delay.")
    max_ms: float = Field(ge=0, le=MAX_DELAY_MS, description="The maximum delay.")

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if self.max_ms < self.min_ms:
            problem = f"must be at least min_ms ({self.min_ms:g}), got {self.max_ms:g}"
            raise make_key_error("max_ms", problem)
        return self

    def _invert_cdf(self, probabilities: FloatArray) -> FloatArray:
        return self.min_ms + (self.max_ms - self.min_ms) * probabilities


class NormalDelay(DelayDistribution):
    """A normally distributed delay, truncated at 0."""

    kind: str = "normal"
    mean_ms: float = Field(ge=0, le=MAX_DELAY_MS, description="The mean, before truncation.")
    sd_ms: float = Field(
        gt=0, le=MAX_DELAY_MS, description="The standard deviation, before truncation."
    )

    def _invert_cdf(self, probabilities: FloatArray) -> FloatArray:
        min_probability = ndtr(-self.mean_ms / self.sd_ms)
        scores = ndtri(min_probability + (MAX_PROBABILITY - min_probability) * probabilities)
        return np.maximum(self.mean_ms + self.sd_ms * scores, 0)


class LogNormalDelay(DelayDistribution):
    """A delay with a long tail, whose logarithm is normally distributed."""

    kind: str = "log-normal"
    median_ms: float = Field(gt=0, le=MAX_DELAY_MS, description="The median delay.")
    sigma: float = Field(
        gt=0,
        le=3,
        description="The standard deviation of the delay's natural logarithm. It equals "
        "ln(99th percentile / median) / 2.326.",
    )

    def _invert_cdf(self, probabilities: FloatArray) -> FloatArray:
        scores = ndtri(np.minimum(probabilities, MAX_PROBABILITY))
        return self.median_ms * np.exp(self.sigma * scores)


class MeasuredDelay(DelayDistribution):
    """Delays from a table, or from an earlier run."""

    kind: str = "measured"
    file: Path = Field(description="A table with a row for each frame, or a run directory.")
    column: str = Field(
        "delay_ms",
        description="The table's column. For a run: transport_ms, processing_ms or device_ms.",
    )
    order: Literal["resample", "replay"] = Field(
        "resample",
        description="Whether each frame takes a random row, or the next row, which keeps bursts.",
    )

    @cached_property
    def table(self) -> DelayTable:
        """The content of `file`, which is read on first use."""
        return read_delays(self.file, self.column)

    @cached_property
    def _sorted_delays_ms(self) -> FloatArray:
        return np.sort(self.table.delays_ms)

    def _invert_cdf(self, probabilities: FloatArray) -> FloatArray:
        delays_ms = self._sorted_delays_ms
        return delays_ms.take((probabilities * len(delays_ms)).astype(int), mode="clip")


DELAY_KINDS: dict[str, type[DelayDistribution]] = {
    "constant": ConstantDelay,
    "uniform": UniformDelay,
    "normal": NormalDelay,
    "log-normal": LogNormalDelay,
    "measured": MeasuredDelay,
}


def _resolve_delay(section: object) -> DelayDistribution:
    if not isinstance(section, dict):
        raise ValueError(
            f"write it as a section, such as {{kind: constant, delay_ms: 5}}, not {section!r:.60}"
        )
    if (kind := str(section.get("kind")).lower()) not in DELAY_KINDS:
        problem = f"unknown kind {kind!r:.60}" if "kind" in section else "is missing"
        raise make_key_error("kind", f"{problem}; {suggest_choice(kind, DELAY_KINDS)}")
    return DELAY_KINDS[kind].model_validate(section | {"kind": kind})


Delay = Annotated[
    DelayDistribution,
    PlainValidator(_resolve_delay),
    PlainSerializer(lambda delay: delay.model_dump(mode="json")),
]


class ReplacingOptions(Options):
    """Options in which the key `REPLACING_KEY`, if it has a value, replaces `REPLACED_KEYS`.

    Stating both is refused, and the replaced keys are not serialised.
    """

    REPLACING_KEY: ClassVar[str]
    REPLACED_KEYS: ClassVar[tuple[str, ...]]

    def _list_replaced_keys(self) -> tuple[str, ...]:
        return () if getattr(self, self.REPLACING_KEY) is None else self.REPLACED_KEYS

    @model_validator(mode="after")
    def _refuse_replaced_keys(self) -> Self:
        for key in self._list_replaced_keys():
            if key in self.model_fields_set and getattr(self, key) is not None:
                problem = f"is replaced by {self.REPLACING_KEY}, which is also stated; keep one"
                raise make_key_error(key, problem)
        return self

    @model_serializer(mode="wrap")
    def _omit_replaced_keys(self, serialize: SerializerFunctionWrapHandler) -> Any:
        return {k: v for k, v in serialize(self).items() if k not in self._list_replaced_keys()}


class DeviceDelayOptions(ReplacingOptions):
    """The key of a mock device whose delay varies from frame to frame."""

    REPLACING_KEY, REPLACED_KEYS = "delay", ("delay_ms",)

    delay: Delay | None = Field(
        None, description="A [kind of delay](#delay), which replaces `delay_ms`."
    )

    def resolve_delay(self) -> Self:
        """Return a copy whose `delay_ms`, which the controller expects, is the median `delay`."""
        update = {"delay_ms": self.delay.compute_quantile_ms(0.5)} if self.delay else {}
        return self.model_copy(update=update)


class DelaySeries:
    """The delay of each frame under `distribution`, from the noise stream `name` of `seed`.

    A replay gives its first row to the frame with `first_index`, and wraps around in both
    directions. A frame's delay does not depend on which other frames are looked up.
    """

    def __init__(
        self, distribution: DelayDistribution, seed: int, name: str, first_index: int = 0
    ) -> None:
        self._distribution, self._first_index = distribution, first_index
        self._rng, self._drawn_ms = create_rng(seed, name), list[float]()
        self._replayed_ms: FloatArray | None = None
        if isinstance(distribution, MeasuredDelay) and distribution.order == "replay":
            self._replayed_ms = distribution.apply_offset(distribution.table.delays_ms)
        self.get_delay_ns(0)  # reads and sorts a table before the clock starts

    def get_delay_ns(self, frame_index: int) -> int:
        """Return the delay of the frame with `frame_index`."""
        if (rows_ms := self._replayed_ms) is not None:
            return ms_to_ns(float(rows_ms[(frame_index - self._first_index) % len(rows_ms)]))
        while frame_index >= len(self._drawn_ms):
            probabilities = self._rng.random(DRAW_BLOCK_SIZE)
            self._drawn_ms += self._distribution.compute_quantiles_ms(probabilities).tolist()
        return ms_to_ns(self._drawn_ms[frame_index])
