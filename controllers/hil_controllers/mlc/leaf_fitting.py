"""Fit MLC leaf positions to an aperture.

Opening a leaf pair at a position along its travel lowers the cost if the aperture fills more than
`over_weight / (under_weight + over_weight)` of the pair's width there, and raises it otherwise. The
cumulative gain is piecewise linear, so one sweep over its knots finds the exact optimum.
"""

import numpy as np

from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.jit import compile_inline, compile_kernel
from hil_drivers.devices.mlc import LeafTravelLimits, MlcLimits, clamp_leaf_pair
from hil_drivers.geometry.aperture import Aperture

# Above rounding error and below any real difference; also the cost per mm of leaf movement.
EPSILON = 1e-9
Interval = tuple[float, float]


def fit_leaves(
    aperture: Aperture,
    shift_mm: FloatArray,
    jaws_mm: FloatArray,
    limits: MlcLimits,
    under_weight: float = 1.0,
    over_weight: float = 1.0,
    previous_mm: FloatArray | None = None,
    wait_within_mm: float = 0.0,
) -> FloatArray:
    """Return the (2, n) leaf positions that best fit `aperture`, shifted by `shift_mm`.

    The cost is `under_weight` times the underexposed area plus `over_weight` times the overexposed
    area, within the (2, 2) `jaws_mm` and the machine's `limits`. Ties go to the fit nearest to
    `previous_mm`, by default leaves closed on the axis. Any non-finite input gives all NaN.

    A pair with nothing to expose, but within `wait_within_mm` of the aperture across the leaves, is
    parked where it would first open. Unless the jaws cover it, its gap leaks there: this is the
    only departure from the optimum.
    """
    if min(under_weight, over_weight) < 0 or not under_weight + over_weight > 0:
        raise ValueError(
            "`under_weight` and `over_weight` must be non-negative and not both zero, got "
            f"{under_weight} and {over_weight}"
        )
    leaves = np.zeros((2, limits.pairs)) if previous_mm is None else np.array(previous_mm, float)
    if leaves.shape != (2, limits.pairs) or jaws_mm.shape != (2, 2):
        raise ValueError(
            f"`previous_mm` must have shape (2, {limits.pairs}) and `jaws_mm` shape (2, 2), got "
            f"{leaves.shape} and {jaws_mm.shape}"
        )
    edges, spans = aperture.edges_mm + float(shift_mm[1]), aperture.spans_mm + float(shift_mm[0])
    fill_threshold, parking_distance_mm = (
        over_weight / (under_weight + over_weight),
        float(wait_within_mm),
    )
    fit_leaves_in_place(
        leaves,
        edges,
        spans,
        jaws_mm,
        limits.boundaries_mm,
        limits.room,
        fill_threshold,
        parking_distance_mm,
    )
    return leaves


