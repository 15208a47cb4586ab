"""Zaber's ASCII protocol: packets, checksums, native units, and the host's side of an exchange."""

import re
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from hil_drivers.links.base import Link, LinkError
from hil_drivers.links.lines import LineChannel

SPEED_FACTOR = 1.6384  # native units for 1 microstep/s
ACCELERATION_FACTOR = SPEED_FACTOR / 10_000  # native units for 1 microstep/s²
MAX_PACKET_BYTES = 80
MESSAGE_ID_COUNT = 100
CHECKSUM_PATTERN = re.compile(r"(.*):([0-9A-Fa-f]{2})")
REPLY_PATTERN = re.compile(r"(\d\d) \d+ (?:(\d\d) )?(OK|RJ) (IDLE|BUSY) (--|[A-Z]{2}) ([ -9;-~]+)")

STALL_FLAGS = {"FS", "FP"}  # the encoder did not follow, so the controller stopped
FLAG_DESCRIPTIONS = {
    "FS": "its motor stalled",
    "FP": "its motor could not follow the path",
    "FB": "a point was outside its travel",
    "FE": "it did not find a limit sensor",
    "FH": "its emergency stop is pressed",
    "FV": "its supply voltage is out of range",
    "FD": "its motor driver is disabled",
    "FO": "its motor driver is disabled",
    "FQ": "its encoder failed",
    "FZ": "no stage is connected to that axis",
    "WR": "it has no reference position, as after a loss of power",
    "NC": "it was moved with its knob",
}


class ZaberError(LinkError):
    """A Zaber controller reported a fault or did not answer. The driver is stopping the stage."""


def append_checksum(body: str) -> str:
    """Return `body`, a packet without its first character, followed by its checksum."""
    return f"{body}:{-sum(body.encode('latin-1')) % 256:02X}"


def split_checksum(text: str) -> tuple[str | None, bool]:
    """Return `text` without its checksum, or None if that is wrong, and whether it has one."""
    if not (match := CHECKSUM_PATTERN.fullmatch(text)):
        return text, False
    return match[1] if append_checksum(match[1]).endswith(match[2].upper()) else None, True


def encode_request(address: int, axis: int, message_id: int, command: str) -> bytes:
    """Return the packets that send `command` to `axis` of the device at `address`.

    A command that exceeds one packet is continued in further ones with the same `message_id`.
    """
    header = f"{address} {axis} {message_id:02d}"
    bodies = [header]
    for word in command.split():
        if len(f"/{bodies[-1]} {word}\\:00\n") > MAX_PACKET_BYTES:
            bodies[-1] += "\\"
            bodies.append(f"{header} cont {len(bodies)}")
        bodies[-1] += f" {word}"
    return "".join(f"/{append_checksum(body)}\n" for body in bodies).encode()


def describe_flags(flags: set[str]) -> str:
    """Return the warning `flags`, each with its description."""
    unknown = "see the warning flags in its protocol manual"
    return "; ".join(f"{flag}: {FLAG_DESCRIPTIONS.get(flag, unknown)}" for flag in sorted(flags))


class ZaberReply(NamedTuple):
    """A controller's reply to one request."""

    time_ns: int  # the estimated time at which the controller handled the request
    is_accepted: bool
    is_busy: bool
    flag: str  # the most severe warning flag, or "--"
    data: str  # values, or the reason for a rejection


@dataclass
class ZaberRequest:
    """A request that was sent. `reply` is set when that arrives."""

    sent_ns: int
    arrival_ns: int
    reply: ZaberReply | None = None


class ZaberProtocol:
    """Exchanges messages with the controller at `address` on `link`, matched by message ID."""

    def __init__(self, link: Link, address: int) -> None:
        self.channel, self._address = LineChannel(link), address
        self.round_trips_ns: deque[int] = deque(maxlen=1000)
        self._pending: dict[int, ZaberRequest] = {}
        self._message_id = 0
        self._requires_checksum = False  # once a reply had one, its absence is a corruption

    def send_request(self, now_ns: int, command: str, axis: int = 0) -> ZaberRequest:
        """Send `command` at `now_ns` to `axis`, where 0 is the whole controller."""
        self._message_id = (self._message_id + 1) % MESSAGE_ID_COUNT
        packets = encode_request(self._address, axis, self._message_id, command)
        request = ZaberRequest(now_ns, self.channel.write_bytes(now_ns, packets))
        self._pending[self._message_id] = request
        return request

    def predict_arrival_ns(self, now_ns: int, command: str) -> int:
        """Return when `command` would reach the controller if it were sent at `now_ns`."""
        byte_count = len(encode_request(self._address, 0, 0, command))
        return self.channel.predict_arrival_ns(now_ns, byte_count)

    def read_replies(self, now_ns: int) -> None:
        """Attach the replies received by `now_ns` to their requests."""
        for line in self.channel.iter_lines(now_ns):
            body, has_checksum = split_checksum(line.text[1:])
            if body and line.text[0] in "!#":  # an alert or an information line
                continue
            match = REPLY_PATTERN.fullmatch(body or "") if line.text[0] == "@" else None
            if not match or (self._requires_checksum and not has_checksum):
                self.channel.record_garbled_line(line.text)
                continue
            address, message_id, outcome, status, flag, data = match.groups()
            if int(address) != self._address or message_id is None:
                continue
            self._requires_checksum = has_checksum
            if request := self._pending.pop(int(message_id), None):
                self.round_trips_ns.append(line.arrived_ns - request.sent_ns)
                time_ns = line.estimate_sample_ns(request.arrival_ns)
                request.reply = ZaberReply(time_ns, outcome == "OK", status == "BUSY", flag, data)
