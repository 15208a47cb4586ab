"""Inspect RT Plans."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from hil.tools.inspect.result import Inspection
from hil_drivers.geometry.beam import PlannedBeam
from hil_drivers.io.dicom.plan import read_beams, read_plan

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def inspect_plan(path: Path, beam: int | str | None = None) -> Inspection:
    """Describe each beam of the plan at `path`; `beam` selects the one to preview."""
    beams = read_beams(path)
    facts = {"Format": "DICOM RT Plan"}
    facts |= {f"Beam {name}": _describe_beam(entry) for name, entry in beams.items()}
    usable = [entry for entry in beams.values() if isinstance(entry, PlannedBeam)]
    if not usable:
        return Inspection("plan", facts, {"plan.file": "none of its beams can be delivered"})
    previewed = usable[0] if beam is None else read_plan(path, beam)
    is_ambiguous = beam is None and len(beams) > 1
    needs = (
        {"plan.beam": "unless the first treatment beam with an MLC is meant"}
        if is_ambiguous
        else {}
    )
    return Inspection("plan", facts, needs, partial(_draw_beam, previewed))


def _describe_beam(beam: PlannedBeam | str) -> str:
    if isinstance(beam, str):
        return f"cannot be delivered: {beam}"
    point_count, _, pair_count = beam.leaves_mm.shape
    summary = (
        f"{beam.technique}, {beam.meterset_mu[-1]:.5g} MU, {point_count} control points, "
        f"{pair_count} leaf "
        f"pairs along {beam.leaves_along}, gantry {beam.gantry_deg[0]:g}° to "
        f"{beam.gantry_deg[-1]:g}°, {beam.patient_position}."
    )
    return " ".join([summary, *beam.notes])


def _draw_beam(beam: PlannedBeam, figure: Figure) -> None:
    """Draw the aperture and jaws of `beam` at its first, middle and last control points."""
    point_indices = np.unique(np.linspace(0, len(beam.meterset_mu) - 1, 3, dtype=int))
    for axes, index in zip(
        figure.subplots(1, len(point_indices), sharex=True, sharey=True), point_indices, strict=True
    ):
        (low, high), (along, across) = beam.leaves_mm[index], beam.jaws_mm[index]
        axes.barh(
            beam.boundaries_mm[:-1], high - low, np.diff(beam.boundaries_mm), low, align="edge"
        )
        axes.plot(along[[0, 1, 1, 0, 0]], across[[0, 0, 1, 1, 0]], color="orange")
        axes.set(title=f"{beam.meterset_mu[index]:.4g} MU", xlabel="Along, mm", aspect="equal")
    limit_mm = 1.2 * abs(beam.jaws_mm).max() or 1
    figure.axes[0].set(xlim=(-limit_mm, limit_mm), ylim=(-limit_mm, limit_mm), ylabel="Across, mm")
    figure.suptitle(f"Beam {beam.number}: aperture and jaws")
