"""Runs with transport stages, distributions of delay, a scanner clock and latency limits."""

import numpy as np
import pytest
import yaml

import hil
from hil.metrics.checks import format_check
from hil.metrics.latency_stages import compute_frame_stages, summarize_stages
from hil.studies.commissioning import summarize_commissioning

QUICK = {
    "duration_s": 2,
    "learning": {"duration_s": 2.5, "budget_ms": 300},
    "scanner__matrix": [32, 32],
    "estimator__kind": "truth",
    "predictor__kind": "hold",
}


def make_stage(name, delay_ms=2, **keys):
    return {"name": name, "delay": {"kind": "constant", "delay_ms": delay_ms}} | keys


@pytest.fixture
def make_replay(tmp_path):
    def make_replay(delays_ms, name="delays"):
        (path := tmp_path / f"{name}.csv").write_text("\n".join(map(str, ["delay_ms", *delays_ms])))
        return {"kind": "measured", "file": path, "order": "replay"}

    return make_replay


@pytest.fixture
def load_run(run_scenario):
    return lambda *scenario, **settings: hil.load(
        run_scenario(*scenario, **QUICK | settings).folder
    )


def get_check(run, name):
    return next(check for check in run.result.checks if check.name == name)


def summarize_run(run):
    breakdown = summarize_stages([compute_frame_stages(run.record)], run.scenario["limits"])
    return breakdown, {stage.name: stage for stage in breakdown.stages}


def test_burst_queues_at_a_serial_stage_and_is_attributed_to_it(load_run, make_replay):
    delay = make_replay([10, 130, 110, 10, *[10] * 16])
    stages = [make_stage("recon", delay=delay, serial=True), make_stage("network")]
    run = load_run(transport__stages=stages)
    delays_ms, metrics = run.stage_delays_ms, run.result.metrics
    assert delays_ms["transport: recon (queue)"][:5].tolist() == [0, 0, 30, 40, 0]
    assert sum(list(delays_ms.values())[:-1])[:5].tolist() == [67, 187, 197, 107, 67]
    assert metrics["latency_over_limit_fraction"] == 3 / len(delays_ms["device"])
    assert metrics["latency_over_limit_fraction_ci95_high"] > 0.5
    assert metrics["transport_wait_ms_mean"] == pytest.approx(70 / len(delays_ms["device"]))
    breakdown, stages = summarize_run(run)
    assert stages["transport: recon"].late_frame_fraction == 2 / 3
    assert stages["transport: recon (queue)"].late_frame_fraction == 1 / 3
    assert stages["acquisition"].late_time_fraction == pytest.approx(150 / (187 + 197 + 107))
    assert not breakdown.is_late_at_medians
    assert run.compute_metrics().items() <= metrics.items()
    assert "transport.stages.recon.delay.file" in run.result.inputs


def test_serial_stage_serves_frames_in_the_order_of_arrival(load_run, make_replay):
    """Frame 1 overtakes frame 0 in the first stage, and leaves the second 10 ms after 0 arrives."""
    first = make_stage("first", delay=make_replay([130, *[0] * 30]))
    run = load_run(transport__stages=[first, make_stage("second", 40, serial=True)])
    delays_ms = run.stage_delays_ms
    assert delays_ms["transport: second (queue)"][:3].tolist() == [10, 0, 0]
    assert np.isnan(delays_ms["processing"][0])
    assert any("replays at most 20 of 31 rows" in note for note in run.result.notes)


def test_overloaded_stage_fails_with_a_note_and_counts_frames_in_transit(load_run):
    run = load_run(transport__stages=[make_stage("recon", 150, serial=True)], target__frame=20)
    assert run.result.metrics["latency_over_limit_fraction"] == 1
    assert any("Its queue grows" in note for note in run.result.notes)
    assert summarize_run(run)[0].is_late_at_medians


