"""The elements of a phased array. This imports neither SciPy nor numba, for `hil inspect`."""

from dataclasses import dataclass

import numpy as np

from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.errors import InputError

MAX_ELEMENTS = 4096
CANDIDATES_PER_ELEMENT = 40  # enough for randomly placed discs to cover nearly half of a bowl


@dataclass(frozen=True, eq=False)
class TransducerElements:
    """A phased array's elements: flat discs that face the natural focus.

    The beam runs along +y, so they lie at y < 0.
    """

    centres_mm: FloatArray  # (n, 3), from the natural focus
    radii_mm: FloatArray
    sha256: str | None = None  # hash of the element file, if there is one


def compute_bowl_points(
    area_fractions: FloatArray, azimuth_turns: FloatArray, curvature_mm: float, rim_mm: float
) -> FloatArray:
    """Return (n, 3) points in mm on a spherical cap of radius `curvature_mm`.

    `area_fractions` gives the fraction of the cap's area that lies nearer the axis than each point,
    and `azimuth_turns` its azimuth in revolutions. `rim_mm` is the radius of the cap's rim.
    """
    cosine = 1 - area_fractions * (1 - np.sqrt(1 - (rim_mm / curvature_mm) ** 2))
    sine, azimuth = np.sqrt(1 - cosine**2), 2 * np.pi * azimuth_turns
    return curvature_mm * np.column_stack([sine * np.cos(azimuth), -cosine, sine * np.sin(azimuth)])


def generate_random_elements(
    element_count: int, radius_mm: float, curvature_mm: float, aperture_mm: float, seed: int
) -> TransducerElements:
    """Place `element_count` discs of `radius_mm` at random on a bowl, without overlap.

    The bowl has radius of curvature `curvature_mm` and diameter `aperture_mm`. A random layout,
    drawn from `seed`, spreads the grating lobes.
    """
    area_fractions, azimuth_turns = np.random.default_rng(seed).random(
        (2, CANDIDATES_PER_ELEMENT * element_count)
    )
    candidates = compute_bowl_points(
        area_fractions, azimuth_turns, curvature_mm, aperture_mm / 2 - radius_mm
    )
    centres: list[FloatArray] = []
    while len(candidates) and len(centres) < element_count:
        centres.append(candidates[0].copy())
        candidates = candidates[candidates @ candidates[0] < curvature_mm**2 - 2 * radius_mm**2]
    if len(centres) < element_count:
        raise InputError(
            f"only {len(centres)} of {element_count} elements fit the aperture at random; "
            "use fewer or smaller elements, or give their positions in a file"
        )
    return TransducerElements(np.array(centres), np.full(element_count, radius_mm))
