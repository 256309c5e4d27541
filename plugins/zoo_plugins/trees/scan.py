"""The two inner loops of the split search, on all lanes of a histogram at once.

LLVM does not vectorise a prefix sum or an argmax automatically, so they are written in its generic vector
instructions, which it lowers for the host CPU.
"""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from zoo_plugins.trees.records import LANES

INT64_VECTOR = ir.VectorType(ir.IntType(64), LANES)
INT32_VECTOR = ir.VectorType(ir.IntType(32), LANES)
FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANES)


def _get_vector_pointer(context: Any, builder: Any, array_type: Any, array: Any, vector_type: Any) -> Any:
    return builder.bitcast(context.make_array(array_type)(context, builder, array).data, vector_type.as_pointer())


def _broadcast_scalar(builder: Any, scalar: Any) -> Any:
    vector = builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(vector, vector, INT32_VECTOR(None))


def _define_prefix_sums(context: Any, histogram: Any, cumulative: Any, bin_count: Any) -> Any:
    """Write each lane's prefix sums over `bin_count` bins to `cumulative`, and zero `histogram`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source = _get_vector_pointer(context, builder, signature.args[0], arguments[0], INT64_VECTOR)
        target = _get_vector_pointer(context, builder, signature.args[1], arguments[1], INT64_VECTOR)
        total = cgutils.alloca_once_value(builder, INT64_VECTOR(None))
        with cgutils.for_range(builder, arguments[2]) as loop:
            address = builder.gep(source, [loop.index])
            builder.store(builder.add(builder.load(total), builder.load(address, align=8)), total)
            builder.store(builder.load(total), builder.gep(target, [loop.index]), align=8)
            builder.store(INT64_VECTOR(None), address, align=8)

    return numba.void(histogram, cumulative, numba.int64), generate_code


def _emit_score_terms(builder: Any, sums: Any, prior: Any, l2: Any, min_hessian: Any) -> tuple[Any, Any, Any]:
    """Return (G - `prior` H)², H + `l2`, and whether H >= `min_hessian`, for the packed `sums` of one side."""
    g = builder.sitofp(builder.trunc(builder.ashr(sums, INT64_VECTOR([32] * LANES)), INT32_VECTOR), FLOAT_VECTOR)
    h = builder.sitofp(builder.trunc(sums, INT32_VECTOR), FLOAT_VECTOR)
    residual = builder.fsub(g, builder.fmul(prior, h))
    return builder.fmul(residual, residual), builder.fadd(h, l2), builder.fcmp_ordered(">=", h, min_hessian)


def _define_best_cuts(
    context: Any, left_sums: Any, candidate_count: Any, shift: Any, node_sums: Any, constants: Any, best: Any
) -> Any:
    """For each lane, find the best of `candidate_count` `left_sums`. A `shift` of 1 subtracts the missing bin's.

    `constants` is (prior, l2, minimum Hessian of a side). `best`, float32 (2, LANES), receives the summed score of the
    two sides, which is 0 if no candidate is valid, and the candidate's index.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        candidates = _get_vector_pointer(context, builder, signature.args[0], arguments[0], INT64_VECTOR)
        candidate_count, shift, node_sums = arguments[1:4]
        constants = [_broadcast_scalar(builder, value) for value in cgutils.unpack_tuple(builder, arguments[4])]
        is_shifted = cgutils.is_not_null(builder, shift)
        missing_sums = builder.select(is_shifted, builder.load(candidates, align=8), INT64_VECTOR(None))
        best_score = cgutils.alloca_once_value(builder, FLOAT_VECTOR(None))
        best_index = cgutils.alloca_once_value(builder, FLOAT_VECTOR(None))
        with cgutils.for_range(builder, candidate_count) as loop:
            left = builder.sub(builder.load(builder.gep(candidates, [loop.index]), align=8), missing_sums)
            a, b, is_left_valid = _emit_score_terms(builder, left, *constants)
            right = builder.sub(_broadcast_scalar(builder, node_sums), left)
            c, d, is_right_valid = _emit_score_terms(builder, right, *constants)
            score = builder.fdiv(builder.fadd(builder.fmul(a, d), builder.fmul(c, b)), builder.fmul(b, d))  # a/b + c/d
            score = builder.select(builder.and_(is_left_valid, is_right_valid), score, FLOAT_VECTOR(None))
            is_better = builder.fcmp_ordered(">", score, builder.load(best_score))
            index = _broadcast_scalar(builder, builder.sitofp(loop.index, ir.FloatType()))
            builder.store(builder.select(is_better, score, builder.load(best_score)), best_score)
            builder.store(builder.select(is_better, index, builder.load(best_index)), best_index)
        output = _get_vector_pointer(context, builder, signature.args[5], arguments[5], FLOAT_VECTOR)
        builder.store(builder.load(best_score), cgutils.gep(builder, output, 0), align=4)
        builder.store(builder.load(best_index), cgutils.gep(builder, output, 1), align=4)

    constants_type = numba.types.UniTuple(numba.float32, 3)
    return numba.void(left_sums, numba.int64, numba.int64, numba.int64, constants_type, best), generate_code


compute_prefix_sums = intrinsic(_define_prefix_sums)
find_best_cuts = intrinsic(_define_best_cuts)
