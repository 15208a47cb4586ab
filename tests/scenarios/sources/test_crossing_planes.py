"""Tests of runs and tracking on crossing planes, exported from the phantom as a scanner would."""

from itertools import islice
from typing import NamedTuple

import nibabel
import numpy as np
import pytest
from pydicom import Dataset
from pydicom.uid import EnhancedMRImageStorage, MRImageStorage

import hil
from hil_drivers.geometry.slices import SliceGeometry
from hil_drivers.io.cine.reader import CineOptions, read_slices
from hil_scenarios.config.loader import load_scenario
from hil_scenarios.sources.base import build_source
from hil_scenarios.sources.reference import PlaneTrack, combine_tracks

FRAME_COUNT = 190


class Plane(NamedTuple):
    images: np.ndarray
    times_s: np.ndarray  # the start of each acquisition
    geometry: SliceGeometry
    truth_mm: np.ndarray

    @property
    def truth_px(self):
        return self.geometry.to_pixel(self.truth_mm)


def render_planes(frame_count=FRAME_COUNT, **overrides):
    """Return the phantom's sagittal and coronal planes, the second cropped and resampled."""
    settings = {"scanner.slice_tracking": False, "duration_s": frame_count / 10} | overrides
    source = build_source(load_scenario("liver-hifu-3d", settings))
    frames = list(map(source.read_frame, islice(source.scanner.iter_acquisitions(), frame_count)))
    planes = []
    for index, geometry in enumerate(source.scanner.geometries):
        images = np.array([abs(frame.image) for frame in frames[index::2]])
        if index:
            images = (images[:, 6:-6, :-1:2] + images[:, 6:-6, 1::2]) / 2
            pixel_mm = geometry.pixel_mm[0], 2 * geometry.pixel_mm[1]
            geometry = SliceGeometry(
                pixel_mm, geometry.to_patient(np.array([6, 0.5])), geometry.axes
            )
        truth_mm = [source.ground_truth.compute_target_mm(f.acquired_ns) for f in frames[index::2]]
        images = np.rint(images * 4000 / images.max()).astype(np.uint16)
        planes.append(
            Plane(images, np.arange(index, frame_count, 2) / 10, geometry, np.array(truth_mm))
        )
    return planes


@pytest.fixture(scope="module")
def planes():
    return render_planes()


def collect_arrays(planes):
    return {
        f"{name}_{index}": values
        for index, (images, times_s, geometry, _) in enumerate(planes)
        for name, values in {
            "frames": images,
            "times_s": times_s,
            "pixel_mm": geometry.pixel_mm,
            "origin_mm": geometry.origin_mm,
            "axes": geometry.axes,
        }.items()
    }


def write_npz(directory, planes):
    np.savez(directory / "cine.npz", **collect_arrays(planes))
    return directory / "cine.npz"


