"""Describe a table of measured delays."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from hil.tools.inspect.result import Inspection
from hil_drivers.io.tables.delays import read_delays

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def inspect_delays(path: Path) -> Inspection:
    """Describe the column `delay_ms` of the table at `path`."""
    table = read_delays(path)
    delays_ms, labels = table.delays_ms, ("Minimum", "Median", "99th percentile", "Maximum")
    percentiles_ms = zip(labels, np.percentile(delays_ms, (0, 50, 99, 100)), strict=True)
    facts = {
        "Delays": f"{len(delays_ms)}, and {table.skipped_row_count} row(s) with none",
        **{label: f"{delay_ms:.6g} ms" for label, delay_ms in percentiles_ms},
    }

    def draw_preview(figure: Figure) -> None:
        series_axes, histogram_axes = figure.subplots(1, 2, width_ratios=(3, 1), sharey=True)
        series_axes.plot(delays_ms, ".", markersize=3)
        series_axes.set(xlabel="Row", ylabel="Delay, ms")
        histogram_axes.hist(delays_ms, 50, orientation="horizontal", log=True)
        histogram_axes.set_xlabel("Rows")

    return Inspection("delays", facts, draw_preview=draw_preview)
