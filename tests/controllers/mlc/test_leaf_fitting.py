"""Tests of the MLC leaf fit."""

import numpy as np
import pytest

from hil_controllers.mlc.leaf_fitting import fit_leaves
from hil_drivers.devices.mlc import MlcLimits
from hil_drivers.geometry.aperture import Aperture

ZERO_SHIFT = np.zeros(2)
BOUNDARIES = np.arange(-20.0, 21, 5)
LIMITS = MlcLimits(BOUNDARIES, 25, 500, min_gap_mm=0.5, retraction_mm=100, overtravel_mm=100)
RECTANGLE = Aperture(np.array([-5.0, 5]), np.array([[10.0], [30]]))
WIDE_JAWS = np.array([[-40.0, 45], [-20, 20]])


def compute_costs(aperture, band, window, low, high, weights):
    """Return one pair's weighted exposure error by its definition, for arrays `low` and `high`."""
    heights = np.diff(np.clip(aperture.edges_mm, *band))
    low, high = np.clip(low, *window)[..., None], np.clip(high, *window)[..., None]
    starts, ends = aperture.spans_mm
    overlap = np.maximum(np.minimum(high, ends) - np.maximum(low, starts), 0) @ heights
    aperture_area = np.maximum(ends - starts, 0) @ heights
    return weights[0] * (aperture_area - overlap) + weights[1] * (
        (high - low)[..., 0] * np.ptp(band) - overlap
    )


@pytest.mark.parametrize("seed", range(10))
def test_fit_matches_exhaustive_search(seed):
    """All lengths along the leaf travel are whole mm, so the search grid contains an optimum."""
    rng = np.random.default_rng(seed)
    for _ in range(25):
        gap, retraction, overtravel = rng.integers([0, 5, 0], [4, 16, 16])
        limits = MlcLimits(BOUNDARIES, 25, 500, gap, retraction, overtravel)
        strip_count = rng.choice([2, 8, 40])
        edges = np.sort(rng.uniform(-22, 22, strip_count + 1)).round(rng.choice([0, 6]))
        lows = rng.integers(-14, 10, strip_count) // rng.choice([1, 4])
        aperture = Aperture(
            edges, np.array([lows, lows + rng.integers(-2, 14, strip_count)], float)
        )
        shift = np.array([rng.integers(-5, 6), rng.choice([0, 0.5, rng.normal()])])
        jaws = np.array([rng.integers([-18, 0], [0, 18]), rng.uniform([-25, 0], [0, 25])])
        weights = [(1, 1), rng.uniform(0.1, 3, 2), (0, 1), (1, 0)][rng.choice([0, 0, 1, 1, 2, 3])]
        leaves = fit_leaves(aperture, shift, jaws, limits, *weights, rng.normal(0, 9, (2, 8)))

        grid = np.mgrid[-retraction : overtravel + 1, -overtravel : retraction + 1]
        grid = grid[:, grid[1] - grid[0] >= gap]
        assert (leaves[1] - leaves[0] >= gap - 1e-9).all()
        assert (grid.min(axis=1) - 1e-9 <= leaves.T).all()
        assert (grid.max(axis=1) + 1e-9 >= leaves.T).all()
        for i, pair in enumerate(leaves.T):
            case = aperture.translate_by(shift), np.clip(BOUNDARIES[i : i + 2], *jaws[1]), jaws[0]
            min_cost = compute_costs(*case, *grid, weights).min()
            assert compute_costs(*case, *pair, weights) == pytest.approx(min_cost, abs=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_fit_reproduces_planned_aperture_without_moving_leaves(seed):
    rng = np.random.default_rng(seed)
    low = rng.uniform(-30, 30, 8)
    planned = np.array([low, low + rng.choice([0.5, 3, 40], 8)])
    jaws = np.array([[-20, 22.2], [-13.3, 11]])
    aperture = Aperture.from_leaves(BOUNDARIES, planned, jaws)
    exposed = Aperture.from_leaves(BOUNDARIES, fit_leaves(aperture, ZERO_SHIFT, jaws, LIMITS), jaws)
    is_exposed = (np.diff(aperture.edges_mm) > 0) & (np.diff(aperture.spans_mm, axis=0)[0] > 0)
    assert exposed.spans_mm[:, is_exposed] == pytest.approx(aperture.spans_mm[:, is_exposed])
    assert exposed.area_mm2 == pytest.approx(aperture.area_mm2)
    assert fit_leaves(aperture, ZERO_SHIFT, jaws, LIMITS, previous_mm=planned) == pytest.approx(
        planned
    )


@pytest.mark.parametrize(
    ("across", "weights", "pairs"),
    [(2.4, (1, 1), [3, 4]), (2.6, (1, 1), [4, 5]), (1.5, (3, 1), [3, 4, 5]), (1.5, (1, 3), [4])],
)
def test_pair_opens_when_aperture_exceeds_fill_threshold(across, weights, pairs):
    leaves = fit_leaves(RECTANGLE, np.array([-2, across]), WIDE_JAWS, LIMITS, *weights)
    assert np.flatnonzero(leaves[1] - leaves[0] > 1).tolist() == pairs
    assert leaves[:, 4].tolist() == [8, 28]


@pytest.mark.parametrize("previous_shift", [2.4, 2.6])
def test_fit_keeps_previous_positions_on_tie(previous_shift):
    previous = fit_leaves(RECTANGLE, np.array([0, previous_shift]), WIDE_JAWS, LIMITS)
    leaves = fit_leaves(RECTANGLE, np.array([0, 2.5]), WIDE_JAWS, LIMITS, previous_mm=previous)
    assert leaves == pytest.approx(previous)


def test_near_pairs_park_at_aperture_and_far_pairs_behind_nearer_jaw():
    leaves = fit_leaves(RECTANGLE, ZERO_SHIFT, WIDE_JAWS, LIMITS, wait_within_mm=4)
    assert leaves[:, [2, 5]].T.tolist() == [[19.75, 20.25]] * 2
    assert leaves[:, [0, 1, 6, 7]].T.tolist() == [[-40.5, -40]] * 4


def test_near_pairs_behind_jaws_park_open_and_far_pairs_do_not_move():
    previous = np.outer([-70.0, -60], np.ones(8))
    leaves = fit_leaves(
        RECTANGLE, ZERO_SHIFT, RECTANGLE.bounds_mm, LIMITS, 1, 1, previous, wait_within_mm=6
    )
    assert leaves[:, [1, 2, 5, 6]].T.tolist() == [[10, 30]] * 4
    assert leaves[:, [0, 7]].T.tolist() == [[-70, -60]] * 2


@pytest.mark.parametrize("shift", [(np.nan, 0), (0, np.nan), (0, np.inf)])
def test_fit_returns_nan_for_non_finite_shift(shift):
    assert np.isnan(fit_leaves(RECTANGLE, np.array(shift), WIDE_JAWS, LIMITS)).all()
