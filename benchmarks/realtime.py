"""Treat for two minutes on the wall clock, with each emulator behind a pty. Use an idle machine.

python benchmarks/realtime.py
"""

from common import print_header, print_row, run_scenario

CASES = {  # label: scenario, overrides for the emulator, overrides for the mock
    "bench-phantom": ("bench-phantom", {}, {"stage.kind": "mock"}),
    "serial HIFU": ("liver-hifu", {"device.kind": "serial-hifu"}, {}),
    "serial MLC": ("liver-mlc", {"device.kind": "serial-mlc"}, {}),
}
COLUMNS = {  # title: metric
    "Latency p99, ms": "latency_ms_p99",
    "Latency max, ms": "latency_ms_max",
    "Lateness p99, ms": "lateness_ms_p99",
    "Lateness max, ms": "lateness_ms_max",
    "Residual error, mm RMS": "error_mm_rms",
}


def main():
    """Print each real-time run, with the error of the same scenario on a mock in virtual time."""
    print_header("Run", "Verdict", *COLUMNS, "With a mock, mm RMS")
    for label, (scenario, emulator_overrides, mock_overrides) in CASES.items():
        mock_error_mm = run_scenario(scenario, mock_overrides).metrics["error_mm_rms"]
        result = run_scenario(scenario, emulator_overrides, realtime=True)
        values = *(result.metrics[metric] for metric in COLUMNS.values()), mock_error_mm
        print_row(label, result.verdict, *(f"{value:.2f}" for value in values))


if __name__ == "__main__":
    main()
