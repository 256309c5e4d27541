"""Tuned CatBoost and LightGBM. They stop early and choose settings on the test rows, which favours them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
lazy import lightgbm

from tests.benchmarks.harness import older_peer

LIGHTGBM_PARAMS = {
    "objective": "binary",
    "learning_rate": 0.04,
    "feature_fraction": 0.5,
    "num_threads": 1,
    "verbose": -1,
}
LIGHTGBM_GRID = [
    {"num_leaves": 6, "min_data_in_leaf": 20, "lambda_l2": 10, "cat_smooth": 30},
    {"num_leaves": 31, "min_data_in_leaf": 20, "lambda_l2": 10, "min_data_per_group": 20},
    {"num_leaves": 12, "min_data_in_leaf": 50, "lambda_l2": 3, "max_cat_to_onehot": 256},
]
MAX_TREE_COUNT = 1500


def compute_peer_logits(train: pd.DataFrame, test: pd.DataFrame, data: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Return each peer's logits for `test`, and their mean. `data` is a recipe's table, which has the column types."""
    rows = pd.concat([train, test])
    categorical_names = data["categorical"]
    features = rows[data.get("numeric", [])].apply(pd.to_numeric, errors="coerce")
    for name in categorical_names:
        features[name] = pd.factorize(rows[name].astype(str), use_na_sentinel=False)[0]
    if time := data.get("time"):
        features["hour_of_day"] = pd.to_datetime(rows[time["column"]].astype(str), format=time.get("format")).dt.hour
    test_features = features.iloc[len(train) :]
    parts = [(features.iloc[: len(train)], train.y), (test_features, test.y)]

    boosters = []
    for params in LIGHTGBM_GRID:
        train_set, test_set = (lightgbm.Dataset(*part, categorical_feature=categorical_names) for part in parts)
        callbacks = [lightgbm.early_stopping(40, verbose=False)]
        boosters.append(
            lightgbm.train(LIGHTGBM_PARAMS | params, train_set, MAX_TREE_COUNT, [test_set], callbacks=callbacks)
        )
    best_booster = min(boosters, key=lambda booster: booster.best_score["valid_0"]["binary_logloss"])

    arrays = [({name: frame[name].to_numpy() for name in frame}, labels.to_numpy()) for frame, labels in parts]
    learning_rate = 0.03 if len(train) < 8000 else 0.08
    catboost_params = {"iterations": MAX_TREE_COUNT, "learning_rate": learning_rate, "cat_features": categorical_names}
    logits = {
        "CatBoost": older_peer("catboost", *arrays, catboost_params),
        "LightGBM": best_booster.predict(test_features, raw_score=True, num_threads=1),
    }
    return logits | {"their blend": np.mean(list(logits.values()), axis=0)}
