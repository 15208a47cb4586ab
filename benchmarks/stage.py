"""Measure the Grbl driver's path error and position estimates on the emulator.

python benchmarks/stage.py [TRACE]...
"""

import sys
from dataclasses import replace
from pathlib import Path
from time import process_time

import numpy as np
from common import print_header, print_row

from hil.errors import InputError
from hil.staging import Bench
from hil.tools.stage.paths import WAVEFORMS, load_path
from hil.tools.stage.playback import compare_with_path, compute_distance_metrics
from hil_drivers.core.clock import MS, SECOND
from hil_drivers.devices.stage.base import (
    MAX_EXTRAPOLATION_NS,
    estimate_position_mm,
    interpolate_readbacks,
)

DURATION_S = 300  # the duration of a waveform, and the maximum for a trace
CLOCK_ERROR_PPM = 5000  # that of a low-grade ceramic resonator
MARGIN_MS = 500  # excluded at each end, where a path that starts or stops at speed jolts the stage
STEPS_PER_MM_SETTINGS, ACCELERATION_SETTINGS = (100, 101, 102), (120, 121, 122)  # Grbl's, by axis

WAVEFORM_CASES = [  # waveform, axes and, optionally, steps/mm
    ("sine", "X"),
    ("sin4", "X"),
    ("sin6", "X"),
    ("sin6", "X", 80),
    *((waveform, axes) for waveform in ("irregular", "breath-hold") for axes in ("X", "XYZ")),
]
ADVERSE_CONDITIONS = {  # label: keyword arguments of `measure_max_errors_mm`
    "80 steps/mm": {"steps_per_mm": 80},
    "One status report in ten is lost": {"loss_probability": 0.1},
    "Timestamps are off by up to 1 ms": {"jitter_ms": 1},
    "The host stalls twelve times for 1.5 s, which empties Grbl's queue": {"stall_ms": 1500},
    "The board accelerates 20 % less than its setting": {"acceleration_factor": 0.8},
    "The board accelerates twice as hard as its setting": {"acceleration_factor": 2},
}


def play_on_emulator(source, axes, steps_per_mm, acceleration_factor=1, stall_ms=0):
    """Play `source`, a waveform or a trace, on `axes`; return the bench, path and real-time factor.

    The board's acceleration is `acceleration_factor` times the setting that the driver has read,
    and the host stalls twelve times for `stall_ms`.
    """
    path, _ = load_path(source, len(axes))
    if source in WAVEFORMS or path.times_s[-1] > DURATION_S:
        path, _ = load_path(source, len(axes), duration_s=DURATION_S)
    settings = dict.fromkeys(STEPS_PER_MM_SETTINGS, steps_per_mm)
    emulator_options = {"clock_error_ppm": CLOCK_ERROR_PPM, "settings": settings}
    stall_fractions = np.linspace(0.9, 0.1, 12).tolist()  # of the path; a stack, earliest on top
    with Bench(options={"axes": axes}, emulator_options=emulator_options) as bench:

        def inject_stall(completed_fraction):
            if stall_fractions and completed_fraction > stall_fractions[-1]:
                stall_fractions.pop()
                bench.clock.now_ns += stall_ms * MS

        for setting in ACCELERATION_SETTINGS:
            bench.emulator.settings[setting] *= acceleration_factor
        start_s = process_time()
        bench.play_path(path, inject_stall)
        real_time_factor = path.times_s[-1] / (process_time() - start_s)
        bench.wait_until_settled()
    return bench, path, real_time_factor


def build_sample_times_ns(bench, path):
    """Return a timestamp for each millisecond during which `bench` played `path`."""
    return np.arange(0, path.times_s[-1] * SECOND, MS, dtype=int) + bench.path_start_ns


