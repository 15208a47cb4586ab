"""Tests that the live view's samples agree with the record, and of its image geometry."""

from collections import defaultdict

import numpy as np
import pytest

import hil
from hil.metrics.timeline import sample_timeline
from hil.reports.live_view.hifu import HifuView
from hil.reports.live_view.mlc import MlcView
from hil.reports.live_view.planes import (
    compute_contour_mm,
    compute_section_mm,
    create_plane_drawing,
)
from hil.reports.live_view.sampler import LoopSampler
from hil_controllers.estimation.interface import SliceContour
from hil_drivers.geometry.slices import SliceGeometry, get_direction_vectors
from hil_drivers.geometry.volume import Volume, extrude_contours

SHORT = {"learning.duration_s": 4, "duration_s": 3}
SQUARE_PX = np.array([[4.0, 4], [8, 4], [8, 8], [4, 8]])


def sample_run(scenario, overrides, view_class=HifuView):
    """Return the run, each time series as (times in ns, values), and the page's last state."""
    chunks, state = defaultdict(list), {}
    with hil.ClosedLoop(scenario, SHORT | overrides) as loop:
        sampler = LoopSampler(loop.components, view_class(loop.scenario, loop.components))
        loop.subscribe(sampler.store_event)
        while not loop.is_finished:
            loop.run_until(loop.now_ns + 170_000_000)
            state |= (update := sampler.create_update(loop.phase)).state
            for source, (times_s, values) in update.series.items():
                chunks[source].append([np.rint(times_s * 1e9), values])
    return loop.recorded_run, {name: np.hstack(rows) for name, rows in chunks.items()}, state


def assert_distances_match_record(run, series, tolerance_mm):
    time_ns, distances_mm = series["distance_on"]
    timeline = sample_timeline(run.record, time_ns.astype(np.int64))
    expected_mm = np.where(timeline.beam_on, timeline.error_mm, np.nan)
    assert np.isfinite(distances_mm).sum() > 30
    np.testing.assert_allclose(distances_mm, expected_mm, atol=tolerance_mm)


def test_error_of_a_slow_device_includes_its_held_focus():
    overrides = {"device.update_rate_hz": 10, "predictor.kind": "hold"}
    run, series, _ = sample_run("liver-hifu", overrides)
    assert_distances_match_record(run, series, 0.005)
    rms_mm = np.sqrt(np.nanmean(series["distance_on"][1] ** 2))
    assert rms_mm == pytest.approx(run.result.metrics["error_mm_rms"], rel=0.05)


def test_latency_and_holds_match_the_record_through_a_stall():
    fault = {"kind": "stalled-processor", "at_s": 6, "duration_s": 0.5}
    run, series, state = sample_run("liver-hifu", {"faults": [fault]})
    metrics = run.result.metrics
    assert series["superseded"].shape[1] == metrics["frames_dropped"] > 0
    assert series["superseded"][1].max() == pytest.approx(metrics["latency_ms_max"])
    stale_s = sum(end - start for start, end, name in state["status"]["holds"] if name == "stale")
    assert stale_s == pytest.approx(metrics["held_stale_s"], abs=0.002)
    assert series["duty_cycle"][1].mean() == pytest.approx(100 * metrics["duty_cycle"], abs=3)


def test_mlc_error_and_leaves_match_the_record():
    run, series, state = sample_run("liver-mlc", {}, MlcView)
    assert_distances_match_record(run, series, 0.05)
    for side in ("under", "over"):
        expected_cm2 = run.result.metrics[f"exposure_{side}_cm2"]
        assert np.nanmean(series[side][1]) == pytest.approx(expected_cm2, rel=0.05)
    quads = state["leaves"]["columns"]["exposed"]
    area_mm2 = (quads["right"] - quads["left"]) @ (quads["top"] - quads["bottom"])
    assert area_mm2 == pytest.approx(np.pi * 15**2, rel=0.15)
    assert np.isnan(series["beam_1"][1]).all()  # the beam enters from anterior, so it has no depth
    assert np.isfinite(series["beam_2"][1][-1])


