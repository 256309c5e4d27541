"""Times our implementation and its peers alternately, with each measurement in a new process."""

import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tests.benchmarks import older_peers

ZOO_COMMAND = (sys.executable, str(Path(__file__).parents[2] / "cli.py"))  # works from any working directory
LOSS_TOLERANCE = 0.001
_older_peaks = []  # of the older peers that this process has run, in MB


@dataclass(frozen=True)
class Timing:
    seconds: float
    loss: float | None = None  # held-out log loss, or the objective; None for a job without one


Implementation = Callable[[Path, int], Timing]  # (input directory, threads); importable; does its own warm-up


@dataclass(frozen=True)
class Job:
    name: str
    prepare: Callable[[Path, bool], str]  # (directory, quick): writes the inputs and returns their description
    ours: Implementation
    peers: Mapping[str, tuple[Implementation, float]]  # name: (contender, target speed ratio)


def older_peer(name, *arguments):
    """Return the result of the function `name` of `older_peers.py`, run under an older Python."""
    command = [sys.executable, "-m", "uv", "run", "--quiet", "--script", older_peers.__file__]
    process = subprocess.run(command, input=pickle.dumps((name, arguments)), stdout=subprocess.PIPE, check=True)
    result, peak = pickle.loads(process.stdout)
    _older_peaks.append(peak)
    return result


def _measure_implementation(implementation, directory, threads):
    """Return the timing of `implementation`, and the peak memory in MB of its largest process."""
    return implementation(directory, threads), max([older_peers.peak_megabytes(), *_older_peaks])


def _run_in_new_process(function, *arguments, threads=1):
    os.environ.setdefault("USER", "benchmark")  # xLearn crashes without it
    for name in ("POLARS_MAX_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ[name] = str(threads)
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def _format_loss(loss):
    return "" if loss is None else f"{loss:.4f}"


def iter_table_rows(job: Job, quick: bool, rounds: int, thread_counts: tuple[int, ...]) -> Iterator[list[str]]:
    """Yield one row per peer and thread count, from each implementation's fastest round."""
    with tempfile.TemporaryDirectory(prefix="zoo-bench-") as name:
        directory = Path(name)
        description = _run_in_new_process(job.prepare, directory, quick, threads=2)
        implementations = {"": job.ours} | {peer: implementation for peer, (implementation, _) in job.peers.items()}
        for threads in thread_counts:
            measured = {peer: [] for peer in implementations}
            for _ in range(rounds):
                for peer, implementation in implementations.items():
                    measured[peer].append(
                        _run_in_new_process(
                            _measure_implementation, implementation, directory, threads, threads=threads
                        )
                    )
            best = {peer: min(results, key=lambda result: result[0].seconds) for peer, results in measured.items()}
            ours, our_memory = best.pop("")
            for peer, (peer_result, peer_memory) in best.items():
                ratio, target = peer_result.seconds / ours.seconds, job.peers[peer][1]
                has_higher_loss = ours.loss is not None and ours.loss > peer_result.loss + LOSS_TOLERANCE
                yield [
                    *(job.name, description, peer, str(threads), f"{ours.seconds:.2f} / {peer_result.seconds:.2f}"),
                    f"{ratio:.1f}x",
                    f"{target:g}x "
                    + ("invalid: higher loss" if has_higher_loss else "met" if ratio >= target else "missed"),
                    "" if ours.loss is None else f"{_format_loss(ours.loss)} / {_format_loss(peer_result.loss)}",
                    f"{our_memory} / {peer_memory}",
                ]
