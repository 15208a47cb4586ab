"""Exit codes, and the options and argument parsers that several commands share."""

from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from hil.errors import InputError


class ExitCode(IntEnum):
    """The process exit code of a `hil` command."""

    PASSED = 0
    FAILED = 1
    BAD_INPUT = 2
    ABORTED = 3


EXIT_CODES = {"pass": ExitCode.PASSED, "fail": ExitCode.FAILED, "aborted": ExitCode.ABORTED}

ScenarioArgument = Annotated[str, Parameter(help="A bundled scenario's name, or a YAML file.")]
OverridesOption = Annotated[
    list[str] | None, Parameter(help="KEY=VALUE, such as transport.delay_ms=25. Can be repeated.")
]
SeedOption = Annotated[int | None, Parameter(help="Seeds every noise source.")]
OutputOption = Annotated[
    Path | None,
    Parameter(help="The output directory, new or empty. By default a new one under runs/."),
]


def parse_assignments(settings: list[str] | None, option: str = "--set") -> dict[str, str]:
    """Parse the KEY=VALUE strings in `settings`; `option` is the flag that errors name."""
    values: dict[str, str] = {}
    for setting in settings or []:
        key, separator, value = (part.strip() for part in setting.partition("="))
        if not (key and separator):
            raise InputError(f"{option} {setting}: expected KEY=VALUE; --help has an example.")
        if key in values:
            raise InputError(f"{option}: {key} is set twice; keep one.")
        values[key] = value
    return values


def parse_point(text: str) -> tuple[float, float]:
    """Parse `text` of the form ROW,COL into pixel coordinates."""
    try:
        row, col = map(float, text.split(","))
    except ValueError:
        raise InputError(f"--point {text}: expected ROW,COL, such as 85,71.5.") from None
    return row, col


def omit_unset(**values: object) -> dict[str, Any]:
    """Return the items of `values` that are not None."""
    return {name: value for name, value in values.items() if value is not None}


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class CineFlags:
    """Flags for metadata that a cine file may lack.

    Parameters
    ----------
    frame_rate_hz
        The frame rate, if the file has no timestamps.
    pixel_mm
        The pixel size, or ROW,COL spacing, if the file has none.
    slice
        The index of the slice to read, counted from 0.
    series
        The DICOM series number, or one for each plane such as 3,4, if there are several series.
    time_axis
        The index of the time axis in a NIfTI or MetaImage of three axes; 0 is the file's x.
    transform
        qform or sform, if the two transforms of a NIfTI file disagree.
    field_t
        The field strength, for thermometry.
    echo_time_ms
        The echo time: selects one of several DICOM echoes, or supplies it for thermometry.
    """

    frame_rate_hz: float | None = None
    pixel_mm: str | None = None
    slice: int | None = None
    series: str | None = None
    time_axis: int | None = None
    transform: str | None = None
    field_t: float | None = None
    echo_time_ms: float | None = None

    def get_options(self) -> dict[str, Any]:
        """Return the flags that were given as `CineOptions` keywords, with `pixel_mm` split."""
        pair = self.pixel_mm and "," in self.pixel_mm and self.pixel_mm.split(",")
        return omit_unset(**vars(self) | {"pixel_mm": pair or self.pixel_mm})


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class TraceFlags:
    """Flags for metadata that a trace file may lack.

    Parameters
    ----------
    rate_hz
        Samples per second, if a trace has no timestamps.
    time_column
        A trace's time column, by name or counted from 0, if several could be.
    time_unit
        s or ms, if a trace's header has no unit.
    unit
        mm, cm or m, if a trace's header has no unit.
    amplitude_mm
        The peak-to-peak motion to which a trace in arbitrary units is scaled.
    columns
        A trace's one or three position columns, by name or counted from 0, such as 1,2,3.
    """

    rate_hz: float | None = None
    time_column: str | None = None
    time_unit: str | None = None
    unit: str | None = None
    amplitude_mm: float | None = None
    columns: str | None = None

    def get_options(self) -> dict[str, Any]:
        """Return the flags that were given as `TraceOptions` keywords."""
        return omit_unset(**vars(self))


DEFAULT_CINE_FLAGS, DEFAULT_TRACE_FLAGS = CineFlags(), TraceFlags()
