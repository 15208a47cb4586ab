"""Tests that write each tutorial's files and run its commands, exactly as documented."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest
from jupyter_client.manager import run_kernel

from hil.cli.app import main

PAGE = (Path(__file__).parents[1] / "docs/tutorials.md").read_text(encoding="utf-8")
TUTORIALS = {text.partition("\n")[0]: text for text in PAGE.split("\n## ")[1:]}
NOTEBOOK_CELLS = re.findall(r"```python\n(.*?)```", TUTORIALS.pop("Design a strategy"), re.S)


@pytest.mark.parametrize("title", TUTORIALS)
def test_tutorial_runs_as_written(title, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.process_cpu_count", lambda: 1)  # a study starts one worker per core
    for name, text in re.findall(r"```(?:yaml|python)\n# (\S+)\n(.*?)```", TUTORIALS[title], re.S):
        Path(name).write_text(text)
    for command in re.findall(r"^hil (.*)", TUTORIALS[title], re.M):
        assert main(shlex.split(command)) in (0, 1)  # a `compute*` check may fail
    summaries = [json.loads(path.read_text()) for path in tmp_path.glob("*/summary.json")]
    assert (
        len(summaries)
        == len(list(tmp_path.glob("*/report.html")))
        == TUTORIALS[title].count("--out")
    )
    checks = [check for summary in summaries for check in summary.get("checks", [])]
    assert all(check["status"] == "pass" or check["name"].startswith("compute") for check in checks)


def execute_cell(client, source):
    """Run `source` in the kernel of `client`, and return the HTML and the text that it output."""
    contents = []
    reply = client.execute_interactive(
        source, timeout=300, output_hook=lambda message: contents.append(message["content"])
    )
    assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
    assert [c for c in contents if c.get("name") == "stderr" or "traceback" in c] == []
    return "".join(c.get("data", {}).get("text/html", c.get("text", "")) for c in contents)


def test_strategy_tutorial_runs_in_a_jupyter_kernel(tmp_path, monkeypatch):
    for name in ("JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.setenv("PYTHON_CPU_COUNT", "1")  # a study starts one worker per core
    with run_kernel(cwd=tmp_path) as client:
        assert execute_cell(client, "import sys; print(sys.prefix)").strip() == sys.prefix
        outputs = [execute_cell(client, source) for source in NOTEBOOK_CELLS]
    baseline, with_servo, gated, percentile, prediction, comparison, tuning = outputs
    assert percentile.startswith("95th percentile: ")
    for html in (baseline, with_servo, gated, prediction, comparison, tuning):
        assert "<table>" in html
        assert '<img src="data:image/png' in html
    errors_mm = [
        float(re.search(r"beam is on, RMS</td><td>([\d.]+) mm", html)[1])
        for html in (baseline, with_servo, gated)
    ]
    assert errors_mm[0] > errors_mm[1] > 0.8 > errors_mm[2]
    assert 'alt="Signals"' in gated
    for html in (comparison, tuning):
        assert "Aborted" not in html
    assert "OnTarget" in comparison
    assert "controller.tolerance_mm" in tuning
