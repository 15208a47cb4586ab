"""Tests of whole runs with an MLC: exposure error, plan delivery and rejected plans."""

from dataclasses import replace

import h5py
import numpy as np
import pytest

import hil
from hil_controllers.mlc.aperture_sequences import ControlPointSequence
from hil_drivers.geometry.beam import PlannedBeam
from hil_simulators.devices.mlc_options import MlcMachineOptions

NO_MOTION = {"breathing": {"kind": "sinusoid", "amplitude_mm": 0}, "estimator__kind": "truth"}
SINUSOID = {"breathing": {"kind": "sinusoid", "period_s": 5}, "estimator__kind": "truth"}


def make_beam(meterset_mu, centres_mm, gantry_deg=0.0):
    """Return a beam with a 20 mm square on 4 of 6 leaf pairs; the jaws cover the outer 2."""
    point_count = len(meterset_mu)
    leaves_mm = np.add.outer(centres_mm, [[-10.0] * 6, [10.0] * 6])
    jaws_mm = np.tile([[-40.0, 40], [-10, 10]], (point_count, 1, 1))
    angles = np.ones(point_count) * gantry_deg, np.full(point_count, 90.0), np.zeros(point_count)
    apertures = np.arange(-15.0, 16, 5), np.array(meterset_mu, float), leaves_mm, jaws_mm
    return PlannedBeam(1, "<b>", "static", "x", *apertures, *angles, 600, 1000, "HFS", "0", [])


@pytest.fixture
def deliver_beam(run_scenario, monkeypatch):
    """Return a function that runs liver-mlc with a `PlannedBeam` in place of a DICOM plan."""

    def deliver_beam(planned_beam, **settings):
        monkeypatch.setattr("hil_drivers.io.dicom.plan.read_plan", lambda *_: planned_beam)
        return run_scenario("liver-mlc", **{"plan__file": "plan.dcm", "duration_s": 20} | settings)

    return deliver_beam


def test_tracking_reduces_static_excess_exposure_tenfold(run_scenario, get_failed_checks):
    tracked = run_scenario("liver-mlc", duration_s=16, report=True)
    static = run_scenario("liver-mlc", duration_s=16, controller__kind="static")
    assert not get_failed_checks(tracked)
    assert tracked.metrics["exposure_excess_cm2"] < 0.1 * static.metrics["exposure_excess_cm2"]
    assert tracked.metrics["gamma_pass_rate"] > 0.95 > static.metrics["gamma_pass_rate"]


def test_prediction_halves_excess_exposure_at_mr_linac_delays(run_scenario):
    hold_cm2, forecast_cm2 = (
        run_scenario("mr-linac-mlc", duration_s=16, predictor__kind=kind).metrics[
            "exposure_excess_cm2"
        ]
        for kind in ("hold", "adaptive")
    )
    assert forecast_cm2 < hold_cm2 / 2


@pytest.mark.parametrize(("collimator_deg", "axis"), [(90, "along"), (0, "across")])
def test_static_square_exposure_error_is_twice_side_times_offset(
    run_scenario, collimator_deg, axis
):
    square = {"kind": "rectangle", "collimator_deg": collimator_deg}
    settings = {"aperture": square, "controller__kind": "static", "learning__duration_s": 14}
    metrics = run_scenario("liver-mlc", **SINUSOID, **settings, duration_s=10).metrics
    assert metrics["exposure_error_cm2"] == pytest.approx(2 * 3 * 0.5 * 2 / np.pi, rel=0.03)
    assert metrics["exposure_under_cm2"] == pytest.approx(metrics["exposure_over_cm2"], rel=0.01)
    assert metrics[f"error_{axis}_mm_rms"] == pytest.approx(5 / np.sqrt(2), rel=0.02)
    floor_cm2 = metrics["exposure_error_cm2"] - metrics["exposure_excess_cm2"]
    assert (floor_cm2 > 0.2) if axis == "across" else (floor_cm2 < 0.01)


def test_motion_along_beam_axis_gives_no_exposure_error(run_scenario):
    lateral_sinusoid = {
        "breathing": SINUSOID["breathing"] | {"direction": [1, 0, 0]},
        "estimator__kind": "truth",
    }
    square = {"kind": "rectangle", "gantry_deg": 90}
    metrics = run_scenario(
        "liver-mlc", **lateral_sinusoid, aperture=square, controller__kind="static"
    ).metrics
    assert metrics["exposure_error_cm2"] < 0.01


def test_slow_leaves_hold_the_beam(run_scenario):
    fast, slow = (
        run_scenario("liver-mlc", **SINUSOID, device__speed_mm_per_s=speed).metrics
        for speed in (50, 3)
    )
    assert fast["held_leaves_s"] < 0.6 < 4 < slow["held_leaves_s"]


