"""Online scoring against CatBoost, and whole short commands, on unedited `zoo init` recipes for the real samples.

ZOO_REAL_DATA=DIR python -m tests.benchmarks.latency [SAMPLE ...]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import zoo
from tests.benchmarks import catboost_latency
from tests.benchmarks.catboost_latency import measure_latencies
from tests.benchmarks.harness import ZOO_COMMAND

ROW_COUNT = 1000
CANDIDATE_COUNT = 100
# For each sample: its label, and the columns that differ between candidates. The others are the context.
SAMPLES = {
    "avazu_10day": ("click", ["banner_pos", *(f"C{number}" for number in range(14, 22))]),
    "criteo": ("label", [f"C{number}" for number in range(14, 27)]),
}


def time_command(*arguments):
    """Return the minimum seconds of three runs of `zoo` with `arguments`. The first may compile."""
    durations = []
    for _ in range(3):
        start_time = time.perf_counter()
        subprocess.run([*ZOO_COMMAND, *map(str, arguments)], check=True, capture_output=True)
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def measure_catboost(*arguments):
    """Return `catboost_latency.measure_catboost(*arguments)`, run under a Python that CatBoost supports."""
    command = [sys.executable, "-m", "uv", "run", "--quiet", "--script", catboost_latency.__file__]
    return json.loads(subprocess.check_output(command, input=json.dumps(arguments), text=True))


def build_requests(records, candidate_columns):
    """Return (candidates, context) pairs, whose cells come from consecutive `records`."""
    requests = []
    for start in range(0, len(records) - CANDIDATE_COUNT, 5):
        rows = records[start : start + CANDIDATE_COUNT]
        context = {name: cell for name, cell in rows[0].items() if name not in candidate_columns}
        requests.append(([{name: row[name] for name in candidate_columns} for row in rows], context))
    return requests


def format_latencies(latencies):
    median, percentile_99 = 1e6 * np.percentile(latencies, [50, 99])
    return f"{median:,.0f} µs (p99 {percentile_99:,.0f})"


def measure_sample(directory, temporary_directory, workspace):
    """Yield the table rows for the sample in `directory`."""
    label, candidate_columns = SAMPLES[directory.name]
    recipe = temporary_directory / f"{directory.name}.toml"
    zoo.init(directory / "train.csv.gz", label=label, id=["id"], output=recipe, workspace=workspace, quiet=True)
    run = zoo.run(recipe, workspace=workspace, quiet=True).final
    model = zoo.load(run)
    model.warm_up()

    frame = pd.read_csv(directory / "test.csv.gz", nrows=ROW_COUNT).drop(columns="id")
    records = frame.to_dict("records")
    requests = build_requests(records, candidate_columns)
    expected = np.concatenate([batch.probability for batch in model.score_batches(frame, include_ids=False)])
    np.testing.assert_array_equal([model.predict(row)[0] for row in records], expected)
    row_latencies = measure_latencies(model.predict, records)
    request_latencies = measure_latencies(lambda request: model.predict(request[0], context=request[1]), requests)

    categorical = [name for name in frame if model.input_schema.get(name.lower(), "level") == "level"]
    columns = pd.read_csv(directory / "train.csv.gz")[[label, *frame]].to_dict("list")
    labels = columns.pop(label)
    peer_rows, peer_requests = measure_catboost(columns, labels, categorical, records, requests)
    for case, latencies, peer_latencies in (
        ("one row", row_latencies, peer_rows),
        (f"{CANDIDATE_COUNT} candidates", request_latencies, peer_requests),
    ):
        ratio = f"{np.median(peer_latencies) / np.median(latencies):.1f}x"
        yield f"{directory.name}: {case}", format_latencies(latencies), format_latencies(peer_latencies), ratio

    single_row_frames = [frame[row : row + 1] for row in range(200)]
    yield f"{directory.name}: one row as pandas", format_latencies(measure_latencies(model.predict, single_row_frames))
    rows_file = temporary_directory / "rows.csv"
    pd.read_csv(directory / "test.csv.gz", nrows=ROW_COUNT, dtype=str).to_csv(rows_file, index=False)
    output_file = temporary_directory / "out.csv"
    seconds = time_command("predict", run.run_id, rows_file, "-o", output_file, "--workspace", workspace)
    yield f"{directory.name}: zoo predict, {ROW_COUNT:,} rows", f"{seconds:.2f} s"


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    os.environ["ZOO_TRACKING"] = "off"
    print("| case | clickzoo | CatBoost | speed-up |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory(prefix="zoo-bench-") as name:
        workspace = Path(name, "workspace")
        for sample in sys.argv[1:] or SAMPLES:
            for row in measure_sample(Path(os.environ["ZOO_REAL_DATA"], sample), Path(name), workspace):
                print_row(*row)
        for command in ("runs", "plugins"):
            print_row(f"zoo {command}", f"{time_command(command, '--workspace', workspace):.2f} s")


if __name__ == "__main__":
    main()
