"""Hold the beam if tissue is too hot, or if thermometry cannot account for the energy delivered."""

import math
from collections import deque

import numpy as np

from hil_controllers.beam_hold import BeamHoldReason
from hil_controllers.hifu.power import ModelBasedPower, PowerOptions
from hil_controllers.thermometry.readings import (
    TemperatureMap,
    TemperatureReading,
    compile_map_kernels,
)
from hil_drivers.core.arrays import FloatArray, IntArray
from hil_drivers.core.clock import SECOND
from hil_drivers.devices.phased_array import PhasedArray
from hil_drivers.geometry.slices import SliceGeometry

MONITORED_RADIUS_PX = 2  # around each pixel that the focus has heated, along each axis
MAX_SLICE_OFFSET = 0.25  # of the focus from the slice's mid-plane, in slice thicknesses
HEAT_CAPACITY_J_MM3_K = 3.64e-3  # of soft tissue
GAIN_TIME_S = 4.0  # a voxel's steady-state rise per watt, over the peak rise per joule
SPOT_DIFFUSION_S = 1.0  # time constant with which the focal spot's peak spreads
RESIDUAL_SMOOTHING_S = 0.3
RESIDUAL_LIMIT_SDS, MIN_RESIDUAL_LIMIT_C = 4, 2.0


