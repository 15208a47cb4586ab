"""Assemble a cine from DICOM images: select the series, group slices, sort frames, add phase."""

import warnings
from collections import Counter, defaultdict
from itertools import chain, combinations, starmap
from math import isclose
from pathlib import Path

import numpy as np
from pydicom.uid import UID

from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.errors import InputError
from hil_drivers.io.cine.dicom_timing import TimedImages, sort_by_time
from hil_drivers.io.cine.options import CineOptions
from hil_drivers.io.cine.phase import combine_magnitude_and_phase
from hil_drivers.io.common import RATE_TOLERANCE, MissingMetadataError
from hil_drivers.io.dicom.images import (
    DicomImageHeader,
    read_pixels,
    scan_headers,
    translate_image_errors,
)
from hil_drivers.io.dicom.tags import read_numbers
from hil_drivers.io.frames import (
    COMPLEX_BYTES,
    COSINE_TOLERANCE,
    MAX_SLICES,
    POSITION_TOLERANCE_MM,
    FrameStore,
    RawSlice,
    SliceSelector,
    check_cine_size,
    get_plane_sort_key,
    normalize_axes,
)

# Images belong to one slice if their direction cosines and origins (mm) agree within these.
PLANE_TOLERANCES = np.array([COSINE_TOLERANCE] * 6 + [POSITION_TOLERANCE_MM] * 3)
SLICE_KEYWORDS = ("SeriesInstanceUID", "EchoNumbers", "Rows", "Columns", "PixelSpacing")
ECHO_TIME_TOLERANCE = 0.01  # relative


def read_dicom(path: Path, options: CineOptions, select_slices: SliceSelector) -> list[RawSlice]:
    """Read the slices that `select_slices` returns from the DICOM file or directory `path`.

    `options` may select the series and the echo, request phase and give the frame rate.
    """
    with warnings.catch_warnings(action="ignore"):  # pydicom warns of harmless nonconformance
        all_images = scan_headers(path)
        all_slices = _group_by_plane(_select_series(all_images, options.series))
        slices = [
            _select_echo(all_slices[index], options.echo_time_ms)
            for index in select_slices(len(all_slices))
        ]
        first = slices[0][0]
        for images in slices:
            _check_equal_tags(images, *SLICE_KEYWORDS)
            if not _are_crossing(first, images[0]):
                _check_equal_tags([first, images[0]], "EchoNumbers")
            if images[0].common["SeriesInstanceUID"] != first.common["SeriesInstanceUID"]:
                _check_equal_tags([first, images[0]], "FrameOfReferenceUID")
        ordered = sort_by_time(slices, options.frame_rate_hz)
        stores = _read_frames([timed.images for timed in ordered], all_images, bool(options.phase))
        return [_build_raw_slice(*pair, all_images) for pair in zip(stores, ordered, strict=True)]


def _read_frames(
    slices: list[list[DicomImageHeader]], all_images: list[DicomImageHeader], phase: bool
) -> list[FrameStore]:
    """Decode each of `slices`; if `phase`, combine it with its phase images from `all_images`."""
    for images in slices:
        first = images[0].common
        with translate_image_errors(images[0]):
            pixel_bytes = COMPLEX_BYTES if phase else first["BitsAllocated"] // 8
            for count in (len(images), sum(map(len, slices))):
                check_cine_size((count, first["Rows"], first["Columns"]), pixel_bytes)
    if not phase:
        return read_pixels(slices)
    phases = [_find_phase_images(images, all_images) for images in slices]
    for images, phase_images in zip(slices, phases, strict=True):
        _check_greyscale(phase_images)
        _check_equal_tags([images[0], *phase_images], "Rows", "Columns", "PixelSpacing", "EchoTime")
    return list(
        map(combine_magnitude_and_phase, read_pixels(slices), read_pixels(phases), strict=False)
    )


def _build_raw_slice(
    frames: FrameStore, timed: TimedImages, all_images: list[DicomImageHeader]
) -> RawSlice:
    first, plane, times_s = timed.images[0], timed.images[0].plane, timed.times_s
    kind = "classic" if first.frame is None else "multi-frame"
    with translate_image_errors(first):
        return RawSlice(
            frames,
            times_s,
            read_numbers(first.common, "PixelSpacing", 2),
            None if plane is None else plane[6:],
            None if plane is None else normalize_axes(np.array([plane[3:6], plane[:3]])),
            _read_acquisition_ms(first, times_s),
            float(first.common["SliceThickness"] or 0) or None,
            echo_time_ms=_read_optional_float(first, "EchoTime"),
            field_t=_read_optional_float(first, "MagneticFieldStrength"),
            format_details={
                "Format": f"DICOM, {kind}, {UID(first.syntax).name}",
                "Series": f"{first.series}, of {_format_series_list(all_images)}",
                "Timed by": timed.time_source,
            },
        )