@compile_kernel
def fit_leaves_in_place(
    leaves: FloatArray,
    edges: FloatArray,
    spans: FloatArray,
    jaws: FloatArray,
    boundaries: FloatArray,
    travel_limits: LeafTravelLimits,
    fill_threshold: float,
    parking_distance: float,
) -> None:
    """Update `leaves` in place as `fit_leaves` would; callable from other kernels.

    `edges` and `spans` describe the shifted aperture, and all lengths are in mm. `fill_threshold`
    is the fraction of a pair's width that the aperture must fill for the pair to open.
    `parking_distance` is `wait_within_mm`.
    """
    total = _sum_rows(leaves) + _sum_rows(spans) + _sum_rows(jaws) + edges[0] + edges[-1]
    if not abs(total) < np.inf:  # fast math folds `math.isfinite` to true
        leaves[:] = np.nan
        return
    # For one leaf pair: low edge, high edge, fraction of the pair's width.
    strips = np.empty((len(edges), 3))
    knots = np.empty((2 * len(edges) + 8, 2))  # position, and change in the gain's slope
    jaw_window, first_strip = (jaws[0, 0], jaws[0, 1]), 0
    for i in range(len(boundaries) - 1):
        previous = clamp_leaf_pair(leaves[0, i], leaves[1, i], travel_limits)
        band = max(boundaries[i], jaws[1, 0]), min(boundaries[i + 1], jaws[1, 1])
        is_hidden = band[1] - band[0] < EPSILON or jaw_window[1] <= jaw_window[0]
        pair, is_beneficial = previous, False
        if not is_hidden:
            while first_strip < len(edges) - 1 and edges[first_strip + 1] <= band[0]:
                first_strip += 1
            count = _build_knots(
                knots, strips, _collect_strips(strips, edges, spans, first_strip, band, jaw_window)
            )
            pair, is_beneficial = _fit_pair(
                knots, count, jaw_window, previous, travel_limits, fill_threshold
            )
        if not is_beneficial and parking_distance > 0:
            k = _find_nearest_strip(
                edges, spans, boundaries[i], boundaries[i + 1], parking_distance, travel_limits[0]
            )
            if k >= 0:  # behind the jaws, the pair can be parked open
                middle = (spans[0, k] + spans[1, k]) / 2
                pair = (spans[0, k], spans[1, k]) if is_hidden else (middle, middle)
        leaves[0, i], leaves[1, i] = clamp_leaf_pair(pair[0], pair[1], travel_limits)


@compile_inline
def _sum_rows(values: FloatArray) -> float:
    total = 0.0
    for i in range(values.shape[1]):
        total += values[0, i] + values[1, i]
    return total


@compile_inline
def _collect_strips(
    strips: FloatArray,
    edges: FloatArray,
    spans: FloatArray,
    first_strip: int,
    band: Interval,
    jaw_window: Interval,
) -> int:
    """Fill `strips` with the aperture's strips within `band` and `jaw_window`; return the count."""
    count, per_mm = 0, 1 / (band[1] - band[0])
    for k in range(first_strip, len(edges) - 1):
        if edges[k] >= band[1]:
            break
        low, high = max(spans[0, k], jaw_window[0]), min(spans[1, k], jaw_window[1])
        fraction = (min(edges[k + 1], band[1]) - max(edges[k], band[0])) * per_mm
        if high > low and fraction > 0:
            strips[count, 0], strips[count, 1], strips[count, 2] = low, high, fraction
            count += 1
    return count


@compile_inline
def _build_knots(knots: FloatArray, strips: FloatArray, count: int) -> int:
    """Fill `knots` with both ends of `count` `strips`, sorted, and return the knot count.

    For a smooth outline, the insertion order is already sorted.
    """
    for end in range(2):
        is_ascending = count > 0 and strips[0, end] <= strips[count - 1, end]
        for k in range(count):
            strip = k if is_ascending else count - 1 - k
            _insert_knot(
                knots, end * count + k, strips[strip, end], (1 - 2 * end) * strips[strip, 2]
            )
    return 2 * count


@compile_inline
def _insert_knot(knots: FloatArray, count: int, position: float, slope_change: float) -> None:
    k, one = np.uint64(count), np.uint64(1)  # unsigned indices skip the wraparound check
    while k and knots[k - one, 0] > position:
        knots[k, 0], knots[k, 1] = knots[k - one, 0], knots[k - one, 1]
        k -= one
    knots[k, 0], knots[k, 1] = position, slope_change


