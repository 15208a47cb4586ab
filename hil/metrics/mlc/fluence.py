"""Fluence: MU-weighted apertures summed in the target's frame. It is not dose: no penumbra."""

import numpy as np

from hil.metrics.mlc.apertures import (
    ApertureSeries,
    allocate_strips,
    fill_strips,
    to_aperture_series,
    validate_array,
)
from hil_drivers.core.arrays import FloatArray
from hil_drivers.core.jit import compile_inline, compile_kernel
from hil_drivers.geometry.aperture import Aperture


class FluenceAccumulator:
    """A fluence map of (across, along) pixels, each with the mean MU over its area."""

    def __init__(self, bounds_mm: FloatArray, pixel_mm: float = 0.5) -> None:
        """Create an empty map of `pixel_mm` pixels over `bounds_mm`, which is (2, 2) like jaws.

        The bounds are rounded outwards to a whole number of pixels from the beam axis.
        """
        low, high = validate_array(bounds_mm, (2, 2)).T / pixel_mm
        low, high = np.floor(low), np.ceil(high)
        if not (pixel_mm > 0 and (high > low).all()):
            raise ValueError(
                "`pixel_mm` and the area of `bounds_mm` must be positive, "
                f"got {pixel_mm} and {bounds_mm}"
            )
        self.pixel_mm, self.bounds_mm = float(pixel_mm), np.column_stack([low, high]) * pixel_mm
        columns, rows = (high - low).astype(int)
        # The map's finite differences along both axes.
        self._differences = np.zeros((rows + 2, columns + 2))

    def add_apertures(
        self,
        apertures: Aperture | ApertureSeries,
        mu: FloatArray,
        target_shifts_mm: FloatArray | None = None,
    ) -> None:
        """Add the (t,) `mu` delivered through `apertures` at each of t samples.

        `target_shifts_mm` is the target's (t, 2) displacement, zero by default.
        """
        mu = validate_array(mu, (len(mu),))
        if target_shifts_mm is None:
            mu = mu.sum(keepdims=True) if isinstance(apertures, Aperture) else mu
            target_shifts_mm = np.zeros((len(mu), 2))
        shifts = -validate_array(target_shifts_mm, (len(mu), 2)) - self.bounds_mm[:, 0]
        apertures = to_aperture_series(apertures, len(mu))
        _accumulate_fluence(self._differences, apertures, mu, shifts, self.pixel_mm)

    def compute_map_mu(self) -> FloatArray:
        """Return the accumulated (across, along) fluence map in MU."""
        return np.maximum(self._differences.cumsum(axis=0).cumsum(axis=1)[:-2, :-2], 0)


@compile_kernel
def _accumulate_fluence(
    differences: FloatArray,
    series: ApertureSeries,
    mu: FloatArray,
    shifts: FloatArray,
    pixel_mm: float,
) -> None:
    """Add each sample of `series` to `differences`, weighted by `mu` and moved by `shifts`."""
    edges, spans = allocate_strips(series)
    rows, columns = differences.shape[0] - 2, differences.shape[1] - 2
    for t in range(len(mu)):
        if mu[t] == 0:
            continue
        fill_strips(series, t, (shifts[t, 0], shifts[t, 1]), edges, spans)
        for k in range(len(edges) - 1):
            if spans[1, k] > spans[0, k] and edges[k + 1] > edges[k]:
                left = _to_grid_position(spans[0, k] / pixel_mm, columns)
                right = _to_grid_position(spans[1, k] / pixel_mm, columns)
                _add_edge(
                    differences, _to_grid_position(edges[k] / pixel_mm, rows), left, right, mu[t]
                )
                _add_edge(
                    differences,
                    _to_grid_position(edges[k + 1] / pixel_mm, rows),
                    left,
                    right,
                    -mu[t],
                )


GridPosition = tuple[np.uint32, float]  # a pixel index, and the fractional offset within that pixel


@compile_inline
def _to_grid_position(position_px: float, size: int) -> GridPosition:
    """Clamp `position_px` to [0, `size`], and split it into its integer and fractional parts."""
    position_px = min(max(position_px, 0.0), size)
    return np.uint32(position_px), position_px - np.uint32(position_px)


@compile_inline
def _add_edge(
    differences: FloatArray, row: GridPosition, left: GridPosition, right: GridPosition, mu: float
) -> None:
    """Add `mu` to the map above `row`, between the columns `left` and `right`."""
    _add_corner(differences, row, left, mu)
    _add_corner(differences, row, right, -mu)


@compile_inline
def _add_corner(
    differences: FloatArray, row: GridPosition, column: GridPosition, mu: float
) -> None:
    """Add `mu` to `differences`, split bilinearly over the pixels around (`row`, `column`)."""
    (i, up), (j, right), one = row, column, np.uint32(1)
    differences[i, j] += mu * (1 - up) * (1 - right)
    differences[i, j + one] += mu * (1 - up) * right
    differences[i + one, j] += mu * up * (1 - right)
    differences[i + one, j + one] += mu * up * right
