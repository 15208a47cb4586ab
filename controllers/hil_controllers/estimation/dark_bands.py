"""Measure and remove dark bands that stay still while the tissue moves.

A saturation band scales the signal by a fixed profile. Its edges are stronger than those of most
tissue, so a registration that sees them underestimates the motion.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from hil_controllers.estimation.band_search import (
    BandLine,
    Region,
    compute_log_signal,
    find_band_line,
)
from hil_controllers.estimation.motion_modes import compute_breathing_signal
from hil_drivers.core.arrays import AnyArray, Float32Array, FloatArray
from hil_drivers.core.jit import compile_kernel, f32

MAX_BAND_COUNT = 3
BINS_PER_PX = 4  # resolution of a band's profile
# The flanks are interpolated where division would restore too little signal or too much noise.
MIN_TRANSMISSION, MAX_NOISE_GAIN = 0.05, 2.5


class DarkBand(NamedTuple):
    """The correction of one band: each of its pixels becomes a weighted sum of three pixels."""

    indices: AnyArray  # (pixel, 3) flat indices of the pixel and of a flank on either side
    weights: Float32Array  # (pixel, 3)

    @property
    def interpolated_indices(self) -> AnyArray:
        """The flat indices of the pixels whose own signal is lost."""
        return self.indices[self.weights[:, 0] == 0, 0]


def find_dark_bands(images: Float32Array, region: Region) -> list[DarkBand]:
    """Return the bands of the (frame, row, col) `images`, and remove them from `images` in place.

    Bands that do not cross the whole image are sought only in the rows and columns of `region`.
    """
    order = np.argsort(compute_breathing_signal(images[:, ::4, ::4]))
    count, bands = max(len(order) // 6, 1), list[DarkBand]()
    for _ in range(MAX_BAND_COUNT):
        extremes = np.array([images[i].mean(axis=0) for i in (order[:count], order[-count:])])
        line = find_band_line(extremes, region)
        if line is None or (band := _build_correction(images, line)) is None:
            break
        bands.append(band)
        for image in images:
            remove_dark_band(image, *bands[-1])
    return bands


@compile_kernel
def remove_dark_band(image: Float32Array, indices: AnyArray, weights: Float32Array) -> None:
    """Correct `image` in place, by the `indices` and `weights` of a `DarkBand`."""
    pixels = image.reshape(-1)
    for i in range(len(indices)):
        value = f32(0)
        for k in range(3):
            value += weights[i, k] * pixels[indices[i, k]]
        pixels[indices[i, 0]] = value


def _build_correction(images: Float32Array, line: BandLine) -> DarkBand | None:
    """Return the correction of the band of `images` along `line`, or None if it is not dark."""
    flat_indices = np.arange(images[0].size).reshape(images.shape[1:])
    if line.is_transposed:
        images, flat_indices = images.swapaxes(1, 2), flat_indices.T
    images, flat_indices = (array[..., line.start : line.stop] for array in (images, flat_indices))
    log_mean = compute_log_signal(images.mean(axis=0))
    half_width_px = 2.0 * line.flank_px + 2
    centres_px = _refine_line(log_mean, line, half_width_px)
    # The first pass finds the band's centre and its full width at half minimum.
    section = BandSection(log_mean, centres_px, half_width_px)
    transmission = np.exp(section.compute_profile(log_mean))
    if not transmission.min(initial=1) < 1:
        return None
    dark_px = section.offsets_px[transmission <= (1 + transmission.min()) / 2]
    section = BandSection(
        log_mean, centres_px + (dark_px.min() + dark_px.max()) / 2, 1.1 * np.ptp(dark_px) + 2
    )
    transmission = np.minimum(np.exp(section.compute_profile(log_mean)), 1)
    log_noise = np.log(np.abs(np.diff(images, axis=0)).mean(axis=0) + 1e-6 * np.abs(images).mean())
    noise_gain = np.minimum(np.exp(section.compute_profile(log_noise)), 1) / transmission
    is_lost = (transmission < MIN_TRANSMISSION) | (noise_gain > MAX_NOISE_GAIN)

    weights = np.zeros((len(is_lost), 3), np.float32)
    weights[:, 0], flanks = 1 / transmission, (section.rows, section.rows)
    if is_lost.any():
        lost_px = section.offsets_px[is_lost]
        is_lost = (section.offsets_px >= lost_px.min()) & (section.offsets_px <= lost_px.max())
        above, below, fraction = section.find_flanks(lost_px.min(), lost_px.max())
        flanks = above, below
        weights[is_lost] = np.column_stack([0 * fraction, 1 - fraction, fraction])[is_lost]
    indices = flat_indices[np.column_stack([section.rows, *flanks]), section.cols[:, None]]
    order = np.argsort(is_lost, kind="stable")  # the flanks are restored first
    return DarkBand(indices[order].astype(np.uint32), weights[order])


def _refine_line(log_mean: Float32Array, line: BandLine, half_width_px: float) -> FloatArray:
    """Return the band's centre row in each column, for the slope that makes its edges sharpest."""
    col_count = log_mean.shape[1]
    cols_px = np.arange(col_count) - (col_count - 1) / 2
    offsets_px = np.arange(-half_width_px, half_width_px + 0.1, 0.5)[:, None]
    steps = np.diff(np.maximum(log_mean, np.log(MIN_TRANSMISSION)), axis=0)

    def compute_sharpness(slope: float) -> float:
        rows_px = line.centre_px + slope * cols_px
        cols = np.flatnonzero((rows_px >= 0) & (rows_px < len(steps)))[::2]
        samples = ndimage.map_coordinates(
            steps, np.broadcast_arrays(rows_px[cols] + offsets_px, cols), order=1
        )
        return float(np.sum(np.median(samples, axis=1) ** 2))

    slope = line.slope
    for step_px in (2, 0.25):  # of the rise over the whole image
        slope = max(slope + np.arange(-5, 6) * step_px / col_count, key=compute_sharpness)
    return line.centre_px + slope * cols_px


