"""The base class of device drivers, and the mock driver for simulated devices."""

import math
from abc import ABC, abstractmethod
from typing import Protocol


class Driver[Command, Readback](ABC):
    """A driver that sends commands to a device and collects its readbacks.

    No method may sleep or block: the caller passes the current time as `now_ns`.
    """

    update_period_ns: int
    beam_off_delay_ns: int = 0  # the longest time from sending a beam-off until it acts

    @property
    def ready(self) -> bool:
        """Whether commands reach the device. While they do not, its beam is kept off."""
        return True

    @property
    def beam_off_timeout_ns(self) -> float:
        """The time without a readback after which the device has turned its beam off."""
        return math.inf

    def get_link_metrics(self) -> dict[str, float]:
        """Return the link's error counts and round-trip time, by metric name."""
        return {}

    @abstractmethod
    def acts_at(self, now_ns: int) -> int:
        """Return the time at which a command sent at `now_ns` is expected to take effect."""

    @abstractmethod
    def send(self, now_ns: int, command: Command) -> int:
        """Send `command` at `now_ns` and return its sequence number, counted from 0.

        A newer command may replace it in transit, so the readbacks' sequence numbers can have gaps.
        """

    @abstractmethod
    def poll(self, now_ns: int) -> list[Readback]:
        """Return the readbacks received between the last poll and `now_ns`, oldest first."""

    def set_deadline(self, time_ns: int) -> None:
        """Declare that the beam will be commanded off by `time_ns`, unless a later call follows.

        A driver whose link can lose that command passes the deadline on to its device.
        """

    def close(self) -> None:
        """Release the port, if there is one."""


class DeviceModel[Command, Readback](Protocol):
    """A simulated device, used behind both its mock driver and its emulator."""

    update_period_ns: int

    def acts_at(self, now_ns: int) -> int:
        """Return the time at which a command received at `now_ns` takes effect."""

    def receive_command(self, now_ns: int, sequence: int, command: Command) -> None:
        """Accept `command`, with sequence number `sequence`, at `now_ns`."""

    def advance_to(self, now_ns: int) -> list[Readback]:
        """Simulate up to `now_ns`, and return the readbacks since the last call, oldest first."""


class MockDriver[Command, Readback](Driver[Command, Readback]):
    """A driver that calls a simulated device `model` directly, with no link in between."""

    def __init__(self, model: DeviceModel[Command, Readback]) -> None:
        self.update_period_ns = model.update_period_ns
        self._model = model
        self._sequence = -1

    def acts_at(self, now_ns: int) -> int:
        return self._model.acts_at(now_ns)

    def set_command_delay(self, delay_ns: int) -> None:
        """Delay later commands by `delay_ns`. `acts_at` still gives the expected time."""
        self._model.command_delay_ns = delay_ns  # type: ignore[attr-defined]

    def send(self, now_ns: int, command: Command) -> int:
        self._sequence += 1
        self._model.receive_command(now_ns, self._sequence, command)
        return self._sequence

    def poll(self, now_ns: int) -> list[Readback]:
        return self._model.advance_to(now_ns)
