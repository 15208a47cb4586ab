"""Tests of OpenIGTLink over TCP, against plain sockets, pyigtl and Debian's C++ example clients."""

import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from hil_drivers.core.errors import InputError
from hil_drivers.devices.openigtlink.connections import IgtlReceiver, IgtlSender, TcpAddress
from hil_drivers.devices.openigtlink.messages import (
    encode_image,
    encode_message,
    encode_string,
    encode_translation,
)
from hil_drivers.geometry.slices import SliceGeometry, get_direction_vectors

EXAMPLE_DIRECTORY = Path("/usr/share/doc/openigtlink-examples/examples")
HEADER_DIRECTORY = Path("/usr/include/openigtlink")
PIXELS = np.arange(16 * 20, dtype=np.int16).reshape(16, 20)
PLANE = SliceGeometry((3, 2), np.array([-10.0, -39, 52.5]), get_direction_vectors("IP"))
TO_RAS = np.array([[0, 0, 1, 10], [-2, 0, 0, 39], [0, -3, 0, 52.5], [0, 0, 0, 1]])  # from i, j, k
POSITION_MESSAGES = encode_translation("HilTarget", 0, np.array([1.5, -2.5, 3.5])) + encode_string(
    "HilBeam", 0, "stale"
)


def encode_test_image(value=0, device="MR"):
    return encode_message("IMAGE", device, 0, encode_image(PIXELS + value, PLANE))


def wait_for_reader(sender):
    deadline_s = time.monotonic() + 30
    while not sender.has_reader:
        assert time.monotonic() < deadline_s
        time.sleep(0.01)


@pytest.fixture
def sender(close_at_teardown):
    return close_at_teardown(IgtlSender(TcpAddress(port=0), backlog=1))


@pytest.fixture
def pyigtl():
    return pytest.importorskip("pyigtl")


@pytest.fixture
def start_cpp_example(tmp_path):
    """Return a context manager that compiles and runs one of the C++ example clients."""
    if not (EXAMPLE_DIRECTORY.is_dir() and HEADER_DIRECTORY.is_dir() and shutil.which("g++")):
        pytest.skip("needs g++, openigtlink-examples and libopenigtlink-dev")

    @contextmanager
    def start_cpp_example(source, *arguments):
        program, output = tmp_path / "client", {"stdout": subprocess.PIPE, "text": True}
        build_command = [
            "g++",
            "-w",
            "-I",
            HEADER_DIRECTORY,
            EXAMPLE_DIRECTORY / source,
            "-lOpenIGTLink",
            "-o",
            program,
        ]
        subprocess.run(build_command, check=True)
        command = [program, "127.0.0.1", *map(str, arguments)]
        with subprocess.Popen(command, stderr=subprocess.STDOUT, **output) as process:
            try:
                yield process
            finally:
                process.kill()

    return start_cpp_example


def test_receiver_keeps_every_image_of_a_burst_and_skips_other_messages(
    close_at_teardown, connect_to_port, get_port
):
    igtl_receiver = close_at_teardown(IgtlReceiver(TcpAddress(port=0), ["MR"]))
    other_messages = encode_test_image(device="Camera") + POSITION_MESSAGES
    connect_to_port(get_port(igtl_receiver)).sendall(
        b"".join(other_messages + encode_test_image(value) for value in range(200))
    )
    assert [igtl_receiver.wait_for_arrival(30).image.pixels[0, 0] for _ in range(200)] == list(
        range(200)
    )
    assert ("IMAGE", "Camera") in igtl_receiver.skipped


@pytest.mark.parametrize(
    ("corrupt_message", "problem"),
    [
        (lambda message: message[:-1] + b"?", "CRC"),
        (lambda message: message[:-1], "in the middle"),
        (lambda message: b"plain text " * 9, "not OpenIGTLink"),
    ],
)
def test_receiver_reports_invalid_bytes_and_accepts_reconnection(
    igtl_receiver, connect_to_port, get_port, corrupt_message, problem
):
    with connect_to_port(get_port(igtl_receiver)) as first:
        first.sendall(corrupt_message(encode_test_image()))
    assert problem in igtl_receiver.wait_for_arrival(30).problem
    connect_to_port(get_port(igtl_receiver)).sendall(encode_test_image(7))
    assert igtl_receiver.wait_for_arrival(30).image.pixels[0, 0] == 7


