"""The validated scenarios that a study runs, and grids of them."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import yaml

from hil.errors import InputError
from hil.recording.redaction import SEPARATOR, label_path, number_duplicates
from hil.studies.execution.inputs import record_reads
from hil.studies.execution.plugin_classes import PluginClass
from hil_drivers.core.options import validate_options
from hil_scenarios.config.layers import OVERRIDES_SOURCE, find_named_files, index_by_name
from hil_scenarios.config.limits import Feature
from hil_scenarios.config.loader import ScenarioSource, load_scenario
from hil_scenarios.config.registry import ComponentSpec
from hil_scenarios.config.schema import Scenario

MAX_GRID_POINTS = 5_000
MAX_RUNS = 100_000
GridAxes = Mapping[str, Collection[object]]  # the values of each dotted key


@dataclass(frozen=True)
class ScenarioVariant:
    """A scenario with every key resolved, so that it runs the same in any directory or process."""

    name: str
    labels: dict[str, str]  # its columns in results.csv; they hold no directory name
    text: str  # JSON, which is also YAML
    classes: dict[str, PluginClass]  # by section, for each `kind` that was given as a class
    stated_limits: dict[str, str]  # as in `Scenario`
    imported_files: tuple[str, ...] = ()  # read while its plug-ins were imported

    @property
    def data(self) -> dict[str, Any]:
        """A new copy of the resolved scenario, in which every `kind` is text."""
        return json.loads(self.text)

    @property
    def digest(self) -> str:
        """A hash of the resolved scenario and of the definitions of `classes`."""
        content = self.text + "".join(plugin.digest for plugin in self.classes.values())
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    @property
    def input_paths(self) -> list[str]:
        """The input files that are known before a run. `digest` covers `classes` instead."""
        sections = [section for key, section in self.data.items() if key not in self.classes]
        options = [{**self.data[key], "kind": None} for key in self.classes]
        return [*find_named_files(sections + options), *self.imported_files]

    @property
    def plugin_files(self) -> list[str]:
        """The source file of each plug-in."""
        return [file for file in find_named_files(self.data) if file.endswith(".py")]

    def build_scenario_data(self) -> dict[str, Any]:
        """Return `data` with the class object as the `kind` of each section in `classes`."""
        data = self.data
        for key, plugin in self.classes.items():
            data[key]["kind"] = plugin.load_class()
        return data

    def apply_changes(self, labels: dict[str, str], changes: Mapping[str, object]) -> Self:
        """Return a copy with `labels`, and the value of each dotted key in `changes` replaced."""
        data = self.build_scenario_data()
        for key, value in changes.items():
            section, name = locate_key(data, key)
            section[name] = value
        classes = {key: plugin for key, plugin in self.classes.items() if key not in changes}
        text = _serialize_scenario(validate_options(Scenario.model_validate, data))
        return replace(self, labels=labels, text=text, classes=classes)

    def list_seeds(self, seed_count: int) -> range:
        """Return `seed_count` consecutive seeds, starting at the scenario's own."""
        if not 1 <= seed_count <= MAX_RUNS:
            raise InputError(f"`seeds` must be from 1 to {MAX_RUNS:,}, got {seed_count}.")
        return range(self.data["seed"], self.data["seed"] + seed_count)


