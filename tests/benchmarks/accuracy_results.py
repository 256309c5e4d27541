"""`python -m tests.benchmarks.accuracy_results PEER TASK...` runs a peer, unless its result is cached.

The cache is ZOO_BENCHMARK_CACHE, by default ~/.cache/clickzoo-benchmark. Delete a file there to measure it again.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

PEER_SCRIPT = Path(__file__).with_name("accuracy_peers.py")
# The peers that have no build for our Python. uv installs them for Python 3.12, unless the environment variable
# CATBOOST_PYTHON or AUTOGLUON_PYTHON names an interpreter that has them.
PEER_REQUIREMENTS = {
    "CatBoost": "catboost==1.2.10",
    "AutoGluon": "autogluon.tabular[lightgbm,catboost,xgboost,fastai]==1.6.3",
}
SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


@dataclass(frozen=True)
class TaskResult:
    """The probabilities of a task's test rows, in the order of its test file, and the CPU seconds that they took."""

    probabilities: np.ndarray
    cpu_seconds: float


def read_result(path: Path) -> TaskResult:
    """Return the result stored at `path`."""
    with np.load(path) as arrays:
        return TaskResult(arrays["probabilities"], float(arrays["cpu_seconds"]))


def fetch_result(contender_name: str, task_name: str, measure: Callable[[], TaskResult]) -> TaskResult:
    """Return the cached result of `contender_name` on `task_name`. On a cache miss, `measure` computes it."""
    cache_directory = os.environ.get("ZOO_BENCHMARK_CACHE", Path.home() / ".cache" / "clickzoo-benchmark")
    path = Path(cache_directory, contender_name, f"{task_name}.npz")
    if not path.exists():
        result = measure()
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, probabilities=result.probabilities, cpu_seconds=result.cpu_seconds)
    return read_result(path)


def build_interpreter_command(peer_name: str) -> list[str]:
    """Return the command that starts a Python interpreter in which `peer_name` is installed."""
    if interpreter := os.environ.get(f"{peer_name.upper()}_PYTHON"):
        return [interpreter]
    if requirement := PEER_REQUIREMENTS.get(peer_name):
        uv_command = [sys.executable, "-m", "uv", "run", "--quiet", "--no-project", "--isolated"]
        return [*uv_command, "--python", "3.12", "--with", requirement, "python"]
    return [sys.executable]


def run_peer(peer_name: str, task_directory: Path) -> TaskResult:
    """Return the result of `peer_name` on the task in `task_directory`, from a new single-threaded process."""
    with tempfile.TemporaryDirectory() as output_directory:
        output_path = Path(output_directory, "result.npz")
        command = [*build_interpreter_command(peer_name), "-P", PEER_SCRIPT, peer_name, task_directory, output_path]
        subprocess.run(command, env=os.environ | SINGLE_THREAD_ENVIRONMENT, check=True)
        return read_result(output_path)


def fetch_peer_result(peer_name: str, task_directory: Path) -> TaskResult:
    """Return the result of `peer_name` on the task in `task_directory`, running the peer on a cache miss."""
    return fetch_result(peer_name, task_directory.name, partial(run_peer, peer_name, task_directory))


if __name__ == "__main__":
    for name in sys.argv[2:]:
        peer_result = fetch_peer_result(sys.argv[1], Path(os.environ["ZOO_REAL_DATA"], name))
        print(f"{sys.argv[1]} on {name}: {peer_result.cpu_seconds:.0f} CPU seconds", flush=True)
