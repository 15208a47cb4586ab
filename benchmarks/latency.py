"""Check the simulated delays against known answers: python benchmarks/latency.py [SECTION...]

The sections are table, queue, interval and feedback. The last runs on the wall clock.
"""

import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from common import print_header, print_row, run_scenario
from scipy.signal import lfilter
from scipy.stats import binomtest, norm

import hil
from hil.metrics.proportions import estimate_exceedance

TIMING_ONLY = {"estimator.kind": "truth", "predictor.kind": "hold", "scanner.matrix": [32, 32]}
ROW_COUNT, TRIAL_COUNT, FRAME_COUNT = 5000, 1000, 1200


def measure_table(directory):
    """Compare the transport delay of a run with the table of `ROW_COUNT` delays that drives it."""
    rng, path = np.random.default_rng(0), directory / "delays.csv"
    delays_ms = rng.lognormal(np.log(12), 0.5, ROW_COUNT).round(3)
    np.savetxt(path, delays_ms, "%.3f", header="delay_ms", comments="")
    resampled_ms = np.percentile(rng.choice(delays_ms, (1000, ROW_COUNT)), (50, 99), axis=1)
    print_header("Delays", "Median, ms", "99th percentile, ms")
    pairs = zip(np.percentile(delays_ms, (50, 99)), resampled_ms.std(axis=1), strict=True)
    print_row("The table ± the standard error", *(f"{ms:.2f} ± {se:.2f}" for ms, se in pairs))
    for order in ("resample", "replay"):
        stage = {"name": "table", "delay": {"kind": "measured", "file": str(path), "order": order}}
        overrides = TIMING_ONLY | {"duration_s": ROW_COUNT / 10, "transport.stages": [stage]}
        metrics = run_scenario("liver-hifu", overrides).metrics
        print_row(f"A run, `{order}`", *(f"{metrics[f'transport_ms_p{p}']:.2f}" for p in (50, 99)))


def measure_queue(directory):
    """Compare the mean wait at a serial stage with the Pollaczek-Khinchine formula.

    A first stage scatters the periodic frames over 20 s, which makes their arrivals nearly Poisson.
    """
    period_ms, sigma = 20, 0.5
    scatter = {"name": "scatter", "delay": {"kind": "uniform", "min_ms": 0, "max_ms": 20_000}}
    log_normal = {"kind": "log-normal", "median_ms": 10, "sigma": sigma}
    services = [  # with the first and second moment
        ({"kind": "constant", "delay_ms": 10}, 10, 100),
        (log_normal, 10 * np.exp(sigma**2 / 2), 100 * np.exp(2 * sigma**2)),
    ]
    scanner = {"scanner.frame_rate_hz": 1000 / period_ms, "scanner.acquisition_ms": period_ms}
    scanner["scanner.readout_ms"] = period_ms
    print_header("Service time", "Utilisation", "M/G/1 wait, ms", "Mean wait, ms", "Difference")
    for delay, mean_ms, square_ms2 in services:
        stages = [scatter, {"name": "server", "delay": delay, "serial": True}]
        overrides = {"duration_s": 2000, "control.tick_ms": period_ms, "transport.stages": stages}
        metrics = run_scenario("liver-hifu", TIMING_ONLY | scanner | overrides).metrics
        wait_ms = metrics["transport_wait_ms_mean"]
        expected_ms = square_ms2 / (2 * (period_ms - mean_ms))
        cells = (f"{value:.2f}" for value in (mean_ms / period_ms, expected_ms, wait_ms))
        print_row(delay["kind"], *cells, f"{wait_ms / expected_ms - 1:+.1%}")


def generate_bursts(rng, fraction, burst_length):
    """Return scores of which `fraction` exceed 0, in bursts of geometric mean `burst_length`."""
    mean_lengths = np.tile([burst_length * (1 - fraction) / fraction, burst_length], FRAME_COUNT)
    is_late = np.repeat(np.arange(len(mean_lengths)) % 2, rng.geometric(1 / mean_lengths))
    return is_late[-FRAME_COUNT - 10_000 :][:FRAME_COUNT] - rng.random(FRAME_COUNT)


def generate_autoregressive(rng, fraction, correlation):
    """Return scores of which `fraction` exceed 0, with `correlation` between neighbours."""
    noise = rng.standard_normal(2 * FRAME_COUNT) * np.sqrt(1 - correlation**2)
    return lfilter([1], [1, -correlation], noise)[FRAME_COUNT:] - norm.isf(fraction)


@cache
def compute_binomial_interval(late_count):
    """Return the exact 95 % interval for `late_count` independent frames of `FRAME_COUNT`."""
    return binomtest(late_count, FRAME_COUNT).proportion_ci()


def measure_interval(directory, seed=0):
    """Count how often the interval of the late fraction holds the true fraction."""
    rng = np.random.default_rng(seed)
    print_header("Delays", "Late", "Coverage", "Binomial interval's coverage", "Median upper end")
    for label, generate_scores, parameter in (
        ("Independent", generate_autoregressive, 0),
        ("Correlated by 0.9", generate_autoregressive, 0.9),
        ("Bursts of 5 frames", generate_bursts, 5),
        ("Bursts of 20 frames", generate_bursts, 20),
    ):
        for fraction in (0.01, 0.05):
            runs = [generate_scores(rng, fraction, parameter) for _ in range(TRIAL_COUNT)]
            ours = np.array([estimate_exceedance([scores], 0).ci95 for scores in runs])
            binomial = np.array([compute_binomial_interval(int(np.sum(s > 0))) for s in runs])
            coverages = (
                f"{np.mean((ends[:, 0] <= fraction) & (fraction <= ends[:, 1])):.0%}"
                for ends in (ours, binomial)
            )
            print_row(label, f"{fraction:.0%}", *coverages, f"{np.median(ours[:, 1]):.1%}")


def measure_feedback(directory):
    """Compare a run on the wall clock with one in virtual time that replays its delays."""
    overrides = {"duration_s": 30, "device.kind": "serial-hifu", "processing.charge": "measured"}
    real = hil.run("liver-hifu", overrides, realtime=True, out=directory / "real", report=False)
    transport, processing, device = (
        {"kind": "measured", "file": str(real.folder), "column": column, "order": "replay"}
        for column in ("transport_ms", "processing_ms", "device_ms")
    )
    overrides = {
        "duration_s": 30,
        "transport.stages": [{"name": "rig", "delay": transport}],
        "processing.delay": processing,
        "device": {"delay": device, "update_rate_hz": 10_000},
    }
    names = ("latency_ms_p50", "latency_ms_p99", "end_to_end_ms_p50", "end_to_end_ms_p99")
    print_header("Run", *(f"`{name}`" for name in names))
    for label, result in (("Wall clock", real), ("Replay", run_scenario("liver-hifu", overrides))):
        print_row(label, *(f"{result.metrics[name]:.2f}" for name in names))


if __name__ == "__main__":
    for section in sys.argv[1:] or ("table", "queue", "interval", "feedback"):
        with TemporaryDirectory() as name:
            globals()[f"measure_{section}"](Path(name))
