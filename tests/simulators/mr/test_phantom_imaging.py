"""Tests of the abdomen's deformation and of its simulated MR images."""

import numpy as np
import pytest
from scipy.ndimage import map_coordinates

from hil_drivers.core.clock import SECOND
from hil_scenarios.config.components import BREATHING, EVENTS
from hil_simulators.mr.scanner import PhantomScanner
from hil_simulators.mr.sequences import Bssfp, Epi
from hil_simulators.patient import deformation
from hil_simulators.patient.anatomy import Anatomy
from hil_simulators.patient.deformation import TARGET_MM, PoseIndex, map_to_pose, map_to_rest
from hil_simulators.patient.motion import PatientMotion

TARGET = np.array([TARGET_MM])


@pytest.fixture(scope="module")
def voxels():
    return Anatomy().render_voxels(Epi.TISSUES)


def make_pose(breath=(0, 0, 0), pulse=0):
    pose = np.zeros(deformation.POSE_SIZE)
    pose[:3], pose[PoseIndex.PULSE] = breath, pulse
    return pose


def make_scanner(voxels, breathing=None, events=(), **options):
    event_options = [EVENTS.resolve_section(event).options for event in events]
    motion = PatientMotion(
        BREATHING.resolve_section(breathing or {}).build_component(), event_options, 20, seed=0
    )
    return PhantomScanner(Epi(**options), voxels, motion, seed=0), motion


def test_deformation_maps_are_inverses_and_follow_the_target():
    rng = np.random.default_rng(0)
    rest_mm = np.vstack([TARGET, rng.uniform((-100, -40, -120), (60, 40, 60), (200, 3))])
    for pose in rng.uniform(-1, 1, (20, 9)) * (4, 5, 18, 9, 9, 9, 3, 1, 1):
        moved_mm = map_to_pose(rest_mm, pose)
        assert moved_mm[0] == pytest.approx(
            deformation.compute_target_positions(pose[None])[0], abs=1e-4
        )
        assert map_to_rest(moved_mm, pose) == pytest.approx(rest_mm, abs=1e-4)


def test_organs_stretch_and_slide_along_stationary_wall():
    rest_mm = np.array([[-65, 25, 45], [-62, -2, -92], [-133, -10, 0], [-137, -10, 0]], float)
    dome, kidney, inside, wall = (map_to_pose(rest_mm, make_pose((2, -3, -10))) - rest_mm)[:, 2]
    assert dome < -10 < kidney < -4
    assert inside < -8
    assert wall == 0


def test_aorta_dilates_with_pulse():
    sides_mm = np.array([[-4.0, 12, -50], [16, 12, -50]])
    assert np.ptp(map_to_pose(sides_mm, make_pose(pulse=1))[:, 0]) == pytest.approx(21.3, abs=0.1)


def test_sum_planes_matches_trilinear_interpolation(voxels):
    pose = make_pose((2, -3, -9), 0.5)
    origin, steps = np.array([-100, 40, 50.0]), np.array([[0.9, 0.1, 0], [0, -0.3, -0.9]])
    float32_arguments = (np.array(part, np.float32) for part in ([pose], [origin], steps))
    plane = deformation.sum_planes(voxels, *float32_arguments, 70, 130)
    rest_mm = map_to_rest(origin + np.indices((70, 130)).reshape(2, -1).T @ steps, pose)
    expected = map_coordinates(voxels, (rest_mm - deformation.VOLUME_ORIGIN_MM).T, float, order=1)
    assert plane.ravel() == pytest.approx(expected, abs=0.05)


def test_epi_defaults_match_direct_pca_paper(voxels):
    options = Epi()
    assert (options.matrix, options.pixel_mm, options.thickness_mm) == ((128, 84), 2, 6)
    assert (options.frame_rate_hz, options.effective_acquisition_ms) == (10, 100)
    model, _ = make_scanner(np.full_like(voxels, 100))
    assert model._fine_shape == (168, 256)
    assert len(model._origins_mm[0]) == 3
    images = np.array([model.render_image(SECOND) for _ in range(20)])
    noise = np.diff(images, axis=0) / np.sqrt(2)
    signal = np.abs(images.mean(axis=0))
    assert signal[62:66, 40:44].mean() == pytest.approx(1, rel=0.03)
    assert (noise.real.std(), noise.imag.std()) == pytest.approx((1 / 12, 1 / 12), rel=0.02)
    assert signal.max() > 1.5 * signal.min()  # coil shading


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"plane": {"orientation": "sagittal"}, "matrix": (97, 65), "pixel_mm": 2.5},
        {"plane": {"orientation": "axial", "offset_mm": (20, -10, 0)}},
        {"plane": {"tilt_deg": 25, "swivel_deg": -30, "spin_deg": 40}},
    ],
)
def test_scanner_images_bead_at_true_position(voxels, options):
    centre = np.subtract(TARGET_MM, deformation.VOLUME_ORIGIN_MM)
    bead = np.zeros_like(voxels)
    box = tuple(slice(int(c) - 20, int(c) + 21) for c in centre)
    offsets = np.indices((41, 41, 41)) - 20
    bead[box] = 250 * np.exp(-(offsets**2).sum(axis=0) / 32)
    model, motion = make_scanner(bead, snr=1e6, **options)
    for time_s in (1.0, 2.0, 3.0):
        weight = np.abs(model.render_image(round(time_s * SECOND))) ** 2
        measured_px = (np.indices(weight.shape) * weight).sum(axis=(1, 2)) / weight.sum()
        true_px = model.geometries[0].to_pixel(motion.compute_target_mm(np.array([time_s])))[0]
        assert measured_px == pytest.approx(true_px, abs=0.12)


def test_readout_artefact_appears_only_with_motion(voxels):
    def measure_artefact(breathing):
        slow, instant = (
            make_scanner(voxels, breathing, snr=1e6, readout_ms=ms)[0].render_image(SECOND)
            for ms in (46, 0)
        )
        return np.abs(slow - instant).max()

    assert measure_artefact({"kind": "sinusoid", "amplitude_mm": 20, "period_s": 1}) > 0.05
    assert measure_artefact({"kind": "sinusoid", "amplitude_mm": 0}) < 0.02  # the pulse remains


def test_bssfp_defaults_match_manifold_paper():
    options = Bssfp()
    motion = make_scanner(np.zeros(deformation.VOLUME_SHAPE, np.uint8))[1]
    model = PhantomScanner(options, Anatomy().render_voxels(options.TISSUES), motion, seed=0)
    assert (options.pixel_mm, options.frame_rate_hz, options.snr) == (2, 3, 6)
    assert options.effective_readout_ms == pytest.approx(1000 / 3)
    assert model.slice_order == [0, 2, 4, 6, 8, 1, 3, 5, 7, 9]
    heights_mm = [
        -plane.compute_height_mm(np.array(deformation.TARGET_MM)) for plane in model.geometries
    ]
    assert heights_mm == pytest.approx(4.5 * (np.arange(10) - 4.5))
    lesion = np.mean([np.abs(model.render_image(SECOND, 4))[62:66, 46:50] for _ in range(9)])
    assert lesion == pytest.approx(1.4, rel=0.05)
