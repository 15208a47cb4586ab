"""Parse numeric tables from delimited text, detecting the delimiter, header and decimal mark."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import repeat, takewhile, zip_longest
from pathlib import Path
from statistics import median_high, median_low

import numpy as np

from hil_drivers.core.arrays import BoolArray, FloatArray
from hil_drivers.core.errors import InputError
from hil_drivers.io.common import mask_control_characters
from hil_drivers.io.tables.decoding import read_text
from hil_drivers.io.tables.headers import append_unit, is_recognized_header

SAMPLE_ROWS = 200  # the dialect and header are detected from this many rows
MAX_LABEL_LENGTH, MAX_LISTED_COLUMNS = 60, 20
MISSING_VALUES = {"", "nan", "na", "n/a", "#n/a", "null"}
NUMBER = re.compile(r"\s*[-+−]?(\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?\s*", re.IGNORECASE)
THOUSANDS_GROUP = re.compile(r"\s*[-+−]?[1-9]\d{0,2}[.,]\d{3}\b")  # as in 1,234 or 1.234
# A comma that cannot be a thousands separator, as it could in 1,234.
DECIMAL_COMMA = re.compile(r"\s*[-+−]?(?![1-9]\d{0,2},\d{3}\s*$)\d*,\d+([eE][-+]?\d+)?\s*")
COMMA_NUMBERS = re.compile(r"([-+−]?\d+(,\d+)?([eE][-+]?\d+)?(\s+|$))+")
COMMENT = re.compile(r"^#(?![A-Z/0]+[!?]|N/A)\s*")  # not a spreadsheet's #N/A or #DIV/0!
DIGIT, QUOTED_CELL = re.compile(r"\d"), re.compile(r'"[^"]*"')
TIMESTAMP = re.compile(
    r"(?:(?P<date>[^:]{5,30}?\d)(?:[T_]|,?\s+))?"
    r"(?:(?P<hours>\d{1,3}):)?(?P<minutes>\d{1,4}):(?P<seconds>[0-5]?\d)"
    r"(?:[.,](?P<fraction>\d+)|:(?P<milliseconds>\d{3}))?\s*(?P<meridiem>[AP]M)?"
    r"\s*(?:Z|UTC|(?P<offset_hours>[-+]\d\d):?(?P<offset_minutes>\d\d)?)?",
    re.IGNORECASE,
)
SPACE_AFTER_DATE = re.compile(r"(?<=[-./]\d\d) (?=\d\d?:\d\d)|(?<=[-./]\d{4}) (?=\d\d?:\d\d)")
UNIT_CELL = re.compile(r"[(\[]?(([\d.,/]+\s?)?(s|sec|[mµun]s|[mcµu]?m)|px|deg|-|)[)\]]?")


@dataclass(frozen=True, eq=False)
class TextTable:
    """The cells of a table as text, by column, with the file's hash."""

    titles: list[str]  # the lines above the header
    names: list[str]  # one for each column, empty where there is none
    columns: list[list[str]]
    line_numbers: list[int]  # of each row in the file, counted from 1
    sha256: str

    def parse_column(self, column: int) -> FloatArray:
        """Return the cells of index `column` as floats, with NaN for missing values.

        Raise `InputError` for a cell that is ambiguous or not a finite number.
        """
        cells = self.columns[column]
        text = "\0".join(cells).replace("−", "-")
        decimal_mark, other_mark = ",." if self._has_decimal_commas else ".,"
        if other_mark in text:
            self.reject_rows(
                np.array(
                    [other_mark in cell and bool(THOUSANDS_GROUP.match(cell)) for cell in cells]
                ),
                column,
                "is ambiguous; "
                f"write every decimal as 1{decimal_mark}5, with no thousands separators",
            )
        normalized = text.replace(",", ".").replace("_", "?").split("\0")  # float() accepts 1_0
        try:
            values = np.array(normalized, np.float64)
        except ValueError:
            values = np.array([_parse_cell(cell) for cell in normalized])
        self.reject_rows(np.isinf(values), column, "is not a finite number; correct it")
        return values

    def reject_rows(self, is_invalid: BoolArray, column: int, message: str) -> None:
        """Raise `InputError` for the first row where `is_invalid` is true, if there is one.

        The error gives the line number and the cell at index `column`, followed by `message`.
        """
        if is_invalid.any():
            row = is_invalid.argmax()
            cell = self.columns[column][row].strip()[:40]
            may_be_title = not self.has_header and re.search(r"[^\W\d]{2}", cell)
            raise InputError(
                f"line {self.line_numbers[row]}: {'the text' if may_be_title else repr(cell)} "
                f"in column {self.get_label(column)} {message}"
            )

    def get_label(self, column: int) -> str:
        """Return the name at index `column` for a message, or the index if it may be a title's."""
        return (self.has_header and self.names[column][:MAX_LABEL_LENGTH]) or str(column)

    def describe_columns(self) -> str:
        """Return a clause for an error message that lists the columns."""
        if not self.has_header:
            return f"the table has {len(self.names)} column(s) and no recognised header"
        labels = map(self.get_label, range(min(len(self.names), MAX_LISTED_COLUMNS)))
        return f"the columns are {', '.join(labels)}"

    @cached_property
    def has_header(self) -> bool:
        """Whether `names` are evidently a header. Otherwise no message may quote them."""
        return is_recognized_header(self.names)

    @cached_property
    def _has_decimal_commas(self) -> bool:
        with_commas = (cells for cells in self.columns if "," in "".join(cells))
        return any(any(map(DECIMAL_COMMA.fullmatch, cells)) for cells in with_commas)


