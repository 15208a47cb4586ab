"""Timestamped lines of ASCII text on a link, for devices that answer requests."""

from collections.abc import Iterator
from typing import NamedTuple

from hil_drivers.core.clock import MS
from hil_drivers.links.base import Link, compute_transmission_ns

MAX_LINE_BYTES = 256
MAX_RESPONSE_TIME_NS = 2 * MS  # any further delay of a reply is attributed to the return path


class TimedLine(NamedTuple):
    """A received line, without its line ending. Each byte is one character of `text`."""

    start_ns: int  # the latest time at which the device can have begun to send it
    arrived_ns: int
    text: str

    def estimate_sample_ns(self, request_arrival_ns: int) -> int:
        """Return when the device sampled this reply to a request from `request_arrival_ns`."""
        response_time_ns = min((self.start_ns - request_arrival_ns) // 2, MAX_RESPONSE_TIME_NS)
        return min(request_arrival_ns + response_time_ns, self.start_ns)


class LineChannel:
    """Splits the input of `link` into lines, and counts those that its user finds garbled."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.garbled_count = 0
        self._partial_line, self._garbled_text = b"", ""
        self._wire_idle_ns = -(2**63)

    def predict_arrival_ns(self, now_ns: int, byte_count: int) -> int:
        """Return when the last of `byte_count` bytes written at `now_ns` would reach the device."""
        return max(now_ns, self._wire_idle_ns) + compute_transmission_ns(byte_count, self.link.baud)

    def write_bytes(self, now_ns: int, data: bytes) -> int:
        """Write `data` at `now_ns`, and return the time at which it reaches the device."""
        self._wire_idle_ns = self.predict_arrival_ns(now_ns, len(data))
        self.link.write(now_ns, data)
        return self._wire_idle_ns

    def iter_lines(self, now_ns: int) -> Iterator[TimedLine]:
        """Yield the non-empty lines that were completed since the last call, up to `now_ns`."""
        for arrived_ns, data in self.link.read(now_ns):
            rest = self._partial_line + data
            while b"\n" in rest:
                start_ns = arrived_ns - compute_transmission_ns(len(rest), self.link.baud)
                line, _, rest = rest.partition(b"\n")
                if text := line.strip().decode("latin-1"):
                    yield TimedLine(start_ns, arrived_ns, text)
            if len(rest) > MAX_LINE_BYTES:
                self.record_garbled_line(rest.decode("latin-1"))
                rest = b""
            self._partial_line = rest

    def record_garbled_line(self, text: str) -> None:
        """Count the line `text`, which the device cannot have sent as it is."""
        self.garbled_count, self._garbled_text = self.garbled_count + 1, text

    def describe_garbled_lines(self) -> str:
        """Return sentences on the garbled lines to append to an error message, or "" if none."""
        if not self.garbled_count:
            return ""
        return (
            f" {self.garbled_count} line(s) from it arrived garbled, the last as "
            f"{self._garbled_text[:40]!a}. Check the cable, and that it runs at "
            f"{self.link.baud} baud."
        )
