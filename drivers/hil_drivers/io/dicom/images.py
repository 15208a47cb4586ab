"""Parse the headers and decode the pixels of classic and enhanced DICOM images."""

import sys
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset, dcmread
from pydicom.datadict import keyword_dict
from pydicom.dataelem import RawDataElement
from pydicom.multival import MultiValue
from pydicom.pixels.decoders.base import get_decoder
from pydicom.pixels.utils import iter_pixels
from pydicom.uid import UID, ExplicitVRLittleEndian, ImplicitVRLittleEndian, JPEGExtended12Bit
from pydicom.valuerep import DA, DT, TM

from hil_drivers.core.arrays import AnyArray, FloatArray
from hil_drivers.core.errors import InputError
from hil_drivers.io.common import DICOM_SUFFIXES, is_dicom
from hil_drivers.io.dicom.tags import (
    UNDEFINED_LENGTH,
    DicomTagError,
    read_float,
    read_integer,
    read_numbers,
    read_raw_value,
)
from hil_drivers.io.frames import MAX_FRAMES, FrameStore

MAX_FILES = 200_000
DAY_US = 86_400_000_000
PHASE_TYPES = {"P", "PHASE", "PHASE MAP"}
NON_MAGNITUDE_TYPES = PHASE_TYPES | {"R", "REAL", "I", "IMAGINARY"}
MOSAIC_TYPES = {"MOSAIC", "VFRAME"}  # of Siemens and of United Imaging
GE_CREATOR_TAG, GE_COMPONENT_TAG = 0x0043_0010, 0x0043_102F
GE_COMPONENTS = {1: "PHASE", 2: "REAL", 3: "IMAGINARY"}
# Elements that give an image's time in ms since a trigger or the start, in order of preference.
OFFSET_KEYWORDS = (
    *("TriggerTime", "NominalCardiacTriggerDelayTime"),
    *("NominalRespiratoryTriggerDelayTime", "FrameReferenceTime"),
)
# Elements that all images of a cine share. The values of the first image are used.
COMMON_KEYWORDS = (
    *("SeriesInstanceUID", "FrameOfReferenceUID"),
    *("EchoNumbers", "EchoTime", "MagneticFieldStrength"),
    *("Rows", "Columns", "PixelSpacing", "SliceThickness", "SamplesPerPixel"),
    *("BitsAllocated", "BitsStored", "PixelRepresentation", "PhotometricInterpretation"),
    *("FrameAcquisitionDuration", "AcquisitionDuration"),
)
# The functional groups in which enhanced DICOM describes a frame.
FUNCTIONAL_GROUPS = {
    "CardiacSynchronizationSequence": ("NominalCardiacTriggerDelayTime",),
    "FrameContentSequence": (
        *("FrameAcquisitionDateTime", "FrameReferenceDateTime"),
        *("FrameAcquisitionDuration", "TemporalPositionIndex"),
    ),
    "MREchoSequence": ("EffectiveEchoTime",),
    "MRImageFrameTypeSequence": ("FrameType", "ComplexImageComponent"),
    "PixelMeasuresSequence": ("PixelSpacing", "SliceThickness"),
    "PixelValueTransformationSequence": ("RescaleSlope", "RescaleIntercept"),
    "PlaneOrientationSequence": ("ImageOrientationPatient",),
    "PlanePositionSequence": ("ImagePositionPatient",),
    "RespiratorySynchronizationSequence": ("NominalRespiratoryTriggerDelayTime",),
    "TemporalPositionSequence": ("TemporalPositionTimeOffset",),
}
PER_IMAGE_KEYWORDS = (
    *("SeriesNumber", "InstanceNumber", "ImageType", "ComplexImageComponent"),
    *("AcquisitionDate", "AcquisitionTime", "AcquisitionDateTime"),
    *("TemporalPositionIdentifier", "TriggerTime", "FrameReferenceTime"),
    *("ImageOrientationPatient", "ImagePositionPatient", "RescaleSlope", "RescaleIntercept"),
)

MISSING_DECODER_HINT = "pip install 'mr-hil[compressed]', or export it uncompressed"
DECODER_OPTIONS = {
    "Rows": "rows",
    "Columns": "columns",
    "SamplesPerPixel": "samples_per_pixel",
    "BitsAllocated": "bits_allocated",
    "BitsStored": "bits_stored",
    "PixelRepresentation": "pixel_representation",
    "PhotometricInterpretation": "photometric_interpretation",
}


