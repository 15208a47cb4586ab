"""A run's data as arrays, and `hil.load`. Nothing that a saved scenario names is read or run."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import yaml
from pydantic import TypeAdapter, ValidationError

from hil.errors import InputError
from hil.metrics.checks import complete_record, compute_metrics
from hil.metrics.latency_stages import compute_frame_stages
from hil.metrics.timeline import Timeline, compute_sample_times, sample_timeline
from hil.notebook import NotebookDisplay
from hil.recording.frames_csv import COLUMNS, read_frames
from hil.recording.hdf5 import read_record
from hil.recording.migrations import migrate_summary
from hil.recording.output_directory import RUN_FORMAT
from hil.recording.record import FluenceMaps, FrameRecord, Record
from hil.recording.result import Metrics, Result
from hil.recording.signals import Signal, read_signals
from hil_controllers.beam_hold import BeamHoldReason
from hil_drivers.core.arrays import AnyArray, BoolArray, FloatArray, IntArray
from hil_drivers.core.clock import SECOND
from hil_drivers.geometry.slices import SliceGeometry
from hil_scenarios.config.layers import read_scenario_file
from hil_scenarios.modalities.hifu import HeatRecord

# Every other column is of floats, since it may have NaN.
COLUMN_DTYPES = {"fate": str, "frame": int, "slice": int, "acquired_ns": int, "sent_ns": int}
KILLED_NOTE = "The run was killed, or is still going, so it has no checks or metrics."


class TargetSamples(NamedTuple):
    """The ground truth of a run."""

    time_ns: IntArray
    position_mm: FloatArray  # (n, 3); NaN where it is not known
    commanded_mm: FloatArray | None  # a stage's command


class BeamReadbacks(NamedTuple):
    """Every readback of the therapy device. A field that the device does not have is None."""

    time_ns: IntArray
    on: BoolArray
    focus_mm: FloatArray | None  # (n, 3)
    power_w: FloatArray | None
    leaves_mm: AnyArray | None  # (n, 2, pairs): the low bank and the high one
    jaws_mm: AnyArray | None  # (n, 2, 2): (along, across) × (low, high)
    delivered_mu: FloatArray | None
    boundaries_mm: FloatArray | None  # (pairs + 1,)


class BeamHolds(NamedTuple):
    """Each change of the reason for which the beam was commanded off."""

    time_ns: IntArray
    reason: AnyArray  # text; "none" while the beam was commanded on


@dataclass(frozen=True, eq=False, repr=False)
class Run(NotebookDisplay):
    """A run's result and traces. One that was killed has no `record`, and None for each trace."""

    PAGE_RENDERER = "hil.reports.summaries:render_run_page"

    result: Result
    scenario: dict[str, Any]  # resolved, as plain data
    frame_records: list[FrameRecord]
    record: Record | None

    def __repr__(self) -> str:
        return f"<Run {self.result.folder}: {self.result.scenario}, {self.result.verdict}>"

    @cached_property
    def frames(self) -> dict[str, AnyArray]:
        """The columns of frames.csv by name, with NaN for an empty cell."""
        return {
            name: np.array(
                [getattr(f, field) for f in self.frame_records], COLUMN_DTYPES.get(name, float)
            )
            for name, (field, _) in COLUMNS.items()
        }

    @property
    def planes(self) -> Sequence[SliceGeometry] | None:
        """The geometry of each slice, before any shift by slice tracking."""
        return self.record.planes if self.record else None

    @property
    def target(self) -> TargetSamples | None:
        """The target's true position over time."""
        record = self.record
        return (
            TargetSamples(record.target_ns, record.target_mm, record.commanded_mm)
            if record
            else None
        )

    @property
    def beam(self) -> BeamReadbacks | None:
        """The device's state over time."""
        if self.record is None:
            return None
        device, mlc = self.record.device, self.record.mlc
        values = device.values | ({"boundaries_mm": mlc.boundaries_mm} if mlc else {})
        return BeamReadbacks(
            device.time_ns, device.beam_on, *map(values.get, BeamReadbacks._fields[2:])
        )

    @property
    def holds(self) -> BeamHolds | None:
        """When and why the beam was commanded off."""
        names, record = np.array([reason.name.lower() for reason in BeamHoldReason]), self.record
        return BeamHolds(record.hold_ns, names[record.hold_reasons]) if record else None

    @property
    def heat(self) -> HeatRecord | None:
        """The temperatures and dose of a heating run."""
        return self.record.heat if self.record else None

    @property
    def fluence(self) -> FluenceMaps | None:
        """The planned and delivered fluence of an MLC run."""
        return self.record.fluence if self.record else None

    @property
    def stage_delays_ms(self) -> dict[str, FloatArray]:
        """The time of each treatment frame in each stage of its latency, by the stage's name."""
        return compute_frame_stages(self._get_record()).stages_ms

    @property
    def signals(self) -> dict[str, Signal] | None:
        """The signals that plug-ins logged with `hil.log_signal`, by name."""
        return read_signals(self.record) if self.record else None

    def timeline(self, start_s: float = 0, end_s: float = np.inf) -> Timeline:
        """Return each millisecond of treatment from `start_s` to `end_s` on the run's clock."""
        record = self._get_record()
        return sample_timeline(
            record, compute_sample_times(record, start_s * SECOND, end_s * SECOND)
        )

    def compute_metrics(self) -> Metrics:
        """Compute the metrics again from the record: all but `wall_s` and `loop_wall_s`."""
        return compute_metrics(complete_record(self._get_record()))

    def _get_record(self) -> Record:
        if self.record is None:
            raise InputError(f"{self.result.folder} has no run.h5, since the run did not end.")
        return self.record


