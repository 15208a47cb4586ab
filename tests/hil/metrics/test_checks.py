"""Runs that must not pass, and limits that must not be ignored."""

import time

import pytest
import yaml

import hil
from hil.cli.app import main

QUICK = {"estimator__kind": "truth", "scanner__matrix": [32, 32], "learning__duration_s": 3}


def get_statuses(result):
    return {check.name: check.status for check in result.checks}


@pytest.mark.parametrize(("by_ms", "min_latency_ms"), [(2000, 2060), (60_000, 5900)])
def test_latency_counts_a_frame_that_is_overtaken_or_still_in_transit(
    run_scenario, by_ms, min_latency_ms
):
    late = {"kind": "late-frames", "at_s": 6, "duration_s": 0.1, "by_ms": by_ms}
    result = run_scenario(**QUICK, faults=[late], limits__end_to_end_ms=100)
    assert result.metrics["latency_ms_max"] == pytest.approx(min_latency_ms, rel=0.03)
    assert get_statuses(result)["latency"] == get_statuses(result)["end_to_end"] == "fail"


def test_latency_median_is_not_lowered_by_superseded_frames(run_scenario):
    assert run_scenario(**QUICK, processing__budget_ms=250).metrics["latency_ms_p50"] >= 310


def test_lost_frames_are_reported_beside_the_checks(tmp_path, capsys):
    faults = "faults=[{kind: lost-frames, at_s: 11.25, duration_s: 0.3}]"
    main(["run", "liver-hifu", "--set=duration_s=1", f"--set={faults}", f"--out={tmp_path}"])
    assert "3 were lost" in capsys.readouterr().out


class SlowController:
    """Sleeps for `sleep_s` in every `interval`-th step."""

    class Options(hil.Options):
        sleep_s: float
        interval: int

    def __init__(self, options):
        self.options, self.step_count = options, 0

    def plan(self, path_mm):
        return path_mm.mean(axis=0)

    def step(self, now_ns, outlook, readback):
        self.step_count += 1
        time.sleep(self.options.sleep_s * (self.step_count % self.options.interval == 0))
        return hil.Aim(outlook.forecast.position_mm, True)


@pytest.mark.parametrize(
    ("sleep_s", "interval", "check"), [(0.012, 1, "compute_tick"), (0.3, 100, "compute_load")]
)
def test_controller_that_cannot_run_in_real_time_fails(run_scenario, sleep_s, interval, check):
    controller = {"kind": SlowController, "sleep_s": sleep_s, "interval": interval}
    result = run_scenario(**QUICK, controller=controller, processing__budget_ms=25, duration_s=1)
    assert get_statuses(result)[check] == result.verdict == "fail"


def test_peak_over_90_c_fails_and_is_shown(tmp_path, capsys):
    power = "power={kind: constant, power_w: 600, max_w: 600, too_hot_c: 70}"
    settings = ["--set=duration_s=1", f"--set={power}", f"--out={tmp_path}"]
    assert main(["run", "liver-hifu", *settings]) == 1
    result = hil.load(tmp_path).result
    assert get_statuses(result)["peak_temperature"] == "fail"
    assert f"peaked at {37 + result.metrics['peak_rise_c']:.1f} °C" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("power", "check", "status"),
    [
        ({"kind": "dose", "power_w": 5}, "delivery", "fail"),
        ({"kind": "dose"}, "delivery", "pass"),
        ({"kind": "pid", "max_w": 2, "ramp_s": 1}, "set_point", "fail"),
    ],
)
def test_undelivered_heating_prescription_fails(run_scenario, power, check, status):
    result = run_scenario(power=power, duration_s=4 if status == "fail" else 60)
    assert get_statuses(result)[check] == status


@pytest.mark.parametrize(
    ("scenario", "key"),
    [
        *[
            ("liver-hifu", key)
            for key in (
                "gamma_pass_rate",
                "exposure_excess_cm2",
                "heating_efficiency",
                "target_coverage",
                "temperature_error_c_rms",
                "peak_temperature_c",
                "stage_mm_rms",
                "reference_coverage",
                "lateness_ms",
            )
        ],
        *[("recorded-hifu", key) for key in ("error_mm_max", "error_mm_rms")],
        ("live-hifu", "through_plane_mm_rms"),
    ],
)
def test_stated_limit_that_cannot_be_assessed_is_refused(scenario, key, tmp_path):
    (path := tmp_path / "own.yaml").write_text(f"extends: {scenario}\nlimits: {{{key}: 0.99}}")
    for arguments in ((path,), (scenario, {f"limits.{key}": 0.99})):
        with pytest.raises(hil.InputError, match=f"limits.{key}: 0.99 cannot be assessed"):
            hil.run(*arguments, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_inherited_limit_is_not_assessed_and_its_saved_scenario_runs_again(run_scenario):
    result = run_scenario("liver-mlc", **QUICK, device={"kind": "mock-hifu"}, duration_s=1)
    assert get_statuses(result)["exposure"] == "not-assessed"
    again = run_scenario(result.folder / "scenario.yaml", duration_s=1)
    assert again.metrics["error_mm_rms"] == result.metrics["error_mm_rms"]


def test_limit_added_to_a_resolved_scenario_is_refused_unless_0_3_saved_it(tmp_path):
    data = yaml.safe_load(hil.show("liver-hifu"))
    data["limits"]["gamma_pass_rate"] = 0.99
    (path := tmp_path / "edited.yaml").write_text(yaml.safe_dump(data))
    with pytest.raises(hil.InputError, match="cannot be assessed"):
        hil.show(path)
    del data["limits"]["peak_temperature_c"]
    path.write_text(yaml.safe_dump(data))
    assert "gamma_pass_rate: null" in hil.show(path)


def test_latency_test_does_not_alias_a_long_beam_on_delay(run_scenario):
    """The leaves need most of a step to return, so the gate reopens over half a period late."""
    device = {"kind": "mock-mlc", "beam_on_delay_ms": 200}
    settings = {"breathing__steps_from_s": 12, "scanner__frame_rate_hz": 4, "duration_s": 12}
    metrics = run_scenario("latency-test", **settings, device=device).metrics
    assert metrics["beam_on_delay_ms"] == pytest.approx(1150, abs=30)
    assert metrics["missed_steps"] == 0


def test_latency_test_counts_steps_on_which_the_beam_never_came_on(run_scenario):
    lost = {"kind": "lost-frames", "at_s": 12.5, "duration_s": 4}
    result = run_scenario(
        "latency-test", **QUICK, breathing__steps_from_s=8, duration_s=18, faults=[lost]
    )
    assert result.metrics["beam_on_steps_missed"] == 2
    assert get_statuses(result)["gate_steps"] == "fail"


def test_tilt_from_the_true_motion_is_stated(run_scenario):
    result = run_scenario(**QUICK, duration_s=1, report=True)
    saved = hil.load(result.folder).scenario
    for data in (saved, yaml.safe_load(hil.show("liver-hifu"))):
        assert abs(data["scanner"]["plane"]["tilt_deg"]) == pytest.approx(16.7, abs=0.01)
    assert "16.7°, chosen from the true motion" in (result.folder / "report.html").read_text()
    assert not run_scenario(**QUICK, duration_s=1, scanner__plane={"tilt_deg": 0}).notes[1:]
