"""Running an emulator in a child process.

`subprocess` is used because `multiprocessing` would run the user's script again.
"""

import math
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from subprocess import PIPE, Popen
from threading import Thread
from typing import IO, Self

from hil_drivers.core.errors import InputError
from hil_drivers.links.base import Emulator
from hil_simulators.emulators.server import EmulatorEvent, serve_emulator

ORPHAN_TIMEOUT_S = 1.0  # time the child outlives a killed parent, so that its watchdog can trip
HEARTBEAT_PERIOD_S = 0.2


class EmulatorProcess:
    """A context manager that serves the emulator from `build` on `port`, in a child process.

    `baud`, `tcp_port` and `on_event` are as for `serve_emulator`. `build` and `on_event` run in the
    child, so they must be picklable.
    """

    port: str

    def __init__(
        self,
        build: Callable[[], Emulator],
        baud: int,
        tcp_port: int | None = None,
        on_event: Callable[[EmulatorEvent], object] | None = None,
    ) -> None:
        self._pickled_arguments = pickle.dumps((build, baud, tcp_port, on_event))
        self._startup_result: SimpleQueue[str | InputError] = SimpleQueue()
        self.events: list[EmulatorEvent] = []  # all events so far, on the monotonic clock

    def __enter__(self) -> Self:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        command = sys.executable, "-P", "-m", __name__
        self._process = process = Popen(command, stdin=PIPE, stdout=PIPE, env=environment)
        self._listener = Thread(target=self._read_messages, args=(process.stdout,), daemon=True)
        self._listener.start()
        try:
            assert process.stdin
            with suppress(BrokenPipeError):
                process.stdin.write(self._pickled_arguments)
                process.stdin.flush()
            if isinstance(result := self._startup_result.get(), InputError):
                raise result
        except BaseException:
            self.__exit__()
            raise
        self.port = result
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError), self._process:
            self._process.kill()
            self._listener.join()

    def _read_messages(self, messages: IO[bytes]) -> None:
        """Read the port name or an error, and then events, from the child's `messages`."""
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                if isinstance(message := pickle.load(messages), EmulatorEvent):
                    self.events.append(message)
                elif message:  # None is a heartbeat
                    self._startup_result.put(message)
        self._startup_result.put(
            InputError("The emulator's process ended before it opened a port.")
        )


def _run_child() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C the parent must still stop the beam
    parent_fd = os.dup(1)
    os.dup2(2, 1)  # printed text must not corrupt the pickle stream to the parent
    build, baud, tcp_port, on_event = pickle.load(sys.stdin.buffer)
    messages: SimpleQueue[object] = SimpleQueue()
    deadline_s = math.inf

    def send_messages() -> None:
        """Run on a thread, so that a parent that does not read cannot block the device.

        A failed write shows that the parent has ended. A thread that waited for the end of stdin
        instead would hang some imports of DLLs on Windows.
        """
        nonlocal deadline_s
        with suppress(OSError):
            while True:
                message = None
                with suppress(Empty):
                    message = messages.get(timeout=HEARTBEAT_PERIOD_S)
                os.write(parent_fd, pickle.dumps(message))
        deadline_s = time.monotonic() + ORPHAN_TIMEOUT_S

    def forward_event(event: EmulatorEvent) -> None:
        messages.put(event)
        if on_event:
            on_event(event)

    Thread(target=send_messages, daemon=True).start()
    try:
        serve_emulator(
            build(),
            baud,
            messages.put,
            forward_event,
            tcp_port,
            should_stop=lambda: time.monotonic() > deadline_s,
        )
    except InputError as error:
        os.write(parent_fd, pickle.dumps(error))


if __name__ == "__main__":
    _run_child()
