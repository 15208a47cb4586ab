"""The emulated Grbl board: a serial port, a clock and the firmware that runs on them."""

import re
from math import inf
from typing import Literal

from pydantic import Field, NonNegativeFloat, field_validator

from hil_drivers.core import options
from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.clock import SECOND
from hil_drivers.links.base import TimedChunk
from hil_simulators.emulators.grbl.firmware import GrblFirmware
from hil_simulators.emulators.grbl.settings import (
    BENCH_SETTINGS,
    FACTORY_SETTINGS,
    GRBL_VARIANTS,
    GrblSettings,
)

# Matches either one real-time command byte or a run of ordinary text.
INPUT_TOKEN = re.compile(rb"([?!~\x18\x80-\xff])|([^?!~\x18\x80-\xff]+)")


class GrblEmulator:
    """A three-axis Grbl 1.1 controller. It powers up at the first call that passes a time."""

    class Options(options.Options):
        """The firmware variant, settings, limit switches and clock error of the board."""

        flavour: Literal["grbl", "grblhal", "fluidnc"] = Field(
            "grbl", description="Firmware variant."
        )
        settings: dict[int, NonNegativeFloat] = Field(
            {},
            description="Grbl settings by number. They override those of a bench stage with 250 "
            "steps/mm, 6000 mm/min and 500 mm/s² on each axis.",
        )
        blank: bool = Field(
            False, description="Emulate a new board, with a blank EEPROM and factory settings."
        )
        switches_mm: float = Field(
            50, gt=0, description="Distance from the initial position to each limit switch."
        )
        home_mm: float | None = Field(
            None,
            description="Machine position that homing sets: FluidNC's mpos_mm, or 0 for a Grbl "
            "that is built to set its origin there.",
        )
        clock_error_ppm: float = Field(
            1000,
            ge=-20_000,
            le=20_000,
            description="Rate error of the board's clock. Positive is fast.",
        )

        @field_validator("settings")
        @classmethod
        def _validate_settings(cls, settings: dict[int, float]) -> dict[int, float]:
            for key, value in settings.items():
                if key not in FACTORY_SETTINGS:
                    raise ValueError(f"Grbl has no setting ${key}")
                if key >= 100 and not value:
                    raise ValueError(f"${key} must be positive, got {value:g}")
            return settings

    def __init__(self, options: Options) -> None:
        flavour, self._blank = GRBL_VARIANTS[options.flavour], options.blank
        preset = (
            FACTORY_SETTINGS | {10: flavour.status_mask} | ({} if options.blank else BENCH_SETTINGS)
        )
        self.settings = GrblSettings(preset | options.settings, flavour, options.home_mm)
        self._second_ns = SECOND / (1 + options.clock_error_ppm / 1e6)
        self._firmware = GrblFirmware(flavour, self.settings, options.switches_mm, self._second_ns)
        self._powered = False

    def get_true_positions_mm(self, times_ns: FloatArray) -> FloatArray:
        """Return the true (n, 3) positions at the past `times_ns`, from the initial position."""
        return self._firmware.stepper.interpolate_history(times_ns) / self.settings.get_axis_values(
            100
        )

    def reset_device(self, now_ns: int) -> None:
        """Power-cycle the board at `now_ns`. The settings and the true position are kept."""
        if self._powered:
            self._run_until(now_ns)
        self._firmware.now_ns, self._powered = now_ns, True
        self._program = self._firmware.power_up(self._blank)
        self._blank = False
        self._resume_program()

    def receive_bytes(self, now_ns: int, data: bytes) -> None:
        """Process the bytes `data` that arrive at `now_ns`. Text that overflows is dropped."""
        self._run_until(now_ns)
        firmware = self._firmware
        for command, text in INPUT_TOKEN.findall(data):
            if command:
                firmware.receive_realtime_command(command[0])
            firmware.received += text[: firmware.flavour.buffer_bytes - len(firmware.received)]
            if self._wake_ns == inf:
                self._resume_program()

    def advance_to(self, now_ns: int) -> list[TimedChunk]:
        """Run until `now_ns` and return the timestamped bytes written since the last call."""
        self._run_until(now_ns)
        written, self._firmware.written = self._firmware.written, []
        return written

    def _run_until(self, now_ns: int) -> None:
        if not self._powered:
            self.reset_device(now_ns)
        firmware, stepper = self._firmware, self._firmware.stepper
        while (due_ns := min(self._wake_ns, stepper.due_ns)) <= now_ns:
            firmware.now_ns = due_ns
            if due_ns == self._wake_ns or (self._finish_segment() and self._wake_ns == inf):
                self._resume_program()
        firmware.now_ns = now_ns

    def _finish_segment(self) -> bool:
        """Finish a step segment; return whether the main program may have been waiting for it."""
        firmware = self._firmware
        was_full = len(firmware.planner.blocks) == firmware.flavour.block_capacity
        firmware.stepper.finish_segment()
        if self.settings[21]:
            firmware.check_limit_switches()
        return was_full or not firmware.stepper.is_running

    def _resume_program(self) -> None:
        wait_s = next(self._program, inf)  # the generator ends only if Ctrl-C interrupts it
        self._wake_ns: float = self._firmware.now_ns + wait_s * self._second_ns
