"""Checks of stored arrays. The kernels do no bounds checking, so a loader validates each array before they read it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike
lazy import pyarrow as pa

from zoo_featurestore.errors import UserError
from zoo_featurestore.storage.array_file import CorruptFileError, Pack


def require_stored(condition: object, name: str, problem: str) -> None:
    """Raise `CorruptFileError` for the stored value `name` unless `condition`. `problem` completes the sentence."""
    if not condition:
        raise CorruptFileError(f"The stored model is damaged: {name!r} {problem}. Export it again, or restore a copy.")


def check_array(
    name: str,
    array: np.ndarray,
    *,
    dtype: DTypeLike | None = None,
    shape: Sequence[int | None] | None = None,
    minimum: float | None = None,
    maximum: float | None = None,
) -> np.ndarray:
    """Return `array`, or raise `CorruptFileError` if it violates a constraint.

    `dtype` is an exact dtype, or an abstract one such as `np.integer`. `None` in `shape` allows any length on that
    axis. `minimum` and `maximum` are inclusive, and NaN violates both.
    """
    if dtype is not None:
        matches = np.issubdtype(array.dtype, dtype) and array.dtype.isnative
        if dtype is np.floating:
            matches = matches and array.dtype in (np.float32, np.float64)  # Numba compiles for no other
        require_stored(matches, name, f"has dtype {array.dtype}, expected {getattr(dtype, '__name__', dtype)}")
    if shape is not None:
        matches = array.ndim == len(shape) and all(
            expected in (None, actual) for expected, actual in zip(shape, array.shape, strict=True)
        )
        require_stored(matches, name, f"has shape {array.shape}, expected {tuple(shape)}".replace("None", "any"))
    if minimum is not None and array.size:
        smallest = array.min()
        require_stored(smallest >= minimum, name, f"holds {smallest}, expected at least {minimum}")
    if maximum is not None and array.size:
        largest = array.max()
        require_stored(largest <= maximum, name, f"holds {largest}, expected at most {maximum}")
    return array


def check_offsets(name: str, offsets: np.ndarray, length: int) -> np.ndarray:
    """Return `offsets`, or raise `CorruptFileError` unless they are integers from 0 to `length` that never decrease."""
    check_array(name, offsets, dtype=np.integer, shape=(None,))
    require_stored(len(offsets) and offsets[0] == 0 and offsets[-1] == length, name, f"must run from 0 to {length}")
    require_stored((offsets[1:] >= offsets[:-1]).all(), name, "must never decrease")
    return offsets


def check_dictionary(state: Pack, prefix: str) -> int:
    """Validate the dictionary whose arrays in `state` have names that start with `prefix`, and return its size."""
    data = check_array(f"{prefix}data", state[f"{prefix}data"], dtype=np.uint8)
    starts = check_array(f"{prefix}starts", state[f"{prefix}starts"], dtype=np.int64)
    if data.ndim == 2:  # each key is a tuple of int32 codes
        require_stored(data.shape[1] and data.shape[1] % 4 == 0, f"{prefix}data", f"has shape {data.shape}")
        check_offsets(f"{prefix}starts", starts, 0)
        return len(data)
    check_array(f"{prefix}data", data, shape=[None])
    check_offsets(f"{prefix}starts", starts, len(data))
    texts = pa.Array.from_buffers(pa.large_string(), len(starts) - 1, [None, pa.py_buffer(starts), pa.py_buffer(data)])
    try:
        texts.validate(full=True)
    except pa.ArrowInvalid:
        require_stored(False, f"{prefix}data", "is not UTF-8 text")
    return len(texts)


@contextmanager
def refuse_malformed(path: Path) -> Iterator[None]:
    """Convert the errors from a missing key or a wrong type while `path` is loaded into `CorruptFileError`."""
    try:
        yield
    except UserError:
        raise
    except (LookupError, ValueError, TypeError, AttributeError, AssertionError, ArithmeticError) as error:
        raise CorruptFileError(
            f"{path} is damaged: its content is malformed ({type(error).__name__}: {error}). "
            "Export it again, or restore a copy."
        ) from error
