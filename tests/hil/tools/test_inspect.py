"""Tests of `hil.inspect`."""

import json

import nibabel
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pydicom import Dataset, uid

from hil.errors import InputError
from hil.tools.inspect.dispatch import inspect

FRAMES = np.arange(3 * 16 * 20, dtype=np.uint16).reshape(3, 16, 20)
TEXTS = {
    "trace.csv": "time_s,x_mm\n0,1\n0.1,NaN\n0.2,3\n0.3,4\n0.4,2\n",
    "track.csv": "frame,point,row_px,col_px\n0,0,4,5\n1,0,6,5\n1,7,2,3\n",
    "elements.csv": "x_mm,y_mm,z_mm\n30,-100,0\n-30,-100,0\n0,-100,40\n0,-100,-40\n",
    "scenario.yaml": "extends: recorded-hifu\npredictor: {kind: absent.py:Mine}\n",
    "run/summary.json": json.dumps({"format": 1, "verdict": "pass", "metrics": {"duty_cycle": 1}}),
    "run/frames.csv": "frame,acquired_ns,fate,x_mm\n0,5,learning,\n1,6,used,2\n2,7,used,3\n",
}


@pytest.fixture
def input_directory(tmp_path):
    (tmp_path / "run").mkdir()
    for name, text in TEXTS.items():
        (tmp_path / name).write_text(text)
    np.savez(tmp_path / "cine.npz", frames=FRAMES, times_s=[0, 0.25, 0.5], pixel_mm=2)
    np.save(tmp_path / "mask.npy", FRAMES[0] < 40)
    Image.fromarray(FRAMES[0] < 40).save(tmp_path / "mask.png")
    return tmp_path


@pytest.mark.parametrize(
    ("name", "fact", "needs"),
    [
        ("cine.npz", "4 Hz, over 0.5 s", ["scanner.orientation"]),
        ("trace.csv", "4, with 1 row(s) skipped", ["breathing.axes"]),
        ("track.csv", "around 2, 3 (row, col), range 0, 0 px, 1 gap(s)", ["scanner.file"]),
        ("track.csv", "frame, from 0 to 1", ["scanner.file"]),
        ("mask.png", "40 pixels around 0.5, 9.5 (row, col)", ["scanner.file"]),
        ("elements.csv", "0, -100, 0 mm (x, y, z)", []),
        ("scenario.yaml", "absent.py:Mine", ["scanner.file"]),
        ("run", "3 frames, 1 learning, 2 used", []),
    ],
)
def test_inspect_detects_kind_and_reports_facts_and_needs(input_directory, name, fact, needs):
    inspection = inspect(input_directory / name, preview=input_directory / "preview.png")
    assert (inspection.kind, list(inspection.needs)) == (name.partition(".")[0], needs)
    assert fact in str(inspection)
    assert (input_directory / "preview.png").exists() == (inspection.kind != "scenario")


def test_inspect_lists_missing_options_and_hides_fallback_values(tmp_path):
    nibabel.save(nibabel.Nifti1Image(FRAMES.T, np.eye(4)), tmp_path / "a.nii")
    inspection = inspect(tmp_path / "a.nii")
    options = "time_axis", "frame_rate_hz", "pixel_mm", "orientation"
    assert list(inspection.needs) == [f"scanner.{option}" for option in options]
    assert not {"Rate", "Pixel"} & inspection.facts.keys()
    (tmp_path / "a.txt").write_text("1\n3\n2\n")
    inspection = inspect(tmp_path / "a.txt")
    assert list(inspection.needs) == ["breathing.rate_hz", "breathing.unit", "breathing.axes"]
    assert inspection.facts["Range"] == "2 unknown units"
    assert inspect(tmp_path / "a.txt", rate_hz=5, unit="cm").facts["Range"] == "20 mm"


def test_inspect_checks_track_against_cine(input_directory):
    assert (
        inspect(input_directory / "track.csv", cine=input_directory / "cine.npz")
        .facts["Point 7"]
        .endswith("2 gap(s)")
    )


def test_inspect_explains_unusable_beam_and_redacts_patient_name(tmp_path):
    plan, beam = Dataset(), Dataset()
    beam.update({"BeamNumber": 4, "BeamName": "Doe kV", "TreatmentDeliveryType": "SETUP"})
    plan.update({"SOPClassUID": uid.RTPlanStorage, "SOPInstanceUID": "1.2", "Modality": "RTPLAN"})
    plan.PatientName, plan.BeamSequence = "Doe^Jane", [beam]
    plan.save_as(tmp_path / "a", implicit_vr=True, enforce_file_format=True)
    inspection = inspect(tmp_path / "a")
    assert inspection.facts['Beam 4 "* kV"'] == "cannot be delivered: not for treatment"
    assert "Doe" not in str(inspection)


@pytest.mark.parametrize("name", [*list(TEXTS)[:5], "cine.npz", "mask.npy", "mask.png"])
@pytest.mark.parametrize("damage", ["empty", "truncated", "wrong kind"])
def test_inspect_rejects_corrupt_file_with_one_line_error(input_directory, name, damage):
    content = (input_directory / name).read_bytes()
    end = content.rindex(b",") if name.endswith(".csv") else len(content) * 2 // 3
    other = (input_directory / ("mask.npy" if name == "cine.npz" else "cine.npz")).read_bytes()
    (input_directory / name).write_bytes(
        {"empty": b"", "truncated": content[:end], "wrong kind": other}[damage]
    )
    with pytest.raises(InputError, match=rf"^[^\n]*{name}[^\n]*$"):
        inspect(input_directory / name)


@pytest.mark.parametrize("name", list(TEXTS)[:3])
def test_inspect_rejects_non_finite_numbers(input_directory, name):
    (input_directory / name).write_text(TEXTS[name].rpartition(",")[0] + ",inf\n")
    with pytest.raises(InputError, match="not a finite number"):
        inspect(input_directory / name)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    st.sampled_from(list(TEXTS)), st.integers(0, 70), st.integers(0, 9), st.text('09.,;-e"# \n[:')
)
def test_inspect_reads_mutated_text_or_names_file_in_error(
    tmp_path_factory, name, index, deleted_count, inserted
):
    path = tmp_path_factory.mktemp("edited") / name.removeprefix("run/")
    path.write_text(TEXTS[name][:index] + inserted + TEXTS[name][index + deleted_count :])
    try:
        output = str(inspect(path))
    except InputError as error:
        output = str(error)
    assert output.startswith(("Kind", str(path)))
