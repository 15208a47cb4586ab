import numpy as np
import pytest
from pydantic import ValidationError
from scipy.spatial.distance import pdist
from scipy.special import j1

from hil_drivers.core.errors import InputError
from hil_drivers.devices.phased_array import PhasedArray
from hil_drivers.physics.elements import TransducerElements


def make_array(**options):
    return PhasedArray(PhasedArray.Options(**options))


def test_random_layout_is_seeded_on_bowl_without_overlap():
    first, repeated, other = (
        make_array(layout_seed=seed).elements.centres_mm for seed in (1, 1, 2)
    )
    assert first.shape == (256, 3)
    np.testing.assert_allclose(np.linalg.norm(first, axis=1), 130)
    assert np.hypot(first[:, 0], first[:, 2]).max() <= 77 - 3.3
    assert pdist(first).min() >= 6.6
    assert (first == repeated).all()
    assert (first != other).all()


def test_array_rejects_infeasible_layout():
    with pytest.raises(InputError, match="of 500 elements fit"):
        make_array(elements=500)
    with pytest.raises(ValidationError, match="for this curvature"):
        make_array(aperture_mm=300)


def test_element_file_replaces_random_layout(tmp_path):
    generated, offset_mm = make_array(layout_seed=3), np.array([4.0, 5, 6])
    np.savetxt(tmp_path / "a.csv", generated.elements.centres_mm, "%.4f", ",", header="x,y,z")
    assert make_array(file=tmp_path / "a.csv").compute_efficiency(offset_mm) == pytest.approx(
        generated.compute_efficiency(offset_mm), rel=1e-4
    )


def test_efficiency_combines_directivity_spreading_and_attenuation():
    piston = TransducerElements(np.array([[0.0, -120, 0]]), np.array([3.0]))
    single = PhasedArray(PhasedArray.Options(depth_mm=50, sound_speed_m_s=1500), piston)
    ka_sine = 2 * np.pi / 1.5 * 3 * 9 / np.hypot(9, 130)
    path_mm = np.hypot(9, 130) * 60 / 130
    amplitude = 2 * j1(ka_sine) / ka_sine * 120 / np.hypot(9, 130) * np.exp(-0.007 * (path_mm - 50))
    assert single.compute_efficiency(np.array([9.0, 10, 0])) == pytest.approx(
        amplitude**2, rel=1e-3
    )
    assert single.compute_efficiency(np.zeros(3)) == 1
