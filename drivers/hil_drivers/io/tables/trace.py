"""Read a breathing trace, one or three coordinates over time, from a table or a vendor format."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import Field, NonNegativeInt, field_validator

from hil_drivers.core.arrays import BoolArray, FloatArray, IntArray
from hil_drivers.core.errors import InputError
from hil_drivers.core.options import Options
from hil_drivers.io.common import (
    MAX_RATE_HZ,
    MIN_RATE_HZ,
    MissingMetadataError,
    check_sample_rate,
    prefix_errors_with_path,
)
from hil_drivers.io.tables.decoding import read_text
from hil_drivers.io.tables.headers import MM_PER_UNIT, SECONDS_PER_UNIT, infer_directions
from hil_drivers.io.tables.parser import TextTable, parse_table
from hil_drivers.io.tables.timestamps import has_timestamps, parse_timestamps_s
from hil_drivers.io.tables.trace_columns import (
    TraceColumn,
    find_position_columns,
    find_time_column,
    parse_columns,
)
from hil_drivers.io.tables.trace_layouts import TraceLayout, detect_layout
from hil_drivers.io.tables.trace_logs import find_log_parser
from hil_drivers.io.tables.validity import find_flagged_rows, find_outliers, find_sentinels

MAX_RANGE_MM = 1000
MAX_REPEATED_FRACTION = 0.1  # more repeated times mean a clock that is coarser than the samples
AMPLITUDE_PERCENTILES = (2.5, 97.5)


class TraceOptions(Options):
    """Metadata that a trace file may lack. A value that contradicts the file is rejected."""

    rate_hz: float | None = Field(
        default=None,
        ge=MIN_RATE_HZ,
        le=MAX_RATE_HZ,
        description="Samples per second, for a file with no time column.",
    )
    time_column: NonNegativeInt | str | None = Field(
        default=None, description="The time column, by name or by index from 0."
    )
    time_unit: Literal["s", "ms"] | None = Field(
        default=None, description="Unit of the time column (the first, if there is no header)."
    )
    unit: Literal["mm", "cm", "m"] | None = Field(
        default=None, description="Unit of the positions, if the header does not give it."
    )
    amplitude_mm: float | None = Field(
        default=None,
        gt=0,
        le=100,
        description="Peak-to-peak motion to which a trace in arbitrary units is scaled.",
    )
    columns: tuple[NonNegativeInt | str, ...] | None = Field(
        default=None, description="The one or three position columns, by name or by index from 0."
    )

    @field_validator("columns", mode="before")
    @classmethod
    def _split_columns(cls, value: object) -> object:
        return str(value).split(",") if isinstance(value, int | str) else value


@dataclass(frozen=True, eq=False)
class BreathingTrace:
    """The samples of a breathing trace in s and mm, without the rows that were skipped."""

    times_s: FloatArray  # strictly increasing, from 0
    positions_mm: FloatArray  # (n, 1 or 3), along the file's own axes
    skipped_row_count: int
    sha256: str
    format_details: dict[str, str] = field(default_factory=dict)  # no patient identifiers
    # If the column names are anatomical, the letters that each allows, such as ("SI", "AP", "L").
    directions: tuple[str, ...] = ()


def read_trace(path: Path, options: TraceOptions) -> BreathingTrace:
    """Read the trace at `path`, with `options` supplying any missing units, rate or columns."""
    with prefix_errors_with_path(path):
        table, layout = read_trace_table(path, options)
        columns = parse_columns(table)
        time_column = find_time_column(table, columns, options.time_column, bool(options.time_unit))
        times_s = _read_times_s(table, layout, time_column, options)
        keys = options.columns or ([layout.belt_column] if layout.belt_column else options.columns)
        columns = find_position_columns(table, [c for c in columns if c != time_column], keys)
        indices = [column.file_index for column in columns]
        values = np.array([table.parse_column(index) for index in indices]).T
        factors = _get_length_factors(columns, values, layout, options)
        is_flagged = find_flagged_rows(table, indices) if layout.is_lost is None else layout.is_lost
        is_lost = is_flagged | np.isnan(values).any(axis=1)
        time_index = time_column.file_index if time_column else 0
        rows = _select_increasing_rows(table, np.flatnonzero(~is_lost), times_s, values, time_index)
        times_s, values = times_s[rows], np.asfortranarray(values[rows])
        check_sample_rate(times_s, options.rate_hz, "rate_hz")
        positions_mm: FloatArray = np.ascontiguousarray(layout.scale * (values * factors))
        if options.amplitude_mm:
            positions_mm = scale_to_amplitude(positions_mm, options.amplitude_mm)
        if not layout.belt_column:
            is_sentinel = find_sentinels(values) | find_outliers(positions_mm)
            message = "is far from the other positions; leave a lost sample blank, or write NaN"
            for index, is_invalid in zip(indices, is_sentinel.T, strict=True):
                _reject_rows(table, rows[is_invalid], index, message)
        check_position_range(positions_mm)
    return BreathingTrace(
        times_s - times_s[0],
        positions_mm,
        len(table.line_numbers) - len(rows),
        table.sha256,
        _describe_format(table, layout, time_column, columns),
        infer_directions([column.words for column in columns]),
    )


def read_trace_table(path: Path, options: TraceOptions) -> tuple[TextTable, TraceLayout]:
    """Return the cells of the trace at `path`, named as its format implies, and that format."""
    text, sha256 = read_text(path)
    if parse_log := find_log_parser(path, text):
        return parse_log(text, sha256, options.rate_hz)
    table = parse_table(text, sha256)
    layout = detect_layout(table, options.time_unit, options.unit)
    return replace(table, names=layout.names), layout


def describe_axes_choices(trace: BreathingTrace) -> str:
    """Return the values of `axes` that suit the position columns of `trace`, for a message."""
    if trace.positions_mm.shape[1] == 1:
        return "I if the column increases on inhalation, or S if it decreases"
    if not trace.directions:
        return "one letter for each column, such as LPS, or LSA for IEC 61217"
    choices = ", then ".join(" or ".join(letters) for letters in trace.directions)
    return f"{choices}, as in {''.join(letters[0] for letters in trace.directions)}"


def _describe_format(
    table: TextTable,
    layout: TraceLayout,
    time_column: TraceColumn | None,
    position_columns: list[TraceColumn],
) -> dict[str, str]:
    def describe_column(column: TraceColumn) -> str:
        factor = f"{column.factor:g} " if column.factor != 1 else ""
        return f"column {column.label}" + (f" in {factor}{column.unit}" if column.unit else "")

    time_source = describe_column(time_column) if time_column else "rate_hz"
    if time_column and has_timestamps(table, time_column.file_index):
        time_source = f"the clock times in column {time_column.label}"
    return {
        "Format": layout.format_name,
        "Time from": time_source if layout.times_s is None else "the format's own clock",
        "Position from": ", ".join(map(describe_column, position_columns)),
    }


def _read_times_s(
    table: TextTable, layout: TraceLayout, time_column: TraceColumn | None, options: TraceOptions
) -> FloatArray:
    if time_column and has_timestamps(table, time_column.file_index):
        return parse_timestamps_s(table, time_column.file_index)
    if time_column:
        if not (time_column.unit or options.time_unit):
            message = f"column {time_column.label} has no unit; set `time_unit` to s or ms"
            raise MissingMetadataError(message, time_unit=None)
        factor = _get_unit_factor(time_column, SECONDS_PER_UNIT, options.time_unit, "time_unit")
        if layout.times_s is None:
            return table.parse_column(time_column.file_index) * factor
    if layout.times_s is not None:
        return layout.times_s
    if options.rate_hz is None:
        remedy = (
            ", or `time_column`" if any(table.names) else ", or `time_unit` if column 0 is time"
        )
        raise MissingMetadataError(
            f"no column is named as time; set `rate_hz`{remedy if table.names[1:] else ''}",
            rate_hz=1,
        )
    steps = np.diff(table.line_numbers, prepend=table.line_numbers[0])
    if len(table.names) == 1 and len(set(steps[1:])) > 1:
        message = "follows an empty line; write NaN there for a lost sample, or remove it"
        table.reject_rows(steps > steps[1:].min(), 0, message)
    return np.arange(len(table.line_numbers)) / options.rate_hz


def _get_length_factors(
    columns: list[TraceColumn], values: FloatArray, layout: TraceLayout, options: TraceOptions
) -> list[float]:
    """Return the mm per unit of the `values` of each of `columns`, or 1 for arbitrary units."""
    if layout.belt_column and (options.unit or not options.amplitude_mm):
        message = "the log is in arbitrary units; set `amplitude_mm` to the peak-to-peak motion"
        if options.unit:
            raise InputError(f"{message}, and omit `unit`")
        raise MissingMetadataError(message, amplitude_mm=1)
    if options.amplitude_mm:
        units = [options.unit, *(column.unit for column in columns)]
        if unit := next(filter(MM_PER_UNIT.__contains__, units), None):
            raise InputError(
                f"the positions are in {unit}, and `amplitude_mm` is for arbitrary units; omit it"
            )
        return [1] * len(columns)
    for column in columns:
        if not (column.unit or options.unit):
            may_be_mm = np.ptp(np.nan_to_num(values)) <= MAX_RANGE_MM
            raise MissingMetadataError(
                f"column {column.label} has no unit; set `unit` to mm, cm or m, or `amplitude_mm` "
                "if the unit is arbitrary",
                **({"unit": "mm"} if may_be_mm else {"amplitude_mm": 1}),
            )
    return [_get_unit_factor(column, MM_PER_UNIT, options.unit, "unit") for column in columns]


def _get_unit_factor(
    column: TraceColumn, factors: dict[str, float], configured: str | None, option_name: str
) -> float:
    """Return the entry of `factors` for the unit of `column`, or else for the `configured` unit."""
    unit, subject = column.unit or configured, f"column {column.label}"
    if np.isnan(column.factor):
        raise InputError(f"{subject} has an ambiguous factor; write its unit like (0.1 {unit})")
    if unit not in factors:
        raise InputError(f"{subject} is in {unit}; convert it to one of {', '.join(factors)}")
    if configured not in (None, unit):
        raise InputError(
            f"{subject} is in {unit} but `{option_name}` is {configured}; omit `{option_name}`"
        )
    return factors[unit] * column.factor


def _select_increasing_rows(
    table: TextTable, rows: IntArray, times_s: FloatArray, values: FloatArray, time_index: int
) -> IntArray:
    """Return `rows` without those that repeat a time. Raise `InputError` if `times_s` decrease."""
    _reject_rows(table, rows[np.isnan(times_s[rows])], time_index, "is not a time; fill it in")
    steps_s = np.diff(times_s[rows], prepend=-np.inf)
    message = "is not later than the time before it; correct or remove the row"
    _reject_rows(table, rows[steps_s < 0], time_index, message)
    is_repeat: BoolArray = steps_s == 0
    repeats = np.flatnonzero(is_repeat)
    conflicts = repeats[(values[rows[repeats]] != values[rows[repeats - 1]]).any(axis=1)]
    if len(conflicts) > MAX_REPEATED_FRACTION * len(rows):
        message = (
            f"is not later than the time before it, as in {len(conflicts)} of {len(rows)} rows; "
            "save the times with more digits, or remove their column and set `rate_hz`"
        )
        _reject_rows(table, rows[conflicts], time_index, message)
    if len(rows := rows[~is_repeat]) < 2:
        raise InputError(
            f"the trace has {len(rows)} complete sample(s) that are not flagged invalid; "
            "at least 2 are required"
        )
    return rows


def _reject_rows(table: TextTable, rows: IntArray, column: int, message: str) -> None:
    is_invalid = np.zeros(len(table.line_numbers), bool)
    is_invalid[rows] = True
    table.reject_rows(is_invalid, column, message)


def scale_to_amplitude(values: FloatArray, amplitude_mm: float) -> FloatArray:
    """Return `values`, shaped (n, columns), centred and scaled to `amplitude_mm` peak to peak.

    The peaks are `AMPLITUDE_PERCENTILES` of the widest column, so one deep breath has no effect.
    """
    low, high = np.percentile(values, AMPLITUDE_PERCENTILES, axis=0)
    if not (span := (high - low).max()):
        raise InputError("the signal is constant; check that the sensor was connected")
    return (values - (low + high) / 2) * (amplitude_mm / span)


def check_position_range(positions_mm: FloatArray) -> None:
    """Raise `InputError` if `positions_mm` span more than `MAX_RANGE_MM` on an axis."""
    if (range_mm := max(map(np.ptp, positions_mm.T))) > MAX_RANGE_MM:
        raise InputError(
            f"the positions span {range_mm:g} mm, over the limit of {MAX_RANGE_MM}; "
            "check their unit, and leave lost samples blank"
        )
