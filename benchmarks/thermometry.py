"""Measure each thermometer's error on the default phantom, after 10 s of learning.

    python benchmarks/thermometry.py [DURATION_S [SEED]...]

A pixel's error is the RMS over time of its reading in unheated tissue, so it includes bias and
drift. Its noise floor is the error from scanner noise alone, after the same interpolation. The
tissue near the target is excluded from the background fit, so it is also reported separately.
"""

import sys
from collections import defaultdict
from dataclasses import dataclass
from itertools import islice
from time import process_time

import numpy as np
from common import print_header, print_row

from hil.studies.reproduction.direct_pca.subjects import build_heated_scanner, build_liver_mask
from hil.tools.track import iter_estimates
from hil_controllers.estimation.images import (
    build_pixel_grid,
    compute_nearest_distances_mm,
    warp_image,
)
from hil_controllers.estimation.interface import Prescription
from hil_drivers.core.jit import limit_blas_threads
from hil_scenarios.config.components import IMAGE_ESTIMATORS, THERMOMETERS
from hil_scenarios.config.loader import load_scenario
from hil_scenarios.sources.base import build_source
from hil_simulators.mr.heated_slice import ZeroTemperatureField
from hil_simulators.patient.deformation import TARGET_MM

FRAME_RATE_HZ = 10
LEARNING_FRAME_COUNT = 100
NEAR_TARGET_MM = 24
HOT_SPOT_DURATION_S, RAMP_FRAME_COUNT = 30, 100
HOT_SPOT_PEAKS_C = {  # by FWHM in mm along each axis
    (1.6, 7, 1.6): (0, 35),
    (4, 9, 4): (25, 35),
    (9, 14, 9): (25, 35, 50),
}


@dataclass
class GaussianHotSpot:
    """A Gaussian temperature rise of `peak_c`, centred on the target."""

    fwhm_mm: tuple[float, float, float]
    peak_c: float = 0

    def compute_rise_c(self, rest_mm):
        """Return the rise at the (point, 3) positions `rest_mm` of the tissue at rest."""
        return self.peak_c * np.exp2((rest_mm - TARGET_MM) ** 2 @ (-4 / np.square(self.fwhm_mm)))


class ThermometrySession:
    """The phantom of `seed` with `temperature_field`, on which `thermometers` have learned.

    Iterating over it acquires and tracks the frames of the next `duration_s`.
    """

    def __init__(self, seed, duration_s, temperature_field, thermometers):
        self.scenario = load_scenario("liver-hifu", {"seed": seed, "duration_s": duration_s})
        self.source = build_source(self.scenario)
        self.scanner = build_heated_scanner(self.scenario, self.source, temperature_field)
        frame_count = LEARNING_FRAME_COUNT + FRAME_RATE_HZ * duration_s
        acquisitions = islice(self.scanner.iter_acquisitions(), frame_count)
        self._frames = map(self.scanner.read_frame, acquisitions)
        learning_frames = list(islice(self._frames, LEARNING_FRAME_COUNT))
        delineation = self.source.delineation
        self.prescription = Prescription(
            learning_frames[delineation.frame_index],
            delineation.point_px[None],
            delineation.contours_px[delineation.frame_index],
        )
        self.estimator = IMAGE_ESTIMATORS.resolve_section({"kind": "direct-pca"}).build_component()
        self.estimator.learn(learning_frames, self.prescription)
        estimates = [self.estimator.update(frame) for frame in learning_frames]
        for thermometer in thermometers:
            thermometer.learn(learning_frames, estimates, self.prescription)

    def __iter__(self):
        """Yield each frame, its estimate and the estimator's processor time in s."""
        for frame in self._frames:
            start_s = process_time()
            [(estimate, _)] = iter_estimates(self.estimator, [frame])
            yield frame, estimate, process_time() - start_s


def build_thermometer(kind):
    """Return a thermometer of `kind`, for 1.5 T and an echo time of 26 ms."""
    return THERMOMETERS.resolve_section({"kind": kind}).build_component(1.5, 26)


def compute_rms(values):
    """Return the root mean square of `values`."""
    return np.sqrt(np.mean(np.square(values)))


