"""Time the bundled phantom scenarios from the command line and from Python. Use an idle machine.

python benchmarks/speed.py [PLANS TRACE]    # a directory of RT Plans, and a trace file
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
from common import get_peak_memory_mb, print_header, run_scenario

from hil.cli.options import parse_assignments

ROUND_COUNT = 5  # the cases are interleaved, so that a change in host load affects them equally
SCENARIOS = (
    "liver-hifu",
    "liver-mlc",
    "mr-linac-mlc",
    "multislice-mlc",
    "liver-ablation",
    "liver-hyperthermia",
    "bench-phantom",
    "latency-test",
)
LARGE_MATRIX_CASE = "liver-hifu", "scanner={matrix: [512, 512], pixel_mm: 0.7}", "duration_s=20"
ROW_TEMPLATE = (
    "| {label} | {simulated_s:.0f} | {speed:.0f} ({min_speed:.0f}–{max_speed:.0f}) |"
    " {second_run_speed:.0f} | {loop_speed:.0f} | {compute_ms_p50:.2f}, {compute_ms_p99:.2f} |"
    " {learning_s:.2f} | {command_s:.1f} | {memory_mb:.0f} |"
)


def time_command(*arguments):
    """Run `hil *arguments`, and return its duration in s and its peak memory in MB."""
    start_s = perf_counter()
    process = subprocess.Popen(["hil", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    return perf_counter() - start_s, get_peak_memory_mb(usage)


def measure_command(scenario, *assignments):
    """Return the fields of a row from one `hil run` of `scenario` with KEY=VALUE `assignments`."""
    flags = [f"--set={assignment}" for assignment in assignments]
    with TemporaryDirectory() as run_directory:
        command_s, memory_mb = time_command("run", scenario, "--out", run_directory, *flags)
        metrics = json.loads(Path(run_directory, "summary.json").read_text())["metrics"]
    return {key: metrics[key] for key in ("simulated_s", "compute_ms_p50", "compute_ms_p99")} | {
        "speed": metrics["simulated_s"] / metrics["wall_s"],
        "loop_speed": metrics["simulated_s"] / metrics["loop_wall_s"],
        "learning_s": metrics["compute_learning_ms_max"] / 1000,
        "command_s": command_s,
        "memory_mb": memory_mb,
    }


def measure_second_run_speed(scenario, *assignments):
    """Return the real-time factor of a second run of `scenario` with `assignments` in this process.

    The first run has loaded the kernels and rendered the anatomy.
    """
    for _ in range(2):
        metrics = run_scenario(scenario, parse_assignments(assignments)).metrics
    return metrics["simulated_s"] / metrics["wall_s"]


def main(plan_directory=None, trace_path=None):
    """Time each scenario, and each plan in `plan_directory` under the trace at `trace_path`."""
    cases = {scenario: (scenario,) for scenario in SCENARIOS}
    for plan_path in sorted(Path(plan_directory).glob("*.dcm")) if plan_directory else ():
        breathing = f"breathing={{kind: trace, file: {trace_path}, axes: LSA}}"
        cases[plan_path.stem] = "liver-mlc", f"plan.file={plan_path}", breathing
    cases["liver-hifu at 512 × 512"] = LARGE_MATRIX_CASE
    rounds = [[measure_command(*case) for case in cases.values()] for _ in range(ROUND_COUNT)]
    help_s = np.median([time_command("--help")[0] for _ in range(ROUND_COUNT)])

    print_header(
        "Scenario",
        "Simulated, s",
        "× real time",
        "Second run",
        "Loop only",
        "Compute per frame, ms: median, p99",
        "Learning, s",
        "Command, s",
        "Peak memory, MB",
    )
    for label, *runs in zip(cases, *rounds, strict=True):
        fields = {key: np.median([run[key] for run in runs]) for key in runs[0]}
        fields["second_run_speed"] = measure_second_run_speed(*cases[label])
        speeds = [run["speed"] for run in runs]
        print(
            ROW_TEMPLATE.format(label=label, min_speed=min(speeds), max_speed=max(speeds), **fields)
        )
    print(f"\n`hil --help` takes {help_s:.2f} s.")


if __name__ == "__main__":
    main(*sys.argv[1:])