def _format_series_list(images: list[DicomImageHeader]) -> str:
    counts = Counter(image.series for image in images)
    phases = Counter(image.series for image in images if image.is_phase)
    return ", ".join(
        f"{series} ({count} images{f', {phases[series]} of phase' if phases[series] else ''})"
        for series, count in counts.items()
    )


def _read_optional_float(image: DicomImageHeader, keyword: str) -> float | None:
    """Return `keyword` of `image`, or None if invalid: only thermometry needs such a value."""
    try:
        return float(image.common[keyword] or 0) or None
    except TypeError, ValueError:
        return None


def _find_phase_images(
    magnitudes: list[DicomImageHeader], all_images: list[DicomImageHeader]
) -> list[DicomImageHeader]:
    """Return a phase image for each of `magnitudes`, from their series or the only one that
    matches.
    """
    first, by_series = magnitudes[0], defaultdict(list)
    echo_time_ms = _read_optional_float(first, "EchoTime")
    for image in all_images:
        if (
            image.is_phase
            and (abs(_get_plane(image) - _get_plane(first)) <= PLANE_TOLERANCES).all()
            and _has_echo_time(image, echo_time_ms)
        ):
            by_series[image.series].append(image)
    candidates = [by_series[first.series]] if first.series in by_series else by_series.values()
    matches = [pairs for phases in candidates if (pairs := _pair_phase_images(magnitudes, phases))]
    if len(matches) != 1:
        raise InputError(
            f"{len(matches)} series have one phase image (ImageType P) with the position, time and "
            "EchoTime of each magnitude image; keep exactly one in the directory, or omit `phase`"
        )
    return matches[0]


def _pair_phase_images(
    magnitudes: list[DicomImageHeader], phases: list[DicomImageHeader]
) -> list[DicomImageHeader]:
    """Return `phases` in the order of `magnitudes`, or [] if they do not pair one to one."""

    def get_sort_key(image: DicomImageHeader) -> tuple[int, ...]:
        keys = image.time_us, image.temporal_position, *image.offsets_us, image.instance
        return tuple(key or 0 for key in keys)

    sorted_magnitudes, sorted_phases = (
        sorted(magnitudes, key=get_sort_key),
        sorted(phases, key=get_sort_key),
    )
    same_times = [image.time_us for image in sorted_magnitudes] == [
        image.time_us for image in sorted_phases
    ]
    if not same_times or len(set(map(get_sort_key, sorted_phases))) < len(sorted_phases):
        return []
    phase_by_magnitude = dict(zip(sorted_magnitudes, sorted_phases, strict=True))
    return [phase_by_magnitude[image] for image in magnitudes]


def _select_series(
    images: list[DicomImageHeader], configured: tuple[int, ...] | None
) -> list[DicomImageHeader]:
    """Return the magnitude `images` of the `configured` series.

    By default that is the only series with any, or all if they are the planes of one cine.
    """
    message = f"the series are {_format_series_list(images)}; set `series` to one of these"
    if not {image.series for image in images}.issuperset(configured or ()):
        raise InputError(message)
    by_series = defaultdict(list)
    for image in images:
        if image.is_magnitude and (configured is None or image.series in configured):
            by_series[image.series].append(image)
    if not by_series:
        raise InputError("the series has no magnitude images; select the magnitude series")
    if configured is None and not all(
        starmap(_are_interleaved, combinations(by_series.values(), 2))
    ):
        longest = max(by_series, key=lambda series: len(by_series[series]))
        raise MissingMetadataError(f"{message}, or to one for each plane", series=longest)
    magnitudes = list(chain(*by_series.values()))
    _check_greyscale(magnitudes)
    return magnitudes


