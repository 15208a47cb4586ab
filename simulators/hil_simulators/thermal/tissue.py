"""The heated tissue around a target, simulated in the tissue's own frame."""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from pydantic import Field

from hil_drivers.core.arrays import AnyArray, Float32Array, FloatArray
from hil_drivers.core.errors import InputError
from hil_drivers.devices.phased_array import PhasedArray
from hil_simulators.thermal.acoustics import FocalSpot, build_focal_spot, compute_spot_scales
from hil_simulators.thermal.bioheat import BioheatSolver, compute_stationary_peak_c
from hil_simulators.thermal.discretisation import build_graded_axis, compute_midpoints
from hil_simulators.thermal.dose import Lesion, ThermalDoseGrid

BIN_S = 0.01  # a longer deposit is cut into pulses
BINS_PER_SAMPLE = 10  # dose and peak are sampled at this interval
# With the beam off, the sampling interval grows to the time since it went off, divided by this.
COOLING_SAMPLE_DIVISOR = 20
TIME_TOLERANCE_S = 1e-9
NODES_PER_KNOT = (1.0, 1.5, 1.0)
NODE_GROWTH = 1.25
MAX_NODES = 20_000_000
PEAK_SEARCH_OFFSETS = np.linspace(-0.6, 0.6, 13)  # around the hottest node, in spacings
VOXEL_SAMPLES = 12


class TemperatureField(Protocol):
    """A temperature distribution in the anatomy at rest, that is, without breathing motion."""

    def compute_rise_c(self, rest_mm: AnyArray) -> FloatArray:
        """Return the current rise over body temperature at the (n, 3) points `rest_mm`."""


@dataclass(frozen=True, eq=False)
class ThermalSection:
    """The rise and the dose in a plane through the target.

    Rows and columns run along the two patient axes other than the normal, in order.
    """

    offsets_mm: FloatArray  # of rows and of columns, from the target
    rise_c: FloatArray
    dose_cem43: FloatArray


