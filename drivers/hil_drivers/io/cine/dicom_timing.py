"""Order the images of DICOM slices in time, from whichever elements give their times."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hil_drivers.core.arrays import FloatArray, IntArray
from hil_drivers.core.errors import InputError
from hil_drivers.io.cine.options import MAX_FRAME_RATE_HZ
from hil_drivers.io.common import MIN_RATE_HZ, RATE_TOLERANCE, MissingMetadataError
from hil_drivers.io.dicom.images import DAY_US, OFFSET_KEYWORDS, DicomImageHeader

COARSE_TIME_US = 1_000_000  # the resolution of an acquisition time with no fraction
EVEN_STEP_TOLERANCE = 0.1  # as a fraction of the median step


class TimedImages(NamedTuple):
    """The `images` of one slice in time order, and a description of what ordered them."""

    images: list[DicomImageHeader]
    times_s: FloatArray | None  # None if `frame_rate_hz` must supply them
    time_source: str


def sort_by_time(slices: list[list[DicomImageHeader]], rate_hz: float | None) -> list[TimedImages]:
    """Return each of `slices` in time order, on a common time base.

    Acquisition times are used if they are distinct, or else the images' time offsets. Without
    either, a single slice is ordered by its image numbers, which needs `rate_hz`.
    """
    acquired_us = _compute_acquisition_times_us(slices)
    if acquired_us and all(map(_are_distinct, acquired_us)):
        return _apply_times(slices, acquired_us, "acquisition times")
    for source_index in range(len(OFFSET_KEYWORDS)):
        if offset_times_us := _compute_offset_times_us(slices, acquired_us, source_index):
            return _apply_times(slices, offset_times_us, "trigger delays or frame times")
    if len(slices) > 1:  # a frame rate cannot show whether the slices are interleaved
        raise MissingMetadataError(
            "acquisition times are missing or repeat within a slice, so the slices have no common "
            "time base; remove duplicates, set `slice`, or save an .npz with 'times_s'",
            slice=0,
        )
    images = _sort_without_times(slices[0], acquired_us[0] if acquired_us else None, rate_hz)
    return [TimedImages(images, None, "image numbers and `frame_rate_hz`")]


def _apply_times(
    slices: list[list[DicomImageHeader]], times_us: Sequence[IntArray], time_source: str
) -> list[TimedImages]:
    return [
        TimedImages([images[i] for i in times.argsort()], np.sort(times) / 1e6, time_source)
        for images, times in zip(slices, times_us, strict=True)
    ]


def _are_distinct(values: Sequence[object] | IntArray) -> bool:
    return len(set(values) - {None}) == len(values)


def _compute_acquisition_times_us(slices: list[list[DicomImageHeader]]) -> list[IntArray]:
    """Return each slice's times since the earliest image, or [] if any image has no time."""
    timestamps = [image.time_us for images in slices for image in images]
    if None in timestamps:
        return []
    times_us = np.array(timestamps)
    if DAY_US / 2 < np.ptp(times_us) < DAY_US:  # crosses midnight, but the date did not advance
        times_us[times_us % DAY_US < DAY_US / 2] += DAY_US
    return np.split(times_us - times_us.min(), np.cumsum(list(map(len, slices)))[:-1])


def _compute_offset_times_us(
    slices: list[list[DicomImageHeader]], acquired_us: list[IntArray], source_index: int
) -> list[IntArray]:
    """Return each slice's times from its images' offsets, or [] if those are not a clock.

    `source_index` selects the offset. `acquired_us`, if known, must be the start of each slice's
    series, or the same times rounded.
    """
    stored_us = [[image.offsets_us[source_index] for image in images] for images in slices]
    if not all(map(_are_distinct, stored_us)):
        return []
    offsets_us = [np.array(values) for values in stored_us]
    if not all(map(_are_monotonic, slices, offsets_us, strict=True)):
        return []
    if not acquired_us:  # each series counts from its own start
        return offsets_us if len({images[0].series for images in slices}) == 1 else []
    if not any(map(np.ptp, acquired_us)):
        return list(map(np.add, acquired_us, offsets_us, strict=True))
    differences_us = np.concatenate(acquired_us) - np.concatenate(offsets_us)
    return offsets_us if np.ptp(differences_us) <= COARSE_TIME_US else []


