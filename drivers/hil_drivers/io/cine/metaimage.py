"""Read a cine or a mask from a MetaImage file, and write masks to one."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from hil_drivers.core.arrays import AnyArray
from hil_drivers.core.errors import InputError
from hil_drivers.io.cine.options import CineOptions
from hil_drivers.io.cine.trackrad import find_case_directory, read_case_number
from hil_drivers.io.cine.voxel_grid import VoxelGrid, VoxelMask, is_default_orientation, read_grid
from hil_drivers.io.frames import RawSlice, SliceSelector, StoredLayout, check_fits_in_memory

try:
    import SimpleITK
except ImportError:
    raise InputError("MetaImage needs SimpleITK; pip install 'mr-hil[metaimage]'") from None

sitk: Any = SimpleITK
STDERR, HEADER_BYTES = 2, 10_000
ITK_FAILURE_MESSAGES = (b"Uncompress failed", b"not read completely")


def read_metaimage(
    path: Path, options: CineOptions, select_slices: SliceSelector
) -> list[RawSlice]:
    """Read the slices that `select_slices` returns from the MetaImage cine at `path`.

    `options` may give the time axis. A TrackRAD case supplies its own, with its frame rate and
    field strength.
    """
    grid = _open_grid(path)
    if case_directory := find_case_directory(path):
        rate_hz = read_case_number(case_directory, "frame-rate.json")
        grid = replace(
            grid,
            time_axis=0,
            period_s=rate_hz and 1 / rate_hz,
            field_t=read_case_number(case_directory, "*field-strength.json"),
            format_details={"Format": "MetaImage, TrackRAD case"},
        )
    elif grid.directions is None and np.array_equal(grid.spacing_mm, [1, 1, 1]):  # type: ignore[arg-type]
        grid = replace(grid, spacing_mm=None)  # unit spacing is the writer's default
    return read_grid(grid, options, select_slices)


def read_metaimage_mask(path: Path) -> VoxelMask:
    """Read the MetaImage mask at `path`."""
    reader = _open_reader(path)
    check_fits_in_memory(reader.GetSize(), 1)
    with _translate_itk_errors():
        values = sitk.GetArrayFromImage(reader.Execute()).T
    if (axis_count := reader.GetDimension()) < 3:
        return VoxelMask.from_header(values, None, np.zeros(3))
    steps_mm = np.reshape(reader.GetDirection(), (axis_count, axis_count)) * reader.GetSpacing()
    return VoxelMask.from_header(values, steps_mm[:3, :3].T, np.array(reader.GetOrigin()[:3]))


def write_metaimage_masks(path: Path, voxels: AnyArray, layout: StoredLayout) -> None:
    """Write `voxels`, in the axis order of the cine of `layout`, to `path` with its geometry."""
    assert layout.path
    source = _open_reader(layout.path)
    axis_count = source.GetDimension()
    image = sitk.GetImageFromArray(voxels.reshape(voxels.shape[:axis_count]).T, isVector=False)
    image.SetSpacing(source.GetSpacing())
    image.SetDirection(source.GetDirection())
    image.SetOrigin(source.GetOrigin())
    first_voxel = [
        layout.slice_index * (axis == layout.axis_order[1]) for axis in range(axis_count)
    ]
    image.SetOrigin(image.TransformIndexToPhysicalPoint(first_voxel))
    try:
        sitk.WriteImage(image, str(path), useCompression=True)
    except RuntimeError:
        raise OSError(f"cannot write {path}") from None


def _open_reader(path: Path) -> Any:
    reader = sitk.ImageFileReader()
    reader.SetImageIO("MetaImageIO")
    reader.SetFileName(str(path))
    with _translate_itk_errors():
        reader.ReadImageInformation()
    return reader


def _open_grid(path: Path) -> VoxelGrid:
    reader = _open_reader(path)
    shape, axis_count = reader.GetSize(), reader.GetDimension()
    if reader.GetNumberOfComponents() != 1 or axis_count < 3:
        raise InputError(
            f"the file has {axis_count} axes and {reader.GetNumberOfComponents()} value(s) per "
            "pixel; use greyscale images with three or four axes"
        )
    pixel_bytes = sitk.Image([1, 1], reader.GetPixelID()).GetSizeOfPixelComponent()
    directions = np.reshape(reader.GetDirection(), (axis_count, axis_count))[:3, :3].T
    spacing_mm, origin_mm = np.array(reader.GetSpacing()[:3]), np.array(reader.GetOrigin()[:3])

    @cache
    def read_all() -> AnyArray:
        check_fits_in_memory(shape, pixel_bytes)
        with _translate_itk_errors():
            return sitk.GetArrayFromImage(reader.Execute()).T

    def read_region(region: tuple[slice, ...]) -> AnyArray:
        reader.SetExtractIndex([extent.start for extent in region])
        reader.SetExtractSize([extent.stop - extent.start for extent in region])
        with _translate_itk_errors():
            return sitk.GetArrayFromImage(reader.Execute()).T

    return VoxelGrid(
        shape,
        pixel_bytes,
        (lambda region: read_all()[region]) if _is_compressed(path) else read_region,
        spacing_mm,
        None if is_default_orientation(directions, origin_mm, shape) else directions,
        origin_mm,
        {"Format": "MetaImage"},
    )


def _is_compressed(path: Path) -> bool:
    """Return whether `path` is compressed.

    ITK would decompress it from the start for each region.
    """
    with path.open("rb") as file:
        return bool(re.search(rb"CompressedData\s*=\s*[Tt1]", file.read(HEADER_BYTES)))


@contextmanager
def _translate_itk_errors() -> Iterator[None]:
    """Capture ITK's output on stderr, and raise `InputError` if ITK fails in the block.

    ITK reports some failures only on stderr, and then returns pixels that it never read.
    """
    with TemporaryFile() as captured:
        stderr = os.dup(STDERR)
        os.dup2(captured.fileno(), STDERR)
        try:
            yield
            captured.seek(0)
            if any(map(captured.read().__contains__, ITK_FAILURE_MESSAGES)):
                raise RuntimeError
        except RuntimeError:
            raise InputError(
                "the file is corrupt, truncated or not MetaImage; write it again"
            ) from None
        finally:
            os.dup2(stderr, STDERR)
            os.close(stderr)
