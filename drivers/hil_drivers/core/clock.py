"""Time units. Time is an integer count of nanoseconds, so 50 + 10 + 20 ms is exactly 80 ms."""

US = 1_000
MS = 1_000 * US
SECOND = 1_000 * MS


def ms_to_ns(milliseconds: float) -> int:
    """Convert `milliseconds` to the nearest integer number of nanoseconds."""
    return round(milliseconds * MS)


def seconds_to_ns(seconds: float) -> int:
    """Convert `seconds` to the nearest integer number of nanoseconds."""
    return round(seconds * SECOND)


def compute_next_update_ns(ready_ns: int, period_ns: int, reference_update_ns: int = 0) -> int:
    """Return the time of a device's first update at or after `ready_ns`.

    The device updates every `period_ns`, and one of its updates is at `reference_update_ns`.
    """
    return ready_ns + (reference_update_ns - ready_ns) % period_ns
