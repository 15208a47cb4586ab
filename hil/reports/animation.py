"""GIF animation of the anatomy, target and beam over a time interval of a run.

Its images are rendered or read again, since a run directory stores no cine.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

from hil.errors import InputError
from hil.loader import Run
from hil.metrics.mlc.exposure import interpolate_leaves
from hil.metrics.timeline import (
    Timeline,
    compute_sample_times,
    interpolate_target_mm,
    sample_timeline,
)
from hil.recording.record import Record
from hil_controllers.beam_hold import BeamHoldReason
from hil_drivers.core.arrays import AnyArray, FloatArray
from hil_drivers.core.clock import SECOND
from hil_drivers.core.options import validate_options
from hil_drivers.devices.scanner import RecordedScanner
from hil_drivers.geometry.aperture import Aperture
from hil_drivers.geometry.slices import SliceGeometry, are_parallel
from hil_drivers.io.cine.reader import read_slices
from hil_drivers.io.cine.stack import order_slices
from hil_scenarios.sources.recording import RecordedSource, compute_joint_hash
from hil_simulators.mr.scanner import PhantomScanner
from hil_simulators.mr.sequences import Bssfp, Epi
from hil_simulators.patient.anatomy import Anatomy
from hil_simulators.patient.deformation import MAX_DISPLACEMENT_MM, POSE_SIZE, TARGET_MM, PoseIndex

SEQUENCES: dict[str, type[Epi]] = {"epi": Epi, "bssfp": Bssfp}
NO_ANATOMY_LABEL = "No anatomy is shown"


class AnimationBackground(NamedTuple):
    """A source of anatomical images by time, with their geometry and provenance."""

    get_image: Callable[[int], AnyArray]  # takes a time in ns on the run's clock
    geometry: SliceGeometry
    label: str  # a short caption for the GIF frame
    description: str  # tells the user where the images come from


def _create_background(run: Run, record: Record, slice_index: int) -> AnimationBackground:
    """Return the background of `slice_index` in `run` and its `record`, or a blank one and why."""
    options = dict(run.scenario["scanner"])
    kind = options.pop("kind")
    try:
        if kind in SEQUENCES:
            return _create_phantom_background(
                run, record, slice_index, validate_options(SEQUENCES[kind].model_validate, options)
            )
        if kind == "recorded":
            return _create_recorded_background(
                run,
                record,
                slice_index,
                validate_options(RecordedSource.Options.model_validate, options),
            )
        raise InputError(f"the images of scanner.kind {kind} are not stored.")
    except InputError as error:
        snapshot = next(
            (s for s in record.snapshots if s.slice == slice_index), record.snapshots[0]
        )
        blank_image = np.zeros_like(snapshot.image)
        return AnimationBackground(
            lambda _: blank_image,
            _get_plane(record, slice_index),
            NO_ANATOMY_LABEL,
            f"{NO_ANATOMY_LABEL}: {error}",
        )


class _RecordedTargetMotion:
    """A motion model that puts the phantom's target at its recorded positions."""

    def __init__(self, record: Record, spin_deg: float) -> None:
        self._record = record
        # The slice was tilted to contain the main motion, then rotated in-plane by `spin_deg`.
        spin = np.radians(spin_deg)
        self.direction = np.array([np.cos(spin), np.sin(spin)]) @ record.geometry.axes

    def compute_poses(self, times_s: FloatArray) -> FloatArray:
        """Return the poses at `times_s`. Displacement beyond breathing's range is a shift."""
        time_ns = np.rint(times_s * SECOND).astype(np.int64).clip(0, self._record.target_ns[-1])
        displacement_mm = np.nan_to_num(interpolate_target_mm(self._record, time_ns) - TARGET_MM)
        breath_mm = np.clip(displacement_mm, np.negative(MAX_DISPLACEMENT_MM), MAX_DISPLACEMENT_MM)
        poses = np.zeros((len(times_s), POSE_SIZE))
        poses[:, PoseIndex.BREATH : PoseIndex.SHIFT] = breath_mm
        poses[:, PoseIndex.SHIFT : PoseIndex.LAG] = displacement_mm - breath_mm
        return poses


