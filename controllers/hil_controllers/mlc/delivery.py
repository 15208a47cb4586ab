"""MLC delivery: fit the leaves to the shifted aperture, monitor them, and set the dose rate."""

from collections import deque

import numpy as np
from pydantic import Field

from hil_controllers.aiming import Aim, CommandTimes
from hil_controllers.beam_hold import BeamHoldReason
from hil_controllers.delivery import VolumeForecaster
from hil_controllers.mlc.aperture_sequences import OUTWARD_SIGNS, ApertureSequence, ContourAperture
from hil_controllers.mlc.leaf_fitting import fit_leaves
from hil_drivers.core import options
from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.clock import MS, SECOND
from hil_drivers.core.jit import compile_kernel
from hil_drivers.devices.mlc import MlcCommand, MlcDriver, MlcLimits, MlcReadback

RESUME_FRACTION = 0.5  # the beam resumes below this fraction of the tolerance
STALL_TIMEOUT_NS = 200 * MS  # a leaf that is out of tolerance and stationary for this long is stuck
STALL_MOVEMENT_MM = 0.1
# A smaller opening has a lower weight, so that closed pairs do not dilute the mean error.
FULLY_OPEN_MM = 5.0


class LeafErrorMonitor:
    """Compares the leaves' readback with their setpoints, to decide on a beam hold."""

    def __init__(self, limits: MlcLimits, tolerance_mm: float, switch_delay_ns: int) -> None:
        """Monitor the leaves of a machine with `limits` for errors above `tolerance_mm`.

        An error that the leaves can correct within `switch_delay_ns`, the time that the beam takes
        to switch, is ignored.
        """
        self._switch_travel_mm = limits.speed_mm_per_s * switch_delay_ns / SECOND
        self._limits, self._tolerance_mm = limits, tolerance_mm
        self._setpoints: deque[tuple[int, FloatArray]] = deque()
        self._is_out_of_tolerance = True
        # For each leaf: the stall's start time in s, and its position.
        self._stalls = np.zeros((2, 2, limits.pairs))

    def check_leaf_error(
        self, aim_ns: int, leaves_mm: FloatArray, jaws_mm: FloatArray, readback: MlcReadback
    ) -> bool:
        """Record the setpoint `leaves_mm`, and return whether the leaves are out of tolerance.

        They are if `readback` shows an excessive error now, or one that they cannot correct by
        `aim_ns`, the setpoint's time. Only the area within `jaws_mm` counts.
        """
        setpoints = self._setpoints
        setpoints.append((aim_ns, leaves_mm))
        while len(setpoints) > 1 and setpoints[1][0] <= readback.time_ns:
            setpoints.popleft()
        edges_mm, actual_mm, setpoint_mm = (
            self._limits.boundaries_mm,
            readback.leaves_mm,
            setpoints[0][1],
        )
        travel_mm = self._limits.speed_mm_per_s * (aim_ns - readback.time_ns) / SECOND
        error_mm = max(
            _compute_mean_error_mm(
                actual_mm, setpoint_mm, self._switch_travel_mm, edges_mm, jaws_mm
            ),
            _compute_mean_error_mm(
                actual_mm, leaves_mm, max(travel_mm, self._switch_travel_mm), edges_mm, jaws_mm
            ),
        )
        now_s, tolerance_mm = readback.time_ns / SECOND, self._tolerance_mm
        stalled_s = _update_stalls(
            self._stalls, now_s, actual_mm, setpoint_mm, tolerance_mm, edges_mm, jaws_mm
        )
        threshold_mm = tolerance_mm * (RESUME_FRACTION if self._is_out_of_tolerance else 1)
        self._is_out_of_tolerance = error_mm > threshold_mm or stalled_s > STALL_TIMEOUT_NS / SECOND
        return self._is_out_of_tolerance