def read_table(path: Path, max_rows: int | None = None) -> TextTable:
    """Read the table at `path`, or only its first `max_rows` rows of data."""
    return parse_table(*read_text(path), max_rows)


def parse_table(text: str, sha256: str, max_rows: int | None = None) -> TextTable:
    """Parse `text`, or only its first `max_rows` rows of data; `sha256` is its file's hash."""
    lines, line_numbers = _extract_content_lines(text)
    sample_lines = [COMMENT.sub("", line) for line in lines[:1]] + lines[1:SAMPLE_ROWS]
    delimiter = _detect_delimiter(sample_lines)
    rows = [_split_sample_line(line, delimiter) for line in sample_lines]
    title_count, names, start = _detect_header(rows, delimiter)
    widths = [len(row) for row in rows[start:]]
    if delimiter == " " and widths[-1] > len(names) and SPACE_AFTER_DATE.search(lines[-1]):
        lines = [SPACE_AFTER_DATE.sub("T", line) for line in lines]  # one cell, not two
        widths = [width - 1 for width in widths]
    names = [mask_control_characters(" ".join(n.split())) for n in names] or [""] * max(widths)
    min_width = len(names) if delimiter == " " else min(median_high(widths), len(names))
    body = slice(start, max_rows and start + max_rows)
    cells = _split_data_rows(lines[body], line_numbers[body], delimiter, min_width, len(names))
    columns = [cells[column :: len(names)] for column in range(len(names))]
    return TextTable(sample_lines[:title_count], names, columns, line_numbers[body], sha256)


def _extract_content_lines(text: str) -> tuple[list[str], list[int]]:
    """Return the lines of `text` that are neither blank nor comments, and their line numbers."""
    lines = text.splitlines()
    indices = [index for index, line in enumerate(lines) if line.strip(" \t\xa0,;|")]
    if "#" in text:
        # Keep only the last of the leading comments, because it may be the header.
        comments = {index for index in indices if COMMENT.match(lines[index])}
        leading_comments = list(takewhile(comments.__contains__, indices))
        header = [
            index
            for index in leading_comments[-1:]
            if not any(map(NUMBER.fullmatch, lines[index].split()))
        ]
        indices = header + [index for index in indices if index not in comments]
    return [lines[index] for index in indices], [index + 1 for index in indices]


def _parse_cell(cell: str) -> float:
    """Return `cell` as a float: NaN for a missing value, and infinity for any other non-number."""
    try:
        return float(cell)
    except ValueError:
        return np.nan if cell.strip().lower() in MISSING_VALUES else np.inf


