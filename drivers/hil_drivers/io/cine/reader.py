"""Read a recorded cine, as a time series for each slice, from any supported format."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryFile

import numpy as np
from numpy.typing import ArrayLike

from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.errors import InputError
from hil_drivers.geometry.slices import SliceGeometry
from hil_drivers.io.cine.options import MAX_PIXEL_MM, MIN_PIXEL_MM
from hil_drivers.io.cine.options import CineOptions as CineOptions
from hil_drivers.io.cine.stack import check_slices
from hil_drivers.io.cine.trackrad import find_frames_file
from hil_drivers.io.cine.unsupported import reject_unsupported_format
from hil_drivers.io.common import (
    MissingMetadataError,
    check_sample_rate,
    hash_arrays,
    is_dicom,
    prefix_errors_with_path,
)
from hil_drivers.io.frames import (
    FrameStore,
    RawSlice,
    SliceSelector,
    StoredLayout,
)

PRF_RANGES = {"field_t": (0.05, 12), "echo_time_ms": (0.5, 200)}
MAX_HOURS = 24
FORMAT_HINT = "use DICOM, NIfTI, MetaImage or .npz"
FORMAT_BY_SUFFIX = {
    ".npz": "NumPy",
    ".nii": "NIfTI",
    ".nii.gz": "NIfTI",
    ".mha": "MetaImage",
    ".mhd": "MetaImage",
}
READERS = {  # imported on first use, since their libraries are slow to import
    "DICOM": "hil_drivers.io.cine.dicom:read_dicom",
    "MetaImage": "hil_drivers.io.cine.metaimage:read_metaimage",
    "NIfTI": "hil_drivers.io.cine.nifti:read_nifti",
    "NumPy": "hil_drivers.io.cine.npz:read_npz",
}
FORMATS_BY_OPTION = {
    "series": ["DICOM"],
    "time_axis": ["NIfTI", "MetaImage"],
    "transform": ["NIfTI"],
}

FormatReader = Callable[[Path, CineOptions, SliceSelector], list[RawSlice]]
# A path, the frames, or the arrays of an .npz by name.
type CineSource = str | Path | ArrayLike | Mapping[str, ArrayLike]


@dataclass(frozen=True, eq=False)
class Cine:
    """The frames of one slice over time, with timestamps, geometry and sequence parameters."""

    frames: FrameStore  # real or complex
    times_s: FloatArray  # strictly increasing; 0 is the earliest frame of the slices read together
    pixel_mm: tuple[float, float]  # spacing between rows, and between columns
    origin_mm: FloatArray | None  # as in SliceGeometry, like `axes`; None if the file lacks it
    axes: FloatArray | None
    acquisition_ms: float | None  # duration of one frame's acquisition, if a header has it
    thickness_mm: float | None
    sha256: str  # of the pixels, times and geometry
    slice_mm: float | None = None  # the position along the slice normal
    echo_time_ms: float | None = None
    field_t: float | None = None
    format_details: dict[str, str] = field(default_factory=dict)  # no patient identifiers
    layout: StoredLayout = field(default_factory=StoredLayout)

    @cached_property
    def geometry(self) -> SliceGeometry | None:
        """The slice's position and orientation in the patient, or None if the file lacks them."""
        if self.origin_mm is None or self.axes is None:
            return None
        return SliceGeometry(self.pixel_mm, self.origin_mm, self.axes, self.thickness_mm)

    def get_prf_constants(self) -> tuple[float, float]:
        """Return the field strength in T and the echo time in ms for PRF thermometry.

        Raise `InputError` if either is missing or outside `PRF_RANGES`.
        """
        for name, (low, high) in PRF_RANGES.items():
            if (value := getattr(self, name)) is None:
                raise InputError(f"Thermometry needs `{name}`, which the cine lacks; set it.")
            if not low <= value <= high:
                raise InputError(f"`{name}` is {value:g}, outside {low} to {high}; check its unit.")
        return self.field_t or 0, self.echo_time_ms or 0

    def check_points_in_image(self, points_px: FloatArray, name: str) -> None:
        """Raise `InputError`, prefixed with `name`, if a (row, col) of `points_px` is off the
        image.
        """
        check_points_in_image(self.frames.shape[1:], points_px, name)


