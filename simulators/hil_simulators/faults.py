"""Scripted faults. Their times are on the run's clock, which starts with learning."""

from dataclasses import replace
from typing import ClassVar, Literal

import numpy as np
from pydantic import Field

from hil_drivers.core import clock
from hil_drivers.core.options import Options
from hil_drivers.devices.scanner import Frame
from hil_drivers.links.simulated import ByteFault


class Fault(Options):
    """The base class of scripted faults."""

    at_s: float = Field(
        ge=0, le=1e6, description="Start time, measured from the start of learning."
    )

    @property
    def start_ns(self) -> int:
        """The start time on the run's clock."""
        return clock.seconds_to_ns(self.at_s)


class TransientFault(Fault):
    """A fault that is active for a limited time."""

    duration_s: float = Field(1, gt=0, le=1e6, description="Duration of the fault.")

    @property
    def end_ns(self) -> int:
        """The end time on the run's clock."""
        return clock.seconds_to_ns(self.at_s + self.duration_s)


class FrameFault(TransientFault):
    """A fault that affects the frames that leave the scanner while it is active."""

    def apply_to(self, frame: Frame, previous: Frame, rng: np.random.Generator) -> Frame | None:
        """Return `frame` with the fault applied, or None if it is lost.

        `previous` is the last frame that was delivered, and `rng` supplies any random corruption.
        """
        return frame


class LostFrames(FrameFault):
    """Frames are lost between the scanner and the processor."""

    def apply_to(self, frame: Frame, previous: Frame, rng: np.random.Generator) -> None:
        return None


class LateFrames(FrameFault):
    """Frames reach the processor with an additional delay."""

    by_ms: float = Field(300, gt=0, le=60_000, description="Additional transport delay.")


class RepeatedFrames(FrameFault):
    """The scanner sends its previous image again, with a new timestamp."""

    def apply_to(self, frame: Frame, previous: Frame, rng: np.random.Generator) -> Frame:
        return replace(frame, image=previous.image)


class CorruptFrames(FrameFault):
    """Frames arrive with corrupted images."""

    how: Literal["noise", "spike", "blank", "nan"] = Field(
        "noise",
        description="Type of corruption. A spike is one corrupted k-space sample, which causes "
        "stripes.",
    )

    def apply_to(self, frame: Frame, previous: Frame, rng: np.random.Generator) -> Frame:
        image, amplitude = frame.image, 3 * np.abs(frame.image).mean()
        if self.how == "noise":
            return replace(frame, image=amplitude * rng.random(image.shape, np.float32))
        if self.how == "spike":
            phase = np.tensordot(rng.uniform(0.3, 1.5, 2), np.indices(image.shape), 1)
            return replace(frame, image=image + (amplitude * np.cos(phase)).astype(np.float32))
        return replace(
            frame, image=np.full(image.shape, 0 if self.how == "blank" else np.nan, "f4")
        )


class StalledProcessor(TransientFault):
    """The processor accepts no frames, while the control tick continues."""


class LinkFault(Fault):
    """A fault on the serial link to the therapy device or the stage."""

    link: Literal["device", "stage"] = Field(
        "device", description="Serial link that the fault affects."
    )


class LinkByteFault(TransientFault, LinkFault):
    """A fault that affects individual bytes on a serial link."""

    KIND: ClassVar[Literal["corrupt", "split", "missing"]]

    share: float = Field(0.01, gt=0, le=1, description="Probability that each byte is affected.")
    direction: Literal["to_device", "from_device", "both"] = Field(
        "both", description="Direction of the traffic that is affected."
    )

    def to_byte_fault(self, epoch_ns: int) -> ByteFault:
        """Return this fault on the link's clock, on which the run starts at `epoch_ns`."""
        interval_ns = epoch_ns + self.start_ns, epoch_ns + self.end_ns
        return ByteFault(self.KIND, *interval_ns, self.share, self.direction)


class CorruptBytes(LinkByteFault):
    """Bytes are corrupted on the serial link."""

    KIND = "corrupt"


class SplitBytes(LinkByteFault):
    """Messages arrive in fragments, 2 ms apart."""

    KIND = "split"


class MissingBytes(LinkByteFault):
    """Bytes are dropped. A `share` of 1 simulates a cut cable that raises no error."""

    KIND = "missing"


class DeviceReset(LinkFault):
    """An emulated device is power-cycled. Available in virtual time only."""


class Unplug(LinkFault):
    """The serial port is disconnected, which aborts the run."""


class StuckLeaf(Fault):
    """One leaf of a simulated MLC stops permanently. On an emulator, in virtual time only."""

    bank: Literal["low", "high"] = Field(
        "low", description="Bank of the leaf: the low or the high side of the aperture."
    )
    pair: int | None = Field(
        None, ge=0, description="Index of the leaf pair, from 0. The default is the middle pair."
    )
