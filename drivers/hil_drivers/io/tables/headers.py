"""Interpret the names in a table's header: their words, units and anatomical axes."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from hil_drivers.core.errors import InputError

SECONDS_PER_UNIT = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0, "h": 3600.0}
MM_PER_UNIT = {"mm": 1.0, "cm": 10.0, "m": 1000.0, "um": 1e-3}
UNITS = {*SECONDS_PER_UNIT, *MM_PER_UNIT, "in", "inch", "px", "deg", "rad"}
UNIT_ALIASES = {
    alias: unit
    for unit, aliases in {
        "s": "sec secs second seconds",
        "ms": "msec millis milliseconds",
        "us": "μs usec microseconds",
        "ns": "nanoseconds",
        "min": "minutes",
        "mm": "millimeters millimetres",
        "cm": "centimeters centimetres",
        "m": "meters metres",
        "um": "μm microns",
    }.items()
    for alias in aliases.split()
}
TIME_WORDS = {"t", "time", "times", "timestamp", "datetime"}
# A row with none of these words may be a title, which may identify a patient.
HEADER_WORDS = {*TIME_WORDS, "x", "y", "z", "mm", "cm", "ms", "px", "frame", "row", "col", "delay"}
HEADER_WORDS |= {"amplitude", "position", "resp", "si", "ap", "lr"}

MAX_NAME_LENGTH = 200
DECIMAL = r"\d*[.,]?\d+(?:e[-+]?\d+)?"
# The factor in `0.1 mm`, `1/10 mm`, `10^-1 mm` or `mm/10`, at the end of a name.
SCALED_UNIT = re.compile(
    rf"(?<![^\W_])(?<![\d.^/-])(?<!\d[_,])"
    rf"(?:(?:10\^(?P<exponent>[-+]?\d\d?)|(?P<number>{DECIMAL})(?:/(?P<divisor>[1-9]\d*))?)"
    r"(?P<space>[\s_*]*))?(?P<unit>[^\W\d_]+)(?:/(?P<unit_divisor>[1-9]\d*))?[\s)\]}>]*$"
)
# A multiplier that could apply to the values or to their unit, as in `mm x 10` or `time_10_ms`.
AMBIGUOUS_FACTOR = re.compile(
    r"(?<=[\W_])(x\s*10+|tenths?|hundredths?)(?![^\W_])|[*×^]\s*-?\d|\d[.,]\d+[\s_]*[mc]?[ms]\b"
    r"|(?<![^\W_])(10+|0[_p]\d+)[\s_]*([mcuμn]?[ms]|sec)$"
)

AXIS_PAIRS = ("LR", "AP", "SI")
AXIS_BY_CODE = {
    **dict.fromkeys(("lr", "rl", "ml"), "LR"),
    **dict.fromkeys(("ap", "pa"), "AP"),
    **dict.fromkeys(("si", "cc", "hf", "fh"), "SI"),
}
# These words identify an axis only among three columns that cover all three axes.
AXIS_BY_WORD = AXIS_BY_CODE | {
    word: axis
    for axis, words in {
        "LR": "l r left right lat lateral",
        "AP": "a p ant post anterior posterior vrt vert vertical",
        "SI": "s i sup inf superior inferior cranial caudal craniocaudal lng long longitudinal",
    }.items()
    for word in words.split()
}
DIRECTION_WORDS = {*"lrapsi", "left", "right", "anterior", "posterior", "superior", "inferior"}


class ColumnName(NamedTuple):
    """A column's name as its lower-case `words`, and its `unit` with the `factor` on that unit.

    `factor` is NaN if the name has a factor that cannot be interpreted.
    """

    words: tuple[str, ...]
    unit: str | None = None
    factor: float = 1


def split_words(name: str) -> list[str]:
    """Split column `name` into lower-case words; `Time (ms)`, `time_ms` and `timeMs` match."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).lower())


def is_recognized_header(names: Sequence[str]) -> bool:
    """Return whether `names` are evidently column names, and not the cells of a title."""
    if len(names) == 1:
        words = split_words(names[0])
        has_unit = len(words) > 1 and len(words[-1]) > 1 and words[-1] in UNITS
        return bool(words) and len({*words} - HEADER_WORDS - UNITS) <= has_unit
    has_header_word = any(HEADER_WORDS.intersection(split_words(name)) for name in names)
    return has_header_word or all(len(name) == 1 for name in names)


