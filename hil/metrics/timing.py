"""Metrics of latency, real compute time, frame counts and the serial link."""

from collections import Counter
from itertools import accumulate

import numpy as np

from hil.metrics.proportions import TableSize, estimate_exceedance
from hil.metrics.registry import CheckSpec, Metric, declare_percentiles, register_metrics
from hil.metrics.statistics import compute_percentiles
from hil.recording.record import FrameRecord, FrameStatus, Record
from hil.recording.result import Metrics
from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.clock import MS, SECOND

END_TIMESTAMP_BY_DELAY = {"latency": "commanded_ns", "end_to_end": "acted_ns"}
BOUNDED_DELAY_KINDS = ("constant", "uniform")


def _declare_delay(name: str, label: str) -> list[Metric]:
    """By default the maximum is checked in virtual time, and the 99th percentile otherwise."""
    base, judged, fraction = f"{name}_ms", f"{name}_ms_judged", f"{name}_over_limit_fraction"
    p99, maximum = (
        CheckSpec(name, f"limits.{base}", on_wall_clock=on_wall_clock, percentile_metric=judged)
        for on_wall_clock in (True, False)
    )
    return [
        *declare_percentiles(Metric(base, "ms", label), (50, 99), p99=p99, max=maximum),
        Metric(judged, "ms", f"{label}, at limits.latency_percentile"),
        Metric(fraction, "fraction", f"{label}, frames over the limit"),
        Metric(f"{fraction}_ci95_low", "fraction", "Lower end of its 95 % interval"),
        Metric(f"{fraction}_ci95_high", "fraction", "Upper end of its 95 % interval"),
        Metric(f"{fraction}_table_rows", "", "Rows of the table that widened that interval"),
    ]


def _declare_host_time(
    name: str, label: str, *percentiles: int, unit: str = "ms", **checks: CheckSpec
) -> list[Metric]:
    base = Metric(name, unit, label, is_host_dependent=True)
    return [*declare_percentiles(base, percentiles, **checks)]


@register_metrics(
    *_declare_delay("latency", "Latency"),
    *_declare_delay("end_to_end", "End-to-end latency"),
    *declare_percentiles(Metric("transport_ms", "ms", "Transport delay"), (50, 99)),
    Metric("transport_wait_ms_mean", "ms", "Waiting time at serial transport stages, mean"),
    Metric("latency_unbounded_stages", "", "Stages of the latency whose delay has a tail"),
)
def compute_latency_metrics(record: Record) -> Metrics:
    """Return the delays in `record` from a k-space centre to the command, and to its effect."""
    return (
        _summarize_delay(record, "latency")
        | _summarize_delay(record, "end_to_end")
        | _summarize_transport(record)
        | _count_unbounded_stages(record)
    )


def _summarize_delay(record: Record, name: str) -> Metrics:
    """Return the metrics of the delay `name` in `record`, all from one sample of frames."""
    limits, delays_ms = record.scenario["limits"], compute_frame_delays_ms(record, name)[1]
    if not (metrics := compute_percentiles(f"{name}_ms", delays_ms, 50, 99)):
        return {}
    if percentile := limits.get("latency_percentile"):
        # Interpolation between frames could pass with more late frames than `percentile` allows.
        judged_ms = np.percentile(delays_ms, percentile, method="inverted_cdf")
        metrics[f"{name}_ms_judged"] = float(judged_ms)
    if limit_ms := limits.get(f"{name}_ms"):
        late = estimate_exceedance([delays_ms], limit_ms, list_table_sizes(record, name))
        metrics[fraction := f"{name}_over_limit_fraction"] = late.fraction
        metrics[f"{fraction}_ci95_low"], metrics[f"{fraction}_ci95_high"] = late.ci95
        if late.table_row_count:
            metrics[f"{fraction}_table_rows"] = late.table_row_count
    return metrics


def list_table_sizes(record: Record, name: str) -> list[TableSize]:
    """Return the sizes of the measured tables in `record` that contribute to the delay `name`."""
    if not (tables := record.groups.get("delay_tables")):
        return []
    columns = (tables[column].tolist() for column in ("row_count", "is_replayed", "is_device"))
    return [
        TableSize(row_count, is_replayed)
        for row_count, is_replayed, is_device in zip(*columns, strict=True)
        if name == "end_to_end" or not is_device
    ]


