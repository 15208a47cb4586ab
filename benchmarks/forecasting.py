"""Measure the predictors' error, calibration and speed, on the phantom and on recorded traces.

python benchmarks/forecasting.py [TRACES]    # the directory with markers/, tumour/ and vendor/
"""

# The tests load this file with `runpy.run_path`, so it cannot import common.py.

import sys
from pathlib import Path
from time import perf_counter

import numpy as np

from hil.tools.replay import interpolate_future_positions, list_position_predictors, replay_trace
from hil_controllers.estimation.interface import Estimate
from hil_drivers.core.jit import limit_blas_threads
from hil_drivers.io.tables.trace import TraceOptions, read_trace
from hil_scenarios.config.components import BREATHING, REAL_PREDICTORS
from hil_simulators.patient.motion import PatientMotion

BASELINE = "ridge baseline"
WARM_UP_S = 30  # the start of a trace that is not scored
HORIZONS_MS = {"markers": (100, 300, 500), "tumour": (200, 400, 600)}
VENDOR_HORIZONS_MS = (200, 400, 1000, 2000, 10_000)
VENDOR_LABELS = {"hexamotion-lung.txt": "HexaMotion, 50 Hz", "varian-rpm.vxp": "RPM, 25 Hz"}
# Alternate recordings. The three markers of a recording are correlated, so they are not split.
TUNING_RECORDINGS = ("201205101519", "201205101541", "201205181211", "liver-2", "lung-1")
PHANTOM_SEEDS = range(10)


def print_row(*cells):
    """Print `cells` as a row of a Markdown table."""
    print("|", " | ".join(cells), "|", flush=True)


def print_header(*titles):
    """Print a blank line and the header of a Markdown table with the columns `titles`."""
    print()
    print_row(*titles)
    print("|---" * len(titles) + "|")


def compute_rms(values):
    """Return the root mean square of `values`."""
    return np.sqrt(np.mean(np.square(values)))


def format_values(values, format_spec=".3f"):
    """Return `values` in the format `format_spec`, separated by slashes."""
    return " / ".join(format(value, format_spec) for value in values)


def forecast_with_ridge(positions_mm, horizon_samples, lag_count=10):
    """Return the baseline's forecast `horizon_samples` after each of (sample, 3) `positions_mm`.

    It is causal ridge regression on the last `lag_count` displacements, with λ = 1 mm².
    """
    features = np.hstack(
        [np.roll(positions_mm, lag, axis=0) - positions_mm for lag in range(1, lag_count + 1)]
    )
    gram, cross_products = np.eye(3 * lag_count), np.zeros((3 * lag_count, 3))
    forecasts_mm = positions_mm.copy()
    for index in range(lag_count + horizon_samples, len(positions_mm)):
        origin = index - horizon_samples
        gram += np.outer(features[origin], features[origin])
        cross_products += np.outer(features[origin], positions_mm[index] - positions_mm[origin])
        forecasts_mm[index] += features[index] @ np.linalg.solve(gram, cross_products)
    return forecasts_mm


def score_predictors(file, horizons_ms, kinds):
    """Score the baseline and the predictors `kinds` on the trace in `file`, at `horizons_ms`.

    Return, by predictor and then for each horizon, [errors, stated uncertainties] in mm for each
    scored sample. The baseline has errors only.
    """
    trace = read_trace(file, TraceOptions())
    times_s, positions_mm = trace.times_s, trace.positions_mm
    positions_mm = np.pad(positions_mm, ((0, 0), (0, 3 - positions_mm.shape[1])))
    forecasts = {kind: replay_trace(kind, times_s, positions_mm, horizons_ms) for kind in kinds}
    scores = {kind: [] for kind in [BASELINE, *kinds]}
    for horizon_ms in horizons_ms:
        true_mm = interpolate_future_positions(times_s, positions_mm, horizon_ms, WARM_UP_S)
        is_scored = ~np.isnan(true_mm[:, 0])
        horizon_samples = round(horizon_ms / 1000 / np.median(np.diff(times_s)))
        baseline_mm = forecast_with_ridge(positions_mm, horizon_samples)
        scores[BASELINE].append([np.linalg.norm(baseline_mm - true_mm, axis=1)[is_scored]])
        for kind in kinds:
            series = forecasts[kind][horizon_ms]
            scores[kind].append(
                [series.compute_error_mm(true_mm)[is_scored], series.uncertainty_mm[is_scored]]
            )
    return scores


