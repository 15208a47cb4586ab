"""Add artefacts to the real cines, and score `direct-pca` on them. Shared by three benchmarks."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from common import REFERENCE_FRAMES

from hil.tools.track import count_learning_frames, iter_estimates, read_cine_frames
from hil_controllers.estimation.direct_pca import DirectPcaEstimator
from hil_controllers.estimation.interface import Prescription
from hil_drivers.io.cine.reader import CineOptions, read_cine
from hil_drivers.io.tables.track import read_track

LEARNING_S, MIN_CONFIDENCE = 10, 0.5
LESION_MARGIN_PX = 30  # a lesion changes only the pixels within this distance along each axis


@dataclass(frozen=True)
class TrackingCase:
    """The frames of one person, and the (frame, vessel, 2) reference tracks with NaN in gaps."""

    frames: list
    tracks_px: np.ndarray
    reference_index: int
    learning_count: int

    @property
    def pixel_mm(self):
        """The (row, col) pixel size."""
        return np.array(self.frames[0].geometry.pixel_mm)

    def split_vessels(self):
        """Return one case for each vessel."""
        return [replace(self, tracks_px=track[:, None]) for track in self.tracks_px.swapaxes(0, 1)]

    def map_images(self, function, start_index=0):
        """Return the case with each image from `start_index` on set to `function(image, index)`."""
        changed = [replace(f, image=function(f.image, f.index)) for f in self.frames[start_index:]]
        return replace(self, frames=self.frames[:start_index] + changed)

    def track_vessels(self, **options):
        """Return the (frame, vessel, 2) positions and their confidences, for `options`."""
        estimator = DirectPcaEstimator(DirectPcaEstimator.Options(**options))
        index = self.reference_index
        prescription = Prescription(self.frames[index], self.tracks_px[index])
        estimator.learn(self.frames[: self.learning_count], prescription)
        estimates = [estimate for estimate, _ in iter_estimates(estimator, self.frames)]
        confidences = [estimate.point_confidences for estimate in estimates]
        return np.array([estimate.points_px for estimate in estimates]), np.array(confidences)

    def measure_errors(self, **options):
        """Return the errors in mm after learning, without gaps, and whether each was trusted."""
        points_px, confidences = self.track_vessels(**options)
        errors_mm = np.linalg.norm((points_px - self.tracks_px) * self.pixel_mm, axis=2)
        is_scored = np.isfinite(errors_mm)
        is_scored[: self.learning_count] = False
        return errors_mm[is_scored], confidences[is_scored] >= MIN_CONFIDENCE


def read_cases(cine_directory):
    """Return the `TrackingCase` of each cine in `cine_directory`, by name."""
    cases = {}
    for file_name, reference_index in REFERENCE_FRAMES.items():
        cine, name = read_cine(Path(cine_directory, file_name), CineOptions()), Path(file_name).stem
        tracks_px = read_track(Path(cine_directory, f"{name}-vessels.csv"), cine).points_px
        frames = [replace(f, image=f.image.astype(np.float32)) for f in read_cine_frames(cine)]
        learning_count = count_learning_frames(cine, LEARNING_S)
        cases[name] = TrackingCase(frames, tracks_px, reference_index, learning_count)
    return cases


def _map_lesion(case, start_index, function, is_stationary=False):
    """Return `case` with the pixels around its vessel set to `function(pixels, mm², index)`.

    The second argument is each pixel's squared distance from the vessel, or from the vessel's
    median position if `is_stationary`.
    """
    track_px, indices = case.tracks_px[:, 0], np.arange(len(case.frames))
    is_valid = np.isfinite(track_px[:, 0])
    centres_px = np.array(
        [np.interp(indices, indices[is_valid], a[is_valid]) for a in track_px.T]
    ).T
    if is_stationary:
        centres_px[:] = np.median(centres_px, axis=0)

    def change_image(image, index):
        box = tuple(
            slice(max(centre - LESION_MARGIN_PX, 0), centre + LESION_MARGIN_PX)
            for centre in centres_px[index].astype(int)
        )
        rows_mm, cols_mm = (
            (np.arange(size)[span] - centre) * step_mm
            for size, span, centre, step_mm in zip(
                image.shape, box, centres_px[index], case.pixel_mm, strict=True
            )
        )
        image = image.copy()
        image[box] = function(image[box], np.add.outer(rows_mm**2, cols_mm**2), index)
        return image

    return case.map_images(change_image, start_index)


def heat_vessel(case, fwhm_mm, delay_count=0, ramp_count=1):
    """Return `case` with a Gaussian signal loss of `fwhm_mm` that moves with its vessel.

    It starts `delay_count` frames after learning, and is total at its centre `ramp_count` later.
    """
    start_index = case.learning_count + delay_count

    def attenuate_pixels(pixels, distances_mm2, index):
        depth = min((index - start_index + 1) / ramp_count, 1)
        return pixels * (1 - depth * 0.5 ** (4 * distances_mm2 / fwhm_mm**2))

    return _map_lesion(case, start_index, attenuate_pixels)


def erase_vessel(case, start_index, radius_mm, is_black, is_stationary):
    """Return `case` with a uniform disc of `radius_mm` over its vessel, from `start_index` on.

    The disc is black if `is_black`, and otherwise has the median signal of the area. It moves with
    the vessel unless `is_stationary`.
    """

    def fill_disc(pixels, distances_mm2, _):
        signal = 0 if is_black else np.median(pixels[distances_mm2 < (radius_mm + 6) ** 2])
        return np.where(distances_mm2 < radius_mm**2, signal, pixels)

    return _map_lesion(case, start_index, fill_disc, is_stationary)


def add_band(case, start_index, width_mm, offset_mm, angle_deg, depth, is_gaussian, length_mm):
    """Return `case` with a stationary band that removes `depth` of the signal from `start_index`.

    It is `width_mm` by `length_mm`, `offset_mm` from the vessel on the reference frame, and at
    `angle_deg` to the rows. Its profile is Gaussian if `is_gaussian`, and otherwise rectangular.
    """
    grid_px = np.moveaxis(np.indices(case.frames[0].image.shape), 0, -1)
    grid_mm = (grid_px - case.tracks_px[case.reference_index, 0]) * case.pixel_mm
    cos, sin = np.cos(np.radians(angle_deg)), np.sin(np.radians(angle_deg))
    across_mm, along_mm = np.abs(grid_mm @ [cos, sin] - offset_mm), np.abs(grid_mm @ [-sin, cos])
    rectangle = np.clip((width_mm / 2 - across_mm) / case.pixel_mm.mean() + 0.5, 0, 1)
    profile = 0.5 ** ((2 * across_mm / width_mm) ** 2) if is_gaussian else rectangle
    gain = (1 - depth * profile * (along_mm < length_mm / 2)).astype(np.float32)
    return case.map_images(lambda image, _: image * gain, start_index)
