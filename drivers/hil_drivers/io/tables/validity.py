"""Find the rows of a table that hold no measurement: by a validity flag, or by a sentinel value."""

from collections.abc import Sequence

import numpy as np

from hil_drivers.core.arrays import BoolArray, FloatArray
from hil_drivers.io.tables.headers import split_words
from hil_drivers.io.tables.parser import MISSING_VALUES, TextTable

VALID_WORDS = {"valid", "validity", "validflag", "ok", "tracked", "visible", "detected", "found"}
INVALID_WORDS = {"invalid", "lost", "missing", "occluded", "dropout"}
STATUS_WORDS = {"status", "state", "flag", "quality"}
FILLER_WORDS = {"is", "flag", "data", "sample", "signal", "position", "marker", "tracking"}
BOOLEAN_BY_CELL = {
    **dict.fromkeys(("1", "true", "t", "yes", "y", "wahr", "vrai"), True),
    **dict.fromkeys(("0", "false", "f", "no", "n", "falsch", "faux"), False),
}
INVALID_STATES = {*INVALID_WORDS, "bad", "error", "failed", "disabled"}
INVALID_STATES |= {f"not {word}" for word in VALID_WORDS} | {"out of volume", "too few markers"}
SENTINEL_MAGNITUDES = [99, 99.9, 99.99, 999, 999.9, 999.99, 999.999, 9999, 9999.9, 9999.99, 99999]
SENTINEL_MAGNITUDES += [999999, 32767, 32768, 65535]
MIN_SAMPLES = 20  # fewer do not establish a signal's range
MIN_OUTLIER_MM, OUTLIER_RANGE_FACTOR = 50, 10


def find_flagged_rows(table: TextTable, position_columns: Sequence[int]) -> BoolArray:
    """Return whether a flag marks each row of `table` as invalid.

    A flag with a qualifier, such as `marker2_valid`, applies only if a name at one of the indices
    `position_columns` has the same qualifier. Raise `InputError` for a flag that is not Boolean.
    """
    qualifiers = FILLER_WORDS.union(*(split_words(table.names[i]) for i in position_columns))
    is_flagged = np.zeros(len(table.line_numbers), bool)
    for index, name in enumerate(table.names):
        words = set(split_words(name))
        word, *others = words - qualifiers or words & STATUS_WORDS or {""}
        if not others and word in VALID_WORDS | INVALID_WORDS | STATUS_WORDS:
            is_flagged |= _parse_flags(table, index, word)
    return is_flagged


def _parse_flags(table: TextTable, column: int, word: str) -> BoolArray:
    """Return whether each cell at index `column`, a flag named `word`, means invalid."""
    cells = table.columns[column]
    states = {cell: _normalize_state(cell) for cell in set(cells)}
    meanings = dict.fromkeys(INVALID_STATES, True) | dict.fromkeys(VALID_WORDS, False)
    if word in STATUS_WORDS:  # numeric status codes have no common meaning
        return np.array([meanings.get(states[cell], False) for cell in cells])
    if word == "validflag" and "1" not in states.values():  # Varian RPM's codes
        meanings |= {"0": False, "-1": True, "-2": False}
    else:
        meanings |= {cell: flag != (word in VALID_WORDS) for cell, flag in BOOLEAN_BY_CELL.items()}
    meanings |= dict.fromkeys(MISSING_VALUES, word in VALID_WORDS)
    is_unknown = np.array([states[cell] not in meanings for cell in cells])
    table.reject_rows(is_unknown, column, "is not a flag; write 1 or 0, or rename the column")
    return np.array([meanings[states[cell]] for cell in cells])


def _normalize_state(cell: str) -> str:
    state = cell.strip().lower().replace("_", " ").replace(",", ".")
    return state.rstrip("0").removesuffix(".") if "." in state else state


def find_sentinels(values: FloatArray) -> BoolArray:
    """Return which of `values`, shaped (n, columns), are codes for a lost sample.

    A code is a number such as -999, or a row of zeros, that lies further outside the range of the
    other rows than that range is wide.
    """
    is_code = np.isin(abs(values), SENTINEL_MAGNITUDES)
    if len(values) >= MIN_SAMPLES:
        is_code[~values.any(axis=1)] = True
    if not is_code.any():
        return is_code
    others = values[~is_code.any(axis=1)]
    if len(others) < 2 or not (width := np.ptp(others, axis=0).max()):
        return np.zeros_like(is_code)
    is_outside = (values < others.min(axis=0) - width) | (values > others.max(axis=0) + width)
    return is_code & is_outside


def find_outliers(positions_mm: FloatArray) -> BoolArray:
    """Return which of `positions_mm`, shaped (n, columns), are too distant to be breathing."""
    if len(positions_mm) < MIN_SAMPLES or max(map(np.ptp, positions_mm.T)) <= MIN_OUTLIER_MM:
        return np.zeros(positions_mm.shape, bool)
    low_mm, median_mm, high_mm = np.percentile(positions_mm, [5, 50, 95], axis=0)
    limit_mm = max(MIN_OUTLIER_MM, OUTLIER_RANGE_FACTOR * (high_mm - low_mm).max())
    # A deep breath may be as distant, but is reached gradually.
    is_jump = np.pad(abs(np.diff(positions_mm, axis=0)) > limit_mm / 2, ((1, 1), (0, 0)))
    return (abs(positions_mm - median_mm) > limit_mm) & (is_jump[:-1] | is_jump[1:])
