"""Bring what earlier releases saved up to today's layout. All of it is format 1.

Format 1 has only gained keys, columns and datasets, so each migration supplies a default.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hil.recording.redaction import strip_directories

DEFAULT_FRAME_CELLS = {"slice": "0", "slice_shift_mm": ""}


def migrate_summary(summary: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a `summary` file with `origins`, and with no path in its `parts`."""
    parts = {role: strip_directories(kind) for role, kind in summary["parts"].items()}
    origins = dict.fromkeys(("images", "transport", "device", "clock"), "simulated")
    if parts["scanner"] == "recorded":
        origins["images"] = "recorded"
    return {"origins": origins, **summary, "parts": parts}


def migrate_tree(tree: dict[str, Any], scenario: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `tree` of run.h5 with every group and attribute that a record needs.

    Up to 0.3, the modality and the ground truth were implied by the groups and the `scenario`.
    """
    features = ["TRUTH", "PHANTOM"] * ("anatomy" in scenario)
    features += ["TRUTH", "REFERENCE"] * bool(scenario.get("reference", {}).get("file"))
    empty = np.empty(0, np.int64)
    defaults: dict[str, dict[str, Any]] = {
        "attributes": {
            "modality": "mlc" if "mlc" in tree else "hifu",
            "features": features,
            "dark_after_ns": np.inf,
        },
        "device": {"home_mm": np.full(3, np.nan)},
        "planes": {} if "planes" in tree else {"0": tree["slice"]},
        "learning": {"pattern_change_ns": empty},
        "control": {"time_ns": empty, "compute_ms": empty},
        "forecast": {"time_ns": empty, "dice_3d": empty, "centroid_mm": empty},
    }
    return tree | {name: values | tree.get(name, {}) for name, values in defaults.items()}
