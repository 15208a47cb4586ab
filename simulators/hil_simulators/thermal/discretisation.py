"""Lattices, cubic B-splines and diffusion eigenmodes across the simulated box."""

from collections.abc import Sequence

import numpy as np
from scipy.interpolate import BSpline
from scipy.linalg import eigh

from hil_drivers.core.arrays import AnyArray, Float32Array, FloatArray
from hil_drivers.core.jit import compile_inline, compile_kernel, f32, i32
from hil_drivers.core.simd import SimdVector, add_scaled

BOX_HALF_WIDTH_MM = 40.0  # of the simulated box: ten perfusion lengths

TABLE_STEP_MM = 0.005
TABLE_ROWS = round(2 * BOX_HALF_WIDTH_MM / TABLE_STEP_MM) + 1
# A table row has the values of the four splines that are non-zero there, then the first's index.
FIRST_SPLINE_COLUMN = 4

GAUSS_POINTS = 4  # exact for a product of two cubics


def build_graded_axis(spacing_mm: float, uniform_mm: float, growth: float) -> FloatArray:
    """Return positions in mm across the box, symmetric about its centre.

    They are `spacing_mm` apart up to `uniform_mm`. Beyond that, each step is `growth` times the
    last.
    """
    positions, step_mm = [0.0], spacing_mm
    while positions[-1] + 1.5 * step_mm < BOX_HALF_WIDTH_MM:
        positions.append(positions[-1] + step_mm)
        step_mm *= growth if positions[-1] >= uniform_mm else 1
    half = np.array([*positions, BOX_HALF_WIDTH_MM])
    return np.concatenate([-half[:0:-1], half])


def compute_midpoints(low: float, high: float, count: int) -> FloatArray:
    """Return the centres of `count` equal intervals from `low` to `high`."""
    return low + (high - low) * (np.arange(count) + 0.5) / count


def build_lattice_points(axes: Sequence[FloatArray]) -> FloatArray:
    """Return the (n, 3) points of the lattice on the three `axes`."""
    return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, 3)


def transform_axes(volume: AnyArray, matrices: Sequence[AnyArray]) -> AnyArray:
    """Multiply `volume` along each of its three axes by the matching one of `matrices`."""
    along_x, along_y, along_z = matrices
    _, rows, columns = volume.shape
    volume = (along_x @ volume.reshape(len(volume), -1)).reshape(-1, columns) @ along_z.T
    return along_y @ volume.reshape(len(along_x), rows, len(along_z))


class SplineBasis:
    """The cubic B-splines on `padded_knots_mm`, along one axis. All are zero outside the box."""

    def __init__(self, padded_knots_mm: FloatArray) -> None:
        positions_mm = np.linspace(-BOX_HALF_WIDTH_MM, BOX_HALF_WIDTH_MM, TABLE_ROWS)
        table = BSpline.design_matrix(positions_mm, padded_knots_mm, 3)
        self.table = np.c_[table.data.reshape(-1, 4), table.indices[::4]].astype(np.float32)
        self.spans_mm = np.c_[padded_knots_mm[:-4], padded_knots_mm[4:]]  # where each is not zero

    def evaluate_basis(self, positions_mm: FloatArray) -> Float32Array:
        """Return the (position, spline) values at `positions_mm`."""
        return _evaluate_basis(self.table, len(self.spans_mm), positions_mm)

    def project_profiles(self, positions_mm: FloatArray, profiles: Float32Array) -> Float32Array:
        """Return the (n, spline, profile) dot products of the splines with `profiles`.

        `profiles` is (position, profile), and is placed at each row of the (n, position)
        `positions_mm`.
        """
        return _project_profiles(self.table, len(self.spans_mm), positions_mm, profiles)


def sum_splines(
    axes: Sequence[SplineBasis], weights: Float32Array, points_mm: AnyArray
) -> FloatArray:
    """Return the field with (x, y, z) spline `weights` on `axes`, at the (n, 3) `points_mm`."""
    x, y, z = (axis.table for axis in axes)
    return _sum_splines(weights, x, y, z, np.ascontiguousarray(points_mm.T, np.float32))


