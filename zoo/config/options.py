"""The options that every command takes, their defaults on this machine, and the runtime that they define."""

import os
import re
from pathlib import Path
from typing import TypedDict

lazy import psutil

from zoo_featurestore.errors import UserError
from zoo_featurestore.runtime.context import Runtime
from zoo_featurestore.runtime.progress import ProgressReporter

DEFAULT_MEMORY_FRACTION = 0.6  # of the memory that the machine or its cgroup allows
OVERHEAD_BYTES = 500_000_000  # the interpreter, its libraries, the compiler, and batches in flight
MIN_MEMORY_BYTES = 700_000_000
MAX_SEED = (1 << 31) - 1
MAX_THREADS = 1024
_UNIT_BYTES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}


class Options(TypedDict, total=False):
    """The keyword arguments that every API function accepts."""

    workspace: str | os.PathLike[str] | None  # default: ZOO_WORKSPACE, or ./zoo-workspace
    threads: int | None  # default: every core
    memory: str | int | None  # for the whole process, like "4GB"
    scheduler: str | None  # the address of a dask.distributed scheduler
    seed: int
    experiment: str | None  # in MLflow; default: MLFLOW_EXPERIMENT_ID, MLFLOW_EXPERIMENT_NAME, or the recipe's name
    tracking: bool | None  # log runs to MLflow; default: on, unless ZOO_TRACKING is off
    upload_rows: bool  # allow logging predictions to MLflow, and uploading models that contain rows
    quiet: bool  # no progress and no messages


def validate_options(options: Options) -> Options:
    """Return `options`. Raise `TypeError` for an unknown key, and `UserError` for a value out of range."""
    if unknown_names := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown_names)!r}")
    seed = options.get("seed", 0)
    if not 0 <= seed <= MAX_SEED:
        raise UserError(f"--seed must be from 0 to {MAX_SEED}, and is {seed}.")
    thread_count = options.get("threads")
    if thread_count is not None and not 1 <= thread_count <= MAX_THREADS:
        raise UserError(f"--threads must be from 1 to {MAX_THREADS}, and is {thread_count}.")
    return options


def get_workspace_directory(options: Options) -> Path:
    """Return the absolute workspace path from `options`, ZOO_WORKSPACE or the default."""
    return Path(options.get("workspace") or os.environ.get("ZOO_WORKSPACE") or "zoo-workspace").expanduser().absolute()


def is_tracking_enabled(options: Options) -> bool:
    """Return whether runs are logged to MLflow, from `options` or else ZOO_TRACKING."""
    tracking = options.get("tracking")
    if tracking is not None:
        return tracking
    return os.environ.get("ZOO_TRACKING", "").lower() not in ("off", "0", "false", "no")


def get_thread_count(options: Options) -> int:
    """Return the thread count in `options`, or else the cores that the affinity mask and the cgroup allow."""
    if thread_count := options.get("threads"):
        return thread_count
    core_count = os.process_cpu_count() or 1
    match _read_cgroup_limits("cpu.max"):
        case [quota, period]:
            return max(1, min(core_count, quota // period))
    return core_count


def get_memory_bytes(options: Options) -> int:
    """Return the memory limit in `options`, or else `DEFAULT_MEMORY_FRACTION` of the machine's or cgroup's memory."""
    memory = options.get("memory")
    if memory is None:
        cgroup_limits = [*_read_cgroup_limits("memory.max"), *_read_cgroup_limits("memory/memory.limit_in_bytes")]
        return int(DEFAULT_MEMORY_FRACTION * min([psutil.virtual_memory().total, *cgroup_limits]))
    match = re.fullmatch(r"(\d+\.?\d*) ?([kmg]i|[kmgt]|)b?", str(memory).strip().lower())
    if not match:
        raise UserError(f"--memory {memory}: write a size like 4GB or 1500MB.")
    return int(float(match[1]) * _UNIT_BYTES[match[2]])


def create_runtime(options: Options, progress: ProgressReporter | None = None) -> Runtime:
    """Return a runtime with the thread and memory limits of `options`. Without `progress`, it reports nothing."""
    memory_bytes = get_memory_bytes(options)
    if memory_bytes < MIN_MEMORY_BYTES:
        raise UserError(f"--memory must be at least {MIN_MEMORY_BYTES // 10**6}MB, and is {memory_bytes / 1e6:.0f}MB.")
    return Runtime.from_limits(get_thread_count(options), memory_bytes - OVERHEAD_BYTES, OVERHEAD_BYTES, progress)


def _read_cgroup_limits(file_name: str) -> list[int]:
    path = Path("/sys/fs/cgroup", file_name)
    if not path.exists():
        return []
    return [int(token) for token in path.read_text().split() if token.isdigit()]
