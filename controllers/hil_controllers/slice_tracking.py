"""Slice tracking, which moves each imaging plane along its normal with the target."""

import numpy as np

from hil_controllers.estimation.interface import Estimate
from hil_controllers.prediction.interface import Predictor
from hil_drivers.core.arrays import FloatArray
from hil_drivers.devices.scanner import Frame, SteerableScanner

MAX_SHIFT_MM = 40.0


class SliceTracker:
    """Keeps each plane of `scanner` at its distance from the target, by `predictor`'s forecast."""

    def __init__(self, scanner: SteerableScanner, predictor: Predictor) -> None:
        self._scanner, self._predictor = scanner, predictor
        self._reference_mm = np.full(3, np.nan)

    def set_reference(self, position_mm: FloatArray) -> None:
        """Take `position_mm`, the target's on the reference frame, as needing no shift.

        The planes then keep showing the tissue on which the target was delineated.
        """
        self._reference_mm = position_mm

    def shift_slices(self, now_ns: int, estimate: Estimate, is_valid: bool) -> None:
        """Command each plane's next acquisition at `now_ns`, when `estimate` has been processed.

        The predictor has the estimate only if it `is_valid`. Otherwise the planes move to the
        estimate itself, so that one plane can lead another back to the target.
        """
        for index, geometry in enumerate(self._scanner.geometries):
            position_mm = estimate.position_mm
            if is_valid:
                centre_ns = self._scanner.find_next_centre_ns(now_ns, index)
                position_mm = self._predictor.at(centre_ns).position_mm
            shift_mm = float((position_mm - self._reference_mm) @ geometry.normal)
            if np.isfinite(shift_mm):
                self._scanner.shift_slice(
                    now_ns, index, min(max(shift_mm, -MAX_SHIFT_MM), MAX_SHIFT_MM)
                )

    def measure_shift_mm(self, frame: Frame) -> float:
        """Return how far the plane of `frame` had been moved along its normal."""
        unshifted = self._scanner.geometries[frame.slice]
        return float(unshifted.compute_height_mm(frame.geometry.origin_mm))
