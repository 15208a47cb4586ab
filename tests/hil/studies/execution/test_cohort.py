import csv
import io
import random
from pathlib import Path

import pytest

import hil
from hil.studies.execution.case_table import read_case_table
from hil.studies.execution.jobs import JobOutcome

TABLE = "case,cine,track\nP1,1.npz,1.csv\nP2,2.npz,2.csv\n"
PREDICTORS = {"predictor.kind": ["hold", "linear"]}


@pytest.fixture
def write_table(tmp_path):
    """Create two patients' files, and return a function that writes a table beside them."""
    for name in ("1.npz", "2.npz", "1.csv", "2.csv"):
        (tmp_path / name).touch()

    def write_table(text=TABLE):
        (path := tmp_path / "cases.csv").write_text(text, "utf-8", newline="")
        return path

    return write_table


@pytest.fixture
def plots(monkeypatch):
    """The figure of each plot by title. The report is not rendered."""
    figures = {}
    monkeypatch.setattr(
        "hil.studies.results.write_page",
        lambda *_, study, plots: figures.update({title: figure for title, _, figure in plots}),
    )
    return figures


def compute_outcome(data, seed):
    error_mm = int(Path(data["scanner"]["file"]).stem) + 0.5 * seed
    return JobOutcome({"error_mm_rms": error_mm, "duty_cycle": 1}, [], {"error": (error_mm, 9)})


@pytest.mark.parametrize("study", [hil.sweep, hil.compare])
def test_each_cine_runs_only_with_its_track(study, write_table, mock_runs, plots, tmp_path):
    jobs = mock_runs(compute_outcome)
    options = {"seeds": 3, "workers": 0, "out": tmp_path / "out"}
    result = study("recorded-hifu", PREDICTORS, cases=write_table(), **options)
    files = [[job.variant.data[key]["file"] for key in ("scanner", "reference")] for job in jobs]
    assert {tuple(Path(f).name for f in pair) for pair in files} == {
        ("1.npz", "1.csv"),
        ("2.npz", "2.csv"),
    }
    assert [row["case"] for row in result.rows()] == (["P1"] * 3 + ["P2"] * 3) * 2
    error = (result.points if study is hil.sweep else result.strategies)[0].means["error_mm_rms"]
    assert (error.value, error.count, error.ci95) == (2, 2, pytest.approx(6.353, rel=1e-3))
    panel = plots["By case"].axes[0]
    assert [label.get_text() for label in panel.get_yticklabels()] == ["P1", "P2"]
    assert list(panel.lines[0].get_xdata()) == [1.5, 2.5]


def test_sweep_of_cases_alone_has_a_row_for_each(write_table, mock_runs, run_command):
    mock_runs(compute_outcome)
    exit_code, stdout, _ = run_command("sweep", "recorded-hifu", "--cases", write_table())
    rows = [line.split()[:2] for line in stdout.splitlines() if line.startswith(("P1", "P2"))]
    assert (exit_code, rows) == (0, [["P1", "1.000"], ["P2", "2.000"]])


