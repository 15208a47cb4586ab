"""Tests of the cine reader on classic DICOM series."""

import numpy as np
import pytest
from pydicom import Dataset, dcmread
from pydicom.uid import MRImageStorage, RTPlanStorage

from hil_drivers.core.errors import InputError
from hil_drivers.geometry.slices import SliceGeometry
from hil_drivers.io.cine.reader import CineOptions, read_cine, read_slices

IMAGE = np.arange(16 * 20, dtype=np.uint16).reshape(16, 20)


def write_series(directory, prefix="im", pixel_offset=0, **tags):
    """Write four frames at 4 Hz, named in reverse time order. A tuple in `tags` is per frame."""
    defaults = {
        "SOPClassUID": MRImageStorage,
        "SeriesNumber": 3,
        "ImageType": ["ORIGINAL", "PRIMARY", "M"],
        "InstanceNumber": (1, 2, 3, 4),
        "AcquisitionDate": "20240131",
        "AcquisitionTime": ("101559.5", "101559.75", "101600", "101600.25"),
        "ImageOrientationPatient": [0.6, 0.8, 0, 0, 0, -1],
        "ImagePositionPatient": [10, 20, 30],
        "PixelSpacing": [1.5, 2],
    }
    for index in range(4):
        dataset = Dataset()
        dataset.set_pixel_data(IMAGE + pixel_offset + index, "MONOCHROME2", 16)
        for keyword, values in (defaults | tags).items():
            if (value := values[index] if isinstance(values, tuple) else values) is not None:
                setattr(dataset, keyword, value)
        dataset.save_as(directory / f"{prefix}{9 - index}", enforce_file_format=True)


def read_with_options(directory, **options):
    return read_cine(directory, CineOptions(**options))


def get_corner_values(cine):
    return cine.frames[:][:, 0, 0].tolist()


def test_read_cine_returns_frames_times_and_oblique_geometry(tmp_path):
    write_series(tmp_path)
    cine = read_with_options(tmp_path)
    assert np.array_equal(cine.frames, [IMAGE + index for index in range(4)])
    assert cine.frames.dtype == np.uint16
    assert cine.times_s.tolist() == [0, 0.25, 0.5, 0.75]
    # Two rows are 3 mm down; five columns are 10 mm along (0.6, 0.8, 0).
    geometry = SliceGeometry(cine.pixel_mm, cine.origin_mm, cine.axes)
    assert geometry.to_patient(np.array([2, 5])) == pytest.approx([16, 28, 27])


def test_single_valued_image_type_is_not_split_into_characters(tmp_path):
    write_series(tmp_path, ImageType="ORIGINAL")  # I would stand for imaginary
    assert get_corner_values(read_with_options(tmp_path)) == [0, 1, 2, 3]


def test_bits_above_bits_stored_are_masked(tmp_path):
    write_series(tmp_path, pixel_offset=0x8000, BitsStored=12, HighBit=11)
    assert get_corner_values(read_with_options(tmp_path)) == [0, 1, 2, 3]


def test_file_names_subdirectories_and_other_files_are_ignored(tmp_path):
    (tmp_path / "plain").mkdir()
    write_series(tmp_path / "plain")
    export = tmp_path / "export"
    (export / "series").mkdir(parents=True)
    write_series(export / "series", "other")
    (export / "notes.txt").write_text("a note")
    (export / "._other9.dcm").write_text("a resource fork")
    plan = Dataset()
    plan.SOPClassUID, plan.SOPInstanceUID = RTPlanStorage, "1.2.3"
    plan.save_as(export / "plan.dcm", implicit_vr=True, enforce_file_format=True)
    assert read_with_options(export).sha256 == read_with_options(tmp_path / "plain").sha256


@pytest.mark.parametrize("dates", [("20240131",) * 2 + ("20240201",) * 2, "20240131", None])
def test_frames_stay_ordered_across_midnight(tmp_path, dates):
    times = ("235959.5", "235959.75", "000000", "000000.25")
    write_series(tmp_path, AcquisitionDate=dates, AcquisitionTime=times)
    cine = read_with_options(tmp_path)
    assert (get_corner_values(cine), cine.times_s.tolist()) == ([0, 1, 2, 3], [0, 0.25, 0.5, 0.75])


