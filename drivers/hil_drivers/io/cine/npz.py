"""Read a cine from a NumPy archive: the array `frames`, with its timestamps and geometry.

Slices that differ in size are `frames_0`, `frames_1` and so on. Every other array may then have
such a suffix too; without one it applies to all slices.
"""

import math
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import IO, NamedTuple
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy

from hil_drivers.core.arrays import AnyArray, FloatArray
from hil_drivers.core.errors import InputError
from hil_drivers.io.cine.options import CineOptions
from hil_drivers.io.cine.phase import apply_phase
from hil_drivers.io.frames import (
    COMPLEX_BYTES,
    MAX_SLICES,
    RawSlice,
    SliceSelector,
    check_cine_size,
    check_fits_in_memory,
    normalize_axes,
    split_slices,
)

MIN_THICKNESS_MM, MAX_THICKNESS_MM = 0.1, 100
MAX_ORIGIN_MM = 10_000


class _ArrayGroup(NamedTuple):
    """The arrays of `archive` whose names have `suffix`, and those that all slices share."""

    archive: ZipFile
    suffix: str = ""

    def find_name(self, name: str) -> str | None:
        """Return the name under which the array `name` is stored, or None if it is absent."""
        candidates = name + self.suffix, name
        return next((c for c in candidates if f"{c}.npy" in self.archive.NameToInfo), None)

    def open_array(self, name: str) -> IO[bytes]:
        """Open the .npy member of the array `name`."""
        return self.archive.open(f"{self.find_name(name)}.npy")


def read_npz(
    path: Path | IO[bytes], options: CineOptions, select_slices: SliceSelector
) -> list[RawSlice]:
    """Read the slices that `select_slices` returns from the .npz at `path`; `options` is unused."""
    try:
        with ZipFile(path) as archive:
            if not (groups := _list_slice_groups(archive)):
                return _read_slices(_ArrayGroup(archive), select_slices)
            return [_read_slices(groups[i], range)[0] for i in select_slices(len(groups))]
    except (BadZipFile, EOFError, RuntimeError, TokenError, ValueError, zlib.error) as error:
        raise InputError(
            f"the file is corrupt or not an .npz ({error}); write it again with numpy.savez"
        ) from None


def _list_slice_groups(archive: ZipFile) -> list[_ArrayGroup]:
    """Return a group for each array `frames_N` in `archive`, or [] if it has `frames` itself."""
    names = archive.namelist()
    suffixes = [match[1] for name in names if (match := re.fullmatch(r"frames(_\d+)\.npy", name))]
    if "frames.npy" in names or not suffixes:
        return []
    groups = [_ArrayGroup(archive, f"_{index}") for index in range(len(suffixes))]
    if len(groups) > MAX_SLICES or {group.suffix for group in groups} != set(suffixes):
        raise InputError(
            f"name the slices' arrays frames_0, frames_1 and so on, up to {MAX_SLICES} of them"
        )
    if any(_read_frames_shape(group)[1] > 1 for group in groups):
        raise InputError("save each of frames_0, frames_1 and so on as (t, row, col)")
    return groups


def _read_slices(arrays: _ArrayGroup, select_slices: SliceSelector) -> list[RawSlice]:
    frame_count, slice_count, rows, cols = _read_frames_shape(arrays)
    slice_indices = select_slices(slice_count)
    times_s = _read_times_s(arrays, frame_count, slice_count)
    pixel_mm = _read_vector(arrays, "pixel_mm", 1, 2)
    slice_mm = _read_vector(arrays, "slice_mm", slice_count)
    thickness_mm, placements = _read_thickness_mm(arrays), _read_placements(arrays, slice_count)
    echo_time_ms, field_t = _read_scalar(arrays, "echo_time_ms"), _read_scalar(arrays, "field_t")
    volumes = (volume.reshape(slice_count, rows, cols) for volume in _iter_frames(arrays))
    return [
        RawSlice(
            frames,
            None if times_s is None else times_s[:, index],
            pixel_mm,
            *placements[index],
            thickness_mm=thickness_mm,
            echo_time_ms=echo_time_ms,
            field_t=field_t,
            slice_mm=None
            if slice_mm is None or not np.isfinite(slice_mm[index])
            else float(slice_mm[index]),
            format_details={"Format": "NumPy archive"},
        )
        for index, frames in zip(
            slice_indices, split_slices(volumes, frame_count, slice_indices), strict=True
        )
    ]


def _read_placements(
    arrays: _ArrayGroup, slice_count: int
) -> Sequence[tuple[FloatArray | None, FloatArray | None]]:
    """Return each slice's `origin_mm` and `axes`, or None for both unless both are stored."""
    if not (arrays.find_name("origin_mm") and arrays.find_name("axes")):
        return [(None, None)] * slice_count
    origins_mm = _read_vector(arrays, "origin_mm", 3 * slice_count)
    axes = _read_vector(arrays, "axes", 6, 6 * slice_count)
    assert origins_mm is not None
    assert axes is not None
    for name, item_shape in ("origin_mm", (3,)), ("axes", (2, 3)):
        if (shape := _read_shape_and_dtype(arrays, name)[0])[-len(item_shape) :] != item_shape:
            raise InputError(
                f"array '{arrays.find_name(name)}' has shape {shape}; "
                f"save {item_shape} for each slice"
            )
    if not (abs(origins_mm) <= MAX_ORIGIN_MM).all():
        raise InputError(
            f"array '{arrays.find_name('origin_mm')}' is not finite or exceeds {MAX_ORIGIN_MM} mm"
        )
    all_axes = np.broadcast_to(axes.reshape(-1, 2, 3), (slice_count, 2, 3))
    return list(zip(origins_mm.reshape(-1, 3), map(normalize_axes, all_axes), strict=True))


