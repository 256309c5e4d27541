"""`python -m tests.benchmarks.real_bags DIR`: the 10-fold AUC of `mifm` on musk1 and elephant, over five seeds.

Features are standardised on, and both penalties chosen by three folds inside, each fold's training bags.
"""

import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold

from zoo.plugin import Bags, Input, Layout
from zoo_plugins.mifm import Mifm

PENALTIES = list(product((1, 10, 100), (10, 100, 1000)))  # l2, l2_factors


def read_bags(path):
    instances = pd.read_csv(path).sort_values("bag", kind="stable")
    bags = instances.groupby("bag")["label"]
    sizes, numbers = bags.size().to_numpy(), instances.drop(columns=["bag", "label"]).to_numpy()
    last, no_match = sizes.cumsum(), np.full(len(sizes), -1, np.int32)
    return Bags(last - sizes, last, no_match, np.empty((len(numbers), 0), np.int32), numbers), bags.max().to_numpy()


def standardize_numbers(x, training_rows):
    training_numbers = np.concatenate(
        [x.numbers[first:last] for first, last in zip(x.first[training_rows], x.last[training_rows], strict=True)]
    )
    deviation = training_numbers.std(axis=0)
    numbers = (x.numbers - training_numbers.mean(axis=0)) / np.where(deviation > 0, deviation, np.inf)
    return replace(x, numbers=numbers.astype(np.float32, order="C"))


def compute_auc(x, label, training_rows, test_rows, penalties, seed):
    layout = Layout(numbers=tuple(map(str, range(x.numbers.shape[1]))))
    model = Mifm(Mifm.Params(l2=penalties[0], l2_factors=penalties[1]), layout, seed)
    list(model.fit(Input.from_arrays(x[training_rows], label[training_rows]), range(model.params.steps)))
    return roc_auc_score(label[test_rows], model.predict(x[test_rows]))


def iter_folds(count, label, seed):
    return StratifiedKFold(count, shuffle=True, random_state=seed).split(label, label)


def compute_tuned_auc(x, label, training_rows, test_rows, seed):
    x = standardize_numbers(x, training_rows)
    inner = [(training_rows[fit], training_rows[check]) for fit, check in iter_folds(3, label[training_rows], seed)]
    best = max(PENALTIES, key=lambda penalties: sum(compute_auc(x, label, *fold, penalties, seed) for fold in inner))
    return compute_auc(x, label, training_rows, test_rows, best, seed)


def cross_validate(path, seed):
    x, label = read_bags(path)
    return np.mean([compute_tuned_auc(x, label, *fold, seed) for fold in iter_folds(10, label, seed)])


if __name__ == "__main__":
    for name, target in (("musk1", 0.78), ("elephant", 0.85)):
        aucs = [cross_validate(Path(sys.argv[1]) / f"{name}.csv.gz", seed) for seed in range(5)]
        print(f"{name}: AUC {np.mean(aucs):.3f}, from {min(aucs):.3f} to {max(aucs):.3f}; the aim is {target}")