@dataclass(frozen=True, eq=False, slots=True)
class DicomImageHeader:
    """The metadata of one DICOM image, kept small because a long cine has one for each frame."""

    directory: Path
    name: str
    frame: int | None  # index in a multi-frame file; None for a classic image
    syntax: str  # transfer syntax UID
    pixel_byte_range: range | None  # file offsets, if uncompressed and little-endian
    common: Mapping[str, Any]
    series: int | None
    instance: int | None
    is_magnitude: bool
    is_phase: bool
    is_mosaic: bool
    plane: FloatArray | None  # ImageOrientationPatient, then ImagePositionPatient
    time_us: int | None  # of the acquisition
    offsets_us: tuple[int | None, ...]  # by each of `OFFSET_KEYWORDS`
    temporal_position: int | None
    rescale: tuple[float, float] | None  # slope and intercept

    def __str__(self) -> str:
        return self.name if self.frame is None else f"frame {self.frame} of {self.name}"


@contextmanager
def translate_image_errors(source: object) -> Iterator[None]:
    """Convert pydicom's exceptions in the block to an `InputError` that names `source`."""
    try:
        yield
    except InputError:
        raise
    except Exception:  # pydicom raises many types, and their messages may quote patient data
        raise InputError(
            f"cannot read {source}: it is corrupt, truncated or not DICOM; export it again"
        ) from None


def scan_headers(path: Path) -> list[DicomImageHeader]:
    """Return the header of each image in the file `path`, or in the directory tree `path`."""
    directory, names = (path, _list_files(path)) if path.is_dir() else (path.parent, [path.name])
    headers: list[DicomImageHeader] = []
    common_cache: dict[str, dict[str, Any]] = {}  # images with equal values share one dict
    for name in names:
        with translate_image_errors(name):
            if (dataset := open_image(directory / name)) is not None:
                syntax = sys.intern(str(dataset.file_meta.TransferSyntaxUID))
                encoding = syntax, _locate_pixel_data(dataset, syntax)
                for frame, values in _iter_image_values(dataset):
                    common = {keyword: values[keyword] for keyword in COMMON_KEYWORDS}
                    common = common_cache.setdefault(repr(common), common)
                    headers.append(
                        DicomImageHeader(
                            directory, name, frame, *encoding, common, *_parse_image_fields(values)
                        )
                    )
    if not headers:
        raise InputError(f"{_describe_non_image(path)}; pass a cine")
    return headers


def _describe_non_image(path: Path) -> str:
    """Return what the directory or DICOM file `path`, which has no image, holds instead."""
    if not path.is_dir() and is_dicom(path):
        sop_class = _read_sop_class(dcmread(path, defer_size=1024, force=True))
        if sop_class.type == "SOP Class":  # otherwise its name is the file's own text
            return f"the file is DICOM {sop_class.name}, which holds no image"
    return "no DICOM images were found"


def _read_sop_class(dataset: Dataset) -> UID:
    return UID(dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.get("SOPClassUID") or "")


def open_image(path: Path) -> Dataset | None:
    """Return the data set of the DICOM image at `path`, or None for any other kind of file.

    Pixel data is deferred. Raise `ValueError` for a truncated image, or a DICOM suffix on other
    content.
    """
    if not is_dicom(path):
        if path.suffix.lower() in DICOM_SUFFIXES:
            raise ValueError("the file is empty, truncated or not DICOM")
        return None
    dataset = dcmread(path, defer_size=1024, force=True)
    if "PixelData" in dataset:
        if "TransferSyntaxUID" not in dataset.file_meta:  # no file meta: use DICOM's default
            dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
        return dataset
    sop_class = _read_sop_class(dataset)
    if not sop_class or not dataset or "Image Storage" in sop_class.name:
        raise ValueError("the file ends before its pixel data")
    return None


def _locate_pixel_data(dataset: Dataset, syntax: str) -> range | None:
    raw = dataset.get_item("PixelData", keep_deferred=True)
    is_native = syntax in (ImplicitVRLittleEndian, ExplicitVRLittleEndian)
    if is_native and isinstance(raw, RawDataElement) and raw.length != UNDEFINED_LENGTH:
        return range(raw.value_tell, raw.value_tell + raw.length)
    return None


def _list_files(directory: Path) -> list[str]:
    files = (path for path in directory.rglob("[!.]*") if path.is_file())
    names = sorted(str(path.relative_to(directory)) for path in islice(files, MAX_FILES + 1))
    if len(names) > MAX_FILES:
        raise InputError(
            f"the directory has over {MAX_FILES} files; pass the directory of one series"
        )
    return names


