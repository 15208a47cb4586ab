"""All tuning of the garbage collector, whose passes over numba's tables are slow."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pkgutil import resolve_name

RAISED_THRESHOLDS = 200_000, 1, 1  # not disabled: compiling leaves hundreds of megabytes in cycles


@contextmanager
def raise_gc_threshold() -> Iterator[None]:
    """Collect less often inside the context, in which kernels are loaded or compiled."""
    previous = gc.get_threshold()
    gc.set_threshold(*RAISED_THRESHOLDS)
    try:
        yield
    finally:
        gc.set_threshold(*previous)


@contextmanager
def freeze_objects() -> Iterator[None]:
    """Exclude all existing objects from collections inside the context, which keeps those short."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def collect_garbage(freeze_survivors: bool = False) -> None:
    """Free a finished run, whose arrays are held by reference cycles.

    With `freeze_survivors`, what remains is excluded from later collections.
    """
    gc.collect()
    if freeze_survivors:
        gc.freeze()


def preload_api(*names: str) -> None:
    """Import the public `names` of hil without collections, and exclude them from later ones.

    The libraries live until the process ends, and scanning them costs a tenth of a short run.
    """
    if gc.get_freeze_count():
        return
    gc.disable()
    try:
        for name in names:
            resolve_name(f"hil:{name}")
        gc.freeze()
    finally:
        gc.enable()
