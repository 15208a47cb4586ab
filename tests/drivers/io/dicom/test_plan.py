"""Tests of the RT Plan reader, on synthetic plans."""

import warnings

import numpy as np
import pytest
from pydicom import Dataset, dcmread
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, RTIonPlanStorage, RTPlanStorage

from hil_drivers.core.errors import InputError
from hil_drivers.io.dicom.plan import read_plan

LEAVES = [-1, -2, -3, 4, 5, 6]
SHIFTED = [0, -1, -2, 5, 6, 7]


def build_dataset(**tags):
    """Return a data set of `tags`, omitting those that are None."""
    dataset = Dataset()
    with warnings.catch_warnings(action="ignore"):
        dataset.update({keyword: value for keyword, value in tags.items() if value is not None})
    return dataset


def build_mlc(kind="MLCX", boundaries=(-15, -5, 0, 10), pairs=3):
    return build_dataset(
        RTBeamLimitingDeviceType=kind,
        NumberOfLeafJawPairs=pairs,
        LeafPositionBoundaries=list(boundaries),
    )


def build_positions(**positions):
    items = [
        build_dataset(RTBeamLimitingDeviceType=k, LeafJawPositions=v) for k, v in positions.items()
    ]
    return {"BeamLimitingDevicePositionSequence": items}


def build_beam(*changes, weights=None, **tags):
    """Return a beam with the tags of each of `changes` in one control point; the first has
    defaults.
    """
    first, *later = [*changes, {}, {}][: max(len(changes), 2)]
    start = {"GantryAngle": 30, "BeamLimitingDeviceAngle": 10, "PatientSupportAngle": 350}
    start |= {"DoseRateSet": 600} | build_positions(ASYMX=[-20, 30], Y=[-12, 8], MLCX=LEAVES)
    weights = weights or range(len(later) + 1)
    points = [
        build_dataset(
            **{"ControlPointIndex": index, "CumulativeMetersetWeight": weights[index]} | point
        )
        for index, point in enumerate([start | first, *later])
    ]
    defaults = {
        "BeamNumber": 1,
        "BeamName": "Front",
        "BeamType": "STATIC",
        "RadiationType": "PHOTON",
        "SourceAxisDistance": 1435,
        "BeamLimitingDeviceSequence": [build_mlc()],
        "NumberOfControlPoints": len(points),
        "ControlPointSequence": points,
        "ReferencedPatientSetupNumber": 2,
    }
    return build_dataset(**defaults | tags)


def build_fraction_groups(*totals_mu):
    beams = [build_dataset(ReferencedBeamNumber=1, BeamMeterset=total) for total in totals_mu]
    return {
        "FractionGroupSequence": [
            build_dataset(ReferencedBeamSequence=[beam_reference]) for beam_reference in beams
        ]
    }


def build_setups(*positions):
    items = [
        build_dataset(PatientSetupNumber=n, PatientPosition=p) for n, p in enumerate(positions, 1)
    ]
    return {"PatientSetupSequence": items}


@pytest.fixture
def plan_path(tmp_path):
    return tmp_path / "plan.dcm"


@pytest.fixture
def write_and_read_plan(plan_path):
    def write_and_read_plan(*beams, selection=None, preamble=False, **tags):
        defaults = {"SOPClassUID": RTPlanStorage, "SOPInstanceUID": "1.2.3"}
        defaults |= {"PatientName": "Quill^Ada", "PatientID": "70412"}
        defaults |= {"BeamSequence": list(beams) or [build_beam()]}
        plan = build_dataset(
            **defaults | build_fraction_groups(80) | build_setups("HFS", "FFP") | tags
        )
        if preamble:
            plan.ensure_file_meta()
            plan.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        plan.save_as(plan_path, implicit_vr=not preamble, enforce_file_format=preamble)
        return read_plan(plan_path, selection)

    return write_and_read_plan


@pytest.mark.parametrize("preamble", [False, True])
def test_read_plan_carries_values_forward_between_control_points(write_and_read_plan, preamble):
    changes = {}, build_positions(MLCX=SHIFTED), build_positions(ASYMX=[-25, 30])
    result = write_and_read_plan(build_beam(*changes, weights=[0, 25, 100]), preamble=preamble)
    assert (result.number, result.name, result.leaves_along) == (1, "Front", "x")
    assert result.boundaries_mm.tolist() == [-15, -5, 0, 10]
    assert result.meterset_mu.tolist() == [0, 20, 80]
    assert result.leaves_mm.tolist() == [[[-1, -2, -3], [4, 5, 6]], *[[[0, -1, -2], [5, 6, 7]]] * 2]
    assert result.jaws_mm.tolist() == [*[[[-20, 30], [-12, 8]]] * 2, [[-25, 30], [-12, 8]]]
    angles = result.gantry_deg, result.collimator_deg, result.couch_deg
    assert np.transpose(angles).tolist() == [[30, 10, 350]] * 3
    assert (result.dose_rate_mu_per_min, result.source_mm) == (600, 1435)
    assert (result.patient_position, result.notes) == ("FFP", [])


