"""Measure the Zaber driver's path error and ground truth on the emulator.

python benchmarks/zaber.py [TRACE]...
"""

import sys
from pathlib import Path

import numpy as np
from common import print_header, print_row

from hil.errors import InputError
from hil.staging import Bench
from hil.tools.stage.paths import WAVEFORMS, load_path
from hil.tools.stage.playback import compare_with_path, compute_distance_metrics
from hil_drivers.core.clock import MS, SECOND
from hil_drivers.devices.stage.base import interpolate_readbacks

DURATION_S = 300  # the duration of a waveform, and the maximum for a trace
SAMPLE_PERIOD_NS = 3 * MS  # which does not divide the period of the readbacks
EMULATOR_OPTIONS = {"speed_mm_per_s": 100, "clock_error_ppm": 100}


def print_playback(source, axes):
    """Print the row of `source` played on `axes`, or the driver's reason for refusing it."""
    path, _ = load_path(source, len(axes))
    if source in WAVEFORMS or path.times_s[-1] > DURATION_S:
        path, _ = load_path(source, len(axes), duration_s=DURATION_S)
    with Bench(None, "zaber", options={"axes": axes}, emulator_options=EMULATOR_OPTIONS) as bench:
        try:
            bench.play_path(path)
        except InputError as error:
            print_row(Path(source).name, axes, f"refused: {error}")
            return
    times_ns = np.arange(0, path.times_s[-1] * SECOND, SAMPLE_PERIOD_NS, dtype=int)
    true_mm = bench.emulator.get_true_positions_mm(bench.path_start_ns + times_ns)[:, : len(axes)]
    metrics = compare_with_path(path, times_ns / SECOND, true_mm)
    reported_mm = interpolate_readbacks(bench.readbacks, bench.path_start_ns + times_ns)
    metrics |= compute_distance_metrics("truth", reported_mm - true_mm)
    path_error, truth_error = (
        f"{metrics[f'{name}_rms']:.3f} / {metrics[f'{name}_max']:.3f}"
        for name in ("deviation_mm", "truth")
    )
    timing = (f"{metrics[name]:.1f}" for name in ("lag_ms", "drift_ms"))
    print_row(Path(source).name, axes, path_error, *timing, truth_error)


if __name__ == "__main__":
    print_header("Path", "Axes", "Path error", "Lag, ms", "Drift, ms", "Ground truth")
    cases = [("sine", "1"), ("sin6", "1"), ("irregular", "123"), ("breath-hold", "123")]
    for case in cases + [(trace_path, "123") for trace_path in sys.argv[1:]]:
        print_playback(*case)
