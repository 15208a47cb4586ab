"""Serve an emulated device or scanner on a port, for another process to drive."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from itertools import takewhile

from hil_drivers.core.clock import MS, SECOND
from hil_drivers.core.errors import InputError
from hil_drivers.core.options import suggest_choice, validate_options
from hil_drivers.devices.openigtlink.connections import (
    DEFAULT_PORT,
    RETRY_INTERVAL_S,
    IgtlSender,
    TcpAddress,
)
from hil_drivers.devices.openigtlink.messages import encode_image, encode_message
from hil_drivers.devices.openigtlink.planes import sort_planes
from hil_scenarios.config.components import DEVICES, STAGES
from hil_scenarios.config.layers import read_overrides
from hil_scenarios.config.loader import load_scenario
from hil_scenarios.config.schema import Scenario
from hil_scenarios.devices.connector import EmulatorSpec
from hil_scenarios.sources.base import ImageSource, build_source
from hil_simulators.emulators.server import EmulatorEvent, serve_emulator

DEVICE_NAME = "HilEmulator"
MAX_QUEUED_FRAMES = 100


def send_frames(
    scenario: Scenario,
    port: int,
    on_port: Callable[[str], object],
    on_event: Callable[[EmulatorEvent], object],
    until: Callable[[], bool],
) -> None:
    """Wait for a listener on the loopback `port`, and send it every frame of `scenario`.

    `on_port` receives the address and `on_event` the command that listens. It stops early when
    `until` returns true.
    """
    is_external = scenario.source_class.IS_LIVE or scenario.scanner.is_plugin
    if is_external or scenario.has_heating or scenario.stage.kind != "none":
        raise InputError(
            "The scanner emulator plays a phantom or a recording, with no heat or stage."
        )
    source = build_source(scenario)
    source.scanner.read_frame(next(source.scanner.iter_acquisitions()))  # compiles the kernels
    with closing(IgtlSender(TcpAddress(port=port, connect=True), MAX_QUEUED_FRAMES)) as sender:
        on_port(sender.endpoint.name)
        on_event(EmulatorEvent(0, f"waiting for: {_format_listener_command(source, port)}"))
        while not (sender.has_reader or until()):
            time.sleep(RETRY_INTERVAL_S / 10)
        for message in takewhile(lambda _: not until(), _iter_timed_messages(source)):
            sender.send_message(message)


def _iter_timed_messages(source: ImageSource) -> Iterator[bytes]:
    """Yield each frame when its acquisition ends, with its k-space centre as the timestamp."""
    start_ns, acquisitions = time.monotonic_ns(), source.scanner.iter_acquisitions()
    for acquisition in takewhile(lambda a: a.centre_ns <= source.end_ns, acquisitions):
        frame = source.scanner.read_frame(acquisition)
        timestamp_ns = start_ns + acquisition.centre_ns + time.time_ns() - time.monotonic_ns()
        body = encode_image(frame.image, frame.geometry)
        message = encode_message("IMAGE", DEVICE_NAME, timestamp_ns, body)
        time.sleep(max(start_ns + acquisition.end_ns - time.monotonic_ns(), 0) / SECOND)
        yield message


def _format_listener_command(source: ImageSource, port: int) -> str:
    settings = {
        "scanner.port": port,
        "scanner.stamps": "centre",
        "scanner.acquisition_ms": f"{source.scanner.acquisition_ns / MS:g}",
        "target.frame": source.delineation.frame_index,
        "target.point_px": "[{:.2f},{:.2f}]".format(*source.delineation.point_px),
    }
    if len(geometries := source.scanner.geometries) > 1:
        settings["target.slice"] = sort_planes(geometries).index(source.geometry)
    return " ".join(["hil run live-hifu", *(f'--set "{k}={v}"' for k, v in settings.items())])


def list_devices() -> list[str]:
    """Return the names of the devices that `emulate` can serve."""
    return [*_find_emulators(), "scanner"]


def _find_emulators() -> dict[str, tuple[EmulatorSpec, int]]:
    """Return the emulator and default baud rate of each kind that declares one, by its name."""
    return {
        cls.EMULATOR.name: (cls.EMULATOR, options.model_fields["baud"].default)
        for registry in (DEVICES, STAGES)
        for cls, options in map(registry.load_classes, registry.classes)
        if hasattr(cls, "EMULATOR")
    }


def emulate(
    device: str,
    set: Mapping[str, object] | None = None,
    *,
    on_port: Callable[[str], object],
    on_event: Callable[[EmulatorEvent], object] = lambda event: None,
    baud: int | None = None,
    tcp_port: int | None = None,
    until: Callable[[], bool] = lambda: False,
) -> None:
    """Emulate `device`, with the options in `set`, at `baud` until `until` returns true.

    It is served on a new pty, or on the loopback `tcp_port` if given (0 for any). `on_port` is
    given the port's name, and `on_event` each event. The device `scanner` connects to `tcp_port`
    instead, and its `set` names a `scenario` and overrides that scenario's keys.
    """
    if device not in (devices := list_devices()):
        raise InputError(f"There is no emulator of {device}; {suggest_choice(device, devices)}")
    if (baud is not None and baud < 300) or not 0 <= (tcp_port or 0) < 2**16:
        raise InputError(
            f"Give a `baud` from 300 and a `tcp_port` from 0 to 65535, got {baud} and {tcp_port}."
        )
    overrides = dict(set or {})
    if device != "scanner":
        spec, default_baud = _find_emulators()[device]
        options = validate_options(spec.options.model_validate, read_overrides(overrides).data)
        serve_emulator(spec.cls(options), baud or default_baud, on_port, on_event, tcp_port, until)
    elif baud:
        raise InputError(f"The scanner is not on a serial port; omit `baud` {baud}.")
    else:
        name = str(overrides.pop("scenario", "liver-hifu"))
        scenario = load_scenario(name, overrides, imports_plugins=False)
        send_frames(
            scenario, DEFAULT_PORT if tcp_port is None else tcp_port, on_port, on_event, until
        )
