"""Scanners, stages and thermometers as plug-ins."""

from itertools import count

import numpy as np
import pytest

import hil

QUICK = {"duration_s": 2, "learning.duration_s": 4}


def run_loop(scenario, overrides):
    with hil.ClosedLoop(scenario, QUICK | overrides) as loop:
        loop.run_until(np.inf)
    return loop


class SheetScanner(hil.ScannerDriver):
    period_ns, acquisition_ns, is_closed = 200_000_000, 100_000_000, False

    def __init__(self, frames):
        self.images, self.geometries = [frame.image for frame in frames], [frames[0].geometry]
        self.image_shape = self.images[0].shape

    def iter_acquisitions(self):
        for index in count():
            end_ns = index * self.period_ns + self.acquisition_ns
            yield hil.Acquisition(index, end_ns - self.acquisition_ns // 2, end_ns, 0)

    def read_frame(self, acquisition):
        image = self.images[acquisition.index]
        return hil.Frame(acquisition.index, acquisition.centre_ns, image, self.geometries[0])

    def close(self):
        self.is_closed = True


def test_scanner_plugin_is_tracked_and_passes_on_timing_only(make_sheet):
    moving = make_sheet(duration_s=8)
    scanner = SheetScanner(moving.make_frames())
    loop = run_loop("recorded-hifu", {"scanner": scanner, "target.point_px": [30, 20]})
    rows_px = loop.recorded_run.frames["row_px"][:30]
    assert rows_px == pytest.approx(30 + moving.shifts_px[:30, 0], abs=0.15)
    assert {c.name: c.status for c in loop.result.checks}["error"] == "not-assessed"
    assert loop.result.origins["images"] == "the user's model"
    assert scanner.is_closed


class ScaledStage(hil.StageDriver):
    """Moves at once to `gain` times each commanded position."""

    class Options(hil.StageOptions):
        gain: float = 1

    axis_count, ready = 1, True

    def __init__(self, options):
        self.gain, self.path, self.position_mm = options.gain, None, np.zeros(1)

    def move_to(self, now_ns, position_mm):
        self.position_mm = self.gain * position_mm

    def play_path(self, now_ns, path):
        self.path, self.start_ns = path, now_ns

    def stop_motion(self, now_ns):
        self.path = None

    def poll(self, now_ns):
        if self.path:
            self.move_to(
                now_ns, self.path.interpolate_mm(np.array([now_ns - self.start_ns]) / 1e9)[0]
            )
        return [hil.StageReadback(now_ns, self.position_mm, self.path is not None)]


@pytest.mark.parametrize("gain", [1, 0.5])
def test_stage_plugins_readback_is_the_ground_truth(gain):
    breathing = {"kind": "sinusoid", "amplitude_mm": 4, "period_s": 2}
    stage = {"kind": ScaledStage, "gain": gain, "directions": "I"}
    metrics = run_loop("liver-hifu", {"stage": stage, "breathing": breathing}).result.metrics
    assert metrics["stage_deviation_mm_rms"] == pytest.approx((1 - gain) * 4 / 2**0.5, abs=0.02)


class ConstantThermometer:
    def __init__(self, field_t, echo_time_ms):
        pass

    def learn(self, frames, estimates, prescription):
        pass

    def update(self, frame, estimate):
        return hil.TemperatureReading(frame.acquired_ns, 50, 50, 0.5, None, np.array([50]), None)


def test_thermometer_plugin_drives_the_over_temperature_guard():
    overrides = {"power": {"kind": "constant"}, "thermometry.kind": ConstantThermometer}
    loop = run_loop("liver-hifu", overrides)
    assert set(loop.recorded_run.heat.measured_c) == {50}
    assert loop.result.metrics["held_too_hot_s"] > 1.8
    assert loop.result.metrics["emitted_j"] == 0
