"""Encoding and decoding of OpenIGTLink messages and images."""

import math
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from fastcrc import crc64

from hil_drivers.core.arrays import AnyArray, Float32Array, FloatArray
from hil_drivers.core.clock import SECOND
from hil_drivers.geometry.slices import SliceGeometry
from hil_drivers.io.cine.options import MAX_PIXEL_MM, MIN_PIXEL_MM
from hil_drivers.io.frames import MAX_SIDE_PX, MIN_SIDE_PX

MESSAGE_HEADER = struct.Struct(">H12s20sQQQ")  # version, type, device, timestamp, body size, CRC
EXTENDED_HEADER = struct.Struct(">HHII")  # sizes of itself, metadata index and metadata; id
MAX_BODY_BYTES = 2**25 + 2**16  # 1024 × 1024 pixels of four doubles, and metadata
RAS_LPS = np.array([-1.0, -1.0, 1.0])  # converts RAS to LPS, and LPS to RAS
ASCII_ENCODING = 3  # IANA character set number
_TYPE_PATTERN = re.compile(rb"[A-Za-z0-9_]+")

# Version, components, scalar type, byte order, coordinates; size along i, j and k; the step along
# each and the centre; the start and size of the part that is sent.
IMAGE_HEADER = struct.Struct(">HBBBB3H12f3H3H")
SCALAR_TYPES = {2: "i1", 3: "u1", 4: "i2", 5: "u2", 6: "i4", 7: "u4", 10: "f4", 11: "f8"}
BYTE_ORDERS = {1: ">", 2: "<"}
TO_LPS = {1: RAS_LPS, 2: np.ones(3)}
GREY_WEIGHTS = {1: [1.0], 3: [0.299, 0.587, 0.114], 4: [0.299, 0.587, 0.114, 0.0]}  # ITU-R BT.601
GEOMETRY_TOLERANCE_MM = 0.01


class ProtocolError(Exception):
    """Received data is unusable.

    The message gives the reason, but no per-frame values, so that equal errors can be counted.
    """


class IgtlMessage(NamedTuple):
    """A received OpenIGTLink message, whose CRC has not been checked yet."""

    type: str
    device: str
    timestamp_ns: int  # since 1970, on the sender's clock
    body: bytes
    crc: int
    version: int

    def extract_content(self) -> bytes:
        """Verify the CRC, and return the body without version 2's extended header and metadata."""
        if crc64.ecma_182(self.body) != self.crc:
            raise ProtocolError("its CRC is wrong")
        if self.version == 1:
            return self.body
        start, index, metadata, _ = EXTENDED_HEADER.unpack_from(
            self.body.ljust(EXTENDED_HEADER.size, b"\0")
        )
        if not EXTENDED_HEADER.size <= start <= (end := len(self.body) - index - metadata):
            raise ProtocolError("its extended header does not fit it")
        return self.body[start:end]


class IgtlStreamParser:
    """An incremental parser of one connection's byte stream.

    The protocol has no start marker, so the stream cannot be resynchronised after an invalid
    header.
    """

    def __init__(self) -> None:
        self.pending = bytearray()

    def parse_bytes(self, data: bytes) -> Iterator[IgtlMessage]:
        """Consume `data` and yield the messages that it completes, or raise `ProtocolError`."""
        self.pending += data
        while len(self.pending) >= MESSAGE_HEADER.size:
            version, message_type, device, timestamp, size, crc = MESSAGE_HEADER.unpack_from(
                self.pending
            )
            if version not in (1, 2) or not _TYPE_PATTERN.fullmatch(_strip_padding(message_type)):
                raise ProtocolError("it is not OpenIGTLink with header version 1 or 2")
            if size > MAX_BODY_BYTES:
                raise ProtocolError(f"it is over {MAX_BODY_BYTES >> 20} MiB")
            if len(self.pending) < (end := MESSAGE_HEADER.size + size):
                return
            body = bytes(self.pending[MESSAGE_HEADER.size : end])
            del self.pending[:end]
            names = (
                _strip_padding(name).decode(errors="replace") for name in (message_type, device)
            )
            yield IgtlMessage(
                next(names), next(names), timestamp * SECOND >> 32, body, crc, version
            )


