"""The reasons for a beam hold."""

from enum import IntEnum


class BeamHoldReason(IntEnum):
    """The reason why the beam is off. The values are stored in run directories: keep them."""

    NONE = 0
    LEARNING = 1
    GATED = 2
    STALE = 3
    INCOHERENT = 4
    SUDDEN_MOTION = 5
    OUT_OF_RANGE = 6
    LINK_LOST = 7
    NOT_FINITE = 8
    STOPPED = 9
    LEAVES = 10
    TOO_HOT = 11
    THERMOMETRY = 12

    @property
    def display_name(self) -> str:
        """The name in lower case with spaces, for display."""
        return self.name.lower().replace("_", " ")
