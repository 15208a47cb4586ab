"""Breathing waveforms, synthetic or recorded: the target's displacement from its mean position."""

from pathlib import Path
from typing import Annotated, Protocol

import numpy as np
from pydantic import Field, StringConstraints, field_validator

from hil_drivers.core import options
from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.errors import InputError
from hil_drivers.geometry.slices import get_direction_vectors
from hil_drivers.io.tables.trace import TraceOptions, describe_axes_choices, read_trace
from hil_simulators.noise import create_rng, generate_smooth_noise

# The liver's displacement on inhaling (left, anterior, inferior), per mm of head-to-foot motion.
INHALE_DIRECTION = np.array([0.2, -0.3, -1.0])


class Waveform(Protocol):
    """A generator of the target's breathing displacement."""

    direction: FloatArray  # direction of the principal motion, towards inhale

    def compute_displacement_mm(
        self, times_s: FloatArray, pulse: FloatArray, seed: int
    ) -> FloatArray:
        """Return the (n, 3) displacement in mm at `times_s`, which are evenly spaced from 0.

        `pulse` is the heartbeat (-1 to 1) at those times, and `seed` seeds the random variation.
        """


class IrregularBreathing:
    """Breaths of sin⁴ shape that vary in depth, period and end-exhale level."""

    class Options(options.Options):
        """The statistics of the breaths, the drift, the heartbeat and the roughness."""

        depth_mm: float = Field(
            10, ge=0, le=30, description="Mean peak-to-peak depth of a breath, head to foot."
        )
        depth_variation: float = Field(
            0.25,
            ge=0,
            le=0.5,
            description="Standard deviation of the depth, as a fraction of its mean.",
        )
        depth_correlation: float = Field(
            0.5, ge=0, lt=1, description="Correlation between the depths of successive breaths."
        )
        period_s: float = Field(4.2, ge=1, le=20, description="Mean duration of a breath.")
        period_variation: float = Field(
            0.2,
            ge=0,
            le=0.5,
            description="Standard deviation of the period, as a fraction of its mean.",
        )
        exhale_scatter_mm: float = Field(
            0.5, ge=0, le=5, description="Standard deviation of the end-exhale position."
        )
        drift_mm_per_min: float = Field(
            0.5,
            ge=-10,
            le=10,
            description="Initial rate of baseline drift towards the head. The drift saturates at 5 "
            "mm.",
        )
        cardiac_mm: float = Field(
            0.2, ge=0, le=3, description="Amplitude of the target's cardiac motion."
        )
        roughness_mm: float = Field(
            0.2, ge=0, le=2, description="RMS of the fast random motion along each axis."
        )

    LAG_S = (0.15, 0.03, 0.0)  # lag of each axis behind the breathing phase, giving hysteresis
    CARDIAC_DIRECTION = np.array([-0.6, 0.0, -0.8])  # away from the heart
    ROUGHNESS_SIGMA_S = 0.1
    DRIFT_LIMIT_MM = 5.0

    direction = INHALE_DIRECTION

    def __init__(self, options: Options) -> None:
        self.options = options

    def compute_displacement_mm(
        self, times_s: FloatArray, pulse: FloatArray, seed: int
    ) -> FloatArray:
        level_mm = self._compute_level_mm(times_s, seed)
        lagged_mm = np.column_stack([np.interp(times_s - s, times_s, level_mm) for s in self.LAG_S])
        sigma_samples = self.ROUGHNESS_SIGMA_S / times_s[1]
        roughness = generate_smooth_noise(
            create_rng(seed, "roughness"), lagged_mm.shape, sigma_samples
        )
        return (
            lagged_mm * INHALE_DIRECTION
            + self.options.cardiac_mm * np.outer(pulse, self.CARDIAC_DIRECTION)
            + self.options.roughness_mm * roughness
        )

    def draw_breaths(self, count: int, seed: int) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the periods (s), depths (mm) and end-exhale levels (mm) of `count` breaths.

        They are drawn from the random stream of `seed`.
        """
        options, correlation = self.options, self.options.depth_correlation
        period, depth, exhale = create_rng(seed, "breaths").standard_normal((count, 3)).T
        for i in range(1, count):
            depth[i] = correlation * depth[i - 1] + np.sqrt(1 - correlation**2) * depth[i]
        return (
            options.period_s * np.maximum(1 + options.period_variation * period, 0.4),
            options.depth_mm * np.maximum(1 + options.depth_variation * depth, 0.1),
            options.exhale_scatter_mm * exhale,
        )

    def _compute_level_mm(self, times_s: FloatArray, seed: int) -> FloatArray:
        """Return the depth of inhalation at `times_s`, relative to its mean."""
        count = int(times_s[-1] / (0.4 * self.options.period_s)) + 4
        periods_s, depths_mm, exhales_mm = self.draw_breaths(count, seed)
        starts_s = (
            np.cumsum(periods_s) - periods_s - create_rng(seed, "phase").uniform(0, periods_s[0])
        )
        breath, phase = np.divmod(np.interp(times_s, starts_s, np.arange(count)), 1)
        index = breath.astype(int)
        baseline_mm = (
            exhales_mm[index] + np.diff(exhales_mm)[index] * np.sin(np.pi * phase / 2) ** 2
        )
        drift_mm = self.options.drift_mm_per_min * times_s / 60
        return (
            depths_mm[index] * np.sin(np.pi * phase) ** 4
            - self.options.depth_mm * 3 / 8  # the mean of sin⁴
            + baseline_mm
            - self.DRIFT_LIMIT_MM * np.tanh(drift_mm / self.DRIFT_LIMIT_MM)
        )


class Sinusoid:
    """A pure sinusoid along a line, for comparison with closed-form results."""

    class Options(options.Options):
        """The amplitude, period and direction of the sinusoid."""

        amplitude_mm: float = Field(
            5, ge=0, le=25, description="Amplitude: half of the peak-to-peak motion."
        )
        period_s: float = Field(4, ge=0.2, le=60, description="Period of the sinusoid.")
        direction: tuple[float, float, float] = Field(
            (0, 0, -1), description="Direction of the motion (left, back, head)."
        )

        @field_validator("direction")
        @classmethod
        def _validate_direction(
            cls, direction: tuple[float, float, float]
        ) -> tuple[float, float, float]:
            if not np.linalg.norm(direction):
                raise ValueError(f"expected a non-zero vector, got {list(direction)}")
            return direction

    def __init__(self, options: Options) -> None:
        self.options = options
        self.direction = np.array(options.direction) / np.linalg.norm(options.direction)

    def compute_displacement_mm(
        self, times_s: FloatArray, pulse: FloatArray, seed: int
    ) -> FloatArray:
        wave = np.sin(2 * np.pi * times_s / self.options.period_s)
        return self.options.amplitude_mm * np.outer(wave, self.direction)


class SineAndSteps(Sinusoid):
    """A sinusoid followed by a square wave, for the commissioning test."""

    class Options(Sinusoid.Options):
        """The options of the sinusoid, and the timing and size of the steps."""

        steps_from_s: float = Field(
            52,
            gt=0,
            description="Start time of the square wave. The sinusoid ends with its last whole "
            "cycle before this time.",
        )
        step_mm: float = Field(
            12,
            gt=0,
            le=25,
            description="Displacement of a step from the mean position, along `direction`.",
        )
        step_period_s: float = Field(
            2.004,
            ge=1,
            le=60,
            description="Period of the square wave. It should not be a multiple of the frame "
            "period, so that the steps occur at different phases of a frame.",
        )
        ramp_ms: float = Field(400, gt=0, le=500, description="Rise time of a step.")

    options: Options

    def compute_displacement_mm(
        self, times_s: FloatArray, pulse: FloatArray, seed: int
    ) -> FloatArray:
        options, ramp_s = self.options, self.options.ramp_ms / 1000
        is_sinusoid = times_s < options.steps_from_s // options.period_s * options.period_s
        cycle_time_s = np.maximum(times_s - options.steps_from_s, 0) % options.step_period_s
        rise, fall = (
            np.sin(np.pi / 2 * np.clip((cycle_time_s - start_s) / ramp_s, 0, 1)) ** 2
            for start_s in (0, options.step_period_s / 2)
        )
        wave_mm = super().compute_displacement_mm(times_s, pulse, seed) * is_sinusoid[:, None]
        return wave_mm + options.step_mm * np.outer(rise - fall, self.direction)


class TraceBreathing:
    """The target follows a recorded trace, relative to its mean position during set-up."""

    class Options(TraceOptions):
        """The trace file, its axes and the part of it that is used."""

        file: Path = Field(description="Path of the breathing trace.")
        axes: Annotated[str, StringConstraints(to_upper=True)] | None = Field(
            None,
            description="Positive direction of each position column, as one of the letters L, R, "
            "A, P, S, I: LPS for DICOM, LSA for IEC 61217, or I for a single column "
            "that rises on inhale. Required unless the columns are named by direction, as R, A, S.",
        )
        start_s: float = Field(0, ge=0, description="Time in the trace at which the run starts.")
        setup_s: float = Field(
            10,
            gt=0,
            description="Duration of the trace, from `start_s`, that is used to position the slice "
            "and the transducer.",
        )
        scale: float = Field(
            1, gt=0, le=100, description="Scale factor for the trace's displacements."
        )

        @field_validator("axes")
        @classmethod
        def _validate_axes(cls, axes: str | None) -> str | None:
            if axes is None:
                return None
            is_3d = len(axes) == 3 and set(axes) <= set("LRAPSI")
            if axes in ("S", "I") or (is_3d and np.linalg.det(get_direction_vectors(axes))):
                return axes
            raise ValueError(
                f"expected S or I for one column, or one each of L/R, A/P and S/I for three, "
                f"got {axes!r}"
            )

    MAX_GAP_S = 1.0  # or 3 sample intervals; interpolating more would invent smooth breathing

    def __init__(self, options: Options) -> None:
        self.options = options
        self.trace = read_trace(options.file, options)
        axes = get_direction_vectors(self._resolve_axes())
        if len(axes) == 1:
            axes = INHALE_DIRECTION * -axes[:, 2:]
        positions_mm = options.scale * self.trace.positions_mm @ axes
        self._check_coverage(options.start_s, options.start_s + options.setup_s)
        first, last = np.searchsorted(
            self.trace.times_s, np.add(options.start_s, [0, options.setup_s])
        )
        setup = slice(first, last + 1)
        self._positions_mm = positions_mm - positions_mm[setup].mean(axis=0)
        principal = np.linalg.eigh(self._positions_mm[setup].T @ self._positions_mm[setup])[1][
            :, -1
        ]
        self.direction = principal if principal[2] <= 0 else -principal

    def compute_displacement_mm(
        self, times_s: FloatArray, pulse: FloatArray, seed: int
    ) -> FloatArray:
        from scipy.interpolate import PchipInterpolator  # slow to import

        times_s = times_s + self.options.start_s
        self._check_coverage(times_s[0], times_s[-1])
        return PchipInterpolator(self.trace.times_s, self._positions_mm)(times_s)

    def _resolve_axes(self) -> str:
        """Return each column's direction, from `axes` or from the names, which must agree."""
        file, axes, directions = self.options.file, self.options.axes, self.trace.directions
        column_count = self.trace.positions_mm.shape[1]
        if directions in (("AP",), ("LR",)):
            raise InputError(
                f"The position column of {file} is named as {directions[0]} motion, but a single "
                "column drives the head-to-foot motion. Select another with `columns`, or rename "
                "it to use it as a surrogate."
            )
        if axes is None and len(named_axes := "".join(directions)) == column_count:
            return named_axes
        if axes is None:
            raise InputError(
                f"{file} does not give the direction in which its positions increase. "
                f"Set `axes` to {describe_axes_choices(self.trace)}."
            )
        if column_count != len(axes):
            raise InputError(
                f"{file} has {column_count} position column(s), but `axes` has "
                f"{len(axes)} letter(s). Give one letter for each column."
            )
        if any(letter not in allowed for letter, allowed in zip(axes, directions, strict=False)):
            raise InputError(
                f"`axes` is {axes}, which contradicts the column names of {file}. "
                f"Set it to {describe_axes_choices(self.trace)}."
            )
        return axes

    def _check_coverage(self, start_s: float, end_s: float) -> None:
        """Raise `InputError` if the trace ends before `end_s` or has a gap after `start_s`."""
        timestamps_s, file = self.trace.times_s, self.options.file
        if end_s > timestamps_s[-1]:
            raise InputError(
                f"{file} lasts {timestamps_s[-1]:.1f} s, but learning and treatment need it until "
                f"{end_s:.1f} s. Lower `duration_s` or `start_s`."
            )
        intervals_s = np.diff(timestamps_s)
        is_gap = intervals_s > max(self.MAX_GAP_S, 3 * float(np.median(intervals_s)))
        gaps = np.flatnonzero(is_gap & (timestamps_s[1:] > start_s) & (timestamps_s[:-1] < end_s))
        if gaps.size:
            raise InputError(
                f"{file} has no samples from {timestamps_s[gaps[0]]:.1f} to "
                f"{timestamps_s[gaps[0] + 1]:.1f} s. Avoid the gap with `start_s` or `duration_s`."
            )
