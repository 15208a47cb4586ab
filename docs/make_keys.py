"""Write docs/keys.md from the scenario schema: python docs/make_keys.py"""

import json
from pathlib import Path
from typing import get_args

from pydantic import BaseModel

from hil_scenarios.config.registry import ComponentRegistry
from hil_scenarios.config.schema import Scenario
from hil_simulators.delays import DELAY_KINDS

INTRODUCTION = """# Scenario keys

Generated from the schema by `python docs/make_keys.py`. The first kind of a section is its default.
"""
TABLE_HEADER = "| Key | Default | Allowed | Meaning |\n|---|---|---|---|"
BOUND_SYMBOLS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}


def find_registry(field):
    """Return the `ComponentRegistry` that annotates the pydantic `field` or its items, or None."""
    metadata = list(field.metadata)
    for argument in get_args(field.annotation):
        metadata += getattr(argument, "__metadata__", ())
    return next((item for item in metadata if isinstance(item, ComponentRegistry)), None)


def is_section(field):
    """Return whether the pydantic `field` holds a nested model."""
    return isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel)


def list_constraints(field):
    """Return the numeric bounds and the literal choices of the pydantic `field`, as text."""
    constraints = [
        f"{symbol} {getattr(item, bound):g}"
        for item in field.metadata
        for bound, symbol in BOUND_SYMBOLS.items()
        if hasattr(item, bound)
    ]
    for annotation in (field.annotation, *get_args(field.annotation)):
        constraints += [choice for choice in get_args(annotation) if isinstance(choice, str)]
    return constraints


def iter_rows(model, prefix=""):
    """Yield a Markdown row for each key of `model`, after `prefix`; skip sections with a `kind`."""
    for name, field in model.model_fields.items():
        if is_section(field):
            yield from iter_rows(field.annotation, f"{prefix}{name}.")
        elif not find_registry(field) and name != "kind":
            default = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
            constraints = ", ".join(list_constraints(field))
            yield f"| `{prefix}{name}` | {default} | {constraints} | {field.description} |"


def format_table(model):
    """Return the Markdown table of the keys of the pydantic `model`."""
    rows = list(iter_rows(model))
    return "\n".join([TABLE_HEADER, *rows]) if rows else "No options."


def render_page():
    """Return the text of docs/keys.md."""
    blocks = [INTRODUCTION.strip(), format_table(Scenario)]
    for name, field in Scenario.model_fields.items():
        if registry := find_registry(field):
            blocks.append(f"## {name}")
            for kind in registry.classes:
                component_class, options_class = registry.load_classes(kind)
                summary = component_class.__doc__.splitlines()[0]
                blocks += [f"### `kind: {kind}`", summary, format_table(options_class)]
    blocks += ["## delay", "Of a transport stage, of `processing` and of a mock `device`."]
    for kind, delay_class in DELAY_KINDS.items():
        blocks += [f"### `kind: {kind}`", delay_class.__doc__, format_table(delay_class)]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("keys.md").write_text(render_page(), encoding="utf-8")
