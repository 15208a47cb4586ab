"""Run the sketch on a simulated Uno, with its pins as the ground truth.

`python firmware/simulator/simulated_uno.py` builds the sketch with the settings in config.h, and
serves it on a pty until Ctrl-C.
"""

import ctypes
import re
import shutil
import subprocess
import sys
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from hil_drivers.core.arrays import IntArray
from hil_drivers.core.clock import SECOND
from hil_drivers.core.errors import InputError
from hil_drivers.links.base import TimedChunk
from hil_drivers.links.simulated import MemoryLink
from hil_simulators.emulators.server import EmulatorEvent, serve_emulator

FIRMWARE_DIRECTORY = Path(__file__).resolve().parents[1]
BAUD = 115_200
INSTANT_BAUD = 10**12  # for a link in front of the simulated UART, which times each byte itself
STEP_PINS, DIRECTION_PINS, LIMIT_PINS, GATE_PIN = (2, 3, 4), (5, 6, 7), (9, 10, 11), 12

# As in uno.c.
CPU_HZ, UART_SOURCE, MAX_EVENT_COUNT = 16_000_000, 20, 4096
EVENT_DTYPE = np.dtype([("cycle", "i8"), ("source", "u1"), ("value", "u1")], align=True)

MAX_BYTE_GAP_NS = 200_000  # a longer pause in the UART's output ends a chunk


class FirmwareBuild(NamedTuple):
    """The paths of a compiled sketch, and of the library that simulates the board."""

    elf_path: Path
    library_path: Path


def has_toolchain() -> bool:
    """Return whether the packages that `build_firmware` needs are installed."""
    directories = "/usr/include/simavr", "/usr/share/arduino/hardware/arduino/avr"
    programs = "arduino-builder", "avr-gcc", "cc", "make"
    return all(Path(path).is_dir() for path in directories) and all(map(shutil.which, programs))


def build_firmware(
    build_directory: Path, settings: Mapping[str, object] | None = None, extra_source: str = ""
) -> FirmwareBuild:
    """Compile a copy of the sketch in `build_directory`, which successive builds can share.

    `settings` maps names in config.h to C++ expressions that replace their values, and
    `extra_source` is appended to that file. Raise `InputError` if the build fails.
    """
    sketch_directory = build_directory / "hil_uno"
    shutil.copytree(FIRMWARE_DIRECTORY / "hil_uno", sketch_directory, dirs_exist_ok=True)
    config = (sketch_directory / "config.h").read_text()
    for name, value in (settings or {}).items():
        config, match_count = re.subn(rf"( {name}(\[3\])? = ).*;", rf"\g<1>{value};", config)
        if not match_count:
            raise InputError(f"config.h has no setting {name}.")
    (sketch_directory / "config.h").write_text(config + extra_source)
    variables = f"SKETCH={sketch_directory}", f"BUILD={build_directory}"
    make = subprocess.run(
        ["make", "-C", FIRMWARE_DIRECTORY, *variables], capture_output=True, text=True
    )
    if make.returncode:
        raise InputError(f"The firmware's build failed:\n{make.stderr}")
    elf_path = build_directory / f"{len(list(build_directory.glob('*.elf')))}.elf"
    shutil.copy(build_directory / "sketch/hil_uno.ino.elf", elf_path)
    return FirmwareBuild(elf_path, build_directory / "libuno.so")


def _load_library(path: Path) -> ctypes.CDLL:
    library, pointer = ctypes.CDLL(path), ctypes.c_void_p
    library.create_uno.restype, library.get_cycle.restype = pointer, ctypes.c_int64
    library.run_uno.argtypes = pointer, ctypes.c_uint64, pointer
    return library


