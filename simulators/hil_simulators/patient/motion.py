"""The patient's pose over time, from a breathing waveform, a heartbeat and scripted events."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, Protocol

import numpy as np
from pydantic import Field

from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.errors import InputError
from hil_drivers.core.options import Options
from hil_simulators.noise import create_rng, generate_smooth_noise
from hil_simulators.patient.breathing import INHALE_DIRECTION, Waveform
from hil_simulators.patient.deformation import (
    MAX_DISPLACEMENT_MM,
    POSE_SIZE,
    PoseIndex,
    compute_target_positions,
)

DisplacementMm = Annotated[float, Field(ge=-30, le=30)]

POSE_STEP_S = 0.005  # poses are sampled at this interval and interpolated linearly
HEART_RATE_HZ = 1.1
BELLY_GAIN = np.array([-0.5, -0.3, 0.3])  # belly breathing is deeper, with less transverse motion
ORGAN_LAG_S = 0.15


@dataclass
class MotionSeries:
    """The time series of the patient's motion, which events modify in place."""

    times_s: FloatArray
    breath_mm: FloatArray  # (n, 3) the target's displacement within the body
    shift_mm: FloatArray  # (n, 3) the whole body's displacement
    belly_fraction: FloatArray  # 0 for chest breathing, 1 for belly breathing

    def compute_ramp(self, start_s: float, duration_s: float) -> FloatArray:
        """Return a series that rises smoothly from 0 at `start_s` to 1 over `duration_s`."""
        return np.sin(np.pi / 2 * np.clip((self.times_s - start_s) / duration_s, 0, 1)) ** 2


class PatientEvent(Options):
    """The base class of scripted changes to the patient's motion."""

    at_s: float = Field(ge=0, description="Start time, measured from the start of learning.")

    @abstractmethod
    def apply_to(self, series: MotionSeries) -> None:
        """Add the event's effect to `series` in place."""


class Cough(PatientEvent):
    """A cough: a quick inhalation, then rapid excursions far beyond end-exhale."""

    duration_s: float = Field(1.2, ge=0.3, le=10, description="Duration of the cough.")
    amplitude_mm: float = Field(
        12, gt=0, le=30, description="Head-to-foot amplitude of the excursions."
    )

    def apply_to(self, series: MotionSeries) -> None:
        phase = np.clip((series.times_s - self.at_s) / self.duration_s, 0, 1)
        excursions = np.sin(np.pi * phase) * np.sin(4 * np.pi * phase)
        series.breath_mm += self.amplitude_mm * np.outer(excursions, INHALE_DIRECTION)


class BreathHold(PatientEvent):
    """A breath hold: the target stays at end-exhale or end-inhale."""

    duration_s: float = Field(15, ge=1, le=600, description="Duration of the breath hold.")
    level: Literal["exhale", "inhale"] = Field(
        "exhale", description="Respiratory phase at which the breath is held."
    )

    def apply_to(self, series: MotionSeries) -> None:
        low, high = np.percentile(series.breath_mm[:, 2], [5, 95])
        height = series.breath_mm[:, 2]
        held_mm = series.breath_mm[height >= high if self.level == "exhale" else height <= low]
        hold_weight = series.compute_ramp(self.at_s, 1) - series.compute_ramp(
            self.at_s + self.duration_s, 1
        )
        # 5 % of the motion remains, because a real breath hold is not perfectly still.
        series.breath_mm += 0.95 * hold_weight[:, None] * (held_mm.mean(axis=0) - series.breath_mm)


class Drift(PatientEvent):
    """A baseline drift: the organs move to a new mean position within the body wall."""

    duration_s: float = Field(30, gt=0, description="Duration of the drift.")
    by_mm: tuple[DisplacementMm, DisplacementMm, DisplacementMm] = Field(
        (0, 0, 3), description="Change of the baseline (left, back, head)."
    )

    def apply_to(self, series: MotionSeries) -> None:
        series.breath_mm += np.outer(series.compute_ramp(self.at_s, self.duration_s), self.by_mm)


class BulkShift(PatientEvent):
    """A bulk shift: the whole patient moves on the couch."""

    duration_s: float = Field(0.5, gt=0, description="Duration of the shift.")
    by_mm: tuple[DisplacementMm, DisplacementMm, DisplacementMm] = Field(
        (4, 0, 3), description="Displacement of the patient (left, back, head)."
    )

    def apply_to(self, series: MotionSeries) -> None:
        series.shift_mm += np.outer(series.compute_ramp(self.at_s, self.duration_s), self.by_mm)


