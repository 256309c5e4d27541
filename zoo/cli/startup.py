"""Shortens the start of a short command. It changes the whole process, so only the command line calls it."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

lazy from zoo_featurestore.runtime.jit import KernelCache


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the collector around imports, where it takes a fifth of the time and frees nothing."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class _PandasBlocker:
    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name=name)


def _initialize_arrow() -> None:
    """Stop Arrow from importing pandas to detect it, which costs 0.3 s of CPU time. It remains importable."""
    import pyarrow

    finder = _PandasBlocker()
    sys.meta_path.insert(0, finder)  # type: ignore[arg-type]
    try:
        pyarrow.array([])
    finally:
        sys.meta_path.remove(finder)  # type: ignore[arg-type]


def prepare_scoring() -> None:
    """Import the scoring modules without the parts of Arrow and Numba that scoring does not use."""
    with pause_garbage_collection():
        _initialize_arrow()
        KernelCache.skips_registry_refresh = True
        import_module("zoo.api.predict")