def _are_monotonic(images: list[DicomImageHeader], offsets_us: IntArray) -> bool:
    """Return whether the `offsets_us` of `images` increase throughout the series.

    A trigger delay may restart at each heartbeat. The offsets must therefore follow the temporal
    positions or, if there are none, follow InstanceNumber or be evenly spaced.
    """
    numbers = np.array([number or 0 for number in _list_image_numbers(images)])
    if (np.diff(numbers[offsets_us.argsort()]) > 0).all():
        return True
    steps_us = np.diff(np.sort(offsets_us))
    is_even = np.allclose(steps_us, np.median(steps_us), rtol=EVEN_STEP_TOLERANCE)
    return is_even and not _are_distinct([image.temporal_position for image in images])


def _list_image_numbers(images: list[DicomImageHeader]) -> list[int | None]:
    """Return the temporal positions of `images` if they vary, or else their instance numbers."""
    positions = [image.temporal_position for image in images]
    return positions if len(set(positions)) > 1 else [image.instance for image in images]


def _sort_without_times(
    images: list[DicomImageHeader], times_us: IntArray | None, rate_hz: float | None
) -> list[DicomImageHeader]:
    """Return `images` sorted by number, at `rate_hz`. Their `times_us` are missing or repeat."""
    if times_us is None:
        untimed = next(image for image in images if image.time_us is None)
        return _sort_by_number(images, rate_hz, f"{untimed} has no acquisition time", 1)
    order = times_us.argsort()
    steps_s, span_s = np.diff(times_us[order]) / 1e6, np.ptp(times_us) / 1e6
    if steps_s.mean() > 1 / MIN_RATE_HZ:
        raise InputError(
            f"the acquisition times of the {len(images)} images repeat and span {span_s:g} s, "
            f"which is over {1 / MIN_RATE_HZ:g} s a frame; the series is not a cine"
        )
    first, second = (images[index] for index in order[steps_s.argmin() :][:2])
    reason = f"{first} and {second} have the same acquisition time"
    estimated_rate_hz = min(len(steps_s) / span_s, MAX_FRAME_RATE_HZ) if span_s else 1
    images = _sort_by_number(images, rate_hz, reason, estimated_rate_hz)
    # Low-resolution timestamps still bound the duration.
    tolerance_s = steps_s.max() + RATE_TOLERANCE * span_s
    if rate_hz and len(set(times_us)) > 2 and abs(len(steps_s) / rate_hz - span_s) > tolerance_s:
        raise InputError(
            f"the {len(images)} frames span {span_s:g} s, which contradicts "
            f"`frame_rate_hz` of {rate_hz:g}; correct it"
        )
    return images


def _sort_by_number(
    images: list[DicomImageHeader], rate_hz: float | None, reason: str, estimated_rate_hz: float
) -> list[DicomImageHeader]:
    """Return `images` sorted by their numbers, which must step evenly; `rate_hz` is required.

    `reason` says why the times are unusable. `estimated_rate_hz` is the fallback of `hil inspect`.
    """
    numbers = [number for number in _list_image_numbers(images) if number is not None]
    steps = set(np.diff(sorted(numbers)))
    if len(numbers) < len(images) or len(steps) > 1 or 0 in steps:
        raise InputError(
            f"{reason}, and the temporal position or InstanceNumber is missing, repeats or skips; "
            "remove duplicates or export the whole series again"
        )
    if rate_hz is None:
        raise MissingMetadataError(
            "acquisition times are missing or repeat; "
            "set `frame_rate_hz` to order the frames by temporal position or InstanceNumber",
            frame_rate_hz=estimated_rate_hz,
        )
    return [images[index] for index in np.argsort(numbers)]
