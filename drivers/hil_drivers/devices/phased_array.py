"""A phased array's acoustic calibration, shared by the controller and the simulator."""

from pathlib import Path
from typing import Self

import numpy as np
from pydantic import Field, model_validator

from hil_drivers.core import options
from hil_drivers.core.arrays import Float32Array, FloatArray
from hil_drivers.core.options import make_key_error
from hil_drivers.io.tables.elements import MIN_ELEMENTS, read_elements
from hil_drivers.physics import acoustics
from hil_drivers.physics.elements import MAX_ELEMENTS, TransducerElements, generate_random_elements


class PhasedArray:
    """A HIFU phased array that radiates into tissue.

    Positions are in mm from the natural focus, along the patient's axes. The default array is that
    of PMC3166338, and the default tissue that of PMC4012005.
    """

    class Options(options.Options):
        """The element layout, the drive frequency and the tissue's acoustic properties."""

        file: Path | None = Field(
            None, description="Table of element positions, which replaces the random layout."
        )
        elements: int = Field(
            256,
            ge=MIN_ELEMENTS,
            le=MAX_ELEMENTS,
            description="Number of elements in the random layout.",
        )
        element_radius_mm: float = Field(
            3.3, ge=0.1, le=20, description="Radius of each element, unless the file gives radii."
        )
        curvature_mm: float = Field(
            130, ge=50, le=500, description="Radius of curvature of the transducer bowl."
        )
        aperture_mm: float = Field(
            154, ge=20, le=500, description="Diameter of the transducer bowl."
        )
        layout_seed: int = Field(0, ge=0, description="Seed of the random element layout.")
        narrowing: float = Field(
            1,
            ge=0.5,
            le=3,
            description="Factor that narrows each element's beam, to fit a measured steering loss.",
        )
        frequency_mhz: float = Field(1, ge=0.2, le=3, description="Ultrasound frequency.")
        depth_mm: float = Field(
            60, ge=10, le=300, description="Depth of the natural focus below the skin."
        )
        sound_speed_m_s: float = Field(
            1545, ge=1300, le=1800, description="Speed of sound in both tissue and water."
        )
        attenuation_np_m_mhz: float = Field(
            7, gt=0, le=30, description="Pressure attenuation coefficient of tissue."
        )

        @model_validator(mode="after")
        def _check_aperture(self) -> Self:
            low, high = 4 * self.element_radius_mm, 1.8 * self.curvature_mm
            if not self.file and not low <= self.aperture_mm <= high:
                message = (
                    f"must be {low:g} to {high:g} for this curvature and element radius, "
                    f"got {self.aperture_mm:g}"
                )
                raise make_key_error("aperture_mm", message)
            return self

    def __init__(self, options: Options, elements: TransducerElements | None = None) -> None:
        self.elements = elements or _load_elements(options)
        self.depth_mm = options.depth_mm
        self.wavenumber_per_mm = 2e3 * np.pi * options.frequency_mhz / options.sound_speed_m_s
        self.loss_per_mm = 1e-3 * options.attenuation_np_m_mhz * options.frequency_mhz
        self._tables = acoustics.build_ray_tables(
            self.elements, self.wavenumber_per_mm, options.narrowing
        )
        self._unsteered_intensity = self._compute_focal_intensity(np.zeros(3))

    def trace_rays_to(self, points_mm: FloatArray) -> tuple[Float32Array, Float32Array]:
        """Return the length in mm and the amplitude of the ray from each element to `points_mm`.

        Both are (points, elements). Amplitudes are in √(W/mm²) for one watt emitted.
        """
        return acoustics.trace_rays(points_mm, *self._tables, self.depth_mm, self.loss_per_mm)

    def compute_phases(self, focus_offset_mm: FloatArray) -> FloatArray:
        """Return each element's phase lead in radians that focuses at `focus_offset_mm`."""
        lengths_mm = np.linalg.norm(focus_offset_mm - self.elements.centres_mm, axis=1)
        return self.wavenumber_per_mm * lengths_mm % (2 * np.pi)

    def compute_efficiency(self, focus_offset_mm: FloatArray) -> float:
        """Return the intensity of a focus steered to `focus_offset_mm`, relative to no steering.

        It can exceed 1 for a focus that is shallower than the natural one.
        """
        return self._compute_focal_intensity(focus_offset_mm) / self._unsteered_intensity

    def _compute_focal_intensity(self, focus_offset_mm: FloatArray) -> float:
        return float(self.trace_rays_to(focus_offset_mm[None])[1].sum()) ** 2


def _load_elements(array_options: PhasedArray.Options) -> TransducerElements:
    if array_options.file:
        return read_elements(array_options.file, array_options.element_radius_mm)
    bowl_mm = array_options.curvature_mm, array_options.aperture_mm
    return generate_random_elements(
        array_options.elements, array_options.element_radius_mm, *bowl_mm, array_options.layout_seed
    )
