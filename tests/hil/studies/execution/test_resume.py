import errno
import json
import subprocess
import sys

import numpy as np
import pytest

import hil
from hil.studies.execution.inputs import find_changed_input, hash_inputs
from hil.studies.execution.jobs import WORKER_DIED, AbortCause, JobOutcome, summarize_error
from hil.studies.execution.runner import JOURNAL_NAME, LOCK_NAME

DELAYS = {"transport.delay_ms": [10, 60]}
PASSED = JobOutcome({"error_mm_rms": 0.1, "duty_cycle": 1}, [], {"error": (0.1, 1)})
PLUGIN = """
import pathlib, hil
{header}

class Mine:
    def plan(self, path_mm):
        {statement}
        return path_mm.mean(0)

    def step(self, now_ns, outlook, readback):
        return hil.Aim(outlook.forecast.position_mm, True)
"""
READ_WEIGHTS = "pathlib.Path(__file__).with_name('weights.txt').read_text()"


def write_plugin(directory, header="", statement="pass"):
    file = directory / "mine.py"
    file.write_text(PLUGIN.format(header=header, statement=statement) + f"# {directory.name}")
    return {"controller.kind": f"{file}:Mine"}


def write_metaimage(directory, data_entry, data_files):
    header = directory / "cine.mhd"
    header.write_text(f"NDims = 3\nElementType = MET_UCHAR\nElementDataFile = {data_entry}\n")
    for name in data_files:
        (directory / name).write_text("before")
    return header


def test_directory_resumes_only_same_sweep_on_same_inputs(mock_runs, tmp_path):
    (trace := tmp_path / "trace.csv").write_text("before")
    fixed = {"breathing": {"kind": "trace", "file": trace, "axes": "S"}}
    execution = {"workers": 0, "out": tmp_path / "out"}
    jobs = mock_runs(lambda data, seed: PASSED)

    def raise_interrupt(fraction):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        hil.sweep("liver-hifu", DELAYS, fixed, progress=raise_interrupt, **execution)
    with pytest.raises(hil.InputError, match="different study"):
        hil.sweep("liver-hifu", DELAYS, fixed, seeds=2, **execution)
    assert hil.sweep("liver-hifu", DELAYS, fixed, **execution).passed
    assert len(jobs) == 2
    trace.write_text("after")
    with pytest.raises(hil.InputError, match=r"trace\.csv has changed"):
        hil.sweep("liver-hifu", DELAYS, fixed, **execution)


@pytest.mark.parametrize(
    ("data_entry", "data_files"),
    [
        ("pixel data.raw", ["pixel data.raw"]),
        ("cine.raw", ["cine.raw.gz"]),
        ("LIST 2D\na.raw\nb.raw", ["a.raw", "b.raw"]),
        ("frame%03d.raw 1 2 1", ["frame001.raw", "frame002.raw"]),
    ],
)
def test_metaimage_hash_covers_data_files(data_entry, data_files, tmp_path):
    hashes = hash_inputs([str(write_metaimage(tmp_path, data_entry, data_files))])
    assert find_changed_input(hashes) is None
    (changed := tmp_path / data_files[-1]).write_text("after")
    assert find_changed_input(hashes) == str(changed)


def test_raw_file_change_stops_study_and_refuses_resume(mock_runs, tmp_path):
    fixed = {"scanner.file": write_metaimage(tmp_path, "cine.raw", ["cine.raw"])}
    execution = {"workers": 0, "out": tmp_path / "out"}
    mock_runs(lambda data, seed: PASSED)

    def change_raw_file(fraction):
        (tmp_path / "cine.raw").write_text("after")

    with pytest.raises(hil.InputError, match=r"cine\.raw changed during the study"):
        hil.sweep("recorded-hifu", DELAYS, fixed, progress=change_raw_file, **execution)
    with pytest.raises(hil.InputError, match=r"cine\.raw has changed"):
        hil.sweep("recorded-hifu", DELAYS, fixed, **execution)


def test_resume_is_refused_after_trackrad_frame_rate_changes(make_sheet, tmp_path):
    sitk = pytest.importorskip("SimpleITK")
    (cine := tmp_path / "case/images/A_001_frames.mha").parent.mkdir(parents=True)
    image = sitk.GetImageFromArray(np.moveaxis(make_sheet(duration_s=12).render_images(), 0, -1))
    image.SetSpacing((5, 2, 2))
    sitk.WriteImage(image, cine)
    (rate_file := tmp_path / "case/frame-rate.json").write_text("5")
    fixed = {"scanner.file": cine, "scanner.orientation": "sagittal", "learning.duration_s": 8}
    fixed |= {"duration_s": 1, "target.point_px": [30, 20]}
    hil.sweep("recorded-hifu", {}, fixed, workers=0, out=tmp_path / "out")
    rate_file.write_text("4")
    with pytest.raises(hil.InputError, match=r"frame-rate\.json has changed"):
        hil.sweep("recorded-hifu", {}, fixed, workers=0, out=tmp_path / "out")


