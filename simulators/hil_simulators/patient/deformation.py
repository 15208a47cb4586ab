"""The deformation of the abdomen in a given pose, and the sampling of deformed planes.

The deformation is a closed-form map from a point in the room to the anatomy at rest. The organs
follow the target, more at the dome of the diaphragm and less towards the pelvis. At the edge of the
abdominal cavity their transverse motion equals the body wall's, but their head-to-foot motion does
not, so they slide along the wall.
"""

from enum import IntEnum

import numpy as np

from hil_drivers.core.arrays import AnyArray, Float32Array, FloatArray
from hil_drivers.core.jit import compile_inline, compile_kernel, f32, i32


class PoseIndex(IntEnum):
    """The index of each quantity in a pose vector, which defines the deformation at one time."""

    BREATH = 0  # 3 values: the target's displacement within the body, mm
    SHIFT = 3  # 3 values: the whole body's displacement, mm
    LAG = 6  # the target's height `ORGAN_LAG_S` earlier minus its current height, mm
    PULSE = 7  # heartbeat, -1 to 1
    BELLY = 8  # 0 for chest breathing, 1 for belly breathing


POSE_SIZE = 9
TARGET_MM = (-65.0, 25.0, 0.0)
MAX_DISPLACEMENT_MM = (30.0, 30.0, 60.0)  # of the target; beyond it the tissue would fold
CAVITY_CENTRE_Y_MM = -10.0
CAVITY_RADII_MM = (135.0, 95.0)
AORTA_MM = (6.0, 12.0)
VOLUME_ORIGIN_MM = (-170.0, -140.0, -190.0)  # position of voxel (0, 0, 0); voxels are 1 mm
VOLUME_SHAPE = (340, 280, 360)

Coordinates = tuple[float, float, float]


def compute_target_positions(poses: FloatArray) -> FloatArray:
    """Return the target's (n, 3) position in mm for `poses` of shape (n, `POSE_SIZE`)."""
    breath_mm, shift_mm = (
        poses[:, PoseIndex.BREATH : PoseIndex.SHIFT],
        poses[:, PoseIndex.SHIFT : PoseIndex.LAG],
    )
    return breath_mm + shift_mm + TARGET_MM


@compile_inline
def _compute_bell_weight(distance_squared: float) -> float:
    """Return a weight that falls smoothly from 1 to 0 as `distance_squared` rises from 0 to 1."""
    complement = max(f32(1) - distance_squared, f32(0))
    return complement * complement


@compile_inline
def _compute_wall_motion(x: float, y: float, z: float, breath: float, belly: float) -> Coordinates:
    """Return the wall's (x, y) displacement at a point, and the point's depth in the cavity.

    The depth is 1 on the cavity's axis and 0 at its edge.
    """
    expansion = breath * (f32(1) + z * f32(0.003) * (f32(1) - f32(2) * belly))
    dx, dy = expansion * x * f32(0.0008), expansion * (y - f32(110)) * f32(0.0014)
    lateral = (x - dx) * f32(1 / CAVITY_RADII_MM[0])
    sagittal = (y - dy - f32(CAVITY_CENTRE_Y_MM)) * f32(1 / CAVITY_RADII_MM[1])
    return dx, dy, f32(1) - lateral * lateral - sagittal * sagittal


@compile_inline
def _compute_organ_weight(height: float, belly: float) -> float:
    """Return the relative motion of tissue `height` mm above the target; it peaks at the dome."""
    dome_offset = height - f32(45)
    inverse_range = f32(1 / 170) if dome_offset > 0 else f32(1 / 290) - belly * f32(0.001)
    return _compute_bell_weight(dome_offset * dome_offset * inverse_range * inverse_range)


@compile_inline
def _unpack_pose(pose: AnyArray) -> tuple[float, ...]:
    """Return `pose` as scalars, which the compiler can hoist out of loops."""
    return pose[0], pose[1], pose[2], pose[3], pose[4], pose[5], pose[6], pose[7], pose[8]


