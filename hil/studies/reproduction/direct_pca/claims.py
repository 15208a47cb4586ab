"""Evaluate the claims of the direct-PCA paper against the measurements."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from hil.studies.reproduction.common import (
    Claim,
    compute_paired_p_value,
    evaluate_claim,
    evaluate_superiority,
)
from hil.studies.reproduction.direct_pca.experiments import (
    CONVERGED,
    DIRECT,
    FLOW,
    MINIMISATION,
    MethodComparison,
    ModeLevelSweep,
)
from hil.studies.reproduction.direct_pca.subjects import LEARNING_S, count_blocks
from hil_drivers.core.arrays import BoolArray, FloatArray


def collect_error_samples(
    cohort: Sequence[MethodComparison], measure: str
) -> dict[str, FloatArray]:
    """Return each method's mean of `measure` per subject, or per 10 s block if `cohort` has one."""
    errors_mm = getattr(cohort[0], measure)
    if len(cohort) > 1:
        return {m: np.array([getattr(s, measure)[m].mean() for s in cohort]) for m in errors_mm}
    block_count = count_blocks(cohort[0].frame_times_s)
    return {
        method: np.array([block.mean() for block in np.array_split(values_mm, block_count)])
        for method, values_mm in errors_mm.items()
    }


def evaluate_direct_pca_claims(
    cohort: Sequence[MethodComparison],
    sweep: ModeLevelSweep,
    latency_ms: float,
    temperature_sd_c: dict[str, FloatArray],
) -> list[Claim]:
    """Evaluate each claim on `cohort` and on the `sweep` of its first subject.

    `latency_ms` is the loop's with the paper's delays. `temperature_sd_c` holds each method's
    samples, and is empty without phase images.
    """
    unit = "subjects" if len(cohort) > 1 else "blocks"
    return [
        *_evaluate_modes(cohort),
        *_evaluate_sweep(sweep),
        *_evaluate_agreement(collect_error_samples(cohort, "agreement_mm"), unit),
        *_evaluate_speed(cohort, sweep, latency_ms),
        _evaluate_thermometry(temperature_sd_c, unit),
        *_evaluate_signal_loss(collect_error_samples(cohort, "heating_mm"), unit),
    ]


def _evaluate_modes(cohort: Sequence[MethodComparison]) -> list[Claim]:
    breathing_count = sum(subject.mode_labels[0] == "breathing" for subject in cohort)
    cardiac_count = sum("cardiac" in subject.mode_labels for subject in cohort)
    mode_counts = [subject.mode_count for subject in cohort]
    return [
        evaluate_claim(
            "Fig. 1",
            "The first mode is breathing.",
            breathing_count == len(cohort),
            f"In {breathing_count} of {len(cohort)} subject(s).",
        ),
        evaluate_claim(
            "Fig. 1",
            "A cardiac mode can be told apart.",
            cardiac_count > 0,
            f"Among the first eight modes in {cardiac_count} of {len(cohort)} subject(s).",
        ),
        evaluate_claim(
            "Fig. 3",
            "The spectral rule keeps at most 8 modes.",
            max(mode_counts) <= 8,
            f"It keeps {min(mode_counts)} to {max(mode_counts)}.",
        ),
    ]


def _evaluate_sweep(sweep: ModeLevelSweep) -> list[Claim]:
    is_learning = sweep.frame_times_s < LEARNING_S
    direct_mm, minimisation_mm = (
        sweep.agreement_mm[method][..., ~is_learning].mean(-1) for method in (DIRECT, MINIMISATION)
    )
    increase_mm = direct_mm[-1, -1] - sweep.agreement_mm[DIRECT][-1, -1, is_learning].mean()
    return [
        evaluate_claim(
            "Fig. 2",
            "The direct method's error falls with every added mode.",
            (np.diff(direct_mm[-1]) < 0).all(),
            f"For M = 1 to 8: {_format_errors(direct_mm[-1])}.",
        ),
        evaluate_claim(
            "Fig. 2",
            "Past a few modes, more make the minimisation worse.",
            minimisation_mm[0, -1] > 1.05 * minimisation_mm[0].min(),
            f"For M = 1 to 8: {_format_errors(minimisation_mm[0])}. Worse means by over 5 %.",
        ),
        evaluate_claim(
            "Fig. 2",
            "More levels help the direct method.",
            direct_mm[-1, -1] < 0.95 * direct_mm[0, -1],
            f"For 1 to 4 levels at M = 8: {_format_errors(direct_mm[:, -1])}.",
        ),
        evaluate_claim(
            "Fig. 2",
            "More levels hamper the minimisation.",
            minimisation_mm[-1, -1] > 1.05 * minimisation_mm[0, -1],
            f"For 1 to 4 levels at M = 8: {_format_errors(minimisation_mm[:, -1])}.",
        ),
        evaluate_claim(
            "Fig. 2",
            "After learning, the error grows by only about 0.05 mm.",
            increase_mm <= 0.1,
            f"By {increase_mm:.3f} mm at M = 8; up to 0.1 mm counts.",
        ),
    ]


