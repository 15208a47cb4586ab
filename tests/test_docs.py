"""Tests that the documentation's references, examples and links match the code."""

import re
import runpy
from pathlib import Path

import pytest

import hil

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
EXAMPLES = [
    block
    for page in PAGES
    for block in re.findall(r"```yaml\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
]


def test_key_reference_matches_generated_page():
    page = runpy.run_path(ROOT / "docs/make_keys.py")["render_page"]()
    assert (ROOT / "docs/keys.md").read_text(encoding="utf-8") == page


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_example_scenario_loads(example, tmp_path):
    (tmp_path / "example.yaml").write_text(example)
    assert hil.show(tmp_path / "example.yaml").startswith("format: 1")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_api_reference_names_every_public_name():
    text = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert [name for name in hil.__all__ if f"hil.{name}" not in text] == []


def test_api_example_runs_as_written(capsys):
    text = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    exec(re.findall(r"```python\n(.*?)```", text, re.DOTALL)[0], {})
    assert capsys.readouterr().out.startswith("treatment [")