def test_step_and_shoot_delivers_mu_only_in_its_segments(deliver_beam, get_failed_checks):
    result = deliver_beam(make_beam([0, 20, 20, 50], [-25, -25, 25, 25]), **NO_MOTION, report=True)
    assert result.metrics["delivered_mu"] == 50
    assert 5 + 2 < result.metrics["delivery_time_s"] < 5 + 2 + 0.6
    assert get_failed_checks(result) == {"duty_cycle"}
    with h5py.File(result.folder / "run.h5") as file:
        delivered_mu, bounds_mm = file["fluence/delivered_mu"][:], file["fluence/bounds_mm"][:]
    row, columns = (
        len(delivered_mu) // 2,
        (2 * (np.array([-25, 0, 25]) - bounds_mm[0, 0])).astype(int),
    )
    assert delivered_mu[row, columns] == pytest.approx([20, 0, 30], abs=0.02)
    assert "<b>" not in (result.folder / "report.html").read_text()


@pytest.mark.parametrize("controller", ["track", "gate", "track-gate"])
def test_sliding_window_delivers_planned_fluence_under_motion(deliver_beam, controller):
    metrics = deliver_beam(
        make_beam([0, 40], [-20, 20]), **SINUSOID, controller__kind=controller
    ).metrics
    assert metrics["delivered_share"] == 1
    assert metrics["gamma_pass_rate"] > 0.97
    assert metrics["delivery_time_s"] * metrics["duty_cycle"] == pytest.approx(4, abs=0.02)


def test_incomplete_delivery_fails(deliver_beam, get_failed_checks):
    result = deliver_beam(
        make_beam([0, 60], [0, 0]), **SINUSOID, controller__kind="gate", duration_s=7
    )
    assert "delivery" in get_failed_checks(result)
    assert not {"delivery_time_s", "gamma_pass_rate"} & result.metrics.keys()


def test_dose_rate_is_limited_by_leaf_and_gantry_speed():
    arc = make_beam([0, 10, 20, 30], [0, 0, 45, 45], np.array([0, 1, 2, 26]))
    sequence = ControlPointSequence(arc, MlcMachineOptions().build_limits(arc.boundaries_mm))
    assert [sequence.get_mu_per_s(mu) for mu in (5, 15, 25)] == pytest.approx([10, 5, 2.5])
    assert sequence.advance_mu(5, 1.5) == pytest.approx(15)
    assert sequence.get_view(25).gantry_deg == 14


@pytest.mark.parametrize(
    ("planned_beam", "settings", "message"),
    [
        (make_beam([0, 500], [0, 0]), {}, "takes 50 s with no pause"),
        (
            make_beam([0, 5], [25, 25]),
            {"device__overtravel_mm": 10},
            "15 mm of device.overtravel_mm",
        ),
        (replace(make_beam([0, 5], [0, 0]), jaws_mm=np.zeros((2, 2, 2))), {}, "closed throughout"),
        (make_beam([0, 5], [0, 0]), {"aperture__kind": "circle"}, "no effect with plan.file"),
        (make_beam([0, 5], [0, 0]), {"device__kind": "mock-hifu"}, "no effect with device kind"),
    ],
)
def test_undeliverable_plan_raises_input_error(deliver_beam, planned_beam, settings, message):
    with pytest.raises(hil.InputError, match=message):
        deliver_beam(planned_beam, **settings)


@pytest.mark.parametrize("device", ["mock-hifu", "mock-mlc"])
@pytest.mark.parametrize("method", ["direct-pca", "manifold"])
@pytest.mark.parametrize("source", ["phantom", "recording"])
def test_each_source_estimator_and_device_combination_tracks(
    run_scenario, make_sheet, tmp_path, source, method, device
):
    settings = {"device__kind": device, "estimator__kind": method}
    settings["predictor__kind"] = "manifold" if method == "manifold" else "adaptive"
    if source == "phantom":
        metrics = run_scenario("liver-mlc", **settings).metrics
        assert metrics["latency_ms_max"] <= 80
    else:
        sheet, (row, column) = make_sheet(), np.indices((72, 56))
        np.save(tmp_path / "mask.npy", np.hypot(row - 30, column - 20) < 7.5)
        settings["scanner"] = {
            "file": sheet.save_cine(tmp_path / "cine.npz"),
            "orientation": "coronal",
        }
        settings["reference__file"] = sheet.save_track(tmp_path / "track.csv", gaps=range(90, 95))
        metrics = run_scenario(
            "recorded-hifu", **settings, target__file=tmp_path / "mask.npy"
        ).metrics
    assert metrics["error_mm_rms"] < 0.8
    assert metrics["duty_cycle"] > 0.85


@pytest.mark.parametrize("plan", ["agility-rectangle", "agility-vmat", "millennium-sliding-window"])
def test_real_plans_are_delivered_under_a_real_trace(run_scenario, data_directory, plan):
    trace = {"kind": "trace", "file": data_directory / "traces/tumour/liver-1.txt", "axes": "LSA"}
    settings = {
        "plan__file": data_directory / f"plans/{plan}.dcm",
        "breathing": trace,
        "duration_s": 60,
    }
    tracked, static = (
        run_scenario("liver-mlc", **settings, controller__kind=kind) for kind in ("track", "static")
    )
    assert tracked.metrics["delivered_share"] == static.metrics["delivered_share"] == 1
    assert tracked.metrics["exposure_excess_cm2"] < static.metrics["exposure_excess_cm2"] / 3
    assert not any("not those of device.preset" in note for note in tracked.notes)
