"""Inspect cines and masks."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hil.tools.inspect.result import Inspection, describe_timing, format_values, read_with_fallbacks
from hil_drivers.core.arrays import BoolArray, FloatArray
from hil_drivers.core.errors import InputError
from hil_drivers.core.options import validate_options
from hil_drivers.geometry.slices import DIRECTION_VECTORS
from hil_drivers.io.cine.reader import PRF_RANGES, Cine, CineOptions, read_slices
from hil_drivers.io.cine.stack import are_crossing_planes
from hil_drivers.io.frames import MAX_SLICES

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

DIRECTION_NAMES = {"L": "left", "R": "right", "P": "back", "A": "front", "S": "head", "I": "feet"}
MAX_PREVIEW_FRAMES, MAX_PREVIEW_PLANES = 600, 3
SIMULTANEOUS = "the same for all slices, which are interleaved in a run"


def inspect_cine(path: Path, **reader_options: Any) -> Inspection:
    """Describe the cine at `path`, read with `reader_options` (fields of `CineOptions`)."""
    cines, fallbacks, needs = read_with_fallbacks(
        lambda options: read_slices(path, validate_options(CineOptions.model_validate, options)),
        reader_options,
    )
    assert cines
    cine, is_timed = cines[0], "frame_rate_hz" not in needs
    if is_crossing := are_crossing_planes(cines):
        facts = cine.format_details | _describe_planes(cines, is_timed)
    else:
        facts = cine.format_details | {"Frames": _describe_frames(cine)}
        facts |= describe_timing(cine.times_s) if is_timed else {}
        if "pixel_mm" not in needs:
            facts["Pixel"] = format_values(cine.pixel_mm, "mm (row, col)")
        facts |= _describe_geometry(cine) | _describe_slices(cines, is_timed)
    facts |= _describe_sequence(cine)
    if assumed := [
        f"{k} {v}" for k, v in fallbacks.items() if k not in ("frame_rate_hz", "pixel_mm")
    ]:
        facts["Shown for"] = ", ".join(assumed)
    if cine.axes is None:
        needs["orientation"] = (
            "the file has no patient orientation; set sagittal, coronal or axial, if the preview "
            "is in that standard view, or else the directions in which the row and the column "
            "index increase, such as SP (`hil track` needs none)"
        )
    needs = {f"scanner.{option}": reason for option, reason in needs.items()}
    if is_crossing:
        needs["target.slice"] = "the plane on which the target's point or mask is given"
    drawn_cines = cines[:MAX_PREVIEW_PLANES] if is_crossing else [cine]
    return Inspection("cine", facts, needs, partial(_draw_cines, drawn_cines))


def _describe_frames(cine: Cine) -> str:
    return "{} of {} rows × {} columns, {}".format(*cine.frames.shape, cine.frames.dtype)


def _describe_planes(cines: Sequence[Cine], is_timed: bool) -> dict[str, str]:
    """Return the facts of each of the crossing planes `cines`; its times only if `is_timed`."""
    facts = {"Planes": f"{len(cines)} that cross, and are fused into a 3D position"}
    for index, cine in enumerate(cines):
        plane = cine.geometry
        assert plane
        facts[f"Slice {index}"] = f"{plane.nearest_view}, tilted by {plane.obliquity_deg:.1f}°"
        plane_facts = {"Frames": _describe_frames(cine)}
        if is_timed:
            plane_facts |= describe_timing(cine.times_s) | {"Start": f"{cine.times_s[0]:.4g} s"}
        plane_facts["Pixel"] = format_values(cine.pixel_mm, "mm (row, col)")
        plane_facts |= _describe_geometry(cine)
        facts |= {f"Slice {index} {name.lower()}": text for name, text in plane_facts.items()}
    return facts


def _get_direction_name(axis: FloatArray) -> str:
    return DIRECTION_NAMES[
        max(DIRECTION_VECTORS, key=lambda letter: axis @ DIRECTION_VECTORS[letter])
    ]


def _describe_geometry(cine: Cine) -> dict[str, str]:
    facts = {}
    for name, axis in zip(("Row", "Column"), () if cine.axes is None else cine.axes, strict=False):
        facts[f"{name} index"] = (
            f"grows to the {_get_direction_name(axis)}: LPS {format_values(axis.round(3))}"
        )
    if cine.origin_mm is not None:
        facts["First pixel"] = f"LPS {format_values(cine.origin_mm, 'mm')}"
    return facts


def _describe_slices(cines: Sequence[Cine], is_timed: bool) -> dict[str, str]:
    if len(cines) == 1:
        return {}
    starts_s = [cine.times_s[0] for cine in cines]
    return {
        "Slices": f"{len(cines)}, at {format_values((c.slice_mm for c in cines), 'mm')} along the "
        "normal",
        "Frames a slice": format_values(len(cine.frames) for cine in cines),
        "Slice starts": format_values(starts_s, "s")
        if is_timed and any(starts_s)
        else SIMULTANEOUS,
    }


def _describe_sequence(cine: Cine) -> dict[str, str]:
    values = {name: getattr(cine, name) for name in ("acquisition_ms", "thickness_mm", *PRF_RANGES)}
    known = ", ".join(f"{name} {value:g}" for name, value in values.items() if value)
    unknown = ", ".join(name for name, value in values.items() if not value)
    return {name: text for name, text in (("Sequence", known), ("Not given", unknown)) if text}


def _draw_cines(cines: Sequence[Cine], figure: Figure) -> None:
    figure.set_figheight(max(figure.get_figheight(), 4 * len(cines)))
    for index, panels in enumerate(figure.subplots(len(cines), 2, squeeze=False)):
        _draw_cine(cines[index], f" of slice {index}" if cines[1:] else "", *panels)


def _draw_cine(cine: Cine, title_suffix: str, frame_axes: Axes, time_axes: Axes) -> None:
    """Draw the first frame of `cine`, and its most variable column over time."""
    frames = cine.frames
    frame_count, first_frame = min(len(frames), MAX_PREVIEW_FRAMES), abs(frames[0].astype(complex))
    change = sum(
        abs(abs(frames[i]) - first_frame) for i in range(0, frame_count, frame_count // 30 + 1)
    )
    col = int(np.sum(change, axis=0).argmax())
    grey_style: dict[str, Any] = {
        "cmap": "gray",
        "vmin": 0,
        "vmax": np.percentile(first_frame, 99.5) or 1,
    }
    frame_axes.imshow(first_frame, aspect=cine.pixel_mm[0] / cine.pixel_mm[1], **grey_style)
    frame_axes.axvline(col, color="orange", linewidth=0.6)
    direction_labels = (
        ["", ""]
        if cine.axes is None
        else [f", to the {_get_direction_name(axis)}" for axis in cine.axes]
    )
    frame_axes.set(
        title=f"First frame{title_suffix}",
        ylabel=f"Row{direction_labels[0]}",
        xlabel=f"Column{direction_labels[1]}",
    )
    columns = np.transpose([abs(frames[i][:, col]) for i in range(frame_count)])
    time_axes.imshow(columns, aspect="auto", **grey_style)
    time_axes.set(title=f"Column {col} over time", xlabel="Frame")


def inspect_mask(path: Path) -> Inspection:
    """Describe the size of the mask at `path`, and its region on each slice."""
    from hil_drivers.io.cine.mask import read_mask_stack  # slow to import
    from hil_drivers.io.cine.mask_files import get_stored_array, open_mask
    from hil_drivers.io.cine.pixel_grid import PixelGrid

    with open_mask(path) as content:
        stored = get_stored_array(content)
        if isinstance(stored, dict):  # a slice with no array is empty
            shapes = [
                stored.get(i, stored[min(stored)]).shape
                for i in range(min(max(stored), MAX_SLICES) + 1)
            ]
        else:
            shapes = [stored.shape[1:]] * len(stored) if stored.ndim == 3 else [stored.shape]
        for shape in (shape for shape in shapes if len(shape) != 2):
            raise InputError(
                f"the mask's shape is {shape}; expected (row, col) or (slice, row, col)"
            )
    stack = read_mask_stack(path, list(map(PixelGrid, shapes)))
    sizes = " or ".join("{} rows × {} columns".format(*shape) for shape in dict.fromkeys(shapes))
    facts = {"Size": f"{len(shapes)} slice(s) of {sizes}; holes are filled"}
    for index, region in enumerate(stack.regions):
        facts[f"Slice {index}"] = (
            f"{region.pixel_count} pixels around {format_values(region.centroid_px)} (row, col)"
            if region
            else "empty"
        )
    needs = {"scanner.file": "a cine of this size"}
    drawn_masks = [mask for mask in stack.masks if mask.shape == shapes[0]]
    return Inspection("mask", facts, needs, partial(_draw_mask, np.array(drawn_masks)))


def _draw_mask(target_mask: BoolArray, figure: Figure) -> None:
    axes = figure.subplots()
    axes.imshow(target_mask.sum(axis=0), cmap="gray")
    axes.set(title="Mask, summed over its slices", ylabel="Row", xlabel="Column")
