"""`ffm` against xLearn, and `ftrl` against datatable and Vowpal Wabbit, on generated Avazu-shaped rows.

Every implementation gets the same integer columns, rare values already merged, in its fastest form: xLearn and
Vowpal Wabbit their binary caches, datatable a frame in memory. Saving and loading models is not timed.

In a scoring job both sides do the same input and output. Against datatable, rows and scores stay in memory. Against
Vowpal Wabbit, both read a binary file and write nothing. xLearn always writes its scores as text, so we do too.
"""

import os
import re
from contextlib import chdir, contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.csv

from tests.benchmarks.harness import Job, Timing, older_peer
from tests.benchmarks.older_peers import timed
from zoo.plugin import Fields, Input, Layout
from zoo_plugins.ffm.model import Ffm
from zoo_plugins.ftrl.model import Ftrl

# Levels of the contest's 22 columns, in its file's order (Table 4 of the paper).
AVAZU_LEVELS = (24, 7, 5, 4737, 7745, 26, 8552, 559, 36, 2686408, 6729486, 8251, 5, 4, 2626, 8, 9, 435, 4, 68, 172, 60)
FFM_EPOCHS = 2


def generate_rows(rows, fields, min_count, seed=0):
    """Columns (fields, rows) of Zipf-distributed codes, and clicks from planted main and rank-2 pair effects."""
    rng = np.random.default_rng(seed)
    sizes = np.resize(AVAZU_LEVELS, fields)
    columns = np.array([((size + 1.0) ** rng.random(rows)).astype(np.int32) - 1 for size in sizes])
    score = np.full(rows, -1.8)
    for column, size in zip(columns, sizes, strict=True):
        score += rng.normal(0, 0.8 / fields**0.5, size)[column]
    for i, j in rng.permutation(np.column_stack(np.triu_indices(fields, 1)))[:fields].repeat(2, axis=0):
        score += rng.normal(0, 0.5 / fields**0.5, sizes[i])[columns[i]] * rng.normal(size=sizes[j])[columns[j]]
    for column in columns:
        common = np.flatnonzero(np.bincount(column) >= min_count)
        codes = np.zeros(column.max() + 1, np.int32)
        codes[common] = 1 + rng.permutation(len(common))
        column[:] = codes[column]
    return columns, (rng.random(rows) < 1 / (1 + np.exp(-score))).astype(np.float32)


def save_rows(directory, train, test, fields, min_count):
    columns, label = generate_rows(train + test, fields, min_count)
    for name, rows in (("train", slice(train)), ("test", slice(train, None))):
        np.savez(directory / name, columns=columns[:, rows], label=label[rows], sizes=columns.max(axis=1) + 1)


def read_rows(directory, name):
    with np.load(directory / f"{name}.npz") as saved:
        return saved["columns"], saved["label"], saved["sizes"]


def write_text(directory, name, start, token):
    """A line per row: `start(label)`, then `token(field, level)` for each field. Both are Polars expressions."""
    import polars as pl

    columns, label, sizes = read_rows(directory, name)
    frame = pl.DataFrame({str(f): column + sizes[:f].sum() for f, column in enumerate(columns)} | {"label": label})
    tokens = [token(f, pl.col(str(f))).alias(str(f)) for f in range(len(columns))]
    lines = frame.lazy().select(start(pl.col("label").cast(pl.Int8)), *tokens)
    lines.sink_csv(directory / f"{name}.txt", include_header=False, separator=" ", quote_style="never")


def compute_log_loss(directory, probability):
    return float(-np.log(np.where(read_rows(directory, "test")[1] == 1, probability, 1 - probability)).mean())


def write_scores(path, probabilities):
    """Write one probability per line, as xLearn does."""
    table = pa.table({"probability": probabilities.astype(np.float32)})
    pyarrow.csv.write_csv(table, path, pyarrow.csv.WriteOptions(include_header=False))


def time_training(implementation, directory, threads):
    train_seconds, _, probability = implementation(directory, threads)
    return Timing(train_seconds, compute_log_loss(directory, probability))


def time_scoring(implementation, directory, threads):
    _, score_seconds, probability = implementation(directory, threads)
    return Timing(score_seconds, compute_log_loss(directory, probability))


# Implementations return the seconds to train, the seconds to score the test rows, and those rows' probabilities.


def run_ours(plugin, settings, directory, threads, reads_file=False, writes_file=False):
    columns, label, sizes = read_rows(directory, "train")
    test = read_rows(directory, "test")[0]
    layout = Layout(tuple(map(str, range(len(sizes)))), tuple(map(int, sizes)))
    model, offsets = plugin(plugin.Params(**settings), layout, 0), layout.offsets[:-1].astype(np.int32)

    def build_fields(columns, rows):
        return Fields(np.add(columns[:, rows.start : rows.stop].T, offsets, order="C"))

    def train(columns, label):
        """Each partition is rebuilt in every epoch, as under a tight memory budget."""
        spans = Input.from_arrays(range(len(label)), label, threads=threads)
        data = replace(
            spans, _load_partition=lambda index: replace(spans[index], x=build_fields(columns, spans[index].x))
        )
        list(model.fit(data, range(model.params.steps)))

    def score(columns):
        spans = Input.from_arrays(range(columns.shape[1]), np.ones(columns.shape[1]), threads=threads)
        return np.concatenate(list(spans.map(lambda part: model.predict(build_fields(columns, part.x)))))

    def score_test_rows():
        probabilities = score(read_rows(directory, "test")[0] if reads_file else test)
        if writes_file:
            write_scores(directory / "our_scores", probabilities)
        return probabilities

    train(columns[:, :1000], label[:1000])
    write_scores(directory / "our_scores", score(test[:, :10]))
    return timed(lambda: train(columns, label))[0], *timed(score_test_rows)


