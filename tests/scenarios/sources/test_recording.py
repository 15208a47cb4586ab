"""Tests of runs and tracking on recorded cines, synthetic and real."""

import nibabel
import numpy as np
import pytest

import hil


@pytest.fixture
def recording_settings(make_sheet, tmp_path):
    """Return settings for a synthetic cine whose reference track omits frames 0 and 70 to 78."""
    sheet = make_sheet()
    return {
        "scanner__file": sheet.save_cine(tmp_path / "cine.npz"),
        "scanner__orientation": "sagittal",
        "reference__file": sheet.save_track(tmp_path / "track.csv", gaps={0, *range(70, 79)}),
    }


def test_reference_gaps_are_excluded_and_counted(run_scenario, recording_settings):
    result = run_scenario("recorded-hifu", **recording_settings, report=True)
    treatment_s = 23.9 - 11.0115
    assert result.metrics["reference_gap_frames"] == 9
    assert result.metrics["scored_share"] == pytest.approx(1 - 2 / treatment_s, abs=0.002)
    assert result.metrics["error_mm_rms"] < 0.2
    assert 0 < result.metrics["gap_agreement_mm_rms"] < 0.3
    assert result.metrics["latency_ms_p50"] == pytest.approx(100 + 10.75 + 5, abs=0.5)
    assert "through_plane_mm_rms" not in result.metrics
    assert set(result.inputs) == {"scanner.file", "reference.file"}


def test_truth_estimates_are_rejected_in_reference_gaps(run_scenario, recording_settings):
    metrics = run_scenario(
        "recorded-hifu", **recording_settings, estimator__kind="truth", report=True
    ).metrics
    assert metrics["frames_rejected"] == 9
    assert np.isfinite(metrics["gap_agreement_mm_rms"])


def test_low_reference_coverage_fails(
    run_scenario, recording_settings, make_sheet, get_failed_checks
):
    make_sheet().save_track(recording_settings["reference__file"], gaps=range(65, 120))
    assert get_failed_checks(run_scenario("recorded-hifu", **recording_settings)) == {
        "reference_coverage"
    }


def test_repeated_frames_hold_the_beam(run_scenario, recording_settings, make_sheet):
    sheet = make_sheet()
    images = sheet.render_images()
    images[80:] = images[80]
    sheet.save_cine(recording_settings["scanner__file"], images)
    metrics = run_scenario("recorded-hifu", **recording_settings).metrics
    assert metrics["frames_repeated"] == 38
    assert metrics["held_stale_s"] == pytest.approx(23.9 - 16.216 - 0.42, abs=0.011)


def test_error_is_not_assessed_without_reference(run_scenario, recording_settings):
    settings = recording_settings | {"reference__file": None, "target__point_px": [30, 20]}
    result = run_scenario("recorded-hifu", **settings, scanner__acquisition_ms=120, report=True)
    assert [check.status for check in result.checks if check.name == "error"] == ["not-assessed"]
    assert result.headline in ("PASS (timing only)", "FAIL")  # `compute*` may fail
    assert result.metrics["latency_ms_max"] <= 60 + 11.5 + 5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"scanner__file": None}, r"scanner\.file.*reference\.file"),
        ({"scanner__orientation": None}, r"scanner\.orientation"),
        ({"scanner__orientation": "SI"}, "perpendicular directions"),
        ({"reference__file": None}, r"reference\.file.*target\.point_px"),
        ({"reference__point": 4}, r"has only \(0,\)"),
        ({"target__point_px": [30, 60]}, "outside the image"),
        ({"target__frame": 50}, "learning has only 50 frames"),
        ({"control__tick_ms": 250}, "longer than the frame period"),
        ({"duration_s": 60}, r"leaves 12\.9 s"),
        ({"scanner__acquisition_ms": 300}, "longer than the cine's frame period"),
    ],
)
def test_missing_or_invalid_recording_setting_raises_input_error(
    run_scenario, recording_settings, overrides, message
):
    with pytest.raises(hil.InputError, match=message):
        run_scenario("recorded-hifu", **recording_settings | overrides)


