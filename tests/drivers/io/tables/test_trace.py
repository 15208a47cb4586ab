"""Tests of the breathing trace reader."""

import re
from datetime import datetime, timedelta

import numpy as np
import pytest

import hil
from hil_drivers.core.errors import InputError
from hil_drivers.io.tables.trace import TraceOptions, read_trace

RPM = """[Header]
Data_layout=amplitude,phase,timestamp,validflag,ttlin,mark,ttlout
Scale_factor=10.0
[Data]
0.1,3.0,7000,0,1,,0
0.1,3.1,7250,-1,1,P,0
-0.2,3.2,7500,-2,1,,0
"""
MARKERS = """"Frame";"Timestamp";"x";"y";"z"
5994;99900;1,5;2;3
6000;1e+05;1,5;2;3
6006;100,1;1,5;2;3
6012;100200;1,5;2;3
6018;100300;1,5;2;3
0;0;0;0;0
"""
POSITIONS_1D, POSITIONS_3D = [[1], [-2]], [[1, 2, 3], [4, 5, 6]]
WAVE_MM = (40 + 5 * np.sin(np.arange(60) / 3)).round(3)


def write_and_read_trace(directory, text, **options):
    (directory / "trace.txt").write_text(text, encoding="utf-8")
    return read_trace(directory / "trace.txt", TraceOptions(**options))


@pytest.mark.parametrize(
    ("text", "options", "positions_mm"),
    [
        ("time_s,x_mm,y_mm,z_mm\n3,1,2,3\n3.5,4,5,6", {}, POSITIONS_3D),
        ("z_mm,time_s,x_mm,y_mm\n3,3,1,2\n6,3.5,4,5", {}, POSITIONS_3D),
        ("t_s,si_mm,ap_mm,lr_mm,note\n3,1,2,3,a\n3.5,4,5,6,b", {}, POSITIONS_3D),
        ("Time (ms);Amplitude [cm]\n0;0,1\n500;-0,2", {}, POSITIONS_1D),
        ("Time (s)  Amplitude (mm)\n0  1\n0.5  -2", {}, POSITIONS_1D),
        ("Time,Amplitude\nms,mm\n0,1\n500,-2", {}, POSITIONS_1D),
        ("time_s,x_mm,speed_mm_s\n0,1,9\n0.5,-2,9", {}, POSITIONS_1D),
        ("time,x\n0,0.001\n500,-0.002", {"time_unit": "ms", "unit": "m"}, POSITIONS_1D),
        ("0 1\n0.5 -2", {"time_unit": "s", "unit": "mm"}, POSITIONS_1D),
        ("1\n-2", {"rate_hz": 2, "unit": "mm"}, POSITIONS_1D),
        ("Depth in cm\n0,1\n-0,2", {"rate_hz": 2}, POSITIONS_1D),
        ("time_s,a_mm,b_mm\n0,9,1\n0.5,9,-2", {"columns": "B"}, POSITIONS_1D),
        ("time_s,a_mm,b_mm\n0,9,1\n0.5,9,-2", {"columns": 2}, POSITIONS_1D),
        ("0 1 2 3 9 9 9\n0.5 4 5 6 9 9 9", {}, POSITIONS_3D),
        ("Patient 12\nDepth, cm\n0,1\n-0,2", {"rate_hz": 2}, POSITIONS_1D),
        ("z;y;x;Timestamp;Frame;note\n3;2;1;0;0;a\n6;5;4;500;30;b", {}, POSITIONS_3D),
        (RPM, {}, POSITIONS_1D),
        ("Time (10 ms),Amplitude (0.1 mm)\n0,10\n50,-20", {"unit": "mm"}, POSITIONS_1D),
        ("Time (10 ms) Amplitude (0.1 mm)\n0 10\n50 -20", {}, POSITIONS_1D),
        ("Time,Amplitude\n10 ms,0.1 mm\n0,10\n50,-20", {}, POSITIONS_1D),
        ("Time (s),Amplitude (0.1 mm)\ns,mm\n0,10\n0.5,-20", {}, POSITIONS_1D),
        ("time_s,dx_mm,dy_mm,dz_mm\n3,1,2,3\n3.5,4,5,6", {}, POSITIONS_3D),
        ("R,A,S\n1,2,3\n4,5,6", {"rate_hz": 2, "unit": "mm"}, POSITIONS_3D),
        ("time_s,S,A,R\n0,3,2,1\n0.5,6,5,4", {"unit": "mm", "columns": "R,A,S"}, POSITIONS_3D),
        ("Compute time (ms),Time (s),x_mm\n40,0,1\n40,0.5,-2", {}, POSITIONS_1D),
        ("sent_s,time_ms,time_s,x_mm\n0,0,0,1\n.5,9,9,-2", {"time_column": "sent"}, POSITIONS_1D),
        ("time,x_mm\n59:59.9,1\n00:00.4,-2", {}, POSITIONS_1D),
        ("time,x_mm\n10:00:00,NaN\n10:00:00.5,1\n10:00:01,-2", {}, POSITIONS_1D),
        (
            "time,x_mm\n2026-03-29T01:59:59.5+01:00,1\n2026-03-29T03:00:00+02:00,-2",
            {},
            POSITIONS_1D,
        ),
        ("time x_mm\n2026-03-04 10:00:00.0 1\n2026-03-04 10:00:00.5 -2", {}, POSITIONS_1D),
        ("Datum;Zeit;Weg [mm]\n4.3.26;10:00:00,0;1\n4.3.26;10:00:00,5;-2", {}, POSITIONS_1D),
        ("10:00:00:000,1\n10:00:00:500,-2", {"unit": "mm"}, POSITIONS_1D),
    ],
)
def test_read_trace_converts_each_layout_to_seconds_and_mm(tmp_path, text, options, positions_mm):
    trace = write_and_read_trace(tmp_path, text, **options)
    assert trace.times_s.tolist() == [0, 0.5]
    np.testing.assert_allclose(trace.positions_mm, positions_mm)


