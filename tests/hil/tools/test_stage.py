"""Tests of the `hil stage` commands and of `hil.staging`, on the emulator."""

import json
import sys

import numpy as np
import pytest

from hil import staging
from hil.cli.app import main
from hil.cli.commands.stage import app
from hil.errors import InputError, RunAbortedError
from hil.tools.stage.paths import load_path
from hil.tools.stage.playback import compare_with_path
from hil_drivers.core.clock import SECOND


def run_command(line):
    app(line.split(), exit_on_error=False, result_action="return_value")


def read_summary(directory):
    return json.loads((directory / "summary.json").read_text())


def test_play_writes_the_results_of_a_trace(tmp_path, read_csv_rows):
    trace, out = tmp_path / "trace.csv", tmp_path / "out"
    trace.write_text("time_s,z_mm\n0,100\n2,110\n4,100\n")
    run_command(f"play {trace} --axes X --out {out}")
    peak = max(read_csv_rows(out / "motion.csv"), key=lambda row: float(row["reported_1_mm"]))
    assert [float(value) for value in peak.values()] == pytest.approx([2, 5, 5], abs=0.06)
    assert (read_summary(out)["status"], read_summary(out)["emulated"]) == ("completed", True)
    assert (
        read_summary(out)["metrics"]["deviation_mm_rms"] < 0.15
    )  # the path starts at a nonzero speed
    assert "No hardware took part" in (out / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("line", "expected_text"),
    [("identify", "Grbl 1.1h"), ("home", "at its zero"), ("jog 1 -2.5", "1.000, -2.500, 0.000")],
)
def test_command_runs_on_the_emulator(line, expected_text, capsys):
    run_command(line)
    assert expected_text in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("play sin5", "neither a file nor one of"),
        ("play sine --scale 20", r"\$130=200"),
        ("jog 1 2 --axes X", "up to 1 axes"),
        ("jog nan", "not finite"),
        ("jog 1 --axes XX", "different letters"),
        ("identify --protocol gbrl", "did you mean grbl"),
        ("identify --port no-such-port", "Cannot open"),
    ],
)
def test_command_rejects_bad_input_without_output(line, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        run_command(line)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("fault", "expected_error"),
    [(KeyboardInterrupt, KeyboardInterrupt), (OSError, RunAbortedError)],
)
def test_play_stops_the_stage_and_saves_results_when_interrupted(fault, expected_error, tmp_path):
    def interrupt_playback(fraction):
        if fraction > 0.05:
            raise fault

    with staging.Bench() as bench, pytest.raises(expected_error):
        staging.play(bench, "sine", out=tmp_path, report=False, progress=interrupt_playback)
    bench.emulator.advance_to(later_ns := bench.clock.now_ns + SECOND)
    before_mm, after_mm = bench.emulator.get_true_positions_mm(
        np.array([bench.clock.now_ns, later_ns])
    )
    assert before_mm.tolist() == after_mm.tolist()
    assert before_mm[0] == pytest.approx(-1, abs=1)
    assert read_summary(tmp_path)["status"] == "aborted"
    assert read_summary(tmp_path)["metrics"]["played_s"] == pytest.approx(3, abs=0.02)


def test_path_comparison_recovers_a_known_lag_and_drift():
    path, _ = load_path("sine", 1)
    times_s = path.times_s
    metrics = compare_with_path(
        path, times_s, path.interpolate_mm(times_s - 0.03 - 0.001 * times_s)
    )
    assert (metrics["lag_ms"], metrics["drift_ms"]) == pytest.approx((60, 40), abs=0.5)


def test_path_comparison_omits_lag_for_a_stationary_stage():
    path, _ = load_path("sine", 1)
    metrics = compare_with_path(path, path.times_s, np.zeros_like(path.positions_mm))
    assert metrics["deviation_mm_rms"] == pytest.approx(10 / np.sqrt(2), abs=0.01)
    assert "lag_ms" not in metrics


@pytest.mark.parametrize("line", ["home", "jog 1", "play sine --duration-s 1"])
def test_command_without_a_port_states_that_the_stage_is_emulated(
    line, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    run_command(line)
    assert "the stage is emulated" in capsys.readouterr().out


def test_play_exits_with_1_when_no_position_is_known(tmp_path, monkeypatch):
    def interpolate_unknown(readbacks, times_ns):
        return np.full((len(times_ns), 3), np.nan)

    monkeypatch.setattr(
        sys.modules[staging.play.__module__], "interpolate_readbacks", interpolate_unknown
    )
    assert main(["stage", "play", "sine", "--duration-s", "1", "--out", str(tmp_path)]) == 1
