"""The record of a run: everything that happened. Metrics and reports read nothing else."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any

import numpy as np

from hil_drivers.core.arrays import AnyArray, BoolArray, FloatArray, IntArray
from hil_drivers.core.clock import MS
from hil_drivers.core.jit import compile_kernel
from hil_drivers.geometry.slices import SliceGeometry
from hil_scenarios.config.limits import Feature
from hil_scenarios.modalities.hifu import HeatRecord
from hil_scenarios.modalities.mlc import MlcRecord

VIEW_QUANTILES = {"Median": 0.5, "95th percentile": 0.95, "Worst": 1.0}  # of the exposure error


class FrameStatus(StrEnum):
    """What became of a frame. frames.csv stores the values."""

    LEARNING = "learning"
    USED = "used"
    REJECTED = "rejected"  # its image or its estimate was not valid
    DROPPED = "dropped"  # superseded by a newer frame
    LOST = "lost"  # in transport
    REPEATED = "repeated"  # the same image as an earlier frame
    UNFINISHED = "unfinished"  # the run ended first


@dataclass(slots=True)
class FrameRecord:
    """A frame's timestamps and estimate, filled in as it passes the loop. The rest are None."""

    index: int
    acquired_ns: int  # the k-space centre
    sent_ns: int
    status: FrameStatus = FrameStatus.UNFINISHED
    arrived_ns: int | None = None
    started_ns: int | None = None
    commanded_ns: int | None = None
    acted_ns: int | None = None
    compute_ms: float | None = None
    x_mm: float | None = None
    y_mm: float | None = None
    z_mm: float | None = None
    row_px: float | None = None
    col_px: float | None = None
    confidence: float | None = None
    slice: int = 0
    slice_shift_mm: float | None = None  # along the slice's normal, under slice tracking

    @property
    def is_final(self) -> bool:
        """Whether no field will change again."""
        awaits_device = self.commanded_ns is not None and self.acted_ns is None
        return self.status is not FrameStatus.UNFINISHED and not awaits_device


@dataclass(frozen=True, eq=False)
class DeviceTrace:
    """Every readback of the therapy device, as one array for each field."""

    time_ns: IntArray
    beam_on: BoolArray
    values: dict[str, AnyArray]  # the readback's other fields, by name
    beam_off_timeout_ns: float  # without a readback, after which the device's beam is off

    def is_beam_on(self, time_ns: IntArray) -> BoolArray:
        """Return whether the beam was on at each of `time_ns`."""
        index = self.find_readback_indices(time_ns)
        return self.beam_on[index] & (time_ns - self.time_ns[index] <= self.beam_off_timeout_ns)

    def find_readback_indices(self, time_ns: IntArray) -> IntArray:
        """Return the index of the readback that is in force at each of `time_ns`."""
        return np.maximum(np.searchsorted(self.time_ns, time_ns, side="right") - 1, 0)

    def interpolate_field(self, name: str, time_ns: IntArray) -> AnyArray:
        """Return the field `name` at `time_ns`, interpolated linearly between readbacks."""
        values, indices = self.values[name], self.find_readback_indices(time_ns)
        rows = _interpolate_rows(self.time_ns, values.reshape(len(values), -1), indices, time_ns)
        return rows.reshape(-1, *values.shape[1:])


@compile_kernel
def _interpolate_rows(
    knots_ns: IntArray, values: AnyArray, indices: IntArray, time_ns: IntArray
) -> FloatArray:
    out = np.empty((len(time_ns), values.shape[1]))
    for i, before in enumerate(indices):
        after = min(before + 1, len(knots_ns) - 1)
        fraction = (time_ns[i] - knots_ns[before]) / max(knots_ns[after] - knots_ns[before], 1)
        for j in range(values.shape[1]):
            out[i, j] = values[before, j] + fraction * (values[after, j] - values[before, j])
    return out


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A magnitude image that shows the anatomy, with the target's contour if there is one."""

    time_ns: int
    image: AnyArray
    contour_px: FloatArray | None
    slice: int | None = None  # None if it is that of the reference frame


@dataclass(frozen=True, eq=False)
class SliceView:
    """A slice's magnitude image, with the contour that was forecast for it and the true one."""

    slice: int
    time_ns: int
    image: AnyArray
    forecast_px: FloatArray | None
    true_px: FloatArray | None


