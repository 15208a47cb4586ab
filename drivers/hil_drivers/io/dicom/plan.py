"""Open a DICOM RT Plan, and list, select and read its beams."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydicom import Dataset, dcmread
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag
from pydicom.uid import UID, RTIonPlanStorage, RTPlanStorage

from hil_drivers.core.arrays import BoolArray, FloatArray
from hil_drivers.core.errors import InputError
from hil_drivers.geometry.beam import COUCH_AXES, DeliveryTechnique, PlannedBeam
from hil_drivers.io.common import hash_arrays, prefix_errors_with_path
from hil_drivers.io.dicom.control_points import (
    MOTION_TOLERANCE_MM,
    POSITIVE_ROTATION,
    ROTATION_TOLERANCE_DEG,
    Collimation,
    check_no_tilt_or_table_motion,
    has_mlc,
    read_angles_deg,
    read_collimation,
    read_control_points,
    read_dose_rate,
    read_meterset_fractions,
)
from hil_drivers.io.dicom.tags import UNDEFINED_LENGTH, DicomTagError, read_float, read_integer

MAX_PLAN_BYTES = 50_000_000
IDENTIFIER_KEYWORDS = (
    "PatientName",
    "PatientID",
    "PatientBirthDate",
    "OtherPatientNames",
    "OtherPatientIDs",
)
CORRUPT_PLAN_MESSAGE = "the file is corrupt or truncated; export the plan again"

MAX_MU, DEFAULT_MU = 100_000, 100
MIN_SOURCE_MM, MAX_SOURCE_MM, DEFAULT_SOURCE_MM = 500, 2000, 1000
ACCESSORIES = ("Wedge", "Block", "Compensator", "Applicator")


@dataclass(frozen=True, eq=False)
class PlanBeamEntry:
    """One item of a plan's BeamSequence, with patient identifiers removed from its `name`."""

    dataset: Dataset
    number: int
    name: str
    unusable_reason: str | None  # None for a treatment beam with an MLC

    def __str__(self) -> str:
        return f'{self.number} "{self.name}"' if self.name else str(self.number)


@contextmanager
def translate_plan_errors(prefix: str) -> Iterator[None]:
    """Convert exceptions in the block to `InputError`, with `prefix` before the message.

    pydicom's own warnings and messages are discarded, because they may quote patient data.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except InputError as error:
        raise InputError(f"{prefix}{error}") from None
    except DicomTagError as error:
        raise InputError(f"{prefix}{error}; correct the plan or export it again") from None
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise InputError(f"{prefix}{CORRUPT_PLAN_MESSAGE}") from None


def open_plan(path: Path) -> Dataset:
    """Return the data set at `path`, or raise `InputError` unless it is a complete RT Plan."""
    remedy = "pass a DICOM RT Plan file"
    if path.is_dir():
        raise InputError(f"the path is a directory; {remedy}")
    if not 0 < (size := path.stat().st_size) <= MAX_PLAN_BYTES:
        raise InputError(
            f"the file is {f'over {MAX_PLAN_BYTES / 1e6:g} MB' if size else 'empty'}; {remedy}"
        )
    content = path.read_bytes()
    if content[128:132] != b"DICM" and not content.startswith((b"\2\0", b"\x08\0")):
        raise InputError(f"the file is not DICOM; {remedy}")
    plan = dcmread(io.BytesIO(content), force=True)
    if any(map(_is_truncated, plan.values())):
        raise InputError(CORRUPT_PLAN_MESSAGE)
    sop_class = UID(plan.get("SOPClassUID") or plan.file_meta.get("MediaStorageSOPClassUID") or "")
    if sop_class == RTIonPlanStorage or "IonBeamSequence" in plan:
        raise InputError("the file is an ion plan; use a photon plan")
    if (
        sop_class != RTPlanStorage and plan.get("Modality") != "RTPLAN"
    ):  # vendors have private classes
        raise InputError(
            f"the file is {sop_class.name if sop_class.keyword else 'of an unknown kind'}; {remedy}"
        )
    return plan


def _is_truncated(element: object) -> bool:
    """Return whether `element` is shorter than its declared length, which pydicom accepts."""
    if not isinstance(element, RawDataElement) or element.length == UNDEFINED_LENGTH:
        return False
    return len(element.value or b"") < element.length


def list_beams(plan: Dataset) -> list[PlanBeamEntry]:
    """Return an entry for each beam of `plan`, including those that cannot be delivered."""
    entries: list[PlanBeamEntry] = []
    for beam in plan.get("BeamSequence") or []:
        beam_number = read_integer(beam, "BeamNumber")
        if beam_number is None or any(entry.number == beam_number for entry in entries):
            raise DicomTagError("a BeamNumber is missing or repeats")
        is_treatment = (beam.get("TreatmentDeliveryType") or "TREATMENT") == "TREATMENT"
        unusable_reason = (
            "not for treatment" if not is_treatment else None if has_mlc(beam) else "no MLC"
        )
        entries.append(
            PlanBeamEntry(
                beam, beam_number, _redact_identifiers(_get_beam_name(beam), plan), unusable_reason
            )
        )
    if not entries:
        raise InputError("the plan has no beams; export a complete external-beam plan")
    return entries


def _get_beam_name(beam: Dataset) -> str:
    return str(beam.get("BeamName") or "").strip()


def _redact_identifiers(name: str, plan: Dataset) -> str:
    """Replace the patient identifiers of `plan` with * in the beam's `name`, which is free text."""
    identity = " ".join(str(plan.get(keyword) or "") for keyword in IDENTIFIER_KEYWORDS)
    for word in sorted(re.findall(r"[^\W_]{2,}", identity), key=len, reverse=True):
        pattern = word if len(word) > 3 else rf"(?<![^\W_]){word}(?![^\W_])"
        name = re.sub(pattern, "*", name, flags=re.IGNORECASE)
    return name


