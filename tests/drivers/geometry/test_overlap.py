import numpy as np
import pytest
import shapely

from hil_drivers.geometry.overlap import compute_dice_2d, compute_dice_3d
from hil_drivers.geometry.slices import SliceGeometry, get_direction_vectors
from hil_drivers.geometry.volume import extrude_contours, rasterise_polygon

PLANE = SliceGeometry((2.0, 1.0), np.array([5.0, -3, 7]), get_direction_vectors("IP"))
SQUARE = np.array([[0.0, 0], [12, 0], [12, 12], [0, 12]])
U_SHAPE = np.array([[0.0, 0], [12, 0], [12, 12], [0, 12], [0, 10], [9, 10], [9, 2], [0, 2]])
BOW_TIE = np.array([[0.0, 0], [12, 12], [12, 0], [0, 12]])
TOUCHING_TRIANGLES = np.array([[0.0, 0], [6, 6], [0, 12], [12, 12], [6, 6], [12, 0]])


def compute_extruded_dice(a, b, offset_mm=0.0):
    first, second = (
        extrude_contours(PLANE, [contour], np.array([height_mm]), 4)
        for contour, height_mm in ((a, 0.0), (b, offset_mm))
    )
    return compute_dice_3d(first, second, PLANE)


def make_random_polygon(rng, is_simple):
    angles = rng.uniform(0, 2 * np.pi, 12)
    angles = np.sort(angles) if is_simple else angles
    directions = np.column_stack([np.sin(angles), np.cos(angles)])
    return rng.normal(0, 1, 2) + rng.uniform(2, 10, (12, 1)) * directions


@pytest.mark.parametrize("compute_dice", [compute_dice_2d, compute_extruded_dice])
@pytest.mark.parametrize("contour", [U_SHAPE, BOW_TIE, TOUCHING_TRIANGLES])
@pytest.mark.parametrize("axis_step", [1, -1])
def test_dice_excludes_concavities(compute_dice, contour, axis_step):
    contour = contour[:, ::axis_step]  # each covers half of the square
    assert compute_dice(contour, SQUARE) == pytest.approx(2 / 3)
    assert compute_dice(SQUARE, contour) == pytest.approx(2 / 3)
    assert compute_dice(contour, contour) == pytest.approx(1)


@pytest.mark.parametrize("compute_dice", [compute_dice_2d, compute_extruded_dice])
def test_dice_of_a_shape_inside_a_concavity_is_zero(compute_dice):
    assert compute_dice(U_SHAPE, SQUARE / 2 + (1, 3)) == 0


def test_dice_3d_scales_with_the_shared_height():
    assert compute_extruded_dice(U_SHAPE, SQUARE, offset_mm=1) == pytest.approx(0.75 * 2 / 3)


def test_dice_2d_of_collapsed_contours_is_zero():
    assert compute_dice_2d(0 * SQUARE, SQUARE) == compute_dice_2d(0 * SQUARE, 0 * SQUARE) == 0


@pytest.mark.parametrize("is_simple", [True, False])
def test_extruded_dice_matches_shapely_on_random_polygons(is_simple):
    rng = np.random.default_rng(0)
    pairs = [[make_random_polygon(rng, is_simple) for _ in range(2)] for _ in range(200)]
    errors = np.array([compute_extruded_dice(*pair) - compute_dice_2d(*pair) for pair in pairs])
    assert abs(errors).max() < 0.02
    assert abs(errors.mean()) < 0.001


@pytest.mark.parametrize("is_simple", [True, False])
def test_rasterised_polygon_matches_shapely_on_random_polygons(is_simple):
    rng, rows, cols = np.random.default_rng(1), np.arange(-12.0, 12), np.arange(-14.0, 14)
    for _ in range(50):
        contour = make_random_polygon(rng, is_simple)
        expected = shapely.contains_xy(shapely.Polygon(contour), rows[:, None], cols)
        assert (rasterise_polygon(contour, rows, cols) == expected).all()
