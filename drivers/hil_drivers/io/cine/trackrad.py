"""The directory layout of a TrackRAD2025 case: images/*_frames.mha, frame-rate.json, targets/."""

import json
import re
from pathlib import Path

from hil_drivers.core.errors import InputError

FIRST_LABEL_SUFFIX = "_first_label.mha"
FRAMES_FILE_PATTERN = re.compile(r".*_frames\d*\.mha")


def find_frames_file(directory: Path) -> Path | None:
    """Return the cine file of the case in `directory`, or None if it is not a TrackRAD case."""
    matches = sorted(
        path for path in directory.glob("images/*") if FRAMES_FILE_PATTERN.fullmatch(path.name)
    )
    if matches[1:]:
        raise InputError(
            f"the case has {len(matches)} cines; pass one of the files in its images directory"
        )
    return matches[0] if matches else None


def find_case_directory(path: Path) -> Path | None:
    """Return the case directory of the cine file at `path`, or None if it is not in a case."""
    directory = path.absolute().parent
    candidates = [directory, directory.parent] if directory.name == "images" else [directory]
    matches = [case for case in candidates if (case / "frame-rate.json").is_file()]
    return matches[0] if matches and FRAMES_FILE_PATTERN.fullmatch(path.name) else None


def read_case_number(case_directory: Path, pattern: str) -> float | None:
    """Return the number in the first JSON file of `case_directory` matching `pattern`, or None."""
    for path in sorted(case_directory.glob(pattern)):
        try:
            value = json.loads(path.read_bytes())
        except ValueError:
            value = None
        if type(value) not in (int, float) or not value > 0:
            raise InputError(f"{path.name} must contain one positive number")
        return float(value)
    return None