@compile_kernel
def _clip_pair_to_jaws(
    leaves: FloatArray, pair: int, edges: FloatArray, jaws: FloatArray
) -> tuple[float, float, float]:
    """Return the low end, high end and width of the opening of `pair` within `jaws`."""
    low = min(max(leaves[0, pair], jaws[0, 0]), jaws[0, 1])
    high = min(max(leaves[1, pair], jaws[0, 0]), jaws[0, 1])
    return low, high, max(min(edges[pair + 1], jaws[1, 1]) - max(edges[pair], jaws[1, 0]), 0.0)


@compile_kernel
def _compute_mean_error_mm(
    actual: FloatArray, setpoint: FloatArray, travel: float, edges: FloatArray, jaws: FloatArray
) -> float:
    """Return the wrongly exposed or covered area, divided by the open leaves' edge length.

    Each leaf first moves by up to `travel` mm from `actual` towards `setpoint`.
    """
    area = edge_length = 0.0
    for pair in range(actual.shape[1]):
        low, high, width = _clip_pair_to_jaws(actual, pair, edges, jaws)
        setpoint_low, setpoint_high, _ = _clip_pair_to_jaws(setpoint, pair, edges, jaws)
        low += min(max(setpoint_low - low, -travel), travel)
        high += min(max(setpoint_high - high, -travel), travel)
        overlap = max(min(high, setpoint_high) - max(low, setpoint_low), 0.0)
        area += width * (high - low + setpoint_high - setpoint_low - 2 * overlap)
        edge_length += (
            2 * width * min(max(high - low, setpoint_high - setpoint_low) / FULLY_OPEN_MM, 1.0)
        )
    return area / edge_length if edge_length else 0.0


@compile_kernel
def _update_stalls(
    stalls: FloatArray,
    now_s: float,
    actual: FloatArray,
    setpoint: FloatArray,
    tolerance: float,
    edges: FloatArray,
    jaws: FloatArray,
) -> float:
    """Update `stalls`; return the longest time in s that a leaf has been stuck off its setpoint."""
    longest_s = 0.0
    for pair in range(actual.shape[1]):
        actual_opening, setpoint_opening = (
            _clip_pair_to_jaws(actual, pair, edges, jaws),
            _clip_pair_to_jaws(setpoint, pair, edges, jaws),
        )
        for bank in range(2):
            is_out_of_tolerance = (
                actual_opening[2] > 0
                and abs(actual_opening[bank] - setpoint_opening[bank]) > tolerance
            )
            if not (
                is_out_of_tolerance
                and abs(actual[bank, pair] - stalls[1, bank, pair]) < STALL_MOVEMENT_MM
                and stalls[0, bank, pair]
            ):
                stalls[0, bank, pair], stalls[1, bank, pair] = now_s, actual[bank, pair]
            longest_s = max(longest_s, now_s - stalls[0, bank, pair])
    return longest_s


