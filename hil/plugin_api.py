"""The classes that a plug-in subclasses, receives or returns."""

from pydantic import Field

from hil_controllers.aiming import Aim, Outlook
from hil_controllers.beam_hold import BeamHoldReason
from hil_controllers.estimation.interface import Estimate, Prescription
from hil_controllers.hifu.power import PowerOptions
from hil_controllers.hifu.servos import ServoContext
from hil_controllers.prediction.interface import Forecast
from hil_controllers.thermometry.readings import TemperatureReading
from hil_drivers.core.options import Options
from hil_drivers.devices.hifu import HifuCommand, HifuDriver, HifuReadback, SteeringRange
from hil_drivers.devices.mlc import MlcCommand, MlcDriver, MlcLimits, MlcReadback
from hil_drivers.devices.scanner import Acquisition, Frame, ScannerDriver
from hil_drivers.devices.stage.base import StageDriver, StagePath, StageReadback
from hil_drivers.geometry.beam import BeamsEyeView
from hil_drivers.geometry.slices import SliceGeometry, get_direction_vectors
from hil_drivers.geometry.volume import Volume
from hil_scenarios.config.components import StageOptions

__all__ = [
    "Acquisition",
    "Aim",
    "BeamHoldReason",
    "BeamsEyeView",
    "Estimate",
    "Field",
    "Forecast",
    "Frame",
    "HifuCommand",
    "HifuDriver",
    "HifuReadback",
    "MlcCommand",
    "MlcDriver",
    "MlcLimits",
    "MlcReadback",
    "Options",
    "Outlook",
    "PowerOptions",
    "Prescription",
    "ScannerDriver",
    "ServoContext",
    "SliceGeometry",
    "StageDriver",
    "StageOptions",
    "StagePath",
    "StageReadback",
    "SteeringRange",
    "TemperatureReading",
    "Volume",
    "get_direction_vectors",
]
