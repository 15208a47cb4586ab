"""Read masks from arrays, images and cine formats, and map them to the pixels of a cine."""

import re
import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name
from tokenize import TokenError
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib.format import open_memmap
from PIL import Image, UnidentifiedImageError

from hil_drivers.core.arrays import AnyArray
from hil_drivers.core.errors import InputError
from hil_drivers.io.cine.pixel_grid import PixelGrid, get_pixel_grid
from hil_drivers.io.cine.reader import Cine, detect_format_by_suffix
from hil_drivers.io.cine.voxel_grid import VoxelMask
from hil_drivers.io.common import is_dicom, prefix_errors_with_path
from hil_drivers.io.frames import COSINE_TOLERANCE, check_fits_in_memory

VOXEL_READERS = {  # imported on first use, since their libraries are slow to import
    "DICOM": "hil_drivers.io.cine.dicom_masks:read_dicom_mask",
    "MetaImage": "hil_drivers.io.cine.metaimage:read_metaimage_mask",
    "NIfTI": "hil_drivers.io.cine.nifti:read_nifti_mask",
}
ARCHIVE_NAMES = ("mask", "masks", "labels")
DECODING_ERRORS = (
    *(ValueError, EOFError, SyntaxError, TokenError, TypeError, BadZipFile, zlib.error),
    *(RuntimeError, UnidentifiedImageError, Image.DecompressionBombError),
)

type MaskSource = str | Path | AnyArray
# An array, the arrays of an archive by slice index, or a voxel grid.
type MaskContent = AnyArray | dict[int, AnyArray] | VoxelMask


@contextmanager
def open_mask(source: MaskSource, name: str = "mask") -> Iterator[MaskContent]:
    """Yield the content of the file or array `source`, the parameter called `name`.

    Each `InputError` in the block is prefixed with the file's path, or with `name`.
    """
    is_file = isinstance(source, str | Path)
    with prefix_errors_with_path(Path(str(source) if is_file else f"`{name}`")):
        try:
            content = _read_file(Path(str(source))) if is_file else _check_real(np.asarray(source))
        except DECODING_ERRORS:
            raise InputError(
                "this is not a mask; use an .npy or .npz array, a PNG image, NIfTI, MetaImage "
                "or a DICOM image"
            ) from None
        yield content


def _read_file(path: Path) -> MaskContent:
    format_name = detect_format_by_suffix(path) or ("DICOM" if is_dicom(path) else None)
    if format_name in VOXEL_READERS:
        path.stat()  # the libraries would report a missing file as a corrupt one
        mask: VoxelMask = resolve_name(VOXEL_READERS[format_name])(path)
        _check_real(mask.values)
        return mask
    if format_name == "NumPy":
        return _read_archive(path)
    if path.suffix.lower() == ".npy":
        return _check_real(open_memmap(path, "r"))
    with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
        is_colour = len(image.getbands()) > 1
        return np.asarray(image.convert("RGB")).max(axis=2) if is_colour else np.array(image)


def _read_archive(path: Path) -> MaskContent:
    """Return the arrays `mask_0`, `mask_1` and so on of the .npz at `path`, or its one mask."""
    with ZipFile(path) as members:
        check_fits_in_memory((sum(member.file_size for member in members.filelist),), 1)
    with np.load(path) as archive:
        if matches := [m for name in archive if (m := re.fullmatch(r"mask_(\d+)", name))]:
            return {int(match[1]): _check_real(archive[match[0]]) for match in matches}
        (name,) = [name for name in archive if name in ARCHIVE_NAMES or len(archive) == 1]
        return _check_real(archive[name])


def _check_real(values: AnyArray) -> AnyArray:
    if values.dtype.kind not in "biuf":
        raise TypeError("the values are not real numbers")
    return values


def get_stored_array(content: MaskContent) -> AnyArray | dict[int, AnyArray]:
    """Return `content` with no axes of length 1; a voxel grid as ([slice,] row, col)."""
    if isinstance(content, dict):
        return {index: np.squeeze(values) for index, values in content.items()}
    if not isinstance(content, VoxelMask):
        return np.squeeze(content)
    values = np.squeeze(content.values.T)  # as in a cine, the shortest axis indexes the slices
    return np.moveaxis(values, np.argmin(values.shape), 0) if values.ndim == 3 else values