def _create_phantom_background(
    run: Run, record: Record, slice_index: int, sequence: Epi
) -> AnimationBackground:
    """Return a background that renders the phantom of `run` with `sequence`."""
    voxels = validate_options(Anatomy.model_validate, run.scenario["anatomy"]).render_voxels(
        sequence.TISSUES
    )
    motion = _RecordedTargetMotion(record, sequence.plane.spin_deg)
    scanner = PhantomScanner(sequence, voxels, motion, run.result.seed)
    times_ns, slices, shifts_mm = map(
        record.get_frame_column, ("acquired_ns", "slice", "slice_shift_mm")
    )

    def interpolate_shifts_mm(time_ns: int) -> list[float] | None:
        if not sequence.slice_tracking:
            return None
        masks = (slices == index for index in range(len(record.planes)))
        return [np.interp(time_ns, [0, *times_ns[own]], [0, *shifts_mm[own]]) for own in masks]

    return AnimationBackground(
        lambda time_ns: scanner.render_image(time_ns, slice_index, interpolate_shifts_mm(time_ns)),
        scanner.geometries[slice_index],
        "Phantom, rendered again",
        "The phantom is rendered again around the recorded target. These are not the frames that "
        "were tracked: they show all motion as breathing, and no heat or faults.",
    )


def _create_recorded_background(
    run: Run, record: Record, slice_index: int, options: Any
) -> AnimationBackground:
    """Return a background that reads `options.file`, whose hash must match the one in `run`."""
    cines = read_slices(options.file, options)
    if compute_joint_hash(cines) != run.result.inputs.get("scanner.file"):
        raise InputError(f"{options.file} has changed since the run.")
    cines = [cines[index] for index in order_slices(cines)]
    cine_indices = RecordedScanner(cines, [record.geometry] * len(cines)).cine_indices
    frame_records = [
        frame_record for frame_record in record.frames if frame_record.slice == slice_index
    ]
    acquired_ns = np.array([frame_record.acquired_ns for frame_record in frame_records])

    def get_nearest_frame(time_ns: int) -> AnyArray:
        return cines[slice_index].frames[
            cine_indices[frame_records[np.abs(acquired_ns - time_ns).argmin()].index]
        ]

    description = (
        "The images are the recording's frames nearest in time. Its hash matches the run's."
    )
    return AnimationBackground(
        get_nearest_frame, _get_plane(record, slice_index), "Recording, nearest frame", description
    )


def _get_plane(record: Record, slice_index: int) -> SliceGeometry:
    """Return the geometry of `slice_index`. A run of 0.3 has only that of its reference frame."""
    return record.planes[min(slice_index, len(record.planes) - 1)]


def _list_shown_slices(record: Record) -> list[int]:
    """Return the index of the reference frame's slice, and of each plane that crosses that."""
    reference_ns = record.snapshots[0].time_ns
    reference = next(frame for frame in record.frames if frame.acquired_ns == reference_ns)
    planes = enumerate(record.planes)
    return [reference.slice, *(i for i, p in planes if not are_parallel([record.geometry, p]))]


STEP_MS = 70  # not the MR frame period, which would always sample a held aim at the same age
DEFAULT_DURATION_S, MAX_DURATION_S = 10, 30
SIDE_PX, HEAD_PX, VIEW_MM, MARGIN_MM = 384, 28, 120, 15
TARGET, BEAM_ON_COLOUR, BEAM_OFF_COLOUR = "#35b5ff", "#ff9d1c", "#ff4d4d"
LEAF_COLOUR, LEAF_EDGE_COLOUR, UNEXPOSED_COLOUR = "#9aa1ad", "#5b6472", "#2a2e36"
FONT = ImageFont.load_default(14)


def write_animation(path: Path, run: Run, start_s: float | None, end_s: float | None) -> str:
    """Write a real-time GIF of `run` to `path`, and return a description of its image source.

    `start_s` and `end_s` are on the run's clock, and default to the first 10 s of treatment.
    """
    if not (run.record and run.record.treatment_ms and run.record.snapshots):
        raise InputError(f"{run.result.folder} has no record of a treatment to animate.")
    record = run.record
    timeline = sample_timeline(
        record,
        compute_sample_times(record, *_resolve_interval_ns(record, start_s, end_s))[::STEP_MS],
    )
    backgrounds = [_create_background(run, record, index) for index in _list_shown_slices(record)]
    panels: list[_SlicePanel | _BeamsEyePanel] = [_SlicePanel(timeline, b) for b in backgrounds]
    if record.mlc:
        panels.append(_BeamsEyePanel(timeline, record, record.mlc.boundaries_mm))
    palette, frames = (
        _build_palette(),
        (_render_frame(timeline, index, panels) for index in range(len(timeline.time_ns))),
    )
    quantized_frames = (
        frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames
    )
    next(quantized_frames).save(
        path,
        save_all=True,
        append_images=quantized_frames,
        duration=STEP_MS,
        loop=0,
        optimize=False,
    )
    return backgrounds[0].description