def test_acquisition_date_time_is_used_without_acquisition_time(tmp_path):
    timestamps = tuple(f"2024013110150{second}.5" for second in range(4))
    write_series(tmp_path, AcquisitionTime=None, AcquisitionDateTime=timestamps)
    assert read_with_options(tmp_path).times_s.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("times", [None, "101600", ("101559", "101559", "101600", "101600")])
def test_frame_rate_replaces_missing_or_equal_times(tmp_path, times):
    write_series(tmp_path, AcquisitionTime=times)
    with pytest.raises(InputError, match="set `frame_rate_hz`"):
        read_with_options(tmp_path)
    cine = read_with_options(tmp_path, frame_rate_hz=2)
    assert (get_corner_values(cine), cine.times_s.tolist()) == ([0, 1, 2, 3], [0, 0.5, 1, 1.5])


def test_series_option_selects_series(tmp_path):
    write_series(tmp_path)
    write_series(tmp_path, "b", 100, SeriesNumber=7)
    for options in ({}, {"series": 5}):
        with pytest.raises(InputError, match=r"7 \(4 images\), 3 \(4 images\); set"):
            read_with_options(tmp_path, **options)
    assert get_corner_values(read_with_options(tmp_path, series=7)) == [100, 101, 102, 103]


def test_sagittal_slice_index_increases_towards_patient_left(tmp_path):
    write_series(tmp_path)
    write_series(tmp_path, "b", 100, ImagePositionPatient=[18, 14, 30])
    with pytest.raises(InputError, match="set `slice`, from 0 to 1"):
        read_with_options(tmp_path)
    assert [get_corner_values(read_with_options(tmp_path, slice=index))[0] for index in (0, 1)] == [
        0,
        100,
    ]


def test_interleaved_slices_share_time_base_across_midnight(tmp_path):
    write_series(tmp_path, AcquisitionTime=("000000", "000001", "000002", "000003"))
    times = ("235959.5", "000000.5", "000001.5", "000002.5")
    write_series(tmp_path, "b", 100, ImagePositionPatient=[18, 14, 30], AcquisitionTime=times)
    (tmp_path / "b6").unlink()
    cines = read_slices(tmp_path, CineOptions())
    assert [get_corner_values(cine) for cine in cines] == [[0, 1, 2, 3], [100, 101, 102]]
    assert [cine.times_s.tolist() for cine in cines] == [[0.5, 1.5, 2.5, 3.5], [0, 1, 2]]
    # The normal is (0.6, 0.8, 0) × (0, 0, -1) = (-0.8, 0.6, 0).
    assert [cine.slice_mm for cine in cines] == pytest.approx([4, -6])


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({"ImagePositionPatient": None}, "position of slice"),
        ({"ImagePositionPatient": [10, 20, 35]}, "both at 4 mm"),
        ({"ImageOrientationPatient": [0.6, 0.8, 0, 0, 0, 1]}, "different directions"),
        ({"Rows": 20, "Columns": 16}, "differ in size"),
        ({"PixelSpacing": [2, 2]}, "differ in pixel spacing"),
        ({"EchoNumbers": 2}, "differ in EchoNumbers"),
        ({"AcquisitionTime": None}, "no common time base"),
        ({"AcquisitionTime": "101600"}, "no common time base"),
    ],
)
def test_read_slices_rejects_incompatible_slices(tmp_path, tags, message):
    write_series(tmp_path)
    write_series(tmp_path, "b", **{"ImagePositionPatient": [18, 14, 30]} | tags)
    with pytest.raises(InputError, match=message):
        read_slices(tmp_path, CineOptions(frame_rate_hz=4))


@pytest.mark.parametrize("series", [3, 4])
def test_phase_images_are_ignored_by_default(tmp_path, series):
    write_series(tmp_path)
    write_series(tmp_path, "b", 100, ImageType=["ORIGINAL", "PRIMARY", "P"], SeriesNumber=series)
    assert get_corner_values(read_with_options(tmp_path)) == [0, 1, 2, 3]


def test_rescale_is_applied_per_frame(tmp_path):
    write_series(tmp_path, RescaleSlope=(1, 0.5, 2, 1), RescaleIntercept=(0, 0, -10, 0))
    assert get_corner_values(read_with_options(tmp_path)) == [0, 0.5, -6, 3]


