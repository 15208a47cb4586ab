"""Measure and remove the dark band where another plane has saturated the tissue.

The band runs through the target. It stays with the other plane and not with the tissue, so a
tracker that followed it would report the plane's position as the target's.
"""

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import map_coordinates

from hil_drivers.core.arrays import AnyArray, Float32Array, FloatArray
from hil_drivers.core.jit import compile_kernel, f32, i32
from hil_drivers.devices.scanner import Frame
from hil_drivers.geometry.slices import SliceGeometry

DEFAULT_THICKNESS_MM = 6.0  # of a plane that does not state it
SAMPLES_PER_PX = 4
MIN_LINE_COUNT = 16  # lines across the band that must show tissue on both sides
MIN_TRANSMISSION = 0.2  # dividing by less would mostly amplify noise


class CrossingBand:
    """The profile of the band that the plane `other` leaves in the learning `frames` of one plane.

    It is the median, over all lines across the band, of the signal relative to that on either side.
    """

    def __init__(self, frames: Sequence[Frame], other: SliceGeometry) -> None:
        geometry, mean_image = frames[0].geometry, np.mean([abs(f.image) for f in frames], axis=0)
        slope_mm = geometry.steps_mm @ other.normal  # height above `other`, by row and by column
        mm_per_px = float(np.linalg.norm(slope_mm))
        half_width_px = 0.75 * (other.thickness_mm or DEFAULT_THICKNESS_MM) / mm_per_px + 0.5
        half_count = round(SAMPLES_PER_PX * half_width_px)
        self._spacing_mm = mm_per_px / SAMPLES_PER_PX
        self._gains = np.ones(2 * half_count + 1, np.float32)

        across, centre_px = slope_mm / mm_per_px, (np.array(mean_image.shape) - 1) / 2
        centre_px -= across * other.compute_height_mm(geometry.to_patient(centre_px)) / mm_per_px
        along_px = np.arange(-max(mean_image.shape), max(mean_image.shape))[:, None, None]
        across_px = np.arange(-half_count, half_count + 1)[:, None] / SAMPLES_PER_PX
        points_px = centre_px + along_px * across[::-1] * [1, -1] + across_px * across
        lines = map_coordinates(mean_image, np.moveaxis(points_px, -1, 0))
        lines = lines[lines[:, [0, -1]].min(axis=1) > np.percentile(mean_image, 99) / 5]
        if len(lines) >= MIN_LINE_COUNT:
            flanks = np.linspace(lines[:, 0], lines[:, -1], len(self._gains), axis=1)
            self._gains /= np.median(lines / flanks, axis=0).clip(MIN_TRANSMISSION)

    def remove_from(
        self, image: AnyArray, geometry: SliceGeometry, other: SliceGeometry
    ) -> Float32Array:
        """Return the magnitude of `image` without the band, for the current planes.

        `geometry` is that of `image`, and `other` that of the crossing plane's last frame.
        """
        restored = np.abs(image).astype(np.float32, "C", copy=False)
        start = other.compute_height_mm(geometry.origin_mm) / self._spacing_mm
        steps = geometry.steps_mm @ other.normal / self._spacing_mm
        _apply_gains(restored, self._gains, start + len(self._gains) // 2, steps)
        return restored


@compile_kernel
def _apply_gains(image: Float32Array, gains: Float32Array, start: float, steps: FloatArray) -> None:
    """Multiply pixel (i, j) by `gains` at the index `start + i·steps[0] + j·steps[1]`."""
    for i in range(image.shape[0]):
        for j in range(image.shape[1]):
            position = f32(start + i * steps[0] + j * steps[1])
            if 0 <= position < len(gains) - 1:
                index = i32(position)
                image[i, j] *= gains[index] + (position - index) * (gains[index + 1] - gains[index])
