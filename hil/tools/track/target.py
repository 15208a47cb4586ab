"""The target of `hil.track`: the user's points, mask and labels, checked against the cine."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hil_controllers.estimation.interface import Prescription, SliceContour
from hil_drivers.core.arrays import BoolArray, FloatArray
from hil_drivers.core.errors import InputError
from hil_drivers.devices.scanner import Frame
from hil_drivers.io.cine.mask import MaskRegion, find_largest_region, read_mask_stack
from hil_drivers.io.cine.mask_files import MaskSource, read_labels
from hil_drivers.io.cine.pixel_grid import check_target_in_view, get_pixel_grid
from hil_drivers.io.cine.reader import Cine
from hil_drivers.io.common import hash_arrays

MAX_POINT_COUNT = 1000
MAX_MASK_PIXELS = 1_000_000_000  # of all frames together; a longer cine gets no masks


@dataclass(frozen=True, eq=False)
class TrackingTarget:
    """What to track on the plane `slice_index`, and the labels to score it against."""

    slice_index: int
    points_px: FloatArray  # (n, 2)
    regions: Sequence[MaskRegion | None]  # the mask's, on each plane
    labels: BoolArray | None
    hashes: dict[str, str]  # of the mask and the labels

    def create_prescription(self, frames: Sequence[Frame], reference_frame: int) -> Prescription:
        """Prescribe the target on the index `reference_frame` among its plane's learning `frames`.

        A mask's centroid is the first point. Its regions on other planes go on the nearest frames.
        """
        frame = [frame for frame in frames if frame.slice == self.slice_index][reference_frame]
        if (region := self.regions[self.slice_index]) is None:
            return Prescription(frame, self.points_px)
        farthest_first = sorted(frames, key=lambda f: -abs(f.acquired_ns - frame.acquired_ns))
        others = [
            SliceContour(nearest, other.contour_px)
            for index, nearest in {f.slice: f for f in farthest_first}.items()
            if index != self.slice_index and (other := self.regions[index])
        ]
        points_px = np.vstack([region.centroid_px, self.points_px])
        is_centred = bool(others) and not len(self.points_px)
        return Prescription(frame, points_px, region.contour_px, others, is_centred)


def read_target(
    cines: Sequence[Cine],
    points: Sequence[Sequence[float]],
    mask: MaskSource | None,
    labels: MaskSource | None,
    target_slice: int | None,
) -> TrackingTarget:
    """Validate `points`, and read `mask` and `labels`, on the index `target_slice` of `cines`.

    With only a mask, `target_slice` is by default the plane with its largest region.
    """
    if len(points) > MAX_POINT_COUNT:
        raise InputError(f"At most {MAX_POINT_COUNT} `points` can be tracked, got {len(points)}.")
    if malformed := [point for point in points if np.shape(point) != (2,)]:
        raise InputError(f"Each of `points` must be (row, col), got {malformed[0]!r}.")
    if mask is None and not len(points):
        raise InputError("There is nothing to track. Give `points` or `mask`.")
    is_required = len(cines) > 1 and (len(points) or labels is not None)
    if target_slice not in range(len(cines)) and (is_required or target_slice is not None):
        raise InputError(
            f"The cine has {len(cines)} plane(s). Set `target_slice` to the one on which the "
            f"target is given, from 0 to {len(cines) - 1}, or read only one with `slice`."
        )
    regions: Sequence[MaskRegion | None] = [None] * len(cines)
    grids, hashes, label_masks = list(map(get_pixel_grid, cines)), {}, None
    if mask is not None:
        stack = read_mask_stack(mask, grids, target_slice)
        regions, hashes["mask"] = stack.regions, stack.sha256
    index = find_largest_region(regions) if target_slice is None else target_slice
    if mask is not None and regions[index] is None:
        raise InputError(f"The `mask` is empty on `target_slice` {index}.")
    points_px = np.array(points, float).reshape(-1, 2)
    cines[index].check_points_in_image(points_px, "`points`")
    region = regions[index]
    check_target_in_view(grids, index, region.centroid_px if region else points_px[0])
    if labels is not None:
        if not can_write_masks(cines[index]):
            raise InputError(f"`labels` needs a cine of at most {MAX_MASK_PIXELS:,} pixels in all.")
        label_masks = read_labels(labels, cines[index])
        hashes["labels"] = hash_arrays(label_masks)
    return TrackingTarget(index, points_px, regions, label_masks, hashes)


def can_write_masks(cine: Cine) -> bool:
    """Return whether a mask for each frame of `cine` fits in memory."""
    return bool(np.prod(cine.frames.shape) <= MAX_MASK_PIXELS)
