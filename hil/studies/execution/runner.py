"""Run each variant of a study once on each seed, with a journal from which the study resumes."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, Self

from filelock import FileLock, Timeout

from hil.errors import InputError
from hil.recording.output_directory import create_output_directory, write_summary
from hil.recording.redaction import PathRedactor
from hil.studies.execution.backends import (
    SubmitJob,
    connect_cluster,
    run_in_process,
    start_worker_pool,
)
from hil.studies.execution.inputs import (
    MISSING_FILE_HASH,
    FileHashes,
    clear_hash_cache,
    find_changed_input,
    hash_inputs,
)
from hil.studies.execution.jobs import DEFAULT_CALL_TIMEOUT_S, AbortCause, JobOutcome, StudyJob
from hil.studies.execution.variants import ScenarioVariant

JOURNAL_NAME, LOCK_NAME = "journal.jsonl", ".journal.lock"
NEW_DIRECTORY_ADVICE = "Give `out` a new or empty directory."


class StudyJournal:
    """A JSON line that identifies the study, then one for each run. Memory holds only offsets.

    Each line has the hashes of the inputs that no earlier line has. `input_hashes` is their union.
    """

    def __init__(self, file: BinaryIO, study_id: str, input_hashes: FileHashes) -> None:
        self._file, self._offsets = file, dict[str, int]()
        file.seek(0)
        if not (header := file.readline()).endswith(b"\n"):
            file.truncate(0)
            header = self._append_entry({"study": study_id, "inputs": input_hashes})
        self.input_hashes = input_hashes | _parse_header(header, study_id, Path(file.name))
        offset = file.seek(len(header))
        for line in file:
            if not line.endswith(b"\n"):
                break
            with suppress(ValueError, KeyError, TypeError):  # a damaged line's run is repeated
                entry = json.loads(line)
                self.input_hashes |= entry["inputs"]
                if _parse_outcome(entry).abort_cause in (None, AbortCause.SCENARIO):
                    self._offsets[entry["run"]] = offset
            offset += len(line)
        file.truncate(offset)

    def __contains__(self, run_id: str) -> bool:
        return run_id in self._offsets

    def __getitem__(self, run_id: str) -> JobOutcome:
        self._file.seek(self._offsets[run_id])
        return _parse_outcome(json.loads(self._file.readline()))

    def add_outcome(self, run_id: str, outcome: JobOutcome) -> None:
        """Write the `outcome` of `run_id` to disk, with the inputs that it was first to read."""
        fields = asdict(outcome)
        new = {k: v for k, v in fields.pop("input_hashes").items() if k not in self.input_hashes}
        offset = self._file.seek(0, os.SEEK_END)
        self._append_entry({"run": run_id, "outcome": fields, "inputs": new})
        self._offsets[run_id] = offset
        self.input_hashes |= new

    def _append_entry(self, entry: dict[str, Any]) -> bytes:
        self._file.write(line := json.dumps(entry).encode() + b"\n")
        self._file.flush()
        return line


@contextmanager
def open_journal(
    directory: Path, study_id: str, input_hashes: FileHashes
) -> Iterator[StudyJournal]:
    """Lock and open the journal in `directory`, or start one with `study_id` and `input_hashes`.

    Raises `InputError` if it is locked, belongs to another study, or has an input that changed.
    """
    with (directory / JOURNAL_NAME).open("a+b") as file, ExitStack() as stack:
        try:
            stack.enter_context(FileLock(directory / LOCK_NAME, timeout=0))
        except Timeout:
            raise InputError(f"A study is running in {directory} already.") from None
        except OSError, NotImplementedError:  # some network file systems have no locks
            pass
        journal = StudyJournal(file, study_id, input_hashes)
        if changed := find_changed_input(journal.input_hashes):
            raise InputError(
                f"{changed} has changed since the study in {directory} began. "
                f"{NEW_DIRECTORY_ADVICE}"
            )
        yield journal


def _parse_header(line: bytes, study_id: str, path: Path) -> FileHashes:
    """Return the input hashes in the journal's first `line`, which must hold `study_id`."""
    try:
        header = json.loads(line)
        stored_id, input_hashes = header["study"], dict(header["inputs"])
    except ValueError, KeyError, TypeError:
        raise InputError(f"{path} is damaged. {NEW_DIRECTORY_ADVICE}") from None
    if stored_id != study_id:
        raise InputError(
            f"{path.parent} holds a different study: its scenario, values, seeds or plug-in "
            f"classes differ. {NEW_DIRECTORY_ADVICE}"
        )
    return input_hashes


