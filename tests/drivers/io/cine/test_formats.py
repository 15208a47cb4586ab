"""Tests that one oblique, non-square cine of a moving spot reads the same in every format."""

import io
import json
import tracemalloc
from itertools import permutations

import nibabel
import numpy as np
import pytest
import SimpleITK
from PIL import Image
from pydicom import Dataset, dcmread, uid
from pydicom.encaps import encapsulate
from pydicom.pixels import get_decoder
from scipy.spatial.transform import Rotation

from hil_drivers.core.errors import InputError
from hil_drivers.geometry.slices import SliceGeometry
from hil_drivers.io.cine.mask import read_mask_stack
from hil_drivers.io.cine.mask_files import read_labels
from hil_drivers.io.cine.mask_writer import write_masks
from hil_drivers.io.cine.pixel_grid import get_pixel_grid
from hil_drivers.io.cine.reader import CineOptions, read_cine, read_slices

DIRECTIONS = Rotation.from_euler("xyz", [70, 15, 100], degrees=True).as_matrix()  # col, row, slice
STEPS_MM, ORIGIN_MM = DIRECTIONS * [[2], [1.5], [5]], np.array([10.0, -20, 30])
SPOTS = np.array([[3, 4, 0], [5, 7, 0], [9, 8, 0], [19, 2, 0]])  # (col, row, slice) at each time
PATH_MM = ORIGIN_MM + SPOTS @ STEPS_MM
VOXELS = np.ones((40, 32, 1, 4), np.uint16)
VOXELS[*SPOTS.T, range(4)] = 200
FRAMES = VOXELS[:, :, 0].T
TIMESTAMPS = ["20240131235959.5", "20240131235959.75", "20240201000000", "20240201000000.25"]


def read_with_options(path, **options):
    return read_cine(path, CineOptions(**options))


def assert_same_motion(cine):
    spots = [np.unravel_index(abs(frame).argmax(), frame.shape) for frame in cine.frames]
    geometry = SliceGeometry(cine.pixel_mm, cine.origin_mm, cine.axes)
    assert geometry.to_patient(np.array(spots)) == pytest.approx(PATH_MM, abs=1e-3)
    assert cine.times_s == pytest.approx([0, 0.25, 0.5, 0.75])


def reorient_voxels(order=(0, 1, 2), flipped_axis=None):
    """Return the same voxels and positions, with axes permuted by `order` and one flipped."""
    voxels, steps_mm, origin_mm = VOXELS, STEPS_MM.copy(), ORIGIN_MM
    if flipped_axis is not None:
        origin_mm = origin_mm + (voxels.shape[flipped_axis] - 1) * steps_mm[flipped_axis]
        voxels, steps_mm[flipped_axis] = np.flip(voxels, flipped_axis), -steps_mm[flipped_axis]
    return voxels.transpose(*order, 3), steps_mm[list(order)], origin_mm


def build_nifti(
    voxels=VOXELS, steps_mm=STEPS_MM, origin_mm=ORIGIN_MM, units=("mm", "sec"), step=0.25
):
    ras = np.vstack([steps_mm, origin_mm]).T * [[-1], [-1], [1]]
    image = nibabel.Nifti1Image(voxels, np.vstack([ras, [0, 0, 0, 1]]))
    image.header.set_xyzt_units(*units)
    image.header["pixdim"][4] = step
    return image


def save_nifti(image, path):
    nibabel.save(image, path)
    return path


def write_metaimage(path, voxels=VOXELS, steps_mm=STEPS_MM, origin_mm=ORIGIN_MM, compress=False):
    image, count = SimpleITK.GetImageFromArray(voxels.T, isVector=False), voxels.ndim
    spacing_mm, directions = np.linalg.norm(steps_mm, axis=1), np.eye(count)
    directions[:3, :3] = steps_mm.T / spacing_mm
    image.SetSpacing([*spacing_mm, 1][:count])
    image.SetOrigin([*origin_mm, 0][:count])
    image.SetDirection(directions.ravel())
    path.parent.mkdir(exist_ok=True)
    SimpleITK.WriteImage(image, path, compress)
    return path


