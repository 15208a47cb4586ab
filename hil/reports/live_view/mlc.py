"""The live view's panels for an MLC: the leaves in the beam's eye view, and what they expose."""

from functools import lru_cache
from typing import Any, cast

import numpy as np

from hil.metrics.mlc.apertures import ApertureSeries, compute_mismatch
from hil.metrics.mlc.exposure import interpolate_leaves
from hil.recording.record import DeviceTrace
from hil.reports.live_view.panels import (
    BEAM_COLOUR,
    SLOW_REDRAW_MS,
    TARGET_COLOUR,
    Columns,
    Drawing,
    Glyph,
    ModalityView,
    PageUpdate,
    Readout,
    ShapePlot,
    TimePlot,
    register_view,
)
from hil_controllers.mlc.aperture_sequences import (
    ContourAperture,
    ControlPointSequence,
    SingleAperture,
)
from hil_drivers.core.arrays import BoolArray, FloatArray, IntArray
from hil_drivers.geometry.aperture import Aperture
from hil_drivers.geometry.beam import BeamsEyeView
from hil_scenarios.builder import LoopComponents
from hil_scenarios.config.schema import Scenario
from hil_scenarios.modalities.mlc import SHAPE_STEP_NS, MlcModality
from hil_scenarios.sources.patient import PatientModel

MIN_WIDTH_MM, MARGIN_MM, FAR_MM = 60.0, 12.0, 500.0  # the last is beyond every leaf and jaw
MIN_DEPTH_FRACTION = 0.5**0.5  # of an axis within 45° of the beam
LEAVES_KEY = "leaves"


