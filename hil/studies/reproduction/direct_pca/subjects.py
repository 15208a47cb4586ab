"""The subjects of the direct-PCA reproduction: phantoms, or a user's cine."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
from scipy.ndimage import (
    binary_fill_holes,
    gaussian_filter,
    gaussian_gradient_magnitude,
    map_coordinates,
)

from hil.studies.reproduction.common import build_subject_overrides
from hil.tools.track import count_learning_frames, read_cine_frames
from hil_controllers.estimation.images import (
    build_pixel_grid,
    compute_magnitude,
    map_points_to_reference,
)
from hil_controllers.estimation.interface import Prescription
from hil_controllers.estimation.paper_methods import FlowOptions, TrainingSet
from hil_drivers.core.arrays import BoolArray, FloatArray
from hil_drivers.core.errors import InputError
from hil_drivers.devices.scanner import Frame, MockScanner
from hil_drivers.io.cine.reader import Cine
from hil_scenarios.config.loader import load_scenario
from hil_scenarios.config.schema import Scenario
from hil_scenarios.sources.base import build_source
from hil_scenarios.sources.phantom import PhantomSource
from hil_simulators.mr.heated_slice import ZeroTemperatureField
from hil_simulators.mr.scanner import PhantomScanner
from hil_simulators.patient.anatomy import LIVER_SIGNAL, Anatomy, TissueSignals
from hil_simulators.patient.deformation import VOLUME_ORIGIN_MM, map_to_pose, map_to_rest
from hil_simulators.thermal.tissue import TemperatureField

LEARNING_S, BLOCK_S = 10, 10
ALPHA, ROI_MM = FlowOptions().alpha, FlowOptions().roi_mm  # all estimators share one training set


@dataclass(frozen=True, eq=False)
class ThermometryData:
    """The complex frames of a subject, with the constants and the region for thermometry."""

    frames: list[Frame]
    field_t: float
    echo_time_ms: float
    liver_mask: BoolArray


@dataclass(frozen=True, eq=False)
class DirectPcaSubject:
    """The frames of one phantom or cine, and what the experiments need to score methods on them."""

    frames: list[Frame]
    training_set: (
        TrainingSet  # its prescription is the heated point on the mid-breath reference frame
    )
    organ_mask: BoolArray  # the pixels over which errors are averaged
    compute_true_flow: (
        Callable[[Frame], FloatArray] | None
    )  # (2, pixel) in `organ_mask`; phantoms only
    thermometry: ThermometryData | None

    @property
    def learning_frame_count(self) -> int:
        """The number of leading `frames` that are in the training set."""
        return len(self.training_set.frames)


def count_blocks(frame_times_s: FloatArray) -> int:
    """Return into how many blocks a single subject's `frame_times_s` are split for paired tests."""
    return max(round(np.ptp(frame_times_s) / BLOCK_S), 2)


def build_phantom_subject(index: int, seed: int, duration_s: float) -> DirectPcaSubject:
    """Render phantom `index` of the cohort with `seed`, for `duration_s` after learning."""
    no_drift = {"scanner.field_drift_ppm_per_min": 0}  # the paper corrects only for motion
    scenario = load_scenario(
        "liver-hifu", build_subject_overrides(index, seed, duration_s) | no_drift
    )
    source: PhantomSource = build_source(scenario)
    geometry, scanner = (
        source.geometry,
        build_heated_scanner(scenario, source, ZeroTemperatureField()),
    )
    schedule = islice(scanner.iter_acquisitions(), int(10 * (LEARNING_S + duration_s)))
    complex_frames = list(map(scanner.read_frame, schedule))
    frames = [replace(frame, image=compute_magnitude(frame.image)) for frame in complex_frames]
    training_set = _build_training_set(frames[: 10 * LEARNING_S], source.delineation.point_px)
    reference = training_set.prescription.frame
    organ_mask = _segment_moving_tissue(training_set) & training_set.roi
    organs_px = build_pixel_grid(organ_mask.shape)[organ_mask.ravel()].astype(float)
    rest_mm = map_to_rest(
        geometry.to_patient(organs_px), source.patient.compute_pose(reference.acquired_ns)
    )

    def compute_true_flow(frame: Frame) -> FloatArray:
        return (
            geometry.to_pixel(map_to_pose(rest_mm, source.patient.compute_pose(frame.acquired_ns)))
            - organs_px
        ).T

    options, liver = scenario.scanner.options, build_liver_mask(scenario.anatomy, source, reference)
    thermometry = ThermometryData(complex_frames, options.field_t, options.echo_time_ms, liver)
    return DirectPcaSubject(frames, training_set, organ_mask, compute_true_flow, thermometry)


