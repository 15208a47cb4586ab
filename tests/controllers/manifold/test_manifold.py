"""Tests of the manifold estimators and predictors."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.stats import spearmanr

from hil_controllers.estimation.interface import Prescription
from hil_controllers.manifold.alignment import denoise_depths
from hil_controllers.manifold.atlas import ManifoldOptions, TrackedSliceStack
from hil_controllers.manifold.embedding import (
    NeighbourReconstructor,
    compute_embeddings,
    fit_convex_combination,
)
from hil_controllers.manifold.estimator import ManifoldEstimator, PatternChangeDetector
from hil_controllers.manifold.paper_methods import (
    PaperManifoldEstimator,
    PaperManifoldPredictor,
    predict_autoregressive,
)
from hil_controllers.manifold.predictor import ManifoldPredictor
from hil_drivers.devices.scanner import Frame
from hil_drivers.geometry.overlap import compute_dice_3d
from hil_drivers.geometry.slices import SliceGeometry, get_direction_vectors
from hil_drivers.geometry.volume import extrude_contours


def sample_helix(parameters):
    """Return the (n, 3) points of a helix at `parameters`."""
    return np.column_stack([np.cos(parameters), np.sin(parameters), parameters])


def test_combination_reconstructs_sample_and_interpolates_values():
    parameters = np.linspace(0, 2, 60)
    combination, squared_error = NeighbourReconstructor(
        sample_helix(parameters), 6
    ).reconstruct_sample(sample_helix(np.array([1.234]))[0])
    assert combination.weights.sum() == pytest.approx(1)
    assert combination.combine_values(parameters) == pytest.approx(1.234, abs=1e-3)
    assert squared_error < 1e-5


def test_aligned_embeddings_agree_across_slices():
    rng = np.random.default_rng(0)
    parameters = [rng.permutation(np.linspace(0, 2, 50)) for _ in range(3)]
    images = [
        sample_helix(p) + 0.2 * i + rng.normal(0, 0.003, (50, 3)) for i, p in enumerate(parameters)
    ]
    weights = [NeighbourReconstructor(samples, 8).compute_weight_matrix()[0] for samples in images]
    first_coordinates = np.concatenate(
        [states[:, 0] for states in compute_embeddings(weights, images, mu=5, sigma=1)]
    )
    assert abs(spearmanr(first_coordinates, np.concatenate(parameters)).statistic) > 0.99
    assert first_coordinates.mean() == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize("seed", range(5))
def test_simplex_weights_match_constrained_optimum(seed):
    past, state = np.split(np.random.default_rng(seed).normal(size=(7, 9)), [6])
    combination = fit_convex_combination(past, state[0], 6)
    optimum = minimize(
        lambda w: np.sum((w @ past - state) ** 2),
        np.full(6, 1 / 6),
        bounds=[(0, 1)] * 6,
        constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
        tol=1e-12,
    )
    assert combination.weights == pytest.approx(optimum.x, abs=1e-4)


def test_autoregressive_benchmark_predicts_sinusoid():
    samples = np.sin(0.7 * np.arange(91))[:, None, None] * np.array([[3.0, -1]]) + 40
    assert predict_autoregressive(samples[:-1]) == pytest.approx(samples[-1], abs=1e-3)


def test_denoise_depths_keeps_breathing_component_and_halves_residual():
    phase, noise_mm = np.arange(2000) / 10, np.random.default_rng(0).normal(0, 0.3, 2000)
    targets_px, true_mm = np.outer(np.sin(phase), [5, 1]), np.sin(phase - 0.4)
    denoised_mm = denoise_depths(true_mm + noise_mm, targets_px)
    assert denoised_mm == pytest.approx(true_mm + noise_mm / 2, abs=0.04)


def test_change_detector_reports_persistent_error_but_not_one_deep_breath():
    rng = np.random.default_rng(0)
    detector = PatternChangeDetector([np.exp(rng.normal(0, 0.14, 100))])
    log_errors = rng.normal(0, 0.14, 900)
    log_errors[200:205] += 2
    log_errors[600:] += 0.3
    for i, log_error in enumerate(log_errors):
        detector.add_error(Frame(i, i * 333_333_333, None, None), np.exp(log_error))
    assert len(detector.changes_ns) == 1
    assert 200 < detector.changes_ns[0] / 1e9 < 210


@pytest.mark.parametrize(
    ("method", "limit_px"), [(ManifoldEstimator, 0.1), (PaperManifoldEstimator, 0.4)]
)
@pytest.mark.parametrize("spacing_mm", [5, 45])
def test_manifold_estimator_infers_motion_of_unobserved_slice(
    make_sheet, method, limit_px, spacing_mm
):
    phantom = make_sheet(duration_s=60, rate_hz=3)
    phantom.shifts_px = np.outer(np.sin(2 * np.pi * phantom.times_s / 4.3), [2.5, -0.8])
    frames = phantom.make_frames()
    plane = frames[0].geometry
    second_plane = replace(plane, origin_mm=spacing_mm * plane.normal)
    frames[1::2] = [replace(frame, geometry=second_plane, slice=1) for frame in frames[1::2]]
    estimator = method(ManifoldOptions())
    learning_arguments = frames[:120], Prescription(frames[0], np.array([[36.0, 28]]))
    estimator.learn(*learning_arguments)
    reference_indices = [
        tracker.reference_frame.index
        for tracker in TrackedSliceStack(*learning_arguments, ManifoldOptions()).trackers
    ]
    for frame in frames[120:]:
        estimate, unobserved_slice = estimator.update(frame), 1 - frame.slice
        true_px = (
            phantom.shifts_px[frame.index] - phantom.shifts_px[reference_indices[unobserved_slice]]
        )
        assert estimate.field_on(unobserved_slice)[:, 36, 28] == pytest.approx(
            true_px, abs=2.5 * limit_px
        )
        estimated_px = plane.to_pixel(estimate.position_mm)
        assert estimated_px - (36, 28) == pytest.approx(
            phantom.shifts_px[frame.index], abs=limit_px
        )


@pytest.mark.parametrize(
    ("method", "horizon_s", "limit_mm"),
    [
        (ManifoldPredictor, 0.25, 0.1),
        (ManifoldPredictor, 0.6, 0.2),
        (PaperManifoldPredictor, 0.25, 1),
    ],
)
def test_manifold_predictor_forecasts_periodic_path_and_shape(
    make_estimate, method, horizon_s, limit_mm
):
    plane = SliceGeometry((1.0, 1.0), np.zeros(3), get_direction_vectors("IP"), 5)
    square = np.array([[-1.0, -1], [1, -1], [1, 1], [-1, 1]])

    def build_true_volume(time_s):
        down_px, half_px = 8 * np.sin(np.pi * time_s / 4) ** 4, 9 + 3 * np.sin(np.pi * time_s / 2)
        return extrude_contours(plane, [half_px * square + [down_px, 0]], np.zeros(1), 5)

    predictor = method(method.Options())
    for time_s in np.arange(0, 60, 0.25):
        volume = build_true_volume(time_s)
        observed = replace(make_estimate(time_s, volume.centroid_mm), geometry=plane)
        predictor.observe(replace(observed, volume=lambda volume=volume: volume))
        if time_s > 55:
            time_ns, expected = (
                round((time_s + horizon_s) * 1e9),
                build_true_volume(time_s + horizon_s),
            )
            assert predictor.at(time_ns).position_mm == pytest.approx(
                expected.centroid_mm, abs=limit_mm
            )
            width_mm = np.ptp(predictor.predict_volume(time_ns).rings_mm[..., 1])
            assert width_mm == pytest.approx(np.ptp(expected.rings_mm[..., 1]), abs=2)


def test_paper_predictor_keeps_the_concavity_of_a_static_target(make_estimate):
    plane = SliceGeometry((1.0, 1.0), np.zeros(3), get_direction_vectors("IP"), 5)
    u_shape_px = 4 * np.array([[0, 0], [9, 0], [9, 9], [0, 9], [0, 7], [7, 7], [7, 2], [0, 2]])
    volume = extrude_contours(plane, [u_shape_px + 0.5], np.zeros(1), 5)
    predictor = PaperManifoldPredictor(PaperManifoldPredictor.Options())
    for time_s in range(5):
        observed = make_estimate(time_s, volume.centroid_mm)
        predictor.observe(replace(observed, geometry=plane, volume=lambda: volume))
    assert compute_dice_3d(predictor.predict_volume(0), volume, plane) > 0.95  # filled: 0.72
