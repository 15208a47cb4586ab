"""Pennes' bioheat equation in uniform tissue, and the peak rise of stationary tissue."""

from collections.abc import Sequence

import numpy as np
from pydantic import Field
from scipy.fft import irfft, next_fast_len, rfft

from hil_drivers.core import options
from hil_drivers.core.arrays import AnyArray, Float32Array, FloatArray
from hil_simulators.thermal.acoustics import FocalSpot
from hil_simulators.thermal.discretisation import (
    BOX_HALF_WIDTH_MM,
    DiffusionModes,
    build_graded_axis,
    sum_splines,
    transform_axes,
)

KNOT_OVERSAMPLING = (1.15, 1.5, 1.15)
KNOT_GROWTH = 1.35
MIN_AMPLITUDE = 1e-20  # keeps decayed modes out of the denormal numbers, which are slow

RESPONSE_SAMPLE_COUNT = 400  # spaced logarithmically in time
BEAM_AXIS_MM = (np.zeros(1), np.linspace(-BOX_HALF_WIDTH_MM, BOX_HALF_WIDTH_MM, 801), np.zeros(1))


class BioheatSolver:
    """The rise over body temperature in a box around the origin, as a sum of diffusion modes.

    Each mode decays at its own rate, so a time step of any length is exact.
    """

    class Options(options.Options):
        """The tissue's thermal properties, and the resolution of the grid."""

        density_kg_m3: float = Field(1000, ge=500, le=2500, description="Density of the tissue.")
        heat_capacity_j_kg_k: float = Field(
            3640, ge=1000, le=5000, description="Specific heat capacity of the tissue and of blood."
        )
        conductivity_w_m_k: float = Field(
            0.53, ge=0.1, le=2, description="Thermal conductivity of the tissue."
        )
        perfusion_kg_m3_s: float = Field(8.3, ge=0, le=100, description="Blood perfusion rate.")
        absorbed_share: float = Field(
            1,
            gt=0,
            le=1,
            description="Fraction of the attenuated acoustic power that becomes heat.",
        )
        fine_reach_mm: float = Field(
            13,
            ge=5,
            le=30,
            description="Half-width in mm of the uniformly spaced centre of the thermal grid.",
        )
        refinement: float = Field(
            1, ge=0.5, le=2, description="Divides the grid spacing and the time step."
        )

    def __init__(self, options: Options, spot: FocalSpot) -> None:
        self.spacing_mm = spot.resolution_mm / KNOT_OVERSAMPLING / options.refinement
        growth = KNOT_GROWTH ** (1 / options.refinement)
        self._modes = [
            DiffusionModes(build_graded_axis(spacing_mm, options.fine_reach_mm, growth))
            for spacing_mm in self.spacing_mm
        ]
        self._spot, self._absorbed_share = spot, options.absorbed_share
        self._capacity_j_m3_k = options.density_kg_m3 * options.heat_capacity_j_kg_k
        diffusivity_mm2_s = 1e6 * options.conductivity_w_m_k / self._capacity_j_m3_k
        perfusion_per_s = options.perfusion_kg_m3_s / options.density_kg_m3
        self._rates_per_s = [  # a mode's rate is the sum of those of its three axes
            diffusivity_mm2_s * axis.eigenvalues_per_mm2 + perfusion_per_s / 3
            for axis in self._modes
        ]
        self._amplitudes = np.zeros([len(rates) for rates in self._rates_per_s], np.float32)
        self._splines = [axis.splines for axis in self._modes]
        self._weights: Float32Array | None = None  # the same field as splines, until it changes
        self.absorbed_j = 0.0  # within the box, so far
        origin_mm = np.zeros((1, 3))  # these compile before the clock starts
        self.evaluate_points(origin_mm)
        self.evaluate_lattice(list(origin_mm.T))
        self._project_pulses(origin_mm, origin_mm + 1)

    def advance_time(self, duration_s: float) -> None:
        """Apply `duration_s` of diffusion and perfusion."""
        x, y, z = self._compute_decays(np.array(duration_s))
        self._amplitudes *= x[:, None, None]
        self._amplitudes *= np.outer(y, z)
        self._amplitudes += MIN_AMPLITUDE
        self._weights = None

    def add_pulses(
        self,
        energies_j: FloatArray,
        ages_s: FloatArray,
        foci_mm: FloatArray,
        spot_scales: FloatArray,
    ) -> None:
        """Add what remains of n instant pulses of `energies_j`, emitted `ages_s` ago.

        Each is the focal spot, moved to its row of the (n, 3) `foci_mm` and scaled by its row of
        `spot_scales`.
        """
        x, y, z = self._project_pulses(foci_mm, spot_scales)
        x *= self._compute_rise_scale(energies_j)[:, None, None]
        means = np.einsum("abc,na->nbc", self._spot.weights, x[:, 0])
        constant_mode = float(np.einsum("nbc,nb,nc->", means, y[:, 0], z[:, 0]))
        self.absorbed_j += (
            constant_mode * (2 * BOX_HALF_WIDTH_MM) ** 1.5 * 1e-9 * self._capacity_j_m3_k
        )
        for profiles, decay in zip((x, y, z), self._compute_decays(ages_s), strict=True):
            profiles *= decay[..., None]
        pulse_count, modes, _ = x.shape
        weights = self._spot.weights
        planes = (y[:, None] @ weights).reshape(pulse_count, -1, weights.shape[2]) @ z.swapaxes(
            1, 2
        )
        x = x.swapaxes(0, 1).reshape(modes, -1)
        self._amplitudes += (x @ planes.reshape(x.shape[1], -1)).reshape(self._amplitudes.shape)
        self._weights = None

    def evaluate_points(self, points_mm: AnyArray) -> FloatArray:
        """Return the rise in °C at the (n, 3) `points_mm`."""
        return sum_splines(self._splines, self._get_spline_weights(), points_mm)

    def evaluate_lattice(self, axes_mm: Sequence[FloatArray]) -> Float32Array:
        """Return the (x, y, z) rise in °C on the lattice of `axes_mm`."""
        values = [
            axis.evaluate_basis(positions)
            for axis, positions in zip(self._splines, axes_mm, strict=True)
        ]
        supports = tuple(_find_nonzero_columns(along) for along in values)
        return transform_axes(
            self._get_spline_weights()[supports],
            [along[:, part] for along, part in zip(values, supports, strict=True)],
        )

    def find_box_above(self, rise_c: float) -> FloatArray | None:
        """Return (3, 2) bounds in mm on all tissue above `rise_c`, or None if there is none.

        The box is conservative: a sum of B-splines never exceeds its largest weight.
        """
        columns = self._get_spline_weights().max(axis=1) > rise_c
        if not columns.any():
            return None
        x, z = (self._splines[2 * i].spans_mm[columns.any(axis=1 - i)] for i in range(2))
        return np.array(
            [[x.min(), x.max()], [-BOX_HALF_WIDTH_MM, BOX_HALF_WIDTH_MM], [z.min(), z.max()]]
        )

    def compute_pulse_response(
        self, ages_s: FloatArray, axes_mm: Sequence[FloatArray]
    ) -> FloatArray:
        """Return the (age, x, y, z) rise on `axes_mm`, `ages_s` after 1 J aimed at the origin."""
        pulse = self._project_pulses(np.zeros((1, 3)), np.ones((1, 3)))
        on_axes = map(DiffusionModes.evaluate_modes, self._modes, axes_mm, strict=True)
        parts = zip(on_axes, self._compute_decays(ages_s), pulse, strict=True)
        x, y, z = (modes @ (decay[..., None] * profiles) for modes, decay, profiles in parts)
        rise = np.einsum("abc,tia,tjb,tkc->tijk", self._spot.weights, x, y, z, optimize=True)
        return rise * self._compute_rise_scale(np.ones(1))

    def _get_spline_weights(self) -> Float32Array:
        if self._weights is None:
            self._weights = transform_axes(
                self._amplitudes, [axis.to_spline_matrix for axis in self._modes]
            )
        return self._weights

    def _project_pulses(self, foci_mm: FloatArray, spot_scales: FloatArray) -> list[Float32Array]:
        """Return the (pulse, mode, profile) projections of the spot's profiles, for each axis."""
        projections, spot = [], self._spot
        for i, axis in enumerate(self._modes):
            scales = spot_scales[:, i, None]
            positions_mm = foci_mm[:, i, None] + scales * spot.offsets_mm[i]
            products = axis.splines.project_profiles(positions_mm, spot.profiles_mm[i])
            projections.append(
                axis.to_spline_matrix.T @ products * scales[..., None].astype(np.float32)
            )
        return projections

    def _compute_decays(self, ages_s: FloatArray) -> list[Float32Array]:
        return [np.exp(-ages_s[..., None] * rates).astype("f4") for rates in self._rates_per_s]

    def _compute_rise_scale(self, energies_j: FloatArray) -> FloatArray:
        return energies_j * self._absorbed_share / self._capacity_j_m3_k