def build_heated_scanner(
    scenario: Scenario, source: PhantomSource, heat: TemperatureField
) -> MockScanner:
    """Build a copy of the scanner of `source` whose images have the phase that `heat` causes."""
    options = scenario.scanner.options
    voxels = scenario.anatomy.render_voxels(options.TISSUES)
    model = PhantomScanner(options, voxels, source.patient.motion, scenario.seed, heat)
    return MockScanner(model, source.scanner.period_ns, source.scanner.acquisition_ns)


def build_liver_mask(anatomy: Anatomy, source: PhantomSource, frame: Frame) -> BoolArray:
    """Return the mask of the liver of `anatomy` on `frame`, with its lesion and inner vessels."""
    liver_voxels = anatomy.model_copy(update={"lesion_contrast": 1}).render_voxels(
        TissueSignals(*[0] * len(TissueSignals._fields))
    )
    points_mm = frame.geometry.to_patient(build_pixel_grid(frame.image.shape).astype(float))
    rest_mm = map_to_rest(points_mm, source.patient.compute_pose(frame.acquired_ns))
    signal = map_coordinates(liver_voxels, (rest_mm - VOLUME_ORIGIN_MM).T, order=0)
    return binary_fill_holes(signal.reshape(frame.image.shape) > LIVER_SIGNAL / 2)


def build_recorded_subject(
    cine: Cine, point_px: FloatArray | None, duration_s: float
) -> DirectPcaSubject:
    """Build a subject from `cine`, up to `duration_s` after learning.

    `point_px` is the heated (row, col) on the first frame; by default chosen automatically.
    """
    if cine.times_s[-1] < LEARNING_S + 30:
        raise InputError(f"The cine lasts {cine.times_s[-1]:.0f} s; the paired tests need 40 s.")
    if duration_s < 30:
        raise InputError(f"`duration_s` is {duration_s:g}; the paired tests on a cine need 30 s.")
    frames = read_cine_frames(cine, int(np.searchsorted(cine.times_s, LEARNING_S + duration_s)))
    learning_frames = frames[: count_learning_frames(cine, LEARNING_S)]
    if point_px is None:
        point_px = _find_default_point(_build_training_set(learning_frames, np.zeros(2)))
    cine.check_points_in_image(point_px[None], "`point`")
    training_set = _build_training_set(learning_frames, point_px)
    organ_mask = _segment_moving_tissue(training_set) & training_set.roi
    if not organ_mask.any():
        raise InputError(
            f"No tissue moves within {ROI_MM:g} mm of `point` {point_px[0]:g},{point_px[1]:g}; "
            "choose a point in the organ."
        )
    has_phase = cine.frames.dtype.kind == "c" and cine.field_t and cine.echo_time_ms
    thermometry = (
        ThermometryData(frames, *cine.get_prf_constants(), organ_mask) if has_phase else None
    )
    return DirectPcaSubject(frames, training_set, organ_mask, None, thermometry)


def _build_training_set(frames: list[Frame], first_px: FloatArray) -> TrainingSet:
    """Prescribe the point `first_px` of `frames[0]` on the mid-breath reference frame.

    Every method's motion field then starts at that frame, as the paper's flow does.
    """
    initial = TrainingSet(frames, Prescription(frames[0], first_px[None]), ALPHA, ROI_MM)
    point_px = map_points_to_reference(
        initial.compute_flow(initial.build_frame_pyramid(frames[0])), first_px[None]
    )
    return TrainingSet(
        frames, Prescription(frames[initial.reference_index], point_px), ALPHA, ROI_MM
    )


def _compute_motion_sd_px(training_set: TrainingSet) -> FloatArray:
    return np.sqrt(training_set.flows.var(axis=0).sum(axis=0))


def _segment_moving_tissue(training_set: TrainingSet) -> BoolArray:
    """Return the pixels brighter than lung whose motion is over half their 95th percentile."""
    image = gaussian_filter(training_set.reference[0], 1.5)
    motion_px, is_bright = _compute_motion_sd_px(training_set), image > 0.6 * image.mean()
    return is_bright & (motion_px > np.percentile(motion_px[is_bright], 95) / 2)


def _find_default_point(training_set: TrainingSet) -> FloatArray:
    """Return the (row, col) where moving tissue has the most detail, which is usually a vessel."""
    gradient = gaussian_gradient_magnitude(training_set.reference[0], 1)
    detail = gradient * _compute_motion_sd_px(training_set) ** 2
    detail = gaussian_filter(detail * _segment_moving_tissue(training_set), 4, mode="constant")
    return np.array(np.unravel_index(detail.argmax(), detail.shape), float)
