"""Combine recorded phase and magnitude images into complex frames."""

import numpy as np

from hil_drivers.core.arrays import AnyArray
from hil_drivers.core.errors import InputError
from hil_drivers.io.frames import FrameStore

# The stored value of 2π in radians, milliradians, degrees and two scanner integer scales.
PHASE_PERIODS = (2 * np.pi, 2000 * np.pi, 360, 4096, 8192)
RANGE_TOLERANCE = 0.01  # as a fraction of the period


def combine_magnitude_and_phase(magnitudes: FrameStore, phases: FrameStore) -> FrameStore:
    """Return complex frames from `magnitudes` and `phases`, inferring the unit of `phases`."""
    frames, radians_per_unit = (
        FrameStore(magnitudes.shape, np.dtype(np.complex64)),
        _infer_radians_per_unit(phases),
    )
    for index, (magnitude, phase) in enumerate(zip(magnitudes, phases, strict=True)):
        frames[index] = apply_phase(magnitude, phase.astype(np.float32) * radians_per_unit)
    return frames


def _infer_radians_per_unit(phases: FrameStore) -> np.float32:
    """Infer the unit of `phases` from their range; noise in air and wrapping make them span 2π."""
    extremes = np.array([(phase.min(), phase.max()) for phase in phases], float)
    low, high = extremes.min(), extremes.max()
    for period in PHASE_PERIODS:
        for start in (0, -period / 2):
            if max(abs(low - start), abs(high - start - period)) <= RANGE_TOLERANCE * period:
                return np.float32(2 * np.pi / period)
    raise InputError(
        f"the phase ranges from {low:g} to {high:g}, which is not 2π in a known unit; "
        "save an .npz with 'phase' in radians"
    )


def apply_phase(magnitude: AnyArray, radians: AnyArray) -> AnyArray:
    """Return `magnitude` × exp(i × `radians`), for a magnitude ≥ 0 and a phase within ±2π."""
    if magnitude.dtype.kind == "c" or (magnitude < 0).any():
        raise InputError("the frames are complex or negative; save magnitudes with the phase")
    if not (abs(radians) <= 2 * np.pi * (1 + RANGE_TOLERANCE)).all():
        raise InputError("the phase is not finite or exceeds ±2π; save it wrapped, in radians")
    frames = np.exp(1j * radians.astype(np.float32))
    frames *= magnitude
    return frames
