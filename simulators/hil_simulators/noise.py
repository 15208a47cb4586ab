"""Seeded random number streams and noise generators."""

import numpy as np
from scipy.ndimage import gaussian_filter1d

from hil_drivers.core.arrays import AnyArray, FloatArray


def create_rng(seed: int, name: str) -> np.random.Generator:
    """Return the random number generator of the noise source `name` for `seed`.

    Each source has its own stream, so changing one source does not affect the others. `name` is
    part of the seed: renaming a stream changes the results.
    """
    return np.random.default_rng([seed, *name.encode()])


def generate_complex_noise(rng: np.random.Generator, shape: tuple[int, ...], sd: float) -> AnyArray:
    """Return complex Gaussian noise of `shape`, with standard deviation `sd` in each channel.

    Magnitude and angle are drawn from `rng`, which takes half the time of two Gaussian draws.
    """
    magnitude, angle = rng.random((2, *shape), np.float32)
    magnitude = np.sqrt(-2 * sd**2 * np.log(1 - magnitude))
    angle *= 2 * np.pi
    noise = np.empty(shape, np.complex64)
    noise.real, noise.imag = magnitude * np.cos(angle), magnitude * np.sin(angle)
    return noise


def generate_smooth_noise(
    rng: np.random.Generator, shape: tuple[int, ...], sigma_samples: float
) -> FloatArray:
    """Return noise of `shape` with unit RMS, smoothed along axis 0 by a Gaussian kernel.

    `sigma_samples` is the kernel's σ. For the same state of `rng`, a longer series starts with the
    same values as a shorter one.
    """
    margin = int(4 * sigma_samples + 0.5)
    white_noise = rng.standard_normal((shape[0] + 2 * margin, *shape[1:]))
    smoothed = gaussian_filter1d(white_noise, sigma_samples, axis=0)[margin:-margin]
    return smoothed * np.sqrt(2 * np.sqrt(np.pi) * sigma_samples)
