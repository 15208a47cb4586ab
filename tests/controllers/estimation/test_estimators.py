"""Tests of the image estimators, on a texture with known motion."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.ndimage import map_coordinates

from hil.tools.track import iter_estimates
from hil_controllers.estimation.images import build_pyramid
from hil_controllers.estimation.interface import Prescription
from hil_controllers.estimation.motion_modes import (
    compute_principal_modes,
    count_physiological_modes,
    find_mid_breath_index,
    label_modes,
)
from hil_controllers.estimation.optical_flow import compute_optical_flow
from hil_controllers.estimation.preprocessing import CanonicalOrientation
from hil_drivers.core.errors import InputError
from hil_drivers.geometry.slices import SliceGeometry, get_direction_vectors
from hil_scenarios.config.components import IMAGE_ESTIMATORS
from hil_simulators.mr.scanner import apply_signal_loss

POINT_PX = np.array([30.0, 20.0])


def run_estimator(phantom, images=None, reference_index=0, **options):
    """Learn on the first 10 s of `phantom`, and return the estimates of all its frames."""
    frames, estimator = (
        phantom.make_frames(images),
        IMAGE_ESTIMATORS.resolve_section(options).build_component(),
    )
    point_px = POINT_PX * phantom.zoom + phantom.shifts_px[reference_index]
    estimator.learn(
        frames[: np.sum(phantom.times_s < 10)],
        Prescription(frames[reference_index], point_px[None]),
    )
    return [estimate for estimate, _ in iter_estimates(estimator, frames)]


def compute_errors_mm(phantom, estimates):
    """Return the distance in mm of each of `estimates` from the true point in `phantom`."""
    points_px = np.array([estimate.points_px[0] for estimate in estimates])
    return (
        np.linalg.norm(points_px - POINT_PX * phantom.zoom - phantom.shifts_px, axis=1)
        * phantom.pixel_mm
    )


def test_optical_flow_points_from_reference_to_frame(make_sheet):
    images = make_sheet().render_images() / 200
    flow = compute_optical_flow(build_pyramid(images[0], 4), build_pyramid(images[5], 4), alpha=0.4)
    assert np.median(flow, axis=(1, 2)) == pytest.approx([2.5, -0.8], abs=0.05)


def test_modes_reconstruct_low_rank_flows_without_mean_subtraction():
    rng = np.random.default_rng(0)
    flows = np.tensordot(rng.normal(3, 1, (30, 2)), rng.normal(size=(2, 2, 6, 5)), 1)
    modes = compute_principal_modes(flows.astype(np.float32), 2)
    assert np.tensordot(modes.coefficients, modes.basis, 1) == pytest.approx(flows, abs=1e-3)


def test_mid_breath_index_is_mid_range_when_most_frames_are_at_exhale():
    depths = [0, 0, 0, 0, 0, 0.1, 0.2, 0.5, 0.9, 1, 1]
    assert find_mid_breath_index([np.full((4, 3), depth) for depth in depths]) == 7


@pytest.mark.parametrize("rate_hz", [10, 6])
def test_modes_are_labelled_and_counted_by_spectrum(rate_hz):
    times_s = np.arange(10 * rate_hz) / rate_hz
    breathing, cardiac = np.sin(2 * np.pi * 0.3 * times_s), np.sin(2 * np.pi * 1.1 * times_s)
    noise = np.random.default_rng(0).standard_normal(len(times_s))
    coefficients = np.column_stack([breathing, breathing**2, cardiac, noise, breathing])
    assert label_modes(coefficients, times_s)[:4] == ["breathing", "breathing", "cardiac", "noise"]
    assert count_physiological_modes(coefficients, times_s) == 3


@pytest.mark.parametrize(
    "options",
    [{"kind": kind} for kind in IMAGE_ESTIMATORS.classes]
    + [{"kind": "direct-pca-paper", "levels": 1, "converge": True, "modes": 2}],
    ids=str,
)
def test_estimator_recovers_known_motion_at_any_intensity_scale(make_sheet, options):
    phantom = make_sheet(duration_s=14)
    images = phantom.render_images()
    estimates, scaled = (
        run_estimator(phantom, images * gain, reference_index=3, **options) for gain in (1, 1e-4)
    )
    assert compute_errors_mm(phantom, estimates).max() < 0.3
    assert compute_errors_mm(phantom, scaled) == pytest.approx(
        compute_errors_mm(phantom, estimates), abs=0.01
    )
    expected_px = phantom.shifts_px[55] - phantom.shifts_px[3]
    assert estimates[55].field()[:, 30, 20] == pytest.approx(expected_px, abs=0.25)
    assert estimates[55].position_mm == pytest.approx([0, 2 * 20.8, -2 * 27.5], abs=0.3)


@pytest.mark.parametrize("kind", IMAGE_ESTIMATORS.classes)
def test_estimator_gives_low_confidence_to_blank_and_noise_frames_and_recovers(make_sheet, kind):
    phantom = make_sheet(duration_s=14)
    images = phantom.render_images()
    images[60], images[62] = 0, np.random.default_rng(0).rayleigh(80, images.shape[1:])
    estimates = run_estimator(phantom, images, kind=kind)
    assert [estimate.confidence < 0.5 for estimate in estimates[59:63]] == [
        False,
        True,
        False,
        True,
    ]
    assert compute_errors_mm(phantom, estimates)[-1] < 0.3


@pytest.mark.parametrize(("rate_hz", "zoom"), [(2, 1), (20, 1), (5, 4)])
def test_direct_pca_defaults_handle_frame_rate_image_size_and_flicker(make_sheet, rate_hz, zoom):
    phantom = make_sheet(duration_s=14, rate_hz=rate_hz, zoom=zoom)
    flicker = np.random.default_rng(0).uniform(1, 1.5, (len(phantom.times_s), 1, 1))
    estimates = run_estimator(phantom, phantom.render_images() * flicker)
    assert compute_errors_mm(phantom, estimates).max() < 0.15
    field = estimates[-3].field()[:, 30 * zoom, 20 * zoom]
    assert field == pytest.approx(phantom.shifts_px[-3], abs=0.15 * zoom)


@pytest.mark.parametrize("scale", [1e-60, 1e25])
def test_direct_pca_is_invariant_to_extreme_intensities(make_sheet, scale):
    phantom = make_sheet(duration_s=12)
    images = phantom.render_images().astype(float)
    expected, extreme = (
        compute_errors_mm(phantom, run_estimator(phantom, images * gain)) for gain in (1, scale)
    )
    assert extreme == pytest.approx(expected, abs=0.01)


def test_signal_loss_biases_horn_schunck_but_not_direct_pca(make_sheet):
    phantom = make_sheet(duration_s=16)
    images = phantom.render_images()
    for i in range(50, len(images)):
        images[i] = apply_signal_loss(images[i], POINT_PX + phantom.shifts_px[i], (2, 2))
    estimates = run_estimator(phantom, images)
    assert compute_errors_mm(phantom, estimates).max() < 0.3
    assert min(estimate.confidence for estimate in estimates) > 0.5
    assert (
        compute_errors_mm(phantom, run_estimator(phantom, images, kind="horn-schunck"))[50:].mean()
        > 1
    )


def test_direct_pca_tracks_bulk_shift(make_sheet):
    phantom = make_sheet()
    phantom.shifts_px[70:] += (-4, 8)
    estimates = run_estimator(phantom)
    assert compute_errors_mm(phantom, estimates).max() < 0.4
    assert estimates[-1].confidence > 0.8


def test_direct_pca_relearns_persistent_motion_change(make_sheet):
    """After 12 s the texture also shears on inhalation, about the row of the point."""
    phantom = make_sheet(duration_s=44)
    images, (rows, cols) = phantom.render_images(), np.indices((72, 56))
    for i in range(60, len(images)):
        row_shift = phantom.shifts_px[i, 0]
        shear = 0.1 * max(row_shift, 0) * (rows - 30 - row_shift)
        images[i] = map_coordinates(images[i], [rows, cols + shear], mode="mirror")
    relearned, not_relearned = (
        run_estimator(phantom, images, relearn=relearn) for relearn in (True, False)
    )
    assert min(estimate.confidence for estimate in not_relearned[-40:]) < 0.5
    assert min(estimate.confidence for estimate in relearned[-40:]) > 0.7
    assert compute_errors_mm(phantom, relearned)[-40:].mean() < 0.3
    row_shift, col_shift = phantom.shifts_px[205]
    expected_px = row_shift, col_shift - 0.1 * row_shift * 10
    assert relearned[205].field()[:, 40, 20] == pytest.approx(expected_px, abs=0.5)


def test_direct_pca_does_not_relearn_different_anatomy(make_sheet):
    phantom = make_sheet(duration_s=44)
    images = phantom.render_images()
    images[60:] = images[60:, ::-1]
    assert max(estimate.confidence for estimate in run_estimator(phantom, images)[60:]) < 0.5


def test_learn_reports_index_of_blank_frame(make_sheet):
    phantom = make_sheet(duration_s=12)
    images = phantom.render_images()
    images[7] = 0
    with pytest.raises(InputError, match="frame 7 is blank"):
        run_estimator(phantom, images)


def test_canonical_orientation_is_unique_at_45_degrees():
    image, axes = (
        np.arange(6, dtype=np.float32).reshape(2, 3),
        np.array([[1, 0, -1], [1, 0, 1]]) / np.sqrt(2),
    )
    first, second = (
        CanonicalOrientation(
            SliceGeometry((2, 2), np.zeros(3), image_axes), pixels
        ).to_canonical_image(pixels)
        for pixels, image_axes in ((image, axes), (image.T.copy(), axes[::-1]))
    )
    assert first.tolist() == second.tolist()


@pytest.mark.parametrize("orientation", ["SP", "IA", "PI", "AS", "PS"])
def test_direct_pca_is_invariant_to_pixel_storage_order(make_sheet, orientation):
    def reorient_image(image):  # the last two axes of `image` have the orientation IP
        image = image[..., :: 1 if "I" in orientation else -1, :: 1 if "P" in orientation else -1]
        return image if orientation[0] in "IS" else image.swapaxes(-1, -2)

    def estimate_position_and_field(frames, point_px):
        estimator = IMAGE_ESTIMATORS.resolve_section({}).build_component()
        estimator.learn(frames[:50], Prescription(frames[0], point_px[None]))
        estimate = estimator.update(frames[-4])
        return estimate.position_mm, np.tensordot(estimate.geometry.steps_mm.T, estimate.field(), 1)

    original_frames = make_sheet(duration_s=12).make_frames()
    plane, corner_px = (
        original_frames[0].geometry,
        reorient_image(np.indices(original_frames[0].image.shape))[:, 0, 0],
    )
    reoriented_plane = replace(
        plane, origin_mm=plane.to_patient(corner_px), axes=get_direction_vectors(orientation)
    )
    reoriented_frames = [
        replace(frame, image=reorient_image(frame.image), geometry=reoriented_plane)
        for frame in original_frames
    ]
    expected_mm, expected_field_mm = estimate_position_and_field(original_frames, POINT_PX)
    actual_mm, actual_field_mm = estimate_position_and_field(
        reoriented_frames, reoriented_plane.to_pixel(plane.to_patient(POINT_PX))
    )
    assert actual_mm == pytest.approx(expected_mm, abs=1e-9)
    assert actual_field_mm == pytest.approx(reorient_image(expected_field_mm), abs=1e-5)
