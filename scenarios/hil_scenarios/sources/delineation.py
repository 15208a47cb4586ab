"""Delineate the target on a recorded or live cine, from the user's point, track or mask."""

from collections.abc import Sequence

import numpy as np

from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.errors import InputError
from hil_drivers.devices.scanner import Acquisition
from hil_drivers.io.cine.mask import MaskRegion, find_largest_region, read_mask_stack
from hil_drivers.io.cine.pixel_grid import PixelGrid, check_target_in_view
from hil_scenarios.config.schema import Scenario, TargetOptions
from hil_scenarios.devices.connector import Provenance
from hil_scenarios.sources.base import TargetDelineation, locate_target, select_contour_frames


def read_target_regions(
    target: TargetOptions, grids: Sequence[PixelGrid], provenance: Provenance
) -> Sequence[MaskRegion | None]:
    """Return the region of `target.file` on each of `grids`, and add its hash to `provenance`."""
    if target.file is None:
        return [None] * len(grids)
    mask = read_mask_stack(target.file, grids, target.slice)
    provenance.hashes["target.file"] = mask.sha256
    return mask.regions


def select_target_slice(scenario: Scenario, regions: Sequence[MaskRegion | None]) -> int:
    """Return the index in `regions` of the slice on which `scenario` delineates the target.

    With only a mask, that is by default the slice with the largest region.
    """
    target, count = scenario.target, len(regions)
    if count == 1:
        if target.slice:
            raise InputError(f"target.slice is {target.slice}, but only one slice is played.")
        return 0
    if target.slice is None and any(regions) and not (scenario.reference.file or target.point_px):
        return find_largest_region(regions)
    if target.slice is None or target.slice >= count:
        alternative = (
            "" if scenario.source_class.IS_LIVE else ", or play only one with scanner.slice"
        )
        raise InputError(
            f"The cine holds {count} slices. Set target.slice to the target's, from 0 to "
            f"{count - 1}{alternative}."
        )
    return target.slice


def delineate_target(
    target: TargetOptions,
    learning: Sequence[Acquisition],
    slice_index: int,
    track_px: FloatArray,
    regions: Sequence[MaskRegion | None],
    grids: Sequence[PixelGrid],
) -> TargetDelineation:
    """Return the delineation of `target` on the index `slice_index` of the slices with `grids`.

    `track_px` is the reference track, or NaN, at each of the `learning` acquisitions. `regions`
    holds the mask's region on each slice.
    """
    indices = [acquisition.index for acquisition in learning if acquisition.slice == slice_index]
    if target.frame is not None and target.frame not in indices:
        raise InputError(
            f"target.frame: frame {target.frame} shows another slice than the target's, "
            f"whose first frames are {indices[:3]}; pick one of its own."
        )
    region, shape = regions[slice_index], grids[slice_index].shape
    index, point_px = locate_target(target, track_px, indices[0], region, shape)
    check_target_in_view(grids, slice_index, point_px)
    drawn = ((a.index, regions[a.slice]) for a in select_contour_frames(learning, index))
    contours_px = {i: region.contour_px for i, region in drawn if region}
    is_centred = target.point_px is None and bool(np.isnan(track_px).all())
    return TargetDelineation(index, point_px, contours_px, is_centred)
