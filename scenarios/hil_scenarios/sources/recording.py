"""The image source that replays a recorded cine, with a reference track as its ground truth."""

import hashlib
from collections.abc import Sequence
from itertools import permutations
from pathlib import Path

import numpy as np
from pydantic import Field, field_validator

from hil_drivers.core.arrays import IntArray
from hil_drivers.core.clock import MS, SECOND, ms_to_ns, seconds_to_ns
from hil_drivers.core.errors import InputError
from hil_drivers.devices.scanner import RecordedScanner
from hil_drivers.geometry.slices import (
    DIRECTION_VECTORS,
    VIEW_DIRECTIONS,
    SliceGeometry,
    get_direction_vectors,
)
from hil_drivers.io.cine.options import CineOptions
from hil_drivers.io.cine.pixel_grid import get_pixel_grid
from hil_drivers.io.cine.reader import Cine, read_slices
from hil_drivers.io.cine.stack import order_slices
from hil_scenarios.config.limits import Feature
from hil_scenarios.config.schema import Scenario
from hil_scenarios.devices.connector import DeviceConnector
from hil_scenarios.sources.base import PHANTOM_SECTIONS, ImageSource
from hil_scenarios.sources.delineation import (
    delineate_target,
    read_target_regions,
    select_target_slice,
)
from hil_scenarios.sources.reference import PlaneTrack, PointTrack, combine_tracks, read_point_track

# The directions in which the row and the column index increase, for each `scanner.orientation`.
DIRECTIONS_BY_ORIENTATION = {str(view): letters for view, letters in VIEW_DIRECTIONS.items()} | {
    row + col: row + col
    for row, col in permutations(DIRECTION_VECTORS, 2)
    if not np.dot(DIRECTION_VECTORS[row], DIRECTION_VECTORS[col])
}


