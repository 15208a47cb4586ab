"""Tests of reading phase images from DICOM and NumPy archives."""

import numpy as np
import pytest
from pydicom import Dataset
from pydicom.uid import MRImageStorage

from hil_drivers.core.errors import InputError
from hil_drivers.io.cine.reader import CineOptions, read_cine

STORED_PHASE = np.linspace(0, 4095, 3 * 16 * 20).astype(np.uint16).reshape(3, 16, 20)
MAGNITUDE = np.full_like(STORED_PHASE, 7)


def write_series(directory, kind, series, images, start_s=0, **tags):
    for index, image in enumerate(images):
        dataset = Dataset()
        dataset.set_pixel_data(image, "MONOCHROME2", 16)
        dataset.update({"SOPClassUID": MRImageStorage, "PixelSpacing": [2, 2], **tags})
        dataset.ImageType, dataset.SeriesNumber = ["ORIGINAL", "PRIMARY", kind], series
        dataset.AcquisitionTime = f"10150{start_s + index}"
        dataset.EchoTime, dataset.MagneticFieldStrength = 20, 3
        dataset.save_as(directory / f"{kind}{series}-{9 - index}", enforce_file_format=True)


@pytest.mark.parametrize("series", [3, 4])
@pytest.mark.parametrize(
    ("slope", "intercept", "sign"), [(1, 0, 1), (2, -4096, -1), (1.534, -3142, -1)]
)
def test_dicom_phase_is_combined_with_matching_magnitude(tmp_path, series, slope, intercept, sign):
    write_series(tmp_path, "M", 3, MAGNITUDE)
    write_series(
        tmp_path, "P", series, STORED_PHASE, RescaleSlope=slope, RescaleIntercept=intercept
    )
    write_series(tmp_path, "P", 9, STORED_PHASE[::-1], start_s=5)
    cine = read_cine(tmp_path, CineOptions(phase=True))
    assert cine.frames[:] == pytest.approx(
        sign * 7 * np.exp(STORED_PHASE / 2048 * np.pi * 1j), abs=0.02
    )
    assert cine.get_prf_constants() == (3, 20)


@pytest.mark.parametrize(
    ("phases", "options", "message"),
    [
        ([STORED_PHASE[:2]], {}, "0 series have"),
        ([STORED_PHASE, STORED_PHASE], {}, "2 series have"),
        ([STORED_PHASE // 3], {}, "not 2π in a known unit"),
        ([STORED_PHASE], {"field_t": 1.5}, "has field_t = 3 but `field_t` is 1.5"),
    ],
)
def test_ambiguous_or_inconsistent_dicom_phase_is_rejected(tmp_path, phases, options, message):
    write_series(tmp_path, "M", 3, MAGNITUDE)
    for series, images in enumerate(phases, 4):
        write_series(tmp_path, "P", series, images)
    with pytest.raises(InputError, match=message):
        read_cine(tmp_path, CineOptions(phase=True, **options))


def test_npz_phase_is_in_radians(tmp_path):
    def write_and_read_cine(phase):
        np.savez(tmp_path / "a.npz", frames=MAGNITUDE, phase=phase)
        return read_cine(tmp_path / "a.npz", CineOptions(frame_rate_hz=5, pixel_mm=2))

    assert write_and_read_cine(np.full(MAGNITUDE.shape, np.pi / 2)).frames[:] == pytest.approx(
        MAGNITUDE * 1j, abs=1e-5
    )
    assert write_and_read_cine(np.arange(3)).frames.dtype == np.uint16
    with pytest.raises(InputError, match="in radians"):
        write_and_read_cine(np.full(MAGNITUDE.shape, 90.0))
