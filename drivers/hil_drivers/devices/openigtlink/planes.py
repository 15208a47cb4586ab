"""Tell the interleaved planes of a live stream apart by their geometry."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from hil_drivers.core.errors import InputError
from hil_drivers.devices.openigtlink.messages import SliceImage
from hil_drivers.geometry.slices import SliceGeometry, are_parallel
from hil_drivers.io.frames import POSITION_TOLERANCE_MM, get_plane_sort_key

MAX_PLANES = 16
MIN_INITIAL_FRAMES = 8  # of all planes together; the frame period is measured on them


class PlaneDetector:
    """Collects the distinct planes of a stream's first images, until each has come twice."""

    def __init__(self) -> None:
        self._first_images: list[SliceImage] = []
        self._image_counts: list[int] = []

    @property
    def image_count(self) -> int:
        """The number of images added so far."""
        return sum(self._image_counts)

    @property
    def is_complete(self) -> bool:
        """Whether the images so far cover two cycles of the planes."""
        return self.image_count >= MIN_INITIAL_FRAMES and min(self._image_counts) >= 2

    def add_image(self, image: SliceImage) -> None:
        """Count `image`. Raise `InputError` if the images are not a cycle of stationary planes."""
        if (index := find_plane(self._first_images, image)) is None:
            self._first_images.append(image)
            self._image_counts.append(1)
        else:
            self._image_counts[index] += 1
        counts, images = self._image_counts, self._first_images
        has_stray_image = min(counts) == 1 and max(counts) >= MIN_INITIAL_FRAMES
        is_replaced = any(_are_coplanar(a, b) for a, b in combinations(images, 2))
        if has_stray_image or is_replaced or len(images) > MAX_PLANES:
            raise InputError(
                "The first images differ in size or position. A live run follows up to "
                f"{MAX_PLANES} planes that stay in place and are sent in turn; send only those."
            )

    def list_planes(self) -> list[SliceImage]:
        """Return the first image of each plane, in the order of `sort_planes`."""
        image_by_geometry = {image.geometry: image for image in self._first_images}
        planes = [image_by_geometry[key] for key in sort_planes(list(image_by_geometry))]
        is_stack = are_parallel([plane.geometry for plane in planes])
        for plane in planes if is_stack else ():
            steps_mm = plane.geometry.steps_mm, planes[0].geometry.steps_mm
            if plane.pixels.shape != planes[0].pixels.shape or not np.allclose(
                *steps_mm, atol=1e-3
            ):
                raise InputError("Parallel slices must have the same size, pixels and directions.")
        return planes


def sort_planes(geometries: Sequence[SliceGeometry]) -> list[SliceGeometry]:
    """Return `geometries` along their normal if parallel, or else as sagittal, coronal, axial."""
    if are_parallel(geometries):
        return sorted(geometries, key=lambda plane: plane.origin_mm @ plane.normal)
    return sorted(geometries, key=lambda plane: get_plane_sort_key(plane.normal, plane.origin_mm))


def find_plane(planes: list[SliceImage], image: SliceImage) -> int | None:
    """Return the index of the one of `planes` with the geometry of `image`, or None."""
    return next((i for i, plane in enumerate(planes) if image.has_same_geometry(plane)), None)


def _are_coplanar(a: SliceImage, b: SliceImage) -> bool:
    distance_mm = abs(a.geometry.compute_height_mm(b.geometry.origin_mm))
    return are_parallel([a.geometry, b.geometry]) and distance_mm <= POSITION_TOLERANCE_MM
