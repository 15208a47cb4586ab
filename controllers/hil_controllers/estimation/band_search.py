"""Find straight dark bands that stay still while the tissue moves.

A pixel's evidence is 1 if it is much darker than two equal flanks. It is taken at both ends of the
breath, and the lower value counts, which excludes anatomy that moves across the line.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter1d

from hil_drivers.core.arrays import Float32Array
from hil_drivers.core.jit import compile_kernel, f32

SIGNAL_FLOOR = 0.01  # as a fraction of the image mean; it keeps logarithms finite
MIN_LOG_CONTRAST = 0.1  # smaller differences are weak evidence
# Distances from the centre line to the flanks, one for each range of band widths.
LINE_FLANKS_PX, SEGMENT_FLANKS_PX = (2, 3, 5, 8, 12), (2, 3, 5, 8)
MIN_LINE_EVIDENCE, MIN_LINE_LENGTH_PX = 0.6, 30  # mean over the tissue on a line, and its length
# A segment's evidence above the offset, summed over its pixels, must reach the minimum.
SEGMENT_EVIDENCE_OFFSET, MIN_SEGMENT_EVIDENCE = 0.4, 8.5

Region = tuple[slice, slice]


class BandLine(NamedTuple):
    """A band along `row = centre_px + slope * (column − middle column)`, within 45° of the rows."""

    evidence: float
    centre_px: float
    slope: float
    flank_px: int
    start: int  # first column
    stop: int  # one past the last column
    is_transposed: bool = False  # whether rows and columns are exchanged


def compute_log_signal(images: Float32Array) -> Float32Array:
    """Return the logarithm of `images` relative to their mean."""
    return np.log(np.maximum(images / (np.abs(images).mean() + 1e-30), SIGNAL_FLOOR))


def find_band_line(extremes: Float32Array, region: Region) -> BandLine | None:
    """Return the clearest band in `extremes`, the (2, row, col) images at both ends of the breath.

    A band crosses the whole image in any direction, or it is a segment within `region`. A segment
    must cross the head-foot motion: along it, the body wall has many.
    """
    log_signal = compute_log_signal(extremes)
    line = max(
        BandLine(*_search_lines(evidence, weight), flank_px, 0, len(weight), is_transposed)
        for is_transposed, signal in ((False, log_signal), (True, log_signal.swapaxes(1, 2)))
        for flank_px, evidence, weight in _iter_evidence(signal, LINE_FLANKS_PX)
    )
    if line.evidence >= MIN_LINE_EVIDENCE:
        return line
    (rows, cols), segments = region, []
    for flank_px, evidence, weight in _iter_evidence(log_signal[..., cols], SEGMENT_FLANKS_PX):
        excess = (evidence - SEGMENT_EVIDENCE_OFFSET * weight)[:, rows].copy()
        total, centre_px, slope, start, stop = _search_segments(excess)
        start, stop = cols.start + start, cols.start + stop
        segments.append(BandLine(total, rows.start + centre_px, slope, flank_px, start, stop))
    return max(segments) if max(segments).evidence >= MIN_SEGMENT_EVIDENCE else None


def _iter_evidence(
    log_signal: Float32Array, flanks_px: tuple[int, ...]
) -> Iterator[tuple[int, Float32Array, Float32Array]]:
    """Yield each of `flanks_px` with the (column, row) weighted evidence and its weight.

    The weight is low in air, where a band is invisible.
    """
    for flank_px in flanks_px:
        margins = (0, 0), (flank_px, flank_px), (0, 0)
        padded = np.pad(log_signal, margins, constant_values=np.log(SIGNAL_FLOOR))
        above, below = padded[:, : -2 * flank_px], padded[:, 2 * flank_px :]
        dip = (above + below) / 2 - uniform_filter1d(log_signal, 2 * (flank_px // 4) + 1, axis=1)
        evidence = dip / np.sqrt(dip**2 + (above - below) ** 2 + MIN_LOG_CONTRAST**2)
        weight = np.minimum(np.exp(np.maximum(above, below).mean(axis=0)), 1)
        yield flank_px, (weight * evidence.min(axis=0)).T.copy(), weight.T.copy()


@compile_kernel
def _search_lines(evidence: Float32Array, weight: Float32Array) -> tuple[float, float, float]:
    """Return the highest ratio of `evidence` to `weight` along a line, its centre and its slope."""
    col_count, row_count = evidence.shape
    best = 0.0, 0.0, 0.0
    for half_rise in range(-(col_count // 2), col_count // 2 + 1):
        slope = 2 * half_rise / col_count
        sums = np.zeros((2, row_count + 2 * col_count), np.float32)
        for col in range(col_count):
            first = col_count - round(slope * (col - (col_count - 1) / 2))
            evidence_sums, weight_sums = sums[0, first:], sums[1, first:]
            for row in range(row_count):
                evidence_sums[row] += evidence[col, row]
                weight_sums[row] += weight[col, row]
        for i in range(sums.shape[1]):
            if sums[1, i] > MIN_LINE_LENGTH_PX and sums[0, i] > best[0] * sums[1, i]:
                best = float(sums[0, i] / sums[1, i]), float(i - col_count), slope
    return best


@compile_kernel
def _search_segments(excess: Float32Array) -> tuple[float, float, float, int, int]:
    """Return the highest sum of `excess` along a segment, and its centre, slope, start and stop.

    This is Kadane's algorithm on every line at once.
    """
    col_count, row_count = excess.shape
    best = 0.0, 0.0, 0.0, 0, col_count
    for slope in np.arange(-16, 17) / 16:
        sums = np.zeros(row_count + 2 * col_count, np.float32)
        starts = np.zeros(len(sums), np.int64)
        for col in range(col_count):
            for row in range(row_count):
                i = row + col_count - round(slope * col)
                if sums[i] <= 0:
                    sums[i], starts[i] = f32(0), col
                sums[i] += excess[col, row]
                if sums[i] > best[0]:
                    centre_px = i - col_count + slope * (starts[i] + col) / 2
                    best = float(sums[i]), centre_px, slope, starts[i], col + 1
    return best
