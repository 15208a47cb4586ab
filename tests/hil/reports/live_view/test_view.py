"""Tests of the live view's process, its access rules, and its page in headless Chromium."""

import json
import math
import os
import pickle
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit
from urllib.request import ProxyHandler, build_opener

import numpy as np
import psutil
import pytest

import hil
from hil.cli import main
from hil.metrics.registry import get_metrics
from hil.reports.live_view import view as view_module
from hil.reports.live_view.hifu import HifuView
from hil.reports.live_view.panels import PageUpdate
from hil.reports.live_view.server import UpdateLog

SHORT = {"learning.duration_s": 3, "duration_s": 2}
needs_signals = pytest.mark.skipif(sys.platform == "win32", reason="it needs POSIX signals")
open_url = build_opener(ProxyHandler({})).open


def create_view(speed=math.inf):
    return hil.LiveView(speed, open_browser=False)


def find_server(parent_pid=None):
    children = psutil.Process(parent_pid).children()
    return next((p for p in children if "hil.reports.live_view.server" in p.cmdline()), None)


def read_state(stream):
    """Return the state after all the messages in the server's `stream`."""
    messages = (json.loads(line.removeprefix(b"data: ")) for line in stream if line.strip())
    return {key: value for message in messages for key, value in message["state"].items()}


def select_reproducible(metrics):
    return {name: v for name, v in metrics.items() if not get_metrics()[name].is_host_dependent}


@pytest.fixture(scope="module")
def expected_metrics():
    with hil.ClosedLoop("liver-hifu", SHORT) as loop:
        loop.run_until(math.inf)
    return select_reproducible(loop.result.metrics)


def test_run_with_a_view_has_the_same_metrics(tmp_path, caplog, expected_metrics):
    result = hil.run("liver-hifu", SHORT, out=tmp_path, report=False, view=create_view())
    assert select_reproducible(result.metrics) == expected_metrics
    assert [message[:28] for message in caplog.messages] == ["Live view: http://127.0.0.1:"]
    assert find_server() is None


def test_only_the_treatment_is_paced(monkeypatch):
    class FakeTime:
        now_s = 0.0

        def monotonic(self):
            return self.now_s

        def sleep(self, duration_s):
            self.now_s += duration_s

    monkeypatch.setattr(view_module, "time", clock := FakeTime())
    with create_view(0.5) as view, hil.ClosedLoop("liver-hifu", SHORT) as loop:
        view.attach_loop(loop)
        loop.run_until(loop.scenario.treatment_start_ns)
        assert clock.now_s == 0
        loop.run_until(math.inf)
    assert clock.now_s == pytest.approx(4, abs=0.2)


@needs_signals
@pytest.mark.parametrize("signal_name", ["SIGKILL", "SIGSTOP"])
def test_dead_or_stalled_server_does_not_affect_the_run(signal_name, expected_metrics, monkeypatch):
    monkeypatch.setattr(view_module, "EXIT_TIMEOUT_S", 0.1)
    with create_view() as view, hil.ClosedLoop("liver-hifu", SHORT) as loop:
        view.attach_loop(loop)
        loop.run_until(1e9)
        (server := find_server()).send_signal(getattr(signal, signal_name))
        loop.run_until(math.inf)
    assert select_reproducible(loop.result.metrics) == expected_metrics
    assert not server.is_running()


def test_failing_panel_stops_only_the_view(tmp_path, monkeypatch, caplog, expected_metrics):
    monkeypatch.setattr(HifuView, "update_panels", lambda *_: 1 / 0)
    result = hil.run("liver-hifu", SHORT, out=tmp_path, report=False, view=create_view(10))
    assert select_reproducible(result.metrics) == expected_metrics
    assert "the run continues: ZeroDivisionError" in caplog.text


@needs_signals
def test_ctrl_c_shows_the_abort_and_ends_the_server(tmp_path):
    code = "import sys, hil.cli; sys.exit(hil.cli.main())"
    options = "--view", "--set=learning.duration_s=3", f"--out={tmp_path}"
    command = [sys.executable, "-c", code, "run", "liver-hifu", *options]
    environment = os.environ | {"BROWSER": "false", "DISPLAY": "", "WAYLAND_DISPLAY": ""}
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=environment) as process:
        try:
            url = process.stderr.readline().decode().split()[-1]
            server = find_server(process.pid)
            with open_url(f"{url}updates", timeout=120) as stream:
                next(line for line in stream if b'"treatment"' in line)
                process.send_signal(signal.SIGINT)
                assert read_state(stream)["result"]["verdict"] == "aborted"
            server.wait(30)
        finally:
            process.kill()  # the report is not needed


