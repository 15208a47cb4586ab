"""Treat on the wall clock with the live view open in headless Chromium. Use an idle machine.

pip install ".[view]" playwright; chromium must be on PATH
python benchmarks/view.py [DURATION_S [SCENARIO ...]]
"""

import shutil
import sys
from tempfile import TemporaryDirectory

import numpy as np
from common import print_header, print_row, run_scenario
from playwright.sync_api import sync_playwright

import hil

SCENARIOS = ("liver-hifu", "bench-phantom", "liver-mlc", "liver-hyperthermia")
COLUMNS = {  # title: metric
    "Latency p99, ms": "latency_ms_p99",
    "Lateness p99, ms": "lateness_ms_p99",
    "Lateness max, ms": "lateness_ms_max",
}
RATE_WINDOW_S = 5
# The page increments `data-count` whenever it draws a new update.
RECORD_UPDATE_TIMES = """() => {
    window.updateTimesMs = [];
    const isTreating = () => document.getElementById("phase").textContent === "treatment";
    new MutationObserver(() => isTreating() && updateTimesMs.push(performance.now()))
        .observe(document.getElementById("rate"), {attributeFilter: ["data-count"]});
}"""


def run_with_page(browser, scenario, overrides):
    """Return the result of `scenario` with `overrides`, and when in s `browser` drew updates."""
    page = browser.new_page(viewport={"width": 1440, "height": 860})

    class BrowserView(hil.LiveView):
        def attach_loop(self, loop):
            super().attach_loop(loop)
            page.goto(self.url)
            page.evaluate(RECORD_UPDATE_TIMES)

    with TemporaryDirectory() as out:
        view = BrowserView(open_browser=False)
        result = hil.run(scenario, overrides, out=out, realtime=True, report=False, view=view)
    times_s = np.array(page.evaluate("updateTimesMs")) / 1000
    page.close()
    return result, times_s


def compute_rates_hz(times_s):
    """Return the mean rate of the updates at `times_s`, and the lowest in any `RATE_WINDOW_S`."""
    starts_s = times_s[times_s <= times_s[-1] - RATE_WINDOW_S]
    counts = np.searchsorted(times_s, starts_s + RATE_WINDOW_S) - np.arange(len(starts_s)) - 1
    return (len(times_s) - 1) / np.ptp(times_s), counts.min() / RATE_WINDOW_S


def main(duration_s=120, *scenarios):
    """Print the timing of each of `scenarios` for `duration_s`, with the page and without it."""
    overrides = {"duration_s": float(duration_s)}
    rate_titles = "Updates a second", f"Lowest in {RATE_WINDOW_S} s"
    print_header("Run", "Verdict", *COLUMNS, *rate_titles, "Lateness p99 with no view, ms")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-gpu"]
        )
        for scenario in scenarios or SCENARIOS:
            baseline = run_scenario(scenario, overrides, realtime=True)
            result, times_s = run_with_page(browser, scenario, overrides)
            print_row(
                scenario,
                result.verdict,
                *(f"{result.metrics[metric]:.2f}" for metric in COLUMNS.values()),
                *(f"{rate_hz:.1f}" for rate_hz in compute_rates_hz(times_s)),
                f"{baseline.metrics['lateness_ms_p99']:.2f}",
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
