"""The layers of a scenario: YAML files and overrides, as plain data with source locations.

Every scalar stays a string for the schema to convert. YAML's own rules would read `1e-3` as a
string, `off` as false and `010` as 8.
"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from hil_drivers.core.errors import InputError

PLUGIN_SEPARATOR = ".py:"
OVERRIDES_SOURCE = "`overrides`"  # the command line shows this as --set
MAX_FILE_BYTES = 1_000_000
MAX_KEY_LENGTH = 200  # of a dotted key
NULL_SPELLINGS = ("", "~", "null", "none")


@dataclass
class ScenarioLayer:
    """The keys of one scenario file, or of one set of overrides."""

    source: str
    data: dict[str, Any] = field(default_factory=dict)
    locations: dict[str, str] = field(default_factory=dict)  # the file and line, by dotted key


def read_scenario_file(path: Path) -> ScenarioLayer:
    """Read the YAML file at `path`, without the files that it extends."""
    layer = ScenarioLayer(str(path))
    try:
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise InputError(f"{path} has {size:,} bytes, and a scenario may have 1 MB.")
        text = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    data = _parse_yaml(text, "", layer)
    if not isinstance(data, dict):
        raise InputError(f"{path} holds no keys. Start a scenario with `extends: liver-hifu`.")
    layer.data = resolve_paths(data, path.parent)
    return layer


def read_overrides(overrides: Mapping[str, object]) -> ScenarioLayer:
    """Convert `overrides`, which maps dotted keys to values or to their YAML text, to a layer."""
    layer = ScenarioLayer(OVERRIDES_SOURCE)
    for key, value in overrides.items():
        *parents, name = key.split(".")
        section = layer.data
        for parent in parents:
            if not isinstance(section := section.setdefault(parent, {}), dict):
                raise InputError(f"{layer.source}: {key}: {parent} is also set whole; keep one.")
        if name in section:
            raise InputError(f"{layer.source}: {key} is set twice; keep one.")
        if isinstance(value, str) and (name != "file" or value.lower() in NULL_SPELLINGS):
            value = _parse_yaml(value, key, layer)
        section[name] = resolve_paths(value, Path.cwd()) if isinstance(value, dict) else value
        children = [f"{key}.{child}" for child in value] if isinstance(value, dict) else []
        layer.locations |= dict.fromkeys([key, *children], layer.source)
    layer.data = resolve_paths(layer.data, Path.cwd())
    return layer


def join_path(directory: Path, name: str | Path) -> Path:
    """Return `directory / name`, with a leading `~` expanded. An unknown `~user` is unchanged."""
    return directory / os.path.expanduser(name)  # noqa: PTH111  Path.expanduser would raise


def resolve_paths(section: Mapping[str, Any], directory: Path) -> dict[str, Any]:
    """Return a copy of `section` in which each file path, relative to `directory`, is absolute."""
    resolved = {}
    for key, value in section.items():
        if isinstance(value, dict):
            value = resolve_paths(value, directory)
        elif key == "stages" and isinstance(value, list | tuple):
            value = [resolve_paths(v, directory) if isinstance(v, dict) else v for v in value]
        elif key == "file" and isinstance(value, str | Path):
            value = str(join_path(directory, value).resolve())
        elif key == "kind" and isinstance(value, str) and PLUGIN_SEPARATOR in value:
            file, _, name = value.rpartition(":")
            value = f"{join_path(directory, file).resolve()}:{name}"
        resolved[key] = value
    return resolved


def index_by_name(items: list[Any]) -> dict[str, Any]:
    """Return the sections in `items`, such as transport stages, by their `name`."""
    return {str(item.get("name")): item for item in items if isinstance(item, dict)}


def find_named_files(data: object) -> Iterator[str]:
    """Yield every `file` in the resolved scenario `data`, and the source file of every `kind`."""
    if isinstance(data, dict):
        if isinstance(file := data.get("file"), str):
            yield file
        if (source := str(data.get("kind")).rpartition(":")[0]).endswith(".py"):
            yield source
        data = list(data.values())
    if isinstance(data, list):
        for item in data:
            yield from find_named_files(item)


def _parse_yaml(text: str | bytes, root_key: str, layer: ScenarioLayer) -> Any:
    """Parse `text`, the value of `root_key` or a whole file, and add its keys' locations."""
    visited: set[int] = set()
    expanded_length = 0

    def format_location(mark: yaml.Mark | Any) -> str:
        return f"{layer.source}, line {mark.line + 1}" if mark and not root_key else layer.source

    def convert_node(node: yaml.Node, key: str) -> Any:
        nonlocal expanded_length
        if len(key) > MAX_KEY_LENGTH:
            raise InputError(f"{layer.source}: {key[:40]!r}… is over {MAX_KEY_LENGTH} characters.")
        if isinstance(node, yaml.ScalarNode):
            if (expanded_length := expanded_length + len(node.value)) > MAX_FILE_BYTES:
                raise InputError(f"{layer.source}: {key}: the aliases expand to over 1 MB.")
            return None if node.value.lower() in NULL_SPELLINGS else node.value
        if id(node) in visited:
            raise InputError(f"{layer.source}: {key}: only single values can be aliased.")
        visited.add(id(node))
        if isinstance(node, yaml.SequenceNode):
            return [convert_node(item, f"{key}.{i}") for i, item in enumerate(node.value)]
        section = {}
        for name_node, value in node.value:
            name, location = name_node.value, format_location(name_node.start_mark)
            if not isinstance(name, str) or name == "<<":
                raise InputError(f"{location}: a key must be a name, not a collection or a merge.")
            dotted_key = f"{key}.{name}".lstrip(".")
            if name in section:
                raise InputError(f"{location}: {dotted_key} is given twice; keep one.")
            layer.locations[dotted_key] = location
            section[name] = convert_node(value, dotted_key)
        return section

    try:
        root = yaml.compose(text, yaml.BaseLoader)
        return root and convert_node(root, root_key)
    except (yaml.YAMLError, RecursionError) as error:
        problem = getattr(error, "problem", "it is not plain text")
        location = format_location(getattr(error, "problem_mark", None))
        advice = "indent with spaces, and check brackets and colons"
        if isinstance(error, yaml.reader.ReaderError):
            advice = "give a scenario file, in UTF-8"
        prefix = ": ".join(filter(None, [location, root_key]))
        raise InputError(f"{prefix}: not valid YAML ({problem}); {advice}.") from None
