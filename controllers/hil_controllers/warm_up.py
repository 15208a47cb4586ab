"""Compile the estimator's and predictor's kernels before anything is timed."""

from collections.abc import Sequence

import numpy as np
from scipy.ndimage import gaussian_filter

from hil_controllers.delivery import VolumeForecaster
from hil_controllers.estimation.direct_pca import DirectPcaEstimator
from hil_controllers.estimation.interface import Estimator, Prescription
from hil_controllers.estimation.plane_fusion import PlaneFusionEstimator
from hil_controllers.prediction.interface import Predictor
from hil_drivers.devices.scanner import Frame
from hil_drivers.geometry.slices import SliceGeometry, get_direction_vectors


def compile_kernels(estimator: Estimator, predictor: Predictor | None = None) -> None:
    """Compile the kernels of `estimator` and `predictor` by running them on small frames.

    Pass disposable instances, since their state changes. Kernel signatures do not depend on the
    input.
    """
    frames = _create_frames(["IL"])
    square_px = np.array([[12.0, 12], [20, 12], [20, 20], [12, 20]])
    prescription = Prescription(frames[0], np.array([[16.0, 16.0]]), square_px)
    estimator.learn(frames, prescription)
    estimate = estimator.update(frames[0])
    estimator.update(Frame(12, 12 * 10**8, np.ones((32, 32)), frames[0].geometry))  # no match
    if predictor:
        forecaster = VolumeForecaster(prescription, predictor)
        forecaster.observe_estimate(estimate)
        predictor.at(estimate.acquired_ns)
        forecaster.predict_volume(estimate.acquired_ns).centroid_mm  # noqa: B018


def compile_fusion_kernels() -> None:
    """Compile the kernels that track and fuse crossing planes."""
    estimator = PlaneFusionEstimator(lambda: DirectPcaEstimator(DirectPcaEstimator.Options()))
    frames = _create_frames(["IP", "IL"])
    estimator.learn(frames, Prescription(frames[0], np.array([[16.0, 16.0]])))
    estimator.update(frames[0])


def _create_frames(views: Sequence[str]) -> list[Frame]:
    """Return 12 small frames for each of `views`, the directions of a plane's rows and columns."""
    shape, rows = (32, 32), np.arange(32)
    # A texture without a period, whose translation the estimators cannot mistake.
    texture = 10 + 10 * gaussian_filter(np.random.default_rng(0).normal(size=(40, 32)), 1.5)
    geometries = [
        SliceGeometry.from_centre(np.zeros(3), get_direction_vectors(view), shape, (2.0, 2.0))
        for view in views
    ]
    return [
        Frame(i, 10**8 * i, texture[rows + abs(i % 6 - 3)], geometry, index)
        for i, (index, geometry) in enumerate(12 * list(enumerate(geometries)))
    ]