def test_receiver_connects_and_reconnects_to_a_server(close_at_teardown):
    server = close_at_teardown(socket.create_server(("127.0.0.1", 0)))
    server.settimeout(30)
    igtl_receiver = close_at_teardown(
        IgtlReceiver(TcpAddress(port=server.getsockname()[1], connect=True))
    )
    for value in (1, 2):
        close_at_teardown(connection := server.accept()[0]).sendall(encode_test_image(value))
        assert igtl_receiver.wait_for_arrival(30).image.pixels[0, 0] == value
        connection.close()


def test_port_in_use_is_named_in_error(igtl_receiver, get_port):
    with pytest.raises(InputError, match=f"Cannot use 127.0.0.1:{get_port(igtl_receiver)}"):
        IgtlReceiver(TcpAddress(port=get_port(igtl_receiver)))


def test_sender_drops_old_messages_while_reader_is_blocked(sender, connect_to_port, get_port):
    reader, received = connect_to_port(get_port(sender)), bytearray()
    wait_for_reader(sender)
    for value in range(200):  # 200 MiB, far more than the socket buffers hold
        sender.send_message(bytes([value]) * 2**20)
    while received[-1:] != bytes([199]):
        received += reader.recv(2**20)
    assert len(received) < 100 * 2**20


@pytest.mark.parametrize("version", [1, 2])
def test_receiver_decodes_pyigtl_image(pyigtl, igtl_receiver, connect_to_port, get_port, version):
    message = pyigtl.ImageMessage(PIXELS[None], TO_RAS, "ras", time.time() - 9, "MR")
    message.header_version, message.metadata = version, {"Sequence": "EPI"} if version > 1 else {}
    connect_to_port(get_port(igtl_receiver)).sendall(message.pack())
    arrival = igtl_receiver.wait_for_arrival(30)
    assert np.array_equal(arrival.image.pixels, PIXELS)
    assert arrival.image.geometry.origin_mm == pytest.approx(PLANE.origin_mm)
    assert arrival.image.geometry.steps_mm == pytest.approx(PLANE.steps_mm)
    assert 8.9e9 < arrival.time_ns - arrival.timestamp_ns < 60e9


def test_receiver_decodes_pyigtl_2d_array_along_j_and_k(
    pyigtl, igtl_receiver, connect_to_port, get_port
):
    connect_to_port(get_port(igtl_receiver)).sendall(pyigtl.ImageMessage(PIXELS).pack())
    image = igtl_receiver.wait_for_arrival(30).image
    assert np.array_equal(image.pixels, PIXELS)
    assert image.geometry.to_patient(np.array([4, 7])) == pytest.approx([0, 7, 4])


def test_pyigtl_decodes_positions_and_images(pyigtl, sender, get_port):
    client = pyigtl.OpenIGTLinkClient("127.0.0.1", get_port(sender))
    try:
        wait_for_reader(sender)
        sender.send_message(POSITION_MESSAGES + encode_test_image())
        target, beam, frame = (
            client.wait_for_message(name, 30) for name in ("HilTarget", "HilBeam", "MR")
        )
    finally:
        client.stop()
    assert target.matrix.tolist() == [[1, 0, 0, -1.5], [0, 1, 0, 2.5], [0, 0, 1, 3.5], [0, 0, 0, 1]]
    assert beam.string == "stale"
    assert np.array_equal(frame.image[0], PIXELS)
    assert frame.ijk_to_world_matrix == pytest.approx(TO_RAS)


def test_receiver_decodes_images_of_cpp_client(start_cpp_example, igtl_receiver, get_port):
    with start_cpp_example(
        "Imager/ImagerClient.cxx", get_port(igtl_receiver), 100, EXAMPLE_DIRECTORY / "Imager/img"
    ):
        images = [igtl_receiver.wait_for_arrival(30).image for _ in range(5)]
    for number, image in enumerate(images, 1):
        raw = np.fromfile(
            EXAMPLE_DIRECTORY / f"Imager/img/igtlTestImage{number}.raw", "u1", 256 * 256
        )
        assert np.array_equal(image.pixels.ravel(), raw)
    # The image is centred on the RAS origin; i points right and j points posterior.
    assert images[0].geometry.origin_mm == pytest.approx([127.5, -127.5, 0])


def test_cpp_client_decodes_positions(start_cpp_example, sender, get_port):
    with start_cpp_example("Receiver/ReceiveClient.cxx", get_port(sender)) as client:
        wait_for_reader(sender)
        sender.send_message(POSITION_MESSAGES)
        sender.close()
        printed = client.communicate(timeout=30)[0]  # it prints only messages with a valid CRC
    assert "1, 0, 0, -1.5\n0, 1, 0, 2.5\n0, 0, 1, 3.5" in printed
    assert "stale" in printed
