"""Time the leaf fit for 80 leaf pairs, and compare it with a published fit and a plain NumPy one.

python benchmarks/leaf_fit.py
"""

from functools import partial
from timeit import repeat

import numpy as np
from common import print_header, print_row

from hil.metrics.mlc.apertures import ApertureSeries, compute_mismatch
from hil_controllers.mlc.leaf_fitting import fit_leaves
from hil_drivers.core.jit import limit_blas_threads
from hil_drivers.geometry.aperture import Aperture
from hil_simulators.devices.mlc_options import MlcMachineOptions

PUBLISHED_FIT_US = 226  # measured on another computer
LIMITS = MlcMachineOptions(preset="agility", min_gap_mm=0).build_limits()
SHIFT_MM = np.array([3.2, 1.3])
OPEN_JAWS_MM = np.array([[-200.0, 200], [-200, 200]])


def fit_leaves_with_numpy(aperture, shift_mm, jaws_mm, limits):
    """Return (bank, pair) leaf positions in mm for `aperture` translated by `shift_mm`.

    Each pair of `limits` opens its best interval of 0.5 mm cells within `jaws_mm`. The minimum
    gap, the travel limits, tie-breaking and the parking of closed pairs are ignored.
    """
    aperture = aperture.translate_by(shift_mm)
    cell_edges_mm = np.arange(jaws_mm[0, 0], jaws_mm[0, 1], 0.5)
    low_mm, high_mm = aperture.spans_mm[..., None]
    boundaries_mm = np.clip(limits.boundaries_mm, *jaws_mm[1])
    overlaps_mm = np.diff(
        np.clip(aperture.edges_mm, boundaries_mm[:-1, None], boundaries_mm[1:, None])
    )
    open_mm = overlaps_mm @ ((low_mm < cell_edges_mm + 0.25) & (cell_edges_mm + 0.25 < high_mm))
    gains = 2 * open_mm - np.diff(boundaries_mm)[:, None]
    prefix_sums = gains.cumsum(axis=1) - gains
    end_indices = (prefix_sums - np.minimum.accumulate(prefix_sums, axis=1)).argmax(axis=1)
    is_before_end = np.arange(len(cell_edges_mm)) <= end_indices[:, None]
    start_indices = np.where(is_before_end, prefix_sums, np.inf).argmin(axis=1)
    return cell_edges_mm[[start_indices, end_indices]]


def iter_cases():
    """Yield the label, the aperture and the jaw positions in mm of each table row."""
    angles = np.linspace(0, 2 * np.pi, 48, endpoint=False)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])[None]
    leaves_mm = np.random.default_rng(0).normal([[-20], [20]], 8, (2, 80))
    plan_aperture = Aperture.from_leaves(LIMITS.boundaries_mm, leaves_mm, OPEN_JAWS_MM)
    yield "30 mm target, 5 mm margin", Aperture.from_outline(15 * circle, 5), OPEN_JAWS_MM * 0.15
    yield "Plan with 80 pairs open", plan_aperture, OPEN_JAWS_MM
    yield "Contour over all 80 pairs", Aperture.from_outline(190 * circle, 5), OPEN_JAWS_MM


def measure_fit(fit_function, aperture, jaws_mm):
    """Return the median time in µs and exposure error in mm² of `fit_function` on `aperture`."""
    run_fit = partial(fit_function, aperture, SHIFT_MM, jaws_mm, LIMITS)
    fitted = ApertureSeries(LIMITS.boundaries_mm, run_fit()[None], jaws_mm[None])
    underexposed_mm2, overexposed_mm2, _ = compute_mismatch(fitted, aperture, SHIFT_MM[None])
    time_us = 1e6 * np.median(repeat(run_fit, number=20, repeat=15)) / 20
    return time_us, underexposed_mm2[0] + overexposed_mm2[0]


@limit_blas_threads()
def main():
    """Print the time and the exposure error of both fits for each aperture."""
    print_header(
        "Aperture",
        "Time, µs",
        "Relative to the published fit",
        "Relative to NumPy",
        "Exposure error, mm²",
        "NumPy's exposure error, mm²",
    )
    for label, *case in iter_cases():
        time_us, error_mm2 = measure_fit(fit_leaves, *case)
        numpy_us, numpy_error_mm2 = measure_fit(fit_leaves_with_numpy, *case)
        ratios = f"{time_us / PUBLISHED_FIT_US:.3f}", f"{time_us / numpy_us:.3f}"
        print_row(label, f"{time_us:.1f}", *ratios, f"{error_mm2:.1f}", f"{numpy_error_mm2:.1f}")


if __name__ == "__main__":
    main()
