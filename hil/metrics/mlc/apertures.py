"""Time series of MLC apertures, and their under- and over-exposed area against a reference."""

from typing import NamedTuple

import numpy as np

from hil_controllers.mlc.leaf_fitting import fit_leaves_in_place
from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.jit import compile_inline, compile_kernel
from hil_drivers.devices.mlc import LeafTravelLimits, MlcLimits
from hil_drivers.geometry.aperture import Aperture, clip_leaves_to_jaws


class ApertureSeries(NamedTuple):
    """Leaf and jaw positions at t samples. An array with one sample applies to all samples."""

    boundaries_mm: FloatArray  # (n + 1,)
    leaves_mm: FloatArray  # (t, 2, n)
    jaws_mm: FloatArray  # (t, 2, 2)


def to_aperture_series(apertures: Aperture | ApertureSeries, sample_count: int) -> ApertureSeries:
    """Return `apertures` as a validated series, each array with 1 or `sample_count` samples."""
    if isinstance(apertures, Aperture):
        apertures = ApertureSeries(
            apertures.edges_mm, apertures.spans_mm[None], apertures.bounds_mm[None]
        )
    boundaries, leaves, jaws = apertures
    pair_count = len(boundaries) - 1
    return ApertureSeries(
        validate_array(boundaries, (pair_count + 1,)),
        validate_array(leaves, (1 if len(leaves) == 1 else sample_count, 2, pair_count)),
        validate_array(jaws, (1 if len(jaws) == 1 else sample_count, 2, 2)),
    )


def validate_array(values: FloatArray, shape: tuple[int, ...]) -> FloatArray:
    """Return `values` as contiguous floats; raise `ValueError` unless finite and of `shape`.

    The kernels have no bounds checks, and their `min` would ignore a NaN and give a good score.
    """
    values = np.ascontiguousarray(values, float)
    if values.shape != shape:
        raise ValueError(f"expected an array of shape {shape}, got {values.shape}")
    if not np.isfinite(values).all():
        raise ValueError(f"expected finite values, got {values[~np.isfinite(values)][0]}")
    return values


@compile_inline
def allocate_strips(series: ApertureSeries) -> tuple[FloatArray, FloatArray]:
    """Return uninitialized (n + 1,) edge and (2, n) span buffers for one sample of `series`."""
    return np.empty(len(series.boundaries_mm)), np.empty(series.leaves_mm.shape[1:])


@compile_inline
def get_jaws(series: ApertureSeries, index: int) -> FloatArray:
    """Return the (2, 2) jaw positions in mm of `series` at sample `index`."""
    return series.jaws_mm[min(index, len(series.jaws_mm) - 1)]


@compile_inline
def fill_strips(
    series: ApertureSeries,
    index: int,
    shift: tuple[float, float],
    edges: FloatArray,
    spans: FloatArray,
) -> None:
    """Write sample `index` of `series` to `edges` and `spans`, clipped to its jaws.

    The aperture is translated by `shift`, in mm (along, across) the leaves.
    """
    leaves = series.leaves_mm[min(index, len(series.leaves_mm) - 1)]
    clip_leaves_to_jaws(series.boundaries_mm, leaves, get_jaws(series, index), shift, edges, spans)


MIN_AREA_MM2 = 1e-9  # a smaller aperture is empty and has no centroid


class ApertureMismatch(NamedTuple):
    """Under-exposed area, over-exposed area and centroid offset at each of t samples."""

    under_mm2: FloatArray  # (t,)
    over_mm2: FloatArray  # (t,)
    centroid_mm: FloatArray  # (t, 2): actual minus ideal centroid; NaN if either is empty


def compute_mismatch(
    actual: ApertureSeries, ideal: Aperture | ApertureSeries, shifts_mm: FloatArray
) -> ApertureMismatch:
    """Compare `actual` with `ideal`, translated with its jaws by each of the (t, 2) `shifts_mm`."""
    sample_count = len(shifts_mm)
    shifts_mm = validate_array(shifts_mm, (sample_count, 2))
    return ApertureMismatch(
        *_compute_mismatch_series(
            to_aperture_series(actual, sample_count),
            to_aperture_series(ideal, sample_count),
            shifts_mm,
        )
    )


