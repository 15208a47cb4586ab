import json
from pathlib import Path

import numpy as np
import pytest

import hil
from hil.studies.execution.jobs import WORKER_DIED, AbortCause, JobOutcome
from hil.studies.tuning.search import ParameterSearch, SearchRange, TrialScore

PI_SERVO = {"servo.kind": "pi"}
GAINS = {"servo.gain": (0, 10), "servo.integral_per_s": (0, 40)}
GAIN = {"servo.gain": (0, 10)}


def make_outcome(error_mm, duty_cycle=1.0):
    checks = {"error": (error_mm, 99), "duty_cycle": (duty_cycle, 0.95)}
    metrics = {"error_mm_rms": error_mm, "duty_cycle": duty_cycle}
    return JobOutcome(metrics, ["duty_cycle"] * (duty_cycle < 0.95), checks)


def compute_bowl(data, seed):
    """The minimum is at a gain of 3 and an integral gain of 25."""
    servo = data["servo"]
    return make_outcome(1 + np.hypot(servo["gain"] - 3, (servo["integral_per_s"] - 25) / 4))


@pytest.fixture
def run_tune(tmp_path, monkeypatch):
    """Tune a PI servo in this process, without rendering the report."""
    monkeypatch.setattr("hil.studies.results.write_page", lambda *arguments, **content: None)

    def run_tune(vary=GAIN, overrides=PI_SERVO, **options):
        options = {"seeds": 1, "workers": 0, "out": tmp_path / "out"} | options
        return hil.tune("liver-hifu", vary, overrides, **options)

    return run_tune


def test_tune_finds_offset_that_cancels_known_bias(short_run, tmp_path):
    class Biased:
        class Options(hil.Options):
            offset_mm: float = 0

        def __init__(self, options):
            self.offset_mm = np.array([options.offset_mm - 1.3, 0, 0])

        def plan(self, path_mm):
            return path_mm.mean(0)

        def step(self, now_ns, outlook, readback):
            return hil.Aim(outlook.forecast.position_mm + self.offset_mm, True)

    still = {"kind": "sinusoid", "amplitude_mm": 0.01, "period_s": 2}
    overrides = short_run | {"controller.kind": Biased, "breathing": still, "duration_s": 0.3}
    overrides["limits.duty_cycle"] = 0.5
    options = {"trials": 20, "seeds": 1, "holdout": 2, "workers": 0, "out": tmp_path}
    result = hil.tune("liver-hifu", {"controller.offset_mm": (-4, 4)}, overrides, **options)
    assert result.values["controller.offset_mm"] == pytest.approx(1.3, abs=0.08)
    assert result.held_out.untuned.means["error_mm_rms"].value == pytest.approx(1.3, abs=0.05)
    assert (result.passed, result.held_out.untuned.tally.passed) == (True, 0)
    assert "2 held-out seeds (with breathing that was tuned on)" in result.headline
    assert "tuning lowered error_mm_rms from 1.3" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("seed", range(10))
def test_search_finds_random_optimum_within_bounds(seed):
    ranges = [SearchRange("a", -5, 5), SearchRange("b", 0.01, 100), SearchRange("c", 0, 9, True)]
    fractions = np.random.default_rng(seed).random(3)
    optimum = [r.compute_value(f) for r, f in zip(ranges, fractions, strict=True)]

    def compute_distance(values):
        pairs = zip(ranges, values, optimum, strict=True)
        return np.linalg.norm([r.compute_fraction(a) - r.compute_fraction(b) for r, a, b in pairs])

    search = ParameterSearch(
        ranges, lambda batch: [TrialScore(0, 0, compute_distance(v)) for v in batch], seed
    )
    assert compute_distance(search.find_best_values(150)) < 0.06
    assert len(search.scores) == 150
    assert all(-5 <= a <= 5 and 0.01 <= b <= 100 and c in range(10) for a, b, c in search.scores)


def test_tune_stops_at_limit_that_binds(mock_runs, run_tune):
    def compute_outcome(data, seed):
        gain = data["servo"]["gain"]
        return make_outcome(10 - gain, duty_cycle=1 - 0.0125 * gain)  # 0.95 at a gain of 4

    mock_runs(compute_outcome)
    result = run_tune()
    assert 3.8 < result.values["servo.gain"] <= 4
    assert result.passed
    assert "Its duty cycle is 95 %, against 99 %." in result.headline


def test_tune_reports_overfitting_on_held_out_seeds(mock_runs, run_tune):
    jobs = mock_runs(
        lambda data, seed: make_outcome(20 + data["servo"]["gain"] * (1 if seed else -1))
    )
    result = run_tune(trials=14)
    assert "tuning raised error_mm_rms" in result.headline
    assert "which is worse" in result.headline
    assert (result.training.seeds, result.held_out.seeds) == ([0], [1, 2, 3, 4, 5])
    held_out_gains = {job.variant.data["servo"]["gain"] for job in jobs if job.seed}
    assert held_out_gains == {1, result.values["servo.gain"]}
    assert [row["strategy"] for row in result.rows()] == ["untuned"] * 5 + ["tuned"] * 5


