"""Image operations. A flow is (2, row, col) in pixels, from the reference to the frame."""

import numpy as np

from hil_drivers.core.arrays import AnyArray, Float32Array, FloatArray
from hil_drivers.core.jit import compile_inline, compile_kernel, f32, i32

CONTRAST_LEVEL_COUNT = 4
# Fraction of the image mean; it limits the gain in dark regions, which are mostly noise.
BRIGHTNESS_FLOOR_FRACTION = 0.5
ContrastPyramid = tuple[Float32Array, Float32Array, Float32Array, Float32Array]


@compile_inline
def _split_position(position: float, size: int) -> tuple[int, float]:
    """Return the pixel index and fractional part of `position`, clamped to `size` pixels."""
    position = min(position, f32(size) - f32(1.001)) if position > 0 else f32(0)  # NaN maps to 0
    pixel = i32(position)
    return pixel, position - f32(pixel)


@compile_kernel
def sample_bilinear(
    image: Float32Array, rows: Float32Array, cols: Float32Array, out: Float32Array
) -> None:
    """Interpolate `image` at `len(out)` points into `out`, overwriting `rows` and `cols`.

    Indices are computed in a separate loop because it vectorises, and the pixel reads do not.
    """
    flat, index, width = image.reshape(-1), out.view(np.uint32), image.shape[1]
    for i in range(len(out)):
        top, rows[i] = _split_position(rows[i], image.shape[0])
        left, cols[i] = _split_position(cols[i], width)
        index[i] = top * width + left
    right, below = np.uint64(1), np.uint64(width)
    for i in range(len(out)):
        offset = np.uint64(index[i])
        left_value = flat[offset] + rows[i] * (flat[offset + below] - flat[offset])
        right_value = flat[offset + right] + rows[i] * (
            flat[offset + below + right] - flat[offset + right]
        )
        out[i] = left_value + cols[i] * (right_value - left_value)


def compute_magnitude(image: AnyArray) -> Float32Array:
    """Return `image` as contiguous float32, taking the magnitude if it is complex."""
    return np.ascontiguousarray(np.abs(image) if image.dtype.kind == "c" else image, np.float32)


@compile_kernel
def warp_image(image: Float32Array, flow: Float32Array) -> Float32Array:
    """Return `image` resampled onto the reference grid by `flow`."""
    out, positions = np.empty_like(image), flow.copy()
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            positions[0, i, j] += f32(i)
            positions[1, i, j] += f32(i32(j))
        sample_bilinear(image, positions[0, i], positions[1, i], out[i])
    return out