def map_mask_to_slices(
    content: MaskContent, grids: Sequence[PixelGrid], mask_slice_index: int | None
) -> list[AnyArray]:
    """Return the values of the mask `content` on each of `grids`.

    A mask with a geometry is sampled at the pixels' positions. One image without a geometry
    belongs to the index `mask_slice_index`, if that is given, and the other slices are then empty.
    """
    if isinstance(content, VoxelMask) and all(_can_sample(content, grid) for grid in grids):
        if (time_count := content.values.shape[3]) > 1:
            raise InputError(f"the mask has {time_count} time points; keep the reference frame's")
        sampled = [_sample_voxels(content, content.values, grid)[0] for grid in grids]
        if content.values.any() and not any(map(np.any, sampled)):
            raise InputError("by its geometry the mask lies outside the cine; draw it on the cine")
        return sampled
    stored = get_stored_array(content)
    if isinstance(stored, dict):
        by_slice = stored
    elif stored.ndim == 2 and mask_slice_index is not None:
        by_slice = {mask_slice_index: stored}
    elif stored.shape == (expected := (len(grids), *grids[0].shape)):
        by_slice = dict(enumerate(stored))
    else:
        remedy = (
            f"save an .npy (slice, row, col) of shape {expected} or an .npz with mask_0, mask_1 "
            "and so on; for one image on crossing planes, state the target's slice"
            if grids[1:]
            else f"draw it on a frame of shape {expected[1:]}"
        )
        raise InputError(f"the mask's shape is {stored.shape}; {remedy}")
    for index, values in by_slice.items():
        if index >= len(grids):
            raise InputError(f"there is a mask of slice {index}, but only {len(grids)} slice(s)")
        if values.shape != grids[index].shape:
            raise InputError(
                f"the mask's shape is {values.shape}; draw it on a frame of shape "
                f"{grids[index].shape}"
            )
    return [by_slice.get(index, np.zeros(grid.shape, bool)) for index, grid in enumerate(grids)]


def read_labels(source: MaskSource, cine: Cine) -> AnyArray:
    """Read from `source` a binary label for each frame of `cine`, as (frame, row, col) booleans."""
    with open_mask(source, "labels") as content:
        labels = _map_labels(content, cine)
        if labels.shape != cine.frames.shape:
            raise InputError(
                f"the labels' shape is {labels.shape}; give one for each frame, {cine.frames.shape}"
            )
        is_inside = labels != 0
        if not ((inside := labels[is_inside]).size and 0 < inside.min() == inside.max()):
            raise InputError(
                "labels must have two values: 0 outside the target and one positive value inside"
            )
    return is_inside


def _map_labels(content: MaskContent, cine: Cine) -> AnyArray:
    if isinstance(content, dict):
        raise InputError("save the labels as one array of shape (frame, row, col)")
    if not isinstance(content, VoxelMask):
        return content
    # Of three axes, time is where the cine has its time, or else its slices, or else the last.
    time_axis = next(axis for axis in (*cine.layout.axis_order, 2) if axis != 3)
    values = content.values.swapaxes(3 if content.values.shape[3] > 1 else time_axis, 3)
    if _can_sample(content, grid := get_pixel_grid(cine)):
        return _sample_voxels(content, values, grid)
    return np.squeeze(values.T)


def _can_sample(mask: VoxelMask, grid: PixelGrid) -> bool:
    return mask.steps_mm is not None and grid.geometry is not None


def _sample_voxels(mask: VoxelMask, values: AnyArray, grid: PixelGrid) -> AnyArray:
    """Return the (x, y, z, t) `values`, placed as `mask` is, nearest to each pixel of `grid`.

    The result is (t, row, col), and 0 outside the voxels. A mask of one slice gives nothing on a
    plane that crosses it.
    """
    assert mask.steps_mm is not None
    assert grid.geometry
    to_voxel, sizes = np.linalg.inv(mask.steps_mm), np.array(values.shape[:3])
    pixels_mm = grid.geometry.to_patient(np.moveaxis(np.indices(grid.shape), 0, -1))
    indices = np.rint((pixels_mm - mask.origin_mm) @ to_voxel).clip(-1, sizes).astype(int)
    is_inside = ((indices >= 0) & (indices < sizes)).all(axis=-1)
    normals = (to_voxel / np.linalg.norm(to_voxel, axis=0)).T[sizes == 1]
    is_inside &= (abs(normals @ grid.geometry.normal) > 1 - COSINE_TOLERANCE).all()
    sampled = np.zeros((values.shape[3], *grid.shape), values.dtype)
    sampled[:, is_inside] = values[*indices[is_inside].T].T
    return sampled
