"""The public names for writing compiled, threaded kernels."""

from zoo_featurestore.runtime.jit import kernel, prefetch
from zoo_featurestore.runtime.threads import run_parallel
from zoo_featurestore.storage.array_file import aligned

__all__ = ["aligned", "kernel", "prefetch", "run_parallel"]
