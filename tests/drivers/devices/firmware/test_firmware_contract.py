"""The stage contract suite, run against the Arduino sketch in lockstep and behind a pty."""

import inspect
import runpy
from functools import partial
from pathlib import Path

import pytest

from hil_drivers.devices.serial_protocol.drivers import SerialStageDriver
from hil_simulators.emulators.process import EmulatorProcess
from simulated_uno import BAUD, INSTANT_BAUD, SimulatedUno

CONTRACT = runpy.run_path(Path(__file__).parents[1] / "stage/test_stage_contract.py")
CONTRACT_TESTS = {
    name: function
    for name, function in CONTRACT.items()
    if name.startswith("test_") and list(inspect.signature(function).parameters) == ["harness"]
}


@pytest.fixture(scope="module")
def contract_build(build_wrapping_sketch):
    """The sketch with the suite's limits. Its watchdog allows for a busy machine."""
    options = CONTRACT["OPTIONS"]
    return build_wrapping_sketch(
        AXIS_COUNT=options.axes,
        STEPS_PER_MM=f"{{{1 / options.step_mm}, {1 / options.step_mm}}}",
        TRAVEL_MM=f"{{{options.travel_mm}, {options.travel_mm}}}",
        WATCHDOG_US=5_000_000,
    )


@pytest.fixture(scope="module")
def pty_port(contract_build):
    with EmulatorProcess(partial(SimulatedUno, contract_build), INSTANT_BAUD) as process:
        yield process.port


@pytest.fixture(params=["lockstep", "pty"])
def harness(request, contract_build, connect_uno, connect_to_serial_port):
    if request.param == "lockstep":
        _, harness = connect_uno(contract_build, SerialStageDriver, drift_ppm=500)
    else:
        port = request.getfixturevalue("pty_port")
        harness = connect_to_serial_port(port, SerialStageDriver, BAUD)
    harness.run_until(lambda state: not state.moving)
    return harness


@pytest.mark.parametrize("test_name", CONTRACT_TESTS)
def test_firmware_meets_stage_contract(harness, test_name):
    CONTRACT_TESTS[test_name](harness)
