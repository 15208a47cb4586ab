"""The options of a simulated MLC: machine presets, and the parameters that override them."""

from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field

from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.errors import InputError
from hil_drivers.core.options import Options
from hil_drivers.devices.mlc import MlcLimits

UNSOURCED = "unsourced"


class SourcedValue(NamedTuple):
    """The value of a machine parameter, and the source of that value."""

    value: Any
    source: str = UNSOURCED


_COMMON = {
    "leaves_along": SourcedValue("x"),
    "acceleration_mm_per_s2": SourcedValue(500, "low end of 500-700 for MLCs, PubMed 28291930"),
    "retraction_mm": SourcedValue(200),
    "delay_ms": SourcedValue(30),
    "beam_on_delay_ms": SourcedValue(200),
    "beam_off_delay_ms": SourcedValue(100),  # an MRIdian takes 47-302 ms, PubMed 33336884
    "max_mu_per_min": SourcedValue(600),
    "gantry_deg_per_s": SourcedValue(6),
}
_VARIAN = _COMMON | {
    "min_gap_mm": SourcedValue(0.5),
    "overtravel_mm": SourcedValue(200),
    "cycle_ms": SourcedValue(10),
}
_ELEKTA = _COMMON | {
    "min_gap_mm": SourcedValue(1),
    "cycle_ms": SourcedValue(40),  # the logging interval of an Agility
}

PRESETS = {
    "millennium-120": _VARIAN
    | {
        "leaf_widths_mm": SourcedValue(((10, 10), (40, 5), (10, 10)), "pylinac"),
        "speed_mm_per_s": SourcedValue(25, "pylinac; machine logs show 25.1"),
    },
    "hd120": _VARIAN
    | {
        "leaf_widths_mm": SourcedValue(((14, 5), (32, 2.5), (14, 5)), "pylinac"),
        "speed_mm_per_s": SourcedValue(25),
    },
    "agility": _ELEKTA
    | {
        "leaf_widths_mm": SourcedValue(((80, 5),), "leaf boundaries in Agility treatment plans"),
        "speed_mm_per_s": SourcedValue(36, "sustained in machine logs"),
        "overtravel_mm": SourcedValue(150),
    },
    "unity": _ELEKTA
    | {
        "leaf_widths_mm": SourcedValue(((80, 7.1),), f"width from PMC8364272; count {UNSOURCED}"),
        "leaves_along": SourcedValue("y"),
        "speed_mm_per_s": SourcedValue(60),
        "retraction_mm": SourcedValue(110),
        "overtravel_mm": SourcedValue(110),
        "max_mu_per_min": SourcedValue(425),
        "gantry_deg_per_s": SourcedValue(36),
    },
}

DEFAULT_PRESET = "millennium-120"
LeafGroup = tuple[Annotated[int, Field(ge=1, le=500)], Annotated[float, Field(ge=0.1, le=100)]]