def _detect_delimiter(sample_lines: list[str]) -> str:
    """Return the delimiter of most of the later `sample_lines`; the first ones may be titles."""
    numeric = [line.strip() for line in sample_lines if DIGIT.search(line)]
    sample = [QUOTED_CELL.sub("0", line) for line in numeric[len(numeric) // 2 :]]
    candidates = (
        s for s in ";\t|," if 2 * sum(s in line for line in sample) >= max(len(sample), 1)
    )
    delimiter = next(candidates, " ")
    if delimiter != "," or not all(map(COMMA_NUMBERS.fullmatch, sample)):
        return delimiter
    if any(" " in line for line in sample):
        return " "
    # Only the header can tell whether 1,5 is one number or two.
    text_lines = [line for line in sample_lines if re.search(r"[a-df-zA-DF-Z]", line)]
    if not text_lines:
        raise InputError(f"{sample[0]!r} may be one number or two; add a header row")
    return "," if re.search(r",(?! (mm|cm|m)\b)", text_lines[-1]) else " "


def _split_rows(lines: list[str], delimiter: str) -> Iterator[list[str]]:
    if delimiter == " ":
        lines = [line.replace("\t", " ").strip() for line in lines]
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _split_sample_line(line: str, delimiter: str) -> list[str]:
    """Split `line` at `delimiter` into stripped cells, dropping blank cells at the end."""
    if delimiter == " " and ("(" in line or "[" in line):
        line = re.sub(r"(?<=\w) (?=[(\[])", "", line)  # keep "Time (s)" together
        line = re.sub(r"[(\[][^()\[\]]*[)\]]", lambda unit: unit[0].replace(" ", "\xa0"), line)
    cells = [
        cell.strip() for cell in next(_split_rows([line[: csv.field_size_limit()]], delimiter))
    ]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _detect_header(rows: list[list[str]], delimiter: str) -> tuple[int, list[str], int]:
    """Return the number of title `rows`, any column names, and the first data row's index."""
    number_counts = [len([*filter(NUMBER.fullmatch, row)]) for row in rows]
    for column, cell in enumerate(rows[-1] if rows else ()):
        if TIMESTAMP.fullmatch(cell):  # in a column of clock times, each counts as a number
            for index, row in enumerate(rows):
                number_counts[index] += any(map(TIMESTAMP.fullmatch, row[column : column + 1]))
    first = _find_first_full_row(rows, number_counts)
    # Rows between the header and the first full row count as data, so none is dropped silently.
    text_rows = [
        i
        for i in range(first)
        if not number_counts[i] and {c.lower() for c in rows[i]} - MISSING_VALUES
    ]
    if not text_rows:
        return 0, [], 0
    index = text_rows[-1]
    names = rows[index]
    if index and len(rows[index - 1]) >= len(names) and all(map(UNIT_CELL.fullmatch, names)):
        with_units = zip_longest(rows[index - 1], names, fillvalue="")
        return index - 1, [append_unit(*pair) for pair in with_units], index + 1
    if len(names) == 1 < number_counts[first]:
        return index + 1, [], index + 1
    is_one_name = delimiter == " " and len(rows[first]) == 1
    return index, [" ".join(names)] if is_one_name else names, index + 1


def _find_first_full_row(rows: list[list[str]], number_counts: list[int]) -> int:
    """Return the index of the first of `rows` that has the typical mix of numbers and text.

    It has at least the median of `number_counts`, and at most the median count of other cells.
    """
    if not any(number_counts):
        raise InputError("the file has no rows of numbers; use a table with one sample per row")
    median_count = median_high(filter(None, number_counts))
    text_counts = {
        index: len(rows[index]) - count
        for index, count in enumerate(number_counts)
        if count >= median_count
    }
    median_text_count = median_low(text_counts.values())
    return next(index for index, count in text_counts.items() if count <= median_text_count)


def _split_data_rows(
    lines: list[str], line_numbers: list[int], delimiter: str, min_width: int, width: int
) -> list[str]:
    """Return all cells of `lines` in row order.

    Rows of at least `min_width` are padded to `width`.
    """
    text = delimiter.join(lines)
    is_plain = not any(character in text for character in '" ')
    if is_plain and set(map(str.count, lines, repeat(delimiter))) == {width - 1} != {0}:
        return text.split(delimiter)  # twice as fast as `csv`
    cells: list[str] = []
    try:
        for line_number, row in zip(line_numbers, _split_rows(lines, delimiter), strict=True):
            if len(row) != width:
                if len(row) < min_width or "".join(row[width:]).strip():
                    raise InputError(
                        f"line {line_number} has {len(row)} cell(s) where {width} are expected; "
                        "give every row and the header the same columns"
                    )
                row = (row + [""] * width)[:width]
            cells += row
    except csv.Error, ValueError:  # an unclosed quote consumes the following lines
        line_number = next(
            (n for n, line in zip(line_numbers, lines, strict=True) if line.count('"') % 2), 0
        )
        reason = (
            f"line {line_number} has an unclosed quote"
            if line_number
            else "a cell exceeds the CSV field size limit"
        )
        raise InputError(f"{reason}; keep each row short and on one line") from None
    return cells
