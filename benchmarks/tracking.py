"""Compare hil's estimators with the optical flow of OpenCV and scikit-image, on one thread.

    pip install ".[peers]"
    python benchmarks/tracking.py CINES [speed]    # `speed` prints only the first timing table

CINES holds liver-a to liver-d and their vessel tracks. docs/benchmarks.md describes the method.
"""

import sys
from dataclasses import replace
from itertools import batched
from pathlib import Path
from time import perf_counter

import cv2
import numpy as np
from common import REFERENCE_FRAMES, print_header, print_row
from skimage.registration import optical_flow_tvl1

from hil.tools.track import count_learning_frames, iter_estimates, read_cine_frames
from hil_controllers.estimation.images import sample_flow
from hil_controllers.estimation.interface import Prescription
from hil_controllers.warm_up import compile_kernels
from hil_drivers.core.jit import limit_blas_threads
from hil_drivers.io.cine.reader import CineOptions, read_cine
from hil_drivers.io.tables.track import read_track
from hil_scenarios.config.components import IMAGE_ESTIMATORS
from hil_simulators.mr.scanner import apply_signal_loss

DIS_ULTRAFAST = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
DIS_MEDIUM = cv2.DISOpticalFlow_create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
PEERS = {  # each returns the (row, col, 2) flow from `reference` to `image`, as (x, y)
    "DIS ultrafast": lambda reference, image: DIS_ULTRAFAST.calc(reference, image, None),
    "DIS medium": lambda reference, image: DIS_MEDIUM.calc(reference, image, None),
    "Farnebäck": lambda reference, image: cv2.calcOpticalFlowFarneback(
        reference, image, None, 0.5, 3, 15, 3, 5, 1.2, 0
    ),
    "TV-L1": lambda reference, image: np.dstack(optical_flow_tvl1(reference, image)[::-1]),
}
FRAME_STRIDES = {"TV-L1": 20}  # for methods that are too slow to run on every frame

TIMING_SHAPES = [(128, 84), (176, 140), (256, 256)]
TIMING_LEARNING_COUNT, BATCH_SIZE = 100, 30  # in frames
TIMING_PASS_COUNT = 5
BATCH_STARTS = range(TIMING_LEARNING_COUNT, 490, BATCH_SIZE)


def build_estimator(kind):
    """Return an estimator of `kind` with its default options."""
    return IMAGE_ESTIMATORS.resolve_section({"kind": kind}).build_component()


def convert_to_uint8(images, learning_count):
    """Return `images` in 8 bits; 255 is the 99.5th percentile of the first `learning_count`."""
    white_level = np.percentile(images[:learning_count], 99.5)
    return np.clip(np.rint(images * (255 / white_level)), 0, 255).astype(np.uint8)


def add_signal_loss(cine, track_px, learning_count):
    """Return `cine` with a signal loss that follows `track_px` after `learning_count` frames.

    Gaps in the (frame, 2) `track_px` are interpolated.
    """
    is_valid = np.isfinite(track_px[:, 0])
    centres_px = np.column_stack(
        [np.interp(cine.times_s, cine.times_s[is_valid], axis[is_valid]) for axis in track_px.T]
    )
    images = cine.frames[:].astype(np.float32)
    for index in range(learning_count, len(images)):
        images[index] = apply_signal_loss(images[index], centres_px[index], cine.pixel_mm)
    return replace(cine, frames=images)


def measure_error_mm(method, cine, tracks_px, reference_index, learning_count):
    """Return the mean error of `method` on `cine` after its first `learning_count` frames.

    The (frame, vessel, 2) reference `tracks_px` were marked on frame `reference_index`.
    """
    scored = slice(learning_count, None, FRAME_STRIDES.get(method, 1))
    points_px = tracks_px[reference_index]
    if method in PEERS:
        images = convert_to_uint8(cine.frames[:], learning_count)
        flows = (PEERS[method](images[reference_index], image) for image in images[scored])
        estimated_px = [
            points_px + sample_flow(flow.transpose(2, 0, 1)[::-1].copy(), points_px)
            for flow in flows
        ]
    elif method == "no tracking":
        estimated_px = points_px
    else:
        estimator, frames = build_estimator(method), read_cine_frames(cine)
        estimator.learn(frames[:learning_count], Prescription(frames[reference_index], points_px))
        estimates = iter_estimates(estimator, frames)
        estimated_px = [estimate.points_px for estimate, _ in estimates][scored]
    return np.nanmean(np.linalg.norm((estimated_px - tracks_px[scored]) * cine.pixel_mm, axis=-1))


def compare_accuracy(cine_directory):
    """Print each method's error on the cines in `cine_directory`, without and with signal loss."""
    unheated_cases, first_vessel_cases, other_vessel_cases = [], [], []
    for name, reference_index in REFERENCE_FRAMES.items():
        cine = read_cine(cine_directory / name, CineOptions())
        tracks_px = read_track(cine_directory / f"{Path(name).stem}-vessels.csv", cine).points_px
        learning_count = count_learning_frames(cine, 10)
        unheated_cases.append((cine, tracks_px, reference_index, learning_count))
        for vessel in range(tracks_px.shape[1]):
            heated_cine = add_signal_loss(cine, tracks_px[:, vessel], learning_count)
            case = heated_cine, tracks_px[:, [vessel]], reference_index, learning_count
            (other_vessel_cases if vessel else first_vessel_cases).append(case)
    print_header(
        "Method",
        "Error over all cines, mm",
        "In liver-a, b, c, d",
        "Vessel 0 heated",
        "Each other vessel heated",
    )
    for method in [*IMAGE_ESTIMATORS.classes, *PEERS, "no tracking"]:
        unheated_mm, *heated_mm = (
            [measure_error_mm(method, *case) for case in cases]
            for cases in (unheated_cases, first_vessel_cases, other_vessel_cases)
        )
        print_row(
            method,
            f"{np.mean(unheated_mm):.2f}",
            ", ".join(f"{error_mm:.2f}" for error_mm in unheated_mm),
            *(f"{np.mean(errors_mm):.2f}" for errors_mm in heated_mm),
        )