@compile_inline
def _map_point_to_rest(x: float, y: float, z: float, pose: tuple[float, ...]) -> Coordinates:
    bx, by, bz, shift_x, shift_y, shift_z, lag, pulse, belly = pose
    x, y, z = x - shift_x, y - shift_y, z - shift_z
    tx, ty, tz = f32(TARGET_MM[0]) + bx, f32(TARGET_MM[1]) + by, f32(TARGET_MM[2]) + bz
    wall_x, wall_y, depth = _compute_wall_motion(x, y, z, -bz, belly)
    target_wall_x, target_wall_y, target_depth = _compute_wall_motion(tx, ty, tz, -bz, belly)

    weight = _compute_organ_weight(z - tz, belly) * (f32(1) / _compute_organ_weight(f32(0), belly))
    slope = (x - tx) * (belly * f32(0.002) - f32(0.002)) + (y - ty) * f32(0.003)
    lag_term = (tz - z) * f32(0.01) * lag
    cardiac_term = (tx - x) * f32(0.003) * pulse
    dz = weight * (bz * (f32(1) + slope) + lag_term + cardiac_term) if depth > 0 else f32(0)

    transverse_weight = weight * max(depth, f32(0)) * (f32(1) / target_depth)
    ax, ay = x - f32(AORTA_MM[0]), y - f32(AORTA_MM[1])
    aorta_dilation = f32(0.08) * pulse * _compute_bell_weight((ax * ax + ay * ay) * f32(1 / 28**2))
    dx = wall_x + transverse_weight * (bx - target_wall_x) + aorta_dilation * ax
    dy = wall_y + transverse_weight * (by - target_wall_y) + aorta_dilation * ay
    return x - dx, y - dy, z - dz


@compile_kernel
def map_to_rest(points_mm: FloatArray, pose: FloatArray) -> FloatArray:
    """Return the rest positions of the tissue that lies at the (n, 3) `points_mm` in `pose`."""
    rest_mm = np.empty_like(points_mm)
    for i in range(len(points_mm)):
        x, y, z = _map_point_to_rest(
            points_mm[i, 0], points_mm[i, 1], points_mm[i, 2], _unpack_pose(pose)
        )
        rest_mm[i, 0], rest_mm[i, 1], rest_mm[i, 2] = x, y, z
    return rest_mm


