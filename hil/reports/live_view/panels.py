"""The declarations of the page's panels, and the seam through which a modality adds its own."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from hil_drivers.core.arrays import AnyArray, BoolArray, FloatArray, IntArray
from hil_drivers.core.clock import SECOND

if TYPE_CHECKING:  # the server imports this module, and does not need numba
    from hil.recording.record import DeviceTrace
    from hil_scenarios.builder import LoopComponents
    from hil_scenarios.config.schema import Scenario

TARGET_COLOUR, BEAM_COLOUR, ESTIMATE_COLOUR = "#35b5ff", "#ff9d1c", "#5fe08d"
MUTED_COLOUR, ALARM_COLOUR, HOLD_COLOUR = "#8791a3", "#ff5d5d", "#8b7bf0"
WINDOW_S, MAX_WINDOW_S, SLOW_REDRAW_MS = 20, 60, 280

type Columns = Mapping[str, Any]  # the data of one glyph: arrays of equal length, by Bokeh property


class Glyph(NamedTuple):
    """A layer of a panel, which draws the columns that updates supply under the name `source`."""

    source: str
    label: str  # in the legend; empty for no entry
    method: str  # of a Bokeh figure, such as line, scatter or quad
    colour: str
    properties: Mapping[str, object] = {}  # further Bokeh properties


class Readout(NamedTuple):
    """A number beside a time plot's title: `statistic` of the visible samples of `sources`."""

    label: str
    statistic: Literal["last", "mean", "rms", "max"]
    sources: Sequence[str]
    digits: int = 1
    unit: str | None = None  # None for the plot's


@dataclass(frozen=True)
class TimePlot:
    """A panel that shows the last `window_s` of the time series that `glyphs` name."""

    title: str
    unit: str
    glyphs: Sequence[Glyph]
    readouts: Sequence[Readout] = ()
    min_range: tuple[float, float] = (0, 1)  # of the vertical axis, which grows to fit the data
    limit: tuple[str, float, str] | None = None  # its label and value, and the statistic it limits
    note: str = ""
    window_s: float = WINDOW_S  # at most MAX_WINDOW_S
    redraw_ms: float = 0  # the minimum interval, for a slow signal: each redraw loads the browser
    kind: str = "time"


@dataclass(frozen=True)
class ShapePlot:
    """A square panel in mm. Updates supply a `Drawing` for `glyphs` under the key `name`."""

    name: str
    title: str
    glyphs: Sequence[Glyph]
    axis_labels: tuple[str, str]
    kind: str = "shape"


type Drawing = dict[str, Any]  # `columns` by glyph source, `caption`, `centre_mm` and `width_mm`


@dataclass
class PageUpdate:
    """What has changed since the previous update. It is pickled to the server."""

    state: dict[str, Any] = field(default_factory=dict)  # each value replaces the previous one
    series: dict[str, tuple[AnyArray, AnyArray]] = field(default_factory=dict)  # are appended

    def add_samples(self, source: str, time_ns: AnyArray, values: AnyArray) -> None:
        """Append `values` at `time_ns` to the time series `source`. NaN interrupts a line."""
        if len(time_ns):
            self.series[source] = time_ns / SECOND, values


class ModalityView:
    """What the page shows of the modality of `scenario`, which is built as one of `components`.

    This base class has no panels, and takes the beam from the readback field `focus_mm`.
    The constructor runs before the clock starts, and should compile any kernel that is needed.
    The methods that take a `trace` run on the view's thread, so they must not change the loop.
    """

    def __init__(self, scenario: Scenario, components: LoopComponents) -> None:
        self.panels: list[TimePlot | ShapePlot] = []

    def start_treatment(self, home_mm: FloatArray) -> None:
        """Store what is needed of the treatment's start, with `home_mm`. It runs in the loop."""

    def locate_beam(
        self, trace: DeviceTrace, time_ns: IntArray, target_mm: FloatArray
    ) -> FloatArray:
        """Return the beam's (n, 3) position in `trace` at `time_ns`, or NaN if it has none.

        `target_mm` is the target's position at those times, and NaN where that is unknown.
        """
        return trace.values["focus_mm"][trace.find_readback_indices(time_ns)]

    def find_undefined_axes(self, trace: DeviceTrace, time_ns: IntArray) -> BoolArray:
        """Return for `time_ns` in `trace` the (n, 3) LPS axes on which no beam is to be plotted."""
        return np.zeros((len(time_ns), 3), bool)

    def update_panels(
        self, update: PageUpdate, trace: DeviceTrace, time_ns: IntArray, target_mm: FloatArray
    ) -> None:
        """Add the data of `panels` to `update`. The other parameters are as for `locate_beam`."""


MODALITY_VIEWS: dict[str, type[ModalityView]] = {}  # by name, where the base class does not serve


def register_view[View: type[ModalityView]](modality: str) -> Callable[[View], View]:
    """Return a decorator that makes a subclass of `ModalityView` the view of `modality`."""

    def register_class(view_class: View) -> View:
        MODALITY_VIEWS[modality] = view_class
        return view_class

    return register_class
