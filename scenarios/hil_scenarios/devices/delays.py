"""Build the delays of a run's transport, processor and device, and describe their tables."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hil_drivers.core.clock import MS, ms_to_ns
from hil_scenarios.config.schema import Scenario
from hil_scenarios.devices.connector import DeviceConnector
from hil_simulators.delays import DelayDistribution, DelaySeries, DeviceDelayOptions, MeasuredDelay
from hil_simulators.transport import FrameTransport

MIN_BURST_CORRELATION = 0.2  # between successive delays, above which resampling gets a note
STANDARD_ERROR_COUNT = 4  # by which that correlation must also exceed zero


class LoopDelays:
    """The delay of each frame of `scenario` in its `transport`, its processor and its `device`.

    Frames are `period_ns` apart, and the run ends by `end_ns`. The tables' hashes and notes are
    added to the provenance of `connector`.
    """

    def __init__(
        self,
        scenario: Scenario,
        connector: DeviceConnector,
        device: Any,
        period_ns: int,
        end_ns: float,
    ) -> None:
        self._device, self._budget_ns = device, ms_to_ns(scenario.processing.budget_ms)
        self._device_due_ns = 0  # when the delay of the last frame's command ends
        first_index, seed = scenario.treatment_start_ns // period_ns, scenario.seed
        self.transport = FrameTransport(scenario.transport, seed, connector.faults, first_index)
        distributions = dict(iter_delay_distributions(scenario))
        self._processing_series, self._device_series = (
            DelaySeries(distributions[key], seed, key, first_index)
            if key in distributions
            else None
            for key in ("processing.delay", "device.delay")
        )
        provenance, frame_count = connector.provenance, end_ns // period_ns - first_index
        self._measured = {k: d for k, d in distributions.items() if isinstance(d, MeasuredDelay)}
        for key, delay in self._measured.items():
            provenance.hashes[f"{key}.file"] = delay.table.sha256
            provenance.notes += (f"{key}: {n}" for n in _iter_table_notes(delay, frame_count))
        provenance.notes += _iter_overload_notes(scenario, period_ns)

    def get_processing_ns(self, frame_index: int) -> int:
        """Return the time for which the frame with `frame_index` occupies the processor."""
        series = self._processing_series
        return series.get_delay_ns(frame_index) if series else self._budget_ns

    def update_device_delay(self, now_ns: int, frame_index: int) -> None:
        """Give the commands from `now_ns` on the device delay of the frame with `frame_index`.

        The delay is extended until the previous frame's command is due, since overtaking that
        command would truncate the distribution at one frame period. The extended delay is still
        within the distribution's maximum, on which the driver's `beam_off_delay_ns` is based.
        """
        if self._device_series:
            due_ns = now_ns + self._device_series.get_delay_ns(frame_index)
            self._device_due_ns = max(due_ns, self._device_due_ns)
            self._device.set_command_delay(self._device_due_ns - now_ns)

    def create_record_groups(self) -> dict[str, Any]:
        """Return the record groups `transport` and `delay_tables`, where the run has them."""
        delays = self._measured.values()
        tables = {
            "row_count": np.array([len(delay.table.delays_ms) for delay in delays]),
            "is_replayed": np.array([delay.order == "replay" for delay in delays]),
            "is_device": np.array([key == "device.delay" for key in self._measured]),
        }
        return self.transport.create_record_groups() | ({"delay_tables": tables} if delays else {})


def iter_delay_distributions(scenario: Scenario) -> Iterator[tuple[str, DelayDistribution]]:
    """Yield the dotted key and the distribution of each `delay` that `scenario` states."""
    for stage in scenario.transport.stages or ():
        yield f"transport.stages.{stage.name}.delay", stage.delay
    if scenario.processing.delay:
        yield "processing.delay", scenario.processing.delay
    if isinstance(device := scenario.device.options, DeviceDelayOptions) and device.delay:
        yield "device.delay", device.delay


def _iter_table_notes(delay: MeasuredDelay, frame_count: float) -> Iterator[str]:
    """Yield what a treatment of `frame_count` frames leaves out of the table of `delay`."""
    delays_ms, row_count = delay.table.delays_ms, len(delay.table.delays_ms)
    if skipped_count := delay.table.skipped_row_count:
        yield f"{skipped_count} row(s) have no delay, and were left out."
    if delay.order == "resample" and np.ptp(delays_ms):
        deviations_ms = delays_ms - delays_ms.mean()
        correlation = deviations_ms[1:] @ deviations_ms[:-1] / (deviations_ms @ deviations_ms)
        if correlation > max(MIN_BURST_CORRELATION, STANDARD_ERROR_COUNT / np.sqrt(row_count)):
            yield (
                f"successive delays in the table have a correlation of {correlation:.2f}, which "
                "resampling removes. Set order: replay to keep its bursts."
            )
    if delay.order == "replay" and 0 < frame_count < row_count:
        yield (
            f"the treatment replays at most {frame_count:.0f} of {row_count} rows. The maximum is "
            f"{delays_ms[: int(frame_count)].max():g} ms in those, and {delays_ms.max():g} ms in "
            "the table. Raise duration_s to cover every row."
        )


def _iter_overload_notes(scenario: Scenario, period_ns: int) -> Iterator[str]:
    probabilities = (np.arange(10_000) + 0.5) / 10_000
    for stage in scenario.transport.stages or ():
        mean_ms = stage.delay.compute_quantiles_ms(probabilities).mean()
        if stage.serial and mean_ms * MS > period_ns:
            yield (
                f"The serial stage {stage.name} takes {mean_ms:.1f} ms on average, and a frame "
                f"comes every {period_ns / MS:.1f} ms. Its queue grows for as long as the run "
                "lasts, and so does the latency."
            )
