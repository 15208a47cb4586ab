"""Tables of measured delays, as people save them."""

import numpy as np
import pytest

import hil
from hil_drivers.io.tables.delays import read_delays

RUN_HEADER = "fate,sent_ns,arrived_ns,started_ns,commanded_ns,acted_ns\n"


@pytest.fixture
def write_table(tmp_path):
    def write_table(text):
        (path := tmp_path / "frames.csv").write_text(text, encoding="utf-8")
        return path

    return write_table


@pytest.mark.parametrize(
    "text",
    [
        "delay_ms\n12.5\n8\n30.25\n",
        "\ufeffDelay (ms)\r\n12,5\r\n\r\n8\r\n30,25\r\n",
        "Rig 2\nframe;DELAY_MS;note\n0;12,5;ok\n1;8;ok\n2;30,25;slow\n",
        "time_s,Delay [s]\n0,0.0125\n0.1,0.008\n0.2,0.03025\n",
        "delay (µs)\n12500\n8000\n30250\n",
        "frame,delay_ms\n-,ms\n0,12.5\n1,8\n2,30.25\n",
        "delay_s,delay_ms\n0,12.5\n0,8\n0,30.25\n",
    ],
)
def test_table_variants_give_the_same_delays(text, write_table):
    assert read_delays(write_table(text)).delays_ms == pytest.approx([12.5, 8, 30.25])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("12\n13\n", "has no header"),
        ("delay\n12\n13\n", "has no unit"),
        ("latency_ms\n12\n13\n", "no columns match delay_ms; the columns are latency_ms"),
        ("delay_ms,delay_ms\n1,2\n3,4\n", "2 columns match"),
        ("delay_ms\n12\n-1\n", "line 3: '-1' in column delay_ms is not a delay"),
        ("delay_ms\n12\n60001\n", "line 3: '60001'"),
        ("delay_ms\n12\ntimeout\n13\n", "line 3: 'timeout'"),
        ("frame,delay_ms\n0,nan\n1,nan\n", "there is no delay"),
        (RUN_HEADER + "used,1,2,3,4,5\n", "set `column` to transport_ms"),
    ],
)
def test_invalid_table_is_refused_with_its_cause(text, message, write_table):
    with pytest.raises(hil.InputError, match=message):
        read_delays(write_table(text))


def test_run_directory_gives_the_intervals_of_frames_after_learning(write_table):
    rows = [
        "learning,0,9000000,,,",
        "used,0,1000000,2000000,5000000,9000000",
        "dropped,0,7000000,,,",
        "lost,0,,,,",
    ]
    directory = write_table(RUN_HEADER + "\n".join(rows)).parent
    transport = read_delays(directory, "transport_ms")
    assert (transport.delays_ms.tolist(), transport.skipped_row_count) == ([1, 7], 1)
    assert read_delays(directory, "processing_ms").delays_ms.tolist() == [3]
    assert read_delays(directory, "device_ms").delays_ms.tolist() == [4]


def test_inspect_detects_a_table_of_delays(write_table, tmp_path):
    inspection = hil.inspect(write_table("delay_ms\n1\n2\n9\n"), preview=tmp_path / "preview.png")
    assert (inspection.kind, inspection.facts["Median"]) == ("delays", "2 ms")


@pytest.mark.parametrize(("unit", "unit_ms"), [("s", 1000), ("0.1 ms", 0.1), ("100 ns", 1e-4)])
def test_random_delays_round_trip_in_any_unit(write_table, unit, unit_ms):
    delays_ms = np.random.default_rng(0).uniform(0, 500, 50)
    path = write_table("\n".join([f"Delay ({unit})", *map(str, delays_ms / unit_ms)]))
    np.testing.assert_allclose(read_delays(path).delays_ms, delays_ms)
