"""Operations on 64 rows at once, whose truth values are the bits of one word."""

from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic

from zoo.vectors import lower_intrinsic

WORD_BITS = 64
_BYTES = ir.VectorType(ir.IntType(8), WORD_BITS)
_FLOATS = ir.VectorType(ir.FloatType(), WORD_BITS)
_FLAGS = ir.VectorType(ir.IntType(1), WORD_BITS)


def _broadcast_scalar(builder: Any, vector_type: Any, scalar: Any) -> Any:
    vector = builder.insert_element(vector_type(ir.Undefined), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), WORD_BITS)(None))


@intrinsic
def compare_bins(_: Any, bins: Any, start: Any, shift: Any, cut: Any) -> Any:
    """Return the word whose bit i is `uint8(bins.flat[start + i] - shift) > cut`."""

    def build(builder: Any, data: Any, start: Any, shift: Any, cut: Any) -> Any:
        values = builder.load(builder.bitcast(builder.gep(data, [start]), _BYTES.as_pointer()), align=1)
        shifted = builder.sub(values, _broadcast_scalar(builder, _BYTES, shift))
        flags = builder.icmp_unsigned(">", shifted, _broadcast_scalar(builder, _BYTES, cut))
        return builder.bitcast(flags, ir.IntType(WORD_BITS))

    return lower_intrinsic(numba.uint64(bins, numba.int64, numba.uint8, numba.uint8), build)


@intrinsic
def add_masked(_: Any, totals: Any, mask: Any, value: Any) -> Any:
    """Add `value` to each float32 `totals[i]` for which bit i of `mask` is set."""

    def build(builder: Any, data: Any, mask: Any, value: Any) -> Any:
        pointer = builder.bitcast(data, _FLOATS.as_pointer())
        current = builder.load(pointer, align=4)
        added = builder.fadd(current, _broadcast_scalar(builder, _FLOATS, value))
        builder.store(builder.select(builder.bitcast(mask, _FLAGS), added, current), pointer, align=4)

    return lower_intrinsic(numba.void(totals, numba.uint64, numba.float32), build)


@intrinsic
def count_trailing_zeros(_: Any, word: Any) -> Any:
    """Return the index of the lowest set bit of the nonzero `word`."""
    return lower_intrinsic(numba.uint64(numba.uint64), lambda builder, word: builder.cttz(word, ir.IntType(1)(1)))
