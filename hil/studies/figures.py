"""The figures of a study's report. Users' text is never parsed as mathtext."""

import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D
from scipy.special import stdtrit

from hil.metrics.registry import Metric, get_metrics
from hil.recording.tables import NUMBER_PATTERN
from hil.reports.html import BLUE, GREY, RED, create_figure
from hil_drivers.core.arrays import AnyArray, BoolArray, FloatArray

MAX_TICKS, MAX_LABEL_LENGTH, AXIS_LABEL_WIDTH = 25, 32, 36
LEGEND_WIDTH = 130  # in characters
MAX_NAMED_CASES = 200
MAX_ANNOTATED_CELLS = 16  # along either axis of a map
UNCLIPPED: dict[str, Any] = {"clip_on": False, "in_layout": False}
MARKERS = "osD^vP<>Xh"
UNIT_BY_SUFFIX = {
    **{unit: unit for unit in ("ms", "s", "mm", "cm", "px")},
    **{"hz": "Hz", "deg": "°", "c": "°C", "w": "W", "t": "T", "mu": "MU", "cem43": "CEM43"},
    **{"mm2": "mm²", "cm2": "cm²", "per_s": "1/s", "mm_per_s": "mm/s", "mm_per_s2": "mm/s²"},
    **{"mm_per_min": "mm/min", "mu_per_min": "MU/min", "ppm_per_min": "ppm/min"},
}
KEY_WITH_UNIT = re.compile(rf"(.+?)_({'|'.join(UNIT_BY_SUFFIX)})")
MetricSamples = Mapping[str, FloatArray]  # an array of shape (variants, samples) for each metric


def get_metric(name: str) -> Metric:
    """Return the declaration of the metric `name`, or one with no unit if it is unknown."""
    return get_metrics().get(name) or Metric(name, "", name)


def format_metric_label(name: str) -> str:
    """Return the label and unit of the metric `name`, wrapped for an axis."""
    metric = get_metric(name)
    label = ", ".join(filter(None, [metric.label, metric.unit]))
    return textwrap.fill(label, AXIS_LABEL_WIDTH).replace("$", r"\$")


def format_key_label(key: str) -> str:
    """Return the dotted `key` as words and a unit: "Transport delay, ms" for transport.delay_ms."""
    match = KEY_WITH_UNIT.fullmatch(key)
    if match and match[1].endswith("_per"):  # a compound unit that the table lacks
        match = None
    words = re.sub(r"[._]", " ", match[1] if match else key.removesuffix(".kind"))
    return words[:1].upper() + words[1:] + (f", {UNIT_BY_SUFFIX[match[2]]}" if match else "")


def compute_ci95(samples: FloatArray) -> FloatArray:
    """Return the half-width of Student's 95 % interval of each row's mean in `samples`.

    It is NaN for a single sample.
    """
    if (count := samples.shape[-1]) == 1:
        return np.full(samples.shape[:-1], np.nan)
    return stdtrit(count - 1, 0.975) * samples.std(axis=-1, ddof=1) / np.sqrt(count)


def plot_metric_curves(
    key: str, labels: Sequence[str], samples: MetricSamples, passed: BoolArray
) -> Figure:
    """Plot `samples` against the `labels` of `key`, and each complete mean with its interval.

    `passed` has the shape (variants, samples), and selects the markers.
    """
    is_numeric = all(NUMBER_PATTERN.fullmatch(label) for label in labels)
    x = np.array(labels, float) if is_numeric else np.arange(len(labels))
    order, run_x = np.argsort(x), np.broadcast_to(x[:, None], passed.shape)
    figure = _create_panels(samples)
    for axes, values in zip(figure.axes, samples.values(), strict=True):
        _draw_means(axes, x[order], values[order], fmt="-" if is_numeric else "_", c=GREY, ms=24)
        axes.plot(run_x[passed], values[passed], "o", c=BLUE, ms=4, label="passed")
        axes.plot(run_x[~passed], values[~passed], "x", c=RED, ms=6, label="failed")
        axes.set_xlabel(format_key_label(key), parse_math=False)
        if not is_numeric:
            set_tick_labels(axes, "x", labels)
    figure.axes[0].legend(frameon=False)
    return figure


def plot_paired_samples(labels: Sequence[str], samples: MetricSamples) -> Figure:
    """Plot a line for each seed or case in `samples`, across the strategies in `labels`."""
    figure = _create_panels(samples)
    for axes, values in zip(figure.axes, samples.values(), strict=True):
        axes.plot(values, ".-", c=GREY, lw=0.7)
        _draw_means(axes, np.arange(len(values)), values, fmt="o", c=BLUE, ms=7, zorder=3)
        set_tick_labels(axes, "x", labels)
    return figure


