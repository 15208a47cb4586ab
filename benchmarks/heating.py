"""Validate the acoustic and thermal models against closed forms, finer grids and published data.

python benchmarks/heating.py
"""

from time import process_time

import numpy as np
from common import print_header, print_row
from scipy.integrate import quad
from scipy.signal import peak_widths

from hil_drivers.core.jit import limit_blas_threads
from hil_drivers.devices.phased_array import PhasedArray
from hil_drivers.physics.elements import TransducerElements, compute_bowl_points
from hil_simulators.thermal.acoustics import FocalSpot, build_focal_spot, compute_intensity_w_m2
from hil_simulators.thermal.tissue import HeatedTissue

CENTRE_MM = np.zeros(3)
ARRAY = PhasedArray(PhasedArray.Options())
NATURAL_SPOT = build_focal_spot(ARRAY)
VOXEL_MM = np.array([2.0, 6, 2])
BREATHING_DIRECTION = np.array([0.2, 0.3, 1])
MATCHED_NARROWING = 1.47  # reproduces the published array's loss at 10 mm off axis


def print_values(label, *values):
    """Print a table row of `label` and the numbers `values`."""
    print_row(label, *(f"{value:.4g}" for value in values))


def print_comparison(label, actual, expected):
    """Print a row of `actual`, `expected` and their difference in %; return the difference."""
    difference_percent = 100 * (actual / expected - 1)
    print_values(label, actual, expected, difference_percent)
    return difference_percent


def build_tissue(spot=NATURAL_SPOT, **options):
    """Return tissue at the origin, heated by `spot`, with the tissue `options`."""
    return HeatedTissue(HeatedTissue.Options(**options), ARRAY, CENTRE_MM, spot)


def compute_axis_profile(array, axis):
    """Return the intensity of `array` along `axis`, every 0.01 mm to ±15 mm from the focus."""
    points_mm = np.outer(np.arange(-1500, 1501) / 100, np.eye(3)[axis])
    return compute_intensity_w_m2(array, CENTRE_MM, points_mm)


def measure_width_mm(intensity, level):
    """Return the width of the profile `intensity` at the fraction `level` of its peak."""
    peak_index = intensity.argmax()
    prominence_data = intensity[[peak_index]], np.array([0]), np.array([len(intensity) - 1])
    return peak_widths(intensity, [peak_index], 1 - level, prominence_data)[0][0] / 100


def compare_oneil_bowl():
    """Compare a densely tiled bowl with O'Neil's closed form; return the differences in %."""
    print_header("O'Neil's focused bowl", "hil", "Closed form", "Difference, %")
    element_count, area_mm2 = 4000, 2 * np.pi * 120 * (120 - np.sqrt(120**2 - 64**2))
    indices = np.arange(element_count)
    positions_mm = compute_bowl_points((indices + 0.5) / element_count, indices * 0.618034, 120, 64)
    radii_mm = np.full(element_count, np.sqrt(area_mm2 / element_count / np.pi))
    water = PhasedArray.Options(frequency_mhz=1.2, sound_speed_m_s=1500, attenuation_np_m_mhz=1e-9)
    bowl = PhasedArray(water, TransducerElements(positions_mm, radii_mm))
    lateral, axial = compute_axis_profile(bowl, 0), compute_axis_profile(bowl, 1)
    return [
        print_comparison("Gain", np.sqrt(axial.max() * area_mm2 * 1e-6), 93.0),
        print_comparison("Position of the peak, mm", 105 + axial.argmax() / 100, 119.85),
        print_comparison("−6 dB width, mm", measure_width_mm(lateral, 0.25), 1.65),
        print_comparison("−6 dB length, mm", measure_width_mm(axial, 0.25), 9.78),
    ]


