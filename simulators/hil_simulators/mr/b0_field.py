"""Changes of the main (B0) field caused by breathing, the heartbeat and magnet drift.

Air that replaces tissue acts as a dipole along the bore: a volume V changes the field by
Δχ·V·(3cos²θ − 1)/(4πr³). Each lung is modelled as one such dipole, and the heart as a third.
"""

import numpy as np

from hil_drivers.core.arrays import Float32Array, FloatArray
from hil_drivers.core.jit import compile_kernel, f32
from hil_simulators.patient.deformation import TARGET_MM, PoseIndex

AIR_PPM = 9.4  # susceptibility of air minus that of tissue
SOURCES_MM = np.array([[-60.0, 5, 130], [60, 5, 120], [25, -35, 85]])  # two lungs and the heart
SOURCE_RADIUS_MM = 40  # smaller distances are clamped to this, which bounds the field
# A breath of 10 mm is 250 mL per lung. The displaced tissue stays nearby and cancels about half.
AIR_ML_PER_MM = 12.5
CHEST_GAIN_PER_MM = 0.015  # deep breaths expand the chest more
BELLY_AIR_REDUCTION = 0.3  # belly breathing takes less air for the same motion
LAGGING_FRACTION = 0.5  # fraction of the air that follows the lagging organs, not the diaphragm
HEARTBEAT_ML = 20  # amplitude of the variation of the heart's outer volume
DRIFT_SLOPE_PER_MM = np.array([0.001, 0.001, 0.002])  # the shims warm unevenly


class B0FieldModel:
    """The B0 offset at the fixed (n, 3) `points_mm`.

    `drift_ppm_per_min` is the drift rate at the target.
    """

    def __init__(self, points_mm: FloatArray, drift_ppm_per_min: float) -> None:
        self._points_mm = np.ascontiguousarray(points_mm.T, np.float32)
        drift_gain = 1 + (points_mm - TARGET_MM) @ DRIFT_SLOPE_PER_MM
        self._drift_ppm_per_s = (drift_ppm_per_min / 60 * drift_gain).astype(np.float32)

    def compute_offset_ppm(self, pose: FloatArray, time_s: float) -> Float32Array:
        """Return each point's offset in ppm for `pose` at `time_s`, from mid-breath at time 0."""
        breath_mm, shift_mm = (
            pose[PoseIndex.BREATH : PoseIndex.SHIFT],
            pose[PoseIndex.SHIFT : PoseIndex.LAG],
        )
        depth_mm = -(breath_mm[2] + LAGGING_FRACTION * pose[PoseIndex.LAG])
        gain = 1 + CHEST_GAIN_PER_MM * depth_mm - BELLY_AIR_REDUCTION * pose[PoseIndex.BELLY]
        lung_ml = AIR_ML_PER_MM * gain * depth_mm
        air_mm3 = 1000 * np.array([lung_ml, lung_ml, HEARTBEAT_ML * pose[PoseIndex.PULSE]])
        sources_mm = SOURCES_MM + shift_mm + breath_mm / 2
        dipoles_ppm = _sum_dipole_fields(
            self._points_mm, sources_mm, AIR_PPM * air_mm3 / (4 * np.pi)
        )
        return dipoles_ppm + self._drift_ppm_per_s * f32(time_s)


@compile_kernel
def _sum_dipole_fields(
    points_mm: Float32Array, sources_mm: FloatArray, strengths: FloatArray
) -> Float32Array:
    """Return the field at the (3, n) `points_mm` of dipoles of `strengths` at `sources_mm`."""
    field_ppm = np.zeros(points_mm.shape[1], np.float32)
    for k in range(len(strengths)):
        sx, sy, sz = f32(sources_mm[k, 0]), f32(sources_mm[k, 1]), f32(sources_mm[k, 2])
        strength = f32(strengths[k])
        for i in range(len(field_ppm)):
            x, y, z = points_mm[0, i] - sx, points_mm[1, i] - sy, points_mm[2, i] - sz
            r_squared = max(x * x + y * y + z * z, f32(SOURCE_RADIUS_MM**2))
            angular_term = f32(2) * z * z - x * x - y * y
            field_ppm[i] += strength * angular_term / (r_squared * r_squared * np.sqrt(r_squared))
    return field_ppm
