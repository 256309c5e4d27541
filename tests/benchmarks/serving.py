"""`zoo serve` against `mlflow models serve` under `wrk`, with one worker each and the default ensemble for Avazu.

ZOO_REAL_DATA=DIR python -m tests.benchmarks.serving [--export DIR] [--seconds N] [--soak-seconds N]
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.request import Request, urlopen

import pandas as pd
import psutil

import zoo
from tests.benchmarks.harness import ZOO_COMMAND
from tests.benchmarks.latency import CANDIDATE_COUNT, ROW_COUNT, SAMPLES, build_requests, print_row

SAMPLE = "avazu_10day"
PEAK_CONNECTION_COUNT = 16
PACED_CONNECTION_COUNT = 64
SOAK_REQUEST_COUNT = 1_000_000
START_TIMEOUT_SECONDS = 180


@dataclass(frozen=True)
class LoadResult:
    request_count: int
    requests_per_second: float
    median_milliseconds: float
    p99_milliseconds: float
    cpu_microseconds: float  # of the server, per request

    def __str__(self):
        return (
            f"{self.requests_per_second:,.0f} requests/s, {self.cpu_microseconds:,.0f} µs of CPU each, "
            f"median {self.median_milliseconds:.2f} ms, p99 {self.p99_milliseconds:.2f} ms"
        )


@dataclass(frozen=True)
class Server:
    process: psutil.Process
    url: str

    def list_processes(self):
        return [self.process, *self.process.children(recursive=True)]

    def get_cpu_seconds(self):
        return sum(sum(process.cpu_times()[:2]) for process in self.list_processes())

    def get_resident_megabytes(self):
        return sum(process.memory_info().rss for process in self.list_processes()) / 1e6

    def post_body(self, body):
        with urlopen(Request(self.url, json.dumps(body).encode(), {"Content-Type": "application/json"})) as response:
            return json.load(response)

    def run_load(self, bodies, seconds, connection_count=PEAK_CONNECTION_COUNT, pause_milliseconds=0):
        """Send `bodies` in rotation for `seconds`. Any failed request fails the benchmark."""
        with tempfile.NamedTemporaryFile("w") as file:
            print(*map(json.dumps, bodies), sep="\n", file=file, flush=True)
            command = ["wrk", "-t1", f"-c{connection_count}", f"-d{seconds}s", "--timeout", "10s"]
            command += ["-s", Path(__file__).with_suffix(".lua"), self.url, "--", file.name, str(pause_milliseconds)]
            start_cpu_seconds = self.get_cpu_seconds()
            output = subprocess.check_output(command, text=True)
        request_count, microseconds, median, p99, error_count = map(float, output.splitlines()[-1].split())
        assert error_count == 0, output
        cpu_microseconds = 1e6 * (self.get_cpu_seconds() - start_cpu_seconds) / request_count
        rate = 1e6 * request_count / microseconds
        return LoadResult(int(request_count), rate, median / 1000, p99 / 1000, cpu_microseconds)


@contextmanager
def run_server(command, ready_path, scoring_path):
    """Yield the `Server` of `command` on a free loopback port, once `ready_path` answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    process = psutil.Popen([*command, "--port", str(port)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    server = Server(process, f"http://127.0.0.1:{port}{scoring_path}")
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    try:
        while True:
            assert process.poll() is None and time.monotonic() < deadline, f"{command} did not start"
            with suppress(OSError), urlopen(f"http://127.0.0.1:{port}{ready_path}"):
                break
            time.sleep(0.2)
        yield server
    finally:
        with suppress(psutil.NoSuchProcess):
            processes = server.list_processes()
            for item in processes:
                item.terminate()
            psutil.wait_procs(processes, START_TIMEOUT_SECONDS)


def train_model(data_directory, directory):
    options = {"workspace": directory / "workspace", "quiet": True}
    recipe = directory / "recipe.toml"
    zoo.init(data_directory / "train.csv.gz", label=SAMPLES[SAMPLE][0], id=["id"], output=recipe, **options)
    return zoo.export(zoo.run(recipe, **options).final, directory / "export", **options)


def measure_mlflow(export, records, expected, seconds, directory):
    from zoo.tracking.mlflow_model import save_model

    save_model(export, directory / "mlflow", "0" * 32)
    command = [sys.executable, "-m", "mlflow", "models", "serve", "-m", directory / "mlflow", "--env-manager", "local"]
    bodies = [{"dataframe_records": [record]} for record in records]
    with run_server(command, "/ping", "/invocations") as server:
        # These requests also make the model compile its plan, as `zoo serve` does before it is ready.
        assert [server.post_body(body)["predictions"][0] for body in bodies[: len(expected)]] == expected
        return server.run_load(bodies, seconds)


def measure_candidates(server, records, seconds):
    requests = build_requests(records, SAMPLES[SAMPLE][1])
    bodies = [{"context": context, "candidates": candidates} for candidates, context in requests]
    peak = server.run_load(bodies, seconds)
    print_row(f"{CANDIDATE_COUNT} candidates, peak", str(peak))
    # A connection's cycle is its pause and one response. The pause is rounded down, so the rate errs upward.
    cycle_milliseconds = 1000 * PACED_CONNECTION_COUNT / (peak.requests_per_second / 2)
    pause_milliseconds = cycle_milliseconds - 2000 / peak.requests_per_second
    paced = server.run_load(bodies, 2 * seconds, PACED_CONNECTION_COUNT, pause_milliseconds)
    print_row(f"{CANDIDATE_COUNT} candidates, half of the peak (target: p99 under 5 ms)", str(paced))


def measure_memory(server, records, seconds, soak_seconds):
    """Print the resident memory while every request has a new category, until `soak_seconds` at the latest."""
    bodies = [{"rows": [record | {"device_ip": "@UNIQUE@"}]} for record in records]
    deadline = time.monotonic() + soak_seconds
    request_count = 0
    megabytes = [server.get_resident_megabytes()]
    while request_count < SOAK_REQUEST_COUNT and time.monotonic() < deadline:
        request_count += server.run_load(bodies, seconds).request_count
        megabytes.append(server.get_resident_megabytes())
    print_row(f"resident MB over {request_count:,} requests", ", ".join(f"{value:.1f}" for value in megabytes))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--export", type=Path, help="an export trained on the sample, to skip training")
    parser.add_argument("--seconds", type=int, default=5, help="the duration of one measurement")
    parser.add_argument("--soak-seconds", type=int, default=150, help="the time limit of the memory measurement")
    arguments = parser.parse_args()
    os.environ |= {"ZOO_TRACKING": "off", "MLFLOW_DISABLE_TELEMETRY": "true"}
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # MLflow runs `uvicorn`
    data_directory = Path(os.environ["ZOO_REAL_DATA"], SAMPLE)
    records = pd.read_csv(data_directory / "test.csv.gz", nrows=ROW_COUNT).drop(columns="id").to_dict("records")
    print("| case | result |\n|---|---|")
    with tempfile.TemporaryDirectory(prefix="zoo-bench-") as name:
        export = arguments.export or train_model(data_directory, Path(name))
        expected = zoo.load(export).predict(records[:20]).tolist()
        peer = measure_mlflow(export, records, expected, arguments.seconds, Path(name))
        print_row("one row, `mlflow models serve`", str(peer))
        with run_server([*ZOO_COMMAND, "serve", export], "/ready", "/predict") as server:
            assert server.post_body({"rows": records[:20]})["probabilities"] == expected
            result = server.run_load([{"rows": [record]} for record in records], arguments.seconds)
            print_row("one row, `zoo serve`", str(result))
            print_row("ratio (target: 10x)", f"{result.requests_per_second / peer.requests_per_second:.1f}x")
            measure_candidates(server, records, arguments.seconds)
            measure_memory(server, records, arguments.seconds, arguments.soak_seconds)


if __name__ == "__main__":
    main()
