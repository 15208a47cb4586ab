"""Tests of `hil reproduce`, and of how the papers' claims are evaluated."""

import json

import numpy as np
import pytest

import hil
from hil.cli.app import main
from hil.studies.reproduction.direct_pca import experiments, figures
from hil.studies.reproduction.direct_pca.claims import evaluate_direct_pca_claims
from hil.studies.reproduction.direct_pca.experiments import (
    CONVERGED,
    DIRECT,
    FLOW,
    MINIMISATION,
    MethodComparison,
    ModeLevelSweep,
)
from hil.studies.reproduction.manifold.claims import evaluate_manifold_claims
from hil.studies.reproduction.manifold.experiment import DEFAULT, METHODS, PAPER, SIMILARITY


def test_reproduce_direct_pca_confirms_main_results_on_a_small_cohort(
    tmp_path, read_csv_rows, monkeypatch
):
    for module in (experiments, figures):  # only the end points of Fig. 2's curves
        monkeypatch.setattr(module, "MODE_COUNTS", (1, 8))
        monkeypatch.setattr(module, "LEVEL_COUNTS", (1, 4))
    arguments = "reproduce direct-pca --subjects 2 --duration-s 5 --out"
    assert main([*arguments.split(), str(tmp_path)]) == 0
    summary = json.loads((tmp_path / "summary.json").read_text())
    heating, agreement = summary["metrics"]["heating_mm"], summary["metrics"]["agreement_mm"]
    assert heating[FLOW] > 1 > 10 * heating[DIRECT]
    assert agreement[DIRECT] < 0.5
    assert "measures 90 ms" in str(summary["claims"])
    assert {row["subject"] for row in read_csv_rows(tmp_path / "results.csv")} == {"1", "2"}
    assert (tmp_path / "report.html").read_text().count("data:image/png") == 6
    sd_c = summary["metrics"]["temperature_sd_c"]
    assert sd_c["uncorrected"] > 2 * sd_c[DIRECT] > 1


@pytest.mark.parametrize("is_as_published", [True, False])
def test_each_direct_pca_claim_can_hold_and_fail(is_as_published):
    rng = np.random.default_rng(0)
    direct_mean, other_mean = (0.3, 0.8) if is_as_published else (0.8, 0.3)

    def sample_errors(**means):
        names = {"direct": DIRECT, "converged": CONVERGED, "other": MINIMISATION, "flow": FLOW}
        return {names[name]: rng.normal(mean, 0.02, 40) for name, mean in means.items()}

    cohort = [
        MethodComparison(
            mode_count=2 if is_as_published else 9,
            mode_labels=["breathing", "cardiac"] if is_as_published else ["noise"] * 8,
            svd_s=direct_mean,
            frame_times_s=np.arange(40),
            agreement_mm=sample_errors(direct=direct_mean, converged=0.3, other=other_mean),
            accuracy_mm={},
            heating_mm=sample_errors(direct=direct_mean, other=other_mean, flow=2 * other_mean),
        )
        for _ in range(6)
    ]
    rising = (1 + np.indices((4, 8)).sum(axis=0))[..., None] * np.array([1, 1.1])
    falling = 0.5 / rising
    curves, times_ms = [falling, rising], [np.linspace(1, 2, 9), np.linspace(20, 60, 9)]
    order = [DIRECT, MINIMISATION] if is_as_published else [MINIMISATION, DIRECT]
    sweep = ModeLevelSweep(
        np.array([5, 15]),
        dict(zip(order, curves, strict=True)),
        {name: [times] for name, times in zip(order, times_ms, strict=True)},
    )
    latency_ms, status = (80, "held") if is_as_published else (90, "did not hold")
    claims = evaluate_direct_pca_claims(
        cohort, sweep, latency_ms, sample_errors(direct=direct_mean, other=other_mean)
    )
    assert {claim.status for claim in claims} == {status}
    without_phase = evaluate_direct_pca_claims(cohort, sweep, latency_ms, {})
    assert [claim.source for claim in without_phase if claim.status == "not assessed"] == ["Fig. 5"]


def test_direct_pca_claims_are_not_shown_when_too_few_subjects_agree():
    def build_errors(scale):
        return {
            DIRECT: np.full(2, 0.1),
            CONVERGED: np.full(2, 0.11 * scale),
            MINIMISATION: np.full(2, 0.1 + scale),
            FLOW: np.full(2, 0.2 + scale),
        }

    cohort = [
        MethodComparison(
            2, ["breathing"], 0.1, np.arange(2), build_errors(scale), {}, build_errors(scale)
        )
        for scale in (0.01, 0.02, 5)
    ]
    sweep = ModeLevelSweep(
        np.array([5, 15]),
        dict.fromkeys((DIRECT, MINIMISATION), np.ones((4, 8, 2))),
        {DIRECT: [np.ones(2)], MINIMISATION: [np.ones(2)]},
    )
    sd_c = {DIRECT: np.ones(3), MINIMISATION: np.array([1.01, 1.02, 5])}
    claims = evaluate_direct_pca_claims(cohort, sweep, 80, sd_c)
    assert [
        claim.status
        for claim in claims
        if " p = " in claim.evidence and "One pass" not in claim.text
    ] == ["not shown"] * 4


@pytest.mark.parametrize(
    ("advantage", "expected_status"),
    [
        ([0.10, 0.11, 0.12], "held"),
        ([0.01, 0.02, 0.20], "not shown"),
        ([0.01, 0.02, -0.04], "not shown"),
        ([-0.10, -0.11, -0.12], "did not hold"),
    ],
)
def test_manifold_superiority_needs_significance_in_either_direction(advantage, expected_status):
    scores = {method: np.full(3, 0.7) for method in METHODS}
    scores[PAPER] = scores[PAPER] + advantage
    scores[DEFAULT], scores[SIMILARITY] = np.array([0.9, 0.92, 0.97]), np.array([0.8, 0.84, 0.81])
    samples = dict.fromkeys(("dice_2d", "dice_3d", "dice_3d_own"), scores)
    samples["centroid_2d_mm"] = {method: 1 - dice for method, dice in scores.items()}
    claims = evaluate_manifold_claims(samples, int(np.argmin(advantage)))
    assert claims[1].status == expected_status
    assert claims[4].status == "not shown"  # the worst of only three subjects


def test_reproduce_refuses_a_duration_too_short_for_paired_tests(make_sheet, tmp_path):
    cine = make_sheet(duration_s=41).save_cine(tmp_path / "cine.npz")
    with pytest.raises(hil.InputError, match="`duration_s` is 5"):
        hil.reproduce("direct-pca", cine, duration_s=5, out=tmp_path / "out")
