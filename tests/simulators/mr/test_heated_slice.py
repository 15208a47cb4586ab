"""The effect of heat and field drift on simulated images."""

from dataclasses import dataclass
from itertools import islice

import numpy as np
import pytest

from hil_drivers.devices.scanner import MockScanner
from hil_simulators.mr.heated_slice import ZeroTemperatureField
from hil_simulators.mr.scanner import PhantomScanner
from hil_simulators.mr.sequences import Epi
from hil_simulators.patient.breathing import IrregularBreathing
from hil_simulators.patient.deformation import TARGET_MM, VOLUME_SHAPE
from hil_simulators.patient.motion import PatientMotion

NOW_NS = 60 * 10**9


@dataclass
class GaussianHeat:
    peak_c: float
    sd_mm: float

    def compute_rise_c(self, rest_mm):
        return self.peak_c * np.exp(-((rest_mm - TARGET_MM) ** 2).sum(axis=1) / 2 / self.sd_mm**2)


@pytest.fixture(scope="module")
def sample_target():
    """Return a function that gives the target pixel's signal and its voxel's true rise."""
    voxels = np.full(VOLUME_SHAPE, 100, np.uint8)
    waveform = IrregularBreathing(IrregularBreathing.Options())
    motion = PatientMotion(waveform, [], 61, seed=0)
    target_mm = motion.compute_target_mm(np.array([60.0]))[0]
    plane = {"offset_mm": tuple(target_mm - TARGET_MM)}

    def sample_target(heat, **options):
        scanner = PhantomScanner(
            Epi(matrix=(49, 41), snr=1e6, plane=plane, **options), voxels, motion, 0, heat
        )
        return scanner.render_image(NOW_NS)[24, 20], scanner.compute_voxel_rise_c(target_mm, NOW_NS)

    return sample_target


def test_uniform_heat_lowers_phase_and_magnitude(sample_target):
    (cold, _), (warm, true_c) = (
        sample_target(ZeroTemperatureField()),
        sample_target(GaussianHeat(10.65, 1e4)),
    )
    assert true_c == pytest.approx(10.65)
    assert warm / cold == pytest.approx(np.exp(-1j - 0.0075 * 10.65), abs=0.03)


def test_voxel_underestimates_a_sharp_peak_and_dephases(sample_target):
    (cold, _), (warm, true_c) = (
        sample_target(ZeroTemperatureField()),
        sample_target(GaussianHeat(30, 1.5)),
    )
    assert true_c == pytest.approx(30 * 0.931**2 * 0.598, rel=0.02)  # a Gaussian over 2 × 2 × 6 mm
    assert 0.4 * 30 < -10.65 * np.angle(warm / cold) < 0.7 * 30
    assert abs(warm / cold) < 0.95 * np.exp(-0.0075 * true_c)  # darker than by T1 alone


def test_field_drift_appears_as_cooling(sample_target):
    drifting, steady = (
        sample_target(ZeroTemperatureField(), field_drift_ppm_per_min=d)[0] for d in (0.01, 0)
    )
    assert 10.65 * np.angle(drifting / steady) == pytest.approx(0.01 / 0.009, rel=0.03)


@pytest.mark.parametrize(("slices", "heated"), [(1, False), (3, False), (1, True)])
def test_prerendered_images_show_the_heat_at_acquisition(slices, heated):
    voxels = np.tile(np.arange(VOLUME_SHAPE[2], dtype=np.uint8), (*VOLUME_SHAPE[:2], 1))
    motion = PatientMotion(IrregularBreathing(IrregularBreathing.Options()), [], 5, seed=0)

    def render_images(prerender):
        heat, options = GaussianHeat(0, 5), Epi(matrix=(48, 40), slices=slices)
        model = PhantomScanner(options, voxels, motion, 0, heat if heated else None)
        scanner = MockScanner(model, 10**8, 10**8)
        schedule = islice(scanner.iter_acquisitions(), 40)  # more than one batch
        for acquisition in model.prerender_frames(schedule) if prerender else schedule:
            heat.peak_c += 1
            yield scanner.read_frame(acquisition).image

    assert np.array_equal(list(render_images(prerender=True)), list(render_images(prerender=False)))
