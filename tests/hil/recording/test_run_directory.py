"""Tests of loading, reporting and animating a saved run directory."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

import hil
from hil.cli.app import main
from hil.metrics import timeline
from hil.metrics.statistics import compute_rms
from hil.reports import animation
from hil.reports.figures import tracking

SMALL_RUN = {"scanner__matrix": [32, 32], "learning__duration_s": 4, "estimator__kind": "truth"}
FAILING_PLUGIN = """
import hil
class FailingPredictor:
    def observe(self, estimate): self.position_mm = estimate.position_mm
    def at(self, time_ns):
        assert time_ns < 6e9
        return hil.Forecast(time_ns, self.position_mm)
"""


@pytest.fixture
def first_format_run(tmp_path):
    """Return a copy of a run that version 0.1.0 wrote. Never regenerate the original."""
    return Path(shutil.copytree(Path(__file__).with_name("first_format"), tmp_path / "old"))


def update_summary(run_directory, **changes):
    path = run_directory / "summary.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def find_colour_centroid(image, colour, box):
    """Return the mean (row, column) of the pixels of `image` within `box` that have `colour`."""
    pixels = np.array(image.convert("RGB").crop(box), int)
    expected_rgb = Image.new("RGB", (1, 1), colour).getpixel((0, 0))
    return np.argwhere(np.abs(pixels - expected_rgb).sum(axis=2) < 30).mean(axis=0)


def test_first_format_run_loads_reports_and_reruns(first_format_run, tmp_path):
    saved = hil.load(first_format_run)
    samples, metrics = saved.timeline(), saved.result.metrics
    assert len(samples.time_ns) == 1000
    assert compute_rms(samples.error_mm[samples.beam_on]) == pytest.approx(metrics["error_mm_rms"])
    assert saved.frames["slice"].tolist() == [0] * metrics["frames"]
    assert saved.holds.reason.tolist() == ["learning", "none", "stopped"]
    assert saved.result.origins["clock"] == "simulated"
    assert saved.beam.leaves_mm is saved.heat is saved.fluence is None
    assert main(["report", str(first_format_run), "--animation"]) == 0
    assert (first_format_run / "report.html").read_text().count("<img") == 4
    with Image.open(first_format_run / "report.gif") as gif:
        assert gif.n_frames == 15
    rerun = hil.run(first_format_run / "scenario.yaml", out=tmp_path / "rerun", report=False)
    assert rerun.metrics["frames"] == metrics["frames"]


@pytest.mark.parametrize("scenario", ["liver-mlc", "liver-ablation"])
def test_saved_run_reproduces_its_metrics(run_scenario, scenario, monkeypatch):
    result = run_scenario(scenario, duration_s=1.5, **SMALL_RUN)
    saved = hil.load(result.folder)
    assert saved.result == result
    monkeypatch.setattr(timeline, "CHUNK_NS", 250_000_000)
    recomputed = saved.compute_metrics()
    assert recomputed == pytest.approx(
        {name: result.metrics[name] for name in recomputed}, abs=1e-4
    )
    assert {"gamma_pass_rate", "peak_rise_c"} & recomputed.keys()


def test_decimated_timeline_keeps_peaks_and_beam_transitions(run_scenario, monkeypatch):
    saved = hil.load(run_scenario("liver-hifu-gated", **SMALL_RUN).folder)
    monkeypatch.setattr(tracking, "DECIMATION_BINS", 10)
    full, decimated = saved.timeline(), tracking.decimate_timeline(saved.record)
    assert len(decimated.time_ns) < 200
    assert decimated.error_mm[decimated.beam_on].max() == saved.result.metrics["error_mm_max"]
    assert np.array_equal(np.ptp(decimated.target_mm, axis=0), np.ptp(full.target_mm, axis=0))
    transitions_ns = [
        samples.time_ns[1:][np.diff(samples.beam_on)].tolist() for samples in (full, decimated)
    ]
    assert transitions_ns[0] == transitions_ns[1] != []
    assert saved.timeline(6, 6.002).time_ns.tolist() == [6_000_000_000, 6_001_000_000]


def test_aborted_run_loads_and_reports_without_importing_its_plugin(run_scenario, tmp_path):
    (plugin := tmp_path / "failing.py").write_text(FAILING_PLUGIN)
    with pytest.raises(hil.RunAbortedError) as raised:
        run_scenario(predictor__kind=f"{plugin}:FailingPredictor", **SMALL_RUN)
    plugin.write_text("raise SystemExit('the plug-in was run')")
    saved = hil.load(raised.value.folder)
    assert saved.result.verdict == "aborted"
    assert saved.timeline().time_ns[-1] == pytest.approx(6e9, abs=5e7)
    assert "ABORTED" in hil.report(raised.value.folder, animation=True).page.read_text()


def test_killed_run_loads_up_to_last_complete_frame(first_format_run):
    update_summary(first_format_run, verdict="aborted", checks=[], metrics={})
    (first_format_run / "run.h5").unlink()
    lines = (first_format_run / "frames.csv").read_text().splitlines()
    (first_format_run / "frames.csv").write_text("\n".join(lines[:12])[:-9])
    saved = hil.load(first_format_run)
    assert saved.frames["frame"].tolist() == list(range(10))
    assert saved.target is None
    assert "killed" in hil.report(first_format_run).page.read_text()
    with pytest.raises(hil.InputError, match="no record of a treatment"):
        hil.report(first_format_run, animation=True)


@pytest.mark.parametrize("name", ["summary.json", "scenario.yaml", "frames.csv", "run.h5"])
def test_truncated_or_missing_file_is_named_in_error(first_format_run, name):
    (first_format_run / name).write_bytes((first_format_run / name).read_bytes()[:500])
    with pytest.raises(hil.InputError, match=f"{name} is damaged"):
        hil.load(first_format_run)
    (first_format_run / name).unlink()
    with pytest.raises(hil.InputError, match=name):
        hil.load(first_format_run)


def test_load_rejects_incomplete_newer_or_foreign_directory(first_format_run):
    with h5py.File(first_format_run / "run.h5", "r+") as file:
        del file["device/focus_mm"]
    with pytest.raises(hil.InputError, match="lacks 'focus_mm'"):
        hil.load(first_format_run)
    update_summary(first_format_run, format=2)
    with pytest.raises(hil.InputError, match=r"format 2.*Upgrade"):
        hil.load(first_format_run)
    (first_format_run / "summary.json").write_text('{"format": 1, "metrics": {}}')
    with pytest.raises(hil.InputError, match="another command's"):
        hil.load(first_format_run)


@pytest.mark.parametrize(
    "options", ["--out x.h5", "--start-s 5", "--animation --start-s 9", "--animation --end-s nan"]
)
def test_invalid_report_option_writes_no_file(first_format_run, options, monkeypatch):
    monkeypatch.chdir(first_format_run)
    assert main(["report", ".", *options.split()]) == 2
    assert len(list(first_format_run.iterdir())) == 4


def test_animation_shows_true_target_displacement(run_scenario):
    """At 5 s the target is 5 mm inferior, and at 7 s it is 5 mm superior."""
    static_beam = {"controller__kind": "static", "breathing__kind": "sinusoid"}
    run_directory = run_scenario("liver-mlc", duration_s=2.5, **static_beam, **SMALL_RUN).folder
    side_px, displacements_px = animation.SIDE_PX, []
    with Image.open(hil.report(run_directory, animation=True).animation) as gif:
        for left_px in (0, side_px):
            box, centroids_px = (left_px, animation.HEAD_PX, left_px + side_px, gif.height), []
            for frame in (0, 28):
                gif.seek(frame)
                centroids_px.append(find_colour_centroid(gif, animation.TARGET, box))
            displacements_px.append(centroids_px[1] - centroids_px[0])
    assert displacements_px[0] == pytest.approx([-10 * side_px / animation.VIEW_MM, 0], abs=1.5)
    assert displacements_px[1][0] == pytest.approx(
        0, abs=1.5
    )  # the leaves travel superior-inferior
    assert displacements_px[1][1] > 10


def test_animation_shows_recording_only_if_its_hash_matches(run_scenario, make_sheet, tmp_path):
    sheet = make_sheet(duration_s=13)
    cine, track = sheet.save_cine(tmp_path / "cine.npz"), sheet.save_track(tmp_path / "track.csv")
    files = {"scanner__file": str(cine), "reference__file": str(track)}
    run_directory = run_scenario("recorded-hifu", scanner__orientation="sagittal", **files).folder
    track.unlink()
    saved, gif = hil.load(run_directory), tmp_path / "a.gif"
    assert "hash matches" in animation.write_animation(gif, saved, None, None)
    sheet.save_cine(cine, sheet.render_images()[::-1])
    assert "has changed" in animation.write_animation(gif, saved, None, None)
    cine.unlink()
    assert hil.report(run_directory, animation=True).images.startswith("No anatomy is shown")