def test_mlcy_swaps_jaw_axes_and_absent_jaws_open_past_leaves(write_and_read_plan):
    devices = [build_mlc("MLCY", (-280, -5, 0, 10))]
    result = write_and_read_plan(
        build_beam(build_positions(X=[-9, 7], MLCY=LEAVES), BeamLimitingDeviceSequence=devices)
    )
    assert result.leaves_along == "y"
    assert result.jaws_mm[1].tolist() == [[-280, 280], [-9, 7]]


def test_leaf_pair_crossed_by_rounding_is_sorted(write_and_read_plan):
    result = write_and_read_plan(build_beam(build_positions(MLCX=[1.001, 0, 0, 1, 5, 5])))
    assert result.leaves_mm[0, :, 0].tolist() == [1, 1.001]


@pytest.mark.parametrize(
    ("changes", "weights", "technique"),
    [
        ([{}, build_positions(MLCX=LEAVES)], [0, 1], "static"),
        ([{}, {}, build_positions(MLCX=SHIFTED), {}], [0, 1, 1, 2], "step-and-shoot"),
        ([{}, {}, {"GantryAngle": 50}, {}], [0, 1, 1, 2], "step-and-shoot"),
        ([{}, build_positions(MLCX=SHIFTED)], [0, 1], "sliding-window"),
        ([{}, build_positions(Y=[-12, 0])], [0, 1], "sliding-window"),
        ([{"GantryRotationDirection": "CW"}, {"GantryAngle": 50}], [0, 1], "vmat"),
    ],
)
def test_technique_is_classified_from_control_points(
    write_and_read_plan, changes, weights, technique
):
    assert write_and_read_plan(build_beam(*changes, weights=weights)).technique == technique


@pytest.mark.parametrize(
    ("component", "directions", "stored", "expected"),
    [
        ("Gantry", ["NONE"], [5, 5], [5, 5]),  # the three examples of PS3.3 C.8.8.14.8
        ("Gantry", ["CW"], [5, 5], [5, 365]),
        ("PatientSupport", ["CC"], [170, 160], [170, 520]),
        ("Gantry", ["CW"], [181, 179], [181, 539]),
        ("Gantry", ["CW", None, None], [350, 0, 0, 10], [350, 360, 360, 370]),
        ("Gantry", ["CC", "CW"], [10, 350, 5], [10, -10, 5]),
        ("Gantry", ["NONE"], [359, 1], [359, 361]),
        ("BeamLimitingDevice", ["CW"], [10, 350], [10, -10]),
        ("BeamLimitingDevice", ["CC"], [350, 10], [350, 370]),
    ],
)
def test_angles_are_unwrapped_by_rotation_direction(
    write_and_read_plan, component, directions, stored, expected
):
    changes = [
        {f"{component}Angle": angle, f"{component}RotationDirection": direction}
        for angle, direction in zip(stored, [*directions, "NONE"], strict=True)
    ]
    field = {"Gantry": "gantry", "BeamLimitingDevice": "collimator", "PatientSupport": "couch"}
    assert getattr(
        write_and_read_plan(build_beam(*changes)), f"{field[component]}_deg"
    ) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("beam_dataset", "tags", "field", "value", "note"),
    [
        (build_beam(), build_fraction_groups(), "meterset_mu", [0, 100], "100 MU is assumed"),
        (
            build_beam(),
            build_fraction_groups(50, 60),
            "meterset_mu",
            [0, 50],
            "Fraction groups differ",
        ),
        (build_beam(weights=["", ""]), {}, "meterset_mu", [0, 80], "no meterset weights"),
        (build_beam({"DoseRateSet": 0}), {}, "dose_rate_mu_per_min", None, "no dose rate"),
        (build_beam({}, {"DoseRateSet": 300}, {}), {}, "dose_rate_mu_per_min", 600, "300 to 600"),
        (build_beam(SourceAxisDistance=None), {}, "source_mm", 1000, "1000 mm is assumed"),
        (build_beam({"PatientSupportAngle": None}), {}, "couch_deg", [0, 0], "0° is assumed"),
        (build_beam(), build_setups("HFS", None), "patient_position", "HFS", "no patient position"),
        (
            build_beam(build_positions(Y=[-5, 8], MLCX=LEAVES)),
            {},
            "jaws_mm",
            [[[-200, 200], [-5, 8]]] * 2,
            "no X jaws, so they are assumed open at ±200 mm. 1 leaf pair(s) are open behind",
        ),
    ],
)
def test_read_plan_adds_note_for_each_assumption(
    write_and_read_plan, beam_dataset, tags, field, value, note
):
    result = write_and_read_plan(beam_dataset, **tags)
    assert np.array_equal(getattr(result, field), value)
    assert note in " ".join(result.notes)


