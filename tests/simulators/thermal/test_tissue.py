"""The bioheat solver, thermal dose and heated tissue against closed forms."""

import inspect

import numpy as np
import pytest
from scipy.special import erf

from hil_drivers.devices.phased_array import PhasedArray
from hil_drivers.physics.thermal_dose import compute_cem43_per_s
from hil_simulators.thermal.acoustics import FocalSpot, build_focal_spot, compute_heating_w_m3
from hil_simulators.thermal.bioheat import BioheatSolver
from hil_simulators.thermal.discretisation import build_lattice_points, compute_midpoints
from hil_simulators.thermal.dose import ThermalDoseGrid
from hil_simulators.thermal.tissue import HeatedTissue

TARGET_MM, UNSTEERED = np.array([-65.0, 25, 0]), np.zeros(3)
DIFFUSIVITY, PERFUSION = 0.53 / 3.64, 0.0083
ARRAY = PhasedArray(PhasedArray.Options())


@pytest.fixture(scope="module")
def build_tissue():
    spot = build_focal_spot(ARRAY)
    return lambda spot=spot, **options: HeatedTissue(
        HeatedTissue.Options(**options), ARRAY, TARGET_MM, spot
    )


@pytest.fixture(scope="module")
def gaussian_spot():
    """Return a Gaussian spot with σ = 1.5 mm, whose centre 1 J warms by 1 °C."""
    return FocalSpot.from_heating(
        lambda points_mm: 3.64e6 * np.exp(-(points_mm**2).sum(axis=1) / 4.5), np.ones(3)
    )


@pytest.mark.parametrize("age_s", [0.1, 10, 300])
def test_gaussian_pulse_matches_diffusion_and_perfusion_solution(gaussian_spot, age_s):
    bioheat, focus_mm = (
        BioheatSolver(BioheatSolver.Options(), gaussian_spot),
        np.array([[3.3, -5, 12]]),
    )
    bioheat.add_pulses(np.ones(1), np.array([age_s / 4]), focus_mm, np.ones((1, 3)))
    bioheat.advance_time(age_s * 3 / 4)
    variance = 2.25 + 2 * DIFFUSIVITY * age_s
    peak_c = (2.25 / variance) ** 1.5 * np.exp(-PERFUSION * age_s)
    one_sigma_off = focus_mm + np.vstack([np.zeros(3), np.eye(3)]) * np.sqrt(variance)
    np.testing.assert_allclose(
        bioheat.evaluate_points(one_sigma_off) / peak_c, [1, *[0.6065] * 3], rtol=0.005
    )


def test_mean_rise_matches_gaussian_box_integral(build_tissue, gaussian_spot):
    heated, size_mm = build_tissue(gaussian_spot), np.array([2.0, 6, 3])
    heated.deposit_energy(0.001, TARGET_MM, UNSTEERED, 1000)
    reach = size_mm / 2 / 4.5**0.5
    mean_c = np.prod(erf(reach) / reach * np.pi**0.5 / 2)
    assert heated.compute_mean_rise_c(TARGET_MM, size_mm) == pytest.approx(mean_c, rel=0.005)


def test_focal_spot_preserves_peak_and_energy(build_tissue):
    heated = build_tissue()
    heated.deposit_energy(0.001, TARGET_MM, UNSTEERED, 1000)
    peak_w_m3 = compute_heating_w_m3(ARRAY, UNSTEERED, UNSTEERED[None])[0]
    assert heated.target_rise_c * 3.64e6 == pytest.approx(peak_w_m3, rel=0.03)
    box_mm = build_lattice_points([compute_midpoints(-40, 40, count) for count in (120, 10, 120)])
    absorbed_j = compute_heating_w_m3(ARRAY, UNSTEERED, box_mm).mean() * 0.08**3
    assert heated.absorbed_j == pytest.approx(absorbed_j, rel=0.02)
    assert 0.8 < absorbed_j / (np.exp(-0.014 * 22) - np.exp(-0.014 * 110)) < 1  # Beer's law


