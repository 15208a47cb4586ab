"""Tests of `direct-pca` under artefacts, and of its confidence in each point."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from hil.tools.track import iter_estimates
from hil_controllers.estimation import dark_bands
from hil_controllers.estimation.dark_bands import find_dark_bands
from hil_controllers.estimation.direct_pca import DirectPcaEstimator
from hil_controllers.estimation.interface import Prescription
from hil_simulators.mr.scanner import apply_signal_loss

POINT_PX = np.array([30.0, 20.0])
LEARNING_COUNT = 50
WHOLE_IMAGE = np.s_[0:72, 0:56]


def track_points(phantom, images, points_px=(POINT_PX,)):
    """Return the (frame, point, 2) positions of `points_px` in `images`, and their confidences."""
    frames, estimator = (
        phantom.make_frames(images),
        DirectPcaEstimator(DirectPcaEstimator.Options()),
    )
    estimator.learn(frames[:LEARNING_COUNT], Prescription(frames[0], np.array(points_px)))
    estimates = [estimate for estimate, _ in iter_estimates(estimator, frames)]
    assert all(estimate.confidence == estimate.point_confidences[0] for estimate in estimates)
    return (
        np.array([estimate.points_px for estimate in estimates]),
        np.array([estimate.point_confidences for estimate in estimates]),
    )


def measure_errors_mm(phantom, images):
    """Return the error in mm of `POINT_PX` in each of `images`, and its confidence."""
    points_px, confidences = track_points(phantom, images)
    errors_px = points_px[:, 0] - POINT_PX - phantom.shifts_px
    return np.linalg.norm(errors_px, axis=1) * phantom.pixel_mm, confidences[:, 0]


def compute_band_gain(angle_deg=0, offset_px=2, width_px=3, depth=0.8, length_px=np.inf):
    """Return the transmission of a band near `POINT_PX`, at `angle_deg` to the rows."""
    rows, cols = np.indices((72, 56)) - POINT_PX[:, None, None]
    cos, sin = np.cos(np.radians(angle_deg)), np.sin(np.radians(angle_deg))
    coverage = np.clip(width_px / 2 + 0.5 - np.abs(rows * cos + cols * sin - offset_px), 0, 1)
    is_within_length = np.abs(cols * cos - rows * sin) < length_px / 2
    return (1 - depth * coverage * is_within_length).astype(np.float32)


def compute_distances_px(centres_px):
    """Return the (n, row, col) distances of all pixels from each of the (n, 2) `centres_px`."""
    return np.linalg.norm(np.indices((72, 56)) - centres_px[:, :, None, None], axis=1)


@pytest.mark.parametrize(
    "band",
    [
        {},
        {"depth": 1},
        {"width_px": 7, "offset_px": -3},
        {"angle_deg": 30},
        {"angle_deg": 90, "offset_px": 0},
        {"length_px": 26},
    ],
    ids=str,
)
def test_point_is_tracked_through_band_present_from_first_frame(make_sheet, band):
    phantom = make_sheet(duration_s=14)
    images = phantom.render_images() * compute_band_gain(**band)
    errors_mm, confidences = measure_errors_mm(phantom, images)
    assert errors_mm.max() < 1
    assert confidences.min() > 0.8


@pytest.mark.parametrize("banded", [np.s_[60:], np.s_[:60]], ids=["appears", "disappears"])
def test_point_is_tracked_after_band_changes(make_sheet, banded):
    phantom = make_sheet(duration_s=28)
    images = phantom.render_images()
    images[banded] *= compute_band_gain(width_px=5, depth=0.85)
    errors_mm, confidences = measure_errors_mm(phantom, images)
    assert errors_mm[confidences >= 0.5].max() < 1.5
    assert errors_mm[-20:].max() < 0.4
    assert confidences[-20:].min() > 0.8


def test_band_removal_restores_random_bands_and_leaves_clean_images(make_sheet):
    expected, rng = make_sheet(duration_s=8).render_images(), np.random.default_rng(0)
    assert find_dark_bands(expected.copy(), WHOLE_IMAGE) == []
    for _ in range(5):
        gain = compute_band_gain(rng.uniform(-50, 50), rng.uniform(-5, 5), rng.uniform(2, 6), 0.8)
        images = expected * gain
        assert find_dark_bands(images, WHOLE_IMAGE)
        assert np.median(np.abs(images / expected - 1)[:, gain < 0.5]) < 0.25


def test_point_on_stationary_disc_is_not_trusted(make_sheet):
    phantom = make_sheet(duration_s=12)
    images = phantom.render_images() * (compute_distances_px(POINT_PX[None]) > 4)
    errors_mm, confidences = measure_errors_mm(phantom, images)
    assert errors_mm.max() > 3
    assert confidences.max() == 0


@pytest.mark.parametrize("is_stationary", [False, True])
def test_erased_point_is_tracked_from_its_surroundings(make_sheet, is_stationary):
    phantom = make_sheet(duration_s=36)
    images = phantom.render_images()
    centres_px = POINT_PX + phantom.shifts_px[60:] * (not is_stationary)
    images[60:] *= compute_distances_px(centres_px) > 7
    errors_mm, confidences = measure_errors_mm(phantom, images)
    assert errors_mm.max() < 1
    assert confidences.min() > 0.5


def test_heated_point_is_trusted_while_lesion_grows(make_sheet):
    phantom = make_sheet(duration_s=24)
    images = phantom.render_images()
    for i in range(LEARNING_COUNT, len(images)):
        pixel_mm = 4 - 2.8 * (i - LEARNING_COUNT) / 70  # scales the FWHM from 7.5 to 25 mm
        images[i] = apply_signal_loss(images[i], POINT_PX + phantom.shifts_px[i], (pixel_mm,) * 2)
    errors_mm, confidences = measure_errors_mm(phantom, images)
    assert errors_mm.mean() < 0.4
    assert confidences.min() > 0.5


def test_only_point_in_air_is_not_trusted(make_sheet):
    phantom = make_sheet(duration_s=12)
    images = phantom.render_images()
    images[:, :, 38:] = np.random.default_rng(0).rayleigh(8, images[:, :, 38:].shape)
    confidences = track_points(phantom, images, [(30, 46), POINT_PX])[1]
    assert confidences[:, 0].max() == 0
    assert confidences[:, 1].min() > 0.8


def test_only_point_in_changed_anatomy_loses_confidence(make_sheet):
    phantom = make_sheet(duration_s=14)
    images = phantom.render_images()
    images[60:, 40:] = images[60:, 40:, ::-1]
    confidences = track_points(phantom, images, [(12, 28), (60, 28)])[1]
    assert confidences[:60].min() > 0.8
    assert confidences[60:, 0].min() > 0.5 > confidences[60:, 1].max()


@pytest.mark.parametrize("lesion_signal", [0, 160])
def test_centre_of_large_uniform_lesion_is_tracked(make_sheet, lesion_signal):
    phantom = make_sheet(duration_s=14)
    phantom.texture[compute_lesion_mask(phantom.texture.shape)] = lesion_signal
    phantom.texture = gaussian_filter(phantom.texture, 0.7)
    images = phantom.render_images()
    images += np.random.default_rng(0).normal(0, 8, images.shape).astype(np.float32)
    errors_mm, confidences = measure_errors_mm(phantom, np.abs(images))
    assert np.sqrt(np.mean(errors_mm**2)) < 0.3
    assert confidences.min() > 0.8


def compute_lesion_mask(texture_shape):
    """Return a disc of 56 mm diameter at `POINT_PX`, in a sheet's texture of `texture_shape`."""
    return np.linalg.norm(np.indices(texture_shape) - (POINT_PX + 40)[:, None, None], axis=0) < 14


