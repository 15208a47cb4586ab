"""`hil.reproduce`: run the selected paper's experiments, and write the results."""

from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from hil.recording.output_directory import ResultWriter, validate_output_directory
from hil.runtime.closed_loop import ClosedLoop
from hil.studies.reproduction.common import Reproduction, save_reproduction
from hil.studies.reproduction.direct_pca.claims import (
    collect_error_samples,
    evaluate_direct_pca_claims,
)
from hil.studies.reproduction.direct_pca.experiments import (
    ESTIMATOR_FACTORIES,
    LEVEL_COUNTS,
    collect_sd_samples,
    compare_methods,
    measure_stabilities,
    sweep_modes_and_levels,
)
from hil.studies.reproduction.direct_pca.figures import (
    write_direct_pca_report,
)
from hil.studies.reproduction.direct_pca.subjects import (
    LEARNING_S,
    build_phantom_subject,
    build_recorded_subject,
)
from hil.studies.reproduction.manifold.study import reproduce_manifold
from hil_controllers.warm_up import compile_kernels
from hil_drivers.core.errors import InputError
from hil_drivers.core.jit import limit_blas_threads
from hil_drivers.core.options import suggest_choice, validate_options
from hil_drivers.io.cine.reader import Cine, CineOptions, read_cine

PAPER_DEFAULTS = {"direct-pca": (12, 120.0), "manifold": (8, 333.0)}  # subjects, duration_s
ERROR_MEASURES = ("agreement_mm", "accuracy_mm", "heating_mm")


@limit_blas_threads()
def reproduce(
    paper: str,
    cine: str | Path | None = None,
    *,
    point: Sequence[float] | None = None,
    subjects: int | None = None,
    duration_s: float | None = None,
    seed: int = 0,
    out: str | Path | None = None,
    progress: Callable[[float], None] | None = None,
    **cine_options: Any,
) -> Reproduction:
    """Repeat the experiments of `paper` on a cohort of phantoms, or direct-pca's on a `cine`.

    `subjects` and `duration_s` default to the paper's, and `seed` selects the cohort. `point` is
    the (row, col) to heat on the cine's first frame, and the centre of the ROI. `cine_options` are
    as in `hil.track`. The results are written to the directory `out`, and `progress` is called
    with the completed fraction.
    """
    if paper not in PAPER_DEFAULTS:
        raise InputError(
            f"There is no reproduction of {paper}; {suggest_choice(paper, PAPER_DEFAULTS)}"
        )
    subjects = PAPER_DEFAULTS[paper][0] if subjects is None else subjects
    duration_s = PAPER_DEFAULTS[paper][1] if duration_s is None else duration_s
    if not (2 <= subjects <= 100 and 5 <= duration_s <= 600 and seed >= 0):
        raise InputError(
            "`subjects` must be from 2 to 100, `duration_s` from 5 to 600 and `seed` at least 0; "
            f"got {subjects}, {duration_s:g} and {seed}."
        )
    if cine is None and any(value is not None for value in (point, *cine_options.values())):
        raise InputError("`point` and the options for reading a file need a cine.")
    validate_output_directory(out)
    progress = progress or (lambda _: None)
    if paper == "direct-pca":
        options = validate_options(CineOptions.model_validate, cine_options)
        recording = None if cine is None else read_cine(Path(cine), options)
        return _reproduce_direct_pca(recording, point, subjects, duration_s, seed, out, progress)
    if cine is not None:
        raise InputError(
            "The manifold paper is scored against true volumes, which only the phantom has. Omit "
            "the cine, or run the scenario recorded-hifu on it with estimator.kind=manifold."
        )
    return reproduce_manifold(subjects, duration_s, seed, out, progress)


def _reproduce_direct_pca(
    recording: Cine | None,
    point: Sequence[float] | None,
    subject_count: int,
    duration_s: float,
    seed: int,
    out: str | Path | None,
    progress: Callable[[float], None],
) -> Reproduction:
    """Run the experiments on `recording`, or on `subject_count` phantoms; see `hil.reproduce`."""
    provenance: dict[str, object]
    if recording is None:
        first_subject = build_phantom_subject(0, seed, duration_s)
        provenance = {"seed": seed, "subjects": subject_count}
    else:
        point_px = None if point is None else np.array(point, float)
        first_subject, subject_count = build_recorded_subject(recording, point_px, duration_s), 1
        provenance = {"inputs": {"cine": recording.sha256}}
        duration_s = min(duration_s, float(recording.times_s[-1]) - LEARNING_S)
    step_counter = count(1)

    def advance_progress() -> None:
        progress(next(step_counter) / (subject_count + 2 * len(LEVEL_COUNTS)))

    for build_estimator in ESTIMATOR_FACTORIES.values():
        compile_kernels(build_estimator())
    sweep, cohort, stabilities = sweep_modes_and_levels(first_subject, advance_progress), [], []
    for index in range(subject_count):
        subject = build_phantom_subject(index, seed, duration_s) if index else first_subject
        cohort.append(compare_methods(subject))
        stabilities.append(measure_stabilities(subject))
        advance_progress()

    with ClosedLoop("liver-hifu-paper", {"duration_s": 2}) as loop:
        loop.run_until(np.inf)
    samples = {measure: collect_error_samples(cohort, measure) for measure in ERROR_MEASURES}
    samples["temperature_sd_c"] = sd_c = collect_sd_samples(stabilities)
    claims = evaluate_direct_pca_claims(cohort, sweep, loop.result.metrics["latency_ms_max"], sd_c)
    writer = ResultWriter(
        out, "direct-pca", paper="direct-pca", **provenance, duration_s=duration_s
    )
    result = save_reproduction(writer, claims, samples, "subject" if len(cohort) > 1 else "block")
    write_direct_pca_report(result, samples, first_subject, cohort, sweep, stabilities[0])
    return result
