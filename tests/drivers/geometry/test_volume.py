import numpy as np
import pytest

from hil_controllers.estimation.loft import ContourLoft, resample_contour
from hil_drivers.geometry.overlap import compute_dice_3d
from hil_drivers.geometry.slices import SliceGeometry, get_direction_vectors
from hil_drivers.geometry.volume import compute_area_and_centroid, extrude_contours

PLANE = SliceGeometry((2.0, 1.0), np.array([5.0, -3, 7]), get_direction_vectors("IP"))


def make_circle_px(radius_mm, centre_px=(20, 30)):
    angles = np.linspace(0.3, 0.3 + 2 * np.pi, 90, endpoint=False)
    circle_mm = radius_mm * np.column_stack([np.sin(angles), np.cos(angles)])
    return resample_contour(centre_px + circle_mm / PLANE.pixel_mm)


def make_sphere(heights_mm, radius_mm=15):
    contours_px = np.array([make_circle_px(np.sqrt(radius_mm**2 - h**2)) for h in heights_mm])
    return ContourLoft(PLANE, contours_px, np.array(heights_mm, float))(contours_px)


@pytest.mark.parametrize("heights_mm", [[0], [-11, -6.5, -2, 2.5, 7, 11.5], [-3, 9]])
def test_loft_of_sphere_sections_is_sphere(heights_mm):
    centre_mm, volume = PLANE.to_patient(np.array([20.0, 30])), make_sphere(heights_mm)
    assert np.linalg.norm(volume.rings_mm - centre_mm, axis=2) == pytest.approx(15, abs=0.1)
    assert volume.centroid_mm == pytest.approx(centre_mm, abs=0.02)


def test_loft_ends_before_empty_slice():
    contour_px = make_circle_px(15)[None]
    volume = ContourLoft(PLANE, contour_px, np.zeros(1), [-4.5, 9])(contour_px)
    assert PLANE.compute_height_mm(volume.rings_mm[[0, -1], 0]) == pytest.approx([-4.5, 9])


@pytest.mark.parametrize("seed", range(5))
def test_dice_of_shifted_spheres_matches_lens_volume(seed):
    offset_mm, volume = np.random.default_rng(seed).normal(0, 3, 3), make_sphere([0])
    fraction = np.linalg.norm(offset_mm) / 15
    expected = 1 - 3 * fraction / 4 + fraction**3 / 16
    assert compute_dice_3d(volume, volume.translate_by(offset_mm), PLANE) == pytest.approx(
        expected, abs=0.003
    )
    assert compute_dice_3d(volume, volume.translate_by(40 * PLANE.normal), PLANE) == 0


def test_slabs_span_slice_thickness():
    square = np.array([[0.0, 0], [4, 0], [4, 6], [0, 6]])
    volume = extrude_contours(PLANE, [square, square + np.array([0, 3])], np.array([0.0, 5]), 5)
    expected_mm = PLANE.to_patient(np.array([2, 4.5])) + 2.5 * PLANE.normal
    assert volume.centroid_mm == pytest.approx(expected_mm)
    assert volume.compute_section_px(PLANE) == pytest.approx(square)
    assert volume.translate_by(3 * PLANE.normal).compute_section_px(PLANE) is None


def test_resampling_ignores_start_point_and_winding():
    contour = np.array([[0.0, 0], [9, 1], [8, 7], [4, 3], [1, 8]])
    assert resample_contour(np.roll(contour, 2, axis=0)[::-1]) == pytest.approx(
        resample_contour(contour)
    )
    assert compute_area_and_centroid(resample_contour(contour))[0] == pytest.approx(40, rel=0.03)


def test_concave_volume_has_exact_centroid_and_section():
    u_shape_px = np.array([[0.0, 0], [10, 0], [10, 10], [0, 10], [0, 7], [8, 7], [8, 3], [0, 3]])
    centroid_px = np.array([(100 * 5 - 32 * 4) / 68, 5])  # a square less its notch
    volume = extrude_contours(PLANE, [u_shape_px], np.zeros(1), 4)
    assert volume.centroid_mm == pytest.approx(PLANE.to_patient(centroid_px))
    assert volume.compute_section_px(PLANE) == pytest.approx(u_shape_px)


@pytest.mark.parametrize("seed", range(6))
def test_section_of_sphere_by_any_plane_is_its_circle(seed):
    rng, centre_mm = np.random.default_rng(seed), PLANE.to_patient(np.array([20.0, 30]))
    axes = np.linalg.qr(rng.normal(size=(3, 2))).Q.T if seed else get_direction_vectors("IL")
    plane, height_mm = SliceGeometry((1.0, 1.0), centre_mm, axes), rng.uniform(-10, 10) * bool(seed)
    volume = make_sphere([0])
    area_mm2, centroid_px = compute_area_and_centroid(
        volume.compute_section_px(plane.shift_by(height_mm))
    )
    assert abs(area_mm2) == pytest.approx(np.pi * (15**2 - height_mm**2), rel=0.03)
    assert centroid_px == pytest.approx([0, 0], abs=0.1)
    assert volume.compute_section_px(plane.shift_by(16)) is None
