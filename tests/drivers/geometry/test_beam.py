"""Expected signs derived from DICOM PS3.3 C.8.8.14.8 and its account of IEC 61217.

An increasing angle rotates the gantry clockwise as seen from the isocentre, the collimator
counter-clockwise as seen from the source, and the couch counter-clockwise as seen from above.
"""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from hil_drivers.core.errors import InputError
from hil_drivers.geometry.beam import BeamsEyeView
from hil_drivers.geometry.slices import get_direction_vectors


@pytest.mark.parametrize(
    ("gantry", "collimator", "couch", "letters"),
    [
        (0, 0, 0, "LSA"),
        (90, 0, 0, "PSL"),  # the source swings to the left, so X points at the floor
        (180, 0, 0, "RSP"),
        (-90, 0, 0, "ASR"),
        (0, 90, 0, "SRA"),  # X turns to where Y was
        (0, 0, 90, "ILA"),  # the feet swing to the room's X
        (90, 90, 0, "SAL"),
        (90, 0, 90, "PLI"),  # the beam enters at the feet
        (90, 0, 270, "PRS"),  # and here at the top of the head
        (0, 90, 90, "LSA"),  # the collimator follows the couch
        (90, 90, 90, "LAI"),
    ],
)
def test_view_axes_follow_machine_angles(gantry, collimator, couch, letters):
    assert BeamsEyeView(gantry, collimator, couch).axes == pytest.approx(
        get_direction_vectors(letters)
    )


@pytest.mark.parametrize(
    ("position", "up", "at_gantry", "source_at_90"),
    [
        ("HFS", "A", "S", "L"),
        ("HFP", "P", "S", "R"),
        ("FFS", "A", "I", "R"),
        ("FFP", "P", "I", "L"),
        ("HFDL", "R", "S", "A"),
        ("HFDR", "L", "S", "P"),
        ("FFDL", "R", "I", "P"),
        ("FFDR", "L", "I", "A"),
    ],
)
def test_view_axes_follow_patient_position(position, up, at_gantry, source_at_90):
    above, beside = BeamsEyeView(np.array([0, 90]), 0, 0, patient_position=position).axes
    assert above == pytest.approx(get_direction_vectors(source_at_90 + at_gantry + up))
    assert beside[2] == pytest.approx(get_direction_vectors(source_at_90)[0])
    assert np.linalg.det(above) == pytest.approx(1)


def test_mlcy_travels_along_y_with_its_boundaries_on_x():
    view = BeamsEyeView(0, 0, 0, "y")
    assert view.axes == pytest.approx(get_direction_vectors("SLA"))
    assert view.project_points(np.array([3, 0, 7])) == pytest.approx([7, 3])


def test_projection_magnifies_points_nearer_source():
    points_mm = np.array([[8, -200, 4], [10, 250, 5], [0, 50, 0]])
    assert BeamsEyeView(0, 0, 0).project_points(points_mm) == pytest.approx(
        np.array([[10, 5], [8, 4], [0, 0]])
    )
    assert BeamsEyeView(90, 0, 0, source_mm=1500).project_points(
        np.array([500, 2, 4])
    ) == pytest.approx([3, 6])


def test_oblique_views_agree_with_composed_rotations():
    random = np.random.default_rng(0)
    gantry, collimator, couch = random.uniform(-360, 360, (3, 50))
    points_mm = random.uniform(-100, 100, (50, 3))
    rotations = Rotation.from_euler("ZYZ", np.c_[-couch, gantry, collimator], degrees=True)
    axes = rotations.inv().as_matrix() @ get_direction_vectors("LSA")
    view_mm = np.einsum("nij,nj->ni", axes, points_mm)
    view = BeamsEyeView(gantry, collimator, couch)
    assert view.axes == pytest.approx(axes)
    assert view.project_points(points_mm) == pytest.approx(
        view_mm[:, :2] / (1 - view_mm[:, 2:] / 1000)
    )


def test_projection_broadcasts_point_over_views():
    view_mm = BeamsEyeView(0, np.array([0, 90]), 0).project_points(np.array([0, 0, 10]))
    assert view_mm == pytest.approx(np.array([[0, 10], [10, 0]]))


@pytest.mark.parametrize("option", [{"patient_position": "SITTING"}, {"leaves_along": "X"}])
def test_view_rejects_unknown_position_or_leaf_axis(option):
    with pytest.raises(InputError, match="; use "):
        BeamsEyeView(0, 0, 0, **option)