def select_beam(plan: Dataset, number_or_name: int | str | None, notes: list[str]) -> PlanBeamEntry:
    """Return the beam of `plan` with `number_or_name`, or the first usable beam if that is None.

    If one beam's number is another's name, an int selects by number and a str by name, and the
    ambiguity is appended to `notes`.
    """
    entries = list_beams(plan)
    listing = ", ".join(
        f"{e} ({e.unusable_reason})" if e.unusable_reason else str(e) for e in entries
    )
    usable = [entry for entry in entries if not entry.unusable_reason]
    if not usable:
        raise InputError(f"the plan has only beam(s) {listing}; use a treatment beam with an MLC")
    if number_or_name is None:
        return usable[0]
    key = str(number_or_name).strip().casefold()
    by_number = [entry for entry in entries if str(entry.number) == key]
    by_name = [
        e for e in entries if key in (e.name.casefold(), _get_beam_name(e.dataset).casefold())
    ]
    matches = (by_name or by_number) if isinstance(number_or_name, str) else (by_number or by_name)
    if len(matches) != 1 or matches[0].unusable_reason:
        outcome = (
            "no beam" if not matches else "several beams" if matches[1:] else "an unusable beam"
        )
        raise InputError(f"`beam` matches {outcome}; set it to a number or name from: {listing}")
    if by_name and by_number and by_name != by_number:
        notes.append(f"{key} is one beam's number and another's name; beam {matches[0]} is read.")
    return matches[0]


def read_plan(path: Path, beam: int | str | None = None) -> PlannedBeam:
    """Read one beam of the RT Plan at `path`.

    `beam` is its number or name. The default is the first treatment beam with an MLC.
    """
    notes: list[str] = []
    with prefix_errors_with_path(path), translate_plan_errors(""):
        plan = open_plan(path)
        entry = select_beam(plan, beam, notes)
        with translate_plan_errors(f"beam {entry}: "):
            return _read_beam(plan, entry, notes)


def read_beams(path: Path) -> dict[str, PlannedBeam | str]:
    """Map each beam's number and name in the plan at `path` to the beam, or why it is unusable."""
    beams: dict[str, PlannedBeam | str] = {}
    with prefix_errors_with_path(path), translate_plan_errors(""):
        plan = open_plan(path)
        for entry in list_beams(plan):
            try:
                with translate_plan_errors(""):
                    beams[str(entry)] = entry.unusable_reason or _read_beam(plan, entry, [])
            except InputError as error:
                beams[str(entry)] = str(error)
    return beams


def _read_beam(plan: Dataset, entry: PlanBeamEntry, notes: list[str]) -> PlannedBeam:
    beam = entry.dataset
    _check_plain_photon_beam(beam, notes)
    points = read_control_points(beam)
    check_no_tilt_or_table_motion(points)
    collimation = read_collimation(beam, points, notes)
    meterset_mu = read_meterset_fractions(beam, points, notes) * _read_total_mu(plan, entry, notes)
    beam_on = np.diff(meterset_mu) > 0
    angles_deg = np.array(
        [read_angles_deg(points, component, notes) for component in POSITIVE_ROTATION]
    )
    gantry_deg, collimator_deg, couch_deg = angles_deg
    dose_rate = read_dose_rate(points, beam_on, notes)
    source_mm, position = (
        _read_source_distance_mm(beam, notes),
        _read_patient_position(plan, beam, notes),
    )
    arrays = collimation.boundaries_mm, meterset_mu, collimation.leaves_mm, collimation.jaws_mm
    settings = (
        np.array([dose_rate or 0, source_mm]),
        np.array([collimation.leaves_along, position], "S"),
    )
    return PlannedBeam(
        entry.number,
        entry.name,
        _classify_technique(collimation, angles_deg, beam_on),
        collimation.leaves_along,
        *arrays,
        gantry_deg,
        collimator_deg,
        couch_deg,
        dose_rate,
        source_mm,
        position,
        hash_arrays(*arrays, angles_deg, *settings),
        notes,
    )