class HeatedTissue:
    """Tissue heated by a phased array: a `TemperatureField` that accumulates thermal dose.

    It keeps its own time, `time_s`, which `deposit_energy` and `advance_to` move on. A steered spot
    is the natural one, translated, stretched and scaled by the array's efficiency.
    """

    class Options(BioheatSolver.Options):
        """The solver's options, and the temperature before heating."""

        body_c: float = Field(37, ge=0, le=39, description="Tissue temperature before heating.")

    def __init__(
        self,
        options: Options,
        array: PhasedArray,
        target_mm: FloatArray,
        spot: FocalSpot | None = None,
        start_s: float = 0,
    ) -> None:
        """Centre the box on `target_mm`. `spot` defaults to the natural focal spot of `array`.

        Dose and peak are sampled at times counted from `start_s`. A sample that coincides with a
        frame shares the field's update with it.
        """
        self._array, self._target_mm, self._fine_mm = array, target_mm, options.fine_reach_mm
        self._bioheat = BioheatSolver(options, spot or build_focal_spot(array))
        self._dose = ThermalDoseGrid(
            _build_dose_lattice(options, self._bioheat.spacing_mm), options.body_c
        )
        self._bin_s = BIN_S / options.refinement
        self._sample_period_s = BINS_PER_SAMPLE * self._bin_s
        self._last_sample: tuple[Float32Array, tuple[slice, ...]] | None = None  # (rise, nodes)
        self._pulses: list[tuple[float, ...]] = []  # not yet in the field
        self._emitted_j, self._delivered_j = [0.0], [0.0]  # in each bin; the last is still open
        self._start_s = self._field_s = self._heated_s = self._sampled_s = self.time_s = start_s
        self.peak_rise_c = 0.0  # anywhere, so far
        self.stray_j = 0.0  # emitted with the focus beyond `fine_reach_mm`, so under-resolved

    def deposit_energy(
        self,
        duration_s: float,
        focus_rest_mm: FloatArray,
        steering_offset_mm: FloatArray,
        power_w: float,
    ) -> None:
        """Emit `power_w` for `duration_s`, from `time_s` on.

        `focus_rest_mm` is the focus in the anatomy at rest, and `steering_offset_mm` its offset
        from the array's natural focus.
        """
        position = (focus_rest_mm - self._target_mm).tolist() + steering_offset_mm.tolist()
        if not (
            math.isfinite(sum(position) + duration_s + power_w) and min(duration_s, power_w) >= 0
        ):
            raise ValueError(f"cannot deposit {power_w} W for {duration_s} s at {focus_rest_mm}")
        if max(map(abs, position[:3])) > self._fine_mm:
            self.stray_j += power_w * duration_s
        self._update_dose()
        efficiency = self._array.compute_efficiency(steering_offset_mm) if power_w else 0.0
        self._advance_bins(self.time_s + duration_s, power_w, efficiency, position)

    def advance_to(self, time_s: float) -> None:
        """Advance to `time_s` with the beam off. A time in the past changes nothing."""
        self._advance_bins(time_s, 0.0, 0.0, [])

    def compute_rise_c(self, rest_mm: AnyArray) -> FloatArray:
        if not self._was_heated:
            return np.zeros(len(rest_mm))
        return self._update_field().evaluate_points(rest_mm - self._target_mm.astype(rest_mm.dtype))

    def compute_mean_rise_c(self, centre_rest_mm: FloatArray, size_mm: FloatArray) -> float:
        """Return the mean rise in an axis-aligned box of `size_mm` at `centre_rest_mm`."""
        positions_mm = np.outer(size_mm, compute_midpoints(-0.5, 0.5, VOXEL_SAMPLES))
        positions_mm += (centre_rest_mm - self._target_mm)[:, None]
        return float(self._update_field().evaluate_lattice(list(positions_mm)).mean())

    @property
    def target_rise_c(self) -> float:
        """The current rise at the target point."""
        return self.compute_rise_c(self._target_mm[None]).item()

    @property
    def target_dose_cem43(self) -> float:
        """The dose so far at the target point."""
        return self._update_dose().interpolate_dose([np.zeros(1)] * 3).item()

    @property
    def emitted_j(self) -> float:
        """The energy that the array has emitted so far."""
        return sum(self._emitted_j)

    @property
    def absorbed_j(self) -> float:
        """The energy absorbed so far inside the simulated box."""
        return self._update_field().absorbed_j

    def measure_lesion(self, target_radii_mm: FloatArray | float) -> Lesion:
        """Measure the lesion against a sphere or axis-aligned ellipsoid of `target_radii_mm`."""
        return self._update_dose().measure_lesion(np.broadcast_to(target_radii_mm, 3))

    def sample_section(
        self, normal_axis: int, reach_mm: float = 20, samples: int = 201
    ) -> ThermalSection:
        """Sample the plane through the target that is normal to patient axis `normal_axis`.

        It has `samples` points a side, up to `reach_mm` from the target.
        """
        offsets_mm = np.linspace(-reach_mm, reach_mm, samples)
        axes_mm = [np.zeros(1) if axis == normal_axis else offsets_mm for axis in range(3)]
        rise_c, dose_cem43 = (
            self._update_field().evaluate_lattice(axes_mm),
            self._update_dose().interpolate_dose(axes_mm),
        )
        return ThermalSection(
            offsets_mm, rise_c.squeeze(normal_axis), dose_cem43.squeeze(normal_axis)
        )

    def compute_stationary_peaks_c(self) -> tuple[float, float]:
        """Return the `peak_rise_c` of stationary tissue and an unsteered focus.

        The first value is for the same delivered power, and the second for the same emitted power.
        """
        delivered, emitted = (
            compute_stationary_peak_c(
                self._bioheat, np.array(energies_j[:-1]), self._bin_s, BINS_PER_SAMPLE
            )
            for energies_j in (self._delivered_j, self._emitted_j)
        )
        return delivered, emitted

    @property
    def _was_heated(self) -> bool:
        return self._heated_s > self._start_s

    def _advance_bins(
        self, until_s: float, power_w: float, efficiency: float, position: list[float]
    ) -> None:
        while self.time_s < until_s - TIME_TOLERANCE_S:
            bin_end_s = self._start_s + len(self._emitted_j) * self._bin_s
            start_s, self.time_s = self.time_s, min(until_s, bin_end_s)
            if energy_j := power_w * (self.time_s - start_s):
                self._pulses.append((energy_j * efficiency, (start_s + self.time_s) / 2, *position))
                self._heated_s = self.time_s
                self._emitted_j[-1] += energy_j
                self._delivered_j[-1] += energy_j * efficiency
            if self.time_s > bin_end_s - TIME_TOLERANCE_S:
                self._close_bin()

    def _close_bin(self) -> None:
        due_s = self._sampled_s + (self.time_s - self._heated_s) / COOLING_SAMPLE_DIVISOR
        if len(self._emitted_j) % BINS_PER_SAMPLE == 0 and self.time_s >= due_s:
            self._sample_dose_and_peak()
        self._emitted_j.append(0.0)
        self._delivered_j.append(0.0)

    def _update_dose(self) -> ThermalDoseGrid:
        """Return the dose grid, after sampling now if the last sample is over one period old."""
        if self.time_s - self._sampled_s > self._sample_period_s + TIME_TOLERANCE_S:
            self._sample_dose_and_peak()
        return self._dose

    def _sample_dose_and_peak(self) -> None:
        """Update the dose and the peak, evaluating only tissue hot enough to change them."""
        elapsed_s, self._sampled_s = self.time_s - self._sampled_s, self.time_s
        half_gap_s = max(elapsed_s - self._sample_period_s, 0) / 2  # trapezoid rule
        last, self._last_sample = self._last_sample, None
        if last and half_gap_s > TIME_TOLERANCE_S:
            self._dose.accumulate_dose(last[0], half_gap_s, last[1])
        if not (self._was_heated and self._update_field().absorbed_j):
            return
        box_mm = self._bioheat.find_box_above(min(self._dose.min_rise_c, self.peak_rise_c))
        if box_mm is None:
            return
        lattice_mm = self._dose.axes_mm
        nodes = tuple(map(_find_node_range, lattice_mm, box_mm, strict=True))
        rise_c = self._bioheat.evaluate_lattice(
            [positions[part] for positions, part in zip(lattice_mm, nodes, strict=True)]
        )
        self._last_sample = rise_c, nodes
        self._dose.accumulate_dose(rise_c, elapsed_s - half_gap_s, nodes)
        hottest = np.unravel_index(rise_c.argmax(), rise_c.shape)
        search_axes_mm = [
            np.interp(part.start + node + PEAK_SEARCH_OFFSETS, np.arange(len(positions)), positions)
            for node, part, positions in zip(hottest, nodes, lattice_mm, strict=True)
        ]
        self.peak_rise_c = max(
            self.peak_rise_c, float(self._bioheat.evaluate_lattice(search_axes_mm).max())
        )

    def _update_field(self) -> BioheatSolver:
        """Return the solver, advanced to `time_s` and with all pending pulses added."""
        if self._field_s < self.time_s - TIME_TOLERANCE_S:
            self._bioheat.advance_time(self.time_s - self._field_s)
            self._field_s = self.time_s
        if self._pulses:
            pulses, self._pulses = np.array(self._pulses), []
            ages_s, spot_scales = (
                self.time_s - pulses[:, 1],
                compute_spot_scales(self._array, pulses[:, 5:]),
            )
            self._bioheat.add_pulses(pulses[:, 0], ages_s, pulses[:, 2:5], spot_scales)
        return self._bioheat


def _find_node_range(positions_mm: FloatArray, span_mm: FloatArray) -> slice:
    first, last = positions_mm.searchsorted(span_mm).tolist()
    return slice(first, last + 1)


def _build_dose_lattice(options: BioheatSolver.Options, knots_mm: FloatArray) -> list[FloatArray]:
    growth = NODE_GROWTH ** (1 / options.refinement)
    axes_mm = [
        build_graded_axis(spacing_mm, options.fine_reach_mm, growth)
        for spacing_mm in knots_mm / NODES_PER_KNOT
    ]
    if (nodes := math.prod(map(len, axes_mm))) > MAX_NODES:
        raise InputError(
            f"so small a focal spot's dose grid needs {nodes / 1e6:.0f} million nodes; "
            "lower tissue.fine_reach_mm or tissue.refinement"
        )
    return axes_mm
