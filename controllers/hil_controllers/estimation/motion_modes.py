"""Principal motion modes and their spectra: Eq. 2 and section II-D of the direct-PCA paper."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.linalg import eigh

from hil_drivers.core.arrays import BoolArray, Float32Array, FloatArray
from hil_drivers.core.clock import SECOND
from hil_drivers.core.errors import InputError
from hil_drivers.devices.scanner import Frame

MIN_LEARNING_FRAMES, MIN_IMAGE_SIDE_PX = 8, 32

ModeLabel = Literal["breathing", "cardiac", "noise"]

NOISE_CUTOFF_HZ, NOISE_PEAK_FRACTION = 4.0, 0.2
CARDIAC_BAND_HZ = (0.5, 2.0)
# A mode with such a peak is not noise: at low frame rates cardiac harmonics alias above the cutoff.
MIN_PEAK_TO_MEDIAN = 5


@dataclass(frozen=True, eq=False)
class PrincipalModes:
    """The principal modes of a set of flows, and each flow's coefficients in them."""

    basis: Float32Array  # (mode, 2, row, col), strongest first
    coefficients: Float32Array  # (frame, mode) coefficients; each mode has unit RMS


def get_frame_times_s(frames: Sequence[Frame]) -> FloatArray:
    """Return the acquisition times of `frames` in seconds."""
    return np.array([frame.acquired_ns for frame in frames]) / SECOND


def is_learnable(frame: Frame) -> bool:
    """Return whether the image of `frame` is finite and not constant."""
    return bool(np.isfinite(frame.image).all() and (frame.image != frame.image.flat[0]).any())


def validate_learning_frames(frames: Sequence[Frame]) -> None:
    """Raise `InputError` if `frames` are too few, too small, or include a blank image."""
    if len(frames) < MIN_LEARNING_FRAMES:
        raise InputError(
            f"Learning needs at least {MIN_LEARNING_FRAMES} frames, got "
            f"{len(frames)}. Increase the "
            "learning duration, or reduce frame loss."
        )
    if min(frames[0].image.shape) < MIN_IMAGE_SIDE_PX:
        raise InputError(
            f"Tracking needs images of at least {MIN_IMAGE_SIDE_PX} pixels per side, got shape "
            f"{frames[0].image.shape}."
        )
    for frame in frames:
        if not is_learnable(frame):
            raise InputError(
                f"Learning frame {frame.index} is blank (constant or not finite). Remove it, or "
                "delineate the target on another frame."
            )


def compute_principal_modes(
    flows: Float32Array, mode_count: int, roi: BoolArray | None = None
) -> PrincipalModes:
    """Return up to `mode_count` modes of the (frame, 2, row, col) `flows`, by truncated SVD.

    The mean is not subtracted. If the mask `roi` is given, only its pixels determine the modes.
    """
    frame_count, mode_count = len(flows), min(mode_count, len(flows))
    flat = flows.reshape(frame_count, -1)
    roi_flows = flat if roi is None else flows[:, :, roi].reshape(frame_count, -1)
    gram = (roi_flows @ roi_flows.T).astype(float)
    _, vectors = eigh(gram, subset_by_index=(frame_count - mode_count, frame_count - 1))
    coefficients = np.ascontiguousarray(vectors[:, ::-1] * np.sqrt(frame_count), np.float32)
    return PrincipalModes(
        (coefficients.T @ flat / frame_count).reshape(mode_count, *flows.shape[1:]), coefficients
    )


def compute_breathing_signal(images: Sequence[Float32Array] | Float32Array) -> Float32Array:
    """Return the coefficient of each of `images` in their first principal component."""
    flat = np.array(images).reshape(len(images), -1)
    flat -= flat.mean(axis=0)
    return np.linalg.eigh(flat @ flat.T).eigenvectors[:, -1]


def find_mid_breath_index(images: Sequence[Float32Array]) -> int:
    """Return the index of the image at the middle of the first principal component of `images`.

    Using it as the reference minimises the length of the flows.
    """
    signal = compute_breathing_signal(images)
    return int(np.argmin(np.abs(signal - np.percentile(signal, [5, 95]).mean())))


def compute_spectrum(time_series: FloatArray, times_s: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the frequencies in Hz and the amplitudes of `time_series`, sampled at `times_s`.

    Missing samples are interpolated linearly.
    """
    step_s = float(np.median(np.diff(times_s)))
    resampled = np.interp(
        np.arange(times_s[0], times_s[-1] + step_s / 2, step_s), times_s, time_series
    )
    return np.fft.rfftfreq(len(resampled), step_s), np.abs(
        np.fft.rfft(resampled - resampled.mean())
    ) / len(resampled)


def is_noise(time_series: FloatArray, times_s: FloatArray) -> bool:
    """Return whether `time_series` has a peak above 4 Hz of over 20 % of its main peak.

    If `times_s` is sampled at less than 10 Hz, the cutoff is 0.8 of the Nyquist frequency.
    """
    frequencies_hz, amplitude = compute_spectrum(time_series, times_s)
    is_high = frequencies_hz > min(NOISE_CUTOFF_HZ, 0.8 * frequencies_hz[-1])
    return bool(amplitude[is_high].max() > NOISE_PEAK_FRACTION * amplitude[~is_high].max())


def count_physiological_modes(coefficients: FloatArray, times_s: FloatArray) -> int:
    """Return the paper's M: the number of modes before the first noise mode, at least 1.

    `coefficients` is (frame, mode), sampled at `times_s`.
    """
    noise_flags = [is_noise(time_series, times_s) for time_series in coefficients.T]
    return max([*noise_flags, True].index(True), 1)


def label_modes(coefficients: FloatArray, times_s: FloatArray) -> list[ModeLabel]:
    """Return a label for each mode of the (frame, mode) `coefficients`, sampled at `times_s`.

    The modes must be ordered strongest first.
    """
    return [
        _classify_mode(time_series, coefficients[:, 0], times_s) for time_series in coefficients.T
    ]


def _classify_mode(
    time_series: FloatArray, first_mode: FloatArray, times_s: FloatArray
) -> ModeLabel:
    frequencies_hz, amplitude = compute_spectrum(time_series, times_s)
    peak_hz = frequencies_hz[amplitude.argmax()]
    has_clear_peak = amplitude.max() > MIN_PEAK_TO_MEDIAN * np.median(amplitude)
    if (is_noise(time_series, times_s) and not has_clear_peak) or peak_hz > CARDIAC_BAND_HZ[1]:
        return "noise"
    if peak_hz < CARDIAC_BAND_HZ[0]:
        return "breathing"
    # Breathing harmonics reach into the cardiac band, but are a function of the first mode.
    velocity = np.gradient(first_mode, times_s)
    breathing_terms = np.column_stack([np.vander(first_mode, 4), velocity, velocity * first_mode])
    residual = time_series - breathing_terms @ np.linalg.lstsq(breathing_terms, time_series)[0]
    return "breathing" if residual.var() < time_series.var() / 2 else "cardiac"
