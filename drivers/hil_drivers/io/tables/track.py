"""Read a reference track: the pixel positions of landmarks in the frames of a cine."""

from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np

from hil_drivers.core.arrays import AnyArray, FloatArray, IntArray
from hil_drivers.core.errors import InputError
from hil_drivers.io.cine.reader import Cine
from hil_drivers.io.common import prefix_errors_with_path
from hil_drivers.io.frames import MAX_SIDE_PX
from hil_drivers.io.tables.headers import split_words
from hil_drivers.io.tables.parser import TextTable, read_table
from hil_drivers.io.tables.validity import find_flagged_rows

COLUMNS = ("frame", "time_s", "slice", "point", "row_px", "col_px")
MAX_POINTS = 1000
TIME_TOLERANCE_FRAMES = 1 / 3


@dataclass(frozen=True, eq=False)
class ReferenceTrack:
    """The position of each landmark in each frame of a cine."""

    points_px: FloatArray  # (frames, points, 2) as (row, col), NaN in gaps
    point_ids: tuple[int, ...]  # increasing
    sha256: str


@dataclass(frozen=True, eq=False)
class TrackRows:
    """The rows of a track file, before they are matched to the frames of a cine."""

    key_column: str  # "frame" or "time_s": the column that `key_values` come from
    key_values: FloatArray
    point_ids: IntArray
    positions_px: FloatArray
    slice_ids: list[int]  # the distinct values of the column `slice`, if there is one


def read_track_rows(path: Path) -> TrackRows:
    """Read the rows of the track at `path` without checking them against a cine."""
    with prefix_errors_with_path(path):
        table = read_table(path)
        column_indices = _find_columns(table)
        key_column = "frame" if "frame" in column_indices else "time_s"
        key_values, point_ids = (
            table.parse_column(column_indices[key_column]),
            _read_point_ids(table, column_indices),
        )
        table.reject_rows(
            np.isnan(key_values), column_indices[key_column], "is missing; fill it in"
        )
        slices = _read_integers(table, column_indices.get("slice"))
        keys = np.column_stack([key_values, point_ids, slices])
        _check_unique_keys(table, column_indices, keys)
        return TrackRows(
            key_column,
            key_values,
            point_ids,
            _read_positions_px(table, column_indices, (MAX_SIDE_PX, MAX_SIDE_PX)),
            np.unique(slices).tolist() if "slice" in column_indices else [],
        )


def read_track(path: Path, cine: Cine, slice_id: int | None = None) -> ReferenceTrack:
    """Read the track at `path`, and match its rows to the frames of `cine`.

    If the table has a column `slice`, a `slice_id` selects the rows with that value.
    """
    with prefix_errors_with_path(path):
        table = read_table(path)
        column_indices = _find_columns(table)
        if slice_id is not None and "slice" in column_indices:
            if not (is_kept := _read_integers(table, column_indices["slice"]) == slice_id).any():
                raise InputError(f"no row has slice {slice_id}, which holds the target")
            columns = [list(compress(cells, is_kept)) for cells in table.columns]
            lines = list(compress(table.line_numbers, is_kept))
            table = replace(table, columns=columns, line_numbers=lines)
        frames = _read_frame_indices(table, column_indices, cine.times_s)
        point_ids, point_indices = np.unique(
            _read_point_ids(table, column_indices), return_inverse=True
        )
        if len(point_ids) > MAX_POINTS:
            raise InputError(f"the track has {len(point_ids)} points; the limit is {MAX_POINTS}")
        _check_unique_keys(table, column_indices, frames * len(point_ids) + point_indices)
        points_px = np.full((len(cine.frames), len(point_ids), 2), np.nan)
        points_px[frames, point_indices] = _read_positions_px(
            table, column_indices, cine.frames.shape[1:]
        )
    return ReferenceTrack(points_px, tuple(point_ids.tolist()), table.sha256)


def _find_columns(table: TextTable) -> dict[str, int]:
    names = ["_".join(split_words(name)) for name in table.names]
    column_indices = {name: names.index(name) for name in COLUMNS if name in names}
    if not (
        {"row_px", "col_px"} <= column_indices.keys()
        and column_indices.keys() & {"frame", "time_s"}
    ):
        raise InputError(
            f"{table.describe_columns()}; "
            "name them frame or time_s, row_px, col_px and optionally point"
        )
    if repeated := [name for name in column_indices if names.count(name) > 1]:
        raise InputError(f"the table has more than one column {repeated[0]}; keep one")
    return column_indices


def _read_point_ids(table: TextTable, column_indices: dict[str, int]) -> IntArray:
    return _read_integers(table, column_indices.get("point"))


def _read_integers(table: TextTable, column: int | None) -> IntArray:
    if column is None:
        return np.zeros(len(table.line_numbers), np.int64)
    values = table.parse_column(column)
    is_invalid = (values != values.round()) | (abs(values) > 1e9)
    table.reject_rows(is_invalid, column, "is not an integer of up to 9 digits; correct it")
    return values.astype(np.int64)


def _read_frame_indices(
    table: TextTable, column_indices: dict[str, int], frame_times_s: FloatArray
) -> IntArray:
    """Return the frame index of each row of `table`, checked against the cine's `frame_times_s`."""
    remedy = "count from 0 at the first frame, and check that the track is of this cine"
    times_s = table.parse_column(column_indices["time_s"]) if "time_s" in column_indices else None
    if "frame" in column_indices:
        frames = _read_integers(table, column_indices["frame"])
        is_outside = (frames < 0) | (frames >= len(frame_times_s))
        table.reject_rows(
            is_outside,
            column_indices["frame"],
            f"is outside frames 0 to {len(frame_times_s) - 1}; {remedy}",
        )
    else:
        assert times_s is not None
        table.reject_rows(np.isnan(times_s), column_indices["time_s"], "is not a time; fill it in")
        frames = np.searchsorted((frame_times_s[:-1] + frame_times_s[1:]) / 2, times_s)
    if times_s is not None:
        is_invalid = abs(times_s - frame_times_s[frames]) > TIME_TOLERANCE_FRAMES * np.median(
            np.diff(frame_times_s)
        )
        frame = frames[is_invalid.argmax()]
        message = f"is not the time of frame {frame}, {frame_times_s[frame]:.4f} s; {remedy}"
        table.reject_rows(is_invalid, column_indices["time_s"], message)
    return frames


def _check_unique_keys(table: TextTable, column_indices: dict[str, int], keys: AnyArray) -> None:
    is_repeated = np.ones(len(keys), bool)
    is_repeated[np.unique(keys, return_index=True, axis=0)[1]] = False
    column = column_indices["frame" if "frame" in column_indices else "time_s"]
    table.reject_rows(is_repeated, column, "repeats a frame; give one row for each frame and point")


def _read_positions_px(
    table: TextTable, column_indices: dict[str, int], shape: tuple[int, ...]
) -> FloatArray:
    """Return the (row, col) of each row of `table`, inside an image of `shape` or NaN for a gap."""
    columns = column_indices["row_px"], column_indices["col_px"]
    positions_px = np.column_stack([table.parse_column(column) for column in columns])
    positions_px[find_flagged_rows(table, columns)] = np.nan
    for column, values, size in zip(columns, positions_px.T, shape, strict=True):
        message = f"is outside the image (0 to {size - 1}); give pixels of this cine"
        table.reject_rows((values < -0.5) | (values > size - 0.5), column, message)
    is_gap = np.isnan(positions_px).any(axis=1)
    if is_gap.all():
        raise InputError("every row is a gap; fill in row_px and col_px")
    positions_px[is_gap] = np.nan
    return positions_px
