"""`hil.run`: run a closed loop to its end, and save its run directory and report."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from pathlib import Path
from time import perf_counter

import hil  # its names are imported on first use, as an annotation is evaluated
from hil.errors import InputError, RunAbortedError, is_disk_full
from hil.garbage_collection import collect_garbage
from hil.loader import Run
from hil.recording.output_directory import validate_output_directory
from hil.recording.result import Result
from hil.recording.run_directory import RunDirectoryWriter
from hil.runtime.closed_loop import ClosedLoop
from hil_drivers.core.clock import SECOND, ms_to_ns
from hil_scenarios.config.loader import ScenarioSource
from hil_scenarios.config.schema import Scenario


def run(
    scenario: ScenarioSource | Scenario,
    set: Mapping[str, object] | None = None,
    *,
    seed: int | None = None,
    out: str | Path | None = None,
    realtime: bool = False,
    report: bool = True,
    view: bool | hil.LiveView = False,
    progress: Callable[[float], None] | None = None,
    status: Callable[[str], None] | None = None,
) -> Result:
    """Run `scenario`, a bundled name, a YAML file or a dict, and save it in the directory `out`.

    `set` maps dotted keys to values, and `seed` replaces the scenario's own. `report` writes
    report.html. `progress` is given the completed fraction every second. With `realtime`, or with
    a real port, it runs on the wall clock, and `status` is given a line about the loop as often.
    `view` shows the run in the browser: pass True, or a `hil.LiveView` for its options.
    Raises `InputError` for bad input, and `RunAbortedError` if an error ends the run early.
    """
    loop = ClosedLoop(scenario, set, seed=seed, realtime=realtime)
    validate_output_directory(out)
    if view is True:
        view = hil.LiveView()
    with view or nullcontext() as live_view:
        directory, recorded, error = _record_run(loop, out, live_view, progress, status)
    del loop  # so that its components can be freed before the report is drawn
    if report and not is_disk_full(error):
        from hil.reports.run_report import write_report  # matplotlib is slow to import

        collect_garbage()
        try:
            write_report(directory / "report.html", recorded)
        except OSError as write_error:
            if not error:
                write_error.add_note(f"Only the report is missing from {directory}.")
                raise
    if isinstance(error, InputError | KeyboardInterrupt):
        raise error
    if error:
        raise RunAbortedError(directory, error) from error
    return recorded.result


def _record_run(
    loop: ClosedLoop,
    out: str | Path | None,
    view: hil.LiveView | None,
    progress: Callable[[float], None] | None,
    status: Callable[[str], None] | None,
) -> tuple[Path, Run, BaseException | None]:
    """Return the run directory, the run as saved there, and any error that aborted it."""
    error: BaseException | None = None
    # Between two ticks, so that neither waits for the frames to be written.
    offset_ns = ms_to_ns(loop.scenario.control.tick_ms) // 2
    with loop:
        if view:
            view.attach_loop(loop)
        writer = RunDirectoryWriter(
            out, loop.create_provisional_result(), loop.components.resolved_scenario
        )
        try:
            while not loop.is_finished:
                loop.run_until((loop.now_ns // SECOND + 1) * SECOND + offset_ns)
                writer.frames_csv.append_frames(loop.recorder.frames)
                if progress:
                    progress(loop.now_ns / loop.components.source.end_ns)
                if status and loop.connector.clock.realtime:
                    status(loop.format_status())
        except BaseException as loop_error:
            loop.abort_run(error := loop_error)
    recorded, result, save_start_s = loop.recorded_run, loop.result, perf_counter()
    try:
        writer.save_record(recorded.frame_records, recorded.record)
    except OSError as write_error:
        result.verdict, error = "aborted", error or write_error
        result.notes.append(f"The record could not be saved: {write_error.strerror}.")
    if result.metrics:
        result.metrics["wall_s"] += perf_counter() - save_start_s
    writer.save_result(result)
    return writer.path, recorded, error
