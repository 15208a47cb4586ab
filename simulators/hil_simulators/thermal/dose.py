"""Thermal dose in cumulative equivalent minutes at 43 °C, and the lesion that it makes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.interpolate import CubicSpline

from hil_drivers.core.arrays import BoolArray, Float32Array, FloatArray
from hil_drivers.physics.thermal_dose import LETHAL_CEM43, compute_cem43_per_s
from hil_simulators.thermal.discretisation import compute_midpoints, transform_axes

MIN_DOSE_TEMPERATURE_C = 39.0  # no dose is counted below it, where an hour would give 0.23 CEM43
DOSE_OFFSET_CEM43 = 0.01  # keeps the logarithm of zero dose finite
MAX_LOGARITHM = 80  # keeps the exponential within single precision
LESION_SAMPLE_COUNT = 128  # along each side of a box whose ablated volume is measured


@dataclass(frozen=True)
class Lesion:
    """The tissue that has received a lethal thermal dose."""

    volume_mm3: float
    coverage: float  # the fraction of the target that is ablated
    outside_mm3: float  # ablated outside the target


class ThermalDoseGrid:
    """Thermal dose on the lattice of `axes_mm`, in tissue that starts at `body_c`.

    Between nodes its logarithm is interpolated, since that is nearly linear in the temperature.
    """

    def __init__(self, axes_mm: Sequence[FloatArray], body_c: float) -> None:
        self.axes_mm, self._body_c = axes_mm, body_c
        self.min_rise_c = MIN_DOSE_TEMPERATURE_C - body_c
        self.cem43 = np.zeros([len(positions) for positions in axes_mm], np.float32)

    def accumulate_dose(
        self, rise_c: Float32Array, duration_s: float, nodes: tuple[slice, ...] = ()
    ) -> None:
        """Add the dose of `duration_s` at `rise_c`, which covers `nodes` or the whole lattice."""
        warm = rise_c > self.min_rise_c
        self.cem43[nodes][warm] += duration_s * compute_cem43_per_s(rise_c[warm] + self._body_c)

    def interpolate_dose(self, axes_mm: Sequence[FloatArray]) -> FloatArray:
        """Return the dose in CEM43 on the lattice of `axes_mm`; zero outside this grid."""
        interpolators = [
            np.nan_to_num(
                CubicSpline(nodes_mm, np.eye(len(nodes_mm)))(positions, extrapolate=False)
            )
            for nodes_mm, positions in zip(self.axes_mm, axes_mm, strict=True)
        ]
        logarithm = np.log1p(self.cem43 / DOSE_OFFSET_CEM43)
        logarithm = transform_axes(
            logarithm, [interpolator.astype(np.float32) for interpolator in interpolators]
        )
        return DOSE_OFFSET_CEM43 * np.expm1(np.clip(logarithm, 0, MAX_LOGARITHM))

    def measure_lesion(self, radii_mm: FloatArray) -> Lesion:
        """Measure the lesion against a target ellipsoid with `radii_mm` around the origin."""
        if not (self.cem43 >= LETHAL_CEM43).any():
            return Lesion(0.0, 0.0, 0.0)
        box_mm = self._find_lesion_box()
        ablated, in_target = self._classify_samples(box_mm, radii_mm)
        box_mm3 = np.diff(box_mm).prod()
        volume_mm3, outside_mm3 = box_mm3 * ablated.mean(), box_mm3 * (ablated & ~in_target).mean()
        ablated, in_target = self._classify_samples(np.outer(radii_mm, [-1, 1]), radii_mm)
        return Lesion(float(volume_mm3), float(ablated[in_target].mean()), float(outside_mm3))

    def _find_lesion_box(self) -> FloatArray:
        ablated = np.nonzero(self.cem43 >= LETHAL_CEM43)
        bounds = [[nodes.min() - 1, nodes.max() + 1] for nodes in ablated]
        return np.array([self.axes_mm[i].take(bounds[i], mode="clip") for i in range(3)])

    def _classify_samples(
        self, box_mm: FloatArray, radii_mm: FloatArray
    ) -> tuple[BoolArray, BoolArray]:
        """Return masks of the samples of `box_mm` that are ablated, and that are in the target."""
        axes_mm = [compute_midpoints(low, high, LESION_SAMPLE_COUNT) for low, high in box_mm]
        x, y, z = np.ix_(*(np.array(axes_mm) / radii_mm[:, None]) ** 2)
        return self.interpolate_dose(axes_mm) >= LETHAL_CEM43, x + y <= 1 - z
