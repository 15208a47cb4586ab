"""A phased array's sound field by the Rayleigh integral, and its focal spot in separable form."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.interpolate import CubicSpline

from hil_drivers.core.arrays import Float32Array, FloatArray
from hil_drivers.core.jit import map_in_threads
from hil_drivers.devices.phased_array import PhasedArray
from hil_simulators.thermal.discretisation import (
    BOX_HALF_WIDTH_MM,
    build_graded_axis,
    build_lattice_points,
    compute_midpoints,
    transform_axes,
)

RAYS_PER_CHUNK = 16_384  # sized to fit the processor's cache

PROFILE_COUNTS = (12, 10, 12)  # kept along each axis
MAX_RESOLUTION_MM = (1.0, 4.0, 1.0)  # that diffusion still smooths over
PROFILE_OVERSAMPLING = (2, 8, 2)  # denser than the finest grid's knots, to prevent aliasing
SAMPLE_GROWTH = 1.1


def compute_intensity_w_m2(
    array: PhasedArray, focus_offset_mm: FloatArray, points_mm: FloatArray
) -> FloatArray:
    """Return the plane-wave intensity per emitted watt of `array`, at the (n, 3) `points_mm`.

    Those and the focus, `focus_offset_mm`, are relative to the natural focus.
    """
    phases = array.compute_phases(focus_offset_mm).astype(np.float32)
    chunk_size = max(RAYS_PER_CHUNK // len(phases), 1)

    def compute_chunk(start: int) -> FloatArray:
        lengths_mm, amplitudes = array.trace_rays_to(points_mm[start : start + chunk_size])
        phase_lags = array.wavenumber_per_mm * lengths_mm - phases
        real, imaginary = (
            np.vecdot(amplitudes, np.cos(phase_lags)),
            np.vecdot(amplitudes, np.sin(phase_lags)),
        )
        return real**2 + imaginary**2

    return 1e6 * np.concatenate(
        map_in_threads(compute_chunk, range(0, len(points_mm), chunk_size)), dtype=float
    )


def compute_heating_w_m3(
    array: PhasedArray, focus_offset_mm: FloatArray, points_mm: FloatArray
) -> FloatArray:
    """Return the power density lost from the beam per emitted watt; zero before the skin.

    The parameters are those of `compute_intensity_w_m2`.
    """
    loss_per_m = 1e3 * array.loss_per_mm * (points_mm[:, 1] >= -array.depth_mm)
    return 2 * loss_per_m * compute_intensity_w_m2(array, focus_offset_mm, points_mm)


def compute_nyquist_spacing_mm(array: PhasedArray) -> FloatArray:
    """Return the Nyquist spacing of the intensity at the natural focus of `array`, per axis."""
    centres_mm = array.elements.centres_mm
    directions = centres_mm / np.linalg.norm(centres_mm, axis=1, keepdims=True)
    return np.pi / (array.wavenumber_per_mm * np.maximum(np.ptp(directions, axis=0), 1e-3))


@dataclass(frozen=True, eq=False)
class FocalSpot:
    """W/m³ per emitted watt, as a weighted sum of products of profiles along x, y and z.

    This Tucker form holds side lobes, grating lobes and both cones; it drops only speckle.
    """

    resolution_mm: FloatArray  # the spacing that resolves it
    offsets_mm: list[FloatArray]  # uniform positions along each axis, from the focus
    profiles_mm: list[Float32Array]  # (position, profile), times the positions' spacing
    weights: Float32Array  # (x, y, z) profiles

    @classmethod
    def from_heating(
        cls, heating_w_m3: Callable[[FloatArray], FloatArray], resolution_mm: FloatArray
    ) -> FocalSpot:
        """Fit a spot to `heating_w_m3`, a function of (n, 3) offsets in mm from the focus.

        `resolution_mm` is the spacing that resolves it along each axis.
        """
        nodes = [
            build_graded_axis(resolution / 2, 2 * resolution, SAMPLE_GROWTH)
            for resolution in resolution_mm
        ]
        heating = heating_w_m3(build_lattice_points(nodes)).reshape(
            [len(positions) for positions in nodes]
        )
        sqrt_widths = [np.sqrt(_compute_cell_widths(positions)) for positions in nodes]
        heating = transform_axes(heating, [np.diag(sqrt_width) for sqrt_width in sqrt_widths])
        bases = [_compute_principal_profiles(heating, axis, sqrt_widths[axis]) for axis in range(3)]
        counts = 2 * BOX_HALF_WIDTH_MM / resolution_mm * PROFILE_OVERSAMPLING
        offsets = [
            compute_midpoints(-BOX_HALF_WIDTH_MM, BOX_HALF_WIDTH_MM, int(count)) for count in counts
        ]
        profiles = [
            (
                CubicSpline(positions, basis / sqrt_width[:, None])(uniform)
                * (uniform[1] - uniform[0])
            ).astype("f4")
            for positions, basis, sqrt_width, uniform in zip(
                nodes, bases, sqrt_widths, offsets, strict=True
            )
        ]
        weights = transform_axes(heating, [basis.T for basis in bases])
        return cls(resolution_mm, offsets, profiles, weights.astype(np.float32))


def build_focal_spot(array: PhasedArray, focus_offset_mm: FloatArray | None = None) -> FocalSpot:
    """Return the spot of `array` at its natural focus, or steered by `focus_offset_mm`."""
    focus_mm = np.zeros(3) if focus_offset_mm is None else focus_offset_mm
    heating = partial(compute_heating_w_m3, array, focus_mm)
    resolution_mm = np.minimum(compute_nyquist_spacing_mm(array), MAX_RESOLUTION_MM)
    return FocalSpot.from_heating(lambda offsets_mm: heating(focus_mm + offsets_mm), resolution_mm)


def compute_spot_scales(array: PhasedArray, focus_offsets_mm: FloatArray) -> FloatArray:
    """Return the (n, 3) factors by which the spot of `array` grows at `focus_offsets_mm`.

    It grows with distance, since the aperture then subtends a smaller angle.
    """
    centres_mm = array.elements.centres_mm
    mean_square = np.vdot(centres_mm, centres_mm) / len(centres_mm)
    extra_square = np.vecdot(focus_offsets_mm, focus_offsets_mm - 2 * centres_mm.mean(axis=0))
    return (1 + extra_square / mean_square)[:, None] ** np.array([0.5, 1, 0.5])


def _compute_cell_widths(positions: FloatArray) -> FloatArray:
    return np.gradient(positions) * np.r_[0.5, np.ones(len(positions) - 2), 0.5]


def _compute_principal_profiles(heating: FloatArray, axis: int, constant: FloatArray) -> FloatArray:
    """Return the principal profiles of `heating` along `axis`, as orthonormal columns.

    They span `constant`, so that the total energy is preserved.
    """
    rows = np.moveaxis(heating, axis, 0).reshape(len(constant), -1)
    principal = np.linalg.eigh(rows @ rows.T)[1][:, : -PROFILE_COUNTS[axis] : -1]
    return np.linalg.qr(np.column_stack([constant, principal]))[0]
