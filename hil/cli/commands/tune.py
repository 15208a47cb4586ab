"""The command `hil tune`."""

from pathlib import Path
from typing import Literal

from hil.cli.commands.studies import DEFAULT_FLAGS, CasesOption, ExecutionFlags, run_study
from hil.cli.options import ExitCode, OverridesOption, ScenarioArgument, parse_assignments


def tune(
    scenario: ScenarioArgument,
    /,
    *,
    vary: list[str] | None = None,
    metric: str = "error_mm_rms",
    goal: Literal["min", "max"] | None = None,
    trials: int | None = None,
    seeds: int | None = None,
    trace: list[Path] | None = None,
    cases: CasesOption = None,
    holdout: int | None = None,
    set: OverridesOption = None,
    flags: ExecutionFlags = DEFAULT_FLAGS,
) -> ExitCode:
    """Search keys for the best value of a metric, and test the result on held-out runs.

    Parameters
    ----------
    vary
        KEY=LOW..HIGH, such as servo.gain=0..10. Can be repeated.
    metric
        The metric whose mean is optimised, subject to the scenario's checks.
    goal
        Whether to minimise or maximise it; by default the metric's own direction.
    trials
        Sets of values to try; by default 24 for each key.
    seeds
        Runs of each trial; by default 3, or 1 on each of several traces or cases.
    trace
        A breathing trace, with --set breathing.axes. Can be repeated.
    holdout
        How many seeds to test on, by default 5, or how many of the last traces or cases, by
        default half.
    """
    grid = parse_assignments(vary, "--vary"), parse_assignments(set)
    search = {"metric": metric, "goal": goal, "trials": trials}
    samples = {"seeds": seeds, "traces": trace or (), "cases": cases, "holdout": holdout}
    return run_study("tune", flags, scenario, *grid, **search, **samples)