def test_solver_conserves_energy_without_perfusion(gaussian_spot):
    bioheat = BioheatSolver(
        BioheatSolver.Options(perfusion_kg_m3_s=0, absorbed_share=0.5), gaussian_spot
    )
    rng = np.random.default_rng(0)
    energies_j, ages_s = rng.random((2, 20))
    bioheat.add_pulses(energies_j, ages_s, rng.uniform(-30, 30, (20, 3)), np.full((20, 3), 1.1))
    bioheat.advance_time(600)
    expected_j = 0.5 * energies_j.sum() * 3.64e-3 * (2 * np.pi * 2.25 * 1.1**2) ** 1.5
    mean_c = bioheat.evaluate_lattice([compute_midpoints(-40, 40, 40)] * 3).mean()
    assert [bioheat.absorbed_j, mean_c * 3.64e-3 * 80**3] == pytest.approx(
        [expected_j] * 2, rel=0.002
    )


def test_heating_is_linear_and_symmetric(build_tissue, gaussian_spot):
    rng = np.random.default_rng(1)
    original, mirrored = build_tissue(gaussian_spot), build_tissue(gaussian_spot)
    for offset_mm in rng.uniform(-12, 12, (25, 3)):
        original.deposit_energy(0.013, TARGET_MM + offset_mm, UNSTEERED, 100)
        mirrored.deposit_energy(0.013, TARGET_MM - offset_mm[::-1], UNSTEERED, 300)
    probes_mm = rng.uniform(-12, 12, (200, 3))
    rise_c = original.compute_rise_c(TARGET_MM + probes_mm)
    assert rise_c.max() > 0.3
    np.testing.assert_allclose(
        mirrored.compute_rise_c(TARGET_MM - probes_mm[:, ::-1]), 3 * rise_c, atol=0.01
    )


def test_sampling_the_rise_does_not_change_the_state(build_tissue):
    sampled, unsampled = build_tissue(), build_tissue()
    unsampled.deposit_energy(0.7, TARGET_MM, UNSTEERED, 150)
    for _ in range(10):
        sampled.deposit_energy(0.07, TARGET_MM, UNSTEERED, 150)
        last_c = sampled.compute_rise_c(TARGET_MM[None])[0]
    assert last_c == pytest.approx(unsampled.target_rise_c, rel=1e-4)
    assert sampled.target_dose_cem43 == pytest.approx(unsampled.target_dose_cem43, rel=1e-3)


@pytest.mark.parametrize("offset_mm", [90, 1e9])
def test_focus_outside_the_box_counts_as_stray_energy(build_tissue, offset_mm):
    heated = build_tissue()
    heated.deposit_energy(0.2, TARGET_MM + offset_mm, UNSTEERED, 50)
    assert [heated.emitted_j, heated.stray_j] == pytest.approx([10, 10])
    assert heated.absorbed_j == heated.peak_rise_c == heated.measure_lesion(3).volume_mm3 == 0
    assert heated.compute_rise_c(TARGET_MM + np.array([[-41], [41]])).tolist() == [0, 0]


@pytest.mark.parametrize(("focus_mm", "power_w"), [(np.nan, 1), (0, -1), (0, np.inf)])
def test_deposit_rejects_negative_or_non_finite_values(build_tissue, focus_mm, power_w):
    with pytest.raises(ValueError, match="cannot deposit"):
        build_tissue().deposit_energy(0.01, TARGET_MM + focus_mm, UNSTEERED, power_w)


def test_stationary_peaks_differ_by_the_steering_efficiency(build_tissue):
    stationary, steered, offset_mm = build_tissue(), build_tissue(), np.array([0, 0, 6.0])
    for duration_s, power_w in np.random.default_rng(2).uniform(0, [0.5, 50], (20, 2)):
        stationary.deposit_energy(duration_s, TARGET_MM, UNSTEERED, power_w)
        steered.deposit_energy(duration_s, TARGET_MM, offset_mm, power_w)
    assert stationary.compute_stationary_peaks_c() == pytest.approx(
        [stationary.peak_rise_c] * 2, rel=0.001
    )
    scores = steered.peak_rise_c / np.array(steered.compute_stationary_peaks_c())
    assert scores == pytest.approx([1, ARRAY.compute_efficiency(offset_mm)], rel=0.005)