def test_optical_markers_are_timed_by_frame_counter(tmp_path):
    trace = write_and_read_trace(tmp_path, MARKERS)
    assert trace.times_s == pytest.approx([0, 0.1, 0.2, 0.3, 0.4])
    assert (trace.positions_mm.tolist(), trace.skipped_row_count) == ([[1.5, 2, 3]] * 5, 1)


def test_hexamotion_is_sampled_at_50_hz(tmp_path):
    trace = write_and_read_trace(tmp_path, "trajectory\n1\t2\t3\n4\t5\t6")
    assert (trace.times_s.tolist(), trace.positions_mm.tolist()) == ([0, 0.02], POSITIONS_3D)


@pytest.mark.parametrize("gap", ["NaN", "#N/A", '""'])
def test_missing_sample_does_not_shift_later_times(tmp_path, gap):
    trace = write_and_read_trace(tmp_path, f"x_mm\n1\n2\n{gap}\n3\n4\n5\n", rate_hz=1)
    assert (trace.times_s.tolist(), trace.skipped_row_count) == ([0, 1, 3, 4, 5], 1)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("time,x_mm\n0,1\n1,2", {}, "set `time_unit`"),
        ("time_s,x\n0,1\n1,2", {}, "set `unit`"),
        ("x_mm\n1\n2", {}, "set `rate_hz`"),
        ("Frame,Timestamp,x,y,z\n1,0.1,1,2,3\n2,0.2,1,2,3", {}, "set `time_unit`"),
        ("time_s,x_mm,y_mm\n0,1,1\n1,2,2", {}, "set `columns` .* x_mm, y_mm"),
        ("time_s,x_mm\n0,1\n1,2", {"columns": "y"}, "set `columns`"),
        ("0 1 2\n1 2 1\n2 1 2", {"rate_hz": 1, "unit": "mm"}, "set `columns`"),
        ("time_s,x_mm\n0,1\n1,2", {"unit": "cm"}, "in mm but `unit` is cm"),
        ("time_s,x_mm\n0,1\n1,2", {"rate_hz": 2}, "1 Hz but `rate_hz` is 2"),
        ("time_min,x_mm\n0,1\n1,2", {"time_unit": "s"}, "is in min"),
        ("time_s,x_mm\n0,1\n2,2\n1,3", {}, "line 4: '1' .* not later"),
        ("time_s,x_mm\n0,1\n0,2\n1,3\n1,4", {}, "line 3: .* 2 of 4 rows; .* more digits"),
        ("time_s,x_mm\n0,1\n,2\n2,3\n3,4", {}, "line 3: '' .* not a time"),
        ("time,x_mm\n10:00:00,1\nnoon,2\n10:00:02,3", {}, "line 3: 'noon' .* not a time"),
        ("time,x_mm\n10:00:05,1\n10:00:04,2", {}, "line 3: .* not later"),
        ("time_s,time_ms,x_mm\n0,0,1\n1,9,2", {}, "set `time_column` .* time_s, time_ms"),
        ("time_s,x_mm\n0,1\n1,2", {"time_column": 5}, "`time_column` is 5"),
        ("time_s,pos_mm,sd_mm,target_mm\n0,1,1,1\n1,2,1,2", {}, "set `columns`"),
        ("time_s,x (mm x 10)\n0,1\n1,2", {"unit": "mm"}, "ambiguous factor"),
        ("time_s,x_mm\ns,cm\n0,1\n1,2", {}, "in mm, but the row of units has cm"),
        ("time_s,x_mm\n0,1\n1,2", {"amplitude_mm": 5}, "in mm, and `amplitude_mm`"),
        ("time_s,belt\n0,1\n1,1", {"amplitude_mm": 5}, "signal is constant"),
        ("time_s,x_mm,valid\n0,1,1\n1,2,7", {}, "line 3: '7' .* not a flag"),
        ("time_s,x_mm\n0,1\n100,2", {}, "time step is 100 s"),
        ("time_s,x_mm\n0,1\n1,-9999", {}, "span 10000 mm"),
        ("x_mm\n1\n2\n\n3", {"rate_hz": 1}, "line 5: .* follows an empty line"),
        ("time_s,x_mm\n0,1", {}, "1 complete sample"),
        (RPM.replace("Scale", "Other"), {}, "needs a Scale_factor"),
    ],
)
def test_read_trace_rejects_invalid_table_or_options(tmp_path, text, options, message):
    with pytest.raises(InputError, match=f"trace.txt: .*{message}"):
        write_and_read_trace(tmp_path, text, **options)