@pytest.mark.parametrize(
    ("source", "changed", "worker_count"),
    [
        ({"header": "import gains_a"}, "gains_a.py", 0),
        ({"header": "import gains_b"}, "gains_b.py", 1),
        ({"statement": "import gains_c"}, "gains_c.py", 0),
        ({"header": READ_WEIGHTS}, "weights.txt", 0),
        ({"statement": READ_WEIGHTS}, "weights.txt", 0),
    ],
)
def test_resume_is_refused_after_plugin_dependency_changes(
    source, changed, worker_count, short_run, tmp_path
):
    (tmp_path / changed).write_text("GAIN = 1")
    fixed, out = short_run | write_plugin(tmp_path, **source), tmp_path / "out"
    for _ in range(2):
        hil.sweep("liver-hifu", {}, fixed, workers=worker_count, out=out)
    assert set(json.loads((out / "summary.json").read_text())["inputs"]) == {
        "mr-hil",
        "mine.py",
        changed,
    }
    (tmp_path / changed).write_text("GAIN = 20")
    with pytest.raises(hil.InputError, match=f"{changed} has changed"):
        hil.sweep("liver-hifu", {}, fixed, workers=worker_count, out=out)


def test_outcome_is_refused_when_worker_read_different_file(mock_runs, tmp_path):
    (weights := tmp_path / "weights.txt").write_text("local")
    mock_runs(lambda data, seed: JobOutcome(input_hashes={str(weights): "remote"}))
    with pytest.raises(hil.InputError, match=r"weights\.txt differs from what a run read"):
        hil.sweep("liver-hifu", {}, workers=0, out=tmp_path / "out")


@pytest.mark.parametrize(
    ("outcome", "is_retried"),
    [
        (WORKER_DIED, True),
        (summarize_error(MemoryError()), True),
        (summarize_error(OSError(errno.EIO, "I/O error")), True),
        (summarize_error(hil.InputError("Cannot read it")), True),
        (summarize_error(ZeroDivisionError()), False),
    ],
)
def test_resume_retries_all_but_scenario_errors(outcome, is_retried, mock_runs, tmp_path):
    outcomes = iter([outcome, PASSED, PASSED])
    jobs = mock_runs(lambda data, seed: next(outcomes))
    assert hil.sweep("liver-hifu", DELAYS, workers=0, out=tmp_path).verdict == "aborted"
    resumed = hil.sweep("liver-hifu", DELAYS, workers=0, patience_s=900, out=tmp_path)
    assert resumed.passed == is_retried
    assert [job.call_timeout_s for job in jobs] == [600, 600] + [900] * is_retried


def test_full_disk_is_recognised_behind_input_error():
    error = hil.InputError("Cannot write")
    error.__context__ = OSError(errno.ENOSPC, "No space left on device")
    assert summarize_error(error).abort_cause is AbortCause.DISK_FULL


def test_full_disk_gives_one_line_and_resume_keeps_finished_runs(mock_runs, run_command):
    disk_full = summarize_error(OSError(errno.ENOSPC, "No space left on device"))
    outcomes = iter([PASSED, disk_full, PASSED, PASSED])
    jobs = mock_runs(lambda data, seed: next(outcomes))
    exit_code, stdout, stderr = run_command("sweep", "liver-hifu", "--seeds", 3)
    assert (exit_code, stdout, stderr.count("\n")) == (3, "", 1)
    assert "No space left on device. To resume, repeat the study with --out" in stderr
    assert run_command("sweep", "liver-hifu", "--seeds", 3)[0] == 0
    assert [job.seed for job in jobs] == [0, 1, 1, 2]


def test_sweep_resumes_after_file_size_limit(short_run, tmp_path):
    pytest.importorskip("resource")
    code = (
        "import resource, hil\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))\n"
        f"hil.sweep('liver-hifu', {{}}, {short_run}, workers=1, out='out')"
    )
    command = [sys.executable, "-B", "-c", code]
    stderr = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    assert "File too large\nTo resume, repeat the study" in stderr
    (row,) = hil.sweep("liver-hifu", {}, short_run, workers=0, out=tmp_path / "out").rows()
    assert row["error"] == ""


def test_journal_lock_excludes_other_process_until_its_holder_is_killed(mock_runs, tmp_path):
    code = "import sys, filelock\nwith filelock.FileLock(sys.argv[1]): print(flush=True); input()"
    (tmp_path / JOURNAL_NAME).touch()
    mock_runs(lambda data, seed: PASSED)
    command = [sys.executable, "-c", code, tmp_path / LOCK_NAME]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(hil.InputError, match="is running"):
            hil.sweep("liver-hifu", {}, workers=0, out=tmp_path)
        holder.kill()
    assert (tmp_path / JOURNAL_NAME).read_text() == ""
    assert hil.sweep("liver-hifu", {}, workers=0, out=tmp_path).passed


def test_second_study_in_same_directory_is_refused(mock_runs, tmp_path):
    def start_second_study(fraction):
        hil.sweep("liver-hifu", {}, workers=0, out=tmp_path)

    mock_runs(lambda data, seed: PASSED)
    with pytest.raises(hil.InputError, match="is running"):
        hil.sweep("liver-hifu", {}, workers=0, out=tmp_path, progress=start_second_study)
