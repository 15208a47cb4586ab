"""Tests of the fusion of crossing planes, on inputs whose 3D motion is known."""

from dataclasses import replace

import numpy as np
import pytest

import hil
from hil_controllers.estimation.crossing_band import CrossingBand
from hil_controllers.estimation.interface import SliceContour
from hil_controllers.estimation.plane_fusion import PlaneFusionEstimator

SHAPE, LEARNING_COUNT = (48, 40), 80
TIMES_S = np.arange(200) / 10
ANGLES = np.linspace(0, 2 * np.pi, 40, endpoint=False)


def make_plane(view, swivel_deg=0):
    down, right = hil.get_direction_vectors(view)
    angle = np.radians(swivel_deg)
    right = np.cos(angle) * right + np.sin(angle) * np.cross(right, down)
    return hil.SliceGeometry.from_centre(np.zeros(3), np.array([down, right]), SHAPE, (2, 2), 6)


SAGITTAL, CORONAL = make_plane("IP"), make_plane("IL")


def make_frames(planes, render_image=lambda index, plane: np.ones(SHAPE)):
    return [
        hil.Frame(i, round(t * 1e9), render_image(i, planes[k]), planes[k], k)
        for i, t in enumerate(TIMES_S)
        for k in [i % len(planes)]
    ]


def fuse_exact_projections(planes, path_mm, confidences=None):
    """Fuse the results of an estimator that returns `path_mm`, projected onto each plane."""

    class ProjectingEstimator:
        def learn(self, frames, prescription):
            self.prescription = prescription

        def update(self, frame):
            seen_mm = frame.geometry.to_patient(frame.geometry.to_pixel(path_mm[frame.index]))
            confidence = 1 if confidences is None else confidences[frame.index]
            return hil.Estimate.from_position(frame, self.prescription, seen_mm, confidence)

    frames, estimator = make_frames(planes), PlaneFusionEstimator(ProjectingEstimator)
    prescription = hil.Prescription(frames[0], [planes[0].to_pixel(path_mm[0])])
    estimator.learn(frames[:LEARNING_COUNT], prescription)
    return [estimator.update(frame) for frame in frames]


def get_errors_mm(estimates, path_mm):
    return (np.array([estimate.position_mm for estimate in estimates]) - path_mm)[LEARNING_COUNT:]


@pytest.mark.parametrize("seed", range(5))
def test_fusion_recovers_a_path_from_planes_at_any_angle(seed):
    rng = np.random.default_rng(seed)
    planes = [make_plane("IP", rng.uniform(-20, 20)), make_plane("IL", rng.uniform(-20, 20))]
    planes += [make_plane("PL")] * (seed % 2)
    path_mm = rng.uniform(-4, 4, 3) * np.sin(1.5 * TIMES_S[:, None] + rng.uniform(0, 1, 3))
    assert np.abs(get_errors_mm(fuse_exact_projections(planes, path_mm), path_mm)).max() < 0.3


def test_unseen_axis_follows_from_its_learned_correlation():
    # A random walk cannot be extrapolated, so only the correlation can supply the unseen axis.
    walk_mm = np.cumsum(np.random.default_rng(0).normal(0, 1, len(TIMES_S)))
    path_mm = np.outer(walk_mm, [-0.5, 0.4, 1])
    errors_mm = get_errors_mm(fuse_exact_projections([SAGITTAL, CORONAL], path_mm), path_mm)
    assert errors_mm[:, 0].std() < 0.35 * np.diff(path_mm[:, 0]).std()


def test_confidence_ends_when_the_crossing_plane_stays_lost():
    confidences = np.ones(len(TIMES_S))
    confidences[101:141:2] = 0
    path_mm = np.outer(np.sin(TIMES_S), [1, 2, 5])
    estimates = fuse_exact_projections([SAGITTAL, CORONAL], path_mm, confidences)
    assert [e.confidence for e in estimates[100:144:2]] == [1, 1, *[0] * 19, 1]


def test_target_outside_another_plane_is_refused():
    distant = replace(CORONAL, origin_mm=CORONAL.origin_mm + np.array([0, 0, 200]))
    with pytest.raises(hil.InputError, match="slice 1 outside its image"):
        fuse_exact_projections([SAGITTAL, distant], np.zeros((len(TIMES_S), 3)))


def get_pixel_positions_mm(plane):
    return plane.to_patient(np.stack(np.indices(SHAPE), axis=-1))