@compile_kernel
def downsample_image(image: Float32Array) -> Float32Array:
    """Smooth `image` with a 1-2-1 kernel and keep the even pixels, so coordinates halve exactly."""
    rows, cols = image.shape
    out = np.empty(((rows + 1) // 2, (cols + 1) // 2), np.float32)
    padded = np.empty(cols + 2, np.float32)
    for i in range(out.shape[0]):
        above, middle, below = (
            image[max(2 * i - 1, 0)],
            image[2 * i],
            image[min(2 * i + 1, rows - 1)],
        )
        for j in range(cols):
            padded[j + 1] = above[j] + f32(2) * middle[j] + below[j]
        padded[0], padded[-1] = padded[1], padded[-2]
        line = out[i]
        for j in range(len(line)):
            line[j] = (padded[2 * j] + f32(2) * padded[2 * j + 1] + padded[2 * j + 2]) * f32(1 / 16)
    return out


@compile_kernel
def upsample_image(image: Float32Array, rows: int, cols: int) -> Float32Array:
    """Interpolate a downsampled `image` back to its original size of `rows` by `cols`."""
    widened = np.empty((len(image), 2 * image.shape[1]), np.float32)
    source, target = image.reshape(-1), widened.reshape(-1)
    for j in range(len(source) - 1):  # one loop over all rows; row ends are corrected below
        target[2 * j] = source[j]
        target[2 * j + 1] = (source[j] + source[j + 1]) * f32(0.5)
    for i in range(len(image)):
        widened[i, -1] = widened[i, -2] = image[i, -1]
    out = np.empty((rows, cols), np.float32)
    for i in range(rows):
        above, below = i // 2, min((i + 1) // 2, len(image) - 1)
        for j in range(cols):
            out[i, j] = (widened[above, j] + widened[below, j]) * f32(0.5)
    return out


@compile_kernel
def compute_gradient(image: Float32Array) -> Float32Array:
    """Return the (2, row, col) central differences of `image`, which are 0 at the border."""
    out = np.zeros((2, image.shape[0], image.shape[1]), np.float32)
    for i in range(1, image.shape[0] - 1):
        for j in range(image.shape[1] - 2):
            out[0, i, j + 1] = (image[i + 1, j + 1] - image[i - 1, j + 1]) * f32(0.5)
            out[1, i, j + 1] = (image[i, j + 2] - image[i, j]) * f32(0.5)
    return out


def build_pyramid(image: Float32Array, level_count: int) -> list[Float32Array]:
    """Return `level_count` images, finest first: `image` and its successive downsamplings."""
    images = [image]
    for _ in range(level_count - 1):
        images.append(downsample_image(images[-1]))
    return images


def sample_flow(flow: Float32Array, points_px: AnyArray) -> Float32Array:
    """Return the (n, 2) values of `flow` at the (n, 2) `points_px`."""
    out = np.empty((2, len(points_px)), np.float32)
    for component, values in zip(flow, out, strict=True):
        rows, cols = np.array(points_px.T, np.float32, order="C")
        sample_bilinear(component, rows, cols, values)
    return out.T


def build_flow_pyramid(flows: Float32Array, level_count: int) -> list[Float32Array]:
    """Return the (n, 2, row, col) `flows` at `level_count` resolutions, finest first.

    Each level's displacements are in its own pixels.
    """
    stacks = [flows]
    for _ in range(level_count - 1):
        stacks.append(
            np.array([[downsample_image(component) for component in flow] for flow in stacks[-1]])
            / 2
        )
    return stacks


def upsample_flow(flow: Float32Array, rows: int, cols: int) -> Float32Array:
    """Return `flow` at twice the resolution, `rows` by `cols`, in the finer grid's pixels."""
    return 2 * np.stack([upsample_image(component, rows, cols) for component in flow])


def build_pixel_grid(shape: tuple[int, ...]) -> Float32Array:
    """Return the (row, col) coordinates of every pixel of an image of `shape`, as (n, 2)."""
    return np.indices(shape, np.float32).reshape(2, -1).T


def compute_nearest_distances_mm(
    grid_px: Float32Array, points_px: FloatArray, pixel_mm: FloatArray
) -> FloatArray:
    """Return the distance in mm from each of `grid_px` to the nearest of `points_px`.

    `pixel_mm` is the (row, col) pixel size.
    """
    nearest_mm2 = np.full(len(grid_px), np.inf)
    for point_px in points_px:
        np.minimum(nearest_mm2, (grid_px - point_px) ** 2 @ pixel_mm**2, out=nearest_mm2)
    return np.sqrt(nearest_mm2)


def map_points_to_reference(flow: Float32Array, points_px: AnyArray) -> AnyArray:
    """Return the (n, 2) points of the reference that `flow` maps to `points_px`."""
    origins_px = points_px
    for _ in range(12):  # half steps converge even where the flow stretches the image
        origins_px = (origins_px + points_px - sample_flow(flow, origins_px)) / 2
    return origins_px


def invert_flow(flow: Float32Array) -> Float32Array:
    """Return the inverse of `flow`: from the frame to the reference, on the frame's grid."""
    grid_px = build_pixel_grid(flow.shape[1:])
    return np.array(
        (map_points_to_reference(flow, grid_px) - grid_px).T, np.float32, order="C"
    ).reshape(flow.shape)


def warp_flows(flows: Float32Array, warping_flow: Float32Array) -> Float32Array:
    """Return the (n, 2, row, col) `flows` with each component resampled by `warping_flow`."""
    return np.array([[warp_image(component, warping_flow) for component in flow] for flow in flows])


@compile_kernel
def build_contrast_pyramid(image: Float32Array) -> ContrastPyramid:
    """Return the local contrast of `image` at four resolutions, finest first.

    Local contrast is a pixel's difference from its local mean, divided by the local brightness. It
    is invariant to coil shading, intensity scale and flicker.
    """
    half = downsample_image(image)
    quarter = downsample_image(half)
    eighth = downsample_image(quarter)
    sixteenth = downsample_image(eighth)
    brightness_floor = f32(BRIGHTNESS_FLOOR_FRACTION * eighth.sum() / eighth.size + 1e-30)
    return (
        # Narrowest band: least affected by heating.
        _compute_local_contrast(image, half, brightness_floor),
        _compute_local_contrast(half, upsample_image(eighth, *quarter.shape), brightness_floor),
        _compute_local_contrast(
            quarter, upsample_image(sixteenth, *eighth.shape), brightness_floor
        ),
        _compute_local_contrast(
            eighth, upsample_image(downsample_image(sixteenth), *sixteenth.shape), brightness_floor
        ),
    )


@compile_kernel
def _compute_local_contrast(
    image: Float32Array, downsampled: Float32Array, brightness_floor: float
) -> Float32Array:
    contrast = upsample_image(downsampled, image.shape[0], image.shape[1])
    pixels, local_means = image.reshape(-1), contrast.reshape(-1)
    for i in range(len(pixels)):
        brightness = (pixels[i] + local_means[i]) * f32(0.5) + brightness_floor
        local_means[i] = (pixels[i] - local_means[i]) / brightness
    return contrast