def build_dataset(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return dataset


def get_geometry_tags(geometry):
    return {
        "PixelSpacing": np.round(geometry.pixel_mm, 8).tolist(),
        "ImageOrientationPatient": geometry.axes[::-1].round(8).ravel().tolist(),
        "ImagePositionPatient": geometry.origin_mm.round(8).tolist(),
    }


def format_time(time_s):
    return f"10{time_s // 60:02.0f}{time_s % 60:06.3f}"


def write_classic(directory, planes, series=(5, 5)):
    (directory := directory / "dicom").mkdir()
    for index, (images, times_s, geometry, _) in enumerate(planes):
        for image, time_s in zip(images, times_s, strict=True):
            dataset = build_dataset(
                SOPClassUID=MRImageStorage,
                SeriesNumber=series[index],
                SeriesInstanceUID=f"1.2.{series[index]}",
                AcquisitionTime=format_time(time_s),
                **get_geometry_tags(geometry),
            )
            dataset.set_pixel_data(image, "MONOCHROME2", 16)
            dataset.save_as(directory / f"{time_s:.1f}.dcm", enforce_file_format=True)
    return directory


def write_classic_series(directory, planes):
    return write_classic(directory, planes, series=(8, 7))


def write_enhanced(directory, planes):
    (directory := directory / "dicom").mkdir()
    for index, (images, times_s, geometry, _) in enumerate(planes):
        dataset = build_dataset(SOPClassUID=EnhancedMRImageStorage, SeriesNumber=index + 1)
        dataset.set_pixel_data(images, "MONOCHROME2", 16)
        names = "PixelMeasuresSequence", "PlaneOrientationSequence", "PlanePositionSequence"
        items = ([build_dataset(**{k: v})] for k, v in get_geometry_tags(geometry).items())
        dataset.SharedFunctionalGroupsSequence = [
            build_dataset(**dict(zip(names, items, strict=True)))
        ]
        dataset.PerFrameFunctionalGroupsSequence = [
            build_dataset(FrameContentSequence=[build_dataset(FrameAcquisitionDateTime=timestamp)])
            for timestamp in (f"20240131{format_time(time_s)}" for time_s in times_s)
        ]
        dataset.save_as(directory / f"{index}.dcm", enforce_file_format=True)
    return directory


def write_track(directory, planes, slices=(0, 1)):
    rows = (f"{i},{f},{r},{c}" for i in slices for f, (r, c) in enumerate(planes[i].truth_px))
    (directory / "track.csv").write_text("\n".join(["slice,frame,row_px,col_px", *rows]))
    return directory / "track.csv"


def draw_lesion(plane, radius_mm=10):
    pixels_px = np.moveaxis(np.indices(plane.images.shape[1:]), 0, -1)
    offsets_mm = (pixels_px - plane.truth_px[0]) * plane.geometry.pixel_mm
    return np.linalg.norm(offsets_mm, axis=-1) < radius_mm


def compute_errors_mm(tracks, planes):
    """Return each frame's 3D error after learning, less the offset of the delineation."""
    truth_mm = np.stack([plane.truth_mm for plane in planes], axis=1).reshape(-1, 3)
    errors_mm = tracks.positions_mm - truth_mm
    return (errors_mm - errors_mm[tracks.is_hindsight].mean(axis=0))[~tracks.is_hindsight]


@pytest.mark.parametrize("write", [write_npz, write_classic, write_classic_series, write_enhanced])
def test_every_layout_gives_each_plane_its_own_geometry_and_times(tmp_path, planes, write):
    short_planes = [p._replace(images=p.images[:4], times_s=p.times_s[:4]) for p in planes]
    path = write(tmp_path, short_planes)
    for cine, plane in zip(read_slices(path, CineOptions()), short_planes, strict=True):
        assert np.array_equal(cine.frames, plane.images)
        assert cine.times_s == pytest.approx(plane.times_s)
        corners_px = np.array([[0, 0], [30, 20]])
        assert cine.geometry.to_patient(corners_px) == pytest.approx(
            plane.geometry.to_patient(corners_px), abs=1e-5
        )
    inspection = hil.inspect(path)
    assert inspection.facts["Slice 1"] == "coronal, tilted by 0.0°"
    assert list(inspection.needs) == ["target.slice"]


@pytest.mark.parametrize(("slices", "scope"), [((0, 1), "in 3D"), ((1,), "in-plane only")])
def test_run_is_scored_against_tracks_on_one_plane_or_both(
    run_scenario, tmp_path, planes, slices, scope
):
    result = run_scenario(
        "recorded-hifu",
        scanner__file=write_npz(tmp_path, planes),
        reference__file=write_track(tmp_path, planes, slices),
        target__slice=slices[0],
    )
    assert result.metrics["error_mm_rms"] < 0.7
    assert result.metrics["duty_cycle"] > 0.9
    assert any(f"The error is {scope}" in note for note in result.notes)


def test_error_includes_through_plane_motion_only_with_a_second_track(
    run_scenario, tmp_path, planes
):
    """The coronal track drifts 3 mm to the left after learning, which the images do not show."""
    drift_mm = np.outer(planes[1].times_s > 10.5, [3, 0, 0])
    drifted = [planes[0], planes[1]._replace(truth_mm=planes[1].truth_mm + drift_mm)]
    settings = {"scanner__file": write_npz(tmp_path, planes), "target__slice": 0}
    errors_mm = [
        run_scenario(
            "recorded-hifu", **settings, reference__file=write_track(tmp_path, drifted, slices)
        ).metrics["error_mm_rms"]
        for slices in [(0,), (0, 1)]
    ]
    assert errors_mm[0] < 0.7
    assert errors_mm[1] == pytest.approx(3, abs=0.5)


def test_reference_combines_oblique_tracks_of_different_landmarks():
    times_ns = np.arange(20)
    motion_mm = np.random.default_rng(0).normal(size=(20, 3))
    sagittal = SliceGeometry((2, 3), np.array([5.0, 0, 0]), np.array([[0, 0, -1.0], [0, 1, 0]]))
    oblique = SliceGeometry((1, 2), np.zeros(3), np.array([[0, 0, -1], [0.6, 0.8, 0]]))
    expected_mm = motion_mm - motion_mm[4] + [5, 7, -9]
    target = PlaneTrack(times_ns, sagittal.to_pixel(expected_mm), sagittal)
    other = PlaneTrack(times_ns, oblique.to_pixel(expected_mm + np.array([8, -3, 6])), oblique)
    assert combine_tracks(target, [other], 4).positions_mm == pytest.approx(expected_mm)


def test_track_fuses_planes_into_a_3d_position(tmp_path, planes, read_csv_rows):
    point_px = planes[0].truth_px[0]
    tracks = hil.track(
        collect_arrays(planes), [point_px, point_px + 9], target_slice=0, out=tmp_path
    )
    assert np.sqrt(np.mean(compute_errors_mm(tracks, planes) ** 2, axis=0)).max() < 0.35
    assert tracks.slices.tolist() == [0, 1] * (FRAME_COUNT // 2)
    row = read_csv_rows(tmp_path / "frames.csv")[101]
    assert [row[key] for key in ("frame", "time_s", "slice", "hindsight")] == [
        "50",
        "10.1000",
        "1",
        "0",
    ]
    assert float(row["x_mm"]) == pytest.approx(tracks.positions_mm[101, 0], abs=1e-3)


def test_track_takes_contours_on_both_planes_from_a_3d_mask(tmp_path, planes):
    sphere = np.linalg.norm(np.indices((41, 41, 41)) - 20, axis=0) < 10
    affine = np.diag([-1.0, -1, 1, 1])
    affine[:3, 3] = (planes[0].truth_mm[0] - 20) * [-1, -1, 1]
    nibabel.save(nibabel.Nifti1Image(sphere.astype(np.uint8), affine), tmp_path / "gtv.nii")
    tracks = hil.track(
        write_npz(tmp_path, planes),
        mask=tmp_path / "gtv.nii",
        animation=False,
        out=tmp_path / "out",
    )
    assert tracks.positions_mm[2] == pytest.approx(planes[0].truth_mm[1], abs=1.5)
    assert np.sqrt(np.mean(compute_errors_mm(tracks, planes) ** 2, axis=0)).max() < 0.35
    assert tracks.masks.shape == planes[0].images.shape
    assert (tracks.masks[0] != draw_lesion(planes[0])).sum() < 0.15 * tracks.masks[0].sum()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"points": [(30, 20)]}, "Set `target_slice`"),
        ({"points": [(30, 20)], "target_slice": 2}, "from 0 to 1"),
        ({"points": [(30, 20)], "target_slice": 0, "fields": True}, "need a single plane"),
        ({"points": [(30, 20)], "target_slice": 0, "learning_s": 1.45}, "Slice 1 has 7 frames"),
        ({"points": [(2, 20)], "target_slice": 0}, "outside the image of slice 1"),
        ({"mask": np.eye(20), "target_slice": 1}, "draw it on a frame of shape"),
    ],
)
def test_track_rejects_ambiguous_target_on_crossing_planes(planes, arguments, message):
    with pytest.raises(hil.InputError, match=message):
        hil.track(collect_arrays(planes), **arguments)
