"""Evaluate the claims of the manifold paper against the measurements."""

from collections.abc import Sequence

from hil.studies.reproduction.common import (
    Claim,
    Samples,
    compute_paired_p_value,
    evaluate_claim,
    evaluate_superiority,
)
from hil.studies.reproduction.manifold.experiment import (
    DEFAULT,
    METHODS,
    PAPER,
    PER_SLICE_METHODS,
    SIMILARITY,
)

PAPER_SUBJECT_COUNT = 8


def evaluate_manifold_claims(samples: Samples, switching_index: int) -> list[Claim]:
    """Evaluate each claim on the per-subject `samples`.

    `switching_index` is the subject who switches between chest and belly breathing.
    """
    dice, centroid_mm = samples["dice_2d"][PAPER], samples["centroid_2d_mm"][PAPER]
    inference_dice, true_dice = samples["dice_3d_own"][PAPER], samples["dice_3d"][PAPER]
    return [
        evaluate_claim(
            "Fig. 3",
            "The 2D Dice reaches 0.84, and the centroid error is at most 1.74 mm.",
            dice.mean() >= 0.84 and centroid_mm.mean() <= 1.74,
            f"{dice.mean():.3f} and {centroid_mm.mean():.2f} mm.",
        ),
        evaluate_superiority(
            "Fig. 3",
            "The method beats AR, extrapolation and none.",
            *_compare_in_2d(samples, PAPER, PER_SLICE_METHODS),
        ),
        evaluate_superiority(
            "Fig. 3",
            "Image similarity does better still in 2D.",
            *_compare_in_2d(samples, SIMILARITY, [PAPER]),
        ),
        evaluate_claim(
            "Table 1",
            "The 3D Dice against the method's own inference reaches 0.87.",
            inference_dice.mean() >= 0.87,
            f"{inference_dice.mean():.3f}. Against the true volume it is {true_dice.mean():.3f}.",
        ),
        evaluate_claim(
            "Discussion",
            "It does worst in the subject who switches between chest and belly breathing.",
            dice.argmin() == switching_index,
            f"Subject {switching_index + 1} has a 2D Dice of {dice[switching_index]:.3f}; "
            f"the lowest is subject {dice.argmin() + 1}'s {dice.min():.3f}.",
            # In a smaller cohort than the paper's, that subject is too often the worst by chance.
            0 if len(dice) >= PAPER_SUBJECT_COUNT else 1 / len(dice),
        ),
        evaluate_superiority(
            "hil",
            "hil's default beats the paper's method and all four benchmarks in 2D.",
            *_compare_in_2d(samples, DEFAULT, METHODS[1:]),
        ),
    ]


def _compare_in_2d(
    samples: Samples, method: str, baselines: Sequence[str]
) -> tuple[list[tuple[object, float]], str]:
    """Test `method` against each of `baselines` on Dice and centroid error, paired by subject.

    Return (is better, p-value) for each test, and the evidence in words.
    """
    dice, centroid_mm = samples["dice_2d"], samples["centroid_2d_mm"]
    best_dice = max(dice[baseline].mean() for baseline in baselines)
    best_mm = min(centroid_mm[baseline].mean() for baseline in baselines)
    comparisons: list[tuple[object, float]] = [
        (
            sign * (scores[method] - scores[baseline]).mean() > 0,
            compute_paired_p_value(scores[method], scores[baseline]),
        )
        for scores, sign in ((dice, 1), (centroid_mm, -1))
        for baseline in baselines
    ]
    evidence = (
        f"Dice {dice[method].mean():.3f} against {best_dice:.3f}, and "
        f"{centroid_mm[method].mean():.2f} against {best_mm:.2f} mm, for the best other method. "
        f"The largest p of the paired t-tests is {max(p for _, p in comparisons):.2g}."
    )
    return comparisons, evidence