def encode_message(message_type: str, device: str, timestamp_ns: int, content: bytes) -> bytes:
    """Encode a message of `message_type` from `device`, with `content` as its body.

    It uses header version 1, which every reader supports. `timestamp_ns` counts from 1970, and is
    sent in units of 2⁻³² s.
    """
    timestamp = -(-timestamp_ns * 2**32 // SECOND)
    header = MESSAGE_HEADER.pack(
        1, message_type.encode(), device.encode(), timestamp, len(content), crc64.ecma_182(content)
    )
    return header + content


def encode_translation(device: str, timestamp_ns: int, position_mm: FloatArray) -> bytes:
    """Encode a TRANSFORM from `device` that translates to `position_mm` at `timestamp_ns`.

    The position is given in LPS and sent in RAS, as the protocol requires.
    """
    columns = np.vstack([np.eye(3), position_mm * RAS_LPS])
    return encode_message("TRANSFORM", device, timestamp_ns, columns.astype(">f4").tobytes())


def encode_string(device: str, timestamp_ns: int, text: str) -> bytes:
    """Encode a STRING message from `device` with the ASCII `text`, at `timestamp_ns`."""
    encoded = text.encode("ascii")
    return encode_message(
        "STRING", device, timestamp_ns, struct.pack(">HH", ASCII_ENCODING, len(encoded)) + encoded
    )


def _strip_padding(field: bytes) -> bytes:
    return field.partition(b"\0")[0].strip()


class SliceImage(NamedTuple):
    """The grey-level pixels of one slice, and its geometry."""

    pixels: Float32Array  # (row, col)
    geometry: SliceGeometry

    def has_same_geometry(self, other: SliceImage) -> bool:
        """Return whether `other` has the same size, position and orientation as this image."""
        same_size = self.pixels.shape == other.pixels.shape
        return same_size and bool(
            abs(self._compute_corners_mm() - other._compute_corners_mm()).max()
            < GEOMETRY_TOLERANCE_MM
        )

    def _compute_corners_mm(self) -> FloatArray:
        return self.geometry.to_patient(np.array([[0, 0], [0, 1], [1, 0]]) * self.pixels.shape)


def decode_image(content: bytes) -> SliceImage:
    """Decode the `content` of an IMAGE message, or raise `ProtocolError`.

    The slice may lie along any two of the axes i, j and k; the faster-varying one becomes the
    columns.
    """
    fields = IMAGE_HEADER.unpack_from(content[: IMAGE_HEADER.size].ljust(IMAGE_HEADER.size, b"\0"))
    version, component_count, scalar_type, byte_order, coordinate_system = fields[:5]
    if (
        version != 1
        or scalar_type not in SCALAR_TYPES
        or byte_order not in BYTE_ORDERS
        or coordinate_system not in TO_LPS
    ):
        raise ProtocolError("its image header is not valid")
    size = fields[5:8]
    if fields[20:] != (0, 0, 0, *size):
        raise ProtocolError("it is only a part of an image")
    slice_axes = [axis for axis in (2, 1, 0) if size[axis] != 1]
    if len(slice_axes) != 2 or not all(
        MIN_SIDE_PX <= size[axis] <= MAX_SIDE_PX for axis in slice_axes
    ):
        raise ProtocolError(f"it is not one slice of {MIN_SIDE_PX} to {MAX_SIDE_PX} pixels a side")
    shape = size[slice_axes[0]], size[slice_axes[1]]
    dtype = np.dtype(BYTE_ORDERS[byte_order] + SCALAR_TYPES[scalar_type])
    placement_mm = np.reshape(fields[8:20], (4, 3)) * TO_LPS[coordinate_system]
    return SliceImage(
        _decode_grey_pixels(content[IMAGE_HEADER.size :], dtype, shape, component_count),
        _decode_geometry(placement_mm[slice_axes], placement_mm[3], shape),
    )


def encode_image(pixels: AnyArray, geometry: SliceGeometry) -> bytes:
    """Encode `pixels` and `geometry` as IMAGE content: little-endian float32, in RAS.

    Of a complex image only the magnitude is sent.
    """
    rows, cols = pixels.shape
    centre_mm = geometry.to_patient((np.array([rows, cols]) - 1) / 2)
    slice_step_mm = geometry.normal * (geometry.thickness_mm or 1)
    placement_mm = np.vstack([geometry.steps_mm[::-1], slice_step_mm, centre_mm]) * RAS_LPS
    size = cols, rows, 1
    header = IMAGE_HEADER.pack(1, 1, 10, 2, 1, *size, *placement_mm.flat, 0, 0, 0, *size)
    return header + (abs(pixels) if np.iscomplexobj(pixels) else pixels).astype("<f4").tobytes()


def _decode_grey_pixels(
    data: bytes, dtype: np.dtype[np.generic], shape: tuple[int, int], component_count: int
) -> Float32Array:
    if component_count not in GREY_WEIGHTS:
        raise ProtocolError("its pixels are not grey, RGB or RGBA")
    if len(data) != math.prod(shape) * component_count * dtype.itemsize:
        raise ProtocolError("its pixel data does not match the size in its header")
    with np.errstate(all="ignore"):
        values = np.frombuffer(data, dtype).astype(np.float32).reshape(*shape, component_count)
        grey = (
            values[..., 0]
            if component_count == 1
            else values @ np.array(GREY_WEIGHTS[component_count], "f4")
        )
    if not np.isfinite(grey).all():
        raise ProtocolError("some of its pixels are not finite")
    return grey


def _decode_geometry(
    steps_mm: FloatArray, centre_mm: FloatArray, shape: tuple[int, int]
) -> SliceGeometry:
    row_mm, col_mm = np.linalg.norm(steps_mm, axis=1).tolist()
    if not all(MIN_PIXEL_MM <= side_mm <= MAX_PIXEL_MM for side_mm in (row_mm, col_mm)):
        raise ProtocolError(f"its pixels are not {MIN_PIXEL_MM} to {MAX_PIXEL_MM} mm a side")
    axes = steps_mm / np.array([[row_mm], [col_mm]])
    if abs(axes[0] @ axes[1]) > 1e-3 or not np.isfinite(centre_mm).all():
        raise ProtocolError("its axes are not at right angles, or its position is not finite")
    return SliceGeometry.from_centre(centre_mm, axes, shape, (row_mm, col_mm))