def format_rows(header, *columns):
    return "\n".join([header, *(",".join(map(str, row)) for row in zip(*columns, strict=True))])


@pytest.mark.parametrize(
    "stamp_format",
    [
        "%Y-%m-%dT%H:%M:%S.%fZ",
        "%d.%m.%Y %H:%M:%S.%f",
        "%m/%d/%y %I:%M:%S.%f %p",
        "%d %b %Y %X.%f",
        "%H:%M:%S.%f",
        "%M:%S.%f",
    ],
)
def test_random_clock_times_are_exact_across_noon_and_midnight(tmp_path, stamp_format):
    rng = np.random.default_rng(0)
    for hour in 0, 11, 12, 23:
        times_ms = np.r_[0, rng.integers(1, 900, 59).cumsum()]
        start = datetime(2026, 12, 31, hour, 59, 50)
        stamps = [f"{start + timedelta(milliseconds=int(ms)):{stamp_format}}" for ms in times_ms]
        trace = write_and_read_trace(tmp_path, format_rows("time,x_mm", stamps, WAVE_MM))
        np.testing.assert_array_equal(trace.times_s, times_ms / 1000)


@pytest.mark.parametrize(
    ("name", "valid", "invalid"),
    [
        ("valid", 1, 0),
        ("Is Valid", "TRUE", "FALSE"),
        ("marker1_tracked", "1.00", "0.00"),
        ("lost", "", "yes"),
        ("Status", "OK", "Missing"),
        ("validflag", 0, -1),
    ],
)
def test_randomly_flagged_rows_become_gaps(tmp_path, name, valid, invalid):
    is_valid = np.r_[True, np.random.default_rng(0).random(59) > 0.2]
    columns = WAVE_MM * is_valid, [valid if flag else invalid for flag in is_valid], [0] * 60
    text = format_rows(f"time_s,marker1_mm,{name},marker2_valid", range(60), *columns)
    trace = write_and_read_trace(tmp_path, text)
    np.testing.assert_array_equal(trace.times_s, np.flatnonzero(is_valid))
    np.testing.assert_array_equal(trace.positions_mm[:, 0], WAVE_MM[is_valid])


