"""Estimation of a device's clock offset and drift from message timestamps.

No message arrives before it is sent. So one from the device gives an upper bound on the host time
at a device time, and one to the device gives a lower bound. Delays only loosen these bounds. The
estimate is the straight line with the largest margin to both sets of bounds, which assumes that the
minimum delay is the same in both directions.
"""

import math
from collections import deque

import numpy as np

from hil_drivers.core.clock import MS

WINDOW_COUNT = 20  # each window contributes its tightest lower and upper bound
MAX_WINDOW_NS = 500 * MS
MAX_DRIFT = 0.01  # an Arduino's resonator is accurate to 0.005


class _WindowMinima:
    """The minimum clock offset in each recent time window, after the known drift is removed."""

    def __init__(self) -> None:
        self.points: deque[tuple[int, int]] = deque(maxlen=WINDOW_COUNT)
        self._window_minimum = math.inf

    def add_offset(self, time_ns: int, offset_ns: int, drift: float) -> None:
        """Record `offset_ns` at `time_ns` if, less `drift`, it is the current window's minimum."""
        if (detrended_ns := offset_ns - drift * time_ns) < self._window_minimum:
            if self._window_minimum < math.inf:
                self.points.pop()
            self.points.append((time_ns, offset_ns))
            self._window_minimum = detrended_ns

    def end_window(self) -> None:
        """End the current window, so that the next offset starts a new one."""
        self._window_minimum = math.inf


class RemoteClockEstimator:
    """A linear mapping between a device's clock and the host's."""

    def __init__(self, device_ns: int, host_ns: int) -> None:
        """Start from `device_ns` and `host_ns`, two roughly simultaneous times."""
        self.drift = 0.0  # host time gained per unit of device time
        self.latency_ns = 0  # the minimum one-way delay, which also bounds the mapping's error
        self._device_ns, self._host_ns = device_ns, host_ns
        self._offset_ns, self._refit_ns = 0.0, 0
        # Lower bounds are stored negated, so that the tightest of either kind is a minimum.
        self._upper_bounds, self._lower_bounds = _WindowMinima(), _WindowMinima()

    def to_host(self, device_ns: int) -> int:
        """Convert `device_ns` to host time."""
        elapsed_ns = device_ns - self._device_ns
        return self._host_ns + round(self._offset_ns + elapsed_ns * (1 + self.drift))

    def to_device(self, host_ns: int) -> int:
        """Convert `host_ns` to device time."""
        elapsed_ns = host_ns - self._host_ns
        return self._device_ns + round((elapsed_ns - self._offset_ns) / (1 + self.drift))

    def add_lower_bound(self, device_ns: int, earliest_host_ns: int) -> None:
        """Record that the host time at `device_ns` was at least `earliest_host_ns`."""
        elapsed_ns = device_ns - self._device_ns
        self._lower_bounds.add_offset(
            elapsed_ns, elapsed_ns + self._host_ns - earliest_host_ns, -self.drift
        )

    def add_upper_bound(self, device_ns: int, latest_host_ns: int) -> None:
        """Record that the host time at `device_ns` was at most `latest_host_ns`; refit if due."""
        elapsed_ns = device_ns - self._device_ns
        self._upper_bounds.add_offset(
            elapsed_ns, latest_host_ns - self._host_ns - elapsed_ns, self.drift
        )
        if elapsed_ns >= self._refit_ns and self._lower_bounds.points:
            self._fit_line()
            self._refit_ns = elapsed_ns + min(elapsed_ns // 2, MAX_WINDOW_NS)

    def _fit_line(self) -> None:
        """Fit offset and drift.

        The best line's slope is that between two bounds of one kind; ties go to the smallest drift.
        """
        upper, lower = (
            np.array(self._upper_bounds.points),
            np.array(self._lower_bounds.points) * (1, -1),
        )
        steps = np.vstack([(bounds - bounds[:, None]).reshape(-1, 2) for bounds in (upper, lower)])
        steps = steps[steps[:, 0] > 0]
        drifts = np.append(steps[:, 1] / steps[:, 0], 0).clip(-MAX_DRIFT, MAX_DRIFT)
        max_offsets = (upper[:, 1] - np.outer(drifts, upper[:, 0])).min(axis=1)
        min_offsets = (lower[:, 1] - np.outer(drifts, lower[:, 0])).max(axis=1)
        best = np.argmax(max_offsets - min_offsets - np.abs(drifts) * MS)
        self.drift, self._offset_ns = (
            float(drifts[best]),
            float(max_offsets[best] + min_offsets[best]) / 2,
        )
        self.latency_ns = max(round((max_offsets[best] - min_offsets[best]) / 2), 0)
        self._upper_bounds.end_window()
        self._lower_bounds.end_window()
