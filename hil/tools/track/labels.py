"""Rasterise tracked contours, and score the masks against labels as TrackRAD2025 does."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely
from scipy.ndimage import binary_erosion
from scipy.spatial import KDTree

from hil.recording.result import Metrics
from hil.tools.track.result import write_columns
from hil_drivers.core.arrays import BoolArray, FloatArray
from hil_drivers.io.cine.reader import Cine


class MaskScores(NamedTuple):
    """The agreement of one tracked mask with its label."""

    dice: float
    hd95_mm: float  # the larger of the two directed 95th percentiles of the boundary distances
    surface_distance_mm: float  # the mean distance from the mask's boundary to the label's
    centroid_distance_mm: float


def rasterize_contours(contours_px: FloatArray, shape: tuple[int, ...]) -> BoolArray:
    """Return a mask of `shape` for each of (frame, vertex, 2) `contours_px`.

    A pixel is inside if its centre is. A contour that is not finite gives an empty mask.
    """
    masks = np.zeros((len(contours_px), *shape), bool)
    for mask, contour_px in zip(masks, contours_px, strict=True):
        if np.isfinite(contour_px).all():
            extremes_px = np.ceil([contour_px.min(axis=0), contour_px.max(axis=0)])
            (top, left), (bottom, right) = np.clip(extremes_px, 0, shape).astype(int)
            rows, cols = np.ogrid[top:bottom, left:right]
            mask[top:bottom, left:right] = shapely.contains_xy(
                shapely.Polygon(contour_px), rows, cols
            )
    return masks


def score_mask(mask: BoolArray, label: BoolArray, pixel_mm: tuple[float, float]) -> MaskScores:
    """Score `mask` against `label`, which is not empty, on pixels of size `pixel_mm`.

    An empty `mask` has a Dice of 0, and the image's longer side as each distance.
    """
    if not mask.any():
        return MaskScores(0, *[float(np.multiply(mask.shape, pixel_mm).max())] * 3)
    mask_mm, label_mm = (np.argwhere(m & ~binary_erosion(m)) * pixel_mm for m in (mask, label))
    forward_mm, backward_mm = KDTree(label_mm).query(mask_mm)[0], KDTree(mask_mm).query(label_mm)[0]
    centroid_offset_px = np.argwhere(mask).mean(axis=0) - np.argwhere(label).mean(axis=0)
    return MaskScores(
        float(2 * (mask & label).sum() / (mask.sum() + label.sum())),
        float(max(np.percentile(forward_mm, 95), np.percentile(backward_mm, 95))),
        float(np.mean(forward_mm)),
        float(np.linalg.norm(centroid_offset_px * pixel_mm)),
    )


def write_scores(
    path: Path, cine: Cine, masks: BoolArray, labels: BoolArray, is_hindsight: BoolArray
) -> Metrics:
    """Score the `masks` of `cine` against `labels`, write them to `path`, and return the means.

    Frames where `is_hindsight` is true are left out, and so are those with an empty label.
    """
    frames = np.flatnonzero(~is_hindsight & labels.any(axis=(1, 2)))
    rows = [score_mask(masks[frame], labels[frame], cine.pixel_mm) for frame in frames]
    scores = dict(zip(MaskScores._fields, np.reshape(rows, (-1, 4)).T, strict=True))
    write_columns(path, {"frame": frames, "time_s": cine.times_s[frames], **scores})
    means = {f"{name}_mean": float(values.mean()) for name, values in scores.items() if rows}
    return {"frames_scored": len(rows), **means}
