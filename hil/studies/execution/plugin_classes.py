"""Carry a plug-in that was given as a class object to a study's workers, and detect its changes.

Loading the class from its file would execute the calling script again.
"""

import hashlib
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from io import BytesIO
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any
from uuid import uuid4

import cloudpickle  # type: ignore[import-untyped]

from hil.errors import InputError
from hil.studies.execution.inputs import hash_inputs, is_user_file


class PluginClass:
    """A class, the `digest` of its definition, and the `source_file` of its module, if any.

    It pickles by value, and the class is rebuilt only by `load_class`.
    """

    def __init__(self, cls: type) -> None:
        self._class: type | None = cls
        self.source_file: str | None = getattr(sys.modules.get(cls.__module__), "__file__", None)
        try:
            _DefinitionPickler(definition := BytesIO()).dump(cls)
            self.digest = hashlib.sha256(definition.getvalue()).hexdigest()
        except Exception:  # it uses an object whose state cannot be compared, so it never resumes
            self.digest = uuid4().hex

    @cached_property
    def payload(self) -> bytes:
        """The pickled class. Raises `InputError` if it uses an object that cannot be pickled."""
        cls = self.load_class()
        module = sys.modules.get(cls.__module__) if _is_user_module(cls.__module__) else None
        if module:
            cloudpickle.register_pickle_by_value(module)
        try:
            return cloudpickle.dumps(cls)
        except Exception as error:
            raise InputError(
                f"{cls.__name__} cannot be sent to a worker process ({error}). "
                "Set `workers` to 0, or give the kind as file.py:Class."
            ) from None
        finally:
            if module:
                cloudpickle.unregister_pickle_by_value(module)

    def load_class(self) -> type:
        """Return the class. In a worker process, unpickle it, with its directory importable."""
        if self._class is not None:
            return self._class
        if self.source_file and (directory := str(Path(self.source_file).parent)) not in sys.path:
            sys.path.append(directory)
        cls = cloudpickle.loads(self.payload)
        if cls.__module__ == "__main__":  # so that the run's files name the script, not the worker
            sys.modules["__main__"].__file__ = self.source_file
        return cls

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_class": None, "payload": self.payload}


class _DefinitionPickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Writes the user's code and the values that it refers to, identically in every process.

    cloudpickle's own output holds random identifiers, line numbers and unordered sets.
    """

    def __init__(self, file: BytesIO) -> None:
        super().__init__(file)
        self._indices: dict[object, int] = {}

    def persistent_id(self, value: Any) -> object:
        """Return what is written in place of `value`, or None to pickle it as usual."""
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        if isinstance(value, CodeType):
            return value.co_code, value.co_consts, value.co_names, value.co_exceptiontable
        if isinstance(value, ModuleType):
            file = _is_user_module(value.__name__) and getattr(value, "__file__", None)
            return value.__name__, file and hash_inputs([file])[file]
        if not isinstance(value, type | FunctionType):
            is_decorator = callable(value) and hasattr(value, "__wrapped__")  # such as numba's
            return [value.__wrapped__] if is_decorator else None
        if not _is_user_module(value.__module__) and "<locals>" not in value.__qualname__:
            return value.__module__, value.__qualname__
        if value in self._indices:
            return self._indices[value]
        self._indices[value] = len(self._indices)
        return _describe_class(value) if isinstance(value, type) else _describe_function(value)


def _describe_class(cls: type) -> object:
    """Return the bases and members of `cls`, without those that Python and pydantic generate."""
    members = [
        (name, member)
        for name, member in vars(cls).items()
        if not name.startswith(("__annotate", "_abc_"))
        and (isinstance(member, FunctionType) or not name.startswith("__"))
    ]
    return cls.__qualname__, cls.__bases__, members


def _describe_function(function: FunctionType) -> object:
    """Return the code of `function`, its defaults, and its closure and global variables."""
    scope = function.__globals__
    names = dict.fromkeys(_find_code_names(function.__code__))
    is_users = _is_user_module(scope.get("__name__", ""))
    values: list[object] = [(name, scope[name]) for name in names if is_users and name in scope]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the cell is empty
            values.append(cell.cell_contents)
    return function.__code__, function.__defaults__, function.__kwdefaults__, values


def _find_code_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _find_code_names(constant)


def _is_user_module(name: str) -> bool:
    if name == "__main__" or name not in sys.modules:
        return True
    file = getattr(sys.modules[name], "__file__", None)
    return file is not None and is_user_file(file)