@contextmanager
def redirect_output(path):
    """Redirect file descriptor 1 to `path`, which also captures the output of compiled code."""
    original_stdout = os.dup(1)
    with path.open("w") as file:
        os.dup2(file.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(original_stdout, 1)
            os.close(original_stdout)


def time_xlearn_call(directory, work, untimed):
    """Return the seconds of the xLearn call `work`, minus the time that it reports for saving or loading its model."""
    with redirect_output(directory / "printed"):
        seconds, _ = timed(work)
    return seconds - float(re.search(rf"{untimed} model: ([\d.]+)", (directory / "printed").read_text())[1])


def run_xlearn(settings, directory, threads, kind="ffm"):
    import xlearn

    model, saved = getattr(xlearn, f"create_{kind}")(), str(directory / "model")
    model.setTrain(str(directory / "train.txt"))
    model.setTest(str(directory / "test.txt"))
    model.setQuiet()
    model.setSigmoid()
    settings = {"task": "binary", "nthread": threads, "log": str(directory / "log"), **settings}
    train_seconds = time_xlearn_call(directory, lambda: model.fit(settings, saved), "saving")
    score_seconds = time_xlearn_call(directory, lambda: model.predict(saved, str(directory / "scores")), "loading")
    return train_seconds, score_seconds, np.loadtxt(directory / "scores")


def run_datatable(directory, threads, alpha=0.07):
    settings = {"alpha": alpha, "beta": 1, "lambda1": 0.01, "lambda2": 1, "nbins": 1 << 22, "nepochs": 1}
    return older_peer("datatable", str(directory), threads, settings)


def run_vowpal_wabbit(directory, threads, alpha=0.07):
    """It takes no thread count: one thread reads the cache while another trains.

    The timed scoring pass writes nothing. A second pass, which is not timed, writes the scores for the loss.
    """
    train, test = (f"-d {name}.txt --cache_file {name}.cache --loss_function logistic" for name in ("train", "test"))
    learning = f"{train} -b 22 --ftrl --ftrl_alpha {alpha} --ftrl_beta 1 --l1 0.01 --l2 1 -f model"
    testing = f"{test} -t -i model"
    with chdir(directory):
        times = older_peer("vowpal_wabbit", learning, "-t -i model", testing, f"{testing} -p scores")
    (train_seconds, _), (loading, _), (score_seconds, _), _ = times
    return train_seconds, score_seconds - loading, 1 / (1 + np.exp(-np.loadtxt(directory / "scores")))


def prepare_ffm(fields, k, full, small, directory, quick):
    import polars as pl

    train, test = small if quick else full
    save_rows(directory, train, test, fields, min_count=100)
    for name in ("train", "test"):
        write_text(directory, name, lambda label: label, lambda f, level: pl.format(f"{f}:{{}}:1", level))
    run_xlearn({"epoch": 1}, directory, 2, "linear")  # makes its binary caches
    return f"{train:,} rows to train, {test:,} to score; {fields} fields, k={k}"


def prepare_ftrl(full, small, directory, quick):
    import polars as pl

    train, test = small if quick else full
    save_rows(directory, train, test, 22, min_count=3)
    for name in ("train", "test"):
        write_text(directory, name, lambda label: pl.format("{} |", 2 * label - 1), lambda _, level: level)
    run_vowpal_wabbit(directory, 2)  # makes its caches
    return f"{train:,} rows to train, {test:,} to score; 22 fields"


def create_ffm_job(name, measure, target, fields, k, full, small):
    settings = {"k": k, "epochs": FFM_EPOCHS, "learning_rate": 0.2}
    implementation = partial(run_ours, Ffm, settings, reads_file=True, writes_file=True)
    peer = partial(run_xlearn, {"k": k, "epoch": FFM_EPOCHS, "lr": 0.2, "lambda": 2e-5})
    prepare = partial(prepare_ffm, fields, k, full, small)
    return Job(name, prepare, partial(measure, implementation), {"xLearn": (partial(measure, peer), target)})


def create_ftrl_job(name, measure, targets, full, small, reads_file=False):
    """`targets` gives the target ratio for each peer to run, by name."""
    implementations = {"datatable": run_datatable, "Vowpal Wabbit": run_vowpal_wabbit}
    peers = {peer: (partial(measure, implementations[peer]), target) for peer, target in targets.items()}
    implementation = partial(run_ours, Ftrl, {}, reads_file=reads_file)
    return Job(name, partial(prepare_ftrl, full, small), partial(measure, implementation), peers)


JOBS = [
    create_ffm_job("ffm", time_training, 5, 22, 4, full=(4_000_000, 200_000), small=(500_000, 50_000)),
    create_ffm_job("ffm-paper", time_training, 3, 66, 20, full=(400_000, 30_000), small=(25_000, 5_000)),
    create_ffm_job("ffm-scoring", time_scoring, 2, 22, 4, full=(1_000_000, 1_000_000), small=(200_000, 300_000)),
    create_ftrl_job(
        "ftrl",
        time_training,
        {"datatable": 4, "Vowpal Wabbit": 10},
        full=(4_000_000, 200_000),
        small=(1_000_000, 50_000),
    ),
    create_ftrl_job(
        "ftrl-scoring", time_scoring, {"datatable": 2}, full=(1_000_000, 1_000_000), small=(200_000, 300_000)
    ),
    create_ftrl_job(
        "ftrl-file-scoring",
        time_scoring,
        {"Vowpal Wabbit": 2},
        full=(1_000_000, 1_000_000),
        small=(200_000, 300_000),
        reads_file=True,
    ),
]
