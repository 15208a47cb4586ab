"""Load and validate a scenario from a bundled name, a file or a dict, with overrides."""

import os
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from hil_drivers.core.errors import InputError
from hil_drivers.core.options import suggest_choice, validate_options
from hil_scenarios import bundled
from hil_scenarios.config.layers import (
    OVERRIDES_SOURCE,
    ScenarioLayer,
    index_by_name,
    join_path,
    read_overrides,
    read_scenario_file,
    resolve_paths,
)
from hil_scenarios.config.limits import Limits
from hil_scenarios.config.plugins import is_plugin
from hil_scenarios.config.registry import ComponentRegistry
from hil_scenarios.config.schema import Scenario
from hil_simulators.delays import DeviceDelayOptions
from hil_simulators.transport import TransportOptions

type ScenarioSource = str | Path | Mapping[str, Any]

# A file with all of these keys was written by `hil show` or saved with a run.
RESOLVED_KEYS = {"format", "seed", "learning", "target", "processing", "control", "interlock"}
REPLACING_OPTIONS: dict[str, Any] = {"transport": TransportOptions, "device": DeviceDelayOptions}
DEFAULT_KINDS = {
    name: registry.default_kind
    for name, field in Scenario.model_fields.items()
    for registry in field.metadata
    if isinstance(registry, ComponentRegistry)
}


def load_scenario(
    scenario: ScenarioSource,
    overrides: Mapping[str, object] | None = None,
    *,
    imports_plugins: bool = True,
) -> Scenario:
    """Return `scenario`, a bundled name, a path or a dict, with the dotted keys in `overrides`.

    Without `imports_plugins` no plug-in's code runs, and the result can be shown but not run.
    Raises `InputError` with the location of each invalid key.
    """
    if not (isinstance(scenario, str | Path | Mapping) and isinstance(overrides or {}, Mapping)):
        raise InputError(
            "Give the scenario as a name, a path or a dict, and its overrides as a dict; "
            f"got {scenario!r:.60} and {overrides!r:.60}."
        )
    if isinstance(scenario, Mapping):
        name, top = "scenario", ScenarioLayer("`scenario`", resolve_paths(scenario, Path.cwd()))
        top.locations = dict.fromkeys(_iter_dotted_keys(top.data), top.source)
    else:
        name, top = Path(scenario).stem, read_scenario_file(_find_file(str(scenario), Path()))
    directory = Path() if isinstance(scenario, Mapping) else Path(top.source).parent
    layers = [*_read_inherited_layers(top, directory, ()), top, read_overrides(overrides or {})]
    data: dict[str, Any] = {}
    locations: dict[str, str] = {}
    for layer in layers:
        data = _merge_sections(data, layer.data)
        locations |= layer.locations
    changed_keys = [key for key in overrides or {} if key != "seed"]
    if changed_keys and "description" not in changed_keys and data.get("description"):
        data["description"] = f"{name}, with changes to {', '.join(changed_keys)}."
    find_location = partial(_find_location, locations, top.source)
    validate = partial(Scenario.model_validate, context={"imports_plugins": imports_plugins})
    loaded = validate_options(validate, data, find_location)
    user_layers = layers[-1:] if str(scenario) in bundled.list_paths() else layers[-2:]
    keys = [key for layer in user_layers for key in _list_stated_limits(layer.data)]
    loaded.set_origin(name, {key: find_location(f"limits.{key}") for key in keys})
    loaded.validate_limits(loaded.features)
    return loaded


def _iter_dotted_keys(section: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in section.items():
        yield f"{prefix}{key}"
        if isinstance(value, dict):
            yield from _iter_dotted_keys(value, f"{prefix}{key}.")


def _find_file(name: str, directory: Path, error_prefix: str = "") -> Path:
    bundled_paths, path = bundled.list_paths(), join_path(directory, name)
    if name in bundled_paths:
        return bundled_paths[name]
    if not os.path.exists(path):  # noqa: PTH110  Path.exists may raise
        fix = "check the path" if path.suffix else suggest_choice(name, bundled_paths)
        raise InputError(f"{error_prefix}no such scenario: {name}; {fix}")
    return path


def _read_inherited_layers(
    layer: ScenarioLayer, directory: Path, visited: tuple[Path, ...]
) -> list[ScenarioLayer]:
    """Return the layers that `layer` extends, the most basic first."""
    if (name := layer.data.pop("extends", None)) is None:
        return []
    location = layer.locations.get("extends", layer.source)
    path = _find_file(str(name), directory, f"{location}: extends: ")
    if path.resolve() in visited:
        raise InputError(f"{location}: extends leads back to {path}; extend another scenario.")
    parent = read_scenario_file(path)
    parent.data.pop("description", None)
    return [*_read_inherited_layers(parent, path.parent, (*visited, path.resolve())), parent]


def _merge_sections(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Merge key by key, except that a new `kind` drops the options inherited for the old one."""
    merged = dict(base)
    for key, value in changes.items():
        inherited = base.get(key)
        if key in DEFAULT_KINDS and is_plugin(value) and not isinstance(value, str):
            value = {"kind": value}
        if key == "stages" and isinstance(value, dict) and isinstance(inherited, list):
            value = _merge_stages(inherited, value)
        if isinstance(value, dict) and isinstance(inherited, dict):
            if (options := REPLACING_OPTIONS.get(key)) and value.get(options.REPLACING_KEY):
                inherited = {k: v for k, v in inherited.items() if k not in options.REPLACED_KEYS}
            kind = str(inherited.get("kind", DEFAULT_KINDS.get(key))).lower()
            if str(value.get("kind", kind)).lower() == kind:
                value = _merge_sections(inherited, value)
        merged[key] = value
    return merged


def _merge_stages(stages: list[Any], changes: dict[str, Any]) -> list[Any]:
    """Return the transport `stages` with `changes`, which are by the name of the stage."""
    by_name = index_by_name(stages)
    for name in sorted(changes.keys() - by_name.keys()):
        raise InputError(f"transport.stages: no stage {name!r}; {suggest_choice(name, by_name)}")
    merged = _merge_sections(by_name, changes)
    return [merged[str(s.get("name"))] if s in by_name.values() else s for s in stages]


def _find_location(locations: dict[str, str], default: str, key: str) -> str:
    """Return where `key` or its nearest parent was written. An override of a child comes first."""
    if OVERRIDES_SOURCE in (locations[name] for name in locations if name.startswith(f"{key}.")):
        return OVERRIDES_SOURCE
    while key and key not in locations:
        key = key.rpartition(".")[0]
    return locations.get(key, default)


def _list_stated_limits(data: dict[str, Any]) -> list[str]:
    """Return the limits that a user wrote in `data`, as opposed to those that hil filled in.

    A resolved scenario gives a value to every limit that has a default. One from 0.3, which has no
    `peak_temperature_c`, also holds the optional limits that it inherited.
    """
    keys = list(data.get("limits") or ())
    if not data.keys() >= RESOLVED_KEYS:
        return keys
    optional = [key for key in keys if Limits.model_fields[key].default is None]
    return optional if "peak_temperature_c" in keys else []
