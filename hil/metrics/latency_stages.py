"""Split each frame's latency into its stages, and attribute the late frames to them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hil.metrics.proportions import TableSize
from hil.metrics.timing import compute_frame_delays_ms, list_table_sizes
from hil.recording.record import FrameRecord, Record
from hil_drivers.core.arrays import BoolArray, FloatArray
from hil_drivers.core.clock import MS

DEVICE_STAGE = "device"


@dataclass(frozen=True, eq=False)
class FrameDelays:
    """The time that each of `frames` spent in each stage, from its k-space centre on.

    `stages_ms` is in the order of passage, with NaN for a stage that a frame did not reach. The
    stages before the last, which is the device, add up to `latency_ms`.
    """

    frames: Sequence[FrameRecord]
    stages_ms: dict[str, FloatArray]
    latency_ms: FloatArray  # NaN if the frame counts only towards the end-to-end latency
    end_to_end_ms: FloatArray  # NaN if it counts only towards the latency
    latency_tables: Sequence[TableSize]  # the measured tables that contribute to the latency


@dataclass(frozen=True)
class StageStatistics:
    """The delays in the stage `name`, and its part in the frames that exceeded a latency limit."""

    name: str
    median_ms: float
    p99_ms: float
    max_ms: float
    late_frame_fraction: float | None  # of the late frames, in which it exceeded its median most
    late_time_fraction: float | None  # of the late frames' total delay


@dataclass(frozen=True)
class LatencyBreakdown:
    """The statistics of the `stages` over `frame_count` frames, of which some may be late."""

    stages: list[StageStatistics]
    frame_count: int
    late_frame_count: int
    is_late_at_medians: bool  # the medians alone exceed a limit, so no stage's tail is the cause


def compute_frame_stages(record: Record) -> FrameDelays:
    """Return the delays by stage of every frame that counts towards a latency of `record`."""
    samples = [compute_frame_delays_ms(record, name) for name in ("latency", "end_to_end")]
    delays_by_frame = [dict(zip(map(id, frames), ms, strict=True)) for frames, ms in samples]
    frames = [f for f in record.frames if any(id(f) in delays for delays in delays_by_frame)]
    latency_ms, end_to_end_ms = (
        np.array([delays.get(id(frame), np.nan) for frame in frames]) for delays in delays_by_frame
    )
    total_ms = np.fmin(latency_ms, end_to_end_ms)  # until the command, or a lower bound of that

    def get_elapsed_ms(field: str) -> FloatArray:
        """A timestamp that is missing is replaced by the end of the frame's latency."""
        elapsed_ns = np.array([getattr(frame, field) for frame in frames], float)
        return np.fmin((elapsed_ns - [frame.acquired_ns for frame in frames]) / MS, total_ms)

    sent_ms, arrived_ms, started_ms = map(get_elapsed_ms, ("sent_ns", "arrived_ns", "started_ns"))
    has_arrived = np.array([frame.arrived_ns is not None for frame in frames], bool)
    has_started = np.array([frame.started_ns is not None for frame in frames], bool)
    stages_ms = {
        "acquisition": sent_ms,
        **_split_transport_ms(record, frames, arrived_ms - sent_ms),
        "processor queue": np.where(has_arrived, started_ms - arrived_ms, np.nan),
        "processing": np.where(has_started, total_ms - started_ms, np.nan),
        DEVICE_STAGE: np.where(has_started, end_to_end_ms - latency_ms, np.nan),
    }
    return FrameDelays(
        frames, stages_ms, latency_ms, end_to_end_ms, list_table_sizes(record, "latency")
    )


def summarize_stages(
    runs: Sequence[FrameDelays], limits: Mapping[str, float | None]
) -> LatencyBreakdown | None:
    """Return the statistics of the pooled `runs` of one scenario, or None if they have no frame.

    A frame is late if it exceeds `latency_ms` or `end_to_end_ms` in the scenario's `limits`.
    """
    if not (runs := [run for run in runs if run.frames]):
        return None
    names = list(max(runs, key=lambda run: len(run.stages_ms)).stages_ms)
    delays_ms = np.hstack(
        [[run.stages_ms.get(name, np.zeros(len(run.frames))) for name in names] for run in runs]
    )
    is_reached = np.isfinite(delays_ms).any(axis=1)
    percentiles_ms = np.zeros((len(names), 3))
    percentiles_ms[is_reached] = np.nanpercentile(delays_ms[is_reached], (50, 99, 100), axis=1).T
    medians_ms = percentiles_ms[:, 0]
    latency_limit_ms, end_to_end_limit_ms = (
        limits.get(key) or np.inf for key in ("latency_ms", "end_to_end_ms")
    )
    is_command_late = np.concatenate([run.latency_ms for run in runs]) > latency_limit_ms
    is_action_late = np.concatenate([run.end_to_end_ms for run in runs]) > end_to_end_limit_ms
    delays_ms[-1, is_command_late] = np.nan  # the device is no part of the latency
    is_late = is_command_late | is_action_late
    is_late_at_medians = bool(
        is_late.any()
        and (medians_ms[:-1].sum() > latency_limit_ms or medians_ms.sum() > end_to_end_limit_ms)
    )
    frame_fractions, time_fractions = _attribute_late_frames(delays_ms, medians_ms, is_late)
    stages = [
        StageStatistics(
            name,
            float(medians_ms[i]),
            float(percentiles_ms[i, 1]),
            float(percentiles_ms[i, 2]),
            float(frame_fractions[i]) if is_late.any() and not is_late_at_medians else None,
            float(time_fractions[i]) if is_late.any() else None,
        )
        for i, name in enumerate(names)
        if is_reached[i]
    ]
    return LatencyBreakdown(stages, len(is_late), int(is_late.sum()), is_late_at_medians)


def _attribute_late_frames(
    delays_ms: FloatArray, medians_ms: FloatArray, is_late: BoolArray
) -> tuple[FloatArray, FloatArray]:
    """Return each stage's fraction of the late frames, and of their total delay.

    `delays_ms` has the shape (stages, frames).
    """
    late_ms = delays_ms[:, is_late]
    causes = np.nanargmax(late_ms - medians_ms[:, None], axis=0)
    totals_ms = np.nansum(late_ms, axis=1)
    frame_counts = np.bincount(causes, minlength=len(medians_ms))
    return frame_counts / max(len(causes), 1), totals_ms / (totals_ms.sum() or 1)


def _split_transport_ms(
    record: Record, frames: Sequence[FrameRecord], transport_ms: FloatArray
) -> dict[str, FloatArray]:
    """Divide the `transport_ms` of `frames` among the named stages of `record`, if it has any."""
    if not (logs := record.groups.get("transport")):
        return {"transport": transport_ms}
    indices, remaining_ms, stages_ms = [frame.index for frame in frames], transport_ms, {}
    for stage_index, stage in enumerate(record.scenario["transport"]["stages"]):
        log, name = logs[str(stage_index)], f"transport: {stage['name']}"
        columns = {f"{name} (queue)": "wait_ns"} if stage["serial"] else {}
        for label, column in (columns | {name: "service_ns"}).items():
            by_frame = dict(zip(log["frame"].tolist(), log[column].tolist(), strict=True))
            logged_ms = np.array(list(map(by_frame.get, indices)), float) / MS
            stages_ms[label] = np.minimum(logged_ms, remaining_ms)  # the run may have ended first
            remaining_ms = remaining_ms - np.nan_to_num(stages_ms[label])
    if (remaining_ms > 0.5 / MS).any():  # from a `late-frames` fault, or the wall clock's lateness
        stages_ms["transport (other)"] = remaining_ms
    return stages_ms
