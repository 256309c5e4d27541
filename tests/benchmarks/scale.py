"""`python -m tests.benchmarks.scale CHECK` runs `zoo` on generated data of a contest's size, under a memory budget."""

import argparse
import contextlib
import json
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from tests.benchmarks.harness import ZOO_COMMAND
from zoo.datasets import avazu, tmall
from zoo_featurestore.storage.array_file import compute_file_digest

BASIC = ["C1", "C1?", "C2?", "banner_pos", "site_*", "app_*", "device_*", "hour_of_day"]  # 22 fields
SMALL_FFM = ["--set", "models.fm.k=4", "--set", f"models.fm.features={json.dumps(BASIC)}"]


def measure_command(title, directory, *arguments):
    """Run `zoo` with `arguments`, and print its time and the total peak resident memory of its processes."""
    start_time, peak = time.perf_counter(), 0
    command = [*ZOO_COMMAND, *map(str, arguments), "--workspace", directory / "workspace", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        while child.poll() is None:
            with contextlib.suppress(psutil.Error, OSError, IndexError):
                process = psutil.Process(child.pid)
                peak_rss = int(Path(f"/proc/{child.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
                peak = max(
                    peak, peak_rss, sum(member.memory_info().rss for member in [process, *process.children(True)])
                )
            time.sleep(0.1)
        assert child.returncode == 0, f"{title} failed"
        runs = json.load(child.stdout).get("runs", [])
    seconds, disk = (
        time.perf_counter() - start_time,
        subprocess.check_output(["du", "-sb", directory / "workspace"]).split()[0],
    )
    print(f"{title}: {seconds:.0f} s, peak {peak / 1e6:.0f} MB, workspace {int(disk) / 1e9:.1f} GB")
    for run in runs:
        print(
            " ",
            {key: run[key] for key in ("name", "logloss", "auc", "train_rows", "epochs", "train_seconds")},
            flush=True,
        )
    return seconds


def run_avazu(directory, rows, memory):
    if not (directory / "train.csv").exists():
        directory.mkdir(exist_ok=True)
        avazu.generate_dataset(directory, rows)
    budget = ["--memory", memory] if memory else []
    arguments = ["run", "avazu-paper", "--data", directory, *SMALL_FFM, *budget, "-o", directory / "out.csv"]
    return measure_command(f"avazu, {rows:,} rows, --memory {memory}", directory, *arguments)


def check_avazu(directory, rows=40_400_000):
    run_avazu(directory, rows, "4GB")


def check_wide_ffm(directory, rows=40_400_000):
    """Measure the paper's FFM on the data of the `avazu` check. `tune --time 0` runs only the validation fit."""
    arguments = ["tune", "avazu-paper", "fm", "--data", directory, "--set", "epochs=1", "--time", "0", "--no-tracking"]
    measure_command("the paper's FFM, one epoch and its validation", directory, *arguments, "--memory", "4GB")


def check_tmall(directory, rows=55_000_000):
    tmall.generate_dataset(directory, rows)
    arguments = ["run", "tmall-paper", "--data", directory, "--memory", "4GB", "-o", directory / "out.csv"]
    measure_command(f"tmall, {rows:,} log rows, --memory 4GB", directory, *arguments)


def check_growth(directory, rows=10_000_000):
    small, large = (run_avazu(directory / str(size), size, "1500MB") for size in (rows // 10, rows))
    print(f"ten times the rows took {large / small:.1f} times as long")
    directory = directory / str(rows)
    budgeted = compute_file_digest(directory / "out.csv")
    subprocess.run(["rm", "-r", directory / "workspace"], check=True)
    run_avazu(directory, rows, None)
    print("the same predictions with no budget:", compute_file_digest(directory / "out.csv") == budgeted)


if __name__ == "__main__":
    checks = {name.removeprefix("check_"): check for name, check in globals().items() if name.startswith("check_")}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="+", choices=checks)
    parser.add_argument("--rows", type=int, help="in place of the contest's size")
    parser.add_argument("--directory", type=Path, help="keep the data and the workspace here")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        for name in options.checks:
            checks[name](options.directory or Path(temporary), *filter(None, [options.rows]))