def parse_column_name(name: str) -> ColumnName:
    """Split `name` into its words and its unit, such as 0.1 mm in `Amplitude (0.1 mm)`."""
    name = unicodedata.normalize("NFKC", name[-MAX_NAME_LENGTH:].replace("⁻", "^-"))
    text = name.lower().replace("−", "-")
    match = SCALED_UNIT.search(text)
    if match and (unit := UNIT_ALIASES.get(match["unit"], match["unit"])) in UNITS:
        stem = text[: match.start()]
        if _has_factor(match, stem):
            factor = _compute_factor(match) if not AMBIGUOUS_FACTOR.search(stem) else float("nan")
            return ColumnName(tuple(split_words(stem)), unit, factor)
    words = split_words(name)
    *stem_words, unit = [UNIT_ALIASES.get(word, word) for word in words] or [""]
    factor = float("nan") if AMBIGUOUS_FACTOR.search(text) else 1
    if unit not in UNITS:
        return ColumnName(tuple(words), None, factor)
    if unit in SECONDS_PER_UNIT and stem_words and stem_words[-1] in MM_PER_UNIT:
        unit = f"{stem_words[-1]}/{unit}"
    return ColumnName(tuple(words[: len(stem_words)]), unit, factor)


def append_unit(name: str, unit: str) -> str:
    """Return column `name` with `unit`, its cell in a row of units, unless `name` has that unit."""
    named, appended = parse_column_name(name), parse_column_name(unit)
    if named.words and named.unit and appended.unit:
        if named.unit != appended.unit or appended.factor not in (1, named.factor):
            raise InputError(
                f"a column is named as in {named.unit}, but the row of units has {unit}; keep one"
            )
        return name
    return f"{name} ({unit})" if unit[:1].isdecimal() else f"{name} {unit}".strip()


def _has_factor(match: re.Match[str], stem: str) -> bool:
    """Return whether `match` has a factor, and not a label as in `marker_2_mm` or `lag_400ms`."""
    if any(match.group("exponent", "divisor", "unit_divisor")):
        return True
    number = match["number"] or ""
    is_delimited = not stem or re.search(r"([(\[{</]|\bin)\s*$", stem)
    is_time_step = not match["space"] and TIME_WORDS.issuperset(split_words(stem))
    return bool(
        number and (is_delimited or is_time_step or re.fullmatch(r"0?[.,]0*1|1e.*", number))
    )


def _compute_factor(match: re.Match[str]) -> float:
    number = float((match["number"] or f"1e{match['exponent'] or 0}").replace(",", "."))
    factor = number / float(match["divisor"] or 1) / float(match["unit_divisor"] or 1)
    return factor if 1e-12 <= factor <= 1e12 else float("nan")


def find_axis(words: Sequence[str]) -> str | None:
    """Return the one item of `AXIS_PAIRS` that `words` refer to, or None. Codes take precedence."""
    for axis_by_word in AXIS_BY_CODE, AXIS_BY_WORD:
        if len(axes := {axis_by_word[word] for word in words if word in axis_by_word}) == 1:
            return axes.pop()
    return None


def infer_directions(names: Sequence[Sequence[str]]) -> tuple[str, ...]:
    """Return the anatomical directions in which each of one or three columns may increase.

    `names` holds each column's words. `SI` allows "SI", and `Superior` only "S". The result is
    empty if the names are not anatomical.
    """
    if len(names) == 1:
        return tuple(AXIS_BY_CODE[word] for word in names[0] if word in AXIS_BY_CODE)[:1]
    axes = [find_axis(words) or "" for words in names]
    if set(axes) != set(AXIS_PAIRS):
        return ()
    own_words = [[w for w in words if not all(w in other for other in names)] for words in names]
    return tuple(
        words[0][0].upper() if len(words) == 1 and words[0] in DIRECTION_WORDS else axis
        for words, axis in zip(own_words, axes, strict=True)
    )