@compile_inline
def _fit_pair(
    knots: FloatArray,
    count: int,
    jaw_window: Interval,
    previous: Interval,
    travel_limits: LeafTravelLimits,
    fill_threshold: float,
) -> tuple[Interval, bool]:
    """Return the best (low, high) leaf positions, and whether opening lowers the cost.

    Two common cases skip the sweep: nothing to expose, and a single feasible opening.
    """
    if not count and (previous[1] <= jaw_window[0] or previous[0] >= jaw_window[1]):
        return previous, False
    low, high = _find_single_opening(knots, count, fill_threshold)
    if high > low:
        # A leaf behind a jaw need not move.
        low = min(low, previous[0]) if low == jaw_window[0] else low
        high = max(high, previous[1]) if high == jaw_window[1] else high
        allowed = clamp_leaf_pair(low, high, travel_limits)
        if abs(allowed[0] - low) + abs(allowed[1] - high) < EPSILON:
            return allowed, True
    _, retraction, overtravel = travel_limits
    positions = (*jaw_window, *previous, -retraction, -overtravel, overtravel, retraction)
    slope_changes = (-fill_threshold, fill_threshold, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)
    for k in range(len(positions)):
        _insert_knot(knots, count + k, positions[k], slope_changes[k])
    pair, gain = _sweep_knots(knots, count + len(positions), previous, travel_limits)
    return pair, gain > EPSILON


@compile_inline
def _find_single_opening(knots: FloatArray, count: int, fill_threshold: float) -> Interval:
    """Return the interval with a positive gain if it is unique and has no tie, else (0, 0)."""
    slope, low, high, crossing_count = -fill_threshold, 0.0, 0.0, 0
    for k in range(count):
        previous_slope, slope = slope, slope + knots[k, 1]
        if abs(slope) < EPSILON:
            return 0.0, 0.0
        if (previous_slope > 0) != (slope > 0):
            low, high, crossing_count = high, knots[k, 0], crossing_count + 1
    return (low, high) if crossing_count == 2 else (0.0, 0.0)


@compile_inline
def _sweep_knots(
    knots: FloatArray, count: int, previous: Interval, travel_limits: LeafTravelLimits
) -> tuple[Interval, float]:
    """Return the best (low, high) leaf positions and their gain, in one sweep over `knots`.

    A closed pair advances knot by knot, and its high leaf is paired with the best low one so far.
    """
    gap, retraction, overtravel = travel_limits
    next_low = next_high = 0
    low = low_sum = high_sum = low_slope = high_slope = 0.0
    best_low, min_cost, best_pair, max_gain = 0.0, np.inf, previous, -np.inf
    while next_high < count:
        previous_low, is_low_next = low, knots[next_low, 0] + gap < knots[next_high, 0]
        low = knots[next_low, 0] if is_low_next else knots[next_high, 0] - gap
        high = low + gap if is_low_next else knots[next_high, 0]
        low_sum += low_slope * (low - previous_low)
        high_sum += high_slope * (low - previous_low)
        if is_low_next:
            low_slope, next_low = low_slope + knots[next_low, 1], next_low + 1
        else:
            high_slope, next_high = high_slope + knots[next_high, 1], next_high + 1
        cost = low_sum + EPSILON * abs(low - previous[0])
        if cost < min_cost and -retraction - EPSILON <= low <= overtravel + EPSILON:
            best_low, min_cost = low, cost
        gain = high_sum - EPSILON * abs(high - previous[1]) - min_cost
        if gain > max_gain and -overtravel - EPSILON <= high <= retraction + EPSILON:
            best_pair, max_gain = (best_low, high), gain
    return best_pair, max_gain


@compile_inline
def _find_nearest_strip(
    edges: FloatArray, spans: FloatArray, bottom: float, top: float, max_distance: float, gap: float
) -> int:
    """Return the index of the strip nearest to a pair's centre that is longer than `gap`.

    Return -1 if there is none within `max_distance` of the pair's edges, `bottom` and `top`.
    """
    nearest, min_distance, middle = -1, np.inf, (bottom + top) / 2
    k = max(int(np.searchsorted(edges, bottom - max_distance, side="right")) - 1, 0)
    while k < len(edges) - 1 and edges[k] < top + max_distance:
        distance = max(edges[k] - middle, middle - edges[k + 1])
        if (
            distance < min_distance
            and edges[k + 1] > edges[k]
            and spans[1, k] - spans[0, k] > gap + EPSILON
        ):
            nearest, min_distance = k, distance
        k += 1
    return nearest
