"""Tests of the reference track reader."""

import numpy as np
import pytest

from hil_drivers.core.errors import InputError
from hil_drivers.io.cine.reader import Cine
from hil_drivers.io.tables.track import read_track

CINE = Cine(np.zeros((3, 16, 40)), np.array([0, 0.2, 0.4]), (1, 1), None, None, None, None, "")
GAP = [np.nan, np.nan]


def write_and_read_track(directory, text):
    (directory / "track.csv").write_text(text)
    return read_track(directory / "track.csv", CINE)


def test_read_track_sorts_points_and_fills_gaps_with_nan(tmp_path):
    rows = "0,0,7,1.5,30\n0,0,2,,\n2,0.4,7,NaN,5\n2,0.4,2,3,4.5\n"
    track = write_and_read_track(tmp_path, "frame,time_s,point,row_px,col_px\n" + rows)
    assert track.point_ids == (2, 7)
    np.testing.assert_array_equal(track.points_px, [[GAP, [1.5, 30]], [GAP, GAP], [[3, 4.5], GAP]])


@pytest.mark.parametrize(
    "text", ["COL_PX,Frame,Row_px\n30,1,2.5", "Time (s);Row [px];Col [px]\n0,21;2,5;30"]
)
def test_read_track_accepts_frame_or_time_column(tmp_path, text):
    track = write_and_read_track(tmp_path, text)
    assert track.point_ids == (0,)
    np.testing.assert_array_equal(track.points_px[:, 0], [GAP, [2.5, 30], GAP])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("frame,x,y\n0,1,1", "the columns are frame, x, y"),
        ("frame,row_px,col_px,Row_px\n0,1,1,1", "more than one column row_px"),
        ("frame,row_px,col_px\n3,1,1", "line 2: '3' .* outside frames 0 to 2"),
        ("frame,row_px,col_px\n0.5,1,1", "not an integer"),
        ("frame,row_px,col_px\n0,30,1", "'30' in column row_px is outside the image"),
        ("frame,row_px,col_px\n0,1,1\n0,2,2", "line 3: .* repeats a frame"),
        ("frame,row_px,col_px\n0,,", "every row is a gap"),
        ("frame,time_s,row_px,col_px\n1,0,1,1\n2,0.2,1,1", "not the time of frame 1.*from 0"),
        ("time_s,row_px,col_px\n0.6,1,1", "not the time of frame 2"),
        ("time_s,row_px,col_px\n0.1,1,1", "not the time of frame 0"),
    ],
)
def test_read_track_rejects_invalid_table(tmp_path, text, message):
    with pytest.raises(InputError, match=f"track.csv: .*{message}"):
        write_and_read_track(tmp_path, text)


def test_random_tracks_round_trip_with_flagged_rows_as_gaps(tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(10):
        expected_px = rng.uniform(0, 15, (3, 4, 2))
        is_valid = rng.random((3, 4)) > 0.3
        rows = [
            f"{frame},{point},{row},{col},{is_valid[frame, point]}"
            for frame, point in rng.permutation(list(np.ndindex(3, 4)))
            for row, col in [expected_px[frame, point]]
        ]
        track = write_and_read_track(
            tmp_path, "\n".join(["frame,point,row_px,col_px,valid", *rows])
        )
        expected_px[~is_valid] = np.nan
        np.testing.assert_array_equal(track.points_px, expected_px)
