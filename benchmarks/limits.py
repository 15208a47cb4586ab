"""Measure the default methods in the conditions where they are weakest, on ten anatomies.

python benchmarks/limits.py
"""

import numpy as np
from common import SEEDS, format_mean_and_range, print_header, print_row, run_scenario

ONE_MINUTE = {"duration_s": 60}
SLICE_NORMAL = np.array([0, 1, -0.3]) / np.hypot(1, 0.3)


def build_shift_overrides(distance_mm):
    """Return the overrides for a bulk shift of `distance_mm` out of the slice, in mid-treatment."""
    event = {"kind": "bulk-shift", "at_s": 41, "by_mm": (distance_mm * SLICE_NORMAL).tolist()}
    return ONE_MINUTE | {"events": [event]}


CASES = {  # label: scenario, overrides, metric
    **{
        f"A lesion of {diameter_mm} mm": (
            "liver-hifu",
            ONE_MINUTE | {"anatomy.lesion_diameter_mm": diameter_mm},
            "error_mm_rms",
        )
        for diameter_mm in (20, 40, 60)
    },
    **{
        f"A shift of {distance_mm} mm out of the slice, halfway through treatment": (
            "liver-hifu",
            build_shift_overrides(distance_mm),
            "duty_cycle",
        )
        for distance_mm in (1, 2, 3)
    },
    "MLC leaves that travel across the motion": (
        "liver-mlc",
        ONE_MINUTE | {"aperture.collimator_deg": 0},
        "error_mm_rms",
    ),
    **{
        f"The latency test, on a sinusoid of {2 * amplitude_mm} mm peak to peak": (
            "latency-test",
            {"duration_s": 41, "breathing.amplitude_mm": amplitude_mm},
            "lag_mismatch_ms",
        )
        for amplitude_mm in (10, 4)
    },
}


def main():
    """Print the metric of each case, over the subjects."""
    print_header("Subjects 0–9, each with its own seed", "Metric", "Mean (range)")
    for label, (scenario, overrides, metric) in CASES.items():
        values = [
            run_scenario(scenario, overrides | {"anatomy.subject": seed}, seed).metrics[metric]
            for seed in SEEDS
        ]
        print_row(label, f"`{metric}`", format_mean_and_range(values))


if __name__ == "__main__":
    main()