class BandSection:
    """The pixels of `log_mean` within `half_width_px` rows of `centres_px`, one for each column."""

    def __init__(
        self, log_mean: Float32Array, centres_px: FloatArray, half_width_px: float
    ) -> None:
        self.centres_px, self._row_count = centres_px, len(log_mean)
        offsets_px = np.arange(len(log_mean))[:, None] - centres_px
        self.rows, self.cols = np.nonzero(np.abs(offsets_px) <= half_width_px)
        self.offsets_px = offsets_px[self.rows, self.cols]
        self._flanks = above, below, _ = self.find_flanks(-half_width_px, half_width_px)
        flank_signal = np.minimum(log_mean[above, self.cols], log_mean[below, self.cols])
        self._is_tissue = flank_signal >= min(np.median(flank_signal), np.log(0.5))

    def find_flanks(self, low_px: float, high_px: float) -> tuple[AnyArray, AnyArray, FloatArray]:
        """Return each pixel's nearest rows outside the offsets from `low_px` to `high_px`.

        The third array is the pixel's position between those rows, from 0 to 1.
        """
        centres_px = self.centres_px[self.cols]
        above, below = np.ceil(centres_px + low_px - 1.001), np.floor(centres_px + high_px + 1.001)
        fraction = (self.rows - above) / (below - above)
        above, below = np.clip([above, below], 0, self._row_count - 1).astype(int)
        return above, below, fraction

    def compute_profile(self, values: Float32Array) -> FloatArray:
        """Return, for each pixel, the median along the band of `values` relative to the flanks."""
        above, below, fraction = self._flanks
        baseline = (1 - fraction) * values[above, self.cols] + fraction * values[below, self.cols]
        differences = (values[self.rows, self.cols] - baseline)[self._is_tissue]
        bins = np.rint(BINS_PER_PX * self.offsets_px).astype(int)
        labels, inverse = np.unique(bins[self._is_tissue], return_inverse=True)
        return np.interp(bins, labels, ndimage.median(differences, inverse, np.arange(len(labels))))
