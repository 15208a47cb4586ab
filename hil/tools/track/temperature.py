"""Measure the temperature of the points that `hil.track` follows."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from hil.recording.redaction import strip_directories
from hil.recording.tables import write_csv
from hil_controllers.estimation.interface import Estimate, Prescription
from hil_controllers.thermometry.readings import Thermometer
from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.errors import InputError
from hil_drivers.core.options import validate_options
from hil_drivers.devices.scanner import Frame
from hil_drivers.io.cine.reader import Cine
from hil_scenarios.config.components import THERMOMETERS


class TemperatureLog:
    """Accumulates each point's temperature rise, and each pixel's mean and SD after learning.

    The `thermometer` is first trained on `learning_frames` and their `estimates`.
    """

    def __init__(
        self,
        thermometer: Thermometer,
        learning_frames: Sequence[Frame],
        estimates: Sequence[Estimate],
        prescription: Prescription,
    ) -> None:
        thermometer.learn(learning_frames, estimates, prescription)
        self._thermometer, self._learning_end_ns = thermometer, learning_frames[-1].acquired_ns
        self.rises_c: list[FloatArray] = []
        self.rejection_reasons: list[str] = []  # per frame; empty for a valid measurement
        self._frame_count, self._sums = 0, np.zeros((2, *learning_frames[0].image.shape))

    def add_frame(self, frame: Frame, estimate: Estimate) -> FloatArray:
        """Measure `frame` with the motion in `estimate`, and return its temperature map in °C.

        Rejected frames enter the statistics too, since omitting them would understate the SD.
        """
        measurement = self._thermometer.update(frame, estimate)
        self.rises_c.append(measurement.points_c)
        self.rejection_reasons.append(measurement.invalid_reason or "")
        map_c = measurement.build_map_c()
        if frame.acquired_ns > self._learning_end_ns:
            self._frame_count += 1
            self._sums += map_c, map_c**2
        return map_c

    def write_files(self, directory: Path, times_s: FloatArray, rises_c: FloatArray) -> None:
        """Write temperature.npz and temperature.csv to `directory`.

        `rises_c` is (frame, point), with the points in the order in which they are numbered.
        """
        mean_c, mean_square_c2 = self._sums / self._frame_count
        sd_c = np.sqrt(np.maximum(mean_square_c2 - mean_c**2, 0))
        np.savez(directory / "temperature.npz", mean_c=mean_c, sd_c=sd_c)
        columns = "frame", "time_s", "point", "rise_c", "doubt"
        rows = (
            (frame, f"{times_s[frame]:.4f}", point, f"{rise_c:.2f}", self.rejection_reasons[frame])
            for (frame, point), rise_c in np.ndenumerate(rises_c)
        )
        write_csv(
            directory / "temperature.csv",
            columns,
            (dict(zip(columns, row, strict=True)) for row in rows),
        )


def build_thermometer(
    cine: Cine, learning_frame_count: int, options: Mapping[str, object] | None
) -> tuple[Thermometer, dict[str, object]]:
    """Return the thermometer that `options` selects for `cine`, and its entry in summary.json.

    The cine must be longer than its `learning_frame_count`.
    """
    if learning_frame_count == len(cine.frames):
        raise InputError(
            f"All {learning_frame_count} frames are learning frames, so no temperature rise can be "
            "measured. Decrease `learning_s`."
        )
    spec = validate_options(THERMOMETERS.resolve_section, dict(options or {}))
    settings = {
        "kind": strip_directories(spec.kind),
        "field_t": cine.field_t,
        "echo_time_ms": cine.echo_time_ms,
    }
    return spec.build_component(*cine.get_prf_constants()), {
        "thermometry": settings | spec.options.model_dump()
    }
