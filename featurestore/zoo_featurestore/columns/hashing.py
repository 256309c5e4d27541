"""The open-addressing hash table behind `Dictionary`.

Keys are byte strings: key i is `data[starts[i]:starts[i + 1]]`, or the i-th `width` bytes when `width` is not 0.
`data` has at least eight bytes. A slot is 0 when free. Otherwise its bits under the table's mask hold a code plus one,
and those above hold more of the key's hash, which resolves most collisions without reading the key.
Codes follow first appearance, so no code depends on the hash. `hash_keys` is still part of the stored format, because
fingerprints are stored.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from zoo_featurestore.runtime.jit import kernel, prefetch

HASH_BATCH_SIZE = 128


@intrinsic
def _load_word(context: Any, data: Any, offset: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        base = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        return builder.load(builder.bitcast(builder.gep(base, [arguments[1]]), ir.IntType(64).as_pointer()), align=1)

    return numba.uint64(data, numba.int64), generate_code


@intrinsic
def _copy_bytes(context: Any, target: Any, target_offset: Any, source: Any, offset: Any, size: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, source = (context.make_array(signature.args[i])(context, builder, arguments[i]).data for i in (0, 2))
        pointers = builder.gep(target, [arguments[1]]), builder.gep(source, [arguments[3]])
        cgutils.raw_memmove(builder, *pointers, arguments[4], 1)

    return numba.void(target, numba.int64, source, numba.int64, numba.int64), generate_code


@kernel(allocates=False, forceinline=True)
def _read_word(data: np.ndarray, offset: int, end: int) -> Any:
    """Return the at most eight bytes of `data` from `offset` to `end`, as a little-endian integer."""
    load_offset = min(offset, len(data) - 8)
    word = _load_word(data, load_offset) >> np.uint64(8 * (offset - load_offset))
    mask = ~np.uint64(0) >> np.uint64(8 * max(offset + 8 - end, 0))
    return word & mask


@kernel(allocates=False, forceinline=True)
def _get_key_range(starts: np.ndarray, width: int, index: int) -> tuple[int, int]:
    if width:
        return index * width, index * width + width
    return starts[np.uint64(index)], starts[np.uint64(index + 1)]


@kernel(allocates=False)
def hash_keys(data: np.ndarray, starts: np.ndarray, width: int, first: int, last: int, out: np.ndarray) -> None:
    """Write the 63-bit hashes of the keys from index `first` up to `last` to the start of `out`."""
    for index in range(first, last):
        offset, end = _get_key_range(starts, width, index)
        state = np.uint64(end - offset)
        while offset < end:
            state = (state ^ _read_word(data, offset, end)) * np.uint64(0x9E3779B97F4A7C15)
            state ^= state >> np.uint64(32)
            offset += 8
        out[np.uint64(index - first)] = (state * np.uint64(0xD6E8FEB86659FD93)) >> np.uint64(1)


@kernel(allocates=False, forceinline=True)
def _probe_slots(slots: np.ndarray, slot: int, tag: int) -> tuple[int, int]:
    """Return the first slot from `slot` on that is free or has `tag`, and its code, which is -1 if it is free."""
    mask = len(slots) - 1
    while True:
        entry = slots[np.uint64(slot & mask)]
        if entry == 0 or entry & ~mask == tag:
            return slot & mask, (entry & mask) - 1
        slot += 1


@kernel(allocates=False)
def encode_keys(
    data: np.ndarray,
    starts: np.ndarray,
    width: int,
    first: int,
    codes: np.ndarray,
    table: tuple[np.ndarray, np.ndarray, np.ndarray],
    key_count: int,
    grow: bool,
    absent: int,
    hashes: np.ndarray,
) -> tuple[int, int]:
    """Fill `codes` from index `first` on. A new key is inserted if `grow`, else gets `absent`.

    `table` is (slots, key data, key starts) with `key_count` keys, and `hashes` is a buffer of `HASH_BATCH_SIZE`.
    Return the index of the first key not encoded, which is `len(codes)` unless the table is full, and the key count.
    """
    slots, stored_data, stored_starts = table
    tag_bits = 0x7FFFFFFF & -len(slots)
    for batch_start in range(first, len(codes), HASH_BATCH_SIZE):
        size = min(HASH_BATCH_SIZE, len(codes) - batch_start)
        hash_keys(data, starts, width, batch_start, batch_start + size, hashes)
        if key_count > 1 << 14:  # the table exceeds the CPU cache: prefetch the slots, then their keys
            for index in range(size):
                prefetch(slots, hashes[index] >> 32 & len(slots) - 1)
            for index in range(size):
                code = (slots[np.uint64(hashes[index] >> 32 & len(slots) - 1)] & len(slots) - 1) - 1
                prefetch(stored_data, _get_key_range(stored_starts, width, max(code, 0))[0])
        for index in range(size):
            offset, end = _get_key_range(starts, width, batch_start + index)
            slot = hashes[index] >> 32
            tag = hashes[index] & tag_bits
            while True:
                slot, code = _probe_slots(slots, slot, tag)
                if code < 0:
                    break
                stored_start, stored_end = _get_key_range(stored_starts, width, code)
                step = 0 if stored_end - stored_start == end - offset else -1
                while 0 <= step < end - offset:
                    if _read_word(data, offset + step, end) != _read_word(stored_data, stored_start + step, stored_end):
                        break
                    step += 8
                if step >= end - offset:
                    break
                slot += 1
            if code < 0 and grow:
                used_bytes = key_count * width if width else stored_starts[key_count]
                if 2 * key_count + 1 >= len(slots) or used_bytes + end - offset > len(stored_data):
                    return batch_start + index, key_count
                _copy_bytes(stored_data, used_bytes, data, offset, end - offset)
                if not width:
                    stored_starts[key_count + 1] = used_bytes + end - offset
                code = key_count
                key_count += 1
                slots[slot] = tag | key_count
            codes[np.uint64(batch_start + index)] = code if code >= 0 else absent
    return len(codes), key_count
