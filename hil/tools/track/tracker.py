"""`hil.track`: learn on the start of a cine, track the rest, and write the results."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from itertools import chain, islice
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from hil.metrics.statistics import compute_percentiles
from hil.recording.output_directory import ResultWriter, validate_output_directory
from hil.recording.redaction import strip_directories
from hil.tools.track.fields import FieldWriter
from hil.tools.track.frames import (
    count_learning_frames,
    iter_cine_frames,
    iter_frame_results,
    read_planes,
)
from hil.tools.track.labels import rasterize_contours, write_scores
from hil.tools.track.result import Tracks, write_tables
from hil.tools.track.target import can_write_masks, read_target
from hil.tools.track.temperature import TemperatureLog, build_thermometer
from hil_controllers.estimation.interface import Estimate, Prescription
from hil_controllers.estimation.motion_modes import MIN_LEARNING_FRAMES, is_learnable
from hil_controllers.interlock import Interlock
from hil_controllers.warm_up import compile_kernels
from hil_drivers.core.errors import InputError
from hil_drivers.core.jit import limit_blas_threads
from hil_drivers.core.options import validate_options
from hil_drivers.devices.scanner import Frame
from hil_drivers.io.cine.mask_files import MaskSource
from hil_drivers.io.cine.mask_writer import write_masks
from hil_drivers.io.cine.reader import Cine, CineSource
from hil_scenarios.builder import build_image_estimator
from hil_scenarios.config.components import IMAGE_ESTIMATORS
from hil_scenarios.sources.recording import compute_joint_hash


class _EstimateLog:
    """Collects the estimates of `frame_count` frames for the target of `prescription`."""

    def __init__(self, frame_count: int, prescription: Prescription) -> None:
        self._prescription, contour_px = prescription, prescription.contour_px
        self.confidence, self.compute_ms = np.empty((2, frame_count))
        self.slices, self.positions_mm = np.empty(frame_count, int), np.empty((frame_count, 3))
        self.points_px = np.empty((frame_count, *prescription.points_px.shape))
        self.point_confidences = np.empty(self.points_px.shape[:2])
        self.contours_px = (
            None if contour_px is None else np.full((frame_count, *contour_px.shape), np.nan)
        )

    def add_estimate(self, frame: Frame, estimate: Estimate, compute_ms: float) -> None:
        """Store `estimate` of `frame`, which took `compute_ms`. NaN points get no confidence."""
        index, confidences = frame.index, estimate.point_confidences
        self.slices[index], self.compute_ms[index] = frame.slice, compute_ms
        self.points_px[index], self.positions_mm[index] = estimate.points_px, estimate.position_mm
        is_finite = np.isfinite(self.points_px[index]).all(axis=1)
        self.confidence[index] = estimate.confidence if is_finite.all() else 0
        self.point_confidences[index] = np.where(
            is_finite, estimate.confidence if confidences is None else confidences, 0
        )
        if self.contours_px is not None and frame.slice == self._prescription.frame.slice:
            self.contours_px[index] = estimate.contour_px(self._prescription)


@limit_blas_threads()
def track(
    cine: CineSource,
    points: Sequence[Sequence[float]] = (),
    *,
    mask: MaskSource | None = None,
    labels: MaskSource | None = None,
    reference_frame: int = 0,
    target_slice: int | None = None,
    learning_s: float = 10,
    estimator: str = "direct-pca",
    fields: bool = False,
    temperature: bool = False,
    thermometry: Mapping[str, object] | None = None,
    animation: bool = True,
    out: str | Path | None = None,
    progress: Callable[[float], None] | None = None,
    **cine_options: Any,
) -> Tracks:
    """Track (row, col) `points` and a `mask`, both given on `reference_frame`, through `cine`.

    `cine` is a path, an array of (frame, row, col), or a mapping with the arrays of an .npz. `mask`
    and `labels` are paths or arrays. The tracked masks are scored against `labels`, one for each
    frame. If the cine has crossing planes, all of these refer to the plane `target_slice`, and the
    planes are fused into a 3D position.

    The `estimator` is trained on the first `learning_s` seconds. The result for each later frame
    depends only on that frame and earlier ones. With `temperature`, each point's temperature rise
    is measured from the phase; `thermometry` holds the thermometer's `kind` and options.

    The results are written to the directory `out`: with `fields` also the dense motion fields, and
    with `animation` overlay.gif. `progress` is called with the completed fraction.
    `cine_options` gives metadata that the file lacks: `frame_rate_hz`, `pixel_mm`, `slice`,
    `series`, `time_axis`, `transform`, `field_t` and `echo_time_ms`.
    """
    validate_output_directory(out)
    estimator_spec = validate_options(IMAGE_ESTIMATORS.resolve_section, {"kind": estimator})
    if thermometry and not temperature:
        raise InputError("`thermometry` has no effect without `temperature`.")
    if labels is not None and mask is None:
        raise InputError("`labels` needs a `mask` to track.")
    cines = read_planes(cine, cine_options | ({"phase": True} if temperature else {}))
    if cines[1:] and (fields or temperature):
        raise InputError("`fields` and `temperature` need a single plane; set `slice` to one.")
    target = read_target(cines, points, mask, labels, target_slice)
    target_cine = cines[target.slice_index]
    count_learning_frames(target_cine, learning_s, reference_frame)
    learning_count = _count_learning_frames_of_planes(cines, learning_s)
    remaining_frames = iter_cine_frames(cines)
    learning_frames = list(islice(remaining_frames, learning_count))
    prescription = target.create_prescription(learning_frames, reference_frame)
    thermometer, thermometry_summary = (
        build_thermometer(target_cine, learning_count, thermometry) if temperature else (None, {})
    )

    drawn_frames = [prescription.frame, *(frame for frame, _ in prescription.other_slices)]
    training_frames = [f for f in learning_frames if f in drawn_frames or is_learnable(f)]
    compile_kernels(estimator_spec.build_component())
    tracker = build_image_estimator(estimator_spec, [frame.geometry for frame in learning_frames])
    start_s = perf_counter()
    tracker.learn(training_frames, prescription)
    learning_ms = 1000 * (perf_counter() - start_s)
    learning_results, temperature_log = list(iter_frame_results(tracker, learning_frames)), None
    if thermometer:
        estimates = [learning_results[frame.index][1] for frame in training_frames]
        temperature_log = TemperatureLog(thermometer, training_frames, estimates, prescription)

    writer = ResultWriter(
        out,
        "track",
        estimator=strip_directories(estimator_spec.kind),
        reference_frame=reference_frame,
        **({"target_slice": target.slice_index} if cines[1:] else {}),
        inputs={"cine": compute_joint_hash(cines), **target.hashes},
        **thermometry_summary,
    )
    directory, times_s = writer.directory, np.sort(np.concatenate([c.times_s for c in cines]))
    log = _EstimateLog(len(times_s), prescription)
    results = chain(learning_results, iter_frame_results(tracker, remaining_frames))
    with (directory / "fields.h5").open("wb") if fields else nullcontext() as file:
        field_writer = file and FieldWriter(file, target_cine, temperature)
        for frame, estimate, compute_ms in results:
            log.add_estimate(frame, estimate, compute_ms)
            maps = {"rise_c": temperature_log.add_frame(frame, estimate)} if temperature_log else {}
            if field_writer:
                field_writer.write_frame(frame.index, maps | {"flow_px": estimate.field()})
            if progress:
                progress((frame.index + 1) / len(times_s))

    point_order = np.roll(np.arange(len(prescription.points_px)), 0 if mask is None else -1)
    is_hindsight, min_confidence = times_s < learning_s, Interlock.Options().min_confidence
    is_confident, rises_c, masks = log.confidence >= min_confidence, None, None
    metrics = compute_percentiles("compute_ms", log.compute_ms, 50, 99) | {
        "compute_learning_ms": learning_ms,
        "frames": len(times_s),
        "frames_learned": learning_count,
        "frames_rejected": int((~is_confident).sum()),
        "frames_tracked": int(is_confident[~is_hindsight].sum()),
    }
    if temperature_log:
        rises_c = np.array(temperature_log.rises_c)[:, point_order]
        temperature_log.write_files(directory, times_s, rises_c)
        metrics["frames_temperature_doubted"] = sum(map(bool, temperature_log.rejection_reasons))
    if log.contours_px is not None and can_write_masks(target_cine):
        is_target = log.slices == target.slice_index
        masks = rasterize_contours(log.contours_px[is_target], target_cine.frames.shape[1:])
        write_masks(directory, masks, target_cine)
        if target.labels is not None:
            scored = masks, target.labels, is_hindsight[is_target]
            metrics |= write_scores(directory / "scores.csv", target_cine, *scored)
    tracks = Tracks(
        directory,
        times_s,
        log.points_px[:, point_order],
        log.contours_px,
        log.confidence,
        metrics,
        rises_c,
        log.point_confidences[:, point_order],
        is_hindsight,
        log.slices,
        log.positions_mm if target_cine.geometry else None,
        masks,
    )
    write_tables(tracks, log.compute_ms)
    writer.write_summary(modes=getattr(tracker, "mode_labels", []), metrics=metrics)
    if animation:
        from hil.reports.figures.track_overlay import OverlayMarks, write_overlay

        is_point_confident = tracks.point_confidences >= min_confidence
        marks = OverlayMarks(tracks.points_px, is_point_confident, log.contours_px, is_confident)
        write_overlay(directory / "overlay.gif", cines, log.slices, marks)
    return tracks


def _count_learning_frames_of_planes(cines: Sequence[Cine], learning_s: float) -> int:
    """Count the frames of `cines` in the first `learning_s`, of which each plane needs enough."""
    counts = [int(np.searchsorted(cine.times_s, learning_s)) for cine in cines]
    if cines[1:] and min(counts) < MIN_LEARNING_FRAMES:
        raise InputError(
            f"Slice {np.argmin(counts)} has {min(counts)} frames in the first {learning_s:g} s, "
            f"and learning needs {MIN_LEARNING_FRAMES}. Increase `learning_s`."
        )
    return sum(counts)