def _find_nonzero_columns(values: Float32Array) -> slice:
    """Return the slice from the first non-zero column of `values` to the last; all if none."""
    nonzero = np.count_nonzero(values, axis=0) > 0
    return slice(nonzero.argmax(), len(nonzero) - nonzero[::-1].argmax())


def compute_stationary_peak_c(
    bioheat: BioheatSolver, energies_j: FloatArray, bin_s: float, bins_per_sample: int
) -> float:
    """Return the peak rise in the tissue of `bioheat` if it were stationary.

    `energies_j` is the energy in each bin of `bin_s`. The rise is sampled every `bins_per_sample`
    bins.
    """
    if len(energies_j) < bins_per_sample:
        return 0.0
    ages_s = bin_s * (np.arange(len(energies_j)) + 0.5)
    sampled_ages_s = np.geomspace(ages_s[0], ages_s[-1], RESPONSE_SAMPLE_COUNT)
    responses = _compute_peak_responses(bioheat, sampled_ages_s)
    fft_size = next_fast_len(2 * len(ages_s))
    spectrum = rfft(energies_j, fft_size)
    rises = (
        irfft(spectrum * rfft(np.interp(ages_s, sampled_ages_s, response), fft_size), fft_size)
        for response in responses
    )
    return float(
        max(rise[bins_per_sample - 1 : len(ages_s) : bins_per_sample].max() for rise in rises)
    )


def _compute_peak_responses(bioheat: BioheatSolver, ages_s: FloatArray) -> FloatArray:
    """Return the (position, age) pulse response wherever steady heating peaks at some age.

    That peak drifts along the beam towards the array.
    """
    responses = bioheat.compute_pulse_response(ages_s, BEAM_AXIS_MM).reshape(len(ages_s), -1).T
    steady = np.cumsum(responses * np.diff(ages_s, prepend=0), axis=1)
    return responses[np.unique(steady.argmax(axis=0))]
