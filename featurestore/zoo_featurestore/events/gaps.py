"""The longest gap between consecutive events of a log, from event times in any order."""

from collections.abc import Iterable

import numpy as np

from zoo_featurestore.runtime.jit import kernel


def find_longest_gap(time_chunks: Iterable[np.ndarray], first_time: int, last_time: int) -> int:
    """Return the longest gap in seconds between the times in `time_chunks`, all from `first_time` to `last_time`.

    A bitmap with one bit per second replaces a sort: it takes 4 MB for each year that has events.
    """
    bitmap = np.zeros((last_time - first_time) // 8 + 1, np.uint8)
    for times in time_chunks:
        _set_bits(times.astype(np.int64) - first_time, bitmap)
    return _find_longest_bit_gap(bitmap)


@kernel(allocates=False)
def _set_bits(indices: np.ndarray, bitmap: np.ndarray) -> None:
    for index in indices:
        bitmap[index >> 3] |= 1 << (index & 7)


@kernel(allocates=False)
def _find_longest_bit_gap(bitmap: np.ndarray) -> int:
    longest_gap = 0
    previous_index = 0
    for byte_index in range(len(bitmap)):
        if not bitmap[byte_index]:
            continue
        for bit in range(8):
            if bitmap[byte_index] >> bit & 1:
                index = 8 * byte_index + bit
                longest_gap = max(longest_gap, index - previous_index)
                previous_index = index
    return longest_gap