def _parse_outcome(entry: dict[str, Any]) -> JobOutcome:
    cause = entry["outcome"]["abort_cause"]
    return JobOutcome(**entry["outcome"] | {"abort_cause": cause and AbortCause(cause)})


MAX_PENDING_JOBS = 1000
MAX_CALL_TIMEOUT_S = 1_000_000


@dataclass(frozen=True, kw_only=True)
class ExecutionSettings:
    """Where a study runs and which files it keeps. No setting changes a finished run's result."""

    workers: int | None = None  # by default one for each core; with 0, this process
    scheduler: str | None = None  # the address of a Dask scheduler
    patience_s: float = DEFAULT_CALL_TIMEOUT_S  # the timeout of one call in a worker
    keep_runs: bool = False
    out: str | Path | None = None
    progress: Callable[[float], None] | None = None  # receives the fraction completed

    def __post_init__(self) -> None:
        if self.workers is not None and self.scheduler:
            raise InputError("A cluster has its own workers; keep `workers` or `scheduler`.")
        if (self.workers or 0) < 0:
            raise InputError(f"`workers` cannot be negative, got {self.workers}.")
        if not 1 <= self.patience_s <= MAX_CALL_TIMEOUT_S:
            raise InputError(
                f"`patience_s` must be from 1 to {MAX_CALL_TIMEOUT_S:,}, got {self.patience_s:g}."
            )


@dataclass
class StudyRunner:
    """Submits the jobs that the journal lacks, and reads the outcomes of all jobs from it."""

    output_directory: Path
    seeds: range
    _journal: StudyJournal
    _submit_job: SubmitJob
    _settings: ExecutionSettings
    _finished_runs: set[str] = field(default_factory=set)  # for the progress
    _redactor: PathRedactor | None = None  # None after a run, which may have read new inputs

    @property
    def input_hashes(self) -> FileHashes:
        """The version of hil, and the hash of every input that a run has read."""
        return self._journal.input_hashes

    def replace_seeds(self, seeds: range) -> Self:
        """Return a runner for other `seeds`, with the same journal, workers and progress."""
        return replace(self, seeds=seeds, _redactor=None)

    def run_variants(
        self, variants: Sequence[ScenarioVariant], expected_count: float | None = None
    ) -> None:
        """Finish every seed of `variants`. Progress is relative to `expected_count` variants.

        Raises `OSError` if the disk is full, and `InputError` if an input changes.
        """
        total_count = (expected_count or len(variants)) * len(self.seeds)
        pending: dict[Future[JobOutcome], StudyJob] = {}
        for job in self._iter_jobs({variant.digest: variant for variant in variants}.values()):
            if job.run_id in self._journal:
                self._finished_runs.add(job.run_id)
            else:
                pending[self._submit_job(job)] = job
                self._collect_outcomes(pending, total_count, len(pending) >= MAX_PENDING_JOBS)
        while pending:
            self._collect_outcomes(pending, total_count, block=True)

    def iter_outcomes(
        self, variants: Iterable[ScenarioVariant]
    ) -> Iterator[tuple[StudyJob, JobOutcome]]:
        """Yield each finished job of `variants` and its outcome, with directory names redacted."""
        if self._redactor is None:
            self._redactor = PathRedactor([*self.input_hashes, self.output_directory.resolve()])
        redact = self._redactor.redact_text
        for job in self._iter_jobs(variants):
            outcome = self._journal[job.run_id]
            notes = list(map(redact, outcome.notes))
            yield job, replace(outcome, notes=notes, error_message=redact(outcome.error_message))

    def get_outcomes(self, *variants: ScenarioVariant) -> list[JobOutcome]:
        """Return the outcomes of `variants`, with the seed changing fastest."""
        return [outcome for _, outcome in self.iter_outcomes(variants)]

    def require_valid_input(self, variants: Sequence[ScenarioVariant]) -> None:
        """Raise the first run's `InputError` if every run of `variants` was refused."""
        causes = (outcome.abort_cause for _, outcome in self.iter_outcomes(variants))
        if all(cause is AbortCause.INVALID_INPUT for cause in causes):
            raise InputError(self._journal[next(self._iter_jobs(variants)).run_id].error_message)

    def _iter_jobs(self, variants: Iterable[ScenarioVariant]) -> Iterator[StudyJob]:
        settings = self._settings
        runs_directory = self.output_directory.resolve() / "runs" if settings.keep_runs else None
        for variant in variants:
            for seed in self.seeds:
                yield StudyJob(variant, seed, runs_directory, settings.patience_s)

    def _collect_outcomes(
        self, pending: dict[Future[JobOutcome], StudyJob], total_count: float, block: bool
    ) -> None:
        """Move the finished jobs from `pending` to the journal. With `block`, wait for one."""
        fatal_error: BaseException | None = None
        for future in wait(pending, None if block else 0, FIRST_COMPLETED).done:
            if error := future.exception():  # raised once the other finished jobs are saved
                fatal_error = error
                continue
            outcome = future.result()
            if outcome.abort_cause is AbortCause.DISK_FULL:
                fatal_error = OSError(f"A run could not write its files: {outcome.error_message}")
                continue
            self._check_inputs(outcome)
            self._journal.add_outcome(run_id := pending.pop(future).run_id, outcome)
            self._finished_runs.add(run_id)
            self._redactor = None
            if self._settings.progress:
                self._settings.progress(min(len(self._finished_runs) / total_count, 1))
        if fatal_error:
            raise fatal_error

    def _check_inputs(self, outcome: JobOutcome) -> None:
        if changed := find_changed_input(self.input_hashes):
            raise InputError(f"{changed} changed during the study. Restore it to resume.")
        if changed := find_changed_input(outcome.input_hashes):
            raise InputError(
                f"{changed} differs from what a run read: it changed during the study, or differs "
                "on a worker. If it is a module, restart the process that imported it."
            )


