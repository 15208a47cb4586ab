"""Loading of plug-ins: users' classes that a scenario names as `file.py:Class`, or holds."""

import hashlib
import inspect
import re
import sys
import traceback
from collections.abc import Sequence
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from hil_drivers.core.errors import InputError
from hil_drivers.core.options import make_key_error, suggest_choice
from hil_scenarios.config.layers import PLUGIN_SEPARATOR

FRAMEWORK_PACKAGES = re.compile(
    r"(hil(_(controllers|drivers|scenarios|simulators))?|simpy|concurrent)(\..*)?"
)


def is_plugin(kind: object) -> bool:
    """Return whether `kind` is a `file.py:Class` name, a class, or an instance of a class."""
    if isinstance(kind, str):
        return PLUGIN_SEPARATOR in kind
    return isinstance(kind, type) or type(kind).__module__ != "builtins"


def load_plugin(kind: str | type, methods: Sequence[str]) -> tuple[str, type[Any]]:
    """Return the `file.py:Class` name and the class of `kind`, which must have `methods`."""
    if isinstance(kind, type):
        file = getattr(inspect.getmodule(kind), "__file__", None)
        name, cls = f"{file or kind.__module__}:{kind.__qualname__}", kind
    else:
        file, _, class_name = kind.rpartition(":")
        classes = {k: v for k, v in vars(_import_file(Path(file))).items() if isinstance(v, type)}
        if class_name not in classes:
            suggestion = suggest_choice(class_name, classes)
            raise make_key_error("kind", f"{file} has no class {class_name}; {suggestion}")
        name, cls = kind, classes[class_name]
    missing = [method for method in methods if not callable(getattr(cls, method, None))]
    if missing := missing or sorted(getattr(cls, "__abstractmethods__", ())):
        raise make_key_error("kind", f"{cls.__name__} needs the method(s) {', '.join(missing)}")
    return name, cls


def hash_plugin_source(kind: str) -> str | None:
    """Return the SHA-256 of the file in the `file.py:Class` name `kind`, if it exists."""
    path = Path(kind.rpartition(":")[0])
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def is_framework_frame(frame: FrameType) -> bool:
    """Return whether the stack `frame` runs code of hil or SimPy, rather than a user's."""
    return bool(FRAMEWORK_PACKAGES.fullmatch(frame.f_globals.get("__package__") or ""))


def format_user_traceback(error: BaseException) -> str:
    """Return the traceback of `error`, from the first frame of a user's code if it has one."""
    while type(error.__cause__) is type(error):  # SimPy raises a copy
        error = error.__cause__
    report = traceback.TracebackException.from_exception(error)
    internal = [is_framework_frame(frame) for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not all(internal) or isinstance(error, SyntaxError):
        del report.stack[: internal.index(False) if False in internal else None]
    return "".join(report.format()).rstrip()


def _import_file(path: Path) -> ModuleType:
    """Run the file once for each content, under a module name that shadows no other."""
    if not (sha256 := hash_plugin_source(f"{path}:")):
        raise make_key_error("kind", f"there is no file {path}; check the path")
    name = f"hil_plugin_{sha256[:16]}"
    if name not in sys.modules:
        spec = spec_from_file_location(name, path)
        assert spec
        module = sys.modules[name] = module_from_spec(spec)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # so that it can import the files beside it
        try:
            exec(compile(path.read_bytes(), path, "exec"), vars(module))  # bytecode may be stale
        except (Exception, SystemExit) as error:
            del sys.modules[name]
            raise InputError(f"{path} could not be run:\n{format_user_traceback(error)}") from None
    return sys.modules[name]
