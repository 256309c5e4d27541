"""SIMD vectors of 16 float32, for kernels whose loops LLVM does not vectorise automatically.

The functions emit generic LLVM vector instructions, which LLVM lowers for the host CPU, so a kernel needs no scalar
fallback. They can be called only inside kernels; import them by name. Vectors support elementwise `+`, `-`, `*` and
`/`. Arrays must be C-contiguous, take flat indices, and are not bounds-checked. A *tile* is a tuple of four vectors,
read as a 4 x 4 matrix whose entries are *quads* of four lanes.
"""

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from zoo_featurestore.runtime.jit import kernel

__all__ = ["LANES", "Vector", "clip", "fma", "inline_kernel", "load", "reduce_sum", "rsqrt", "splat", "sqrt", "store"]

LANES = 16
Vector = Any  # for annotations
Tile = tuple[Vector, Vector, Vector, Vector]

_INT32 = ir.IntType(32)
_FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_PAIR_VECTOR = ir.VectorType(ir.DoubleType(), LANES // 2)  # each element holds the bits of two float32


class _VectorType(types.Type):
    """The Numba type of LLVM's `<16 x float>`."""


register_model(_VectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _FLOAT_VECTOR))
_vector = _VectorType("Vector")
_tile = types.UniTuple(_vector, 4)


