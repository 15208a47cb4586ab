"""Virtual time and the wall clock, as SimPy environments that count nanoseconds and run jobs."""

import sys
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

import simpy

from hil.garbage_collection import freeze_objects
from hil.recording.events import EventBus, LoopPhase, PhaseChanged
from hil_controllers.delivery import VolumeForecaster
from hil_drivers.core.clock import SECOND
from hil_drivers.core.waiting import wait_briefly
from hil_scenarios.devices.connector import DeviceClock

type Process = Generator[simpy.Event, Any]
type Job[Value] = Generator[simpy.Event, Any, tuple[Value, int]]  # and its real duration in ns
SWITCH_INTERVAL_S = 0.0003  # the longest that a worker's Python code keeps the loop waiting


class VirtualClock(simpy.Environment):
    """Virtual time, in which a job runs at once, so that a seed gives the same events anywhere.

    `device_clock` is started with it.
    """

    def __init__(self, device_clock: DeviceClock) -> None:
        super().__init__()
        self._device_clock, self.lateness_ns = device_clock, array("q")

    @property
    def now_ns(self) -> int:
        """The run's current time."""
        return int(self.now)

    def wait_until(self, time_ns: int) -> simpy.Event:
        """Return an event that occurs at `time_ns`, or at once if that has passed."""
        return self.timeout(max(time_ns - self.now, 0))

    def run_job[Value](self, worker: str, function: Callable[[], Value]) -> Job[Value]:
        """Call `function` on the named `worker`, and return its value and real duration in ns."""
        yield from ()
        return _time_call(function)

    @contextmanager
    def start_clock(self) -> Iterator[None]:
        """Make now the run's time 0. Leaving the context releases the workers."""
        self._device_clock.start_run()
        yield


class WallClock(VirtualClock):
    """The wall clock, on which events wait for their time and each worker is a thread.

    SimPy's own real-time environment cannot be woken by a job that ends.
    """

    def __init__(self, device_clock: DeviceClock) -> None:
        super().__init__(device_clock)
        self._completed: SimpleQueue[simpy.Event] = SimpleQueue()
        self._workers: dict[str, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1))

    @property
    def now_ns(self) -> int:
        """The real time since the run's start. SimPy's `now` is only when the event was due."""
        return self._device_clock.read_run_ns()

    def run_job[Value](self, worker: str, function: Callable[[], Value]) -> Job[Value]:
        context = copy_context()  # through which a plug-in logs signals
        future = self._workers[worker].submit(context.run, _time_call, function)
        completion = self.event()
        future.add_done_callback(lambda _: self._completed.put(completion))
        yield completion
        return future.result()

    def step(self) -> None:
        """Wait until the next event is due or a job ends, and process one event."""
        while (wait_ns := self.peek() - self.now_ns) > 0:
            if completion := wait_briefly(self._take_completion, wait_ns / SECOND):
                self.wait_until(self.now_ns).callbacks.append(completion.trigger)
        self.lateness_ns.append(self.now_ns - int(self.peek()))
        super().step()

    def _take_completion(self, timeout_s: float) -> simpy.Event | None:
        with suppress(Empty):
            return self._completed.get(timeout=timeout_s)
        return None

    @contextmanager
    def start_clock(self) -> Iterator[None]:
        previous_interval_s = sys.getswitchinterval()
        sys.setswitchinterval(SWITCH_INTERVAL_S)
        try:
            with freeze_objects():
                self._device_clock.start_run()
                self.run(max(self.now_ns, 1))  # a live run is under way when its clock starts
                del self.lateness_ns[:]
                yield
        finally:
            for worker in self._workers.values():
                worker.shutdown(wait=False, cancel_futures=True)
            sys.setswitchinterval(previous_interval_s)


@dataclass
class LoopState:
    """What the stages of one loop share."""

    clock: VirtualClock
    events: EventBus = field(default_factory=EventBus)
    phase: LoopPhase = LoopPhase.LEARNING
    abort_reason: str = ""  # once it is set, no command turns the beam on
    forecaster: VolumeForecaster = field(init=False)  # set in the learning phase

    def enter_phase(self, phase: LoopPhase, time_ns: int) -> None:
        """Change to `phase` at `time_ns`, and publish that, unless the run is finished."""
        if self.phase is not LoopPhase.FINISHED:
            self.phase = phase
            self.events.publish_event(PhaseChanged(time_ns, phase))


def _time_call[Value](function: Callable[[], Value]) -> tuple[Value, int]:
    start_ns = time.perf_counter_ns()
    return function(), time.perf_counter_ns() - start_ns
