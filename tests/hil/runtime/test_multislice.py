"""Tests of whole runs on multi-slice acquisitions, simulated and recorded."""

import json

import h5py
import numpy as np
import pytest

import hil
from hil.studies.reproduction.manifold import study

SHORT_RUN = {"learning__duration_s": 100, "duration_s": 30}


def test_forecast_volume_meets_its_limits(run_scenario, get_failed_checks, read_csv_rows):
    result = run_scenario("multislice-mlc", **SHORT_RUN | {"duration_s": 45}, report=True)
    assert not get_failed_checks(result) & {"latency", "dice_3d", "centroid"}
    assert result.metrics["relearning_attempts"] == 1
    assert result.metrics["frames_dropped"] == 0  # relearning does not block the loop
    assert [row["slice"] for row in read_csv_rows(result.folder / "frames.csv")[:6]] == list(
        "024681"
    )
    with h5py.File(result.folder / "run.h5") as file:
        assert file["forecast/dice_3d"][:].mean() == pytest.approx(result.metrics["dice_3d"])
        assert len(file["slice_views"]) == 10


def test_zero_order_hold_of_true_volume_matches_rigid_sphere(run_scenario):
    breathing = {"kind": "sinusoid", "amplitude_mm": 5, "period_s": 4}
    truth = {"estimator__kind": "truth", "predictor__kind": "hold", "breathing": breathing}
    metrics = run_scenario(
        "multislice-mlc", learning__duration_s=30, duration_s=24, **truth
    ).metrics
    expected_error_mm = 2 * 5 * np.sin(np.pi * 0.33 / 4) * 2 / np.pi
    assert metrics["centroid_mm_mean"] == pytest.approx(expected_error_mm, rel=0.03)
    assert metrics["dice_3d"] == pytest.approx(1 - 0.75 * expected_error_mm / 15, abs=0.005)


def test_through_plane_shift_is_tracked(run_scenario, read_csv_rows):
    shift = {"kind": "bulk-shift", "at_s": 112, "by_mm": [2, 0, 0]}
    result = run_scenario("multislice-mlc", **SHORT_RUN, events=[shift])
    left_mm = np.array(
        [float(row["x_mm"]) for row in read_csv_rows(result.folder / "frames.csv")[:-1]]
    )
    assert left_mm[345:].mean() - left_mm[:330].mean() == pytest.approx(2, abs=0.6)


def test_paper_estimator_and_predictor_run_in_closed_loop(run_scenario):
    paper = {"estimator__kind": "manifold-paper", "predictor__kind": "manifold-paper"}
    assert (
        0.85
        < run_scenario("multislice-mlc", **SHORT_RUN | {"duration_s": 15}, **paper).metrics[
            "dice_3d"
        ]
        < 0.93
    )


@pytest.fixture
def stack_settings(make_sheet, tmp_path):
    """Return settings for three simultaneous slices, saved out of order. mask.npy covers two."""
    sheet = make_sheet(duration_s=40)
    images = sheet.render_images()
    frames = np.stack([images, images**1.2, images**0.8], axis=1)
    np.savez(
        tmp_path / "stack.npz",
        frames=frames,
        times_s=sheet.times_s,
        pixel_mm=2,
        slice_mm=[12, 0, 24],
    )
    mask = np.zeros(frames.shape[1:], bool)
    mask[:2, 26:35, 16:25] = True
    np.save(tmp_path / "mask.npy", mask)
    return {
        "scanner": {"file": tmp_path / "stack.npz", "orientation": "sagittal"},
        "reference__file": sheet.save_track(tmp_path / "track.csv"),
        "estimator__kind": "manifold",
        "learning__duration_s": 20,
    }


def test_simultaneous_slices_are_processed_round_robin(run_scenario, stack_settings, read_csv_rows):
    result = run_scenario("recorded-hifu", **stack_settings, target__slice=0)
    assert [row["slice"] for row in read_csv_rows(result.folder / "frames.csv")[:4]] == list("0120")
    assert result.metrics["error_mm_rms"] < 0.4


def test_multislice_mask_is_scored_in_plane(run_scenario, stack_settings, tmp_path):
    result = run_scenario(
        "recorded-hifu", **stack_settings, target={"slice": 1, "file": tmp_path / "mask.npy"}
    )
    assert result.metrics["error_mm_rms"] < 0.4


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "Set target.slice to the target's"),
        ({"target": {"slice": 0, "frame": 0}}, "shows another slice"),
        ({"target__slice": 0, "estimator__kind": "direct-pca"}, "Set estimator.kind=manifold"),
        ({"target__slice": 0, "predictor__kind": "manifold-paper"}, "Give a mask as target.file"),
        ({"target__slice": 0, "learning__duration_s": 3}, "5 frames of a slice"),
    ],
)
def test_invalid_stack_settings_raise_input_error(run_scenario, stack_settings, settings, message):
    with pytest.raises(hil.InputError, match=message):
        run_scenario("recorded-hifu", **stack_settings | settings)


def test_reproduce_manifold_ranks_methods_as_published(tmp_path, monkeypatch):
    monkeypatch.setattr(study, "LEARNING_S", 80)  # the paper learns for 333 s
    result = hil.reproduce("manifold", subjects=2, duration_s=20, out=tmp_path)
    error_mm = result.metrics["centroid_2d_mm"]
    assert error_mm["hil's default"] < error_mm["the paper's method"] < error_mm["AR"]
    assert error_mm["image similarity"] < error_mm["none"] < error_mm["extrapolation"]
    assert len(json.loads((tmp_path / "summary.json").read_text())["claims"]) == 6
    assert (tmp_path / "report.html").read_text().count("data:image/png") == 3


def test_corrupt_frame_is_not_the_reference_of_an_adjacent_slice(run_scenario):
    faults = [{"kind": "corrupt-frames", "at_s": 0, "duration_s": 0.5}]
    assert (
        run_scenario("multislice-mlc", learning__duration_s=80, faults=faults).metrics["dice_3d"]
        > 0.9
    )
