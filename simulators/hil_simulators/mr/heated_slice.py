"""The effect of heat and of field changes on the complex signal of one slice."""

import math

import numpy as np
from scipy import fft

from hil_drivers.core.arrays import AnyArray, Float32Array, FloatArray
from hil_drivers.geometry.slices import SliceGeometry
from hil_simulators.mr.b0_field import B0FieldModel
from hil_simulators.mr.sequences import Epi
from hil_simulators.patient.deformation import map_planes_to_rest, map_to_rest
from hil_simulators.thermal.discretisation import compute_midpoints
from hil_simulators.thermal.tissue import TemperatureField

PROTON_MHZ_PER_T = 42.576
PRF_PPM_PER_C = -0.009
SIGNAL_LOSS_PER_C = 0.0075  # T1 grows and the magnetisation falls
SUB_SLICE_MM = 1.0
MIN_RENDERED_RISE_C = 0.01
MARGIN_PX = 2  # heat is also rendered this far around the pixels with that rise
VOXEL_SAMPLES = (6, 6, 12)  # down, across and through


class ZeroTemperatureField:
    """A `TemperatureField` of zero, for images whose phase still follows breathing and drift."""

    def compute_rise_c(self, rest_mm: AnyArray) -> FloatArray:
        return np.zeros(len(rest_mm))


class HeatedSlice:
    """Applies the PRF shift, thermal signal loss and field changes to the slice `plane`.

    The values at the k-space centre are used for the whole readout. The tissue is rendered on a
    grid that is `oversampling` times finer than the image.
    """

    def __init__(
        self, options: Epi, plane: SliceGeometry, oversampling: int, heat: TemperatureField
    ) -> None:
        self._heat, self._plane, self._oversampling = heat, plane, oversampling
        self._rad_per_ppm = (
            2 * math.pi * PROTON_MHZ_PER_T * options.field_t * options.echo_time_ms / 1000
        )
        grid_px = np.stack(list(np.indices(options.matrix)), axis=-1)
        self._field = B0FieldModel(
            plane.to_patient(grid_px.reshape(-1, 2)), options.field_drift_ppm_per_min
        )
        self._shape, self._dft = options.matrix, _build_dft_matrix(options.matrix[1], oversampling)

        through_mm = options.thickness_mm * plane.normal
        layer_count = math.ceil(options.thickness_mm / SUB_SLICE_MM)
        self._layers_mm = np.outer(compute_midpoints(-0.5, 0.5, layer_count), through_mm)
        fractions = np.meshgrid(*(compute_midpoints(-0.5, 0.5, count) for count in VOXEL_SAMPLES))
        self._voxel_mm = np.reshape(fractions, (3, -1)).T @ np.vstack([plane.steps_mm, through_mm])

    def add_heat(self, lines: AnyArray, fine: Float32Array, pose: FloatArray) -> None:
        """Add the change that heat causes at `pose` to the (line, row) signal `lines`, in place.

        `fine` is the unheated (col, row) tissue signal on the fine grid.
        """
        if not (box := self._find_heated_box(pose)):
            return
        rows, cols = box
        tissue = fine[cols, rows]
        steps_mm = self._plane.steps_mm[::-1] / self._oversampling
        corner_mm = self._plane.origin_mm + np.dot([cols.start, rows.start], steps_mm)
        rest_mm = _map_planes_to_rest(pose, corner_mm + self._layers_mm, steps_mm, tissue.shape)
        rise_c = self._heat.compute_rise_c(rest_mm).astype(np.float32)
        factor = np.exp(-SIGNAL_LOSS_PER_C * rise_c) * self._compute_phase_factor(
            PRF_PPM_PER_C * rise_c
        )
        change = tissue * (factor.reshape(-1, *tissue.shape).sum(axis=0) / len(self._layers_mm) - 1)
        lines[:, rows] += self._dft[cols].T @ change

    def compute_field_factor(self, pose: FloatArray, time_s: float) -> AnyArray:
        """Return each pixel's complex phase factor for the field at `pose` and `time_s`.

        The result is flat, row by row. The field is smooth, so it needs no finer grid.
        """
        return self._compute_phase_factor(self._field.compute_offset_ppm(pose, time_s))

    def compute_voxel_rise_c(self, centre_mm: FloatArray, pose: FloatArray) -> float:
        """Return the true mean rise in a voxel of this slice centred on `centre_mm`, at `pose`."""
        return float(
            self._heat.compute_rise_c(map_to_rest(centre_mm + self._voxel_mm, pose)).mean()
        )

    def _compute_phase_factor(self, shift_ppm: FloatArray) -> AnyArray:
        angle, factor = self._rad_per_ppm * shift_ppm, np.empty(len(shift_ppm), np.complex64)
        factor.real, factor.imag = np.cos(angle), np.sin(angle)
        return factor

    def _find_heated_box(self, pose: FloatArray) -> list[slice]:
        """Return the fine grid's row and column ranges that hold heated tissue; empty if none."""
        rest_mm = _map_planes_to_rest(
            pose, self._plane.origin_mm[None], self._plane.steps_mm, self._shape
        )
        warm = np.flatnonzero(self._heat.compute_rise_c(rest_mm) > MIN_RENDERED_RISE_C)
        indices, margin = np.divmod(warm, self._shape[1]), self._oversampling * MARGIN_PX
        return [
            slice(
                max(self._oversampling * index.min() - margin, 0),
                self._oversampling * index.max() + margin + 1,
            )
            for index in indices
            if len(index)
        ]


def _map_planes_to_rest(
    pose: FloatArray, origins_mm: FloatArray, steps_mm: FloatArray, shape: tuple[int, ...]
) -> Float32Array:
    """Return the (n, 3) rest positions of the planes' points, with each axis contiguous."""
    pose32, origins, steps = (
        np.ascontiguousarray(values, np.float32) for values in (pose, origins_mm, steps_mm)
    )
    return map_planes_to_rest(pose32, origins, steps, *shape).T


def _build_dft_matrix(length: int, oversampling: int) -> AnyArray:
    """Return the (sample, frequency) DFT from a fine line to its central `length` frequencies."""
    positions_px = np.arange(length * oversampling) / oversampling
    waves = np.exp(-2j * np.pi * np.outer(positions_px, fft.fftfreq(length)))
    return (waves / len(positions_px)).astype(np.complex64)
