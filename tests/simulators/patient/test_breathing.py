"""Tests that pin the default phantom's breathing statistics. Never relax them to meet a target."""

import numpy as np
import pytest

from hil_drivers.core.errors import InputError
from hil_scenarios.config.components import BREATHING, EVENTS
from hil_simulators.mr.sequences import Plane
from hil_simulators.patient.deformation import TARGET_MM
from hil_simulators.patient.motion import PatientMotion

STATIONARY = {"kind": "sinusoid", "amplitude_mm": 0}
REGULAR = dict.fromkeys(
    ["depth_variation", "period_variation", "exhale_scatter_mm", "drift_mm_per_min"], 0
) | {"cardiac_mm": 0, "roughness_mm": 0}


def simulate_path_mm(breathing, *events, duration_s=130, rate_hz=100, seed=0):
    """Return the target's (n, 3) displacement in mm for the `breathing` options and `events`."""
    event_options = [EVENTS.resolve_section(event).options for event in events]
    motion = PatientMotion(
        BREATHING.resolve_section(breathing).build_component(), event_options, duration_s, seed
    )
    return motion.compute_target_mm(np.arange(duration_s * rate_hz) / rate_hz) - TARGET_MM


def test_default_breaths_have_specified_statistics():
    period_s, depth_mm, exhale_mm = (
        BREATHING.resolve_section({}).build_component().draw_breaths(50_000, seed=0)
    )
    assert (period_s.mean(), period_s.std()) == pytest.approx((4.2, 0.84), rel=0.02)
    assert (depth_mm.mean(), depth_mm.std()) == pytest.approx((10, 2.5), rel=0.02)
    assert np.corrcoef(depth_mm[1:], depth_mm[:-1])[0, 1] == pytest.approx(0.5, abs=0.02)
    assert exhale_mm.std() == pytest.approx(0.5, rel=0.02)


def test_regular_breath_has_sin4_shape_and_hysteresis():
    path = simulate_path_mm(REGULAR, duration_s=42)[420:]
    assert np.ptp(path, axis=0) == pytest.approx([2, 3, 10], rel=1e-3)
    assert (path[:, 2].max() - path[:, 2].mean()) / 10 == pytest.approx(3 / 8, rel=1e-3)
    assert 0.9 < -np.corrcoef(path[:, 0], path[:, 2])[0, 1] < 0.99  # hysteresis


def compute_contribution_mm(*keys):
    """Return the displacement that the default values of `keys` add to regular breathing."""
    defaults = {key: value for key, value in REGULAR.items() if key not in keys}
    return simulate_path_mm(defaults, duration_s=1200) - simulate_path_mm(REGULAR, duration_s=1200)


def test_drift_heartbeat_and_roughness_have_specified_amplitudes():
    assert compute_contribution_mm("drift_mm_per_min")[120 * 100, 2] == pytest.approx(1, rel=0.02)
    assert np.linalg.norm(compute_contribution_mm("cardiac_mm"), axis=1).max() == pytest.approx(
        0.2, rel=0.01
    )
    assert compute_contribution_mm("roughness_mm").std(axis=0) == pytest.approx([0.2] * 3, rel=0.05)


def test_default_slice_has_0_2_mm_rms_through_plane_motion():
    normal = np.cross(
        *Plane().compute_axes(BREATHING.resolve_section({}).build_component().direction)
    )
    assert 0.2 <= np.sqrt(np.mean((simulate_path_mm({}, duration_s=1200) @ normal) ** 2)) <= 0.22


def compute_ridge_error_mm(path, horizon=2, lag_count=10, warm_up_count=150):
    """Return the RMS error of causal ridge regression on `path`, refitted at every sample."""
    past = np.hstack([np.roll(path, lag, axis=0) - path for lag in range(1, lag_count + 1)])
    gram, cross_product, errors = np.eye(3 * lag_count), np.zeros((3 * lag_count, 3)), []
    for now in range(lag_count + horizon, len(path) - horizon):
        gram += np.outer(past[now - horizon], past[now - horizon])
        cross_product += np.outer(past[now - horizon], path[now] - path[now - horizon])
        if now >= warm_up_count:
            errors.append(
                path[now] + past[now] @ np.linalg.solve(gram, cross_product) - path[now + horizon]
            )
    return np.sqrt(np.square(errors).sum(axis=1).mean())


def test_default_breathing_has_realistic_prediction_error():
    assert (
        np.mean(
            [compute_ridge_error_mm(simulate_path_mm({}, rate_hz=5, seed=s)) for s in range(10)]
        )
        >= 0.8
    )


def test_motion_is_independent_of_run_duration():
    assert simulate_path_mm({}, duration_s=60)[:2000] == pytest.approx(
        simulate_path_mm({}, duration_s=20)
    )