def _read_frames_shape(arrays: _ArrayGroup) -> tuple[int, ...]:
    """Validate the header of `frames` in `arrays`, and return its shape (t, slice, row, col)."""
    if not arrays.find_name("frames"):
        names = ", ".join(name.removesuffix(".npy") for name in arrays.archive.namelist()[:10])
        raise InputError(
            f"the archive contains {names or 'nothing'}; save the images under the name 'frames'"
        )
    shape, dtype = _read_shape_and_dtype(arrays, "frames")
    if len(shape) not in (3, 4) or dtype.kind not in "iufc" or 0 in shape:
        raise InputError(
            f"array 'frames{arrays.suffix}' is {dtype} of shape {shape}; "
            "save numbers of shape (t, row, col) or (t, slice, row, col)"
        )
    check_cine_size(shape, dtype.itemsize)
    return shape if len(shape) == 4 else (shape[0], 1, *shape[1:])


def _iter_frames(arrays: _ArrayGroup) -> Iterator[AnyArray]:
    """Iterate over the time points of `arrays`, as complex arrays if it has phase images.

    A `phase` of fewer than three axes, such as each frame's respiratory phase, is ignored.
    """
    if not arrays.find_name("phase") or len(_read_shape_and_dtype(arrays, "phase")[0]) < 3:
        return _iter_first_axis(arrays, "frames")
    (shape, dtype), expected = (
        _read_shape_and_dtype(arrays, "phase"),
        _read_shape_and_dtype(arrays, "frames")[0],
    )
    if shape != expected or dtype.kind != "f":
        raise InputError(
            f"array 'phase' is {dtype} of shape {shape}; save radians of shape {expected}"
        )
    check_cine_size(shape, COMPLEX_BYTES)
    return map(
        apply_phase,
        _iter_first_axis(arrays, "frames"),
        _iter_first_axis(arrays, "phase"),
        strict=True,
    )


def _iter_first_axis(arrays: _ArrayGroup, name: str) -> Iterator[AnyArray]:
    """Iterate over the first axis of array `name`, without loading it all if it is in C order."""
    with arrays.open_array(name) as file:
        shape, is_fortran, dtype = _read_header(file)
        if is_fortran:
            check_fits_in_memory(shape, dtype.itemsize)
            yield from _read_array(arrays, name)
            return
        for _ in range(shape[0]):
            content = file.read(math.prod(shape[1:]) * dtype.itemsize)
            yield np.frombuffer(content, dtype).reshape(shape[1:])


def _read_times_s(arrays: _ArrayGroup, frame_count: int, slice_count: int) -> FloatArray | None:
    """Return the timestamps as a (`frame_count`, `slice_count`) array, or None if absent."""
    if (times_s := _read_vector(arrays, "times_s", frame_count, frame_count * slice_count)) is None:
        return None
    if len(times_s) > frame_count and (shape := _read_shape_and_dtype(arrays, "times_s")[0]) != (
        frame_count,
        slice_count,
    ):
        raise InputError(
            f"array 'times_s' has shape {shape}; save it as (t, slice), {frame_count, slice_count}"
        )
    return np.broadcast_to(times_s.reshape(frame_count, -1), (frame_count, slice_count))


def _read_thickness_mm(arrays: _ArrayGroup) -> float | None:
    stored = _read_scalar(arrays, "thickness_mm")
    if stored is not None and not MIN_THICKNESS_MM <= stored <= MAX_THICKNESS_MM:
        raise InputError(
            f"array 'thickness_mm' is {stored:g}, outside {MIN_THICKNESS_MM} to "
            f"{MAX_THICKNESS_MM}; "
            "check its unit"
        )
    return stored


def _read_scalar(arrays: _ArrayGroup, name: str) -> float | None:
    stored = _read_vector(arrays, name, 1)
    return None if stored is None else float(stored[0])


def _read_vector(arrays: _ArrayGroup, name: str, *sizes: int) -> FloatArray | None:
    """Return array `name` flattened, or None if absent. Its size must be one of `sizes`."""
    if not arrays.find_name(name):
        return None
    shape, dtype = _read_shape_and_dtype(arrays, name)
    if dtype.kind not in "iuf" or math.prod(shape) not in sizes:
        expected = " or ".join(map(str, dict.fromkeys(sizes)))
        raise InputError(
            f"array '{arrays.find_name(name)}' is {dtype} of shape {shape}; "
            f"save {expected} real numbers"
        )
    return _read_array(arrays, name).astype(np.float64).ravel()


def _read_shape_and_dtype(arrays: _ArrayGroup, name: str) -> tuple[tuple[int, ...], np.dtype]:
    with arrays.open_array(name) as file:
        shape, _, dtype = _read_header(file)
    return shape, dtype


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    is_first_version = npy.read_magic(file) == (1, 0)
    return (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(file)


def _read_array(arrays: _ArrayGroup, name: str) -> AnyArray:
    with arrays.open_array(name) as file:
        return npy.read_array(file, allow_pickle=False)
