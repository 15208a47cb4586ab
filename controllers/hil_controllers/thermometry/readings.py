"""The thermometer interface, its readings, and the sampling of moving tissue behind them."""

import cmath
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from hil_controllers.estimation.images import build_pixel_grid, warp_image
from hil_controllers.estimation.interface import Estimate, Prescription
from hil_drivers.core.arrays import AnyArray, BoolArray, Float32Array, FloatArray, IntArray
from hil_drivers.core.jit import compile_kernel
from hil_drivers.devices.scanner import Frame

TARGET_REGION_MM = 8  # half-width of the square in which the hottest voxel is sought
NO_PIXEL = (0, 0)  # on the border, so it is never a peak

InvalidReason = Literal["not finite", "weak signal", "unfamiliar motion", "poor fit", "phase jump"]


class PhaseSampler:
    """Samples complex frames at points that move with the tissue.

    `points`, `near` and `map` are index ranges into the samples: a voxel on each prescribed point,
    the voxels near the target, and the map's pixels.

    The map is interpolated bilinearly, which lowers a sharp peak. A voxel is interpolated by sinc:
    it reads what a pixel centred there would, wherever that lies on the grid.
    """

    def __init__(self, prescription: Prescription) -> None:
        points_px, frame = prescription.points_px, prescription.frame
        self.shape, self.pixel_mm = frame.image.shape, np.array(frame.geometry.pixel_mm)
        radius_px = (TARGET_REGION_MM / self.pixel_mm).astype(int)
        self._steps_px = [np.arange(-radius, radius + 1) for radius in radius_px]
        near_px = points_px[0] - radius_px + build_pixel_grid(tuple(2 * radius_px + 1))
        self.positions_px = np.vstack(
            [points_px, near_px, build_pixel_grid(self.shape)], dtype=np.float32
        )
        self.points = slice(0, len(points_px))
        self.near = slice(self.points.stop, self.points.stop + len(near_px))
        self.map = slice(self.near.stop, None)

    def sample_image(
        self, image: AnyArray, field: Float32Array, points_px: FloatArray
    ) -> tuple[Float32Array, Float32Array]:
        """Return the magnitude and the phase of `image` at each sample point.

        `field` and `points_px` give the tissue's displacement and the prescribed points in this
        frame. The complex values are interpolated, which is correct across phase wraps.
        """
        down, across = (
            _compute_sinc_weights(np.append(centres_px, centres_px[0] + steps_px), length)
            for centres_px, steps_px, length in zip(
                points_px.T, self._steps_px, self.shape, strict=True
            )
        )
        point_count, field = len(points_px), np.ascontiguousarray(field, np.float32)

        def interpolate_part(part: Float32Array) -> Float32Array:
            lines = down @ part
            on_points = (lines[:point_count] * across[:point_count]).sum(axis=1)
            near = lines[point_count:] @ across[point_count:].T
            return np.concatenate([on_points, near.ravel(), warp_image(part, field).ravel()])

        real, imag = (
            interpolate_part(np.array(part, np.float32, order="C"))
            for part in (image.real, image.imag)
        )
        return np.sqrt(real * real + imag * imag), np.arctan2(imag, real)


def _compute_sinc_weights(centres_px: FloatArray, length: int) -> Float32Array:
    """Return the (centre, pixel) sinc weights for `centres_px` on a line of `length` pixels."""
    return np.sinc(np.arange(length) - centres_px[:, None]).astype(np.float32)


@dataclass(frozen=True, slots=True, eq=False)
class TemperatureMap:
    """One frame's thermometry in the tissue's frame: each (row, col) is the prescription's."""

    estimate: Estimate
    image: AnyArray  # complex, as acquired
    field: Float32Array  # (2, row, col) in pixels, from the prescription's frame to `image`
    c_per_rad: float  # negative if heat lowers the phase
    unheated_rad: Float32Array  # the baseline plus the background
    rise_c: Float32Array
    smoothed_rad: Float32Array  # the rise in earlier frames
    noise_c: Float32Array  # the SD of `rise_c` in learning
    has_signal: BoolArray  # never on the image's border

    def locate_px(self, points_mm: FloatArray) -> IntArray:
        """Return the (n, 2) pixels of the tissue that lies at the (n, 3) `points_mm` in this frame.

        A point outside the image gets a pixel on its border.
        """
        return _invert_field(self.field, self.estimate.geometry.to_pixel(points_mm))

    def measure_peak_c(self, region: BoolArray) -> float:
        """Return the rise in a voxel centred on the hottest point of `region`; -inf if it is empty.

        Earlier frames choose the point, so that this frame's noise does not inflate the result. The
        voxel is interpolated by sinc, since the bilinear `rise_c` lowers a sharp peak.
        """
        pixel, down, across = _build_peak_voxel(
            region & self.has_signal, self.smoothed_rad, self.unheated_rad, self.field
        )
        if pixel == NO_PIXEL:
            return -math.inf
        coarse_c, phase = float(self.rise_c[pixel]), cmath.phase(down @ self.image @ across)
        return coarse_c + math.remainder(
            self.c_per_rad * phase - coarse_c, math.tau * self.c_per_rad
        )


