"""Tests of whole runs with crossing planes on the phantom, and of slice tracking."""

from itertools import islice

import numpy as np
import pytest
from PIL import Image

import hil
from hil.reports.animation import SIDE_PX
from hil_drivers.devices.scanner import MockScanner
from hil_scenarios.builder import build_source
from hil_scenarios.config.loader import load_scenario

SMALL = {"scanner__matrix": [64, 56], "learning__duration_s": 6}


def test_planes_follow_a_shift_out_of_both(run_scenario):
    shift = {"kind": "drift", "at_s": 8, "duration_s": 3, "by_mm": [7, -8, 0]}
    result = run_scenario("liver-hifu-3d", report=True, **SMALL, events=[shift])
    assert result.metrics["error_mm_rms"] < 0.9
    assert result.metrics["duty_cycle"] > 0.95
    run = hil.load(result.folder)
    assert [abs(plane.normal).tolist() for plane in run.planes] == [[1, 0, 0], [0, 1, 0]]
    for index, plane in enumerate(run.planes):
        is_own = (run.frames["slice"] == index) & (run.frames["fate"] == "used")
        heights_mm = plane.compute_height_mm(run.target.position_mm)
        moved_mm = np.interp(run.frames["acquired_ns"][is_own], run.target.time_ns, heights_mm)
        assert np.ptp(moved_mm) > 6
        assert np.std(moved_mm - run.frames["slice_shift_mm"][is_own]) < 0.7
    page = (result.folder / "report.html").read_text(encoding="utf-8")
    assert "<td>coronal</td>" in page
    assert "Slice tracking" in page
    assert not [note for note in result.notes if "true motion" in note]


def test_mlc_forecasts_a_volume_from_crossing_planes(run_scenario):
    result = run_scenario("mr-linac-mlc", **SMALL, duration_s=4, forecast__horizon_ms=250)
    assert result.metrics["dice_3d"] > 0.9


def test_band_lies_where_the_other_plane_was():
    still = {"kind": "sinusoid", "amplitude_mm": 1e-3}
    overrides = {"scanner.snr": 1e6, "scanner.matrix": [32, 33], "breathing": still}

    def render_sagittal(loss):
        scenario = load_scenario("liver-hifu-3d", overrides | {"scanner.cross_band_loss": loss})
        scanner = build_source(scenario).scanner
        scanner.shift_slice(0, 1, 8.0)
        return [scanner.read_frame(a) for a in islice(scanner.iter_acquisitions(), 3)][-1].image

    transmission = np.median(abs(render_sagittal(0.4)) / abs(render_sagittal(0)), axis=0)
    assert transmission.argmin() in (19, 20, 21)  # 8 mm behind the central column, 16
    assert 2 * (1 - transmission).sum() == pytest.approx(0.4 * 6, rel=0.03)  # loss × thickness


@pytest.mark.parametrize(("delay_ms", "first_index"), [(0, 1), (60, 1), (61, 3), (261, 5)])
def test_command_applies_to_acquisitions_that_start_after_its_delay(delay_ms, first_index):
    class BlankModel:
        geometries = (hil.SliceGeometry((1, 1), np.zeros(3), hil.get_direction_vectors("IL")),) * 2
        slice_order = (0, 1)

        def render_image(self, centre_ns, slice, shifts_mm):
            return np.zeros((2, 2))

    scanner = MockScanner(BlankModel(), 10**8, 10**8, delay_ms * 10**6)
    assert scanner.find_next_centre_ns(40 * 10**6, 1) == (first_index + 0.5) * 10**8
    scanner.shift_slice(40 * 10**6, 1, 2.5)
    frames = map(scanner.read_frame, islice(scanner.iter_acquisitions(), 8))
    moved = [frame.index for frame in frames if frame.geometry.origin_mm[1] == 2.5]
    assert moved == list(range(first_index, 8, 2))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"scanner.cross_planes": []}, "slice_tracking: needs cross_planes"),
        ({"scanner.slices": 3}, "needs slices to be 1, got 3"),
        ({"scanner.cross_planes": [{"orientation": "sagittal"}]}, "within 10° of parallel"),
        ({"scanner.cross_planes": [{"tilt_deg": 3}]}, "orientation"),
        ({"power.kind": "constant"}, "thermometry follows one slice"),
    ],
)
def test_impossible_protocol_is_refused(overrides, message):
    with pytest.raises(hil.InputError, match=message), hil.ClosedLoop("liver-hifu-3d", overrides):
        pass


def test_each_plane_has_its_own_signal_and_animation_panel(run_scenario):
    class LoggingEstimator:
        def learn(self, frames, prescription):
            self.prescription = prescription

        def update(self, frame):
            hil.log_signal("normal", abs(frame.geometry.normal))
            position_mm = frame.geometry.to_patient(self.prescription.points_px[0])
            return hil.Estimate.from_position(frame, self.prescription, position_mm, 1)

    result = run_scenario(
        "liver-hifu-3d", **SMALL, duration_s=0.5, estimator__kind=LoggingEstimator
    )
    signals = hil.load(result.folder).signals
    assert (signals["normal.slice0"].values == [1, 0, 0]).all()
    assert (signals["normal.slice1"].values == [0, 1, 0]).all()
    with Image.open(hil.report(result.folder, animation=True).animation) as animation:
        assert animation.width == 2 * SIDE_PX


def test_true_predictor_allows_for_the_scanner_clock(run_scenario):
    settings = {"estimator__kind": "truth", "predictor__kind": "truth", "duration_s": 2, **SMALL}
    errors_mm = [
        run_scenario(**settings, transport__scanner_clock__offset_ms=ms).metrics["error_mm_rms"]
        for ms in (0, 200)
    ]
    assert errors_mm[1] == pytest.approx(errors_mm[0], abs=1e-6)