def test_stages_add_up_to_the_latency_under_loss_and_faults(load_run):
    delay = {"kind": "log-normal", "median_ms": 40, "sigma": 1}
    stages = [make_stage("a", delay=delay), make_stage("b", delay=delay, serial=True)]
    run = load_run(
        transport={"stages": stages, "loss": 0.2},
        processing__delay=delay,
        faults=[{"kind": "late-frames", "at_s": 4, "by_ms": 70}],
        duration_s=6,
    )
    delays = compute_frame_stages(run.record)
    stages_ms = np.array(list(delays.stages_ms.values()))
    assert np.nansum(stages_ms[:-1], axis=0) == pytest.approx(delays.latency_ms)
    assert np.nanmin(stages_ms) > -1e-9
    assert delays.stages_ms["transport (other)"].max() == pytest.approx(70)


@pytest.mark.parametrize("scenario", ["liver-hifu", "liver-mlc"])
def test_constant_distributions_equal_the_plain_keys(load_run, scenario):
    constant = make_stage("network", 23)["delay"]
    plain = load_run(
        scenario,
        transport={"delay_ms": 23, "jitter_ms": 0},
        processing__budget_ms=23,
        device__delay_ms=23,
    )
    staged = load_run(
        scenario,
        transport__stages=[make_stage("network", 23)],
        processing__delay=constant,
        device__delay=constant,
    )
    assert staged.result.metrics["error_mm_rms"] == plain.result.metrics["error_mm_rms"]
    np.testing.assert_array_equal(staged.frames["acted_ns"], plain.frames["acted_ns"])


@pytest.mark.parametrize(
    "device", [{"update_rate_hz": 1000}, {"kind": "mock-mlc", "cycle_ms": 1}], ids=["hifu", "mlc"]
)
def test_each_frame_takes_its_row_of_processing_and_device_delay(load_run, make_replay, device):
    run = load_run(
        transport__jitter_ms=0,
        processing__delay=make_replay([3, 9, 4], "processing"),
        device=device | {"delay": make_replay([60, 5, 20, 8])},
        limits__end_to_end_ms=100,
    )
    # The first frame is the last of the learning phase, which arrives as the treatment starts.
    assert run.stage_delays_ms["processing"][1:5].tolist() == [3, 9, 4, 3]
    assert run.stage_delays_ms["device"][1:6].tolist() == [60, 5, 20, 8, 60]
    assert summarize_run(run)[1]["device"].late_frame_fraction == 1
    assert run.result.metrics["end_to_end_over_limit_fraction"] == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize(
    "device", [{"update_rate_hz": 1000}, {"kind": "mock-mlc", "cycle_ms": 1}], ids=["hifu", "mlc"]
)
def test_slow_device_command_is_not_overtaken_by_later_frames(load_run, make_replay, device):
    run = load_run(
        transport__jitter_ms=0,
        device=device | {"delay": make_replay([10, 400, *[10] * 18])},
        limits__end_to_end_ms=250,
    )
    assert run.stage_delays_ms["device"][1:7].tolist() == [10, 400, 300, 200, 100, 10]
    assert (get_check(run, "end_to_end").value, run.result.verdict) == (465, "fail")
    assert "latency_over_limit_fraction_table_rows" not in run.result.metrics


def test_unfinished_late_frames_count_in_the_percentile_and_the_stages(load_run):
    """A complete frame is later than every lower bound, and 7 frames are in transit at the end."""
    faults = [
        {"kind": "late-frames", "at_s": at_s, "duration_s": duration_s, "by_ms": 900}
        for at_s, duration_s in ((3, 0.1), (4.1, 5))
    ]
    run = load_run(faults=faults, limits__latency_percentile=90)
    metrics, breakdown = run.result.metrics, summarize_run(run)[0]
    assert (breakdown.late_frame_count, get_check(run, "latency").status) == (8, "fail")
    assert metrics["latency_over_limit_fraction"] == 8 / breakdown.frame_count
    assert metrics["end_to_end_ms_judged"] >= metrics["latency_ms_judged"]
    assert "Over the latency limit: 42.11 % of" in run.result.format_highlights()[-1]
    run = load_run(faults=faults, limits={"latency_ms": 2000, "end_to_end_ms": 100})
    assert summarize_run(run)[0].late_frame_count == 8
    delays = {0: compute_frame_stages(run.record)}
    assert summarize_commissioning(delays, run.scenario).worst_frame.status == "dropped"


