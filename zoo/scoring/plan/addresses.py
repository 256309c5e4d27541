"""Arrays that are passed to kernels by address, since each array argument adds to the cost of a call.

Whoever stores an address must keep its array alive; `ProgramBuilder.retain_array` does.
"""

from typing import Any

import numba
import numpy as np
from numba.core import cgutils
from numba.extending import intrinsic

from zoo_featurestore.columns.hashing import encode_keys
from zoo_featurestore.runtime.jit import kernel


@intrinsic
def view_address(context: Any, address: Any, length: Any, dtype: Any) -> Any:
    """Return the vector of `length` elements of `dtype` at the integer `address`. It owns no memory."""
    array_type = numba.types.Array(dtype.dtype, 1, "C")

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        element_type = context.get_data_type(array_type.dtype)
        size = context.get_constant(numba.intp, context.get_abi_sizeof(element_type))
        data = builder.inttoptr(arguments[0], element_type.as_pointer())
        array = context.make_array(array_type)(context, builder)
        context.populate_array(array, data=data, shape=[arguments[1]], strides=[size], itemsize=size, meminfo=None)
        return array._getvalue()

    return array_type(numba.int64, numba.int64, dtype), generate_code


@intrinsic
def get_address(context: Any, array: Any) -> Any:
    """Return the address of the first element of `array`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        return builder.ptrtoint(data, cgutils.intp_t)

    return numba.int64(array), generate_code


@kernel(allocates=False, forceinline=True)
def find_keys(
    dictionary: np.ndarray, data: np.ndarray, starts: np.ndarray, width: int, codes: np.ndarray, hashes: np.ndarray
) -> None:
    """Write `find_or_next` of the keys in `data`, `starts` and `width` to `codes`, as `encode_keys` does.

    `dictionary` is the result of `ProgramBuilder.retain_dictionary`.
    """
    key_count = dictionary[0]
    slots = view_address(dictionary[1], dictionary[2], np.int32)
    stored_data = view_address(dictionary[3], dictionary[4], np.uint8)
    stored_starts = view_address(dictionary[5], dictionary[6], np.int64)
    table = (slots, stored_data, stored_starts)
    encode_keys(data, starts, np.int64(width), np.int64(0), codes, table, key_count, np.bool_(False), key_count, hashes)