def compare_published_array():
    """Compare the default array's focal size and steering loss with the published ones.

    Return the differences in % of the heating with a steered focus, at `MATCHED_NARROWING`.
    """
    print_header("Default array", "hil", "Published", "Difference, %")
    lateral, axial = compute_axis_profile(ARRAY, 0), compute_axis_profile(ARRAY, 1)
    for label, level in ("Half intensity", 0.5), ("Half pressure", 0.25):
        print_comparison(f"{label}, width, mm", measure_width_mm(lateral, level), 1.6)
        print_comparison(f"{label}, length, mm", measure_width_mm(axial, level), 7.2)
    steering_cases = ("off axis", (10, 0, 0), 0.57), ("deeper", (0, 10, 0), 0.77)
    differences = {}
    for narrowing in 1, MATCHED_NARROWING:
        array = PhasedArray(PhasedArray.Options(narrowing=narrowing))
        differences[narrowing] = [
            print_comparison(
                f"Heating 10 mm {direction}, narrowing {narrowing}",
                array.compute_efficiency(np.array(offset_mm, float)),
                expected,
            )
            for direction, offset_mm, expected in steering_cases
        ]
    return differences[MATCHED_NARROWING]


def compare_gaussian_source():
    """Compare a Gaussian source's rise with the closed form; return the differences in %."""
    print_header("Gaussian source, σ = 1 mm", "Rise, °C", "Closed form", "Difference, %")
    spot = FocalSpot.from_heating(
        lambda points_mm: 3.64e6 * np.exp(-np.vecdot(points_mm, points_mm) / 2),
        np.array([0.7, 1, 0.7]),
    )
    differences = []
    for perfusion, time_s, offset_mm in (8.3, 1, 0), (8.3, 30, 12), (8.3, 600, 12), (0, 600, 12):
        tissue = build_tissue(spot, perfusion_kg_m3_s=perfusion)
        focus_mm = np.array([0.0, 0, offset_mm])
        tissue.deposit_energy(time_s, focus_mm, CENTRE_MM, 1)
        expected_c, _ = quad(
            lambda t, decay_rate: np.exp(-decay_rate * t) / (1 + 2 * 0.53 / 3.64 * t) ** 1.5,
            0,
            time_s,
            args=(perfusion / 1000,),
        )
        label = f"{time_s} s, {offset_mm} mm off centre, perfusion {perfusion}"
        actual_c = tissue.compute_rise_c(focus_mm[None])[0]
        differences.append(print_comparison(label, actual_c, expected_c))
    return differences


def run_sonication(tissue, power_w, duration_s, motion_mm=0, steering_mm=CENTRE_MM):
    """Heat `tissue` at `power_w` for `duration_s`, let it cool for 10 s, and return it.

    It moves by `motion_mm` peak to peak, untracked, and the focus is steered by `steering_mm`.
    """
    for time_s in np.arange(0.005, duration_s, 0.01):
        focus_mm = motion_mm * BREATHING_DIRECTION * (np.sin(np.pi * time_s / 4.2) ** 4 - 3 / 8)
        tissue.deposit_energy(0.01, focus_mm, steering_mm, power_w)
    tissue.advance_to(duration_s + 10)
    return tissue


def check_convergence():
    """Compare the peak rise and the ablated volume with those at half the grid and time step.

    Return the differences in % of the volumes over 5 mm³, and of the smaller ones.
    """
    print_header(
        "Sonication", "Peak rise, °C", "Refined", "Ablated volume, mm³", "Refined", "Difference, %"
    )
    stationary_cases = (26, 10, 0), (43, 10, 0), (20, 30, 0), (30, 30, 0), (150, 1, 0)
    large_differences, small_differences = [], []
    for case in *stationary_cases, (55, 30, 10), (75, 20, 19):
        tissues = [run_sonication(build_tissue(refinement=factor), *case) for factor in (1, 2)]
        coarse_mm3, fine_mm3 = (tissue.measure_lesion(3).volume_mm3 for tissue in tissues)
        difference_percent = 100 * (coarse_mm3 / fine_mm3 - 1)
        label = "{} W for {} s, {} mm untracked".format(*case)
        peaks_c = (tissue.peak_rise_c for tissue in tissues)
        print_values(label, *peaks_c, coarse_mm3, fine_mm3, difference_percent)
        (large_differences if fine_mm3 > 5 else small_differences).append(difference_percent)
    return large_differences, small_differences


