"""Tests of whole HIFU runs on the simulated clock: error, latency, beam holds and aborts."""

import json

import h5py
import numpy as np
import pytest

import hil
from hil_controllers.prediction.adaptive import AdaptivePredictor

IDEAL_SINUSOID = {
    "estimator__kind": "truth",
    "breathing": {"kind": "sinusoid", "amplitude_mm": 5, "period_s": 4},
    "scanner__matrix": [32, 32],
    "transport__jitter_ms": 0,
}


def read_device_traces(result):
    """Return the datasets of the `device` group in the run.h5 of `result`."""
    with h5py.File(result.folder / "run.h5") as file:
        return {name: values[:] for name, values in file["device"].items()}


def test_default_scenario_passes_and_prediction_halves_error(run_scenario, get_failed_checks):
    default, hold = (
        run_scenario(duration_s=120, predictor__kind=kind) for kind in ("adaptive", "hold")
    )
    assert not get_failed_checks(default)
    assert default.metrics["error_mm_rms"] <= min(0.5, 0.5 * hold.metrics["error_mm_rms"])
    assert default.metrics["duty_cycle"] > 0.99
    assert default.metrics["frames_dropped"] == 0
    assert not default.uses_truth


@pytest.mark.parametrize(("transport_ms", "delay_ms"), [(10, 80), (95, 160)])
def test_zero_order_hold_error_on_sinusoid_matches_closed_form(
    run_scenario, transport_ms, delay_ms
):
    result = run_scenario(
        **IDEAL_SINUSOID, predictor__kind="hold", transport__delay_ms=transport_ms, duration_s=20
    )
    omega, half_hold_rad = 2 * np.pi / 4, 2 * np.pi / 4 * 0.05
    lag_rad = omega * delay_ms / 1000 + half_hold_rad
    expected_mm = 5 * np.sqrt(1 - np.cos(lag_rad) * np.sin(half_hold_rad) / half_hold_rad)
    assert result.metrics["end_to_end_ms_max"] == delay_ms
    assert result.metrics["error_mm_rms"] == pytest.approx(expected_mm, rel=0.003)
    assert result.uses_truth


def test_forecast_targets_the_time_at_which_the_command_acts(run_scenario):
    """A horizon error of 5 ms gives 0.03 mm RMS; the 10 ms command period alone gives 0.016 mm."""
    result = run_scenario(
        **IDEAL_SINUSOID, device__delay_ms=70, learning__duration_s=60, predictor__ridge_mm2=0.01
    )
    assert result.metrics["error_mm_rms"] < 0.022


def test_static_beam_error_equals_motion_rms_and_gating_reduces_it(run_scenario, get_failed_checks):
    static = run_scenario(**IDEAL_SINUSOID, controller__kind="static", learning__duration_s=11)
    assert static.metrics["error_mm_rms"] == pytest.approx(5 / np.sqrt(2), rel=0.01)
    gate = run_scenario(
        **IDEAL_SINUSOID, controller={"kind": "gate", "window_mm": 1}, limits__error_mm_rms=0.1
    )
    assert gate.metrics["error_mm_max"] < 1.2
    assert 0.2 < gate.metrics["duty_cycle"] < 0.3
    assert (get_failed_checks(static), get_failed_checks(gate)) == (
        {"error", "gross_error"},
        {"error", "duty_cycle"},
    )


def test_paper_latency_budget_sums_to_90_ms_and_fails(run_scenario, get_failed_checks):
    result = run_scenario("liver-hifu-paper")
    assert result.metrics["latency_ms_max"] == result.metrics["latency_ms_p50"] == 90
    assert "latency" in get_failed_checks(result)
    assert result.verdict == "fail"


def test_latency_of_exactly_80_ms_passes(run_scenario, get_failed_checks):
    result = run_scenario(**IDEAL_SINUSOID, processing__budget_ms=20)
    assert result.metrics["latency_ms_max"] == 80
    assert not get_failed_checks(result)


def test_compute_checks_fail_when_budget_is_below_compute_time(run_scenario):
    result = run_scenario(processing__budget_ms=1e-6, learning__budget_ms=1e-6, duration_s=1)
    statuses = {check.name: check.status for check in result.checks}
    assert statuses["compute"] == statuses["compute_learning"] == result.verdict == "fail"


def test_measured_compute_time_replaces_the_budget(run_scenario, read_csv_rows):
    result = run_scenario(**IDEAL_SINUSOID, processing={"charge": "measured", "budget_ms": 4000})
    used_rows = [
        row for row in read_csv_rows(result.folder / "frames.csv") if row["fate"] == "used"
    ]
    assert len({int(row["commanded_ns"]) - int(row["started_ns"]) for row in used_rows}) > 1


def test_slow_processor_takes_newest_frame_and_counts_dropped_frames(run_scenario, read_csv_rows):
    result = run_scenario(**IDEAL_SINUSOID, processing__budget_ms=250, duration_s=10)
    used_rows = [
        row for row in read_csv_rows(result.folder / "frames.csv") if row["fate"] == "used"
    ]
    assert max(int(row["started_ns"]) - int(row["arrived_ns"]) for row in used_rows) <= 100e6
    assert result.metrics["frames_dropped"] == pytest.approx(60, abs=3)


def test_delayed_periodic_frames_are_not_stale(run_scenario):
    assert run_scenario(**IDEAL_SINUSOID, processing__budget_ms=120).metrics["held_stale_s"] < 0.1


def test_lost_and_reordered_frames_are_counted_and_hold_the_beam(run_scenario, get_failed_checks):
    settings = IDEAL_SINUSOID | {"transport__jitter_ms": 150}
    result = run_scenario(**settings, transport__loss=0.3, duration_s=60)
    assert result.metrics["frames_lost"] == pytest.approx(0.3 * 710, rel=0.15)
    assert result.metrics["frames_dropped"] > result.metrics["frames_lost"]
    assert result.metrics["held_stale_s"] > 3
    assert {"latency", "duty_cycle"} <= get_failed_checks(result)


