"""A confidence interval for the fraction of a correlated series that exceeds a limit."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.fft import irfft, next_fast_len, rfft
from scipy.special import betaincinv

from hil_drivers.core.arrays import BoolArray, FloatArray

TAIL_PROBABILITY = 0.025  # on each side of the 95 % interval
PRIOR_BURST_LENGTH = 10  # in samples; assumed where no burst was observed
FEW_BURSTS_FACTOR = 3  # calibrated on simulated bursts, in benchmarks/latency.py


class TableSize(NamedTuple):
    """The `row_count` of a table of measured delays, and whether it `is_replayed` in order."""

    row_count: int
    is_replayed: bool


class Exceedance(NamedTuple):
    """The `fraction` of a sample that is over a limit, and its 95 % interval `ci95`."""

    fraction: float
    ci95: tuple[float, float]
    table_row_count: int | None  # of the measured table that widened the interval, if one did


def estimate_exceedance(
    runs: Sequence[FloatArray], limit: float, tables: Sequence[TableSize] = ()
) -> Exceedance:
    """Return the fraction of the values of the pooled `runs` that is over `limit`.

    The values derive from the measured `tables`, so the effective sample size is at most the row
    count of each. A replayed row counts once, in however many runs and repetitions it is used.
    """
    values = np.concatenate(runs)
    is_over = values > limit
    min_repeat_count = len(runs) if any(table.is_replayed for table in tables) else 1
    sample_size, table_row_count = compute_effective_sample_size(is_over, min_repeat_count), None
    for row_count, is_replayed in tables:
        repeat_count = max(min_repeat_count, len(values) / row_count if is_replayed else 1)
        table_sample_size = min(compute_effective_sample_size(is_over, repeat_count), row_count)
        if table_sample_size < sample_size:
            sample_size, table_row_count = table_sample_size, row_count
    fraction = float(is_over.mean())
    return Exceedance(fraction, _compute_interval(fraction, sample_size), table_row_count)


def compute_effective_sample_size(is_over: BoolArray, repeat_count: float = 1) -> float:
    """Return the number of independent trials to which the time series `is_over` is equivalent.

    If it holds the same observations `repeat_count` times, those count once. The result is their
    count over the correlation time. Few bursts give a poor estimate of that time, and none give no
    estimate, so it is raised by a term that falls with their count.
    """
    burst_count = np.count_nonzero(np.diff(is_over, prepend=False) & is_over) / repeat_count
    estimated_time = compute_correlation_time(is_over)
    allowance = PRIOR_BURST_LENGTH - 1 + FEW_BURSTS_FACTOR * (estimated_time - 1)
    correlation_time = estimated_time + allowance / (burst_count + 1)
    return max(float(len(is_over) / repeat_count / correlation_time), 1)


def _compute_interval(fraction: float, sample_size: float) -> tuple[float, float]:
    """Return the Clopper-Pearson interval of `fraction` in `sample_size` independent trials."""
    over_count, under_count = sample_size * fraction, sample_size * (1 - fraction)
    low = betaincinv(over_count, under_count + 1, TAIL_PROBABILITY) if over_count else 0
    high = betaincinv(over_count + 1, under_count, 1 - TAIL_PROBABILITY) if under_count else 1
    return float(low), float(high)


def compute_correlation_time(series: BoolArray) -> float:
    """Return the integrated autocorrelation time of `series` in samples, which is at least 1.

    Autocovariances are summed in pairs until a pair is not positive (Geyer's initial sequence).
    """
    if series.all() or not series.any():
        return 1.0
    size = next_fast_len(2 * len(series))
    covariances = irfft(np.abs(rfft(series - series.mean(), size)) ** 2, size)
    pairs = covariances[: len(series) // 2 * 2].reshape(-1, 2).sum(axis=1)
    initial_pairs = pairs[np.logical_and.accumulate(pairs > 0)]
    return max(float(2 * initial_pairs.sum() / covariances[0] - 1), 1.0)
