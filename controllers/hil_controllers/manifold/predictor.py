"""The default manifold predictor."""

from collections import deque

import numpy as np
from pydantic import Field

from hil_controllers.estimation.interface import Estimate
from hil_controllers.manifold.embedding import NeighbourCombination, fit_convex_combination
from hil_controllers.prediction.adaptive import AdaptivePredictor
from hil_controllers.prediction.interface import Forecast
from hil_drivers.core import options
from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.clock import SECOND
from hil_drivers.geometry.volume import Volume

# Displacements per state, and the weight of each relative to the next newer one.
LAG_COUNT, LAG_DECAY = 8, 0.8
MIN_STEP_S = 0.15
# A state also holds the offset from the mean position over this window.
OFFSET_WEIGHT, BASELINE_WINDOW_S = 0.5, 20.0
SIMPLEX_RIDGE = 1.0  # regularisation of the simplex weights
# The correction fades to 0 over the last third of these horizons.
HORIZONS_S = np.linspace(0, 1.5, 19)
MIN_SHAPE_WEIGHT = 1e-3  # neighbours with a lower weight are omitted from a shape
CORRECTION_MEMORY_S = 60.0  # time constant of the statistics that set the correction's gain


class ManifoldPredictor:
    """Eq. 8 of the manifold paper on sub-pixel paths and contours, for any horizon.

    The successors of the most similar past states give the shape. They also correct the `adaptive`
    forecast along the main axis of motion, with a gain fitted to the errors so far.
    """

    class Options(options.Options):
        """The neighbour count and the length of the history."""

        neighbours: int = Field(
            50,
            ge=1,
            le=200,
            description="Number of nearest past states that are combined (the paper's K).",
        )
        history: int = Field(
            2000, ge=100, le=10_000, description="Number of most recent frames that are searched."
        )

    def __init__(self, options: Options) -> None:
        self._options, self._adaptive_predictor = (
            options,
            AdaptivePredictor(AdaptivePredictor.Options()),
        )
        self._times_s, self._path_mm = np.empty(0), np.empty((0, 3))
        self._states = np.empty((0, LAG_COUNT + 1, 3))
        # Rings relative to the target position.
        self._shapes: deque[FloatArray] = deque(maxlen=options.history)
        self._combination: NeighbourCombination | None = None
        # Sums of correction × error, and of correction².
        self._correction_sums = np.array([0.5, 1.0])

    def observe(self, estimate: Estimate) -> None:
        self._update_correction_sums(estimate)
        self._adaptive_predictor.observe(estimate)
        self._append_state(estimate)
        candidate_count = int(np.searchsorted(self._times_s, self._times_s[-1] - HORIZONS_S[-1]))
        if not candidate_count:
            self._combination = None
            return
        self._main_axis = np.linalg.eigh(self._states[:, -1].T @ self._states[:, -1]).eigenvectors[
            :, -1
        ]
        states = (self._states.reshape(-1, 3) @ self._main_axis).reshape(-1, LAG_COUNT + 1)
        self._combination = fit_convex_combination(
            states[:candidate_count], states[-1], self._options.neighbours, SIMPLEX_RIDGE
        )
        future_times_s = self._times_s[self._combination.neighbours, None] + HORIZONS_S
        predicted_path_mm = self._combination.weights @ np.interp(
            future_times_s, self._times_s, self._path_mm @ self._main_axis
        )
        self._predicted_path_mm = (
            predicted_path_mm - predicted_path_mm[0] + estimate.position_mm @ self._main_axis
        )

    def at(self, time_ns: int) -> Forecast:
        forecast = self._adaptive_predictor.at(time_ns)
        if self._combination is None:
            return forecast
        gain = min(max(self._correction_sums[0] / self._correction_sums[1], 0), 1)
        correction_mm = gain * self._compute_correction_mm(forecast)
        position_mm = forecast.position_mm + correction_mm * self._main_axis
        return Forecast(time_ns, position_mm, forecast.uncertainty_mm)

    def predict_volume(self, time_ns: int) -> Volume:
        """Return the forecast volume of the target at `time_ns`."""
        shape_mm = self._shapes[-1]
        if self._combination is not None:
            is_significant = self._combination.weights > MIN_SHAPE_WEIGHT
            neighbours, weights = (
                self._combination.neighbours[is_significant],
                self._combination.weights[is_significant],
            )
            future_times_s = self._times_s[neighbours] + time_ns / SECOND - self._times_s[-1]
            frame_indices = np.rint(
                np.interp(future_times_s, self._times_s, np.arange(len(self._times_s)))
            )
            shapes_mm = np.array(
                [self._shapes[int(index)].ravel() for index in frame_indices.tolist()]
            )
            shape_mm = ((weights / weights.sum()).astype("f4") @ shapes_mm).reshape(shape_mm.shape)
        return Volume(shape_mm + self.at(time_ns).position_mm)

    def _compute_correction_mm(self, forecast: Forecast) -> float:
        horizon_s = forecast.time_ns / SECOND - self._times_s[-1]
        difference_mm = (
            np.interp(horizon_s, HORIZONS_S, self._predicted_path_mm)
            - forecast.position_mm @ self._main_axis
        )
        return difference_mm * min(max(3 - 3 * horizon_s / HORIZONS_S[-1], 0), 1)

    def _update_correction_sums(self, estimate: Estimate) -> None:
        if self._combination is not None:
            forecast = self._adaptive_predictor.at(estimate.acquired_ns)
            correction_mm = self._compute_correction_mm(forecast)
            error_mm = (estimate.position_mm - forecast.position_mm) @ self._main_axis
            self._correction_sums *= np.exp(
                (self._times_s[-1] - estimate.acquired_ns / SECOND) / CORRECTION_MEMORY_S
            )
            self._correction_sums += correction_mm * error_mm, correction_mm**2 + 1e-9

    def _append_state(self, estimate: Estimate) -> None:
        retained, now_s = slice(1 - self._options.history, None), estimate.acquired_ns / SECOND
        times_s = self._times_s = np.append(self._times_s[retained], now_s)
        path_mm = self._path_mm = np.vstack([self._path_mm[retained], estimate.position_mm])
        recent = slice(np.searchsorted(times_s, now_s - BASELINE_WINDOW_S), None)
        step_s = max((now_s - times_s[0]) / max(len(times_s) - 1, 1), MIN_STEP_S)
        lags_s = now_s - step_s * np.arange(LAG_COUNT + 1)
        past_mm = np.array(
            [np.interp(lags_s, times_s[recent], axis) for axis in path_mm[recent].T]
        ).T
        steps_mm = -np.diff(past_mm, axis=0) * LAG_DECAY ** np.arange(LAG_COUNT)[:, None]
        offset_mm = OFFSET_WEIGHT * (estimate.position_mm - path_mm[recent].mean(axis=0))
        self._states = np.vstack([self._states[retained], [np.vstack([steps_mm, offset_mm])]])
        if estimate.volume:
            shape_mm = (estimate.volume().rings_mm - estimate.position_mm).astype(np.float32)
            self._shapes.append(shape_mm)
