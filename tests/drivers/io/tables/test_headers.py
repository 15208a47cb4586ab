"""Tests of the interpretation of column names."""

import numpy as np
import pytest

from hil_drivers.io.tables.headers import infer_directions, parse_column_name


@pytest.mark.parametrize(
    ("name", "unit", "factor"),
    [
        ("Amplitude [0,1 mm]", "mm", 0.1),
        ("Amplitude (1/10 mm)", "mm", 0.1),
        ("Amplitude (mm/100)", "mm", 0.01),
        ("Amplitude (10^-4 m)", "m", 1e-4),
        ("Amplitude (10⁻⁴ m)", "m", 1e-4),
        ("Amplitude (1e-4 m)", "m", 1e-4),
        ("Amplitude \uff080.1 mm\uff09", "mm", 0.1),
        ("Amplitude in 10 µm", "um", 10),
        ("amplitude_0.1mm", "mm", 0.1),
        ("time_10ms", "ms", 10),
        ("Marker 2 (mm)", "mm", 1),
        ("marker_2_mm", "mm", 1),
        ("x10_mm", "mm", 1),
        ("marker_5mm", None, 1),
        ("speed (mm/s)", "mm/s", 1),
        ("Amplitude x10 (mm)", "mm", np.nan),
        ("Amplitude (tenths of mm)", "mm", np.nan),
        ("Amplitude (0 mm)", "mm", np.nan),
        ("amplitude_0_1_mm", "mm", np.nan),
        ("time_10_ms", "ms", np.nan),
    ],
)
def test_parse_column_name_finds_unit_and_factor(name, unit, factor):
    assert parse_column_name(name)[1:] == (unit, pytest.approx(factor, nan_ok=True))


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("CC,ML,AP", ("SI", "LR", "AP")),
        ("Left-Right,Sup-Inf,Ant/Post", ("LR", "SI", "AP")),
        ("Lateral,Longitudinal,Vertical", ("LR", "SI", "AP")),
        ("x (LR),y (SI),z (AP)", ("LR", "SI", "AP")),
        ("left lung SI,left lung AP,left lung LR", ("SI", "AP", "LR")),
        ("pos_L_mm,pos_P_mm,pos_S_mm", ("L", "P", "S")),
        ("left x,left y,left z", ()),
        ("a,b,c", ()),
        ("left_diaphragm_mm", ()),
    ],
)
def test_infer_directions_accepts_only_anatomical_names(header, expected):
    assert infer_directions([parse_column_name(n).words for n in header.split(",")]) == expected
