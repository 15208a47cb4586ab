"""Grbl's status reports, such as `<Idle|MPos:0.000,0.000,0.000|FS:0,0>`."""

from collections.abc import Iterable, Sequence

from hil_simulators.emulators.grbl.settings import GrblSettings


class GrblStatusReporter:
    """A formatter of status reports.

    The work offset and the overrides are included only periodically, and never in the same report.
    """

    def __init__(self, settings: GrblSettings, is_grblhal: bool) -> None:
        self._settings = settings
        self._offset_countdown, self._overrides_countdown = int(is_grblhal), 0
        self._initial_fields = "|A:|TLR:0" if is_grblhal else ""

    def schedule_offset_report(self) -> None:
        """Include the work offset in the next report."""
        self._offset_countdown = 0

    def format_report(
        self,
        state: str,
        position_mm: Sequence[float],
        offset_mm: Sequence[float],
        free_space: tuple[int, int],
        speed_mm_s: float,
        pins: str,
    ) -> str:
        """Return the status report for `state`, at the machine position `position_mm`.

        `offset_mm` is the work offset, `free_space` the free planner blocks and receive bytes, and
        `pins` the letters of the axes whose limit switch is closed.
        """
        mask = int(self._settings[10])
        if mask & 1:
            position = f"MPos:{self.format_lengths(position_mm)}"
        else:
            work_mm = (a - b for a, b in zip(position_mm, offset_mm, strict=True))
            position = f"WPos:{self.format_lengths(work_mm)}"
        buffers = f"|Bf:{free_space[0]},{free_space[1]}" if mask & 2 else ""
        feed = f"{speed_mm_s * 60 / 25.4:.1f}" if self._settings[13] else f"{speed_mm_s * 60:.0f}"
        extras = self._format_periodic_fields(state not in ("Idle", "Alarm"), offset_mm)
        return f"<{state}|{position}{buffers}|FS:{feed},0{pins and '|Pn:' + pins}{extras}>"

    def format_lengths(self, lengths_mm: Iterable[float]) -> str:
        """Return `lengths_mm` separated by commas, in the unit that $13 selects."""
        inches = self._settings[13]
        return ",".join([f"{mm / 25.4:.4f}" if inches else f"{mm:.3f}" for mm in lengths_mm])

    def _format_periodic_fields(self, is_busy: bool, offset_mm: Sequence[float]) -> str:
        self._offset_countdown -= 1
        self._overrides_countdown -= 1
        if self._offset_countdown < 0:
            self._offset_countdown = 29 if is_busy else 9
            self._overrides_countdown = max(self._overrides_countdown, 0)
            return f"|WCO:{self.format_lengths(offset_mm)}"
        if self._overrides_countdown < 0:
            self._overrides_countdown = 19 if is_busy else 9
            initial_fields, self._initial_fields = self._initial_fields, ""
            return f"|Ov:100,100,100{initial_fields}"
        return ""
