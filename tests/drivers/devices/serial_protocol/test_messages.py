import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hil_drivers.core.clock import MS
from hil_drivers.devices.serial_protocol.messages import (
    COMMAND_HEADER,
    HOST_HEADER,
    MessageType,
    SerialFrameParser,
    compute_frame_size,
    encode_frame,
    pack_floats,
)
from hil_simulators.devices.stage import StepperStage
from hil_simulators.devices.transducer import Transducer
from hil_simulators.emulators.devices import HifuEmulator, StageEmulator
from hil_simulators.emulators.firmware import EmulatedBoard

long_runs = st.builds(lambda n, tail: b"\7" * n + tail, st.integers(245, 515), st.binary())
messages = st.binary(min_size=1) | long_runs
deterministic = settings(derandomize=True, database=None, deadline=None)


@deterministic
@given(st.lists(messages, max_size=4), st.lists(st.integers(0, 600)))
def test_parser_decodes_arbitrarily_split_stream(sent, split_indices):
    stream, parser = np.frombuffer(b"".join(map(encode_frame, sent)), np.uint8), SerialFrameParser()
    pieces = np.split(stream, sorted(split_indices))
    assert [message for piece in pieces for message in parser.parse_bytes(piece.tobytes())] == sent


@deterministic
@given(messages)
def test_frame_has_bounded_size_and_zeros_only_at_ends(message):
    assert len(message) + 5 <= len(encode_frame(message)) <= compute_frame_size(len(message))
    assert encode_frame(message).count(0) == 2


@deterministic
@given(messages, st.integers(0, 999), st.integers(0, 255), st.binary())
def test_parser_drops_only_corrupted_frame(message, index, xor_mask, noise):
    corrupted = bytearray(encode_frame(message))
    index = 1 + index % (len(corrupted) - 2)
    corrupted[index : index + 1] = [corrupted[index] ^ xor_mask] if xor_mask else []
    stream = noise + encode_frame(b"before") + corrupted + encode_frame(b"after")
    parser = SerialFrameParser()
    assert parser.parse_bytes(stream) == [b"before", b"after"]
    assert (parser.garbled_count > 0, parser.garbled_frame) == (True, b"")


@pytest.mark.parametrize(
    ("index", "emulator_class", "options", "events"),
    [
        (0, HifuEmulator, Transducer.Options(), [(20 * MS, "beam on"), (100 * MS, "beam off")]),
        (
            1,
            StageEmulator,
            StepperStage.Options(),
            [(20 * MS, "stage moving"), (131 * MS, "watchdog tripped")],
        ),
    ],
)
def test_emulator_matches_documented_example(pytestconfig, index, emulator_class, options, events):
    page = (pytestconfig.rootpath / "docs/protocol.md").read_text(encoding="utf-8")
    rows = re.findall(
        r"(\d+) ms +(host|device) +(00 (?s:.)+? 00)\n", page.split("```text")[1:][index]
    )
    lines = [(int(ms) * MS, sender, bytes.fromhex(data)) for ms, sender, data in rows]
    device, written = emulator_class(options, EmulatedBoard(0, 0)), []
    written += device.advance_to(0)
    for time_ns, sender, data in lines:
        if sender == "host":
            device.receive_bytes(time_ns, data)
    written += device.advance_to(lines[-1][0])
    assert written == [(time_ns, data) for time_ns, sender, data in lines if sender == "device"]
    device.advance_to(200 * MS)
    assert device.events[::2] == events


def test_hifu_emulator_turns_beam_off_on_non_finite_command():
    device = HifuEmulator(Transducer.Options())
    device.receive_bytes(0, encode_frame(HOST_HEADER.pack(MessageType.HELLO, 0)))
    for number, focus_mm in enumerate([0, np.nan], 1):
        headers = HOST_HEADER.pack(MessageType.COMMAND, number) + COMMAND_HEADER.pack(number, 1)
        device.receive_bytes(
            number * 30 * MS, encode_frame(headers + pack_floats(focus_mm, 0, 0, 9))
        )
    device.advance_to(100 * MS)
    assert [event.description for event in device.events] == ["beam on", "beam off"]
