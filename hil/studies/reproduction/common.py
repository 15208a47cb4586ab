"""What both reproductions use: the phantom cohort, claims, the result and its bar charts."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from matplotlib.axes import Axes
from scipy import stats

from hil.notebook import NotebookDisplay
from hil.recording.output_directory import ResultWriter
from hil.recording.tables import write_csv
from hil_drivers.core.arrays import FloatArray
from hil_simulators.noise import create_rng


def build_subject_overrides(index: int, seed: int, duration_s: float) -> dict[str, object]:
    """Return the scenario overrides for subject `index` of the cohort with `seed`.

    Breathing depth is 11 ± 4.5 mm across the cohort, as in the livers of the direct-PCA paper.
    """
    rng = create_rng(seed, f"subject {index}")
    return {
        "seed": int(rng.integers(2**31)),
        "duration_s": duration_s,
        "anatomy.subject": index,
        "breathing.depth_mm": float(np.clip(rng.normal(11, 4.5), 4, 20)),
        "breathing.period_s": float(rng.uniform(3, 6)),
    }


SIGNIFICANCE_LEVEL = 0.05

type ClaimStatus = Literal["held", "did not hold", "not shown", "not assessed"]
type Samples = Mapping[str, Mapping[str, FloatArray]]  # by measure and method; per subject or block


@dataclass(frozen=True)
class Claim:
    """A statement in a paper, with its figure or section as `source`, and the outcome here."""

    source: str
    text: str
    status: ClaimStatus
    evidence: str


@dataclass(frozen=True)
class Reproduction(NotebookDisplay):
    """The result of `hil.reproduce`, with the output directory as `folder`."""

    folder: Path
    claims: list[Claim]
    metrics: dict[str, dict[str, float]]  # the mean by measure and method


def evaluate_claim(
    source: str, text: str, is_consistent: object, evidence: str, p_value: float = 0
) -> Claim:
    """Return the claim `text`, made in `source`, with its status and `evidence`.

    The status is "did not hold" if `is_consistent` is false. Otherwise it is "held" if `p_value`
    is significant, and "not shown" if it is not.
    """
    status: ClaimStatus = "held" if p_value < SIGNIFICANCE_LEVEL else "not shown"
    return Claim(source, text, status if is_consistent else "did not hold", evidence)


def evaluate_superiority(
    source: str, text: str, comparisons: Sequence[tuple[object, float]], evidence: str
) -> Claim:
    """Evaluate a claim about means from its `comparisons`, each as (is favourable, p-value).

    It held if all are significantly favourable, and did not hold if any is significantly adverse.
    """
    is_refuted = any(
        p < SIGNIFICANCE_LEVEL for is_favourable, p in comparisons if not is_favourable
    )
    max_p_value = np.max([p for _, p in comparisons])
    return evaluate_claim(source, text, not is_refuted, evidence, max_p_value)


def compute_paired_p_value(first: FloatArray, second: FloatArray) -> float:
    """Return the two-sided p-value of a paired t-test of `first` against `second`."""
    return float(stats.ttest_rel(first, second).pvalue)


def save_reproduction(
    writer: ResultWriter, claims: list[Claim], samples: Samples, unit: str
) -> Reproduction:
    """Write `samples` to results.csv, and `claims` and the means to the summary of `writer`.

    `unit` is the name of the column that numbers the samples: subject or block.
    """
    rows = (
        {unit: number, "measure": measure, "method": method, "value": f"{value:.4f}"}
        for measure, methods in samples.items()
        for method, values in methods.items()
        for number, value in enumerate(values, 1)
    )
    write_csv(writer.directory / "results.csv", [unit, "measure", "method", "value"], rows)
    means = {
        measure: {method: float(values.mean()) for method, values in methods.items()}
        for measure, methods in samples.items()
    }
    writer.write_summary(claims=list(map(asdict, claims)), metrics=means)
    return Reproduction(writer.directory, claims, means)


def draw_grouped_bars(
    panel: Axes,
    methods: Mapping[str, FloatArray],
    tick_labels: list[str],
    colours: Mapping[str, str],
) -> None:
    """Draw on `panel` one group of bars per tick label, with one bar for each of `methods`."""
    width, ticks = 0.8 / len(methods), np.arange(len(tick_labels))
    for i, (name, values) in enumerate(methods.items()):
        panel.bar(ticks - 0.4 + (i + 0.5) * width, values, width, color=colours[name], label=name)
    panel.set_xticks(ticks, tick_labels)
    panel.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=6, frameon=False)
