"""An estimate of how far a stage that keeps its own time lags behind the host's clock."""

INITIAL_LAG_SD_S, INITIAL_RATE_SD = 0.03, 0.005  # initial standard deviations
LAG_NOISE_SD_S, RATE_NOISE_SD = 0.0015, 0.0001  # standard deviations of the change in 1 s
POSITION_SD_MM = 0.01  # standard deviation of a reported position
MAX_INNOVATION_S = 0.05  # over a longer time the path is not approximately straight


class StageLagFilter:
    """A Kalman filter on a stage's lag behind its programmed times, and on the lag's `rate`."""

    def __init__(self) -> None:
        self.rate = 0.0
        self._time_s = self._lag_s = 0.0
        self._covariance = INITIAL_LAG_SD_S**2, 0.0, INITIAL_RATE_SD**2  # lag, cross term, rate

    def predict_lag_s(self, time_s: float) -> float:
        """Return the predicted lag in seconds at `time_s`."""
        return self._lag_s + self.rate * (time_s - self._time_s)

    def restart_from_rest(self, delay_s: float) -> None:
        """Add `delay_s` to the lag and reset its variance, after the queue has run empty."""
        self._lag_s += delay_s
        self._covariance = INITIAL_LAG_SD_S**2, 0.0, self._covariance[2]

    def update_lag(self, time_s: float, residual_s: float, speed_mm_per_s: float) -> None:
        """Update the filter with a report at `time_s` that is `residual_s` behind the prediction.

        The higher `speed_mm_per_s` is, the more precise the measurement.
        """
        step_s, (lag, cross, rate) = max(time_s - self._time_s, 0), self._covariance
        lag += step_s * (2 * cross + step_s * rate + LAG_NOISE_SD_S**2)
        cross, rate = cross + step_s * rate, rate + step_s * RATE_NOISE_SD**2
        innovation_variance = lag + (POSITION_SD_MM / speed_mm_per_s) ** 2
        innovation_s = clip_magnitude(residual_s, MAX_INNOVATION_S)
        self._time_s, self._lag_s = (
            time_s,
            self.predict_lag_s(time_s) + lag / innovation_variance * innovation_s,
        )
        self.rate += cross / innovation_variance * innovation_s
        self._covariance = (
            lag - lag**2 / innovation_variance,
            cross - lag * cross / innovation_variance,
            rate - cross**2 / innovation_variance,
        )


def clip_magnitude(value: float, bound: float) -> float:
    """Return `value` clipped to the range from -`bound` to `bound`."""
    return max(-bound, min(value, bound))
