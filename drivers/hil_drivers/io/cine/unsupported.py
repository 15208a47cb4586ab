"""Name the imaging formats that are recognised but not read."""

from pathlib import Path

from hil_drivers.core.errors import InputError
from hil_drivers.io.common import is_dicom

EXPORT_HINT = "export the images as DICOM, NIfTI, MetaImage or .npz"
FORMAT_BY_SIGNATURE = {
    b"\x89HDF\r\n\x1a\n": "HDF5, such as ISMRMRD (MRD) data",
    b"MATLAB ": "a MATLAB file",
    b"NRRD000": "NRRD",
    b"II*\0": "a TIFF image",
    b"MM\0*": "a TIFF image",
}
FORMAT_BY_SUFFIX = {
    **dict.fromkeys((".par", ".rec"), "Philips PAR/REC"),
    **dict.fromkeys((".hdr", ".img"), "Analyze, or a NIfTI pair"),
    **dict.fromkeys((".avi", ".mp4", ".mov", ".gif"), "a video"),
}


def reject_unsupported_format(path: Path) -> None:
    """Raise `InputError`, naming the format, if the file at `path` is of a known unread kind."""
    with path.open("rb") as file:
        prefix = file.read(8)
    names = (name for start, name in FORMAT_BY_SIGNATURE.items() if prefix.startswith(start))
    name = next(names, FORMAT_BY_SUFFIX.get(path.suffix.lower()))
    if name and not is_dicom(path):  # DICOM may have any suffix, and a TIFF header as its preamble
        raise InputError(f"the file is {name}, which is not supported; {EXPORT_HINT}")