@pytest.mark.parametrize(("duration_s", "expected_ms"), [(None, None), (0.2, 200), (1.0, None)])
def test_acquisition_duration_is_ignored_if_over_frame_period(tmp_path, duration_s, expected_ms):
    write_series(tmp_path, AcquisitionDuration=duration_s, RepetitionTime=40)
    assert read_with_options(tmp_path).acquisition_ms == expected_ms


def test_missing_geometry_has_no_default(tmp_path):
    write_series(tmp_path, ImageOrientationPatient=None, PixelSpacing=None)
    with pytest.raises(InputError, match="set `pixel_mm`"):
        read_with_options(tmp_path)
    assert read_with_options(tmp_path, pixel_mm=2).axes is None


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({"PerFrameFunctionalGroupsSequence": [Dataset()] * 2}, "number of functional groups"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "P"]}, "no magnitude"),
        ({"EchoNumbers": (1, 2, 1, 2)}, "differ in EchoNumbers"),
        ({"AcquisitionTime": None, "InstanceNumber": (1, 2, 4, 5)}, "repeats or skips"),
        ({"AcquisitionTime": ("101500", "101500", "101501", "101502")}, "contradicts"),
        ({"ImageOrientationPatient": [1, 0, 0, 1, 0, 0]}, "perpendicular"),
    ],
)
def test_read_cine_rejects_invalid_series(tmp_path, tags, message):
    write_series(tmp_path, **tags)
    with pytest.raises(InputError, match=message):
        read_with_options(tmp_path, frame_rate_hz=4)


def test_read_cine_rejects_duplicate_images(tmp_path):
    write_series(tmp_path)
    (tmp_path / "copy").write_bytes((tmp_path / "im7").read_bytes())
    with pytest.raises(InputError, match="remove duplicates"):
        read_with_options(tmp_path, frame_rate_hz=4)


def test_read_cine_rejects_truncated_image(tmp_path):
    write_series(tmp_path)
    path = (tmp_path / "im7").rename(tmp_path / "im7.dcm")
    content = path.read_bytes()
    for size in range(0, len(content), 13):
        path.write_bytes(content[:size])
        with pytest.raises(InputError, match=r"cannot read im7\.dcm"):
            read_with_options(tmp_path)


CORONAL = {"ImageOrientationPatient": [1, 0, 0, 0, 0, -1]}
SHUFFLED = {"InstanceNumber": (3, 1, 4, 2), "AcquisitionTime": "101600"}
TRIGGER_TIMES = (0, 250, 500, 750)


@pytest.mark.parametrize(
    "tags",
    [
        SHUFFLED | {"TriggerTime": TRIGGER_TIMES, "TemporalPositionIdentifier": (1, 2, 3, 4)},
        SHUFFLED | {"TriggerTime": TRIGGER_TIMES, "TemporalPositionIdentifier": 1},
        {"TriggerTime": TRIGGER_TIMES, "AcquisitionTime": ("101559",) * 2 + ("101600",) * 2},
        {"FrameReferenceTime": TRIGGER_TIMES, "TriggerTime": 0, "AcquisitionTime": None},
        {"TriggerTime": (700, 100, 350, 600)},
        {"TriggerTime": TRIGGER_TIMES, "FrameReferenceTime": 900, "AcquisitionTime": None},
        {"AcquisitionDate": "00000000"},
        {
            "AcquisitionTime": None,
            "AcquisitionDateTime": tuple(f"00000000101500.{ms:03}" for ms in TRIGGER_TIMES),
        },
    ],
)
@pytest.mark.filterwarnings("ignore:Invalid value for VR")
def test_times_come_from_the_first_source_that_is_a_clock(tmp_path, tags):
    write_series(tmp_path, **tags)
    cine = read_with_options(tmp_path)
    assert (get_corner_values(cine), cine.times_s.tolist()) == ([0, 1, 2, 3], [0, 0.25, 0.5, 0.75])
    with pytest.raises(InputError, match="give 4 Hz"):
        read_with_options(tmp_path, frame_rate_hz=10)


@pytest.mark.parametrize(
    "tags",
    [
        SHUFFLED | {"TemporalPositionIdentifier": (1, 2, 3, 4)},
        {"AcquisitionTime": None, "TriggerTime": (700, 100, 350, 600)},  # restarts at a heartbeat
    ],
)
def test_images_without_a_clock_are_ordered_by_number(tmp_path, tags):
    write_series(tmp_path, **tags)
    with pytest.raises(InputError, match="set `frame_rate_hz`"):
        read_with_options(tmp_path)
    assert get_corner_values(read_with_options(tmp_path, frame_rate_hz=4)) == [0, 1, 2, 3]