class PatternChange(PatientEvent):
    """A change between chest and belly breathing."""

    duration_s: float = Field(4, gt=0, description="Duration of the transition.")
    to: Literal["belly", "chest"] = Field(
        "belly", description="Breathing pattern after the transition."
    )

    def apply_to(self, series: MotionSeries) -> None:
        final_fraction = float(self.to == "belly")
        series.belly_fraction += series.compute_ramp(self.at_s, self.duration_s) * (
            final_fraction - series.belly_fraction
        )


class PoseSource(Protocol):
    """A source of the patient's pose as a function of time."""

    @property
    def direction(self) -> FloatArray:
        """The direction (left, back, head) of the target's principal motion."""

    def compute_poses(self, times_s: FloatArray) -> FloatArray:
        """Return the (n, `POSE_SIZE`) pose vectors at the n `times_s`."""


class PatientMotion:
    """The patient's poses, precomputed for `duration_s` from `waveform`, `events` and `seed`."""

    def __init__(
        self, waveform: Waveform, events: Sequence[PatientEvent], duration_s: float, seed: int
    ) -> None:
        self.direction = waveform.direction
        times_s = np.arange(int(duration_s / POSE_STEP_S) + 2) * POSE_STEP_S
        pulse = _generate_heartbeat(times_s, seed)
        breath_mm = waveform.compute_displacement_mm(times_s, pulse, seed)
        series = MotionSeries(times_s, breath_mm, np.zeros_like(breath_mm), np.zeros_like(times_s))
        for event in sorted(events, key=lambda event: event.at_s):
            event.apply_to(series)
        breath_mm = series.breath_mm * (1 + np.outer(series.belly_fraction, BELLY_GAIN))
        _check_displacement(breath_mm)
        height_mm = breath_mm[:, 2]

        self._poses = poses = np.empty((len(times_s), POSE_SIZE))
        poses[:, PoseIndex.BREATH : PoseIndex.BREATH + 3] = breath_mm
        poses[:, PoseIndex.SHIFT : PoseIndex.SHIFT + 3] = series.shift_mm
        poses[:, PoseIndex.LAG] = np.interp(times_s - ORGAN_LAG_S, times_s, height_mm) - height_mm
        poses[:, PoseIndex.PULSE] = pulse
        # The pattern varies slowly, so each breath deforms the organs differently.
        poses[:, PoseIndex.BELLY] = series.belly_fraction + 0.15 * _generate_slow_noise(
            times_s, seed, "pattern"
        )

    def compute_poses(self, times_s: FloatArray) -> FloatArray:
        """Return the (n, `POSE_SIZE`) pose vectors at the n `times_s`."""
        step, fraction = np.divmod(times_s / POSE_STEP_S, 1)
        indices = step.astype(np.int64)
        poses = self._poses[indices]
        return poses + fraction[:, None] * (self._poses[indices + 1] - poses)

    def compute_target_mm(self, times_s: FloatArray) -> FloatArray:
        """Return the target's (n, 3) position in mm at the n `times_s`."""
        return compute_target_positions(self.compute_poses(times_s))


def _generate_slow_noise(times_s: FloatArray, seed: int, name: str) -> FloatArray:
    """Return noise of unit RMS at `times_s` that varies over a few seconds, from stream `name`."""
    knots_s = np.arange(int(times_s[-1] * 4) + 2) / 4
    return np.interp(
        times_s,
        knots_s,
        generate_smooth_noise(create_rng(seed, name), knots_s.shape, sigma_samples=6),
    )


def _generate_heartbeat(times_s: FloatArray, seed: int) -> FloatArray:
    """Return the pulse (-1 to 1) at `times_s`, with a short systole and 5 % rate variation."""
    beats = (
        np.cumsum(HEART_RATE_HZ * (1 + 0.05 * _generate_slow_noise(times_s, seed, "heart")))
        * POSE_STEP_S
    )
    angle = 2 * np.pi * beats
    return np.sin(angle + 0.5 * np.sin(angle))


def _check_displacement(breath_mm: FloatArray) -> None:
    """Raise `InputError` if the displacements `breath_mm` exceed `MAX_DISPLACEMENT_MM`."""
    peak_mm = np.abs(breath_mm).max(axis=0)
    if (peak_mm > MAX_DISPLACEMENT_MM).any():
        raise InputError(
            f"The target moves up to {np.round(peak_mm).tolist()} mm (left, back, head) from "
            f"its mean position, but the phantom allows {list(MAX_DISPLACEMENT_MM)} "
            "mm. Check the amplitudes "
            "and units in `breathing` and `events`."
        )
