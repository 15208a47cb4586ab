"""Compilation settings for numba kernels, and control of their threads.

numba's cache misses edits to callees in other files: delete `__pycache__` after changing a shared
one. The fast-math flags leave out "no NaNs" and "no infinities", so comparisons with those values
still work; `math.isfinite` does not.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import chain, starmap
from pathlib import Path
from typing import Any, SupportsFloat, cast

import numba
import numpy as np
from numba.core.caching import FunctionCache
from threadpoolctl import threadpool_limits

MAX_THREADS = 4  # more would mostly wait for the GIL
_FAST_MATH = {"arcp", "contract", "nsz", "reassoc"}

# 32-bit casts. A vector register holds twice as many; an uncast constant would promote to 64 bits.
f32 = cast(Callable[[SupportsFloat], float], np.float32)
i32 = cast(Callable[[float], int], np.int32)


class _BestEffortCache(FunctionCache):  # type: ignore[misc]
    """numba's disk cache, in which an I/O error such as a full disk is only a cache miss."""

    @contextmanager
    def _guard_against_spurious_io_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            # The index is saved first, and may now name a data file compiled from older source.
            with suppress(OSError):
                Path(self._cache_file._index_path).unlink()


def compile_kernel[Function: Callable[..., object]](function: Function) -> Function:
    """Compile `function` on its first call, releasing the GIL. Cache it on disk if possible."""
    dispatcher = numba.njit(nogil=True, fastmath=_FAST_MATH, error_model="numpy")(function)
    with suppress(RuntimeError):  # no cache directory is writable
        dispatcher._cache = _BestEffortCache(function)
    return dispatcher


def compile_inline[Function: Callable[..., object]](function: Function) -> Function:
    """Compile `function` for inlining into a kernel, so that the caller's loops vectorise."""
    return numba.njit(forceinline=True, fastmath=_FAST_MATH, error_model="numpy")(function)


def map_in_threads[Result](
    function: Callable[..., Result], *arguments: Iterable[Any]
) -> list[Result]:
    """Return `list(map(function, *arguments))`, computed on several threads.

    Use it for work that is mostly in kernels. `NUMBA_NUM_THREADS` limits the thread count.
    """
    calls = list(zip(*arguments, strict=True))
    chunk_size = math.ceil(len(calls) / min(numba.config.NUMBA_NUM_THREADS, MAX_THREADS))
    first_chunk, *other_chunks = (
        starmap(function, calls[i : i + chunk_size]) for i in range(0, len(calls), chunk_size)
    )
    with ThreadPoolExecutor() as executor:
        other_results: Iterable[list[Result]] = executor.map(list, other_chunks)
        return [*first_chunk, *chain.from_iterable(other_results)]


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Keep BLAS to one thread, as a context or a decorator.

    On small matrices, more threads only add stalls to the measured times.
    """
    import scipy.linalg  # noqa: F401  SciPy's own BLAS must be loaded to be limited

    with threadpool_limits(1, "blas"):
        yield