def test_server_exits_when_its_parent_is_killed():
    code = "import hil\nwith hil.LiveView(open_browser=False): print(flush=True); input()"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as process:
        process.stdout.readline()
        process.kill()
        _, errors = process.communicate(timeout=30)  # the server holds stderr until it exits
    assert errors.startswith(b"Live view: ")
    assert b"Traceback" not in errors


def test_server_answers_only_get_with_its_token_and_a_local_host():
    with create_view() as view:
        url = urlsplit(view.url)

        def send_request(path, method="GET", host=url.netloc):
            with closing(HTTPConnection(url.netloc, timeout=30)) as connection:
                connection.request(method, path, headers={"Host": host})
                with connection.getresponse() as response:
                    return response

        assert [c.laddr.ip for c in find_server().net_connections()] == ["127.0.0.1"]
        page = send_request(url.path)
        assert page.status == send_request(url.path, host="localhost:8000").status == 200
        assert "default-src 'self'" in page.headers["Content-Security-Policy"]
        assert "Access-Control-Allow-Origin" not in page.headers
        assert send_request("/").status == send_request("/wrong/updates").status == 403
        assert send_request(url.path, host="other.test").status == 403
        assert send_request(f"{url.path}../server.py").status == 404
        assert send_request(url.path, "POST").status == 501


def test_slow_page_gets_the_newest_state_and_every_recent_sample():
    log = UpdateLog()
    for time_s in range(100):
        update = PageUpdate({"status": {"time_s": time_s}})
        update.add_samples("x", np.array([time_s * 1e9]), np.array([np.nan]))
        log.append_update(pickle.loads(pickle.dumps(update)))
    log.close()
    (message,) = map(json.loads, log.iter_messages())
    assert message["state"] == {"status": {"time_s": 99}}
    assert [chunk["x"] for chunk in message["series"]] == [[[t], [None]] for t in range(39, 100)]


@pytest.mark.parametrize("speed", ["0", "-1", "nan"])
def test_invalid_speed_is_refused(speed, capsys):
    assert main(["run", "liver-hifu", f"--view-speed={speed}"]) == 2
    assert "speed must be positive" in capsys.readouterr().err


def test_missing_bokeh_names_the_extra(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "bokeh", None)
    assert main(["run", "liver-hifu", "--view"]) == 2
    assert "--view needs Bokeh: pip install 'mr-hil[view]'" in capsys.readouterr().err


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=["--disable-gpu"])


@pytest.fixture
def page(browser):
    """Yield a page, and check afterwards that it had no error and no remote request."""
    page, problems = browser.new_page(), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("request", lambda r: urlsplit(r.url).hostname == "127.0.0.1" or problems.append(r.url))
    yield page
    page.close()
    assert problems == []


def wait_for_text(page, selector, text):
    page.locator(selector).filter(has_text=text).wait_for()


def test_page_follows_a_run_and_keeps_its_verdict(page, tmp_path):
    (scenario := tmp_path / "a&amp;b.yaml").write_text("extends: liver-mlc")
    overrides = SHORT | {"limits.latency_ms": 60}
    with create_view() as view, hil.ClosedLoop(scenario, overrides) as loop:
        view.attach_loop(loop)
        page.goto(view.url)
        loop.run_until(2e9)
        wait_for_text(page, "#state", "Beam held: learning")
        wait_for_text(page, ".caption", "frame 18, learning")
        loop.run_until(math.inf)
    wait_for_text(page, "#state", "FAIL")
    wait_for_text(page, ".caption", "frame 58, confidence")
    wait_for_text(page, ".over", f"{loop.result.metrics['latency_ms_max']:.1f} ms")
    assert page.text_content("#title") == "a&amp;b"
    assert "Latency, maximum" in page.text_content("#reason")
    assert {"Error, mm", "Beam's eye view"} <= set(page.locator("h2").all_text_contents())
    count_grey_levels = """canvases => new Set(canvases.flatMap(
        c => [...c.getContext("2d").getImageData(0, c.height >> 1, c.width, 1).data])).size"""
    assert page.locator(".plane canvas").evaluate_all(count_grey_levels) > 20


def test_page_without_truth_names_no_error(page, make_sheet, tmp_path):
    overrides = {
        "scanner.file": make_sheet(duration_s=9).save_cine(tmp_path / "cine.npz"),
        "scanner.orientation": "sagittal",
        "target.point_px": [30, 20],
        "device.kind": "mock-mlc",
        "aperture.kind": "circle",
    }
    with create_view() as view, hil.ClosedLoop("recorded-hifu", SHORT | overrides) as loop:
        view.attach_loop(loop)
        page.goto(view.url)
        loop.run_until(5e9)
        wait_for_text(page, "#phase", "treatment")
        text = page.inner_text("body").lower()
        assert "beam to estimate" in text
        assert "error" not in text
        assert "true target" not in text
    wait_for_text(page, "#state", "ABORTED")