def build_item(**tags):
    item = Dataset()
    item.update(tags)
    return [item]


@pytest.mark.parametrize(
    "tags",
    [
        {"FrameTime": 250},
        {"FrameTimeVector": [0, 250, 250, 250]},
        {
            "PerFrameFunctionalGroupsSequence": [
                build_item(
                    CardiacSynchronizationSequence=build_item(NominalCardiacTriggerDelayTime=ms),
                    FrameContentSequence=build_item(
                        FrameAcquisitionDateTime="20240131101500", TemporalPositionIndex=1
                    ),
                )[0]
                for ms in TRIGGER_TIMES
            ]
        },
    ],
)
def test_multi_frame_file_is_timed_by_frame_times_or_trigger_delays(tmp_path, tags):
    (dataset,) = build_item(SOPClassUID=MRImageStorage, PixelSpacing=[2, 2], **tags)
    dataset.set_pixel_data(np.array([IMAGE] * 4), "MONOCHROME2", 16)
    dataset.save_as(tmp_path / "cine.dcm", enforce_file_format=True)
    assert read_with_options(tmp_path).times_s.tolist() == [0, 0.25, 0.5, 0.75]


@pytest.mark.parametrize(
    ("creator", "vr", "value"), [("GEMS_PARM_01", "SS", 1), (None, "UN", b"\2\0")]
)
def test_ge_private_tag_marks_images_that_are_not_magnitudes(tmp_path, creator, vr, value):
    write_series(tmp_path)
    write_series(tmp_path, "b", 100, Manufacturer="GE MEDICAL SYSTEMS")
    for path in tmp_path.glob("b*"):
        dataset = dcmread(path)
        if creator:
            dataset.add_new(0x0043_0010, "LO", creator)
        dataset.add_new(0x0043_102F, vr, value)
        dataset.save_as(path)
    assert get_corner_values(read_with_options(tmp_path)) == [0, 1, 2, 3]


def test_echo_time_selects_one_of_several_echoes(tmp_path):
    write_series(tmp_path, EchoTime=10)
    write_series(tmp_path, "b", 100, EchoTime=20)
    for options in ({}, {"echo_time_ms": 15}):
        with pytest.raises(InputError, match="echoes at 10, 20 ms; set `echo_time_ms`"):
            read_with_options(tmp_path, **options)
    cine = read_with_options(tmp_path, echo_time_ms=20)
    assert (get_corner_values(cine), cine.echo_time_ms) == ([100, 101, 102, 103], 20)


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({"ImageType": ["ORIGINAL", "PRIMARY", "M", "VFRAME"]}, "mosaic"),
        ({"AcquisitionTime": ("100000",) * 2 + ("100200",) * 2}, "repeat and span 120 s"),
    ],
)
def test_mosaic_or_slow_series_is_rejected_with_its_cause(tmp_path, tags, message):
    write_series(tmp_path, **tags)
    with pytest.raises(InputError, match=message):
        read_with_options(tmp_path)


def test_series_list_selects_planes_beside_another_series(tmp_path):
    write_series(tmp_path)
    write_series(tmp_path, "b", 100, SeriesNumber=2, **CORONAL)
    write_series(tmp_path, "c", 200, SeriesNumber=1, AcquisitionTime="090000", **CORONAL)
    with pytest.raises(InputError, match="or to one for each plane"):
        read_slices(tmp_path, CineOptions())
    cines = read_slices(tmp_path, CineOptions(series="2,3"))
    assert [get_corner_values(cine)[0] for cine in cines] == [0, 100]


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({"FrameOfReferenceUID": "1.2", "SeriesInstanceUID": "1.3"}, "differ in FrameOfReference"),
        ({"AcquisitionTime": ("1101", "110101", "110102", "110103")}, "one after the other"),
    ],
)
def test_planes_of_different_recordings_are_rejected(tmp_path, tags, message):
    write_series(tmp_path)
    write_series(tmp_path, "b", SeriesNumber=4, **CORONAL, **tags)
    with pytest.raises(InputError, match=message):
        read_slices(tmp_path, CineOptions(series=(3, 4)))
