"""The motion stage interface, and interpolation of readbacks, in the stage's own axes."""

from abc import ABC, abstractmethod
from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from hil_drivers.core.arrays import AnyArray, FloatArray
from hil_drivers.core.clock import MS, SECOND
from hil_drivers.core.errors import InputError

PATH_TOLERANCE_MM = 0.05  # smaller corners and ripples do not count as speed or acceleration
START_TOLERANCE_MM = 0.5  # between the stage and the first point of a path
DIFFERENCE_INTERVALS_S = 0.01 * 2 ** np.arange(0, 7, 0.5)  # over which derivatives are measured

MAX_EXTRAPOLATION_NS = 25 * MS  # the longest extrapolation past the newest readback
MAX_READBACK_GAP_NS = 500 * MS
NEIGHBOUR_COUNT = 4


@dataclass(frozen=True, eq=False)
class StagePath:
    """A piecewise linear trajectory for a stage."""

    times_s: FloatArray  # increasing from 0
    positions_mm: FloatArray  # (n, axes), from the stage's zero

    def interpolate_mm(self, times_s: FloatArray) -> FloatArray:
        """Return the positions in mm at `times_s`, shaped (n, axes)."""
        return np.column_stack([np.interp(times_s, self.times_s, x) for x in self.positions_mm.T])


@dataclass(frozen=True, eq=False)
class StageLimits:
    """A stage's mechanical limits. Each field has shape (axes,)."""

    travel_mm: FloatArray
    speed_mm_per_s: FloatArray
    acceleration_mm_per_s2: FloatArray
    travel_start_mm: FloatArray | None = None  # low end of the travel, from the zero, if known

    def describe_limits(self) -> dict[str, str]:
        """Return the travel, speed and acceleration of the axes, as text for display."""
        return {
            "travel_mm": format_values(self.travel_mm),
            "speed_mm_per_s": format_values(self.speed_mm_per_s),
            "acceleration_mm_per_s2": format_values(self.acceleration_mm_per_s2),
        }

    def check_path(self, path: StagePath) -> None:
        """Raise `InputError` if no motion within the limits stays close to `path`."""
        _validate_path(path, len(self.travel_mm))
        ranges_mm = np.ptp(path.positions_mm, axis=0)
        _check_limit("travel", ranges_mm, self.travel_mm, "mm")
        if self.travel_start_mm is not None:
            half_mm = self.travel_mm / 2
            reach_mm = np.abs(path.positions_mm - self.travel_start_mm - half_mm).max(axis=0)
            _check_limit("travel from the middle", reach_mm, half_mm, "mm")
        _check_limit("speed", _compute_peak_lower_bound(path, 1), self.speed_mm_per_s, "mm/s")
        _check_limit(
            "acceleration", _compute_peak_lower_bound(path, 2), self.acceleration_mm_per_s2, "mm/s²"
        )


@dataclass(frozen=True, slots=True, eq=False)
class StageReadback:
    """A stage's reported position."""

    time_ns: int  # best estimate of when the position was sampled
    position_mm: FloatArray  # (axes,), from the stage's zero
    moving: bool  # whether a path, a move or homing is in progress


class StageDriver(ABC):
    """The base class of stage drivers.

    No method may sleep or block: the caller passes the current time, and polls about every 10 ms.
    The stage's zero is its position when it became ready, or after homing.
    """

    axis_count: int

    @property
    def ready(self) -> bool:
        """Whether the handshake is complete and the stage accepts commands."""
        return True

    @property
    def device_info(self) -> dict[str, str]:
        """The stage's description and limits, as text for display."""
        return {}

    @property
    def round_trips_ns(self) -> list[int]:
        """The round-trip times of the most recent requests."""
        return []

    def check_path(self, path: StagePath) -> None:
        """Raise `InputError` with the reason if the stage cannot follow `path`."""

    def start_homing(self, now_ns: int) -> None:
        """Start homing at `now_ns`. The home position becomes the zero."""
        raise InputError(f"{type(self).__name__} has no homing cycle.")

    @abstractmethod
    def move_to(self, now_ns: int, position_mm: FloatArray) -> None:
        """Start a move to `position_mm`, shaped (axes,), at `now_ns`."""

    @abstractmethod
    def play_path(self, now_ns: int, path: StagePath) -> None:
        """Start following `path` at `now_ns`. The stage must be at the path's first point."""

    def schedule_readbacks(self, time_ns: int, period_ns: int) -> None:
        """If readbacks must be requested, request them at `time_ns` and every `period_ns` after."""

    @abstractmethod
    def poll(self, now_ns: int) -> list[StageReadback]:
        """Service the stage at `now_ns`, and return the new readbacks, oldest first."""

    def compute_spline_correction_mm(
        self, timestamps_ns: AnyArray, reported_mm: FloatArray, times_ns: AnyArray
    ) -> FloatArray | float:
        """Return the correction at `times_ns` to a spline through the stage's readbacks.

        The readbacks are `reported_mm` at `timestamps_ns`. The correction is 0 unless the driver
        has a model of the motion between them.
        """
        return 0.0

    @abstractmethod
    def stop_motion(self, now_ns: int) -> None:
        """Brake at `now_ns` and discard the path. Keep polling until a readback is not `moving`."""

    def close(self) -> None:
        """Stop the stage and release its port."""


def format_values(values: FloatArray) -> str:
    """Return `values`, one for each axis, separated by commas."""
    return ", ".join(f"{value:g}" for value in values)


