"""The statistics that metrics have in common."""

import numpy as np

from hil.recording.result import Metrics
from hil_drivers.core.arrays import FloatArray


def compute_percentiles(name: str, values: FloatArray, *percentiles: int) -> Metrics:
    """Return `NAME_pN` for each of `percentiles` of the finite `values`, and `NAME_max`."""
    if not (values := values[np.isfinite(values)]).size:
        return {}
    metrics = {f"{name}_p{p}": float(np.percentile(values, p)) for p in percentiles}
    return metrics | {f"{name}_max": float(values.max())}


def compute_rms(values: FloatArray) -> float:
    """Return the root mean square of `values`."""
    return float(np.sqrt(np.mean(values**2)))
