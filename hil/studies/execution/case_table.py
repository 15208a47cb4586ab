"""Read a table of cases: one row for each patient, and one column for each scenario key."""

import csv
import re
from io import StringIO
from itertools import zip_longest
from pathlib import Path

from hil.errors import InputError
from hil.recording.redaction import label_path, number_duplicates
from hil_drivers.core.options import suggest_choice
from hil_drivers.io.common import prefix_errors_with_path
from hil_drivers.io.tables.decoding import read_text
from hil_drivers.io.tables.parser import DECIMAL_COMMA
from hil_scenarios.config.layers import NULL_SPELLINGS, PLUGIN_SEPARATOR, join_path
from hil_scenarios.config.schema import Scenario

KEY_BY_COLUMN = {
    "cine": "scanner.file",
    "track": "reference.file",
    "mask": "target.file",
    "trace": "breathing.file",
    "plan": "plan.file",
}
NAME_COLUMNS = ("case", "patient", "name", "id")
IGNORED_PREFIXES = ("note", "comment", "remark")
DELIMITERS = ",;\t|"
MAX_CASES = 1000
MAX_TITLE_LINES = 50
CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")
COMMENT_CELL = re.compile(r"#(?!\d|[A-Z/0]+[!?]|N/A)")  # not "#1", nor a spreadsheet's error

type NumberedRow = tuple[int, list[str]]  # the line number and the cells


def read_case_table(path: Path) -> dict[str, dict[str, object]]:
    """Return the overrides of each case in the table at `path`, by the case's name.

    Files are relative to the table's directory. Raises `InputError` for an invalid table.
    """
    with prefix_errors_with_path(path):
        delimiter, ((_, header), *rows) = _split_table(read_text(path)[0])
        if not 1 <= len(rows) <= MAX_CASES:
            raise InputError(f"the table has {len(rows):,} cases; give 1 to {MAX_CASES:,}")
        columns = _parse_header(header)
        names, cases = [], []
        for line_number, cells in rows:
            try:
                name, case = _parse_row(columns, cells, path.parent, delimiter)
            except InputError as error:
                raise InputError(f"line {line_number}: {error}") from None
            if "case" in columns and name in names:
                raise InputError(f"line {line_number}: the case {name} is listed twice; rename one")
            names.append(name)
            cases.append(case)
    return dict(zip(number_duplicates(names), cases, strict=True))


def _split_table(text: str) -> tuple[str, list[NumberedRow]]:
    """Return the delimiter of `text`, and its header and data rows. Titles are left out.

    The header is the earliest line with the most known columns.
    """
    lines = StringIO(text, newline=None).readlines()
    candidates = (
        (sum(map(_is_known_column, line.split(delimiter))), -index, -DELIMITERS.index(delimiter))
        for index, line in enumerate(lines[:MAX_TITLE_LINES])
        for delimiter in DELIMITERS
    )
    known_count, negated_start, negated_choice = max(candidates, default=(0, 0, 0))
    if not known_count:
        raise InputError(
            f"no line is a header; name the columns case, {', '.join(KEY_BY_COLUMN)} or scenario "
            "keys, and separate them with commas, semicolons or tabs"
        )
    start, delimiter = -negated_start, DELIMITERS[-negated_choice]
    rows: list[NumberedRow] = []
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line_number = start + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and not (rows and COMMENT_CELL.match(cells[0])):
                rows.append((line_number, cells))
            line_number = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {line_number} has an unclosed or stray quote ({error})") from None
    return delimiter, rows


def _normalize_column(title: str) -> str:
    """Return the column `title` as "case", as "notes" or as a dotted key."""
    title = re.sub(r"[\s-]+", "_", title.strip().strip('"# '))
    name = re.sub(r"_(file|path|name|id)$", "", title.lower())
    if name in NAME_COLUMNS:
        return "case"
    if name.startswith(IGNORED_PREFIXES):
        return "notes"
    is_uniform = title in (title.upper(), title.title(), title.capitalize())
    keeps_case = "." in title and not is_uniform  # for a plug-in's option, such as servo.Kp
    return KEY_BY_COLUMN.get(name) or (title if keeps_case else title.lower())


def _is_known_column(title: str) -> bool:
    key = _normalize_column(title)
    is_key = re.fullmatch(r"[\w.]+", key) and key.partition(".")[0] in Scenario.model_fields
    return key == "case" or bool(is_key)


def _parse_header(header: list[str]) -> list[str]:
    """Return the key of each column of `header`: "case" for the names, or "" if it has no title."""
    columns = list(map(_normalize_column, header))
    for title, key in zip(header, columns, strict=True):
        if key in ("", "notes"):
            continue
        if not _is_known_column(title):
            hint = suggest_choice(key, ["case", *KEY_BY_COLUMN])
            raise InputError(
                f"the column {title!r:.40} is not a scenario key, such as reference.point. To have "
                f'it ignored, start its title with "note". Otherwise, {hint}'
            )
        if columns.count(key) > 1:
            raise InputError(f"two columns give {key}; keep one")
    return columns


def _parse_row(
    columns: list[str], cells: list[str], directory: Path, delimiter: str
) -> tuple[str, dict[str, object]]:
    """Return the name and the overrides in `cells`. Without a name, the first file gives one."""
    if any(cell and not key for key, cell in zip_longest(columns, cells)):
        raise InputError("a cell has no column title; put quotes around a cell that has a comma")
    if any(columns[len(cells) :]):
        raise InputError(f"it has {len(cells)} cell(s) where {len(columns)} are expected")
    row = {k: cell for k, cell in zip(columns, cells, strict=False) if k != "notes"}
    name = row.pop("case", None)
    if name == "":
        raise InputError("the case has no name; fill it in")
    if name and CONTROL_CHARACTER.search(name):
        raise InputError(f"the name {name!r:.40} has a line break or another control character")
    case: dict[str, object] = {}
    for key, cell in row.items():
        if key.endswith(".file"):  # an empty cell must not inherit another patient's file
            is_empty = cell.lower() in NULL_SPELLINGS
            case[key] = None if is_empty else _resolve_file(cell, directory)
        elif PLUGIN_SEPARATOR in cell and key.endswith(".kind"):
            case[key] = str(join_path(directory, cell))
        elif cell:
            has_decimal_comma = delimiter != "," and DECIMAL_COMMA.fullmatch(cell)
            case[key] = cell.replace(",", ".") if has_decimal_comma else cell
    files = (str(file) for key, file in case.items() if key.endswith(".file") and file)
    return name or next(map(label_path, files), "case"), case


def _resolve_file(cell: str, directory: Path) -> str:
    path = join_path(directory, cell.replace("\\", "/"))
    if not path.exists():
        raise InputError(f"{path}: no such file; give its path from the table's directory")
    return str(path.resolve())
