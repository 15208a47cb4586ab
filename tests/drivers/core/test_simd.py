import numpy as np
from numba import njit

from hil_drivers.core.simd import add_scaled


def test_add_scaled_reads_from_unaligned_offset():
    values, sums = np.arange(12, dtype="f4").reshape(3, 4), tuple(np.array([1, 2, 3], "f4"))
    assert njit(lambda *arguments: add_scaled(*arguments))(sums, 0.5, values, 7) == (4.5, 6, 7.5)
