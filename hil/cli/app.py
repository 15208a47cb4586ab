"""The `hil` command: registers the subcommands, and maps exceptions to messages and exit codes."""

import codecs
import os
import re
import signal
import sys
from io import TextIOWrapper
from typing import Any, NoReturn, cast

from cyclopts import App, CycloptsError, Parameter

from hil.cli import console
from hil.cli.commands import recordings, scenarios, studies, tune
from hil.cli.options import ExitCode
from hil.errors import InputError, LinkError, RunAbortedError, is_disk_full


def _get_version() -> str:
    from importlib.metadata import version

    return version("mr-hil")


app = App(
    name="hil",
    help="Closed-loop simulation of MR-guided therapy of moving organs. For research only.",
    version=_get_version,
    console=console.PipeTolerantConsole(),
    default_parameter=Parameter(negative=()),
    suppress_keyboard_interrupt=False,
    result_action="return_value",
)
app.command(scenarios.list_scenarios, name="list")
for command in (
    *(scenarios.run, scenarios.show, scenarios.report),
    *(recordings.track, recordings.predict, recordings.inspect),
    *(studies.sweep, studies.compare, studies.budget, studies.response, studies.reproduce),
    tune.tune,
):
    app.command(command)
# Imported on first use, since their help lists what the registry holds, which imports NumPy.
for name, target, summary in (
    ("emulate", "emulate", "Serve an emulated device on a port, until Ctrl-C."),
    ("stage", "app", "Test a motion stage, on a serial port or on its emulator."),
):
    app.command(f"hil.cli.commands.stage:{target}", name=name, help=summary)


def main(arguments: list[str] | None = None) -> int:
    """Run the command in `arguments`, by default `sys.argv`, and return its exit code."""
    if arguments is None:
        _configure_process()
    try:
        return int(app(arguments, exit_on_error=False) or 0)
    except CycloptsError:  # already printed
        return ExitCode.BAD_INPUT
    except (Exception, KeyboardInterrupt, SystemExit) as error:  # none may exit like a verdict
        if message := _describe_error(error):
            console.show_error(_format_options(message, arguments))
        return ExitCode.BAD_INPUT if isinstance(error, InputError) else ExitCode.ABORTED


def _describe_error(error: BaseException) -> str | None:
    """Return the message for `error`, if it has one, and print the traceback of a defect."""
    notes = " ".join(getattr(error, "__notes__", ()))  # how to resume a study
    if isinstance(error, KeyboardInterrupt):
        return f"Interrupted. {notes or 'A run that had started is saved as aborted.'}"
    if is_disk_full(error):
        console.flush_stdout()
        return f"Cannot write the results: {error}. {notes}".rstrip()
    if isinstance(error, OSError) and notes:
        return f"{error}. {notes}"
    cause = error.__cause__ if isinstance(error, RunAbortedError) else error
    is_expected = isinstance(error, InputError) or isinstance(cause, LinkError)
    if cause and not (is_expected or is_disk_full(cause)):
        from hil_scenarios.config.plugins import format_user_traceback

        print(format_user_traceback(cause), file=sys.stderr)
    return str(error) if is_expected or cause is not error else None


def _configure_process() -> None:
    """Handle SIGTERM and SIGHUP like Ctrl-C, and replace characters that stdout cannot encode."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        signal.signal(signal.SIGHUP, _handle_hangup)
    codecs.register_error("hil", _replace_with_ascii)
    cast(TextIOWrapper, sys.stdout).reconfigure(errors="hil")


def _handle_hangup(*_: object) -> NoReturn:
    """Raise `KeyboardInterrupt` once, and redirect stdout and stderr to the null device.

    A closing terminal may send SIGHUP twice, and accepts no more output.
    """
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    raise KeyboardInterrupt


def _replace_with_ascii(error: Any) -> tuple[str, int]:
    """Return an ASCII substitute for the character at `error.start`, and the index to resume at."""
    return {"≤": "<=", "≥": ">=", "−": "-"}.get(error.object[error.start], "?"), error.start + 1


def _format_options(message: str, arguments: list[str] | None) -> str:
    """Replace each `parameter` in `message` with its flag, if the invoked command has one."""
    command = app.parse_commands(arguments)[1][-1]
    flags = {name for argument in command.assemble_argument_collection() for name in argument.names}

    def format_option(match: re.Match[str]) -> str:
        flag = "--set" if match[1] == "overrides" else f"--{match[1].replace('_', '-')}"
        return next((name for name in (flag, flag.removesuffix("s")) if name in flags), match[0])

    return re.sub(r"`(\w+)`", format_option, message)
