"""`lr` against scikit-learn and `mifm` against xLearn's FM, on a generated shop with Tmall's level counts.

For `lr`, each solver is timed at the fewest iterations that bring it within GAP of the optimum. xLearn reads its
binary cache of the flattened bags, an instance per row and event with the row's label; a row's score is their mean.
In the scoring job both sides read a binary file, score every instance and write its score as a line of text.
"""

import warnings
from functools import partial

import numpy as np
from scipy import sparse
from scipy.special import expit

from tests.benchmarks.harness import Job, Timing
from tests.benchmarks.jobs_fields import run_xlearn, write_scores
from tests.benchmarks.older_peers import timed
from zoo.kernels import run_parallel
from zoo.plugin import Bags, Input, Layout, Ragged, Sparse
from zoo_plugins.lr import Lr
from zoo_plugins.mifm import Mifm

SHOP = Layout(("merchant", "item", "category", "brand", "action"), (4995, 1_090_071, 1658, 8444, 4))
ITEMS_PER_MERCHANT = SHOP.sizes[1] // SHOP.sizes[0]
L2, GAP = 15.0, 1e-4


def draw_skewed(rng, size, count):
    return (size * rng.random(count) ** 3).astype(np.int32)


def generate_events(rng, merchant):
    """Levels (events, 5). An item has one merchant, category and brand, so fields are correlated as in real logs."""
    item_index = draw_skewed(rng, ITEMS_PER_MERCHANT, len(merchant))
    category, brand = (merchant * 7 + item_index % 5) % SHOP.sizes[2], (merchant * 2 + item_index % 3) % SHOP.sizes[3]
    action = np.searchsorted([0.884, 0.885, 0.945], rng.random(len(merchant)))
    columns = [merchant, merchant * ITEMS_PER_MERCHANT + item_index, category, brand, action]
    return (np.column_stack(columns) + SHOP.offsets[:-1]).astype(np.int32)


def draw_labels(rng, score):
    return (rng.random(len(score)) < expit(score - score.mean() - 3)).astype(np.float32)


def compute_log_loss(label, probability):
    return float(-np.log(np.where(label == 1, probability, 1 - probability)).mean())