def test_run_with_zero_duty_cycle_fails(run_scenario, get_failed_checks):
    result = run_scenario(
        **IDEAL_SINUSOID, device__lateral_range_mm=1e-6, controller__kind="static", report=True
    )
    assert result.metrics["duty_cycle"] == 0
    assert {"error", "duty_cycle"} <= get_failed_checks(result)


def test_beam_is_off_during_learning_and_after_treatment(run_scenario):
    result = run_scenario(duration_s=2)
    with h5py.File(result.folder / "run.h5") as file:
        assert file["target/time_ns"][-1] >= file.attrs["treatment_ns"][1]
    device = read_device_traces(result)
    assert device["time_ns"][device["beam_on"]].min() == 11_030_000_000
    assert not device["beam_on"][-1]


def test_same_seed_gives_same_events_from_saved_scenario(run_scenario, read_csv_rows):
    first = run_scenario(seed=3, transport__loss=0.05, events="[{kind: cough, at_s: 14}]")
    repeated, other = run_scenario(first.folder / "scenario.yaml"), run_scenario(seed=4)

    def read_events(result):
        return [row | {"compute_ms": 0} for row in read_csv_rows(result.folder / "frames.csv")]

    assert read_events(first) == read_events(repeated) != read_events(other)
    np.testing.assert_equal(read_device_traces(first), read_device_traces(repeated))


def test_later_frames_cannot_change_earlier_commands(run_scenario, make_sheet, tmp_path):
    sheet = make_sheet()
    images = sheet.render_images()
    settings = {"scanner__orientation": "sagittal", "target__point_px": [30, 20]}
    original = run_scenario(
        "recorded-hifu", scanner__file=sheet.save_cine(tmp_path / "a.npz"), **settings
    )
    images[80:] = np.roll(images[80:], 1, axis=1)
    changed = run_scenario(
        "recorded-hifu", scanner__file=sheet.save_cine(tmp_path / "b.npz", images), **settings
    )
    original_traces, changed_traces = read_device_traces(original), read_device_traces(changed)
    is_different = (original_traces["focus_mm"] != changed_traces["focus_mm"]).any(axis=1) | (
        original_traces["beam_on"] != changed_traces["beam_on"]
    )
    # Frame 80 is acquired from 16 to 16.2 s, and transport, processing and the device add 30 ms.
    assert original_traces["time_ns"][is_different][0] == 16_230_000_000


@pytest.mark.parametrize(
    ("event", "min_duty_cycle"),
    [
        ({"kind": "cough"}, 0.9),
        ({"kind": "bulk-shift"}, 0.97),
        ({"kind": "bulk-shift", "by_mm": [9, 0, 0]}, 0.9),
        ({"kind": "bulk-shift", "by_mm": [0, 5, 0]}, 0),
        ({"kind": "bulk-shift", "by_mm": [0, 3, 0]}, 0),
        ({"kind": "bulk-shift", "by_mm": [0, 0, 10]}, 0),
    ],
    ids=str,
)
def test_motion_event_is_tracked_or_holds_the_beam(run_scenario, event, min_duty_cycle):
    metrics = run_scenario(events=[event | {"at_s": 35}], duration_s=50).metrics
    assert metrics["error_over_3mm_share"] < 0.01
    assert metrics["duty_cycle"] >= min_duty_cycle


def test_estimator_recovers_from_false_shift_detection(run_scenario):
    assert run_scenario(scanner__matrix=[32, 32], duration_s=30).metrics["error_mm_rms"] < 0.7


def test_maximum_error_limit_is_checked(run_scenario, get_failed_checks):
    result = run_scenario(events=[{"kind": "cough", "at_s": 14}], limits={"error_mm_max": 3})
    assert "worst_error" in get_failed_checks(result)


def test_slice_offset_fails_through_plane_check(run_scenario, get_failed_checks):
    result = run_scenario(scanner__plane={"offset_mm": [0, 2, 0]})
    assert result.metrics["through_plane_mm_rms"] == pytest.approx(2 / np.hypot(1, 0.3), rel=0.1)
    assert "through_plane" in get_failed_checks(result)


@pytest.mark.parametrize(
    ("error_type", "expected_error"),
    [(ZeroDivisionError, hil.RunAbortedError), (KeyboardInterrupt,) * 2],
)
def test_exception_turns_beam_off_and_saves_aborted_run(
    tmp_path, monkeypatch, read_csv_rows, error_type, expected_error
):
    original_at = AdaptivePredictor.at

    def raise_after_13_5_s(self, time_ns):
        if time_ns > 13.5e9:
            assert json.loads((tmp_path / "summary.json").read_text())["verdict"] == "aborted"
            assert len(read_csv_rows(tmp_path / "frames.csv")) > 120  # written during the run
            raise error_type
        return original_at(self, time_ns)

    monkeypatch.setattr(AdaptivePredictor, "at", raise_after_13_5_s)
    with pytest.raises(expected_error):
        hil.run("liver-hifu", out=tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["verdict"], summary["metrics"]["simulated_s"]) == ("aborted", 13.49)
    assert error_type.__name__ in summary["notes"][-1]
    with h5py.File(tmp_path / "run.h5") as file:
        assert file["device/beam_on"][-2:].tolist() == [True, False]
    assert "ABORTED" in (tmp_path / "report.html").read_text()


def test_homogeneous_centre_of_large_lesion_is_tracked(run_scenario):
    assert run_scenario(anatomy__lesion_diameter_mm=50).metrics["error_mm_rms"] < 1
