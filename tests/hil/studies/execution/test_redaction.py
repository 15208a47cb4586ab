import json

import pytest

import hil
from hil.recording.redaction import PathRedactor
from hil.studies.execution.jobs import JobOutcome, summarize_error

PATIENTS = ("Doe, Jane", "Roe^Richard")
PLUGIN = "class Mine:\n    def plan(self, path_mm): ...\n    def step(self, *arguments): ...\n"


@pytest.fixture
def patient_directories(tmp_path):
    directories = [tmp_path / name for name in PATIENTS]
    for directory in directories:
        directory.mkdir()
        (directory / "trace.csv").write_text("not a trace")
        (directory / "mine.py").write_text(PLUGIN)
        (directory / "mine.yaml").write_text("extends: liver-hifu")
    return directories


def assert_no_directory_names(output_directory):
    for file in [output_directory / "report.html", *output_directory.glob("*.[cj]s[vo]*")]:
        if file.name != "journal.jsonl":
            text = file.read_text()
            assert not [name for name in ("Jane", "Richard", "pytest-") if name in text], file.name


@pytest.mark.parametrize(
    ("key", "template", "label"),
    [
        ("scanner.file", "{}", "directory"),
        ("scanner.file", "{}/trace.csv", "trace.csv"),
        ("controller.kind", "{}/mine.py:Mine", "mine.py:Mine"),
        ("reference", "{{file: '{}/trace.csv'}}", '{"file": "trace.csv"}'),
    ],
)
def test_sweep_labels_are_distinct_without_directories(
    key, template, label, patient_directories, mock_runs, tmp_path
):
    values = [template.format(directory) for directory in patient_directories]
    failure = summarize_error(ValueError(f"{values[0]}: cannot be read"))
    mock_runs(lambda data, seed: failure if seed else JobOutcome(notes=[f"Read {values[1]}."]))
    result = hil.sweep("recorded-hifu", {key: values}, seeds=2, workers=0, out=tmp_path / "out")
    assert [point.labels[key] for point in result.points] == [f"{label} #1", f"{label} #2"]
    assert len(json.loads((result.folder / "summary.json").read_text())["inputs"]) == 1 + 2
    assert_no_directory_names(result.folder)


def test_compare_omits_directories_of_scenarios_and_traces(
    patient_directories, mock_runs, run_command, tmp_path
):
    mock_runs(lambda data, seed: JobOutcome({"duty_cycle": 1}))
    scenarios = [directory / "mine.yaml" for directory in patient_directories]
    traces = [f"--trace={directory / 'trace.csv'}" for directory in patient_directories]
    _, stdout, _ = run_command("compare", *scenarios, *traces, "--set", "breathing.axes=S")
    assert "mine.yaml #2" in stdout
    assert_no_directory_names(tmp_path / "out")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("No such file: '/data/Jane Doe/w.npy'", "No such file: 'w.npy'"),
        ("No such file: 'Jane Doe/w.npy'", "No such file: 'w.npy'"),
        ("/data/Jane Doe/a.csv and /data/Roe/b.csv differ.", "a.csv and b.csv differ."),
        (r"Cannot read C:\data\Jane Doe\a.csv.", "Cannot read a.csv."),
        ("Cannot list /data/Doe.", "Cannot list directory."),
        ("Cannot read Doe/a.csv", "Cannot read a.csv"),
        ("The leaf's 25 mm/s is 1/3 of the plan's, a / b.", None),
    ],
)
def test_redactor_recognises_unknown_paths(text, expected):
    assert PathRedactor([]).redact_text(text) == (expected or text)


def test_redactor_omits_subdirectories_of_a_cine(tmp_path):
    (tmp_path / "Doe, Jane" / "Jane 2").mkdir(parents=True)
    redactor = PathRedactor([cine := tmp_path / "Doe, Jane"])
    assert redactor.redact_text(f"{cine}: Jane 2/IM1 is damaged") == "directory: IM1 is damaged"
