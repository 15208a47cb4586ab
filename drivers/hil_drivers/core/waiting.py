"""Timed waits that end on time on Windows too."""

import sys
import time
from collections.abc import Callable

# Windows ends a timed wait on a lock or a socket at its next timer tick, up to 15.6 ms late.
# `time.sleep` uses a high-resolution timer there.
TIMEOUT_OVERRUN_S = 0.016 if sys.platform == "win32" else 0.0
POLL_INTERVAL_S = 0.00025


def wait_briefly[Result](wait: Callable[[float], Result], timeout_s: float) -> Result:
    """Return the result of `wait`, which blocks for a given time in s, within `timeout_s`.

    A false result means that nothing happened. It may come early, so call this in a loop. Where
    `wait` could overrun `timeout_s`, it is polled instead.
    """
    if timeout_s >= TIMEOUT_OVERRUN_S:
        return wait(timeout_s - TIMEOUT_OVERRUN_S)
    if not (result := wait(0)):
        time.sleep(min(timeout_s, POLL_INTERVAL_S))
    return result