@pytest.mark.parametrize("shape", [(72, 56), (71, 55)])
@pytest.mark.parametrize("axis", [0, 1])
def test_mirrored_cine_gives_mirrored_track(make_sheet, axis, shape):
    phantom = make_sheet(duration_s=14)
    images = phantom.render_images()[:, : shape[0], : shape[1]]
    images += np.random.default_rng(0).normal(0, 15, images.shape).astype(np.float32)
    images[60:64] = images[60:64, ::-1, ::-1]  # the fit to an unrelated image is the least stable

    def mirror_points(points_px):
        return np.where(np.arange(2) == axis, shape[axis] - 1 - points_px, points_px)

    expected_px, expected_confidences = track_points(phantom, images, [POINT_PX + 0.3])
    points_px, confidences = track_points(
        phantom, np.flip(images, axis + 1), [mirror_points(POINT_PX + 0.3)]
    )
    assert mirror_points(points_px) == pytest.approx(expected_px, abs=1e-6)
    assert confidences == pytest.approx(expected_confidences)


def test_bright_ridge_is_not_corrected_as_a_dark_band(monkeypatch):
    profile = 2 - ((np.arange(40) - 20) / 20) ** 2
    images = np.float32(np.broadcast_to(profile[:, None], (12, 40, 30)))
    line = dark_bands.BandLine(evidence=1, centre_px=20.5, slope=0, flank_px=2, start=0, stop=30)
    monkeypatch.setattr(dark_bands, "find_band_line", lambda *_: line)
    assert dark_bands.find_dark_bands(images.copy(), np.s_[0:40, 0:30]) == []
