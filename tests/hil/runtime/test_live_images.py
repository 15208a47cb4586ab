"""Tests of wall-clock runs with OpenIGTLink image input and position output.

Acquisition times come from the messages' timestamps, so they do not depend on the host's speed.
"""

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import numpy as np
import pytest

import hil
from hil_drivers.devices.openigtlink.messages import IgtlStreamParser, encode_image, encode_message
from hil_drivers.geometry.slices import SliceGeometry, get_direction_vectors

PERIOD_S = 0.04
PLANE = SliceGeometry((2, 2), np.array([5.0, -40, 70]), get_direction_vectors("IP"))
SHORT_RUN = {"learning": {"duration_s": 2, "budget_ms": 200}, "duration_s": 2.5}
TARGET = {"target__point_px": [30, 20]}
LIVE = {"scanner__port": 0, "scanner__stamps": "end", **SHORT_RUN, **TARGET}


@pytest.fixture
def sheet(make_sheet):
    sheet = make_sheet(duration_s=13, rate_hz=10)
    sheet.times_s = np.arange(130) * PERIOD_S
    return sheet


@pytest.fixture
def register_port_callbacks():
    """Return a function that registers callbacks by stream name, `images` or `positions`.

    Each callback receives the port when a run logs that it is listening for that stream.
    """
    callbacks = {}

    class PortLogHandler(logging.Handler):
        def emit(self, record):
            text, _, port = record.getMessage().partition(", listening on 127.0.0.1:")
            if port and (callback := callbacks.get(text.split()[-1])):
                callback(int(port))

    logging.getLogger("hil").addHandler(handler := PortLogHandler())
    yield callbacks.update
    logging.getLogger("hil").removeHandler(handler)


@pytest.fixture
def thread_pool():
    with ThreadPoolExecutor() as pool:
        yield pool


@pytest.fixture
def stream_images(register_port_callbacks, thread_pool, connect_to_port):
    """Return a function that streams images once a run listens for them.

    `transform_message` may alter each message. If it returns None, the client reconnects instead.
    """

    def send_images(port, images, transform_message):
        connection, start_s = connect_to_port(port), time.time()
        for index, pixels in enumerate(images):
            acquisition_end_s = start_s + index * PERIOD_S
            message = encode_message(
                "IMAGE", "MR", round(acquisition_end_s * 1e9), encode_image(pixels, PLANE)
            )
            time.sleep(max(acquisition_end_s - time.time(), 0))
            if (message := transform_message(index, message)) is None:
                connection.close()
                connection = connect_to_port(port)
            else:
                connection.sendall(message)

    def stream_images(images, transform_message=lambda index, message: message):
        register_port_callbacks(
            images=lambda port: thread_pool.submit(send_images, port, images, transform_message)
        )

    return stream_images


@pytest.fixture
def get_output_messages(register_port_callbacks, thread_pool, connect_to_port):
    """Return a function that waits for a run's output to close, and returns its messages."""
    futures = []

    def read_messages(connection):
        return list(
            IgtlStreamParser().parse_bytes(b"".join(iter(lambda: connection.recv(2**16), b"")))
        )

    register_port_callbacks(
        positions=lambda port: futures.append(
            thread_pool.submit(read_messages, connect_to_port(port))
        )
    )
    return lambda: futures[0].result()


def parse_positions_mm(rows):
    tracked_rows = (row for row in rows if row["x_mm"])
    return {
        int(row["frame"]): np.array([float(row[f"{axis}_mm"]) for axis in "xyz"])
        for row in tracked_rows
    }


def test_live_and_recorded_images_give_the_same_motion(
    run_scenario, read_csv_rows, stream_images, sheet, tmp_path
):
    stream_images(list(sheet.render_images()[:110]))
    live = run_scenario("live-hifu", **LIVE, report=True)
    cine = {"file": sheet.save_cine(tmp_path / "cine.npz"), "orientation": "sagittal"}
    recorded = run_scenario("recorded-hifu", scanner=cine, **SHORT_RUN, **TARGET)
    rows = read_csv_rows(live.folder / "frames.csv")
    live_mm, recorded_mm = (
        parse_positions_mm(rows),
        parse_positions_mm(read_csv_rows(recorded.folder / "frames.csv")),
    )

    # Row 30 and column 20 are 60 mm inferior and 40 mm posterior to the origin. By frame 10
    # the sheet has moved by 2.5 rows (inferior) and -0.8 columns (anterior).
    assert live_mm[0] == pytest.approx([5, 0, 10], abs=0.1)
    assert live_mm[10] == pytest.approx([5, -1.6, 5], abs=0.1)
    assert max(live_mm) > 55
    for frame in live_mm:
        assert live_mm[frame] - PLANE.origin_mm == pytest.approx(recorded_mm[frame], abs=0.1)

    centres_ms = [int(row["acquired_ns"]) / 1e6 for row in rows]
    assert np.median(centres_ms - np.arange(len(rows)) * 40) == pytest.approx(20, abs=5)
    assert live.metrics["latency_ms_p50"] >= 20 + 5
    assert (live.origins["images"], live.origins["transport"]) == ("real", "real")
    assert [check.status for check in live.checks if check.name == "error"] == ["not-assessed"]