def test_temperatures_match_the_record():
    run, series, _ = sample_run("liver-ablation", {"duration_s": 1.5})
    heat = run.record.heat
    np.testing.assert_array_equal(series["measured_rise"][1], heat.measured_c[heat.trusted])
    np.testing.assert_array_equal(series["true_rise"], [heat.time_ns, heat.voxel_c])
    assert series["setpoint"][1][-1] == pytest.approx(heat.wanted_c[-1])
    assert series["power"][1].max() > 1


def test_recording_without_a_reference_has_no_target_series(make_sheet, tmp_path):
    cine = make_sheet(duration_s=9).save_cine(tmp_path / "cine.npz")
    overrides = {"scanner.file": cine, "scanner.orientation": "sagittal", "predictor.kind": "hold"}
    _, series, state = sample_run("recorded-hifu", overrides | {"target.point_px": [30, 20]})
    assert not [name for name in series if name.startswith("target")]
    assert "target" not in state["plane 0"]["columns"]
    # The sheet's speed is 5.8 mm/s RMS, and a held estimate is about 220 ms old.
    assert np.sqrt(np.nanmean(series["distance_on"][1] ** 2)) == pytest.approx(1.3, abs=0.35)


@pytest.mark.parametrize("seed", range(5))
def test_section_of_a_sphere_is_a_circle_in_any_plane(seed):
    rng = np.random.default_rng(seed)
    polar, azimuth = np.meshgrid(np.linspace(0, np.pi, 33), np.arange(48) / 48 * 2 * np.pi)
    ring = np.sin(polar) * [np.cos(azimuth), np.sin(azimuth)]
    sphere = Volume(10 * np.array([*ring, np.cos(polar)]).T)
    axes = np.linalg.qr(rng.standard_normal((3, 3)))[0]
    section_mm = compute_section_mm(sphere, SliceGeometry((1, 1), 6 * axes[2], axes[:2]))
    length_mm = np.nansum(np.linalg.norm(np.diff(section_mm, axis=0), axis=1))
    assert length_mm == pytest.approx(2 * np.pi * 8, rel=0.01)
    assert np.nanmax(np.abs(section_mm @ axes[2] - 6)) < 1e-9
    assert not compute_section_mm(sphere, SliceGeometry((1, 1), 11 * axes[2], axes[:2])).size


def test_section_across_a_slab_includes_its_end_faces():
    coronal = SliceGeometry((1, 1), np.zeros(3), get_direction_vectors("IL"))
    slab = extrude_contours(coronal, [SQUARE_PX], np.zeros(1), 10)
    sagittal = SliceGeometry((1, 1), np.array([5.0, 0, 0]), get_direction_vectors("IP"))
    steps_mm = np.diff(compute_section_mm(slab, sagittal), axis=0)
    assert np.nansum(np.linalg.norm(steps_mm, axis=1)) == pytest.approx(2 * (4 + 10))


def test_second_plane_has_its_own_contour_shape_and_directions(make_estimate):
    def make_frame(letters, shape, index, origin_mm=(0.0, 0, 0)):
        geometry = SliceGeometry((2, 3), np.array(origin_mm), get_direction_vectors(letters))
        return hil.Frame(index, 0, np.ones(shape), geometry, index)

    others = [SliceContour(make_frame("IP", (20, 10), 1), SQUARE_PX)]
    prescription = hil.Prescription(make_frame("IL", (16, 16), 0), np.zeros((1, 2)), None, others)
    moved = make_frame("IP", (20, 10), 1, origin_mm=(7.0, 0, 0))  # along its normal
    contour_mm = compute_contour_mm(moved, make_estimate(0, (7, 3, -2)), prescription)
    drawing = create_plane_drawing(moved, "", {"contour": contour_mm}, np.zeros(3))
    assert (drawing["title"], drawing["directions"]) == ("sagittal", ["P", "S"])
    assert drawing["image"]["bounds_mm"] == (-1.5, 1, 30, 40)
    assert drawing["columns"]["contour"]["x"].tolist() == [15, 15, 27, 27, 15]
    assert drawing["columns"]["contour"]["y"].tolist() == [-10, -18, -18, -10, -10]