class ThermalInterlock:
    """Compares thermometry with the energy that the device reports, in the tissue's frame.

    The reason is `TOO_HOT` while a voxel near the target or near any past focus reads over
    `too_hot_c`. It is `THERMOMETRY` while a reading is invalid, the focus cannot be imaged, or
    more energy could wrap the phase; and for the rest of the run once heated tissue reads too cold.
    """

    def __init__(self, options: PowerOptions, array: PhasedArray) -> None:
        self._options, self._array = options, array
        self._hold, self._is_latched = BeamHoldReason.THERMOMETRY, False
        self._map: TemperatureMap | None = None  # the newest valid one
        self._deposits: deque[tuple[float, ...]] = deque()  # (time_ns, joules, x, y, z) since then
        self._unmeasured_j = self._residual_c = 0.0
        self._recent_j = 0.0  # measured, and not yet diffused out of the focal spot
        self._readback_ns: int | None = None
        self._focus_mm: FloatArray | None = None
        compile_map_kernels()

    def add_deposit(self, time_ns: int, focus_mm: FloatArray, power_w: float) -> None:
        """Record that `power_w` reached `focus_mm` from the previous call's `time_ns` to this."""
        previous_ns, self._readback_ns = self._readback_ns or time_ns, time_ns
        if (energy_j := power_w * (time_ns - previous_ns) / SECOND) > 0:
            self._deposits.append((time_ns, energy_j, *focus_mm.tolist()))
            self._unmeasured_j += energy_j

    def check_focus(self, focus_mm: FloatArray) -> BeamHoldReason:
        """Return why the beam must be off with the focus at `focus_mm`, or `NONE`."""
        self._focus_mm = focus_mm
        if self._hold or not self._map:
            return self._hold
        height_mm = math.sumprod(focus_mm.tolist(), self._normal) - self._plane_mm
        is_imaged = abs(height_mm) <= self._max_offset_mm
        # The phase wraps at half a turn between two frames, or at a whole turn within one voxel.
        may_wrap = max(self._unmeasured_j, (self._unmeasured_j + self._recent_j) / 2) > self._max_j
        return BeamHoldReason.NONE if is_imaged and not may_wrap else BeamHoldReason.THERMOMETRY

    def observe(self, temperature: TemperatureReading) -> None:
        """Update the hold reason from one frame's `temperature`."""
        current = temperature.pixel_map
        if self._is_latched or not (temperature.is_valid and current):
            self._hold = BeamHoldReason.THERMOMETRY
            return
        if not self._map:
            self._initialise_model(current)
        previous, self._map = self._map or current, current
        geometry = current.estimate.geometry  # as floats, since `check_focus` runs at every tick
        self._normal, self._plane_mm = (
            geometry.normal.tolist(),
            float(geometry.normal @ geometry.origin_mm),
        )
        elapsed_s = (current.estimate.acquired_ns - previous.estimate.acquired_ns) / SECOND
        self._lags_c[:, self._heated_rows] *= np.exp(
            -elapsed_s / ModelBasedPower.TIME_CONSTANTS_S
        ).astype(np.float32)[:, None, None]
        self._recent_j *= math.exp(-elapsed_s / SPOT_DIFFUSION_S)
        focus_px, was_powered = self._apply_deposits(previous, current)

        rises_c = self._lags_c[:, self._heated_rows].sum(axis=0)
        row, column = divmod(int(rises_c.argmax()), rises_c.shape[1])
        heated_px, expected_c = (self._heated_rows.start + row, column), rises_c[row, column]
        is_visible = current.has_signal[heated_px] or not expected_c
        if was_powered and is_visible:
            minimum_c = self._options.min_response * expected_c
            self._check_response(current, heated_px, minimum_c, elapsed_s)
        if self._is_latched or not (is_visible and current.has_signal[*focus_px]):
            self._hold = BeamHoldReason.THERMOMETRY
        else:
            hottest_c = max(temperature.hottest_c, current.measure_peak_c(self._monitored))
            self._hold = (
                BeamHoldReason.TOO_HOT
                if hottest_c > self._options.too_hot_c
                else BeamHoldReason.NONE
            )

    def _initialise_model(self, first: TemperatureMap) -> None:
        geometry = first.estimate.geometry
        rise_c_per_j = _compute_max_rise_c_per_j(self._array, geometry)
        self._lags_c_per_j = (
            GAIN_TIME_S
            * rise_c_per_j
            * ModelBasedPower.LAG_WEIGHTS
            / ModelBasedPower.TIME_CONSTANTS_S
        )
        self._lags_c = np.zeros((len(self._lags_c_per_j), *first.rise_c.shape), np.float32)
        middle_row = len(first.rise_c) // 2
        self._heated_rows = slice(middle_row, middle_row + 1)  # `_lags_c` is zero in the others
        self._monitored = np.zeros(first.rise_c.shape, bool)
        self._max_j = math.pi * abs(first.c_per_rad) / rise_c_per_j  # half a turn of the phase
        self._max_offset_mm = MAX_SLICE_OFFSET * (geometry.thickness_mm or max(geometry.pixel_mm))

    def _apply_deposits(
        self, previous: TemperatureMap, current: TemperatureMap
    ) -> tuple[IntArray, bool]:
        """Add the deposits up to `current` to the model.

        Return the pixel of the commanded focus, and whether there was any deposit.
        """
        start, end = previous.estimate, current.estimate
        rows = []
        while self._deposits and self._deposits[0][0] <= end.acquired_ns:
            rows.append(self._deposits.popleft())
        focus_mm = end.position_mm if self._focus_mm is None else self._focus_mm
        deposits = np.array([*rows, (end.acquired_ns, 0, *focus_mm)])
        # Each focus moves on with the tissue, from the time of its deposit to that of the frame.
        remaining = (end.acquired_ns - deposits[:, :1]) / max(
            end.acquired_ns - start.acquired_ns, 1
        )
        pixels = current.locate_px(
            deposits[:, 2:] + remaining * (end.position_mm - start.position_mm)
        )
        energies_j: dict[tuple[int, int], float] = {}
        for (row, column), deposit in zip(pixels.tolist(), rows, strict=False):
            energies_j[row, column] = energies_j.get((row, column), 0) + deposit[1]
        for pixel, energy_j in energies_j.items():
            self._unmeasured_j -= energy_j
            self._recent_j += energy_j
            self._lags_c[:, *pixel] += energy_j * self._lags_c_per_j
            start_row, stop_row = self._heated_rows.start, self._heated_rows.stop
            self._heated_rows = slice(min(start_row, pixel[0]), max(stop_row, pixel[0] + 1))
            radius = MONITORED_RADIUS_PX
            self._monitored[*(slice(max(i - radius, 0), i + radius + 1) for i in pixel)] = True
        return pixels[-1], bool(rows)

    def _check_response(
        self, current: TemperatureMap, pixel: tuple[int, int], minimum_c: float, elapsed_s: float
    ) -> None:
        """Latch if the rise at `pixel` stays under `minimum_c` by more than noise explains."""
        weight = elapsed_s / (elapsed_s + RESIDUAL_SMOOTHING_S)
        self._residual_c += weight * (current.rise_c[pixel] - minimum_c - self._residual_c)
        limit_c = max(RESIDUAL_LIMIT_SDS * current.noise_c[pixel], MIN_RESIDUAL_LIMIT_C)
        self._is_latched = bool(self._residual_c < -limit_c)


def _compute_max_rise_c_per_j(array: PhasedArray, geometry: SliceGeometry) -> float:
    """Return an upper bound on a voxel's instant rise per joule, in soft tissue.

    The intensity is at most that at the focus, and at most all the transmitted power in one pixel.
    """
    _, amplitudes = array.trace_rays_to(np.zeros((1, 3)))
    transmitted = math.exp(-2 * array.loss_per_mm * array.depth_mm)
    intensity_per_mm2 = min(
        float(amplitudes.sum()) ** 2, transmitted / math.prod(geometry.pixel_mm)
    )
    return 2 * array.loss_per_mm * intensity_per_mm2 / HEAT_CAPACITY_J_MM3_K
