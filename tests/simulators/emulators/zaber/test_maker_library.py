"""Tests of the Zaber emulator, on a loopback socket, with Zaber's own library as the client.

The library works in native units and never identifies the device, so it needs no device database.
"""

from functools import partial

import pytest

from hil_drivers.devices.stage.zaber.protocol import encode_request
from hil_simulators.emulators.process import EmulatorProcess
from hil_simulators.emulators.zaber.controller import ZaberController
from hil_simulators.emulators.zaber.emulator import ZaberEmulator

zaber = pytest.importorskip("zaber_motion")
Connection = pytest.importorskip("zaber_motion.ascii").Connection

OPTIONS = {"microstep_um": 1, "microsteps_per_count": 1, "travel_mm": 2, "queue_points": 3}


@pytest.fixture(scope="module", autouse=True)
def disable_device_database(tmp_path_factory):
    """Replace the online database with a file that does not exist, so that any look-up fails."""
    missing_file = tmp_path_factory.mktemp("zaber") / "devices.sqlite"
    zaber.Library.set_device_db_source(zaber.DeviceDbSourceType.FILE, str(missing_file))
    zaber.Library.disable_device_db_store()


@pytest.fixture(scope="module")
def device(disable_device_database):
    """A controller with four axes that are not homed. Axis 1 is blocked."""
    options = ZaberController.Options(**OPTIONS, axes=4, homed=False, stall_at_s=0)
    with EmulatorProcess(partial(ZaberEmulator, options), 115_200, tcp_port=0) as process:
        port = int(process.port.rpartition(":")[2])
        with Connection.open_tcp("127.0.0.1", port) as connection:
            connection.default_request_timeout = 10_000  # for a busy machine
            yield connection.get_device(1)


def add_point(sequence, positions, velocities, duration_ms):
    measurements = ([*map(zaber.Measurement, values)] for values in (positions, velocities))
    sequence.point(*measurements, zaber.Measurement(duration_ms))


def home_axes(device, *numbers):
    for number in numbers:
        device.get_axis(number).home()


def test_library_homes_moves_and_reads_the_encoder(device):
    axis = device.get_axis(2)
    assert "WR" in device.get_axis(1).warnings.get_flags()
    axis.home()
    axis.move_absolute(1500)
    axis.move_relative(-266)
    assert (axis.settings.get("encoder.pos"), axis.warnings.get_flags()) == (1234, set())
    assert device.settings.get_from_all_axes("limit.max") == [2000] * 4
    with pytest.raises(zaber.BadDataException):
        axis.move_absolute(2001)


def test_library_streams_more_points_than_the_queue_holds(device):
    home_axes(device, 2, 3, 4)
    sequence = device.pvt.get_sequence(1)
    sequence.disable()
    sequence.setup_live(2, 3, 4)
    sequence.cork()
    add_point(sequence, [100, 200, 300], [0, 0, 0], 50)
    assert not sequence.is_busy()
    sequence.uncork()
    for step in range(2, 7):
        add_point(sequence, [100 * step, 200 * step, 300 * step], [0, 0, 0], 50)
    sequence.wait_until_idle()
    assert device.settings.get_from_all_axes("encoder.pos")[1:] == [600, 1200, 1800]


def test_library_reports_a_stall(device):
    with pytest.raises(zaber.MovementFailedException, match="FS"):
        device.get_axis(1).home()
    assert device.get_axis(1).settings.get("encoder.pos") == 1000


def test_library_reports_a_point_out_of_bounds_and_an_underrun(device):
    home_axes(device, 2)
    sequence = device.pvt.get_sequence(1)
    sequence.disable()
    sequence.setup_live(2)
    add_point(sequence, [100], [3000], 50)
    sequence.wait_until_idle()
    assert "ND" in device.get_axis(2).warnings.get_flags()
    device.generic_command("pvt 1 point abs p 2001 v 0 t 50")
    assert "FB" in device.get_axis(2).warnings.get_flags()


def test_library_and_driver_split_a_long_command_alike(device, tmp_path):
    command = "pvt 1 point abs p 1000000 1000000 1000000 v -1234567 -1234567 -1234567 t 50.5"
    zaber.Library.set_log_output(zaber.LogOutputMode.FILE, str(log := tmp_path / "log.txt"))
    device.generic_command(command, check_errors=False)
    zaber.Library.set_log_output(zaber.LogOutputMode.OFF)
    lines = [line.partition("TX Line: ")[2] for line in log.read_text().splitlines()]
    packets = [line for line in lines if line][-2:]
    assert (
        encode_request(1, 0, int(packets[0].split()[2]), command).decode().split("\n")[:-1]
        == packets
    )
