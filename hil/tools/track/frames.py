"""Feed the frames of a recorded cine to an estimator, outside the closed loop."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from heapq import merge
from itertools import count, islice, repeat
from time import perf_counter
from typing import Any

import numpy as np

from hil_controllers.estimation.interface import Estimate, Estimator, Relearner
from hil_drivers.core.clock import seconds_to_ns
from hil_drivers.core.errors import InputError
from hil_drivers.core.options import validate_options
from hil_drivers.devices.scanner import Frame
from hil_drivers.geometry.slices import SliceGeometry, get_direction_vectors
from hil_drivers.io.cine.reader import Cine, CineOptions, CineSource, read_slices
from hil_drivers.io.cine.stack import are_crossing_planes


def read_planes(source: CineSource, options: Mapping[str, Any]) -> list[Cine]:
    """Read the one slice or the crossing planes of `source`, with the reader's `options`."""
    cines = read_slices(source, validate_options(CineOptions.model_validate, options))
    if cines[1:] and not are_crossing_planes(cines):
        raise InputError(
            f"The cine has {len(cines)} parallel slices; set `slice`, from 0 to {len(cines) - 1}."
        )
    return cines


def iter_cine_frames(cines: Sequence[Cine]) -> Iterator[Frame]:
    """Yield every frame of `cines`, one for each plane, in time order.

    Tracking results are in pixels, so a cine with no orientation is used as it is stored.
    """
    default_axes = get_direction_vectors("IL")
    geometries = [
        cine.geometry or SliceGeometry(cine.pixel_mm, np.zeros(3), default_axes, cine.thickness_mm)
        for cine in cines
    ]
    schedules = (
        zip(c.times_s.tolist(), repeat(i), count(), strict=False) for i, c in enumerate(cines)
    )
    for index, (time_s, plane, cine_index) in enumerate(merge(*schedules)):
        image = cines[plane].frames[cine_index]
        yield Frame(index, seconds_to_ns(time_s), image, geometries[plane], plane)


def read_cine_frames(cine: Cine, frame_count: int | None = None) -> list[Frame]:
    """Return the first `frame_count` frames of `cine`, by default all."""
    return list(islice(iter_cine_frames([cine]), frame_count))


def count_learning_frames(cine: Cine, learning_s: float, reference_frame: int = 0) -> int:
    """Count the frames in the first `learning_s` of `cine`; `reference_frame` must be one."""
    if not 0 < learning_s <= 120:
        raise InputError(f"`learning_s` must be above 0 and at most 120, got {learning_s:g}.")
    frame_count = int(np.searchsorted(cine.times_s, learning_s))
    if not 0 <= reference_frame < frame_count:
        raise InputError(
            f"`reference_frame` must be one of the learning frames, 0 to {frame_count - 1}, "
            f"got {reference_frame}. Choose one of those or increase `learning_s`."
        )
    return frame_count


def iter_estimates(
    estimator: Estimator, frames: Iterable[Frame]
) -> Iterator[tuple[Estimate, float]]:
    """Yield the estimate of `estimator` for each of `frames`, with its compute time in ms."""
    return ((estimate, ms) for _, estimate, ms in iter_frame_results(estimator, frames))


def iter_frame_results(
    estimator: Estimator, frames: Iterable[Frame]
) -> Iterator[tuple[Frame, Estimate, float]]:
    """Yield (frame, estimate, compute time in ms) for `frames`; `estimator` may relearn."""
    relearner = estimator if isinstance(estimator, Relearner) else None
    for frame in frames:
        start_s = perf_counter()
        estimate = estimator.update(frame)
        yield frame, estimate, 1000 * (perf_counter() - start_s)
        if relearner and relearner.is_outdated:
            relearner.relearn_model()()
