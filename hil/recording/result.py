"""The result of a run: its verdict, checks and metrics, which summary.json stores."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from hil.notebook import NotebookDisplay
from hil.recording.late_frames import list_late_frame_highlights

Metrics = dict[str, float | int]
CheckStatus = Literal["pass", "fail", "not-assessed"]
Verdict = Literal["pass", "fail", "aborted"]

HIGHLIGHTS = (
    "The device did not confirm that its beam is off. Check it now.{beam_left_on!s:.0}",
    "The worst error with the beam on was {error_mm_max:.1f} mm.",
    "Of {frames} frames, {frames_lost} were lost. Lost or superseded: {frames_dropped}.",
    "The exposed area lagged the target by {aperture_lag_ms:.0f} ms, after any prediction. The "
    "logged end-to-end latency, {end_to_end_ms_p50:.0f} ms, leaves out the leaves' travel.",
    "The tissue peaked at {peak_temperature_c:.1f} °C.",
    "The beam lagged the sinusoid by {effective_lag_ms:.1f} ± "
    "{effective_lag_ms_ci95:.1f} ms (95 % CI).",
    "Less half a frame period that is {measured_end_to_end_ms:.1f} ms, and the logged end-to-end "
    "latency is {end_to_end_ms_p50:.1f} ms.",
    "From a step across the gate, the beam went off after {beam_off_delay_ms:.1f} ± "
    "{beam_off_delay_ms_ci95:.1f} ms (95 % CI).",
    "It came on again after {beam_on_delay_ms:.1f} ± {beam_on_delay_ms_ci95:.1f} ms (95 % CI).",
    "The beam failed to go off on {beam_off_steps_missed} steps, "
    "and to come on on {beam_on_steps_missed}.",
)


@dataclass(frozen=True)
class Check:
    """A metric's `value` against its `limit`. The value is None if it could not be computed."""

    name: str
    value: float | None
    limit: float
    unit: str
    status: CheckStatus
    percentile: float | None = None  # that was judged, if limits.latency_percentile chose it


@dataclass
class Result(NotebookDisplay):
    """A run's verdict, checks and metrics. The field names are the keys of summary.json."""

    PAGE_RENDERER = "hil.reports.summaries:render_result_page"

    folder: Path | None  # the run directory, if the run was saved
    scenario: str  # its name
    seed: int
    uses_truth: bool
    parts: dict[str, str]  # the kind of each component, by scenario section
    inputs: dict[str, str]  # the SHA-256 of each file, by scenario key
    notes: list[str]
    origins: dict[str, str]  # whether each component was simulated, emulated, recorded or real
    verdict: Verdict = "aborted"
    checks: list[Check] = field(default_factory=list)
    metrics: Metrics = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        """Whether the run was completed and no check failed."""
        return self.verdict == "pass"

    @property
    def realtime(self) -> bool:
        """Whether the run was on the wall clock."""
        return self.origins["clock"] == "real"

    @property
    def headline(self) -> str:
        """The verdict in capitals, marked "timing only" if a pass did not assess the error."""
        is_timing_only = any(c.name == "error" and c.status == "not-assessed" for c in self.checks)
        return "PASS (timing only)" if self.passed and is_timing_only else self.verdict.upper()

    def format_highlights(self) -> list[str]:
        """Return sentences that give the metrics which a table of checks would hide."""
        sentences = []
        for template in HIGHLIGHTS:
            with suppress(KeyError):
                sentences.append(template.format_map(self.metrics))
        return sentences + list_late_frame_highlights(self.metrics, self.realtime)