@compile_inline
def _get_table_row(position_mm: float) -> np.uint32:
    return np.uint32(i32((position_mm + BOX_HALF_WIDTH_MM) * (1 / TABLE_STEP_MM) + 0.5))


@compile_kernel
def _evaluate_basis(
    table: Float32Array, spline_count: int, positions_mm: FloatArray
) -> Float32Array:
    values = np.zeros((len(positions_mm), spline_count), np.float32)
    for position, position_mm in enumerate(positions_mm):
        if abs(position_mm) <= BOX_HALF_WIDTH_MM:
            row = _get_table_row(position_mm)
            for k in range(4):
                values[position, i32(table[row, FIRST_SPLINE_COLUMN]) + k] = table[row, k]
    return values


@compile_kernel
def _project_profiles(
    table: Float32Array, spline_count: int, positions_mm: FloatArray, profiles: Float32Array
) -> Float32Array:
    profile_count = profiles.shape[1]
    products = np.zeros((len(positions_mm), spline_count, profile_count), np.float32)
    for n in range(len(positions_mm)):
        for position in range(len(profiles)):
            if abs(positions_mm[n, position]) <= BOX_HALF_WIDTH_MM:
                row = _get_table_row(positions_mm[n, position])
                for k in range(4):
                    spline, weight = (
                        np.uint32(i32(table[row, FIRST_SPLINE_COLUMN]) + k),
                        table[row, k],
                    )
                    for q in range(np.uint64(profile_count)):
                        products[n, spline, q] += weight * profiles[position, q]
    return products


@compile_kernel
def _sum_splines(
    weights: Float32Array, x: Float32Array, y: Float32Array, z: Float32Array, points: Float32Array
) -> FloatArray:
    sums = np.zeros(points.shape[1])
    _, rows, columns = weights.shape
    for p in range(len(sums)):
        px, py, pz = points[0, p], points[1, p], points[2, p]
        if (
            abs(px) <= BOX_HALF_WIDTH_MM
            and abs(py) <= BOX_HALF_WIDTH_MM
            and abs(pz) <= BOX_HALF_WIDTH_MM
        ):
            i, j, k = _get_table_row(px), _get_table_row(py), _get_table_row(pz)
            first = (
                i32(x[i, FIRST_SPLINE_COLUMN]) * rows + i32(y[j, FIRST_SPLINE_COLUMN])
            ) * columns + i32(z[k, FIRST_SPLINE_COLUMN])
            line: SimdVector = (f32(0), f32(0), f32(0), f32(0))  # along z
            for a in range(4):
                for b in range(4):
                    offset = first + (a * rows + b) * columns
                    line = add_scaled(line, x[i, a] * y[j, b], weights, offset)
            sums[p] = line[0] * z[k, 0] + line[1] * z[k, 1] + line[2] * z[k, 2] + line[3] * z[k, 3]
    return sums


class DiffusionModes:
    """Galerkin eigenfunctions of -d²/dx² in the cubic splines on `knots_mm`.

    They are orthonormal, and the first is constant.
    """

    def __init__(self, knots_mm: FloatArray) -> None:
        padded_mm = np.pad(knots_mm, 3, mode="edge")
        splines = BSpline(padded_mm, np.eye(len(knots_mm) + 2), 3)
        positions, weights = np.polynomial.legendre.leggauss(GAUSS_POINTS)
        half_widths_mm = np.diff(knots_mm)[:, None] / 2
        positions_mm = (knots_mm[:-1, None] + half_widths_mm * (1 + positions)).ravel()
        sqrt_weights = np.sqrt(half_widths_mm * weights).reshape(-1, 1)
        values, slopes = (
            sqrt_weights * splines(positions_mm),
            sqrt_weights * splines(positions_mm, 1),
        )
        self.eigenvalues_per_mm2, eigenvectors = eigh(slopes.T @ slopes, values.T @ values)
        self.to_spline_matrix = (eigenvectors * np.sign(eigenvectors[0, 0])).astype(np.float32)
        self.splines = SplineBasis(padded_mm)

    def evaluate_modes(self, positions_mm: FloatArray) -> Float32Array:
        """Return the (position, mode) values at `positions_mm`; zero outside the box."""
        return self.splines.evaluate_basis(positions_mm) @ self.to_spline_matrix
