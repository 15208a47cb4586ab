"""Thermal dose, in cumulative equivalent minutes at 43 °C."""

import numpy as np

from hil_drivers.core.arrays import FloatArray

LETHAL_CEM43 = 240.0
MAX_DOUBLINGS = 90  # caps the dose rate, so that the dose stays finite


def compute_cem43_per_s(temperature_c: FloatArray | float) -> FloatArray:
    """Return the thermal dose rate at `temperature_c`, in CEM43 minutes per second."""
    above_c = np.minimum(temperature_c - 43, MAX_DOUBLINGS)
    return np.exp2(np.minimum(above_c, 2 * above_c)) / 60
