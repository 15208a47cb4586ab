"""The interfaces of an image source and its ground truth, and the delineation of the target."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, ClassVar

import numpy as np

from hil_controllers.estimation.interface import Prescription, SliceContour
from hil_controllers.estimation.motion_modes import MIN_LEARNING_FRAMES
from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.clock import seconds_to_ns
from hil_drivers.core.errors import InputError
from hil_drivers.devices.scanner import Acquisition, Frame, ScannerDriver, SteerableScanner
from hil_drivers.geometry.slices import SliceGeometry
from hil_drivers.io.cine.mask import MaskRegion
from hil_drivers.io.cine.reader import check_points_in_image
from hil_scenarios.config.limits import Feature
from hil_scenarios.config.schema import Scenario, TargetOptions
from hil_scenarios.devices.connector import DeviceClock, DeviceConnector
from hil_scenarios.sources.patient import GroundTruth, PatientModel
from hil_simulators.transport import ScannerClock

MAX_LEARNING_FRAMES = 6000
PHANTOM_SECTIONS = ("anatomy", "breathing", "events", "stage", "power", "forecast")


@dataclass(frozen=True, eq=False)
class TargetDelineation:
    """The target's point on one learning frame, and its contour on one frame of each slice."""

    frame_index: int
    point_px: FloatArray
    contours_px: Mapping[int, FloatArray]  # by frame index
    centred: bool  # as in `Prescription`

    def is_reference_frame(self, index: int) -> bool:
        """Return whether the point or a contour lies on the frame with `index`."""
        return index == self.frame_index or index in self.contours_px

    def create_prescription(self, frames: Sequence[Frame]) -> Prescription:
        """Return the delineation with its reference frames, which are among `frames`."""
        by_index = {frame.index: frame for frame in frames if self.is_reference_frame(frame.index)}
        frame, contour_px = by_index.pop(self.frame_index), self.contours_px.get(self.frame_index)
        others = [SliceContour(other, self.contours_px[i]) for i, other in by_index.items()]
        return Prescription(frame, self.point_px[None], contour_px, others, self.centred)


class ImageSource:
    """A scanner with a delineated target. It is constructed from a scenario and a connector."""

    UNUSED_SECTIONS: ClassVar[tuple[str, ...]]  # of a scenario with this source
    IS_LIVE: ClassVar[bool] = False  # frames arrive by themselves, over a real transport

    scanner: ScannerDriver
    geometry: SliceGeometry  # of the slice with the target's point
    delineation: TargetDelineation
    centre_mm: FloatArray  # where a transducer is pointed
    end_ns: int  # of the treatment, at the latest
    added_features: frozenset[Feature] = frozenset()  # known only once its files are read
    ground_truth: GroundTruth | None = None
    patient: PatientModel | None = None  # if the images are simulated
    steerable_scanner: SteerableScanner | None = None  # if its slices are to follow the target
    scanner_clock: ScannerClock  # which stamps the frames that the estimator is given

    @classmethod
    def list_features(cls, scenario: Scenario) -> set[Feature]:
        """Return the features that this source gives to a run of `scenario`."""
        return set()

    def prepare_acquisition(self) -> None:
        """Do what must immediately precede the start of the clock."""

    def iter_prerendered_acquisitions(self) -> Iterator[Acquisition]:
        """Yield the acquisitions for virtual time, in which frames may be rendered in advance."""
        return self.scanner.iter_acquisitions()

    def read_frame(self, acquisition: Acquisition) -> Frame:
        """Return the frame of `acquisition`, which has ended."""
        return self.scanner.read_frame(acquisition)

    def create_prescription(self, frames: Sequence[Frame]) -> Prescription:
        """Return what a clinician would have drawn on the learning `frames`."""
        return self.delineation.create_prescription(frames)

    def list_learning_acquisitions(self, scenario: Scenario) -> list[Acquisition]:
        """Return the acquisitions in the learning phase of `scenario`, if their count is valid."""
        end_ns, frame_index = seconds_to_ns(scenario.learning.duration_s), scenario.target.frame
        learning = list(takewhile(lambda a: a.end_ns <= end_ns, self.scanner.iter_acquisitions()))
        slice_count = len(self.scanner.geometries)
        min_count = min(sum(a.slice == index for a in learning) for index in range(slice_count))
        if min_count < MIN_LEARNING_FRAMES:
            raise InputError(
                f"learning.duration_s gives {min_count} frames{' of a slice' * (slice_count > 1)}, "
                f"and {MIN_LEARNING_FRAMES} are needed; raise it."
            )
        if len(learning) > MAX_LEARNING_FRAMES:
            raise InputError(
                f"learning.duration_s gives {len(learning)} frames, and the maximum is "
                f"{MAX_LEARNING_FRAMES}; lower it."
            )
        if frame_index is not None and frame_index >= len(learning):
            raise InputError(
                f"target.frame is {frame_index}, but learning has only {len(learning)} frames. "
                "Pick an earlier frame or raise learning.duration_s."
            )
        return learning


def build_source(scenario: Scenario, connector: DeviceConnector | None = None) -> Any:
    """Return the image source of `scenario`. Without a `connector` it is in virtual time."""
    create_source: Callable[..., ImageSource] = scenario.source_class
    source = create_source(scenario, connector or DeviceConnector(DeviceClock()))
    source.scanner_clock = scenario.transport.scanner_clock
    return source


def compute_end_ns(scenario: Scenario) -> int:
    """Return the end of the treatment in `scenario`, for a source that has no end of its own."""
    if scenario.duration_s is None:
        raise InputError("duration_s: null needs a recording, which has an end; give a number.")
    return scenario.treatment_start_ns + seconds_to_ns(scenario.duration_s)


def select_contour_frames(learning: Sequence[Acquisition], frame_index: int) -> list[Acquisition]:
    """Return each slice's first acquisition in `learning` from `frame_index` on, cyclically."""
    latest_first = reversed([*learning[frame_index:], *learning[:frame_index]])
    return list({acquisition.slice: acquisition for acquisition in latest_first}.values())


def locate_target(
    target: TargetOptions,
    track_px: FloatArray,
    default_index: int,
    region: MaskRegion | None,
    shape: tuple[int, ...],
) -> tuple[int, FloatArray]:
    """Return the index of the reference frame, and the target's point on its image of `shape`.

    The point comes from `target`, else from the reference `track_px` of the learning frames, else
    from the mask's `region`. A user's point or mask is on the frame `default_index`, unless
    `target` names another. A track's is taken at its most frequent position, usually end-exhale.
    """
    index, known = target.frame, np.flatnonzero(np.isfinite(track_px[:, 0]))
    if index is None and known.size and not (target.point_px or target.file):
        distances_px = np.linalg.norm(track_px[known, None] - track_px[known], axis=2)
        index = int(known[np.percentile(distances_px, 25, axis=1).argmin()])
    index = default_index if index is None else index
    if target.point_px is not None:
        check_points_in_image(shape, np.array([target.point_px]), "target.point_px")
        return index, np.array(target.point_px)
    if index in known:
        return index, track_px[index]
    if region and not known.size:
        return index, region.centroid_px
    raise InputError(
        f"There is no target on frame {index}. Give a reference.file that has its point on "
        "target.frame, or set target.point_px to [row, col], or target.file to a mask."
    )


def require_contour(source: ImageSource, setting: str) -> None:
    """Raise `InputError`, naming the scenario's `setting`, if `source` has no target contour."""
    if not source.delineation.contours_px:
        fix = "Move a slice onto it" if source.patient else "Give a mask as target.file"
        raise InputError(f"{setting} needs the target's contour, and there is none. {fix}.")