def compute_rms_errors_mm(trace_scores, kind):
    """Return the RMS error of the predictor `kind` by horizon, averaged over `trace_scores`."""
    return np.mean(
        [[compute_rms(errors_mm) for errors_mm, *_ in scores[kind]] for scores in trace_scores],
        axis=0,
    )


def compute_gains(trace_scores):
    """Return the error reduction in % of `adaptive` from the baseline on `trace_scores`."""
    adaptive_mm = compute_rms_errors_mm(trace_scores, "adaptive")
    return 100 * (1 - adaptive_mm / compute_rms_errors_mm(trace_scores, BASELINE))


def print_errors(datasets):
    """Print the errors and error reductions for `datasets`: scores by data set and file name."""
    titles = [f"{name}, {format_values(HORIZONS_MS[name], 'd')} ms" for name in datasets]
    print_header("RMS error, mm", *titles)
    for kind in [BASELINE, *list_position_predictors()]:
        errors_mm = (compute_rms_errors_mm(dataset.values(), kind) for dataset in datasets.values())
        print_row(kind, *map(format_values, errors_mm))

    print_header("Error reduction of `adaptive` from the baseline, %", *titles)
    splits = {"All files": {False, True}, "Tuned on": {True}, "Held out": {False}}
    for label, tuning_flags in splits.items():
        subsets = (
            [
                scores
                for name, scores in dataset.items()
                if name.startswith(TUNING_RECORDINGS) in tuning_flags
            ]
            for dataset in datasets.values()
        )
        cells = (
            f"{format_values(compute_gains(subset), '.1f')} ({len(subset)} files)"
            for subset in subsets
        )
        print_row(label, *cells)
    min_reductions = (
        np.min([compute_gains([scores]) for scores in dataset.values()], axis=0)
        for dataset in datasets.values()
    )
    print_row("The worst file", *(format_values(values, ".1f") for values in min_reductions))


def print_calibration(trace_scores):
    """Print how each predictor's errors in `trace_scores` compare with its stated uncertainty."""
    print_header(
        "Predictor",
        "RMS of error ÷ uncertainty",
        "RMS error ÷ RMS uncertainty, in the lowest / middle / highest third",
        "Errors within 1 / 2 / 3 × the uncertainty, %",
    )
    for kind in list_position_predictors():
        pairs = [np.array(pair) for scores in trace_scores for pair in scores[kind]]
        ratios = np.concatenate([error_mm / uncertainty_mm for error_mm, uncertainty_mm in pairs])
        tercile_ratios = [
            [
                compute_rms(error_mm) / compute_rms(uncertainty_mm)
                for error_mm, uncertainty_mm in np.array_split(sorted_pair, 3, axis=1)
            ]
            for sorted_pair in (pair[:, np.argsort(pair[1])] for pair in pairs)
        ]
        print_row(
            kind,
            f"{compute_rms(ratios):.2f}",
            format_values(np.mean(tercile_ratios, axis=0), ".2f"),
            format_values([100 * np.mean(ratios <= factor) for factor in (1, 2, 3)], ".1f"),
        )