def test_scaled_spot_matches_exact_steered_spot(build_tissue):
    offset_mm = np.array([2.0, 8, 6])
    stretched, exact = build_tissue(), build_tissue(build_focal_spot(ARRAY, offset_mm))
    stretched.deposit_energy(3, TARGET_MM, offset_mm, 1)
    exact.deposit_energy(3, TARGET_MM, UNSTEERED, 1)
    assert stretched.peak_rise_c == pytest.approx(exact.peak_rise_c, rel=0.02)


def test_lesion_volume_converges_with_refinement(build_tissue):
    volumes_mm3 = []
    for refinement in 1, 2:
        heated = build_tissue(refinement=refinement, fine_reach_mm=5)
        heated.deposit_energy(4, TARGET_MM + 0.2, UNSTEERED, 65)
        heated.advance_to(7)
        volumes_mm3.append(heated.measure_lesion(3).volume_mm3)
    assert 5 < volumes_mm3[0] == pytest.approx(volumes_mm3[1], rel=0.05)


def test_section_peaks_at_the_focus(build_tissue):
    heated = build_tissue()
    heated.deposit_energy(0.5, TARGET_MM + np.array([4, 0, -6]), UNSTEERED, 200)
    section = heated.sample_section(normal_axis=1)
    for values in section.rise_c, section.dose_cem43:
        hottest = np.unravel_index(values.argmax(), values.shape)
        assert section.offsets_mm[list(hottest)] == pytest.approx([4, -6])


def test_cem43_matches_known_values():
    minutes = compute_cem43_per_s(np.array([56.0, 43, 41])) * [1, 60, 60]
    assert minutes == pytest.approx([136.53, 1, 1 / 16], rel=1e-4)


def test_lesion_is_measured_with_subgrid_accuracy():
    axes_mm = [np.arange(-8.0, 9)] * 3
    squared_mm2 = (
        ((build_lattice_points(axes_mm) - [1.5, 0, 0]) ** 2).sum(axis=1).reshape(17, 17, 17)
    )
    dose = ThermalDoseGrid(axes_mm, 37)
    dose.accumulate_dose(
        (16 + 9 - squared_mm2).astype(np.float32), 240 * 60 / 2**10
    )  # 53 °C at 3 mm
    sphere_mm3, lens_mm3 = 36 * np.pi, np.pi * (12 + 1.5) * (6 - 1.5) ** 2 / 12
    lesion = dose.measure_lesion(np.full(3, 3.0))
    assert lesion.volume_mm3 == pytest.approx(sphere_mm3, rel=0.01)
    assert lesion.coverage == pytest.approx(lens_mm3 / sphere_mm3, rel=0.01)
    assert lesion.outside_mm3 == pytest.approx(sphere_mm3 - lens_mm3, rel=0.01)
    assert dose.measure_lesion(np.array([1, 2, 0.5])).coverage == 1


def test_stationary_peak_is_found_before_the_focus():
    weak = PhasedArray(PhasedArray.Options(elements=16, aperture_mm=45))
    heated = HeatedTissue(HeatedTissue.Options(), weak, TARGET_MM)
    heated.deposit_energy(1, TARGET_MM, UNSTEERED, 10)
    assert heated.peak_rise_c > 1.1 * heated.target_rise_c
    assert heated.compute_stationary_peaks_c() == pytest.approx([heated.peak_rise_c] * 2, rel=0.005)


def test_sparse_dose_sampling_matches_dense_sampling(build_tissue, gaussian_spot, monkeypatch):
    def compute_dose_and_peak():
        heated = build_tissue(gaussian_spot)
        for start_s, offset_mm, power_w in ((0, 0, 12), (25.05, 6, 150)):
            heated.advance_to(start_s)
            heated.deposit_energy(30 / power_w, TARGET_MM + offset_mm, UNSTEERED, power_w)
        heated.advance_to(50)
        return (
            heated.sample_section(1).dose_cem43.sum(),
            heated.measure_lesion(3).volume_mm3,
            heated.peak_rise_c,
        )

    actual = compute_dose_and_peak()
    monkeypatch.setattr(inspect.getmodule(HeatedTissue), "COOLING_SAMPLE_DIVISOR", 1e9)
    monkeypatch.setattr(BioheatSolver, "find_box_above", lambda *_: np.outer(np.ones(3), [-40, 40]))
    assert actual == pytest.approx(compute_dose_and_peak(), rel=0.002)
    assert min(actual) > 1
