"""Read the meterset, dose rate, angles, leaves and jaws at an RT Plan beam's control points."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydicom import Dataset

from hil_drivers.core.arrays import BoolArray, FloatArray
from hil_drivers.core.errors import InputError
from hil_drivers.geometry.beam import LeafAxis
from hil_drivers.io.dicom.tags import DicomTagError, read_float, read_integer, read_numbers

MAX_CONTROL_POINTS = 10_000
MAX_SWEEP_DEG = 380
MOTION_TOLERANCE_MM, ROTATION_TOLERANCE_DEG = 0.01, 0.001
# The direction in which each angle increases (DICOM PS3.3 C.8.8.14.8). The gantry is seen from the
# isocentre, the collimator from the source and the couch from above.
POSITIVE_ROTATION = {"Gantry": "CW", "BeamLimitingDevice": "CC", "PatientSupport": "CC"}
TILT_KEYWORDS = (
    "GantryPitchAngle",
    "TableTopPitchAngle",
    "TableTopRollAngle",
    "TableTopEccentricAngle",
)
TABLE_POSITION_KEYWORDS = (
    "TableTopVerticalPosition",
    "TableTopLongitudinalPosition",
    "TableTopLateralPosition",
)

ControlPoints = Sequence[Dataset]

MAX_PAIRS, MAX_POSITION_MM, OPEN_JAW_MM = 256, 1000, 200
LEAF_AXES: dict[str, LeafAxis] = {"MLCX": "x", "MLCY": "y"}
JAW_AXES = {"X": "x", "ASYMX": "x", "Y": "y", "ASYMY": "y"}
ENHANCED_DEVICES = "EnhancedRTBeamLimitingDeviceSequence"
CLOSED_GAP_MM = 1  # a closed leaf pair still has a small gap


def read_control_points(beam: Dataset) -> ControlPoints:
    """Return the control points of `beam`, after validating their count and indices."""
    points = beam.get("ControlPointSequence") or []
    if (stored := read_integer(beam, "NumberOfControlPoints")) not in (None, len(points)):
        raise DicomTagError(f"NumberOfControlPoints is {stored} but there are {len(points)}")
    if not 2 <= len(points) <= MAX_CONTROL_POINTS:
        raise InputError(
            f"the beam has {len(points)} control point(s); expected 2 to {MAX_CONTROL_POINTS}"
        )
    if any(
        read_integer(point, "ControlPointIndex") not in (None, index)
        for index, point in enumerate(points)
    ):
        raise DicomTagError("ControlPointIndex does not count up from 0")
    return points


def read_point_values(
    points: ControlPoints, keyword: str, count: int = 1, default: float | None = None
) -> FloatArray:
    """Return the `count` values of `keyword` at each of `points`, as a (points, `count`) array.

    A value persists until a later point changes it. `default` applies until the first one is given.
    """
    rows, current = [], None if default is None else np.full(count, default)
    for index, point in enumerate(points):
        try:
            stored = read_numbers(point, keyword, count)
        except DicomTagError as error:
            raise DicomTagError(f"{error} at control point {index}") from None
        if (current := current if stored is None else stored) is None:
            raise DicomTagError(f"{keyword} is missing at control point 0")
        rows.append(current)
    return np.array(rows)


def read_meterset_fractions(beam: Dataset, points: ControlPoints, notes: list[str]) -> FloatArray:
    """Return the cumulative meterset of `beam` at each of `points`, as a fraction from 0 to 1.

    Any assumption is appended to `notes`.
    """
    keyword = "CumulativeMetersetWeight"
    if len(points) == 2 and all(read_float(point, keyword) is None for point in points):
        notes.append("The beam has no meterset weights, so its two control points are its ends.")
        return np.array([0.0, 1.0])
    weights = read_point_values(points, keyword)[:, 0]
    for index, point in enumerate(points):
        if keyword in point and read_float(point, keyword) is None:  # unknown, not unchanged
            raise DicomTagError(f"{keyword} is empty at control point {index}")
    if (decreases := np.diff(weights) < 0).any():
        raise DicomTagError(f"the meterset decreases at control point {decreases.argmax() + 1}")
    if weights[0] != 0:
        raise DicomTagError(f"{keyword} starts at {weights[0]:g} and not at 0")
    if weights[-1] == 0:
        raise InputError("the meterset stays at zero; choose a beam that delivers dose")
    final = read_float(beam, "FinalCumulativeMetersetWeight")
    if final is not None and not np.isclose(weights[-1], final, rtol=1e-3):
        raise DicomTagError(f"{keyword} ends at {weights[-1]:g} but its final value is {final:g}")
    return weights / weights[-1]


def read_dose_rate(points: ControlPoints, beam_on: BoolArray, notes: list[str]) -> float | None:
    """Return the highest dose rate in MU/min, or None if the plan has none.

    `beam_on` marks the segments between `points` that count. Any assumption is appended to `notes`.
    """
    rates = read_point_values(points, "DoseRateSet", default=0)[:-1, 0][beam_on]
    if rates.min() < 0:
        raise DicomTagError("DoseRateSet is negative")
    if rates.max() == 0:
        notes.append("The plan gives no dose rate.")
    elif rates.min() < rates.max():
        notes.append(
            f"The plan's dose rate varies from {rates.min():g} to {rates.max():g} MU/min, "
            "and the highest is used for the whole beam."
        )
    return float(rates.max()) or None


def read_angles_deg(points: ControlPoints, component: str, notes: list[str]) -> FloatArray:
    """Return the angle of `component`, a key of `POSITIVE_ROTATION`, at each of `points`.

    The angles start in [0, 360) and are unwrapped by the plan's rotation directions. Any assumption
    is appended to `notes`.
    """
    keyword = f"{component}Angle"
    if component != "Gantry" and all(read_float(point, keyword) is None for point in points):
        notes.append(f"The beam has no {keyword}, so 0° is assumed.")
        return np.zeros(len(points))
    stored = read_point_values(points, keyword)[:, 0].round(6) % 360
    signs = _read_rotation_signs(points, component)
    steps = (np.diff(stored) + 180) % 360 - 180
    is_moving = abs(steps) > ROTATION_TOLERANCE_DEG
    steps += 360 * signs * (is_moving & (steps * signs < 0))
    if (is_moving & (signs == 0)).any():
        notes.append(f"{keyword} changes with no direction given, so the shorter one is used.")
    if (~is_moving & (signs != 0)).any():
        # The standard calls this a full turn, but among many control points it is a pause.
        is_full_turn = len(points) == 2
        steps += 360 * signs * is_full_turn
        meaning = "a full turn" if is_full_turn else "a pause"
        notes.append(f"{keyword} repeats with a direction given, which is read as {meaning}.")
    angles = stored[0] + np.r_[0, steps.cumsum()]
    if (sweep := np.ptp(angles)) > MAX_SWEEP_DEG:
        raise DicomTagError(
            f"{keyword} sweeps {sweep:g}° if it follows {component}RotationDirection"
        )
    return angles


def _read_rotation_signs(points: ControlPoints, component: str) -> FloatArray:
    """Return 1 for each segment whose angle increases, -1 if it decreases and 0 for NONE."""
    keyword, direction, signs = f"{component}RotationDirection", "NONE", []
    for point in points[:-1]:
        if (direction := point.get(keyword) or direction) not in ("CW", "CC", "NONE"):
            raise DicomTagError(f"{keyword} is not CW, CC or NONE")
        signs.append(
            0 if direction == "NONE" else 1 if direction == POSITIVE_ROTATION[component] else -1
        )
    return np.array(signs, float)


def check_no_tilt_or_table_motion(points: ControlPoints) -> None:
    """Raise `InputError` if `points` tilt the gantry or table, or move the table or isocentre."""
    for keyword in TILT_KEYWORDS:
        angles = (read_point_values(points, keyword, default=0) + 180) % 360 - 180
        if (tilt := abs(angles).max()) > ROTATION_TOLERANCE_DEG:
            raise InputError(f"{keyword} is {tilt:g}° from 0, which is not simulated; plan it at 0")
    # Positions that are empty at first are relative to the start from then on (C.8.8.14.6).
    for keyword, count in [
        *((shift, 1) for shift in TABLE_POSITION_KEYWORDS),
        ("IsocenterPosition", 3),
    ]:
        if (
            np.ptp(read_point_values(points, keyword, count, default=0), axis=0).max()
            > MOTION_TOLERANCE_MM
        ):
            raise InputError(f"the table moves during the beam ({keyword}); use a stationary table")


@dataclass(frozen=True, eq=False)
class Collimation:
    """The leaf and jaw positions of a beam. Each field is the `Beam` field of the same name."""

    leaves_along: LeafAxis
    boundaries_mm: FloatArray
    leaves_mm: FloatArray
    jaws_mm: FloatArray


def has_mlc(beam: Dataset) -> bool:
    """Return whether `beam` uses an MLC. An open field may list one and never position it."""
    points = beam.get("ControlPointSequence") or []
    is_listed = any(map(_is_mlc, beam.get("BeamLimitingDeviceSequence") or []))
    is_positioned = any(_is_mlc(item) for point in points for item in _get_device_positions(point))
    return is_positioned or (is_listed and not points) or ENHANCED_DEVICES in beam


def read_collimation(beam: Dataset, points: ControlPoints, notes: list[str]) -> Collimation:
    """Read the leaves and jaws of `beam` at each of `points`, appending assumptions to `notes`."""
    mlc = _get_single_mlc(beam, points)
    along, boundaries_mm = LEAF_AXES[_get_device_type(mlc)], _read_boundaries_mm(mlc)
    leaves_mm = _read_pair_positions_mm(
        points, {_get_device_type(mlc)}, len(boundaries_mm) - 1, "leaves"
    )
    open_mm = max(OPEN_JAW_MM, float(abs(leaves_mm).max()), float(abs(boundaries_mm).max()))
    jaws = [
        _read_jaws_mm(points, axis, open_mm, notes) for axis in ("xy" if along == "x" else "yx")
    ]
    collimation = Collimation(along, boundaries_mm, leaves_mm, np.stack(jaws, axis=1))
    _note_open_pairs_behind_jaws(collimation, notes)
    return collimation


def _get_device_type(device: Dataset) -> str:
    return str(device.get("RTBeamLimitingDeviceType"))


def _is_mlc(device: Dataset) -> bool:
    return _get_device_type(device).startswith("MLC")


def _get_device_positions(point: Dataset) -> list[Dataset]:
    return point.get("BeamLimitingDevicePositionSequence") or []


def _get_single_mlc(beam: Dataset, points: ControlPoints) -> Dataset:
    if ENHANCED_DEVICES in beam:
        raise InputError(
            "the beam uses enhanced beam limiting devices, which are not supported; "
            "export it with one MLCX or MLCY"
        )
    devices = beam.get("BeamLimitingDeviceSequence") or []
    mlcs = list(filter(_is_mlc, devices))
    if len(mlcs) > 1:
        raise InputError(f"the beam has {len(mlcs)} leaf layers; use a plan for a single-layer MLC")
    supported_types = {*JAW_AXES, *(LEAF_AXES.keys() & map(_get_device_type, mlcs))}
    if any(
        _get_device_type(item) not in supported_types
        for items in (devices, *map(_get_device_positions, points))
        for item in items
    ):
        raise DicomTagError(
            "an RTBeamLimitingDeviceType is neither a jaw nor its listed MLCX or MLCY"
        )
    return mlcs[0]


def _read_boundaries_mm(mlc: Dataset) -> FloatArray:
    pair_count = read_integer(mlc, "NumberOfLeafJawPairs") or 0
    if not 1 <= pair_count <= MAX_PAIRS:
        raise InputError(f"the MLC has {pair_count} leaf pairs; expected 1 to {MAX_PAIRS}")
    boundaries_mm = read_numbers(mlc, "LeafPositionBoundaries", pair_count + 1)
    if boundaries_mm is None or (np.diff(boundaries_mm) <= 0).any():
        raise DicomTagError("LeafPositionBoundaries are missing or do not increase")
    return _validate_position_range(boundaries_mm, "leaf boundaries")


def _read_jaws_mm(points: ControlPoints, axis: str, open_mm: float, notes: list[str]) -> FloatArray:
    """Return the (points, 2) jaw positions along `axis`, or ±`open_mm` if it has no jaws."""
    device_types = {device_type for device_type in JAW_AXES if JAW_AXES[device_type] == axis}
    if any(
        _get_device_type(item) in device_types
        for point in points
        for item in _get_device_positions(point)
    ):
        return _read_pair_positions_mm(points, device_types, 1, f"{axis.upper()} jaws")[:, :, 0]
    notes.append(
        f"The beam has no {axis.upper()} jaws, so they are assumed open at ±{open_mm:g} mm."
    )
    return np.tile([-float(open_mm), open_mm], (len(points), 1))


def _read_pair_positions_mm(
    points: ControlPoints, device_types: set[str], pair_count: int, name: str
) -> FloatArray:
    """Return the (points, 2, `pair_count`) positions of the device with one of `device_types`.

    `name` identifies the device in error messages.
    """
    matches = [
        [item for item in _get_device_positions(point) if _get_device_type(item) in device_types]
        for point in points
    ]
    if max(map(len, matches)) > 1:
        raise DicomTagError(f"a control point positions the {name} twice")
    items = [items[0] if items else Dataset() for items in matches]
    try:
        positions_mm = read_point_values(items, "LeafJawPositions", 2 * pair_count).reshape(
            -1, 2, pair_count
        )
    except DicomTagError as error:
        raise DicomTagError(f"for the {name}, {error}") from None
    overlap_mm = positions_mm[:, 0] - positions_mm[:, 1]
    for point_index, pair in np.argwhere(overlap_mm > MOTION_TOLERANCE_MM):
        pair_text = f" in pair {pair + 1} of {pair_count}" if pair_count > 1 else ""
        raise DicomTagError(
            f"the {name} cross by {overlap_mm[point_index, pair]:g} mm{pair_text} at control point "
            f"{point_index}"
        )
    return _validate_position_range(
        np.sort(positions_mm, axis=1), name
    )  # rounding may cross a closed pair


def _validate_position_range(positions_mm: FloatArray, name: str) -> FloatArray:
    if abs(positions_mm).max() > MAX_POSITION_MM:
        raise DicomTagError(f"the {name} lie over {MAX_POSITION_MM} mm from the axis")
    return positions_mm


def _note_open_pairs_behind_jaws(collimation: Collimation, notes: list[str]) -> None:
    edges_mm, across_mm = collimation.boundaries_mm, collimation.jaws_mm[:, 1]
    is_behind_jaws = (edges_mm[1:] <= across_mm[:, :1]) | (edges_mm[:-1] >= across_mm[:, 1:])
    is_open = collimation.leaves_mm[:, 1] - collimation.leaves_mm[:, 0] > CLOSED_GAP_MM
    if count := (is_behind_jaws & is_open).any(axis=0).sum():
        notes.append(f"{count} leaf pair(s) are open behind the jaws, as planned.")
