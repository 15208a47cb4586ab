import numpy as np
import pytest
from scipy.interpolate import CubicSpline

from hil_drivers.core.errors import InputError
from hil_drivers.devices.stage.base import StageLimits, StagePath

TIMES_S = np.arange(0, 20, 0.01)


def check_against_limits(times_s, positions_mm, travel=50, speed=50, acceleration=200):
    limits = StageLimits(*np.array([[travel], [speed], [acceleration]], float))
    limits.check_path(StagePath(np.array(times_s, float), np.array(positions_mm, float)[:, None]))


@pytest.mark.parametrize(
    ("limit", "peak"), [("travel", 20), ("speed", 15.71), ("acceleration", 24.7)]
)
def test_sinusoid_is_rejected_only_below_its_peak_values(limit, peak):
    positions_mm = 10 * np.sin(2 * np.pi * TIMES_S / 4)
    check_against_limits(TIMES_S, positions_mm, **{limit: peak})
    with pytest.raises(InputError, match=f"of {limit} on axis 1"):
        check_against_limits(TIMES_S, positions_mm, **{limit: 0.85 * peak})


@pytest.mark.parametrize("rate_hz", [5, 25])
def test_limits_accept_noise_and_reject_step(rate_hz):
    times_s = np.arange(0, 20.1, 1 / rate_hz)
    noise_mm = np.random.default_rng(0).normal(0, 0.03, len(times_s))
    positions_mm = CubicSpline(times_s, 10 * np.sin(np.pi * times_s / 4) ** 4 + noise_mm)(TIMES_S)
    check_against_limits(TIMES_S, positions_mm)
    with pytest.raises(InputError, match="acceleration"):
        check_against_limits(TIMES_S, positions_mm + 0.4 * (TIMES_S > 8))


@pytest.mark.parametrize(
    ("times_s", "positions_mm", "message"),
    [([0, 1], [0], "each time"), ([0, 1], [0, np.nan], "finite"), ([0, 0], [0, 0], "increase")],
)
def test_limits_reject_malformed_path(times_s, positions_mm, message):
    with pytest.raises(InputError, match=message):
        check_against_limits(times_s, positions_mm)