@pytest.mark.parametrize("kind", ["drift", "bulk-shift"])
def test_drift_and_bulk_shift_displace_target_permanently(kind):
    path = simulate_path_mm(
        STATIONARY, {"kind": kind, "at_s": 5, "duration_s": 2, "by_mm": [1, -2, 3]}
    )
    assert path[[500, 600, 700, -1]] == pytest.approx(np.outer([0, 0.5, 1, 1], [1, -2, 3]))


def test_cough_is_fast_and_transient():
    height = simulate_path_mm(STATIONARY, {"kind": "cough", "at_s": 5})[:, 2]
    assert np.abs(np.diff(height)).max() * 100 > 100  # mm/s
    assert np.delete(height, slice(500, 620)) == pytest.approx(0)


@pytest.mark.parametrize(("level", "height_mm"), [("exhale", 3.75), ("inhale", -6.25)])
def test_breath_hold_keeps_target_at_configured_level(level, height_mm):
    held = simulate_path_mm(REGULAR, {"kind": "breath-hold", "at_s": 10, "level": level})[
        1100:2500, 2
    ]
    assert held == pytest.approx(height_mm, abs=0.6)


def test_belly_breathing_is_deeper_with_less_transverse_motion():
    path = simulate_path_mm(REGULAR, {"kind": "pattern-change", "at_s": 10})
    assert np.ptp(path[2000:], axis=0) == pytest.approx([1, 2.1, 13], rel=1e-3)


@pytest.fixture
def write_trace(tmp_path):
    def write_trace(header, *columns, times_s=np.arange(300) / 10, **options):  # noqa: B008
        wave = np.sin(2 * np.pi * times_s / 5)
        table = np.column_stack([times_s, *(amplitude_mm * wave for amplitude_mm in columns)])
        np.savetxt(tmp_path / "t.csv", table, delimiter=",", header=header, comments="")
        return {"kind": "trace", "file": tmp_path / "t.csv", **options}

    return write_trace


def test_trace_moves_target_along_configured_axes(write_trace):
    iec = write_trace("time_s,x_mm,y_mm,z_mm", 1, 6, 2, axes="LSA")
    assert simulate_path_mm(iec, duration_s=20)[125] == pytest.approx([1, -2, 6], rel=0.01)
    belt = write_trace("time_s,amplitude_mm", 5, axes="I")
    assert simulate_path_mm(belt, duration_s=20)[125] == pytest.approx([1, -1.5, -5], rel=0.01)


def test_anatomical_column_names_constrain_or_supply_axes(write_trace):
    expected_mm = simulate_path_mm(
        write_trace("time_s,x_mm,y_mm,z_mm", 6, 2, 1, axes="SAR"), duration_s=20
    )
    for header, axes in ("SI_mm,AP_mm,LR_mm", "SAR"), ("S_mm,A_mm,R_mm", None):
        breathing = write_trace(f"time_s,{header}", 6, 2, 1, axes=axes)
        np.testing.assert_array_equal(simulate_path_mm(breathing, duration_s=20), expected_mm)


@pytest.mark.parametrize(
    ("header", "axes", "message"),
    [
        ("SI_mm,AP_mm,LR_mm", "LPS", "contradicts .* S or I, then A or P, then L or R"),
        ("Right (mm),Anterior (mm),Superior (mm)", "LPS", "contradicts .* as in RAS"),
        ("SI_mm,AP_mm,LR_mm", None, "Set `axes` to S or I, then"),
        ("z_mm", None, "Set `axes` to I if"),
        ("AP_mm", "I", "named as AP motion"),
    ],
)
def test_trace_with_contradicting_or_missing_axes_is_rejected(write_trace, header, axes, message):
    breathing = write_trace(f"time_s,{header}", *[1] * len(header.split(",")), axes=axes)
    with pytest.raises(InputError, match=message):
        simulate_path_mm(breathing, duration_s=20)


def test_trace_setup_ignores_later_samples(write_trace, tmp_path):
    breathing = write_trace("time_s,z_mm", 5, axes="S")
    before = simulate_path_mm(breathing, duration_s=20)
    with (tmp_path / "t.csv").open("a") as file:
        file.writelines(f"{time_s / 10},25\n" for time_s in range(300, 900))
    assert simulate_path_mm(breathing, duration_s=20) == pytest.approx(before)


def test_trace_is_rejected_if_too_short_gapped_or_too_large(write_trace):
    with pytest.raises(InputError, match=r"lasts 29\.9 s"):
        simulate_path_mm(write_trace("time_s,z_mm", 5, axes="S"), duration_s=40)
    gapped = write_trace("time_s,z_mm", 5, axes="S", times_s=np.r_[0:100, 130:300] / 10)
    with pytest.raises(InputError, match=r"no samples from 9\.9 to 13\.0 s"):
        simulate_path_mm(gapped, duration_s=20)
    with pytest.raises(InputError, match="phantom allows"):
        simulate_path_mm(write_trace("time_s,z_mm", 90, axes="S"), duration_s=20)
