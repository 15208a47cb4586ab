"""The built-in kinds of motion stage. Each connects a driver to a model or a serial link."""

from functools import partial
from itertools import cycle

from pydantic import Field

from hil_drivers.core.clock import SECOND
from hil_drivers.core.options import NoOptions
from hil_drivers.devices.serial_protocol.drivers import SerialStageDriver
from hil_drivers.devices.stage.base import StageDriver
from hil_drivers.devices.stage.grbl.driver import HOMING_TIMEOUT_NS, GrblStage
from hil_drivers.devices.stage.streamed import MockStage
from hil_drivers.devices.stage.zaber import driver as zaber
from hil_scenarios.config.components import StageOptions
from hil_scenarios.devices.connector import DeviceConnector, EmulatorSpec, PortOptions
from hil_simulators.devices.stage import StepperStage
from hil_simulators.emulators.devices import StageEmulator
from hil_simulators.emulators.grbl.emulator import GrblEmulator
from hil_simulators.emulators.zaber.controller import ZaberController
from hil_simulators.emulators.zaber.emulator import ZaberEmulator


class NoStage:
    """No stage: the phantom follows its breathing waveform exactly."""

    Options = NoOptions


class GrblStageFactory:
    """A stepper stage that runs Grbl 1.1, grblHAL or FluidNC."""

    class Options(StageOptions, GrblStage.Options, PortOptions):
        emulator: GrblEmulator.Options = Field(default_factory=GrblEmulator.Options)

    EMULATOR = EmulatorSpec("grbl", GrblEmulator, GrblEmulator.Options)

    @staticmethod
    def connect_driver(options: Options, connector: DeviceConnector) -> StageDriver:
        """Connect to the stage that `options` describe, allowing time for it to home."""
        factories = partial(GrblEmulator, options.emulator), partial(GrblStage, options=options)
        return connector.connect_serial(
            "stage", options, *factories, HOMING_TIMEOUT_NS + 60 * SECOND
        )


class ZaberStageFactory:
    """A Zaber stage, whose encoder gives the ground truth. It was tested on no real device."""

    class Options(StageOptions, zaber.ZaberStage.Options, PortOptions):
        emulator: ZaberController.Options = Field(default_factory=ZaberController.Options)

    EMULATOR = EmulatorSpec("zaber", ZaberEmulator, ZaberController.Options)

    @staticmethod
    def connect_driver(options: Options, connector: DeviceConnector) -> StageDriver:
        """Connect to the stage that `options` describe, allowing time for it to home."""
        options = options if options.port else _share_microstep_sizes(options)
        factories = (
            partial(ZaberEmulator, options.emulator),
            partial(zaber.ZaberStage, options=options),
        )
        return connector.connect_serial("stage", options, *factories, zaber.HOMING_TIMEOUT_NS)


def _share_microstep_sizes(options: ZaberStageFactory.Options) -> ZaberStageFactory.Options:
    """Return `options` with one microstep size per axis: the driver's, or else the emulator's."""
    emulator = options.emulator
    by_axis = dict(zip("123456789", cycle(emulator.microstep_um)))
    driver_um = options.microstep_um or [by_axis[axis] for axis in options.axes]
    by_axis.update(zip(options.axes, cycle(driver_um)))
    emulator = emulator.model_copy(update={"microstep_um": [*by_axis.values()][: emulator.axes]})
    return options.model_copy(update={"microstep_um": driver_um, "emulator": emulator})


class SerialStageFactory:
    """A stage that uses hil's serial protocol."""

    class Options(StageOptions, PortOptions):
        emulator: StepperStage.Options = Field(default_factory=StepperStage.Options)

    EMULATOR = EmulatorSpec("stage", StageEmulator, StepperStage.Options)

    @staticmethod
    def connect_driver(options: Options, connector: DeviceConnector) -> StageDriver:
        """Connect to the stage that `options` describe."""
        create_emulator = partial(StageEmulator, options.emulator)
        return connector.connect_serial("stage", options, create_emulator, SerialStageDriver)


class MockStageFactory:
    """A simulated stage with no serial link."""

    class Options(StageOptions, StepperStage.Options):
        pass

    @staticmethod
    def connect_driver(options: Options, connector: DeviceConnector) -> StageDriver:
        """Return the driver of a simulated stage with `options`."""
        connector.provenance.origins["stage"] = "simulated"
        return MockStage(StepperStage(options))