def build_mixed_beams():
    return [
        build_beam(
            BeamNumber=7, BeamName="kV", TreatmentDeliveryType="SETUP", ControlPointSequence=[]
        ),
        build_beam(build_positions(X=[-9, 9], Y=[-9, 9]), BeamNumber=8, BeamName="Open"),
        build_beam(),
        build_beam(BeamNumber=2, BeamName="1"),
    ]


@pytest.mark.parametrize(
    ("selection", "number"), [(None, 1), ("fRONT", 1), (2, 2), ("2", 2), (1, 1), ("1", 2)]
)
def test_beam_is_selected_by_number_or_name(write_and_read_plan, selection, number):
    assert write_and_read_plan(*build_mixed_beams(), selection=selection).number == number


@pytest.mark.parametrize("selection", [0, "back", 7, "open"])
def test_invalid_selection_error_lists_beams(write_and_read_plan, selection):
    listing = r'7 "kV" \(not for treatment\), 8 "Open" \(no MLC\), 1 "Front", 2 "1"$'
    with pytest.raises(InputError, match=listing):
        write_and_read_plan(*build_mixed_beams(), selection=selection)


def test_duplicate_beam_name_is_rejected(write_and_read_plan):
    with pytest.raises(InputError, match="several beams"):
        write_and_read_plan(build_beam(), build_beam(BeamNumber=2), selection="front")


def test_patient_identifiers_are_absent_from_names_errors_and_hash(write_and_read_plan):
    named = build_beam(BeamName="QUILL_ada adapt70412")
    assert write_and_read_plan(named).name == "*_* adapt*"
    with pytest.raises(InputError, match=r'1 "\*_\* adapt\*"$'):
        write_and_read_plan(named, selection=5)
    assert write_and_read_plan(named).sha256 == write_and_read_plan(PatientName="Other").sha256
    assert write_and_read_plan().sha256 not in {
        write_and_read_plan(**build_fraction_groups(81)).sha256,
        write_and_read_plan(**build_setups("", "HFS")).sha256,
    }


