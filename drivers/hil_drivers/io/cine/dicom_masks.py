"""Read a mask from one DICOM file, and write masks as a multi-frame DICOM image."""

import warnings
from pathlib import Path

import numpy as np
from pydicom import Dataset
from pydicom.uid import MultiFrameGrayscaleByteSecondaryCaptureImageStorage, generate_uid
from pydicom.valuerep import format_number_as_ds

from hil_drivers.core.arrays import AnyArray, FloatArray
from hil_drivers.core.errors import InputError
from hil_drivers.io.cine.reader import Cine
from hil_drivers.io.cine.voxel_grid import VoxelMask
from hil_drivers.io.dicom.images import read_pixels, scan_headers, translate_image_errors
from hil_drivers.io.dicom.tags import read_numbers
from hil_drivers.io.frames import check_fits_in_memory, normalize_axes


def read_dicom_mask(path: Path) -> VoxelMask:
    """Read the DICOM image at `path`. Its frames must lie in one plane, and be in time order."""
    with warnings.catch_warnings(action="ignore"), translate_image_errors(path.name):
        images = scan_headers(path)
        first, plane = images[0].common, images[0].plane
        if not all(np.array_equal(image.plane, plane) for image in images):  # type: ignore[arg-type]
            raise InputError("the frames lie in several planes; save the mask as NIfTI")
        check_fits_in_memory((len(images), first["Rows"], first["Columns"]), 1)
        values = read_pixels([images])[0][:].T[:, :, None]
        if plane is None or (pixel_mm := read_numbers(first, "PixelSpacing", 2)) is None:
            return VoxelMask.from_header(values, None, np.zeros(3))
        directions = normalize_axes(plane[:6].reshape(2, 3))
        slice_step_mm = np.cross(*directions) * float(first["SliceThickness"] or 1)
    return VoxelMask(
        values, np.vstack([directions * pixel_mm[::-1, None], slice_step_mm]), plane[6:]
    )


def write_dicom_masks(path: Path, masks: AnyArray, cine: Cine) -> None:
    """Write (frame, row, col) `masks` to `path`, with the geometry and times of `cine`.

    The file is a secondary capture in a study of its own, and has no patient identifiers.
    """
    dataset = _build_dataset(
        SOPClassUID=MultiFrameGrayscaleByteSecondaryCaptureImageStorage,
        StudyInstanceUID=generate_uid(),
        SeriesInstanceUID=generate_uid(),
        Modality="OT",
        ConversionType="WSD",
        ImageType=["DERIVED", "SECONDARY"],
    )
    dataset.set_pixel_data(masks, "MONOCHROME2", 8)
    measures = _build_dataset(PixelSpacing=_format_decimals(np.array(cine.pixel_mm)))
    if cine.thickness_mm:
        measures.SliceThickness = format_number_as_ds(cine.thickness_mm)
    shared = _build_dataset(PixelMeasuresSequence=[measures])
    if geometry := cine.geometry:
        cosines, origin = (
            _format_decimals(geometry.axes[::-1]),
            _format_decimals(geometry.origin_mm),
        )
        shared.PlaneOrientationSequence = [_build_dataset(ImageOrientationPatient=cosines)]
        shared.PlanePositionSequence = [_build_dataset(ImagePositionPatient=origin)]
    dataset.SharedFunctionalGroupsSequence = [shared]
    dataset.PerFrameFunctionalGroupsSequence = [
        _build_dataset(TemporalPositionSequence=[_build_dataset(TemporalPositionTimeOffset=time_s)])
        for time_s in cine.times_s.tolist()
    ]
    dataset.save_as(path, enforce_file_format=True)


def _build_dataset(**elements: object) -> Dataset:
    dataset = Dataset()
    for keyword, value in elements.items():
        setattr(dataset, keyword, value)
    return dataset


def _format_decimals(values: FloatArray) -> list[str]:
    return list(map(format_number_as_ds, values.ravel().tolist()))
