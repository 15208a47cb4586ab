"""Read a cine from a grid of voxels, as NIfTI and MetaImage store it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from hil_drivers.core.arrays import AnyArray, FloatArray
from hil_drivers.core.errors import InputError
from hil_drivers.io.cine.options import CineOptions
from hil_drivers.io.common import MissingMetadataError
from hil_drivers.io.frames import (
    MAX_SIDE_PX,
    RawSlice,
    SliceSelector,
    StoredLayout,
    check_cine_size,
    normalize_axes,
    split_slices,
)

BLOCK_BYTES = 16_000_000


@dataclass(frozen=True, eq=False)
class VoxelGrid:
    """The header of a voxel grid, and a function that reads a region of its voxels.

    Axes are in the file's order, fastest-varying first. None marks metadata that the file lacks.
    """

    shape: tuple[int, ...]
    pixel_bytes: int
    read_region: Callable[[tuple[slice, ...]], AnyArray]
    spacing_mm: FloatArray | None  # along the first three axes
    directions: FloatArray | None  # one LPS unit vector in each row, for the first three axes
    origin_mm: FloatArray | None
    format_details: dict[str, str]
    period_s: float | None = None
    delays_s: dict[int, FloatArray] = field(default_factory=dict)  # slice time offsets, by axis
    time_axis: int | None = None
    field_t: float | None = None


@dataclass(frozen=True, eq=False)
class VoxelMask:
    """The values of a mask on a voxel grid, and the grid's position in the patient."""

    values: AnyArray  # four axes in the file's order, fastest-varying first
    steps_mm: FloatArray | None  # the LPS step along each of the first three axes, if known
    origin_mm: FloatArray

    @classmethod
    def from_header(
        cls, values: AnyArray, steps_mm: FloatArray | None, origin_mm: FloatArray
    ) -> Self:
        """Return the mask of `values`, with `steps_mm` and `origin_mm` unless they are defaults."""
        if math.prod(values.shape[4:]) != 1:
            raise InputError(f"the shape is {values.shape}; expected at most four axes")
        if steps_mm is not None:
            if not (np.isfinite([*steps_mm, origin_mm]).all() and np.linalg.det(steps_mm)):
                raise InputError("the geometry in the header is not valid; write the file again")
            directions = steps_mm / np.linalg.norm(steps_mm, axis=1, keepdims=True)
            if not origin_mm.any() and is_default_orientation(directions, origin_mm, values.shape):
                steps_mm = None
        return cls(values.reshape((*values.shape, 1, 1, 1)[:4]), steps_mm, origin_mm)


def is_default_orientation(
    directions: FloatArray, origin_mm: FloatArray, shape: tuple[int, ...]
) -> bool:
    """Return whether `directions` is the identity that writers store when given no orientation.

    An identity counts as a real orientation only if `origin_mm` is nonzero and `shape` has a fourth
    axis.
    """
    is_identity = any(np.allclose(directions, np.diag([sign, sign, 1])) for sign in (1, -1))
    return is_identity and not (origin_mm.any() and math.prod(shape[3:]) > 1)


def read_grid(
    grid: VoxelGrid, options: CineOptions, select_slices: SliceSelector
) -> list[RawSlice]:
    """Read the slices of `grid` that `select_slices` returns.

    Time is the fourth axis, or else `options.time_axis`. The shortest spatial axis indexes the
    slices.
    """
    sizes = (*grid.shape, 1)[:4]
    if len(grid.shape) < 3 or math.prod(grid.shape[4:]) != 1:
        raise InputError(
            f"the shape is {grid.shape}; expected three or four axes, one of them time"
        )
    time_axis = _resolve_time_axis(grid, sizes, options.time_axis)
    spatial_axes = [axis for axis in (3, 2, 1, 0) if axis != time_axis]
    slice_axis = min(spatial_axes, key=sizes.__getitem__)
    row_axis, col_axis = (axis for axis in spatial_axes if axis != slice_axis)
    order = time_axis, slice_axis, row_axis, col_axis
    check_cine_size(tuple(sizes[axis] for axis in order), grid.pixel_bytes)
    slice_indices = select_slices(sizes[slice_axis])
    stores = split_slices(_iter_volumes(grid, order), sizes[time_axis], slice_indices)
    axis_description = (
        f"{grid.shape}: time is axis {time_axis}, rows are axis {row_axis} and columns axis "
        f"{col_axis}"
    )
    return [
        RawSlice(
            frames,
            _compute_times_s(grid, len(frames), slice_axis, slice_index),
            None if grid.spacing_mm is None else grid.spacing_mm[[row_axis, col_axis]],
            _compute_origin_mm(grid, slice_axis, slice_index),
            None
            if grid.directions is None
            else normalize_axes(grid.directions[[row_axis, col_axis]]),
            field_t=grid.field_t,
            format_details=grid.format_details | {"Stored shape": axis_description},
            layout=StoredLayout(axis_order=order, slice_index=slice_index),
        )
        for slice_index, frames in zip(slice_indices, stores, strict=True)
    ]


def _resolve_time_axis(grid: VoxelGrid, sizes: tuple[int, ...], configured: int | None) -> int:
    stored = 3 if sizes[3] > 1 else grid.time_axis
    if stored is not None and configured not in (None, stored):
        raise InputError(
            f"the file's time axis is {stored} but `time_axis` is {configured}; omit `time_axis`"
        )
    if (axis := configured if stored is None else stored) is None:
        likely_size = max(sizes) if max(sizes) > MAX_SIDE_PX else min(sizes[:3])
        raise MissingMetadataError(
            f"the shape is {sizes[:3]} and the header marks no axis as time; "
            "set `time_axis` to 0, 1 or 2",
            time_axis=sizes.index(likely_size),
        )
    return axis


def _iter_volumes(grid: VoxelGrid, axis_order: tuple[int, ...]) -> Iterator[AnyArray]:
    """Yield a (slice, row, col) array for each time point, reading `grid` in blocks.

    `axis_order` holds the file's axes for time, slice, row and column.
    """
    time_axis, frame_count = axis_order[0], grid.shape[axis_order[0]]
    block_length = max(BLOCK_BYTES * frame_count // (math.prod(grid.shape) * grid.pixel_bytes), 1)
    for start in range(0, frame_count, block_length):
        region = [slice(0, size) for size in grid.shape]
        region[time_axis] = slice(start, min(start + block_length, frame_count))
        block = grid.read_region(tuple(region))
        yield from block.reshape((*block.shape, 1)[:4]).transpose(axis_order)


def _compute_times_s(
    grid: VoxelGrid, frame_count: int, slice_axis: int, slice_index: int
) -> FloatArray | None:
    if grid.period_s is None:
        return None
    delay_s = grid.delays_s[slice_axis][slice_index] if slice_axis in grid.delays_s else 0
    return np.arange(frame_count) * grid.period_s + delay_s


def _compute_origin_mm(grid: VoxelGrid, slice_axis: int, slice_index: int) -> FloatArray | None:
    if grid.origin_mm is None or grid.directions is None or grid.spacing_mm is None:
        return None
    return grid.origin_mm + (
        slice_index and slice_index * grid.spacing_mm[slice_axis] * grid.directions[slice_axis]
    )
