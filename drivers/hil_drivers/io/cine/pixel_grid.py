"""The size and placement of a slice's images, whether they are recorded or live."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.errors import InputError
from hil_drivers.geometry.slices import SliceGeometry, are_parallel
from hil_drivers.io.cine.reader import Cine


class PixelGrid(NamedTuple):
    """The (row, col) `shape` of a slice's images, and their `geometry` if the file gives one."""

    shape: tuple[int, ...]
    geometry: SliceGeometry | None = None


def get_pixel_grid(cine: Cine) -> PixelGrid:
    """Return the grid of the frames of `cine`."""
    return PixelGrid(cine.frames.shape[1:], cine.geometry)


def check_target_in_view(
    grids: Sequence[PixelGrid], slice_index: int, point_px: FloatArray
) -> None:
    """Raise `InputError` if a crossing plane of `grids` cannot show the target.

    The target is at `point_px` on the index `slice_index`, and is projected onto each other plane.
    """
    own = grids[slice_index].geometry
    for index, (shape, geometry) in enumerate(grids):
        if own and geometry and not are_parallel([own, geometry]):
            projected_px = geometry.to_pixel(own.to_patient(point_px))
            if ((projected_px < -0.5) | (projected_px > np.subtract(shape, 0.5))).any():
                raise InputError(
                    f"The target lies outside the image of slice {index}, at row and column "
                    f"{projected_px.round().tolist()}. Check the target and the planes' geometry."
                )