class MlcMachineOptions(Options):
    """The parameters of an MLC and its linac.

    A parameter that is not configured stays None, so that it follows the preset even after the
    options are saved and loaded.
    """

    preset: Literal["millennium-120", "hd120", "agility", "unity"] | None = Field(
        None,
        description="Machine that supplies every parameter left null. The default is the preset "
        "whose leaves match the plan's, or else millennium-120.",
    )
    leaf_widths_mm: tuple[LeafGroup, ...] | None = Field(
        None,
        min_length=1,
        description="Groups of [pair count, leaf width], centred on the beam axis.",
    )
    leaves_along: Literal["x", "y"] | None = Field(
        None, description="Collimator axis along which the leaves travel (IEC 61217)."
    )
    speed_mm_per_s: float | None = Field(None, ge=0.1, le=10_000, description="Maximum leaf speed.")
    acceleration_mm_per_s2: float | None = Field(
        None, ge=1, le=1_000_000, description="Maximum leaf acceleration."
    )
    min_gap_mm: float | None = Field(
        None, ge=0, le=20, description="Minimum gap between opposing leaves."
    )
    retraction_mm: float | None = Field(
        None,
        ge=10,
        le=500,
        description="Maximum distance that a leaf can retract from the beam axis.",
    )
    overtravel_mm: float | None = Field(
        None,
        ge=0,
        le=500,
        description="Maximum distance that a leaf can travel past the beam axis.",
    )
    cycle_ms: float | None = Field(
        None, ge=1, le=1000, description="Period of the leaf control cycle."
    )
    delay_ms: float | None = Field(
        None,
        ge=0,
        le=5000,
        description="Delay from receiving a command until a control cycle can apply it.",
    )
    beam_on_delay_ms: float | None = Field(
        None, ge=0, le=5000, description="Delay from a beam-on command to the beam turning on."
    )
    beam_off_delay_ms: float | None = Field(
        None, ge=0, le=5000, description="Delay from a beam-off command to the beam turning off."
    )
    max_mu_per_min: float | None = Field(None, gt=0, le=10_000, description="Maximum dose rate.")
    gantry_deg_per_s: float | None = Field(None, gt=0, le=360, description="Maximum gantry speed.")

    def get_parameters(self) -> dict[str, SourcedValue]:
        """Return the effective value and the source of every parameter, by key."""
        return {
            key: PRESETS[self.preset or DEFAULT_PRESET][key]
            if value is None
            else SourcedValue(value, "the scenario")
            for key, value in self
            if key != "preset" and key in MlcMachineOptions.model_fields
        }

    def resolve_preset(self, boundaries_mm: FloatArray | None = None) -> Self:
        """Return a copy in which `preset` is set.

        If none is configured, it is the first whose leaves match `boundaries_mm`, or the default.
        """
        machines = (self.model_copy(update={"preset": name}) for name in PRESETS)
        matching = (
            m.preset
            for m in machines
            if boundaries_mm is not None and m.matches_boundaries(boundaries_mm)
        )
        return self.model_copy(update={"preset": self.preset or next(matching, DEFAULT_PRESET)})

    def matches_boundaries(self, boundaries_mm: FloatArray) -> bool:
        """Return whether this machine's leaf boundaries equal `boundaries_mm` within 2 %."""
        own_mm = self._compute_boundaries_mm()
        return len(own_mm) == len(boundaries_mm) and np.allclose(own_mm, boundaries_mm, rtol=0.02)

    def get_value(self, key: str) -> Any:
        """Return the configured value of the parameter `key`, or else the preset's."""
        return self.get_parameters()[key].value

    def build_limits(self, boundaries_mm: FloatArray | None = None) -> MlcLimits:
        """Return the machine's limits. A plan's `boundaries_mm` replaces the leaf widths."""
        boundaries = (
            self._compute_boundaries_mm()
            if boundaries_mm is None
            else np.array(boundaries_mm, float)
        )
        is_finite_list = (
            boundaries.ndim == 1 and len(boundaries) > 1 and np.isfinite(boundaries).all()
        )
        if not (is_finite_list and (np.diff(boundaries) > 0).all()):
            raise InputError(
                "Leaf boundaries must be two or more finite, strictly increasing numbers, "
                f"got {boundaries.tolist()}."
            )
        return MlcLimits(
            boundaries,
            speed_mm_per_s=self.get_value("speed_mm_per_s"),
            acceleration_mm_per_s2=self.get_value("acceleration_mm_per_s2"),
            min_gap_mm=self.get_value("min_gap_mm"),
            retraction_mm=self.get_value("retraction_mm"),
            overtravel_mm=self.get_value("overtravel_mm"),
            max_mu_per_s=self.get_value("max_mu_per_min") / 60,
            gantry_deg_per_s=self.get_value("gantry_deg_per_s"),
        )

    def _compute_boundaries_mm(self) -> FloatArray:
        counts, widths = zip(*self.get_value("leaf_widths_mm"), strict=True)
        boundaries = np.cumsum([0.0, *np.repeat(widths, counts)])
        return boundaries - boundaries[-1] / 2
