"""Measure 3D tracking from crossing planes, on patients' traces and under patient events.

python benchmarks/planes.py TRACES    # the directory with the subdirectories tumour and liver-kim
"""

import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from common import (
    SEEDS,
    format_mean_and_range,
    format_pass_count,
    print_header,
    print_row,
    run_scenario,
)

from scenarios import EVENTS

COLUMNS = ("Passed", "Residual error, mm RMS", "Duty cycle, %")
TRACE_VARIANTS = {  # label: scenario, overrides
    "liver-hifu-3d": ("liver-hifu-3d", {}),
    "without slice tracking": ("liver-hifu-3d", {"scanner.slice_tracking": False}),
    "liver-hifu, one tilted slice": ("liver-hifu", {}),
}
PHANTOM_VARIANTS = {  # label: overrides of liver-hifu-3d
    "no event": {},
    **{
        label.partition(" (")[0].replace("out of the slice", "to the back"): {
            "events": f"[{event}]"
        }
        for label, event in EVENTS.items()
    },
    "a lesion of 60 mm": {"anatomy.lesion_diameter_mm": 60},
}


def print_runs(pool, label, runs):
    """Print the row `label` for `runs`, which are the arguments of `run_scenario`, on `pool`."""
    results = list(pool.map(run_scenario, *zip(*runs, strict=True)))
    errors_mm = [result.metrics["error_mm_rms"] for result in results]
    duty_percent = [100 * result.metrics["duty_cycle"] for result in results]
    cells = format_mean_and_range(errors_mm), format_mean_and_range(duty_percent, 1)
    print_row(label, format_pass_count(results), *cells)


def main():
    """Print a table for the traces and one for the phantom's own breathing."""
    root = Path(sys.argv[1])
    files = sorted([*root.glob("tumour/*.txt"), *root.glob("liver-kim/*.txt")])
    traces = [{"breathing": {"kind": "trace", "file": str(f), "axes": "LSA"}} for f in files]
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        print_header(f"{len(files)} traces, each with its own seed", *COLUMNS)
        for label, (scenario, overrides) in TRACE_VARIANTS.items():
            runs = [(scenario, overrides | trace, seed) for seed, trace in enumerate(traces)]
            print_runs(pool, label, runs)
        print_header("`liver-hifu-3d`, seeds 0–9", *COLUMNS)
        for label, overrides in PHANTOM_VARIANTS.items():
            print_runs(pool, label, [("liver-hifu-3d", overrides, seed) for seed in SEEDS])


if __name__ == "__main__":
    main()
