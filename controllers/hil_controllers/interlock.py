"""The safety interlock, which checks every command and holds the beam on any fault."""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from fastcrc import crc64
from pydantic import Field

from hil_controllers.aiming import Aim
from hil_controllers.beam_hold import BeamHoldReason
from hil_controllers.delivery import Delivery
from hil_controllers.estimation.interface import Estimate
from hil_drivers.core import clock, options
from hil_drivers.core.errors import InputError
from hil_drivers.devices.base import Driver
from hil_drivers.devices.scanner import Frame

STALE_TIMEOUT_PERIODS = 2.1
JITTER_TOLERANCE_NS = 20 * clock.MS  # lateness that is always allowed for a frame or a readback


class Interlock:
    """Holds the beam on invalid or stale estimates, sudden motion and a lost device link."""

    class Options(options.Options):
        """The thresholds and time limits of the beam holds."""

        min_confidence: float = Field(
            0.5,
            ge=0,
            le=1,
            description="A frame whose estimate has a lower confidence is incoherent, and holds "
            "the beam.",
        )
        jump_mm: float = Field(
            2,
            gt=0,
            description="Sudden-motion threshold in mm, on the distance of an estimate from the "
            "linear extrapolation of the previous two. It is raised to twice that "
            "distance's 95th percentile during learning, if that is larger.",
        )
        settle_ms: float = Field(
            400,
            ge=0,
            le=60_000,
            description="Duration in ms of the beam hold after an incoherent frame or sudden "
            "motion.",
        )
        off_within_periods: float = Field(
            2.5,
            ge=1,
            le=1000,
            description="Deadline for the beam to be off, in frame periods after the last valid "
            "frame arrived. A device with a beam-off delay is commanded that much "
            "earlier.",
        )

    def __init__(
        self,
        options: Options,
        device: Driver[Any, Any],
        delivery: Delivery,
        frame_period_ns: int,
        tick_ns: int,
    ) -> None:
        self.options = options
        self._delivery = delivery
        self._device, self._frame_period_ns, self._tick_ns = device, frame_period_ns, tick_ns
        self._readback_timeout_ns = tick_ns + device.update_period_ns + JITTER_TOLERANCE_NS
        self._jump_threshold_mm = math.inf
        self._recent_estimates: deque[Estimate] = deque(maxlen=3)
        self._last_image_hashes: dict[int, int] = {}  # by slice index
        self._fresh_until_ns = -math.inf
        self._hold_reason, self._hold_until_ns = BeamHoldReason.NONE, 0

    def calibrate_jump_threshold(self, estimates: Sequence[Estimate]) -> list[Estimate]:
        """Set the sudden-motion threshold from the learning `estimates`; return the valid ones.

        Raise `InputError` if fewer than half of them, or fewer than 3, are valid.
        """
        valid_estimates = [estimate for estimate in estimates if self.is_valid(estimate)]
        if len(valid_estimates) < max(3, len(estimates) / 2):
            raise InputError(
                f"Only {len(valid_estimates)} of the {len(estimates)} learning frames could be "
                "tracked. Check that the slice shows anatomy around the target, with enough signal."
            )
        errors_mm = list(
            map(
                _compute_extrapolation_error_mm,
                valid_estimates,
                valid_estimates[1:],
                valid_estimates[2:],
                strict=False,
            )
        )
        self._jump_threshold_mm = max(self.options.jump_mm, 2 * float(np.percentile(errors_mm, 95)))
        return valid_estimates

    def is_repeated_frame(self, frame: Frame) -> bool:
        """Record `frame`, and return whether its image equals the last image of any slice.

        A frozen scanner resends its last image, which has no information on the current position.
        """
        image_hash = crc64.xz(frame.image.tobytes())
        is_repeated = image_hash in self._last_image_hashes.values()
        self._last_image_hashes[frame.slice] = image_hash
        return is_repeated

    def observe_estimate(self, now_ns: int, estimate: Estimate, arrived_ns: int) -> bool:
        """Update the hold state at `now_ns` from `estimate`, and return whether it is valid.

        `arrived_ns` is the arrival time of its frame. A valid estimate renews the device's
        deadline.
        """
        if not self.is_valid(estimate):
            self._recent_estimates.clear()
            self._start_hold(BeamHoldReason.INCOHERENT, now_ns)
            return False
        self._recent_estimates.append(estimate)
        if (
            len(self._recent_estimates) == 3
            and _compute_extrapolation_error_mm(*self._recent_estimates) > self._jump_threshold_mm
        ):
            self._start_hold(BeamHoldReason.SUDDEN_MOTION, now_ns)
        self._fresh_until_ns = until_ns = self._compute_expiry_ns(now_ns, arrived_ns)
        self._device.set_deadline(until_ns + self._tick_ns)
        return True

    def build_safe_command(
        self, now_ns: int, aim: Aim, readback: Any
    ) -> tuple[Any, BeamHoldReason]:
        """Return the command to send at `now_ns` for `aim`, and the reason for any beam hold.

        `readback` is the device's latest state.
        """
        aim = Aim(np.asarray(aim.position_mm, float), bool(aim.beam_on))
        if not math.isfinite(sum(aim.position_mm.tolist())):
            return self._delivery.build_beam_off_command(), BeamHoldReason.NOT_FINITE
        command, hold_reason = self._delivery.compute_command(now_ns, aim, readback)
        hold_reason = hold_reason or self._get_hold_reason(now_ns, readback.time_ns)
        if hold_reason:
            return self._delivery.build_beam_off_command(), hold_reason
        return command, BeamHoldReason.NONE if command.beam_on else BeamHoldReason.GATED

    def _compute_expiry_ns(self, now_ns: int, arrived_ns: int) -> int:
        """Return the time after which the frame that arrived at `arrived_ns` is stale.

        It is early enough to meet `off_within_periods`, but not before the next estimate is due.
        """
        period_ns, processing_ns = self._frame_period_ns, now_ns - arrived_ns
        beam_off_deadline_ns = arrived_ns + round(self.options.off_within_periods * period_ns)
        latest_command_ns = beam_off_deadline_ns - self._device.beam_off_delay_ns - self._tick_ns
        # The next frame waits for the processor.
        queued_ns = processing_ns if processing_ns > period_ns else 0
        next_estimate_ns = now_ns + period_ns + queued_ns + JITTER_TOLERANCE_NS
        return min(
            max(latest_command_ns, next_estimate_ns),
            now_ns + round(STALE_TIMEOUT_PERIODS * period_ns),
        )

    def _get_hold_reason(self, now_ns: int, readback_time_ns: int) -> BeamHoldReason:
        if now_ns < self._hold_until_ns:
            return self._hold_reason
        if now_ns > self._fresh_until_ns:
            return BeamHoldReason.STALE
        timeout_ns = self._readback_timeout_ns + self._device.acts_at(now_ns) - now_ns
        return (
            BeamHoldReason.NONE
            if self._device.ready and now_ns - readback_time_ns <= timeout_ns
            else BeamHoldReason.LINK_LOST
        )

    def is_valid(self, estimate: Estimate) -> bool:
        """Return whether `estimate` has a finite position and at least `min_confidence`."""
        is_confident = estimate.confidence >= self.options.min_confidence
        return is_confident and math.isfinite(estimate.position_mm.sum())

    def _start_hold(self, reason: BeamHoldReason, now_ns: int) -> None:
        settle_ns = max(
            clock.ms_to_ns(self.options.settle_ms),
            round(STALE_TIMEOUT_PERIODS * self._frame_period_ns) // 2,
        )
        self._hold_reason, self._hold_until_ns = reason, now_ns + settle_ns


def _compute_extrapolation_error_mm(first: Estimate, second: Estimate, third: Estimate) -> float:
    """Return the distance in mm from `third` to the linear extrapolation of `first` and `second`.

    If the second time interval is longer than the first, the distance is divided by their ratio.
    """
    gap_ratio = (third.acquired_ns - second.acquired_ns) / (second.acquired_ns - first.acquired_ns)
    extrapolated_mm = second.position_mm + gap_ratio * (second.position_mm - first.position_mm)
    return math.dist(third.position_mm, extrapolated_mm) / max(1, gap_ratio)