def test_tune_holds_out_last_traces(mock_runs, run_tune, tmp_path):
    traces = [tmp_path / name for name in "abcde"]
    for trace in traces:
        trace.touch()
    jobs = mock_runs(compute_bowl)
    result = run_tune(overrides=PI_SERVO | {"breathing.axes": "S"}, traces=traces, trials=8)
    assert (result.training.cases, result.held_out.cases) == (list("abc"), list("de"))
    runs = [(Path(job.variant.data["breathing"]["file"]).name, job.seed) for job in jobs]
    assert [runs.count((name, 0)) for name in "abcde"] == [8, 8, 8, 0, 0]
    assert "2 held-out traces, " in result.headline


def test_tune_resumes_and_extends_without_repeating_runs(mock_runs, run_tune, tmp_path):
    jobs = mock_runs(compute_bowl)
    expected = run_tune(GAINS, out=tmp_path / "whole")
    assert list(expected.values.values()) == [pytest.approx(3, abs=0.3), pytest.approx(25, abs=1.2)]
    jobs.clear()

    def raise_interrupt(fraction):
        if fraction > 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_tune(GAINS, trials=30, progress=raise_interrupt)
    run_tune(GAINS, trials=30)
    assert run_tune(GAINS).values == expected.values
    assert (tmp_path / "out/trials.csv").read_text() == (tmp_path / "whole/trials.csv").read_text()
    assert len({job.run_id for job in jobs}) == len(jobs)
    with pytest.raises(hil.InputError, match="different study"):
        run_tune(GAINS, metric="error_mm_p95")


def test_tune_keeps_untuned_values_if_none_is_better(mock_runs, run_tune):
    mock_runs(lambda data, seed: make_outcome(1))
    result = run_tune(trials=5)
    assert result.values == {"servo.gain": 1}
    assert result.headline == "PASS liver-hifu: No trial was better than the untuned scenario."


def test_tune_fails_if_no_trial_passes(mock_runs, run_command, tmp_path):
    mock_runs(lambda data, seed: make_outcome(1, data["estimator"]["modes"] / 10))
    exit_code, stdout, _ = run_command("tune", "liver-hifu", "--vary=estimator.modes=2..4")
    assert exit_code == 1
    assert stdout.startswith("FAIL liver-hifu: No trial passed every check")
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert (summary["values"], summary["trial_count"]) == ({"estimator.modes": 4}, 3)
    assert "estimator.modes is at its upper bound" in stdout


@pytest.mark.parametrize(
    ("failure", "verdict"),
    [(JobOutcome(abort_cause=AbortCause.SCENARIO), "pass"), (WORKER_DIED, "aborted")],
)
def test_trial_with_aborted_run_is_never_chosen(failure, verdict, mock_runs, run_tune):
    def compute_outcome(data, seed):
        gain = data["servo"]["gain"]
        return failure if gain > 5 and seed == 1 else make_outcome(gain)

    mock_runs(compute_outcome)
    result = run_tune(goal="max", seeds=2, trials=14)
    assert (4 < result.values["servo.gain"] <= 5, result.verdict) == (True, verdict)
    assert "had an aborted run" in result.notes[0]


def test_tune_refuses_metric_that_no_run_has(mock_runs, run_tune):
    mock_runs(compute_bowl)
    with pytest.raises(hil.InputError, match="first 9 trials has gamma_pass_rate"):
        run_tune(metric="gamma_pass_rate")


@pytest.mark.parametrize(
    ("vary", "options", "message"),
    [
        ({}, {}, "1 to 8 keys"),
        ({"servo.gain": "1,2,3"}, {}, r"such as 0\.\.10"),
        ({"servo.gain": "0...5"}, {}, r"such as 0\.\.10"),
        ({"servo.gain": "12"}, {}, r"such as 0\.\.10"),
        ({"servo.gain": "5..1"}, {}, "increasing"),
        ({"servo.gain": "0..inf"}, {}, "finite"),
        ({"servo.gain": "0..1000"}, {}, "less than or equal to 100"),
        ({"servo.gian": "0..1"}, {}, "did you mean gain"),
        ({"sevro.gain": "0..1"}, {}, "no such key"),
        ({"estimator.relearn": "0..1"}, {}, "only numbers"),
        ({"limits.duty_cycle": "0.1..1"}, {}, "change the test"),
        (GAIN, {"metric": "error_rms"}, "did you mean error_mm_rms"),
        (GAIN, {"metric": "wall_s"}, "computer's load"),
        (GAIN, {"goal": "low"}, "min or max"),
        (GAIN, {"trials": 0}, "`trials`"),
        (GAIN, {"holdout": 0}, "`holdout`"),
        (GAIN, {"cases": {"a": {"servo.gain": 1}}}, "do not also tune it"),
    ],
)
def test_invalid_tuning_is_refused_before_anything_is_written(
    vary, options, message, run_tune, tmp_path
):
    with pytest.raises(hil.InputError, match=message):
        run_tune(vary, **options)
    assert not (tmp_path / "out").exists()
