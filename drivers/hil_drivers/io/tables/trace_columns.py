"""Select the time column and the position columns of a trace's table."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from hil_drivers.core.errors import InputError
from hil_drivers.io.common import MissingMetadataError
from hil_drivers.io.tables.headers import (
    MM_PER_UNIT,
    TIME_WORDS,
    find_axis,
    infer_directions,
    parse_column_name,
    split_words,
)
from hil_drivers.io.tables.parser import MAX_LISTED_COLUMNS, TextTable
from hil_drivers.io.tables.timestamps import has_timestamps, parse_timestamps_s
from hil_drivers.io.tables.validity import INVALID_WORDS, VALID_WORDS

NON_POSITION_WORDS = {"frame", "index", "sample", "no", "nr", "date", "is", "flag"}
NON_POSITION_WORDS |= VALID_WORDS | INVALID_WORDS
MAX_DECREASING_FRACTION = 0.01  # of a clock's steps, so that a corrupt row is reported as such


class TraceColumn(NamedTuple):
    """The column at `file_index`: its `name`, its `label` for messages, and the name's parts."""

    file_index: int
    name: str
    label: str
    words: tuple[str, ...]  # without the unit
    unit: str | None
    factor: float  # on the unit


def parse_columns(table: TextTable) -> list[TraceColumn]:
    """Return a `TraceColumn` for each name in `table`."""
    columns = [
        TraceColumn(index, name, table.get_label(index), *parse_column_name(name))
        for index, name in enumerate(table.names)
    ]
    all_words = {column.words for column in columns}

    def is_superior(column: TraceColumn) -> bool:
        """Return whether the final S of `column` is a direction, as in R, A, S, and not seconds."""
        return column.unit == "s" and all(
            any((*column.words, letter) in all_words for letter in pair) for pair in ("lr", "ap")
        )

    return [c._replace(words=(*c.words, "s"), unit=None) if is_superior(c) else c for c in columns]


def find_time_column(
    table: TextTable, columns: list[TraceColumn], key: int | str | None, has_time_unit: bool
) -> TraceColumn | None:
    """Return the one of `columns` that is the clock of `table`, or None if there is none.

    `key` is the name or index that the user configured. If `has_time_unit`, the clock of a table
    with no header is its first column.
    """
    if key is not None:
        if len(matches := _select_columns(columns, [key])) != 1:
            raise InputError(f"`time_column` is {key!r}; set it to one of: {_join_labels(columns)}")
        return matches[0]
    named = [c for c in columns if TIME_WORDS.intersection(c.words)]
    with_unit = [c for c in columns if c.unit in ("s", "ms")]
    stamped = [c for c in columns if has_timestamps(table, c.file_index)]
    candidates = [c for c in columns if c in named or c in with_unit or c in stamped]
    if not candidates:
        return columns[0] if has_time_unit and not any(table.names) else None
    if len(candidates) > 1:
        candidates = [c for c in candidates if _is_increasing(table, c)] or candidates
    named = [c for c in candidates if c in named]
    matches = [c for c in named if c in with_unit] or named or candidates
    if len(matches) > 1:
        raise MissingMetadataError(
            f"several columns look like time; set `time_column` to one of: {_join_labels(matches)}",
            time_column=None,
        )
    return matches[0]


def _is_increasing(table: TextTable, column: TraceColumn) -> bool:
    with suppress(InputError):
        index = column.file_index
        is_stamped = has_timestamps(table, index)
        values = parse_timestamps_s(table, index) if is_stamped else table.parse_column(index)
        steps = np.diff(values[~np.isnan(values)])
        return bool((steps < 0).sum() < MAX_DECREASING_FRACTION * (steps > 0).sum())
    return False


def find_position_columns(
    table: TextTable, columns: list[TraceColumn], keys: Sequence[int | str] | None
) -> list[TraceColumn]:
    """Return the one or three of `columns` of `table` that hold the position.

    `keys` are the names or indices that the user configured.
    """
    if keys is not None:
        matches = _select_columns(columns, keys)
        if len(set(matches)) == len(matches) == len(keys) in (1, 3):
            return matches
        reason = f"`columns` is {list(keys)}"
    else:
        matches = _infer_position_columns(columns)
        if matches and not _may_be_time(table, matches[0]):
            return matches
        reason = "it is not clear which columns hold the position"
    message = f"{reason}; set `columns` to one or three of: {_join_labels(columns)}"
    is_unspecified = columns and keys is None
    raise MissingMetadataError(message, columns=None) if is_unspecified else InputError(message)


def _join_labels(columns: list[TraceColumn]) -> str:
    return ", ".join(column.label for column in columns[:MAX_LISTED_COLUMNS]) or "none"


def _may_be_time(table: TextTable, column: TraceColumn) -> bool:
    """Return whether `column` is the first of `table`, unnamed and strictly increasing."""
    if column.file_index or column.name or len(table.line_numbers) < 3:
        return False
    return bool((np.diff(table.parse_column(0)) > 0).all())


def _select_columns(columns: list[TraceColumn], keys: Sequence[int | str]) -> list[TraceColumn]:
    """Return the `columns` that match each of `keys`: by index, by name, or else without a unit."""
    selected = []
    for key in map(str, keys):
        if key.strip().isdecimal():
            selected += [c for c in columns if c.file_index == int(key)]
        else:
            words = split_words(key)
            matches = [c for c in columns if split_words(c.name) == words]
            selected += matches or [c for c in columns if list(c.words) == words]
    return selected


def _infer_position_columns(columns: list[TraceColumn]) -> list[TraceColumn]:
    """Return the `columns` that are unambiguously positions, or [] if there are none."""
    if not any(column.name for column in columns):
        return columns if len(columns) in (1, 3) else []
    xyz = sorted((c for c in columns if c.words in (("x",), ("y",), ("z",))), key=lambda c: c.words)
    if [column.words[0] for column in xyz] == ["x", "y", "z"]:
        return xyz
    lengths = [column for column in columns if column.unit in MM_PER_UNIT]
    candidates = lengths or [c for c in columns if not NON_POSITION_WORDS.issuperset(c.words)]
    anatomical = [column for column in candidates if find_axis(column.words)]
    if len(anatomical) == 3 and infer_directions([column.words for column in anatomical]):
        return anatomical
    is_position = len(candidates) == 1 or _are_vector_components(candidates)
    return candidates if is_position and set(xyz) <= set(candidates) else []


def _are_vector_components(columns: list[TraceColumn]) -> bool:
    """Return whether there are three `columns` whose names differ only in x, y and z."""
    stems = [" ".join(column.words) for column in columns]
    if len(stems) != 3 or len(set(map(len, stems))) != 1:
        return False
    differences = [set(letters) for letters in zip(*stems, strict=True) if len(set(letters)) > 1]
    return differences == [set("xyz")]
