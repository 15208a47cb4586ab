"""HTML report rendering from Jinja templates, with escaped text and embedded figures."""

import base64
from io import BytesIO
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from hil.recording.output_directory import write_atomically

BLUE, ORANGE, GREEN, RED, GREY = "#1769aa", "#e07b00", "#2e8b57", "#c62828", "#8a8f98"


def create_figure(height_in: float) -> Figure:
    """Return an empty figure of the report's width and `height_in` inches."""
    return Figure(figsize=(11, height_in), dpi=100, layout="constrained")


def create_subplots(height_in: float, *shape: int, **options: Any) -> tuple[Figure, Any]:
    """Return a figure of `height_in` inches, and its `subplots` of `shape` with `options`."""
    figure = create_figure(height_in)
    return figure, figure.subplots(*shape, **options)


def add_legend(figure: Figure, column_count: int, panel: Axes | None = None) -> None:
    """Add a legend of `column_count` columns above `figure`, for `panel` or else all its axes."""
    entries = panel.get_legend_handles_labels() if panel else ()
    figure.legend(*entries, loc="outside upper left", ncols=column_count, frameon=False)


def write_page(path: Path, template: str, **content: object) -> None:
    """Render `template` with the variables in `content`, and write it atomically to `path`."""
    write_atomically(path, render_page(template, **content).encode())


def render_page(template: str, **content: object) -> str:
    """Return the HTML of `template` with the variables in `content`."""
    environment = Environment(
        loader=PackageLoader("hil.reports"), autoescape=True, undefined=StrictUndefined
    )
    environment.filters["png"] = _encode_data_url
    return environment.get_template(template).render(content)


def _encode_data_url(figure: Figure) -> str:
    """Return `figure` as a PNG data URL. This avoids `savefig`, which would draw it twice."""
    png, canvas = BytesIO(), FigureCanvasAgg(figure)
    pixels, size = canvas.print_to_buffer()  # type: ignore[no-untyped-call]
    Image.frombytes("RGB", size, pixels, "raw", "RGBX").save(png, "png", compress_level=3)
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