@dataclass(frozen=True, eq=False)
class FluenceMaps:
    """MU in the target's frame. Rows run across the leaves, and columns along them."""

    bounds_mm: FloatArray  # (2, 2): (along, across) × (low, high)
    planned_mu: FloatArray
    delivered_mu: FloatArray


@dataclass(frozen=True, eq=False)
class ApertureView:
    """The reference aperture at one time, moved with the true target."""

    time_ns: int
    target_mm: FloatArray  # along and across the leaves
    edges_mm: FloatArray
    spans_mm: FloatArray


@dataclass(frozen=True, eq=False)
class Exposure:
    """An MLC's errors in each millisecond of treatment; NaN with no beam or no known target."""

    under_mm2: AnyArray
    over_mm2: AnyArray
    floor_mm2: AnyArray  # the sum of the two for leaves that are fitted instantly
    centroid_error_mm: AnyArray  # (t, 3): the exposed area's centroid from the reference's, in LPS
    centroid_error_mm_rms: FloatArray  # along and across the leaves
    target_mm: AnyArray  # (n, 2): along and across the leaves, at each of the device's readbacks
    gamma_pass_rate: float
    views: list[ApertureView]  # one for each of VIEW_QUANTILES


@dataclass(frozen=True, eq=False)
class Record:
    """All that is known of a run, on its own clock and in patient coordinates."""

    scenario: Mapping[str, Any]  # resolved, as plain data
    modality: str
    features: frozenset[Feature]
    treatment_ns: tuple[int, int]  # its start and end
    geometry: SliceGeometry  # of the slice with the reference frame
    planes: Sequence[SliceGeometry]  # of every slice, before any shift
    frames: Sequence[FrameRecord]
    target_ns: IntArray
    target_mm: FloatArray  # the ground truth; NaN where it is not known
    commanded_mm: FloatArray | None  # a stage's command, at the same times
    home_mm: FloatArray  # the controller's
    device: DeviceTrace
    link_metrics: Mapping[str, float]
    hold_ns: IntArray  # each change of the reason for which the beam was commanded off
    hold_reasons: IntArray
    learning_ms: FloatArray  # the real compute time of each learning job
    pattern_changes_ns: Sequence[int]
    tick_ns: IntArray  # each control tick in treatment
    tick_compute_ms: FloatArray
    lateness_ms: FloatArray  # of each event, on the wall clock
    snapshots: Sequence[Snapshot]
    forecasts: FloatArray  # (n, 3): each volume forecast's time in ns, Dice and centroid error
    slice_views: Sequence[SliceView]
    groups: Mapping[str, Any]  # the modality's own data, by group of run.h5

    @property
    def heat(self) -> HeatRecord | None:
        """The temperatures and dose of a heating run."""
        return self.groups.get("heat")

    @property
    def mlc(self) -> MlcRecord | None:
        """What an MLC was to deliver."""
        return self.groups.get("mlc")

    @property
    def exposure(self) -> Exposure | None:
        """An MLC's exposure errors, if its beam was ever on with the target known."""
        return self.groups.get("exposure")

    @property
    def fluence(self) -> FluenceMaps | None:
        """An MLC's planned and delivered fluence, if it has an `exposure`."""
        return self.groups.get("fluence")

    @property
    def treatment_ms(self) -> int:
        """The number of milliseconds whose middle lies in the treatment."""
        return len(range(self.treatment_ns[0] + MS // 2, self.treatment_ns[1], MS))

    @cached_property
    def target_step_ns(self) -> float:
        """The median interval between samples of the ground truth."""
        return float(np.median(np.diff(self.target_ns)))

    def compute_millisecond_indices(self, time_ns: IntArray) -> IntArray:
        """Return the millisecond of the treatment, counted from 0, that holds each of `time_ns`."""
        return (time_ns - self.treatment_ns[0]) // MS

    def get_frame_column(self, name: str) -> FloatArray:
        """Return the field `name` of each frame that led to a command, with NaN for None."""
        frames = (frame for frame in self.frames if frame.commanded_ns is not None)
        return np.array([getattr(frame, name) for frame in frames], float)