def _count_unbounded_stages(record: Record) -> Metrics:
    """Return the number of stages of the latency in `record` with a tail, unless it is 0."""
    processing = record.scenario.get("processing", {})
    sections = [*(record.scenario.get("transport", {}).get("stages") or ()), processing]
    kinds = [section["delay"]["kind"] for section in sections if section.get("delay")]
    stage_count = sum(kind not in BOUNDED_DELAY_KINDS for kind in kinds)
    stage_count += processing.get("charge") == "measured"
    return {"latency_unbounded_stages": stage_count} if stage_count else {}


def _summarize_transport(record: Record) -> Metrics:
    """Return the transport delays of the frames that arrived during the treatment in `record`."""
    frames = [f for f in record.frames if f.arrived_ns and f.arrived_ns >= record.treatment_ns[0]]
    delays_ms = np.array([(frame.arrived_ns or 0) - frame.sent_ns for frame in frames]) / MS
    metrics = compute_percentiles("transport_ms", delays_ms, 50, 99)
    if frames and (logs := record.groups.get("transport")):
        indices = [frame.index for frame in frames]
        wait_ns = sum(log["wait_ns"][np.isin(log["frame"], indices)].sum() for log in logs.values())
        metrics["transport_wait_ms_mean"] = float(wait_ns / len(frames) / MS)
    return metrics


@register_metrics(
    *_declare_host_time(
        "lateness_ms",
        "Lateness of the loop's events",
        50,
        99,
        p99=CheckSpec("lateness", "limits.lateness_ms", is_optional=True),
    ),
    *_declare_host_time(
        "compute_ms",
        "Real compute per frame",
        50,
        99,
        p99=CheckSpec("compute", "processing.budget_ms"),
    ),
    *_declare_host_time(
        "compute_tick_ms",
        "Real compute per tick",
        50,
        99,
        p99=CheckSpec("compute_tick", "control.tick_ms"),
    ),
    *_declare_host_time(
        "compute_load", "Processor load", 99, unit="fraction", p99=CheckSpec("compute_load", 1)
    ),
    *_declare_host_time(
        "compute_learning_ms",
        "Real compute to learn",
        max=CheckSpec("compute_learning", "learning.budget_ms"),
    ),
    *_declare_host_time("compute_relearning_ms", "Real compute to relearn"),
    # The loop measures these two, since they end after the record does.
    Metric("wall_s", "s", "Real time from building to scoring and saving", is_host_dependent=True),
    Metric("loop_wall_s", "s", "Real time while the clock ran", is_host_dependent=True),
)
def compute_host_metrics(record: Record) -> Metrics:
    """Return the real compute times in `record`, and the lateness of its events."""
    return (
        compute_percentiles("lateness_ms", record.lateness_ms, 50, 99)
        | compute_percentiles("compute_ms", record.get_frame_column("compute_ms"), 50, 99)
        | compute_percentiles("compute_tick_ms", record.tick_compute_ms, 50, 99)
        | compute_percentiles("compute_load", _compute_loads(record), 99)
        | compute_percentiles("compute_learning_ms", record.learning_ms)
        | compute_percentiles("compute_relearning_ms", record.learning_ms[1:])
    )


@register_metrics(
    Metric("frames", "", "Frames acquired"),
    Metric("frames_dropped", "", "Frames lost or superseded"),
    Metric("frames_lost", "", "Frames lost in transport"),
    Metric("frames_repeated", "", "Frames that repeat an earlier image"),
    Metric("frames_rejected", "", "Frames with an invalid image or estimate"),
    Metric("relearning_attempts", "", "Learning jobs after the first"),
    Metric("pattern_changes", "", "New breathing patterns detected"),
    Metric("simulated_s", "s", "Duration of learning and treatment"),
    Metric("link_resets", "", "Resets of the serial device"),
    Metric(
        "link_watchdog_trips", "", "Watchdog timeouts and missed deadlines of the serial device"
    ),
    Metric("link_reports_lost", "", "Reports lost on the serial link"),
    Metric("link_frames_garbled", "", "Frames from the serial device that arrived garbled"),
    Metric("link_round_trip_ms_p50", "ms", "Round trip on the serial link, median"),
    Metric("unaccounted_mu", "MU", "MU that a reset may have left unreported"),
)
def count_events(record: Record) -> Metrics:
    """Return the counts of frames, learning jobs and link errors in `record`, and its duration."""
    counts = Counter(frame.status for frame in record.frames)
    return {
        "frames": len(record.frames),
        "frames_dropped": counts[FrameStatus.DROPPED] + counts[FrameStatus.LOST],
        "frames_lost": counts[FrameStatus.LOST],
        "frames_repeated": counts[FrameStatus.REPEATED],
        "frames_rejected": counts[FrameStatus.REJECTED],
        "relearning_attempts": max(len(record.learning_ms) - 1, 0),
        "pattern_changes": len(record.pattern_changes_ns),
        "simulated_s": record.treatment_ns[1] / SECOND,
        **record.link_metrics,
    }