def test_small_table_widens_the_interval_of_a_run_and_of_pooled_seeds(load_run, make_replay):
    delay = make_replay([4]) | {"order": "resample"}
    run = load_run(processing__delay=delay)
    assert run.compute_metrics()["latency_over_limit_fraction_ci95_high"] == pytest.approx(0.975)
    assert "measured table of 1 row(s)" in run.result.format_highlights()[-1]
    delays = dict.fromkeys(range(3), compute_frame_stages(run.record))
    finding = summarize_commissioning(delays, run.scenario).list_findings()[0]
    assert finding == run.result.format_highlights()[-1]


@pytest.mark.parametrize(
    ("delay", "is_shown"),
    [(None, False), ({"kind": "log-normal", "median_ms": 4, "sigma": 0.1}, True)],
)
def test_zero_late_fraction_is_shown_only_for_a_delay_with_a_tail(load_run, delay, is_shown):
    result = load_run(processing__delay=delay, duration_s=0.5).result
    assert result.metrics["latency_over_limit_fraction"] == 0
    assert ("Over the latency limit" in result.format_highlights()[-1]) == is_shown


def test_replaying_a_run_directory_reproduces_its_delays(load_run):
    delay = {"kind": "uniform", "min_ms": 2, "max_ms": 30}
    recorded = load_run(transport__jitter_ms=20, processing__delay=delay, seed=5)
    transport, processing = (
        {"kind": "measured", "file": recorded.result.folder, "column": column, "order": "replay"}
        for column in ("transport_ms", "processing_ms")
    )
    replayed = load_run(
        transport__stages=[make_stage("rig", delay=transport)], processing__delay=processing
    )
    expected_ms, actual_ms = (
        compute_frame_stages(r.record).latency_ms for r in (recorded, replayed)
    )
    assert actual_ms[:18] == pytest.approx(expected_ms[:18])


def test_resampling_a_table_with_bursts_gets_a_note(load_run, make_replay):
    delay = make_replay(([5] * 40 + [25] * 10) * 4) | {"order": "resample"}
    assert "Set order: replay" in load_run(processing__delay=delay).result.notes[-1]


@pytest.mark.parametrize("offset_ms", [-80, 40])
def test_scanner_clock_offset_acts_as_an_unseen_delay(load_run, offset_ms):
    """A predictor that is exact but is misled by τ leaves an RMS error of √2·A·sin(ωτ/2)."""

    class SinusoidPredictor:
        def __init__(self):
            self.estimates = []

        def observe(self, estimate):
            self.estimates = [*self.estimates[-9:], estimate]
            times_ns = np.array([e.acquired_ns for e in self.estimates])
            positions_mm = [e.position_mm for e in self.estimates]
            self.weights = np.linalg.lstsq(self.compute_basis(times_ns).T, positions_mm)[0]

        def compute_basis(self, time_ns):
            phase = np.pi * time_ns / 1e9
            return np.array([np.cos(phase), np.sin(phase), np.ones_like(phase)])

        def at(self, time_ns):
            return hil.Forecast(time_ns, self.compute_basis(time_ns) @ self.weights, 0)

    run = load_run(
        breathing={"kind": "sinusoid", "amplitude_mm": 5, "period_s": 2},
        transport__scanner_clock={"offset_ms": offset_ms},
        predictor__kind=SinusoidPredictor,
        duration_s=4,
    )
    expected_mm = np.sqrt(2) * 5 * np.sin(np.pi * abs(offset_ms) / 2000)
    assert run.result.metrics["error_mm_rms"] == pytest.approx(expected_mm, rel=0.05)
    assert run.result.metrics["latency_ms_max"] < 66.5
    assert run.record.snapshots[0].time_ns == run.frames["acquired_ns"][0]


@pytest.mark.parametrize(("percentile", "value_ms"), [(None, 95), (100, 95), (90, 65)])
def test_latency_is_judged_on_the_chosen_percentile(load_run, make_replay, percentile, value_ms):
    stages = [make_stage("recon", delay=make_replay([10, 40, *[10] * 18]))]
    checks = load_run(transport__stages=stages, limits__latency_percentile=percentile).result.checks
    (check,) = (check for check in checks if check.name == "latency")
    assert (check.value, check.status) == (value_ms, "pass" if value_ms <= 80 else "fail")
    assert format_check(check, False)[0].endswith(str(percentile or "maximum"))