def build_dataset(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return dataset


def write_enhanced_dicom(path, frames=FRAMES, times=range(4), kinds="MMMM"):
    dataset = build_dataset(SOPClassUID=uid.EnhancedMRImageStorage, SeriesNumber=1)
    dataset.set_pixel_data(frames if len(frames) > 1 else frames[0], "MONOCHROME2", 16)
    cosines = DIRECTIONS[:2].round(8).ravel().tolist()
    shared = build_dataset(
        PixelMeasuresSequence=[build_dataset(PixelSpacing=[1.5, 2])],
        PlaneOrientationSequence=[build_dataset(ImageOrientationPatient=cosines)],
        PlanePositionSequence=[build_dataset(ImagePositionPatient=ORIGIN_MM.tolist())],
    )
    dataset.SharedFunctionalGroupsSequence = [shared]
    dataset.PerFrameFunctionalGroupsSequence = [
        build_dataset(
            FrameContentSequence=[build_dataset(FrameAcquisitionDateTime=TIMESTAMPS[time])],
            MRImageFrameTypeSequence=[
                build_dataset(FrameType=["ORIGINAL", "PRIMARY", kind, "NONE"])
            ],
        )
        for time, kind in zip(times, kinds, strict=True)
    ]
    dataset.save_as(path, enforce_file_format=True)
    return path


@pytest.mark.parametrize("order", list(permutations(range(3))))
@pytest.mark.parametrize("flipped_axis", [None, 0, 1])
def test_read_cine_gives_same_motion_for_any_axis_order_or_flip(
    tmp_path, monkeypatch, order, flipped_axis
):
    monkeypatch.setattr("hil_drivers.io.cine.voxel_grid.BLOCK_BYTES", 8000)
    voxels, *geometry = reorient_voxels(order, flipped_axis)
    assert_same_motion(
        read_with_options(save_nifti(build_nifti(voxels, *geometry), tmp_path / "a.nii.gz"))
    )
    assert_same_motion(
        read_with_options(write_metaimage(tmp_path / "a.mha", voxels, *geometry), frame_rate_hz=4)
    )
    time_axis = order.index(2)
    flat = voxels.swapaxes(time_axis, 3)[..., 0]
    for path in (
        save_nifti(build_nifti(flat, *geometry), tmp_path / "b.nii"),
        write_metaimage(tmp_path / "b.mhd", flat, *geometry),
    ):
        with pytest.raises(InputError, match="set `time_axis`"):
            read_with_options(path, frame_rate_hz=4)
        assert_same_motion(read_with_options(path, frame_rate_hz=4, time_axis=time_axis))


def test_nifti_supports_other_units_complex_pixels_and_qform(tmp_path):
    image = build_nifti(
        VOXELS * np.complex64(1j), STEPS_MM / 1e3, ORIGIN_MM / 1e3, ("meter", "msec"), 250
    )
    image.set_qform(image.affine, 1)
    image.set_sform(None, 0)
    cine = read_with_options(save_nifti(image, tmp_path / "a.nii"), phase=True)
    assert_same_motion(cine)
    assert np.array_equal(cine.frames, FRAMES * 1j)


@pytest.mark.parametrize(
    ("changes", "option"),
    [
        ({"units": ("unknown", "sec")}, {"pixel_mm": (1.5, 2)}),
        ({"units": ("mm", "unknown")}, {"frame_rate_hz": 4}),
        ({"step": 1}, {"frame_rate_hz": 4}),
    ],
)
def test_nifti_error_names_option_for_missing_metadata(tmp_path, changes, option):
    path = save_nifti(build_nifti(**changes), tmp_path / "a.nii")
    with pytest.raises(InputError, match=f"set `{next(iter(option))}`"):
        read_with_options(path)
    assert_same_motion(read_with_options(path, **option))


def test_nifti_requires_transform_when_qform_and_sform_disagree(tmp_path):
    image = build_nifti(*reorient_voxels(flipped_axis=0)[:1], STEPS_MM)
    image.set_qform(build_nifti(*reorient_voxels(flipped_axis=0)).affine, 1, update_affine=False)
    with pytest.raises(InputError, match="set `transform`"):
        read_with_options(save_nifti(image, tmp_path / "a.nii"))
    assert_same_motion(read_with_options(tmp_path / "a.nii", transform="qform"))


def test_nifti_default_affine_is_treated_as_unknown_geometry(tmp_path):
    path = save_nifti(build_nifti(VOXELS, np.diag([-1, -1, 1]), np.zeros(3)), tmp_path / "a.nii")
    with pytest.raises(InputError, match="set `pixel_mm`"):
        read_with_options(path)
    assert read_with_options(path, pixel_mm=2).axes is None


def test_nifti_slice_timing_offsets_each_slice(tmp_path):
    image = build_nifti(np.concatenate([VOXELS, VOXELS + 1], axis=2))
    image.header.set_dim_info(slice=2)
    image.header.set_slice_duration(0.125)
    image.header["slice_code"] = 1  # sequential, increasing
    first, second = read_slices(save_nifti(image, tmp_path / "a.nii"), CineOptions())
    assert_same_motion(first)
    assert np.array_equal(second.frames, FRAMES + 1)
    assert second.origin_mm == pytest.approx(ORIGIN_MM + STEPS_MM[2], abs=1e-4)
    assert second.times_s[0] == 0.125


def test_trackrad_case_supplies_frame_rate_and_label(tmp_path):
    voxels, geometry = VOXELS[:, :, 0].transpose(2, 0, 1), (np.diag([5, 1, 1]), np.zeros(3))
    path = write_metaimage(tmp_path / "images/A_1_frames.mha", voxels, *geometry, compress=True)
    mask = (voxels[:1] > 1).astype(np.uint8)
    label = write_metaimage(tmp_path / "targets/A_1_first_label.mha", mask, *geometry)
    (tmp_path / "frame-rate.json").write_text(json.dumps(4))
    cine = read_with_options(tmp_path)
    assert cine.sha256 == read_with_options(path).sha256
    assert np.array_equal(cine.frames, FRAMES)
    assert (cine.times_s[1], cine.pixel_mm, cine.axes) == (0.25, (1, 1), None)
    assert read_mask_stack(label, [get_pixel_grid(cine)]).regions[0].centroid_px.tolist() == [4, 3]
    (tmp_path / "frame-rate.json").write_text("NaN")
    with pytest.raises(InputError, match="one positive number"):
        read_with_options(tmp_path)


def test_enhanced_dicom_reads_same_from_one_file_or_several(tmp_path):
    order = [2, 0, 3, 1]
    assert_same_motion(
        read_with_options(write_enhanced_dicom(tmp_path / "one", FRAMES[order], order))
    )
    (tmp_path / "all").mkdir()
    write_enhanced_dicom(tmp_path / "all/a", FRAMES[1:], [1, 2, 3], "MMM")
    write_enhanced_dicom(tmp_path / "all/b", FRAMES[:1], [0], "M")
    assert read_with_options(tmp_path / "all").sha256 == read_with_options(tmp_path / "one").sha256


def test_classic_dicom_gives_same_motion(tmp_path):
    for timestamp, frame in zip(TIMESTAMPS, FRAMES, strict=True):
        dataset = build_dataset(SOPClassUID=uid.MRImageStorage, AcquisitionDateTime=timestamp)
        dataset.set_pixel_data(frame, "MONOCHROME2", 16)
        dataset.ImageOrientationPatient = DIRECTIONS[:2].round(8).ravel().tolist()
        dataset.ImagePositionPatient, dataset.PixelSpacing = ORIGIN_MM.tolist(), [1.5, 2]
        dataset.save_as(tmp_path / timestamp[::-1], enforce_file_format=True)
    assert_same_motion(read_with_options(tmp_path))


def test_enhanced_dicom_combines_magnitude_and_phase(tmp_path):
    phase = np.linspace(0, 4095, FRAMES.size).astype(np.uint16).reshape(FRAMES.shape)
    path = write_enhanced_dicom(
        tmp_path / "a", np.vstack([phase, FRAMES]), [*range(4)] * 2, "PPPPMMMM"
    )
    assert np.array_equal(read_with_options(path).frames, FRAMES)
    expected = FRAMES * np.exp(2j * np.pi * phase / 4096)
    assert np.allclose(read_with_options(path, phase=True).frames, expected, atol=1e-3)


def write_compressed_dicom(path, syntax):
    dataset = dcmread(write_enhanced_dicom(path))
    if syntax == uid.JPEGBaseline8Bit:
        dataset.set_pixel_data(FRAMES.astype(np.uint8), "MONOCHROME2", 8)
        streams = [io.BytesIO() for _ in FRAMES]
        for frame, stream in zip(FRAMES, streams, strict=True):
            Image.fromarray(frame.astype(np.uint8)).save(stream, "JPEG", quality=100)
        dataset.PixelData = encapsulate([stream.getvalue() for stream in streams])
    elif not syntax.is_deflated:
        dataset.compress(syntax)
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as(path)
    return path


@pytest.mark.parametrize(
    "syntax",
    [
        uid.RLELossless,
        uid.JPEG2000Lossless,
        uid.JPEGBaseline8Bit,
        uid.DeflatedExplicitVRLittleEndian,
    ],
)
def test_compressed_dicom_needs_no_extra(tmp_path, monkeypatch, syntax):
    path = write_compressed_dicom(tmp_path / "a", syntax)
    monkeypatch.delitem(get_decoder(syntax)._available, "pylibjpeg", raising=False)
    cine = read_with_options(path)
    assert_same_motion(cine)
    assert np.allclose(cine.frames, FRAMES, atol=2 * (syntax == uid.JPEGBaseline8Bit))


def encode_lossless_jpeg(frame):
    """Encode `frame` as differences from the left neighbour, with a 5-bit code for each size."""
    predicted = np.column_stack([[1 << 15, *frame[:-1, 0]], frame[:, :-1]]).astype(int)
    bits = ""
    for step in (frame - predicted).ravel().tolist():
        size = abs(step).bit_length()
        bits += f"{size:05b}" + (f"{(step - (step < 0)) % (1 << size):0{size}b}" if size else "")
    scan = np.packbits(list(map(int, bits + "1" * (-len(bits) % 8)))).tobytes()
    start = bytes.fromhex("ffd8 ffc3 000b 10") + np.array(frame.shape, ">u2").tobytes()
    code = bytes.fromhex("01 011100 ffc4 0024 00") + bytes([0] * 4 + [17] + [0] * 11 + [*range(17)])
    header = start + code + bytes.fromhex("ffda 0008 01 0100 01 00 00")
    return header + scan.replace(b"\xff", b"\xff\0") + b"\xff\xd9"


def test_lossless_jpeg_requires_compressed_extra(tmp_path, monkeypatch):
    dataset = dcmread(write_enhanced_dicom(tmp_path / "a"))
    dataset.PixelData = encapsulate(list(map(encode_lossless_jpeg, FRAMES)))
    dataset.file_meta.TransferSyntaxUID = uid.JPEGLosslessSV1
    dataset.save_as(tmp_path / "a")
    assert np.array_equal(read_with_options(tmp_path).frames, FRAMES)
    monkeypatch.setattr(get_decoder(uid.JPEGLosslessSV1), "_available", {})
    with pytest.raises(InputError, match=r"mr-hil\[compressed\]"):
        read_with_options(tmp_path)


WRITERS = {
    "a.nii": lambda path: save_nifti(build_nifti(), path),
    "a.nii.gz": lambda path: save_nifti(build_nifti(), path),
    "a.mha": write_metaimage,
    "packed.mha": lambda path: write_metaimage(path, compress=True),
    "a.dcm": write_enhanced_dicom,
    "packed.dcm": lambda path: write_compressed_dicom(path, uid.RLELossless),
}


@pytest.mark.parametrize("name", WRITERS)
def test_read_cine_rejects_truncated_file_without_stderr_output(tmp_path, capfd, name):
    path = WRITERS[name](tmp_path / name)
    content = path.read_bytes()
    for size in np.linspace(0, len(content) - 9, 25, dtype=int):
        path.write_bytes(content[:size])
        with pytest.raises(InputError):
            read_with_options(path, frame_rate_hz=4)
    assert capfd.readouterr().err == ""


def test_read_cine_rejects_non_finite_pixels(tmp_path):
    voxels = np.where(VOXELS > 1, np.nan, 1)
    for path in (
        save_nifti(build_nifti(voxels), tmp_path / "a.nii"),
        write_metaimage(tmp_path / "a.mha", voxels),
    ):
        with pytest.raises(InputError, match="frame 0 has NaN"):
            read_with_options(path, frame_rate_hz=4)


@pytest.mark.parametrize("name", ["a.npz", "a.nii.gz"])
def test_read_cine_streams_long_cine_in_bounded_memory(tmp_path, monkeypatch, name):
    monkeypatch.setattr("hil_drivers.io.frames.IN_MEMORY_BYTES", 100_000)
    monkeypatch.setattr("hil_drivers.io.cine.voxel_grid.BLOCK_BYTES", 100_000)
    voxels = np.tile(VOXELS, 500)
    np.savez(tmp_path / "a.npz", frames=voxels.T.copy(), pixel_mm=2)
    save_nifti(build_nifti(voxels), tmp_path / "a.nii.gz")
    read_with_options(save_nifti(build_nifti(), tmp_path / "imports.nii"))
    tracemalloc.start()
    cine = read_with_options(tmp_path / name, frame_rate_hz=4)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < voxels.nbytes / 4
    assert np.array_equal(cine.frames[-1], FRAMES[-1])


def test_nifti_time_step_that_may_be_a_repetition_time_yields_to_frame_rate(tmp_path):
    path = save_nifti(build_nifti(step=0.003), tmp_path / "a.nii")
    with pytest.raises(InputError, match=r"333\.3 Hz, which is implausible"):
        read_with_options(path)
    for path_with_step in (path, save_nifti(build_nifti(step=0.03), tmp_path / "b.nii")):
        assert read_with_options(path_with_step, frame_rate_hz=4).times_s[1] == 0.25
    with pytest.raises(InputError, match="give 4 Hz"):
        read_with_options(save_nifti(build_nifti(), tmp_path / "c.nii"), frame_rate_hz=2)


def test_unsupported_formats_are_named(tmp_path):
    (tmp_path / "raw.h5").write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(200))
    waveform = build_dataset(SOPClassUID=uid.RespiratoryWaveformStorage, SOPInstanceUID="1.2")
    waveform.save_as(tmp_path / "belt.dcm", implicit_vr=True, enforce_file_format=True)
    for name, message in {"raw.h5": "ISMRMRD", "belt.dcm": "Respiratory Waveform"}.items():
        with pytest.raises(InputError, match=message):
            read_with_options(tmp_path / name)


