"""The stored form of an event.

A record is a row of int32 fields: the time in seconds from `EPOCH`, the action's code, then one field for each other
column. That field holds a dictionary code (0 for an empty cell) or the bits of a float32.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zoo_featurestore.runtime.jit import kernel

TIME = 0
ACTION = 1
EPOCH = 946_684_800  # the year 2000, so that 32 bits cover 1932 to 2067
LOW_32_BITS = 0xFFFFFFFF  # extracts the second value of a pair packed as `first << 32 | second`


def format_time(time: int) -> str:
    """Return `time`, in seconds from `EPOCH`, in ISO 8601 with a space."""
    return str(np.datetime64(time + EPOCH, "s")).replace("T", " ")


@kernel
def interleave_fields(fields: np.ndarray) -> np.ndarray:
    """Return the records whose values are the int32 (fields, events) `fields`."""
    records = np.empty((fields.shape[1], len(fields)), np.int32)
    for record in range(len(records)):
        for field in range(len(fields)):
            records[record, field] = fields[field, record]
    return records


@kernel(allocates=False)
def count_codes(records: np.ndarray, field: int, counts: np.ndarray) -> None:
    """Add to `counts[code]` the number of `records` that have `code` in `field`."""
    for record in range(len(records)):
        counts[np.uint64(records[record, np.uint64(field)])] += 1


def compute_ranks(texts: pa.Array) -> np.ndarray:
    """Return the rank of each of `texts`, by length and then by bytes, so that integers are in numeric order.

    Unlike a dictionary code, a rank does not depend on the order of the events in the files.
    """
    table = pa.table([pc.binary_length(texts), texts], ["length", "text"])
    order = pc.sort_indices(table, [("length", "ascending"), ("text", "ascending")])
    ranks = np.empty(len(texts), np.int32)
    ranks[order.to_numpy()] = np.arange(len(texts))
    return ranks
