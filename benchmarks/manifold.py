"""Measure the manifold method on the phantom and, optionally, on a real cine of two slices.

python benchmarks/manifold.py [chest-two-slices.npz]
"""

import sys
from collections import defaultdict
from dataclasses import replace
from itertools import islice
from pathlib import Path
from time import perf_counter

import cv2
import numpy as np
import SimpleITK as sitk  # noqa: N813
from common import SEEDS, format_mean_and_range, print_header, print_row, run_seeds

from hil.studies.reproduction.manifold.experiment import DEFAULT, METHODS, run_trial
from hil.studies.reproduction.manifold.study import collect_subject_means
from hil.tools.track import iter_estimates
from hil_controllers.estimation.images import compute_magnitude, warp_image
from hil_controllers.estimation.interface import Prescription
from hil_controllers.manifold.atlas import ManifoldOptions, TrackedSliceStack
from hil_controllers.manifold.estimator import ManifoldEstimator
from hil_controllers.manifold.paper_methods import PaperManifoldEstimator
from hil_drivers.core.jit import limit_blas_threads
from hil_scenarios.config.loader import load_scenario
from hil_scenarios.sources.base import build_source
from hil_simulators.patient.deformation import map_to_pose, map_to_rest

VARIANTS = {  # label: overrides of multislice-mlc
    "multislice-mlc": {},
    "the paper's estimator and predictor": {
        "estimator.kind": "manifold-paper",
        "predictor.kind": "manifold-paper",
        "processing.budget_ms": 20,
    },
    "predictor.kind=adaptive": {"predictor.kind": "adaptive"},
    "predictor.kind=hold": {"predictor.kind": "hold"},
    "tilted along the true motion": {"scanner.plane.tilt_deg": None},
    "change from chest to belly breathing at 450 s": {
        "events": "[{kind: pattern-change, at_s: 450}]"
    },
}
ESTIMATORS = {"manifold": ManifoldEstimator, "manifold-paper": PaperManifoldEstimator}
LEARNING_FRAME_COUNT, SCORED_FRAME_COUNT = 1000, 100  # for the B-spline comparison; ten slices


def measure_closed_loop():
    """Print the accuracy of the volume forecast in each of `VARIANTS`."""
    print_header(
        "`multislice-mlc` and its variants",
        "Seeds",
        "3D Dice",
        "Centroid error, mm",
        "Pattern changes detected, over all seeds",
    )
    for label, overrides in VARIANTS.items():
        seeds = SEEDS[:3] if overrides else SEEDS
        results = run_seeds("multislice-mlc", overrides, seeds)
        dice, centroid_mm, change_counts = (
            [result.metrics[metric] for result in results]
            for metric in ("dice_3d", "centroid_mm_mean", "pattern_changes")
        )
        cells = format_mean_and_range(dice, 3), format_mean_and_range(centroid_mm)
        print_row(label, f"0–{seeds[-1]}", *cells, sum(change_counts))


@limit_blas_threads()
def compare_with_paper_methods():
    """Print the 2D accuracy, on the imaged slice, of hil's default and the paper's five methods."""
    means = collect_subject_means(
        [run_trial(load_scenario("multislice-mlc", {"seed": seed})) for seed in SEEDS]
    )
    print_header(
        "Seeds 0–9",
        "2D Dice",
        "Centroid error, mm",
        "Seeds on which hil's default is better in both",
    )
    dice, centroid_mm = means["dice_2d"], means["centroid_2d_mm"]
    for method in METHODS:
        is_better = (dice[DEFAULT] > dice[method]) & (centroid_mm[DEFAULT] < centroid_mm[method])
        cells = format_mean_and_range(dice[method], 3), format_mean_and_range(centroid_mm[method])
        print_row(method, *cells, "" if method == DEFAULT else is_better.sum())


def register_with_b_spline(fixed_image, moving_image, points_px, mesh_size):
    """Return where the (row, col) `points_px` of `fixed_image` are in `moving_image`.

    The B-spline grid has `mesh_size` × `mesh_size` cells.
    """
    fixed, moving = map(sitk.GetImageFromArray, (fixed_image, moving_image))
    method = sitk.ImageRegistrationMethod()
    method.SetMetricAsMeanSquares()
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsLBFGSB(numberOfIterations=50)
    method.SetInitialTransform(sitk.BSplineTransformInitializer(fixed, [mesh_size, mesh_size]))
    method.SetShrinkFactorsPerLevel([4, 2, 1])
    method.SetSmoothingSigmasPerLevel([2, 1, 0.7])
    transform = method.Execute(fixed, moving)
    return np.array([transform.TransformPoint(point[::-1].tolist())[::-1] for point in points_px])


