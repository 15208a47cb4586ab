import json

import pytest

import hil
from hil.recording.tables import write_csv
from hil.studies.execution.jobs import JobOutcome
from hil.studies.execution.variants import build_grid
from hil.studies.figures import format_key_label


def test_refused_run_is_a_row_and_other_runs_keep_their_directories(short_run, tmp_path):
    vary = {"control.tick_ms": [10, 500]}
    result = hil.sweep("liver-hifu", vary, short_run, workers=0, keep_runs=True, out=tmp_path)
    valid, refused = result.rows()
    assert (result.verdict, refused["verdict"], refused["error_mm_rms"]) == (
        "aborted",
        "aborted",
        "",
    )
    assert "longer than the frame period" in refused["error"]
    summary = json.loads((tmp_path / valid["folder"] / "summary.json").read_text())
    assert summary["metrics"]["error_mm_rms"] == float(valid["error_mm_rms"])


def test_compute_over_budget_is_in_headline_but_not_in_verdict(short_run, run_command):
    overrides = short_run | {"processing.budget_ms": 1e-6, "limits.error_mm_rms": 3}
    exit_code, stdout, _ = run_command("sweep", "liver-hifu", overrides=overrides)
    assert exit_code == 0
    assert stdout.startswith("PASS (over budget on this computer: compute")


@pytest.mark.parametrize("command", ["sweep", "compare"])
@pytest.mark.parametrize(
    ("outcome", "expected"),
    [
        (JobOutcome({"duty_cycle": 1}), "PASS (timing only)"),
        (
            JobOutcome({"duty_cycle": 1}, failed_host_checks=["compute_tick"]),
            "PASS (timing only; over budget on this computer: compute_tick)",
        ),
    ],
)
def test_every_headline_qualifies_a_pass(
    command, outcome, expected, mock_runs, run_command, tmp_path
):
    mock_runs(lambda data, seed: outcome)
    expected = expected.replace("PASS", "NO WINNER") if command == "compare" else expected
    _, stdout, _ = run_command(command, "liver-hifu", "--vary", "transport.delay_ms=1,2")
    assert stdout.startswith(expected)
    assert json.loads((tmp_path / "out/summary.json").read_text())["headline"].startswith(expected)
    assert f">{expected}</span>" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        ({"transport.delay_ms": "10,-1"}, "At transport.delay_ms=-1"),
        ({"transport.delay_ms": "10,10"}, "10 is given twice"),
        ({"transport.delay_ms": "[10,20"}, "close every bracket"),
        ({"transport.delay_ms": []}, "list of values"),
        ({"transport.delay_ms": range(10**6), "duration_s": range(10**6)}, "split it"),
        ({"seed": "1,2"}, "`seeds`"),
        ({"processing.charge": "budget,measured"}, "computer's load"),
        ({"device": "{kind: serial-hifu, port: COM99}"}, "virtual time"),
        ({"breathing": "{kind: trace, file: absent.csv, axes: S}"}, "no such file"),
    ],
)
def test_invalid_grid_is_refused_before_anything_is_written(vary, message, tmp_path):
    with pytest.raises(hil.InputError, match=message):
        hil.sweep("liver-hifu", vary, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_sweep_over_two_keys_maps_each_metric(mock_runs, monkeypatch, tmp_path):
    pages = []
    monkeypatch.setattr("hil.studies.results.write_page", lambda *_, **page: pages.append(page))
    mock_runs(
        lambda data, seed: JobOutcome(
            {"error_mm_rms": data["device"]["delay_ms"] + data["control"]["tick_ms"] + seed}
        )
    )
    vary = {"device.delay_ms": [10, 20, 30], "control.tick_ms": [1, 2]}
    hil.sweep("liver-hifu", vary, seeds=3, workers=0, out=tmp_path)
    _, (_, _, figure) = pages[0]["plots"]
    panel, colorbar = figure.axes
    assert panel.images[0].get_array().tolist() == [[12, 22, 32], [13, 23, 33]]
    assert (panel.get_xlabel(), panel.get_ylabel()) == ("Device delay, ms", "Control tick, ms")
    assert (colorbar.get_ylabel()[-2:], panel.texts[1].get_text()) == ("mm", "13\n± 2.5")


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("device.speed_mm_per_s", "Device speed, mm/s"),
        ("servo.integral_per_s", "Servo integral, 1/s"),
        ("tissue.absorption_per_cm", "Tissue absorption per cm"),
        ("predictor.kind", "Predictor"),
    ],
)
def test_key_label_has_words_and_unit(key, expected):
    assert format_key_label(key) == expected


def test_grid_values_may_hold_commas():
    vary = {"events": "[], [{kind: cough, at_s: 3}]", "plan.file": "/a b.dcm,'/c,d.dcm'"}
    points = [variant.data for variant in build_grid(["liver-mlc"], vary, {}, 1)]
    actual = [(len(data["events"]), data["plan"]["file"]) for data in points]
    assert actual == [(0, "/a b.dcm"), (0, "/c,d.dcm"), (1, "/a b.dcm"), (1, "/c,d.dcm")]


def test_csv_escapes_text_that_a_spreadsheet_would_evaluate(read_csv_rows, tmp_path):
    cells = ["=1+1", "@a", "-2+3", "-2.5", -1]
    write_csv(tmp_path / "a.csv", ["a"], [{"a": cell} for cell in cells])
    assert [row["a"] for row in read_csv_rows(tmp_path / "a.csv")] == [
        "'=1+1",
        "'@a",
        "'-2+3",
        "-2.5",
        "-1",
    ]