def print_vendor_errors(files):
    """Print each predictor's errors on the vendors' traces in `files`."""
    trace_scores = [
        score_predictors(file, VENDOR_HORIZONS_MS, list_position_predictors()) for file in files
    ]
    print_header(
        f"RMS error in mm, {format_values(VENDOR_HORIZONS_MS, 'd')} ms",
        *(VENDOR_LABELS.get(file.name, file.name) for file in files),
    )
    for kind in trace_scores[0]:
        errors_mm = (compute_rms_errors_mm([scores], kind) for scores in trace_scores)
        print_row(kind, *(format_values(values, ".2f") for values in errors_mm))


def sample_phantom(rate_hz, duration_s, seed, noise_mm=0.2):
    """Sample the phantom's target at `rate_hz` for `duration_s`, with noise of SD `noise_mm`.

    Return the times in s, the (sample, 3) positions in mm, and the true motion of `seed`.
    """
    breathing = BREATHING.resolve_section({}).build_component()
    motion = PatientMotion(breathing, [], duration_s + 1, seed)
    times_s = np.arange(duration_s * rate_hz) / rate_hz
    noise = np.random.default_rng(seed).normal(0, noise_mm, (len(times_s), 3))
    return times_s, motion.compute_target_mm(times_s) + noise, motion


def compute_slow_loop_error_mm(kind, seed):
    """Return the mean error of the predictor `kind` on the phantom of `seed`.

    The samples are at 3 Hz, the horizon is 330 ms, and the 120 s after the first 333 s are scored.
    """
    times_s, samples_mm, motion = sample_phantom(3, 453, seed)
    forecasts = replay_trace(kind, times_s, samples_mm, [330])[330]
    errors_mm = forecasts.compute_error_mm(motion.compute_target_mm(times_s + 0.33))
    return errors_mm[times_s >= 333].mean()


def time_predictor_us(kind, rate_hz):
    """Return the mean time of `observe` plus `at`, and of `at` alone, for `kind` at `rate_hz`.

    Each is the median of five repetitions.
    """
    times_s, samples_mm, _ = sample_phantom(rate_hz, 6000 // rate_hz, seed=0)
    estimates = [
        Estimate(round(time_s * 1e9), None, sample_mm, None, 1, None, None)
        for time_s, sample_mm in zip(times_s, samples_mm, strict=True)
    ]
    durations_s = []
    for _ in range(5):
        predictor = REAL_PREDICTORS.resolve_section({"kind": kind}).build_component()
        start_s = perf_counter()
        for estimate in estimates:
            predictor.observe(estimate)
            predictor.at(estimate.acquired_ns + 300_000_000)
        split_s = perf_counter()
        for _ in estimates:
            predictor.at(estimate.acquired_ns + 300_000_000)
        durations_s.append((split_s - start_s, perf_counter() - split_s))
    return 1e6 * np.median(durations_s, axis=0) / len(estimates)


def print_phantom_results():
    """Print each predictor's error and time per sample on the phantom."""
    print_header("Predictor", "Mean error, mm", "µs per sample, at 10 / 50 Hz", "µs for `at` alone")
    for kind in list_position_predictors():
        errors_mm = [compute_slow_loop_error_mm(kind, seed) for seed in PHANTOM_SEEDS]
        sample_us, at_us = np.transpose([time_predictor_us(kind, rate_hz) for rate_hz in (10, 50)])
        error = f"{np.mean(errors_mm):.2f} ({min(errors_mm):.2f}–{max(errors_mm):.2f})"
        print_row(kind, error, format_values(sample_us, ".0f"), f"{at_us.mean():.1f}")


@limit_blas_threads()
def main(trace_directory=None):
    """Print the tables for the traces in `trace_directory`, if given, and for the phantom."""
    if trace_directory:
        datasets = {
            name: {
                file.name: score_predictors(file, horizons_ms, list_position_predictors())
                for file in sorted(trace_directory.glob(f"{name}/*"))
            }
            for name, horizons_ms in HORIZONS_MS.items()
        }
        print_errors(datasets)
        print_vendor_errors(sorted(trace_directory.glob("vendor/*")))
        print_calibration([scores for dataset in datasets.values() for scores in dataset.values()])
    print_phantom_results()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