def time_call_s(function, *arguments):
    """Return the duration of `function(*arguments)`."""
    start_s = perf_counter()
    function(*arguments)
    return perf_counter() - start_s


def resize_frames(cine, shape):
    """Return the frames of `cine` in 8 bits, resized to `shape`."""
    images = convert_to_uint8(cine.frames[:], TIMING_LEARNING_COUNT)
    images = np.array([cv2.resize(image, shape[::-1]) for image in images])
    # The pixel size is kept, so that hil does not downsample the larger images first.
    return list(read_cine_frames(replace(cine, frames=images)))


def time_methods(cine, shape):
    """Return the timing table's values by row label, for `cine` resized to `shape`.

    All methods get the same 8-bit frames, in interleaved batches, so that a change in host load
    affects them equally.
    """
    frames = resize_frames(cine, shape)
    estimator = build_estimator("direct-pca")
    prescription = Prescription(frames[0], np.array([shape]) / 2)
    learning_s = time_call_s(estimator.learn, frames[:TIMING_LEARNING_COUNT], prescription)
    methods = {
        "hil, position only": lambda frame: estimator.update(frame).position_mm,
        "hil, with the displacement field": lambda frame: estimator.update(frame).field(),
    } | {
        label: lambda frame, compute_flow=compute_flow: compute_flow(frames[0].image, frame.image)
        for label, compute_flow in PEERS.items()
    }
    times_s = {label: [] for label in methods}  # by label, batch and frame
    for start in BATCH_STARTS:
        for label, method in methods.items():
            batch = frames[start : start + (1 if label in FRAME_STRIDES else BATCH_SIZE)]
            times_s[label].append([time_call_s(method, frame) for frame in batch])
    baseline_s = np.median(times_s["DIS ultrafast"], axis=1)
    return {
        **{label: np.median(np.median(times_s[label], axis=1) / baseline_s) for label in methods},
        "Absolute: DIS ultrafast per frame, ms": 1000 * np.median(baseline_s),
        "Absolute: hil's learning, s": learning_s,
    }


def compare_speed_by_person(cine_directory):
    """Print the time per frame relative to DIS ultrafast, on each cine in `cine_directory`.

    The cines are resized to the first of `TIMING_SHAPES`, and the target is their first vessel. The
    mean covers every frame after learning. Relearning takes place between frames, and is not timed.
    """
    print_header("Time per frame ÷ DIS ultrafast's, at 128 × 84", "Median", "Mean")
    for name, reference_index in REFERENCE_FRAMES.items():
        cine = read_cine(cine_directory / name, CineOptions())
        tracks_px = read_track(cine_directory / f"{Path(name).stem}-vessels.csv", cine).points_px
        zoom = np.divide(TIMING_SHAPES[0], cine.frames[0].shape)
        frames = resize_frames(cine, TIMING_SHAPES[0])
        points_px = (tracks_px[reference_index, :1] + 0.5) * zoom - 0.5
        prescription = Prescription(frames[reference_index], points_px)
        # Every pass does the same work, so each frame's minimum excludes other processes' time.
        passes_s = [time_frames_s(frames, prescription) for _ in range(TIMING_PASS_COUNT)]
        hil_s, peer_s = np.min(passes_s, axis=0)
        ratios = np.median(hil_s) / np.median(peer_s), hil_s.mean() / peer_s.mean()
        print_row(Path(name).stem, *(f"{ratio:.2f}" for ratio in ratios))


def time_frames_s(frames, prescription):
    """Return the times of hil and of DIS ultrafast for each of `frames` after learning."""
    estimator, hil_s, peer_s = build_estimator("direct-pca"), [], []
    estimator.learn(frames[:TIMING_LEARNING_COUNT], prescription)
    compute_flow, reference = PEERS["DIS ultrafast"], prescription.frame.image
    for batch in batched(frames[TIMING_LEARNING_COUNT:], BATCH_SIZE, strict=False):
        hil_s += [time_ms / 1000 for _, time_ms in iter_estimates(estimator, batch)]
        peer_s += [time_call_s(compute_flow, reference, frame.image) for frame in batch]
    return hil_s, peer_s


def compare_speed(cine_directory):
    """Print each method's time per frame on liver-a in `cine_directory`, at `TIMING_SHAPES`."""
    cine = read_cine(cine_directory / "liver-a", CineOptions())
    titles = (f"{row_count} × {column_count}" for row_count, column_count in TIMING_SHAPES)
    print_header("Time per frame, relative to DIS ultrafast", *titles)
    columns = [time_methods(cine, shape) for shape in TIMING_SHAPES]
    for label in columns[0]:
        print_row(label, *(f"{column[label]:.3g}" for column in columns))


@limit_blas_threads()
def main(cine_directory, is_speed_only):
    """Print the tables for the cines in `cine_directory`; only the first if `is_speed_only`."""
    cv2.setNumThreads(1)
    compile_kernels(build_estimator("direct-pca"))
    compare_speed_by_person(cine_directory)
    if not is_speed_only:
        compare_speed(cine_directory)
        compare_accuracy(cine_directory)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] == ["speed"])
