"""The contract of every MLC driver. Times are exact on the mock, and approximate on a link."""

from functools import partial

import numpy as np
import pytest

from hil_drivers.core.clock import MS, SECOND
from hil_drivers.devices.mlc import MlcCommand, MockMlc
from hil_drivers.devices.serial_protocol.drivers import SerialMlcDriver
from hil_simulators.devices.mlc import Collimator
from hil_simulators.emulators.devices import MlcEmulator

JAWS = np.array([[-50.0, 60], [-5, 4]])
MACHINE = {
    "leaf_widths_mm": [(2, 5)],
    "cycle_ms": 20,
    "delay_ms": 12,
    "beam_on_delay_ms": 73,
    "beam_off_delay_ms": 31,
    "min_gap_mm": 1,
    "retraction_mm": 40,
    "overtravel_mm": 15,
}
FAST_LEAVES = {"speed_mm_per_s": 2000, "acceleration_mm_per_s2": 3000}


@pytest.fixture
def make_mock():
    return lambda **changes: MockMlc(Collimator(Collimator.Options(**MACHINE | changes)))


@pytest.fixture(scope="module")
def make_emulator():
    return partial(MlcEmulator, Collimator.Options(**MACHINE | FAST_LEAVES))


@pytest.fixture
def harness(make_harness, make_mock):
    return make_harness(make_mock(**FAST_LEAVES), SerialMlcDriver)


@pytest.fixture
def mock_driver(make_mock):
    return make_mock()


def make_command(low=-5.0, high=5.0, on=False, rate=10.0, stop=np.inf):
    return MlcCommand(np.outer([low, high], np.ones(2)), JAWS, on, rate, stop)


def find_beam_switches_ms(states):
    before = [False, *(state.beam_on for state in states)]
    return [
        s.time_ns / MS for s, was_on in zip(states, before, strict=False) if s.beam_on != was_on
    ]


def test_mlc_starts_closed_with_beam_off_and_reports_every_cycle(mock_driver):
    states = mock_driver.poll(60 * MS)
    assert [state.time_ns / MS for state in states] == [0, 20, 40, 60]
    assert {(s.sequence, s.beam_on, s.delivered_mu) for s in states} == {(-1, False, 0)}
    assert states[-1].leaves_mm.tolist() == [[-0.5, -0.5], [0.5, 0.5]]


def test_command_acts_at_first_cycle_after_delay(mock_driver):
    sequence = mock_driver.send(10 * MS, make_command())
    assert mock_driver.acts_at(10 * MS) == 40 * MS
    assert mock_driver.poll(40 * MS - 1)[-1].sequence == -1
    acting, moved = mock_driver.poll(60 * MS)
    assert (acting.time_ns, acting.sequence) == (40 * MS, sequence)
    assert acting.jaws_mm.tolist() == JAWS.tolist()
    assert (acting.leaves_mm[1, 0], moved.leaves_mm[1, 0]) == pytest.approx((0.5, 0.5 + 0.1))


def test_command_without_delay_acts_immediately_after_poll(make_mock):
    mock_driver = make_mock(delay_ms=0)
    mock_driver.poll(20 * MS)
    mock_driver.send(20 * MS, make_command())
    assert mock_driver.poll(40 * MS)[-1].leaves_mm[1, 0] == pytest.approx(0.6)


def test_cycle_applies_newest_command(mock_driver):
    mock_driver.send(10 * MS, make_command(-9, -8))
    mock_driver.send(28 * MS, make_command(3, 7))
    states = mock_driver.poll(SECOND)
    assert {state.sequence for state in states} == {-1, 1}
    assert min(state.leaves_mm.min() for state in states) == -0.5


def test_send_copies_command(mock_driver):
    mock_driver.send(0, command := make_command())
    command.leaves_mm[:] = 0
    assert mock_driver.poll(SECOND)[-1].leaves_mm[:, 0] == pytest.approx([-5, 5])


@pytest.mark.parametrize(
    ("requested", "expected"),
    [
        ((-99, np.inf), (-40, 40)),
        ((8, 2), (4.5, 5.5)),
        ((30, 35), (15, 35)),
        ((-99, -99), (-40, -15)),
    ],
)
def test_leaves_keep_minimum_gap_and_travel_limits(harness, requested, expected):
    state = harness.run_until_settled(make_command(*requested))
    assert state.leaves_mm[:, 0] == pytest.approx(expected)
    assert state.jaws_mm.tolist() == JAWS.tolist()


def test_leaf_pair_with_nan_setpoint_does_not_move(harness):
    harness.run_until_settled(make_command(-3, 2))
    assert harness.run_until_settled(make_command(np.nan, 9)).leaves_mm[:, 0] == pytest.approx(
        [-3, 2]
    )