def test_lag_is_judged_on_its_mean_and_the_gate_on_its_slowest_step(load_run):
    limits = {"effective_lag_ms": 130, "beam_off_delay_ms": 50, "beam_on_delay_ms": 300}
    breathing = {"period_s": 2, "steps_from_s": 8}
    result = load_run("latency-test", breathing=breathing, limits=limits, duration_s=11).result
    checks = {check.name: (check.value, check.status) for check in result.checks}
    assert checks["effective_lag"] == (pytest.approx(126, abs=1), "pass")
    assert checks["beam_off_delay"] == (result.metrics["beam_off_delay_ms_max"], "fail")
    assert checks["beam_on_delay"] == (result.metrics["beam_on_delay_ms_max"], "pass")


def test_aperture_lag_of_fast_leaves_is_the_logged_latency_plus_the_hold(load_run):
    device = {"cycle_ms": 5, "speed_mm_per_s": 10_000, "acceleration_mm_per_s2": 1_000_000}
    breathing = {"kind": "sinusoid", "amplitude_mm": 5, "period_s": 3}
    metrics = load_run("liver-mlc", device=device, breathing=breathing, duration_s=6).result.metrics
    assert metrics["aperture_lag_ms"] == pytest.approx(metrics["end_to_end_ms_p50"] + 50, abs=6)
    assert "aperture_lag_ms" not in load_run("liver-mlc", controller__kind="static").result.metrics


def test_stages_override_inherited_keys_and_are_addressed_by_name(tmp_path):
    stages = [make_stage("recon", delay={"kind": "measured", "file": "t.csv"}), make_stage("net")]
    scenario = {"extends": "mr-linac-mlc", "transport": {"stages": stages}}
    (path := tmp_path / "rig.yaml").write_text(yaml.safe_dump(scenario))
    overrides = {"transport.stages.net.delay.delay_ms": 7, "device.delay": stages[1]["delay"]}
    path.write_text(text := hil.show(path, overrides))
    recon, network = yaml.safe_load(text)["transport"]["stages"]
    assert (recon["delay"]["file"], network["delay"]["delay_ms"]) == (str(tmp_path / "t.csv"), 7)
    assert hil.show(path) == text
    with pytest.raises(hil.InputError, match="no stage 'nett'; did you mean net"):
        hil.show(path, {"transport.stages.nett.serial": True})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"transport": {"stages": [make_stage("a")], "delay_ms": 10}}, "delay_ms: is replaced"),
        ({"transport": {"stages": [make_stage("a")], "jitter_ms": 0}}, "jitter_ms: is replaced"),
        ({"device": {"delay": make_stage("a")["delay"], "delay_ms": 1}}, "delay_ms: is replaced"),
        ({"processing": {"delay": make_stage("a")["delay"], "charge": "measured"}}, "contradicts"),
        ({"device": {"kind": "serial-hifu", "delay": {}}}, "device.delay: needs a mock"),
        ({"transport.stages": []}, "give 1 to 12 stages"),
        ({"transport.stages": [make_stage("a")] * 2}, "a is given twice"),
        ({"transport.stages": [make_stage("<a>")]}, "stages.0.name: '<a>' is not allowed"),
        ({"transport.stages": [make_stage("a", delay=5)]}, "stages.0.delay: write it as a section"),
        ({"processing.delay": {"kind": "lognormal"}}, "did you mean log-normal"),
        ({"processing.delay": {"kind": "uniform", "min_ms": 2, "max_ms": 1}}, "at least min_ms"),
        ({"processing.delay": {"kind": "normal", "mean_ms": 2}}, "delay.sd_ms: is missing"),
        ({"limits.effective_lag_ms": 100}, "needs breathing.kind: sine-and-steps"),
        ({"breathing.kind": "sine-and-steps", "limits.beam_on_delay_ms": 1}, "needs controller"),
    ],
)
def test_invalid_delays_and_limits_are_refused(overrides, message):
    with pytest.raises(hil.InputError, match=message):
        hil.show("liver-hifu", overrides)