@pytest.mark.parametrize(
    ("vary", "fixed", "table"),
    [
        ({"scanner.file": "1.npz,2.npz", "reference.file": "1.csv,2.csv"}, {}, None),
        ({"scanner.file": "1.npz,2.npz", "target.file": "1.csv,2.csv"}, {}, None),
        ({}, {"reference.file": "1.csv"}, "cine\n1.npz\n2.npz"),
        ({"reference.file": "1.csv,2.csv"}, {}, "cine\n1.npz\n2.npz"),
        ({"scanner.file": "1.npz,2.npz"}, {}, "track\n1.csv\n2.csv"),
    ],
)
def test_crossed_patients_are_refused(vary, fixed, table, write_table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(hil.InputError, match=r"1\.csv would be used with several cines"):
        hil.sweep("recorded-hifu", vary, fixed, cases=table and write_table(table), out="out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("vary", "fixed", "table", "note"),
    [
        ({"scanner.file": "1.npz,2.npz"}, {"reference.file": "1.csv"}, None, "several cines"),
        ({}, {}, TABLE + "P3,1.npz,2.csv", "P1, P3 share their breathing"),
    ],
)
def test_shared_file_gets_a_note(
    vary, fixed, table, note, write_table, mock_runs, plots, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    mock_runs(compute_outcome)
    cases = table and write_table(table)
    assert note in hil.sweep("recorded-hifu", vary, fixed, cases=cases, workers=0).notes[0]


def test_empty_cell_does_not_inherit_the_scenarios_track(write_table, mock_runs, plots, tmp_path):
    jobs = mock_runs(compute_outcome)
    scenario = {"extends": "recorded-hifu", "reference": {"file": tmp_path / "1.csv"}}
    hil.sweep(
        scenario, cases=write_table(TABLE.replace("2.csv", "")), workers=0, out=tmp_path / "o"
    )
    assert jobs[1].variant.data["reference"]["file"] is None


@pytest.mark.parametrize("seed", range(20))
def test_table_reads_the_same_in_any_dialect(seed, write_table, tmp_path):
    generator = random.Random(seed)
    delimiter = generator.choice(",;\t")
    names = generator.sample(["P 1", "Müller, A", "#2", "007", 'the "third"', "a;b"], 2)
    rate = "4,5" if delimiter != "," else "4.5"
    columns = [
        ["case", *names],
        ["cine", "1.npz", ".\\2.npz"],
        [generator.choice(["scanner.frame_rate_hz", "scanner.frame rate hz"]), rate, ""],
        ["remarks", "breath hold,\ntwice", ""],
    ]
    generator.shuffle(columns)
    header, first, second = zip(*columns, strict=True)
    header = map(generator.choice([str.upper, str.title, str.capitalize, str]), header)
    titles = generator.choice([[], [["Cohort of 2027, cine and track"], []], [["Patient", ""]]])
    quoting = generator.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
    ending = generator.choice(["\n", "\r\n", "\r"])
    writer = csv.writer(
        text := io.StringIO(), delimiter=delimiter, quoting=quoting, lineterminator=ending
    )
    writer.writerows([*titles, header, first, [""] * 4, ["# withdrawn"], second])
    assert read_case_table(write_table(generator.choice(["", "\ufeff"]) + text.getvalue())) == {
        names[0]: {"scanner.file": str(tmp_path / "1.npz"), "scanner.frame_rate_hz": "4.5"},
        names[1]: {"scanner.file": str(tmp_path / "2.npz")},
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no line is a header"),
        ("P1,1.npz,1.csv", "no line is a header"),
        ("case,cine,track", "has 0 cases"),
        (TABLE.replace("track", "tracks"), "did you mean track"),
        (TABLE.replace("track", "scanner.file"), "two columns give scanner.file"),
        (TABLE.replace("P2", "P1"), "line 3: the case P1 is listed twice"),
        (TABLE.replace("P2", ""), "line 3: the case has no name"),
        (TABLE.replace("P2", '"P2'), "line 3 has an unclosed"),
        (TABLE.replace("P2", "\x1b[32mP2"), "line 3: .* control character"),
        (TABLE.replace("2.npz", ""), "P2 has no scanner.file"),
        (TABLE.replace("2.npz,", ""), r"line 3: it has 2 cell\(s\)"),
        (TABLE.replace("2.csv", "2.csv,x"), "line 3: a cell has no column title"),
        (TABLE.replace("2.csv", "3.csv"), r"line 3: .*3\.csv: no such file"),
        (TABLE.replace("2.", "1."), "P1 and P2 are the same case"),
        ("case,seed\na,1", "sets seed"),
        ("case,cine,reference.point\na,1.npz,x", "At case=a: reference.point: 'x'"),
    ],
)
def test_invalid_table_is_refused_with_its_cause(text, message, write_table, tmp_path):
    with pytest.raises(hil.InputError, match=message):
        hil.sweep("recorded-hifu", cases=write_table(text), out=tmp_path / "out")
