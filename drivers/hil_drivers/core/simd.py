"""A SIMD multiply-add, for kernels whose loops are too short for the compiler to vectorise."""

from collections.abc import Callable
from typing import Any, cast

from llvmlite import ir
from numba import float32, intp
from numba.extending import intrinsic

from hil_drivers.core.arrays import Float32Array

SimdVector = tuple[float, ...]  # single precision, kept in one register


def _define_add_scaled(
    typing_context: Any, sums: Any, weight: Any, values: Any, offset: Any
) -> Any:
    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        total, scale, array, index = arguments
        vector = ir.VectorType(ir.FloatType(), sums.count)
        pointer = builder.gep(context.make_array(values)(context, builder, array).data, [index])
        loaded = builder.load(builder.bitcast(pointer, vector.as_pointer()), align=4)
        lanes = list(enumerate(map(ir.IntType(32), range(sums.count))))
        scales = before = vector(None)
        for i, lane in lanes:
            scales = builder.insert_element(scales, scale, lane)
            before = builder.insert_element(before, builder.extract_value(total, i), lane)
        after = builder.fadd(before, builder.fmul(scales, loaded))
        for i, lane in lanes:
            total = builder.insert_value(total, builder.extract_element(after, lane), i)
        return total

    is_supported = sums.dtype == values.dtype == float32 and values.layout == "C"
    return (sums(sums, float32, values, intp), generate_code) if is_supported else None


# Called as (sums, weight, values, offset), it returns sums + weight * values.flat[offset:][:n],
# where n is len(sums).
add_scaled = cast(
    Callable[[SimdVector, float, Float32Array, int], SimdVector], intrinsic(_define_add_scaled)
)