def measure_max_errors_mm(source, steps_per_mm=250, loss_probability=0, jitter_ms=0, **conditions):
    """Return the maximum error of the spline and of the ground truth on `source`, without its ends.

    Each readback is dropped with `loss_probability`, and its timestamp is off by up to `jitter_ms`.
    `conditions` are passed to `play_on_emulator`.
    """
    bench, path, _ = play_on_emulator(source, "XYZ", steps_per_mm, **conditions)
    rng = np.random.default_rng(0)
    readbacks = [
        replace(readback, time_ns=readback.time_ns + int(rng.uniform(-1, 1) * jitter_ms * MS))
        for readback in bench.readbacks
        if rng.random() >= loss_probability
    ]
    times_ns = build_sample_times_ns(bench, path)[MARGIN_MS:-MARGIN_MS]
    true_mm = bench.emulator.get_true_positions_mm(times_ns)
    errors_mm = (
        interpolate_readbacks(readbacks, times_ns, driver) - true_mm
        for driver in (None, bench.driver)
    )
    return [np.nanmax(np.linalg.norm(error_mm, axis=1)) for error_mm in errors_mm]


def measure_playback(source, axes, steps_per_mm):
    """Return the error metrics by name, and the real-time factor, of `source` played on `axes`."""
    bench, path, real_time_factor = play_on_emulator(source, axes, steps_per_mm)

    def get_true_mm(times_ns):
        return bench.emulator.get_true_positions_mm(times_ns)[:, : len(axes)]

    def interpolate_path_mm(times_ns):
        return path.interpolate_mm((times_ns - bench.path_start_ns) / SECOND)

    readbacks, times_ns = bench.readbacks, build_sample_times_ns(bench, path)
    true_mm = get_true_mm(times_ns)
    metrics = compare_with_path(path, (times_ns - bench.path_start_ns) / SECOND, true_mm)
    for name, driver in (("spline", None), ("truth", bench.driver)):
        errors_mm = interpolate_readbacks(readbacks, times_ns, driver) - true_mm
        metrics |= compute_distance_metrics(name, errors_mm[MARGIN_MS:-MARGIN_MS])
    metrics |= compute_distance_metrics("truth_with_ends", errors_mm)
    indices = [
        index
        for index, readback in enumerate(readbacks)
        if times_ns[MARGIN_MS] <= readback.time_ns < times_ns[-MARGIN_MS]
    ]
    future_ns = np.array([readbacks[index].time_ns + MAX_EXTRAPOLATION_NS for index in indices])
    for name, guide in (("extrapolated", None), ("guided", interpolate_path_mm)):
        estimates_mm = [
            estimate_position_mm(readbacks[: index + 1], time_ns, guide)
            for index, time_ns in zip(indices, future_ns, strict=True)
        ]
        metrics |= compute_distance_metrics(name, estimates_mm - get_true_mm(future_ns))
    return metrics, real_time_factor


def print_playback(source, axes, steps_per_mm=250):
    """Print the row of `source` played on `axes`, or the driver's reason for refusing it."""
    labels = Path(source).name, axes, steps_per_mm
    try:
        metrics, real_time_factor = measure_playback(source, axes, steps_per_mm)
    except InputError as error:
        print_row(*labels, f"refused: {error}")
        return
    path_error, *estimate_errors = (
        f"{metrics[f'{name}_rms']:.3f} / {metrics[f'{name}_max']:.3f}"
        for name in ("deviation_mm", "spline", "truth", "truth_with_ends", "extrapolated", "guided")
    )
    timing = (f"{metrics.get(name, np.nan):.1f}" for name in ("lag_ms", "drift_ms"))
    print_row(*labels, path_error, *timing, *estimate_errors, f"{real_time_factor:.0f}")


def main(*trace_paths):
    """Print the waveforms and `trace_paths`, then adverse conditions on the first two traces."""
    print_header(
        "Path",
        "Axes",
        "Steps/mm",
        "Path error",
        "Lag, ms",
        "Drift, ms",
        "Spline",
        "Ground truth",
        "Ground truth, with the ends",
        "25 ms ahead",
        "25 ms ahead, with the path",
        "× real time",
    )
    for case in WAVEFORM_CASES + [(trace_path, "XYZ") for trace_path in trace_paths]:
        print_playback(*case)
    print_header("Condition", "Spline, mm", "Ground truth, mm")
    sources = trace_paths[:2] or ["irregular"]
    for label, conditions in ADVERSE_CONDITIONS.items():
        errors_mm = [measure_max_errors_mm(source, **conditions) for source in sources]
        spline_mm, truth_mm = np.max(errors_mm, axis=0)
        print_row(label, f"{spline_mm:.2f}", f"{truth_mm:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
