"""The built-in kinds of therapy device. Each connects a driver to a model or a serial link."""

from functools import partial
from typing import Any, Self

from pydantic import Field, model_validator

from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.clock import ms_to_ns
from hil_drivers.core.errors import InputError
from hil_drivers.core.options import make_key_error
from hil_drivers.devices.hifu import HifuDriver, MockHifu
from hil_drivers.devices.mlc import MlcDriver, MockMlc
from hil_drivers.devices.serial_protocol.drivers import SerialHifuDriver, SerialMlcDriver
from hil_scenarios.devices.connector import (
    DeviceConnector,
    EmulatorSpec,
    PortOptions,
    RunClockAdapter,
)
from hil_simulators.delays import DeviceDelayOptions
from hil_simulators.devices.mlc import Collimator
from hil_simulators.devices.mlc_options import MlcMachineOptions
from hil_simulators.devices.transducer import Transducer
from hil_simulators.emulators.devices import HifuEmulator, MlcEmulator
from hil_simulators.faults import StuckLeaf


class MockHifuFactory:
    """A simulated transducer, centred on the target."""

    class Options(DeviceDelayOptions, Transducer.Options):
        pass

    DRIVER = HifuDriver

    @staticmethod
    def connect_driver(
        options: Any, connector: DeviceConnector, centre_mm: FloatArray, tick_ns: int
    ) -> MockHifu:
        """Return the driver of a transducer with `options` whose natural focus is `centre_mm`."""
        driver = MockHifu(Transducer(options.resolve_delay(), centre_mm))
        if options.delay:
            max_delay_ns = ms_to_ns(options.delay.compute_quantile_ms(1))
            driver.beam_off_delay_ns = max_delay_ns + driver.update_period_ns
        return driver


class MockMlcFactory:
    """A simulated linac with a multileaf collimator."""

    class Options(DeviceDelayOptions, MlcMachineOptions):
        def resolve_preset(self, boundaries_mm: FloatArray | None = None) -> Self:
            return super().resolve_preset(boundaries_mm).resolve_delay()

    DRIVER = MlcDriver

    @staticmethod
    def connect_driver(
        options: Any, connector: DeviceConnector, boundaries_mm: FloatArray | None, tick_ns: int
    ) -> MockMlc:
        """Return the driver of an MLC with `options`, and with a plan's leaf `boundaries_mm`."""
        model = Collimator(options, boundaries_mm)
        for start_ns, *leaf in _list_stuck_leaves(connector, model.limits.pairs):
            model.jam_leaf(start_ns, *leaf)
        return MockMlc(model)


class _SerialDeviceOptions(PortOptions):
    @model_validator(mode="before")
    @classmethod
    def _refuse_variable_delay(cls, values: Any) -> Any:
        if "delay" in values:
            raise make_key_error("delay", "needs a mock; a serial device has one fixed delay_ms")
        return values

    @model_validator(mode="after")
    def _refuse_emulator_keys(self) -> Self:
        for key, field in type(self).model_fields.items():
            is_emulator_key = key not in ("port", "baud", "leaves_along")
            if self.port and is_emulator_key and getattr(self, key) != field.default:
                raise make_key_error(key, f"describes the emulator; {self.port} reports its own")
        return self


class SerialHifuFactory:
    """A HIFU that uses hil's serial protocol. The keys of `mock-hifu` describe its emulator."""

    class Options(Transducer.Options, _SerialDeviceOptions):
        pass

    DRIVER, EMULATOR = HifuDriver, EmulatorSpec("hifu", HifuEmulator, Transducer.Options)

    @staticmethod
    def connect_driver(
        options: Any, connector: DeviceConnector, centre_mm: FloatArray, tick_ns: int
    ) -> RunClockAdapter:
        """Connect to a HIFU that is centred on `centre_mm` and commanded every `tick_ns`."""
        create_driver = partial(SerialHifuDriver, tick_ns=tick_ns, centre_mm=centre_mm)
        create_emulator = partial(HifuEmulator, options)
        driver = connector.connect_serial("device", options, create_emulator, create_driver)
        return RunClockAdapter(driver, connector.clock)


class SerialMlcFactory:
    """An MLC that uses hil's serial protocol. The keys of `mock-mlc` describe its emulator."""

    class Options(MlcMachineOptions, _SerialDeviceOptions):
        baud: int = Field(460_800, ge=300, le=12_000_000, description="The port's baud rate.")

    DRIVER, EMULATOR = MlcDriver, EmulatorSpec("mlc", MlcEmulator, MlcMachineOptions)

    @staticmethod
    def connect_driver(
        options: Any, connector: DeviceConnector, boundaries_mm: FloatArray | None, tick_ns: int
    ) -> RunClockAdapter:
        """Connect to an MLC that is commanded every `tick_ns`. An emulator has `boundaries_mm`."""
        clock, create_emulator = connector.clock, partial(MlcEmulator, options, boundaries_mm)
        create_driver = partial(SerialMlcDriver, tick_ns=tick_ns)
        driver = connector.connect_serial("device", options, create_emulator, create_driver)
        stuck_leaves = _list_stuck_leaves(connector, driver.limits.pairs)
        if stuck_leaves and clock.realtime:
            raise InputError("faults: on a serial MLC, stuck-leaf works in virtual time only.")

        def jam_leaves() -> None:
            for start_ns, *leaf in stuck_leaves:
                connector.emulators["device"].jam_leaf(clock.epoch_ns + start_ns, *leaf)

        clock.start_callbacks.append(jam_leaves)
        return RunClockAdapter(driver, clock)


def _list_stuck_leaves(connector: DeviceConnector, pair_count: int) -> list[tuple[int, int, int]]:
    """Return the start time, bank and pair of each `stuck-leaf` fault."""
    leaves = [
        (f.start_ns, int(f.bank == "high"), pair_count // 2 if f.pair is None else f.pair)
        for f in connector.faults
        if isinstance(f, StuckLeaf)
    ]
    if invalid := [pair for _, _, pair in leaves if pair >= pair_count]:
        raise InputError(f"faults: pair must be from 0 to {pair_count - 1}, got {invalid[0]}.")
    return leaves
