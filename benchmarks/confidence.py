"""Measure how often `direct-pca` is confident and wrong, with artefacts on the real cines.

python benchmarks/confidence.py CINES [DRAWS]    # DRAWS random artefacts of each kind per vessel
"""

import sys
from functools import partial

import numpy as np
from artefacts import add_band, erase_vessel, read_cases
from common import print_header, print_row

from hil_drivers.core.jit import limit_blas_threads

MAX_ERROR_MM, MAX_WRONG_PERCENT = 3, 2
SEED = 0


def draw_start_index(case, rng, is_late):
    """Return 0, or if `is_late` a random index from `rng` up to 120 frames after learning."""
    return case.learning_count + int(rng.integers(120)) if is_late else 0


def draw_band(case, rng, is_late, is_short=False):
    """Return `case` with a band drawn from `rng`: 30 to 120 mm long if `is_short`."""
    return add_band(
        case,
        draw_start_index(case, rng, is_late),
        width_mm=rng.uniform(4, 16),
        offset_mm=rng.uniform(-12, 12),
        angle_deg=rng.choice([0, 0, 90, rng.uniform(-90, 90)]),
        depth=rng.choice([0.5, 0.7, 0.85, 1]),
        is_gaussian=rng.random() < 0.5,
        length_mm=rng.uniform(30, 120) if is_short else np.inf,
    )


def draw_erasure(case, rng, is_stationary):
    """Return `case` with its vessel erased after learning, by a disc drawn from `rng`."""
    start_index = draw_start_index(case, rng, is_late=True)
    return erase_vessel(case, start_index, rng.uniform(8, 20), rng.random() < 0.5, is_stationary)


ARTEFACTS = {
    "Band, from the first frame": partial(draw_band, is_late=False),
    "Band, after learning": partial(draw_band, is_late=True),
    "Short band, from the first frame": partial(draw_band, is_late=False, is_short=True),
    "Short band, after learning": partial(draw_band, is_late=True, is_short=True),
    "Target erased by a moving disc": partial(draw_erasure, is_stationary=False),
    "Target erased by a stationary disc": partial(draw_erasure, is_stationary=True),
}


def score_case(case):
    """Return the percentages of trusted but wrong frames and of held frames, and the mean error."""
    errors_mm, is_trusted = case.measure_errors()
    is_wrong = is_trusted & (errors_mm > MAX_ERROR_MM)
    return 100 * is_wrong.mean(), 100 * (1 - is_trusted.mean()), errors_mm.mean()


def print_scores(label, cases_by_person):
    """Print the row `label`, for one iterable of cases for each person in `cases_by_person`."""
    scores = [np.array([score_case(case) for case in cases]) for cases in cases_by_person]
    means, wrong_percent = np.array([s.mean(axis=0) for s in scores]), np.vstack(scores)[:, 0]
    print_row(
        label,
        ", ".join(f"{value:.1f}" for value in means[:, 0]),
        f"{wrong_percent.max():.1f}",
        f"{np.sum(wrong_percent > MAX_WRONG_PERCENT)} of {len(wrong_percent)}",
        ", ".join(f"{value:.1f}" for value in means[:, 1]),
        f"{means[:, 2].mean():.2f}",
    )


@limit_blas_threads()
def main(cine_directory, draw_count=2):
    """Print the scores on the cines in `cine_directory`, with `draw_count` draws per vessel."""
    people = [case.split_vessels() for case in read_cases(cine_directory).values()]
    print_header(
        "Artefact",
        "Trusted and over 3 mm off in liver-a, b, c, d, %",
        "Worst run, %",
        "Runs over 2 %",
        "Held in liver-a, b, c, d, %",
        "Mean error, mm",
    )
    print_scores("None", people)
    rng = np.random.default_rng(SEED)
    for label, draw_artefact in ARTEFACTS.items():
        draw_case = partial(draw_artefact, rng=rng)
        print_scores(label, [map(draw_case, vessels * int(draw_count)) for vessels in people])


if __name__ == "__main__":
    main(*sys.argv[1:])
