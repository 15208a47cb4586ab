"""Tests of the interlock's beam holds."""

import numpy as np
import pytest

from hil_controllers.aiming import Aim
from hil_controllers.beam_hold import BeamHoldReason
from hil_controllers.hifu.delivery import HifuDelivery
from hil_controllers.hifu.servos import PassThroughServo
from hil_controllers.interlock import Interlock
from hil_drivers.core.clock import MS
from hil_drivers.devices.hifu import HifuReadback, MockHifu
from hil_simulators.devices.transducer import Transducer


@pytest.fixture
def build_interlock(make_estimate):
    def build_interlock(delay_ms=10, processing_ms=0, **options):
        """Return an interlock that has observed a static target until 1000 ms."""
        device = MockHifu(Transducer(Transducer.Options(delay_ms=delay_ms), np.zeros(3)))
        delivery = HifuDelivery(device, 10 * MS, PassThroughServo(None))
        interlock = Interlock(Interlock.Options(**options), device, delivery, 100 * MS, 10 * MS)
        for valid_estimate in interlock.calibrate_jump_threshold(
            [make_estimate(i / 10, [0, 0, 0]) for i in range(11)]
        ):
            interlock.observe_estimate(
                valid_estimate.acquired_ns + processing_ms * MS,
                valid_estimate,
                valid_estimate.acquired_ns,
            )
        return interlock

    return build_interlock


@pytest.fixture
def interlock(build_interlock):
    return build_interlock()


def check_hold_reason(interlock, now_ms, focus_mm=(0, 0, 0), readback_ms=None):
    """Aim at `focus_mm` at `now_ms`, check that the command is safe, and return the hold reason."""
    readback = HifuReadback((readback_ms or now_ms) * MS, 0, np.zeros(3), True)
    aim = Aim(np.array(focus_mm, float), beam_on=True)
    command, reason = interlock.build_safe_command(now_ms * MS, aim, readback)
    assert command.beam_on == (reason is BeamHoldReason.NONE)
    assert np.abs(command.focus_mm).max() <= 25
    return reason


@pytest.mark.parametrize(
    ("settings", "timeout_ms"),
    [
        ({}, 210),
        ({"processing_ms": 5}, 5 + 210),
        # Minus a device update and a tick.
        ({"processing_ms": 5, "delay_ms": 90}, 250 - 90 - 10 - 10),
        ({"processing_ms": 5, "delay_ms": 90, "off_within_periods": 4}, 5 + 210),
        ({"processing_ms": 5, "delay_ms": 300}, 5 + 100 + 20),
        ({"processing_ms": 120}, 120 + 210),
    ],
)
def test_stream_is_stale_after_two_periods_or_earlier_for_slow_device(
    build_interlock, settings, timeout_ms
):
    interlock = build_interlock(**settings)
    assert [check_hold_reason(interlock, ms + timeout_ms) for ms in (1000, 1001)] == [
        BeamHoldReason.NONE,
        BeamHoldReason.STALE,
    ]


@pytest.mark.parametrize(
    ("focus_mm", "reason"),
    [
        ((0, 24, 0), BeamHoldReason.NONE),
        ((11, 0, 11), BeamHoldReason.OUT_OF_RANGE),
        ((0, np.nan, 0), BeamHoldReason.NOT_FINITE),
        ((np.inf, 0, 0), BeamHoldReason.NOT_FINITE),
    ],
)
def test_interlock_holds_beam_for_unreachable_or_non_finite_focus(interlock, focus_mm, reason):
    assert check_hold_reason(interlock, 1010, focus_mm) is reason


def test_readback_timeout_holds_beam_as_link_lost(interlock):
    assert check_hold_reason(interlock, 1010, readback_ms=870) is BeamHoldReason.LINK_LOST


@pytest.mark.parametrize(
    ("position_mm", "confidence", "reason"),
    [
        ((0, 0, 1.9), 0.5, BeamHoldReason.NONE),
        ((0, 0, 2.1), 1, BeamHoldReason.SUDDEN_MOTION),
        ((0, 0, 0), 0.49, BeamHoldReason.INCOHERENT),
        ((0, 0, 0), np.nan, BeamHoldReason.INCOHERENT),
        ((0, 0, np.nan), 1, BeamHoldReason.INCOHERENT),
    ],
)
def test_invalid_or_sudden_estimate_holds_beam_for_settle_time(
    interlock, make_estimate, position_mm, confidence, reason
):
    interlock.observe_estimate(1100 * MS, make_estimate(1.1, position_mm, confidence), 1100 * MS)
    assert check_hold_reason(interlock, 1100) is reason
    for i in range(12, 20):
        interlock.observe_estimate(i * 100 * MS, make_estimate(i / 10, [0, 0, 0]), i * 100 * MS)
    assert check_hold_reason(interlock, 1900) is BeamHoldReason.NONE