@limit_blas_threads()
def compare_with_b_splines():
    """Print the contour error and the time of hil's registration and of B-spline registration.

    Each slice's contour is propagated to ten later frames, and compared with the true deformation.
    """
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    source = build_source(load_scenario("multislice-mlc"))
    frame_count = LEARNING_FRAME_COUNT + SCORED_FRAME_COUNT
    frames = map(source.scanner.read_frame, islice(source.scanner.iter_acquisitions(), frame_count))
    frames = [replace(frame, image=compute_magnitude(frame.image)) for frame in frames]
    prescription = source.delineation.create_prescription(frames)
    stack = TrackedSliceStack(frames[:LEARNING_FRAME_COUNT], prescription, ManifoldOptions())
    measurements = defaultdict(list)  # by mesh size, or None for hil: (error in mm, time in s)
    for frame in frames[LEARNING_FRAME_COUNT:]:
        if frame.slice not in stack.contoured_slices:
            continue
        tracker, geometry = stack.trackers[frame.slice], frame.geometry
        reference, corner_px = tracker.cropped_prescription, tracker.corner_px
        rest_mm = map_to_rest(
            geometry.to_patient(reference.contour_px + corner_px),
            source.patient.compute_pose(reference.frame.acquired_ns),
        )
        true_mm = map_to_pose(rest_mm, source.patient.compute_pose(frame.acquired_ns))
        true_px = geometry.to_pixel(true_mm) - corner_px
        image = tracker.register_frame(frame).frame.image
        for mesh_size in (None, 1, 2, 4):
            start_s = perf_counter()
            if mesh_size:
                contour_px = register_with_b_spline(
                    reference.frame.image, image, reference.contour_px, mesh_size
                )
            else:
                contour_px = tracker.register_frame(frame).contour_px - corner_px
            error_mm = np.linalg.norm((contour_px - true_px) * geometry.pixel_mm, axis=1).mean()
            measurements[mesh_size].append((error_mm, perf_counter() - start_s))
    print_header("Registration", "Contour error, mm", "Time relative to hil's")
    hil_s = np.median(measurements[None], axis=0)[1]
    for mesh_size, samples in measurements.items():
        errors_mm, times_s = np.transpose(samples)
        label = f"B-spline, {mesh_size} × {mesh_size} cells" if mesh_size else "hil"
        print_row(label, f"{errors_mm.mean():.2f}", f"{np.median(times_s) / hil_s:.0f}")


def compute_farneback_field(reference, image):
    """Return Farnebäck's (2, row, col) field from `reference` to `image`, at equal brightness."""
    images = [
        np.clip(pixels / pixels.mean() * 60, 0, 255).astype(np.uint8)
        for pixels in (reference, image)
    ]
    flow = cv2.calcOpticalFlowFarneback(*images, None, 0.5, 3, 21, 5, 7, 1.5, 0)
    return np.ascontiguousarray(flow.transpose(2, 0, 1)[::-1])


@limit_blas_threads()
def score_unimaged_slice(cine_path):
    """Give the estimators alternate slices of `cine_path`, and score their field of the other."""
    cine = np.load(cine_path)
    images, pixel_mm = cine["frames"].astype(np.float32), cine["pixel_mm"].mean()
    target = {"slice": 0, "point_px": list(np.array(images.shape[2:]) / 2)}
    overrides = {"scanner": {"file": cine_path, "orientation": "sagittal"}, "target": target}
    scanner = build_source(load_scenario("recorded-hifu", overrides)).scanner
    is_duplicate = np.r_[False, (images[1:] == images[:-1]).all(axis=(2, 3)).any(axis=1)]
    frames = [
        frame
        for frame in map(scanner.read_frame, scanner.iter_acquisitions())
        if not is_duplicate[frame.index]
    ]
    learning_frames = [frame for frame in frames if frame.index < len(images) // 2]
    prescription = Prescription(frames[0], np.array([target["point_px"]]))
    options = ManifoldOptions(crop_mm=1000)
    trackers = TrackedSliceStack(learning_frames, prescription, options).trackers
    references = [tracker.cropped_prescription.frame.image for tracker in trackers]

    def compute_offline_fields(frame, slice_index):
        """Return hil's and Farnebäck's field of `slice_index` at the time of `frame`."""
        image = images[frame.index, slice_index]
        observation = trackers[slice_index].register_frame(
            replace(frame, image=image, slice=slice_index)
        )
        farneback_field = compute_farneback_field(references[slice_index], image)
        return observation.registration.field(), farneback_field

    offline_fields = {
        frame.index: [compute_offline_fields(frame, slice_index) for slice_index in (0, 1)]
        for frame in frames
    }
    motion_px = np.linalg.norm(np.std([*offline_fields.values()], axis=0), axis=2).min(axis=1)
    motion_masks = motion_px > np.percentile(motion_px, 80, axis=(1, 2), keepdims=True)

    scores = defaultdict(dict)  # by label and frame index
    for kind, estimator_class in ESTIMATORS.items():
        estimator, last_frame_indices = estimator_class(options), {}
        estimator.learn(learning_frames, prescription)
        for frame, (estimate, _) in zip(frames, iter_estimates(estimator, frames), strict=True):
            last_frame_indices[frame.slice] = frame.index
            if frame.index <= learning_frames[-1].index:
                continue
            other_slice = 1 - frame.slice
            mask, image = motion_masks[other_slice], images[frame.index, other_slice]
            last_hil, last_farneback = offline_fields[last_frame_indices[other_slice]][other_slice]
            expected_fields = np.array(offline_fields[frame.index][other_slice])
            fields = {
                kind: estimate.field_on(other_slice),
                "repeating hil's last field": last_hil,
                "repeating Farnebäck's last field": last_farneback,
            }
            for label, field in fields.items():
                distances_px = np.linalg.norm(field - expected_fields, axis=1)[:, mask]
                registered = warp_image(image, field)
                correlation = np.corrcoef(registered[mask], references[other_slice][mask])[0, 1]
                scores[label][frame.index] = *distances_px.mean(axis=1) * pixel_mm, correlation
    print_header(
        "Field of the slice that was not imaged",
        "Distance from hil's field, mm",
        "From Farnebäck's, mm",
        "Image correlation",
    )
    for label, frame_scores in scores.items():
        hil_mm, farneback_mm, correlation = np.mean([*frame_scores.values()], axis=0)
        print_row(label, f"{hil_mm:.2f}", f"{farneback_mm:.2f}", f"{correlation:.3f}")


if __name__ == "__main__":
    measure_closed_loop()
    compare_with_paper_methods()
    if sys.argv[1:]:
        score_unimaged_slice(Path(sys.argv[1]))
    compare_with_b_splines()