def _iter_image_values(dataset: Dataset) -> Iterator[tuple[int | None, Mapping[str, Any]]]:
    """Yield the frame index of each image in `dataset`, and its values by classic keyword."""
    values = {
        keyword: read_raw_value(dataset, keyword)
        for keyword in (*COMMON_KEYWORDS, *PER_IMAGE_KEYWORDS)
    } | {"PrivateComponent": _read_ge_component(dataset)}
    frame_count = read_integer(dataset, "NumberOfFrames") or 1
    groups = dataset.get("PerFrameFunctionalGroupsSequence")
    if frame_count == 1 and not groups:
        yield None, values
        return
    if not 0 < frame_count <= MAX_FRAMES or (groups and len(groups) != frame_count):
        raise InputError(
            f"NumberOfFrames is {frame_count}, which is outside 1 to {MAX_FRAMES} or differs from "
            "the number of functional groups; export the file again"
        )
    shared = _read_functional_groups(
        (dataset.get("SharedFunctionalGroupsSequence") or [Dataset()])[0]
    )
    offsets_ms = _read_frame_offsets_ms(dataset, frame_count)
    for frame in range(frame_count):
        frame_values = shared | (_read_functional_groups(groups[frame]) if groups else {})
        if groups:
            groups[frame].clear()  # otherwise every parsed group stays in memory
        classic_values = _map_to_classic_keywords(frame_values, frame, offsets_ms[frame])
        yield frame, ChainMap(classic_values, frame_values, values)


def _read_ge_component(dataset: Dataset) -> str | None:
    """Return which part of the complex signal a GE image holds, or None for any other image.

    GE omits it from ImageType. Anonymisers may remove the private creator but keep the element.
    """
    if GE_COMPONENT_TAG not in dataset:
        return None
    vendor = dataset.get(GE_CREATOR_TAG, dataset.get(keyword_dict["Manufacturer"]))
    if vendor is None or not str(vendor.value).upper().startswith("GE"):
        return None
    value = dataset[GE_COMPONENT_TAG].value
    return GE_COMPONENTS.get(max(value) if isinstance(value, bytes) else value)


def _read_frame_offsets_ms(dataset: Dataset, frame_count: int) -> Sequence[float | None]:
    """Return the time of each frame from FrameTimeVector or FrameTime, or else None for each."""
    with suppress(DicomTagError):
        if (steps_ms := read_numbers(dataset, "FrameTimeVector", frame_count)) is not None:
            return steps_ms.cumsum().tolist()
        if step_ms := read_float(dataset, "FrameTime"):
            return (step_ms * np.arange(frame_count)).tolist()
    return [None] * frame_count


def _read_functional_groups(groups: Dataset) -> dict[str, Any]:
    items = (
        (item, FUNCTIONAL_GROUPS[name])
        for name in FUNCTIONAL_GROUPS
        for item in groups.get(name) or ()
    )
    return {
        key: read_raw_value(item, key)
        for item, keywords in items
        for key in keywords
        if key in item
    }


def _map_to_classic_keywords(
    frame_values: Mapping[str, Any], frame: int, offset_ms: float | None
) -> dict[str, Any]:
    """Map the `frame_values` of index `frame` to classic keywords, overriding the file's times.

    `offset_ms` is the frame's time according to the elements outside the functional groups.
    """
    if (offset_s := frame_values.get("TemporalPositionTimeOffset")) is not None:
        offset_ms = 1000 * offset_s
    renamed = {
        "ImageType": frame_values.get("FrameType"),
        "EchoTime": frame_values.get("EffectiveEchoTime"),
        "EchoNumbers": frame_values.get("EffectiveEchoTime"),
    }
    timestamp = frame_values.get("FrameAcquisitionDateTime") or frame_values.get(
        "FrameReferenceDateTime"
    )
    return {keyword: value for keyword, value in renamed.items() if value} | {
        "AcquisitionTime": None,
        "AcquisitionDateTime": timestamp,
        "InstanceNumber": frame_values.get("TemporalPositionIndex", frame),
        "TemporalPositionIdentifier": frame_values.get("TemporalPositionIndex"),
        "TriggerTime": offset_ms,
    }


def _parse_image_fields(values: Mapping[str, Any]) -> tuple[Any, ...]:
    """Return the fields of `DicomImageHeader` from `series` onwards, parsed from `values`."""
    cosines = read_numbers(values, "ImageOrientationPatient", 6)
    origin_mm = read_numbers(values, "ImagePositionPatient", 3)
    image_type = values["ImageType"] if isinstance(values["ImageType"], MultiValue) else ()
    components = [*image_type[2:], values["ComplexImageComponent"], values["PrivateComponent"]]
    rescale = float(values["RescaleSlope"] or 1), float(values["RescaleIntercept"] or 0)
    return (
        read_integer(values, "SeriesNumber"),
        read_integer(values, "InstanceNumber"),
        NON_MAGNITUDE_TYPES.isdisjoint(components),
        not PHASE_TYPES.isdisjoint(components),
        not MOSAIC_TYPES.isdisjoint(components),
        None if cosines is None or origin_mm is None else np.concatenate([cosines, origin_mm]),
        _parse_time_us(values),
        tuple(_parse_offset_us(values, keyword) for keyword in OFFSET_KEYWORDS),
        read_integer(values, "TemporalPositionIdentifier"),
        None if rescale == (1, 0) else rescale,
    )