class SimulatedUno:
    """An `Emulator` that runs `build` on simavr, with a clock that is `drift_ppm` fast.

    It powers up at the first call that passes a time, and all times are on the caller's clock.
    `events` logs each edge of the gate pin.
    """

    def __init__(self, build: FirmwareBuild, drift_ppm: float = 0) -> None:
        self.events: list[EmulatorEvent] = []
        self._library = _load_library(build.library_path)
        self._board = ctypes.c_void_p(self._library.create_uno(bytes(build.elf_path)))
        if not self._board:
            raise InputError(f"{build.elf_path} is not an AVR program.")
        weakref.finalize(self, self._library.destroy_uno, self._board)
        self._cycle_ns = SECOND / CPU_HZ / (1 + drift_ppm / 1e6)
        self._power_up_ns: int | None = None
        self._buffer = np.zeros(MAX_EVENT_COUNT, EVENT_DTYPE)
        self._pin_log, self._written = bytearray(), list[TimedChunk]()

    def receive_bytes(self, now_ns: int, data: bytes) -> None:
        """Start to transmit `data` to the board at `now_ns`, at 115200 baud."""
        self._run_until(now_ns)
        self._library.write_uart(self._board, data, len(data))

    def advance_to(self, now_ns: int) -> list[TimedChunk]:
        """Run until `now_ns`. Return the new output, stamped with each chunk's last stop bit."""
        self._run_until(now_ns)
        written, self._written = self._written, []
        return written

    def reset_device(self, now_ns: int) -> None:
        """Reset the chip at `now_ns`. Its pins go low, as with a pull-down resistor on each."""
        self._run_until(now_ns)
        self._library.reset_uno(self._board)

    def set_limit_switch(self, axis: int, is_closed: bool) -> None:
        """Close or open the limit switch of `axis`, counted from 0, and open the other switches."""
        self._library.set_switch(self._board, LIMIT_PINS[axis], is_closed)

    def get_edges(self, pin: int) -> tuple[IntArray, IntArray]:
        """Return the times in ns at which `pin` has changed level, and its level after each."""
        log = np.frombuffer(bytes(self._pin_log), EVENT_DTYPE)
        edges = log[log["source"] == pin]
        return self._convert_cycles(edges["cycle"]), edges["value"].astype(int)

    def count_steps(self, times_ns: IntArray) -> IntArray:
        """Return the (n, 3) net number of pulses that each motor has received by `times_ns`."""
        columns = []
        for step_pin, direction_pin in zip(STEP_PINS, DIRECTION_PINS, strict=True):
            edges_ns, levels = self.get_edges(step_pin)
            pulses_ns, (reversals_ns, directions) = (
                edges_ns[levels == 1],
                self.get_edges(direction_pin),
            )
            signs = 2 * np.append(0, directions)[np.searchsorted(reversals_ns, pulses_ns)] - 1
            columns.append(np.append(0, signs.cumsum())[np.searchsorted(pulses_ns, times_ns)])
        return np.column_stack(columns)

    def _convert_cycles(self, cycles: IntArray) -> IntArray:
        return np.rint(cycles * self._cycle_ns).astype(int) + (self._power_up_ns or 0)

    def _run_until(self, now_ns: int) -> None:
        if self._power_up_ns is None:
            self._power_up_ns = now_ns
        end_cycle = round((now_ns - self._power_up_ns) / self._cycle_ns)
        while self._library.get_cycle(self._board) < end_cycle:
            event_count = self._library.run_uno(self._board, end_cycle, self._buffer.ctypes.data)
            if event_count < 0:
                raise RuntimeError(f"The firmware crashed before cycle {end_cycle}.")
            if event_count:
                self._record_events(self._buffer[:event_count])

    def _record_events(self, events: np.ndarray) -> None:
        is_byte, times_ns = events["source"] == UART_SOURCE, self._convert_cycles(events["cycle"])
        self._pin_log += events[~is_byte].tobytes()
        for index in np.flatnonzero(events["source"] == GATE_PIN).tolist():
            description = "beam on" if events["value"][index] else "beam off"
            self.events.append(EmulatorEvent(int(times_ns[index]), description))
        data = events["value"][is_byte].tobytes()
        for index, time_ns in enumerate(times_ns[is_byte].tolist()):
            is_same_chunk = self._written and time_ns - self._written[-1][0] <= MAX_BYTE_GAP_NS
            chunk = self._written.pop()[1] if is_same_chunk else b""
            self._written.append((time_ns, chunk + data[index : index + 1]))


class UnoLink(MemoryLink):
    """A link that runs `uno` in lockstep with the caller's clock."""

    def __init__(self, uno: SimulatedUno) -> None:
        super().__init__(uno, INSTANT_BAUD)
        self.baud = BAUD


def serve_uno(
    uno: SimulatedUno,
    on_port: Callable[[str], object],
    on_event: Callable[[EmulatorEvent], object] = lambda event: None,
    should_stop: Callable[[], bool] = lambda: False,
) -> None:
    """Run `uno` on the wall clock behind a pty. The other arguments are `serve_emulator`'s."""
    serve_emulator(uno, INSTANT_BAUD, on_port, on_event, should_stop=should_stop)


def main() -> None:
    """Build the sketch and serve it, printing its port and each edge of the gate pin."""
    if not has_toolchain():
        sys.exit(f"Install the Debian packages in {FIRMWARE_DIRECTORY / 'packages.txt'}.")
    with TemporaryDirectory() as build_directory, suppress(KeyboardInterrupt):
        try:
            build = build_firmware(Path(build_directory))
        except InputError as error:
            sys.exit(str(error))
        serve_uno(
            SimulatedUno(build),
            lambda port: print(f"Serving the Uno on {port}", flush=True),
            lambda event: print(f"{event.time_ns / SECOND:.3f} s: {event.description}", flush=True),
        )


if __name__ == "__main__":
    main()
