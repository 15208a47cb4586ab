"""The common parts of drivers whose stage queues moves and reports its position on request."""

from abc import abstractmethod
from collections.abc import Callable, Generator
from contextlib import suppress

from hil_drivers.core.errors import InputError
from hil_drivers.devices.stage.base import StageDriver, StagePath
from hil_drivers.links.base import Link, LinkError

type StageTask[Result = None] = Generator[None, None, Result]  # runs one step at every poll


class ReadbackScheduler:
    """Schedules evenly spaced position requests, on the caller's time grid.

    They are at least `min_period_ns` apart on average.
    """

    def __init__(self, min_period_ns: int) -> None:
        self._min_period_ns = min_period_ns
        self._last_ns = self._next_ns = -(2**63)
        self.align_schedule(0, min_period_ns)

    def align_schedule(self, time_ns: int, period_ns: int) -> None:
        """Align requests with `time_ns` and every `period_ns` after, as the rate limit allows."""
        self._origin_ns, self._subdivisions = time_ns, max(period_ns // self._min_period_ns, 1)
        self._period_ns = period_ns * -(-self._min_period_ns // period_ns)
        self._schedule_next()

    def claim_due_request(self, now_ns: int) -> bool:
        """Return whether a request is due at `now_ns`; if so, schedule the next one."""
        if now_ns < self._next_ns:
            return False
        self._last_ns = now_ns
        self._schedule_next()
        return True

    def _schedule_next(self) -> None:
        # With half a period, a late request does not cancel the next one.
        earliest_ns = self._last_ns + self._min_period_ns // 2
        index = (earliest_ns - self._origin_ns) * self._subdivisions // self._period_ns + 1
        self._next_ns = self._origin_ns + index * self._period_ns // self._subdivisions


class PolledStage[Plan](StageDriver):
    """A driver on `link` that runs one task at a time, starting with `handshake`.

    It requests the stage's position at most once every `min_readback_period_ns`. A `Plan` is a
    path in the form that the driver streams.
    """

    def __init__(self, link: Link, handshake: StageTask, min_readback_period_ns: int) -> None:
        self._task: StageTask | None = handshake
        self._scheduler = ReadbackScheduler(min_readback_period_ns)
        self._prepared: tuple[StagePath, Plan] | None = None
        self._link, self._now_ns = link, 0
        self._ready = self._is_stopping = False

    @property
    def ready(self) -> bool:
        return self._ready

    def schedule_readbacks(self, time_ns: int, period_ns: int) -> None:
        self._scheduler.align_schedule(time_ns, period_ns)

    def check_path(self, path: StagePath) -> None:
        """Raise `InputError` if the stage cannot follow `path`.

        This also prepares the path, which is slow, so that `play_path` can start on time.
        """
        self._prepared = path, self._make_plan(path)

    def stop_motion(self, now_ns: int) -> None:
        self._now_ns = now_ns
        if self._task and not self._is_stopping:
            self._start_stop_task()

    def close(self) -> None:
        with suppress(LinkError):
            self.stop_motion(self._now_ns)
        self._link.close()

    @abstractmethod
    def _make_plan(self, path: StagePath) -> Plan:
        """Return the plan of `path`, or raise `InputError` if the stage cannot follow it."""

    @abstractmethod
    def _start_stop_task(self) -> None:
        """Replace the running task with one that stops the stage."""

    def _take_plan(self, path: StagePath) -> Plan:
        prepared, self._prepared = self._prepared, None
        return prepared[1] if prepared and prepared[0] is path else self._make_plan(path)

    def _start_task(self, now_ns: int, task: StageTask) -> None:
        if self._task:
            raise InputError("The stage is still moving. Wait for it, or stop it.")
        self._now_ns, self._task = now_ns, task
        self._step_task()

    def _step_task(self) -> None:
        if self._task and next(self._task, "ended"):
            self._task = None

    def _wait_until(self, condition: Callable[[], object], timeout_ns: int) -> StageTask[bool]:
        """Wait for at most `timeout_ns`, and return whether `condition()` became true."""
        deadline_ns = self._now_ns + timeout_ns
        while not condition() and self._now_ns < deadline_ns:
            yield
        return bool(condition())
