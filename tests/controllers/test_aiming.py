"""Tests of the gating controllers."""

import numpy as np
import pytest

from hil_controllers.aiming import CommandTimes, GatingController, Outlook, TrackingGatingController
from hil_controllers.prediction.interface import Forecast
from hil_drivers.core.clock import MS


def measure_switch_times_ms(controller):
    """Return the times in ms at which `controller` changes its beam request.

    The target passes home at 1 s, at 10 mm/s. Estimates are 100 ms old, and the beam-on and
    beam-off delays are 200 and 50 ms.
    """

    def get_position_mm(time_ns):
        return np.array([0, 0, (time_ns / MS - 1000.5) / 100])

    controller.plan(np.zeros((3, 3)))
    beam_requests = []
    for now_ns in range(0, 2000 * MS, MS):
        command_times = CommandTimes(now_ns, now_ns + 200 * MS, now_ns + 50 * MS)
        outlook = Outlook(
            command_times,
            get_position_mm(now_ns - 100 * MS),
            lambda ns: Forecast(ns, get_position_mm(ns), 0),
        )
        beam_requests.append(controller.step(now_ns, outlook, None).beam_on)
    return np.flatnonzero(np.diff(beam_requests)).tolist()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [800 - 200, 1200 - 50]),
        ({"hysteresis_mm": 1}, [800 - 200, 1300 - 50]),
        ({"predictive": False}, [900, 1300]),
    ],
)
def test_gate_switches_at_window_boundary(options, expected):
    assert (
        measure_switch_times_ms(GatingController(GatingController.Options(**options))) == expected
    )


def test_track_and_gate_has_wider_default_window():
    assert measure_switch_times_ms(
        TrackingGatingController(TrackingGatingController.Options())
    ) == [400 - 200, 1600 - 50]
