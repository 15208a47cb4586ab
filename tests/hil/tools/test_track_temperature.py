"""Tests of thermometry in `hil.track`."""

import h5py
import numpy as np
import pytest

import hil
from hil_drivers.core.errors import InputError

PRF_CONSTANTS = {"field_t": 1.5, "echo_time_ms": 26}


@pytest.mark.parametrize("estimator", ["direct-pca", "direct-pca-paper", "manifold"])
def test_track_measures_the_temperature_of_a_moving_hot_spot(
    tmp_path, make_sheet, read_csv_rows, estimator
):
    make_sheet = make_sheet(duration_s=14)
    shifts_px, is_heated = (
        make_sheet.shifts_px[:, :, None, None],
        (make_sheet.times_s >= 11)[:, None, None],
    )
    radius_px2 = ((np.indices((72, 56)) - shifts_px - 25) ** 2).sum(axis=1)
    phase = 0.3 * shifts_px[:, 0] - is_heated * np.exp(-radius_px2 / 18)
    cine = make_sheet.save_cine(
        tmp_path / "hot.npz", make_sheet.render_images() * np.exp(1j * phase)
    )
    options = {"estimator": estimator, "fields": True, "animation": False, **PRF_CONSTANTS}
    out = hil.track(
        cine, [(25, 25), (50, 35)], temperature=True, out=tmp_path / "o", **options
    ).folder
    last_c = [float(row["rise_c"]) for row in read_csv_rows(out / "temperature.csv")[-2:]]
    assert last_c == pytest.approx([10.55, 0], abs=0.3)
    with np.load(out / "temperature.npz") as maps, h5py.File(out / "fields.h5") as fields:
        assert maps["sd_c"][25, 25] > 3 > 10 * maps["sd_c"][50, 35]
        assert fields["rise_c"][-1, 25, 25] == pytest.approx(10.5, abs=0.4)


@pytest.mark.parametrize(
    ("factor", "constants", "message"),
    [(1, PRF_CONSTANTS, "no phase"), (1j, {}, "needs `field_t`")],
)
def test_track_names_missing_thermometry_input(tmp_path, make_sheet, factor, constants, message):
    make_sheet = make_sheet(duration_s=11)
    cine = make_sheet.save_cine(tmp_path / "a.npz", factor * make_sheet.render_images())
    with pytest.raises(InputError, match=message):
        hil.track(cine, [(25, 25)], temperature=True, out=tmp_path / "o", **constants)