def test_closed_loop_passes_on_real_scanner_export(run_scenario, data_directory, get_failed_checks):
    cine, track = data_directory / "cine/liver-a", data_directory / "cine/liver-a-vessels.csv"
    result = run_scenario(
        "recorded-hifu", scanner__file=cine, reference__file=track, reference__point=1
    )
    assert not get_failed_checks(result)
    assert result.metrics["reference_gap_frames"] > 0
    assert result.metrics["duty_cycle"] > 0.98


def test_real_deep_breaths_are_tracked_or_hold_the_beam(run_scenario, data_directory):
    metrics = run_scenario(
        "recorded-hifu",
        scanner={"file": data_directory / "cine/liver-c.npz", "orientation": "sagittal"},
        reference__file=data_directory / "cine/liver-c-vessels.csv",
    ).metrics
    assert metrics["error_over_3mm_share"] < 0.01


def test_real_vessels_are_tracked_better_than_by_dis_medium(data_directory, tmp_path):
    errors_mm = []
    for name, reference_index in {"a": 3, "b.npz": 17, "c.npz": 55, "d.npz": 16}.items():
        table = np.loadtxt(
            data_directory / f"cine/liver-{name[0]}-vessels.csv", delimiter=",", skiprows=1
        )
        points, evaluated = table[table[:, 0] == reference_index, 3:], table[table[:, 1] >= 10]
        cine, out = data_directory / f"cine/liver-{name}", tmp_path / name
        tracks = hil.track(cine, points, reference_frame=reference_index, animation=False, out=out)
        tracked_px = tracks.points_px[evaluated[:, 0].astype(int), evaluated[:, 2].astype(int)]
        errors_mm.append(1.818 * np.linalg.norm(tracked_px - evaluated[:, 3:], axis=1).mean())
    assert max(errors_mm) < 0.6
    assert np.mean(errors_mm) < 0.3


def test_real_diaphragm_is_tracked_despite_intensity_fluctuation(data_directory, tmp_path):
    """The reference is the diaphragm's edge: the largest intensity gradient along one column."""
    cine = data_directory / "cine/chest-two-slices.npz"
    strips = np.load(cine)["frames"][:, 0, 150:215, 120:127].mean(axis=2)
    edge_px = 151 + (strips[:, 2:] - strips[:, :-2]).argmax(axis=1)
    tracks = hil.track(cine, [(edge_px[0], 123)], slice=0, animation=False, out=tmp_path)
    assert np.ptp(edge_px) > 10
    assert np.abs(tracks.points_px[:, 0, 0] - edge_px).mean() < 1
    assert tracks.metrics["frames_rejected"] == 0


def test_track_is_invariant_to_flipped_nifti_rows(make_sheet, tmp_path):
    def track_nifti(name, images, row, row_step_mm):
        affine = np.array([[0, 0, 5, 0], [-2, 0, 0, 0], [0, row_step_mm, 0, 0], [0, 0, 0, 1]])
        image = nibabel.Nifti1Image(images[:, None].T, affine)
        image.header.set_xyzt_units("mm", "sec")
        image.header["pixdim"][4] = 0.2
        nibabel.save(image, file := tmp_path / f"{name}.nii")
        return hil.track(file, [(row, 20)], animation=False, out=tmp_path / name).points_px

    images = make_sheet(duration_s=12).render_images()
    original_px, flipped_px = (
        track_nifti("a", images, 30, -2),
        track_nifti("b", images[:, ::-1], 71 - 30, 2),
    )
    assert [71, 0] + flipped_px * [-1, 1] == pytest.approx(original_px, abs=1e-9)


def test_orientation_letters_state_a_flipped_view(run_scenario, recording_settings, read_csv_rows):
    """By frame 5 the sheet has moved by 2.5 rows and -0.8 columns of 2 mm."""
    settings = {"scanner__orientation": "SP", "reference__file": None, "target__point_px": [30, 20]}
    result = run_scenario("recorded-hifu", **recording_settings | settings, duration_s=1)
    rows = read_csv_rows(result.folder / "frames.csv")
    motion_mm = [float(rows[5][key]) - float(rows[0][key]) for key in ("y_mm", "z_mm")]
    assert motion_mm == pytest.approx([-1.6, 5], abs=0.2)