def _are_interleaved(a: list[DicomImageHeader], b: list[DicomImageHeader]) -> bool:
    """Return whether the series `a` and `b` show crossing planes at overlapping times."""
    a_us, b_us = (
        [i.time_us + (i.offsets_us[0] or 0) for i in images if i.time_us is not None]
        for images in (a, b)
    )
    is_overlapping = bool(a_us and b_us) and min(a_us) < max(b_us) and min(b_us) < max(a_us)
    return is_overlapping and _are_crossing(a[0], b[0])


def _are_crossing(a: DicomImageHeader, b: DicomImageHeader) -> bool:
    a_normal, b_normal = (np.cross(p[:3], p[3:6]) for p in map(_get_plane, (a, b)))
    return bool(np.linalg.norm(np.cross(a_normal, b_normal)) > COSINE_TOLERANCE)


def _select_echo(
    images: list[DicomImageHeader], configured_ms: float | None
) -> list[DicomImageHeader]:
    """Return the `images` of one slice that have the `configured_ms` echo time, or the only one."""
    echo_times_ms = sorted(set(filter(None, (_read_optional_float(i, "EchoTime") for i in images))))
    if not echo_times_ms or all(_has_echo_time(image, echo_times_ms[0]) for image in images):
        return images
    message = (
        f"the series has echoes at {', '.join(f'{ms:g}' for ms in echo_times_ms[:20])} ms; "
        "set `echo_time_ms` to one of these"
    )
    if configured_ms is None:
        raise MissingMetadataError(message, echo_time_ms=echo_times_ms[0])
    if not (selected := [image for image in images if _has_echo_time(image, configured_ms)]):
        raise InputError(message)
    return selected


def _has_echo_time(image: DicomImageHeader, expected_ms: float | None) -> bool:
    """Return whether the echo time of `image` is `expected_ms`, or either is unknown."""
    stored_ms = _read_optional_float(image, "EchoTime")
    return not (stored_ms and expected_ms) or isclose(
        stored_ms, expected_ms, rel_tol=ECHO_TIME_TOLERANCE
    )


def _check_greyscale(images: list[DicomImageHeader]) -> None:
    for image in images:
        if image.common["SamplesPerPixel"] != 1 or image.is_mosaic:
            raise InputError(
                f"{image} is a colour image or a mosaic; export separate greyscale images"
            )


def _get_plane(image: DicomImageHeader) -> FloatArray:
    return np.zeros(9) if image.plane is None else image.plane


def _group_by_plane(images: list[DicomImageHeader]) -> list[list[DicomImageHeader]]:
    """Group `images` into slices, in the order in which the `slice` option indexes them."""
    planes = np.array([_get_plane(image) for image in images])
    remaining, slices = np.arange(len(images)), []
    while len(remaining):
        is_same_plane = (abs(planes[remaining] - planes[remaining[0]]) <= PLANE_TOLERANCES).all(
            axis=1
        )
        slices.append(remaining[is_same_plane])
        remaining = remaining[~is_same_plane]
        if len(slices) > MAX_SLICES:
            raise InputError(
                f"the images lie in over {MAX_SLICES} planes; use a cine of stationary slices"
            )
    slices.sort(key=lambda members: _get_slice_sort_key(planes[members[0]]))
    return [[images[index] for index in members] for members in slices]


def _get_slice_sort_key(plane: FloatArray) -> tuple[float, ...]:
    return *get_plane_sort_key(np.cross(plane[:3], plane[3:6]), plane[6:]), *plane


def _check_equal_tags(images: list[DicomImageHeader], *keywords: str) -> None:
    first = images[0]
    for image in images:
        for keyword in keywords:
            if image.common[keyword] != first.common[keyword]:
                raise InputError(
                    f"{first} and {image} differ in {keyword}; "
                    "keep the images of one cine in a directory of their own"
                )


def _read_acquisition_ms(image: DicomImageHeader, times_s: FloatArray | None) -> float | None:
    """Return one frame's acquisition duration, or None if it is unknown.

    Scanners often store the duration of the whole series, so a value over the frame period is
    ignored.
    """
    frame_ms = float(image.common["FrameAcquisitionDuration"] or 0)
    if frame_ms > 0 and image.frame is None:
        return frame_ms
    period_ms = 0 if times_s is None else 1000 * np.median(np.diff(times_s))
    candidates_ms = frame_ms, 1000 * float(image.common["AcquisitionDuration"] or 0)
    return next((ms for ms in candidates_ms if 0 < ms <= period_ms * (1 + RATE_TOLERANCE)), None)
