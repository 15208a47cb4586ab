"""Measure how far the vessel tracks change when a cine is mirrored or cropped.

python benchmarks/mirror.py CINES    # the directory with liver-a to liver-d and their vessel tracks
"""

import sys
from dataclasses import replace
from itertools import product

import numpy as np
from artefacts import MIN_CONFIDENCE, read_cases
from common import print_header, print_row

from hil_drivers.core.jit import limit_blas_threads


def crop_case(case):
    """Return `case` without the first row and column of its images."""
    return replace(case.map_images(lambda image, _: image[1:, 1:]), tracks_px=case.tracks_px - 1)


def measure_asymmetry_mm(case, axis):
    """Return the largest change in the tracks of `case` when its images are flipped along `axis`.

    The geometry stays the same, so nothing says that the images are mirrored.
    """

    def mirror_points(points_px):
        mirrored_px = points_px.copy()
        mirrored_px[..., axis] = case.frames[0].image.shape[axis] - 1 - points_px[..., axis]
        return mirrored_px

    mirrored = case.map_images(lambda image, _: np.flip(image, axis))
    mirrored = replace(mirrored, tracks_px=mirror_points(case.tracks_px))
    offsets_px = mirror_points(mirrored.track_vessels()[0]) - case.track_vessels()[0]
    return np.linalg.norm(offsets_px * case.pixel_mm, axis=2).max()


@limit_blas_threads()
def main(cine_directory):
    """Print the distances for each cine in `cine_directory`."""
    print_header(
        "Cine",
        "Mirrored: maximum, mm",
        "Cropped: mean",
        "Maximum",
        "Maximum where both are trusted",
    )
    for name, case in read_cases(cine_directory).items():
        cropped = crop_case(case)
        variants = product((case, cropped), (0, 1))  # even and odd sizes, along each axis
        mirrored_mm = max(measure_asymmetry_mm(*variant) for variant in variants)
        points_px, confidences = case.track_vessels()
        cropped_px, cropped_confidences = cropped.track_vessels()
        distances_mm = np.linalg.norm((cropped_px + 1 - points_px) * case.pixel_mm, axis=2)
        trusted_mm = distances_mm[np.minimum(confidences, cropped_confidences) >= MIN_CONFIDENCE]
        statistics_mm = mirrored_mm, distances_mm.mean(), distances_mm.max(), trusted_mm.max()
        print_row(name, *(f"{value:.2f}" for value in statistics_mm))


if __name__ == "__main__":
    main(sys.argv[1])
