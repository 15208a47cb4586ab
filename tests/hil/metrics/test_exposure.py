"""Tests of aperture mismatch, fluence accumulation and the gamma test."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter, map_coordinates

from hil.metrics.mlc.apertures import ApertureSeries, compute_best_fit_mismatch, compute_mismatch
from hil.metrics.mlc.fluence import FluenceAccumulator
from hil.metrics.mlc.gamma import compute_gamma_pass_rate
from hil_controllers.mlc.leaf_fitting import fit_leaves
from hil_drivers.devices.mlc import MlcLimits
from hil_drivers.geometry.aperture import Aperture

BOUNDARIES = np.arange(-20.0, 21, 5)
LIMITS = MlcLimits(BOUNDARIES, 25, 500, min_gap_mm=0.5, retraction_mm=100, overtravel_mm=100)
WIDE_BOUNDS = np.array([[-30.0, 30], [-25, 25]])
BOX = Aperture(np.array([-5.0, 5]), np.array([[-15.0], [15]]))  # 30 along, 10 across
BOX_PLAN = ApertureSeries(BOUNDARIES, np.outer([-15, 99], np.ones(8))[None], BOX.bounds_mm[None])


def generate_random_apertures(rng, sample_count):
    """Return `sample_count` apertures on a 0.25 mm grid, where rasterized areas are exact."""
    leaves = np.sort(rng.integers(-60, 60, (sample_count, 2, 8)), axis=1) / 4
    return ApertureSeries(BOUNDARIES, leaves, rng.integers(20, 70, (sample_count, 2, 2)) / [-4, 4])


def compute_exposed_mask(apertures, index, shift):
    """Rasterize sample `index` of `apertures`, moved by `shift`, at 0.25 mm over WIDE_BOUNDS."""
    across, along = np.mgrid[-25:25:0.25, -30:30:0.25] + 0.125 - shift[::-1, None, None]
    (left, right), (bottom, top) = apertures.jaws_mm[index]
    low, high = apertures.leaves_mm[index][:, np.clip((across + 20) // 5, 0, 7).astype(int)]
    return (
        (np.maximum(low, left) < along)
        & (along < np.minimum(high, right))
        & ((bottom < across) & (across < top))
    )


@pytest.mark.parametrize("ideal", [BOX, BOX_PLAN])
def test_mismatch_of_shifted_box_is_shift_times_side_length(ideal):
    shifts = np.array([[0, 0], [1.5, 0], [0, -2], [50, 0]])
    under, over, centroid = compute_mismatch(BOX_PLAN, ideal, shifts)
    assert under.tolist() == over.tolist() == [0, 1.5 * 10, 2 * 30, 300]
    assert centroid == pytest.approx(-shifts)


def test_mismatch_with_closed_jaws_is_full_underexposure_with_nan_centroid():
    closed = BOX_PLAN._replace(jaws_mm=np.zeros((1, 2, 2)))
    under, over, centroid = compute_mismatch(closed, BOX, np.zeros((1, 2)))
    assert (under[0], over[0], np.isnan(centroid).all()) == (300, 0, True)


def test_mismatch_matches_rasterized_apertures():
    rng = np.random.default_rng(0)
    actual, plan = generate_random_apertures(rng, 10), generate_random_apertures(rng, 10)
    shifts = rng.integers(-20, 20, (10, 2)) / 4
    for t, (under, over, centroid) in enumerate(
        zip(*compute_mismatch(actual, plan, shifts), strict=True)
    ):
        exposed, expected = (
            compute_exposed_mask(actual, t, np.zeros(2)),
            compute_exposed_mask(plan, t, shifts[t]),
        )
        assert (under, over) == ((expected & ~exposed).sum() / 16, (exposed & ~expected).sum() / 16)
        offset_px = np.argwhere(exposed).mean(axis=0) - np.argwhere(expected).mean(axis=0)
        assert centroid == pytest.approx(offset_px[::-1] / 4)


def test_best_fit_mismatch_is_nonzero_only_for_shifts_across_leaves():
    shifts = np.array([[3.3, 0], [0, 1], [0, 4], [0, 5]])
    under, over, _ = compute_best_fit_mismatch(LIMITS, WIDE_BOUNDS[None], BOX, shifts)
    assert under == pytest.approx([0, 30, 30, 0])
    assert over == pytest.approx(under)


def test_best_fit_mismatch_equals_mismatch_of_fitted_leaves():
    rng = np.random.default_rng(1)
    plan, shifts = generate_random_apertures(rng, 20), rng.normal(0, 3, (20, 2))
    jaws = generate_random_apertures(rng, 20).jaws_mm
    ideals = [
        Aperture.from_leaves(BOUNDARIES, *arguments) for arguments in zip(*plan[1:], strict=True)
    ]
    leaves = [
        fit_leaves(*arguments, LIMITS) for arguments in zip(ideals, shifts, jaws, strict=True)
    ]
    fitted = compute_mismatch(ApertureSeries(BOUNDARIES, np.array(leaves), jaws), plan, shifts)
    best_fit = compute_best_fit_mismatch(LIMITS, jaws, plan, shifts)
    assert sum(best_fit[:2]) == pytest.approx(sum(fitted[:2]))


@pytest.mark.parametrize("leaves", [np.full((3, 2, 8), np.nan), np.zeros((2, 2, 8))])
def test_mismatch_rejects_nan_or_misshapen_leaves(leaves):
    with pytest.raises(ValueError, match=r"finite|shape"):
        compute_mismatch(BOX_PLAN._replace(leaves_mm=leaves), BOX, np.zeros((3, 2)))


def test_fluence_shifts_opposite_to_target_displacement():
    fluence = FluenceAccumulator(np.array([[-2, 2], [-1, 2]]), pixel_mm=1)
    square = Aperture(np.array([0.0, 1]), np.array([[0.0], [1]]))
    fluence.add_apertures(square, np.array([8.0]), np.array([[1.25, -0.5]]))
    assert fluence.compute_map_mu().tolist() == [[0, 0, 0, 0], [1, 3, 0, 0], [1, 3, 0, 0]]


def test_fluence_added_in_chunks_matches_rasterized_apertures():
    rng, fluence, expected = (
        np.random.default_rng(2),
        FluenceAccumulator(WIDE_BOUNDS, pixel_mm=1),
        0,
    )
    for _ in range(2):
        apertures, mu = generate_random_apertures(rng, 4), rng.random(4)
        shifts = rng.integers(-20, 20, (4, 2)) / 4
        fluence.add_apertures(apertures, mu, shifts)
        expected += sum(mu[t] * compute_exposed_mask(apertures, t, -shifts[t]) for t in range(4))
    assert fluence.compute_map_mu() == pytest.approx(
        expected.reshape(50, 4, 60, 4).mean(axis=(1, 3))
    )


def test_fluence_outside_grid_is_discarded():
    fluence = FluenceAccumulator(np.array([[0, 40], [-9, 0]]))
    fluence.add_apertures(BOX, np.array([1.0, 2]))
    assert fluence.compute_map_mu().max() == 3
    assert fluence.compute_map_mu().sum() * 0.5**2 == 3 * BOX.area_mm2 / 4


def compute_box_fluence(along=0.0, across=0.0, mu=1.0):
    """Return the fluence of `mu` through BOX, for a target shifted by (`along`, `across`) mm."""
    fluence = FluenceAccumulator(WIDE_BOUNDS)
    fluence.add_apertures(BOX, np.array([mu]), np.array([[along, across]]))
    return fluence.compute_map_mu()


@pytest.mark.parametrize(
    ("delivered", "rate"),
    [
        ({"along": 1.9}, 1),
        ({"along": 1.3, "across": -1.3}, 1),
        ({"along": 3}, 1 - 2 * 1 / 33),  # on each side, pixels beyond 2 mm fail
        ({"across": 5}, 1 - 2 * 3 / 15),
        ({"mu": 1.019}, 1),
        ({"mu": 0.979}, 0),
        ({"mu": 0}, 0),
    ],
)
def test_gamma_pass_rate_of_shifted_or_scaled_box_matches_analytic_value(delivered, rate):
    assert compute_gamma_pass_rate(
        compute_box_fluence(), compute_box_fluence(**delivered), 0.5
    ) == pytest.approx(rate, abs=0.002)


@pytest.mark.parametrize("angle", [0, 0.5, np.pi / 4])
@pytest.mark.parametrize(("gamma", "rate"), [(0.99, 1), (1.01, 0)])
def test_gamma_on_linear_gradient_passes_only_up_to_one(angle, gamma, rate):
    """An offset on a gradient g has a gamma of offset / hypot(tolerance, g × distance)."""
    rows, columns = np.indices((40, 40))
    planned = 10 + 0.1 * (rows * np.sin(angle) + columns * np.cos(angle))
    delivered = planned - gamma * np.hypot(0.02 * planned.max(), 0.1 * 2)
    actual = compute_gamma_pass_rate(planned, delivered, 1)
    assert rate * (38 / 40) ** 2 <= actual <= rate  # in the last 2 mm, the match is off the map


def test_gamma_fails_narrow_unplanned_leak():
    planned, delivered = compute_box_fluence(), compute_box_fluence()
    delivered[:30, 5] = 1
    assert compute_gamma_pass_rate(planned, delivered, 0.5) == 1200 / 1230
    assert np.isnan(compute_gamma_pass_rate(0 * planned, delivered, 0.5))


@pytest.mark.parametrize("pixel_mm", [0.5, 1])
def test_gamma_matches_brute_force_search(pixel_mm):
    noise = np.random.default_rng(3).random((2, 20, 24))
    planned, error = gaussian_filter(noise, (0, 2, 2))
    delivered = planned + 2 * (error - error.mean())
    offsets_mm = np.mgrid[-2:2:81j, -2:2:81j].reshape(2, 1, -1)
    coordinates = np.indices(planned.shape).reshape(2, -1, 1) + offsets_mm / pixel_mm
    actual = map_coordinates(delivered, coordinates, order=1, cval=np.inf)
    differences = (actual - planned.reshape(-1, 1)) / (0.02 * planned.max())
    gammas = np.sqrt((differences**2 + (offsets_mm**2).sum(axis=0) / 4).min(axis=1))
    assert 0.3 < np.mean(gammas <= 1) < 0.9
    rate = compute_gamma_pass_rate(planned, delivered, pixel_mm)
    assert np.mean(gammas <= 0.995) <= rate <= np.mean(gammas <= 1.01)
