"""The record alone gives every metric, and each metric is declared once."""

from dataclasses import fields

import h5py
import pytest

import hil
from hil.metrics.registry import get_metrics, list_metric_groups
from hil.recording.hdf5 import LAYOUTS

QUICK = {"duration_s": 2, "learning__duration_s": 3}


def assert_rescoring_is_exact(result):
    saved = hil.load(result.folder)
    assert saved.result == result
    expected = {name: v for name, v in result.metrics.items() if not name.endswith("wall_s")}
    assert saved.compute_metrics() == expected
    assert result.metrics.keys() <= get_metrics().keys()


@pytest.mark.parametrize(
    ("scenario", "settings"),
    [
        ("liver-ablation", {"power": {"kind": "dose"}, "device__kind": "serial-hifu"}),
        ("liver-mlc", {"forecast__horizon_ms": 200}),
        ("liver-mlc", {"aperture__kind": "circle", "device__kind": "serial-mlc"}),
        ("bench-phantom", {}),
        ("latency-test", {"duration_s": 16, "breathing__steps_from_s": 13}),
    ],
)
def test_rescoring_a_loaded_run_gives_its_saved_metrics(run_scenario, scenario, settings):
    assert_rescoring_is_exact(run_scenario(scenario, **QUICK | settings))


def test_rescoring_a_plan_gives_its_saved_metrics(run_scenario, data_directory):
    plan = data_directory / "plans/agility-vmat.dcm"
    assert_rescoring_is_exact(run_scenario("liver-mlc", plan__file=plan, duration_s=120))


def test_rescoring_a_recording_gives_its_saved_metrics(run_scenario, make_sheet, tmp_path):
    moving = make_sheet(duration_s=14)
    track = moving.save_track(tmp_path / "track.csv", gaps=range(60, 64))
    files = {"scanner__file": moving.save_cine(tmp_path / "cine.npz"), "reference__file": track}
    result = run_scenario("recorded-hifu", scanner__orientation="sagittal", **files)
    assert "gap_agreement_mm_rms" in result.metrics
    assert_rescoring_is_exact(result)


def test_rescoring_an_mlc_reads_the_leaves_and_not_the_saved_exposure(run_scenario):
    """Moving one bank out by 1 mm adds 1 mm times the 30 mm that the jaws leave open."""
    still = {"breathing": {"kind": "sinusoid", "amplitude_mm": 0.001}, "estimator__kind": "truth"}
    result = run_scenario("liver-mlc", aperture__kind="rectangle", **still, **QUICK)
    with h5py.File(result.folder / "run.h5", "r+") as file:
        file["device/leaves_mm"][:, 1] += 1
        del file["exposure"]
    added_cm2 = hil.load(result.folder).compute_metrics()["exposure_over_cm2"]
    assert 0.3 <= added_cm2 - result.metrics["exposure_over_cm2"] <= 0.6


def test_no_metric_is_declared_twice():
    names = [metric.name for group in list_metric_groups() for metric in group.metrics]
    assert len(names) == len(set(names))


@pytest.mark.parametrize("cls", LAYOUTS, ids=lambda cls: cls.__name__)
def test_every_field_has_a_stored_name(cls):
    assert sorted(LAYOUTS[cls].values()) == sorted(field.name for field in fields(cls))
