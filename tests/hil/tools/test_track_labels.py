"""Tests of the masks, scores, confidences and array inputs of `hil.track`."""

import numpy as np
import pytest
from scipy.ndimage import binary_erosion, distance_transform_edt, gaussian_filter

import hil
from hil.cli.app import main
from hil.tools.track.labels import rasterize_contours, score_mask
from hil_drivers.io.cine.mask import find_contours_px

PLUGIN = """
import numpy as np
import hil

class StaticEstimator:
    def learn(self, frames, prescription):
        self.points_px = prescription.points_px

    def update(self, frame):
        points_px = self.points_px + (np.nan if frame.index == 9 else 0)
        field = lambda: np.zeros((2, *frame.image.shape), np.float32)
        state = np.zeros(3), points_px, 0.9, np.zeros(1), field
        extras = {"point_confidences": np.array([0.9, 0.25])}
        return hil.Estimate(frame.acquired_ns, frame.geometry, *state, **extras)
"""


def draw_box(rows, cols, shape=(40, 50)):
    mask = np.zeros(shape, bool)
    mask[slice(*rows), slice(*cols)] = True
    return mask


def test_scores_of_nested_boxes_are_directed_and_in_mm():
    """Each of the 16 boundary pixels of the inner box is 3 rows from the outer box's boundary."""
    inner, outer = draw_box((13, 15), (20, 28)), draw_box((10, 18), (10, 40))
    scores = score_mask(inner, outer, (2, 1))
    assert scores.dice == pytest.approx(2 * 16 / (16 + 240))
    assert (scores.surface_distance_mm, scores.centroid_distance_mm) == (6, 1)
    assert scores.hd95_mm == score_mask(outer, inner, (2, 1)).hd95_mm > 12
    assert score_mask(outer, inner, (2, 1)).surface_distance_mm > 8


@pytest.mark.parametrize("seed", range(5))
def test_scores_match_distance_transform_and_contours_round_trip(seed):
    noise = np.random.default_rng(seed).normal(size=(2, 40, 50))
    mask, label = gaussian_filter(noise, (0, 3, 3)) > 0.03
    edges = [m ^ binary_erosion(m) for m in (mask, label)]
    forward, backward = (distance_transform_edt(~b, (1.5, 2))[a] for a, b in (edges, edges[::-1]))
    scores = score_mask(mask, label, (1.5, 2))
    assert scores.surface_distance_mm == pytest.approx(forward.mean())
    assert scores.hd95_mm == pytest.approx(max(np.quantile(d, 0.95) for d in (forward, backward)))
    regions = [
        rasterize_contours(contour[None], mask.shape)[0] for contour in find_contours_px(mask)
    ]
    assert np.array_equal(np.logical_xor.reduce(regions), mask)


def test_scores_omit_hindsight_and_empty_labels_and_penalise_lost_frames(tmp_path, read_csv_rows):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    mask = draw_box((10, 20), (20, 30))
    labels = np.array([np.roll(mask, shift, axis=0) for shift in [9] * 5 + [0, 2, 0, 0, 0]])
    labels[7:9] = False
    tracks = hil.track(
        np.random.default_rng(0).random((10, 40, 50)),
        [(5, 5)],
        mask=mask,
        labels=labels,
        frame_rate_hz=1,
        pixel_mm=2,
        learning_s=5,
        estimator=f"{tmp_path}/plugin.py:StaticEstimator",
        out=tmp_path / "out",
    )
    assert [row["frame"] for row in read_csv_rows(tracks.folder / "scores.csv")] == ["5", "6", "9"]
    assert tracks.metrics["dice_mean"] == pytest.approx((1 + 0.8 + 0) / 3)
    assert tracks.metrics["centroid_distance_mm_mean"] == pytest.approx((0 + 4 + 100) / 3)
    assert np.array_equal(
        np.load(tracks.folder / "masks.npz")["masks"], [mask] * 9 + [mask & False]
    )
    rows = read_csv_rows(tracks.folder / "points.csv")
    assert [row["hindsight"] for row in rows] == ["1"] * 10 + ["0"] * 10
    assert [row["confidence"] for row in rows[-4:]] == ["0.250", "0.900", "0.000", "0.000"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mask": None, "points": [(5, 5)]}, "needs a `mask`"),
        ({"labels": np.ones((9, 40, 50))}, r"`labels`: .*one for each frame, \(10, 40, 50\)"),
        ({"labels": np.arange(20_000).reshape(10, 40, 50)}, "two values"),
        ({"labels": np.full((10, 40, 50), np.nan)}, "two values"),
        ({"cine": [[1, 2], [3]]}, "`cine`: expected a path"),
        ({"cine": np.ones((40, 50))}, r"`cine`: .*\(t, row, col\)"),
        ({"frame_rate_hz": None}, "set `frame_rate_hz`"),
    ],
)
def test_track_rejects_invalid_arrays(changes, message):
    arguments = {"cine": np.ones((10, 40, 50)), "frame_rate_hz": 1, "pixel_mm": 2}
    arguments |= {"mask": draw_box((10, 20), (20, 30)), "labels": np.ones((10, 40, 50))}
    with pytest.raises(hil.InputError, match=message):
        hil.track(**arguments | changes)


def test_trackrad_example_is_scored_from_the_command_line(data_directory, tmp_path, capsys):
    case = data_directory / "cine/trackrad-Z_001"
    options = (
        f"--mask {case}/targets/Z_001_first_label.mha --labels {case}/targets/Z_001_labels.mha"
    )
    assert main(f"track {case} {options} --learning-s 1 --out {tmp_path}".split()) == 0
    assert "2 labelled frames after learning: Dice 0.9" in capsys.readouterr().out
    assert b"DimSize = 10 125 125" in (tmp_path / "masks.mha").read_bytes()
