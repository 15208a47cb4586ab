"""Tests of the timeout of a stage's motion that makes no progress."""

import numpy as np
import pytest

from hil.staging import Bench
from hil_drivers.core.clock import SECOND
from hil_drivers.devices.stage.base import StagePath
from hil_drivers.links.base import LinkError
from hil_simulators.emulators.grbl.motion import StepGenerator


@pytest.mark.parametrize("path_s", [0, 8], ids=["move", "path"])
def test_stage_that_runs_without_progress_times_out(path_s, monkeypatch):
    """A path may pause until its end, so the timeout starts there."""

    def freeze_steppers(*_):
        monkeypatch.setattr(StepGenerator, "_take_segment", lambda *_: 1000.0)

    def run_motion():
        if path_s:
            path = StagePath(np.array([0.0, path_s]), np.array([[0.0], [1]]))
            bench.play_path(path, lambda fraction: fraction > 0.95 and freeze_steppers())
        else:
            freeze_steppers()
            bench.move_to(np.ones(1))

    with Bench(options={"axes": "X"}) as bench:
        with pytest.raises(LinkError, match="no progress for 5 s"):
            run_motion()
        elapsed_s = (bench.clock.now_ns - bench.path_start_ns) / SECOND
    assert elapsed_s == pytest.approx(path_s + 5, abs=0.3)


def test_slow_move_does_not_time_out():
    with Bench(protocol="zaber", options={"jog_mm_per_s": 0.1}) as bench:
        bench.move_to(np.array([0.6]))
        assert bench.clock.now_ns > 9 * SECOND
        assert bench.wait_until_stopped() == pytest.approx([0.6], abs=0.01)
