# /// script
# requires-python = ">=3.11,<3.13"
# dependencies = ["catboost==1.2.10", "datatable==1.1.0", "vowpalwabbit==9.11.9"]
# ///
"""The peers that have no build for our Python. `harness.older_peer` has uv run this file under one that they support.

A call arrives on standard input. Each peer times itself, so starting this process counts against nobody.
"""

import os
import pickle
import sys
import time
from pathlib import Path


def timed(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def datatable(folder, threads, settings):
    """The seconds to train, the seconds to score, and the probabilities."""
    import datatable as dt
    import numpy as np
    from datatable.models import Ftrl

    dt.options.nthreads, dt.options.progress.enabled = threads, False
    train, test = (np.load(f"{folder}/{name}.npz") for name in ("train", "test"))
    frames, clicks = [dt.Frame(list(rows["columns"])) for rows in (train, test)], dt.Frame(train["label"] == 1)
    model = Ftrl(**settings)
    train_seconds, _ = timed(lambda: model.fit(frames[0], clicks))
    score_seconds, scores = timed(lambda: model.predict(frames[1]))
    return train_seconds, score_seconds, scores[:, -1].to_numpy().ravel()


def vowpal_wabbit(*commands):
    """For each command line, the seconds to run it, and then to save its model."""
    from vowpalwabbit import Workspace

    def run(arguments):
        seconds, workspace = timed(lambda: Workspace(f"--quiet {arguments}"))
        return seconds, timed(workspace.finish)[0]

    return [run(arguments) for arguments in commands]


def catboost(learn, score, settings):
    """The logits of `score`, by which it also stops early. Both are a dict of columns and the labels."""
    import pandas as pd
    from catboost import CatBoostClassifier

    learn, score = ((pd.DataFrame(columns), label) for columns, label in (learn, score))
    model = CatBoostClassifier(**settings, thread_count=1, allow_writing_files=False)
    model.fit(*learn, eval_set=score, early_stopping_rounds=60, verbose=False)
    return model.predict(score[0], "RawFormulaVal", thread_count=1)


def peak_megabytes():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) // 1024


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # what a peer prints must stay out of the answer
        name, arguments = pickle.load(sys.stdin.buffer)
        pickle.dump((globals()[name](*arguments), peak_megabytes()), answer)