def plot_cases(
    labels: Sequence[str], case_names: Sequence[str], samples: MetricSamples, passed: BoolArray
) -> Figure:
    """Plot a row for each of `case_names`, with a mark for each strategy in `labels`.

    `samples` have the shape (strategies, cases, seeds), and `passed` (strategies, cases).
    """
    row_count, column_count = compute_panel_shape(len(samples))
    case_height_in = min(0.16 + 0.07 * len(labels), 0.5)
    figure = create_figure(
        0.4 + row_count * (1 + case_height_in * min(len(case_names), MAX_NAMED_CASES))
    )
    styles: list[dict[str, Any]] = [
        {"color": f"C{index % 10}", "marker": MARKERS[index % 9], "ls": "", "ms": 6}
        for index in range(len(labels))
    ]
    rows, offsets = np.arange(len(case_names)), np.linspace(-0.4, 0.4, len(labels) + 2)[1:-1]
    for index, (metric, values) in enumerate(samples.items()):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        for style, offset, runs, is_filled in zip(styles, offsets, values, passed, strict=True):
            y, means = rows + offset, runs.mean(axis=1)
            axes.hlines(y, runs.min(axis=1), runs.max(axis=1), style["color"], lw=1)
            axes.plot(means[is_filled], y[is_filled], **UNCLIPPED, **style)
            axes.plot(means[~is_filled], y[~is_filled], mfc="white", **UNCLIPPED, **style)
        for row in rows[::2]:
            axes.axhspan(row - 0.5, row + 0.5, color="#f1f3f6", lw=0, zorder=0)
        set_tick_labels(axes, "y", case_names, MAX_NAMED_CASES)
        axes.invert_yaxis()
        axes.tick_params(left=False, labelleft=index % column_count == 0)
        axes.set(xlabel=format_metric_label(metric), xlim=_compute_limits(values))
        axes.spines[["top", "right"]].set_visible(False)
    if any(labels):
        handles = [Line2D([], [], **style) for style in styles]
        texts = [
            _shorten_label(label, 2 * MAX_LABEL_LENGTH).replace("$", r"\$") for label in labels
        ]
        legend_columns = LEGEND_WIDTH // (max(map(len, texts)) + 8) or 1
        figure.legend(handles, texts, loc="outside upper left", ncols=legend_columns, frameon=False)
    return figure


class GridLabels(NamedTuple):
    """The axes of a map: the `columns` of `x_key`, and the `rows` of the combined `y_keys`."""

    x_key: str
    columns: Sequence[str]
    y_keys: Sequence[str]
    rows: Sequence[str]

    @property
    def height_in(self) -> float:
        """The height of a figure that holds the map."""
        return min(max(1.6 + 0.45 * len(self.rows), 3.2), 10)

    def draw_map(
        self, axes: Axes, values: Sequence[float | None], texts: Sequence[str], **style: Any
    ) -> AxesImage:
        """Draw `values` and their `texts`, column by column, on `axes` with imshow's `style`."""
        cells = np.array(values, float).reshape(len(self.columns), -1).T
        image = axes.imshow(cells, aspect="auto", origin="lower", **style)
        if max(cells.shape) <= MAX_ANNOTATED_CELLS:
            for index, text in enumerate(texts):
                axes.text(*divmod(index, len(self.rows)), text, ha="center", va="center")
        set_tick_labels(axes, "x", self.columns)
        set_tick_labels(axes, "y", self.rows)
        axes.set_xlabel(format_key_label(self.x_key), parse_math=False)
        axes.set_ylabel("\n".join(map(format_key_label, self.y_keys)), parse_math=False)
        return image


def compute_panel_shape(panel_count: int) -> tuple[int, int]:
    """Return the number of rows and of columns in which to lay out `panel_count` panels."""
    column_count = 2 if panel_count == 4 else min(panel_count, 3)
    return math.ceil(panel_count / column_count), column_count


def _create_panels(samples: MetricSamples) -> Figure:
    row_count, column_count = compute_panel_shape(len(samples))
    figure = create_figure(3.6 * row_count)
    for index, (metric, values) in enumerate(samples.items(), 1):
        axes = figure.add_subplot(row_count, column_count, index)
        interval_ends = values.mean(axis=1) + compute_ci95(values)
        limits = _compute_limits(np.append(values, interval_ends))
        axes.set(ylabel=format_metric_label(metric), ylim=limits)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _compute_limits(values: FloatArray) -> tuple[float, float]:
    """Return axis limits that hold zero and `values`."""
    low, high = (1.08 * float(extreme(values, initial=0)) for extreme in (np.nanmin, np.nanmax))
    return (low, high) if low < high else (0, 1)


def _draw_means(axes: Axes, x: AnyArray, values: FloatArray, **style: Any) -> None:
    axes.errorbar(x, values.mean(axis=1), compute_ci95(values), capsize=4, **style)


def _shorten_label(label: str, max_length: int = MAX_LABEL_LENGTH) -> str:
    return label if len(label) <= max_length else f"…{label[-max_length:]}"


def set_tick_labels(
    axes: Axes, axis_name: str, labels: Sequence[str], max_count: int = MAX_TICKS
) -> None:
    """Put `labels`, shortened and thinned to `max_count`, on the axis `axis_name` of `axes`."""
    step = math.ceil(len(labels) / max_count)
    shortened = list(map(_shorten_label, labels[::step]))
    is_rotated = axis_name == "x" and sum(map(len, shortened)) > 30
    style = {"rotation": 30, "ha": "right"} if is_rotated else {}
    axis = axes.xaxis if axis_name == "x" else axes.yaxis
    axis.set_ticks(range(0, len(labels), step), shortened, minor=False, parse_math=False, **style)
    axes.set(**{f"{axis_name}lim": (-0.5, len(labels) - 0.5)})
