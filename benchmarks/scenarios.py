"""Measure the closed loop's accuracy on the phantom, under patient events, and on real cines.

python benchmarks/scenarios.py [CINES]    # the directory with liver-a to liver-d and their tracks
"""

import sys
from pathlib import Path

from common import (
    format_mean_and_range,
    format_pass_count,
    print_header,
    print_row,
    run_scenario,
    run_seeds,
)

from hil_scenarios.config.loader import load_scenario

COLUMNS = ("Passed", "Residual error, mm RMS", "Duty cycle, %", "Over 3 mm, %", "Over 3 mm, s")
VARIANTS = (  # one override of liver-hifu each
    ("predictor.kind", "linear"),
    ("predictor.kind", "hold"),
    ("controller.kind", "static"),
    ("estimator.kind", "truth"),
)
EVENTS = {
    "cough": "{kind: cough, at_s: 70}",
    "breath hold, 10 s": "{kind: breath-hold, at_s: 70, duration_s: 10, level: inhale}",
    "bulk shift, 5 mm (0.9 mm out of the slice)": "{kind: bulk-shift, at_s: 70}",
    "bulk shift, 9 mm sideways": "{kind: bulk-shift, at_s: 70, by_mm: [9, 0, 0]}",
    "bulk shift, 5 mm out of the slice": "{kind: bulk-shift, at_s: 70, by_mm: [0, 5, 0]}",
    "bulk shift, 10 mm to the head (2.9 mm out of the slice)": (
        "{kind: bulk-shift, at_s: 70, by_mm: [0, 0, 10]}"
    ),
    "drift, 3 mm": "{kind: drift, at_s: 70}",
    "change from chest to belly breathing": "{kind: pattern-change, at_s: 70}",
}
VESSEL_COUNTS = {"liver-a": 8, "liver-b.npz": 2, "liver-c.npz": 3, "liver-d.npz": 5}


def compute_column_values(result):
    """Return the value of each of `COLUMNS`, apart from "Passed", for `result`."""
    metrics = result.metrics
    over_3mm_fraction, duty_cycle = metrics["error_over_3mm_share"], metrics["duty_cycle"]
    learning = load_scenario(result.scenario).learning  # no row overrides this section
    treatment_start_s = learning.duration_s + learning.budget_ms / 1000
    beam_on_s = (metrics["simulated_s"] - treatment_start_s) * duty_cycle
    over_3mm_s = over_3mm_fraction * (beam_on_s * metrics.get("scored_share", 1))
    return metrics["error_mm_rms"], 100 * duty_cycle, 100 * over_3mm_fraction, over_3mm_s


def print_results(label, results):
    """Print the row `label`, with the mean and the range of each column over `results`."""
    columns = zip(*map(compute_column_values, results), strict=True)
    print_row(label, format_pass_count(results), *map(format_mean_and_range, columns))


def measure_phantom_scenarios():
    """Print `liver-hifu`, its variants and the related scenarios, and then the latency test."""
    print_header("Seeds 0–9", *COLUMNS)
    print_results("liver-hifu", run_seeds("liver-hifu", {}))
    for key, kind in VARIANTS:
        print_results(f"{key}={kind}", run_seeds("liver-hifu", {key: kind}))
    for scenario in ("liver-hifu-gated", "liver-hifu-paper", "bench-phantom"):
        print_results(scenario, run_seeds(scenario, {}))
    results = run_seeds("latency-test", {})
    max_mismatch_ms = max(result.metrics["lag_mismatch_ms"] for result in results)
    print(
        f"\n`latency-test` passes on {format_pass_count(results)} seeds. The lag that it measures"
        f" differs from that implied by the event log by at most {max_mismatch_ms:.1f} ms."
    )


def measure_patient_events():
    """Print `liver-hifu` with each of `EVENTS`."""
    print_header("Event at 70 s", *COLUMNS)
    for label, event in EVENTS.items():
        print_results(label, run_seeds("liver-hifu", {"events": f"[{event}]"}))


def measure_cines(cine_directory):
    """Print `recorded-hifu` on each cine in `cine_directory`, with one run for each vessel."""
    print_header("Cine", *COLUMNS)
    for name, vessel_count in VESSEL_COUNTS.items():
        cine_path = cine_directory / name
        overrides = {
            "scanner.file": cine_path,
            "scanner.orientation": "sagittal",
            "reference.file": cine_directory / f"{cine_path.stem}-vessels.csv",
        }
        results = [
            run_scenario("recorded-hifu", overrides | {"reference.point": vessel})
            for vessel in range(vessel_count)
        ]
        print_results(cine_path.stem, results)


if __name__ == "__main__":
    measure_phantom_scenarios()
    measure_patient_events()
    if sys.argv[1:]:
        measure_cines(Path(sys.argv[1]))
