"""The default estimator: direct PCA, with a confidence for each point and relearning."""

from collections import deque
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial

import numpy as np
from pydantic import Field

from hil_controllers.estimation.interface import Estimate, Prescription
from hil_controllers.estimation.motion_modes import (
    ModeLabel,
    get_frame_times_s,
    is_learnable,
    label_modes,
    validate_learning_frames,
)
from hil_controllers.estimation.pca_model import FrameFit, PcaModel
from hil_controllers.estimation.preprocessing import FramePreprocessor
from hil_drivers.core import options
from hil_drivers.core.arrays import Float32Array
from hil_drivers.devices.scanner import Frame

# A model is outdated when more than this fraction of frames score below POOR_MATCH_SCORE.
POOR_MATCH_SCORE, MAX_POOR_MATCH_FRACTION = 0.85, 0.3
MIN_BASELINE_SIMILARITY = 0.78
BASELINE_CHECK_INTERVAL = 10  # frames


class DirectPcaEstimator:
    """Learns the principal modes of motion, then fits them directly to each frame.

    Relearning must not mistake another slice of the patient for the prescribed one, so the first
    model is kept as a baseline. It locates the points for a new model. Its score on its
    best-fitting frames, the baseline similarity, then scales the confidence.
    """

    class Options(options.Options):
        """The mode count, the flow's smoothness weight, and whether the model is relearned."""

        modes: int = Field(
            6,
            ge=1,
            le=24,
            description="Number of motion modes. Weak modes are damped, so extra ones have "
            "little effect.",
        )
        alpha: float = Field(
            0.5, gt=0, le=10, description="Smoothness weight of the optical flow during learning."
        )
        relearn: bool = Field(
            True, description="Relearn the model when frames persistently match it poorly."
        )

    def __init__(self, options: Options) -> None:
        self.options = options

    def learn(self, frames: Sequence[Frame], prescription: Prescription) -> None:
        validate_learning_frames(frames)
        preprocessor = FramePreprocessor(frames, prescription.points_px)
        self._preprocessor, images = preprocessor.detect_bands(frames)
        self._baseline_model = PcaModel(
            self._preprocessor,
            images,
            frames.index(prescription.frame),
            frames[0].geometry.thickness_mm,
            self.options.modes,
            self.options.alpha,
        )
        self._model, self._learning_times_s = self._baseline_model, get_frame_times_s(frames)
        self._recent_frames: deque[Frame] = deque(maxlen=len(frames))
        self._poor_match_flags: deque[bool] = deque(maxlen=len(frames))
        self._baseline_scores: deque[float] = deque(
            maxlen=max(len(frames) // BASELINE_CHECK_INTERVAL, 3)
        )
        self._similarity, self._frame_count = 1.0, 0

    @property
    def mode_labels(self) -> list[ModeLabel]:
        """The classification of each of the baseline model's modes."""
        return label_modes(self._baseline_model.motion.modes.coefficients, self._learning_times_s)

    def update(self, frame: Frame) -> Estimate:
        image = self._preprocessor(frame)
        self._frame_count += 1
        is_relearned = self._model is not self._baseline_model
        if is_relearned and self._frame_count % BASELINE_CHECK_INTERVAL == 0:
            self._baseline_scores.append(self._baseline_model.fit_image(image).match_score)
            self._similarity = _compute_baseline_similarity(self._baseline_scores)
        descriptor, points_px, confidences, match_score = self._model.fit_image(
            image, self._similarity
        )
        self._recent_frames.append(frame)
        self._poor_match_flags.append(match_score < POOR_MATCH_SCORE)
        return Estimate(
            frame.acquired_ns,
            frame.geometry,
            frame.geometry.to_patient(points_px[0]),
            points_px,
            confidences.item(0),
            descriptor,
            partial(self._model.compute_field, descriptor),
            point_confidences=confidences,
        )

    @property
    def is_outdated(self) -> bool:
        """Whether frames have matched poorly for a whole learning duration, and still do."""
        if not (
            self.options.relearn
            and len(self._poor_match_flags) == self._poor_match_flags.maxlen
            and self._poor_match_flags[0]
        ):
            return False
        flags, third_length = list(self._poor_match_flags), len(self._poor_match_flags) // 3
        return (
            min(sum(flags[:third_length]), sum(flags[-third_length:]))
            > MAX_POOR_MATCH_FRACTION * third_length
        )

    def relearn_model(self) -> Callable[[], None]:
        self._poor_match_flags.clear()
        frames, midpoint = list(self._recent_frames), len(self._recent_frames) // 2
        if not all(map(is_learnable, frames)):
            return lambda: None
        # The bands are measured again, and replace the known ones if the baseline then fits better.
        known_bands = self._preprocessor, np.array([self._preprocessor(frame) for frame in frames])
        preprocessor, images, baseline, fits = max(
            (
                (*candidate, *self._fit_baseline(candidate[1]))
                for candidate in (known_bands, self._preprocessor.detect_bands(frames))
            ),
            key=lambda result: sum(fit.match_score for fit in result[-1]),
        )
        scores = [fit.match_score for fit in fits]
        poor_fraction = sum(score < POOR_MATCH_SCORE for score in scores) / len(scores)
        if poor_fraction < MAX_POOR_MATCH_FRACTION / 2:  # only the dark bands have changed
            return partial(self._activate_model, preprocessor, baseline, baseline, [1.0])
        similarity = min(map(_compute_baseline_similarity, (scores[:midpoint], scores[midpoint:])))
        if similarity < MIN_BASELINE_SIMILARITY or 0 in scores:  # a corrupt frame scores 0
            return lambda: None
        model = baseline.relearn_motion(images, fits)
        sampled_scores = scores[::BASELINE_CHECK_INTERVAL]
        return partial(self._activate_model, preprocessor, baseline, model, sampled_scores)

    def _fit_baseline(self, images: Float32Array) -> tuple[PcaModel, list[FrameFit]]:
        """Return a copy of the baseline model, and its fits to the working `images`."""
        baseline = deepcopy(self._baseline_model)  # `update` may run meanwhile, on another thread
        return baseline, [baseline.fit_image(image) for image in images]

    def _activate_model(
        self,
        preprocessor: FramePreprocessor,
        baseline_model: PcaModel,
        model: PcaModel,
        baseline_scores: Sequence[float],
    ) -> None:
        self._preprocessor, self._baseline_model, self._model = preprocessor, baseline_model, model
        self._poor_match_flags.clear()
        self._baseline_scores.clear()
        self._baseline_scores.extend(baseline_scores)
        self._similarity = _compute_baseline_similarity(baseline_scores)


def _compute_baseline_similarity(match_scores: Sequence[float]) -> float:
    """Return the 80th percentile of the baseline model's `match_scores`, at most 1.

    This is its score in the breathing phase that it fits best.
    """
    return min(sorted(match_scores)[int(0.8 * len(match_scores))], 1.0)
