"""Connections to a run's devices, and the clock that those devices share."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from pydantic import Field

from hil_drivers.core.clock import MS, SECOND
from hil_drivers.core.errors import InputError
from hil_drivers.core.options import Options
from hil_drivers.links.base import Emulator, Link, TimedChunk, wait_for_handshake
from hil_drivers.links.serial_port import SerialLink
from hil_drivers.links.simulated import FaultyLink, MemoryLink
from hil_scenarios.config.registry import ComponentSpec
from hil_simulators.emulators.process import EmulatorProcess
from hil_simulators.faults import DeviceReset, Fault, LinkByteFault, LinkFault, Unplug

POLL_PERIOD_NS = 10 * MS


class PortOptions(Options):
    """The keys of a device on a serial link."""

    port: str | None = Field(
        None,
        min_length=1,
        description="The serial port, such as /dev/ttyACM0 or COM3. Without one, an emulator runs.",
    )
    baud: int = Field(115_200, ge=300, le=12_000_000, description="The port's baud rate.")


class EmulatorSpec(NamedTuple):
    """The emulator that a serial kind declares as `EMULATOR`, for `hil emulate NAME`."""

    name: str
    cls: Callable[[Any], Emulator]
    options: type[Options]


class DeviceClock:
    """The devices' time in ns: the wall clock's if `realtime`, and otherwise virtual.

    Devices are connected before the run starts, so this clock is `epoch_ns` ahead of the run's.
    """

    def __init__(self, realtime: bool = False) -> None:
        self.realtime, self._origin_ns = realtime, time.monotonic_ns()
        self.now_ns = self.epoch_ns = 0
        self.start_callbacks: list[Callable[[], None]] = []
        self._has_epoch = False

    def read_wall_ns(self) -> int:
        """Return the wall-clock time since this clock was created."""
        return time.monotonic_ns() - self._origin_ns

    def read_run_ns(self) -> int:
        """Return the wall-clock time since the run's time 0."""
        return self.read_wall_ns() - self.epoch_ns

    def wait_for_poll(self) -> int:
        """Advance to the next multiple of the poll period, outside a run, and return that time."""
        if self.realtime:
            time.sleep((POLL_PERIOD_NS - self.read_wall_ns() % POLL_PERIOD_NS) / SECOND)
            self.now_ns = self.read_wall_ns()
        else:
            self.now_ns += POLL_PERIOD_NS - self.now_ns % POLL_PERIOD_NS
        return self.now_ns

    def set_epoch(self, monotonic_ns: int) -> None:
        """Make the past time `monotonic_ns`, of `time.monotonic_ns`, the run's time 0."""
        self.epoch_ns, self._has_epoch = monotonic_ns - self._origin_ns, True

    def start_run(self) -> None:
        """Make now the run's time 0, unless that is set, and call the `start_callbacks`."""
        now_ns = self.wait_for_poll()
        self.epoch_ns = self.epoch_ns if self._has_epoch else now_ns
        for callback in self.start_callbacks:
            callback()


@dataclass
class Provenance:
    """What a run's result states about its inputs."""

    hashes: dict[str, str] = field(default_factory=dict)  # SHA-256 of each file, by scenario key
    notes: list[str] = field(default_factory=list)
    origins: dict[str, str] = field(  # simulated, emulated, recorded or real, by role
        default_factory=lambda: dict.fromkeys(("images", "transport", "device"), "simulated")
    )


