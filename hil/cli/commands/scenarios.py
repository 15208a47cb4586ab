"""The commands `hil run`, `hil list`, `hil show` and `hil report`."""

from pathlib import Path
from typing import TYPE_CHECKING

import hil
from hil.cli import console
from hil.cli.options import (
    EXIT_CODES,
    ExitCode,
    OutputOption,
    OverridesOption,
    ScenarioArgument,
    SeedOption,
    parse_assignments,
)
from hil.garbage_collection import preload_api

if TYPE_CHECKING:
    from hil.recording.result import Result


def run(
    scenario: ScenarioArgument,
    /,
    *,
    set: OverridesOption = None,
    seed: SeedOption = None,
    realtime: bool = False,
    view: bool = False,
    view_speed: float | None = None,
    out: OutputOption = None,
) -> ExitCode:
    """Run a scenario and check the results against its limits.

    Parameters
    ----------
    realtime
        Run on the wall clock, as a scenario with a real port always does.
    view
        Show the run on a live page in the browser. Virtual time is then played at real speed.
    view_speed
        Like --view, and play virtual time at this multiple of real speed.
    """
    overrides = parse_assignments(set)
    with console.show_progress(Path(scenario).stem) as progress_bar:
        preload_api("run", "report")
        result = hil.run(
            scenario,
            overrides,
            seed=seed,
            realtime=realtime,
            out=out,
            view=view if view_speed is None else hil.LiveView(view_speed),
            progress=progress_bar,
            status=progress_bar.set_description,
        )
    _show_verdict(result)
    return EXIT_CODES[result.verdict]


def list_scenarios() -> None:
    """List the bundled scenarios."""
    console.show_rows(hil.scenarios().items())


def show(scenario: ScenarioArgument, /, *, set: OverridesOption = None) -> None:
    """Print a scenario as YAML, with every key, including defaults."""
    console.write_lines(hil.show(scenario, parse_assignments(set)), end="")


def _show_verdict(result: Result) -> None:
    """Print the verdict, checks, notes and timing of `result`."""
    from hil.metrics.checks import format_check  # imports numpy, which --help does not need

    assert result.folder
    headline = console.style_status(result.headline, result.verdict)
    console.show_lines(headline + f" {result.scenario}, seed {result.seed}", "")
    rows = (
        (*format_check(check, result.realtime), console.style_status(check.status))
        for check in result.checks
    )
    console.show_rows(rows, ("Check", "Measured", "Limit", "Result"))
    timing_template = (
        "Simulated {simulated_s:.0f} s in {loop_wall_s:.1f} s, or {wall_s:.1f} s with set-up."
    )
    lines = *result.format_highlights(), *result.notes, timing_template.format_map(result.metrics)
    console.show_footer(["", *lines], result.folder)


def report(
    run: Path,
    /,
    *,
    animation: bool = False,
    start_s: float | None = None,
    end_s: float | None = None,
    out: Path | None = None,
) -> None:
    """Rebuild a run's report from its run directory, optionally with an animation.

    Parameters
    ----------
    run
        A run directory that `hil run` wrote.
    animation
        Also write a GIF of anatomy, target and beam, beside the report.
    start_s
        The animation's start time on the run's clock; by default the start of treatment.
    end_s
        The animation's end time; by default 10 s after its start.
    out
        The .html file to write. By default the run's own report.html is replaced.
    """
    with console.show_progress("report") as progress_bar:
        progress_bar.set_description("Rendering")
        preload_api("report")
        result = hil.report(run, animation=animation, start_s=start_s, end_s=end_s, out=out)
    console.write_lines(f"Report: {result.page}")
    if result.animation:
        console.write_lines(f"Animation: {result.animation}", result.images)
