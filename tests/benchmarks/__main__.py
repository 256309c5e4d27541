"""`python -m tests.benchmarks [--quick] [JOB...]` prints the speed table. Every `jobs_*.py` here lists its `JOBS`."""

import argparse
import importlib
from pathlib import Path

from tests.benchmarks.harness import iter_table_rows

HEADER = ["job", "input", "peer", "threads", "seconds, ours / peer", "ratio", "target", "loss", "peak MB"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", help="names of jobs; all by default")
    parser.add_argument("--quick", action="store_true", help="smaller inputs")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    options = parser.parse_args()
    for row in (HEADER, ["---"] * len(HEADER)):
        print("|", " | ".join(row), "|")
    for path in sorted(Path(__file__).parent.glob("jobs_*.py")):
        for job in importlib.import_module(f"tests.benchmarks.{path.stem}").JOBS:
            if not options.jobs or job.name in options.jobs:
                for row in iter_table_rows(job, options.quick, options.rounds, tuple(options.threads)):
                    print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