def darken_crossing(image, plane, other):
    heights_mm = other.compute_height_mm(get_pixel_positions_mm(plane))
    return image * (1 - 0.5 * np.exp(-((heights_mm / 3) ** 2)))


@pytest.mark.parametrize("swivel_deg", [0, 25])
def test_band_is_removed_wherever_the_other_plane_moves(swivel_deg):
    other, tissue = make_plane("IL", swivel_deg), np.full(SHAPE, 7.0)
    band = CrossingBand(
        [hil.Frame(0, 0, darken_crossing(tissue, SAGITTAL, other), SAGITTAL)], other
    )
    moved = other.shift_by(4.7)
    restored = band.remove_from(darken_crossing(tissue, SAGITTAL, moved), SAGITTAL, moved)
    assert restored == pytest.approx(tissue, rel=0.05)


def test_image_without_a_band_is_unchanged():
    tissue = 5 + get_pixel_positions_mm(SAGITTAL)[..., 1] / 20
    band = CrossingBand([hil.Frame(0, 0, tissue, SAGITTAL)], CORONAL)
    assert band.remove_from(tissue, SAGITTAL, CORONAL) == pytest.approx(tissue, rel=1e-4)


def test_default_estimator_follows_an_ellipsoid_while_the_planes_move():
    rng = np.random.default_rng(1)
    radii_mm, blobs_mm = np.array([14, 9, 11]), rng.uniform(-35, 35, (150, 3))
    path_mm = np.outer(np.sin(1.5 * TIMES_S), [1, 2, 5])
    path_mm[LEARNING_COUNT:] += np.linspace(0, [6, -7, 0], len(TIMES_S) - LEARNING_COUNT)
    frames, planes = make_frames([SAGITTAL, CORONAL]), [SAGITTAL, CORONAL]
    for i, frame in enumerate(frames):
        if i >= LEARNING_COUNT:  # with an error of 0.5 mm, which the band must not pass on
            planes[i % 2] = frame.geometry.shift_by(path_mm[i] @ frame.geometry.normal + 0.5)
        plane = planes[i % 2]
        rest_mm = get_pixel_positions_mm(plane) - path_mm[i]
        near_mm = blobs_mm[np.abs(plane.compute_height_mm(blobs_mm + path_mm[i])) < 9]
        image = 1 + 0.3 * np.tanh(8 * (1 - np.linalg.norm(rest_mm / radii_mm, axis=-1)))
        image += 0.4 * np.exp(-((rest_mm[..., None, :] - near_mm) ** 2).sum(-1) / 16).sum(-1)
        image = darken_crossing(image, plane, planes[1 - i % 2]) + rng.normal(0, 0.02, SHAPE)
        frames[i] = replace(frame, image=image, geometry=plane)

    def outline_target(index):
        plane = frames[index].geometry
        circle = np.column_stack([np.cos(ANGLES), np.sin(ANGLES)]) @ plane.axes
        return plane.to_pixel(path_mm[index] + circle * radii_mm)

    estimator = hil.create_estimator(crossing_planes=True)
    drawn = [SAGITTAL.to_pixel(path_mm[0])], outline_target(0)
    others = [SliceContour(frames[1], outline_target(1))]
    estimator.learn(frames[:LEARNING_COUNT], hil.Prescription(frames[0], *drawn, others, True))
    estimates = [estimator.update(frame) for frame in frames]
    assert min(estimate.confidence for estimate in estimates) > 0.5
    assert np.sqrt((get_errors_mm(estimates, path_mm) ** 2).sum(axis=1).mean()) < 0.2
    volume = estimates[-1].volume()
    assert volume.centroid_mm == pytest.approx(path_mm[-1], abs=0.3)
    assert np.ptp(volume.rings_mm, axis=(0, 1)) == pytest.approx(2 * radii_mm, rel=0.08)


def test_new_frames_with_the_learning_indices_are_tracked():
    class BrightnessEstimator:
        def learn(self, frames, prescription):
            self.prescription = prescription

        def update(self, frame):
            position_mm = [0, 0, frame.image.mean()]
            return hil.Estimate.from_position(frame, self.prescription, position_mm, 1)

    frames = make_frames([SAGITTAL, CORONAL])[:LEARNING_COUNT]
    estimator = PlaneFusionEstimator(BrightnessEstimator)
    estimator.learn(frames, hil.Prescription(frames[0], [(20, 20)]))
    estimates = [estimator.update(replace(frame, image=5 * frame.image)) for frame in frames]
    assert estimates[-1].position_mm[2] == pytest.approx(5, abs=0.01)