def time_partitioned_scoring(predict, x, threads):
    """Return the seconds to score `x` with one partition per thread, and the probabilities."""
    rows = min(1 << 16, -(-len(x) // threads))
    parts = [x[start : start + rows] for start in range(0, len(x), rows)]
    predict(x[:1])
    seconds, results = timed(
        lambda: run_parallel(threads, lambda thread_index: [predict(part) for part in parts[thread_index::threads]])
    )
    return seconds, np.concatenate([results[index % threads][index // threads] for index in range(len(parts))])


def fit_model(plugin, settings, x, label, threads):
    model = plugin(plugin.Params(**settings), SHOP, 0)
    list(model.fit(Input.from_arrays(x, label, threads=threads), range(model.params.steps)))
    return model


# Logistic regression


def prepare_lr(full, small, directory, quick):
    """A row counts the merchants, items, categories and brands of about eight events."""
    rows, rng = small if quick else full, np.random.default_rng(0)
    counts = rng.geometric(1 / 8, rows)
    levels = generate_events(rng, draw_skewed(rng, SHOP.sizes[0], counts.sum()))[:, :4]
    starts = np.append(0, np.cumsum(4 * counts))
    matrix = sparse.csr_matrix((np.ones(levels.size), levels.ravel(), starts), (rows, SHOP.levels))
    matrix.sum_duplicates()
    matrix.data[:] = 1
    label = draw_labels(rng, matrix @ rng.normal(0, 0.2, SHOP.levels))
    np.savez(directory / "rows", starts=matrix.indptr, levels=matrix.indices, label=label)
    x, matrix, label = read_lr(directory)
    state = fit_model(Lr, {"l2": L2, "tolerance": 1e-8}, x[:260_000], label[:260_000], 2).state()
    np.savez(directory / "optimum", **{name: array for name, array in state.items() if not name.startswith("_")})
    return f"{rows:,} x {SHOP.levels:,}, {matrix.nnz / rows:.0f} entries a row"


def read_lr(directory):
    saved = dict(np.load(directory / "rows.npz"))
    hot, label = Ragged.from_lengths(np.diff(saved["starts"]), saved["levels"]), saved["label"]
    matrix = sparse.csr_matrix((np.ones(len(hot.levels)), hot.levels, saved["starts"]), (len(label), SHOP.levels))
    return Sparse(hot, np.empty((len(label), 0), np.float32)), matrix, label


def time_convergence(solve, iteration_counts, directory, threads):
    x, matrix, label = read_lr(directory)

    def objective(weights, intercept):
        z = matrix @ weights + intercept
        return ((np.logaddexp(0, z) - label * z).sum() + L2 / 2 * (weights.astype(float) ** 2).sum()) / len(label)

    optimum = np.load(directory / "optimum.npz")
    target_objective = objective(optimum["weights"], optimum["intercept"]) * (1 + GAP)
    solve(x[:1000], matrix[:1000], label[:1000], 1, threads)
    for iterations in iteration_counts:
        seconds, solution = solve(x, matrix, label, iterations, threads)
        if objective(*solution) <= target_objective:
            break
    return Timing(seconds, objective(*solution))


def run_our_solver(x, matrix, label, iterations, threads):
    model, data = Lr(Lr.Params(l2=L2, iterations=iterations), SHOP, 0), Input.from_arrays(x, label, threads=threads)
    seconds, _ = timed(lambda: list(model.fit(data, range(model.params.steps))))
    return seconds, (model.state()["weights"], model.state()["intercept"])


def run_scikit_learn_solver(settings, x, matrix, label, iterations, threads):
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    warnings.simplefilter("ignore", ConvergenceWarning)
    warnings.simplefilter("ignore", FutureWarning)  # liblinear is deprecated, and still the fastest
    model = LogisticRegression(alpha=L2, tol=1e-12, max_iter=iterations, random_state=0, **settings)
    return timed(lambda: model.fit(matrix, label))[0], (model.coef_[0], model.intercept_)


def time_our_lr_scoring(directory, threads):
    x, _, label = read_lr(directory)
    model = Lr(Lr.Params(), SHOP, 0)
    model.restore(dict(np.load(directory / "optimum.npz")))
    seconds, probability = time_partitioned_scoring(model.predict, x, threads)
    return Timing(seconds, compute_log_loss(label, probability))


def time_scikit_learn_scoring(directory, threads):
    from sklearn.linear_model import LogisticRegression

    _, matrix, label = read_lr(directory)
    model, optimum = LogisticRegression(), np.load(directory / "optimum.npz")
    model.classes_, model.intercept_ = np.arange(2), optimum["intercept"]
    model.coef_ = optimum["weights"][None].astype(float)
    model.predict_proba(matrix[:1])
    seconds, probability = timed(lambda: model.predict_proba(matrix))
    return Timing(seconds, compute_log_loss(label, probability[:, 1]))


# The multi-instance factorisation machine


def generate_bags(rows, seed=0):
    """1.23 rows a user, and 130 events a bag in visits of four. Merchants, and events at them, make a repeat buyer."""
    rng, users = np.random.default_rng(seed), int(rows / 1.23)
    visits = np.ceil(rng.lognormal(np.log(32) - 0.5, 1, users)).astype(int)
    lengths = rng.geometric(1 / 4, visits.sum())
    levels = generate_events(rng, draw_skewed(rng, SHOP.sizes[0], visits.sum()).repeat(lengths))
    starts = np.append(0, np.cumsum(lengths))[np.append(0, np.cumsum(visits))]
    user = np.sort(np.append(np.arange(users), rng.integers(0, users, rows - users)))
    first, last = starts[user], starts[user + 1]
    x = Bags(first, last, levels[rng.integers(first, last), 0], levels, np.empty((len(levels), 0), np.float32))
    row, event, flagged = flatten_bags(x)
    interest = np.array([0.3, 1, 2, 1])[levels[event[flagged], 4] - SHOP.offsets[4]]
    score = 0.7 * np.log1p(np.bincount(row[flagged], interest, rows)) + 0.1 * np.log(last - first)
    return x, draw_labels(rng, score + rng.normal(0, 0.5, SHOP.sizes[0])[x.match])


def flatten_bags(x):
    """Each instance's row, event and flag."""
    sizes = x.last - x.first
    row = np.arange(len(x), dtype=np.int32).repeat(sizes)
    event = np.arange(len(row)) + (x.last - np.cumsum(sizes))[row]
    return row, event, x.levels[event, 0] == x.match[row]


def read_bags(directory, name):
    saved = dict(np.load(directory / f"{name}.npz"))
    label = saved.pop("label")
    return Bags(**saved), label


def prepare_mifm(full, small, directory, quick):
    import polars as pl

    train, test = small if quick else full
    all_bags, label = generate_bags(train + test)
    for name, rows in (("train", slice(train)), ("test", slice(train, None))):
        x = all_bags[rows]
        np.savez(directory / name, label=label[rows], **vars(x))
        row, event, flagged = flatten_bags(x)
        frame = pl.DataFrame(x.levels[event], orient="row").with_columns(
            pl.all().cast(pl.String) + ":1", flag=flagged, label=label[rows][row].astype(np.int8)
        )
        flag = pl.when("flag").then(pl.lit(f"{SHOP.levels}:1"))
        lines = frame.select(pl.concat_str("label", "^column.*$", flag, separator=" ", ignore_nulls=True))
        lines.write_csv(directory / f"{name}.txt", include_header=False, quote_style="never")
    run_xlearn({"epoch": 1}, directory, 2, "linear")  # makes its binary caches
    return f"{train:,} bags to train, {test:,} to score; {np.mean(all_bags.last - all_bags.first):.0f} events each, k=4"


def run_our_mifm(directory, threads):
    (x, label), one_epoch = read_bags(directory, "train"), {"k": 4, "epochs": 1, "iterations": 0}
    fit_model(Mifm, one_epoch, x[:300], label[:300], threads)
    train_seconds, model = timed(lambda: fit_model(Mifm, one_epoch, x, label, threads))
    _, probability = time_partitioned_scoring(model.predict, read_bags(directory, "test")[0], threads)
    return train_seconds, time_instance_scoring(model, directory, threads), probability


def time_instance_scoring(model, directory, threads):
    """Return the seconds to read the test bags, score each instance as a bag of one event, and write the scores."""
    read_seconds, (bags, _) = timed(lambda: read_bags(directory, "test"))
    row, event, _ = flatten_bags(bags)  # xLearn's cache is already flattened
    instances = Bags(event, event + 1, bags.match[row], bags.levels, bags.numbers)
    score_seconds, probabilities = time_partitioned_scoring(model.predict, instances, threads)
    write_seconds, _ = timed(lambda: write_scores(directory / "our_scores", probabilities))
    return read_seconds + score_seconds + write_seconds


def run_xlearn_fm(directory, threads):
    *seconds, scores = run_xlearn({"k": 4, "epoch": 1, "lr": 0.02, "lambda": 2e-5}, directory, threads, "fm")
    row = flatten_bags(read_bags(directory, "test")[0])[0]
    return *seconds, np.bincount(row, scores) / np.bincount(row)


def time_bag_phase(phase, implementation, directory, threads):
    train_seconds, score_seconds, probability = implementation(directory, threads)
    seconds = {"train": train_seconds, "score": score_seconds}[phase]
    return Timing(seconds, compute_log_loss(read_bags(directory, "test")[1], probability))


def create_mifm_job(name, phase, target, full, small):
    peers = {"xLearn FM": (partial(time_bag_phase, phase, run_xlearn_fm), target)}
    return Job(name, partial(prepare_mifm, full, small), partial(time_bag_phase, phase, run_our_mifm), peers)


def create_solver_peer(iteration_counts, **settings):
    return partial(time_convergence, partial(run_scikit_learn_solver, settings), iteration_counts), 3


JOBS = [
    Job(
        "lr",
        partial(prepare_lr, 260_000, 50_000),
        partial(time_convergence, run_our_solver, range(10, 40)),
        {
            "scikit-learn liblinear, dual": create_solver_peer(
                range(3, 20), solver="liblinear", dual=True, intercept_scaling=2
            ),
            "scikit-learn newton-cg": create_solver_peer(range(5, 20), solver="newton-cg"),
        },
    ),
    Job(
        "lr-scoring",
        partial(prepare_lr, 1_000_000, 260_000),
        time_our_lr_scoring,
        {"scikit-learn": (time_scikit_learn_scoring, 2)},
    ),
    create_mifm_job("mifm", "train", 3, full=(80_000, 10_000), small=(12_000, 3_000)),
    create_mifm_job("mifm-scoring", "score", 2, full=(20_000, 40_000), small=(5_000, 8_000)),
]
