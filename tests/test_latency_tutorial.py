"""Run the tutorial of docs/latency.md as written, and check what it says of each result."""

import json
import re
import shlex
from pathlib import Path

import pytest

import hil
from hil.cli.app import main

PAGE = (Path(__file__).parents[1] / "docs/latency.md").read_text(encoding="utf-8")


def test_latency_tutorial_runs_as_written(tmp_path, monkeypatch, get_failed_checks):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hil.reports.html._encode_data_url", lambda figure: "")  # saves drawing
    for name, text in re.findall(r"```(?:yaml|csv)\n# (\S+)\n(.*?)```", PAGE, re.S):
        Path(name).write_text(text)
    for command in re.findall(r"^hil (.*)", PAGE, re.M):
        flags = ["--workers=0"] * command.startswith("budget")
        assert main(shlex.split(command) + flags) in (0, 1)  # a `compute*` check may fail

    measured = hil.load("measured").result
    assert get_failed_checks(measured) == {"latency"}
    assert measured.metrics["latency_ms_p50"] == pytest.approx(67, abs=0.5)
    for name in ("faster", "percentile", "lag"):
        assert not get_failed_checks(hil.load(name).result)

    budget = json.loads(Path("budget/summary.json").read_text())
    assert budget["error_margin"]["margin_ms"] == 20
    assert budget["limit_margins"][0]["margin"] == 80 - measured.metrics["latency_ms_max"]
    stages, worst = (budget["commissioning"][key] for key in ("breakdown", "worst_frame"))
    causes = {s["name"]: s["late_frame_fraction"] for s in stages["stages"]}
    assert (causes["transport: reconstruction"], sum(causes.values())) == (1, 1)
    assert worst["latency_ms"] == measured.metrics["latency_ms_max"]
    assert worst["stages_ms"]["transport: reconstruction"] == pytest.approx(29)
    assert sum(worst["stages_ms"].values()) == pytest.approx(worst["end_to_end_ms"])
    page = Path("budget/report.html").read_text(encoding="utf-8")
    assert all(f"{title}</h2>" in page for title in ("each limit", "the latency", "worst frame"))

    lag = hil.load("lag").result.metrics
    assert lag["end_to_end_ms_p50"] == 100
    assert lag["measured_end_to_end_ms"] == pytest.approx(150, abs=10)
    assert "understates" in Path("lag/report.html").read_text(encoding="utf-8")

    real_ms, replayed_ms = (hil.load(n).stage_delays_ms["processing"] for n in ("wall", "replayed"))
    assert replayed_ms[0] == pytest.approx(real_ms[real_ms > 0][0])