def test_send_rejects_wrong_leaf_count(harness):
    with pytest.raises(ValueError, match=r"\(2, 2\)"):
        harness.driver.send(harness.now_ns, MlcCommand(np.zeros((2, 3)), JAWS, False, 0, 0))


def test_driver_reports_limits_and_delays(harness, make_mock):
    driver, mock = harness.driver, make_mock(**FAST_LEAVES)
    assert driver.limits.boundaries_mm.tolist() == [-5, 0, 5]
    assert (driver.limits.room, driver.limits.max_mu_per_s) == ((1, 40, 15), 10)
    assert (driver.limits.speed_mm_per_s, driver.update_period_ns) == (2000, 20 * MS)
    assert driver.lag_ns == pytest.approx(mock.lag_ns, abs=1000)
    assert 0 <= driver.beam_on_delay_ns - 73 * MS == driver.beam_off_delay_ns - 31 * MS


def test_commands_act_at_predicted_time(harness):
    applied = [state for state in harness.run_for_ms(400, make_command()) if state.sequence >= 0]
    assert abs(harness.compute_median_lateness_ns(applied)) <= harness.tolerance_ns


def test_beam_stops_at_mu_limit_and_reports_both_switches(harness):
    harness.run_until(
        lambda state: state.delivered_mu and not state.beam_on, make_command(on=True, stop=1.234)
    )
    on_ms, off_ms = find_beam_switches_ms(harness.states)
    assert off_ms - on_ms == pytest.approx(123.4, abs=1e-6 + harness.tolerance_ns / MS)
    assert (harness.states[0].delivered_mu, harness.states[-1].delivered_mu) == (0, 1.234)


@pytest.mark.parametrize("cycle_ms", [4, 10, 40, 100])
def test_leaves_follow_ramp_with_reported_lag(make_mock, cycle_ms):
    mock_driver = make_mock(cycle_ms=cycle_ms)
    for now_ns in range(0, 3 * SECOND, 2 * MS):
        mock_driver.send(
            now_ns,
            make_command(-5, 10 * (mock_driver.acts_at(now_ns) + mock_driver.lag_ns) / SECOND),
        )
    states = [state for state in mock_driver.poll(3 * SECOND) if state.time_ns > 2 * SECOND]
    errors_mm = [state.leaves_mm[1, 0] - 10 * state.time_ns / SECOND for state in states]
    assert np.mean(errors_mm) == pytest.approx(0, abs=0.002)


def test_beam_switches_after_delays_and_ignores_rate_of_off_command(mock_driver):
    assert (mock_driver.beam_on_delay_ns, mock_driver.beam_off_delay_ns) == (73 * MS, 31 * MS)
    for ms in range(0, 400, 10):
        mock_driver.send(
            ms * MS, make_command(on=True) if ms < 200 else make_command(rate=0, stop=0)
        )
    states = mock_driver.poll(SECOND)
    assert find_beam_switches_ms(states) == [73, 231]
    assert states[-1].delivered_mu == pytest.approx(1.58)


def test_beam_off_cancels_pending_beam_on(mock_driver):
    mock_driver.send(0, make_command(on=True))
    mock_driver.send(70 * MS, make_command())
    mock_driver.send(80 * MS, make_command(on=True))
    assert find_beam_switches_ms(mock_driver.poll(SECOND)) == [153]


def test_beam_on_does_not_overtake_beam_off(make_mock):
    mock_driver = make_mock(beam_on_delay_ms=5)
    for ms, on in [(0, True), (100, False), (110, True), (200, False)]:
        mock_driver.send(ms * MS, make_command(on=on))
    assert find_beam_switches_ms(mock_driver.poll(SECOND)) == [5, 231]


def test_beam_stays_off_at_mu_limit_until_limit_is_raised(mock_driver):
    for ms in range(0, 1000, 10):
        mock_driver.send(ms * MS, make_command(on=True, stop=1.234 if ms < 500 else 2))
    states = mock_driver.poll(SECOND)
    assert find_beam_switches_ms(states) == [73, 196.4, 573, 649.6]
    assert {state.delivered_mu for state in states if not state.beam_on} == {0, 1.234, 2}


def test_mu_are_linear_between_readbacks_and_rate_is_capped(mock_driver):
    mock_driver.send(0, make_command(on=True, rate=4))
    mock_driver.send(100 * MS, make_command(on=True, rate=999))
    times_ns, mu = np.array([(s.time_ns, s.delivered_mu) for s in mock_driver.poll(SECOND)]).T
    ms = np.arange(1000)
    expected = np.clip(ms - 73, 0, 100) * 0.004 + np.maximum(ms - 173, 0) * 0.01
    assert np.interp(ms * MS, times_ns, mu) == pytest.approx(expected, abs=1e-12)
