"""Validation of stored parameters, shared by the built-in models."""

import numpy as np
from numpy.typing import DTypeLike

from zoo.plugin import State, check_array

MAX_MAGNITUDE = float(np.finfo(np.float32).max)


def check_parameters(state: State, name: str, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> np.ndarray:
    """Return `state[name]`, or raise `CorruptFileError` unless it is finite with this `shape` and `dtype`."""
    return check_array(name, state[name], dtype=dtype, shape=shape, minimum=-MAX_MAGNITUDE, maximum=MAX_MAGNITUDE)
