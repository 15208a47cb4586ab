"""Power strategies and the heating controller, on synthetic readings."""

import numpy as np
import pytest

from hil_controllers.beam_hold import BeamHoldReason
from hil_controllers.hifu.delivery import HeatingController
from hil_controllers.thermometry.readings import TemperatureReading
from hil_drivers.devices.hifu import HifuReadback
from hil_drivers.devices.phased_array import PhasedArray
from hil_scenarios.config.components import POWERS

ARRAY, CENTRE_MM = PhasedArray(PhasedArray.Options(narrowing=1.47)), np.zeros(3)


def simulate_rise_c(section, gain=1.0, delay_s=0.1, held_s=(0, 0)):
    """Return 60 s of the rise in a voxel with two lags unknown to the strategy, read at 10 Hz."""
    strategy, lags_s = POWERS.resolve_section(section).build_component(), np.array([3, 30])
    lags_c, rises_c, power_w = np.zeros(2), [], 0.0
    for tick in range(6000):
        now_s, delay_ticks = tick / 100, round(100 * delay_s)
        if tick % 10 == 0 and tick > delay_ticks:
            strategy.observe(now_s - delay_s, rises_c[-delay_ticks], 0.7)
        requested_w = min(max(strategy.watts(now_s, power_w), 0), section.get("max_w", 150))
        power_w = 0 if held_s[0] <= now_s < held_s[1] else requested_w
        lags_c += (gain * power_w * np.array([0.3, 0.7]) - lags_c) * 0.01 / lags_s
        rises_c.append(lags_c.sum())
    return np.array(rises_c)


@pytest.mark.parametrize("kind", ["pid", "model"])
@pytest.mark.parametrize("gain", [0.4, 1, 2])
def test_strategy_holds_setpoint_for_any_tissue_gain(kind, gain):
    assert simulate_rise_c({"kind": kind}, gain)[3000:] == pytest.approx(20, abs=0.5)


@pytest.mark.parametrize("kind", ["pid", "model"])
@pytest.mark.parametrize(("max_w", "held_s"), [(32, (0, 0)), (150, (20, 35))])
def test_strategy_has_no_windup_while_power_is_capped_or_held(kind, max_w, held_s):
    rises_c = simulate_rise_c({"kind": kind, "ramp_s": 1, "max_w": max_w}, held_s=held_s)
    assert rises_c[3500:].max() < 24
    assert rises_c[-1] == pytest.approx(20, abs=0.5)


def test_model_strategy_tolerates_a_delay_that_destabilises_pid():
    pid_c, model_c = (
        simulate_rise_c({"kind": kind}, delay_s=1.5)[3000:] for kind in ("pid", "model")
    )
    assert np.abs(model_c - 20).max() < 0.5 < 1.5 < np.abs(pid_c - 20).max()


def build_controller(**options):
    choice = POWERS.resolve_section({"kind": "constant", "power_w": 10} | options)
    return HeatingController(
        choice.options, choice.build_component(), None, ARRAY, CENTRE_MM, 0, 37
    )


def build_reading(time_s, rise_c, hottest_c=0, doubt=None):
    return TemperatureReading(round(time_s * 1e9), rise_c, hottest_c, 0.5, doubt, None, None)


@pytest.mark.parametrize("temperature", [None, build_reading(1, np.nan, np.nan, "not finite")])
def test_beam_is_held_without_a_valid_reading(temperature):
    controller = build_controller()
    if temperature:
        controller.observe(temperature)
    readback = HifuReadback(0, 0, CENTRE_MM, False)
    assert controller.compute_power_w(0, CENTRE_MM, readback) == (10, BeamHoldReason.THERMOMETRY)


def test_power_compensates_for_steering_up_to_the_limit():
    readback = HifuReadback(0, 0, CENTRE_MM, False)
    watts = [
        build_controller().compute_power_w(0, np.array([offset_mm, 0.0, 0]), readback)[0]
        for offset_mm in (10, 15)
    ]
    assert watts == pytest.approx([10 / 0.57, 20], rel=0.03)


def test_controller_finishes_at_the_prescribed_dose():
    controller, seconds = build_controller(stop_at_cem43=1365), 0
    while not controller.is_finished:
        controller.observe(build_reading(seconds := seconds + 0.1, 19))
    assert seconds == pytest.approx(10 + 1, abs=0.2)  # the filter takes about a second to settle
