"""`hil.ClosedLoop`: stepping, events, plug-in instances and the end of a run."""

from collections import Counter

import numpy as np
import pytest

import hil
from hil.metrics.registry import get_metrics

QUICK = {"duration_s": 2, "learning.duration_s": 3}
TREATMENT_START_NS = 4_011_500_000


def select_seeded(metrics):
    """Return the metrics that do not depend on the host."""
    declarations = get_metrics()
    return {k: v for k, v in metrics.items() if not declarations[k].is_host_dependent}


class CountingController:
    def __init__(self, fail_at_ns=np.inf):
        self.step_count, self.fail_at_ns = 0, fail_at_ns

    def plan(self, path_mm):
        return path_mm.mean(axis=0)

    def step(self, now_ns, outlook, readback):
        self.step_count += 1
        if now_ns >= self.fail_at_ns:
            raise ZeroDivisionError
        return hil.Aim(outlook.forecast.position_mm, True)


@pytest.mark.parametrize(
    ("scenario", "overrides"),
    [
        ("liver-hifu", {}),
        ("liver-ablation", {"device.kind": "serial-hifu"}),
        ("liver-mlc", {"aperture.mu": 5}),
        ("liver-mlc", {"stage.kind": "mock", "forecast.horizon_ms": 200}),
    ],
)
def test_stepped_run_gives_the_metrics_of_run(scenario, overrides, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    overrides = QUICK | overrides
    hil.run(scenario, overrides, out="compiles", report=False)
    expected = hil.run(scenario, overrides, seed=5, out="run", report=False)
    rng = np.random.default_rng(0)
    with hil.ClosedLoop(scenario, overrides, seed=5) as loop:
        while not loop.is_finished:
            loop.step()
            loop.run_until(loop.now_ns + rng.integers(-5_000_000, 30_000_000))
    assert select_seeded(loop.result.metrics) == select_seeded(expected.metrics)
    assert loop.result.verdict != "aborted"
    assert loop.result.folder is None
    assert sorted(path.name for path in tmp_path.iterdir()) == ["compiles", "run"]


def test_step_advances_one_tick_and_sends_its_command():
    commands = []
    with hil.ClosedLoop("liver-hifu", QUICK | {"control.tick_ms": 20}) as loop:
        loop.subscribe(commands.append, hil.CommandSent)
        for _ in range(3):
            loop.step()
        assert (loop.now_ns, loop.phase) == (60_000_000, hil.LoopPhase.LEARNING)
    assert [event.time_ns for event in commands] == [0, 20_000_000, 40_000_000]
    assert not any(event.command.beam_on for event in commands)


def test_events_are_typed_ordered_and_agree_with_the_record():
    events = []
    with hil.ClosedLoop("liver-hifu", QUICK) as loop:
        loop.subscribe(events.append)
        loop.run_until(np.inf)
    counts, recorded = Counter(map(type, events)), loop.recorded_run
    assert [event.time_ns for event in events] == sorted(event.time_ns for event in events)
    assert [event for event in events if isinstance(event, hil.PhaseChanged)] == [
        (TREATMENT_START_NS, "treatment"),
        (TREATMENT_START_NS + 2 * 10**9, "finished"),
    ]
    assert counts[hil.FrameAcquired] == loop.result.metrics["frames"] == 60
    assert counts[hil.FrameProcessed] == np.isfinite(recorded.frames["z_mm"]).sum()
    assert counts[hil.ReadbackReceived] == len(recorded.beam.time_ns)
    assert counts[hil.ModelLearned] == counts[hil.TreatmentPlanned] == 1


@pytest.mark.parametrize("key", ["controller", "controller.kind"])
def test_plugin_instance_is_used_and_keeps_its_state(key):
    controller = CountingController()
    with hil.ClosedLoop("liver-hifu-gated", QUICK | {key: controller}) as loop:
        loop.run_until(np.inf)
    assert loop.components.controller is controller
    assert controller.step_count == 200 + 19  # ticks and frames


def test_scenario_dict_is_not_modified_and_takes_a_class():
    scenario = {"extends": "liver-hifu", "controller": {"kind": CountingController}}
    with hil.ClosedLoop(scenario, QUICK) as loop:
        loop.run_until(np.inf)
    assert loop.components.controller.step_count == 219
    assert loop.scenario.limits.error_mm_rms == 0.5
    assert scenario == {"extends": "liver-hifu", "controller": {"kind": CountingController}}


def test_leaving_early_turns_the_beam_off_and_never_passes():
    with hil.ClosedLoop("liver-hifu", QUICK) as loop:
        loop.run_until(5 * 10**9)
    assert loop.result.verdict == "aborted"
    assert loop.result.metrics["simulated_s"] == 5
    assert loop.recorded_run.beam.on[-4:].tolist() == [True, True, True, False]


def test_caught_exception_still_finishes_the_run_with_the_beam_off():
    with hil.ClosedLoop("liver-hifu", QUICK | {"controller": CountingController(5e9)}) as loop:
        with pytest.raises(ZeroDivisionError):
            loop.run_until(np.inf)
        assert loop.is_finished
    assert loop.result.verdict == "aborted"
    assert not loop.recorded_run.beam.on[-1]


def test_subscriber_that_keeps_raising_cannot_leave_the_beam_on():
    def raise_after_5_s(event):
        if event.time_ns > 5e9:
            raise KeyError("subscriber")

    loop = hil.ClosedLoop("liver-hifu", QUICK)
    loop.subscribe(raise_after_5_s)
    with pytest.raises(KeyError, match="subscriber"), loop:
        loop.run_until(np.inf)
    assert loop.recorded_run.beam.on.any()
    assert not loop.recorded_run.beam.on[-1]


def test_use_outside_the_context_is_refused():
    loop = hil.ClosedLoop("liver-hifu", QUICK)
    with pytest.raises(RuntimeError, match="inside its `with`"):
        loop.step()
    with loop, pytest.raises(RuntimeError, match="after its `with`"):
        _ = loop.result
    assert (loop.result.verdict, loop.result.metrics) == ("aborted", {})
    with pytest.raises(RuntimeError, match="only once"), loop:
        pass


def test_error_in_a_python_call_gives_the_value_and_names_no_flag():
    with pytest.raises(hil.InputError, match=r"`overrides`: transport\.loss: 7 is not") as raised:
        hil.ClosedLoop("liver-hifu", {"transport.loss": 7})
    assert "--" not in str(raised.value)


def test_plugin_given_as_a_whole_section_survives_an_override_of_that_section():
    loop = hil.ClosedLoop({"controller": CountingController}, {"controller": {}})
    assert loop.scenario.controller.cls is CountingController


def test_study_takes_a_scenario_dict_that_holds_a_class(tmp_path):
    scenario = {"extends": "liver-hifu", "controller": CountingController}
    (row,) = hil.sweep(scenario, {}, QUICK, workers=0, out=tmp_path).rows()
    with hil.ClosedLoop(scenario, QUICK) as loop:
        loop.run_until(np.inf)
    assert float(row["error_mm_rms"]) == pytest.approx(loop.result.metrics["error_mm_rms"])