def compare_steered_spot():
    """Compare the scaled natural spot with the exact field of a steered focus.

    Return the differences in % of the ablated volume, for steering by up to 15 mm and by 25 mm.
    """
    print_header(
        "Scaled spot relative to the exact field",
        "Peak rise, %",
        "Ablated volume, %",
        "Rise at 300 s, %",
    )
    volume_differences = []
    for offset in (0, 0, 5), (0, 0, 10), (15, 0, 0), (0, 10, 0), (0, -10, 0), (0, 25, 0):
        offset_mm = np.array(offset, float)
        power_w, metrics = 30 / ARRAY.compute_efficiency(offset_mm), []
        exact_spot = build_focal_spot(ARRAY, offset_mm)
        for spot, steering_mm in (NATURAL_SPOT, offset_mm), (exact_spot, CENTRE_MM):
            ablated = run_sonication(build_tissue(spot), power_w, 20, 0, steering_mm)
            steady_state = build_tissue(spot)
            steady_state.deposit_energy(300, CENTRE_MM, steering_mm, 1)
            volume_mm3 = ablated.measure_lesion(3).volume_mm3
            metrics.append([ablated.peak_rise_c, volume_mm3, steady_state.target_rise_c])
        differences = 100 * (np.divide(*metrics) - 1)
        print_values(f"Steered by {offset} mm", *differences)
        volume_differences.append(differences[1])
    return volume_differences[:-1], volume_differences[-1:]


def print_step_response():
    """Print a voxel's mean rise and the peak rise under one watt."""
    print_header("One watt", "Mean rise in a 2 × 6 × 2 mm voxel, °C", "Peak rise, °C", "Ratio")
    tissue = build_tissue()
    for time_s in 0.5, 1, 2, 5, 10, 30, 120, 600:
        tissue.deposit_energy(time_s - tissue.time_s, CENTRE_MM, CENTRE_MM, 1)
        voxel_c = tissue.compute_mean_rise_c(CENTRE_MM, VOXEL_MM)
        print_values(f"{time_s} s", voxel_c, tissue.peak_rise_c, voxel_c / tissue.peak_rise_c)


def measure_processor_time():
    """Print the processor time to build the tissue, and to simulate a second of heating."""
    print_header("Operation", "Processor time, ms")
    start_s = process_time()
    tissue = HeatedTissue(HeatedTissue.Options(), PhasedArray(PhasedArray.Options()), CENTRE_MM)
    print_values("Building the tissue", 1000 * (process_time() - start_s))
    start_s = process_time()
    for _ in range(3000):
        tissue.deposit_energy(0.01, CENTRE_MM, CENTRE_MM, 25)
    print_values("One second of heating", 1000 * (process_time() - start_s) / 30)


@limit_blas_threads()
def main():
    """Print each comparison in detail, and then the largest difference from each reference."""
    bowl, gaussian = compare_oneil_bowl(), compare_gaussian_source()
    large_volumes, small_volumes = check_convergence()
    near_steering, far_steering = compare_steered_spot()
    published = compare_published_array()
    print_step_response()
    measure_processor_time()
    summary = {
        "O'Neil's closed form for a focused bowl: gain, and the position, width and length of the"
        " focus": bowl,
        "The closed form for a Gaussian heat source: temperature rise, from 1 to 600 s": gaussian,
        "Half the grid spacing and time step: ablated volume, if over 5 mm³": large_volumes,
        "Half the grid spacing and time step: an ablated volume of 1 mm³": small_volumes,
        "The exact field of a focus steered by up to 15 mm: ablated volume": near_steering,
        "The exact field of a focus steered by 25 mm along the beam: ablated volume": far_steering,
        "The published array: heating with the focus steered by 10 mm": published,
    }
    print_header("Reference and quantity", "Largest difference, %")
    for label, differences in summary.items():
        print_row(label, f"{np.abs(differences).max():.2g}")


if __name__ == "__main__":
    main()
