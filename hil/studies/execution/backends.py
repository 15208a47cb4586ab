"""Run jobs in this process, in subprocesses or on a Dask cluster. `multiprocessing` would run the
user's script again in each worker, and its pools lose every pending job when one worker dies.
"""

import asyncio
import atexit
import logging
import os
import pickle
import shutil
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from subprocess import PIPE, Popen
from tempfile import TemporaryDirectory
from threading import Lock, get_ident
from typing import Any

from hil.errors import InputError
from hil.garbage_collection import collect_garbage
from hil.studies.execution.inputs import FileHashes, find_changed_input
from hil.studies.execution.jobs import WORKER_DIED, AbortCause, JobOutcome, StudyJob, execute_job
from hil.studies.execution.worker import find_hang_location, serve_jobs

SubmitJob = Callable[[StudyJob], Future[JobOutcome]]
THREAD_LIMIT_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
MAX_ATTEMPTS = 2


def run_in_process(job: StudyJob) -> Future[JobOutcome]:
    """Execute `job` in the calling thread, and return its completed future."""
    future: Future[JobOutcome] = Future()
    future.set_result(execute_job(job))
    collect_garbage()
    return future


@contextmanager
def start_worker_pool(worker_count: int, scratch_directory: Path) -> Iterator[SubmitJob]:
    """Yield a function that submits a job to one of `worker_count` processes.

    They start when first needed and serve many jobs. `scratch_directory` is removed at the end.
    """
    scratch_directory.mkdir(exist_ok=True)
    pool, threads = WorkerPool(scratch_directory), ThreadPoolExecutor(worker_count)
    try:
        yield lambda job: threads.submit(pool.run_job, job)
    finally:
        pool.close()
        threads.shutdown(cancel_futures=True)
        shutil.rmtree(scratch_directory, ignore_errors=True)


class WorkerPool:
    """A worker process for each thread that calls `run_job`."""

    def __init__(self, scratch_directory: Path) -> None:
        self._scratch_directory = scratch_directory.resolve()
        self._environment = os.environ | dict.fromkeys(THREAD_LIMIT_VARIABLES, "1")
        self._environment["PYTHONPATH"] = os.pathsep.join(map(str, sys.path))
        self._environment["TMPDIR"] = str(self._scratch_directory)
        self._workers_by_thread: dict[int, Popen[bytes]] = {}
        self._lock, self._is_closed = Lock(), False

    def run_job(self, job: StudyJob) -> JobOutcome:
        """Execute `job` in this thread's worker. If that dies, retry once in a new one."""
        for _ in range(MAX_ATTEMPTS):
            worker = self._get_worker()
            assert worker.stdin
            assert worker.stdout
            try:
                pickle.dump(job, worker.stdin)
                worker.stdin.flush()
                return pickle.load(worker.stdout)
            except OSError, EOFError, pickle.UnpicklingError:
                with self._lock:
                    _kill_worker(self._workers_by_thread.pop(get_ident(), worker))
            if location := find_hang_location(self._dump_file, job.variant.plugin_files):
                return JobOutcome(
                    abort_cause=AbortCause.HOST,
                    error_message=f"It hung at {location}: one call took over "
                    f"{job.call_timeout_s:g} s. If it needs that long, raise `patience_s`.",
                )
        return WORKER_DIED

    def close(self) -> None:
        """Kill all workers, and refuse further jobs."""
        with self._lock:
            self._is_closed = True
            while self._workers_by_thread:
                _kill_worker(self._workers_by_thread.popitem()[1])

    @property
    def _dump_file(self) -> Path:
        return self._scratch_directory / f"stacks-{get_ident()}.txt"

    def _get_worker(self) -> Popen[bytes]:
        with self._lock:
            if self._is_closed:
                raise RuntimeError("The worker pool is closed.")
            if get_ident() not in self._workers_by_thread:
                self._dump_file.unlink(missing_ok=True)
                self._workers_by_thread[get_ident()] = Popen(
                    [sys.executable, "-P", "-m", serve_jobs.__module__, self._dump_file],
                    stdin=PIPE,
                    stdout=PIPE,
                    env=self._environment,
                    process_group=0 if os.name == "posix" else None,  # Ctrl-C is for the study
                )
            return self._workers_by_thread[get_ident()]


def _kill_worker(worker: Popen[bytes]) -> None:
    with suppress(OSError), worker:
        worker.kill()


CONNECT_TIMEOUT_S, FIRST_WORKER_TIMEOUT_S = 10, 60
CANCELLED_MESSAGE = "The Dask cluster cancelled a run, or its scheduler was lost"


@contextmanager
def connect_cluster(address: str, input_hashes: FileHashes) -> Iterator[SubmitJob]:
    """Yield a function that submits a job to the Dask scheduler at `address`.

    Raises `InputError` unless its workers have the version of hil and the files in `input_hashes`.
    """
    logging.getLogger("distributed.client").addFilter(_is_reportable)
    with _create_client(address) as client:
        _check_workers(client, input_hashes)
        executor = client.get_executor(pure=False)
        yield partial(_submit_to_cluster, executor)


def _is_reportable(record: logging.LogRecord) -> bool:
    """Return False for the traceback that Dask logs if its client closes while it reconnects."""
    return not (record.exc_info and record.exc_info[0] is asyncio.CancelledError)


def _run_in_child_process(job: StudyJob) -> JobOutcome:
    """Execute `job` in a child of the Dask worker, which so outlives a crash or a hang."""
    return _get_resident_pool().run_job(job)


@cache
def _get_resident_pool() -> WorkerPool:
    scratch_directory = TemporaryDirectory()
    pool = WorkerPool(Path(scratch_directory.name))
    atexit.register(scratch_directory.cleanup)
    atexit.register(pool.close)
    return pool


def _create_client(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise InputError("`scheduler` needs Dask: pip install 'mr-hil[dask]'.") from None
    client_class: Any = Client  # its constructor has no types
    try:
        return client_class(address, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"`scheduler` {address}: no Dask scheduler there ({error}).") from None


def _check_workers(client: Any, input_hashes: FileHashes) -> None:
    try:
        client.wait_for_workers(1, timeout=FIRST_WORKER_TIMEOUT_S)
        changed_by_worker = client.run(find_changed_input, input_hashes)
    except Exception as error:
        raise InputError(
            f"`scheduler`: the cluster needs workers that have hil and the input files: {error}"
        ) from None
    for worker, changed in changed_by_worker.items():
        if changed:
            raise InputError(
                f"`scheduler`: {changed} is missing or differs on the worker {worker}."
            )


def _submit_to_cluster(executor: Executor, job: StudyJob) -> Future[JobOutcome]:
    """Submit `job` to `executor`. A killed worker aborts only that job.

    A cancelled job or a lost scheduler raises `ConnectionError`, at once or from the future.
    """
    from distributed import KilledWorker
    from distributed.client import ClosedClientError

    future: Future[JobOutcome] = Future()

    def forward_result(_: object) -> None:
        try:
            future.set_result(remote.result())
        except KilledWorker:
            future.set_result(WORKER_DIED)
        except CancelledError:
            future.set_exception(ConnectionError(CANCELLED_MESSAGE))
        except BaseException as error:
            future.set_exception(error)

    try:
        remote = executor.submit(_run_in_child_process, job)
    except ClosedClientError:
        raise ConnectionError(CANCELLED_MESSAGE) from None
    remote.add_done_callback(forward_result)
    return future
