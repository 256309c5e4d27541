"""`gbrt` and `rf` against LightGBM, XGBoost and scikit-learn, from floats in memory: binning is timed on all sides.

All grow trees of the same size from 255 bins and try every cut. Our trees sample by gradient, as by default, and
LightGBM's boosting quantises its gradients. The peers' own samplers are off: in trials, LightGBM's GOSS cost over 0.001
of loss, and XGBoost's saved no time. Where the peers need too long for the usual 200 trees, all sides grow fewer.
"""

from functools import partial

import numpy as np

from tests.benchmarks.harness import Job, Timing
from tests.benchmarks.older_peers import timed
from tests.plugins.tree_samples import (
    apply_cuts,
    build_layout,
    compute_feature_cuts,
    fit_tree_model,
    generate_buyer_rows,
    generate_click_rows,
)
from zoo.kernels import run_parallel
from zoo_plugins.gbrt import BoostedTrees
from zoo_plugins.rf import RandomForest

DEFAULT_TREE_COUNT, LEAVES, FOREST_LEAVES = 200, 63, 1024
MIN_LEAF, L2, BAG_FRACTION = 20, 30.0, 0.632  # a bootstrap sample holds 63.2% of the rows


def prepare_inputs(sample, features, full, small, directory, quick):
    train, test, trees = small if quick else full
    x, label = sample(train + test, features, 0)
    for name, rows in (("train", slice(train)), ("test", slice(train, None))):
        np.savez(directory / name, x=x[:, rows], label=label[rows])
    (directory / "trees").write_text(str(trees))
    fewer = f" on both sides, not {DEFAULT_TREE_COUNT}" if trees < DEFAULT_TREE_COUNT else ""
    return f"{train:,} x {features}, {trees} trees{fewer}, {test:,} rows scored"


def read_rows(directory, name, order):
    """Floats (rows, features), laid out by row ("C") or by column ("F"), and labels."""
    with np.load(directory / f"{name}.npz") as saved:
        return np.asarray(saved["x"].T, order=order), saved["label"]


def time_implementation(train, orders, timing_scores, directory, threads):
    """`train(x, label, trees, threads)` returns a function that scores floats. `orders` are their fastest layouts."""
    (x, label), (test, test_label) = read_rows(directory, "train", orders[0]), read_rows(directory, "test", orders[1])
    train(np.asarray(x[:500], order=orders[0]), label[:500], 2, threads)(test[:100])
    trees = int((directory / "trees").read_text())
    train_seconds, score = timed(lambda: train(x, label, trees, threads))
    score_seconds, probability = timed(lambda: score(test))
    loss = -np.log(np.where(test_label == 1, probability, 1 - probability)).mean()
    return Timing(score_seconds if timing_scores else train_seconds, float(loss))


def get_learning_rate(trees):
    return min(0.1, 4 / trees)


