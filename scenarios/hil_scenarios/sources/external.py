"""Image sources with no ground truth: a live OpenIGTLink stream, and a plug-in's scanner driver."""

from collections.abc import Sequence

import numpy as np

from hil_controllers.estimation.interface import Prescription
from hil_controllers.estimation.motion_modes import MIN_LEARNING_FRAMES
from hil_drivers.core.errors import InputError
from hil_drivers.devices.openigtlink.connections import IgtlReceiver
from hil_drivers.devices.openigtlink.scanner import LiveScanner
from hil_drivers.devices.scanner import Frame
from hil_drivers.io.cine.pixel_grid import PixelGrid
from hil_scenarios.config.schema import Scenario
from hil_scenarios.devices.connector import DeviceConnector
from hil_scenarios.sources.base import PHANTOM_SECTIONS, ImageSource, compute_end_ns
from hil_scenarios.sources.delineation import (
    delineate_target,
    read_target_regions,
    select_target_slice,
)
from hil_simulators.faults import FrameFault


class _ExternalSource(ImageSource):
    """Slices with no ground truth, on one of which the user delineates the target."""

    def __init__(self, scenario: Scenario, connector: DeviceConnector) -> None:
        """Refuse invalid keys before the scanner is connected."""
        self.end_ns, self._provenance = compute_end_ns(scenario), connector.provenance
        if scenario.target.point_px is None and scenario.target.file is None:
            raise InputError(
                "There is no target. Set target.point_px to [row, col], or target.file to a mask."
            )

    def create_prescription(self, frames: Sequence[Frame]) -> Prescription:
        slice_count = len(self.scanner.geometries)
        frame_count = min(sum(f.slice == index for f in frames) for index in range(slice_count))
        if frame_count < MIN_LEARNING_FRAMES:
            raise InputError(
                f"Only {frame_count} usable frames{' of a slice' * (slice_count > 1)} came during "
                f"learning, and {MIN_LEARNING_FRAMES} are needed. Keep the sender running, or "
                "raise learning.duration_s."
            )
        slice_by_index = {frame.index: frame.slice for frame in frames}
        for index, slice_index in self._reference_slices.items():
            if slice_by_index.get(index) != slice_index:
                raise InputError(
                    f"target.frame: frame {index} was refused, did not come during learning, or "
                    "came out of turn; pick an earlier one."
                )
        return super().create_prescription(frames)

    def _delineate_target(self, scenario: Scenario, shapes: Sequence[tuple[int, ...]]) -> None:
        """Delineate the target of `scenario` on the scanner's slices, which have `shapes`."""
        target, geometries = scenario.target, self.scanner.geometries
        grids = list(map(PixelGrid, shapes, geometries, strict=True))
        regions = read_target_regions(target, grids, self._provenance)
        slice_index = select_target_slice(scenario, regions)
        learning = self.list_learning_acquisitions(scenario)
        no_track_px = np.full((len(learning), 2), np.nan)
        self.delineation = delineate_target(
            target, learning, slice_index, no_track_px, regions, grids
        )
        self._reference_slices = {
            a.index: a.slice for a in learning if self.delineation.is_reference_frame(a.index)
        }
        self.geometry = geometries[slice_index]
        self.centre_mm = self.geometry.to_patient(self.delineation.point_px)


class LiveSource(_ExternalSource):
    """Live frames from a scanner or camera, over OpenIGTLink."""

    Options = LiveScanner.Options
    UNUSED_SECTIONS = (*PHANTOM_SECTIONS, "reference", "transport")
    IS_LIVE = REAL = True
    scanner: LiveScanner

    def __init__(self, scenario: Scenario, connector: DeviceConnector) -> None:
        super().__init__(scenario, connector)
        for fault in scenario.faults:
            if isinstance(fault.options, FrameFault):
                raise InputError(f"faults: {fault.kind} needs a simulated transport; omit it.")
        options = scenario.scanner.options
        receiver = IgtlReceiver(options, options.device or ())
        connector.callback(receiver.close)
        self.scanner = LiveScanner(options, receiver)
        connector.clock.set_epoch(self.scanner.zero_ns)
        connector.callback(self._report_unused_frames, receiver)
        self._provenance.origins |= {"images": "real", "transport": "real"}
        self._provenance.notes += [
            f"The images came live from {' and '.join(map(repr, receiver.devices))}, so the error "
            "was not assessed.",
            self.scanner.timing.describe_timing(),
        ]
        self._delineate_target(scenario, [plane.pixels.shape for plane in self.scanner.planes])

    def _report_unused_frames(self, receiver: IgtlReceiver) -> None:
        for name in sorted(name for kind, name in receiver.skipped if kind == "IMAGE"):
            self._provenance.notes.append(
                f"The images from {name!r} were skipped. If they are another plane of the cine, "
                "list the names of all its devices in scanner.device."
            )
        for reason, count in self.scanner.refusals.copy().items():
            self._provenance.notes.append(f"{count} frame(s) were refused: {reason}.")


class PluginSource(_ExternalSource):
    """Frames from a user's `ScannerDriver`, which pass through the simulated transport."""

    UNUSED_SECTIONS = (*PHANTOM_SECTIONS, "reference")

    def __init__(self, scenario: Scenario, connector: DeviceConnector) -> None:
        super().__init__(scenario, connector)
        self.scanner = connector.connect_component("images", scenario.scanner)
        if (slice_count := len(self.scanner.geometries)) != 1:
            raise InputError(f"scanner.kind: a plug-in must have one slice, got {slice_count}.")
        self._provenance.notes.append("The scanner is a plug-in, so the error was not assessed.")
        self._delineate_target(scenario, [self.scanner.image_shape])
