"""Connect to a motion stage outside a scenario, and identify or jog it."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Self

import numpy as np

from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.clock import MS
from hil_drivers.core.errors import InputError
from hil_drivers.core.options import suggest_choice, validate_options
from hil_scenarios.config.components import STAGES
from hil_scenarios.devices.connector import DeviceClock, DeviceConnector, PortOptions
from hil_scenarios.devices.stage_motion import BlockingStageClient


def list_protocols() -> list[str]:
    """Return the kinds of stage that have a serial port."""
    return [
        kind for kind in STAGES.classes if issubclass(STAGES.load_classes(kind)[1], PortOptions)
    ]


class Bench(BlockingStageClient):
    """A connection to a stage, as a context manager that stops the stage on every exit.

    The stage speaks `protocol` on the serial `port` at `baud`; `options` are its driver's. With no
    `port`, an emulator with `emulator_options` runs in virtual time.
    """

    def __init__(
        self,
        port: str | None = None,
        protocol: str = "grbl",
        baud: int = 115200,
        options: Mapping[str, object] | None = None,
        emulator_options: Mapping[str, object] | None = None,
    ) -> None:
        if protocol not in (protocols := list_protocols()):
            raise InputError(
                f"Unknown stage `protocol` {protocol}; {suggest_choice(protocol, protocols)}"
            )
        section = {"kind": protocol, "port": port, "baud": baud, **(options or {})}
        spec = validate_options(
            STAGES.resolve_section, section | {"emulator": dict(emulator_options or {})}
        )
        with ExitStack() as resources:
            connector = resources.enter_context(DeviceConnector(DeviceClock(port is not None)))
            super().__init__(spec, connector)
            self._exit_stack = resources.pop_all()
        self.port, self.emulator = port, connector.emulators.get("stage")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()


def identify_stage(bench: Bench) -> dict[str, str]:
    """Return the port, firmware, limits and median round-trip time of `bench`, as text by label."""
    bench.wait_until_settled()
    round_trip_ms = np.median(bench.driver.round_trips_ns) / MS
    port = {"port": bench.port or "none: this is the emulator"}
    return port | bench.driver.device_info | {"round trip": f"{round_trip_ms:.1f} ms"}


def jog_stage(bench: Bench, by_mm: Sequence[float]) -> FloatArray:
    """Move the first axes of `bench` by `by_mm`, and return each axis's reported displacement."""
    idle_axis_count = bench.driver.axis_count - len(by_mm)
    if idle_axis_count < 0 or not len(by_mm):
        raise InputError(
            f"Give one distance for each of up to {bench.driver.axis_count} axes, got {len(by_mm)}."
        )
    start_mm = bench.wait_until_stopped()
    bench.move_to(start_mm + np.pad(by_mm, (0, idle_axis_count)))
    return bench.wait_until_stopped() - start_mm