@pytest.mark.parametrize("flipped_axis", [None, 0, 1])
@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (2, 1, 0)])
def test_mask_is_placed_by_its_geometry_on_a_cine_of_another_format(tmp_path, order, flipped_axis):
    voxels, steps_mm, origin_mm = reorient_voxels(order, flipped_axis)
    image = build_nifti((voxels[..., 0] > 1).astype(np.uint8), steps_mm, origin_mm)
    cine = read_with_options(write_enhanced_dicom(tmp_path / "cine.dcm"))
    stack = read_mask_stack(save_nifti(image, tmp_path / "mask.nii.gz"), [get_pixel_grid(cine)])
    assert np.array_equal(stack.masks[0], FRAMES[0] > 1)


def test_mask_that_lies_outside_the_cine_is_rejected(tmp_path):
    image = build_nifti((VOXELS[..., 0] > 1).astype(np.uint8), STEPS_MM, ORIGIN_MM + 200)
    cine = read_with_options(write_enhanced_dicom(tmp_path / "cine.dcm"))
    with pytest.raises(InputError, match="lies outside the cine"):
        read_mask_stack(save_nifti(image, tmp_path / "mask.nii"), [get_pixel_grid(cine)])


@pytest.mark.parametrize(
    "name", ["cine.nii", "stack.nii", "xyt.nii", "cine.mha", "txy.mha", "cine.dcm"]
)
def test_written_masks_have_the_format_and_geometry_of_the_cine(tmp_path, name):
    path, timing = tmp_path / name, {"frame_rate_hz": 4}
    write, options = {
        "cine.nii": (lambda: save_nifti(build_nifti(*reorient_voxels((1, 2, 0), 1)), path), {}),
        "stack.nii": (
            lambda: save_nifti(build_nifti(VOXELS.repeat(3, axis=2)), path),
            {"slice": 2},
        ),
        "xyt.nii": (
            lambda: save_nifti(build_nifti(VOXELS[:, :, 0]), path),
            timing | {"time_axis": 2},
        ),
        "cine.mha": (
            lambda: write_metaimage(path, VOXELS.repeat(2, axis=2)),
            timing | {"slice": 1},
        ),
        "txy.mha": (
            lambda: write_metaimage(path, VOXELS[:, :, 0].transpose(2, 0, 1)),
            timing | {"time_axis": 0},
        ),
        "cine.dcm": (lambda: write_enhanced_dicom(path), {}),
    }[name]
    cine = read_with_options(write(), **options)
    masks = cine.frames[:] > 1
    masks_path = write_masks(tmp_path, masks, cine)
    assert path.suffix in masks_path.suffixes
    assert np.array_equal(read_labels(masks_path, cine), masks)
    written = read_with_options(masks_path, **options | {"slice": None})
    assert np.array_equal(written.frames, masks)
    for field in ("times_s", "pixel_mm", "origin_mm", "axes"):
        assert getattr(written, field) == pytest.approx(getattr(cine, field), abs=1e-4)
