"""Tests of the mask readers."""

import numpy as np
import pytest

from hil_drivers.core.errors import InputError
from hil_drivers.io.cine.mask import read_mask_stack
from hil_drivers.io.cine.pixel_grid import PixelGrid

SHAPE = (3, 16, 20)
GRIDS = [PixelGrid(SHAPE[1:])] * 3


def build_mask_stack():
    values = np.zeros(SHAPE, np.uint8)
    values[1, 2:5, 10:15] = values[2, 6:8, 3:5] = 255
    return values


def write_mask(directory, values):
    np.save(directory / "mask.npy", values)
    return directory / "mask.npy"


def test_read_mask_stack_returns_region_per_slice_and_fills_holes(tmp_path):
    values = build_mask_stack()
    values[1, 3, 11] = 0
    masks = read_mask_stack(write_mask(tmp_path, values), GRIDS)
    assert np.array_equal(masks.masks, build_mask_stack() > 0)
    empty, first, second = masks.regions
    assert empty is None
    assert (first.centroid_px.tolist(), second.centroid_px.tolist()) == ([3, 12], [6.5, 3.5])
    assert first.contour_px.min(axis=0).tolist() == [1.5, 9.5]


def test_read_mask_stack_accepts_2d_mask_as_one_slice(tmp_path):
    path = write_mask(tmp_path, build_mask_stack()[1])
    masks = read_mask_stack(path, GRIDS[:1])
    assert np.array_equal(masks.masks, build_mask_stack()[1:2] > 0)
    assert masks.sha256 == read_mask_stack(build_mask_stack()[1], GRIDS[:1]).sha256


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (build_mask_stack()[1], r"\(slice, row, col\) of shape \(3, 16, 20\)"),
        (build_mask_stack().transpose(1, 2, 0), r"shape is \(16, 20, 3\)"),
        (build_mask_stack() * 0, "two values"),
        (255 - build_mask_stack(), "invert"),
        (build_mask_stack() | build_mask_stack()[:, ::-1], "slice 1 has 2 separate regions"),
    ],
)
def test_read_mask_stack_rejects_invalid_mask(tmp_path, values, message):
    with pytest.raises(InputError, match=f"mask.npy: .*{message}"):
        read_mask_stack(write_mask(tmp_path, values), GRIDS)


def test_archive_gives_a_mask_for_each_slice_that_it_names(tmp_path):
    np.savez(tmp_path / "mask.npz", mask_2=build_mask_stack()[2], mask_1=build_mask_stack()[1])
    assert np.array_equal(
        read_mask_stack(tmp_path / "mask.npz", GRIDS).masks, build_mask_stack() > 0
    )
    with pytest.raises(InputError, match="mask of slice 2, but only 2"):
        read_mask_stack(tmp_path / "mask.npz", GRIDS[:2])
