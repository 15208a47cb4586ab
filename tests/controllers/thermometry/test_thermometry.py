"""Thermometers and the thermal interlock, on synthetic complex frames."""

from dataclasses import replace

import numpy as np
import pytest

from hil_controllers.beam_hold import BeamHoldReason
from hil_controllers.estimation.interface import Estimate, Prescription
from hil_controllers.hifu.power import PowerOptions
from hil_controllers.hifu.thermal_interlock import ThermalInterlock
from hil_drivers.core.errors import InputError
from hil_drivers.devices.phased_array import PhasedArray
from hil_drivers.devices.scanner import Frame
from hil_drivers.geometry.slices import SliceGeometry, get_direction_vectors
from hil_scenarios.config.components import THERMOMETERS

GEOMETRY = SliceGeometry((2.0, 2.0), np.zeros(3), get_direction_vectors("IL"))
ROWS, COLS = np.indices((48, 40))
TARGET_PX = np.array([[22.5, 17.3]])
C_PER_RAD = 10.65
FRAME_NS = 10**8


def render_frame(step, peak_c=0.0, drift=0.0, width_px=3, depth_px=2, dark=0.0, offset_px=0):
    """Return a frame and its estimate: a sliding sheet whose phase wraps in space and time."""
    shift_px = depth_px * np.sin(step / 3)
    rows = ROWS - shift_px
    squared = (rows - TARGET_PX[0, 0]) ** 2 + (COLS - TARGET_PX[0, 1] - offset_px) ** 2
    spot = np.exp(-squared / (2 * width_px**2))
    phase = 0.3 * rows + shift_px * (1 + COLS / 40) + drift * (1 + COLS / 100)
    noise = np.random.default_rng(step).normal(0, 0.005, (*ROWS.shape, 2)) @ [1, 1j]
    image = (
        np.maximum(1 - dark * spot, 0) * np.exp(1j * (phase - peak_c * spot / C_PER_RAD)) + noise
    )
    field = np.zeros((2, *ROWS.shape), np.float32)
    field[0] = shift_px
    points_px = np.add(TARGET_PX, [shift_px, 0])
    time_ns, position_mm = step * FRAME_NS, GEOMETRY.to_patient(points_px[0])
    estimate = Estimate(time_ns, GEOMETRY, position_mm, points_px, 1, np.empty(0), lambda: field)
    return Frame(step, time_ns, image, GEOMETRY), estimate


def train_thermometer(kind="hybrid", **options):
    thermometer = THERMOMETERS.resolve_section({"kind": kind, **options}).build_component(1.5, 26)
    frames, estimates = zip(*map(render_frame, range(60)), strict=True)
    thermometer.learn(frames, estimates, Prescription(frames[0], TARGET_PX))
    return thermometer


@pytest.mark.parametrize("kind", ["hybrid", "paper", "multi-baseline"])
def test_thermometer_unwraps_a_large_rise_under_drift(kind):
    thermometer = train_thermometer(kind)
    assert thermometer.c_per_rad == pytest.approx(10.6, abs=0.06)
    for step in range(51):
        reading = thermometer.update(
            *render_frame(60 + step, peak_c=step, drift=step / 5, width_px=2.5)
        )
    assert reading.rise_c == pytest.approx(50, abs=0.6)
    assert reading.is_valid
    assert reading.build_map_c()[5:12] == pytest.approx(0, abs=0.6)


def test_uncorrected_thermometer_shows_breathing_artefact():
    thermometer = train_thermometer("uncorrected")
    assert np.std([thermometer.update(*render_frame(step)).rise_c for step in range(60, 80)]) > 5


def test_heat_turns_phase_up_reverses_the_sign():
    reading = train_thermometer(heat_turns_phase="up").update(*render_frame(60, peak_c=-10))
    assert reading.rise_c == pytest.approx(10, abs=0.3)


def test_thermometer_finds_hottest_voxel_beside_the_target():
    thermometer, (frame, estimate) = train_thermometer(), render_frame(60, peak_c=10, width_px=1.5)
    image = render_frame(60)[0].image
    shifted = replace(frame, image=image * np.roll(frame.image / image, 3, axis=1))
    for _ in range(2):
        reading = thermometer.update(shifted, estimate)
    assert reading.rise_c < 2
    assert reading.hottest_c == pytest.approx(9.6, abs=0.4)


