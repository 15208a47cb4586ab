"""Tests of a live stream of interleaved planes."""

import time
from itertools import islice

import numpy as np
import pytest

from hil_drivers.core.clock import MS
from hil_drivers.core.errors import InputError
from hil_drivers.devices.openigtlink.connections import IgtlReceiver, TcpAddress
from hil_drivers.devices.openigtlink.messages import SliceImage, encode_image, encode_message
from hil_drivers.devices.openigtlink.planes import PlaneDetector
from hil_drivers.devices.openigtlink.scanner import LiveScanner
from hil_drivers.geometry.slices import SliceGeometry, get_direction_vectors


def make_image(directions, shape=(20, 24), shift_mm=0):
    geometry = SliceGeometry((2, 3), np.zeros(3), get_direction_vectors(directions))
    return SliceImage(np.ones(shape, np.float32), geometry.shift_by(shift_mm))


SAGITTAL, CORONAL = make_image("IP"), make_image("IL", (18, 30))


@pytest.mark.parametrize("names", [["MR", "MR"], ["Coronal", "Sagittal"]])
def test_planes_are_told_apart_by_geometry(close_at_teardown, connect_to_port, get_port, names):
    options = LiveScanner.Options(device=names, stamps="end", patience_s=30)
    receiver = close_at_teardown(IgtlReceiver(TcpAddress(port=0), options.device))
    connection, start_ns = connect_to_port(get_port(receiver)), time.time_ns() - 200 * MS
    for index, image in enumerate([CORONAL, SAGITTAL] * 5 + [make_image("PL")]):
        content = encode_image(*image)
        connection.sendall(
            encode_message("IMAGE", names[index % 2], start_ns + index * 10 * MS, content)
        )
    scanner = LiveScanner(options, receiver)
    assert [a.slice for a in islice(scanner.iter_acquisitions(), 10)] == [1, 0] * 5
    *frames, unknown = [scanner.receive_frame().frame for _ in range(11)]
    assert unknown is None
    assert [(frame.slice, frame.image.shape) for frame in frames] == [
        (1, (18, 30)),
        (0, (20, 24)),
    ] * 5
    assert frames[0].geometry.axes == pytest.approx(CORONAL.geometry.axes)


def detect_planes(images):
    detector, remaining = PlaneDetector(), iter(images)
    while not detector.is_complete:
        detector.add_image(next(remaining))
    return detector.list_planes()


def test_parallel_slices_are_ordered_along_their_normal():
    images = [make_image("IP", shift_mm=shift_mm) for shift_mm in (10, -10, 0, 20, 30)]
    planes = detect_planes(images * 2)
    assert [p.geometry.origin_mm @ p.geometry.normal for p in planes] == [-10, 0, 10, 20, 30]


@pytest.mark.parametrize(
    "images",
    [
        [CORONAL] + [SAGITTAL] * 8,
        [make_image("IP", shift_mm=shift_mm) for shift_mm in range(17)],
        [SAGITTAL, make_image("IP", (16, 16), 10)] * 4,
    ],
)
def test_stream_that_is_not_a_cycle_of_stationary_planes_is_rejected(images):
    with pytest.raises(InputError, match="size"):
        detect_planes(images)
