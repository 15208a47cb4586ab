"""Terminal output of the command line. User-supplied text is never parsed as Rich markup."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

STATUS_STYLES = {
    **dict.fromkeys(("pass", "held"), "green"),
    **dict.fromkeys(("fail", "aborted", "did not hold"), "bold red"),
    **dict.fromkeys(("not-assessed", "not assessed", "not shown"), "yellow"),
}


class PipeTolerantConsole(Console):
    """A console that ignores a closed pipe, as after `| head`, so the exit code is unaffected."""

    def on_broken_pipe(self) -> None:
        """Redirect further output to the null device."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def _create_console(stderr: bool = False) -> Console:
    return PipeTolerantConsole(stderr=stderr, markup=False, highlight=False, emoji=False)


@contextmanager
def show_progress(title: str) -> Iterator[ProgressBar]:
    """Show a progress bar named `title` on stderr; it is indeterminate until its first update."""
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    console = _create_console(stderr=True)
    with Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=4,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task("Preparing (the first run also compiles)", total=None)
        yield ProgressBar(lambda **fields: bar.update(task, **fields), title)


class ProgressBar:
    """A progress callback that takes the completed fraction, from 0 to 1."""

    def __init__(self, update: Callable[..., None], title: str) -> None:
        self._update, self._title = update, title

    def __call__(self, fraction: float) -> None:
        self._update(description=self._title, completed=fraction, total=1)

    def set_description(self, status: str) -> None:
        """Replace the text beside the bar with `status`."""
        self._title = status
        self._update(description=status)


def style_status(text: str, status: str | None = None) -> Text:
    """Return `text` in the colour of `status`, which defaults to `text`."""
    return Text.assemble((text, STATUS_STYLES[status or text]))


def write_lines(*lines: object, end: str = "\n") -> None:
    """Print `lines` verbatim, followed by `end`, with no styling or wrapping."""
    try:
        print(*lines, sep="\n", end=end, flush=True)
    except BrokenPipeError:
        _create_console().on_broken_pipe()


def flush_stdout() -> None:
    """Flush stdout, or discard it if its disk is full: Python would fail on it again at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        _create_console().on_broken_pipe()


def show_lines(*lines: str | Text) -> None:
    """Print `lines` with their styles and no wrapping."""
    _create_console().print(*lines, sep="\n", soft_wrap=True)


def show_rows(rows: Iterable[Sequence[str | Text]], header: Sequence[str] = ()) -> None:
    """Print `rows` as a borderless table, with an optional `header` row."""
    table = Table(*header, box=None, show_header=bool(header), pad_edge=False, padding=(0, 1))
    for row in rows:
        table.add_row(*row)
    _create_console().print(table)


def show_tables(tables: Mapping[str, Sequence[Sequence[str]]]) -> None:
    """Print `tables`, which maps each title to its rows; the first row is the header."""
    for title, (header, *rows) in tables.items():
        show_lines(Text(title, "bold"))
        show_rows(rows, header)
        show_lines("")


def show_footer(notes: Iterable[str], output_directory: Path) -> None:
    """Print `notes` and the path of the report in `output_directory`."""
    show_lines(*notes, f"Report: {output_directory / 'report.html'}")


def show_error(message: str) -> None:
    """Print `message` to stderr, prefixed with the program name."""
    print(f"hil: {message}", file=sys.stderr)
