"""Check that the slices of a recording can be read together, as a stack or as crossing planes."""

from collections.abc import Sequence
from itertools import combinations
from typing import TYPE_CHECKING

import numpy as np

from hil_drivers.geometry.slices import are_parallel
from hil_drivers.io.common import MissingMetadataError
from hil_drivers.io.frames import COSINE_TOLERANCE, POSITION_TOLERANCE_MM

if TYPE_CHECKING:
    from hil_drivers.io.cine.reader import Cine


def are_crossing_planes(cines: Sequence[Cine]) -> bool:
    """Return whether all of `cines` have a geometry, and their planes are not all parallel."""
    geometries = [cine.geometry for cine in cines if cine.geometry]
    return len(geometries) == len(cines) and not are_parallel(geometries)


def order_slices(cines: Sequence[Cine]) -> list[int]:
    """Return the indices of `cines` in a scanner's order: along the normal if they are parallel."""
    indices = list(range(len(cines)))
    if are_crossing_planes(cines):
        return indices
    return sorted(indices, key=lambda index: cines[index].slice_mm or 0)


def check_slices(cines: Sequence[Cine]) -> None:
    """Raise `MissingMetadataError` unless `cines` are distinct slices of one recording.

    Parallel slices must also share one pixel grid.
    """
    for index, cine in enumerate(cines):
        if cine.slice_mm is None:
            raise MissingMetadataError(
                f"the position of slice {index} is unknown; save a finite 'slice_mm', or "
                "'origin_mm' and 'axes', in an .npz, export the cine with its geometry, or set "
                "`slice`",
                slice=0,
            )
    is_stack = not are_crossing_planes(cines)
    for (i, a), (j, b) in combinations(enumerate(cines), 2):
        is_stack_pair = is_stack and i == 0  # a grid that matches the first matches all
        if conflict := (is_stack_pair and _describe_grid_mismatch(a, b)) or _describe_conflict(
            a, b
        ):
            raise MissingMetadataError(
                f"slices {i} and {j} {conflict}; set `slice` to read one", slice=0
            )


def _describe_grid_mismatch(a: Cine, b: Cine) -> str | None:
    """Return why `a` and `b` are not slices of one stack, or None if they are."""
    if (a.axes is None) != (b.axes is None):
        return "do not both have an orientation"
    if a.axes is not None and b.axes is not None and abs(a.axes - b.axes).max() > COSINE_TOLERANCE:
        return "are nearly but not exactly parallel, or their rows run in different directions"
    if a.frames.shape[1:] != b.frames.shape[1:]:
        return f"differ in size, {a.frames.shape[1:]} and {b.frames.shape[1:]}"
    if not np.allclose(a.pixel_mm, b.pixel_mm, rtol=1e-4):
        return f"differ in pixel spacing, {a.pixel_mm} and {b.pixel_mm} mm"
    return None


def _describe_conflict(a: Cine, b: Cine) -> str | None:
    """Return why `a` and `b` are not distinct slices of one recording, or None if they are."""
    if a.times_s[0] > b.times_s[-1] or b.times_s[0] > a.times_s[-1]:
        return "were recorded one after the other"
    cosine = float(a.geometry.normal @ b.geometry.normal) if a.geometry and b.geometry else 1
    distance_mm = abs((a.slice_mm or 0) - np.sign(cosine) * (b.slice_mm or 0))
    if abs(cosine) > 1 - COSINE_TOLERANCE and distance_mm <= POSITION_TOLERANCE_MM:
        return f"are both at {a.slice_mm:g} mm along the normal"
    return None