@register_view("mlc")
class MlcView(ModalityView):
    """Shows the leaves of the MLC in `components`, and locates its beam as the metrics do."""

    def __init__(self, scenario: Scenario, components: LoopComponents) -> None:
        modality = cast(MlcModality, components.modality)
        self._sequence: Any = modality.delivery.aperture_sequence
        self._boundaries_mm, self._source = modality.device.limits.boundaries_mm, components.source
        self.panels = _create_panels(has_truth=components.source.ground_truth is not None)
        self._width_mm = MIN_WIDTH_MM
        self._get_true_aperture = lru_cache(self._build_true_aperture)
        self._home_mm: FloatArray | None = None
        self._compile_kernels()

    def start_treatment(self, home_mm: FloatArray) -> None:
        self._first_aperture, self._home_mm = self._sequence.get_state(0.0).aperture, home_mm

    def locate_beam(
        self, trace: DeviceTrace, time_ns: IntArray, target_mm: FloatArray
    ) -> FloatArray:
        """Return the target plus the offset of the exposed area's centroid from the reference's."""
        return target_mm + self._compare_apertures(trace, time_ns, target_mm)[:, 2:]

    def find_undefined_axes(self, trace: DeviceTrace, time_ns: IntArray) -> BoolArray:
        """Select the axis nearest the beam, along which `locate_beam` only copies the target."""
        sequence, mu = self._sequence, trace.interpolate_field("delivered_mu", time_ns)
        view = sequence.view if isinstance(sequence, SingleAperture) else sequence.get_view(mu)
        return np.broadcast_to(np.abs(view.axes[..., 2, :]) > MIN_DEPTH_FRACTION, (len(mu), 3))

    def update_panels(
        self, update: PageUpdate, trace: DeviceTrace, time_ns: IntArray, target_mm: FloatArray
    ) -> None:
        areas_mm2 = self._compare_apertures(trace, time_ns, target_mm)[:, :2]
        areas_mm2[~trace.is_beam_on(time_ns)] = np.nan
        for source, area_mm2 in zip(("under", "over"), areas_mm2.T, strict=True):
            update.add_samples(source, time_ns, area_mm2 / 100)
        update.state[LEAVES_KEY] = self._draw_leaves(trace, time_ns[-1:], target_mm[-1:])

    def _compare_apertures(
        self, trace: DeviceTrace, time_ns: IntArray, target_mm: FloatArray
    ) -> FloatArray:
        """Return (n, 5): the under- and over-exposed mm², and the centroid's offset in LPS."""
        rows, steps = np.full((len(time_ns), 5), np.nan), time_ns // SHAPE_STEP_NS
        if self._home_mm is None:
            return rows
        is_known = np.isfinite(target_mm[:, 0])
        for step in set(steps[is_known].tolist()):
            selected = is_known & (steps == step)
            reference, view = self._get_reference(trace, time_ns[selected])
            actual = interpolate_leaves(trace, self._boundaries_mm, time_ns[selected])
            shifts_mm = view.project_points(target_mm[selected] - self._home_mm)
            under_mm2, over_mm2, offsets_mm = compute_mismatch(actual, reference, shifts_mm)
            offsets_mm = (offsets_mm[:, None] @ view.axes[..., :2, :])[:, 0]
            rows[selected] = np.column_stack([under_mm2, over_mm2, offsets_mm])
        return rows

    def _draw_leaves(self, trace: DeviceTrace, time_ns: IntArray, target_mm: FloatArray) -> Drawing:
        edges_mm = self._boundaries_mm
        _, (leaves_mm,), (jaws_mm,) = interpolate_leaves(trace, edges_mm, time_ns)
        opening = Aperture.from_leaves(edges_mm, leaves_mm, jaws_mm)
        is_exposed = (opening.spans_mm[1] > opening.spans_mm[0]) & trace.is_beam_on(time_ns)
        far_mm, ((left, right), (bottom, top)) = np.full(len(edges_mm) - 1, FAR_MM), jaws_mm
        columns = {
            "exposed": _create_quads(
                *opening.spans_mm[:, is_exposed],
                opening.edges_mm[:-1][is_exposed],
                opening.edges_mm[1:][is_exposed],
            ),
            "leaves": _create_quads(
                np.concatenate([-far_mm, leaves_mm[1]]),
                np.concatenate([leaves_mm[0], far_mm]),
                *np.tile([edges_mm[:-1], edges_mm[1:]], 2),
            ),
            "jaws": _create_quads(
                [-FAR_MM, right, left, left],
                [left, FAR_MM, right, right],
                [-FAR_MM, -FAR_MM, -FAR_MM, top],
                [FAR_MM, FAR_MM, bottom, FAR_MM],
            ),
        }
        mu, total_mu = trace.interpolate_field("delivered_mu", time_ns)[0], self._sequence.total_mu
        caption = f"{mu:.1f}{f' of {total_mu:.1f}' * bool(np.isfinite(total_mu))} MU"
        if self._home_mm is not None:
            reference, view = self._get_reference(trace, time_ns)
            caption += f", gantry {np.mean(view.gantry_deg) % 360:.0f}°"
            if isinstance(reference, ApertureSeries):
                reference = Aperture.from_leaves(
                    reference.boundaries_mm, reference.leaves_mm[0], reference.jaws_mm[0]
                )
            half_width_mm = MARGIN_MM * (np.abs(reference.bounds_mm).max() // MARGIN_MM + 2)
            self._width_mm = max(self._width_mm, 2 * half_width_mm)
            shift_mm = view.project_points(target_mm - self._home_mm)[0]
            columns["reference"] = _trace_outline(reference.translate_by(shift_mm))
        return {
            "columns": columns,
            "caption": caption,
            "centre_mm": (0, 0),
            "width_mm": self._width_mm,
        }

    def _get_reference(
        self, trace: DeviceTrace, time_ns: IntArray
    ) -> tuple[Aperture | ApertureSeries, BeamsEyeView]:
        """Return what should be exposed of a stationary target at `time_ns`, and from where.

        The times lie in one `SHAPE_STEP_NS`.
        """
        sequence = self._sequence
        if isinstance(sequence, ControlPointSequence):
            beam, mu = sequence.beam, trace.interpolate_field("delivered_mu", time_ns)
            arrays = sequence.interpolate_arrays(mu, beam.leaves_mm, beam.jaws_mm)
            return ApertureSeries(beam.boundaries_mm, *arrays), sequence.get_view(mu)
        if self._source.patient and isinstance(sequence, ContourAperture):
            return self._get_true_aperture(int(time_ns[0]) // SHAPE_STEP_NS), sequence.view
        return self._first_aperture, sequence.view

    def _build_true_aperture(self, step: int) -> Aperture:
        patient = cast(PatientModel, self._source.patient)
        time_ns = min(step * SHAPE_STEP_NS + SHAPE_STEP_NS // 2, self._source.end_ns)
        volume, target_mm = patient.compute_volume(time_ns), patient.compute_target_mm(time_ns)
        return self._sequence.build_aperture(volume, target_mm)

    def _compile_kernels(self) -> None:
        time_ns, edges_mm = np.zeros(1, np.int64), self._boundaries_mm
        values = {"leaves_mm": np.zeros((1, 2, len(edges_mm) - 1)), "jaws_mm": np.zeros((1, 2, 2))}
        trace = DeviceTrace(time_ns, np.zeros(1, bool), values, 0)
        closed = interpolate_leaves(trace, edges_mm, time_ns)
        aperture = Aperture.from_leaves(edges_mm, closed.leaves_mm[0], closed.jaws_mm[0])
        compute_mismatch(closed, aperture, np.zeros((1, 2)))


def _create_panels(has_truth: bool) -> list[TimePlot | ShapePlot]:
    label = "aperture on the target" if has_truth else "aperture on the estimate"
    layers = [
        Glyph("exposed", "exposed", "quad", BEAM_COLOUR, {"fill_alpha": 0.85, "line_alpha": 0}),
        Glyph("leaves", "leaves", "quad", "#566074", {"line_color": "#232936"}),
        Glyph("jaws", "jaws", "quad", "#353c4b", {"fill_color": "#0b0e1499", "line_alpha": 0}),
        Glyph("reference", label, "line", TARGET_COLOUR, {"line_width": 2}),
    ]
    return [
        ShapePlot(LEAVES_KEY, "Beam's eye view", layers, ("along the leaves, mm", "across, mm")),
        TimePlot(
            "Exposure error" if has_truth else "Exposure against the estimate",
            "cm²",
            [
                Glyph("under", "under", "line", TARGET_COLOUR),
                Glyph("over", "over", "line", BEAM_COLOUR),
            ],
            [Readout(f"mean {source}", "mean", [source], 2) for source in ("under", "over")],
            note="No beam position is plotted along the beam's own axis.",
            redraw_ms=SLOW_REDRAW_MS,
        ),
    ]


def _create_quads(*sides_mm: Any) -> Columns:
    return dict(zip(("left", "right", "bottom", "top"), sides_mm, strict=True))


def _trace_outline(aperture: Aperture) -> Columns:
    """Return a closed line around each run of open strips in `aperture`, with NaN between them."""
    edges_mm, (low_mm, high_mm) = aperture.edges_mm, aperture.spans_mm
    strips = np.flatnonzero((high_mm > low_mm) & (np.diff(edges_mm) > 0))
    x_mm: list[Any] = []
    y_mm: list[Any] = []
    for run in np.split(strips, np.flatnonzero(np.diff(strips) > 1) + 1):
        across_mm = np.column_stack([edges_mm[run], edges_mm[run + 1]]).ravel()
        x_mm += [low_mm[run].repeat(2), high_mm[run].repeat(2)[::-1], low_mm[run[:1]], [np.nan]]
        y_mm += [across_mm, across_mm[::-1], across_mm[:1], [np.nan]]
    return {"x": np.concatenate(x_mm), "y": np.concatenate(y_mm)}
