"""Fit each frame's descriptor, with the prior centred on the patient's current bulk shift."""

import numpy as np

from hil_controllers.estimation.descriptor_fit import (
    SEARCH_LEVEL,
    DescriptorFitter,
    fit_descriptor,
    search_translation,
)
from hil_controllers.estimation.images import ContrastPyramid, build_contrast_pyramid
from hil_drivers.core.arrays import AnyArray, Float32Array, FloatArray
from hil_drivers.core.jit import compile_kernel, f32

SEARCH_RADIUS_MM = 24
LOST_SCORE, RECOVERED_SCORE, GOOD_SCORE = 0.75, 0.85, 0.95
# Frames between two attempts to find a shift, each of which doubles the time of its frame.
SEARCH_INTERVAL, RECENTRE_INTERVAL = 6, 8
MAX_REFIT_COUNT = 4
MIN_SCORE_IMPROVEMENT = 0.03
MIN_RECENTRE_CHANGE = 1  # of the translation coefficients; a smaller one is not worth a refit
MIN_TYPICAL_CORRELATION = 0.4  # prevents a cine of pure noise from scoring well

_PRIOR_MEAN, _LAST_MATCH = range(2)  # row indices of the tracker's descriptors
_FRAME_COUNT, _LOST_COUNT = range(2)  # indices of its counters

# The fitter's three arrays, the typical correlations, the descriptors, the counters, search radius.
ShiftTrackerState = tuple[
    Float32Array, Float32Array, Float32Array, Float32Array, Float32Array, AnyArray, int
]


class BulkShiftTracker:
    """Holds the `state` for `track_shift`, from `fitter` and the learning frames' `pyramids`.

    `pixel_mm` is the (row, col) pixel size. A match score is a correlation divided by its median
    during learning.
    """

    def __init__(
        self, fitter: DescriptorFitter, pyramids: list[ContrastPyramid], pixel_mm: FloatArray
    ) -> None:
        arrays = fitter.tables, fitter.prior_gains, fitter.point_weights
        descriptors = np.zeros((2, fitter.prior_gains.shape[1]), np.float32)
        fits = [fit_descriptor(pyramid, descriptors[_PRIOR_MEAN], *arrays) for pyramid in pyramids]
        self.learning_descriptors, correlations = map(np.array, zip(*fits, strict=True))
        typical = np.maximum(np.median(correlations, axis=0), f32(MIN_TYPICAL_CORRELATION))
        self.learning_scores = correlations / typical
        radius_px = round(SEARCH_RADIUS_MM / 2**SEARCH_LEVEL / pixel_mm.min())
        counters = np.zeros(2, np.int64)
        self.state: ShiftTrackerState = *arrays, typical, descriptors, counters, radius_px


@compile_kernel
def _normalise_scores(correlations: Float32Array, typical: Float32Array) -> float:
    """Divide `correlations` by `typical` in place; return the mean of the points' near scores."""
    total = 0.0
    for point in range(len(typical)):
        for k in range(2):
            correlations[point, k] = max(correlations[point, k] / typical[point, k], f32(0))
        total += correlations[point, 0]
    return total / len(typical)


@compile_kernel
def track_shift(image: Float32Array, state: ShiftTrackerState) -> tuple[Float32Array, Float32Array]:
    """Return the descriptor of `image`, and each point's near and far match score as (point, 2).

    `state` is that of a `BulkShiftTracker`, and is updated in place.
    """
    tables, prior_gains, point_weights, typical, descriptors, counters, radius_px = state
    pyramid, prior_mean = build_contrast_pyramid(image), descriptors[_PRIOR_MEAN]
    descriptor, scores = fit_descriptor(pyramid, prior_mean, tables, prior_gains, point_weights)
    score = _normalise_scores(scores, typical)
    counters[_FRAME_COUNT] += 1
    counters[_LOST_COUNT] = counters[_LOST_COUNT] + 1 if score < LOST_SCORE else 0
    phase = counters[_FRAME_COUNT] % RECENTRE_INTERVAL

    # A trial fit starts from another shift, and is repeated while its score rises.
    row, col, refit_count = descriptor[-2], descriptor[-1], 0
    change = abs(row - prior_mean[-2]) + abs(col - prior_mean[-1])
    min_score = max(RECOVERED_SCORE, score + MIN_SCORE_IMPROVEMENT)
    if counters[_LOST_COUNT] % SEARCH_INTERVAL == 1:
        last_match = descriptors[_LAST_MATCH]
        row_change, col_change = search_translation(pyramid, last_match, tables, radius_px)
        row, col = last_match[-2] + f32(row_change), last_match[-1] + f32(col_change)
        refit_count = MAX_REFIT_COUNT
    elif phase == 0 and score < GOOD_SCORE and change > MIN_RECENTRE_CHANGE:
        refit_count = MAX_REFIT_COUNT
    elif phase == RECENTRE_INTERVAL // 2 and (prior_mean[-2] or prior_mean[-1]):
        row, col, refit_count, min_score = f32(0), f32(0), 1, score  # the shift may have reversed
    previous_score = score
    for _ in range(refit_count):
        trial_mean = np.zeros(len(descriptor), np.float32)
        trial_mean[-2], trial_mean[-1] = row, col
        trial, trial_scores = fit_descriptor(
            pyramid, trial_mean, tables, prior_gains, point_weights
        )
        trial_score = _normalise_scores(trial_scores, typical)
        if trial_score >= min_score:
            descriptor, scores, score, min_score = trial, trial_scores, trial_score, trial_score
            prior_mean[-2], prior_mean[-1] = row, col
        if trial_score < previous_score + MIN_SCORE_IMPROVEMENT / MAX_REFIT_COUNT:
            break
        row, col, previous_score = trial[-2], trial[-1], trial_score

    if score >= LOST_SCORE:
        for k in range(len(descriptor)):
            descriptors[_LAST_MATCH, k] = descriptor[k]
    return descriptor, scores