def compile_map_kernels() -> None:
    """Compile the kernels of `TemperatureMap`, so that the first frame does not wait for them."""
    field = np.zeros((2, 3, 3), np.float32)
    _invert_field(field, np.zeros((1, 2)))
    _build_peak_voxel(field[0] > 0, field[0], field[0], field)


@compile_kernel
def _invert_field(field: Float32Array, points_px: FloatArray) -> IntArray:
    """Return the pixels that `field` displaces to `points_px`, by fixed-point iteration."""
    pixels = np.empty((len(points_px), 2), np.int64)
    for i in range(len(points_px)):
        for iteration in range(3):
            row, col = pixels[i, 0], pixels[i, 1]
            for axis in range(2):
                located = points_px[i, axis] - (field[axis, row, col] if iteration else 0) + 0.5
                if math.isnan(located):
                    raise ValueError("cannot locate a point that is NaN")
                pixels[i, axis] = min(max(located, 0), field.shape[axis + 1] - 1)
    return pixels


@compile_kernel
def _build_peak_voxel(
    candidates: BoolArray, smoothed_rad: Float32Array, unheated_rad: Float32Array, field: AnyArray
) -> tuple[tuple[int, int], AnyArray, AnyArray]:
    """Return the hottest interior pixel of `candidates`, or `NO_PIXEL`, and its voxel's weights.

    The phase of `down @ image @ across` is that of a voxel on the peak, less its unheated phase.
    """
    (row_count, col_count), (row, col), peak_rad = candidates.shape, NO_PIXEL, -np.inf
    for i in range(1, row_count - 1):
        for j in range(1, col_count - 1):
            if candidates[i, j] and smoothed_rad[i, j] > peak_rad:
                row, col, peak_rad = i, j, smoothed_rad[i, j]
    row_offset = _find_vertex(smoothed_rad[row - 1, col], peak_rad, smoothed_rad[row + 1, col])
    col_offset = _find_vertex(smoothed_rad[row, col - 1], peak_rad, smoothed_rad[row, col + 1])
    unheated = 0j
    for i in range(-1, 2):
        for j in range(-1, 2):
            weight = max(1 - abs(row_offset - i), 0) * max(1 - abs(col_offset - j), 0)
            unheated += weight * cmath.exp(1j * unheated_rad[row + i, col + j])
    down = np.sinc(np.arange(row_count) - (row + row_offset + field[0, row, col]))
    across = np.sinc(np.arange(col_count) - (col + col_offset + field[1, row, col]))
    return (row, col), down.astype(np.complex64), across * unheated.conjugate()


@compile_kernel
def _find_vertex(before: float, middle: float, after: float) -> float:
    """Return where a parabola through three samples peaks, within ±0.5 of the middle one."""
    return min(max((after - before) / max(2 * (2 * middle - before - after), 1e-6), -0.5), 0.5)


@dataclass(frozen=True, slots=True, eq=False)
class TemperatureReading:
    """One frame's temperatures, as rises over those during learning."""

    acquired_ns: int
    rise_c: float  # in the control voxel: one pixel in size, and centred on the moving target
    hottest_c: float  # in any such voxel near the target
    noise_c: float  # the SD to expect of `rise_c`
    invalid_reason: InvalidReason | None
    points_c: FloatArray  # in a voxel on each prescribed point
    build_map_c: Callable[
        [], Float32Array
    ]  # on the prescription's frame; NaN where there is no signal
    pixel_map: TemperatureMap | None = None  # None if the frame is not finite

    @property
    def is_valid(self) -> bool:
        """Whether the reading may be used for control."""
        return self.invalid_reason is None


class Thermometer(Protocol):
    """Measures the temperature rise of moving tissue from complex frames."""

    def learn(
        self, frames: Sequence[Frame], estimates: Sequence[Estimate], prescription: Prescription
    ) -> None:
        """Learn the baseline from unheated complex `frames` of one slice and their `estimates`.

        `prescription` gives the reference frame and the points to measure.
        """

    def update(self, frame: Frame, estimate: Estimate) -> TemperatureReading:
        """Return the temperatures in `frame`, whose motion is `estimate`."""
