"""Tests of the estimators, predictors and geometry in a program that imports only `hil`."""

import re
from pathlib import Path

import numpy as np
import pytest

import hil

API_PAGE = (Path(__file__).parents[3] / "docs/api.md").read_text(encoding="utf-8")
SAGITTAL = hil.SliceGeometry((2, 1), (5, 6, 7), hil.get_direction_vectors("IP"))
FRAME = hil.Frame(0, 10, np.zeros((20, 30)), SAGITTAL)


def test_documented_loop_forecasts_the_known_motion(make_sheet, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_sheet().save_cine(tmp_path / "cine.npz")
    exec(re.findall(r"```python\n(.*?)```", API_PAGE, re.DOTALL)[1], variables := {})
    forecast_px = variables["frame"].geometry.to_pixel(variables["forecast"].position_mm)
    assert forecast_px == pytest.approx([30, 20], abs=0.1)  # at 24 s, after six whole periods
    assert [path.name for path in tmp_path.iterdir()] == ["cine.npz"]


def test_predictor_extrapolates_samples_without_images():
    predictor = hil.create_predictor("linear")
    for index in range(3):
        predictor.observe(hil.Estimate.from_sample(index * 10**8, (index, 0, -2 * index)))
    assert predictor.at(5 * 10**8).position_mm == pytest.approx([5, 0, -10])


def test_estimate_from_a_position_moves_everything_rigidly():
    prescription = hil.Prescription(FRAME, [(4, 5), (8, 9)], [(3, 4), (3, 6), (5, 5)])
    estimate = hil.Estimate.from_position(FRAME, prescription, (5, 6 + 8, 7 - 2 * 6), 0.9)
    assert (estimate.acquired_ns, estimate.confidence) == (10, 0.9)
    assert estimate.position_mm == pytest.approx(SAGITTAL.to_patient((6, 8)))
    assert estimate.points_px.tolist() == [[6, 8], [10, 12]]
    assert estimate.contour_px(prescription).tolist() == [[5, 7], [5, 9], [7, 8]]
    assert estimate.field().shape == (2, 20, 30)
    assert estimate.field()[:, 19, 29].tolist() == [2, 3]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hil.create_estimator("direct_pca"), "did you mean direct-pca"),
        (lambda: hil.create_estimator("truth"), "unknown kind"),
        (lambda: hil.create_predictor(memory=60), "did you mean memory_s"),
        (lambda: hil.read_frames("absent.npz"), "absent.npz"),
        (lambda: hil.Prescription(FRAME, (4, 5)), r"`points_px` must have the shape \(n, 2\)"),
        (lambda: hil.Estimate.from_sample(0, (4, 5)), r"must be \(x, y, z\)"),
    ],
)
def test_invalid_input_raises_input_error_with_cause(call, message):
    with pytest.raises(hil.InputError, match=message):
        call()