def measure_unheated_error(seed, duration_s):
    """Print a row for each thermometer on the unheated phantom of `seed`, over `duration_s`.

    Return, by kind, the 75th percentiles over the liver of the error in °C and of error ÷ floor.
    """
    thermometers = {kind: build_thermometer(kind) for kind in THERMOMETERS.classes}
    session = ThermometrySession(seed, duration_s, ZeroTemperatureField(), thermometers.values())
    prescription, rng = session.prescription, np.random.default_rng(seed)
    shape, snr = prescription.frame.image.shape, session.scenario.scanner.options.snr
    samples, squared_error_sums = defaultdict(list), defaultdict(int)
    magnitude_sum, squared_noise_sum = 0, 0
    for frame, estimate, estimator_s in session:
        field = estimate.field()
        parts = (warp_image(part.copy(), field) for part in (frame.image.real, frame.image.imag))
        magnitude_sum += np.hypot(*parts)
        squared_noise_sum += warp_image(rng.standard_normal(shape, np.float32) / snr, field) ** 2
        for kind, thermometer in thermometers.items():
            start_s = process_time()
            reading = thermometer.update(frame, estimate)
            compute_ms = 1000 * (process_time() - start_s + estimator_s)
            squared_error_sums[kind] += reading.build_map_c() ** 2
            samples[kind].append((reading.rise_c, reading.noise_c, reading.is_valid, compute_ms))

    frame_count, percentiles = FRAME_RATE_HZ * duration_s, {}
    noise_rms, magnitude = np.sqrt(squared_noise_sum / frame_count), magnitude_sum / frame_count
    liver_mask = build_liver_mask(session.scenario.anatomy, session.source, prescription.frame)
    distances_mm = compute_nearest_distances_mm(
        build_pixel_grid(shape), prescription.points_px, np.array([2, 2])
    ).reshape(shape)
    for kind, thermometer in thermometers.items():
        error_c = np.nan_to_num(np.sqrt(squared_error_sums[kind] / frame_count), nan=1e3)
        floor_ratio = error_c / (thermometer.c_per_rad * noise_rms / magnitude)
        percentiles[kind] = [
            np.percentile(image[liver_mask], 75) for image in (error_c, floor_ratio)
        ]
        near_target_ratio = np.percentile(floor_ratio[distances_mm < NEAR_TARGET_MM], 75)
        rise_c, noise_c, is_valid, compute_ms = np.array(samples[kind]).T
        values = *percentiles[kind], near_target_ratio, compute_rms(rise_c), noise_c.mean()
        cells = *(f"{value:.2f}" for value in values), f"{100 * is_valid.mean():.1f}"
        print_row(seed, f"`{kind}`", *cells, f"{compute_ms.mean():.2f}")
    return percentiles


def measure_hot_spot_error(seed, fwhm_mm, peak_c):
    """Print the default thermometer's error once a spot of `fwhm_mm` has ramped up to `peak_c`."""
    spot, thermometer, samples = GaussianHotSpot(fwhm_mm), build_thermometer("hybrid"), []
    session = ThermometrySession(seed, HOT_SPOT_DURATION_S, spot, [thermometer])
    for frame_number, (frame, estimate, _) in enumerate(session, 1):
        target_mm = session.source.patient.compute_target_mm(frame.acquired_ns)
        true_c = session.scanner.model.compute_voxel_rise_c(target_mm, frame.acquired_ns)
        reading = thermometer.update(frame, estimate)
        error_mm = np.linalg.norm(estimate.position_mm - target_mm)
        samples.append(
            (true_c, reading.rise_c - true_c, reading.is_valid, error_mm, estimate.confidence)
        )
        spot.peak_c = peak_c * min(frame_number / RAMP_FRAME_COUNT, 1)
    true_c, error_c, is_valid, error_mm, confidence = np.array(samples[RAMP_FRAME_COUNT:]).T
    print_row(
        f"{peak_c} °C, FWHM {fwhm_mm[0]} × {fwhm_mm[1]} mm",
        f"{true_c.mean():.1f}",
        f"{error_c.mean():+.2f} ± {error_c.std():.2f}",
        f"{100 * is_valid.mean():.1f}",
        f"{compute_rms(error_mm):.2f}",
        f"{confidence.min():.2f}",
    )


@limit_blas_threads()
def main(duration_s=180, *seeds):
    """Measure `duration_s` of unheated tissue on each of `seeds`, and hot spots on the first."""
    seeds = seeds or range(3)
    print_header(
        "Seed",
        "`thermometry.kind`",
        "Error, °C",
        "Error ÷ noise floor",
        "The same, near the target",
        "Control voxel error, °C RMS",
        "Its stated noise, °C",
        "Valid readings, %",
        "Time per frame with the estimator, ms",
    )
    seed_percentiles = [measure_unheated_error(seed, duration_s) for seed in seeds]
    print_header("`thermometry.kind`", "Error, °C", "Error ÷ noise floor")
    for kind in THERMOMETERS.classes:
        columns = zip(*(percentiles[kind] for percentiles in seed_percentiles), strict=True)
        print_row(f"`{kind}`", *(f"{min(values):.2f}–{max(values):.2f}" for values in columns))
    print_header(
        f"Hot spot, seed {seeds[0]}",
        "True rise in the control voxel, °C",
        "Error, °C: mean ± SD",
        "Valid readings, %",
        "Tracking error, mm RMS",
        "Minimum confidence",
    )
    for fwhm_mm, peaks_c in HOT_SPOT_PEAKS_C.items():
        for peak_c in peaks_c:
            measure_hot_spot_error(seeds[0], fwhm_mm, peak_c)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
