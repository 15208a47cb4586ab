"""The ground truth of a recording: the user's reference track on one plane or on several."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hil_drivers.core.arrays import FloatArray, IntArray
from hil_drivers.core.errors import InputError
from hil_drivers.geometry.slices import SliceGeometry
from hil_drivers.io.cine.reader import Cine
from hil_drivers.io.cine.stack import are_crossing_planes
from hil_drivers.io.tables.track import read_track, read_track_rows
from hil_scenarios.config.schema import ReferenceOptions


class PointTrack(NamedTuple):
    """One point of a reference file, as (frame, 2) pixels with NaN in gaps, by slice index."""

    point_id: int
    points_px: dict[int, FloatArray]  # the target's slice, and the planes that cross it
    sha256: str


class PlaneTrack(NamedTuple):
    """A point's (n, 2) `points_px` at `times_ns` on the plane `geometry`, with NaN in gaps."""

    times_ns: IntArray
    points_px: FloatArray
    geometry: SliceGeometry


@dataclass(frozen=True, eq=False)
class ReferenceTruth:
    """A `GroundTruth` from a user's track: (n, 3) `positions_mm` at `times_ns`, NaN in gaps."""

    times_ns: IntArray
    positions_mm: FloatArray

    def compute_target_mm(self, time_ns: int) -> FloatArray:
        """Return the track's position at `time_ns`, interpolated linearly."""
        return np.array([np.interp(time_ns, self.times_ns, axis) for axis in self.positions_mm.T])

    def sample_positions(self, end_ns: int) -> tuple[IntArray, FloatArray]:
        """Return the k-space centres until one frame period after `end_ns`, and the positions."""
        count = np.searchsorted(self.times_ns, end_ns + int(np.median(np.diff(self.times_ns))))
        return self.times_ns[:count], self.positions_mm[:count]


def read_point_track(
    reference: ReferenceOptions, cines: Sequence[Cine], target_index: int, only_slice: int | None
) -> PointTrack:
    """Read the point that `reference` selects, on the index `target_index` of `cines`.

    If the file also tracks it on planes that cross that one, those are read too. `only_slice` is
    the slice's index in the recording, if `cines` is that slice alone.
    """
    assert reference.file
    slice_ids, is_crossing = read_track_rows(reference.file).slice_ids, are_crossing_planes(cines)
    target_id = (only_slice or target_index) if is_crossing or slice_ids[1:] else None
    tracks = {target_index: read_track(reference.file, cines[target_index], target_id)}
    for index in slice_ids if is_crossing else ():
        if not 0 <= index < len(cines):
            raise InputError(f"{reference.file}: slice {index} is outside 0 to {len(cines) - 1}.")
        if are_crossing_planes([cines[target_index], cines[index]]):
            tracks[index] = read_track(reference.file, cines[index], index)
    point_ids = tracks[target_index].point_ids
    if (point_id := point_ids[0] if reference.point is None else reference.point) not in point_ids:
        raise InputError(f"reference.point: {point_id}: {reference.file} has only {point_ids}.")
    points_px = {
        index: track.points_px[:, track.point_ids.index(point_id)]
        for index, track in tracks.items()
        if point_id in track.point_ids
    }
    return PointTrack(point_id, points_px, tracks[target_index].sha256)


def combine_tracks(
    target: PlaneTrack, crossing: Sequence[PlaneTrack], reference_ns: int
) -> ReferenceTruth:
    """Return the positions of `target`, with the motion through its plane from `crossing` tracks.

    That motion is their least-squares fit, interpolated to the times of `target`. It is 0 at
    `reference_ns`, when the target was delineated on its plane.
    """
    positions_mm, normal = target.geometry.to_patient(target.points_px), target.geometry.normal
    if not crossing:
        return ReferenceTruth(target.times_ns, positions_mm)
    heights_mm, total_weight = np.zeros(len(positions_mm)), 0.0
    for times_ns, points_px, geometry in crossing:
        axes_px = [np.interp(target.times_ns, times_ns, axis) for axis in points_px.T]
        visible_normal = geometry.axes.T @ (geometry.axes @ normal)
        heights_mm += (
            geometry.to_patient(np.column_stack(axes_px)) - positions_mm
        ) @ visible_normal
        total_weight += float(visible_normal @ normal)
    if np.isnan(reference_mm := np.interp(reference_ns, target.times_ns, heights_mm)):
        raise InputError(
            "reference.file has a gap at the time of the reference frame on one of its planes. Set "
            "target.frame to a frame at which every plane has the point."
        )
    heights_mm = (heights_mm - reference_mm) / total_weight
    return ReferenceTruth(target.times_ns, positions_mm + np.outer(heights_mm, normal))