def _build_palette() -> Image.Image:
    """Return one palette for all frames, because a palette per frame is slow to compute.

    It has grey levels, and shades of each colour for anti-aliased text.
    """
    colours = map(
        ImageColor.getrgb,
        (TARGET, BEAM_ON_COLOUR, BEAM_OFF_COLOUR, LEAF_COLOUR, LEAF_EDGE_COLOUR, UNEXPOSED_COLOUR),
    )
    shades = [np.linspace(0, (255, 255, 255), 128), *(np.linspace(0, rgb, 16) for rgb in colours)]
    palette = Image.new("P", (1, 1))
    palette.putpalette(np.vstack(shades).astype(np.uint8).tobytes())
    return palette


def _resolve_interval_ns(
    record: Record, start_s: float | None, end_s: float | None
) -> tuple[float, float]:
    """Apply the defaults of `start_s` and `end_s`, validate them and return them in ns."""
    first_s, last_s = (time_ns / SECOND for time_ns in record.treatment_ns)
    start_s = first_s if start_s is None else start_s
    end_s = max(start_s, first_s) + DEFAULT_DURATION_S if end_s is None else end_s
    duration_s = min(end_s, last_s) - max(start_s, first_s)
    if not 0.001 <= duration_s <= MAX_DURATION_S:
        raise InputError(
            f"`start_s` and `end_s` must cover 1 ms to {MAX_DURATION_S} s of the treatment, which "
            f"lasted from {first_s:g} to {last_s:g} s; got {start_s:g} to {end_s:g} s."
        )
    return max(start_s, first_s) * SECOND, end_s * SECOND


class _SlicePanel:
    """The anatomy around the target, with the target and the beam projected onto the slice."""

    def __init__(self, timeline: Timeline, background: AnimationBackground) -> None:
        self._timeline, self._background, geometry = timeline, background, background.geometry
        image = np.abs(background.get_image(int(timeline.time_ns[0])))
        self._max_intensity = np.percentile(image, 99.5) or 1
        points_mm = np.vstack([timeline.target_mm, timeline.focus_mm])
        points_px = geometry.to_pixel(points_mm[np.isfinite(points_mm[:, 0])])
        centre_px = points_px.mean(axis=0) if points_px.size else np.divide(image.shape, 2)
        self._scale = SIDE_PX / VIEW_MM * np.array(geometry.pixel_mm)
        self._corner_px = centre_px - SIDE_PX / 2 / self._scale

    def render_panel(self, index: int) -> Image.Image:
        """Return the panel's image for the timeline sample at `index`."""
        timeline, background = self._timeline, self._background
        grey = np.minimum(
            np.abs(background.get_image(int(timeline.time_ns[index]))) / self._max_intensity, 1
        )
        # Pillow's origin is a pixel's corner, and the geometry's is its centre.
        top, left = self._corner_px + 0.5
        bottom, right = SIDE_PX / self._scale + (top, left)
        panel = Image.fromarray((255 * grey**0.75).astype(np.uint8)).transform(
            (SIDE_PX, SIDE_PX), Image.Transform.EXTENT, (left, top, right, bottom)
        )
        panel = panel.convert("RGB")
        canvas = ImageDraw.Draw(panel)
        if np.isfinite(focus := self._to_panel_px(timeline.focus_mm[index])).all():
            colour, width = (BEAM_ON_COLOUR, 3) if timeline.beam_on[index] else (BEAM_OFF_COLOUR, 1)
            canvas.ellipse([*focus - 9, *focus + 9], outline=colour, width=width)
        _draw_cross(canvas, self._to_panel_px(timeline.target_mm[index]))
        _draw_caption(canvas, f"{background.label}, {VIEW_MM} mm wide")
        return panel

    def _to_panel_px(self, point_mm: FloatArray) -> FloatArray:
        """Convert `point_mm` from patient coordinates to the panel's (x, y) pixels."""
        return ((self._background.geometry.to_pixel(point_mm) - self._corner_px) * self._scale)[
            ::-1
        ]


