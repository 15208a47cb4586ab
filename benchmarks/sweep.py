"""Measure a sweep's speed and memory on one core and on two. Use an idle machine.

python benchmarks/sweep.py [SEEDS]    # five delays on 20 seeds make 100 runs of 30 s
"""

import sys
from resource import RUSAGE_CHILDREN, RUSAGE_SELF, getrusage
from tempfile import TemporaryDirectory
from time import perf_counter

from common import get_peak_memory_mb, print_header, print_row

import hil
from hil.studies.execution.jobs import is_host_dependent

DELAYS = {"transport.delay_ms": [0, 5, 10, 15, 20]}
OVERRIDES = {"duration_s": 30}


def measure_sweep(seed_count, worker_count):
    """Sweep `DELAYS` on `seed_count` seeds with `worker_count` workers, and print a table row.

    Return the duration in s, and the sweep's rows without the host-dependent columns.
    """
    with TemporaryDirectory() as out:
        start_s = perf_counter()
        result = hil.sweep(
            "liver-hifu", DELAYS, OVERRIDES, seeds=seed_count, workers=worker_count, out=out
        )
        elapsed_s = perf_counter() - start_s
        rows = [
            {
                name: value
                for name, value in row.items()
                if not is_host_dependent(name) and name != "compute_over_budget"
            }
            for row in result.rows()
        ]
    memory_mb = (get_peak_memory_mb(getrusage(scope)) for scope in (RUSAGE_SELF, RUSAGE_CHILDREN))
    print_row(len(rows), worker_count, f"{elapsed_s:.1f}", *map(round, memory_mb))
    return elapsed_s, rows


def main(seed_count=20):
    """Compare a sweep of `seed_count` seeds on two workers with the same sweep on one."""
    print_header(
        "Runs",
        "Workers",
        "Time, s",
        "Peak memory of the main process so far, MB",
        "Of a worker, MB",
    )
    measure_sweep(1, 1)  # also compiles the kernels
    parallel_s, parallel_rows = measure_sweep(seed_count, 2)
    serial_s, serial_rows = measure_sweep(seed_count, 1)
    print(
        f"\nTwo workers were {serial_s / parallel_s:.2f} times as fast as one, and gave"
        f" {'equal' if serial_rows == parallel_rows else 'DIFFERENT'} results."
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
