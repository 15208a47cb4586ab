"""The output directory of any command, and its summary.json. None overwrites another."""

import json
import platform
from datetime import datetime
from functools import cache
from importlib.metadata import version
from itertools import count
from pathlib import Path

from hil.errors import InputError, is_disk_full

RUN_FORMAT = 1
RESERVED_SUMMARY_BYTES = 32_768


def validate_output_directory(out: str | Path | None) -> None:
    """Raise `InputError` if `out` is a file or a directory that is not empty."""
    try:
        is_used = out and Path(out).exists() and (Path(out).is_file() or any(Path(out).iterdir()))
    except OSError as error:
        raise InputError(f"Cannot write to {out}: {error.strerror}.") from None
    if is_used:
        raise InputError(f"{out} is already in use. Give `out` a new or empty directory.")


def create_output_directory(out: str | Path | None, name: str) -> Path:
    """Create and return the directory `out` or, if that is None, `runs/NAME-DATE-TIME`."""
    validate_output_directory(out)
    stem = f"{name}-{datetime.now():%Y%m%d-%H%M%S}"
    for attempt in count(1):
        path = Path(out or Path("runs", stem if attempt == 1 else f"{stem}-{attempt}"))
        try:
            path.mkdir(parents=True, exist_ok=bool(out))
            (path / "summary.json").touch(exist_ok=False)  # only one process can succeed
            break
        except OSError as error:
            if is_disk_full(error):
                raise
            if out or not path.is_dir():
                raise InputError(f"Cannot write to {path}: {error.strerror}.") from None
    return path


def write_summary(directory: Path, content: dict[str, object]) -> None:
    """Replace summary.json in `directory` with `content`, the format and the software versions."""
    summary = {"format": RUN_FORMAT, **content, "versions": _get_versions()}
    text = json.dumps(summary, indent=2, allow_nan=False) + "\n"
    write_atomically(directory / "summary.json", text.encode())


def reserve_summary(directory: Path) -> None:
    """Allocate disk space for the next summary in `directory`, so that a full disk keeps it."""
    (directory / "summary.json.part").write_bytes(b" " * RESERVED_SUMMARY_BYTES)


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path` in one step, so that a kill or a full disk leaves no part of it."""
    draft = path.with_name(f"{path.name}.part")
    try:
        with draft.open("r+b" if draft.exists() else "wb") as file:  # keeps reserved space
            file.write(content)
            file.truncate()
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@cache
def _get_versions() -> dict[str, str]:
    versions = {name: version(name) for name in ("mr-hil", "numpy", "scipy", "numba", "simpy")}
    return versions | {"python": platform.python_version()}


class ResultWriter:
    """Creates a tool's output directory, whose summary has the `status` "aborted" until completed.

    `out` and `name` are as for `create_output_directory`. Every summary has the entries `header`.
    """

    def __init__(self, out: str | Path | None, name: str, **header: object) -> None:
        self.directory, self.header = create_output_directory(out, name), header
        self.write_summary(is_completed=False)

    def write_summary(self, *, is_completed: bool = True, **content: object) -> None:
        """Replace summary.json with the status from `is_completed`, the header and `content`."""
        status = "completed" if is_completed else "aborted"
        write_summary(self.directory, {"status": status, **self.header, **content})
