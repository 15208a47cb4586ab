"""The commands `hil sweep`, `compare`, `budget`, `response` and `reproduce`."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

import hil
from hil.cli import console
from hil.cli.options import (
    DEFAULT_CINE_FLAGS,
    EXIT_CODES,
    CineFlags,
    ExitCode,
    OutputOption,
    OverridesOption,
    ScenarioArgument,
    SeedOption,
    omit_unset,
    parse_assignments,
    parse_point,
)
from hil.errors import InputError

if TYPE_CHECKING:
    from hil.studies.results import StudyResult

MAX_ROWS = 60
MetricNames = Annotated[
    list[str] | None,
    Parameter(help="A metric to show instead of the default ones. Can be repeated."),
]
CasesOption = Annotated[
    Path | None,
    Parameter(help="A CSV table with a row for each case: its cine, track, mask, trace or plan."),
]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class ExecutionFlags:
    """Where a study runs, and where it writes its files.

    Parameters
    ----------
    workers
        The number of processes; by default one for each core. With 0 it runs in this one.
    scheduler
        The address of a Dask scheduler, to run on its cluster.
    patience_s
        The timeout for a run that hangs: how long one call, such as a plug-in's, may take.
        By default 600. A run as a whole may take any time.
    keep_runs
        Keep each run's directory, under runs/ in the study's.
    out
        The output directory: new, empty, or that of the same study, to resume it.
    """

    workers: int | None = None
    scheduler: str | None = None
    patience_s: float | None = None
    keep_runs: bool = False
    out: Path | None = None


DEFAULT_FLAGS = ExecutionFlags()


def sweep(
    scenario: ScenarioArgument,
    /,
    *,
    vary: list[str] | None = None,
    seeds: int = 1,
    cases: CasesOption = None,
    set: OverridesOption = None,
    metric: MetricNames = None,
    flags: ExecutionFlags = DEFAULT_FLAGS,
) -> ExitCode:
    """Run a scenario over a grid of values and seeds.

    Parameters
    ----------
    vary
        KEY=A,B,C, such as transport.delay_ms=10,50,100. Can be repeated.
    seeds
        Runs at each grid point.
    """
    grid = parse_assignments(vary, "--vary"), parse_assignments(set)
    return run_study(
        "sweep", flags, scenario, *grid, seeds=seeds, cases=cases, metrics=metric or ()
    )


def compare(
    *scenario: str,
    vary: list[str] | None = None,
    seeds: int | None = None,
    trace: list[Path] | None = None,
    cases: CasesOption = None,
    set: OverridesOption = None,
    metric: MetricNames = None,
    goal: Literal["min", "max"] | None = None,
    flags: ExecutionFlags = DEFAULT_FLAGS,
) -> ExitCode:
    """Compare strategies on the same seeds, traces or cases, and say which one won.

    Parameters
    ----------
    scenario
        A bundled name or a YAML file, or several to compare.
    vary
        KEY=A,B, such as predictor.kind=hold,adaptive. The others are compared with the first.
    seeds
        Runs of each strategy; by default 5, or 1 on each of several traces or cases.
    trace
        A breathing trace, with --set breathing.axes. Can be repeated.
    goal
        Whether the lowest or the highest value of the first metric wins; by default the metric's
        own direction.
    """
    grid = parse_assignments(vary, "--vary"), parse_assignments(set)
    samples = {"seeds": seeds, "traces": trace or (), "cases": cases}
    return run_study("compare", flags, scenario, *grid, **samples, metrics=metric or (), goal=goal)


def budget(
    scenario: ScenarioArgument,
    /,
    *,
    key: str = "transport.delay_ms",
    seeds: int = 3,
    max_ms: float | None = None,
    set: OverridesOption = None,
    flags: ExecutionFlags = DEFAULT_FLAGS,
) -> ExitCode:
    """Find how much delay a scenario tolerates, and which component adds the most error.

    Parameters
    ----------
    key
        The delay to change.
    seeds
        Runs at each delay, all of which must pass.
    max_ms
        The largest value to try; by default 1000 ms above the scenario's own.
    """
    return run_study(
        "budget", flags, scenario, parse_assignments(set), key=key, seeds=seeds, max_ms=max_ms
    )


def run_study(name: str, flags: ExecutionFlags, *arguments: object, **options: object) -> ExitCode:
    """Call the study `name` of hil with `arguments`, `options` and `flags`, and show its result."""
    with console.show_progress(name) as progress:
        options |= omit_unset(**vars(flags), progress=progress)
        result: StudyResult = getattr(hil, name)(*arguments, **options)
    table = result.build_table()
    console.write_lines(result.headline, *result.list_findings()[1:])
    console.write_lines(f"\n{table.title}. {table.caption}")
    console.show_rows(table.rows[:MAX_ROWS], table.header)
    if len(table.rows) > MAX_ROWS:
        console.write_lines(f"{len(table.rows) - MAX_ROWS} more rows are in the report.")
    notes = [
        re.sub(r"`(patience_s|cases|out)`", lambda match: f"--{match[1]}".replace("_", "-"), note)
        for note in result.notes
    ]
    console.show_footer(["", *notes], result.folder)
    return EXIT_CODES[result.verdict]


def response(
    scenario: ScenarioArgument,
    /,
    *,
    set: OverridesOption = None,
    frequencies_hz: str | None = None,
    amplitude_mm: float = 2,
    settle_s: float = 3,
    seed: SeedOption = None,
    out: OutputOption = None,
) -> ExitCode:
    """Measure the step and frequency response of a scenario's whole loop.

    Parameters
    ----------
    frequencies_hz
        Comma-separated, such as 0.2,0.5,1. By default several, up to 48 % of the frame rate.
    amplitude_mm
        Amplitude of the sinusoids, and the size of the steps.
    settle_s
        Settling time before a sinusoid is scored, and after each step.
    """
    with console.show_progress("response") as progress:
        result = hil.response(
            scenario,
            parse_assignments(set),
            frequencies_hz=None if frequencies_hz is None else _parse_frequencies(frequencies_hz),
            amplitude_mm=amplitude_mm,
            settle_s=settle_s,
            seed=seed,
            out=out,
            progress=progress,
        )
    console.show_tables(result.format_tables())
    console.show_footer(result.notes, result.folder)
    return ExitCode.PASSED if result.is_complete else ExitCode.FAILED


def _parse_frequencies(text: str) -> list[float]:
    try:
        return [float(number) for number in text.split(",")]
    except ValueError:
        raise InputError(
            f"--frequencies-hz {text}: expected comma-separated numbers, such as 0.2,0.5,1."
        ) from None


def reproduce(
    paper: str,
    cine: Path | None = None,
    /,
    *,
    point: str | None = None,
    subjects: int | None = None,
    duration_s: float | None = None,
    seed: int = 0,
    phase: bool | None = None,
    cine_flags: CineFlags = DEFAULT_CINE_FLAGS,
    out: OutputOption = None,
) -> None:
    """Repeat a paper's experiments, and evaluate its claims.

    Parameters
    ----------
    paper
        direct-pca or manifold.
    cine
        For direct-pca, your own cine instead of a cohort of phantoms.
    point
        ROW,COL on the cine's first frame: the point to heat, and the centre of the ROI.
    subjects
        Number of phantom subjects; by default the paper's.
    duration_s
        Duration after learning; by default the paper's.
    seed
        Random seed of the cohort.
    phase
        Read a DICOM directory's phase images too, for Fig. 5.
    """
    with console.show_progress(paper) as progress:
        result = hil.reproduce(
            paper,
            cine,
            point=None if point is None else parse_point(point),
            subjects=subjects,
            duration_s=duration_s,
            seed=seed,
            out=out,
            progress=progress,
            phase=phase,
            **cine_flags.get_options(),
        )
    rows = (
        (claim.source, claim.text, console.style_status(claim.status)) for claim in result.claims
    )
    console.show_rows(rows, ("Source", "Claim", "Result"))
    console.show_lines("", f"Evidence and figures: {result.folder / 'report.html'}")
