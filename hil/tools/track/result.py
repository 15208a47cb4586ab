"""The result of `hil.track`, and its tables."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hil.notebook import NotebookDisplay
from hil.recording.result import Metrics
from hil.recording.tables import write_numbers
from hil_drivers.core.arrays import AnyArray, BoolArray, FloatArray, IntArray

COLUMN_FORMATS = {
    **dict.fromkeys(("frame", "point", "vertex", "slice", "hindsight"), "%d"),
    **dict.fromkeys(("time_s", "compute_ms", "dice"), "%.4f"),
}
DEFAULT_FORMAT = "%.3f"


@dataclass(frozen=True, eq=False)
class Tracks(NotebookDisplay):
    """The result of `track`, with its output directory as `folder`.

    The arrays have a row for each frame of any plane, in time order. `masks` is the exception: it
    has one for each frame of the target's plane.
    """

    PAGE_RENDERER = "hil.reports.summaries:render_tracks_page"

    folder: Path
    times_s: FloatArray
    points_px: FloatArray  # (frame, point, 2) as (row, col); a mask's centroid is the last point
    contours_px: FloatArray | None  # (frame, vertex, 2), NaN on other planes; None without a mask
    confidence: FloatArray  # in the target: the mask's centroid, or else the first point
    metrics: Metrics
    rises_c: FloatArray | None  # (frame, point) temperature rise; None without thermometry
    point_confidences: FloatArray  # (frame, point)
    is_hindsight: BoolArray  # true for the learning frames, whose results depend on later frames
    slices: IntArray  # the index of each frame's plane
    positions_mm: FloatArray | None  # (frame, 3) target in LPS; None if the cine has no geometry
    masks: BoolArray | None  # (frame, row, col); None without a mask


def write_tables(tracks: Tracks, compute_ms: FloatArray) -> None:
    """Write points.csv, frames.csv and, if `tracks` has contours, contour.csv.

    `compute_ms` holds each frame's compute time.
    """
    frame_indices = np.empty(len(tracks.slices), int)
    for index, count in enumerate(np.bincount(tracks.slices)):
        frame_indices[tracks.slices == index] = np.arange(count)
    leading = {"frame": frame_indices, "time_s": tracks.times_s}
    trailing: dict[str, AnyArray] = {"hindsight": tracks.is_hindsight}
    trailing |= {"slice": tracks.slices} if tracks.slices.any() else {}

    def write_positions(
        name: str,
        index_column: str,
        positions_px: FloatArray,
        is_kept: BoolArray,
        **extra: AnyArray,
    ) -> None:
        rows, indices = np.nonzero(np.broadcast_to(is_kept[:, None], positions_px.shape[:2]))
        row_px, col_px = positions_px[rows, indices].T
        columns = {column: values[rows] for column, values in leading.items()}
        columns |= {index_column: indices, "row_px": row_px, "col_px": col_px}
        columns |= {column: values[rows, indices] for column, values in extra.items()}
        columns |= {column: values[rows] for column, values in trailing.items()}
        write_columns(tracks.folder / name, columns)

    all_frames = np.ones(len(compute_ms), bool)
    write_positions(
        "points.csv", "point", tracks.points_px, all_frames, confidence=tracks.point_confidences
    )
    if tracks.contours_px is not None:
        has_contour = np.isfinite(tracks.contours_px).any(axis=(1, 2))
        write_positions("contour.csv", "vertex", tracks.contours_px, has_contour)
    columns = leading | {"confidence": tracks.confidence, "compute_ms": compute_ms} | trailing
    if tracks.positions_mm is not None:
        columns |= dict(zip(("x_mm", "y_mm", "z_mm"), tracks.positions_mm.T, strict=True))
    write_columns(tracks.folder / "frames.csv", columns)


def write_columns(path: Path, columns: dict[str, AnyArray]) -> None:
    """Write the numeric `columns`, by name, to the CSV file `path`."""
    formats = {name: COLUMN_FORMATS.get(name, DEFAULT_FORMAT) for name in columns}
    write_numbers(path, formats, *columns.values())