def compute_frame_delays_ms(record: Record, name: str) -> tuple[list[FrameRecord], FloatArray]:
    """Return the frames of the treatment in `record`, and the delay `name` of each.

    `name` is "latency" or "end_to_end". A superseded frame counts until it has arrived and a newer
    frame has completed that delay. Any other incomplete frame has only a lower bound: the time
    until it arrived, or until the run ended. It counts if that exceeds every complete delay, or
    the scenario's limit. If every complete delay is over the limit, the limit is not applied,
    since such a bound could then only lower the percentiles. Without a limit on the end-to-end
    latency, a frame also counts towards it if it is late and still awaits its command.
    """
    (start_ns, end_ns), field = record.treatment_ns, END_TIMESTAMP_BY_DELAY[name]
    complete, bounded, newer_ns = [], [], np.inf
    for frame in reversed(record.frames):
        arrived_ns = end_ns if frame.arrived_ns is None else frame.arrived_ns
        if (reached_ns := getattr(frame, field)) is not None:
            complete.append((frame, newer_ns := reached_ns))
        elif arrived_ns < start_ns or frame.status in (FrameStatus.LEARNING, FrameStatus.LOST):
            continue
        elif frame.status is FrameStatus.DROPPED and newer_ns < np.inf:
            complete.append((frame, max(arrived_ns, newer_ns)))
        else:
            bounded.append((frame, arrived_ns if frame.is_final else end_ns))
    complete_ns = [until_ns - frame.acquired_ns for frame, until_ns in complete] or [np.inf]
    limit_ns = (record.scenario["limits"].get(f"{name}_ms") or np.inf) * MS
    threshold_ns = limit_ns if min(complete_ns) <= limit_ns < max(complete_ns) else max(complete_ns)
    late_ids = _find_late_frame_ids(record) if name == "end_to_end" and limit_ns == np.inf else ()
    complete += [
        (frame, until_ns)
        for frame, until_ns in bounded
        if until_ns - frame.acquired_ns > threshold_ns or id(frame) in late_ids
    ]
    complete.sort(key=lambda pair: pair[0].index)
    delays_ns = np.array([until_ns - frame.acquired_ns for frame, until_ns in complete], float)
    return [frame for frame, _ in complete], delays_ns / MS


def _find_late_frame_ids(record: Record) -> set[int]:
    """Return the `id` of each frame in `record` that is over the latency limit with no command."""
    limit_ms = record.scenario["limits"].get("latency_ms") or np.inf
    delays = zip(*compute_frame_delays_ms(record, "latency"), strict=True)
    return {id(frame) for frame, ms in delays if frame.commanded_ns is None and ms > limit_ms}


def _compute_loads(record: Record) -> FloatArray:
    """Return the real compute time that is due in each frame period, over the period's length.

    It includes frames, ticks, and whatever earlier periods could not finish.
    """
    if not record.tick_ns.size:
        return np.empty(0)
    period_ns = np.median(np.diff([frame.acquired_ns for frame in record.frames]))
    time_ns = np.r_[record.tick_ns, record.get_frame_column("commanded_ns")]
    compute_ms = np.r_[record.tick_compute_ms, np.nan_to_num(record.get_frame_column("compute_ms"))]
    periods = ((time_ns - time_ns.min()) // period_ns).astype(int)
    loads: list[float] = (np.bincount(periods, compute_ms) * MS / period_ns).tolist()
    return np.array([*accumulate(loads, lambda due, load: max(due - 1, 0.0) + load)])
