"""A run's frames.csv, with a row for each frame."""

import csv
import sys
from collections.abc import Callable, Sequence
from itertools import takewhile
from operator import attrgetter
from pathlib import Path
from typing import Any

from hil.recording.migrations import DEFAULT_FRAME_CELLS
from hil.recording.record import FrameRecord, FrameStatus

# By stored name, which must not change: the field of `FrameRecord`, and its type.
COLUMNS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "frame": ("index", int),
    "acquired_ns": ("acquired_ns", int),
    "sent_ns": ("sent_ns", int),
    "fate": ("status", FrameStatus),
    "arrived_ns": ("arrived_ns", int),
    "started_ns": ("started_ns", int),
    "commanded_ns": ("commanded_ns", int),
    "acted_ns": ("acted_ns", int),
    "compute_ms": ("compute_ms", float),
    "x_mm": ("x_mm", float),
    "y_mm": ("y_mm", float),
    "z_mm": ("z_mm", float),
    "row_px": ("row_px", float),
    "col_px": ("col_px", float),
    "confidence": ("confidence", float),
    "slice": ("slice", int),
    "slice_shift_mm": ("slice_shift_mm", float),
}
_get_cells = attrgetter(*(field for field, _ in COLUMNS.values()))


class FrameCsvWriter:
    """Creates the file at `path`, which grows during the run so that a kill loses little."""

    def __init__(self, path: Path) -> None:
        self._path, self._row_count = path, 0
        path.write_text(",".join(COLUMNS) + "\n", encoding="utf-8", newline="")

    def append_frames(self, frames: Sequence[FrameRecord], is_finished: bool = False) -> None:
        """Append the new `frames` that are final, or all the new ones if the run `is_finished`."""
        new = list(takewhile(lambda f: is_finished or f.is_final, frames[self._row_count :]))
        # If the write fails, the file may end in mid-row, and nothing must follow that.
        row_count, self._row_count = self._row_count + len(new), sys.maxsize
        with self._path.open("a", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows(map(_get_cells, new))
        self._row_count = row_count


def read_frames(path: Path) -> list[FrameRecord]:
    """Read the complete rows of the file at `path`. A kill may have truncated the last one."""
    rows = csv.DictReader(path.read_text(encoding="utf-8").split("\n")[:-1])
    return [_parse_row(DEFAULT_FRAME_CELLS | row) for row in rows]


def _parse_row(row: dict[str, str]) -> FrameRecord:
    values: dict[str, Any] = {
        field: None if row[name] == "" else convert(row[name])
        for name, (field, convert) in COLUMNS.items()
    }
    return FrameRecord(**values)