def check_start_distance(path: StagePath, position_mm: FloatArray | float) -> None:
    """Raise `InputError` unless a stage at `position_mm` is at the first point of `path`."""
    distance_mm = np.abs(path.positions_mm[0] - position_mm).max()
    if not distance_mm <= START_TOLERANCE_MM:
        raise InputError(f"The stage is {distance_mm:.1f} mm from the path's start. Move it there.")


def _validate_path(path: StagePath, axes: int) -> None:
    times_s, positions_mm = path.times_s, path.positions_mm
    if times_s.ndim != 1 or not len(times_s) or positions_mm.shape != (len(times_s), axes):
        raise InputError(
            f"A path needs a position on each of the stage's {axes} axes at each time, "
            f"got positions of shape {positions_mm.shape} for times of shape {times_s.shape}."
        )
    if not (np.isfinite(times_s).all() and np.isfinite(positions_mm).all()):
        raise InputError("The path contains a time or a position that is not finite.")
    if times_s[0] != 0 or (np.diff(times_s) <= 0).any():
        raise InputError(f"A path's times must strictly increase from 0, got {times_s} s.")


def _compute_peak_lower_bound(path: StagePath, order: int) -> FloatArray:
    """Return, for each axis, a lower bound on the peak of the derivative of order `order`.

    The bound holds for any motion within `PATH_TOLERANCE_MM` of `path`. Finite differences over
    many intervals detect both a brief jump and a slow oscillation, however the path is sampled.
    """
    peak = np.zeros(path.positions_mm.shape[1])
    for interval_s in DIFFERENCE_INTERVALS_S:
        offsets_s = interval_s * np.arange(order + 1)
        starts_s = (path.times_s - offsets_s[:, None]).ravel()  # extremes lie at the corners
        starts_s = starts_s[(starts_s >= 0) & (starts_s + offsets_s[-1] <= path.times_s[-1])]
        changes_mm = np.diff(
            [path.interpolate_mm(starts_s + offset_s) for offset_s in offsets_s], order, 0
        )[0]
        excess_mm = np.abs(changes_mm).max(axis=0, initial=0) - 2**order * PATH_TOLERANCE_MM
        peak = np.maximum(peak, excess_mm / interval_s**order)
    return peak


def _check_limit(quantity: str, required: FloatArray, allowed: FloatArray, unit: str) -> None:
    for axis in np.flatnonzero(required > allowed + 1e-9):
        raise InputError(
            f"The path needs at least {required[axis]:.4g} {unit} of {quantity} on axis "
            f"{axis + 1}, and the stage has {allowed[axis]:.4g}. Use a smaller or slower motion."
        )


def interpolate_readbacks(
    readbacks: Sequence[StageReadback], times_ns: AnyArray, driver: StageDriver | None = None
) -> FloatArray:
    """Return the (n, axes) positions at `times_ns` on a cubic spline through `readbacks`.

    It needs two or more readbacks, and is meant for scoring after a run. The result is NaN outside
    the readbacks and within a gap of over half a second. `driver`, if given, adds its model of the
    motion between readbacks.
    """
    from scipy.interpolate import CubicSpline  # slow to import

    timestamps_ns, unique_indices = np.unique(
        [readback.time_ns for readback in readbacks], return_index=True
    )
    reported_mm = np.array([readbacks[i].position_mm for i in unique_indices])
    spline = CubicSpline(
        (timestamps_ns - timestamps_ns[0]) / SECOND, reported_mm, extrapolate=False
    )
    positions_mm = np.array(spline((times_ns - timestamps_ns[0]) / SECOND), float)
    if driver:
        positions_mm += driver.compute_spline_correction_mm(timestamps_ns, reported_mm, times_ns)
    gaps_ns = np.diff(timestamps_ns)[np.searchsorted(timestamps_ns[1:-1], times_ns)]
    positions_mm[gaps_ns > MAX_READBACK_GAP_NS] = np.nan
    return positions_mm


def estimate_position_mm(
    readbacks: Sequence[StageReadback],
    time_ns: int,
    get_planned_mm: Callable[[AnyArray], FloatArray] | None = None,
) -> FloatArray:
    """Return the (axes,) position at `time_ns` on the cubic through the four nearest `readbacks`.

    It is meant for use during a run. The position is constant before the first readback, and from
    `MAX_EXTRAPOLATION_NS` after the newest. `get_planned_mm` maps times in ns to commanded
    positions. If it is given, only the deviation from them is fitted, which extrapolates better
    while the stage follows its path.
    """
    time_ns = min(max(time_ns, readbacks[0].time_ns), readbacks[-1].time_ns + MAX_EXTRAPOLATION_NS)
    next_index = bisect(readbacks, time_ns, key=lambda readback: readback.time_ns)
    end = min(max(next_index + NEIGHBOUR_COUNT // 2, NEIGHBOUR_COUNT), len(readbacks))
    neighbours = {r.time_ns: r.position_mm for r in readbacks[max(end - NEIGHBOUR_COUNT, 0) : end]}
    weights = [1.0] * len(neighbours)
    for i, node_ns in enumerate(neighbours):
        for other_ns in neighbours.keys() - {node_ns}:
            weights[i] *= (time_ns - other_ns) / (node_ns - other_ns)
    reported_mm = np.array(list(neighbours.values()))
    if get_planned_mm is None:
        return np.dot(weights, reported_mm)
    planned_mm = get_planned_mm(np.array([*neighbours, time_ns]))
    return planned_mm[-1] + np.dot(weights, reported_mm - planned_mm[:-1])
