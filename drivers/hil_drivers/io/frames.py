"""The decoded frames and metadata of a slice, and the size limits that apply to all formats."""

import math
import shutil
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import SpooledTemporaryFile, gettempdir
from threading import Lock
from typing import NamedTuple

import numpy as np

from hil_drivers.core.arrays import AnyArray, FloatArray
from hil_drivers.core.errors import InputError

IN_MEMORY_BYTES = 16_000_000

MIN_SIDE_PX, MAX_SIDE_PX = 16, 1024
COMPLEX_BYTES = 8
MAX_FRAMES, MAX_SLICES = 1_000_000, 1000
MAX_BYTES, MAX_UNSTREAMED_BYTES = 100_000_000_000, 4_000_000_000
COSINE_TOLERANCE, POSITION_TOLERANCE_MM = 1e-3, 0.1

# Maps the number of slices in a recording to the indices of the slices to read.
SliceSelector = Callable[[int], Sequence[int]]


class FrameStore:
    """A (t, row, col) array of finite pixels that is read and written one frame at a time.

    Frames that total more than `IN_MEMORY_BYTES` are kept in a temporary file.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.shape, self.dtype = shape, dtype.newbyteorder("=")
        self._frame_bytes = math.prod(shape[1:]) * dtype.itemsize
        size_bytes = len(self) * self._frame_bytes
        if size_bytes > IN_MEMORY_BYTES and size_bytes > shutil.disk_usage(gettempdir()).free:
            raise InputError(
                f"the frames need {size_bytes / 1e9:.2g} GB in {gettempdir()}; "
                "free that much space or set TMPDIR"
            )
        self._file, self._lock = SpooledTemporaryFile(IN_MEMORY_BYTES), Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._file.truncate(size_bytes)

    def __len__(self) -> int:
        return self.shape[0]

    def __setitem__(self, index: int, image: AnyArray) -> None:
        if image.dtype.kind in "fc" and not np.isfinite(image).all():
            raise InputError(f"frame {index} has NaN or infinite pixels; replace them with 0")
        self._file.seek(index * self._frame_bytes)
        self._file.write(image.reshape(self.shape[1:]).astype(self.dtype, copy=False).tobytes())

    def __getitem__(self, index: int | slice) -> AnyArray:
        selection = range(len(self))[index]
        if isinstance(selection, range):
            return np.array([self[i] for i in selection], self.dtype).reshape(-1, *self.shape[1:])
        image = np.empty(self.shape[1:], self.dtype)
        with self._lock:
            self._file.seek(selection * self._frame_bytes)
            self._file.readinto(image.data)
        return image

    def __iter__(self) -> Iterator[AnyArray]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> AnyArray:
        return np.asarray(self[:], dtype)


def split_slices(
    volumes: Iterable[AnyArray], frame_count: int, slice_indices: Sequence[int]
) -> list[FrameStore]:
    """Return one store for each of `slice_indices`, filled in one pass over `volumes`.

    `volumes` yields `frame_count` arrays of shape (slice, row, col), one for each time point.
    """
    stores: list[FrameStore] = []
    for index, volume in zip(range(frame_count), volumes, strict=True):
        stores = stores or [
            FrameStore((frame_count, *volume.shape[1:]), volume.dtype) for _ in slice_indices
        ]
        for store, slice_index in zip(stores, slice_indices, strict=True):
            store[index] = volume[slice_index]
    return stores


class StoredLayout(NamedTuple):
    """How a cine is stored: its `format_name`, its `path`, and for a voxel grid its axes."""

    format_name: str = "NumPy"
    path: Path | None = None
    axis_order: tuple[int, ...] = ()  # the file's axes for time, slice, row and column
    slice_index: int = 0  # along the file's slice axis


@dataclass(frozen=True, eq=False)
class RawSlice:
    """One slice over time, as a format's reader returns it.

    The fields are those of `Cine`, before options are applied. None marks metadata that the file
    lacks.
    """

    frames: FrameStore
    times_s: FloatArray | None  # on a time base common to all slices of the recording
    pixel_mm: FloatArray | None
    origin_mm: FloatArray | None = None
    axes: FloatArray | None = None
    acquisition_ms: float | None = None
    thickness_mm: float | None = None
    slice_mm: float | None = None
    echo_time_ms: float | None = None
    field_t: float | None = None
    format_details: dict[str, str] = field(default_factory=dict)  # no patient identifiers
    layout: StoredLayout = field(default_factory=StoredLayout)


def normalize_axes(axes: FloatArray) -> FloatArray:
    """Validate and normalise `axes`, the (2, 3) directions down a column and along a row."""
    if not np.allclose(axes @ axes.T, np.eye(2), atol=0.01):
        raise InputError(
            f"the orientation {axes.round(3).tolist()} is not two perpendicular unit vectors; "
            "export the cine again"
        )
    return axes / np.linalg.norm(axes, axis=1, keepdims=True)


def get_plane_sort_key(normal: FloatArray, origin_mm: FloatArray) -> tuple[int, float]:
    """Return the key by which the plane with `normal` through `origin_mm` is numbered.

    The order is sagittal, coronal, axial; and then towards left, posterior or superior.
    """
    axis = int(abs(normal).argmax())
    return axis, float(np.sign(normal[axis]) * normal @ origin_mm)


def check_fits_in_memory(shape: tuple[int, ...], pixel_bytes: int) -> None:
    """Raise `InputError` if an array of `shape` and `pixel_bytes` is too large to load at once."""
    if math.prod(shape) * pixel_bytes > MAX_UNSTREAMED_BYTES:
        raise InputError(
            f"the file cannot be read frame by frame and has over {MAX_UNSTREAMED_BYTES / 1e9:g} "
            "GB of pixels; use a shorter cine, or save it as NIfTI"
        )


def check_cine_size(shape: tuple[int, ...], pixel_bytes: int) -> None:
    """Raise `InputError` if a cine of `shape` (t, ..., row, col) is outside the size limits.

    `pixel_bytes` is the size of one pixel. Call this before any pixel is read.
    """
    frame_count, *slice_counts, rows, cols = shape
    if not MIN_SIDE_PX <= min(rows, cols) <= max(rows, cols) <= MAX_SIDE_PX:
        raise InputError(
            f"the images are {rows} × {cols} pixels; "
            f"use {MIN_SIDE_PX} to {MAX_SIDE_PX} pixels per side, with time as the first axis"
        )
    if not 2 <= frame_count <= MAX_FRAMES:
        raise InputError(f"the cine has {frame_count} frame(s); expected 2 to {MAX_FRAMES}")
    if math.prod(slice_counts) > MAX_SLICES:
        raise InputError(
            f"the cine has {math.prod(slice_counts)} slices; the limit is {MAX_SLICES}"
        )
    if math.prod(shape) * pixel_bytes > MAX_BYTES:
        raise InputError(f"the cine has over {MAX_BYTES / 1e9:g} GB of pixels; use a shorter cine")
