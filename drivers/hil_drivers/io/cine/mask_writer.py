"""Write a mask for each frame of a cine, in that cine's own format."""

from pathlib import Path
from pkgutil import resolve_name

import numpy as np

from hil_drivers.core.arrays import BoolArray
from hil_drivers.io.cine.reader import Cine

GRID_WRITERS = {  # the file name, and the function, which is imported on first use
    "MetaImage": ("masks.mha", "hil_drivers.io.cine.metaimage:write_metaimage_masks"),
    "NIfTI": ("masks.nii.gz", "hil_drivers.io.cine.nifti:write_nifti_masks"),
}


def write_masks(directory: Path, masks: BoolArray, cine: Cine) -> Path:
    """Write (frame, row, col) `masks` of `cine` to a file in `directory`, and return its path."""
    values, layout = masks.view(np.uint8), cine.layout
    if layout.format_name in GRID_WRITERS:
        name, writer = GRID_WRITERS[layout.format_name]
        voxels = values[:, None].transpose(np.argsort(layout.axis_order))
        resolve_name(writer)(path := directory / name, voxels, layout)
    elif layout.format_name == "DICOM":
        from hil_drivers.io.cine.dicom_masks import write_dicom_masks  # slow to import

        write_dicom_masks(path := directory / "masks.dcm", values, cine)
    else:
        path = directory / "masks.npz"
        np.savez_compressed(path, masks=values, times_s=cine.times_s, pixel_mm=cine.pixel_mm)
    return path
