"""Test a motion stage by itself, on a serial port or on its emulator."""

from hil.tools.stage.bench import Bench, identify_stage, jog_stage
from hil.tools.stage.playback import Playback, play

__all__ = ["Bench", "Playback", "identify_stage", "jog_stage", "play"]
