"""Tests of the signals that plug-ins log."""

import math

import numpy as np
import pytest

import hil
from hil.metrics.timeline import Timeline
from hil.recording.signals import MAX_SIGNAL_COUNT, SignalLog
from hil.reports.figures.signals import plot_signals
from hil.runtime.clocks import WallClock
from hil_scenarios.devices.connector import DeviceClock

SHORT_RUN = {"duration_s": 1, "estimator.kind": "truth", "scanner.matrix": [32, 32]}


class LoggingController:
    def __init__(self, label=1):
        self.label, self.buffer = label, np.zeros(3)

    def plan(self, path_mm):
        return path_mm.mean(axis=0)

    def step(self, now_ns, outlook, readback):
        self.buffer[:] = now_ns, self.label, math.nan
        hil.log_signal("state", self.buffer)
        hil.log_signal("is_on", True, time_ns=-now_ns)
        return hil.Aim(outlook.forecast.position_mm, True)


def test_signals_are_saved_plotted_and_loaded(tmp_path):
    result = hil.run("liver-hifu", SHORT_RUN | {"controller.kind": LoggingController}, out=tmp_path)
    run = hil.load(tmp_path)
    assert list(run.signals) == ["is_on", "state"]
    time_ns, values = run.signals["state"]
    assert len(time_ns) >= 100
    np.testing.assert_array_equal(values, [[t, 1, math.nan] for t in time_ns])
    assert run.signals["is_on"].time_ns.tolist() == (-time_ns[::-1]).tolist()
    assert run.signals["is_on"].values.tolist() == [1] * len(time_ns)
    assert 'alt="Signals"' in (tmp_path / "report.html").read_text()
    assert run.compute_metrics()["error_mm_rms"] == result.metrics["error_mm_rms"]


def test_interleaved_and_aborted_loops_keep_their_own_signals():
    loops = [
        hil.ClosedLoop("liver-hifu", SHORT_RUN | {"controller.kind": LoggingController(label)})
        for label in range(2)
    ]
    with loops[0], loops[1]:
        for time_ns in (11.2e9, 11.4e9):
            for loop in loops:
                loop.run_until(time_ns)
                hil.log_signal("outside", 1)
    for label, loop in enumerate(loops):
        assert loop.result.verdict == "aborted"
        assert list(loop.recorded_run.signals) == ["is_on", "state"]
        assert set(loop.recorded_run.signals["state"].values[:, 1]) == {label}


def test_signal_from_a_wall_clock_worker_is_logged():
    clock, signal_log = WallClock(DeviceClock(True)), SignalLog(lambda: 7)
    with clock.start_clock(), signal_log.capture_signals():
        clock.timeout(60 * 10**9)  # the clock waits for its next event
        clock.run(clock.process(clock.run_job("processor", lambda: hil.log_signal("cost", 2))))
    assert signal_log.create_record_groups()["signals"]["cost"]["values"].tolist() == [2]


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ([("mm/s", 1)], "`name` must be"),
        ([("", 1)], "`name` must be"),
        ([(3, 1)], "`name` must be"),
        ([("a", "1")], "real number"),
        ([("a", None)], "real number"),
        ([("a", 1j)], "real number"),
        ([("a", np.eye(2))], r"got the shape \(2, 2\)"),
        ([("a", [])], r"got the shape \(0,\)"),
        ([("a", 1), ("a", [1, 2])], r"had the shape \(\), and now \(2,\)"),
        ([("a", 1, math.nan)], "`time_ns`"),
        ([(f"s{i}", 1) for i in range(MAX_SIGNAL_COUNT + 1)], "can have 32 signals"),
    ],
)
def test_invalid_sample_is_refused_and_earlier_ones_are_kept(samples, message):
    signal_log = SignalLog(lambda: 0)
    with signal_log.capture_signals():
        for sample in samples[:-1]:
            hil.log_signal(*sample)
        with pytest.raises(hil.InputError, match=message):
            hil.log_signal(*samples[-1])
    assert len(signal_log.create_record_groups().get("signals", ())) == len(samples) - 1


def test_plot_of_a_long_signal_keeps_its_peaks():
    values = np.zeros(100_003)
    values[[7, 50_001, 100_002]] = math.nan, 5, -3
    empty = np.empty(0)
    timeline = Timeline(empty, empty, empty, empty, empty)
    figure = plot_signals({"spikes": hil.Signal(np.arange(len(values)), values)}, timeline)
    plotted = figure.axes[0].lines[0].get_ydata()
    assert len(plotted) < 5000
    assert (plotted.min(), plotted.max()) == (-3, 5)
