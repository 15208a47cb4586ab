"""The description of a run that the page is built from, and the summary of its result."""

from dataclasses import asdict
from typing import Any

from hil.metrics.checks import format_check
from hil.recording.result import Result
from hil.reports.live_view.panels import (
    ALARM_COLOUR,
    BEAM_COLOUR,
    ESTIMATE_COLOUR,
    MUTED_COLOUR,
    SLOW_REDRAW_MS,
    TARGET_COLOUR,
    Glyph,
    ModalityView,
    Readout,
    TimePlot,
)
from hil.reports.live_view.planes import list_plane_glyphs
from hil_drivers.core.clock import SECOND
from hil_scenarios.builder import LoopComponents
from hil_scenarios.config.limits import Feature
from hil_scenarios.config.schema import Scenario

AXIS_TITLES = {2: "Superior", 1: "Posterior", 0: "Left"}  # by LPS axis, in the page's order


def describe_layout(
    scenario: Scenario, components: LoopComponents, modality_view: ModalityView, clock_text: str
) -> dict[str, Any]:
    """Return the header and the panels for a run of `scenario` with `components`.

    `modality_view` has the modality's panels, and `clock_text` says how time passes.
    """
    source, features, truth_label = components.source, components.features, None
    uses_truth = any(spec.capabilities.uses_truth for spec in scenario.component_specs.values())
    if Feature.TRUTH in features:
        truth_label = "reference" if Feature.REFERENCE in features else "true target"
    plots = [
        *(_create_position_plot(axis, truth_label) for axis in AXIS_TITLES),
        _create_distance_plot(scenario, features),
        _create_latency_plot(scenario),
    ]
    return {
        "title": scenario.display_name,
        "subtitle": f"seed {scenario.seed}, {clock_text}" + ", uses the ground truth" * uses_truth,
        "end_s": source.end_ns / SECOND,
        "plane_count": len(source.scanner.geometries),
        "plane_glyphs": list_plane_glyphs(truth_label, bool(source.delineation.contours_px)),
        "plots": list(map(asdict, plots)),
        "modality_panels": list(map(asdict, modality_view.panels)),
    }


def describe_result(result: Result) -> dict[str, Any]:
    """Return the verdict, checks and notes of `result`, as the command line words them."""
    return {
        "verdict": result.verdict,
        "headline": result.headline,
        "checks": [(*format_check(c, result.realtime), c.status) for c in result.checks],
        "notes": [*result.format_highlights(), *result.notes],
    }


def _create_position_plot(axis: int, truth_label: str | None) -> TimePlot:
    target = (
        Glyph(f"target_{axis}", truth_label, "line", TARGET_COLOUR, {"line_width": 3})
        if truth_label
        else Glyph(f"estimate_{axis}", "estimate", "scatter", ESTIMATE_COLOUR, {"size": 4})
    )
    beam = Glyph(f"beam_{axis}", "beam", "line", BEAM_COLOUR, {"line_width": 1.5})
    return TimePlot(AXIS_TITLES[axis], "mm", [target, beam], min_range=(-2, 2))


def _create_distance_plot(scenario: Scenario, features: frozenset[Feature]) -> TimePlot:
    glyphs = [
        Glyph("distance_off", "beam off", "line", MUTED_COLOUR),
        Glyph("distance_on", "beam on", "line", BEAM_COLOUR),
    ]
    readouts = [
        Readout("RMS", "rms", ["distance_on"], 2),
        Readout("max", "max", ["distance_on"], 2),
        Readout("duty cycle", "mean", ["duty_cycle"], 0, "%"),
    ]
    if Feature.TRUTH not in features:
        note = "There is no ground truth. This cannot show whether the estimate is on the target."
        return TimePlot("Beam to estimate", "mm", glyphs, readouts, note=note)
    note = ""
    if Feature.REFERENCE in features:
        note = "In the plane, against the reference track, and not in its gaps."
    elif Feature.STAGE in features:
        note = "Against the stage's readbacks so far."
    limit = "RMS limit", scenario.limits.error_mm_rms, "rms"
    return TimePlot("Error", "mm", glyphs, readouts, (0, limit[1]), limit, note)


def _create_latency_plot(scenario: Scenario) -> TimePlot:
    limit_ms = scenario.limits.latency_ms
    glyphs = [
        Glyph("latency", "frame", "scatter", ESTIMATE_COLOUR, {"size": 3}),
        Glyph("superseded", "superseded", "scatter", ALARM_COLOUR, {"marker": "x", "size": 6}),
    ]
    readouts = [
        Readout("now", "last", ["latency"]),
        Readout("max", "max", ["latency", "superseded"]),
    ]
    limit = "limit", limit_ms, "max"
    return TimePlot(
        "Latency", "ms", glyphs, readouts, (0, limit_ms), limit, redraw_ms=SLOW_REDRAW_MS
    )
