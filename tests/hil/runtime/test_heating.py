"""Heating scenarios, run through the whole closed loop."""

import subprocess
import sys

import pytest

import hil

CONSTANT = {"power": {"kind": "constant", "power_w": 40}}


def test_ablation_meets_its_limits(run_scenario, get_failed_checks):
    result = run_scenario("liver-ablation", duration_s=30, report=True)
    metrics = result.metrics
    assert not get_failed_checks(result)
    assert 0.5 < metrics["voxel_peak_rise_c"] / metrics["peak_rise_c"] < 0.75
    inside_mm3 = metrics["target_coverage"] * 4 / 3 * 3.1416 * 10**3
    assert metrics["lesion_mm3"] == pytest.approx(
        inside_mm3 + metrics["burned_outside_mm3"], rel=0.05
    )
    assert "Thermal dose" in (result.folder / "report.html").read_text()


def test_heating_efficiency_is_one_when_stationary_and_low_when_untracked(run_scenario):
    stationary = {"kind": "sinusoid", "amplitude_mm": 0}
    ideal = run_scenario(
        "liver-ablation", **CONSTANT, breathing=stationary, controller__kind="static"
    ).metrics
    static = run_scenario("liver-ablation", **CONSTANT, controller__kind="static").metrics
    assert ideal["heating_efficiency"] == pytest.approx(1, abs=0.01)
    assert ideal["emitted_j"] == pytest.approx(40 * 8 * ideal["duty_cycle"], rel=0.01)
    assert static["heating_efficiency"] < 0.6


def test_too_hot_holds_the_beam(run_scenario):
    power = {"kind": "constant", "power_w": 100, "too_hot_c": 10}
    metrics = run_scenario("liver-ablation", power=power).metrics
    assert metrics["held_too_hot_s"] > 3
    assert metrics["voxel_peak_rise_c"] < 14


OFFSET_CONTROLLER = """
import numpy as np, hil

class Offset:
    class Options(hil.Options):
        offset_mm: tuple[float, float, float]
        raster_mm: float = 0

    def __init__(self, options):
        self.options = options

    def plan(self, path_mm):
        return path_mm.mean(axis=0)

    def step(self, now_ns, outlook, readback):
        raster_mm = np.array([self.options.raster_mm * (now_ns // 250_000_000 % 2), 0, 0])
        return hil.Aim(outlook.forecast.position_mm + self.options.offset_mm + raster_mm, True)
"""


@pytest.fixture
def offset_controller(tmp_path):
    """Return the section of a controller that aims at `offset_mm` from the target."""
    (tmp_path / "offset.py").write_text(OFFSET_CONTROLLER)
    return {"kind": f"{tmp_path / 'offset.py'}:Offset"}


@pytest.mark.parametrize(
    "options", [{"offset_mm": [12, 0, 0]}, {"offset_mm": [-13, 0, 0], "raster_mm": 2}]
)
def test_too_hot_holds_the_beam_away_from_the_target(run_scenario, offset_controller, options):
    power = {"kind": "constant", "power_w": 150, "too_hot_c": 12}
    metrics = run_scenario(
        power=power, controller=offset_controller | options, duration_s=5
    ).metrics
    assert metrics["held_too_hot_s"] > 1
    assert metrics["peak_rise_c"] < 35


def test_focus_outside_the_slice_emits_nothing(run_scenario, offset_controller):
    controller = offset_controller | {"offset_mm": [0, 8, 0]}
    metrics = run_scenario(**CONSTANT, controller=controller, duration_s=2).metrics
    assert metrics["emitted_j"] == 0
    assert metrics["held_thermometry_s"] == pytest.approx(2, abs=0.1)


def test_power_that_would_wrap_the_phase_is_interrupted(run_scenario):
    power = {"kind": "constant", "power_w": 2000, "max_w": 2000}
    metrics = run_scenario(power=power, duration_s=1).metrics
    assert metrics["emitted_j"] < 400


@pytest.mark.parametrize(
    ("scenario", "settings"),
    [
        ("liver-ablation", {"thermometry__heat_turns_phase": "up"}),
        ("liver-hyperthermia", {"thermometry__heat_turns_phase": "up"}),
        ("liver-ablation", {"thermometry__heat_turns_phase": "up", **CONSTANT}),
        ("liver-ablation", {"tissue__absorbed_share": 0.01}),
    ],
)
def test_cooling_or_no_response_under_power_latches_the_interlock(run_scenario, scenario, settings):
    metrics = run_scenario(scenario, **settings).metrics
    assert metrics["held_thermometry_s"] > 4
    assert metrics["emitted_j"] < 200
    assert metrics["peak_rise_c"] < 20


def test_run_ends_at_the_prescribed_dose(run_scenario):
    metrics = run_scenario(
        "liver-ablation", power={"kind": "dose", "power_w": 80}, duration_s=20
    ).metrics
    assert metrics["simulated_s"] < 11 + 6
    assert 240 <= metrics["measured_dose_cem43"] < metrics["target_dose_cem43"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"scanner__kind": "bssfp", "learning__duration_s": 60}, "bSSFP does not measure heat"),
        ({"device__kind": "mock-mlc"}, "power: has no effect with device kind"),
        ({"power__kind": "none"}, "array: has no effect with power kind none"),
    ],
)
def test_scenario_that_cannot_heat_is_rejected(run_scenario, settings, message):
    with pytest.raises(hil.InputError, match=message):
        run_scenario("liver-ablation", **settings)


def test_lost_serial_link_ends_the_heating(run_scenario):
    fault = {"kind": "missing-bytes", "at_s": 13, "duration_s": 100, "share": 1}
    stationary = {"kind": "sinusoid", "amplitude_mm": 0}
    metrics = run_scenario(
        "liver-ablation",
        **CONSTANT,
        breathing=stationary,
        device__kind="serial-hifu",
        faults=[fault],
    ).metrics
    assert metrics["emitted_j"] == pytest.approx(40 * 2, rel=0.05)


def test_unreached_setpoint_fails_the_temperature_check(run_scenario, get_failed_checks):
    assert "temperature" in get_failed_checks(run_scenario("liver-ablation", duration_s=4))


COUNT_KERNELS_SCRIPT = """
import gc, hil, numba

def count_kernels(_):
    kernels = (k for k in gc.get_objects() if type(k) is numba.core.registry.CPUDispatcher)
    print(sum(len(kernel.overloads) for kernel in kernels))

settings = {"duration_s": 1, "learning": {"duration_s": 4, "budget_ms": 200}}
with hil.ClosedLoop("liver-ablation", settings) as loop:
    count_kernels(0)
    while not loop.is_finished:
        count_kernels(loop.run_until(loop.now_ns + 10**9))
"""


def test_no_kernel_is_compiled_while_the_clock_runs(tmp_path):
    counts = subprocess.check_output([sys.executable, "-c", COUNT_KERNELS_SCRIPT]).split()
    assert len(counts) > 5
    assert len(set(counts)) == 1