class MlcDelivery:
    """Converts an aim into MLC commands. The controller's home position is the isocentre."""

    class Options(options.Options):
        """The leaf fit's weights, the leaf error tolerance, and the jaw and parking margins."""

        under_weight: float = Field(
            1, gt=0, le=100, description="Weight of underexposed area in the leaf fit."
        )
        over_weight: float = Field(
            1, gt=0, le=100, description="Weight of overexposed area in the leaf fit."
        )
        tolerance_mm: float = Field(
            2,
            gt=0,
            description="The beam is held while the mean position error of the open leaves "
            "exceeds this, or while one stationary leaf's error does.",
        )
        jaw_margin_mm: float = Field(
            10,
            ge=0,
            le=100,
            description="Margin in mm by which the jaws open beyond the planned positions when "
            "tracking.",
        )
        wait_within_mm: float = Field(
            3,
            ge=0,
            le=100,
            description="A closed leaf pair within this distance of the aperture is parked next "
            "to it, ready to open.",
        )

    def __init__(
        self,
        options: Options,
        device: MlcDriver,
        sequence: ApertureSequence,
        tick_ns: int,
        is_tracking: bool,
    ) -> None:
        """Deliver `sequence` on `device`, with one command every `tick_ns`.

        `is_tracking` is whether the aim ever leaves the home position.
        """
        self.aperture_sequence, self._options, self._device = sequence, options, device
        self.limits = device.limits
        self.isocentre_mm: FloatArray = np.zeros(3)
        self._is_tracking, self.is_finished = is_tracking, False
        switch_delay_ns = min(device.beam_on_delay_ns, device.beam_off_delay_ns)
        self._leaf_monitor = LeafErrorMonitor(device.limits, options.tolerance_mm, switch_delay_ns)
        self._lag_ns = device.lag_ns + max(tick_ns - device.update_period_ns, 0) // 2
        self._leaves_mm: FloatArray = np.zeros((2, device.limits.pairs))
        self._jaws_mm: FloatArray = np.zeros((2, 2))
        self._jaw_margins_mm = is_tracking * options.jaw_margin_mm * OUTWARD_SIGNS
        if not isinstance(sequence, ContourAperture):  # position the leaves during learning
            self._update_setpoints(0.0, self.isocentre_mm)

    def compute_command_times(self, now_ns: int) -> CommandTimes:
        device = self._device
        aim_ns = device.acts_at(now_ns) + self._lag_ns
        return CommandTimes(
            aim_ns, now_ns + device.beam_on_delay_ns, now_ns + device.beam_off_delay_ns
        )

    def set_home_position(self, home_mm: FloatArray) -> None:
        self.isocentre_mm = home_mm

    def update_aperture(self, now_ns: int, forecaster: VolumeForecaster) -> None:
        """Refit a contour aperture to the forecast volume; without tracking, only once."""
        sequence = self.aperture_sequence
        if isinstance(sequence, ContourAperture) and (
            self._is_tracking or not hasattr(sequence, "aperture")
        ):
            aim_ns = self.compute_command_times(now_ns).aim_ns
            sequence.aperture = sequence.build_aperture(
                forecaster.predict_volume(aim_ns), forecaster.predict_position_mm(aim_ns)
            )

    def compute_command(
        self, now_ns: int, aim: Aim, readback: MlcReadback
    ) -> tuple[MlcCommand, BeamHoldReason]:
        sequence, command_times, delivered_mu = (
            self.aperture_sequence,
            self.compute_command_times(now_ns),
            readback.delivered_mu,
        )

        def predict_mu(time_ns: int) -> float:
            beam_on_s = readback.beam_on * (time_ns - readback.time_ns) / SECOND
            return sequence.advance_mu(delivered_mu, beam_on_s)

        self.is_finished = delivered_mu >= sequence.total_mu
        self._update_setpoints(predict_mu(command_times.aim_ns), aim.position_mm)
        if self._leaf_monitor.check_leaf_error(
            command_times.aim_ns, self._leaves_mm, self._jaws_mm, readback
        ):
            return (
                self.build_beam_off_command(),
                BeamHoldReason.LEAVES if aim.beam_on else BeamHoldReason.NONE,
            )
        mu_per_s, stop_mu = (
            sequence.get_mu_per_s(predict_mu(command_times.beam_on_ns)),
            sequence.get_next_stop_mu(delivered_mu),
        )
        return MlcCommand(
            self._leaves_mm, self._jaws_mm, aim.beam_on, mu_per_s, stop_mu
        ), BeamHoldReason.NONE

    def build_beam_off_command(self) -> MlcCommand:
        return MlcCommand(self._leaves_mm, self._jaws_mm, False, 0.0, 0.0)

    def _update_setpoints(self, mu: float, position_mm: FloatArray) -> None:
        options, state = self._options, self.aperture_sequence.get_state(mu)
        self._jaws_mm = state.jaws_mm + self._jaw_margins_mm
        if state.leaves_mm is not None and not self._is_tracking:
            self._leaves_mm = state.leaves_mm
            return
        self._leaves_mm = fit_leaves(
            state.aperture,
            state.view.project_points(position_mm - self.isocentre_mm),
            self._jaws_mm,
            self._device.limits,
            options.under_weight,
            options.over_weight,
            self._leaves_mm,
            self._is_tracking * options.wait_within_mm,
        )
