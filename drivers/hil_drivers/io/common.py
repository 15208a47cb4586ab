"""Shared reader utilities: error context, DICOM detection, sample rate validation and hashing."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from hil_drivers.core.arrays import AnyArray, FloatArray
from hil_drivers.core.errors import InputError
from hil_drivers.io.frames import FrameStore

MIN_RATE_HZ, MAX_RATE_HZ = 0.05, 100_000
RATE_TOLERANCE = 0.02
DICOM_SUFFIXES = (".dcm", ".ima")
# A DICOM file with no preamble opens with a group length, the character set or the image type.
NO_PREAMBLE_PREFIXES = (b"\2\0\0\0UL", b"\x08\0\0\0\4\0\0\0", b"\x08\0\5\0", b"\x08\0\x08\0")


class MissingMetadataError(InputError):
    """A valid file lacks metadata that one reader option can supply.

    The single keyword in `fallback_options` names that option. Its value lets `hil inspect` read
    the rest of the file, or is None if no value would. `reason` is the message without the path.
    """

    def __init__(self, message: str, **fallback_options: object) -> None:
        super().__init__(message)
        self.reason, self.fallback_options = message, fallback_options


@contextmanager
def prefix_errors_with_path(path: Path) -> Iterator[None]:
    """Prefix each `InputError` raised in the block with `path`; convert `OSError` to one too."""
    try:
        yield
    except InputError as error:
        error.args = (f"{path}: {error}",)
        raise error from None
    except OSError as error:
        remedy = "check the path" if error.errno else "write the file again"
        raise InputError(f"{path}: {error.strerror or error}; {remedy}") from None


def mask_control_characters(text: str) -> str:
    """Return `text` with `?` for each character that a terminal would interpret and not print."""
    return "".join(character if character.isprintable() else "?" for character in text)


def is_dicom(path: Path) -> bool:
    """Return whether the file at `path` starts like DICOM, with or without a preamble."""
    with path.open("rb") as file:
        prefix = file.read(132)
    return prefix[128:] == b"DICM" or prefix.startswith(NO_PREAMBLE_PREFIXES)


def check_sample_rate(times_s: FloatArray, configured_hz: float | None, option_name: str) -> None:
    """Raise `InputError` if increasing `times_s` imply an implausible or conflicting sample rate.

    `configured_hz` is the rate that the user set, if any, in the option called `option_name`.
    """
    steps_s = np.diff(times_s)
    step_s = float(np.median(steps_s))
    if not 1 / MAX_RATE_HZ <= step_s <= 1 / MIN_RATE_HZ:
        raise InputError(
            f"the median time step is {step_s:g} s, outside {1 / MAX_RATE_HZ:g} to "
            f"{1 / MIN_RATE_HZ:g} s; check the time unit"
        )
    # The median is robust to dropped samples, and the mean to rounded timestamps.
    period_estimates_s = np.array([step_s, steps_s.mean()])
    if configured_hz and (abs(period_estimates_s * configured_hz - 1) > RATE_TOLERANCE).all():
        raise InputError(
            f"the timestamps give {1 / step_s:.4g} Hz but `{option_name}` is {configured_hz:g}; "
            f"omit `{option_name}`"
        )


def hash_arrays(*arrays: AnyArray | FrameStore | None) -> str:
    """Return the SHA-256 hex digest of the dtypes, shapes and values of `arrays`, skipping None."""
    digest = hashlib.sha256()
    for array in arrays:
        if array is not None:
            digest.update(f"{array.dtype}{array.shape}".encode())
            for chunk in array if isinstance(array, FrameStore) else [array]:
                digest.update(np.ascontiguousarray(chunk).data)
    return digest.hexdigest()
