"""Convert a text file in a common encoding, or a workbook's first sheet, to text."""

import csv
import hashlib
from datetime import date
from io import BytesIO, StringIO
from pathlib import Path

from hil_drivers.core.errors import InputError

MAX_TABLE_BYTES = 250_000_000
# A table has too few letters to tell legacy code pages apart, so only Western ones are candidates.
ENCODINGS = ["utf_16", "utf_32", "cp1252", "latin_1"]
WORKBOOK_SIGNATURES = (b"PK\3\4", b"\xd0\xcf\x11\xe0")  # .xlsx and .ods; .xls
DOS_END_OF_FILE = "\x1a"


def read_text(path: Path) -> tuple[str, str]:
    """Return the text of the file at `path`, and the SHA-256 of its bytes.

    A workbook gives its first sheet as tab-separated text, with one line for each row.
    """
    with path.open("rb") as file:
        content = file.read(MAX_TABLE_BYTES + 1)
    if len(content) > MAX_TABLE_BYTES:
        raise InputError(f"the file is over {MAX_TABLE_BYTES / 1e6:g} MB; use a shorter table")
    convert = _convert_workbook if content.startswith(WORKBOOK_SIGNATURES) else _decode_text
    return convert(content), hashlib.sha256(content).hexdigest()


def _decode_text(content: bytes) -> str:
    try:
        text = content.decode("utf-8-sig")  # detection can mistake short UTF-8 text for cp1252
    except UnicodeDecodeError:
        from charset_normalizer import from_bytes  # slow to import

        text = str(from_bytes(content, cp_isolation=ENCODINGS, threshold=float("inf")).best() or "")
    if "\0" in text:
        raise InputError("the file is neither text nor a workbook; save the table as CSV UTF-8")
    return text.rstrip(DOS_END_OF_FILE)


def _convert_workbook(content: bytes) -> str:
    from python_calamine import CalamineError, load_workbook

    try:
        sheet = load_workbook(BytesIO(content)).get_sheet_by_index(0, load_merged_cells=False)
        rows = sheet.to_python()
    except CalamineError:
        raise InputError(
            "the file is an archive, or a corrupt or encrypted workbook; save the table as CSV"
        ) from None
    if sheet.start is None:
        raise InputError("the workbook's first sheet is empty; move the table's sheet to the front")
    text = StringIO()
    csv.writer(text, delimiter="\t").writerows(map(_format_cell, row) for row in rows)
    return "\n" * sheet.start[0] + text.getvalue()


def _format_cell(value: object) -> str:
    """Return `value` on one line. A workbook stores integers as floats, so `.0` is removed."""
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if type(value) is date:  # how the library returns a timestamp at midnight
        return f"{value} 00:00:00"
    return " ".join(str(value).split())