@compile_kernel
def map_planes_to_rest(
    pose: Float32Array, origins_mm: Float32Array, steps_mm: Float32Array, rows: int, cols: int
) -> Float32Array:
    """Return the rest positions of parallel grids of `rows` × `cols` points in `pose`.

    Point (i, j) of a grid lies at `origin + i·steps_mm[0] + j·steps_mm[1]`, for each origin in
    `origins_mm`. The result has shape (3, origin count × `rows` × `cols`).
    """
    rest_mm, values = np.empty((3, len(origins_mm) * rows * cols), np.float32), _unpack_pose(pose)
    step = steps_mm[1, 0], steps_mm[1, 1], steps_mm[1, 2]
    for line in range(len(origins_mm) * rows):
        start = _compute_line_start(origins_mm[line // rows], steps_mm, line % rows)
        x, y, z = (rest_mm[0, line * cols :], rest_mm[1, line * cols :], rest_mm[2, line * cols :])
        for j in range(cols):
            x[j], y[j], z[j] = _map_sample_to_rest(start, step, j, values)
    return rest_mm


@compile_inline
def _compute_line_start(origin: Float32Array, steps: Float32Array, i: int) -> Coordinates:
    row = f32(i)
    return (
        origin[0] + row * steps[0, 0],
        origin[1] + row * steps[0, 1],
        origin[2] + row * steps[0, 2],
    )


@compile_inline
def _map_sample_to_rest(
    start: Coordinates, step: Coordinates, j: int, pose: tuple[float, ...]
) -> Coordinates:
    (x, y, z), col = start, f32(i32(j))
    return _map_point_to_rest(x + col * step[0], y + col * step[1], z + col * step[2], pose)


@compile_kernel
def map_to_pose(rest_mm: FloatArray, pose: FloatArray) -> FloatArray:
    """Return the positions in `pose` of the tissue with the (n, 3) rest positions `rest_mm`.

    This inverts `map_to_rest` by fixed-point iteration.
    """
    points_mm = rest_mm.copy()
    points, expected = points_mm.reshape(-1), rest_mm.ravel()
    for _ in range(100):
        actual, unconverged_count = map_to_rest(points_mm, pose).reshape(-1), 0
        for i in range(len(points)):
            points[i] += expected[i] - actual[i]
            unconverged_count += abs(expected[i] - actual[i]) >= 1e-6
        if not unconverged_count:
            break
    return points_mm


@compile_inline
def _locate_voxel(position: float, origin: float, size: int) -> tuple[int, float]:
    """Return the index of the voxel below `position`, and the fraction of a voxel beyond it.

    A position outside the volume is clamped to the nearest face.
    """
    position = min(max(position - f32(origin), f32(0)), f32(size - 1.001))
    voxel = i32(position)
    return voxel, position - f32(voxel)


@compile_inline
def _interpolate_pair(pair: int, fraction: float) -> float:
    """Interpolate by `fraction` from the lowest byte of `pair` to the second lowest."""
    low, high = f32(i32(pair & 255)), f32(i32((pair >> 8) & 255))
    return low + fraction * (high - low)


@compile_inline
def _load_pair(flat_voxels: AnyArray, offset: np.uint64) -> int:
    """Return the voxel at `offset` in the low byte, and the next along z in the high byte.

    This compiles to a single load.
    """
    return flat_voxels[offset] | (flat_voxels[offset + np.uint64(1)] << 8)


@compile_kernel
def sum_planes(
    voxels: AnyArray,
    poses: Float32Array,
    origins_mm: Float32Array,
    steps_mm: Float32Array,
    rows: int,
    cols: int,
) -> Float32Array:
    """Sample the deformed `voxels` on parallel planes and return their sum for each of `poses`.

    Sample (i, j) of a plane lies at `origin + i·steps_mm[0] + j·steps_mm[1]`, for each origin in
    `origins_mm`. The result has shape (pose count, `rows`, `cols`).

    Each line is located, loaded and interpolated in three separate loops, so that the first and the
    last vectorise. All poses and planes of a line are processed consecutively, while its voxels are
    in the cache.
    """
    sums, flat_voxels = np.zeros((len(poses), rows, cols), np.float32), voxels.reshape(-1)
    index = np.empty(cols, np.int32)
    near, far = np.empty(cols, np.uint32), np.empty(cols, np.uint32)
    fx, fy, fz = np.empty(cols, np.float32), np.empty(cols, np.float32), np.empty(cols, np.float32)
    nx, ny, nz = VOLUME_SHAPE
    next_y, next_x = np.uint64(nz), np.uint64(ny * nz)
    step = steps_mm[1, 0], steps_mm[1, 1], steps_mm[1, 2]
    for i in range(rows):
        for p in range(len(poses)):
            pose, line = _unpack_pose(poses[p]), sums[p, i]
            for origin in origins_mm:
                start = _compute_line_start(origin, steps_mm, i)
                for j in range(cols):
                    x, y, z = _map_sample_to_rest(start, step, j, pose)
                    vx, fx[j] = _locate_voxel(x, VOLUME_ORIGIN_MM[0], nx)
                    vy, fy[j] = _locate_voxel(y, VOLUME_ORIGIN_MM[1], ny)
                    vz, fz[j] = _locate_voxel(z, VOLUME_ORIGIN_MM[2], nz)
                    index[j] = (vx * ny + vy) * nz + vz
                for j in range(cols):
                    offset = np.uint64(np.uint32(index[j]))
                    near[j] = _load_pair(flat_voxels, offset) | (
                        _load_pair(flat_voxels, offset + next_y) << 16
                    )
                    far[j] = _load_pair(flat_voxels, offset + next_x) | (
                        _load_pair(flat_voxels, offset + next_x + next_y) << 16
                    )
                for j in range(cols):
                    a, b = (
                        _interpolate_pair(near[j], fz[j]),
                        _interpolate_pair(near[j] >> 16, fz[j]),
                    )
                    c, d = _interpolate_pair(far[j], fz[j]), _interpolate_pair(far[j] >> 16, fz[j])
                    a, c = a + fy[j] * (b - a), c + fy[j] * (d - c)
                    line[j] += a + fx[j] * (c - a)
    return sums
