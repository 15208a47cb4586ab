"""Options that supply metadata missing from a cine file."""

from numbers import Integral
from typing import Annotated, Literal

from pydantic import Field, field_validator

from hil_drivers.core.options import Options
from hil_drivers.io.common import MIN_RATE_HZ

MIN_PIXEL_MM, MAX_PIXEL_MM = 0.01, 50
MAX_FRAME_RATE_HZ = 1000
PixelSpacing = Annotated[float, Field(ge=MIN_PIXEL_MM, le=MAX_PIXEL_MM)]


class CineOptions(Options):
    """Metadata that a cine file may lack. A value that contradicts the file is rejected."""

    frame_rate_hz: float | None = Field(
        default=None,
        ge=MIN_RATE_HZ,
        le=MAX_FRAME_RATE_HZ,
        description="Frame rate of one slice, if the file has no timestamps.",
    )
    pixel_mm: tuple[PixelSpacing, PixelSpacing] | None = Field(
        default=None, description="Pixel spacing (row, col), or one number for square pixels."
    )
    slice: int | None = Field(
        default=None, ge=0, description="Index of the slice to read, counted from 0."
    )
    series: tuple[Annotated[int, Field(ge=0)], ...] | None = Field(
        default=None,
        min_length=1,
        description="DICOM SeriesNumber to read, if the directory has several series. A list "
        "reads them together, as one series for each plane.",
    )
    time_axis: int | None = Field(
        default=None,
        ge=0,
        le=3,
        description="Index of the time axis in a NIfTI or MetaImage file of three axes; "
        "0 is the file's x.",
    )
    transform: Literal["qform", "sform"] | None = Field(
        default=None, description="NIfTI transform to use, if the qform and sform disagree."
    )
    phase: bool | None = Field(
        default=None,
        description="Require phase data, and read the phase images of a DICOM directory.",
    )
    field_t: float | None = Field(
        default=None, gt=0, description="Field strength for thermometry, if the file lacks it."
    )
    echo_time_ms: float | None = Field(
        default=None,
        gt=0,
        description="Echo time: selects one of several DICOM echoes, or supplies it for "
        "thermometry if the file lacks it.",
    )

    @field_validator("pixel_mm", mode="before")
    @classmethod
    def _expand_scalar_spacing(cls, value: object) -> object:
        return (value, value) if isinstance(value, int | float | str) else value

    @field_validator("series", mode="before")
    @classmethod
    def _split_series(cls, value: object) -> object:
        return str(value).split(",") if isinstance(value, Integral | str) else value