@pytest.mark.parametrize(
    ("beam_dataset", "message"),
    [
        (build_beam(BeamLimitingDeviceSequence=[build_mlc(), build_mlc()]), "2 leaf layers"),
        (
            build_beam(BeamLimitingDeviceSequence=[build_mlc("MLCX1"), build_mlc("MLCX2")]),
            "2 leaf layers",
        ),
        (build_beam(BeamLimitingDeviceSequence=[build_mlc("MLCY")]), "nor its listed MLCX or MLCY"),
        (build_beam(BeamLimitingDeviceSequence=[build_mlc(pairs=4)]), "4 value.* where 5"),
        (build_beam(BeamLimitingDeviceSequence=[build_mlc(pairs=999)]), "999 leaf pairs"),
        (
            build_beam(BeamLimitingDeviceSequence=[build_mlc(boundaries=(0, 5, 5, 9))]),
            "do not increase",
        ),
        (build_beam(EnhancedRTBeamLimitingDeviceSequence=[build_dataset()]), "enhanced"),
        (build_beam(RadiationType="ELECTRON"), "ELECTRON; choose a photon beam"),
        (build_beam(PrimaryDosimeterUnit="MINUTE"), "not in MU"),
        (build_beam(NumberOfWedges=1), "wedges"),
        (build_beam(NumberOfBlocks=1), "blocks"),
        (build_beam(CompensatorSequence=[build_dataset(CompensatorNumber=1)]), "compensators"),
        (build_beam(ApplicatorSequence=[build_dataset(ApplicatorID="cone")]), "applicators"),
        (build_beam({}, {}, {}, weights=[0, 2, 1]), "decreases at control point 2"),
        (build_beam({}, {}, {}, weights=[0, "", 1]), "empty at control point 1"),
        (build_beam(weights=[0, 0]), "stays at zero"),
        (build_beam(weights=[1, 2]), "starts at 1"),
        (build_beam(FinalCumulativeMetersetWeight=100), "final value is 100"),
        (build_beam({"DoseRateSet": -1}), "negative"),
        (
            build_beam({}, build_positions(MLCX=[0, 7, 0, 1, 5, 1])),
            "cross by 2 mm in pair 2 .* point 1",
        ),
        (build_beam({}, build_positions(Y=[1, -1])), "Y jaws cross"),
        (build_beam({}, build_positions(Y=[0, 1], ASYMY=[0, 2])), "Y jaws twice"),
        (build_beam({}, build_positions(MLCX=LEAVES[:4])), "4 value.* where 6 .* point 1"),
        (build_beam({}, build_positions(MLCX=[np.nan, *LEAVES[1:]])), "not finite"),
        (build_beam({}, build_positions(X=[-5000, 0])), "over 1000 mm"),
        (
            build_beam(build_positions(MLCX=LEAVES), build_positions(X=[0, 1])),
            "X jaws.* missing at control point 0",
        ),
        (build_beam({"GantryAngle": None}), "GantryAngle is missing"),
        (build_beam({"GantryAngle": np.inf}), "GantryAngle is not finite"),
        (build_beam({"GantryRotationDirection": "CCW"}), "not CW, CC or NONE"),
        (
            build_beam({"GantryRotationDirection": "CC"}, {"GantryAngle": 32}, {"GantryAngle": 34}),
            "sweeps 716°",
        ),
        (build_beam({"TableTopPitchAngle": 358.0}), "PitchAngle is 2°"),
        (build_beam({}, {"TableTopRollAngle": 1.0}), "RollAngle is 1°"),
        (build_beam({"GantryPitchAngle": 5.0}), "GantryPitchAngle"),
        (build_beam({"TableTopEccentricAngle": 180}), "EccentricAngle"),
        (
            build_beam({"TableTopLateralPosition": ""}, {"TableTopLateralPosition": 4}),
            "table moves",
        ),
        (
            build_beam({"IsocenterPosition": [1, 2, 3]}, {"IsocenterPosition": [1, 2, 9]}),
            "table moves",
        ),
        (build_beam(NumberOfControlPoints=3), "is 3 but there are 2"),
        (build_beam({}, {"ControlPointIndex": 5}), "count up"),
        (build_beam(SourceAxisDistance=100), "outside 500 to 2000"),
        (build_beam(ReferencedPatientSetupNumber=9), "setup 9 is missing"),
        (build_beam(ReferencedPatientSetupNumber=None), "several patient positions"),
    ],
)
def test_read_plan_rejects_invalid_beam(write_and_read_plan, beam_dataset, message):
    with pytest.raises(InputError, match=f'plan.dcm: beam 1 "Front": .*{message}'):
        write_and_read_plan(beam_dataset)


@pytest.mark.parametrize(
    ("tags", "message"),
    [
        ({"SOPClassUID": RTIonPlanStorage, "Modality": "RTPLAN"}, "ion plan"),
        ({"SOPClassUID": CTImageStorage}, "CT Image Storage; pass a DICOM RT Plan"),
        ({"BeamSequence": None}, "no beams"),
        ({"BeamSequence": build_mixed_beams()[:2]}, "use a treatment beam with an MLC"),
        ({"BeamSequence": [build_beam(), build_beam()]}, "BeamNumber is missing or repeats"),
        (build_fraction_groups(0), "meterset is 0 MU"),
        (build_setups("HFS", "SITTING"), "SITTING"),
    ],
)
def test_read_plan_rejects_invalid_plan(write_and_read_plan, tags, message):
    with pytest.raises(InputError, match=f"plan.dcm: .*{message}"):
        write_and_read_plan(**tags)


@pytest.mark.parametrize(
    ("size", "message"),
    [(None, "No such file"), (0, "empty"), (500, "not DICOM"), (50_000_001, "over 50 MB")],
)
def test_read_plan_rejects_missing_empty_or_oversized_file(plan_path, size, message):
    if size is not None:
        with plan_path.open("wb") as file:
            file.truncate(size)
    with pytest.raises(InputError, match=f"plan.dcm: .*{message}"):
        read_plan(plan_path)


@pytest.mark.parametrize("undefined_lengths", [False, True])
@pytest.mark.parametrize("preamble", [False, True])
def test_read_plan_rejects_truncated_file(
    write_and_read_plan, plan_path, preamble, undefined_lengths
):
    write_and_read_plan(preamble=preamble)
    plan = dcmread(plan_path, force=True)
    for element in plan.iterall():
        element.is_undefined_length = undefined_lengths and element.VR == "SQ"
    plan.save_as(plan_path)
    assert read_plan(plan_path).patient_position == "FFP"
    content = plan_path.read_bytes()
    for size in range(len(content)):
        plan_path.write_bytes(content[:size])
        with pytest.raises(InputError, match=r"plan\.dcm: "):
            read_plan(plan_path)
