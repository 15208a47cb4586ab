"""Bring frames to the orientation, resolution and intensity range that direct PCA works in."""

import math
from collections.abc import Sequence
from copy import copy
from typing import Self

import numpy as np

from hil_controllers.estimation.dark_bands import DarkBand, find_dark_bands, remove_dark_band
from hil_controllers.estimation.images import compute_magnitude, downsample_image, upsample_flow
from hil_drivers.core.arrays import Float32Array, FloatArray
from hil_drivers.core.jit import compile_kernel
from hil_drivers.devices.scanner import Frame
from hil_drivers.geometry.slices import SliceGeometry

MIN_PIXEL_MM = 1.25  # finer images are downsampled first, since the method is tuned in millimetres
SEGMENT_SEARCH_MM = 50  # distance from the points within which short dark bands are sought
CANONICAL_SIGNS = np.array([1, 1, -1])  # towards left, posterior and inferior


class CanonicalOrientation:
    """Converts between stored and canonical pixel order, using only flips and a transpose.

    In the canonical order, rows follow the head-foot axis of `geometry` (front-back for an axial
    slice), and the centroid of `image` lies in the last half of each axis. A mirrored cine has the
    same canonical frames as the original, whether or not its geometry says that it is mirrored.
    """

    def __init__(self, geometry: SliceGeometry, image: Float32Array) -> None:
        in_plane_axes = np.delete([2, 1, 0], 2 - np.abs(geometry.normal).round(6).argmax())
        # Components of each image axis.
        down, across = (geometry.axes * CANONICAL_SIGNS)[:, in_plane_axes].T
        # The product breaks the tie at 45°.
        verticality = list(zip(np.abs(down).round(6), down * across, strict=True))
        self._is_transposed = bool(verticality[1] > verticality[0])
        self._order = slice(None, None, -1 if self._is_transposed else 1)
        profiles = image.sum(axis=1, dtype=float), image.sum(axis=0, dtype=float)
        self._flips = tuple(bool((p - p[::-1]) @ np.arange(len(p)) < 0) for p in profiles)
        self._signs = np.where(self._flips, -1, 1)
        self._corner_px = (np.array(image.shape) - 1.0) * self._flips
        self.shape, self.pixel_mm = image.shape[self._order], geometry.pixel_mm[self._order]

    def to_canonical_image(self, stored_image: Float32Array) -> Float32Array:
        """Return the contiguous `stored_image` in the canonical orientation; it may be no copy."""
        image = _flip_image(stored_image, *self._flips) if any(self._flips) else stored_image
        return image.T.copy() if self._is_transposed else image

    def to_canonical_points(self, stored_px: FloatArray) -> FloatArray:
        """Convert the (n, 2) `stored_px` to canonical pixel coordinates."""
        return ((stored_px - self._corner_px) * self._signs)[:, self._order]

    def to_stored_points(self, canonical_px: FloatArray) -> FloatArray:
        """Convert the (n, 2) `canonical_px` to stored pixel coordinates."""
        return canonical_px[:, self._order] * self._signs + self._corner_px

    def to_stored_flows(self, canonical_flows: Float32Array) -> Float32Array:
        """Convert the (n, 2, row, col) `canonical_flows` to the stored orientation."""
        flows = canonical_flows[:, ::-1].swapaxes(2, 3) if self._is_transposed else canonical_flows
        signs = self._signs.astype(np.float32)[:, None, None]
        return np.ascontiguousarray(flows[:, :, :: self._signs[0], :: self._signs[1]] * signs)


@compile_kernel
def _flip_image(image: Float32Array, flip_rows: bool, flip_cols: bool) -> Float32Array:
    out, last_col = np.empty_like(image), image.shape[1] - 1
    for i in range(len(image)):
        source, target = image[len(image) - 1 - i if flip_rows else i], out[i]
        if flip_cols:
            for j in range(len(target)):
                target[j] = source[np.uint64(last_col - j)]
        else:
            for j in range(len(target)):
                target[j] = source[j]
    return out


