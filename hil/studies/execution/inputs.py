"""Find and hash the input files on which a study's results depend.

A scenario names only some of them. The rest, such as a TrackRAD case's JSON or a plug-in's
weights, are found by recording every file that Python opens, so no reader has to declare its files.
"""

import glob
import hashlib
import os
import re
import site
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hil.errors import InputError

FileHashes = dict[str, str]  # SHA-256 by absolute path

DISTRIBUTION = "mr-hil"
MISSING_FILE_HASH = "missing"
PACKAGES = ("hil", "hil_controllers", "hil_drivers", "hil_scenarios", "hil_simulators")
SYSTEM_DIRECTORIES = ("/dev", "/etc", "/proc", "/sys", "/usr/lib", "/usr/share")
GENERATED_FILE = re.compile(r"__pycache__|\.(dist|egg)-info|\.(pyc|nbi|nbc)$")
METAIMAGE_SUFFIXES = (".mhd", ".mha")

_recordings: list[tuple[FileHashes, set[str]]] = []  # the files read, and the paths written


def hash_inputs(paths: Iterable[str]) -> FileHashes:
    """Return the version of hil, and the hash of each of `paths` and of its MetaImage data files.

    A directory has one hash for all its files. A path that does not exist has `MISSING_FILE_HASH`.
    """
    hashes = {DISTRIBUTION: _get_version()}
    for path in (Path(path) for path in paths if path != DISTRIBUTION):
        hashes[str(path)] = _hash_path(path)
        for header in path.rglob("*.mh[ad]") if path.is_dir() else [path]:
            hashes |= {str(file): _hash_path(file) for file in _find_metaimage_data(header)}
    return hashes


def find_changed_input(expected: FileHashes) -> str | None:
    """Return the first input whose present hash differs from that in `expected`, or None."""
    actual = hash_inputs(expected)
    return next((name for name in expected if actual[name] != expected[name]), None)


def clear_hash_cache() -> None:
    """Make the next hash of each file read its content, whatever its size and timestamps."""
    _hash_content.cache_clear()


@contextmanager
def record_reads() -> Iterator[FileHashes]:
    """Yield a dict that receives the hash of each user file, as it was when the block opened it.

    At its end, the files that it also wrote and the temporary ones are left out.
    """
    _install_audit_hook()
    hashes, written = FileHashes(), set[str]()
    _recordings.append((hashes, written))
    try:
        yield hashes
    finally:
        _recordings[:] = [entry for entry in _recordings if entry[0] is not hashes]
        for path in [*written, *(p for p in hashes if not Path(p).exists())]:
            hashes.pop(path, None)


def hash_imported_modules(plugin_files: Sequence[str]) -> FileHashes:
    """Return the hashes of the loaded user modules in or below the directories of `plugin_files`.

    Python reads a module once, so its first hash is kept until it is reloaded.
    """
    directories = tuple(f"{Path(file).parent}{os.sep}" for file in plugin_files)
    hashes = {}
    for name, module in list(sys.modules.items()) if directories else ():
        spec = getattr(module, "__spec__", None)
        file = str(getattr(spec, "origin", None))
        if file.startswith(directories) and name != "__main__" and is_user_file(file):
            hashes[file] = vars(spec).setdefault("hil_sha256", _hash_path(Path(file)))
    return hashes


def is_user_file(path: str) -> bool:
    """Return whether the absolute `path` lies outside hil, Python, the system and their caches."""
    return not (path.startswith(_list_library_directories()) or GENERATED_FILE.search(path))


@cache
def _get_version() -> str:
    return version(DISTRIBUTION)


@cache
def _list_library_directories() -> tuple[str, ...]:
    directories = [*SYSTEM_DIRECTORIES, *site.getsitepackages(), site.getusersitepackages()]
    directories.append(str(Path(os.__file__).parent))
    for spec in filter(None, map(find_spec, PACKAGES)):
        directories += spec.submodule_search_locations or []
    return tuple(f"{form}{os.sep}" for name in directories for form in (name, Path(name).resolve()))


@cache
def _install_audit_hook() -> None:
    _list_library_directories()  # computed first, since that may open files
    sys.addaudithook(_record_open)


def _record_open(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or not _recordings or isinstance(arguments[0], int):
        return
    (hashes, written), (name, _, flags) = _recordings[-1], arguments
    path = str(Path(os.fsdecode(name)).absolute())
    if flags & (os.O_WRONLY | os.O_RDWR):
        written.add(path)
    elif path not in hashes and path not in written and is_user_file(path) and Path(path).is_file():
        hashes[path] = MISSING_FILE_HASH  # ends the recursion: hashing opens the file again
        hashes |= hash_inputs([path])


def _find_metaimage_data(header: Path) -> list[Path]:
    """Return the data files that `header` names. ITK opens them in C++, where no hook sees it."""
    if header.suffix.lower() not in METAIMAGE_SUFFIXES or not header.is_file():
        return []
    with header.open("rb") as file:
        lines = (os.fsdecode(line).strip() for line in file)
        entry = next((line for line in lines if line.startswith("ElementDataFile")), "")
        value = entry.removeprefix("ElementDataFile").lstrip(" \t=:")
        names = list(lines) if value.split()[:1] == ["LIST"] else [value]
    if numbered := re.fullmatch(r"(.*)%\d*d(.*?)(\s+-?\d+)*", value):  # slice%03d.raw 1 40 1
        pattern = f"{glob.escape(numbered[1])}*{glob.escape(numbered[2])}"
        names = sorted(glob.glob(pattern, root_dir=header.parent))  # noqa: PTH207  may be absolute
    files = (header.parent / f"{name}{suffix}" for name in names for suffix in ("", ".gz", ".Z"))
    return list(filter(Path.is_file, files))


def _hash_path(path: Path) -> str:
    if path.is_dir():
        files = sorted(filter(Path.is_file, path.rglob("*")))
        listing = [(file.relative_to(path).as_posix(), _hash_path(file)) for file in files]
        return hashlib.sha256(ascii(listing).encode()).hexdigest()
    try:
        status = path.stat()
        return _hash_content(path, (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    except FileNotFoundError, NotADirectoryError:
        return MISSING_FILE_HASH
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None


@cache
def _hash_content(path: Path, signature: tuple[int, ...]) -> str:
    """`signature` only keys the cache, which makes a check after every run cheap."""
    with path.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
