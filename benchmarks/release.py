"""Compare the speed and the metrics of this version with an earlier release. Use an idle machine.

python benchmarks/release.py PYTHON [ROUNDS]    # PYTHON has the earlier release installed
"""

import json
import subprocess
import sys
from statistics import median

from common import print_header, print_row

from hil.studies.execution.jobs import is_host_dependent
from hil_scenarios.bundled import list_paths

SCENARIOS = [name for name in list_paths() if name not in ("live-hifu", "recorded-hifu")]
RUN_PROGRAM = """
import json, sys, tempfile, hil
with tempfile.TemporaryDirectory() as out:
    print(json.dumps(hil.run(sys.argv[1], out=out, report=False).metrics))
"""


def run_program(interpreter, *arguments):
    """Run `interpreter -c *arguments` in a new process, and return its standard output."""
    return subprocess.check_output([*interpreter, "-c", *arguments], text=True).strip()


def compare_scenario(scenario, interpreters, round_count):
    """Print the row of `scenario`, from a warm-up and `round_count` runs of both `interpreters`."""
    _, *rounds = (
        [json.loads(run_program(python, RUN_PROGRAM, scenario)) for python in interpreters]
        for _ in range(1 + round_count)
    )
    earlier_s, current_s = (
        median(metrics["wall_s"] for metrics in runs) for runs in zip(*rounds, strict=True)
    )
    is_equal = [
        (name, repr(earlier[name]) == repr(current[name]))  # repr makes NaN equal to NaN
        for earlier, current in rounds
        for name in earlier.keys() & current.keys()
        if not is_host_dependent(name)
    ]
    unequal_names = sorted({name for name, equal in is_equal if not equal})
    equality = f"no: {', '.join(unequal_names)}" if unequal_names else f"all {len(dict(is_equal))}"
    times = (f"{value:.2f}" for value in (earlier_s, current_s, current_s / earlier_s))
    print_row(scenario, *times, equality)


def main(earlier_python, round_count=5):
    """Compare each phantom scenario under `earlier_python` and this interpreter."""
    # -I ignores PYTHONPATH and the working directory, which may hold the current version.
    interpreters = [earlier_python, "-I"], [sys.executable, "-P"]
    paths = [run_program(python, "import hil; print(hil.__file__)") for python in interpreters]
    if paths[0] == paths[1]:
        sys.exit(f"{earlier_python} imports the current version, {paths[0]}, not an earlier one.")
    print("Earlier: {}\nCurrent: {}".format(*paths))
    print_header("Scenario", "Earlier, s", "Current, s", "Current ÷ earlier", "Equal metrics")
    for scenario in SCENARIOS:
        compare_scenario(scenario, interpreters, int(round_count))


if __name__ == "__main__":
    main(*sys.argv[1:])
