"""The result of `hil.inspect`, and helpers shared by the inspectors of each file kind."""

from __future__ import annotations  # lets inspect.signature read names that are not imported

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from hil_drivers.core.arrays import FloatArray
from hil_drivers.io.common import MissingMetadataError, mask_control_characters

if TYPE_CHECKING:
    from matplotlib.figure import Figure

GAP_FACTOR = 1.5


@dataclass(frozen=True)
class Inspection:
    """The result of `hil.inspect`.

    `kind` is the kind of file, and `facts` maps a label to a description. `needs` maps each
    scenario key that a run still needs to the reason. `draw_preview`, if any, draws the file on a
    figure.
    """

    kind: str
    facts: dict[str, str]
    needs: dict[str, str] = field(default_factory=dict)
    draw_preview: Callable[[Figure], None] | None = field(default=None, repr=False)

    def __str__(self) -> str:
        rows = {"Kind": self.kind} | self.facts
        width = max(map(len, rows))
        lines = [f"{name:{width}}  {text}" for name, text in rows.items()]
        needs = [f"  {key}: {reason}" for key, reason in self.needs.items()]
        lines += ["", "A run would still need:", *needs] if needs else []
        return "\n".join(map(mask_control_characters, lines))


def read_with_fallbacks[Content](
    read: Callable[[dict[str, Any]], Content], options: Mapping[str, Any]
) -> tuple[Content | None, dict[str, Any], dict[str, str]]:
    """Call `read` with `options`, retrying with a fallback for each option reported as missing.

    Return the content (None if an option has no fallback), the fallbacks used, and the reason why
    each of those options is needed.
    """
    fallbacks: dict[str, Any] = {}
    needs: dict[str, str] = {}
    while None not in fallbacks.values():
        try:
            return read({**options, **fallbacks}), fallbacks, needs
        except MissingMetadataError as error:
            if error.fallback_options.keys() <= fallbacks.keys():
                raise
            fallbacks |= error.fallback_options
            needs |= dict.fromkeys(error.fallback_options, error.reason)
    return None, fallbacks, needs


def describe_timing(times_s: FloatArray) -> dict[str, str]:
    """Return the facts `Rate` and `Gaps` for the timestamps `times_s`."""
    steps_s = np.diff(times_s)
    step_s = np.median(steps_s)
    gaps = f"{(steps_s > GAP_FACTOR * step_s).sum()} step(s) over {GAP_FACTOR} times the median"
    return {
        "Rate": f"{1 / step_s:.4g} Hz, over {np.ptp(times_s):.5g} s",
        "Gaps": f"{gaps}; the longest step is {steps_s.max():.4g} s",
    }


def format_values(values: Any, unit: str = "") -> str:
    """Return `values` to four significant digits, separated by commas and followed by `unit`."""
    return f"{', '.join(f'{value + 0.0:.4g}' for value in values)} {unit}".strip()