def compute_best_fit_mismatch(
    limits: MlcLimits, jaws_mm: FloatArray, ideal: Aperture | ApertureSeries, shifts_mm: FloatArray
) -> ApertureMismatch:
    """Return the mismatch of an instantaneous leaf fit: the lower bound of the exposure error.

    The leaves are fitted within `limits` and under the (t, 2, 2) `jaws_mm` to `ideal`, translated
    by each of the (t, 2) `shifts_mm`.
    """
    sample_count = len(shifts_mm)
    shifts_mm = validate_array(shifts_mm, (sample_count, 2))
    closed = ApertureSeries(limits.boundaries_mm, np.zeros((1, 2, limits.pairs)), jaws_mm)
    initial, ideal = (
        to_aperture_series(closed, sample_count),
        to_aperture_series(ideal, sample_count),
    )
    return ApertureMismatch(*_compute_mismatch_series(initial, ideal, shifts_mm, limits.room))


@compile_kernel
def _compute_mismatch_series(
    actual: ApertureSeries,
    ideal: ApertureSeries,
    shifts: FloatArray,
    fit_limits: LeafTravelLimits | None = None,
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the under-exposed area, over-exposed area and centroid offset for each of `shifts`.

    With `fit_limits`, the best fit at each sample replaces the leaves of `actual`.
    """
    under, over, centroid = np.empty(len(shifts)), np.empty(len(shifts)), np.empty(shifts.shape)
    (edges, spans), (ideal_edges, ideal_spans) = allocate_strips(actual), allocate_strips(ideal)
    if fit_limits is not None:
        actual = ApertureSeries(actual.boundaries_mm, actual.leaves_mm.copy(), actual.jaws_mm)
    for t in range(len(shifts)):
        fill_strips(ideal, t, (shifts[t, 0], shifts[t, 1]), ideal_edges, ideal_spans)
        if fit_limits is not None:
            leaves, jaws, boundaries = (
                actual.leaves_mm[0],
                get_jaws(actual, t),
                actual.boundaries_mm,
            )
            fit_leaves_in_place(
                leaves, ideal_edges, ideal_spans, jaws, boundaries, fit_limits, 0.5, 0.0
            )
        fill_strips(actual, t, (0.0, 0.0), edges, spans)
        area, along, across = _compute_area_and_centroid(edges, spans)
        ideal_area, ideal_along, ideal_across = _compute_area_and_centroid(ideal_edges, ideal_spans)
        overlap = _compute_overlap_area(edges, spans, ideal_edges, ideal_spans)
        under[t], over[t] = max(ideal_area - overlap, 0.0), max(area - overlap, 0.0)
        centroid[t, 0], centroid[t, 1] = along - ideal_along, across - ideal_across
    return under, over, centroid


@compile_inline
def _compute_area_and_centroid(edges: FloatArray, spans: FloatArray) -> tuple[float, float, float]:
    """Return the strips' area and centroid (along, across), which is NaN if they are empty."""
    total = along = across = 0.0
    for k in range(len(edges) - 1):
        area = max(spans[1, k] - spans[0, k], 0.0) * (edges[k + 1] - edges[k])
        total += area
        along += area * (spans[0, k] + spans[1, k])
        across += area * (edges[k] + edges[k + 1])
    scale = 0.5 / total if total > MIN_AREA_MM2 else np.nan
    return total, along * scale, across * scale


@compile_inline
def _compute_overlap_area(
    edges: FloatArray, spans: FloatArray, other_edges: FloatArray, other_spans: FloatArray
) -> float:
    """Return the area in mm² of the intersection of two apertures, each given as strips."""
    total, i, k = 0.0, 0, 0
    while i < len(edges) - 1 and k < len(other_edges) - 1:
        height = min(edges[i + 1], other_edges[k + 1]) - max(edges[i], other_edges[k])
        if height > 0:
            width = min(spans[1, i], other_spans[1, k]) - max(spans[0, i], other_spans[0, k])
            total += height * max(width, 0.0)
        if edges[i + 1] < other_edges[k + 1]:
            i += 1
        else:
            k += 1
    return total