class RecordedSource(ImageSource):
    """A recorded cine, replayed with its own timing."""

    class Options(CineOptions):
        file: Path | None = Field(None, description="A cine in any of the formats that hil reads.")
        orientation: str | None = Field(
            None,
            description="The view, if the file does not give it: sagittal, coronal or axial, or "
            "the directions in which the row and the column index increase, as two of the letters "
            "LRAPSI. sagittal is IP, coronal IL and axial PL.",
        )
        acquisition_ms: float | None = Field(
            None, gt=0, description="Time to acquire a frame; if unknown, the whole frame period."
        )

        @field_validator("orientation")
        @classmethod
        def _check_orientation(cls, value: str | None) -> str | None:
            if value is not None and value not in DIRECTIONS_BY_ORIENTATION:
                raise ValueError(
                    f"{value!r:.20} is not allowed; give sagittal, coronal, axial, or the "
                    "perpendicular directions of the row and the column index, such as SP"
                )
            return value

    UNUSED_SECTIONS = PHANTOM_SECTIONS

    def __init__(self, scenario: Scenario, connector: DeviceConnector) -> None:
        options, target = scenario.scanner.options, scenario.target
        if options.file is None:
            raise InputError(
                "scanner.file is missing. Set it to the cine's path, and set reference.file to "
                "the track to score against."
            )
        cines, self._provenance = read_slices(options.file, options), connector.provenance
        self._provenance.hashes["scanner.file"] = compute_joint_hash(cines)
        self._provenance.origins["images"] = "recorded"
        regions = read_target_regions(target, list(map(get_pixel_grid, cines)), self._provenance)
        file_index, order = select_target_slice(scenario, regions), order_slices(cines)
        cine, slice_index = cines[file_index], order.index(file_index)
        self.scanner = scanner = self._build_scanner([cines[i] for i in order], options)
        self.geometry = scanner.geometries[slice_index]
        self.end_ns = _compute_recording_end_ns(scenario, int(self._compute_centres_ns(cine)[-1]))
        track = self._read_reference(scenario, cines, file_index)

        learning = self.list_learning_acquisitions(scenario)
        indices = [a.index for a in learning if a.slice == slice_index]
        learning_px = np.full((len(learning), 2), np.nan)
        if track:
            cine_indices = [scanner.cine_indices[index] for index in indices]
            learning_px[indices] = track.points_px[file_index][cine_indices]
        regions, grids = [regions[i] for i in order], [get_pixel_grid(cines[i]) for i in order]
        self.delineation = delineate_target(
            target, learning, slice_index, learning_px, regions, grids
        )
        mean_px = np.nanmean(np.vstack([learning_px, self.delineation.point_px]), axis=0)
        self.centre_mm = self.geometry.to_patient(mean_px)
        if track:
            planes = [
                PlaneTrack(
                    self._compute_centres_ns(cines[i]), px, scanner.geometries[order.index(i)]
                )
                for i, px in track.points_px.items()
            ]
            reference_ns = learning[self.delineation.frame_index].centre_ns
            self.ground_truth = combine_tracks(planes[0], planes[1:], reference_ns)
            self.added_features = frozenset([Feature.REFERENCE_3D] if planes[1:] else [])

    @classmethod
    def list_features(cls, scenario: Scenario) -> set[Feature]:
        return {Feature.TRUTH, Feature.REFERENCE} if scenario.reference.file else set()

    def _build_scanner(self, cines: Sequence[Cine], options: Options) -> RecordedScanner:
        acquisition_ms = options.acquisition_ms or cines[0].acquisition_ms
        geometries = [_build_geometry(cine, options, len(cines) > 1) for cine in cines]
        scanner = RecordedScanner(cines, geometries, ms_to_ns(acquisition_ms or 0))
        period_ms = scanner.period_ns / MS
        if acquisition_ms is None:
            self._provenance.notes.append(
                "The cine does not say how long an acquisition takes, so latency counts the "
                f"longest possible, its frame period of {period_ms:.1f} ms. "
                "Set scanner.acquisition_ms if you know it."
            )
        elif acquisition_ms > 1.02 * period_ms:
            raise InputError(
                f"scanner.acquisition_ms: {acquisition_ms:g} is longer than the cine's frame "
                f"period of {period_ms:.1f} ms; lower it."
            )
        if unused_count := sum(len(cine.frames) for cine in cines) - len(scanner.cine_indices):
            self._provenance.notes.append(
                "Slices that share a timestamp are played in turn, which leaves out "
                f"{unused_count} frames."
            )
        if cines[0].axes is None and options.orientation in VIEW_DIRECTIONS:
            self._provenance.notes.append(
                f"The cine has no geometry, and {options.orientation} assumes that its row and "
                "column indices increase towards "
                f"{' and '.join(DIRECTIONS_BY_ORIENTATION[options.orientation])}. "
                "If it is stored flipped, as TrackRAD's Unity cases are, give scanner.orientation "
                "as two letters, such as SP."
            )
        return scanner

    def _compute_centres_ns(self, cine: Cine) -> IntArray:
        acquisition_ns = self.scanner.acquisition_ns
        starts_ns = np.rint(cine.times_s * SECOND).astype(np.int64)
        return starts_ns + (acquisition_ns - acquisition_ns // 2)

    def _read_reference(
        self, scenario: Scenario, cines: Sequence[Cine], target_index: int
    ) -> PointTrack | None:
        """Return the reference track of `scenario` on index `target_index` of `cines`, if any."""
        reference, notes = scenario.reference, self._provenance.notes
        if reference.file is None:
            if reference.point is not None:
                raise InputError(f"reference.point: {reference.point} needs a reference.file.")
            notes.append("There is no reference.file, so the error was not assessed.")
            return None
        track = read_point_track(reference, cines, target_index, scenario.scanner.options.slice)
        self._provenance.hashes["reference.file"] = track.sha256
        scope = (
            "in 3D, with the target taken to lie in its plane on the reference frame"
            if len(track.points_px) > 1
            else "in-plane only"
        )
        notes.append(
            f"The error is {scope}, against point {track.point_id} of the reference track, and "
            "includes that track's own error. Its gaps are left out, and tracking is often "
            "hardest there: see gap_agreement_mm_rms."
        )
        return track


def compute_joint_hash(cines: Sequence[Cine]) -> str:
    """Return one SHA-256 for the content of `cines`, the slices of one recording."""
    joined = "".join(cine.sha256 for cine in cines)
    return joined if len(cines) == 1 else hashlib.sha256(joined.encode()).hexdigest()


def _compute_recording_end_ns(scenario: Scenario, last_centre_ns: int) -> int:
    available_s = (last_centre_ns - scenario.treatment_start_ns) / SECOND
    if available_s < (scenario.duration_s or 1):
        raise InputError(
            f"The cine lasts {last_centre_ns / SECOND:.1f} s, which leaves "
            f"{max(available_s, 0):.1f} s after learning. Lower duration_s or "
            "learning.duration_s; `duration_s: null` plays it to its end."
        )
    return scenario.treatment_start_ns + seconds_to_ns(scenario.duration_s or available_s)


def _build_geometry(cine: Cine, options: RecordedSource.Options, in_stack: bool) -> SliceGeometry:
    letters = DIRECTIONS_BY_ORIENTATION.get(options.orientation or "")
    view = get_direction_vectors(letters) if letters else None
    if cine.axes is not None and view is not None and (np.diag(cine.axes @ view.T) < 0.7).any():
        raise InputError(
            f"scanner.orientation: {options.orientation} contradicts {options.file}; omit it."
        )
    axes = view if cine.axes is None else cine.axes
    if axes is None:
        raise InputError(
            f"{options.file} does not say how the slice lies in the patient. Set "
            "scanner.orientation to sagittal, coronal or axial or, for a flipped view, to the "
            "directions in which the row and the column index increase, such as SP."
        )
    origin_mm = cine.origin_mm
    if origin_mm is None:
        origin_mm = np.cross(axes[1], axes[0]) * ((in_stack and cine.slice_mm) or 0.0)
    return SliceGeometry(cine.pixel_mm, origin_mm, axes, cine.thickness_mm)
