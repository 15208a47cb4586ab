"""Parse a column of clock times, with or without dates."""

import re

import numpy as np

from hil_drivers.core.arrays import FloatArray
from hil_drivers.io.tables.parser import MISSING_VALUES, TIMESTAMP, TextTable

HOUR_S, DAY_S = 3600, 86_400


def has_timestamps(table: TextTable, column: int) -> bool:
    """Return whether one of the first cells at index `column` of `table` is a clock time."""
    return any(TIMESTAMP.fullmatch(cell.strip()) for cell in table.columns[column][:10])


def parse_timestamps_s(table: TextTable, column: int) -> FloatArray:
    """Return the clock times at index `column` of `table` in s from the first, or NaN if missing.

    A change of date counts as one day, so the order of day and month does not matter. Times with
    no date wrap at midnight, or at the hour if they are minutes and seconds.
    """
    cells = [cell.strip() for cell in table.columns[column]]
    matches = list(map(TIMESTAMP.fullmatch, cells))
    is_parsed = np.array([bool(m and (m["hours"] or not m["date"])) for m in matches])
    is_missing = np.array([cell.lower() in MISSING_VALUES for cell in cells])
    message = "is not a time with seconds, such as 10:00:01.25 or 2026-03-04T10:00:01.25"
    table.reject_rows(~(is_parsed | is_missing), column, message)
    parsed = list(filter(None, matches))
    clock_s = np.array(list(map(_convert_to_seconds, parsed)))
    if parsed[0]["date"]:
        dates = np.array([match["date"] or "" for match in parsed])
        period_s, is_wrap = DAY_S, dates[1:] != dates[:-1]
    else:
        period_s = DAY_S if parsed[0]["hours"] else HOUR_S
        is_wrap = abs(np.diff(clock_s) + period_s) < 0.05 * period_s
    times_s = np.full(len(cells), np.nan)
    times_s[is_parsed] = clock_s - clock_s[0] + period_s * np.r_[0, is_wrap.cumsum()]
    return times_s.round(9)


def _convert_to_seconds(match: re.Match[str]) -> float:
    hours, minutes = int(match["hours"] or 0), int(match["minutes"])
    if meridiem := match["meridiem"]:
        hours = hours % 12 + 12 * (meridiem.upper() == "PM")
    if offset := match["offset_hours"]:
        hours -= int(offset)
        minutes -= int(offset[0] + (match["offset_minutes"] or "0"))
    fraction = match["fraction"] or match["milliseconds"] or 0
    return HOUR_S * hours + 60 * minutes + float(f"{match['seconds']}.{fraction}")
