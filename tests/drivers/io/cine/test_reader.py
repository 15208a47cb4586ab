"""Tests of the cine reader's options and validation, on NumPy archives."""

import io
import zipfile

import numpy as np
import pytest
from pydantic import ValidationError

from hil_drivers.core.errors import InputError
from hil_drivers.io.cine.reader import CineOptions, read_cine, read_slices

FRAMES = np.arange(3 * 16 * 20, dtype=np.uint16).reshape(3, 16, 20)


def write_npz(path, **changes):
    arrays = {"frames": FRAMES, "times_s": [5, 5.25, 5.5], "pixel_mm": [1.5, 2]} | changes
    np.savez(path, **{name: value for name, value in arrays.items() if value is not None})
    return path


def write_and_read_cine(directory, options=None, **changes):
    return read_cine(write_npz(directory / "cine.npz", **changes), CineOptions(**options or {}))


def test_read_cine_returns_stored_frames_times_and_spacing(tmp_path):
    cine = write_and_read_cine(tmp_path)
    assert np.array_equal(cine.frames, FRAMES)
    assert cine.frames.dtype == np.uint16
    assert cine.times_s.tolist() == [0, 0.25, 0.5]
    assert cine.pixel_mm == (1.5, 2)
    assert (cine.origin_mm, cine.axes, cine.acquisition_ms) == (None, None, None)


def test_frames_become_native_and_contiguous(tmp_path):
    frames = write_and_read_cine(
        tmp_path, frames=np.asfortranarray((FRAMES * 1j).astype(">c8"))
    ).frames
    assert frames.dtype == np.dtype("=c8")
    assert frames[0].flags.c_contiguous
    assert np.array_equal(frames[:].imag, FRAMES)


def test_options_supply_missing_metadata(tmp_path):
    options = {"frame_rate_hz": 2, "pixel_mm": 3, "slice": 1}
    stack = np.stack([FRAMES, FRAMES + 7], axis=1)
    cine = write_and_read_cine(tmp_path, options, frames=stack, times_s=None, pixel_mm=None)
    assert np.array_equal(cine.frames, FRAMES + 7)
    assert cine.times_s.tolist() == [0, 0.5, 1]
    assert cine.pixel_mm == (3, 3)


def test_hash_depends_on_content_not_file_name(tmp_path):
    consistent_options = CineOptions(frame_rate_hz=4.01, pixel_mm=(1.5, 2))
    assert (
        read_cine(write_npz(tmp_path / "other.npz"), consistent_options).sha256
        == write_and_read_cine(tmp_path).sha256
    )
    assert (
        write_and_read_cine(tmp_path, frames=FRAMES + 1).sha256
        != write_and_read_cine(tmp_path).sha256
    )
    assert write_and_read_cine(tmp_path, pixel_mm=2).sha256 != write_and_read_cine(tmp_path).sha256


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({}, {"times_s": None}, "set `frame_rate_hz`"),
        ({}, {"pixel_mm": None}, "set `pixel_mm`"),
        ({}, {"frames": None}, "under the name 'frames'"),
        ({}, {"frames": np.stack([FRAMES] * 2, axis=1)}, "set `slice`, from 0 to 1"),
        ({"slice": 1}, {}, "from 0 to 0"),
        ({"series": 1}, {}, "omit `series`"),
        ({"frame_rate_hz": 5}, {}, "4 Hz but `frame_rate_hz` is 5"),
        ({"pixel_mm": 2}, {}, "1.5 × 2 mm but `pixel_mm`"),
        ({}, {"frames": FRAMES[0]}, r"shape \(16, 20\)"),
        ({}, {"frames": FRAMES[:, :15]}, "15 × 20 pixels"),
        ({}, {"frames": FRAMES[:1]}, "1 frame"),
        ({}, {"frames": FRAMES.astype(object)}, "is object"),
        ({}, {"frames": np.where(FRAMES == 400, np.nan, 1)}, "frame 1 has NaN"),
        ({}, {"times_s": [0, 1]}, "save 3 real numbers"),
        ({}, {"times_s": [0, 1, 1]}, "frame 2 is at 1.0 s"),
        ({}, {"times_s": [0, 250, 500]}, "time step is 250 s"),
        ({}, {"pixel_mm": 0.0015}, "check its unit"),
    ],
)
def test_read_cine_rejects_invalid_archive_or_options(tmp_path, options, changes, message):
    with pytest.raises(InputError, match=f"cine.npz: .*{message}"):
        write_and_read_cine(tmp_path, options, **changes)


def write_and_read_slices(directory, options=None, **changes):
    stack = {"frames": np.stack([FRAMES, FRAMES + 7], axis=1), "slice_mm": [4, -6]}
    return read_slices(
        write_npz(directory / "cine.npz", **stack | changes), CineOptions(**options or {})
    )


