"""The commands that test a device by itself: `hil stage` and `hil emulate`."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Annotated

from cyclopts import App, Parameter

import hil
from hil.cli import console
from hil.cli.options import (
    DEFAULT_TRACE_FLAGS,
    ExitCode,
    OutputOption,
    TraceFlags,
    omit_unset,
    parse_assignments,
)
from hil.errors import InputError, LinkError

if TYPE_CHECKING:
    from hil.staging import Bench


def _describe_choices(noun: str, function: str) -> Parameter:
    """Return the help of a parameter, with the choices that `function` (module:name) lists."""
    return Parameter(help=f"The {noun}: {', '.join(resolve_name(function)())}.")


# A `type` statement is evaluated on first use, so `hil stage ports` does not import the registry.
type ProtocolOption = Annotated[
    str, _describe_choices("stage's protocol", "hil.tools.stage.bench:list_protocols")
]
type DeviceArgument = Annotated[str, _describe_choices("device", "hil.tools.emulate:list_devices")]

app = App(name="stage", help="Test a motion stage, on a serial port or on its emulator.")


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class StageConnectionFlags:
    """The flags that select and configure the connection to a stage.

    Parameters
    ----------
    port
        The serial port, such as /dev/ttyACM0 or COM3. Without it, the stage is emulated.
    baud
        The port's baud rate.
    axes
        The axes in use: Grbl's letters (by default XYZ), or a Zaber's numbers (by default 1).
    if_locked
        home or unlock, for a Grbl that starts in Alarm; home, for a Zaber that is not homed.
    clearance_mm
        Distance that Grbl moves from its limit switches after homing. By default 30.
    microstep_um
        A Zaber's microstep size, from its data sheet. Repeat it if the axes differ.
    address
        A Zaber's device address. By default 1.
    """

    port: str | None = None
    protocol: ProtocolOption = "grbl"
    baud: int = 115200
    axes: str | None = None
    if_locked: str | None = None
    clearance_mm: float | None = None
    microstep_um: list[float] | None = None
    address: int | None = None

    @contextmanager
    def open_bench(self, **emulator_options: object) -> Iterator[Bench]:
        """Connect to the stage, or to an emulator with `emulator_options` if there is no port."""
        options = omit_unset(
            axes=self.axes,
            if_locked=self.if_locked,
            clearance_mm=self.clearance_mm,
            microstep_um=self.microstep_um,
            address=self.address,
        )
        try:
            with hil.staging.Bench(
                self.port, self.protocol, self.baud, options, emulator_options
            ) as bench:
                yield bench
        except LinkError as error:
            raise InputError(str(error)) from None
        if self.port is None:
            console.write_lines("No --port was given, so the stage is emulated.")


DEFAULT_CONNECTION = StageConnectionFlags()


@app.command(name="ports")
def show_ports() -> None:
    """List this computer's serial ports."""
    from serial.tools.list_ports import comports

    rows = [(port.device, port.description) for port in sorted(comports())]
    console.show_rows(rows or [("No serial ports found. Check the cable.",)])


@app.command(name="identify")
def show_identity(*, connection: StageConnectionFlags = DEFAULT_CONNECTION) -> None:
    """Show a stage's firmware and limits, and the link's round-trip time."""
    with connection.open_bench() as bench:
        console.show_rows(hil.staging.identify_stage(bench).items())


@app.command(name="home")
def run_homing(*, connection: StageConnectionFlags = DEFAULT_CONNECTION) -> None:
    """Find the limit switches, and move clear of them."""
    homing_enabled = {"settings": {22: 1}} if connection.protocol == "grbl" else {}
    with connection.open_bench(**homing_enabled) as bench:
        bench.run_homing()
    console.write_lines("The stage is at its zero.")


@app.command(name="jog")
def run_jog(*by_mm: float, connection: StageConnectionFlags = DEFAULT_CONNECTION) -> None:
    """Move the stage by a relative distance.

    Parameters
    ----------
    by_mm
        A distance for each axis in turn, such as 5 or 0 0 -2.5.
    """
    with connection.open_bench() as bench:
        moved_mm = hil.staging.jog_stage(bench, by_mm)
    console.write_lines(f"Moved by {', '.join(f'{mm:.3f}' for mm in moved_mm)} mm.")


@app.command(name="play")
def run_playback(
    source: str,
    /,
    *,
    duration_s: float | None = None,
    scale: float | None = None,
    seed: int | None = None,
    trace_flags: TraceFlags = DEFAULT_TRACE_FLAGS,
    connection: StageConnectionFlags = DEFAULT_CONNECTION,
    out: OutputOption = None,
) -> ExitCode:
    """Play a trace or a waveform, and compare commanded with reported motion.

    Parameters
    ----------
    source
        A trace file, or sine, sin4, sin6, irregular or breath-hold.
    duration_s
        Duration to play. By default a whole trace, or 60 s of a waveform.
    scale
        Factor applied to the displacement.
    seed
        Random seed of the irregular waveforms.
    """
    from hil.recording.output_directory import validate_output_directory
    from hil.tools.stage.playback import format_playback_metrics

    validate_output_directory(out)
    options = omit_unset(duration_s=duration_s, scale=scale, seed=seed) | trace_flags.get_options()
    with connection.open_bench() as bench, console.show_progress(Path(source).name) as progress:
        playback = hil.staging.play(bench, source, out=out, progress=progress, **options)
    console.show_rows(format_playback_metrics(playback.metrics))
    console.show_footer([], playback.folder)
    return ExitCode.PASSED if "deviation_mm_rms" in playback.metrics else ExitCode.FAILED


def emulate(
    device: DeviceArgument,
    /,
    *,
    set: list[str] | None = None,
    baud: int | None = None,
    tcp_port: int | None = None,
) -> None:
    """Serve an emulated device on a port, until Ctrl-C.

    Parameters
    ----------
    set
        An emulator option as KEY=VALUE, such as delay_ms=25. Can be repeated.
    baud
        The emulated baud rate, which sets the transmission time of each byte.
    tcp_port
        Listen on this port of 127.0.0.1, or with 0 on any free port, instead of a pty. The
        scanner connects to this port instead, by default 18944.
    """
    with suppress(KeyboardInterrupt):
        hil.emulate(
            device,
            parse_assignments(set),
            baud=baud,
            tcp_port=tcp_port,
            on_port=lambda port: console.write_lines(f"Serving {device} on {port}"),
            on_event=lambda event: console.write_lines(
                f"{event.time_ns / 1e9:.3f} s: {event.description}"
            ),
        )