def locate_key(data: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    """Return the section of `data` that holds the dotted `key`, and the key's name in it."""
    *section_names, name = key.split(".")
    for section_name in section_names:
        data = (index_by_name(data) if isinstance(data, list) else data)[section_name]
    return data, name


class CaseAxis(NamedTuple):
    """The overrides of each of `cases`, by the name that labels its variants under `column`."""

    column: str
    cases: Mapping[str, Mapping[str, object]]


def build_grid(
    scenarios: Sequence[ScenarioSource],
    vary: GridAxes,
    fixed: Mapping[str, object],
    seed_count: int,
    case_axis: CaseAxis | None = None,
) -> list[ScenarioVariant]:
    """Return each of `scenarios` at each combination of the values in `vary`, with `fixed` set.

    Each runs on every case of `case_axis`, which changes fastest, and then the last key.
    `seed_count` counts only towards the limit on a study's size.
    """
    axes = {key: _split_values(key, v) if isinstance(v, str) else v for key, v in vary.items()}
    for key, values in axes.items():
        _check_axis(key, values, fixed)
    column, cases = case_axis or ("", {"": {}})
    point_count = len(scenarios) * len(cases) * math.prod(map(len, axes.values()))
    if point_count > MAX_GRID_POINTS or point_count * seed_count > MAX_RUNS:
        raise InputError(
            f"The study has {point_count:,} grid points and {point_count * seed_count:,} runs. "
            f"The limits are {MAX_GRID_POINTS:,} points and {MAX_RUNS:,} runs; split it."
        )
    labelled_axes = [_label_axis(key, list(map(_to_builtin, axes[key]))) for key in axes]
    scenario_labels = number_duplicates(list(map(_label_scenario, scenarios)))
    wrap_class, variants = cache(PluginClass), []
    for scenario, scenario_label in zip(scenarios, scenario_labels, strict=True):
        for point, (name, case) in product(product(*labelled_axes), cases.items()):
            labels = {"scenario": scenario_label} if len(scenarios) > 1 else {}
            labels |= {key: label for key, label, _ in point}
            labels |= {column: name} if case_axis else {}
            overrides = {key: _to_builtin(value) for key, value in {**fixed, **case}.items()}
            overrides |= {key: value for key, _, value in point}
            variants.append(_load_variant(scenario, labels, overrides, case, wrap_class))
    return variants


def _check_axis(key: str, values: object, fixed: Mapping[str, object]) -> None:
    if key == "seed":
        raise InputError("seed cannot be varied. Give `seeds`, and set seed to the first of them.")
    if key in fixed:
        raise InputError(f"{key} is both set and varied; keep one.")
    if not isinstance(values, Collection) or isinstance(values, Mapping) or not len(values):
        raise InputError(f"`vary` {key}: give a list of values, got {values!r}.")


def _split_values(key: str, text: str) -> list[str]:
    """Split `text` at the commas outside brackets and quotes. Each value stays YAML text."""
    flow_sequence = f"[{text}]"
    try:
        (sequence,) = yaml.compose_all(flow_sequence, yaml.BaseLoader)
    except yaml.YAMLError, ValueError, RecursionError:
        raise InputError(
            f"`vary` {key}={text}: separate values with commas, close every bracket, "
            "and quote a value that has special characters."
        ) from None
    return [
        node.value
        if isinstance(node, yaml.ScalarNode) and key.endswith(".file")
        else flow_sequence[node.start_mark.index : node.end_mark.index]
        for node in sequence.value
    ]


def _load_variant(
    scenario: ScenarioSource,
    labels: dict[str, str],
    overrides: dict[str, object],
    case_keys: Collection[str],
    wrap_class: Callable[[type], PluginClass],
) -> ScenarioVariant:
    sections_first = dict(sorted(overrides.items(), key=lambda item: item[0].count(".")))
    try:
        with record_reads() as files_read:
            loaded = load_scenario(scenario, sections_first)
        text = _serialize_scenario(loaded)
        loaded.validate_limits(loaded.features - {Feature.WALL_CLOCK})
        given = [*overrides.values(), *(scenario.values() if isinstance(scenario, Mapping) else ())]
        classes = {key: wrap_class(cls) for key, cls in _find_classes(loaded, given).items()}
    except InputError as error:
        if not labels:
            raise
        point = ", ".join(f"{key}={label}" for key, label in labels.items())
        message = str(error)
        for key in case_keys:
            message = message.replace(f"{OVERRIDES_SOURCE}: {key}:", f"{key}:")
        raise InputError(f"At {point}: {message}") from None
    scenario_files = (".yaml", ".yml", _label_scenario(scenario))  # `text` holds their content
    imported = [f for f in files_read if not f.endswith(scenario_files)]
    return ScenarioVariant(
        loaded.display_name, labels, text, classes, loaded.stated_limits, tuple(imported)
    )


def _label_scenario(scenario: ScenarioSource) -> str:
    return "scenario" if isinstance(scenario, Mapping) else Path(scenario).name


def _find_classes(scenario: Scenario, values: Sequence[object]) -> dict[str, type]:
    """Return, by section, each class of `scenario` that is one of `values`, or the kind of one."""
    kinds = [value.get("kind") if isinstance(value, dict) else value for value in values]
    specs = {key: spec for key, spec in scenario if isinstance(spec, ComponentSpec)}
    for key, spec in specs.items():
        if spec.instance is not None:
            raise InputError(f"{key}.kind: each run needs a new object, so give a class.")
    return {key: spec.cls for key, spec in specs.items() if any(spec.cls is k for k in kinds)}


def _serialize_scenario(scenario: Scenario) -> str:
    if scenario.needs_wall_clock:
        raise InputError("A study runs in virtual time, so it takes no port. Use the emulator.")
    if scenario.processing.charge == "measured":
        raise InputError(
            "processing.charge: measured would make a study depend on the computer's load. "
            "Vary processing.budget_ms instead."
        )
    return json.dumps(scenario.to_dict(), ensure_ascii=False)


def _to_builtin(value: object) -> object:
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def _label_axis(key: str, values: Sequence[object]) -> list[tuple[str, str, object]]:
    """Return `key`, a unique label and the value, for each of `values`."""
    identities = [_format_value(v, lambda item: f"{item} {id(item)}") for v in values]
    if len(set(identities)) < len(values):
        duplicate = max(identities, key=identities.count)
        raise InputError(f"`vary` {key}: {duplicate} is given twice; keep one.")
    labels = number_duplicates([_label_value(key.rpartition(".")[2], value) for value in values])
    return [(key, label, value) for label, value in zip(labels, values, strict=True)]


def _label_value(name: str, value: object) -> str:
    """Return the `value` of the key `name` as text, without directories and with class names."""
    parsed = value
    if isinstance(value, str) and name != "file":
        with suppress(yaml.YAMLError, RecursionError):  # loading the scenario reports it
            if not any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(value)):
                parsed = yaml.load(value, yaml.BaseLoader)
    redacted = _redact_value(name, parsed)
    return _format_value(value if redacted == parsed else redacted, str)


def _redact_value(name: str, value: object) -> object:
    match value:
        case dict():
            return {key: _redact_value(key, item) for key, item in value.items()}
        case list() | tuple():
            return [_redact_value(name, item) for item in value]
        case type():
            return value.__name__
        case str() if name != "file" and not SEPARATOR.search(value):
            return value
        case str() | os.PathLike():
            return label_path(os.fspath(value))
    return value


def _format_value(value: object, format_object: Callable[[object], str]) -> str:
    def format_leaf(item: object) -> str:
        return str(item) if isinstance(item, Path) else format_object(item)

    if isinstance(value, str | Path):
        return str(value)
    return json.dumps(value, default=format_leaf, ensure_ascii=False)
