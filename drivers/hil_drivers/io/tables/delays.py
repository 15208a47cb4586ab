"""Read measured delays from a column of a table, or from the timestamps in a run's frames.csv."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.clock import MS
from hil_drivers.core.errors import InputError
from hil_drivers.io.common import prefix_errors_with_path
from hil_drivers.io.tables.headers import SECONDS_PER_UNIT, parse_column_name
from hil_drivers.io.tables.parser import TextTable, read_table

MAX_DELAY_MS = 60_000
# The delays that a run's frames.csv implies, each with the timestamps of its start and its end.
RUN_INTERVALS = {
    "transport_ms": ("sent_ns", "arrived_ns"),
    "processing_ms": ("started_ns", "commanded_ns"),
    "device_ms": ("commanded_ns", "acted_ns"),
}
RUN_COLUMNS = {"fate", *(name for pair in RUN_INTERVALS.values() for name in pair)}


@dataclass(frozen=True, eq=False)
class DelayTable:
    """The `delays_ms` of a file in row order, without its `skipped_row_count` empty cells."""

    delays_ms: FloatArray
    skipped_row_count: int
    sha256: str


def read_delays(path: Path, column: str = "delay_ms") -> DelayTable:
    """Read the delays in `column` of the table at `path`. The header gives their unit.

    If `path` is a run directory or its frames.csv, `column` is a key of `RUN_INTERVALS`, and the
    learning frames are left out. Raises `InputError` for a delay outside 0 to `MAX_DELAY_MS`.
    """
    with prefix_errors_with_path(path):
        if path.is_dir() and not (path := path / "frames.csv").is_file():
            raise InputError("the directory has no frames.csv; give a table or a run directory")
        table = read_table(path)
        read_column = _read_run_interval if set(table.names) >= RUN_COLUMNS else _read_column
        delays_ms = read_column(table, column)
        if (is_missing := np.isnan(delays_ms)).all():
            raise InputError(f"there is no delay in the column {column}")
    return DelayTable(delays_ms[~is_missing], int(is_missing.sum()), table.sha256)


def _read_column(table: TextTable, column: str) -> FloatArray:
    index = _find_column(table, column)
    _, unit, factor = parse_column_name(table.names[index])
    if unit not in SECONDS_PER_UNIT or np.isnan(factor):
        raise InputError(
            f"the column {column!r:.60} has no unit, or an ambiguous one; "
            "end its name with ms, s, us or ns, as in delay_ms"
        )
    delays_ms = table.parse_column(index) * (1000 * SECONDS_PER_UNIT[unit] * factor)
    is_invalid = (delays_ms < 0) | (delays_ms > MAX_DELAY_MS)
    table.reject_rows(is_invalid, index, f"is not a delay of 0 to {MAX_DELAY_MS} ms; correct it")
    return delays_ms


def _read_run_interval(table: TextTable, column: str) -> FloatArray:
    if column not in RUN_INTERVALS:
        raise InputError(f"it holds a run's frames; set `column` to {' or '.join(RUN_INTERVALS)}")
    start_index, end_index = map(table.names.index, RUN_INTERVALS[column])
    delays_ms = (table.parse_column(end_index) - table.parse_column(start_index)) / MS
    is_treated = np.array(table.columns[table.names.index("fate")]) != "learning"
    table.reject_rows(
        is_treated & ((delays_ms < 0) | (delays_ms > MAX_DELAY_MS)),
        end_index,
        f"is not 0 to {MAX_DELAY_MS} ms after {table.names[start_index]}; check the run's clocks",
    )
    return delays_ms[is_treated]


def _find_column(table: TextTable, column: str) -> int:
    """Return the index of `column` in `table`, or else of the same name with another unit."""
    if not any(table.names):
        raise InputError(f"the table has no header; add a first row with the name {column}")
    expected, parsed = parse_column_name(column), list(map(parse_column_name, table.names))
    indices = [i for i, name in enumerate(parsed) if name == expected] or [
        i for i, name in enumerate(parsed) if name.words == expected.words
    ]
    if len(indices) != 1:
        raise InputError(
            f"{len(indices) or 'no'} columns match {column}; {table.describe_columns()}. "
            "Set `column` to one of them, or rename it"
        )
    return indices[0]
