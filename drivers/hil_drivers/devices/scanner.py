"""Image frames, and the scanner drivers that deliver them."""

from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, cycle
from typing import Protocol

import numpy as np

from hil_drivers.core.arrays import AnyArray
from hil_drivers.core.clock import SECOND
from hil_drivers.geometry.slices import SliceGeometry
from hil_drivers.io.cine.reader import Cine


@dataclass(frozen=True, slots=True)
class Acquisition:
    """The timing and slice index of one frame's acquisition."""

    index: int
    centre_ns: int  # the k-space centre
    end_ns: int
    slice: int


@dataclass(frozen=True, slots=True, eq=False)
class Frame:
    """One acquired image. Frames are a controller's only measurements of the patient."""

    index: int
    acquired_ns: int  # the k-space centre
    image: AnyArray  # (row, col), complex or magnitude, in any scale
    geometry: SliceGeometry
    slice: int = 0  # index in the scanner's `geometries`


class ScannerDriver(ABC):
    """A source of frames, one every `period_ns`, each acquired in `acquisition_ns`."""

    geometries: Sequence[SliceGeometry]  # of each slice
    period_ns: int
    acquisition_ns: int
    image_shape: tuple[int, int]  # (rows, columns); needed only of a plug-in

    @abstractmethod
    def iter_acquisitions(self) -> Iterator[Acquisition]:
        """Yield the scheduled acquisitions in time order."""

    @abstractmethod
    def read_frame(self, acquisition: Acquisition) -> Frame:
        """Return the frame of `acquisition`, which must have ended."""

    def close(self) -> None:
        """Release the connection to the scanner, if there is one."""

    def _make_acquisition(self, index: int, start_ns: int, slice: int) -> Acquisition:
        end_ns = start_ns + self.acquisition_ns
        return Acquisition(index, end_ns - self.acquisition_ns // 2, end_ns, slice)

    def _make_frame(self, acquisition: Acquisition, image: AnyArray) -> Frame:
        geometry = self.geometries[acquisition.slice]
        return Frame(acquisition.index, acquisition.centre_ns, image, geometry, acquisition.slice)


class SteerableScanner(Protocol):
    """A scanner whose slices can be moved along their normals while it runs."""

    geometries: Sequence[SliceGeometry]  # before any shift

    def find_next_centre_ns(self, now_ns: int, slice: int) -> int:
        """Return the first k-space centre of `slice` to which a command at `now_ns` applies."""

    def shift_slice(self, now_ns: int, slice: int, shift_mm: float) -> None:
        """Command at `now_ns` that `slice` be `shift_mm` from its entry in `geometries`."""


class ScannerModel(Protocol):
    """A simulated scanner that images a simulated patient."""

    geometries: list[SliceGeometry]
    slice_order: list[int]  # slice indices, in the order of acquisition

    def render_image(self, centre_ns: int, slice: int, shifts_mm: Sequence[float]) -> AnyArray:
        """Return the image of slice index `slice` whose k-space centre is at `centre_ns`.

        `shifts_mm` is each slice's shift along its normal when it was last acquired.
        """


class MockScanner(ScannerDriver):
    """A `SteerableScanner` that renders frames from `model` at a constant rate.

    A command applies to the acquisitions that start at least `command_delay_ns` after it.
    """

    def __init__(
        self, model: ScannerModel, period_ns: int, acquisition_ns: int, command_delay_ns: int = 0
    ) -> None:
        self.model = model
        self.geometries = model.geometries
        self.period_ns = period_ns
        self.acquisition_ns = acquisition_ns
        self._command_delay_ns = command_delay_ns
        self._shifts_mm = [0.0] * len(self.geometries)
        # For each slice, the first k-space centre and the shift of each command not yet applied.
        self._commands: list[deque[tuple[int, float]]] = [deque() for _ in self.geometries]

    def iter_acquisitions(self) -> Iterator[Acquisition]:
        return map(
            self._make_acquisition, count(), count(0, self.period_ns), cycle(self.model.slice_order)
        )

    def read_frame(self, acquisition: Acquisition) -> Frame:
        centre_ns, slice = acquisition.centre_ns, acquisition.slice
        while self._commands[slice] and self._commands[slice][0][0] <= centre_ns:
            self._shifts_mm[slice] = self._commands[slice].popleft()[1]
        image = self.model.render_image(centre_ns, slice, self._shifts_mm)
        geometry = self.geometries[slice].shift_by(self._shifts_mm[slice])
        return Frame(acquisition.index, centre_ns, image, geometry, slice)

    def find_next_centre_ns(self, now_ns: int, slice: int) -> int:
        """Return the first k-space centre of `slice` to which a command at `now_ns` applies."""
        order, index = (
            self.model.slice_order,
            -(-(now_ns + self._command_delay_ns) // self.period_ns),
        )
        index += (order.index(slice) - index) % len(order)
        return self._make_acquisition(index, index * self.period_ns, slice).centre_ns

    def shift_slice(self, now_ns: int, slice: int, shift_mm: float) -> None:
        """Command at `now_ns` that `slice` be `shift_mm` from its entry in `geometries`."""
        self._commands[slice].append((self.find_next_centre_ns(now_ns, slice), shift_mm))


class RecordedScanner(ScannerDriver):
    """A scanner driver that replays `cines`, one for each slice, with their recorded timing.

    Slices that share timestamps are interleaved, one for each timestamp. If `acquisition_ns` is
    unknown it is taken to be the frame period, which is its upper bound.
    """

    def __init__(
        self,
        cines: Sequence[Cine],
        geometries: Sequence[SliceGeometry],
        acquisition_ns: int | None = None,
    ) -> None:
        self._cines, self.geometries = cines, geometries
        frames_by_start_ns: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for slice, cine in enumerate(cines):
            for frame_index, start_ns in enumerate(np.rint(cine.times_s * SECOND).tolist()):
                frames_by_start_ns[int(start_ns)].append((slice, frame_index))
        self._starts_ns = sorted(frames_by_start_ns)
        candidate_groups = (frames_by_start_ns[start_ns] for start_ns in self._starts_ns)
        selected = (group[group[0][1] % len(group)] for group in candidate_groups)
        # For each acquisition: its slice index, and its frame index in that slice's cine.
        self._slices, self.cine_indices = zip(*selected, strict=True)
        starts_ns, step = np.array(self._starts_ns), min(len(cines), len(self._starts_ns) - 1)
        # Measured over a cycle of the slices, within which they may be unevenly spaced.
        self.period_ns = int(np.median(starts_ns[step:] - starts_ns[:-step]) / step)
        self.acquisition_ns = acquisition_ns or self.period_ns

    def iter_acquisitions(self) -> Iterator[Acquisition]:
        return map(self._make_acquisition, count(), self._starts_ns, self._slices)

    def read_frame(self, acquisition: Acquisition) -> Frame:
        images = self._cines[acquisition.slice].frames
        return self._make_frame(acquisition, images[self.cine_indices[acquisition.index]])
