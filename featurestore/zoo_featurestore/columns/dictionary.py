"""Dictionary encoding: dense integer codes for strings or for tuples of codes, in order of first occurrence."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import numpy as np
import pyarrow as pa

from zoo_featurestore.columns.hashing import HASH_BATCH_SIZE, encode_keys, hash_keys
from zoo_featurestore.storage.array_checks import require_stored

type Keys = pa.Array | np.ndarray  # strings without nulls, or int32 (rows, members)
_NO_STARTS = np.zeros(1, np.int64)
_TABLE_BUILD_LOCK = threading.Lock()


def get_key_buffers(keys: Keys) -> tuple[np.ndarray, np.ndarray, int]:
    """Return `(data, starts, width)` of `keys` for the hash kernels, without copying the bytes."""
    if isinstance(keys, np.ndarray):
        return _make_read_only(keys.reshape(-1).view(np.uint8)), _NO_STARTS, keys.shape[1] * keys.itemsize
    _, offsets, data = keys.buffers()
    dtype = np.dtype(np.int32 if keys.type == pa.string() else np.int64)
    starts = np.frombuffer(offsets, dtype, len(keys) + 1, keys.offset * dtype.itemsize).astype(np.int64)
    return _make_read_only(np.frombuffer(data or b"", np.uint8)), starts, 0


def _pad_to_word(data: np.ndarray) -> np.ndarray:
    """Return `data` with at least eight bytes, because the kernels load 64-bit words."""
    return data if len(data) >= 8 else np.frombuffer(bytearray(data.data).ljust(8, b"_"), np.uint8)


def _make_read_only(data: np.ndarray) -> np.ndarray:
    """Return `data` padded and read-only. Numba would otherwise compile for both kinds of Arrow buffer."""
    data = _pad_to_word(data)
    data.setflags(write=False)
    return data


def compute_fingerprints(keys: Keys) -> np.ndarray:
    """Return a 63-bit hash of each of `keys`. It is stable across releases."""
    hashes = np.empty(len(keys), np.int64)
    hash_keys(*get_key_buffers(keys), 0, len(keys), hashes)
    return hashes


def _resize_array(values: np.ndarray, size: int, used_count: int) -> np.ndarray:
    resized = np.empty(size, values.dtype)
    resized[:used_count] = values[:used_count]
    return resized


class Dictionary:
    """Maps keys of `width` bytes, or strings if `width` is 0, to codes. All methods but `add` are thread-safe."""

    def __init__(self, width: int = 0) -> None:
        self.width = width  # bytes in each key; 0 for texts
        self._key_count = 0
        self._data = np.empty(8, np.uint8)
        self._starts = np.zeros(1, np.int64)
        self._slots: np.ndarray | None = None

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Deserialize `arrays`, the result of `to_arrays`. The hash table is rebuilt on first use."""
        data = arrays["data"]
        dictionary = cls(data.shape[1] if data.ndim == 2 else 0)
        dictionary._data = _pad_to_word(data.reshape(-1))
        dictionary._starts = arrays["starts"]
        dictionary._key_count = len(data) if dictionary.width else len(dictionary._starts) - 1
        return dictionary

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the keys as the stored arrays `data` and `starts`."""
        if self.width:
            return {"data": self._data[: self._used_bytes].reshape(-1, self.width), "starts": _NO_STARTS}
        return {"data": self._data[: self._used_bytes], "starts": self._starts[: self._key_count + 1]}

    def __len__(self) -> int:
        return self._key_count

    @property
    def _used_bytes(self) -> int:
        return self._key_count * self.width if self.width else int(self._starts[self._key_count])

    @property
    def nbytes(self) -> int:
        """The approximate memory of the keys and the hash table."""
        return self._used_bytes + self._key_count * (16 if self.width else 24)

    def find(self, keys: Keys) -> np.ndarray:
        """Return the code of each of `keys`, or -1 for an unknown key."""
        return self._encode_keys(keys, grow=False, absent=-1)

    def find_or_next(self, keys: Keys) -> np.ndarray:
        """Return the code of each of `keys`, or `len(self)` for an unknown key."""
        return self._encode_keys(keys, grow=False, absent=self._key_count)

    def add(self, keys: Keys) -> np.ndarray:
        """Return the code of each of `keys`, inserting the unknown ones."""
        return self._encode_keys(keys, grow=True)

    def get_texts(self, codes: np.ndarray | None = None) -> pa.Array:
        """Return the strings of `codes`, or all strings."""
        buffers = [None, pa.py_buffer(self._starts), pa.py_buffer(self._data)]
        texts = pa.Array.from_buffers(pa.large_string(), self._key_count, buffers)
        return texts if codes is None else texts.take(codes)

    def get_hash_table(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the `table` argument of `encode_keys`, built on first use. It is valid until the next `add`."""
        with _TABLE_BUILD_LOCK:
            self._build_table(2 * self._key_count + 2)
        assert self._slots is not None
        return self._slots, self._data, self._starts

    def _encode_keys(self, keys: Keys, grow: bool, absent: int = -1) -> np.ndarray:
        return self._fill_codes(np.empty(len(keys), np.int32), 0, *get_key_buffers(keys), grow, absent)

    def _fill_codes(
        self,
        codes: np.ndarray,
        next_index: int,
        data: np.ndarray,
        starts: np.ndarray,
        width: int,
        grow: bool,
        absent: int,
    ) -> np.ndarray:
        if width != self.width:
            require_stored(False, "dictionary", f"has keys of {self.width} bytes, expected {width}")
        hashes = np.empty(HASH_BATCH_SIZE, np.int64)
        if self._slots is None:
            with _TABLE_BUILD_LOCK:
                self._build_table(2 * self._key_count + 2)
        while True:
            table = (self._slots, self._data, self._starts)
            next_index, self._key_count = encode_keys(
                data, starts, width, next_index, codes, table, self._key_count, grow, absent, hashes
            )
            if next_index == len(codes):
                return codes
            required_bytes = self._used_bytes + (width or int(starts[next_index + 1] - starts[next_index]))
            if required_bytes > len(self._data):
                self._data = _resize_array(self._data, 2 * required_bytes + 1024, self._used_bytes)
            if 2 * self._key_count + 1 >= len(table[0]):  # type: ignore[arg-type]
                del table
                self._slots = None
                self._build_table(self._key_count * (8 if self._key_count < 1 << 20 else 3))

    def _build_table(self, min_slot_count: int) -> None:
        """Build the hash table by inserting the keys in order, which copies each key onto itself."""
        if self._slots is not None:
            return
        slots = np.zeros(1 << max(8, min_slot_count.bit_length()), np.int32)
        if not self.width:
            self._starts = _resize_array(self._starts, len(slots) // 2 + 2, self._key_count + 1)
        codes = np.empty(self._key_count, np.int32)
        hashes = np.empty(HASH_BATCH_SIZE, np.int64)
        table = (slots, self._data, self._starts)
        encode_keys(_make_read_only(self._data[:]), self._starts, self.width, 0, codes, table, 0, True, -1, hashes)
        self._slots = slots


def find_in_dictionaries(dictionaries: Sequence[Dictionary], keys: Keys) -> np.ndarray:
    """Split `keys` into equal consecutive ranges, and return `find_or_next` of each in one of `dictionaries`."""
    codes = np.empty(len(keys), np.int32)
    buffers = get_key_buffers(keys)
    row_count = len(keys) // len(dictionaries)
    for index, dictionary in enumerate(dictionaries):
        dictionary._fill_codes(codes[: (index + 1) * row_count], index * row_count, *buffers, False, len(dictionary))
    return codes


class OverlayDictionary(Dictionary):
    """Adds keys to `base` without modifying it. Their codes start at `len(base)`.

    `find_in_base` returns each key's code in `base`, or -1; by default it is the exact `base.find`.
    """

    def __init__(self, base: Dictionary, find_in_base: Callable[[Keys], np.ndarray] | None = None) -> None:
        self.base = base
        self.width = base.width
        self._find_in_base = find_in_base or base.find
        self._overlay: Dictionary | None = None

    def __len__(self) -> int:
        return len(self.base) + len(self._overlay or ())

    @property
    def nbytes(self) -> int:
        """The approximate memory of the added keys."""
        return self._overlay.nbytes if self._overlay else 0

    def add(self, keys: Keys) -> np.ndarray:
        """Return the code of each of `keys`, inserting those that `base` lacks."""
        codes = self._find_in_base(keys)
        if len(codes) and codes.min() < 0:
            absent = np.flatnonzero(codes < 0)
            self._overlay = self._overlay or Dictionary(self.width)
            if len(absent) < len(codes):
                keys = keys[absent] if self.width else keys.take(absent)
            codes[absent] = len(self.base) + self._overlay.add(keys)
        return codes

    def get_texts(self, codes: np.ndarray | None = None) -> pa.Array:
        """Return the strings of `codes`, or all strings."""
        if not self._overlay:
            return self.base.get_texts(codes)
        if codes is None:
            return pa.concat_arrays([self.base.get_texts(), self._overlay.get_texts()])
        is_added = codes >= len(self.base)
        texts = pa.concat_arrays(
            [self.base.get_texts(codes[~is_added]), self._overlay.get_texts(codes[is_added] - len(self.base))]
        )
        return texts.take(np.where(is_added, np.cumsum(is_added) + (~is_added).sum(), np.cumsum(~is_added)) - 1)