def _check_plain_photon_beam(beam: Dataset, notes: list[str]) -> None:
    if not (radiation := beam.get("RadiationType")):
        notes.append("The beam has no RadiationType, so photons are assumed.")
    elif radiation != "PHOTON":
        raise InputError(f"the RadiationType is {str(radiation)[:16]}; choose a photon beam")
    if (beam.get("PrimaryDosimeterUnit") or "MU") != "MU":
        raise InputError("the meterset is not in MU; use a plan for a linac")
    for accessory in ACCESSORIES:
        if beam.get(f"{accessory}Sequence") or read_integer(beam, f"NumberOf{accessory}s"):
            raise InputError(f"{accessory.lower()}s are not simulated; choose a beam without one")


def _read_total_mu(plan: Dataset, entry: PlanBeamEntry, notes: list[str]) -> float:
    totals = [
        total
        for group in plan.get("FractionGroupSequence") or []
        for item in group.get("ReferencedBeamSequence") or []
        if read_integer(item, "ReferencedBeamNumber") == entry.number
        and (total := read_float(item, "BeamMeterset")) is not None
    ]
    if not totals:
        notes.append(f"The plan gives no meterset for this beam, so {DEFAULT_MU} MU is assumed.")
        return DEFAULT_MU
    if not 0 < totals[0] <= MAX_MU:
        raise InputError(
            f"the meterset is {totals[0]:g} MU; "
            f"choose a beam with more than 0 and at most {MAX_MU} MU"
        )
    if len(set(totals)) > 1:
        notes.append(f"Fraction groups differ in meterset; the first, {totals[0]:g} MU, is used.")
    return totals[0]


def _read_source_distance_mm(beam: Dataset, notes: list[str]) -> float:
    if (source_mm := read_float(beam, "SourceAxisDistance")) is None:
        notes.append(f"The beam has no SourceAxisDistance, so {DEFAULT_SOURCE_MM} mm is assumed.")
        return float(DEFAULT_SOURCE_MM)
    if not MIN_SOURCE_MM <= source_mm <= MAX_SOURCE_MM:
        raise DicomTagError(
            f"SourceAxisDistance is {source_mm:g} mm, outside {MIN_SOURCE_MM} to {MAX_SOURCE_MM}"
        )
    return source_mm


def _read_patient_position(plan: Dataset, beam: Dataset, notes: list[str]) -> str:
    setup_number = read_integer(beam, "ReferencedPatientSetupNumber")
    all_setups = plan.get("PatientSetupSequence") or []
    setups = [
        setup
        for setup in all_setups
        if setup_number in (None, read_integer(setup, "PatientSetupNumber"))
    ]
    ends_with_beams = max(plan.keys()) == Tag("BeamSequence")
    if setup_number is not None and not setups and (all_setups or ends_with_beams):
        raise DicomTagError(f"the referenced patient setup {setup_number} is missing")
    positions = {str(setup.get("PatientPosition") or "") for setup in setups} - {""}
    if not positions:
        notes.append("The plan gives no patient position, so head first supine is assumed.")
        return "HFS"
    if len(positions) > 1:
        raise DicomTagError("the beam references none of several patient positions")
    if (position := positions.pop()) not in COUCH_AXES:
        raise InputError(f"the patient position is {position[:16]}; use {', '.join(COUCH_AXES)}")
    return position


def _classify_technique(
    collimation: Collimation, angles_deg: FloatArray, beam_on: BoolArray
) -> DeliveryTechnique:
    edges_mm = np.concatenate([collimation.leaves_mm, collimation.jaws_mm], axis=2)
    is_rotating = abs(np.diff(angles_deg)).max(axis=0) > ROTATION_TOLERANCE_DEG
    is_sliding = abs(np.diff(edges_mm, axis=0)).max(axis=(1, 2)) > MOTION_TOLERANCE_MM
    if is_rotating[beam_on].any():
        return "vmat"
    if is_sliding[beam_on].any():
        return "sliding-window"
    return "step-and-shoot" if (is_rotating | is_sliding).any() else "static"
