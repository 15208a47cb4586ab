import struct
from contextlib import suppress

import numpy as np
import pytest
from fastcrc import crc64
from hypothesis import given, settings
from hypothesis import strategies as st

from hil_drivers.devices.openigtlink.messages import (
    IgtlMessage,
    IgtlStreamParser,
    ProtocolError,
    decode_image,
    encode_image,
    encode_message,
)

PIXELS = np.arange(16 * 20).reshape(16, 20) % 100
SAGITTAL = (0, -2, 0, 0, 0, -3, 5, 0, 0, 10, 20, 30)  # i, j, k and the centre
short_search = settings(deadline=None, max_examples=60)


def make_image_content(
    data=None, header_fields=(1, 1, 3, 2, 1), size=(20, 16, 1), placement=SAGITTAL, subvolume=None
):
    data = PIXELS.astype("u1").tobytes() if data is None else data
    return (
        struct.pack(
            ">HBBBB3H12f6H", *header_fields, *size, *placement, *(subvolume or (0, 0, 0, *size))
        )
        + data
    )


def test_message_crc_matches_standard_check_value():
    assert encode_message("ANY", "MR", 0, b"123456789")[50:58].hex() == "6c40df5f0b497347"


@pytest.mark.parametrize(("system", "sign"), [(1, -1), (2, 1)], ids=["RAS", "LPS"])
def test_encoded_position_is_image_centre(system, sign):
    geometry = decode_image(make_image_content(header_fields=(1, 1, 3, 2, system))).geometry
    # Pixel (0, 0) is 9.5 columns of 2 mm and 7.5 rows of 3 mm before the centre.
    assert geometry.origin_mm == pytest.approx([sign * 10, sign * 39, 52.5])
    assert geometry.to_patient(np.array([1, 2])) == pytest.approx([sign * 10, sign * 35, 49.5])


@pytest.mark.parametrize(("order", "order_code"), [(1, ">"), (2, "<")])
@pytest.mark.parametrize(
    ("scalar", "dtype", "offset"),
    [
        *[(2, "i1", -50), (4, "i2", -300), (6, "i4", -70_000), (10, "f4", 0.5), (11, "f8", -0.5)],
        *[(3, "u1", 150), (5, "u2", 40_000), (7, "u4", 3_000_000_000)],
    ],
)
def test_decode_image_supports_all_scalar_types_and_byte_orders(
    scalar, dtype, offset, order, order_code
):
    data = (PIXELS + offset).astype(order_code + dtype).tobytes()
    pixels = decode_image(make_image_content(data, (1, 1, scalar, order, 1))).pixels
    assert np.array_equal(pixels, (PIXELS + offset).astype("f4"))


@pytest.mark.parametrize("colour", [(100, 200, 50), (100, 200, 50, 255)])
def test_decode_image_converts_colour_to_grey(colour):
    pixels = decode_image(
        make_image_content(bytes(colour) * PIXELS.size, (1, len(colour), 3, 2, 1))
    ).pixels
    assert pixels == pytest.approx(np.full((16, 20), 29.9 + 117.4 + 5.7))


def test_image_survives_encoding_round_trip():
    image = decode_image(make_image_content())
    decoded = decode_image(encode_image(image.pixels * 1j, image.geometry))
    assert decoded.has_same_geometry(image)
    assert np.array_equal(decoded.pixels, PIXELS)
    assert not decode_image(make_image_content(placement=(*SAGITTAL[:-1], 30.1))).has_same_geometry(
        image
    )


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"header_fields": (1, 1, 9, 2, 1)}, "header"),
        ({"header_fields": (1, 1, 3, 2, 0)}, "header"),
        ({"header_fields": (1, 2, 3, 2, 1)}, "not grey"),
        ({"size": (20, 16, 16)}, "one slice"),
        ({"size": (2000, 16, 1)}, "one slice"),
        ({"subvolume": (0, 0, 0, 20, 8, 1)}, "only a part"),
        ({"data": b"short"}, "does not match"),
        ({"data": np.full(320, 1e300).tobytes(), "header_fields": (1, 1, 11, 2, 1)}, "not finite"),
        ({"placement": (0,) * 12}, "mm a side"),
        ({"placement": (0, -2, 1, *SAGITTAL[3:])}, "right angles"),
        ({"placement": (*SAGITTAL[:-1], np.nan)}, "position is not finite"),
    ],
)
def test_decode_image_rejects_invalid_content(change, problem):
    with pytest.raises(ProtocolError, match=problem):
        decode_image(make_image_content(**change))


def test_parser_rejects_oversized_message_from_header():
    header = encode_message("IMAGE", "MR", 0, b"")
    with pytest.raises(ProtocolError, match="over 32 MiB"):
        list(IgtlStreamParser().parse_bytes(header[:42] + struct.pack(">QQ", 2**40, 0)))


@short_search
@given(
    st.lists(st.tuples(st.integers(0, 4 * 10**18), st.binary(max_size=99)), max_size=5),
    st.integers(1, 300),
)
def test_parser_decodes_arbitrarily_split_stream(sent, step):
    stream, parser = (
        b"".join(encode_message("ANY", "MR", *message) for message in sent),
        IgtlStreamParser(),
    )
    parsed = [
        m
        for offset in range(0, len(stream), step)
        for m in parser.parse_bytes(stream[offset : offset + step])
    ]
    assert [(message.timestamp_ns, message.extract_content()) for message in parsed] == sent
    assert not parser.pending


@short_search
@given(st.integers(42, 58 + 72 + 319), st.integers(1, 255))
def test_corrupted_message_never_gives_image(offset, xor_mask):
    stream, images = bytearray(encode_message("IMAGE", "MR", 0, make_image_content())), []
    stream[offset] ^= xor_mask
    with suppress(ProtocolError):
        images += (
            decode_image(message.extract_content())
            for message in IgtlStreamParser().parse_bytes(bytes(stream))
        )
    assert not images


@short_search
@given(st.integers(0, 72), st.binary(max_size=16), st.sampled_from([1, 2]))
def test_random_header_with_valid_crc_is_rejected_or_gives_valid_image(offset, garbage, version):
    body = make_image_content()[:offset] + garbage + make_image_content()[offset + len(garbage) :]
    with suppress(ProtocolError):
        image = decode_image(
            IgtlMessage("IMAGE", "MR", 0, body, crc64.ecma_182(body), version).extract_content()
        )
        assert image.pixels.size == PIXELS.size
        assert np.isfinite(image.geometry.to_patient(np.ones(2))).all()
