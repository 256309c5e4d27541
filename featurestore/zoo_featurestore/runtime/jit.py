"""Kernel declaration and the compilation cache. This is the only module that uses Numba's private names."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import cache
from pathlib import Path
from pickle import UnpicklingError
from types import FunctionType, ModuleType
from typing import Any, ClassVar

import numba
import xxhash
from llvmlite import ir
from numba.core import cgutils, event
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.runtime import rtsys
from numba.extending import intrinsic

_BUILT_IN_PACKAGES = ("zoo_featurestore", "zoo", "zoo_plugins")
_cache_directory_lock = threading.Lock()


def kernel(function: Callable[..., Any] | None = None, /, *, allocates: bool = True, **options: Any) -> Any:
    """Declare `function` as `numba.njit` without the GIL, compiled on first use and cached on disk.

    `allocates=False` omits the reference counting of arrays, for a kernel that creates and returns none. Other
    `options` go to Numba.
    """
    if function is None:
        return lambda function: kernel(function, allocates=allocates, **options)
    if not allocates:
        options["_nrt"] = False
    cache_directory = _get_cache_directory(function.__module__) if options.pop("cache", True) else ""
    dispatcher = numba.njit(function, **{"nogil": True, "error_model": "numpy", **options})
    if cache_directory and dispatcher is not function:  # NUMBA_DISABLE_JIT returns the function itself
        dispatcher._cache = KernelCache(function, cache_directory)
    return dispatcher


class KernelCache(FunctionCache):
    """Numba's disk cache in `directory`. An unreadable entry is recompiled, and an unwritable one is skipped.

    Numba validates an entry by the path and modification time of the kernel's own file. Here `directory` is named by
    the sources of the kernel and its callees instead, so an edited callee is noticed and a reinstall compiles nothing.
    """

    # Before loading a kernel, Numba imports everything that it could compile, which takes 0.2 s. The built-in kernels
    # need only its runtime, so a short command sets this to skip the imports.
    skips_registry_refresh: ClassVar[bool] = False

    def __init__(self, function: Callable[..., Any], directory: str) -> None:
        self._is_built_in = function.__module__.partition(".")[0] in _BUILT_IN_PACKAGES
        with _cache_directory_lock:  # the cache locator reads its directory from this global setting
            default_directory = numba.config.CACHE_DIR
            numba.config.CACHE_DIR = directory
            try:
                super().__init__(function)
            finally:
                numba.config.CACHE_DIR = default_directory
        if hasattr(sys.modules[function.__module__], "__file__"):  # a notebook's source is not in the digest
            self._cache_path = directory
            self._cache_file = IndexDataCacheFile(directory, self._impl.filename_base, source_stamp=0)

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Return the cached compilation for `signature`, or None if it must be compiled."""
        if self.skips_registry_refresh and self._is_built_in:
            rtsys.initialize(context)
        else:
            context.refresh()
        try:
            return self._load_overload(signature, context)
        except Exception:  # deserializing a truncated or overwritten file can raise any exception type
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compilation: Any) -> None:
        """Store `compilation`, unless the disk is full or a corrupt index could not be replaced."""
        with suppress(OSError, EOFError, UnpicklingError):
            super().save_overload(signature, compilation)


@cache
def _get_cache_directory(module_name: str) -> str:
    """Return the directory for the module's kernels, or "" if it is not writable; each process then compiles them."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
    root = Path(os.environ.get("ZOO_KERNEL_CACHE") or user_cache / "clickzoo")
    directory = root / _compute_source_digest(module_name)
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError:
        return ""
    return str(directory) if os.access(directory, os.W_OK) else ""


def _compute_source_digest(module_name: str) -> str:
    """Hash the name, file and numeric globals of the module, and of each module that its kernels can depend on."""
    digest = xxhash.xxh3_64(_read_source(__name__))  # this file sets the compiler options
    module_names = [module_name]
    for current_name in module_names:  # grows while it is iterated
        digest.update(current_name.encode() + _read_source(current_name))
        for name, value in sorted(vars(sys.modules[current_name]).items()):
            if isinstance(value, int | float):
                digest.update(f"{name}={value}".encode())
            elif (dependency := _find_dependency(value, current_name)) and dependency not in module_names:
                module_names.append(dependency)
    return digest.hexdigest()


def _find_dependency(value: object, importer_name: str) -> str | None:
    """Return the module name of a kernel, an intrinsic, or a module of clickzoo or of the importer's own package."""
    if isinstance(value, ModuleType):
        packages = (*_BUILT_IN_PACKAGES, importer_name.partition(".")[0])
        is_package = hasattr(value, "__path__")  # its globals depend on which submodules have been imported
        return value.__name__ if value.__name__.partition(".")[0] in packages and not is_package else None
    callee = getattr(value, "py_func", None) or getattr(value, "_defn", None)
    return callee.__module__ if isinstance(callee, FunctionType) else None


@cache
def _read_source(module_name: str) -> bytes:
    path = getattr(sys.modules[module_name], "__file__", None)
    return Path(path).read_bytes() if path else b""


class _CompilationListener(event.Listener):
    def __init__(self, log_message: Callable[[str], None]) -> None:
        self._log_message = log_message
        self._has_announced = False

    def on_start(self, _: object) -> None:
        if not self._has_announced:
            self._has_announced = True
            self._log_message("Compiling kernels for this machine. Each is compiled once, on first use.")

    def on_end(self, _: object) -> None:
        pass


def announce_compilation(log_message: Callable[[str], None]) -> AbstractContextManager[object]:
    """Return a context within which the first compilation sends a message to `log_message`."""
    return event.install_listener("numba:compile", _CompilationListener(log_message))


def _prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    """Prefetch the cache line of the element at flat `index` of the contiguous `array`. Any index is safe."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        int32 = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, int32(0), int32(3), int32(1)])  # read, keep in all levels, data cache

    return numba.void(array, numba.int64), generate_code


prefetch = intrinsic(_prefetch)