@contextmanager
def start_study(
    kind: str,
    variants: Sequence[ScenarioVariant],
    seed_count: int,
    execution: Mapping[str, Any],
    *parameters: object,
) -> Iterator[StudyRunner]:
    """Begin a study of `variants` on `seed_count` seeds, or resume the one in its `out`.

    `execution` has fields of `ExecutionSettings`. `kind` and `parameters` are the other values that
    a resumed study must have in common with it.
    """
    settings = ExecutionSettings(**execution)
    seeds = variants[0].list_seeds(seed_count)
    clear_hash_cache()
    hashes = hash_inputs(dict.fromkeys(path for v in variants for path in v.input_paths))
    if missing := [path for path in hashes if hashes[path] == MISSING_FILE_HASH]:
        raise InputError(f"{missing[0]}: no such file; check the path.")
    for variant in variants if settings.workers != 0 else ():
        for plugin in variant.classes.values():
            _ = plugin.payload  # raises before anything is written
    points = [(variant.labels, variant.digest) for variant in variants]
    identity = [kind, seed_count, settings.keep_runs, parameters, points]
    study_id = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
    address, out = settings.scheduler, settings.out
    worker_count = settings.workers or os.process_cpu_count() or 1
    with connect_cluster(address, hashes) if address else nullcontext(run_in_process) as submit_job:
        directory = (
            Path(out)
            if out and Path(out, JOURNAL_NAME).is_file()
            else create_output_directory(out, f"{variants[0].name}-{kind}")
        )
        try:
            with open_journal(directory, study_id, hashes) as journal, ExitStack() as stack:
                if not address and settings.workers != 0:
                    submit_job = stack.enter_context(
                        start_worker_pool(worker_count, directory / "scratch")
                    )
                write_summary(directory, {"study": kind, "verdict": "aborted"})
                yield StudyRunner(directory, seeds, journal, submit_job, settings)
        except (KeyboardInterrupt, OSError) as error:
            error.add_note(f"To resume, repeat the study with `out` {directory}.")
            raise
