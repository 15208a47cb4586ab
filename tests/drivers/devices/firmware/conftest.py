"""Builds of the Arduino sketch, and drivers that run in lockstep with it on simavr."""

from functools import partial

import pytest

from simulated_uno import BAUD, INSTANT_BAUD, SimulatedUno, build_firmware, has_toolchain

# Makes micros() wrap 0.5 s after power-up. Each overflow of timer 0 is 1024 µs.
CLOCK_WRAP_SOURCE = """
extern "C" volatile unsigned long timer0_overflow_count;
static const bool IS_CLOCK_SET = (timer0_overflow_count = (1UL << 22) - 488);
"""
# Makes the main loop hang while pin 9 is high. The Arduino core calls this hook after each pass.
HANG_SOURCE = "void serialEventRun() { while (digitalRead(9)); }"


@pytest.fixture(scope="session")
def build_sketch(tmp_path_factory):
    """Return a function that compiles the sketch with extra source text and changed settings."""
    if not has_toolchain():
        pytest.skip("the Debian packages in firmware/packages.txt are not installed")
    directory = tmp_path_factory.mktemp("firmware")
    return lambda extra_source="", **settings: build_firmware(directory, settings, extra_source)


@pytest.fixture(scope="session")
def stage_build(build_sketch):
    """The sketch exactly as it is shipped: a stage with three axes."""
    return build_sketch()


@pytest.fixture(scope="session")
def gate_build(build_sketch):
    return build_sketch(CLOCK_WRAP_SOURCE + HANG_SOURCE, Device="class BeamGate")


@pytest.fixture(scope="session")
def build_wrapping_sketch(build_sketch):
    """Return a function that compiles the sketch with changed settings, and a clock that wraps."""
    return partial(build_sketch, CLOCK_WRAP_SOURCE)


@pytest.fixture
def connect_uno(connect_in_memory):
    """Return a factory of a simulated Uno and a harness on it, whose link can have `faults`."""

    def create_driver(make_driver, link, tick_ns):
        link.baud = BAUD  # the simulated UART, not the link, delays each byte
        return make_driver(link, tick_ns)

    def connect_uno(build, make_driver, drift_ppm=0, **faults):
        uno = SimulatedUno(build, drift_ppm)
        make_driver = partial(create_driver, make_driver)
        return uno, connect_in_memory(uno, make_driver, INSTANT_BAUD, **faults)

    return connect_uno
