"""The `limits` section of a scenario, and what a run needs for each limit to be assessed."""

from collections.abc import Collection
from enum import StrEnum
from typing import Annotated

from pydantic import Field

from hil_drivers.core.options import Options


class Feature(StrEnum):
    """What a run needs for a limit to be assessed. Each value completes "it needs ..."."""

    TRUTH = "the phantom or a reference.file"
    PHANTOM = "the phantom"
    REFERENCE = "a reference.file"
    REFERENCE_3D = "a reference.file with tracks on crossing planes"
    LEAVES = "an MLC as device.kind"
    HEATING = "a power.kind that heats"
    SETPOINT = "a power.kind with a setpoint"
    STAGE = "a stage.kind"
    WALL_CLOCK = "a run on the wall clock"


class Limits(Options):
    """The `limits` section. Each limit is annotated with the features that its check needs."""

    latency_ms: float = Field(
        80, gt=0, description="Maximum time from a k-space centre to the frame's first command."
    )
    end_to_end_ms: float | None = Field(
        None, gt=0, description="Maximum time from a k-space centre until the device acts."
    )
    latency_percentile: float | None = Field(
        None,
        ge=50,
        le=100,
        description="The percentile of the frames that must meet `latency_ms` and `end_to_end_ms`. "
        "By default 100 in virtual time, and 99 on the wall clock.",
    )
    effective_lag_ms: float | None = Field(
        None, gt=0, description="Maximum mean lag of the beam, with `sine-and-steps`."
    )
    beam_off_delay_ms: float | None = Field(
        None, gt=0, description="Maximum beam-off delay on any step of `sine-and-steps`."
    )
    beam_on_delay_ms: float | None = Field(
        None, gt=0, description="Maximum beam-on delay on any step of `sine-and-steps`."
    )
    lateness_ms: Annotated[float, Feature.WALL_CLOCK] = Field(
        2, gt=0, description="Maximum lateness of the loop's events on the wall clock."
    )
    lag_mismatch_ms: float | None = Field(
        None,
        gt=0,
        description="Maximum difference between the measured lag and the lag that the event log "
        "implies, with `sine-and-steps`.",
    )
    stage_mm_rms: Annotated[float, Feature.STAGE] = Field(
        0.5, gt=0, description="Maximum deviation of a stage's readback from its command."
    )
    error_mm_rms: Annotated[float, Feature.TRUTH] = Field(
        1, gt=0, description="Maximum RMS distance from beam to target while the beam is on."
    )
    error_over_3mm_share: Annotated[float, Feature.TRUTH] = Field(
        0.01, ge=0, le=1, description="Maximum fraction of beam-on time with an error over 3 mm."
    )
    error_mm_max: Annotated[float | None, Feature.TRUTH] = Field(
        None, gt=0, description="Maximum error at any time while the beam is on."
    )
    through_plane_mm_rms: Annotated[float, Feature.PHANTOM] = Field(
        0.5, gt=0, description="Maximum RMS error along the reference frame's normal."
    )
    dice_3d: float | None = Field(
        None, gt=0, le=1, description="Minimum mean Dice coefficient of the forecast volumes."
    )
    centroid_mm_mean: float | None = Field(
        None, gt=0, description="Maximum mean centroid error of the forecast volumes."
    )
    exposure_excess_cm2: Annotated[float | None, Feature.LEAVES, Feature.TRUTH] = Field(
        None, gt=0, description="Maximum mean exposure error above that of an instant leaf fit."
    )
    gamma_pass_rate: Annotated[float | None, Feature.LEAVES, Feature.TRUTH] = Field(
        None, gt=0, le=1, description="Minimum fraction of the fluence within 2 % and 2 mm."
    )
    heating_efficiency: Annotated[float | None, Feature.HEATING] = Field(
        None, gt=0, le=1, description="Minimum peak rise, relative to that in stationary tissue."
    )
    temperature_error_c_rms: Annotated[float | None, Feature.SETPOINT] = Field(
        None,
        gt=0,
        description="Maximum RMS deviation of the control voxel from its setpoint, once reached.",
    )
    target_coverage: Annotated[float | None, Feature.HEATING] = Field(
        None, gt=0, le=1, description="Minimum fraction of the target with 240 CEM43."
    )
    peak_temperature_c: Annotated[float, Feature.HEATING] = Field(
        90,
        gt=0,
        le=100,
        description="Maximum true temperature anywhere. The model is not valid above 90 °C.",
    )
    duty_cycle: float = Field(
        0.95, gt=0, le=1, description="Minimum fraction of the treatment with the beam on."
    )
    reference_coverage: Annotated[float, Feature.REFERENCE] = Field(
        0.5, gt=0, le=1, description="Minimum fraction of beam-on time that the reference covers."
    )

    @classmethod
    def find_missing_features(cls, key: str, features: Collection[Feature]) -> list[Feature]:
        """Return the features that the limit `key` needs and that are not in `features`."""
        needs = cls.model_fields[key].metadata
        return [need for need in needs if isinstance(need, Feature) and need not in features]
