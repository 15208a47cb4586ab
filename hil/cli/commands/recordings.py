"""The commands that read a recording: `hil track`, `hil predict` and `hil inspect`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import hil
from hil.cli import console
from hil.cli.options import (
    DEFAULT_CINE_FLAGS,
    DEFAULT_TRACE_FLAGS,
    CineFlags,
    ExitCode,
    OutputOption,
    TraceFlags,
    parse_assignments,
    parse_point,
)
from hil.garbage_collection import preload_api


def track(
    cine: Path,
    /,
    *,
    point: list[str] | None = None,
    mask: Path | None = None,
    labels: Path | None = None,
    reference_frame: int = 0,
    target_slice: int | None = None,
    learning_s: float = 10,
    estimator: str = "direct-pca",
    fields: bool = False,
    temperature: bool = False,
    thermometry: list[str] | None = None,
    animation: Annotated[bool, Parameter(negative="--no-animation")] = True,
    cine_flags: CineFlags = DEFAULT_CINE_FLAGS,
    out: OutputOption = None,
) -> ExitCode:
    """Track points or a mask through a recorded cine.

    Parameters
    ----------
    cine
        DICOM, NIfTI, MetaImage or an .npz.
    point
        ROW,COL on the reference frame, counted from 0. Can be repeated.
    mask
        The target on the reference frame: a PNG image, an .npy array, or a file in a cine format.
    labels
        The true mask of every frame, to score against with the TrackRAD2025 metrics.
    reference_frame
        The learning frame that the points and the mask are given on.
    target_slice
        The plane that they are given on, if the cine has crossing planes.
    learning_s
        Duration at the cine's start on which the estimator is trained.
    estimator
        The estimator's kind.
    fields
        Also write each frame's dense motion field.
    temperature
        Also measure each point's temperature, from the phase.
    thermometry
        KEY=VALUE of the thermometer, such as kind=paper or heat_turns_phase=up. Can be repeated.
    animation
        Write overlay.gif.
    """
    with console.show_progress("track") as progress:
        preload_api("track")
        tracks = hil.track(
            cine,
            [parse_point(text) for text in point or []],
            mask=mask,
            labels=labels,
            reference_frame=reference_frame,
            target_slice=target_slice,
            learning_s=learning_s,
            estimator=estimator,
            fields=fields,
            temperature=temperature,
            thermometry=parse_assignments(thermometry, "--thermometry"),
            animation=animation,
            out=out,
            progress=progress,
            **cine_flags.get_options(),
        )
    metrics, (frame_count, point_count) = tracks.metrics, tracks.points_px.shape[:2]
    is_learning_only = metrics["frames_learned"] == frame_count
    is_lost = metrics["frames_rejected"] == frame_count or not (
        is_learning_only or metrics["frames_tracked"]
    )
    invalid_count = metrics.get("frames_temperature_doubted")
    lines = {
        f"Tracked {point_count} point(s) through {frame_count} frames, "
        f"at {metrics['compute_ms_p50']:.3f} ms a frame.": not is_lost,
        "Tracking failed: no frame after learning has a confident position.": is_lost,
        "All frames are learning frames, so they were tracked in hindsight.": is_learning_only,
        f"{metrics['frames_rejected']} frames have low confidence; see frames.csv.": True,
        f"{invalid_count} frames have a suspect temperature; see temperature.csv.": invalid_count,
        "The cine is too long for a mask of every frame; see contour.csv.": mask
        and tracks.masks is None,
    }
    scores = [_format_scores(metrics)] if labels else []
    console.show_lines(*filter(lines.get, lines), *scores, f"Results: {tracks.folder}")
    return ExitCode.FAILED if is_lost else ExitCode.PASSED


def _format_scores(metrics: Mapping[str, float]) -> str:
    if not metrics["frames_scored"]:
        return "Nothing was scored: no frame after learning has a label. Lower --learning-s."
    return (
        "Means over the {frames_scored} labelled frames after learning: Dice {dice_mean:.3f}, "
        "HD95 {hd95_mm_mean:.2f} mm, surface distance {surface_distance_mm_mean:.2f} mm, "
        "centroid distance {centroid_distance_mm_mean:.2f} mm."
    ).format_map(metrics)


def predict(
    trace: Path,
    /,
    *,
    horizon_ms: float,
    predictor: str = "adaptive",
    settle_s: float = 30,
    trace_flags: TraceFlags = DEFAULT_TRACE_FLAGS,
    out: OutputOption = None,
) -> None:
    """Forecast a breathing trace, and score the predictors on it.

    Parameters
    ----------
    trace
        A trace file with one or three coordinates over time.
    horizon_ms
        The prediction horizon.
    predictor
        The predictor kind whose forecasts are written.
    settle_s
        Duration at the trace's start that is not scored, while the predictors learn.
    """
    with console.show_progress("predict") as progress:
        preload_api("predict")
        prediction = hil.predict(
            trace,
            horizon_ms,
            predictor=predictor,
            settle_s=settle_s,
            out=out,
            progress=progress,
            **trace_flags.get_options(),
        )
    console.show_tables(prediction.format_tables())
    console.show_footer(prediction.notes, prediction.folder)


def inspect(
    file: Path,
    /,
    *,
    kind: str | None = None,
    preview: Path | None = None,
    cine_flags: CineFlags = DEFAULT_CINE_FLAGS,
    phase: bool | None = None,
    trace_flags: TraceFlags = DEFAULT_TRACE_FLAGS,
    cine: Path | None = None,
    beam: str | None = None,
) -> None:
    """Show a file's contents, how it was read, and the scenario keys that a run still needs.

    Parameters
    ----------
    file
        A cine, trace, reference track, mask, element file, RT Plan, scenario or run directory.
    kind
        cine, trace, track, mask, elements, delays, plan, scenario or run. Overrides detection.
    preview
        The .png file to write a preview to.
    phase
        Read a cine's phase images too.
    cine
        The cine to check a reference track against.
    beam
        The number or name of the plan's beam to draw.
    """
    flags = cine_flags.get_options() | trace_flags.get_options()
    console.write_lines(
        hil.inspect(file, kind=kind, preview=preview, phase=phase, cine=cine, beam=beam, **flags)
    )
