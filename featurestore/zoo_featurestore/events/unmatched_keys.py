"""Tracks the keys of events that a side table lacks, so that scoring warns only of those that training did not have."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from zoo_featurestore.columns.dictionary import compute_fingerprints
from zoo_featurestore.events.log_schema import UNMATCHED_KEYS_PREFIX
from zoo_featurestore.storage.array_file import Pack, PackWriter

MAX_STORED_KEYS = 1 << 18  # of more keys, those with the smallest fingerprints are stored


class UnmatchedKeyTracker:
    """Counts the events without a line in the table `table_name`. `stored` is the state of an earlier log, if any."""

    def __init__(self, table_name: str, stored: Pack | None) -> None:
        self._array_name = UNMATCHED_KEYS_PREFIX + table_name
        no_keys = np.empty(0, np.int64)
        self._stored_keys = stored.get(self._array_name, no_keys) if stored else no_keys
        self._keys = self._stored_keys  # sorted fingerprints
        self.event_count = 0
        self.unmatched_count = 0
        self.new_unmatched_count = 0  # of the events whose key was not unmatched in `stored`

    def add_events(self, key_columns: Iterable[pa.Array], lines: np.ndarray) -> None:
        """Count the events with the texts `key_columns`. Their `lines` in the table are 0 where there is none."""
        self.event_count += len(lines)
        rows = np.flatnonzero(lines == 0)
        if not len(rows):
            return
        keys = compute_fingerprints(np.column_stack([compute_fingerprints(texts.take(rows)) for texts in key_columns]))
        self.unmatched_count += len(rows)
        self.new_unmatched_count += int(np.isin(keys, self._stored_keys, invert=True).sum())
        self._keys = np.union1d(self._keys, keys)[:MAX_STORED_KEYS]

    def write_to(self, state: PackWriter) -> None:
        """Store the fingerprints of the unmatched keys in `state`, including the earlier log's."""
        state.add(self._array_name, self._keys)
