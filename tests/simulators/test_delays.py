"""The kinds of delay, the queue of a serial stage and the scanner clock, by known answers."""

import numpy as np
import pytest
from scipy import stats

from hil_simulators.delays import DELAY_KINDS, DelaySeries, LogNormalDelay, MeasuredDelay
from hil_simulators.noise import create_rng
from hil_simulators.transport import ScannerClock, TransportOptions, TransportStage


def draw_delays_ms(distribution, count, seed=0, first_index=0):
    series = DelaySeries(distribution, seed, "test", first_index)
    return np.array([series.get_delay_ns(index) for index in range(count)]) / 1e6


@pytest.mark.parametrize(
    ("kind", "options", "reference"),
    [
        ("uniform", {"min_ms": 3, "max_ms": 8}, stats.uniform(3, 5)),
        ("uniform", {"min_ms": 3, "max_ms": 8, "offset_ms": -2}, stats.uniform(1, 5)),
        ("normal", {"mean_ms": 20, "sd_ms": 2}, stats.norm(20, 2)),
        ("normal", {"mean_ms": 2, "sd_ms": 4}, stats.truncnorm(-0.5, np.inf, 2, 4)),
        ("log-normal", {"median_ms": 12, "sigma": 0.7}, stats.lognorm(0.7, scale=12)),
    ],
)
def test_draws_follow_the_distribution_within_its_bound(kind, options, reference):
    distribution = DELAY_KINDS[kind](**options)
    delays_ms = draw_delays_ms(distribution, 5000)
    assert stats.kstest(delays_ms, reference.cdf).pvalue > 0.01
    assert delays_ms.max() <= distribution.compute_quantile_ms(1) < 1000
    assert distribution.compute_quantile_ms(0.5) == pytest.approx(reference.median(), rel=1e-4)


def test_resampling_5000_delays_keeps_median_and_99th_percentile(tmp_path):
    table_ms = np.random.default_rng(0).lognormal(2.5, 0.5, 5000)
    np.savetxt(path := tmp_path / "delays.csv", table_ms, header="delay_ms", comments="")
    delays_ms = draw_delays_ms(MeasuredDelay(file=path), 5000)
    for probability in (0.5, 0.99):
        rank = np.mean(table_ms <= np.quantile(delays_ms, probability))
        assert abs(rank - probability) < 3 * np.sqrt(probability * (1 - probability) / 5000)


def test_replay_starts_at_first_index_and_wraps(tmp_path):
    (path := tmp_path / "delays.csv").write_text("delay_ms\n1\n2\n9\n")
    distribution = MeasuredDelay(file=path, order="replay", offset_ms=-1.5)
    assert draw_delays_ms(distribution, 6, first_index=2).tolist() == [0.5, 7.5, 0, 0.5, 7.5, 0]


def test_delay_of_a_frame_does_not_depend_on_other_lookups():
    distribution = LogNormalDelay(median_ms=5, sigma=1)
    delay_ms = DelaySeries(distribution, 0, "test").get_delay_ns(3000) / 1e6
    assert delay_ms == draw_delays_ms(distribution, 3001)[-1]
    assert delay_ms != draw_delays_ms(distribution, 3001, seed=1)[-1]


@pytest.mark.parametrize(
    ("kind", "options", "mean_ms", "square_ms2"),
    [
        ("constant", {"delay_ms": 50}, 50, 2500),
        ("log-normal", {"median_ms": 60, "sigma": 0.5}, 60 * np.exp(0.125), 3600 * np.exp(0.5)),
    ],
)
def test_serial_stage_matches_pollaczek_khinchine_wait(kind, options, mean_ms, square_ms2):
    stage = TransportStage(DelaySeries(DELAY_KINDS[kind](**options), 0, "test"), is_serial=True)
    arrivals_ns = create_rng(0, "arrivals").exponential(100e6, 150_000).cumsum().astype(int)
    for index, arrival_ns in enumerate(arrivals_ns.tolist()):
        stage.admit_frame(arrival_ns, index)
    wait_ms = stage.create_record_group()["wait_ns"].mean() / 1e6
    assert wait_ms == pytest.approx(square_ms2 / (2 * (100 - mean_ms)), rel=0.05)


def test_scanner_clock_adds_offset_and_drift_and_inverts():
    clock = ScannerClock(offset_ms=-15, drift_ppm=100)
    assert clock.convert_to_scanner_ns(100 * 10**9) == 100 * 10**9 - 5 * 10**6
    for time_ns in np.random.default_rng(0).integers(0, 10**13, 100).tolist():
        assert abs(clock.convert_to_run_ns(clock.convert_to_scanner_ns(time_ns)) - time_ns) <= 1


def test_serialised_stages_omit_the_keys_that_they_replace():
    stages = [{"name": "network", "delay": {"kind": "Constant", "delay_ms": 2}}]
    data = TransportOptions(stages=stages).model_dump(mode="json")
    assert not data.keys() & {"delay_ms", "jitter_ms"}
    assert TransportOptions(**data) == TransportOptions(stages=stages)