def _evaluate_agreement(errors_mm: dict[str, FloatArray], unit: str) -> list[Claim]:
    is_lower, p_value, evidence = _compare_direct_method(errors_mm, MINIMISATION, unit)
    difference_mm = np.abs(errors_mm[DIRECT] - errors_mm[CONVERGED]).mean()
    *_, convergence_evidence = _compare_direct_method(errors_mm, CONVERGED, unit)
    return [
        evaluate_claim(
            "Fig. 3",
            "The direct method agrees with offline flow better than the minimisation, every time.",
            is_lower.all(),
            evidence,
            p_value,
        ),
        evaluate_claim(
            "Fig. 3",
            "One pass a level is comparable to iterating until convergence.",
            difference_mm <= 0.1 * errors_mm[CONVERGED].mean(),
            f"{convergence_evidence} Comparable means within 10 %.",
        ),
    ]


def _evaluate_speed(
    cohort: Sequence[MethodComparison], sweep: ModeLevelSweep, latency_ms: float
) -> list[Claim]:
    compute_ms = [sweep.compute_ms[method][-1] for method in (DIRECT, MINIMISATION)]
    medians_ms, iqrs_ms = np.median(compute_ms, axis=1), stats.iqr(compute_ms, axis=1)
    svd_s = max(subject.svd_s for subject in cohort)
    return [
        evaluate_claim(
            "Fig. 4",
            "The direct method is faster and steadier than the minimisation.",
            medians_ms[0] < medians_ms[1] and iqrs_ms[0] < iqrs_ms[1],
            f"At M = 8, medians of {medians_ms[0]:.2f} and {medians_ms[1]:.2f} ms, with "
            f"interquartile ranges of {iqrs_ms[0]:.2f} and {iqrs_ms[1]:.2f} ms.",
        ),
        evaluate_claim(
            "Fig. 4",
            "It takes at most 30 ms.",
            compute_ms[0].max() <= 30,
            f"At most {compute_ms[0].max():.1f} ms here.",
        ),
        evaluate_claim(
            "Results", "The SVD takes under 0.5 s.", svd_s < 0.5, f"At most {svd_s:.3f} s here."
        ),
        evaluate_claim(
            "Discussion",
            "Acquisition, transport and processing of 50, 10 and 30 ms make a latency of 80 ms.",
            latency_ms <= 80,
            f"The scenario liver-hifu-paper measures {latency_ms:g} ms.",
        ),
    ]


def _evaluate_thermometry(sd_c: dict[str, FloatArray], unit: str) -> Claim:
    text = "The direct method gives steadier temperatures than the minimisation, every time."
    if not sd_c:
        reason = "It needs the cine's phase, field strength and echo time."
        return Claim("Fig. 5", text, "not assessed", reason)
    is_lower, p_value, evidence = _compare_direct_method(sd_c, MINIMISATION, unit, value_unit="°C")
    evidence = f"SD over 75 % of the liver: {evidence} The paper gains 0.4 °C."
    return evaluate_claim("Fig. 5", text, is_lower.all(), evidence, p_value)


def _evaluate_signal_loss(errors_mm: dict[str, FloatArray], unit: str) -> list[Claim]:
    flow_mm, minimisation_mm, direct_mm = (errors_mm[m] for m in (FLOW, MINIMISATION, DIRECT))
    anova_p_value = stats.f_oneway(flow_mm, minimisation_mm, direct_mm).pvalue
    is_flow_worst = flow_mm > np.maximum(direct_mm, minimisation_mm)
    _, p_value, evidence = _compare_direct_method(errors_mm, MINIMISATION, unit, test_count=3)
    return [
        evaluate_claim(
            "Fig. 6",
            "Signal loss always disturbs Horn-Schunck flow most.",
            is_flow_worst.all(),
            f"In {is_flow_worst.sum()} of {len(flow_mm)} {unit}, by {flow_mm.mean():.2f} mm on "
            f"average; ANOVA p = {anova_p_value:.2g}.",
            anova_p_value,
        ),
        evaluate_superiority(
            "Fig. 6",
            "It disturbs the direct method less than the minimisation.",
            [(direct_mm.mean() < minimisation_mm.mean(), max(p_value, anova_p_value))],
            f"{evidence} The p is Bonferroni-corrected for three pairs.",
        ),
    ]


def _compare_direct_method(
    samples: dict[str, FloatArray],
    baseline: str,
    unit: str,
    test_count: int = 1,
    value_unit: str = "mm",
) -> tuple[BoolArray, float, str]:
    """Compare the direct method's `samples` with those of `baseline`, paired by `unit`.

    Return where it is lower, the p-value Bonferroni-corrected for `test_count`, and the evidence.
    """
    direct, other = samples[DIRECT], samples[baseline]
    is_lower, p_value = direct < other, min(compute_paired_p_value(direct, other) * test_count, 1)
    evidence = (
        f"{direct.mean():.3f} against {other.mean():.3f} {value_unit}, "
        f"lower in {is_lower.sum()} of {len(direct)} {unit}; paired t-test p = {p_value:.2g}."
    )
    return is_lower, p_value, evidence


def _format_errors(errors_mm: FloatArray) -> str:
    return ", ".join(f"{error:.3f}" for error in errors_mm) + " mm"
