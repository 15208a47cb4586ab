"""A ray model of the sound that the elements of a phased array emit."""

import math
from enum import IntEnum

import numpy as np
from scipy.special import j1

from hil_drivers.core.arrays import Float32Array, FloatArray
from hil_drivers.core.jit import compile_inline, compile_kernel, f32, i32
from hil_drivers.physics.elements import TransducerElements

DIRECTIVITY_STEP = 0.002  # step of ka·sin θ in the directivity table


class SourceRow(IntEnum):
    """Row indices of the source table. Rows 0 to 2 hold the elements' x, y and z."""

    INVERSE_DISTANCE = 3  # from the natural focus, 1/mm
    STRENGTH = 4  # the amplitude on the element's axis times the distance
    DIRECTIVITY_STEPS = 5  # ka, in steps of the directivity table


def build_ray_tables(
    elements: TransducerElements, wavenumber: float, narrowing: float
) -> tuple[Float32Array, Float32Array]:
    """Return the source table of `elements`, and the directivity table of a circular piston.

    The elements are driven equally and emit one watt in total. `wavenumber` is in rad/mm, and
    `narrowing` is the factor by which each element's beam is narrowed.
    """
    areas_mm2 = np.pi * elements.radii_mm**2
    strengths = wavenumber * areas_mm2 / (2 * np.pi * np.sqrt(areas_mm2.sum()))
    steps = narrowing * wavenumber * elements.radii_mm / DIRECTIVITY_STEP
    inverse_distance = 1 / np.linalg.norm(elements.centres_mm, axis=1)
    sources = np.array([*elements.centres_mm.T, inverse_distance, strengths, steps], np.float32)
    bin_centres = DIRECTIVITY_STEP * (np.arange(steps.max() + 2) + 0.5)
    return sources, (2 * j1(bin_centres) / bin_centres).astype(np.float32)


@compile_inline
def _compute_attenuation(nepers: float) -> float:
    """Approximate exp(-`nepers`) in a form that vectorises."""
    x = nepers * f32(1 / 32)
    factor = f32(1) / (f32(1) + x * (f32(1) + x * (f32(1 / 2) + x * f32(1 / 6))))
    for _ in range(5):
        factor *= factor
    return factor


@compile_kernel
def trace_rays(
    points_mm: FloatArray,
    sources: Float32Array,
    directivity: Float32Array,
    depth_mm: float,
    loss_per_mm: float,
) -> tuple[Float32Array, Float32Array]:
    """Return the length in mm and amplitude in √(W/mm²) of each element's ray to `points_mm`.

    `sources` and `directivity` come from `build_ray_tables`. Rays are straight, and are attenuated
    by `loss_per_mm` nepers per mm only behind a flat skin that lies `depth_mm` before the natural
    focus.
    """
    element_count = sources.shape[1]
    lengths = np.empty((len(points_mm), element_count), np.float32)
    amplitudes, steps = np.empty_like(lengths), np.empty(element_count, np.int32)
    for p in range(len(points_mm)):
        x, y, z = f32(points_mm[p, 0]), f32(points_mm[p, 1]), f32(points_mm[p, 2])
        point_depth = max(y + f32(depth_mm), f32(0))
        for e in range(element_count):
            ex, ey, ez = sources[0, e], sources[1, e], sources[2, e]
            dx, dy, dz = x - ex, y - ey, z - ez
            length = max(math.sqrt(dx * dx + dy * dy + dz * dz), f32(1))
            cosine = (
                (dx * ex + dy * ey + dz * ez)
                * sources[SourceRow.INVERSE_DISTANCE.value, e]
                / length
            )
            sine_squared = f32(1) - cosine * cosine
            sine = math.sqrt(sine_squared) if sine_squared > 0 else f32(0)
            in_tissue = length * min(point_depth / max(dy, f32(1)), f32(1))
            unattenuated = sources[SourceRow.STRENGTH.value, e] / length
            lengths[p, e], amplitudes[p, e] = (
                length,
                unattenuated * _compute_attenuation(f32(loss_per_mm) * in_tissue),
            )
            steps[e] = i32(sine * sources[SourceRow.DIRECTIVITY_STEPS.value, e])
        for e in range(element_count):
            amplitudes[p, e] *= directivity[np.uint32(steps[e])]
    return lengths, amplitudes
