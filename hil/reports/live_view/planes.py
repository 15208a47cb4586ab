"""The live view's image panels: a frame with its contour, its target and the beam."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from contourpy import LineType, contour_generator
from scipy.ndimage import map_coordinates

from hil.reports.live_view.panels import (
    BEAM_COLOUR,
    ESTIMATE_COLOUR,
    HOLD_COLOUR,
    TARGET_COLOUR,
    Drawing,
    Glyph,
)
from hil_controllers.estimation.interface import Estimate, Prescription
from hil_drivers.core.arrays import FloatArray
from hil_drivers.devices.scanner import Frame
from hil_drivers.geometry.slices import SliceGeometry
from hil_drivers.geometry.volume import Volume

FIELD_OF_VIEW_MM = 140  # the page's initial zoom
MIN_OBLIQUE_DEG = 5
DIRECTION_LETTERS = ("RL", "AP", "IS")


def list_plane_glyphs(truth_label: str | None, has_contour: bool) -> list[Glyph]:
    """Return the layers over an image of a target that `has_contour` or not.

    `truth_label` names the ground truth, if there is one.
    """
    ring = {"marker": "circle", "size": 18, "fill_alpha": 0, "line_width": 2.5}
    cross = {"marker": "cross", "size": 13, "line_width": 2}
    return [
        Glyph("contour", "contour" * has_contour, "line", ESTIMATE_COLOUR, {"line_width": 2}),
        Glyph("beam_off", "", "scatter", HOLD_COLOUR, ring),
        Glyph("beam_on", "beam", "scatter", BEAM_COLOUR, ring),
        *([Glyph("target", truth_label, "scatter", TARGET_COLOUR, cross)] if truth_label else []),
        Glyph("estimate", "estimate", "scatter", ESTIMATE_COLOUR, {"size": 5}),
    ]


def create_plane_drawing(
    frame: Frame, status: str, points_mm: Mapping[str, FloatArray], centre_mm: FloatArray
) -> Drawing:
    """Return the drawing of `frame`, centred on `centre_mm`, with `status` in its caption.

    `points_mm` has (n, 3) positions by glyph source, which are projected onto the frame's plane.
    """
    geometry, (row_count, column_count) = frame.geometry, frame.image.shape
    to_page = np.array([geometry.axes[1], -geometry.axes[0]])  # rightwards and upwards
    left_mm, top_mm = to_page @ geometry.to_patient(np.array([-0.5, -0.5]))
    height_mm, width_mm = np.multiply(geometry.pixel_mm, (row_count, column_count))
    view_name = "oblique " * (geometry.obliquity_deg > MIN_OBLIQUE_DEG) + geometry.nearest_view
    return {
        "title": view_name,
        "caption": f"frame {frame.index}, {status}",
        "image": {"pixels": frame.image, "bounds_mm": (left_mm, top_mm, width_mm, height_mm)},
        "directions": [_name_direction(vector) for vector in to_page],
        "columns": {
            source: dict(zip("xy", to_page @ points.T, strict=True))
            for source, points in points_mm.items()
        },
        "centre_mm": to_page @ centre_mm,
        "width_mm": min(FIELD_OF_VIEW_MM, max(width_mm, height_mm)),
    }


def compute_contour_mm(frame: Frame, estimate: Estimate, prescription: Prescription) -> FloatArray:
    """Return the (n, 3) line around the target in `frame`, with rows of NaN between its parts.

    It is the section of the volume of `estimate`, if that has one. Otherwise it is the contour that
    `prescription` has on this slice: deformed on the reference slice, and translated on the others.
    """
    if estimate.volume:
        return compute_section_mm(estimate.volume(), frame.geometry)
    contour_mm: FloatArray = np.empty((0, 3))
    for reference, contour_px in prescription.outlines:
        if reference.slice == frame.slice == prescription.frame.slice:
            deformed_px: Any = estimate.contour_px(prescription)
            contour_mm = frame.geometry.to_patient(deformed_px)
        elif reference.slice == frame.slice:
            start_mm = prescription.frame.geometry.to_patient(prescription.points_px[0])
            contour_mm = reference.geometry.to_patient(contour_px) + estimate.position_mm - start_mm
    return np.vstack([contour_mm, contour_mm[:1]])


def compute_section_mm(volume: Volume, geometry: SliceGeometry) -> FloatArray:
    """Return the (n, 3) line in which the plane of `geometry`, of any orientation, cuts `volume`.

    Rows of NaN separate its parts.
    """
    rings_mm = volume.rings_mm
    caps_mm = np.broadcast_to(rings_mm.mean(axis=1, keepdims=True), rings_mm.shape)
    surface_mm = np.concatenate([caps_mm[:1], rings_mm, caps_mm[-1:]])
    surface_mm = np.concatenate([surface_mm, surface_mm[:, :1]], axis=1)
    heights_mm = geometry.compute_height_mm(surface_mm)
    parts = [np.empty((0, 3))]
    for line in contour_generator(z=heights_mm, line_type=LineType.Separate).lines(0):
        indices = np.asarray(line, float).T[::-1]  # fractional (ring, point)
        coordinates = [
            map_coordinates(surface_mm[..., axis], indices, order=1, mode="nearest")
            for axis in range(3)
        ]
        parts += [np.column_stack(coordinates), np.full((1, 3), np.nan)]
    return np.vstack(parts)


def _name_direction(vector: FloatArray) -> str:
    """Return the anatomical letter of the patient direction that is nearest to `vector`."""
    axis = np.abs(vector).argmax()
    return DIRECTION_LETTERS[axis][int(vector[axis] > 0)]