def read_cine(source: CineSource, options: CineOptions) -> Cine:
    """Read one slice of the cine `source`: `options.slice`, or else the only slice."""
    return _read_cines(source, options, partial(_select_one_slice, options.slice))[0]


def read_slices(source: CineSource, options: CineOptions) -> list[Cine]:
    """Read all slices of the cine `source` on a common time base, or only `options.slice` if set.

    They are parallel slices or crossing planes, in the order in which `options.slice` indexes them.
    """
    if options.slice is None:
        return _read_cines(source, options, range)
    return [read_cine(source, options)]


def _select_one_slice(configured: int | None, slice_count: int) -> Sequence[int]:
    if configured is None and slice_count == 1:
        return [0]
    if configured is None or configured >= slice_count:
        raise InputError(
            f"the cine has {slice_count} slice(s); set `slice`, from 0 to {slice_count - 1}"
        )
    return [configured]


def _read_cines(
    source: CineSource, options: CineOptions, select_slices: SliceSelector
) -> list[Cine]:
    path = Path(source) if isinstance(source, str | Path) else None
    with prefix_errors_with_path(path or Path("`cine`")):
        slices = (
            _read_file(path, options, select_slices)
            if path
            else _read_arrays(source, options, select_slices)
        )
        times_s = [
            _resolve_times_s(s.times_s, len(s.frames), options.frame_rate_hz) for s in slices
        ]
        start_s, is_stack = min(times[0] for times in times_s), len(slices) > 1
        cines = [
            _build_cine(raw_slice, times - start_s, options, is_stack)
            for raw_slice, times in zip(slices, times_s, strict=True)
        ]
        if is_stack:
            check_slices(cines)
    return cines


def _build_cine(
    raw_slice: RawSlice, times_s: FloatArray, options: CineOptions, is_stack: bool
) -> Cine:
    if times_s[-1] > MAX_HOURS * 3600:
        raise InputError(
            f"the cine lasts {times_s[-1]:g} s, over the limit of {MAX_HOURS} hours; "
            "check the timestamps, or use a part of it"
        )
    frames, pixel_mm = raw_slice.frames, _resolve_pixel_mm(raw_slice.pixel_mm, options.pixel_mm)
    origin_mm, axes, slice_mm = raw_slice.origin_mm, raw_slice.axes, raw_slice.slice_mm
    if origin_mm is not None and axes is not None:
        slice_mm = float(SliceGeometry(pixel_mm, origin_mm, axes).normal @ origin_mm)
    stack_position_mm = np.array([slice_mm], float) if is_stack else None
    sha256 = hash_arrays(frames, times_s, np.array(pixel_mm), origin_mm, axes, stack_position_mm)
    acquisition = raw_slice.acquisition_ms, raw_slice.thickness_mm
    if options.phase and frames.dtype.kind != "c":
        raise InputError(
            "the cine has no phase; save an .npz with complex 'frames', or 'phase' in radians"
        )
    prf = {
        name: _resolve_prf_constant(name, getattr(raw_slice, name), getattr(options, name))
        for name in PRF_RANGES
    }
    fields = frames, times_s, pixel_mm, origin_mm, axes, *acquisition
    details = raw_slice.format_details, raw_slice.layout
    return Cine(*fields, sha256, slice_mm, prf["echo_time_ms"], prf["field_t"], *details)


def _resolve_prf_constant(
    name: str, stored: float | None, configured: float | None
) -> float | None:
    """Return the `configured` value of constant `name`, or else the `stored` one.

    They must agree within 1 %, unless `stored` is implausible, such as a field strength in gauss.
    """
    low, high = PRF_RANGES[name]
    if stored and configured and low <= stored <= high and abs(configured / stored - 1) > 0.01:
        raise InputError(
            f"the file has {name} = {stored:g} but `{name}` is {configured:g}; omit `{name}`"
        )
    return configured or stored


