"""Write CSV files."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from hil_drivers.core.arrays import AnyArray

NUMBER_PATTERN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
CHUNK_ROW_COUNT = 10_000


def write_numbers(path: Path, formats: Mapping[str, str], *columns: AnyArray) -> None:
    """Write numeric `columns` to the CSV file `path`; a 2D array holds several columns.

    `formats` maps each column's name to its %-format.
    """
    row_format = ",".join(formats.values()) + "\n"
    with path.open("w", encoding="utf-8") as file:
        file.write(",".join(formats) + "\n")
        for start in range(0, len(columns[0]), CHUNK_ROW_COUNT):
            chunk = np.column_stack([column[start : start + CHUNK_ROW_COUNT] for column in columns])
            file.write(row_format * len(chunk) % tuple(chunk.ravel().tolist()))


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    """Write the named `columns` of `rows` to `path`, with None as an empty cell.

    Text that a spreadsheet would evaluate as a formula is escaped.
    """
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(_escape_formula, columns))
        writer.writerows([_escape_formula(row.get(column)) for column in columns] for row in rows)


def _escape_formula(cell: object) -> object:
    """Prefix `cell` with an apostrophe if it is text that starts like a spreadsheet formula."""
    if not isinstance(cell, str) or NUMBER_PATTERN.fullmatch(cell):
        return cell
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
