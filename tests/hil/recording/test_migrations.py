"""Run directories that release 0.3 saved. Never write them again with a later release."""

from pathlib import Path

import pytest

import hil
from hil.metrics.registry import get_metrics

DIRECTORIES = sorted(Path(__file__).with_name("release_0_3").iterdir())


@pytest.mark.parametrize("directory", DIRECTORIES, ids=lambda path: path.name)
def test_run_of_0_3_is_loaded_rescored_reported_and_run_again(directory, tmp_path):
    saved = hil.load(directory)
    seeded = {
        k: v for k, v in saved.result.metrics.items() if not get_metrics()[k].is_host_dependent
    }
    rescored = saved.compute_metrics()
    assert {name: rescored[name] for name in seeded} == pytest.approx(seeded)
    page = hil.report(directory, out=tmp_path / "report.html").page.read_text(encoding="utf-8")
    assert ("Fluence</h2>" if saved.fluence else "Thermal dose</h2>") in page
    again = hil.run(directory / "scenario.yaml", out=tmp_path / "again", report=False).metrics
    # The heating run uses direct-pca, whose estimates in a run of 0.6 s differ from those of 0.3.
    tolerance = 0.02 if saved.fluence else 0.3
    assert {name: again[name] for name in seeded} == pytest.approx(seeded, rel=tolerance, abs=0.02)
