"""Validate a breathing trace that is given as arrays."""

import numpy as np
from numpy.typing import ArrayLike

from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.errors import InputError
from hil_drivers.io.common import check_sample_rate, hash_arrays
from hil_drivers.io.tables.headers import MM_PER_UNIT
from hil_drivers.io.tables.trace import (
    BreathingTrace,
    TraceOptions,
    check_position_range,
    scale_to_amplitude,
)


def build_trace(
    positions: ArrayLike, times_s: ArrayLike | None, options: TraceOptions
) -> BreathingTrace:
    """Return the trace of `positions`, shaped (n,), (n, 1) or (n, 3), without its NaN rows.

    The samples are at `times_s`, or else at `options.rate_hz`. The unit is `options.unit`, or mm.
    """
    if options.time_unit or options.columns or options.time_column is not None:
        raise InputError(
            "`time_column`, `time_unit` and `columns` describe a file; omit them for an array."
        )
    if options.unit and options.amplitude_mm:
        raise InputError("`amplitude_mm` is for arbitrary units; omit it or `unit`.")
    positions_mm = _convert_to_floats(positions, "trace") * MM_PER_UNIT[options.unit or "mm"]
    if positions_mm.ndim == 0 or positions_mm.shape[1:] not in ((), (1,), (3,)):
        raise InputError(
            f"`trace` must have the shape (n,), (n, 1) or (n, 3), got {positions_mm.shape}."
        )
    sample_count = len(positions_mm)
    if times_s is None:
        if options.rate_hz is None:
            raise InputError("`trace` is an array, so give its `times_s` or its `rate_hz`.")
        times_s = np.arange(sample_count) / options.rate_hz
    if (times_s := _convert_to_floats(times_s, "times_s")).shape != (sample_count,):
        raise InputError(f"`times_s` must have the shape ({sample_count},), got {times_s.shape}.")
    positions_mm = np.column_stack([positions_mm])
    indices = np.flatnonzero(~np.isnan(positions_mm).any(axis=1))
    if len(indices) < 2:
        raise InputError(f"`trace` has {len(indices)} complete sample(s); at least 2 are required.")
    times_s, positions_mm = times_s[indices], positions_mm[indices]
    if not (is_later := np.diff(times_s) > 0).all():
        index = indices[is_later.argmin() + 1]
        raise InputError(f"`times_s` must increase, and does not at index {index}.")
    check_sample_rate(times_s, options.rate_hz, "rate_hz")
    if options.amplitude_mm:
        positions_mm = scale_to_amplitude(positions_mm, options.amplitude_mm)
    check_position_range(positions_mm)
    sha256 = hash_arrays(times_s, positions_mm)
    return BreathingTrace(times_s - times_s[0], positions_mm, sample_count - len(indices), sha256)


def _convert_to_floats(values: ArrayLike, name: str) -> FloatArray:
    """Return the parameter `name` as an array, with NaN for masked `values`."""
    try:
        converted = np.ma.filled(np.ma.asarray(values).astype(float, casting="same_kind"), np.nan)
    except TypeError, ValueError:
        raise InputError(
            f"`{name}` must be an array of real numbers, got {values!r:.60}."
        ) from None
    if np.isinf(converted).any():
        raise InputError(f"`{name}` has an infinite value; use NaN for a lost sample.")
    return converted
