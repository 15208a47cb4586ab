"""Tests of the phased-array element table reader."""

import numpy as np
import pytest

from hil_drivers.core.errors import InputError
from hil_drivers.io.tables.elements import read_elements

ROWS = "30,-100,0\n-30,-100,0\n0,-100,40\n0,-100,-40\n"


def write_and_read_elements(directory, text):
    (directory / "array.csv").write_text(text)
    return read_elements(directory / "array.csv", 3)


@pytest.mark.parametrize(
    "header", ["", "x,y,z\n", "x_mm,y_mm,z_mm\nmm,mm,mm\n", "X (mm),Y (mm),Z (mm)\n"]
)
def test_read_elements_uses_default_radius_without_radius_column(tmp_path, header):
    elements = write_and_read_elements(tmp_path, header + ROWS)
    assert elements.centres_mm[[0, 3]].tolist() == [[30, -100, 0], [0, -100, -40]]
    assert elements.radii_mm.tolist() == [3] * 4


def test_read_elements_finds_columns_by_name(tmp_path):
    rows = "".join(f"{i},{i + 1},{row}\n" for i, row in enumerate(ROWS.split()))
    elements = write_and_read_elements(tmp_path, "element,radius_mm,z_mm,y_mm,x_mm\n" + rows)
    np.testing.assert_array_equal(elements.centres_mm[0], [0, -100, 30])
    assert elements.radii_mm.tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y,z\n0,-100,0", "table has 1 element"),
        ("x_cm,y_cm,z_cm\n" + ROWS, "the columns are x_cm"),
        ("x,y,z,diameter\n" + ROWS.replace("\n", ",6\n"), "the columns are"),
        ("x,y,z\n" + ROWS + "9,,9", "line 6: .* is missing"),
        ("x,y,z\n" + ROWS.replace("-100", "-0.1"), "line 2: .* not 50 to 500 mm"),
        ("x,z,y\n" + ROWS, "line 2: .* the beam runs along"),
        ("x,y,z\n" + ROWS.replace("-30,", "90,"), "centroid is 17° off"),
        ("x,y,z\n" + ROWS + "35,-100,0", "lines 2 and 6 overlap"),
        ("x,y,z,radius\n" + ROWS.replace("\n", ",0\n"), "line 2: .* is not 0.1 to 20 mm"),
    ],
)
def test_read_elements_error_names_file_and_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=f"array.csv: .*{message}"):
        write_and_read_elements(tmp_path, text)
