"""Fuzz tests: the scenario and Grbl parsers accept or cleanly reject arbitrary input."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hil import InputError
from hil_drivers.core.clock import MS, SECOND
from hil_drivers.devices.stage.grbl.protocol import GrblProtocol
from hil_drivers.links.simulated import MemoryLink
from hil_scenarios.config.loader import load_scenario
from hil_scenarios.config.schema import Scenario
from hil_simulators.emulators.grbl.emulator import GrblEmulator

FUZZ_SETTINGS = settings(max_examples=120, derandomize=True, deadline=None, database=None)


def build_text_strategy(*tokens):
    """Return a strategy for strings that concatenate up to ten of `tokens`."""
    return st.lists(st.sampled_from(tokens), max_size=10).map("".join)


@FUZZ_SETTINGS
@given(
    st.sampled_from(list(Scenario.model_fields)),
    st.sampled_from(["", ".kind", ".file", ".delay_ms", ".a.b"]),
    build_text_strategy(
        "{", "}", "[", "]", ": ", ", ", "kind", "hold", "1", "-", "e9", "nan", "null", "&a ", "*a"
    ),
)
def test_override_resolves_idempotently_or_raises_input_error(key, key_suffix, text):
    with suppress(InputError):
        resolved = load_scenario("liver-hifu", {key + key_suffix: text}).to_dict()
        assert Scenario.model_validate(resolved).to_dict() == resolved


@FUZZ_SETTINGS
@given(
    build_text_strategy(
        "G1", "G93", "G0", "X", "Y", "F", "1", "-", ".", "9999", "$", "J=", "=", "(", ")", " ", "N"
    )
)
def test_grbl_emulator_replies_once_to_any_line(line):
    emulator = GrblEmulator(GrblEmulator.Options())
    emulator.advance_to(0)
    emulator.advance_to(3 * SECOND)
    emulator.receive_bytes(3 * SECOND, line.encode() + b"\n")
    replies = b"".join(data for _, data in emulator.advance_to(4 * SECOND)).split()
    assert sum(reply == b"ok" or reply.startswith(b"error:") for reply in replies) == 1


class FixedOutputDevice:
    """A device that sends `text` once and ignores its input."""

    def __init__(self, text):
        self.chunks = [(0, text.encode())]

    def receive_bytes(self, now_ns, data):
        pass

    def advance_to(self, now_ns):
        chunks, self.chunks = self.chunks, []
        return chunks


@FUZZ_SETTINGS
@given(
    build_text_strategy(
        "<", ">", "Idle", "|", "MPos:", "WCO:", "1.5", ",", "nan", "ok", "error:", "$100=", "\r\n"
    )
)
def test_grbl_status_is_parsed_after_arbitrary_noise(text):
    grbl = GrblProtocol(
        MemoryLink(FixedOutputDevice(text + "\r\n<Idle|MPos:1.000,2.000,3.000>\r\n"), 115200)
    )
    grbl.request_status(0)
    assert list(grbl.read_status_reports(500 * MS)[-1][2]) == pytest.approx([1, 2, 3])
