"""Recognise the vendor formats of breathing traces that are delimited tables."""

from dataclasses import dataclass

import numpy as np

from hil_drivers.core.arrays import BoolArray, FloatArray
from hil_drivers.core.errors import InputError
from hil_drivers.io.tables.headers import split_words
from hil_drivers.io.tables.parser import TextTable

MARKER_CAMERA_HZ = 60
MARKER_COLUMNS = {"frame": "frame", "timestamp": "timestamp_ms"} | {a: f"{a}_mm" for a in "xyz"}
HEXAMOTION_HZ = 50
RPM_LOST_FLAG = -1


@dataclass(frozen=True, eq=False)
class TraceLayout:
    """How to interpret the columns of a trace's table."""

    names: list[str]  # column names, with the units that the format implies
    times_s: FloatArray | None = None  # overrides the time column
    scale: float = 1  # factor on the positions
    is_lost: BoolArray | None = None  # overrides any column of validity flags
    format_name: str = "table"
    belt_column: str | None = None  # the default position column of a log in arbitrary units


def detect_layout(table: TextTable, time_unit: str | None, unit: str | None) -> TraceLayout:
    """Return the vendor layout that `table` matches, or else a generic one from its header.

    `time_unit` and `unit` override the default units of the headerless six-axis format.
    """
    vendor_layout = (
        _match_varian_rpm(table)
        or _match_hexamotion(table)
        or _match_optical_markers(table)
        or _match_six_axis(table, time_unit, unit)
    )
    return vendor_layout or TraceLayout(table.names)


def _match_varian_rpm(table: TextTable) -> TraceLayout | None:
    """Return the layout of a Varian RPM (.vxp) file, if `table` is one."""
    titles = [title.strip().lower() for title in table.titles]
    if "[data]" not in titles:
        return None
    header = {key: value for key, _, value in (title.partition("=") for title in titles)}
    try:
        fields = header["data_layout"].split(",")[: len(table.names)]
        scale = float(header["scale_factor"])
        is_lost = table.parse_column(fields.index("validflag")) == RPM_LOST_FLAG
        fields[fields.index("amplitude")] += "_mm"
        fields[fields.index("timestamp")] += "_ms"
        if not 0 < abs(scale) < np.inf:
            raise ValueError(scale)
    except KeyError, ValueError:
        raise InputError(
            "the RPM header needs a Scale_factor and a Data_layout with amplitude, timestamp and "
            "validflag; export the file again"
        ) from None
    return TraceLayout(fields, scale=scale, is_lost=is_lost, format_name="Varian RPM")


def _match_hexamotion(table: TextTable) -> TraceLayout | None:
    """Return the ScandiDos HexaMotion layout, if `table` is `trajectory` and then three columns."""
    title = "".join(table.titles[-1:]).strip(' \t,;"').lower()
    if title != "trajectory" or table.names != [""] * 3:
        return None
    return TraceLayout(
        ["x_mm", "y_mm", "z_mm"],
        np.arange(len(table.line_numbers)) / HEXAMOTION_HZ,
        format_name="HexaMotion",
    )


def _match_optical_markers(table: TextTable) -> TraceLayout | None:
    """Return the optical marker layout, if `table` matches it.

    Some timestamps in this format are corrupt, so time comes from the camera's frame counter.
    """
    names = ["_".join(split_words(name)) for name in table.names]
    if not MARKER_COLUMNS.keys() <= set(names):
        return None
    values = np.column_stack([table.parse_column(names.index(name)) for name in MARKER_COLUMNS])
    times_s = values[:, 0] / MARKER_CAMERA_HZ
    if np.mean(abs(values[:, 1] / 1000 - times_s) < 0.002) < 0.75:
        return None  # another camera, whose units are unknown
    is_terminator = np.zeros(len(values), bool)
    is_terminator[-1] = not values[-1].any()
    return TraceLayout(
        [MARKER_COLUMNS.get(name, name) for name in names],
        times_s,
        is_lost=is_terminator,
        format_name="optical markers",
    )


def _match_six_axis(
    table: TextTable, time_unit: str | None, unit: str | None
) -> TraceLayout | None:
    """Return the six-axis layout, if `table` is evenly sampled t x y z rx ry rz with no header."""
    if table.names != [""] * 7 or len(table.line_numbers) < 2:
        return None
    steps_s = np.diff(table.parse_column(0))
    if not (0 < steps_s[0] < 1 and np.allclose(steps_s, steps_s[0], rtol=0.05)):
        return None
    # There is no header to contradict, so configured units take precedence.
    positions = [f"{axis}_{unit or 'mm'}" for axis in "xyz"]
    return TraceLayout(
        [f"time_{time_unit or 's'}", *positions, "rx_deg", "ry_deg", "rz_deg"],
        format_name="six degrees of freedom",
    )
