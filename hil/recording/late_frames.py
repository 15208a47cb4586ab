"""Describe the fraction of the frames that exceeded the latency limit."""

from collections.abc import Mapping

FRACTION_METRIC = "latency_over_limit_fraction"


def format_late_fraction(
    fraction: float, ci95: tuple[float, float], table_row_count: float | None
) -> str:
    """Return a sentence with the `fraction` of late frames and its interval `ci95`.

    `table_row_count` is that of the measured table that widened the interval, or None.
    """
    text = (
        f"Over the latency limit: {100 * fraction:.2f} % of the frames "
        f"(95 % CI {100 * ci95[0]:.2f} % to {100 * ci95[1]:.2f} %)."
    )
    if table_row_count:
        text += (
            f" The interval rests on a measured table of {table_row_count:.0f} row(s); "
            "measure more frames to narrow it."
        )
    return text


def list_late_frame_highlights(metrics: Mapping[str, float], on_wall_clock: bool) -> list[str]:
    """Return the sentence on the late frames in a run's `metrics`, or no sentence.

    There is one if a frame was late, a stage's delay has a tail, or the run was `on_wall_clock`.
    """
    fraction = metrics.get(FRACTION_METRIC)
    if fraction is None or not (fraction or on_wall_clock or "latency_unbounded_stages" in metrics):
        return []
    ci95 = metrics[f"{FRACTION_METRIC}_ci95_low"], metrics[f"{FRACTION_METRIC}_ci95_high"]
    return [format_late_fraction(fraction, ci95, metrics.get(f"{FRACTION_METRIC}_table_rows"))]
