"""The `hil` process: signals, output encodings, a full disk, and what a run discloses."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest

import hil

SHORT = ["--set=duration_s=1", "--set=learning.duration_s=3"]
CONTROLLER = """
import hil
class Mine:
    def plan(self, path_mm): return path_mm.mean(axis=0)
    def step(self, now_ns, outlook, readback):
        if now_ns > 11.5e9: raise hil.InputError(f"Cannot use {__file__}.")
        return hil.Aim(outlook.forecast.position_mm, True)
"""


def start_hil(*arguments, prelude="", **environment):
    code = f"import sys, hil.cli.app\n{prelude}\nsys.exit(hil.cli.app.main())"
    return subprocess.Popen(
        [sys.executable, "-c", code, *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | environment,
    )


def test_cp1252_output_keeps_the_verdict(tmp_path):
    process = start_hil("run", "liver-hifu", *SHORT, f"--out={tmp_path}", PYTHONIOENCODING="cp1252")
    output, _ = process.communicate()
    assert process.returncode == (not hil.load(tmp_path).result.passed)
    assert "<= 80 ms" in output.decode("cp1252")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGHUP")
def test_sighup_saves_the_run(tmp_path):
    process = start_hil("run", "liver-hifu", "--set=duration_s=1000", f"--out={tmp_path}")
    frames = tmp_path / "frames.csv"
    while process.poll() is None and not (frames.exists() and "used" in frames.read_text()):
        time.sleep(0.05)
    process.send_signal(signal.SIGHUP)
    process.communicate()
    assert process.returncode == 3
    assert hil.load(tmp_path).timeline().beam_on.any()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no file size limit")
@pytest.mark.parametrize("duration_s", [1, 40], ids=["run.h5", "frames.csv"])
def test_full_disk_exits_3_with_one_line_and_keeps_the_metrics(tmp_path, duration_s):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))"
    hil.run("liver-hifu", {"duration_s": 1}, out=tmp_path / "compiles", report=False)
    arguments = f"--set=duration_s={duration_s}", f"--out={tmp_path / 'full'}"
    process = start_hil("run", "liver-hifu", *arguments, prelude=limit)
    _, errors = process.communicate()
    assert (process.returncode, errors.count(b"\n")) == (3, 1)
    result = hil.load(tmp_path / "full").result
    assert result.verdict == "aborted"
    assert 0 < result.metrics["error_mm_rms"] < 1


@pytest.mark.parametrize("section", ["predictor", "device", "power"])
def test_show_does_not_import_a_plugin(tmp_path, section):
    (plugin := tmp_path / "mine.py").write_text("raise SystemExit('imported')")
    shown = hil.show("liver-hifu", {section: {"kind": f"{plugin}:Mine", "gain": 2}})
    assert f"{section}:\n  kind: {plugin}:Mine\n  gain: 2\n" in shown


def test_directory_names_reach_only_the_scenario_file(tmp_path):
    (directory := tmp_path / "Doe Jane").mkdir()
    (directory / "mine.py").write_text(CONTROLLER)
    settings = {"controller.kind": f"{directory}/mine.py:Mine"}
    with pytest.raises(hil.InputError, match="Doe Jane"):
        hil.run("liver-hifu", settings, out=directory / "out")
    holders = [path.name for path in (directory / "out").iterdir() if b"Jane" in path.read_bytes()]
    assert holders == ["scenario.yaml"]
    summary = json.loads((directory / "out/summary.json").read_text())
    assert summary["parts"]["controller"] == "mine.py:Mine"


ALIASES = ",".join(f"&k{i + 1} [{f'*k{i},' * 9}]" for i in range(9))
YAML_BOMBS = {
    "aliases in a key": f"? [&k0 [x], {ALIASES}]\n: 1",
    "long key": f"? {'k' * 300_000}\n: {{{', '.join(f'a{i}: 1' for i in range(5000))}}}",
    "repeated value": f"a: &a {'x' * 300_000}\nb: [{'*a,' * 5000}]",
}


@pytest.mark.parametrize("text", YAML_BOMBS.values(), ids=YAML_BOMBS)
def test_yaml_that_expands_without_bound_is_refused(run_scenario, text):
    directory = run_scenario(duration_s=1).folder
    (directory / "scenario.yaml").write_text(text)
    for call, argument in ((hil.show, directory / "scenario.yaml"), (hil.load, directory)):
        with pytest.raises(hil.InputError, match=r"must be a name|over 200|over 1 MB"):
            call(argument)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no file size limit")
def test_track_fields_on_a_full_disk_exits_3_with_one_line(make_sheet, tmp_path):
    cine = make_sheet(duration_s=6).save_cine(tmp_path / "cine.npz")
    arguments = ["track", cine, "--point=24,24", "--fields", "--no-animation", "--learning-s=4"]
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))"
    process = start_hil(*arguments, f"--out={tmp_path / 'full'}", prelude=limit)
    _, errors = process.communicate()
    assert (process.returncode, errors.count(b"\n")) == (3, 1)
    assert b"File too large" in errors
