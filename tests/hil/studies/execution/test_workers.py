import json
import os
import pickle
import runpy
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

import hil
from hil.studies.execution.backends import start_worker_pool
from hil.studies.execution.jobs import WORKER_DIED, StudyJob, is_host_dependent
from hil.studies.execution.variants import build_grid
from hil.studies.execution.worker import enforce_call_timeout, find_hang_location, serve_jobs

DELAYS = {"transport.delay_ms": [10, 60]}
STALLING_PLUGINS = """
import re, time, hil

class Slow:
    def plan(self, path_mm):
        return path_mm.mean(0)

    def step(self, now_ns, outlook, readback):
        time.sleep(0.06)
        return hil.Aim(outlook.forecast.position_mm, True)

class Hanging(Slow):
    def step(self, now_ns, outlook, readback):
        re.match("(a+)+b", "a" * 99)  # never returns, and holds the GIL
"""
INSPECTING_PLUGIN = """
import os, sys, threading, traceback

class Mine:
    def plan(self, path_mm):
        frame = next(f for f, _ in traceback.walk_stack(None) if f.f_code.co_name == "serve_jobs")
        is_blocking = os.get_blocking(frame.f_locals["requests"].fileno())
        print(f"stdin {sys.stdin.read()!r} blocking {is_blocking}", flush=True)
        threading.Event().wait()

    def step(self, now_ns, outlook, readback):
        raise NotImplementedError
"""
SCRIPT_WITH_CLASS = """
import dataclasses, sys, hil
GAIN = float(sys.argv[1])

@dataclasses.dataclass
class Scale:
    gain: float

class Mine:
    class Options(hil.Options):
        offset_mm: float = 0

    def __init__(self, options):
        self.offset_mm = options.offset_mm if "a" in {"a", "b", "c"} else None

    def plan(self, path_mm):
        return path_mm.mean(0)

    def step(self, now_ns, outlook, readback):
        return hil.Aim(Scale(GAIN).gain * outlook.forecast.position_mm + self.offset_mm, True)

print("top level")
vary = {"controller": [{"kind": "track"}, {"kind": Mine, "offset_mm": 0.5}]}
result = hil.compare("liver-hifu", vary, %r, seeds=1, workers=int(sys.argv[2]), out="out")
print(result.strategies[1].name, result.strategies[1].tally.aborted)
"""
DASK_CLUSTER_SCRIPT = """
import threading
from distributed import LocalCluster

cluster = LocalCluster(
    n_workers=1, threads_per_worker=2, processes=False, protocol="tcp", host="127.0.0.1",
    dashboard_address="127.0.0.1:0", scheduler_kwargs={"dashboard": False},
)
print(cluster.scheduler_address, flush=True)
threading.Event().wait()
"""


def is_host_column(name):
    return name == "compute_over_budget" or is_host_dependent(name)


def drop_host_columns(rows):
    """Return `rows` without the columns that depend on the host's speed."""
    return [{key: row[key] for key in row if not is_host_column(key)} for row in rows]


@pytest.fixture(scope="module")
def serial_rows(short_run, tmp_path_factory):
    out = tmp_path_factory.mktemp("serial")
    result = hil.sweep("liver-hifu", DELAYS, short_run, seeds=2, workers=0, out=out)
    return drop_host_columns(result.rows())


def test_each_run_has_a_row_with_its_latency(serial_rows):
    points = [(row["transport.delay_ms"], row["seed"]) for row in serial_rows]
    assert points == [("10", "0"), ("10", "1"), ("60", "0"), ("60", "1")]
    latencies_ms = [float(row["latency_ms_p50"]) for row in serial_rows]
    assert latencies_ms == pytest.approx([65.75, 65.75, 115.75, 115.75], abs=0.75)
    assert ["latency" in row["failed_checks"] for row in serial_rows] == [False, False, True, True]


def test_killed_script_without_main_guard_resumes_on_two_workers(serial_rows, short_run, tmp_path):
    script, out = tmp_path / "script.py", tmp_path / "out"
    script.write_text(
        "import os, hil\n"
        f"hil.sweep('liver-hifu', {DELAYS}, {short_run}, seeds=2, workers=1, out={str(out)!r},\n"
        f"          progress=lambda fraction: os.kill(os.getpid(), {int(signal.SIGKILL)}))"
    )
    assert subprocess.run([sys.executable, script]).returncode == -signal.SIGKILL
    assert json.loads((out / "summary.json").read_text())["verdict"] == "aborted"
    finished = (journal := out / "journal.jsonl").read_text()
    journal.write_text(finished + '{"run": "half a li')
    resumed = hil.sweep("liver-hifu", DELAYS, short_run, seeds=2, workers=2, out=out)
    assert drop_host_columns(resumed.rows()) == serial_rows
    assert journal.read_text().startswith(finished)
    assert (finished.count("\n"), journal.read_text().count("\n")) == (1 + 1, 1 + 4)


