"""The phased array's sound field against known solutions."""

import numpy as np
import pytest

from hil_drivers.devices.phased_array import PhasedArray
from hil_drivers.physics.elements import TransducerElements, compute_bowl_points
from hil_simulators.thermal.acoustics import compute_heating_w_m3, compute_intensity_w_m2
from hil_simulators.thermal.discretisation import build_lattice_points

CENTRE_MM = np.zeros(3)
ARRAY = PhasedArray(PhasedArray.Options())


def test_tiled_bowl_matches_oneil_solution():
    tiles = np.arange(2000)
    centres_mm = compute_bowl_points((tiles + 0.5) / 2000, tiles * (5**0.5 - 1) / 2, 120, 64)
    tile_mm2 = 2 * np.pi * 120 * 18.49 / 2000  # the bowl is 18.49 mm deep
    bowl = PhasedArray(
        PhasedArray.Options(frequency_mhz=1.2, sound_speed_m_s=1500, attenuation_np_m_mhz=1e-9),
        TransducerElements(centres_mm, np.full(2000, (tile_mm2 / np.pi) ** 0.5)),
    )
    positions_mm = np.linspace(-6, 6, 1201)
    across, along = (
        np.sqrt(
            compute_intensity_w_m2(bowl, CENTRE_MM, positions_mm[:, None] * axis)
            * 2000e-6
            * tile_mm2
        )
        for axis in np.eye(3)[:2]
    )
    assert along.max() == pytest.approx(93.0, rel=0.005)
    assert positions_mm[along.argmax()] == pytest.approx(-0.15, abs=0.03)
    assert (across > across.max() / 2).sum() / 100 == pytest.approx(1.65, rel=0.02)
    assert (along > along.max() / 2).sum() / 100 == pytest.approx(9.78, rel=0.02)


def test_steered_heating_peaks_at_the_focus_with_the_array_efficiency():
    focus_mm = np.array([7.0, -4, 9])
    near_mm = focus_mm + build_lattice_points([np.array([-1.0, 0, 1])] * 3)
    heating = compute_heating_w_m3(ARRAY, focus_mm, near_mm) / compute_heating_w_m3(
        ARRAY, CENTRE_MM, CENTRE_MM[None]
    )
    assert heating.argmax() == 13
    assert heating[13] == pytest.approx(ARRAY.compute_efficiency(focus_mm), rel=1e-4)


def test_heating_is_zero_before_the_skin():
    water, skin = compute_heating_w_m3(ARRAY, CENTRE_MM, np.array([[0, -61.0, 0], [0, -59, 0]]))
    assert water == 0 < skin