def _parse_time_us(values: Mapping[str, Any]) -> int | None:
    if text := values["AcquisitionTime"]:
        time, date_text = TM(text.replace(":", "")), values["AcquisitionDate"]
    elif text := values["AcquisitionDateTime"]:
        time, date_text = TM(DT(f"20000101{text[8:]}").time()), text[:8]
    else:
        return None
    day = 1
    with suppress(ValueError):  # anonymisers zero the date, or replace it with text
        day = DA(date_text or "00010101").toordinal()
    seconds = (time.hour * 60 + time.minute) * 60 + time.second
    return day * DAY_US + seconds * 1_000_000 + time.microsecond


def _parse_offset_us(values: Mapping[str, Any], keyword: str) -> int | None:
    with suppress(DicomTagError):  # another element may still give the time
        if (offset_ms := read_float(values, keyword)) is not None:
            return round(1000 * offset_ms)
    return None


def read_pixels(slices: Sequence[Sequence[DicomImageHeader]]) -> list[FrameStore]:
    """Decode `slices`, each a sequence of headers in time order, into one store for each slice.

    Each file is decoded once and sequentially, whichever slices its frames belong to.
    """
    stores = [_allocate_store(headers) for headers in slices]
    by_file = defaultdict(list)
    for store, headers in zip(stores, slices, strict=True):
        for index, header in enumerate(headers):
            by_file[header.name].append((header, store, index))
    for name, entries in by_file.items():
        pending = {entry[0].frame or 0: entry for entry in entries}
        with translate_image_errors(name):
            for frame, pixels in zip(
                range(max(pending) + 1), _decode_file(entries[0][0]), strict=False
            ):
                if frame in pending:
                    header, store, index = pending.pop(frame)
                    store[index] = _rescale_pixels(pixels, header)
            if pending:
                raise ValueError("the file ends before its last frame")
    return stores


def _allocate_store(headers: Sequence[DicomImageHeader]) -> FrameStore:
    first = headers[0]
    with translate_image_errors(first):
        dtype = np.result_type(*set(map(_get_dtype, headers)))
        return FrameStore((len(headers), first.common["Rows"], first.common["Columns"]), dtype)


def _get_dtype(header: DicomImageHeader) -> str:
    kind = "i" if header.common["PixelRepresentation"] else "u"
    return "f4" if header.rescale else f"{kind}{max(header.common['BitsAllocated'] // 8, 1)}"


def _rescale_pixels(pixels: AnyArray, header: DicomImageHeader) -> AnyArray:
    slope, intercept = header.rescale or (1, 0)
    return (pixels * slope + intercept).astype("f4") if header.rescale else pixels


def _decode_file(header: DicomImageHeader) -> Iterator[AnyArray]:
    path, syntax = header.directory / header.name, UID(header.syntax)
    _check_decoder(syntax, header)
    if header.frame is None and header.pixel_byte_range:
        return _decode_byte_range(header, header.pixel_byte_range)
    is_streamed = header.frame is not None and not syntax.is_deflated
    return iter_pixels(path if is_streamed else open_image(path) or path)


def _decode_byte_range(header: DicomImageHeader, byte_range: range) -> Iterator[AnyArray]:
    """Yield the image at `byte_range` of its file.

    Parsing the header again would dominate the time.
    """
    with (header.directory / header.name).open("rb") as file:
        file.seek(byte_range.start)
        content = file.read(len(byte_range))
    options = {option: header.common[keyword] for keyword, option in DECODER_OPTIONS.items()}
    options |= {"number_of_frames": 1, "pixel_keyword": "PixelData"}
    yield get_decoder(header.syntax).as_array(content, index=0, **options)[0]


def _check_decoder(syntax: UID, header: DicomImageHeader) -> None:
    decoder = get_decoder(syntax)
    is_12_bit_jpeg = syntax == JPEGExtended12Bit and header.common["BitsAllocated"] > 8
    if not decoder.is_available or (is_12_bit_jpeg and decoder.available_plugins == ("pillow",)):
        raise InputError(f"{header.name} is compressed as {syntax.name}; {MISSING_DECODER_HINT}")