def test_simultaneous_slices_keep_file_order(tmp_path):
    cines = write_and_read_slices(tmp_path, thickness_mm=5)
    assert np.array_equal([cine.frames for cine in cines], [FRAMES, FRAMES + 7])
    assert [cine.times_s.tolist() for cine in cines] == [[0, 0.25, 0.5]] * 2
    assert [(cine.slice_mm, cine.thickness_mm) for cine in cines] == [(4, 5), (-6, 5)]


def test_interleaved_slices_share_time_base(tmp_path):
    times_s = [[5.5, 5], [6.5, 6], [7.5, 7]]
    cines = write_and_read_slices(tmp_path, times_s=times_s)
    assert [cine.times_s.tolist() for cine in cines] == [[0.5, 1.5, 2.5], [0, 1, 2]]
    (single_slice,) = write_and_read_slices(tmp_path, {"slice": 0}, times_s=times_s)
    assert (single_slice.times_s.tolist(), single_slice.slice_mm) == ([0, 1, 2], 4)


def test_hash_includes_slice_position_only_in_a_stack(tmp_path):
    (single_slice,) = write_and_read_slices(tmp_path, frames=FRAMES, slice_mm=None)
    assert single_slice.sha256 == write_and_read_slices(tmp_path, {"slice": 0})[0].sha256
    assert (
        write_and_read_slices(tmp_path)[1].sha256
        != write_and_read_slices(tmp_path, slice_mm=[4, 9])[1].sha256
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"slice_mm": None}, "position of slice 0"),
        ({"slice_mm": [0, np.inf]}, "position of slice 1"),
        ({"slice_mm": [3, 3]}, "slices 0 and 1 are both at 3 mm"),
        ({"slice_mm": [1, 2, 3]}, "save 2 real numbers"),
        ({"thickness_mm": 0.005}, "check its unit"),
        ({"times_s": [[0, 2, 4], [1, 3, 5]]}, r"as \(t, slice\), \(3, 2\)"),
        ({"times_s": [[0, 1], [2, 1], [4, 5]]}, "finite and increasing"),
        ({"times_s": [[0, 3], [1, 4], [2, 5]]}, "one after the other"),
    ],
)
def test_read_slices_rejects_invalid_stack(tmp_path, changes, message):
    with pytest.raises(InputError, match=f"cine.npz: .*{message}"):
        write_and_read_slices(tmp_path, **changes)


def test_read_cine_rejects_oversized_cine_from_header(tmp_path):
    header = io.BytesIO()
    header_fields = {"descr": "<u2", "fortran_order": False, "shape": (50_000, 1024, 1024)}
    np.lib.format.write_array_header_1_0(header, header_fields)
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as archive:
        archive.writestr("frames.npy", header.getvalue())
    with pytest.raises(InputError, match="over 100 GB"):
        read_cine(tmp_path / "huge.npz", CineOptions())


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("a.npz", 0, "is empty"),
        ("a.npz", 900, "corrupt"),
        ("a.nii.gz", 9, "not NIfTI"),
        ("a.png", 9, "not a cine"),
        ("a.npz", None, "No such file"),
    ],
)
def test_read_cine_rejects_missing_corrupt_or_unsupported_file(tmp_path, name, size, message):
    if size is not None:
        (tmp_path / name).write_bytes(write_npz(tmp_path / "whole.npz").read_bytes()[:size])
    with pytest.raises(InputError, match=message):
        read_cine(tmp_path / name, CineOptions())


@pytest.mark.parametrize("option", [{"pixel_mm": 0}, {"frame_rate_hz": 0}, {"slice": -1}])
def test_cine_options_reject_out_of_range_values(option):
    with pytest.raises(ValidationError):
        CineOptions(**option)


SAGITTAL, CORONAL = [[0, 0, -1], [0, 1, 0]], [[0, 0, -1], [1, 0, 0]]
PLANES = {"origin_mm": [[5, -20, 15], [-20, 3, 15]], "axes": [SAGITTAL, CORONAL]}


def test_slices_of_one_array_may_be_crossing_planes(tmp_path):
    cines = write_and_read_slices(tmp_path, **PLANES, slice_mm=None)
    centres_mm = [cine.geometry.to_patient(np.array([10, 10])).tolist() for cine in cines]
    assert centres_mm == [[5, 0, 0], [0, 3, 0]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"axes": None}, "position of slice 0"),
        ({"axes": np.transpose([SAGITTAL, CORONAL], (0, 2, 1))}, r"save \(2, 3\) for each"),
        ({"axes": np.ones((2, 2, 3))}, "perpendicular unit vectors"),
        ({"origin_mm": np.full((2, 3), np.nan)}, "not finite"),
        ({"frames": None, "frames_1": FRAMES, "frames_2": FRAMES}, "frames_0, frames_1"),
    ],
)
def test_read_slices_rejects_invalid_planes(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        write_and_read_slices(tmp_path, **PLANES | changes, slice_mm=None)