def inline_kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` for inlining into kernels. It may take vectors, cannot allocate, and has no Python wrapper."""
    return kernel(
        function, forceinline=True, cache=False, no_cpython_wrapper=True, no_cfunc_wrapper=True, allocates=False
    )


def lower_intrinsic(signature: Any, build: Callable[..., Any]) -> Any:
    """Return the (signature, code generator) pair of a Numba intrinsic, or None if an array is not C-contiguous.

    `build(builder, *arguments)` emits the instructions. It receives each array as a pointer to its first element, and
    returns a list where `signature` returns a tuple.
    """
    if any(isinstance(numba_type, types.Array) and numba_type.layout != "C" for numba_type in signature.args):
        return None

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = []
        for numba_type, argument in zip(signature.args, arguments, strict=True):
            if isinstance(numba_type, types.Array):
                argument = context.make_array(numba_type)(context, builder, argument).data
            values.append(argument)
        result = build(builder, *values)
        if isinstance(result, list):
            return context.make_tuple(builder, signature.return_type, result)
        return context.get_dummy_value() if signature.return_type == types.void else result

    return signature, generate_code


def _call_llvm(builder: Any, name: str, *arguments: Any) -> Any:
    """Call the LLVM intrinsic `name`, which returns the type of its first argument."""
    function_type = ir.FunctionType(arguments[0].type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}"), arguments)


def _shuffle_lanes(builder: Any, a: Any, b: Any, lanes: Iterable[int]) -> Any:
    """Select `lanes` from the concatenation of `a` (0 to 15) and `b` (16 to 31)."""
    mask = list(lanes)
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(_INT32, len(mask)), mask))


def _shuffle_quads(builder: Any, a: Any, b: Any, quads: Iterable[int]) -> Any:
    """Select `quads` from the concatenation of `a` (0 to 3) and `b` (4 to 7)."""
    return _shuffle_lanes(builder, a, b, (4 * quad + lane for quad in quads for lane in range(4)))


def _get_vector_pointer(builder: Any, data: Any, index: Any) -> Any:
    return builder.bitcast(builder.gep(data, [index]), _FLOAT_VECTOR.as_pointer())


def _define_operator(operation: Any, instruction: str) -> None:
    """Implement the binary `operation` on vectors with the LLVM `instruction`."""

    def generate_code(context: Any, builder: Any, signature: Any, operands: Any) -> Any:
        return getattr(builder, instruction)(*operands)

    type_callable(operation)(lambda _: lambda a, b: _vector if a == b == _vector else None)
    lower_builtin(operation, _VectorType, _VectorType)(generate_code)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Return the 64 bytes that start at `array.flat[index]`, as a vector."""

    def emit_load(builder: Any, data: Any, index: Any) -> Any:
        return builder.load(_get_vector_pointer(builder, data, index), align=4)

    return lower_intrinsic(_vector(array, types.int64), emit_load)


@intrinsic
def store(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write `vector` to the 64 bytes that start at `array.flat[index]`."""

    def emit_store(builder: Any, data: Any, index: Any, vector: Any) -> None:
        builder.store(vector, _get_vector_pointer(builder, data, index), align=4)

    return lower_intrinsic(types.void(array, types.int64, _vector), emit_store)


@intrinsic
def load_scalar(_: Any, array: Any, index: Any) -> Any:
    """Return `array.flat[index]` of a numeric array, without the wraparound test for a negative `index`."""
    signature = array.dtype(array, types.int64)
    return lower_intrinsic(signature, lambda builder, data, index: builder.load(builder.gep(data, [index])))


@intrinsic
def splat(_: Any, number: Any) -> Any:
    """Return a vector with `number` in every lane."""

    def emit_splat(builder: Any, number: Any) -> Any:
        vector = builder.insert_element(ir.Constant(_FLOAT_VECTOR, None), number, _INT32(0))
        return _shuffle_lanes(builder, vector, vector, [0] * LANES)

    return lower_intrinsic(_vector(types.float32), emit_splat)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return `a * b + c`, as one fused instruction where the CPU has it."""
    signature = _vector(_vector, _vector, _vector)
    return lower_intrinsic(signature, lambda builder, *operands: _call_llvm(builder, "fmuladd.v16f32", *operands))


@intrinsic
def sqrt(_: Any, vector: Any) -> Any:
    """Return the correctly rounded square root of each lane of `vector`."""
    return lower_intrinsic(_vector(_vector), lambda builder, vector: _call_llvm(builder, "sqrt.v16f32", vector))


@intrinsic
def rsqrt(_: Any, vector: Any) -> Any:
    """Return 1 / √`vector` within 0.04%: the CPU's approximation under AVX, and the exact value elsewhere."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (x,) = arguments
        cpu_features = context.codegen().magic_tuple()[2].split(",")
        if "+avx512f" in cpu_features:
            return _call_llvm(builder, "x86.avx512.rsqrt14.ps.512", x, x, ir.IntType(16)(-1))
        if "+avx" in cpu_features:
            low = _call_llvm(builder, "x86.avx.rsqrt.ps.256", _shuffle_quads(builder, x, x, (0, 1)))
            high = _call_llvm(builder, "x86.avx.rsqrt.ps.256", _shuffle_quads(builder, x, x, (2, 3)))
            return _shuffle_lanes(builder, low, high, range(LANES))
        return builder.fdiv(ir.Constant(_FLOAT_VECTOR, [1] * LANES), _call_llvm(builder, "sqrt.v16f32", x))

    return _vector(_vector), generate_code


@intrinsic
def clip(_: Any, vector: Any, low: Any, high: Any) -> Any:
    """Return each lane of `vector` limited to the range from `low` to `high`. NaN is preserved."""

    def emit_clip(builder: Any, vector: Any, low: Any, high: Any) -> Any:
        at_least_low = builder.select(builder.fcmp_ordered(">", low, vector), low, vector)
        return builder.select(builder.fcmp_ordered("<", high, at_least_low), high, at_least_low)

    return lower_intrinsic(_vector(_vector, _vector, _vector), emit_clip)


@intrinsic
def reduce_sum(_: Any, vector: Any) -> Any:
    """Return the float32 sum of the lanes of `vector`, added in the same order on every CPU."""

    def emit_sum(builder: Any, vector: Any) -> Any:
        for distance in (8, 4, 2, 1):
            swapped = _shuffle_lanes(builder, vector, vector, (lane ^ distance for lane in range(LANES)))
            vector = builder.fadd(vector, swapped)
        return builder.extract_element(vector, _INT32(0))

    return lower_intrinsic(types.float32(_vector), emit_sum)


def _iter_pair_addresses(builder: Any, table: Any, indices: Any, start: Any) -> Iterator[tuple[Any, int, Any]]:
    """Yield, for each lane, the address of its pair, which of two pair vectors holds it, and its position there.

    The positions are such that separating the two columns needs no shuffle across quads.
    """
    for lane in range(LANES):
        index = builder.load(builder.gep(builder.gep(indices, [start]), [_INT32(lane)]))
        wide_index = builder.zext(index, ir.IntType(64))
        address = builder.gep(builder.bitcast(table, ir.DoubleType().as_pointer()), [wide_index])
        yield address, lane // 2 % 2, _INT32(lane // 4 * 2 + lane % 2)


def _repeat_per_quad(lanes: tuple[int, ...]) -> list[int]:
    """Return the shuffle mask that applies the first quad's `lanes` to all four quads."""
    return [quad_start + lane for quad_start in range(0, LANES, 4) for lane in lanes]


@intrinsic
def gather_pairs(_: Any, table: Any, indices: Any, start: Any) -> Any:
    """Return both columns of `table[indices[start : start + 16]]`, for float32 (n, 2) `table` and uint32 `indices`."""

    def emit_gather(builder: Any, *arguments: Any) -> Any:
        halves = [ir.Constant(_PAIR_VECTOR, None)] * 2
        for address, half, position in _iter_pair_addresses(builder, *arguments):
            halves[half] = builder.insert_element(halves[half], builder.load(address, align=4), position)
        a, b = (builder.bitcast(half, _FLOAT_VECTOR) for half in halves)
        return [_shuffle_lanes(builder, a, b, _repeat_per_quad(lanes)) for lanes in ((0, 2, 16, 18), (1, 3, 17, 19))]

    return lower_intrinsic(types.UniTuple(_vector, 2)(table, indices, types.int64), emit_gather)


@intrinsic
def scatter_pairs(_: Any, table: Any, indices: Any, start: Any, first: Any, second: Any) -> Any:
    """Write columns `first` and `second` to `table[indices[start : start + 16]]`. A repeated index gets its last."""

    def emit_scatter(builder: Any, table: Any, indices: Any, start: Any, a: Any, b: Any) -> None:
        masks = [_repeat_per_quad((0, 16, 1, 17)), _repeat_per_quad((2, 18, 3, 19))]
        halves = [builder.bitcast(_shuffle_lanes(builder, a, b, mask), _PAIR_VECTOR) for mask in masks]
        for address, half, position in _iter_pair_addresses(builder, table, indices, start):
            builder.store(builder.extract_element(halves[half], position), address, align=4)

    return lower_intrinsic(types.void(table, indices, types.int64, _vector, _vector), emit_scatter)


@intrinsic
def transpose(_: Any, tile: Any) -> Any:
    """Return `tile` with quad j of vector i moved to quad i of vector j, in eight shuffles."""

    def emit_transpose(builder: Any, tile: Any) -> Any:
        a, b, c, d = cgutils.unpack_tuple(builder, tile)
        halves = [
            (_shuffle_quads(builder, a, b, quads), _shuffle_quads(builder, c, d, quads))
            for quads in ((0, 1, 4, 5), (2, 3, 6, 7))
        ]
        return [_shuffle_quads(builder, *half, quads) for half in halves for quads in ((0, 2, 4, 6), (1, 3, 5, 7))]

    return lower_intrinsic(_tile(_tile), emit_transpose)


@intrinsic
def replace_diagonal(_: Any, tile: Any, diagonal: Any) -> Any:
    """Return `tile` with quad i of vector i replaced by quad i of the vector `diagonal`."""

    def emit_replacement(builder: Any, tile: Any, diagonal: Any) -> Any:
        return [
            _shuffle_quads(builder, row, diagonal, (4 + j if i == j else j for j in range(4)))
            for i, row in enumerate(cgutils.unpack_tuple(builder, tile))
        ]

    return lower_intrinsic(_tile(_tile, _vector), emit_replacement)
