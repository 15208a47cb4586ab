"""A script with no main guard that keeps a HIFU's beam on until it is killed.

Its argument is the HIFU's port. With an empty one it starts an emulator, and with `--once` it
only starts and stops an emulator.
"""

import sys
import time
from functools import partial

import numpy as np

from hil_drivers.devices.hifu import HifuCommand
from hil_drivers.devices.serial_protocol.drivers import SerialHifuDriver
from hil_drivers.links.serial_port import SerialLink
from hil_simulators.devices.transducer import Transducer
from hil_simulators.emulators.devices import HifuEmulator
from hil_simulators.emulators.process import EmulatorProcess

port, make_emulator = sys.argv[1], partial(HifuEmulator, Transducer.Options())
if port == "--once":
    with EmulatorProcess(make_emulator, 115200):
        print("once")
    sys.exit()
if not port:
    process = EmulatorProcess(make_emulator, 115200, on_event=partial(print, flush=True))
    port = process.__enter__().port
driver = SerialHifuDriver(SerialLink(port, 115200), 10_000_000, np.zeros(3))
while True:
    driver.send(time.monotonic_ns(), HifuCommand(np.zeros(3), True))
    time.sleep(0.01)
