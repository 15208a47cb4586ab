"""Tests of what a notebook shows: the HTML of results, and the signatures in its help."""

import inspect
import shutil
from dataclasses import replace

import numpy as np
import pytest

import hil
from hil.notebook import NotebookDisplay

SHORT_RUN = {"duration_s": 1, "estimator.kind": "truth", "scanner.matrix": [32, 32]}
PUBLIC_OBJECTS = {name: getattr(hil, name) for name in hil.__all__} | {
    name: getattr(hil.staging, name) for name in hil.staging.__all__
}


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_public_object_and_its_methods_have_signatures(name):
    value = PUBLIC_OBJECTS[name]
    functions = [function for _, function in inspect.getmembers(value, inspect.isfunction)]
    is_exception = isinstance(value, type) and issubclass(value, Exception)
    for function in [value] * (callable(value) and not is_exception) + functions:
        assert str(inspect.signature(function)).startswith("(")


def test_every_result_with_an_output_directory_has_a_notebook_display():
    classes = [c for c in PUBLIC_OBJECTS.values() if "folder" in getattr(c, "__match_args__", ())]
    assert hil.Sweep in classes
    assert [cls for cls in classes if not issubclass(cls, NotebookDisplay)] == []


def test_result_shows_figures_only_of_its_own_run(tmp_path):
    result = hil.run("liver-hifu", SHORT_RUN, out=tmp_path / "run", report=False)
    html = result._repr_html_()
    assert f"<td>{result.metrics['error_mm_rms']:.2f} mm</td>" in html
    assert html.count("<img") == 2
    assert "body {" not in html  # it would restyle the notebook
    other = replace(result, metrics=result.metrics | {"wall_s": 0}, notes=["<b>note"])
    assert "<img" not in other._repr_html_()
    assert "&lt;b&gt;note" in other._repr_html_()
    shutil.rmtree(result.folder)
    assert "<table>" in result._repr_html_()


def test_run_that_was_aborted_before_treatment_shows_its_reason():
    with hil.ClosedLoop("liver-hifu", SHORT_RUN) as loop:
        loop.run_until(1e9)
    assert "the loop was left before its end" in loop.recorded_run._repr_html_()


def test_tracks_show_their_metrics_and_a_figure(make_sheet, tmp_path):
    cine = make_sheet(duration_s=6).save_cine(tmp_path / "cine.npz")
    tracks = hil.track(cine, [(30, 20)], learning_s=4, animation=False, out=tmp_path / "out")
    tracks.points_px[3] = np.nan
    html = tracks._repr_html_()
    assert "<td>frames</td><td>30</td>" in html
    assert html.count("<img") == 1


def test_result_without_its_report_falls_back_to_text(tmp_path):
    assert hil.Reproduction(tmp_path, [], {})._repr_html_() is None
