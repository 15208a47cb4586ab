"""Write the files of a run directory, in an order that loses least to a kill or a full disk."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from hil.recording.frames_csv import FrameCsvWriter
from hil.recording.hdf5 import write_record
from hil.recording.output_directory import (
    create_output_directory,
    reserve_summary,
    write_atomically,
    write_summary,
)
from hil.recording.record import FrameRecord, Record
from hil.recording.result import Result


class RunDirectoryWriter:
    """Creates the directory `out`, or one under `runs`, for a run that is about to start.

    It saves the resolved `scenario`, and the provisional `result`, whose verdict is "aborted".
    """

    def __init__(self, out: str | Path | None, result: Result, scenario: Mapping[str, Any]) -> None:
        self.path = create_output_directory(out, result.scenario)
        self.save_result(result)
        reserve_summary(self.path)
        write_atomically(
            self.path / "scenario.yaml", yaml.safe_dump(scenario, sort_keys=False).encode()
        )
        self.frames_csv = FrameCsvWriter(self.path / "frames.csv")

    def save_record(self, frames: Sequence[FrameRecord], record: Record | None) -> None:
        """Complete frames.csv from `frames`, and write `record` if the run has one."""
        self.frames_csv.append_frames(frames, is_finished=True)
        if record:
            write_record(self.path / "run.h5", record)

    def save_result(self, result: Result) -> None:
        """Write `result` as summary.json, and set its `folder`."""
        content = {"verdict": result.verdict} | asdict(result)
        del content["folder"]
        write_summary(self.path, content)
        result.folder = self.path
