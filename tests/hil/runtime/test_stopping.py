"""However a run ends, the beam goes off, or the run does not pass."""

import time

import numpy as np
import pytest

import hil

QUICK = {"duration_s": 2, "learning.duration_s": 3, "scanner.matrix": [32, 32]}
QUICK |= {"estimator.kind": "truth"}


class LossyHifu(hil.HifuDriver):
    """Acts at once, but ignores the first `lost_stop_count` commands that turn its beam off."""

    update_period_ns = 10_000_000

    def __init__(self, lost_stop_count):
        self.steering_range = hil.SteeringRange(np.zeros(3), np.full(3, 500.0))
        self.lost_stop_count, self.sequence, self.is_on = lost_stop_count, -1, False
        self.readbacks = [hil.HifuReadback(0, -1, np.zeros(3), False)]

    def acts_at(self, now_ns):
        return now_ns

    def send(self, now_ns, command):
        self.sequence += 1
        is_lost = self.is_on and not command.beam_on and self.lost_stop_count > 0
        self.lost_stop_count -= is_lost
        self.is_on = command.beam_on or is_lost
        self.readbacks.append(hil.HifuReadback(now_ns, self.sequence, command.focus_mm, self.is_on))
        return self.sequence

    def poll(self, now_ns):
        readbacks, self.readbacks = self.readbacks, []
        return readbacks


def list_failed_checks(loop):
    return [check.name for check in loop.result.checks if check.status == "fail"]


@pytest.mark.parametrize(
    ("event_type", "from_ns"),
    [(hil.FrameAcquired, 10**9), (hil.TreatmentPlanned, 0), (hil.ReadbackReceived, 5 * 10**9)],
)
def test_abort_from_a_callback_ends_the_run_at_once(event_type, from_ns):
    abort_times_ns = []

    def abort_run(event):
        if event.time_ns >= from_ns:
            abort_times_ns.append(event.time_ns)
            loop.abort_run("rejected")

    with hil.ClosedLoop("liver-hifu", QUICK) as loop:
        loop.subscribe(abort_run, event_type)
        loop.run_until(np.inf)
        assert loop.is_finished
    beam, holds = loop.recorded_run.beam, loop.recorded_run.holds
    assert abort_times_ns == [loop.now_ns] == [holds.time_ns[-1]]
    assert (loop.result.verdict, holds.reason[-1]) == ("aborted", "stopped")
    assert not beam.on[beam.time_ns > loop.now_ns + 10_000_000].any()


def test_beam_off_is_repeated_after_a_subscriber_raises_at_the_end():
    device = LossyHifu(lost_stop_count=3)
    loop = hil.ClosedLoop("liver-hifu", QUICK | {"device": device})
    loop.subscribe(lambda event: event.phase == "finished" and 1 / 0, hil.PhaseChanged)
    with pytest.raises(ZeroDivisionError), loop:
        loop.run_until(np.inf)
    assert (device.lost_stop_count, device.is_on) == (0, False)


def test_device_that_never_confirms_beam_off_fails():
    with hil.ClosedLoop("liver-hifu", QUICK | {"device": LossyHifu(np.inf)}) as loop:
        loop.run_until(np.inf)
    assert "beam_off" in list_failed_checks(loop)
    assert loop.result.format_highlights()[0].endswith("its beam is off. Check it now.")


def test_one_long_tick_fails_the_processor_load():
    def stall_once(event):
        time.sleep(0.5 * (event.time_ns == 5 * 10**9))

    with hil.ClosedLoop("liver-hifu", QUICK | {"duration_s": 20}) as loop:
        loop.subscribe(stall_once, hil.ReadbackReceived)
        loop.run_until(np.inf)
    assert "compute_load" in list_failed_checks(loop)


def test_heating_beyond_the_fine_grid_fails():
    heating = {"power.kind": "constant", "tissue.fine_reach_mm": 5, "controller.kind": "static"}
    heating["breathing"] = {"kind": "sinusoid", "amplitude_mm": 8, "period_s": 2.5}
    with hil.ClosedLoop(
        "liver-hifu", {"duration_s": 2, "learning.duration_s": 5} | heating
    ) as loop:
        loop.run_until(np.inf)
    assert "fine_grid" in list_failed_checks(loop)


def test_latency_test_with_no_step_has_no_step_check():
    with hil.ClosedLoop("latency-test", QUICK) as loop:
        loop.run_until(np.inf)
    assert "gate_steps" not in [check.name for check in loop.result.checks]


@pytest.mark.parametrize(
    "call",
    [
        lambda: hil.ClosedLoop(None),
        lambda: hil.ClosedLoop("liver-hifu", ["duration_s=2"]),
        lambda: hil.ClosedLoop("liver-hifu").subscribe(print, hil.Frame),
    ],
)
def test_argument_of_the_wrong_type_is_an_input_error(call):
    with pytest.raises(hil.InputError, match=r"got |is not an event type"):
        call()
