"""Tests of the readers on real recordings and plans, which are stored beside the checkout."""

from pathlib import Path

import numpy as np
import pytest
from pydicom import dcmread

from hil_drivers.geometry.beam import BeamsEyeView
from hil_drivers.io.cine.reader import CineOptions, read_cine, read_slices
from hil_drivers.io.dicom.plan import read_plan
from hil_drivers.io.tables.trace import TraceOptions, read_trace
from hil_drivers.io.tables.track import read_track

ROOT = next(path for path in Path(__file__).resolve().parents if (path / "pyproject.toml").exists())
DATA = ROOT.parent / "shared" / "data"
RATES_HZ = {"markers": 10, "tumour": 5, "liver-kim": 5, "hexamotion-lung": 50, "varian-rpm": 25}

pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the real data is absent")


@pytest.mark.parametrize("name", ["liver-a", "liver-b.npz"])
def test_liver_cine_matches_its_vessel_track(name):
    path = DATA / "cine" / name
    cine = read_cine(path, CineOptions())
    track = read_track(path.with_name(f"{path.stem}-vessels.csv"), cine)
    assert len(cine.frames) == len(track.points_px) == 498
    assert np.diff(cine.times_s) == pytest.approx(1 / 6, abs=0.005)
    assert cine.pixel_mm == pytest.approx((1.818, 1.818), abs=0.001)


def test_chest_cine_has_two_simultaneous_slices():
    cines = read_slices(DATA / "cine" / "chest-two-slices.npz", CineOptions())
    assert [cine.slice_mm for cine in cines] == [0, 45]
    assert np.array_equal(cines[0].times_s, cines[1].times_s)


def test_enhanced_dicom_gives_six_timed_slices():
    cines = read_slices(DATA / "cine" / "enhanced-dicom", CineOptions())
    assert [cine.frames.shape for cine in cines] == [(4, 64, 64)] * 6
    assert [cine.times_s[1] for cine in cines] == pytest.approx([0.66, 0.5, 0.82] * 2)
    assert np.diff([cine.slice_mm for cine in cines]) == pytest.approx(2.4, abs=0.001)
    # FrameAcquisitionDuration is that of the whole series here.
    assert (cines[0].acquisition_ms, cines[0].get_prf_constants()) == (None, (3, 30))


def test_liver_cine_is_equal_in_dicom_and_nifti():
    names = "liver-a", "liver-a-first20.nii.gz"
    dicom, nifti = (read_cine(DATA / "cine" / name, CineOptions()) for name in names)
    assert np.array_equal(nifti.frames, dicom.frames[:20])
    assert nifti.times_s == pytest.approx(dicom.times_s[:20], abs=0.005)
    for name in ("pixel_mm", "origin_mm", "axes"):
        assert getattr(nifti, name) == pytest.approx(getattr(dicom, name), abs=1e-4)


@pytest.mark.parametrize("path", sorted(DATA.glob("traces/*/*")), ids=lambda path: path.name)
def test_every_trace_is_read_without_options(path):
    trace = read_trace(path, TraceOptions())
    steps = np.diff(trace.times_s) * (RATES_HZ.get(path.parent.name) or RATES_HZ[path.stem])
    assert np.median(steps) == pytest.approx(1, rel=0.01)
    assert steps.max() < 3.5
    min_range_mm = 0.5 if path.stem == "breath-hold" else 3
    assert min_range_mm < np.ptp(trace.positions_mm, axis=0).max() < 50


@pytest.mark.parametrize(
    ("name", "number", "technique", "mu", "points", "pairs", "gantry_deg"),
    [
        ("agility-rectangle", 1, "static", 301.94, 2, 80, [0, 0]),
        ("agility-vmat", 1, "vmat", 157.24, 32, 80, [90, 150]),
        ("agility-vmat", 2, "vmat", 158.78, 31, 80, [270, 210]),
        ("millennium-sliding-window", 1, "sliding-window", 97, 92, 60, [327, 327]),
        ("millennium-sliding-window", 2, "sliding-window", 87, 94, 60, [0, 0]),
        ("millennium-sliding-window", 3, "sliding-window", 89, 103, 60, [56, 56]),
        ("millennium-sliding-window", 4, "sliding-window", 94, 95, 60, [150, 150]),
    ],
)
def test_every_beam_has_expected_technique_meterset_and_angles(
    name, number, technique, mu, points, pairs, gantry_deg
):
    beam = read_plan(DATA / "plans" / f"{name}.dcm", number)
    assert (beam.technique, beam.leaves_mm.shape) == (technique, (points, 2, pairs))
    assert beam.meterset_mu[-1] == pytest.approx(mu, abs=0.01)
    assert beam.gantry_deg[[0, -1]] == pytest.approx(gantry_deg)


@pytest.mark.parametrize("number", [1, 2])
def test_beam_axis_passes_through_planned_surface_entry_point(number):
    path = DATA / "plans" / "agility-vmat.dcm"
    start = dcmread(path, force=True).BeamSequence[number - 1].ControlPointSequence[0]
    beam = read_plan(path, number)
    source_direction = BeamsEyeView(beam.gantry_deg, beam.collimator_deg, beam.couch_deg).axes[0, 2]
    entry_mm = start.IsocenterPosition + source_direction * (
        beam.source_mm - start.SourceToSurfaceDistance
    )
    assert entry_mm == pytest.approx(list(start.SurfaceEntryPoint), abs=0.1)
