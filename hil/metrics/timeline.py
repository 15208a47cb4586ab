"""The treatment at the middle of every millisecond, computed in chunks to bound the memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hil.metrics.registry import get_modality_scoring
from hil.recording.record import Record
from hil_drivers.core.arrays import AnyArray, BoolArray, FloatArray, IntArray
from hil_drivers.core.clock import MS, SECOND

CHUNK_NS = 30 * SECOND  # a multiple of the step of an MLC's reference apertures
MAX_STEP_RATIO = 2.5  # a longer interval between target samples, over the median, is a gap


@dataclass(frozen=True, eq=False)
class Timeline:
    """The target and the beam at each of `time_ns`. Positions are (n, 3), in mm."""

    time_ns: IntArray
    target_mm: FloatArray  # NaN in the gaps of a reference
    beam_on: BoolArray
    hold: IntArray  # the `BeamHoldReason`
    focus_mm: FloatArray  # for an MLC, the target plus the centroid error of the exposed area
    power_w: FloatArray | None = None  # emitted, in a heating run
    wrong_mm2: FloatArray | None = None  # an MLC's under- plus over-exposure
    floor_mm2: FloatArray | None = None  # the same for leaves that are fitted instantly

    @cached_property
    def error_mm(self) -> FloatArray:
        """The distance from the focus to the target."""
        return np.linalg.norm(self.focus_mm - self.target_mm, axis=1)


def compute_sample_times(record: Record, from_ns: float = 0, until_ns: float = np.inf) -> IntArray:
    """Return each treatment millisecond's middle in `record`, within [`from_ns`, `until_ns`)."""
    start_ns, end_ns = record.treatment_ns
    first_ns = start_ns + MS // 2
    skipped_count = max(-int((first_ns - min(from_ns, end_ns)) // MS), 0)
    return np.arange(first_ns + skipped_count * MS, int(min(until_ns, end_ns)), MS)


def sample_timeline(record: Record, time_ns: IntArray) -> Timeline:
    """Return the timeline of `record` at `time_ns`, an increasing subset of its sample times."""
    hold = record.hold_reasons[np.searchsorted(record.hold_ns, time_ns, side="right") - 1]
    target_mm = interpolate_target_mm(record, time_ns)
    beam = get_modality_scoring(record).sample_beam(record, time_ns, target_mm)
    return Timeline(time_ns, target_mm, record.device.is_beam_on(time_ns), hold, **beam)


def iter_timeline_chunks(record: Record) -> Iterator[Timeline]:
    """Yield the whole treatment in `record`. There is at least one chunk, and any may be empty."""
    start_ns, end_ns = record.treatment_ns
    for from_ns in range(start_ns - start_ns % CHUNK_NS, end_ns + 1, CHUNK_NS):
        yield sample_timeline(record, compute_sample_times(record, from_ns, from_ns + CHUNK_NS))


def collect_from_chunks(record: Record, select: Callable[[Timeline], AnyArray]) -> AnyArray:
    """Return the concatenated results of `select` on each chunk of the treatment in `record`."""
    return np.concatenate([select(chunk) for chunk in iter_timeline_chunks(record)])


def interpolate_target_mm(record: Record, time_ns: IntArray) -> FloatArray:
    """Return the ground truth of `record` at `time_ns`: NaN in a gap or beside a NaN."""
    if len(record.target_ns) < 2 or not time_ns.size:
        return np.full((len(time_ns), 3), np.nan)
    first, last = np.searchsorted(record.target_ns, [time_ns.min(), time_ns.max()])
    window = slice(max(first - 2, 0), last + 2)
    knots_ns, samples_mm = record.target_ns[window], record.target_mm[window]
    axes = [np.interp(time_ns, knots_ns, axis, np.nan, np.nan) for axis in samples_mm.T]
    target_mm, steps_ns = np.column_stack(axes), np.diff(knots_ns)
    step_ns = steps_ns[np.clip(np.searchsorted(knots_ns, time_ns) - 1, 0, len(steps_ns) - 1)]
    target_mm[step_ns > MAX_STEP_RATIO * record.target_step_ns] = np.nan
    return target_mm