class FramePreprocessor:
    """Converts frames like the learning `frames` to working images, and maps the results back.

    A working image is a magnitude in the canonical orientation, downsampled if its pixels are fine,
    and without the dark bands that `detect_bands` has found. The (n, 2) prescribed `points_px`
    are kept, in working coordinates, in the attribute of that name.
    """

    def __init__(self, frames: Sequence[Frame], points_px: FloatArray) -> None:
        max_intensity = float(np.abs(frames[0].image).max())
        # Squared intensities must stay within the range of float32.
        self._gain = 1 if 1e-9 < max_intensity < 1e9 else 1 / max_intensity
        mean_image = np.mean([self._compute_magnitude(frame) for frame in frames[::4]], axis=0)
        self._orientation = CanonicalOrientation(frames[0].geometry, mean_image)
        pixel_mm = np.array(self._orientation.pixel_mm, float)
        max_count = int(math.log2(min(mean_image.shape) / 32))
        required_count = math.ceil(math.log2(MIN_PIXEL_MM / pixel_mm.max()))
        self._downsampling_count = max(min(required_count, max_count), 0)
        self._scale = 2**self._downsampling_count
        self._bands: list[DarkBand] = []
        self.pixel_mm = pixel_mm * self._scale
        # Rounding removes the arithmetic difference between a point and its mirror image.
        self.points_px = (self._orientation.to_canonical_points(points_px) / self._scale).round(6)
        margin_px = SEGMENT_SEARCH_MM / self.pixel_mm
        last_px = np.array(self._orientation.shape) // self._scale - 1
        start = np.clip(self.points_px.min(axis=0) - margin_px, 0, last_px).astype(int).tolist()
        stop = np.clip(self.points_px.max(axis=0) + margin_px, 0, last_px).astype(int).tolist()
        self._region = slice(start[0], stop[0] + 1), slice(start[1], stop[1] + 1)
        origin_px, *steps_px = self._orientation.to_stored_points(self._scale * np.eye(3, 2, -1))
        # (3, 2): multiplies (row, col, 1) in a working image to give the stored pixel coordinates
        self.to_stored_matrix = np.array([*(steps_px - origin_px), origin_px])

    def __call__(self, frame: Frame) -> Float32Array:
        """Return the working image of `frame`."""
        image = self._orientation.to_canonical_image(self._compute_magnitude(frame))
        for _ in range(self._downsampling_count):
            image = downsample_image(image)
        for band in self._bands:
            image = image.copy()  # it may still be the frame's own array
            remove_dark_band(image, *band)
        return image

    def detect_bands(self, frames: Sequence[Frame]) -> tuple[Self, Float32Array]:
        """Return a copy that removes the dark bands of `frames`, and their working images."""
        preprocessor = copy(self)
        preprocessor._bands = []
        images = np.array([preprocessor(frame) for frame in frames])
        preprocessor._bands = find_dark_bands(images, self._region)
        return preprocessor, images

    def build_interpolation_mask(self, shape: tuple[int, ...]) -> Float32Array:
        """Return a working image of `shape` that is 1 where a band is interpolated, else 0."""
        mask = np.zeros(shape, np.float32)
        for band in self._bands:
            mask.flat[band.interpolated_indices] = 1
        return mask

    def to_stored_flows(self, flows: Float32Array) -> Float32Array:
        """Convert the (n, 2, row, col) `flows` of working images to the frames' own pixels."""
        for level in reversed(range(self._downsampling_count)):
            shape = [math.ceil(side / 2**level) for side in self._orientation.shape]
            flows = np.array([upsample_flow(flow, *shape) for flow in flows])
        return self._orientation.to_stored_flows(flows)

    def _compute_magnitude(self, frame: Frame) -> Float32Array:
        return compute_magnitude(frame.image if self._gain == 1 else frame.image * self._gain)