class DeviceConnector(ExitStack):
    """Connects drivers on `clock`. Leaving it closes them, which halts their devices.

    `faults` are injected into the serial links that they name, with noise from `seed`.
    """

    def __init__(self, clock: DeviceClock, faults: Sequence[Fault] = (), seed: int = 0) -> None:
        super().__init__()
        self.clock, self.faults, self._seed = clock, faults, seed
        self.provenance = Provenance()
        self.emulators: dict[str, Any] = {}  # those that run in virtual time, by role

    def connect_component(
        self, role: str, spec: ComponentSpec[Any], *arguments: object, **link_options: object
    ) -> Any:
        """Return the connected driver that `spec` names for the section `role`.

        The driver is given `arguments`. Only a built-in kind is given `link_options`.
        """
        if not spec.is_plugin:
            return spec.cls.connect_driver(spec.options, self, *arguments, **link_options)
        driver = spec.build_component(*arguments)
        self.callback(driver.close)
        self.provenance.origins[role] = "real" if spec.capabilities.real else "the user's model"
        return driver

    def connect_serial[SerialDriver: Any](
        self,
        role: str,
        options: PortOptions,
        create_emulator: Callable[[], Emulator],
        create_driver: Callable[[Link], SerialDriver],
        timeout_ns: int = 6 * SECOND,  # opening its port restarts an Arduino
    ) -> SerialDriver:
        """Return a driver from `create_driver`, once it is ready, for the section `role`.

        Its link leads to the port in `options` or, with none, to the result of `create_emulator`.
        """
        clock = self.clock
        faults = [f for f in self.faults if isinstance(f, LinkFault) and f.link == role]
        if clock.realtime and any(isinstance(fault, DeviceReset) for fault in faults):
            raise InputError("faults: device-reset works in virtual time only; omit it.")
        self.provenance.origins[role] = "real" if options.port else "emulated"
        link = self._open_link(role, options, create_emulator)
        if faults:
            link = _DeferredFaultLink(link, faults, self._seed, clock)
        driver = create_driver(link)
        self.callback(driver.close)
        read_wall_ns = clock.read_wall_ns if clock.realtime else None
        clock.now_ns = wait_for_handshake(driver, link, read_wall_ns, clock.now_ns, timeout_ns)
        return driver

    def _open_link(
        self, role: str, options: PortOptions, create_emulator: Callable[[], Emulator]
    ) -> Link:
        if not self.clock.realtime:
            self.emulators[role] = create_emulator()
            return MemoryLink(self.emulators[role], options.baud)
        port = (
            options.port or self.enter_context(EmulatorProcess(create_emulator, options.baud)).port
        )
        return SerialLink(port, options.baud)


class _DeferredFaultLink:
    """A link that takes on `faults` when the run starts, which fixes their times on `clock`."""

    def __init__(
        self, link: Link, faults: Sequence[LinkFault], seed: int, clock: DeviceClock
    ) -> None:
        self._link, self.name, self.baud = link, link.name, link.baud
        clock.start_callbacks.append(lambda: self._inject_faults(faults, seed, clock.epoch_ns))

    def _inject_faults(self, faults: Sequence[LinkFault], seed: int, epoch_ns: int) -> None:
        byte_faults = [f.to_byte_fault(epoch_ns) for f in faults if isinstance(f, LinkByteFault)]
        unplugs_ns, resets_ns = (
            [epoch_ns + fault.start_ns for fault in faults if isinstance(fault, kind)]
            for kind in (Unplug, DeviceReset)
        )
        unplug_ns = min(unplugs_ns, default=math.inf)
        self._link = FaultyLink(self._link, byte_faults, seed, unplug_ns, resets_ns)

    def write(self, now_ns: int, data: bytes) -> None:
        self._link.write(now_ns, data)

    def read(self, now_ns: int) -> list[TimedChunk]:
        return self._link.read(now_ns)

    def close(self) -> None:
        self._link.close()


class RunClockAdapter:
    """A proxy for the serial `driver` that converts between the run's time and `clock`."""

    def __init__(self, driver: Any, clock: DeviceClock) -> None:
        self._driver, self._clock = driver, clock

    def __getattr__(self, name: str) -> Any:
        return getattr(self._driver, name)

    def acts_at(self, now_ns: int) -> int:
        """Return when a command that is sent at `now_ns` is expected to act."""
        return self._driver.acts_at(now_ns + self._clock.epoch_ns) - self._clock.epoch_ns

    def set_deadline(self, time_ns: int) -> None:
        """Have the device turn its beam off at `time_ns`, unless a later deadline follows."""
        self._driver.set_deadline(time_ns + self._clock.epoch_ns)

    def send(self, now_ns: int, command: object) -> int:
        """Send `command` at `now_ns`, and return its sequence number."""
        return self._driver.send(now_ns + self._clock.epoch_ns, command)

    def poll(self, now_ns: int) -> list[Any]:
        """Return the readbacks that have arrived by `now_ns`, oldest first."""
        epoch_ns = self._clock.epoch_ns
        readbacks = self._driver.poll(now_ns + epoch_ns)
        return [replace(readback, time_ns=readback.time_ns - epoch_ns) for readback in readbacks]
