"""The anatomy of the digital abdomen at mid-breath, painted into a volume of 1 mm voxels."""

from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field
from scipy.ndimage import gaussian_filter

from hil_drivers.core.arrays import AnyArray, Float32Array, FloatArray
from hil_drivers.core.jit import compile_inline, compile_kernel, f32, i32, map_in_threads
from hil_drivers.core.options import Options
from hil_simulators.noise import create_rng
from hil_simulators.patient.deformation import (
    AORTA_MM,
    CAVITY_CENTRE_Y_MM,
    CAVITY_RADII_MM,
    TARGET_MM,
    VOLUME_ORIGIN_MM,
    VOLUME_SHAPE,
)

SLAB_COUNT = 4  # slabs of the volume that are painted in parallel
TEXTURE_TILE_SIZE = 64  # period in voxels of the tissue texture along x and y

LIVER_SIGNAL = 100  # the reference signal for the SNR
AIR_SIGNAL = 0


class VoxelCanvas:
    """A volume of signals from 0 to 255, with a random tissue texture drawn from `rng`.

    `x_mm` and `y_mm` broadcast to maps with one value for each head-to-foot voxel column.
    """

    def __init__(self, rng: np.random.Generator) -> None:
        self.voxels = np.zeros(VOLUME_SHAPE, np.uint8)
        self.x_mm = np.arange(VOLUME_SHAPE[0])[:, None] + VOLUME_ORIGIN_MM[0]
        self.y_mm = np.arange(VOLUME_SHAPE[1])[None, :] + VOLUME_ORIGIN_MM[1]
        white_noise = rng.standard_normal(
            (TEXTURE_TILE_SIZE, TEXTURE_TILE_SIZE, VOLUME_SHAPE[2] // 3), np.float32
        )
        texture = gaussian_filter(white_noise, 2.0, mode="wrap", truncate=3)
        self._texture = np.tile(texture / texture.std(), 3)

    def paint_layer(
        self, bottom_mm: ArrayLike, top_mm: ArrayLike, signal: float, relative_sd: float = 0.0
    ) -> None:
        """Fill the space between the height maps `bottom_mm` and `top_mm` with `signal`.

        `relative_sd` is the standard deviation of the texture, as a fraction of `signal`.
        """
        self._fill_columns(bottom_mm, top_mm, 1, signal, relative_sd)

    def paint_prism(self, depth_mm: FloatArray, signal: float, relative_sd: float = 0.0) -> None:
        """Fill every voxel column whose `depth_mm` inside a shape is positive with `signal`.

        `relative_sd` is the standard deviation of the texture, as a fraction of `signal`.
        """
        self._fill_columns(-1e4, 1e4, np.clip(depth_mm + 0.5, 0, 1), signal, relative_sd)

    def paint_ellipsoid(self, centre_mm: ArrayLike, radii_mm: ArrayLike, signal: float) -> None:
        """Fill the axis-aligned ellipsoid at `centre_mm`, of `radii_mm`, with `signal`."""
        self.paint_tube(centre_mm, centre_mm, radii_mm, signal)

    def paint_tube(
        self, start_mm: ArrayLike, end_mm: ArrayLike, radii_mm: ArrayLike, signal: float
    ) -> None:
        """Fill the volume that an ellipsoid sweeps from `start_mm` to `end_mm` with `signal`.

        `radii_mm` holds three semi-axes, or one radius for a sphere.
        """
        start, end = np.subtract(start_mm, VOLUME_ORIGIN_MM), np.subtract(end_mm, VOLUME_ORIGIN_MM)
        radii = np.ones(3) * np.asarray(radii_mm)
        low = np.clip(np.minimum(start, end) - radii - 1, 0, VOLUME_SHAPE).astype(np.int64)
        high = np.clip(np.maximum(start, end) + radii + 2, 0, VOLUME_SHAPE).astype(np.int64)
        _paint_tube(self.voxels, low, high, start, (end - start) / radii, radii, float(signal))

    def _fill_columns(
        self,
        bottom_mm: ArrayLike,
        top_mm: ArrayLike,
        coverage: ArrayLike,
        signal: float,
        relative_sd: float,
    ) -> None:
        maps = np.empty((3, *VOLUME_SHAPE[:2]), np.float32)
        maps[0], maps[1], maps[2] = bottom_mm, top_mm, coverage
        maps[:2] -= VOLUME_ORIGIN_MM[2]
        signal_arguments = f32(signal), f32(signal * relative_sd), self._texture
        map_in_threads(
            partial(_paint_columns, self.voxels, maps, *signal_arguments), range(SLAB_COUNT)
        )


@compile_inline
def _blend_signal(old_signal: int, new_signal: float, coverage: float) -> int:
    mixed = f32(old_signal) + min(max(coverage, f32(0)), f32(1)) * (new_signal - f32(old_signal))
    return i32(min(max(mixed + f32(0.5), f32(0)), f32(255)))


@compile_kernel
def _paint_columns(
    voxels: AnyArray,
    maps: Float32Array,
    signal: float,
    signal_sd: float,
    tile: AnyArray,
    slab_index: int,
) -> None:
    for i in range(
        len(voxels) * slab_index // SLAB_COUNT, len(voxels) * (slab_index + 1) // SLAB_COUNT
    ):
        for j in range(voxels.shape[1]):
            bottom, top, coverage = maps[0, i, j], maps[1, i, j], maps[2, i, j]
            if coverage == 0 or top <= bottom:
                continue
            first, last = max(int(bottom), 0), max(int(top) + 2, 0)
            column = voxels[i, j, first:last]
            texture = tile[i % TEXTURE_TILE_SIZE, j % TEXTURE_TILE_SIZE, first:last]
            for k in range(len(column)):
                z = f32(i32(first + k))
                fraction = min(min(z - bottom, top - z) + f32(0.5), coverage)
                column[k] = _blend_signal(column[k], signal + signal_sd * texture[k], fraction)


@compile_kernel
def _paint_tube(
    voxels: AnyArray,
    low: AnyArray,
    high: AnyArray,
    start: FloatArray,
    extent: FloatArray,
    radii: FloatArray,
    signal: float,
) -> None:
    """Paint a tube between the voxel indices `low` and `high`.

    `extent` is the tube's length along each axis, in units of `radii`.
    """
    rx, ry, rz = extent[0], extent[1], extent[2]
    inverse_length_squared, min_radius = 1 / max(rx * rx + ry * ry + rz * rz, 1e-9), radii.min()
    z0, z_step = (low[2] - start[2]) / radii[2], 1 / radii[2]
    for i in range(low[0], high[0]):
        for j in range(low[1], high[1]):
            x, y = (i - start[0]) / radii[0], (j - start[1]) / radii[1]
            column = voxels[i, j, low[2] : high[2]]
            for k in range(len(column)):
                z = z0 + k * z_step
                fraction = min(max((x * rx + y * ry + z * rz) * inverse_length_squared, 0.0), 1.0)
                distance_squared = (
                    (x - fraction * rx) ** 2 + (y - fraction * ry) ** 2 + (z - fraction * rz) ** 2
                )
                coverage = (f32(1) - np.sqrt(f32(distance_squared))) * f32(min_radius) + f32(0.5)
                column[k] = _blend_signal(column[k], f32(signal), coverage)


class TissueSignals(NamedTuple):
    """The signal of each tissue, from 0 to 255. The defaults are for gradient-echo EPI."""

    lung: int = 10
    bone: int = 45
    diaphragm: int = 50
    fat: int = 60
    muscle: int = 80
    medulla: int = 95
    bowel: int = 110
    spleen: int = 140
    cortex: int = 155
    blood: int = 160
    fluid: int = 190


class Anatomy(Options):
    """The options that define the anatomy of one simulated subject."""

    subject: int = Field(0, ge=0, description="Seed of the vessels, the bowel and the organ sizes.")
    lesion_diameter_mm: float = Field(
        20, ge=4, le=60, description="Diameter of the spherical target lesion."
    )
    lesion_contrast: float = Field(
        1.4, ge=0, le=2.5, description="Ratio of lesion signal to liver signal."
    )

    def render_voxels(self, tissues: TissueSignals) -> AnyArray:
        """Return the uint8 signal volume of `VOLUME_SHAPE`, with the contrast of `tissues`."""
        rng = create_rng(self.subject, "anatomy")
        canvas = VoxelCanvas(rng)
        cavity_mm = _compute_ellipse_depth_mm(canvas, CAVITY_CENTRE_Y_MM, CAVITY_RADII_MM)
        diaphragm_mm = np.where(cavity_mm > -2, _compute_diaphragm_height_mm(canvas, rng), -1e3)
        canvas.paint_layer(-1e3, diaphragm_mm, tissues.fat, relative_sd=0.1)
        _paint_bowel(canvas, tissues, rng)
        _paint_liver(canvas, tissues, rng, diaphragm_mm)
        _paint_kidneys_and_spleen(canvas, tissues, rng)
        canvas.paint_ellipsoid(
            TARGET_MM, self.lesion_diameter_mm / 2, LIVER_SIGNAL * self.lesion_contrast
        )
        _paint_chest(canvas, tissues, rng, diaphragm_mm)
        _paint_aorta(canvas, tissues)
        _paint_body_wall(canvas, tissues, cavity_mm)
        return canvas.voxels


def _compute_ellipse_depth_mm(
    canvas: VoxelCanvas, centre_y_mm: float, radii_mm: tuple[float, float]
) -> FloatArray:
    """Return the approximate depth of each voxel column inside an elliptic cylinder."""
    radius = np.hypot(canvas.x_mm / radii_mm[0], (canvas.y_mm - centre_y_mm) / radii_mm[1])
    return (1 - radius) * np.mean(radii_mm)


def _compute_diaphragm_height_mm(canvas: VoxelCanvas, rng: np.random.Generator) -> FloatArray:
    """Return the diaphragm's height for each voxel column: two domes, the right one higher."""
    x, y = canvas.x_mm, canvas.y_mm
    right = rng.uniform(52, 62) - ((x + 58) / 9.5) ** 2 - ((y - 5) / 11) ** 2
    left = 38 - ((x - 55) / 10) ** 2 - ((y - 5) / 11) ** 2
    return 8 * np.logaddexp(right / 8, left / 8)


def _paint_bowel(canvas: VoxelCanvas, tissues: TissueSignals, rng: np.random.Generator) -> None:
    for _ in range(45):
        start_mm = rng.uniform((-110, -85, -185), (115, -25, -75))
        end_mm = start_mm + rng.normal(0, 14, 3)
        canvas.paint_tube(start_mm, end_mm, 12, tissues.bowel)
        canvas.paint_tube(
            start_mm, end_mm, 8, int(rng.choice([tissues.lung, tissues.muscle, tissues.spleen]))
        )
    canvas.paint_ellipsoid((60, -30, -15), (38, 32, 42), tissues.bowel)  # stomach
    canvas.paint_ellipsoid((60, -30, -15), (32, 26, 36), tissues.spleen)


def _paint_liver(
    canvas: VoxelCanvas, tissues: TissueSignals, rng: np.random.Generator, diaphragm_mm: FloatArray
) -> None:
    """Paint the liver as a wedge below the height map `diaphragm_mm`.

    Portal veins branch from the hilum, and hepatic veins from above it.
    """
    x, y = canvas.x_mm, canvas.y_mm
    notch_mm = 16 * np.exp(-(((x + 66) / 30) ** 2) - (y / 40) ** 2)  # renal impression
    underside_mm = (
        rng.uniform(-66, -58) + 0.62 * (x + 65) + 0.15 * y + ((x + 65) / 22) ** 2 + notch_mm
    )
    canvas.paint_layer(underside_mm, diaphragm_mm, LIVER_SIGNAL, relative_sd=0.04)

    def is_in_liver(point_mm: FloatArray) -> bool:
        i, j = int(point_mm[0] - x[0, 0]), int(point_mm[1] - y[0, 0])
        return bool(underside_mm[i, j] + 3 < point_mm[2] < diaphragm_mm[i, j] - 3)

    def paint_branch(start_mm: FloatArray, direction: FloatArray, radius_mm: float) -> None:
        direction = direction / np.linalg.norm(direction)
        end_mm = start_mm + direction * rng.uniform(14, 24)
        if radius_mm < 1 or not is_in_liver(end_mm):
            return
        canvas.paint_tube(start_mm, end_mm, radius_mm, tissues.blood)
        deflection = np.cross(direction, rng.normal(0, 1, 3))
        deflection /= np.linalg.norm(deflection)
        paint_branch(end_mm, direction + 0.3 * deflection, 0.8 * radius_mm)
        paint_branch(end_mm, direction - 0.9 * deflection, 0.62 * radius_mm)

    for direction in ((-1, 0.3, -0.15), (-1, -0.7, 0.2), (0.4, -0.8, 0.8)):
        paint_branch(np.array([-32.0, 8, -20]), np.array(direction), 4.8)
    for direction in ((-1, 0.05, -0.2), (-0.7, -1, -0.4), (-0.8, 0.6, -0.6)):
        paint_branch(np.array([-22.0, 30, 28]), np.array(direction), 4.2)


def _paint_kidneys_and_spleen(
    canvas: VoxelCanvas, tissues: TissueSignals, rng: np.random.Generator
) -> None:
    canvas.paint_ellipsoid((95, 30, -10), (24, 32, 42), tissues.spleen)
    for side in (-1, 1):
        centre_mm = np.array([side * 62, -2, -92]) + rng.normal(0, 2, 3)
        pole_mm, medial = np.array([-side * 6, 6, 22]), np.array([-side, 0, 0])
        upper_mm, lower_mm = centre_mm + pole_mm, centre_mm - pole_mm
        canvas.paint_tube(upper_mm, lower_mm, (30, 26, 33), tissues.fat)
        canvas.paint_tube(upper_mm, lower_mm, (26, 22, 29), tissues.cortex)
        for angle in np.linspace(-1.5, 1.5, 7):
            pyramid_mm = centre_mm + 1.6 * pole_mm * np.sin(angle) - 14 * medial * np.cos(angle)
            canvas.paint_ellipsoid(pyramid_mm, (5.5, 11, 5.5), tissues.medulla)
        canvas.paint_tube(centre_mm + 4 * medial, centre_mm + 26 * medial, (8, 9, 15), tissues.fat)
        canvas.paint_tube(
            centre_mm + 6 * medial, centre_mm + 26 * medial - (0, 0, 9), 3.5, tissues.fluid
        )


def _paint_chest(
    canvas: VoxelCanvas, tissues: TissueSignals, rng: np.random.Generator, diaphragm_mm: FloatArray
) -> None:
    in_cavity = diaphragm_mm > -1e3
    canvas.paint_layer(diaphragm_mm, np.where(in_cavity, 1e3, -1e3), tissues.lung, relative_sd=0.3)
    for _ in range(70):
        start_mm = rng.uniform((-115, -70, 75), (115, 70, 165))
        canvas.paint_tube(
            start_mm, start_mm + rng.normal(0, 7, 3), rng.uniform(1, 2), tissues.muscle
        )
    canvas.paint_ellipsoid((25, -35, 85), (58, 45, 45), tissues.muscle)  # heart
    canvas.paint_ellipsoid((25, -35, 87), (47, 34, 35), tissues.blood)
    canvas.paint_layer(diaphragm_mm, np.where(in_cavity, diaphragm_mm + 4, -1e3), tissues.diaphragm)


def _paint_aorta(canvas: VoxelCanvas, tissues: TissueSignals) -> None:
    axis_distance_mm = np.hypot(canvas.x_mm - AORTA_MM[0], canvas.y_mm - AORTA_MM[1])
    canvas.paint_prism(12 - axis_distance_mm, tissues.diaphragm)
    canvas.paint_prism(10 - axis_distance_mm, tissues.fluid)


def _paint_body_wall(canvas: VoxelCanvas, tissues: TissueSignals, cavity_mm: FloatArray) -> None:
    skin_mm = _compute_ellipse_depth_mm(canvas, 2, (162, 130))
    canvas.paint_prism(np.minimum(skin_mm, -cavity_mm), tissues.fat, relative_sd=0.1)
    canvas.paint_prism(np.minimum(skin_mm - 11, -cavity_mm), tissues.muscle, relative_sd=0.1)
    for height_mm in range(-180, 170, 30):
        canvas.paint_tube(
            (0, 104, height_mm - 6), (0, 104, height_mm + 6), (19, 15, 6), tissues.bone
        )
        canvas.paint_ellipsoid((0, 104, height_mm + 15), (18, 14, 3.5), tissues.spleen)  # disc
    canvas.paint_prism(-skin_mm, AIR_SIGNAL)
    # A uniform lining keeps the sliding organs and the wall from sharing a voxel.
    canvas.paint_prism(2 - np.abs(cavity_mm), tissues.diaphragm)
