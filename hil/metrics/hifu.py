"""Metrics of HIFU heating: temperature, thermal dose and the accuracy of thermometry."""

from typing import Any

import numpy as np

from hil.metrics.registry import (
    MODALITY_SCORING,
    CheckSpec,
    Metric,
    ModalityScoring,
    register_metrics,
)
from hil.metrics.statistics import compute_rms
from hil.recording.record import Record
from hil.recording.result import Metrics
from hil_drivers.core.arrays import FloatArray, IntArray

REACHED_FRACTION = 0.95  # of the setpoint
MAX_STRAY_FRACTION = 0.01


class HifuScoring(ModalityScoring):
    """Adds the emitted power to the timeline of a heating run."""

    def sample_beam(
        self, record: Record, time_ns: IntArray, target_mm: FloatArray
    ) -> dict[str, Any]:
        fields, device = super().sample_beam(record, time_ns, target_mm), record.device
        if record.heat:
            power_w = device.values["power_w"][device.find_readback_indices(time_ns)]
            fields["power_w"] = power_w * device.is_beam_on(time_ns)
        return fields


MODALITY_SCORING["hifu"] = HifuScoring()


@register_metrics(
    Metric(
        "heating_efficiency",
        "fraction",
        "Peak rise over that in stationary tissue",
        CheckSpec("heating_efficiency", "limits.heating_efficiency"),
        higher_is_better=True,
        is_study_default=True,
    ),
    Metric(
        "temperature_error_c_rms",
        "°C",
        "True temperature from its setpoint, RMS",
        CheckSpec("temperature", "limits.temperature_error_c_rms"),
        is_study_default=True,
    ),
    Metric(
        "target_coverage",
        "fraction",
        "Target with 240 CEM43",
        CheckSpec("target_coverage", "limits.target_coverage"),
        higher_is_better=True,
    ),
    Metric(
        "peak_temperature_c",
        "°C",
        "True peak temperature",
        CheckSpec("peak_temperature", "limits.peak_temperature_c", is_optional=True),
    ),
    Metric(
        "set_point_share",
        "fraction",
        "Control voxel's peak rise over its setpoint",
        CheckSpec("set_point", REACHED_FRACTION, is_optional=True),
        higher_is_better=True,
    ),
    Metric(
        "heating_efficiency_emitted",
        "fraction",
        "Heating efficiency at equal emitted power",
        higher_is_better=True,
    ),
    # The peak and the dose are under-read there, so their checks could pass falsely.
    Metric(
        "stray_share",
        "fraction",
        "Energy emitted beyond tissue.fine_reach_mm",
        CheckSpec("fine_grid", MAX_STRAY_FRACTION, is_optional=True),
    ),
    Metric("set_point_c", "°C", "Setpoint of the rise"),
    Metric("peak_rise_c", "°C", "True peak rise"),
    Metric("voxel_peak_rise_c", "°C", "True peak rise of the control voxel"),
    Metric("thermometry_bias_c", "°C", "Measured minus true rise, mean"),
    Metric("thermometry_error_c_rms", "°C", "Measured minus true rise, RMS"),
    Metric("target_dose_cem43", "CEM43", "True dose at the target"),
    Metric("measured_dose_cem43", "CEM43", "Measured dose in the control voxel"),
    Metric("lesion_mm3", "mm³", "Volume with 240 CEM43"),
    Metric("burned_outside_mm3", "mm³", "Volume with 240 CEM43 outside the target"),
    Metric("emitted_j", "J", "Energy emitted"),
    Metric("stray_j", "J", "Energy emitted with the focus outside the fine grid"),
    modality="hifu",
)
def compute_heating_metrics(record: Record) -> Metrics:
    """Return the temperatures and doses in `record`, and the errors of thermometry and control."""
    if (heat := record.heat) is None:
        return {}
    metrics = dict(heat.totals)
    if metrics["stray_j"]:
        metrics["stray_share"] = metrics["stray_j"] / metrics["emitted_j"]
    if heat.trusted.any():
        true_c = np.interp(heat.measured_ns, heat.time_ns, heat.voxel_c)
        errors_c = (heat.measured_c - true_c)[heat.trusted]
        metrics["voxel_peak_rise_c"] = float(heat.voxel_c.max())
        metrics["thermometry_bias_c"] = float(errors_c.mean())
        metrics["thermometry_error_c_rms"] = compute_rms(errors_c)
    if setpoint_c := metrics.get("set_point_c"):
        metrics["set_point_share"] = float(heat.voxel_c.max(initial=0)) / setpoint_c
        is_reached = np.maximum.accumulate(heat.voxel_c >= REACHED_FRACTION * setpoint_c)
        if (scored := is_reached & np.isfinite(heat.wanted_c)).any():
            metrics["temperature_error_c_rms"] = compute_rms((heat.voxel_c - heat.wanted_c)[scored])
    return metrics
