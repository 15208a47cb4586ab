"""Read a cine or a mask from a NIfTI-1 or NIfTI-2 file, and write masks to one."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel.openers import ImageOpener
from nibabel.spatialimages import HeaderDataError

from hil_drivers.core.arrays import AnyArray, FloatArray
from hil_drivers.core.errors import InputError
from hil_drivers.io.cine.options import CineOptions
from hil_drivers.io.cine.voxel_grid import VoxelGrid, VoxelMask, is_default_orientation, read_grid
from hil_drivers.io.common import RATE_TOLERANCE, MissingMetadataError
from hil_drivers.io.frames import (
    COSINE_TOLERANCE,
    POSITION_TOLERANCE_MM,
    RawSlice,
    SliceSelector,
    StoredLayout,
    check_fits_in_memory,
)

MM_PER_UNIT = {"meter": 1000, "mm": 1, "micron": 0.001}
SECONDS_PER_UNIT = {"sec": 1, "msec": 1e-3, "usec": 1e-6}
RAS_TO_LPS = np.array([-1, -1, 1])
# Converters often store RepetitionTime as the time step. `frame_rate_hz` replaces a step that is
# below the first of these values, and is required for one below the second.
DOUBTFUL_PERIOD_S, IMPLAUSIBLE_PERIOD_S = 0.05, 0.019


def read_nifti(path: Path, options: CineOptions, select_slices: SliceSelector) -> list[RawSlice]:
    """Read the slices that `select_slices` returns from the NIfTI cine at `path`.

    `options` may give the time axis, the transform and the pixel spacing.
    """
    with _translate_nibabel_errors(), ImageOpener(str(path)) as stream:
        image_class: Any = type(nibabel.load(path))
        image = image_class.from_file_map(
            image_class.make_file_map({"image": stream.fobj}), mmap=False
        )
        slices = read_grid(_build_grid(image, options), options, select_slices)
        stream.read(1)  # gzip verifies its checksum at the end of the stream
    return slices


@contextmanager
def _translate_nibabel_errors() -> Iterator[None]:
    """Silence nibabel in the block, and convert its exceptions to `InputError`."""
    logger = logging.getLogger("nibabel.global")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except InputError:
        raise
    except Exception:  # nibabel and gzip raise many exception types for a corrupt file
        raise InputError("the file is corrupt, truncated or not NIfTI; write it again") from None
    finally:
        logger.disabled = was_disabled


def read_nifti_mask(path: Path) -> VoxelMask:
    """Read the NIfTI mask at `path`. Its unit of length is mm unless the header has another."""
    with _translate_nibabel_errors():
        image: Any = nibabel.load(path, mmap=False)
        check_fits_in_memory(image.shape, image.get_data_dtype().itemsize)
        name, affine = _select_affine(image.header, "sform" if image.header["sform_code"] else None)
        columns_mm = (
            affine[:3].T * RAS_TO_LPS * MM_PER_UNIT.get(image.header.get_xyzt_units()[0], 1)
        )
        return VoxelMask.from_header(
            np.asarray(image.dataobj), None if name == "pixdim" else columns_mm[:3], columns_mm[3]
        )


def write_nifti_masks(path: Path, voxels: AnyArray, layout: StoredLayout) -> None:
    """Write `voxels`, in the axis order of the cine of `layout`, to `path` with its header."""
    assert layout.path
    with _translate_nibabel_errors():
        source: Any = nibabel.load(layout.path)
    voxels = voxels.reshape((*voxels.shape, *source.shape[4:])[: len(source.shape)])
    header = type(source.header)()  # the source's text fields may identify the patient
    header.set_data_shape(voxels.shape)
    header.set_data_dtype(np.uint8)
    shift = np.eye(4)
    shift[:3, 3] = layout.slice_index * (np.arange(3) == layout.axis_order[1])
    header.set_qform(source.header.get_qform() @ shift, int(source.header["qform_code"]))
    header.set_sform(source.header.get_sform() @ shift, int(source.header["sform_code"]))
    header["pixdim"], header["xyzt_units"] = source.header["pixdim"], source.header["xyzt_units"]
    nibabel.save(type(source)(voxels, None, header), path)


def _build_grid(image: Any, options: CineOptions) -> VoxelGrid:
    header, dtype = image.header, image.get_data_dtype()
    if dtype.kind not in "iufc":
        raise InputError("the images are in colour; use greyscale or complex images")
    is_scaled = (image.dataobj.slope, image.dataobj.inter) != (1, 0)

    def read_region(region: tuple[slice, ...]) -> AnyArray:
        block = image.dataobj[region]
        return block.astype("c8" if dtype.kind == "c" else "f4") if is_scaled else block

    transform_name, affine = _select_affine(header, options.transform)
    steps, origin = affine[:3, :3].T * RAS_TO_LPS, affine[:3, 3] * RAS_TO_LPS
    spacing, (unit, time_unit) = np.linalg.norm(steps, axis=1), header.get_xyzt_units()
    directions = steps / spacing[:, None]
    has_geometry = transform_name != "pixdim" and not is_default_orientation(
        directions, origin, image.shape
    )
    scale = (
        _get_mm_per_unit(unit, spacing, options.pixel_mm)
        if has_geometry or any(spacing != 1)
        else 0
    )
    return VoxelGrid(
        image.shape,
        dtype.itemsize,
        read_region,
        spacing * scale if scale else None,
        directions if has_geometry else None,
        origin * scale,
        {
            "Format": "NIfTI",
            "Header": f"geometry from {transform_name}; units {unit} and {time_unit}",
        },
        _read_period_s(header, time_unit, options.frame_rate_hz),
        _read_slice_delays_s(header, time_unit),
    )


def _select_affine(header: Any, configured: str | None) -> tuple[str, FloatArray]:
    """Return the name and matrix of the `configured` transform, or else of the one in `header`."""
    affines = {"sform": header.get_sform(coded=True)[0], "qform": header.get_qform(coded=True)[0]}
    affines = {name: affine for name, affine in affines.items() if affine is not None}
    if not all(np.isfinite(affine).all() for affine in affines.values()):
        raise InputError("the qform or sform is not finite; write the file again")
    if configured:
        if configured not in affines:
            raise InputError(f"the file has no {configured}; omit `transform`")
        return configured, affines[configured]
    if len(affines) == 2 and not _are_affines_close(*affines.values()):
        message = "the qform and sform disagree; set `transform` to qform or sform"
        raise MissingMetadataError(message, transform="sform")
    return next(iter(affines.items()), ("pixdim", np.diag([*header["pixdim"][1:4], 1.0])))


def _are_affines_close(a: FloatArray, b: FloatArray) -> bool:
    """Compare `a` and `b` to within a fraction of a voxel, since their unit may be unknown."""
    tolerances = np.linalg.norm(a[:3, :3], axis=0)
    tolerances = np.append(tolerances * COSINE_TOLERANCE, tolerances.min() * POSITION_TOLERANCE_MM)
    return bool((abs(a - b) <= tolerances).all())


def _get_mm_per_unit(
    unit: str, spacing: FloatArray, configured_mm: tuple[float, float] | None
) -> float:
    """Return the length in mm of the header's `unit`, or 0 if it is unknown.

    A `configured_mm` pixel spacing that equals the header's `spacing` shows that the unit is mm.
    """
    is_mm = configured_mm and all(
        np.isclose(size_mm, spacing, rtol=0.01).any() for size_mm in configured_mm
    )
    return MM_PER_UNIT.get(unit, 1 if is_mm else 0)


def _read_period_s(header: Any, unit: str, configured_hz: float | None) -> float | None:
    """Return the frame period in seconds from `header`, whose time unit is `unit`.

    Return None if it is missing, is exactly 1, which writers store by default, or is short enough
    to be a repetition time and contradicts `configured_hz`.
    """
    if unit not in (*SECONDS_PER_UNIT, "unknown"):
        raise InputError(f"the fourth axis is in {unit}; use a time series")
    step, shape = float(header["pixdim"][4]), header.get_data_shape()
    is_timed = unit in SECONDS_PER_UNIT and shape[3:4] > (1,) and step not in (0, 1)
    if not is_timed:
        return None
    period_s = step * SECONDS_PER_UNIT[unit]
    if configured_hz is None and 0 < period_s < IMPLAUSIBLE_PERIOD_S:
        raise MissingMetadataError(
            f"the header's time step gives {1 / period_s:.4g} Hz, which is implausible for a cine "
            "and may be the repetition time; set `frame_rate_hz`",
            frame_rate_hz=1,
        )
    is_contradicted = configured_hz and abs(period_s * configured_hz - 1) > RATE_TOLERANCE
    return None if is_contradicted and period_s < DOUBTFUL_PERIOD_S else period_s


def _read_slice_delays_s(header: Any, unit: str) -> dict[int, FloatArray]:
    """Return the slices' time offsets, keyed by the slice axis; `unit` is the header's unit."""
    with suppress(HeaderDataError):  # the header has no slice times
        delays = np.array(header.get_slice_times(), float)
        return {header.get_dim_info()[2]: delays * SECONDS_PER_UNIT.get(unit, 0)}
    return {}