def _read_file(path: Path, options: CineOptions, select_slices: SliceSelector) -> list[RawSlice]:
    if path.is_dir():
        path = find_frames_file(path) or path
    elif not path.stat().st_size:
        raise InputError(f"the file is empty; {FORMAT_HINT}")
    format_name = detect_format_by_suffix(path) or "DICOM"
    _check_options_apply(options, format_name)
    if format_name == "DICOM" and not path.is_dir():
        reject_unsupported_format(path)
        if not is_dicom(path):
            raise InputError(f"the file is not a cine; {FORMAT_HINT}")
    read_format: FormatReader = resolve_name(READERS[format_name])
    return [
        replace(raw, layout=raw.layout._replace(format_name=format_name, path=path))
        for raw in read_format(path, options, select_slices)
    ]


def _read_arrays(
    source: CineSource, options: CineOptions, select_slices: SliceSelector
) -> list[RawSlice]:
    """Read the arrays `source` by way of a temporary .npz, so that the same rules apply to both."""
    _check_options_apply(options, "NumPy")
    arrays = source if isinstance(source, Mapping) else {"frames": source}
    with TemporaryFile() as file:
        try:
            np.savez(file, allow_pickle=False, **arrays)
        except TypeError, ValueError:
            raise InputError(
                "expected a path, an array of frames, or a mapping from names to arrays of numbers"
            ) from None
        return resolve_name(READERS["NumPy"])(file, options, select_slices)


def _check_options_apply(options: CineOptions, format_name: str) -> None:
    for option, format_names in FORMATS_BY_OPTION.items():
        if getattr(options, option) is not None and format_name not in format_names:
            raise InputError(
                f"`{option}` applies only to {' or '.join(format_names)}, not {format_name}; "
                f"omit `{option}`"
            )


def detect_format_by_suffix(path: Path) -> str | None:
    """Return the cine format that the suffix of `path` denotes, or None if there is none."""
    matches = (
        name for suffix, name in FORMAT_BY_SUFFIX.items() if path.name.lower().endswith(suffix)
    )
    return None if path.is_dir() else next(matches, None)


def _resolve_times_s(
    stored: FloatArray | None, frame_count: int, rate_hz: float | None
) -> FloatArray:
    """Validate and return the `stored` timestamps, or generate them from `rate_hz` if absent."""
    if stored is None:
        if rate_hz is None:
            raise MissingMetadataError(
                "the file has no frame timestamps; set `frame_rate_hz`", frame_rate_hz=1000
            )
        return np.arange(frame_count) / rate_hz
    is_invalid = ~np.isfinite(stored) | np.r_[False, stored[1:] <= stored[:-1]]
    if is_invalid.any():
        index = is_invalid.argmax()
        raise InputError(
            f"frame {index} is at {stored[index]} s; timestamps must be finite and increasing"
        )
    check_sample_rate(stored, rate_hz, "frame_rate_hz")
    return stored


def _resolve_pixel_mm(
    stored: FloatArray | None, configured: tuple[float, float] | None
) -> tuple[float, float]:
    """Validate and return the `stored` pixel spacing, or the `configured` one if absent."""
    if stored is None:
        if configured is None:
            raise MissingMetadataError(
                "the file has no pixel spacing, or no unit for it; set `pixel_mm`",
                pixel_mm=MAX_PIXEL_MM,
            )
        return configured
    pixel_mm = float(stored[0]), float(stored[-1])
    description = "the pixel spacing is {:g} × {:g} mm".format(*pixel_mm)
    if not all(MIN_PIXEL_MM <= spacing_mm <= MAX_PIXEL_MM for spacing_mm in pixel_mm):
        raise InputError(f"{description}, outside {MIN_PIXEL_MM} to {MAX_PIXEL_MM}; check its unit")
    if configured and not np.allclose(configured, pixel_mm, rtol=0.01):
        raise InputError(f"{description} but `pixel_mm` is {configured}; omit `pixel_mm`")
    return pixel_mm


def check_points_in_image(shape: tuple[int, ...], points_px: FloatArray, name: str) -> None:
    """Raise `InputError` if any (row, col) of `points_px` is outside an image of `shape`.

    `name` is the parameter or key that the points came from, and starts the message.
    """
    rows, cols = shape
    is_inside = (points_px >= -0.5) & (points_px <= (rows - 0.5, cols - 0.5))
    for row, col in points_px[~is_inside.all(axis=1)]:
        raise InputError(
            f"{name}: {row:g},{col:g} is outside the image. Give the row (0 to {rows - 1}) "
            f"and then the column (0 to {cols - 1})."
        )
