"""Time the tuning of two gains, and measure how near it gets to a known optimum.

python benchmarks/tune.py [WORKERS]    # 2 by default; use an idle machine
"""

import os
import sys
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
from common import print_header, print_row

import hil

LAGGING = {"seed": 100, "duration_s": 30, "device.time_constant_ms": 150, "servo.kind": "pi"}
GAINS = {"servo.gain": (0, 20), "servo.integral_per_s": (0, 100)}
BIAS_MM = np.array([1.3, -2.1, 0])
OFFSETS = {"controller.x_mm": (-5, 5), "controller.y_mm": (-5, 5)}
WHOLE_BREATHS = {  # over which the error due to latency has a mean of zero
    "duration_s": 2,
    "learning": {"duration_s": 2.5, "budget_ms": 300},
    "breathing": {"kind": "sinusoid", "amplitude_mm": 1, "period_s": 2},
    "scanner.matrix": [32, 32],
    "estimator.kind": "truth",
    "predictor.kind": "hold",
}


class BiasedController:
    """Aims `BIAS_MM` short of the forecast, so the best offsets equal that bias."""

    class Options(hil.Options):
        x_mm: float = 0
        y_mm: float = 0

    def __init__(self, options):
        self.offset_mm = np.array([options.x_mm, options.y_mm, 0]) - BIAS_MM

    def plan(self, path_mm):
        return path_mm.mean(0)

    def step(self, now_ns, outlook, readback):
        return hil.Aim(outlook.forecast.position_mm + self.offset_mm, True)


def measure_tuning(title, vary, overrides, **options):
    """Tune `vary` in liver-hifu with `overrides` and `options`. Print a row named `title`."""
    with TemporaryDirectory() as out:
        start_s, start_cpu_s = perf_counter(), sum(os.times()[:4])
        result = hil.tune("liver-hifu", vary, overrides, out=out, **options)
        elapsed_s, cpu_s = perf_counter() - start_s, sum(os.times()[:4]) - start_cpu_s
    errors_mm = (
        strategy.means["error_mm_rms"].format_cell()
        for strategy in (result.held_out.untuned, result.held_out.tuned)
    )
    values = ", ".join(map(str, result.values.values()))
    print_row(title, result.trial_count, f"{elapsed_s:.0f}", f"{cpu_s:.0f}", values, *errors_mm)


def main(worker_count=2):
    """Run both tunings on `worker_count` workers, after a run that compiles the kernels."""
    with TemporaryDirectory() as out:
        hil.sweep("liver-hifu", {}, LAGGING | {"duration_s": 1}, workers=1, out=out)
    print_header(
        "Keys", "Trials", "Time, s", "CPU time, s", "Values", "Untuned error, mm", "Tuned error, mm"
    )
    measure_tuning("PI gains", GAINS, LAGGING, workers=worker_count)
    biased = WHOLE_BREATHS | {"seed": 100, "controller.kind": BiasedController}
    title = f"Offsets, optimum {BIAS_MM[0]}, {BIAS_MM[1]}"
    measure_tuning(title, OFFSETS, biased, seeds=1, workers=worker_count)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
