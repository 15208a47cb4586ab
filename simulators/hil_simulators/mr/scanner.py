"""Simulated MR imaging of the moving abdomen, and local signal loss for any image."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import islice

import numpy as np
from scipy import fft

from hil_drivers.core.arrays import AnyArray, Float32Array, FloatArray
from hil_drivers.core.clock import SECOND, ms_to_ns
from hil_drivers.core.errors import InputError
from hil_drivers.core.jit import compile_kernel, f32, i32, map_in_threads
from hil_drivers.devices.scanner import Acquisition
from hil_simulators.mr.heated_slice import HeatedSlice
from hil_simulators.mr.sequences import Bssfp, Epi
from hil_simulators.noise import create_rng, generate_complex_noise
from hil_simulators.patient.anatomy import LIVER_SIGNAL
from hil_simulators.patient.deformation import TARGET_MM, compute_target_positions, sum_planes
from hil_simulators.patient.motion import PoseSource
from hil_simulators.thermal.tissue import TemperatureField

MAX_SAMPLE_SPACING_MM = 1.0  # the anatomy is sampled at least this finely in the plane
SUB_SLICE_MM = 2.0
SLICE_EDGE = 0.4  # width of the excitation profile's transition, in slice thicknesses
POSE_STEP_MM, POSE_STEP_MS = 0.5, 90  # maximum spacing of the poses of one readout
BATCH_FRAMES = 32  # small enough that the 99th percentile of compute time includes cold caches
BATCH_SAMPLES = 2**21  # fine-grid samples per batch, which bounds its memory
COILS_MM = np.array([[-110, -150, 0], [110, -150, 0], [-110, 150, 0], [110, 150, 0]])

SIGNAL_LOSS_FWHM_MM = 15.0


class PhantomScanner:
    """An MR simulator that images the anatomy `voxels` in the poses of `motion`.

    It oversamples the anatomy, keeps the centre of its k-space and adds complex noise from `seed`.
    Phase encoding runs from column to column, and each line uses the pose at its own acquisition
    time. With `heat`, the phase also depends on temperature, breathing and field drift, and heated
    tissue loses signal.
    """

    def __init__(
        self,
        options: Epi,
        voxels: AnyArray,
        motion: PoseSource,
        seed: int,
        heat: TemperatureField | None = None,
    ) -> None:
        if heat is not None and isinstance(options, Bssfp):
            raise InputError("The phase of bSSFP does not measure heat; set scanner.kind to epi.")
        self.options, self.slice_order = options, options.order
        self.geometries = options.build_geometries(motion.direction)
        self._motion = motion
        self._noise_rng = create_rng(seed, "scanner")
        self._voxels = voxels

        oversampling = math.ceil(options.pixel_mm / MAX_SAMPLE_SPACING_MM)
        rows, cols = (oversampling * side for side in options.matrix)
        layer_count = max(3, math.ceil(options.thickness_mm / SUB_SLICE_MM))
        depths_mm = ((np.arange(layer_count) + 0.5) / layer_count - 0.5) * options.thickness_mm
        origins_mm = [
            plane.origin_mm + np.outer(depths_mm, plane.normal) for plane in self.geometries
        ]
        self._origins_mm = np.array(origins_mm, np.float32)
        # The fine grid is stored as (col, row), so that its lines follow the volume's fastest axis.
        steps_mm = [plane.steps_mm[::-1] / oversampling for plane in self.geometries]
        self._steps_mm = np.array(steps_mm, np.float32)
        self._fine_shape = cols, rows
        grid_px = np.stack(list(np.indices(options.matrix)), axis=-1)

        @cache
        def compute_gain(slice: int, shift_mm: int) -> AnyArray:
            points_mm = self.geometries[slice].shift_by(shift_mm).to_patient(grid_px)
            gain = _compute_coil_gain(points_mm) / (LIVER_SIGNAL * layer_count)
            return gain.astype(np.complex64)

        self._compute_gain = compute_gain
        for index in options.order:
            compute_gain(index, 0)
        self._kept_rows = np.rint(fft.fftfreq(options.matrix[0]) * options.matrix[0]).astype(int)
        self._heated_slices = [
            HeatedSlice(options, plane, oversampling, heat)
            for plane in self.geometries
            if heat is not None
        ]
        self._prerendered: dict[tuple[int, int], Callable[[], AnyArray]] = {}  # by time and slice
        # Compile the kernels before the clock starts.
        self._render_signal(ms_to_ns(options.effective_acquisition_ms / 2), 0, None)
        self.compute_voxel_rise_c(np.zeros(3), 0)

    def render_image(
        self, centre_ns: int, slice: int = 0, shifts_mm: Sequence[float] | None = None
    ) -> AnyArray:
        """Return the complex image of slice index `slice` with its k-space centre at `centre_ns`.

        `shifts_mm` is each slice's shift along its normal when it was last acquired. The liver at
        the target has a magnitude of 1.
        """
        image = self._render_signal(centre_ns, slice, shifts_mm)
        image += generate_complex_noise(self._noise_rng, image.shape, sd=1 / self.options.snr)
        return image

    def prerender_frames(self, schedule: Iterator[Acquisition]) -> Iterator[Acquisition]:
        """Yield the acquisitions of `schedule`, prerendering their images in batches.

        The motion must be known in advance. A batch reuses cached voxels and runs on all cores.
        Nothing else runs meanwhile, so it does not affect any measured compute time.
        """
        batch_size = min(max(BATCH_SAMPLES // math.prod(self._fine_shape), 1), BATCH_FRAMES)
        while batch := list(islice(schedule, batch_size)):
            centres_s = [frame.centre_ns / SECOND for frame in batch]
            poses, slices = (
                list(map(self._compute_readout_poses, centres_s)),
                [frame.slice for frame in batch],
            )
            finishers = map_in_threads(self._begin_render, centres_s, poses, slices)
            self._prerendered = {
                (f.centre_ns, f.slice): b for f, b in zip(batch, finishers, strict=True)
            }
            yield from batch

    def compute_voxel_rise_c(self, centre_mm: FloatArray, time_ns: int) -> float:
        """Return the true mean temperature rise in an image voxel centred on `centre_mm`.

        The voxel is one pixel by the slice thickness. `time_ns` selects the pose only: the
        temperature is the current one.
        """
        pose = self._compute_pose(time_ns / SECOND)
        return (
            self._heated_slices[0].compute_voxel_rise_c(centre_mm, pose)
            if self._heated_slices
            else 0.0
        )

    def _render_signal(
        self, centre_ns: int, slice: int, shifts_mm: Sequence[float] | None
    ) -> AnyArray:
        if finish_image := self._prerendered.pop((centre_ns, slice), None):
            return finish_image()
        centre_s = centre_ns / SECOND
        poses = self._compute_readout_poses(centre_s)
        return self._begin_render(centre_s, poses, slice, shifts_mm)()

    def _begin_render(
        self,
        centre_s: float,
        poses: FloatArray,
        slice: int,
        shifts_mm: Sequence[float] | None = None,
    ) -> Callable[[], AnyArray]:
        """Render the part of the signal that is independent of heat.

        Return a function that completes the noiseless image.
        """
        shifts_mm = shifts_mm or [0.0] * len(self.geometries)
        poses, steps_mm = poses.astype(np.float32), self._steps_mm[slice]
        offset_mm = shifts_mm[slice] * self.geometries[slice].normal
        origins_mm = self._origins_mm[slice] + offset_mm.astype(np.float32)
        fine = sum_planes(self._voxels, poses, origins_mm, steps_mm, *self._fine_shape)
        if self.options.cross_planes:
            self._saturate_crossings(fine, centre_s, slice, shifts_mm)
        coil_gain = self._compute_gain(slice, round(shifts_mm[slice]))  # it varies over decimetres
        lines = _read_lines(fft.rfft(fine, axis=1, norm="forward"), self.options.matrix[1])
        if not self._heated_slices:
            image = self._reconstruct_image(lines, coil_gain)
            return lambda: image
        heated, pose, tissue = (
            self._heated_slices[slice],
            self._compute_pose(centre_s),
            fine.mean(axis=0),
        )
        gain = coil_gain * heated.compute_field_factor(pose, centre_s).reshape(self.options.matrix)

        def finish_image() -> AnyArray:
            heated.add_heat(lines, tissue, pose)
            return self._reconstruct_image(lines, gain)

        return finish_image

    def _saturate_crossings(
        self, fine: Float32Array, centre_s: float, slice: int, shifts_mm: Sequence[float]
    ) -> None:
        """Darken `fine`, the signal of `slice`, in the tissue that each other plane last excited.

        Since then that tissue has moved as the target has.
        """
        options, plane_count = self.options, len(self.geometries)
        origin_mm = self.geometries[slice].shift_by(shifts_mm[slice]).origin_mm
        ages_s = np.arange(plane_count) / options.frame_rate_hz
        poses = self._motion.compute_poses(np.maximum(centre_s - ages_s, 0))
        targets_mm = compute_target_positions(poses)
        for age in range(1, plane_count):
            other = self.geometries[index := (slice - age) % plane_count]
            height_mm = other.compute_height_mm(origin_mm - targets_mm[0] + targets_mm[age])
            _darken_band(
                fine,
                (height_mm - shifts_mm[index]) / options.thickness_mm,
                self._steps_mm[slice] @ other.normal / options.thickness_mm,
                options.cross_band_loss,
            )

    def _reconstruct_image(self, lines: AnyArray, gain: AnyArray) -> AnyArray:
        if lines.shape[1] > len(self._kept_rows):
            k_space = fft.fft(lines, norm="forward", overwrite_x=True).take(self._kept_rows, axis=1)
            lines = fft.ifft(k_space, norm="forward", overwrite_x=True)
        image = fft.ifft(lines.T, norm="forward")
        image *= gain
        return image

    def _compute_pose(self, time_s: float) -> FloatArray:
        return self._motion.compute_poses(np.array([time_s]))[0]

    def _compute_readout_poses(self, centre_s: float) -> FloatArray:
        """Return poses at evenly spaced times, from the start to the end of the readout."""
        readout_ms = self.options.effective_readout_ms
        half_readout_s = readout_ms / 2000
        poses = self._motion.compute_poses(
            np.array([centre_s - half_readout_s, centre_s + half_readout_s])
        )
        moved_mm = math.dist(*compute_target_positions(poses).tolist())
        intermediate_count = int(max(moved_mm / POSE_STEP_MM, readout_ms / POSE_STEP_MS))
        if not intermediate_count:
            return poses
        return self._motion.compute_poses(
            centre_s + np.linspace(-half_readout_s, half_readout_s, 2 + intermediate_count)
        )


@compile_kernel
def _darken_band(fine: Float32Array, height: float, steps: FloatArray, loss: float) -> None:
    """Multiply `fine` in place by 1 − `loss` × the excitation profile of another plane.

    Sample (i, j) lies `height + i·steps[0] + j·steps[1]` slice thicknesses from that plane.
    """
    for line in range(fine.shape[0] * fine.shape[1]):
        samples = fine[line // fine.shape[1], line % fine.shape[1]]
        start, step = f32(height + line % fine.shape[1] * steps[0]), f32(steps[1])
        for j in range(len(samples)):
            profile = f32(0.5) + (f32(0.5) - abs(start + f32(i32(j)) * step)) / f32(SLICE_EDGE)
            samples[j] *= f32(1) - f32(loss) * min(max(profile, f32(0)), f32(1))


@compile_kernel
def _read_lines(spectra: AnyArray, line_count: int) -> AnyArray:
    """Return the `line_count` central phase-encoding lines, each interpolated to its own time.

    `spectra` has shape (pose, line, sample). It holds only the non-negative frequencies; the
    negative ones are their complex conjugates.
    """
    lines = np.empty((line_count, spectra.shape[2]), np.complex64)
    for line in range(-(line_count // 2), (line_count + 1) // 2):
        pose_index = (line / line_count + 0.5) * (len(spectra) - 1)
        before, after = spectra[int(pose_index), abs(line)], spectra[int(pose_index) + 1, abs(line)]
        fraction, samples = f32(pose_index % 1), lines[line]
        for i in range(len(samples)):
            value = before[i] + fraction * (after[i] - before[i])
            samples[i] = value if line >= 0 else np.conj(value)
    return lines


def _compute_coil_gain(points_mm: FloatArray) -> AnyArray:
    """Return the complex receive gain at `points_mm`, of magnitude 1 at the target.

    It combines the shading of four surface coils with the smooth phase of an inhomogeneous field.
    """

    def compute_sensitivity(points_mm: FloatArray) -> FloatArray:
        distance_squared = ((points_mm[..., None, :] - COILS_MM) ** 2).sum(axis=-1)
        return np.linalg.norm((1 + distance_squared / 120**2) ** -1.5, axis=-1)

    x, y, z = np.moveaxis(points_mm / 100, -1, 0)
    phase = 1.2 * x + 0.8 * y - 1.5 * z + 0.9 * z * z - 0.6 * x * z
    return (
        compute_sensitivity(points_mm)
        / compute_sensitivity(np.array(TARGET_MM))
        * np.exp(1j * phase)
    )


def apply_signal_loss(
    image: AnyArray, centre_px: FloatArray, pixel_mm: tuple[float, float]
) -> AnyArray:
    """Return `image` with a Gaussian void of `SIGNAL_LOSS_FWHM_MM` at `centre_px` (row, col).

    The signal is zero at the centre. `pixel_mm` is the pixel spacing along each image axis.
    """
    row_loss, col_loss = (
        0.5 ** (((np.arange(size) - centre) * step_mm / (SIGNAL_LOSS_FWHM_MM / 2)) ** 2)
        for size, centre, step_mm in zip(image.shape, centre_px, pixel_mm, strict=True)
    )
    return image * (1 - np.outer(row_loss, col_loss)).astype(np.float32)
