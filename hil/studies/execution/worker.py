"""The main module of a worker process: it executes jobs from stdin, and exits if one call hangs (by
faulthandler's timer, which also fires while compiled code holds the GIL).
"""

import faulthandler
import os
import pickle
import re
import sys
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import dropwhile, filterfalse
from pathlib import Path
from threading import Event, Thread, get_ident
from types import FrameType

from hil.garbage_collection import collect_garbage
from hil.studies.execution.jobs import StudyJob, execute_job, summarize_error
from hil_scenarios.config.plugins import is_framework_frame

MAX_POLL_INTERVAL_S = 1  # between samples of the stack
PIPE_POLL_INTERVAL_S = 0.2
DUMPED_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


@contextmanager
def enforce_call_timeout(timeout_s: float, dump_file: Path) -> Iterator[None]:
    """Write the stacks to `dump_file` and exit if one call from this thread lasts `timeout_s`."""
    thread_id, finished = get_ident(), Event()
    interval_s = min(timeout_s / 10, MAX_POLL_INTERVAL_S)

    def poll_stack() -> None:
        previous_call = None
        while True:
            if (call := _find_current_call(sys._current_frames()[thread_id])) is not previous_call:
                faulthandler.dump_traceback_later(timeout_s + interval_s, file=file, exit=True)
            previous_call = call
            if finished.wait(interval_s):
                return

    with dump_file.open("w") as file:
        (poller := Thread(target=poll_stack, daemon=True)).start()
        try:
            yield
        finally:
            finished.set()
            poller.join()
            faulthandler.cancel_dump_traceback_later()


def find_hang_location(dump_file: Path, source_files: Collection[str]) -> str | None:
    """Return the innermost frame of `dump_file` in one of `source_files`, or else in any file.

    Return None if no timeout occurred.
    """
    main_thread = dump_file.read_text().rpartition("\nThread ")[2] if dump_file.exists() else ""
    frames = [(Path(file).name, *rest) for file, *rest in DUMPED_FRAME.findall(main_thread)]
    names = {Path(source).name for source in source_files}
    frames = [frame for frame in frames if frame[0] in names] or frames
    return "{}, line {}, in {}".format(*frames[0]) if frames else None


def _find_current_call(innermost: FrameType) -> FrameType:
    """Return the frame at which hil called other code, such as a plug-in's, or else `innermost`."""
    stack = reversed([frame for frame, _ in traceback.walk_stack(innermost)])
    from_hil_inwards = dropwhile(lambda frame: not is_framework_frame(frame), stack)
    return next(filterfalse(is_framework_frame, from_hil_inwards), innermost)


def serve_jobs(dump_file: Path) -> None:
    """Execute jobs until stdin closes. A call timeout writes the stacks to `dump_file`."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a plug-in must not read the requests
    os.dup2(2, 1)  # what it prints must not reach the replies
    if sys.platform != "win32":  # nor may its forks keep the study waiting for a reply
        os.register_at_fork(after_in_child=replies.close)
    while requests.peek():
        job: StudyJob = pickle.load(requests)
        try:
            with (
                exit_on_pipe_close(requests.fileno()),
                enforce_call_timeout(job.call_timeout_s, dump_file),
            ):
                outcome = execute_job(job)
        except OSError as error:  # `dump_file` could not be created
            outcome = summarize_error(error)
        pickle.dump(outcome, replies)
        replies.flush()
        collect_garbage(freeze_survivors=True)  # what remains belongs to libraries


@contextmanager
def exit_on_pipe_close(descriptor: int) -> Iterator[None]:
    """Exit the process if the idle pipe `descriptor` closes, as it does however the study ends.

    The pipe is polled. On Windows, a read that blocks on the standard input's pipe also blocks the
    loading of libraries that query that handle, such as SciPy's.
    """
    finished = Event()

    def poll_pipe() -> None:
        while not finished.wait(PIPE_POLL_INTERVAL_S):
            with suppress(BlockingIOError):
                if not os.read(descriptor, 1):
                    os._exit(0)

    os.set_blocking(descriptor, False)
    (poller := Thread(target=poll_pipe, daemon=True)).start()
    try:
        yield
    finally:
        finished.set()
        poller.join()
        os.set_blocking(descriptor, True)


if __name__ == "__main__":
    with suppress(BrokenPipeError, pickle.UnpicklingError):  # the study ended during a transfer
        serve_jobs(Path(sys.argv[1]))
    os._exit(0)  # without waiting for a plug-in's threads
