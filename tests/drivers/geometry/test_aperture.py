import numpy as np
import pytest

from hil_drivers.geometry.aperture import Aperture


def make_ring(radius, points=360):
    angles = np.linspace(0, 2 * np.pi, points, endpoint=False)
    return radius * np.column_stack([np.cos(angles), np.sin(angles)])


def test_aperture_is_clipped_to_jaws():
    leaves = np.array([[-30.0, -8, 3, -2], [30, 20, 1, 6]])  # the third pair is crossed
    jaws = np.array([[-5.0, 10], [-4, 7]])
    aperture = Aperture.from_leaves(np.array([-10.0, -5, 0, 5, 10]), leaves, jaws)
    assert aperture.area_mm2 == 15 * 4 + 8 * 2
    assert aperture.bounds_mm.tolist() == jaws.tolist()
    assert aperture.translate_by(np.array([1, -2])).bounds_mm.tolist() == [[-4, 11], [-6, 5]]


def test_closed_aperture_has_zero_bounds():
    aperture = Aperture(np.array([1.0, 2]), np.array([[4.0], [3]]))
    assert (aperture.area_mm2, aperture.bounds_mm.any()) == (0, False)


@pytest.mark.parametrize("margin", [0, 0.3, 5])
@pytest.mark.parametrize("angle", [0, 0.4, np.pi / 4])
def test_margin_area_matches_steiner_formula(margin, angle):
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    corners = np.array([[0, 0], [30, 0], [30, 12.1], [0, 12.1]]) @ rotation
    aperture = Aperture.from_outline(corners[None], margin)
    area = 30 * 12.1 + 2 * 42.1 * margin + np.pi * margin**2
    assert aperture.area_mm2 == pytest.approx(area, rel=1e-3)
    bounds = np.column_stack([corners.min(axis=0) - margin, corners.max(axis=0) + margin])
    assert aperture.bounds_mm == pytest.approx(bounds, abs=0.3)


def test_triangle_spans_match_its_edges():
    aperture = Aperture.from_outline(np.array([[[0, 0], [20, 0], [0, 10]]]), 0)
    centres = (aperture.edges_mm[1:] + aperture.edges_mm[:-1]) / 2
    assert aperture.spans_mm == pytest.approx(np.array([0 * centres, 20 - 2 * centres]))


def test_outline_includes_surface_between_rings():
    rings = np.array([make_ring(5) + centre for centre in ([0, 0], [30, 40])])
    assert Aperture.from_outline(rings, 0).area_mm2 == pytest.approx(25 * np.pi + 10 * 50, rel=1e-3)


def test_point_outline_is_disc_of_margin_radius():
    point = np.array([[[3.0, -7]]])
    assert Aperture.from_outline(point, 10).area_mm2 == pytest.approx(100 * np.pi, rel=1e-3)
    assert Aperture.from_outline(point, 0).area_mm2 == 0


@pytest.mark.parametrize(
    ("points", "margin"),
    [(make_ring(5), 1), (make_ring(np.nan)[None], 1), (make_ring(5)[None], -1)],
)
def test_outline_rejects_invalid_points_or_margin(points, margin):
    with pytest.raises(ValueError, match="points_mm must"):
        Aperture.from_outline(points, margin)