class _BeamsEyePanel:
    """The MLC's beam's eye view. Leaves travel horizontally; the area behind the jaws is black."""

    def __init__(self, timeline: Timeline, record: Record, boundaries_mm: FloatArray) -> None:
        self._beam_on, self._actual = (
            timeline.beam_on,
            interpolate_leaves(record.device, boundaries_mm, timeline.time_ns),
        )
        self._target_mm = np.full((len(timeline.time_ns), 2), np.nan)
        if record.exposure:
            for axis, coordinate_mm in enumerate(record.exposure.target_mm.T):
                self._target_mm[:, axis] = np.interp(
                    timeline.time_ns, record.device.time_ns, coordinate_mm
                )
        jaws_mm = self._actual.jaws_mm[self._beam_on if self._beam_on.any() else slice(None)]
        self._width_mm = 2 * (np.abs(jaws_mm).max() + MARGIN_MM)

    def render_panel(self, index: int) -> Image.Image:
        """Return the panel's image for the timeline sample at `index`."""
        panel, (boundaries_mm, leaves_mm, jaws_mm) = Image.new("RGB", (SIDE_PX,) * 2), self._actual
        canvas, (left_mm, right_mm) = ImageDraw.Draw(panel), jaws_mm[index, 0]
        aperture = Aperture.from_leaves(boundaries_mm, leaves_mm[index], jaws_mm[index])
        strips = zip(aperture.edges_mm[:-1], aperture.edges_mm[1:], *aperture.spans_mm, strict=True)
        for bottom_mm, top_mm, low_mm, high_mm in strips:
            if top_mm > bottom_mm and right_mm > left_mm:
                canvas.rectangle(
                    self._to_panel_box(left_mm, right_mm, bottom_mm, top_mm),
                    LEAF_COLOUR,
                    LEAF_EDGE_COLOUR,
                )
                if high_mm > low_mm:
                    colour = BEAM_ON_COLOUR if self._beam_on[index] else UNEXPOSED_COLOUR
                    canvas.rectangle(self._to_panel_box(low_mm, high_mm, bottom_mm, top_mm), colour)
        _draw_cross(canvas, self._to_panel_px(self._target_mm[index]))
        _draw_caption(canvas, f"Beam's eye view, {self._width_mm:.0f} mm wide")
        return panel

    def _to_panel_box(self, left: float, right: float, bottom: float, top: float) -> list[float]:
        return self._to_panel_px(np.array([[left, top], [right, bottom]])).ravel().tolist()

    def _to_panel_px(self, points_mm: FloatArray) -> FloatArray:
        """Convert `points_mm` from (along, across) the leaves to the panel's (x, y) pixels."""
        return SIDE_PX * (0.5 + points_mm * [1, -1] / self._width_mm)


def _render_frame(
    timeline: Timeline, index: int, panels: Sequence[_SlicePanel | _BeamsEyePanel]
) -> Image.Image:
    """Return the GIF frame at `index`: `panels` side by side, below the time and beam state."""
    frame = Image.new("RGB", (SIDE_PX * len(panels), SIDE_PX + HEAD_PX))
    for column, panel in enumerate(panels):
        frame.paste(panel.render_panel(index), (column * SIDE_PX, HEAD_PX))
    canvas, hold = ImageDraw.Draw(frame), BeamHoldReason(timeline.hold[index])
    reason_text = f": {hold.display_name}" if hold else ""
    canvas.text((6, 6), f"{timeline.time_ns[index] / SECOND:.1f} s", "white", FONT)
    canvas.text((80, 6), "+ target", TARGET, FONT)
    state = (
        ("o beam on", BEAM_ON_COLOUR)
        if timeline.beam_on[index]
        else (f"o beam off{reason_text}", BEAM_OFF_COLOUR)
    )
    canvas.text((160, 6), *state, FONT)
    return frame


def _draw_cross(canvas: ImageDraw.ImageDraw, position_px: FloatArray) -> None:
    if np.isfinite(position_px).all():
        for offset_px in 6 * np.eye(2):
            canvas.line([*position_px - offset_px, *position_px + offset_px], TARGET, 2)


def _draw_caption(canvas: ImageDraw.ImageDraw, text: str) -> None:
    canvas.rectangle((0, SIDE_PX - 22, SIDE_PX, SIDE_PX), "black")
    canvas.text((6, SIDE_PX - 19), text, "white", FONT)
