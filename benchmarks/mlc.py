"""Compare the MLC strategies on the phantom, and on RT Plans under a recorded breathing trace.

python benchmarks/mlc.py [PLANS TRACE]    # a directory of RT Plans, and a trace file
"""

import sys
from pathlib import Path

import numpy as np
from common import SEEDS, format_pass_count, print_header, print_row, run_seeds

PHANTOM_CASES = {  # label: scenario, overrides
    **{
        f"liver-mlc, {kind}": ("liver-mlc", {"controller.kind": kind})
        for kind in ("track", "track-gate", "gate", "static")
    },
    "liver-mlc, manifold": (
        "liver-mlc",
        {"estimator.kind": "manifold", "predictor.kind": "manifold"},
    ),
    "multislice-mlc": ("multislice-mlc", {}),
    "mr-linac-mlc": ("mr-linac-mlc", {}),
    "mr-linac-mlc, no prediction": ("mr-linac-mlc", {"predictor.kind": "hold"}),
}
COLUMNS = {  # title: metric, scale factor, decimals
    "Exposure error, cm²": ("exposure_error_cm2", 1, 2),
    "Excess, cm²": ("exposure_excess_cm2", 1, 3),
    "Gamma pass rate, %": ("gamma_pass_rate", 100, 1),
    "Duty cycle, %": ("duty_cycle", 100, 1),
    "Delivery time, s": ("delivery_time_s", 1, 0),
}


def print_results(label, results):
    """Print the row `label`, with the mean of each column's metric over `results`."""
    cells = (
        f"{scale * np.mean([result.metrics[metric] for result in results]):.{digits}f}"
        for metric, scale, digits in COLUMNS.values()
    )
    print_row(label, format_pass_count(results), *cells)


def compare_on_phantom():
    """Print the phantom cases, and how far tracking and prediction reduce the excess."""
    print_header("Seeds 0–9", "Passed", *COLUMNS)
    excess_cm2 = {}
    for label, case in PHANTOM_CASES.items():
        results = run_seeds(*case)
        print_results(label, results)
        excess_cm2[label] = np.array([result.metrics["exposure_excess_cm2"] for result in results])
    tracking_ratio = max(excess_cm2["liver-mlc, track"] / excess_cm2["liver-mlc, static"])
    prediction_ratio = max(excess_cm2["mr-linac-mlc"] / excess_cm2["mr-linac-mlc, no prediction"])
    print(
        f"\nOn the worst seed, the excess with tracking is {tracking_ratio:.1%} of that with a"
        f" static field.\nAt MR-linac delays, the excess with prediction is {prediction_ratio:.0%}"
        " of that without it."
    )


def compare_on_plans(plan_directory, trace_path):
    """Print the first beam of each plan in `plan_directory`, under the trace at `trace_path`."""
    print_header("Plan and strategy", "Passed", *COLUMNS)
    breathing = {"kind": "trace", "file": trace_path, "axes": "LSA"}
    for plan_path in sorted(Path(plan_directory).glob("*.dcm")):
        for kind in ("track", "gate", "static"):
            overrides = {"plan.file": plan_path, "breathing": breathing, "controller.kind": kind}
            print_results(f"{plan_path.stem}, {kind}", run_seeds("liver-mlc", overrides, SEEDS[:3]))


if __name__ == "__main__":
    compare_on_phantom()
    if sys.argv[1:]:
        compare_on_plans(*sys.argv[1:])
