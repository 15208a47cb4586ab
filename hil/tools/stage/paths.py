"""Convert a built-in waveform or a trace file to a path for a stage."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field
from scipy.interpolate import PchipInterpolator

from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.errors import InputError
from hil_drivers.core.options import validate_options
from hil_drivers.devices.stage.base import StagePath
from hil_drivers.io.tables.trace import TraceOptions, read_trace
from hil_simulators.patient.breathing import IrregularBreathing
from hil_simulators.patient.motion import BreathHold, PatientMotion

SAMPLE_INTERVAL_S, DEFAULT_DURATION_S = 0.01, 60.0
PEAK_TO_PEAK_MM, PERIOD_S = 20, 4  # of the periodic waveforms


class PathOptions(TraceOptions):
    """The options of a stage path, with those for reading its trace file."""

    duration_s: float | None = Field(None, ge=1, le=7200, description="Duration to play, in s.")
    scale: float = Field(1, gt=0, le=100, description="Factor applied to the displacement.")
    seed: int = Field(0, ge=0, description="Random seed of the irregular waveforms.")


def _sample_periodic(exponent: int, times_s: FloatArray, seed: int) -> FloatArray:
    return PEAK_TO_PEAK_MM * np.sin(np.pi * times_s[:, None] / PERIOD_S) ** exponent


def _sample_irregular(has_breath_hold: bool, times_s: FloatArray, seed: int) -> FloatArray:
    breathing = IrregularBreathing(IrregularBreathing.Options())
    events = [BreathHold(at_s=times_s[-1] / 3, duration_s=20)] if has_breath_hold else []
    return PatientMotion(breathing, events, times_s[-1], seed).compute_target_mm(times_s)


WAVEFORMS: dict[str, Callable[[FloatArray, int], FloatArray]] = {
    "sine": partial(_sample_periodic, 2),
    "sin4": partial(_sample_periodic, 4),
    "sin6": partial(_sample_periodic, 6),
    "irregular": partial(_sample_irregular, False),
    "breath-hold": partial(_sample_irregular, True),
}


def load_path(
    source: str | Path, axis_count: int, **path_options: Any
) -> tuple[StagePath, dict[str, str]]:
    """Return the waveform or trace file `source` as a path on `axis_count` axes, centred on zero.

    The second result holds the file's SHA-256, if there is a file. `path_options` are the fields
    of `PathOptions`.
    """
    options, input_hashes = validate_options(PathOptions.model_validate, path_options), {}
    if str(source) in WAVEFORMS:
        if options.amplitude_mm:
            raise InputError(f"`amplitude_mm` is for a trace file; resize {source} with `scale`.")
        times_s = _build_time_grid(options.duration_s or DEFAULT_DURATION_S)
        positions_mm = WAVEFORMS[str(source)](times_s, options.seed)
    elif Path(source).exists():
        trace = read_trace(Path(source), options)
        if (options.duration_s or 0) > trace.times_s[-1]:
            raise InputError(
                f"`duration_s` is {options.duration_s:g}, but {source} lasts "
                f"{trace.times_s[-1]:.1f} s."
            )
        times_s = _build_time_grid(options.duration_s or trace.times_s[-1])
        positions_mm = PchipInterpolator(trace.times_s, trace.positions_mm)(times_s)
        input_hashes["trace"] = trace.sha256
    else:
        raise InputError(f"{source} is neither a file nor one of {', '.join(WAVEFORMS)}.")
    centre_mm = (positions_mm.min(axis=0) + positions_mm.max(axis=0)) / 2
    positions_mm = _assign_axes(options.scale * (positions_mm - centre_mm), axis_count)
    return StagePath(times_s, positions_mm), input_hashes


def _build_time_grid(duration_s: float) -> FloatArray:
    return np.linspace(0, duration_s, max(round(duration_s / SAMPLE_INTERVAL_S), 1) + 1)


def _assign_axes(positions_mm: FloatArray, axis_count: int) -> FloatArray:
    """Keep the `axis_count` columns of `positions_mm` with the largest range, or pad with zeros."""
    columns = np.sort(np.argsort(-np.ptp(positions_mm, axis=0))[:axis_count])
    return np.pad(positions_mm[:, columns], ((0, 0), (0, axis_count - len(columns))))
