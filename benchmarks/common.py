"""Functions that the benchmark scripts share: running a scenario and printing Markdown tables."""

import sys
from tempfile import TemporaryDirectory

import numpy as np

import hil

SEEDS = range(10)
# By cine: the index of the frame on which its vessels were marked.
REFERENCE_FRAMES = {"liver-a": 3, "liver-b.npz": 17, "liver-c.npz": 55, "liver-d.npz": 16}


def run_scenario(scenario, overrides, seed=None, realtime=False):
    """Run `scenario` with `overrides` and `seed`, keep no files, and return its `hil.Result`."""
    with TemporaryDirectory() as run_directory:
        return hil.run(
            scenario, overrides, seed=seed, out=run_directory, realtime=realtime, report=False
        )


def run_seeds(scenario, overrides, seeds=SEEDS):
    """Return the result of `scenario` with `overrides` on each of `seeds`."""
    return [run_scenario(scenario, overrides, seed) for seed in seeds]


def has_passed(result):
    """Return whether `result` fails no check other than those of compute time (see speed.py)."""
    return all(
        check.status != "fail" or check.name.startswith("compute") for check in result.checks
    )


def get_peak_memory_mb(usage):
    """Return the peak resident memory in `usage`, a `resource.struct_rusage`."""
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def format_pass_count(results):
    """Return how many of `results` passed, such as "8 of 10"."""
    return f"{sum(map(has_passed, results))} of {len(results)}"


def format_mean_and_range(values, digits=2):
    """Return "mean (minimum–maximum)" of `values`, with `digits` decimals."""
    return f"{np.mean(values):.{digits}f} ({min(values):.{digits}f}–{max(values):.{digits}f})"


def print_row(*cells):
    """Print `cells` as a row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles):
    """Print a blank line and the header of a Markdown table with the columns `titles`."""
    print()
    print_row(*titles)
    print("|---" * len(titles) + "|")
