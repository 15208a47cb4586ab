"""Read the elements of a phased array: x, y, z and an optional radius, in mm from its focus."""

from pathlib import Path

import numpy as np

from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.errors import InputError
from hil_drivers.io.common import prefix_errors_with_path
from hil_drivers.io.tables.headers import split_words
from hil_drivers.io.tables.parser import TextTable, read_table
from hil_drivers.physics.elements import MAX_ELEMENTS, TransducerElements

COLUMNS = ("x", "y", "z", "radius")
MIN_ELEMENTS = 4
DISTANCE_RANGE_MM = (50, 500)
RADIUS_RANGE_MM = (0.1, 20)
MAX_ANGLE_DEG = 70  # between an element and the beam axis
MAX_TILT_DEG = 10  # between the array's centroid and the beam axis
OVERLAP_TOLERANCE = 0.02  # for rounded positions


def read_elements(path: Path, radius_mm: float) -> TransducerElements:
    """Read the element table at `path`; `radius_mm` applies if it has no radius column.

    Positions are relative to the natural focus, and the beam runs along +y.
    """
    with prefix_errors_with_path(path):
        table = read_table(path)
        column_indices, element_count = _find_columns(table), len(table.line_numbers)
        if not MIN_ELEMENTS <= element_count <= MAX_ELEMENTS:
            raise InputError(
                f"the table has {element_count} element(s); "
                f"expected {MIN_ELEMENTS} to {MAX_ELEMENTS}"
            )
        centres_mm = np.column_stack(
            [_read_required_column(table, column) for column in column_indices[:3]]
        )
        radii_mm = (
            _read_radii_mm(table, column_indices[3])
            if column_indices[3:]
            else np.full(element_count, radius_mm)
        )
        _check_positions(table, column_indices[1], centres_mm)
        _check_no_overlap(table, centres_mm, radii_mm)
    return TransducerElements(centres_mm, radii_mm, table.sha256)


def _find_columns(table: TextTable) -> list[int]:
    if not any(table.names) and len(table.names) in (3, 4):
        return list(range(len(table.names)))
    names = ["_".join(dict.fromkeys(split_words(name))).removesuffix("_mm") for name in table.names]
    unknown = set(names) - {*COLUMNS, "element", "index", "id"}
    if unknown or len(set(names)) < len(names) or not {*COLUMNS[:3]} <= {*names}:
        raise InputError(
            f"{table.describe_columns()}; use x_mm, y_mm, z_mm and optionally radius_mm and element"
        )
    return [names.index(name) for name in COLUMNS if name in names]


def _read_required_column(table: TextTable, column: int) -> FloatArray:
    values = table.parse_column(column)
    table.reject_rows(np.isnan(values), column, "is missing; fill it in")
    return values


def _read_radii_mm(table: TextTable, column: int) -> FloatArray:
    radii_mm, (low, high) = _read_required_column(table, column), RADIUS_RANGE_MM
    table.reject_rows((radii_mm < low) | (radii_mm > high), column, f"is not {low} to {high} mm")
    return radii_mm


def _check_positions(table: TextTable, y_column: int, centres_mm: FloatArray) -> None:
    distances_mm, (min_mm, max_mm) = np.hypot.reduce(centres_mm, axis=1), DISTANCE_RANGE_MM
    message = f"is not {min_mm} to {max_mm} mm from the natural focus; measure from there, in mm"
    is_invalid = (distances_mm < min_mm) | (distances_mm > max_mm)
    table.reject_rows(is_invalid, y_column, f"belongs to an element that {message}")
    remedy = "the beam runs along +y, so put the array around the negative y axis"
    is_invalid = -centres_mm[:, 1] < distances_mm * np.cos(np.radians(MAX_ANGLE_DEG))
    table.reject_rows(
        is_invalid, y_column, f"puts an element over {MAX_ANGLE_DEG}° off the axis; {remedy}"
    )
    x, y, z = centres_mm.mean(axis=0)
    if (tilt_deg := np.degrees(np.arctan2(np.hypot(x, z), -y))) > MAX_TILT_DEG:
        raise InputError(f"the array's centroid is {tilt_deg:.0f}° off the axis; {remedy}")


def _check_no_overlap(table: TextTable, centres_mm: FloatArray, radii_mm: FloatArray) -> None:
    from scipy.spatial import KDTree  # slow to import

    first, second = KDTree(centres_mm).query_pairs(2 * radii_mm.max(), output_type="ndarray").T
    distances_mm = np.linalg.norm(centres_mm[first] - centres_mm[second], axis=1)
    overlap = distances_mm < (1 - OVERLAP_TOLERANCE) * (radii_mm[first] + radii_mm[second])
    if overlap.any():
        first_line, second_line = (
            table.line_numbers[rows[overlap.argmax()]] for rows in (first, second)
        )
        raise InputError(
            f"the elements of lines {first_line} and {second_line} overlap; "
            "check their positions and radii"
        )