def test_invalid_frames_give_no_position_and_end_of_stream_holds_the_beam(
    run_scenario, read_csv_rows, stream_images, get_output_messages, sheet
):
    images = list(sheet.render_images()[:90])
    images[60] = images[60][:-8]
    stream_images(
        images,
        lambda index, message: {62: message[:-1] + bytes([message[-1] ^ 1]), 20: None}.get(
            index, message
        ),
    )
    output = {"kind": "igtl", "port": 0, "position": "estimate"}
    result = run_scenario("live-hifu", **LIVE, output=output)

    rows = read_csv_rows(result.folder / "frames.csv")
    assert len(rows) == 89
    assert [rows[row]["fate"] for row in (59, 61)] == ["lost", "lost"]  # frame 20 was not sent
    assert not {59, 61} & set(parse_positions_mm(rows))
    assert result.metrics["held_stale_s"] > 0.3

    states = [
        message.extract_content()[4:].decode()
        for message in get_output_messages()
        if message.device == "HilBeam"
    ]
    states = [state for state, _ in groupby(states)]
    assert (states[0], *states[-2:]) == ("learning", "stale", "stopped")
    assert "permitted" in states
    sent_mm = [
        np.frombuffer(message.extract_content(), ">f4")[9:]
        for message in get_output_messages()
        if message.device == "HilTarget"
    ]
    estimated_ras_mm = np.array(list(parse_positions_mm(rows).values())) * [-1, -1, 1]
    assert (
        max(abs(estimated_ras_mm - position_mm).max(axis=1).min() for position_mm in sent_mm)
        < 0.001
    )


def test_output_selects_wall_clock_and_sends_forecasts(
    run_scenario, get_output_messages, sheet, tmp_path
):
    cine = {"file": sheet.save_cine(tmp_path / "cine.npz"), "orientation": "sagittal"}
    output = {"kind": "igtl", "port": 0, "horizon_ms": 50}
    settings = SHORT_RUN | TARGET | {"duration_s": 1.5, "scanner": cine, "output": output}
    assert run_scenario("recorded-hifu", **settings).origins["clock"] == "real"
    pairs = [
        (message, next_message)
        for message, next_message in zip(
            get_output_messages(), get_output_messages()[1:], strict=False
        )
        if message.type == "TRANSFORM"
    ]
    assert {target.timestamp_ns - beam.timestamp_ns for target, beam in pairs} == {50_000_000}
    sent_mm = np.array([np.frombuffer(target.extract_content(), ">f4")[9:] for target, _ in pairs])
    assert np.median(sent_mm, axis=0) == pytest.approx([0, -40, -60], abs=6)


def test_scanner_emulator_sends_a_recording(igtl_receiver, get_port, thread_pool, sheet, tmp_path):
    settings = {"scenario": "recorded-hifu", "target.point_px": [30, 20], **SHORT_RUN}
    settings["scanner"] = {
        "file": sheet.save_cine(tmp_path / "cine.npz"),
        "orientation": "sagittal",
    }
    events, done = [], threading.Event()
    hooks = {"on_port": events.append, "on_event": events.append, "until": done.is_set}
    emulation = thread_pool.submit(
        hil.emulate, "scanner", settings, tcp_port=get_port(igtl_receiver), **hooks
    )
    arrivals = [igtl_receiver.wait_for_arrival(30) for _ in range(5)]
    done.set()
    emulation.result()
    assert np.array_equal([arrival.image.pixels for arrival in arrivals], sheet.render_images()[:5])
    assert min(arrival.time_ns - arrival.timestamp_ns for arrival in arrivals) > 19e6
    assert "target.point_px=[30.00,20.00]" in events[1].description


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"scanner__patience_s": 0.05}, r"0 of the first 8 images .* listening on 127\.0\.0\.1:"),
        ({"target__point_px": None}, "There is no target"),
        ({"duration_s": None}, "needs a recording"),
        ({"transport__delay_ms": 5}, "transport: has no effect"),
        ({"scanner__transport_ms": 5}, "measured by the stamps"),
        ({"faults": [{"kind": "lost-frames", "at_s": 1}]}, "needs a simulated transport"),
    ],
)
def test_invalid_live_settings_raise_input_error(run_scenario, overrides, message):
    with pytest.raises(hil.InputError, match=message):
        run_scenario("live-hifu", **LIVE | overrides)


@pytest.mark.parametrize(
    ("transform_images", "overrides", "message"),
    [
        (lambda images: [images[0], images[1][:-8], *images[2:]], {}, "differ in size or position"),
        (list, {"target__point_px": [30, 60]}, "outside the image"),
    ],
)
def test_invalid_initial_frames_raise_input_error(
    run_scenario, stream_images, sheet, transform_images, overrides, message
):
    stream_images(transform_images(sheet.render_images()[:8]))
    with pytest.raises(hil.InputError, match=message):
        run_scenario("live-hifu", **LIVE | overrides)


def test_device_that_is_ready_only_after_learning_is_rejected(
    run_scenario, stream_images, sheet, monkeypatch
):
    monkeypatch.setattr(
        "hil_scenarios.devices.connector.DeviceClock.read_run_ns", lambda _: 3 * 10**9
    )
    stream_images(sheet.render_images()[:8])
    with pytest.raises(hil.InputError, match=r"ready 3\.0 s after the first frame"):
        run_scenario("live-hifu", **LIVE)