def test_thermometer_reports_each_invalid_reason_and_recovers():
    thermometer, (frame, estimate) = train_thermometer(), render_frame(61)
    scrambled = frame.image * np.exp(1j * np.random.default_rng(0).normal(0, 1, ROWS.shape))
    cases = {
        "not finite": (replace(frame, image=frame.image * np.nan), estimate),
        "poor fit": (replace(frame, image=scrambled), estimate),
        "weak signal": render_frame(61, dark=1),
        "unfamiliar motion": render_frame(61, depth_px=8),
        "phase jump": render_frame(61, peak_c=28),
    }
    for reason, case in cases.items():
        assert thermometer.update(*case).invalid_reason == reason
        reading = thermometer.update(frame, estimate)
        assert reading.is_valid
        assert reading.rise_c == pytest.approx(0, abs=0.3)


def test_thermometer_rejects_magnitude_frames():
    frame, estimate = render_frame(60)
    with pytest.raises(InputError, match="magnitude only"):
        train_thermometer().update(replace(frame, image=abs(frame.image)), estimate)


def test_temperature_map_rejects_a_nan_point():
    pixel_map = train_thermometer().update(*render_frame(60)).pixel_map
    with pytest.raises(ValueError, match="NaN"):
        pixel_map.locate_px(np.full((1, 3), np.nan))


def test_peak_of_an_empty_region_is_negative_infinity():
    pixel_map = train_thermometer().update(*render_frame(60)).pixel_map
    assert pixel_map.measure_peak_c(np.zeros(ROWS.shape, bool)) == -np.inf


def run_interlock(steps, **options):
    """Return the hold reason after each of `steps`: (focus offset in px, watts, scene options)."""
    thermometer, reasons = train_thermometer(heated_margin_mm=28), []
    interlock = ThermalInterlock(PowerOptions(**options), PhasedArray(PhasedArray.Options()))
    for index, (offset_px, power_w, settings) in enumerate(steps, 60):
        frame, estimate = render_frame(index, width_px=1.5, **settings)
        focus_mm = GEOMETRY.to_patient(estimate.points_px[0] + [0, offset_px])
        interlock.add_deposit(frame.acquired_ns, focus_mm, power_w)
        interlock.observe(thermometer.update(frame, estimate))
        reasons.append(interlock.check_focus(focus_mm))
    return reasons


@pytest.mark.parametrize("offset_px", [0, 6.2, -9.5])
def test_interlock_holds_at_the_limit_after_the_focus_has_moved_on(offset_px):
    heating = [(offset_px, 20, {"peak_c": c, "offset_px": offset_px}) for c in range(0, 35, 2)]
    afterwards = [(3, 0, {"peak_c": c, "offset_px": offset_px}) for c in (34, 36, 34)]
    *before, over, under = run_interlock(heating + afterwards)
    assert (set(before), over, under) == (
        {BeamHoldReason.NONE},
        BeamHoldReason.TOO_HOT,
        BeamHoldReason.NONE,
    )


@pytest.mark.parametrize(("offset_px", "dark"), [(30, 0), (-30, 0), (8.7, 3)])
def test_interlock_holds_a_focus_outside_the_image_or_without_signal(offset_px, dark):
    steps = [(offset_px, 0, {"dark": dark, "offset_px": offset_px})] * 2
    assert run_interlock(steps)[-1] == BeamHoldReason.THERMOMETRY


@pytest.mark.parametrize(
    ("slope_c", "min_response", "expected"),
    [
        (0, 0.2, BeamHoldReason.THERMOMETRY),
        (0, 0, BeamHoldReason.NONE),
        (-0.2, 0, BeamHoldReason.THERMOMETRY),
    ],
)
def test_interlock_latches_when_heated_tissue_reads_too_cold(slope_c, min_response, expected):
    heating = [(0, 60, {"peak_c": slope_c * index}) for index in range(40)]
    recovered = [(0, 0, {"peak_c": 10})] * 10
    assert run_interlock(heating + recovered, min_response=min_response)[-1] == expected


def test_interlock_accepts_cooling_after_the_power_is_lowered():
    heating = [(0, 60, {"peak_c": index / 2}) for index in range(40)]
    cooling = [(0, 2, {"peak_c": 2 + 18 * np.exp(-index / 20)}) for index in range(100)]
    assert set(run_interlock(heating + cooling)) == {BeamHoldReason.NONE}