@pytest.mark.parametrize("worker_count", [0, 1])
def test_script_with_class_runs_once_and_resumes_only_unchanged(
    worker_count, short_run, tmp_path, monkeypatch, capsys
):
    """The study starts in a subprocess and resumes in this process, whose hash seed differs."""

    def rerun_script(gain, worker_count):
        monkeypatch.setattr(sys, "argv", ["script.py", str(gain), str(worker_count)])
        runpy.run_path(str(tmp_path / "script.py"), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    (tmp_path / "script.py").write_text(SCRIPT_WITH_CLASS % short_run)
    command = [sys.executable, "script.py", "1", str(worker_count)]
    first = subprocess.run(command, capture_output=True, text=True)
    assert (first.stdout, first.stderr) == ('top level\n{"kind": "Mine", "offset_mm": 0.5} 0\n', "")
    journal = (tmp_path / "out/journal.jsonl").read_text()
    (tmp_path / "script.py").write_text("# a comment\n" + SCRIPT_WITH_CLASS % short_run)
    assert rerun_script(1, 1 - worker_count) == first.stdout
    assert (tmp_path / "out/journal.jsonl").read_text() == journal
    with pytest.raises(hil.InputError, match="different study"):
        rerun_script(2, worker_count)


def test_class_that_cannot_be_pickled_needs_zero_workers(short_run, tmp_path):
    with (tmp_path / "log.txt").open("w") as log:

        class Logging:
            def plan(self, path_mm):
                log.write("planned")
                return path_mm.mean(0)

            def step(self, now_ns, outlook, readback):
                return hil.Aim(outlook.forecast.position_mm, True)

        vary, out = {"controller.kind": [Logging]}, tmp_path / "out"
        with pytest.raises(hil.InputError, match="Logging cannot be sent to a worker"):
            hil.sweep("liver-hifu", vary, short_run, workers=1, out=out)
        (row,) = hil.sweep("liver-hifu", vary, short_run, workers=0, out=out).rows()
    assert (row["controller.kind"], row["error"]) == ("Logging", "")
    assert (tmp_path / "log.txt").read_text() == "planned"


@contextmanager
def start_cluster():
    """Yield the address of a new Dask cluster on the loopback interface."""
    pytest.importorskip("distributed")
    command = [sys.executable, "-c", DASK_CLUSTER_SCRIPT]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as cluster:
        try:
            address = cluster.stdout.readline().strip()
            assert address.startswith("tcp://127.0.0.1:")
            yield address
        finally:
            cluster.kill()


def test_dask_study_resumes_after_cancellation_with_same_results(
    serial_rows, short_run, tmp_path, monkeypatch
):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    submit_task, futures = distributed.Client.submit, []

    def submit_and_cancel_fourth(*arguments, **options):
        futures.append(submit_task(*arguments, **options))
        if len(futures) == 4:
            futures[-1].cancel()
        return futures[-1]

    monkeypatch.setattr(distributed.Client, "submit", submit_and_cancel_fourth)
    with start_cluster() as address:
        execution = {"seeds": 2, "scheduler": address, "out": tmp_path / "out"}
        with pytest.raises(ConnectionError, match=r"(?s)cancelled a run.*To resume"):
            hil.sweep("liver-hifu", DELAYS, short_run, **execution)
        result = hil.sweep("liver-hifu", DELAYS, short_run, **execution)
    assert drop_host_columns(result.rows()) == serial_rows


def test_worker_has_no_blocking_read_during_job_and_exits_with_study(short_run, tmp_path):
    """A blocking read of the request pipe would hang imports on Windows."""
    (file := tmp_path / "inspects.py").write_text(INSPECTING_PLUGIN)
    (variant,) = build_grid(["liver-hifu"], {}, short_run | {"controller.kind": f"{file}:Mine"}, 1)
    command = [sys.executable, "-m", serve_jobs.__module__, tmp_path / "dump"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as worker:
        try:
            pickle.dump(StudyJob(variant, 0), worker.stdin)
            worker.stdin.flush()
            assert worker.stderr.readline().strip() == b"stdin '' blocking False"
            worker.stdin.close()
            assert worker.wait(timeout=60) == 0
        finally:
            worker.kill()


def test_missing_dask_error_names_the_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(hil.InputError, match=r"mr-hil\[dask\]"):
        hil.sweep("liver-hifu", DELAYS, scheduler="unused", out=tmp_path)


def test_job_that_kills_its_worker_aborts_only_itself(short_run, tmp_path):
    class ExitOnUnpickle:
        def __reduce__(self):
            return os._exit, (1,)

    (variant,) = build_grid(["liver-hifu"], {}, short_run, 1)
    with start_worker_pool(1, tmp_path / "scratch") as submit_job:
        fatal = submit_job(StudyJob(variant, ExitOnUnpickle()))
        following = submit_job(StudyJob(variant, 0))
        assert fatal.result() == WORKER_DIED
        assert following.result().metrics["duty_cycle"] > 0.9


def test_hanging_run_is_aborted_but_slow_run_finishes(serial_rows, short_run, tmp_path):
    """The slow run as a whole exceeds the timeout. `serial_rows` has compiled the kernels."""
    (file := tmp_path / "stalls.py").write_text(STALLING_PLUGINS)
    vary, out = {"controller.kind": [f"{file}:Hanging", f"{file}:Slow"]}, tmp_path / "out"
    hanging, slow = hil.sweep(
        "liver-hifu", vary, short_run, workers=2, patience_s=5, out=out
    ).rows()
    assert hanging["verdict"] == "aborted"
    assert hanging["error"].startswith("It hung at stalls.py, line 14, in step")
    assert (slow["error"], slow["error_mm_rms"]) == ("", serial_rows[0]["error_mm_rms"])


def test_infinite_loop_that_calls_hil_counts_as_one_call(tmp_path):
    code = f"""
import pathlib, sys
from {enforce_call_timeout.__module__} import enforce_call_timeout
from {is_host_dependent.__module__} import is_host_dependent

def loop_forever():
    while True:
        is_host_dependent("a")

with enforce_call_timeout(0.2, pathlib.Path(sys.argv[1])):
    exec("loop_forever()", dict(__package__="hil", loop_forever=loop_forever))
"""
    (script := tmp_path / "mine.py").write_text(code)
    assert subprocess.run([sys.executable, script, tmp_path / "dump"], timeout=120).returncode
    assert find_hang_location(tmp_path / "dump", [str(script)]).endswith("in loop_forever")
