"""The contract of every HIFU driver. Times are exact on the mock, and approximate on a link."""

from functools import partial

import numpy as np
import pytest

from hil_drivers.core.clock import MS
from hil_drivers.devices.hifu import HifuCommand, MockHifu
from hil_drivers.devices.serial_protocol.drivers import SerialHifuDriver
from hil_simulators.devices.transducer import Transducer
from hil_simulators.emulators.devices import HifuEmulator

CENTRE_MM = np.array([1.0, 2, 3])
OPTIONS = Transducer.Options(delay_ms=12, update_rate_hz=50)


@pytest.fixture
def mock_driver():
    return MockHifu(Transducer(OPTIONS, CENTRE_MM))


@pytest.fixture(scope="module")
def make_emulator():
    return partial(HifuEmulator, OPTIONS)


@pytest.fixture
def harness(make_harness, mock_driver):
    return make_harness(mock_driver, partial(SerialHifuDriver, centre_mm=CENTRE_MM))


def make_command(*focus_mm):
    return HifuCommand(np.array(focus_mm, float), beam_on=True)


def test_hifu_starts_centred_with_beam_off(mock_driver):
    [state] = mock_driver.poll(0)
    assert (state.beam_on, state.focus_mm.tolist()) == (False, [1, 2, 3])


def test_command_acts_at_first_update_after_delay(mock_driver):
    mock_driver.poll(0)
    sequence = mock_driver.send(10 * MS, make_command(4, 5, 6))
    assert mock_driver.acts_at(10 * MS) == 40 * MS
    assert mock_driver.poll(40 * MS - 1) == []
    [state] = mock_driver.poll(40 * MS)
    assert (state.time_ns, state.sequence, state.beam_on) == (40 * MS, sequence, True)
    assert state.focus_mm.tolist() == [4, 5, 6]


def test_update_applies_newest_command(mock_driver):
    mock_driver.poll(0)
    mock_driver.send(10 * MS, make_command(4, 2, 3))
    mock_driver.send(28 * MS, make_command(5, 2, 3))
    assert [state.focus_mm[0] for state in mock_driver.poll(100 * MS)] == [5]


@pytest.mark.parametrize(
    ("requested", "expected"), [((99, 2, 3), (16, 2, 3)), ((1, -99, 3), (1, -23, 3))]
)
def test_focus_is_clamped_to_steering_range(harness, requested, expected):
    assert harness.run_until(
        lambda state: state.beam_on, make_command(*requested)
    ).focus_mm == pytest.approx(expected)


def test_driver_reports_limits_and_initial_beam_off(harness):
    driver, [state, *_] = harness.driver, harness.driver.poll(harness.now_ns)
    assert (driver.ready, driver.update_period_ns) == (True, 20 * MS)
    assert driver.steering_range.centre_mm.tolist() == [1, 2, 3]
    assert driver.steering_range.reach_mm.tolist() == [15, 25, 15]
    assert (state.beam_on, state.sequence) == (False, -1)


def test_readbacks_give_applied_command_and_its_time(harness):
    states = harness.run_for_ms(
        400, lambda n: HifuCommand(np.array([n / 8, 5, 6]), n % 8 < 4, n / 2)
    )
    applied = [state for state in states if state.sequence >= 0]
    for state in applied:
        n = state.sequence
        assert (state.focus_mm.tolist(), state.power_w) == ([n / 8, 5, 6], n / 2)
        assert state.beam_on == (n % 8 < 4)
    assert np.diff([(s.time_ns, s.sequence) for s in states], axis=0).min() >= 0
    assert abs(harness.compute_median_lateness_ns(applied)) <= harness.tolerance_ns
