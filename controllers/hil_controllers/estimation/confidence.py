"""Turn each point's match scores into a confidence, and find the points that cannot be tracked."""

import numpy as np
from scipy import ndimage

from hil_controllers.estimation.images import sample_flow
from hil_drivers.core.arrays import BoolArray, Float32Array, FloatArray
from hil_drivers.core.jit import compile_kernel

# Confidence is linear in the match score between these values.
ZERO_CONFIDENCE_SCORE, FULL_CONFIDENCE_SCORE = 0.5, 0.94
THRESHOLD_SCORE = (ZERO_CONFIDENCE_SCORE + FULL_CONFIDENCE_SCORE) / 2
# At this slice thickness, the threshold means 2 mm of through-plane motion.
REFERENCE_THICKNESS_MM = 4.0
AVERAGED_FRAME_COUNT = 4
HYSTERESIS_EXPONENT = 1.4  # tightens the test after a detection, so that noise cannot clear it

MIN_TISSUE_SIGNAL = 0.3  # as a fraction of the mean signal of the pixels above the image mean
MIN_FEATURE_CONTRAST = 1.3  # ratio of a feature's signal to the median of its surroundings
FEATURE_RADIUS_PX, SURROUNDINGS_RADIUS_PX = 1, 7

# Tissue within this distance on both sides of a point, along its motion, must not move much more.
CONTINUITY_DISTANCE_MM = 50
MIN_MOTION_RATIO, MAX_MOTION_DEFICIT_MM = 0.8, 0.4  # the deficit is an RMS over the learning frames
MAX_PLAUSIBLE_MOTION_MM = 20  # RMS; more is a failed flow, as in a very small field of view

# Column indices of a point's state. The scores of the previous frames come last.
_IS_TRACKABLE, _EXPONENT, _IS_DETECTED, _RECENT_SCORES = range(4)


def find_points_in_tissue(template: Float32Array, points_px: FloatArray) -> BoolArray:
    """Return whether each of the (n, 2) `points_px` is in tissue, given the mean image `template`.

    Tissue is bright, enclosed by bright tissue, or a small feature in a dark region such as lung.
    """
    signal = ndimage.gaussian_filter(template, 1)
    is_bright = signal > MIN_TISSUE_SIGNAL * signal[signal >= signal.mean() * 0.999].mean()
    is_body, flags = ndimage.binary_fill_holes(is_bright), []
    for row, col in np.clip(np.rint(points_px), 0, np.array(signal.shape) - 1).astype(int):
        near, around = (
            np.s_[max(row - radius, 0) : row + radius + 1, max(col - radius, 0) : col + radius + 1]
            for radius in (FEATURE_RADIUS_PX, SURROUNDINGS_RADIUS_PX)
        )
        background = np.percentile(signal[around], 70)
        flags.append(is_body[near].any() or signal[near].max() > MIN_FEATURE_CONTRAST * background)
    return np.array(flags)


def find_anchored_points(
    breathing_flow: Float32Array,
    points_px: FloatArray,
    motions_px: FloatArray,
    pixel_mm: FloatArray,
) -> BoolArray:
    """Return whether each of `points_px` seems to move less than the tissue on both sides of it.

    Tissue cannot pass through a stationary object, so such a point follows an artefact.
    `breathing_flow` is the (2, row, col) RMS motion of the image, and `motions_px` is the (n, 2)
    RMS motion of the points. `pixel_mm` is the (row, col) pixel size.
    """
    direction = (breathing_flow * np.hypot(*breathing_flow)).sum(axis=(1, 2))
    direction /= np.linalg.norm(direction * pixel_mm) + 1e-30  # in pixels per mm
    offsets_px = np.outer(np.arange(CONTINUITY_DISTANCE_MM), direction)
    to_mm = direction * pixel_mm**2
    expected_mm = np.array(
        [
            min(
                (sample_flow(breathing_flow, p + side * offsets_px) @ to_mm).max()
                for side in (-1, 1)
            )
            for p in points_px
        ]
    )
    limits_mm = np.minimum(MIN_MOTION_RATIO * expected_mm, expected_mm - MAX_MOTION_DEFICIT_MM)
    return (np.abs(motions_px @ to_mm) < limits_mm) & (expected_mm < MAX_PLAUSIBLE_MOTION_MM)


def create_confidence_states(
    learning_scores: Float32Array, thickness_mm: float | None, is_trackable: BoolArray
) -> FloatArray:
    """Return one row of state for each point, for `update_confidence`.

    A through-plane displacement d scales the score by about exp(−(d / thickness)²), so a thick
    slice is insensitive to it. The mean over a few frames is therefore raised to an exponent that
    grows with `thickness_mm`, limited by the noise in the (frame, point) `learning_scores`. A point
    for which `is_trackable` is false always has a confidence of 0.
    """
    lowest_scores = np.clip(1 - 3 * learning_scores.std(axis=0), THRESHOLD_SCORE, 0.9)
    exponent = max((thickness_mm or REFERENCE_THICKNESS_MM) / REFERENCE_THICKNESS_MM, 1) ** 2
    states = np.ones((len(is_trackable), _RECENT_SCORES + AVERAGED_FRAME_COUNT - 1))
    states[:, _IS_TRACKABLE], states[:, _IS_DETECTED] = is_trackable, False
    states[:, _EXPONENT] = np.minimum(exponent, np.log(THRESHOLD_SCORE) / np.log(lowest_scores))
    return states


@compile_kernel
def update_confidence(state: FloatArray, score: float, similarity: float) -> tuple[float, float]:
    """Record a point's match `score` in its `state`; return the effective score and the confidence.

    The effective score is lower than `score` if recent scores are low. `similarity` scales it
    before it is mapped to the confidence.
    """
    total = newer = max(score, THRESHOLD_SCORE)  # a lower score is detected without averaging
    for k in range(_RECENT_SCORES, len(state)):
        total += state[k]
        state[k], newer = newer, state[k]
    exponent = state[_EXPONENT] ** HYSTERESIS_EXPONENT if state[_IS_DETECTED] else state[_EXPONENT]
    averaged_score = (total / AVERAGED_FRAME_COUNT) ** exponent
    state[_IS_DETECTED] = averaged_score < THRESHOLD_SCORE
    score = min(score, averaged_score)
    excess = score * similarity - ZERO_CONFIDENCE_SCORE
    confidence = min(max(excess / (FULL_CONFIDENCE_SCORE - ZERO_CONFIDENCE_SCORE), 0.0), 1.0)
    return score, confidence * state[_IS_TRACKABLE]
