"""Tests of text encodings and workbooks."""

from zipfile import ZipFile

import numpy as np
import pytest

from hil_drivers.core.errors import InputError
from hil_drivers.io.tables.decoding import read_text
from hil_drivers.io.tables.parser import read_table

WORKBOOK_PARTS = {
    "_rels/.rels": '<Relationships><Relationship Id="w" Target="xl/workbook.xml" Type="http://'
    'schemas.openxmlformats.org/officeDocument/2006/relationships/officeDocument"/></Relationships>',
    "xl/workbook.xml": '<workbook xmlns:r="r"><sheets><sheet name="a" r:id="s"/></sheets>'
    "</workbook>",
    "xl/_rels/workbook.xml.rels": '<Relationships><Relationship Id="s" Type="/worksheet" '
    'Target="worksheets/a.xml"/></Relationships>',
}


def write_workbook(path, values_by_cell):
    cells = "".join(
        f'<c r="{cell}" t="{"str" if isinstance(value, str) else "n"}"><v>{value}</v></c>'
        for cell, value in values_by_cell.items()
    )
    sheet = f"<worksheet><sheetData><row>{cells}</row></sheetData></worksheet>"
    with ZipFile(path, "w") as archive:
        for name, content in (WORKBOOK_PARTS | {"xl/worksheets/a.xml": sheet}).items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_random_text_round_trips_in_each_encoding(tmp_path, encoding):
    rng = np.random.default_rng(0)
    for _ in range(10):
        text = "".join(rng.choice(list("Müller °µé"), 8)) + "\n" + "0.1,2.5\n" * rng.integers(500)
        (tmp_path / "table.csv").write_bytes(text.encode(encoding))
        assert read_text(tmp_path / "table.csv")[0] == text


def test_workbook_keeps_exact_values_and_row_numbers(tmp_path):
    values = np.random.default_rng(0).normal(size=3) * [1e-9, 1, 1e9]
    cells = {"B2": "Session 1", "B4": "frame", "C4": "x,\nmm"}
    for index, value in enumerate(values):
        cells |= {f"B{index + 5}": index, f"C{index + 5}": value}
    table = read_table(write_workbook(tmp_path / "table.xlsx", cells))
    assert (table.names, table.line_numbers) == (["frame", "x, mm"], [5, 6, 7])
    assert table.columns[0] == ["0", "1", "2"]
    np.testing.assert_array_equal(table.parse_column(1), values)


def test_empty_first_sheet_is_refused(tmp_path):
    with pytest.raises(InputError, match="first sheet is empty"):
        read_table(write_workbook(tmp_path / "table.xlsx", {}))
