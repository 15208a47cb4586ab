from pathlib import Path

import pytest

import hil
from hil.studies.execution.jobs import AbortCause, JobOutcome

PREDICTORS = {"predictor.kind": ["hold", "linear"]}


def make_outcome(error_mm):
    return JobOutcome({"error_mm_rms": error_mm, "duty_cycle": 1}, [], {"error": (error_mm, 99)})


def test_compare_pairs_differences_by_seed(mock_runs, read_csv_rows, tmp_path):
    errors_mm = {"hold": [10, 20, 30], "linear": [9, 18, 27]}
    mock_runs(lambda data, seed: make_outcome(errors_mm[data["predictor"]["kind"]][seed]))
    hil.compare(
        "liver-hifu", PREDICTORS, seeds=3, metrics=["error_mm_rms"], workers=0, out=tmp_path
    )
    *_, error, duty_cycle = read_csv_rows(tmp_path / "comparison.csv")
    assert (float(error["mean"]), float(error["difference"])) == (18, -2)
    assert float(error["difference_ci95"]) == pytest.approx(4.303 / 3**0.5, rel=1e-3)
    assert duty_cycle["metric"] == "duty_cycle"


def test_compare_counts_seeds_on_one_trace_as_one_sample(mock_runs, tmp_path):
    traces = [tmp_path / "1", tmp_path / "3"]
    for trace in traces:
        trace.touch()
    mock_runs(lambda data, seed: make_outcome(int(Path(data["breathing"]["file"]).name)))
    axes, out = {"breathing.axes": "S"}, tmp_path / "out"
    result = hil.compare("liver-hifu", PREDICTORS, axes, seeds=4, traces=traces, workers=0, out=out)
    error = result.strategies[0].means["error_mm_rms"]
    assert (error.value, error.count, error.ci95) == (2, 2, pytest.approx(12.706, rel=1e-4))


def test_compare_omits_mean_when_a_run_aborts(mock_runs, tmp_path):
    aborted = JobOutcome(abort_cause=AbortCause.SCENARIO, error_message="Broke")
    mock_runs(
        lambda data, seed: (
            aborted if seed and data["controller"]["kind"] == "gate" else make_outcome(1)
        )
    )
    result = hil.compare(["liver-hifu", "liver-hifu-gated"], seeds=2, workers=0, out=tmp_path)
    gated = result.strategies[1]
    assert (result.verdict, gated.name) == ("aborted", "liver-hifu-gated")
    assert gated.means["error_mm_rms"].value is None
    assert gated.differences["error_mm_rms"].format_cell() == "missing in 1 of 2"
    assert "In 1 of 4 runs: Aborted. Broke" in (tmp_path / "report.html").read_text()


def test_winner_is_named_by_its_key_and_limited_to_its_breathing(mock_runs, tmp_path):
    mock_runs(lambda data, seed: make_outcome(data["device"]["delay_ms"] + seed))
    vary, fixed = {"device.delay_ms": [20, 10]}, {"breathing.kind": "sinusoid"}
    result = hil.compare("liver-hifu", vary, fixed, workers=0, out=tmp_path)
    assert (result.winner, result.conclusion) == (
        "10",
        "device.delay_ms=10 wins, with the lowest error_mm_rms (12 mm against 22 mm for "
        "device.delay_ms=20, a difference of 10 ± 0 mm over 5 seeds of the same breathing).",
    )


def test_compare_notes_misspelt_metric(mock_runs, tmp_path):
    mock_runs(lambda data, seed: make_outcome(1))
    result = hil.compare("liver-hifu", PREDICTORS, metrics=["error_rms"], workers=0, out=tmp_path)
    assert "No run has error_rms to show; did you mean error_mm_rms?" in result.notes


def test_compare_refuses_single_strategy():
    with pytest.raises(hil.InputError, match="two strategies"):
        hil.compare("liver-hifu")


@pytest.mark.parametrize(
    ("errors_mm", "options", "winner", "expected"),
    [
        ([[5, 6, 7], [1, 2, 3.1], [3, 4, 5]], {}, "linear", "WINNER liver-hifu: linear wins"),
        ([[5, 6, 7], [1, 2, 3.1], [3, 4, 5]], {"goal": "max"}, "hold", "with the highest"),
        ([[5, 6, 7], [1, 2, 3], [1, 4, 2]], {}, None, "2 mm against 2.33 mm for adaptive"),
        ([[9, 2, 9], [1, 2, 3], [2, 3, 4]], {}, None, "2 mm against 6.67 mm for hold"),
        ([[1], [2], [3]], {}, None, "NO WINNER liver-hifu: The data do not tell"),
    ],
)
def test_winner_must_beat_every_other_strategy(
    errors_mm, options, winner, expected, mock_runs, tmp_path
):
    kinds = ["hold", "linear", "adaptive"]
    mock_runs(
        lambda data, seed: make_outcome(errors_mm[kinds.index(data["predictor"]["kind"])][seed])
    )
    options = options | {"seeds": len(errors_mm[0]), "workers": 0, "out": tmp_path}
    result = hil.compare("liver-hifu", {"predictor.kind": kinds}, **options)
    assert result.winner == winner
    assert expected in result.headline


@pytest.mark.parametrize(
    ("failed_checks", "expected"),
    [
        (["duty_cycle"], "No strategy wins outright: gate has the lowest error_mm_rms"),
        ([], "Its duty cycle is 30 %, against 100 %."),
    ],
)
def test_low_error_from_holding_the_beam_is_qualified(failed_checks, expected, mock_runs, tmp_path):
    gated = JobOutcome({"error_mm_rms": 0.1, "duty_cycle": 0.3}, failed_checks, {"error": (0.1, 1)})
    mock_runs(lambda data, seed: gated if data["controller"]["kind"] == "gate" else make_outcome(1))
    result = hil.compare("liver-hifu", {"controller.kind": "track,gate"}, workers=0, out=tmp_path)
    assert expected in result.headline
    assert "FAIL" not in result.headline
