"""The confidence interval of the fraction of late frames."""

import numpy as np
import pytest
from scipy.stats import binomtest

from hil.metrics.proportions import TableSize, compute_correlation_time, estimate_exceedance


@pytest.mark.parametrize("block_length", [1, 8])
def test_correlation_time_of_repeated_values_is_the_block_length(block_length):
    series = np.repeat(np.random.default_rng(0).random(20_000) < 0.2, block_length)
    assert compute_correlation_time(series) == pytest.approx(block_length, rel=0.1)


def test_interval_of_independent_frames_is_close_to_binomial():
    values = np.random.default_rng(0).random(5000)
    expected = binomtest(int((values > 0.95).sum()), 5000).proportion_ci()
    assert estimate_exceedance([values], 0.95).ci95 == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(("fraction", "burst_length"), [(0.01, 10), (0.05, 10), (0.3, 20)])
def test_interval_covers_the_fraction_under_bursts(fraction, burst_length):
    rng, covered_count = np.random.default_rng(1), 0
    for _ in range(200):
        values = np.repeat(rng.random(1200 // burst_length), burst_length)
        low, high = estimate_exceedance([values], 1 - fraction).ci95
        covered_count += low <= fraction <= high
    assert covered_count >= 186


def test_interval_with_no_late_frame_allows_for_an_unseen_burst():
    upper_end = 1 - 0.025 ** (1 / 120)
    assert estimate_exceedance([np.zeros(1200)], 0).ci95 == pytest.approx((0, upper_end))
    assert estimate_exceedance([np.ones(1)], 0).ci95 == pytest.approx((0.025, 1))


@pytest.mark.parametrize(
    ("tables", "sample_size", "row_count"),
    [
        ([TableSize(50, False), TableSize(12, False)], 12, 12),
        ([TableSize(5000, False)], 360, None),
        ([TableSize(5000, True)], 120, None),  # every run replays the same 1200 rows
        ([TableSize(200, True)], 20, 200),
    ],
)
def test_measured_table_caps_the_sample_size_of_pooled_runs(tables, sample_size, row_count):
    late = estimate_exceedance([np.zeros(1200)] * 3, 0, tables)
    assert late.ci95 == pytest.approx((0, 1 - 0.025 ** (1 / sample_size)))
    assert late.table_row_count == row_count
