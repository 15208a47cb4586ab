"""The animation of `hil track`: each plane of a cine with its tracked points and contour."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from hil_drivers.core.arrays import AnyArray, BoolArray, FloatArray, IntArray
from hil_drivers.io.cine.reader import Cine

MAX_FRAME_COUNT = 1000
LONG_SIDE_PX = 384
GREY_LEVEL_COUNT = 64
GREEN_INDEX, RED_INDEX = GREY_LEVEL_COUNT, GREY_LEVEL_COUNT + 1  # palette entries after the greys
GREY_LEVELS = [round(255 * (i / (GREY_LEVEL_COUNT - 1)) ** 0.75) for i in range(GREY_LEVEL_COUNT)]
PALETTE = [*(level for level in GREY_LEVELS for _ in "rgb"), 60, 230, 110, 255, 60, 60]
OFF_CANVAS_PX = -9  # where a position that is NaN is drawn


class OverlayMarks(NamedTuple):
    """What is drawn on each frame: in green where it is confident, and otherwise in red."""

    points_px: FloatArray  # (frame, point, 2)
    is_point_confident: BoolArray  # (frame, point)
    contours_px: FloatArray | None  # (frame, vertex, 2)
    is_target_confident: BoolArray  # (frame,)


class _Panel:
    """Draws the frames of `cine` at `scale` canvas pixels per mm, as bright as `typical_frame`."""

    def __init__(self, cine: Cine, scale: float, typical_frame: AnyArray) -> None:
        size = np.maximum(np.rint(np.multiply(typical_frame.shape, cine.pixel_mm) * scale), 1)
        self.height, self.width = size.astype(int).tolist()
        self._frames, self._zoom = iter(cine.frames), size / typical_frame.shape
        self._white_level = np.percentile(np.abs(typical_frame), 99.5) or 1

    def draw_next_frame(self, marks: OverlayMarks, index: int) -> Image.Image:
        """Return the cine's next frame, with the row `index` of `marks` drawn on it."""
        grey = np.minimum(np.abs(next(self._frames)) / self._white_level, 1)
        image = Image.fromarray((grey * (GREY_LEVEL_COUNT - 1)).astype(np.uint8))
        image = image.resize((self.width, self.height), Image.Resampling.NEAREST)
        canvas = ImageDraw.Draw(image)
        if marks.contours_px is not None:
            colour = GREEN_INDEX if marks.is_target_confident[index] else RED_INDEX
            canvas.polygon(self._convert_to_canvas(marks.contours_px[index]), outline=colour)
        centres = self._convert_to_canvas(marks.points_px[index])
        for (x, y), is_confident in zip(centres, marks.is_point_confident[index], strict=True):
            colour = GREEN_INDEX if is_confident else RED_INDEX
            canvas.ellipse((x - 4, y - 4, x + 4, y + 4), outline=colour)
        return image

    def _convert_to_canvas(self, positions_px: FloatArray) -> list[tuple[float, float]]:
        zoomed_px = np.nan_to_num((positions_px + 0.5) * self._zoom - 0.5, nan=OFF_CANVAS_PX)
        return [(x, y) for y, x in zoomed_px.tolist()]


def write_overlay(path: Path, cines: Sequence[Cine], slices: IntArray, marks: OverlayMarks) -> None:
    """Write `cines` side by side to the GIF `path`, with `marks` drawn on them.

    `slices` holds the index in `cines` of each frame, in time order.
    """
    scale = LONG_SIDE_PX / max(np.multiply(c.frames.shape[1:], c.pixel_mm).max() for c in cines)
    panels = [
        _Panel(cine, scale, cine.frames[int(marks.is_target_confident[slices == index].argmax())])
        for index, cine in enumerate(cines)
    ]
    lefts = np.cumsum([0, *(panel.width for panel in panels)]).tolist()
    canvas = Image.new("L", (lefts[-1], max(panel.height for panel in panels)))

    def iter_images() -> Iterator[Image.Image]:
        for index, plane in enumerate(slices[:MAX_FRAME_COUNT].tolist()):
            canvas.paste(panels[plane].draw_next_frame(marks, index), (lefts[plane], 0))
            image = canvas.copy()
            image.putpalette(PALETTE)
            yield image

    period_ms = max(1000 * float(np.median(np.diff(cines[0].times_s))) / len(cines), 20)
    images = iter_images()
    next(images).save(
        path, save_all=True, append_images=images, duration=period_ms, loop=0, optimize=False
    )
