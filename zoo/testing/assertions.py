"""The assertions and the storage round trip that the model and ensemble checks share."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from zoo.core.model import State
from zoo_featurestore.storage.array_file import PackWriter


def assert_true(condition: Any, message: str) -> None:
    """Raise `AssertionError` with `message` unless `condition` is true. Unlike `assert`, it runs under `python -O`."""
    if not condition:
        raise AssertionError(message)


def assert_identical(actual: np.ndarray, expected: np.ndarray, message: str) -> None:
    """Raise `AssertionError` with `message` unless `actual` equals `expected` exactly."""
    assert_true(np.array_equal(actual, expected), message)


def save_and_load(state: State) -> State:
    """Return a copy of `state` that has been written to a file and read back."""
    with tempfile.TemporaryDirectory(prefix="zoo-") as directory, PackWriter(Path(directory)) as writer:
        writer.update(state)
        return dict(writer.publish(Path(directory, "state")))
