"""The live view's panels for HIFU heating: the temperature and the power."""

from typing import cast

import numpy as np

from hil.recording.record import DeviceTrace
from hil.reports.live_view.panels import (
    ALARM_COLOUR,
    BEAM_COLOUR,
    ESTIMATE_COLOUR,
    MAX_WINDOW_S,
    SLOW_REDRAW_MS,
    TARGET_COLOUR,
    Glyph,
    ModalityView,
    PageUpdate,
    Readout,
    TimePlot,
    register_view,
)
from hil_drivers.core.arrays import FloatArray, IntArray
from hil_drivers.core.clock import SECOND
from hil_scenarios.builder import LoopComponents
from hil_scenarios.config.schema import Scenario
from hil_scenarios.modalities.hifu import HifuModality

TEMPERATURE_PLOT = TimePlot(
    "Temperature rise",
    "°C",
    [
        Glyph("setpoint", "setpoint", "line", "#e6e9ef", {"line_dash": "dashed"}),
        Glyph("measured_rise", "measured", "scatter", ESTIMATE_COLOUR, {"size": 3}),
        Glyph("invalid_rise", "invalid", "scatter", ALARM_COLOUR, {"marker": "x", "size": 6}),
        Glyph("true_rise", "true", "line", TARGET_COLOUR, {"line_width": 2}),
    ],
    [
        Readout("measured", "last", ["measured_rise"]),
        Readout("measured dose", "last", ["dose"], unit="CEM43"),
    ],
    min_range=(0, 2),
    note="In the control voxel, which moves with the target.",
    window_s=MAX_WINDOW_S,
    redraw_ms=SLOW_REDRAW_MS,
)
POWER_PLOT = TimePlot(
    "Emitted power",
    "W",
    [Glyph("power", "", "line", BEAM_COLOUR)],
    [Readout("now", "last", ["power"])],
    min_range=(0, 10),
    window_s=MAX_WINDOW_S,
    redraw_ms=SLOW_REDRAW_MS,
)


@register_view("hifu")
class HifuView(ModalityView):
    """Shows the temperature and the power, if the HIFU in `components` heats."""

    def __init__(self, scenario: Scenario, components: LoopComponents) -> None:
        self._start_ns = scenario.treatment_start_ns
        self._heating = cast(HifuModality, components.modality).heating
        self._heat = components.source.patient.heat if components.source.patient else None
        self.panels = [TEMPERATURE_PLOT, POWER_PLOT] if self._heating else []
        self._reading_count = self._sample_count = 0  # of those that have been sent

    def update_panels(
        self, update: PageUpdate, trace: DeviceTrace, time_ns: IntArray, target_mm: FloatArray
    ) -> None:
        if not (self._heating and self._heat):
            return
        power_w = trace.values["power_w"][trace.find_readback_indices(time_ns)]
        update.add_samples("power", time_ns, power_w * trace.is_beam_on(time_ns))
        update.add_samples("dose", time_ns[-1:], np.array([self._heating.dose_cem43]))

        readings = self._heating.readings[self._reading_count :]
        samples = self._heat.samples[self._sample_count :]
        self._reading_count += len(readings)
        self._sample_count += len(samples)
        measured_ns, measured_c, is_valid = np.reshape(readings, (-1, 3)).T
        for source, selected in (("measured_rise", is_valid > 0), ("invalid_rise", is_valid == 0)):
            update.add_samples(source, measured_ns[selected], measured_c[selected])
        true_ns, voxel_c, _ = np.reshape(samples, (-1, 3)).T
        update.add_samples("true_rise", true_ns, voxel_c)
        treated_ns = true_ns[true_ns >= self._start_ns]
        times_s = ((treated_ns - self._start_ns) / SECOND).tolist()
        setpoints_c = np.array(list(map(self._heating.strategy.wanted_c, times_s)), float)
        update.add_samples("setpoint", treated_ns, setpoints_c)