@pytest.mark.parametrize(("code", "count"), [(-999, 1), (-99, 25), (0, 25), (-3.7e28, 1), (412, 1)])
def test_sentinel_is_refused_with_its_line(tmp_path, code, count):
    values = WAVE_MM.copy()
    values[10 : 10 + count] = code
    with pytest.raises(InputError, match=r"line 12: .* far from the other positions"):
        write_and_read_trace(tmp_path, format_rows("time_s,x_mm", range(60), values))


@pytest.mark.parametrize(
    "values",
    [
        np.r_[0, WAVE_MM - 34],
        np.r_[99, WAVE_MM + 59],
        np.repeat([0, 10, 0], 20),
        np.r_[np.zeros(600), 10:80:10, 60:0:-10],
    ],
    ids=["starts-at-zero", "passes-99", "square-wave", "deep-breath"],
)
def test_plausible_values_are_not_sentinels(tmp_path, values):
    trace = write_and_read_trace(tmp_path, format_rows("x_mm", values), rate_hz=1)
    np.testing.assert_array_equal(trace.positions_mm[:, 0], values)


def test_repeated_time_keeps_first_row_and_is_counted(tmp_path):
    trace = write_and_read_trace(tmp_path, format_rows("time_s,x_mm", [0, *range(59)], WAVE_MM))
    assert trace.skipped_row_count == 1
    np.testing.assert_array_equal(trace.positions_mm[:, 0], np.delete(WAVE_MM, 1))


@pytest.mark.parametrize("title", ["DOE^JOHN MRN123", "Doe, John", "DOE 1234567", "John Doe S"])
@pytest.mark.parametrize("rows", ["1\n2\n1\n", "0 1\n1 2\n2 1\n", "0,1.5\n1,2.5\n2,1.5\n"])
def test_inspect_never_quotes_a_title(tmp_path, title, rows):
    (path := tmp_path / "trace.txt").write_text(f"{title}\n{rows}")
    for kind in "trace", "track", "delays", "elements":
        try:
            output = str(hil.inspect(path, kind=kind))
        except InputError as error:
            output = str(error).removeprefix(str(path))
        assert not re.search(r"\bdoe\b|john", output, re.IGNORECASE)


def test_control_characters_in_a_header_are_masked(tmp_path):
    trace = write_and_read_trace(tmp_path, "time_s,a\x1b[2J\x9b_mm\n0,1\n1,2")
    assert trace.format_details["Position from"] == "column a?[2J?_mm in mm"


def test_inspect_describes_adc_counts_as_arbitrary_units(tmp_path):
    (path := tmp_path / "belt.csv").write_text(format_rows("time_s,belt", range(60), 300 * WAVE_MM))
    assert "breathing.amplitude_mm" in hil.inspect(path).needs
