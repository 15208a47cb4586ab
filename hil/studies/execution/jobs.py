"""One run of a study, and the outcome that is kept of it."""

import math
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from functools import cache
from pathlib import Path

from hil.errors import InputError, RunAbortedError, is_disk_full
from hil.metrics.registry import get_metrics
from hil.recording.result import Metrics, Result, Verdict
from hil.runtime.closed_loop import ClosedLoop
from hil.runtime.runner import run
from hil.studies.execution.inputs import (
    FileHashes,
    hash_imported_modules,
    hash_inputs,
    record_reads,
)
from hil.studies.execution.variants import ScenarioVariant
from hil_drivers.core.options import validate_options
from hil_scenarios.config.schema import Scenario

DEFAULT_CALL_TIMEOUT_S = 600  # ten times the largest budget that a scenario can give a call


class AbortCause(StrEnum):
    """Why a run has no result. Resuming retries every cause but `SCENARIO`."""

    SCENARIO = auto()  # the scenario or its plug-in raised an exception
    INVALID_INPUT = auto()
    HOST = auto()  # an OSError, a MemoryError, a dead worker or a call timeout
    DISK_FULL = auto()  # stops the study, since the remaining runs would fail too


@dataclass(frozen=True)
class StudyJob:
    """One variant on one seed. Its run directory is kept under `runs_directory`, if given."""

    variant: ScenarioVariant
    seed: int
    runs_directory: Path | None = None
    call_timeout_s: float = DEFAULT_CALL_TIMEOUT_S

    @property
    def run_id(self) -> str:
        """The run's key in the journal, and the name of its directory."""
        return f"{self.variant.digest}-{self.seed}"


@dataclass(frozen=True)
class JobOutcome:
    """A run's result. Only `host_metrics` and `failed_host_checks` depend on the computer."""

    metrics: Metrics = field(default_factory=dict)
    failed_checks: list[str] = field(default_factory=list)
    assessed_checks: dict[str, tuple[float | None, float]] = field(default_factory=dict)
    """The value and the limit of each check that was assessed."""
    host_metrics: Metrics = field(default_factory=dict)
    failed_host_checks: list[str] = field(default_factory=list)
    uses_truth: bool = False
    notes: list[str] = field(default_factory=list)
    abort_cause: AbortCause | None = None
    error_message: str = ""
    input_hashes: FileHashes = field(default_factory=dict)
    """The inputs as the run read them. The journal stores them once for all runs."""

    @property
    def verdict(self) -> Verdict:
        """The verdict without the host-dependent checks."""
        return "aborted" if self.abort_cause else "fail" if self.failed_checks else "pass"

    @property
    def is_timing_only(self) -> bool:
        """Whether the run passed without its targeting error being assessed."""
        return self.verdict == "pass" and "error" not in self.assessed_checks


WORKER_DIED = JobOutcome(abort_cause=AbortCause.HOST, error_message="Its worker process died.")


def execute_job(job: StudyJob) -> JobOutcome:
    """Run `job` and return its outcome, which reports any exception instead of raising it."""
    input_hashes = FileHashes()
    try:
        input_hashes |= hash_inputs(job.variant.input_paths)
        hashed_directories = tuple(f"{path}{os.sep}" for path in input_hashes)
        with record_reads() as files_read:
            try:
                outcome = _summarize_result(_run_scenario(job))
            except (Exception, SystemExit) as error:
                outcome = summarize_error(error)
        input_hashes |= {
            p: h for p, h in files_read.items() if not p.startswith(hashed_directories)
        }
        input_hashes |= hash_imported_modules(job.variant.plugin_files)
    except InputError as error:
        outcome = summarize_error(error)
    for plugin in job.variant.classes.values():  # its digest ignores unrelated edits to the script
        if plugin.source_file not in job.variant.input_paths:
            input_hashes.pop(str(plugin.source_file), None)
    return replace(outcome, input_hashes=input_hashes)


def summarize_error(error: BaseException) -> JobOutcome:
    """Return the outcome of a run that raised `error`, classified by its chain of causes."""
    chain = list(_walk_causes(error))
    for link in chain:
        if isinstance(link, OSError) and is_disk_full(link):
            return JobOutcome(
                abort_cause=AbortCause.DISK_FULL, error_message=os.strerror(link.errno or 0)
            )
    if isinstance(error, InputError):
        return JobOutcome(abort_cause=AbortCause.INVALID_INPUT, error_message=str(error))
    is_host_failure = any(isinstance(link, OSError | MemoryError) for link in chain)
    original = error.__cause__ if isinstance(error, RunAbortedError) else error
    return JobOutcome(
        abort_cause=AbortCause.HOST if is_host_failure else AbortCause.SCENARIO,
        error_message=f"{type(original).__name__}: {original}",
    )


@cache
def is_host_dependent(name: str) -> bool:
    """Return whether the check or metric `name` depends on the computer and its load."""
    metrics = [metric for metric in get_metrics().values() if metric.is_host_dependent]
    return any(name in (metric.name, metric.check and metric.check.name) for metric in metrics)


def _run_scenario(job: StudyJob) -> Result:
    data = job.variant.build_scenario_data() | {"seed": job.seed}
    scenario = validate_options(Scenario.model_validate, data)
    scenario.set_origin(job.variant.name, job.variant.stated_limits)
    if job.runs_directory:
        shutil.rmtree(out := job.runs_directory / job.run_id, ignore_errors=True)  # if interrupted
        return run(scenario, out=out, report=False)
    with ClosedLoop(scenario) as loop:
        loop.run_until(math.inf)
    return loop.result


def _summarize_result(result: Result) -> JobOutcome:
    failed = [check.name for check in result.checks if check.status == "fail"]
    return JobOutcome(
        metrics={k: v for k, v in result.metrics.items() if not is_host_dependent(k)},
        failed_checks=[name for name in failed if not is_host_dependent(name)],
        assessed_checks={
            check.name: (check.value, check.limit)
            for check in result.checks
            if check.status != "not-assessed" and not is_host_dependent(check.name)
        },
        host_metrics={k: v for k, v in result.metrics.items() if is_host_dependent(k)},
        failed_host_checks=list(filter(is_host_dependent, failed)),
        uses_truth=result.uses_truth,
        notes=result.notes,
    )


def _walk_causes(error: BaseException | None) -> Iterator[BaseException]:
    visited = set()
    while error and id(error) not in visited:
        visited.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
