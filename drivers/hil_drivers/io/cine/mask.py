"""Read a target delineation from a binary mask of one slice or of several."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from contourpy import contour_generator
from scipy import ndimage

from hil_drivers.core.arrays import BoolArray, FloatArray
from hil_drivers.core.errors import InputError
from hil_drivers.geometry.slices import are_parallel
from hil_drivers.io.cine.mask_files import MaskSource, map_mask_to_slices, open_mask
from hil_drivers.io.cine.pixel_grid import PixelGrid


@dataclass(frozen=True, eq=False)
class MaskRegion:
    """The contour and centroid of one connected region of a mask."""

    contour_px: FloatArray  # (n, 2) as (row, col), not closed
    centroid_px: FloatArray
    pixel_count: int


@dataclass(frozen=True, eq=False)
class MaskStack:
    """A target mask over several slices, with its region on each slice."""

    masks: list[BoolArray]  # (row, col) for each slice
    regions: list[MaskRegion | None]  # None for a slice that does not intersect the target
    sha256: str


def read_mask_stack(
    source: MaskSource, grids: Sequence[PixelGrid], mask_slice_index: int | None = None
) -> MaskStack:
    """Read the mask file or array `source` on slices with `grids`, and fill its holes.

    Each slice may have at most one region. If `mask_slice_index` is given, `source` may be a single
    image of the slice with that index, unless the slices are a parallel stack.
    """
    geometries = [grid.geometry for grid in grids if grid.geometry]
    if len(geometries) < len(grids) or are_parallel(geometries):
        mask_slice_index = 0 if len(grids) == 1 else None
    with open_mask(source) as content:
        slices = map_mask_to_slices(content, grids, mask_slice_index)
        values = np.concatenate([slice_values.ravel() for slice_values in slices])
        if not np.isfinite(values).all() or len(np.unique(values)) != 2 or values.min() != 0:
            raise InputError(
                "a mask must have two values: 0 outside the target and one positive value inside"
            )
        masks = [ndimage.binary_fill_holes(slice_values > 0) for slice_values in slices]
        regions = [
            _extract_region(mask, f"slice {index}" if masks[1:] else "the mask")
            if mask.any()
            else None
            for index, mask in enumerate(masks)
        ]
    bits = np.packbits(np.concatenate([mask.ravel() for mask in masks]))
    return MaskStack(masks, regions, hashlib.sha256(bits.tobytes()).hexdigest())


def find_largest_region(regions: Sequence[MaskRegion | None]) -> int:
    """Return the index of the one of `regions` with the most pixels."""
    return int(np.argmax([region.pixel_count if region else 0 for region in regions]))


def find_contours_px(mask: BoolArray) -> list[FloatArray]:
    """Return each contour of the 2D `mask` as an open (n, 2) polygon of (row, col) points."""
    contours = contour_generator(z=np.pad(mask, 1).astype(float)).lines(0.5)
    return [np.asarray(line)[:-1, ::-1] - 1 for line in contours]


def _extract_region(mask: BoolArray, name: str) -> MaskRegion:
    if mask.all():
        raise InputError(f"{name} has a region that encloses all zero pixels; invert the mask")
    contours = find_contours_px(mask)
    if len(contours) > 1:
        raise InputError(f"{name} has {len(contours)} separate regions; keep one")
    return MaskRegion(contours[0], np.argwhere(mask).mean(axis=0), int(mask.sum()))
