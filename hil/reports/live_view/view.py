"""`hil.LiveView`: starts the page's server, and feeds it from a loop without blocking that."""

import logging
import math
import os
import pickle
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from subprocess import PIPE, Popen, TimeoutExpired
from threading import Event, Thread
from typing import Self

import hil  # its names are imported on first use, as an annotation is evaluated
from hil.errors import InputError
from hil.recording.events import CommandSent, LoopPhase, PhaseChanged
from hil.reports.live_view.layout import describe_layout, describe_result
from hil.reports.live_view.panels import MODALITY_VIEWS, ModalityView, PageUpdate
from hil.reports.live_view.sampler import LoopSampler
from hil_drivers.core.clock import SECOND

VIEW_MODULES = ("hil.reports.live_view.hifu", "hil.reports.live_view.mlc")
UPDATE_PERIOD_S = 0.075  # rounded up to whole control ticks: 12.5 updates a second by default
IDLE_TIMEOUT_S = 0.5  # after which the last state of a loop that is not being advanced is sent
EXIT_TIMEOUT_S = 3.0  # for the server to pass on the result and exit, before it is killed

logger = logging.getLogger("hil")


class LiveView:
    """A read-only page on 127.0.0.1 that shows a run while it is in progress. It needs Bokeh.

    In virtual time the treatment is played at `speed` times real time. With `open_browser`, the
    default browser is opened on the page. Raises `InputError` for bad input.

    Pass it to `hil.run` as `view`, or enter it before a `ClosedLoop` and call `attach_loop`.
    Entering starts the server and sets `url`. Leaving sends the verdict and stops the server.
    """

    url: str

    def __init__(self, speed: float = 1.0, *, open_browser: bool = True) -> None:
        if not speed > 0:
            raise InputError(f"The live view's speed must be positive, got {speed}.")
        if not find_spec("bokeh"):
            raise InputError("`view` needs Bokeh: pip install 'mr-hil[view]'.")
        self._speed, self._open_browser = speed, open_browser

    def __enter__(self) -> Self:
        self._loop: hil.ClosedLoop | None = None
        self._is_due, self._is_sent, self._is_closing = Event(), Event(), False
        self._sender = Thread(target=self._send_updates, name="live view", daemon=True)
        # `multiprocessing` would run the user's script again. In a session of its own the server
        # does not receive Ctrl-C, so it can show that the run was aborted.
        self._server = server = Popen(
            [sys.executable, "-P", "-m", f"{__package__}.server", str(int(self._open_browser))],
            stdin=PIPE,
            stdout=PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            start_new_session=True,
        )
        try:
            assert server.stdout
            self.url = server.stdout.readline().decode().strip()
            if not self.url:
                raise InputError("The live view's server did not start; run without `view`.")
            logger.warning("Live view: %s", self.url)
            server.stdout.readline()  # the page has loaded, or it is no longer waited for
            self._sender.start()
        except BaseException:
            self._stop_server()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closing = True
        self._is_due.set()
        try:
            with suppress(TimeoutExpired):
                self._server.wait(EXIT_TIMEOUT_S)
        finally:
            self._stop_server()

    def attach_loop(self, loop: hil.ClosedLoop) -> None:
        """Show `loop`, which has been entered and has not yet been advanced."""
        if not hasattr(self, "url") or self._is_closing or self._loop:
            raise RuntimeError("A LiveView takes one loop, inside its `with` block.")
        if not hasattr(loop, "components") or loop.now_ns:
            raise RuntimeError("`loop` must be attached inside its `with` block, before any step.")
        self._is_virtual = not loop.connector.clock.realtime
        if self._speed != 1 and not self._is_virtual:
            raise InputError(
                f"The live view's speed is {self._speed:g}, but this run is on the wall clock; "
                "leave the speed at 1."
            )
        for module in VIEW_MODULES:
            import_module(module)
        view_class = MODALITY_VIEWS.get(next(iter(loop.scenario.modality_classes)), ModalityView)
        modality_view = view_class(loop.scenario, loop.components)
        clock_text = f"virtual time at {self._speed:g}×" if self._is_virtual else "wall clock"
        self._layout = describe_layout(loop.scenario, loop.components, modality_view, clock_text)
        self._sampler, self._loop = LoopSampler(loop.components, modality_view), loop
        self._tick_ns, self._tick_due_s, self._next_update_s = 0, -math.inf, -math.inf
        loop.subscribe(self._sampler.store_event)
        loop.subscribe(self._schedule_update, CommandSent)
        loop.subscribe(lambda _: self._is_due.set(), PhaseChanged)

    def _schedule_update(self, event: CommandSent) -> None:
        """Wake the sender after a tick, when the loop is idle. In virtual time, also keep pace."""
        if event.frame_record:  # time spent here would count as that frame's latency
            return
        assert self._loop
        now_s, step_s = time.monotonic(), (event.time_ns - self._tick_ns) / SECOND / self._speed
        is_paced = self._is_virtual and self._loop.phase is LoopPhase.TREATMENT
        if not (is_paced and self._sender.is_alive()):
            step_s = 0
        # A loop that has fallen behind resumes its pace, and does not catch up.
        due_s = max(self._tick_due_s + step_s, now_s - UPDATE_PERIOD_S)
        self._tick_ns, self._tick_due_s = event.time_ns, due_s
        if max(due_s, now_s) >= self._next_update_s:
            self._next_update_s = max(due_s, now_s) + UPDATE_PERIOD_S
            was_sent = self._is_sent.is_set()
            self._is_sent.clear()
            self._is_due.set()
            if self._is_virtual:
                if was_sent:  # a sender that ran beside the loop would inflate its compute times
                    self._is_sent.wait(UPDATE_PERIOD_S)
                time.sleep(max(due_s - time.monotonic(), 0))

    def _send_updates(self) -> None:
        """Run on a thread, so that neither a slow server nor a failure here reaches the loop."""
        assert self._server.stdin
        try:
            with self._server.stdin as pipe:
                for update in self._iter_updates():
                    pickle.dump(update, pipe)
                    pipe.flush()
                    self._is_sent.set()
        except Exception as error:
            if not self._is_closing:
                cause = "its server has ended" if isinstance(error, OSError) else repr(error)
                logger.warning("The live view has stopped, and the run continues: %s.", cause)

    def _iter_updates(self) -> Iterator[PageUpdate]:
        sent_progress, is_last = None, False
        while not is_last:
            self._is_due.wait(IDLE_TIMEOUT_S)
            self._is_due.clear()
            is_last = self._is_closing
            if loop := self._loop:
                if sent_progress is None:
                    yield PageUpdate({"layout": self._layout})
                if (progress := (self._sampler.now_ns, loop.phase)) != sent_progress:
                    sent_progress = progress
                    yield self._sampler.create_update(loop.phase)
        if self._loop:
            with suppress(RuntimeError):  # the loop's `with` block has not been left
                yield PageUpdate({"result": describe_result(self._loop.result)})

    def _stop_server(self) -> None:
        self._server.kill()  # first, since it ends any write that is blocked
        with suppress(OSError), self._server:
            pass
