"""Measure HIFU heating in the closed loop, by aiming strategy, power strategy and thermometer.

python benchmarks/ablation.py
"""

import numpy as np
from common import SEEDS, format_mean_and_range, has_passed, print_header, print_row, run_seeds

CONSTANT_POWER = {"power": {"kind": "constant", "power_w": 40, "too_hot_c": 60}}
AIMING_CASES = {  # overrides of liver-ablation
    "track": CONSTANT_POWER,
    "track, an array of ideal pistons": CONSTANT_POWER | {"array.narrowing": 1},
    "track, no compensation for steering loss": {
        "power": CONSTANT_POWER["power"] | {"max_compensation": 1}
    },
    "track, no prediction": CONSTANT_POWER | {"predictor.kind": "hold"},
    "gate within 2 mm": CONSTANT_POWER | {"controller.kind": "gate"},
    "static": CONSTANT_POWER | {"controller.kind": "static"},
}
AIMING_COLUMNS = {  # title: metric, decimals
    "Efficiency, equal delivered power": ("heating_efficiency", 3),
    "Efficiency, equal emitted power": ("heating_efficiency_emitted", 3),
    "True peak rise, °C": ("peak_rise_c", 1),
    "Ablated volume, mm³": ("lesion_mm3", 0),
}
SETPOINT_CASES = {  # label: scenario, overrides
    "liver-ablation": ("liver-ablation", {}),
    "the same, PID": ("liver-ablation", {"power": {"kind": "pid", "rise_c": 22, "ramp_s": 18}}),
    "the same, a rise of 27 °C in 10 s": (
        "liver-ablation",
        {"power.rise_c": 27, "power.ramp_s": 10},
    ),
    "the same, a 4 mm lesion": ("liver-ablation", {"anatomy.lesion_diameter_mm": 4}),
    "the same, 110 mm deep": ("liver-ablation", {"array.depth_mm": 110}),
    "the same, the paper's thermometry": ("liver-ablation", {"thermometry.kind": "paper"}),
    "the same, uncorrected thermometry": ("liver-ablation", {"thermometry.kind": "uncorrected"}),
    "liver-hyperthermia": ("liver-hyperthermia", {}),
}
SETPOINT_COLUMNS = {
    "Temperature error, °C RMS": ("temperature_error_c_rms", 2),
    "Efficiency, delivered": ("heating_efficiency", 3),
    "Efficiency, emitted": ("heating_efficiency_emitted", 3),
    "Coverage": ("target_coverage", 2),
}
# These cases run on ten seeds, and the others on three.
TEN_SEED_CASES = ("track", "liver-ablation", "the same, a 4 mm lesion", "liver-hyperthermia")


def run_case(label, scenario, overrides):
    """Return the results of `scenario` with `overrides`, on the seeds of the case `label`."""
    return run_seeds(scenario, overrides, SEEDS if label in TEN_SEED_CASES else SEEDS[:3])


def format_cell(results, metric, digits):
    """Return the mean and the range of `metric` over `results`, with `digits` decimals."""
    values = [result.metrics.get(metric, np.nan) for result in results]
    if missing_count := int(np.isnan(values).sum()):
        reason = "setpoint not reached" if metric == "temperature_error_c_rms" else "missing"
        return f"{reason} in {missing_count} of {len(values)}"
    return format_mean_and_range(values, digits)


def main():
    """Print the table of the aiming strategies, and that of temperature control."""
    print_header("40 W for 30 s", *AIMING_COLUMNS)
    for label, overrides in AIMING_CASES.items():
        results = run_case(label, "liver-ablation", overrides)
        print_row(label, *(format_cell(results, *column) for column in AIMING_COLUMNS.values()))

    print_header("Temperature control", "Fraction of runs passed", *SETPOINT_COLUMNS)
    for label, case in SETPOINT_CASES.items():
        results = run_case(label, *case)
        cells = (format_cell(results, *column) for column in SETPOINT_COLUMNS.values())
        print_row(label, f"{np.mean([*map(has_passed, results)]):.1f}", *cells)


if __name__ == "__main__":
    main()
