import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from hil_drivers.geometry.slices import VIEW_DIRECTIONS, SliceGeometry, get_direction_vectors


@pytest.mark.parametrize(
    ("view", "expected_mm"),
    [("coronal", (25, 20, 24)), ("sagittal", (10, 35, 24)), ("axial", (25, 26, 30))],
)
def test_to_patient_matches_standard_views(view, expected_mm):
    geometry = SliceGeometry(
        (2, 3), np.array([10.0, 20, 30]), get_direction_vectors(VIEW_DIRECTIONS[view])
    )
    assert geometry.to_patient(np.array([3, 5])) == pytest.approx(expected_mm)


def test_to_pixel_inverts_to_patient_and_ignores_depth():
    rng = np.random.default_rng(0)
    for axes in Rotation.random(20, rng).as_matrix():
        geometry = SliceGeometry.from_centre(rng.normal(0, 50, 3), axes[:2], (40, 25), (1.5, 2.5))
        points_px = rng.uniform(0, 25, (5, 2))
        off_plane_mm = geometry.to_patient(points_px) + 7 * geometry.normal
        assert geometry.to_pixel(off_plane_mm) == pytest.approx(points_px)
