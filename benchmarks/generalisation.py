"""Tune the options of `direct-pca` leaving one person out, and score them on that person.

    python benchmarks/generalisation.py CINES

The clean error is for all of a person's vessels tracked together. The heated error is for each
vessel in turn, tracked alone under each of `LESIONS`. Tuning minimises the sum of the two.
"""

import sys

import numpy as np
from artefacts import heat_vessel, read_cases
from common import print_header, print_row

from hil_drivers.core.jit import limit_blas_threads

CANDIDATES = [{"alpha": alpha} for alpha in (0.35, 0.5, 0.7, 1.0)]
LESIONS = [
    {"fwhm_mm": 15},  # the direct-PCA paper's
    {"fwhm_mm": 10, "delay_count": 60, "ramp_count": 120},
    {"fwhm_mm": 22, "delay_count": 30, "ramp_count": 60},
]


def measure_candidates(case):
    """Return the (mean error in mm, fraction held) of each of `CANDIDATES` on `case`."""
    results = (case.measure_errors(**options) for options in CANDIDATES)
    return [(errors_mm.mean(), 1 - is_trusted.mean()) for errors_mm, is_trusted in results]


def measure_person(case):
    """Return the (1 + lesion, candidate, 2) results on `case`; the first is without a lesion."""
    heated = [
        np.mean(
            [measure_candidates(heat_vessel(v, **lesion)) for v in case.split_vessels()], axis=0
        )
        for lesion in LESIONS
    ]
    return np.array([measure_candidates(case), *heated])


def format_results(results):
    """Return the table cells for one candidate's (clean and each lesion, 2) `results`."""
    errors_mm, held_percent = results[:, 0], 100 * results[1:, 1].mean()
    return *(f"{mm:.3f}" for mm in (*errors_mm, errors_mm[1:].mean())), f"{held_percent:.1f}"


@limit_blas_threads()
def main(cine_directory):
    """Print each person's errors for the options that are best on the other people."""
    cases = read_cases(cine_directory)
    results = np.array([measure_person(case) for case in cases.values()])
    costs_mm = results[:, 0, :, 0] + results[:, 1:, :, 0].mean(axis=1)  # by person and candidate
    lesion_titles = [f"Lesion of {lesion['fwhm_mm']} mm" for lesion in LESIONS]
    print_header("Left out", "Tuned", "Clean, mm", *lesion_titles, "All lesions", "Held, heated, %")
    held_out = []
    for person, name in enumerate(cases):
        best = np.delete(costs_mm, person, axis=0).mean(axis=0).argmin()
        held_out.append(results[person, :, best])
        print_row(name, CANDIDATES[best], *format_results(held_out[-1]))
    print_row("Mean", "", *format_results(np.mean(held_out, axis=0)))
    for index, options in enumerate(CANDIDATES):
        print_row("Nobody", options, *format_results(results[:, :, index].mean(axis=0)))


if __name__ == "__main__":
    main(sys.argv[1])