def load(run: str | Path) -> Run:
    """Open the run directory `run`, as far as the run went.

    Raises `InputError` if it is not a run's, is damaged, or has a newer format.
    """
    directory, scenario, frames, record = Path(run), {}, [], None
    result = _read_result(directory)
    is_aborted = result.verdict == "aborted"  # a kill or a full disk may have lost files
    result.notes += [KILLED_NOTE] * (is_aborted and not result.metrics)
    with _explain_errors(directory / "scenario.yaml", is_aborted) as path, path.open("rb") as file:
        read_scenario_file(path)  # refuses what would exhaust the memory
        if "limits" not in (scenario := yaml.safe_load(file)):
            raise ValueError("it is not a whole scenario")
    with _explain_errors(directory / "frames.csv", is_aborted) as path:
        frames = read_frames(path)
        if not is_aborted and len(frames) != result.metrics["frames"]:
            raise ValueError(f"it has {len(frames)} of {result.metrics['frames']} frames")
    with _explain_errors(directory / "run.h5", is_aborted) as path:
        record = read_record(path, scenario, frames)
        read_signals(record)  # reports a damaged group here, and not at its first use
    return Run(result, scenario, frames, record)


def _read_result(directory: Path) -> Result:
    refusal = f"{directory} is not a run directory: {{}}. Give one that `hil run` wrote."
    if not (directory / "summary.json").is_file():
        reason = "it has no summary.json" if directory.is_dir() else "there is no such directory"
        raise InputError(refusal.replace("{}", reason))
    with _explain_errors(directory / "summary.json") as path:
        summary = json.loads(path.read_bytes())
        if summary["format"] > RUN_FORMAT:
            raise InputError(
                f"{directory} has format {summary['format']}, and this version of hil reads "
                f"format {RUN_FORMAT}. Upgrade hil."
            )
        if not ({"parts", "checks"} & summary.keys() and "verdict" in summary):
            raise InputError(refusal.replace("{}", "it holds another command's results"))
        return TypeAdapter(Result).validate_python(migrate_summary(summary) | {"folder": directory})


@contextmanager
def _explain_errors(path: Path, is_optional: bool = False) -> Iterator[Path]:
    """Yield `path`, and turn an error in reading it into an `InputError` that names the cause."""
    try:
        yield path
    except FileNotFoundError:
        if not is_optional:
            raise InputError(f"{path} is missing. Copy the whole run directory.") from None
    except PermissionError:
        raise InputError(f"{path} may not be read. Check its permissions.") from None
    except (
        OSError,
        ValueError,
        TypeError,
        LookupError,
        RuntimeError,
        AttributeError,
        yaml.YAMLError,
    ) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error).split("\n")[0]
        if isinstance(error, ValidationError):
            problem = f"{'.'.join(map(str, error.errors()[0]['loc']))} is not as hil writes it"
        raise InputError(f"{path} is damaged ({problem}). Copy it again, or run again.") from None