def train_ours(kind, x, label, threads, **settings):
    cuts = compute_feature_cuts(x.T, threads)
    bins = apply_cuts(x.T, cuts, threads)
    model = fit_tree_model(
        kind, build_layout(cuts), bins, label, threads=threads, min_leaf=MIN_LEAF, cuts=255, **settings
    )

    def score(x):
        probability = np.empty(len(x))

        def score_row_range(thread_index):
            stop = len(x) * (thread_index + 1) // threads
            for start in range(len(x) * thread_index // threads, stop, 1 << 16):
                rows = slice(start, min(stop, start + (1 << 16)))
                probability[rows] = model.predict(apply_cuts(x[rows].T, cuts, 1))

        run_parallel(threads, score_row_range)
        return probability

    return score


def train_our_boosting(x, label, trees, threads):
    settings = {"leaves": LEAVES, "learning_rate": get_learning_rate(trees), "l2": L2, "column_sample": 1}
    return train_ours(BoostedTrees, x, label, threads, trees=trees, **settings)


def train_our_forest(x, label, trees, threads):
    settings = {"leaves": FOREST_LEAVES, "row_sample": BAG_FRACTION, "column_sample": x.shape[1] ** -0.5}
    return train_ours(RandomForest, x, label, threads, trees=trees, **settings)


def train_lightgbm(x, label, trees, threads, **settings):
    import lightgbm

    shared_settings = {"objective": "binary", "min_data_in_leaf": MIN_LEAF, "bin_construct_sample_cnt": 1 << 16}
    settings |= shared_settings | {"num_threads": threads, "verbose": -1}
    model = lightgbm.train(settings, lightgbm.Dataset(x, label, params=settings), trees)
    return partial(model.predict, num_threads=threads)


def train_lightgbm_boosting(x, label, trees, threads):
    settings = {
        "num_leaves": LEAVES,
        "learning_rate": get_learning_rate(trees),
        "lambda_l2": L2,
        "use_quantized_grad": True,
    }
    return train_lightgbm(x, label, trees, threads, **settings)


def train_lightgbm_forest(x, label, trees, threads):
    sampling = {"bagging_fraction": BAG_FRACTION, "bagging_freq": 1, "feature_fraction_bynode": x.shape[1] ** -0.5}
    return train_lightgbm(x, label, trees, threads, boosting="rf", num_leaves=FOREST_LEAVES, **sampling)


def train_xgboost(x, label, trees, threads):
    import xgboost

    shared_settings = {
        "objective": "binary:logistic",
        "grow_policy": "lossguide",
        "max_depth": 0,
        "lambda": L2,
        "max_bin": 255,
    }
    rows = xgboost.QuantileDMatrix(x, label, max_bin=255, nthread=threads)
    settings = shared_settings | {"max_leaves": LEAVES, "eta": get_learning_rate(trees), "nthread": threads}
    return xgboost.train(settings, rows, trees).inplace_predict


def train_scikit_learn(x, label, trees, threads):
    from sklearn.ensemble import RandomForestClassifier

    limits = {"max_leaf_nodes": FOREST_LEAVES, "min_samples_leaf": MIN_LEAF, "max_features": "sqrt"}
    forest = RandomForestClassifier(trees, n_jobs=threads, random_state=0, **limits).fit(x, label)
    return lambda x: forest.predict_proba(x)[:, 1].clip(1e-4, 1 - 1e-4)


BOOSTERS = {
    "": (train_our_boosting, "FF"),
    "LightGBM": (train_lightgbm_boosting, "CC"),
    "XGBoost": (train_xgboost, "CC"),
}
FORESTS = {
    "": (train_our_forest, "FF"),
    "scikit-learn": (train_scikit_learn, "FC"),
    "LightGBM rf": (train_lightgbm_forest, "CC"),
}


def create_job(name, trainers, targets, *inputs):
    timers = {
        implementation_name: partial(time_implementation, *trainer, name.endswith("scoring"))
        for implementation_name, trainer in trainers.items()
    }
    peers = {
        implementation_name: (timers[implementation_name], target)
        for implementation_name, target in zip(list(timers)[1:], targets, strict=True)
    }
    return Job(name, partial(prepare_inputs, *inputs), timers[""], peers)


# The sample and its features; then training rows, test rows and trees, at full size and quick.
JOBS = [
    create_job("gbrt-wide", BOOSTERS, (2, 2), generate_buyer_rows, 383, (260_000, 50_000, 200), (12_000, 20_000, 10)),
    create_job(
        "gbrt-tall", BOOSTERS, (2, 2), generate_click_rows, 30, (4_000_000, 200_000, 200), (150_000, 50_000, 20)
    ),
    create_job("rf", FORESTS, (10, 2), generate_buyer_rows, 383, (260_000, 50_000, 10), (12_000, 20_000, 10)),
    create_job(
        "gbrt-scoring", BOOSTERS, (2, 2), generate_click_rows, 30, (50_000, 1_000_000, 200), (20_000, 100_000, 50)
    ),
    create_job("rf-scoring", FORESTS, (2, 2), generate_buyer_rows, 30, (50_000, 1_000_000, 50), (20_000, 100_000, 16)),
]
