"""The serial stage driver's handling of interrupted moves, and of silent or garbled input."""

import numpy as np
import pytest

from hil_drivers.core.clock import MS, SECOND
from hil_drivers.core.errors import InputError
from hil_drivers.devices.serial_protocol.drivers import SerialStageDriver
from hil_drivers.devices.stage.base import StagePath
from hil_drivers.links.base import LinkError
from hil_drivers.links.simulated import ByteFault
from hil_simulators.devices.stage import StepperStage
from hil_simulators.emulators.devices import StageEmulator
from hil_simulators.emulators.grbl.emulator import GrblEmulator


@pytest.fixture
def start_move(connect_in_memory):
    """Return a factory of a harness whose stage has started a move of 40 mm, with link `faults`."""

    def start_move(*faults):
        emulator = StageEmulator(StepperStage.Options())
        harness = connect_in_memory(emulator, SerialStageDriver, faults=faults)
        harness.run_until(lambda state: not state.moving)
        harness.driver.move_to(harness.now_ns, np.array([40]))
        return harness

    return start_move


@pytest.mark.parametrize("direction", ["to_device", "from_device", "both"])
def test_move_resumes_after_outage(start_move, direction):
    harness = start_move(ByteFault("missing", 0, 500 * MS, 1, direction))
    assert harness.run_until(lambda state: not state.moving).position_mm == pytest.approx([40])


def test_move_resumes_after_host_stall(start_move):
    harness = start_move()
    harness.run_for_ms(100)
    harness.now_ns += 6 * SECOND
    assert harness.run_until(lambda state: not state.moving).position_mm == pytest.approx([40])
    assert harness.driver.session.watchdog_trip_count == 1


@pytest.mark.parametrize(
    ("kind", "cause"), [("missing", "Check its power and cable"), ("corrupt", "input is garbled")]
)
def test_move_without_valid_reports_times_out(start_move, kind, cause):
    harness = start_move(ByteFault(kind, 0, probability=1, direction="from_device"))
    with pytest.raises(LinkError, match=f"timed out: .* no valid report for 5 s. .*{cause}"):
        harness.run_for_ms(6000)
    assert harness.now_ns == pytest.approx(5 * SECOND, abs=20 * MS)


def test_path_outlasts_long_outage(start_move):
    harness = start_move(ByteFault("missing", 0, 6 * SECOND, 1))
    harness.driver.play_path(harness.now_ns, StagePath(np.array([0.0, 7]), np.array([[0.0], [7]])))
    assert harness.run_until(lambda state: not state.moving).position_mm == pytest.approx([7])


def test_handshake_error_quotes_other_firmware(connect_in_memory):
    with pytest.raises(InputError, match=r"input is garbled, as in .*Grbl 1.1.*hil's protocol"):
        connect_in_memory(GrblEmulator(GrblEmulator.Options()), SerialStageDriver)


def test_handshake_error_does_not_call_silence_garbled(connect_in_memory):
    emulator, outage = (
        StageEmulator(StepperStage.Options()),
        ByteFault("missing", -SECOND, probability=1),
    )
    with pytest.raises(InputError, match="No handshake from the emulator within 6 s"):
        connect_in_memory(emulator, SerialStageDriver, faults=[outage])
