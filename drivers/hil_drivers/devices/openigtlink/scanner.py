"""A driver for a scanner or camera that pushes frames of one plane, or of several in turn."""

import logging
import time
from collections import Counter, deque
from collections.abc import Iterator
from copy import copy
from itertools import chain, count, cycle
from typing import Annotated, NamedTuple

from pydantic import Field, field_validator

from hil_drivers.core.errors import InputError
from hil_drivers.devices.openigtlink.connections import IgtlReceiver, ImageArrival, TcpAddress
from hil_drivers.devices.openigtlink.messages import ProtocolError
from hil_drivers.devices.openigtlink.planes import MIN_INITIAL_FRAMES, PlaneDetector, find_plane
from hil_drivers.devices.openigtlink.timing import FrameTiming
from hil_drivers.devices.scanner import Acquisition, Frame, ScannerDriver

logger = logging.getLogger("hil")


class ReceivedFrame(NamedTuple):
    """A live frame and its timing. `frame` is None if it was refused."""

    acquisition: Acquisition  # for a refused frame, both of its times are the arrival time
    arrived_ns: int
    frame: Frame | None


class LiveScanner(ScannerDriver):
    """A scanner driver for the live images from `receiver`.

    The constructor waits for the first frames. Time 0 is the start of the first frame's
    acquisition.
    """

    class Options(FrameTiming.Options, TcpAddress):
        """The address, device name and timing of the image stream."""

        device: tuple[Annotated[str, Field(max_length=20)], ...] | None = Field(
            None,
            description="The device name whose images are taken, or a list with one for each "
            "plane; by default the first to send an image.",
        )
        patience_s: float = Field(
            60, gt=0, le=3600, description="Timeout for receiving the first frames."
        )

        @field_validator("device", mode="before")
        @classmethod
        def _expand_single_name(cls, value: object) -> object:
            return (value,) if isinstance(value, str) else value

    def __init__(self, options: Options, receiver: IgtlReceiver) -> None:
        self._receiver, self._indices = receiver, count()
        self.refusals: Counter[str] = Counter()
        logger.warning(
            "Waiting up to %g s for images, %s", options.patience_s, receiver.endpoint.description
        )
        arrivals, detector = self._wait_for_initial_frames(options.patience_s)
        valid_arrivals = [arrival for arrival in arrivals if arrival.image]
        self.planes = detector.list_planes()  # the first image of each
        self.geometries = [plane.geometry for plane in self.planes]
        self._initial_slices = [
            (arrival.image and find_plane(self.planes, arrival.image)) or 0 for arrival in arrivals
        ]
        self.timing = timing = FrameTiming(options, valid_arrivals, len(self.planes))
        self.period_ns, self.acquisition_ns = timing.period_ns, timing.acquisition_ns
        try:  # on a copy, since this frame is timed again when it is received
            self.zero_ns = copy(timing).estimate_end_ns(valid_arrivals[0]) - self.acquisition_ns
        except ProtocolError as error:
            raise InputError(f"The first frame cannot be used: {error}.") from None
        self._initial_arrivals = deque(arrivals)

    def iter_acquisitions(self) -> Iterator[Acquisition]:
        """Yield the acquisitions that are expected if the sender keeps its rate and order."""
        slices = chain(self._initial_slices, cycle(self._initial_slices[-len(self.planes) :]))
        return map(self._make_acquisition, count(), count(0, self.period_ns), slices)

    def read_frame(self, acquisition: Acquisition) -> Frame:
        raise NotImplementedError("A live frame cannot be requested; use `receive_frame`.")

    def receive_frame(self) -> ReceivedFrame | None:
        """Wait for the next frame. Return None once the receiver is closed."""
        arrival = (
            self._initial_arrivals.popleft()
            if self._initial_arrivals
            else self._receiver.wait_for_arrival()
        )
        if arrival is None:
            return None
        index, arrived_ns = next(self._indices), arrival.time_ns - self.zero_ns
        try:
            if arrival.image is None:
                raise ProtocolError(arrival.problem)
            if (slice_index := find_plane(self.planes, arrival.image)) is None:
                raise ProtocolError("its size or position is not that of the first frames")
            start_ns = self.timing.estimate_end_ns(arrival) - self.acquisition_ns - self.zero_ns
        except ProtocolError as error:
            self._record_refusal(str(error))
            return ReceivedFrame(Acquisition(index, arrived_ns, arrived_ns, 0), arrived_ns, None)
        acquisition = self._make_acquisition(index, start_ns, slice_index)
        return ReceivedFrame(
            acquisition, arrived_ns, self._make_frame(acquisition, arrival.image.pixels)
        )

    def _wait_for_initial_frames(
        self, timeout_s: float
    ) -> tuple[list[ImageArrival], PlaneDetector]:
        """Return all arrivals from the first valid image on, once they show the stream's planes."""
        arrivals: list[ImageArrival] = []
        detector, problem, deadline_s = PlaneDetector(), "", time.monotonic() + timeout_s
        while not detector.is_complete:
            remaining_s = deadline_s - time.monotonic()
            if (
                remaining_s <= 0
                or (arrival := self._receiver.wait_for_arrival(remaining_s)) is None
            ):
                raise InputError(self._describe_timeout(timeout_s, detector.image_count, problem))
            problem = arrival.problem or problem
            if arrival.image:
                detector.add_image(arrival.image)
            if detector.image_count:
                arrivals.append(arrival)
            else:
                self._record_refusal(problem)
        return arrivals, detector

    def _record_refusal(self, problem: str) -> None:
        if problem not in self.refusals:
            logger.warning("A frame was refused: %s.", problem)
        self.refusals[problem] += 1

    def _describe_timeout(self, timeout_s: float, image_count: int, problem: str) -> str:
        skipped = ", ".join(
            f"{kind} from {name!r}" for kind, name in sorted(self._receiver.skipped)
        )
        required_count = max(MIN_INITIAL_FRAMES, image_count + 1)
        return (
            f"{image_count} of the first {required_count} images came in {timeout_s:g} s of "
            f"{self._receiver.endpoint.description}. "
            + f"A frame was refused: {problem}. " * bool(problem)
            + f"Skipped: {skipped}; see scanner.device. " * bool(skipped)
            + "Start the sender, or `hil emulate scanner`, or raise scanner.patience_s."
        )
