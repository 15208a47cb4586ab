"""List and show scenarios without running them."""

from __future__ import annotations  # lets inspect.signature read names that are not imported

from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

import yaml

from hil.errors import InputError
from hil_scenarios import bundled
from hil_scenarios.config.layers import read_scenario_file

if TYPE_CHECKING:
    from hil_scenarios.config.loader import ScenarioSource


def scenarios() -> dict[str, str]:
    """Return the description of each bundled scenario, by name."""
    paths = bundled.list_paths()
    return {name: read_scenario_file(path).data["description"] for name, path in paths.items()}


def show(scenario: ScenarioSource, set: Mapping[str, object] | None = None) -> str:
    """Return `scenario`, with the overrides in `set`, as YAML that has every key.

    No plug-in is imported, so a plug-in's options appear as they were written.
    """
    from hil_scenarios.config.loader import load_scenario  # the schema imports numba

    loaded = load_scenario(scenario, set, imports_plugins=False)
    data = loaded.to_dict()
    if "breathing" in data and loaded.stage.kind == "none":  # a stage's axes change the motion
        with suppress(InputError):  # a trace that cannot be read is refused when it is run
            direction = loaded.breathing.build_component().direction
            data["scanner"]["plane"]["tilt_deg"] = loaded.scanner.options.plane.compute_tilt_deg(
                direction
            )
    return yaml.safe_dump(data, sort_keys=False)
