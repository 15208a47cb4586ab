"""Forecast one frame ahead with every method, and score the forecasts against the true target."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from hil.tools.track import iter_estimates
from hil_controllers.estimation.images import compute_magnitude
from hil_controllers.estimation.interface import Prescription
from hil_controllers.manifold.atlas import ManifoldOptions
from hil_controllers.manifold.estimator import ManifoldEstimator
from hil_controllers.manifold.paper_methods import (
    BenchmarkPredictors,
    PaperManifoldEstimator,
    PaperManifoldPredictor,
)
from hil_controllers.manifold.predictor import ManifoldPredictor
from hil_controllers.manifold.registration import MIN_LEARNING_CONFIDENCE
from hil_drivers.core.arrays import FloatArray
from hil_drivers.devices.scanner import Frame
from hil_drivers.geometry.overlap import compute_dice_2d, compute_dice_3d
from hil_drivers.geometry.volume import Volume, compute_area_and_centroid
from hil_scenarios.config.schema import Scenario
from hil_scenarios.sources.base import build_source
from hil_scenarios.sources.phantom import PhantomSource

DEFAULT, PAPER, SIMILARITY = "hil's default", "the paper's method", "image similarity"
PER_SLICE_METHODS = ("AR", "extrapolation", "none")
METHODS = (DEFAULT, PAPER, SIMILARITY, *PER_SLICE_METHODS)
MEASURES = ("dice_2d", "centroid_2d_mm", "dice_3d", "centroid_3d_mm", "dice_3d_own")

type VolumePair = tuple[Volume, Volume]  # forecast for a frame, and inferred from that frame


@dataclass
class ManifoldTrial:
    """The measurements on one subject."""

    scores: dict[str, dict[str, list[float]]]  # by measure and method, for each scored frame
    # By method and slice: the final embedding of each image, and the true z of its target.
    embeddings: dict[str, list[FloatArray]] = field(default_factory=dict)
    target_z_mm: dict[str, list[FloatArray]] = field(default_factory=dict)
    # By slice: the last scored frame, and its contours by method.
    examples: dict[int, tuple[Frame, dict[str, FloatArray | None]]] = field(default_factory=dict)
    pattern_changes_s: list[float] = field(default_factory=list)  # detected by hil's default


def run_trial(scenario: Scenario) -> ManifoldTrial:
    """Run every method on the frames of the phantom `scenario`, and score the forecasts.

    A frame is scored in 2D if its slice has a prescribed contour and intersects the true target.
    """
    source: PhantomSource = build_source(scenario)
    schedule = source.iter_prerendered_acquisitions()
    frames = [
        replace(f, image=compute_magnitude(f.image))
        for f in map(source.scanner.read_frame, schedule)
    ]
    learning_count = len(source.list_learning_acquisitions(scenario))
    prescription = source.delineation.create_prescription(frames[:learning_count])

    options = ManifoldOptions()
    trial = ManifoldTrial({measure: defaultdict(list) for measure in MEASURES})
    default, paper = ManifoldEstimator(options), PaperManifoldEstimator(options)
    inputs = frames, learning_count, prescription
    forecasts = zip(
        _iter_volumes(default, ManifoldPredictor(ManifoldPredictor.Options()), *inputs),
        _iter_volumes(paper, PaperManifoldPredictor(PaperManifoldPredictor.Options()), *inputs),
        _iter_benchmark_contours(*inputs),
        strict=True,
    )
    for frame, (*pairs, contours_px) in zip(frames[learning_count:], forecasts, strict=True):
        true_volume = source.patient.compute_volume(frame.acquired_ns)
        volumes = dict(zip((DEFAULT, PAPER), pairs, strict=True))
        _score_3d(trial, frame, volumes, true_volume)
        if contours_px and (true_px := true_volume.compute_section_px(frame.geometry)) is not None:
            _score_2d(trial, frame, volumes, contours_px, true_px)

    for method, atlas in (DEFAULT, default.atlas), (PAPER, paper.atlas):
        trial.embeddings[method] = atlas.embeddings
        trial.target_z_mm[method] = [
            np.array(
                [
                    source.patient.compute_target_mm(observation.frame.acquired_ns)[2]
                    for observation in bank
                ]
            )
            for bank in atlas.banks
        ]
    trial.pattern_changes_s = [time_ns / 1e9 for time_ns in default.changes_ns]
    return trial


def _iter_volumes(
    estimator: ManifoldEstimator | PaperManifoldEstimator,
    predictor: ManifoldPredictor | PaperManifoldPredictor,
    frames: Sequence[Frame],
    learning_count: int,
    prescription: Prescription,
) -> Iterator[VolumePair]:
    """Yield the forecast and the inferred volume for each frame after `learning_count` frames."""
    estimator.learn(frames[:learning_count], prescription)
    for frame, (estimate, _) in zip(frames, iter_estimates(estimator, frames), strict=True):
        if frame.index >= learning_count:
            assert estimate.volume
            yield predictor.predict_volume(frame.acquired_ns), estimate.volume()
        if estimate.confidence >= MIN_LEARNING_CONFIDENCE:
            predictor.observe(estimate)


def _iter_benchmark_contours(
    frames: Sequence[Frame], learning_count: int, prescription: Prescription
) -> Iterator[dict[str, FloatArray]]:
    """Yield each benchmark method's forecast contour for each frame after `learning_count` frames.

    The result is empty for a slice that has no contour in `prescription`.
    """
    contoured_slices = {outline.frame.slice for outline in prescription.outlines}
    benchmarks = BenchmarkPredictors(frames[:learning_count], prescription, ManifoldOptions())
    for frame in frames:
        if frame.index >= learning_count:
            yield (
                benchmarks.predict_contours(frame.slice) if frame.slice in contoured_slices else {}
            )
        benchmarks.observe_frame(frame)


def _score_3d(
    trial: ManifoldTrial, frame: Frame, volumes: dict[str, VolumePair], true_volume: Volume
) -> None:
    """Append the 3D scores of each method's `volumes` for `frame` to `trial`."""
    for method, (forecast, inferred) in volumes.items():
        error_mm = math.dist(forecast.centroid_mm, true_volume.centroid_mm)
        trial.scores["centroid_3d_mm"][method].append(error_mm)
        trial.scores["dice_3d"][method].append(
            compute_dice_3d(forecast, true_volume, frame.geometry)
        )
        trial.scores["dice_3d_own"][method].append(
            compute_dice_3d(forecast, inferred, frame.geometry)
        )


def _score_2d(
    trial: ManifoldTrial,
    frame: Frame,
    volumes: dict[str, VolumePair],
    benchmarks_px: dict[str, FloatArray],
    true_px: FloatArray,
) -> None:
    """Append each method's scores against the contour `true_px` on `frame` to `trial`.

    A volume that does not intersect the slice has a Dice of 0, and its centroid is projected.
    """
    geometry, true_centroid_px = frame.geometry, compute_area_and_centroid(true_px)[1]
    contours_px = {
        method: forecast.compute_section_px(geometry) for method, (forecast, _) in volumes.items()
    } | benchmarks_px
    for method, contour_px in contours_px.items():
        if contour_px is None:
            dice, centroid_px = 0.0, geometry.to_pixel(volumes[method][0].centroid_mm)
        else:
            dice, centroid_px = (
                compute_dice_2d(contour_px, true_px),
                compute_area_and_centroid(contour_px)[1],
            )
        trial.scores["dice_2d"][method].append(dice)
        error_mm = np.linalg.norm((centroid_px - true_centroid_px) * geometry.pixel_mm)
        trial.scores["centroid_2d_mm"][method].append(float(error_mm))
    trial.examples[frame.slice] = frame, {"truth": true_px, **contours_px}
