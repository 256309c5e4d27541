"""Generated numeric data for the tree models' tests and benchmarks: float32 (features, rows), and labels."""

import numpy as np

from zoo.plugin import Binned, Input, Layout
from zoo_featurestore.columns import binning
from zoo_featurestore.runtime.threads import map_ordered, run_parallel


def _draw_labels(rng, logits):
    return (rng.random(len(logits)) < 1 / (1 + np.exp(-logits))).astype(np.float32)


def generate_buyer_rows(row_count, feature_count, seed):
    """Imitate event aggregates: correlated counts with many ties, ratios with missing values, and a weak signal."""
    rng = np.random.default_rng(seed)
    structure_rng = np.random.default_rng(0)
    latent = rng.standard_normal((12, row_count), np.float32)
    x = np.empty((feature_count, row_count), np.float32)
    for feature, column in enumerate(x):
        first, second = structure_rng.choice(len(latent), 2, replace=False)
        mixture = 0.7 * latent[first] + 0.3 * latent[second] + 0.6 * rng.standard_normal(row_count, np.float32)
        if feature % 3 == 2:
            column[:] = np.where(latent[second] < -1, np.nan, 1 / (1 + np.exp(-mixture)))
        else:
            column[:] = np.floor(np.exp(1.3 * mixture + structure_rng.uniform(-1, 4)))
    logits = -3.1 + 0.5 * latent[0] + 0.3 * latent[1] * latent[2] + 0.4 * np.maximum(latent[3], 0) - 0.2 * latent[4]
    return x, _draw_labels(rng, logits)


def generate_click_rows(row_count, feature_count, seed):
    """Imitate target encodings: continuous, with thresholds, interactions and informative missing values."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((feature_count, row_count), np.float32)
    is_missing = rng.random(row_count) < 0.15
    logits = -2.6 + 0.2 * x[:10].sum(axis=0) + 0.4 * x[0] * x[1] + 0.5 * np.sin(2 * x[2]) + 0.4 * np.abs(x[5])
    logits += (x[3] > 1) * (x[4] > 0) + 0.6 * is_missing
    x[11, is_missing] = np.nan
    return x, _draw_labels(rng, logits)


def bin_features(x, training_count, threads=1):
    """Return the layout and bins of `x`, with cuts computed from its first `training_count` rows."""
    cuts = compute_feature_cuts(x[:, :training_count], threads)
    return build_layout(cuts), apply_cuts(x, cuts, threads)


def compute_feature_cuts(x, threads):
    """Return the bin boundaries of each feature of `x`, computed on `threads` threads."""

    def compute_column_cuts(column):
        return binning.compute_cuts(binning.sample_values([column], len(column)), 255)

    return list(map_ordered(compute_column_cuts, x, threads if threads > 1 else 0))


def build_layout(cuts):
    """Return the layout of features binned by `cuts`."""
    return Layout(tuple(f"x{feature}" for feature in range(len(cuts))), tuple(len(column) + 2 for column in cuts))


def apply_cuts(x, cuts, threads):
    """Return `x` binned by `cuts`, on `threads` threads."""
    bins = np.empty(x.shape, np.uint8)

    def bin_columns(worker):
        for feature in range(worker, len(x), threads):
            table = binning.build_search_table(cuts[feature])
            for start in range(0, x.shape[1], 65_536):
                rows = slice(start, start + 65_536)
                binning.assign_bins(x[feature, rows].astype(np.float64), table, bins[feature, rows])

    run_parallel(threads, bin_columns)
    return Binned(bins)


def fit_tree_model(model_class, layout, x, label, weight=None, *, threads=1, partition_size=65_536, seed=0, **params):
    """Return a `model_class` with `params`, after all its steps on `x`."""
    model = model_class(model_class.Params(**params), layout, seed)
    list(model.fit(Input.from_arrays(x, label, weight, threads, partition_size), range(model.params.steps)))
    return model
