"""Measure the Arduino sketch on simavr, with its step pulses and its gate pin as ground truth.

python benchmarks/firmware.py [--realtime] TRACE...

Each TRACE has three columns in LSA order. Without --realtime the chip runs in lockstep with
virtual time. With it, the chip runs behind a pty, and the host is also killed with its beam on.
"""

import multiprocessing
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
from common import print_header, print_row

sys.path.append(str(Path(__file__).parents[1] / "firmware/simulator"))

import hil
from hil.errors import InputError
from hil_drivers.core.clock import MS
from hil_simulators.emulators.process import EmulatorProcess
from hil_simulators.patient.deformation import TARGET_MM
from simulated_uno import INSTANT_BAUD, SimulatedUno, UnoLink, build_firmware, serve_uno

STEPS_PER_MM = 200  # as in config.h
DRIFT_PPM = 5000  # that of a low-grade ceramic resonator
KILL_COUNT = 10


def serve_stage(build, connection):
    """Serve `build`, send its port, and answer the times from `connection` with step counts."""
    uno = SimulatedUno(build, DRIFT_PPM)
    serve_uno(uno, connection.send, should_stop=connection.poll)
    connection.send(uno.count_steps(connection.recv()))


@contextmanager
def connect_on_pty(build):
    """Yield the port of `build`, and a function from a `DeviceClock` and its times to steps."""
    context = multiprocessing.get_context("spawn")
    connection, child_connection = context.Pipe()
    process = context.Process(target=serve_stage, args=(build, child_connection), daemon=True)
    process.start()

    def count_steps(clock, times_ns):
        origin_ns = max(time.monotonic_ns() - clock.read_wall_ns() for _ in range(100))
        connection.send(times_ns + origin_ns)
        return connection.recv()

    try:
        yield connection.recv(), count_steps
    finally:
        process.kill()


@contextmanager
def connect_in_lockstep(build):
    """Make `build` a run's emulator. Yield as `connect_on_pty` does, but with no port."""
    uno = SimulatedUno(build, DRIFT_PPM)
    with patch("hil_scenarios.devices.connector.MemoryLink", lambda *_: UnoLink(uno)):
        yield None, lambda clock, times_ns: uno.count_steps(times_ns)


def measure_run(trace_path, port, count_steps):
    """Run `bench-phantom` on `trace_path` with the stage on `port`, and return the row's cells."""
    breathing = {"kind": "trace", "file": trace_path, "axes": "LSA"}
    overrides = {"stage": {"kind": "hil", "port": port}, "breathing": breathing}
    with hil.ClosedLoop("bench-phantom", overrides) as loop:
        loop.run_until(np.inf)
    result, record, clock = loop.result, loop.recorded_run.record, loop.connector.clock
    true_mm = count_steps(clock, record.target_ns + clock.epoch_ns) / STEPS_PER_MM
    errors_mm = np.linalg.norm(record.target_mm - TARGET_MM - true_mm, axis=1)
    failed_checks = [
        check.name
        for check in result.checks
        if check.status == "fail" and (port or not check.name.startswith("compute"))
    ]
    return (
        f"{np.sqrt(np.nanmean(errors_mm**2)):.3f} / {np.nanmax(errors_mm):.3f}",
        *(
            f"{result.metrics.get(name, np.nan):.3f}"
            for name in ("stage_deviation_mm_rms", "error_mm_rms", "through_plane_mm_rms")
        ),
        "aborted" if result.verdict == "aborted" else ", ".join(failed_checks) or "none",
    )


def measure_kill_ms(gate, output_directory):
    """Kill `hil run` once the pin of `gate` is high, and return the time until the pin drops.

    It is negative if the interlock was holding the beam at that time.
    """
    device = f"device={{kind: serial-hifu, port: {gate.port}}}"
    script = "import sys, hil.cli; sys.exit(hil.cli.main())"
    arguments = "run", "liver-hifu", f"--set={device}", "--set=controller.kind=static"
    command = sys.executable, "-c", script, *arguments, f"--out={output_directory}"
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as host:
        while len(gate.events) % 2 == 0 and host.poll() is None:
            time.sleep(0.01)
        time.sleep(np.random.default_rng().uniform(0.2, 0.3))  # any phase of the 100 ms frames
        killed_ns = time.monotonic_ns()
        host.kill()
    time.sleep(1)
    off_ns, description = gate.events[-1]
    return (off_ns - killed_ns) / MS if description == "beam off" else np.inf


def main(*arguments):
    """Print a row for each trace in `arguments` and, with --realtime, the beam-off times."""
    is_realtime = "--realtime" in arguments
    connect_stage = connect_on_pty if is_realtime else connect_in_lockstep
    print_header(
        "Trace",
        "Reported position from the pulses, RMS / maximum",
        "Reported from commanded, RMS",
        "Residual error, RMS",
        "Through-plane part, RMS",
        "Failed checks",
    )
    with TemporaryDirectory() as directory:
        build = build_firmware(Path(directory))
        for trace_path in (argument for argument in arguments if argument != "--realtime"):
            try:
                with connect_stage(build) as stage:
                    print_row(Path(trace_path).name, *measure_run(trace_path, *stage))
            except InputError as error:
                print_row(Path(trace_path).name, f"refused: {error}")
        if is_realtime:
            build = build_firmware(Path(directory), {"Device": "class BeamGate"})
            with EmulatorProcess(partial(SimulatedUno, build, DRIFT_PPM), INSTANT_BAUD) as gate:
                times_ms = [measure_kill_ms(gate, f"{directory}/{n}") for n in range(KILL_COUNT)]
            print("\nFrom kill -9 until the gate pin drops, ms:", np.sort(times_ms).round(1))


if __name__ == "__main__":
    main(*sys.argv[1:])
