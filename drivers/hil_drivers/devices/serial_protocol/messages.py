"""Message types, headers and number encodings, and their framing with a CRC and COBS."""

from binascii import crc_hqx
from enum import IntEnum
from struct import Struct
from typing import NamedTuple

import numpy as np

from hil_drivers.core.arrays import FloatArray

PROTOCOL_VERSION = 1

FLAG_ACTIVE = 1  # in both directions: the beam is on, or the stage moves
FLAG_SEQUENCE_VALID = 2  # from the device: `sequence` is valid
FLAG_DEADLINE = 4  # from the device: it supports deadlines. To it: the command ends with one

HOST_HEADER = Struct("<BH")  # type, number
COMMAND_HEADER = Struct("<HB")  # sequence, flags
DEADLINE = Struct("<I")  # in µs on the device's clock
DEVICE_HEADER = Struct("<BBHIIBBH")
TIMING = Struct("<BBIIIII")

MAX_COBS_RUN = 254
MAX_FRAME_BYTES = 1 << 16


class DeviceKind(IntEnum):
    """The kind of device, as coded in WELCOME."""

    HIFU = 1
    MLC = 2
    STAGE = 3


class MessageType(IntEnum):
    """The first byte of a message. Types from 0x80 up are sent by the device."""

    HELLO = 0x01
    HALT = 0x02
    COMMAND = 0x03
    BOOTED = 0x80
    WELCOME = 0x81
    STATE = 0x82
    DOSE = 0x83


class DeviceHeader(NamedTuple):
    """The header of every message from a device."""

    type: int
    number: int
    heard: int  # the number of the last host message received
    heard_us: int  # when that message's last byte arrived
    time_us: int  # when the content was sampled
    trips: int  # number of watchdog trips
    flags: int
    sequence: int  # of the command in effect


class DeviceTiming(NamedTuple):
    """The first part of a WELCOME body. The limits for the kind of device follow it."""

    version: int
    kind: int
    watchdog_us: int
    report_us: int  # the longest time between two STATE messages
    delay_us: int
    period_ns: int
    update_us: int  # the time of a recent update


def unwrap_counter(wrapped: int, reference: int, bits: int) -> int:
    """Return the integer nearest to `reference` whose low `bits` bits equal `wrapped`."""
    half = 1 << bits - 1
    return reference + (wrapped - reference + half) % (2 * half) - half


def pack_floats(*values: float | FloatArray) -> bytes:
    """Encode `values`, scalars or 1D arrays, as consecutive little-endian float32."""
    return np.hstack(values).astype("<f4").tobytes()


def unpack_decimals(data: bytes) -> FloatArray:
    """Decode the float32 values in `data` to their shortest decimals: 7.1, not 7.0999999."""
    return np.frombuffer(data, "<f4").astype(str).astype(float)


def encode_frame(message: bytes) -> bytes:
    """Return `message` with its CRC-16 appended, COBS-encoded, between two zero bytes."""
    encoded = bytearray(1)
    for run in (message + crc_hqx(message, 0xFFFF).to_bytes(2, "big")).split(b"\0"):
        while len(run) >= MAX_COBS_RUN:
            encoded += b"\xff" + run[:MAX_COBS_RUN]
            run = run[MAX_COBS_RUN:]
        encoded.append(len(run) + 1)
        encoded += run
    return bytes(encoded) + b"\0"


def compute_frame_size(message_size: int) -> int:
    """Return the largest frame size in bytes for `message_size`. It is exact under 252 bytes."""
    return message_size + 5 + (message_size + 2) // MAX_COBS_RUN


class SerialFrameParser:
    """An incremental frame decoder. Corruption loses only the frames that it touches.

    `garbled_count` counts the frames that failed to decode. `garbled_frame` is the newest of them,
    or empty if a valid one has followed it. `partial_frame` holds the bytes after the last zero.
    """

    def __init__(self) -> None:
        self.garbled_count = 0
        self.garbled_frame = self.partial_frame = b""

    def parse_bytes(self, data: bytes) -> list[bytes]:
        """Consume `data`, split at any point, and return the valid messages that it completes."""
        *frames, rest = (self.partial_frame + data).split(b"\0")
        self.partial_frame, messages = rest[-MAX_FRAME_BYTES:], []
        for encoded in filter(None, frames):
            if message := _decode_frame(encoded):
                messages.append(message)
                self.garbled_frame = b""
            else:
                self.garbled_count, self.garbled_frame = self.garbled_count + 1, encoded
        return messages


def _decode_frame(encoded: bytes) -> bytes:
    """Return the message in the frame `encoded`, or empty bytes if the frame is corrupt."""
    runs, offset, size, separator = [], 0, len(encoded), b""
    while offset < size:
        code = encoded[offset]
        runs.append(separator + encoded[offset + 1 : offset + code])
        offset, separator = offset + code, b"\0" if code <= MAX_COBS_RUN else b""
    decoded = b"".join(runs)
    return decoded[:-2] if offset == size and crc_hqx(decoded, 0xFFFF) == 0 else b""
