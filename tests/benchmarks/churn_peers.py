"""Three churn models on recency, frequency and monetary value. They share no code with the product.

`orders` has one row for each customer and day with an order, with the columns `customer`, `day` and `spend`. Times are
days since 1970. A customer is eligible at t with an order in [t - active, t), and churns with none in [t, t + horizon).
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from lightgbm import LGBMClassifier
from scipy.optimize import minimize
from scipy.special import betaln, expit, gammaln
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

SNAPSHOT_STEP_DAYS = 14
HISTORY_DAYS = 90  # before the first snapshot
WINDOW_DAYS = (30, 90)


def aggregate_order_days(customers, times, amounts):
    """Return `orders` for the order lines with `customers`, `times` and `amounts`."""
    days = pd.to_datetime(times).to_numpy().astype("datetime64[D]").astype(np.int64)
    lines = pd.DataFrame({"customer": np.asarray(customers), "day": days, "spend": np.asarray(amounts)})
    return lines.groupby(["customer", "day"], as_index=False)["spend"].sum()


def compute_features(orders, time):
    """Return eight features of each customer with one of `orders` before `time`."""
    history = orders[orders["day"] < time]
    totals = history.groupby("customer").agg(
        last=("day", "max"), first=("day", "min"), order_days=("day", "size"), mean_spend=("spend", "mean")
    )
    features = totals[["order_days", "mean_spend"]].assign(recency=time - totals["last"], tenure=time - totals["first"])
    for window in WINDOW_DAYS:
        spend = history[history["day"] >= time - window].groupby("customer")["spend"]
        features[f"orders_{window}"] = spend.size()
        features[f"spend_{window}"] = spend.sum()
    return features.fillna(0)


@dataclass(frozen=True)
class ChurnTask:
    """Churn within `horizon` days, for the customers of `orders` who ordered in the last `active` days."""

    orders: pd.DataFrame
    horizon: int
    active: float

    def build_snapshot(self, time):
        """Return the features and the labels of the customers who are eligible at `time`."""
        features = compute_features(self.orders, time)
        features = features[features["recency"] <= self.active]
        returning = self.orders.loc[self.orders["day"].between(time, time + self.horizon - 1), "customer"]
        return features, ~features.index.isin(returning)

    def predict_peers(self, origin, snapshot_times=None):
        """Return each peer's probabilities at `origin`. By default, `snapshot_times` end at the last mature day."""
        last_time = origin - self.horizon
        first_time = min(last_time, self.orders["day"].min() + HISTORY_DAYS)
        snapshots = map(self.build_snapshot, snapshot_times or range(last_time, first_time - 1, -SNAPSHOT_STEP_DAYS))
        feature_tables, label_arrays = zip(*snapshots, strict=True)
        training_features = pd.concat(feature_tables)
        training_labels = np.concatenate(label_arrays)
        features, _ = self.build_snapshot(origin)

        regression = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        regression.fit(np.log1p(training_features.clip(lower=0)), training_labels)
        trees = LGBMClassifier(n_estimators=200, num_leaves=8, learning_rate=0.03, n_jobs=1, verbose=-1)
        trees.fit(training_features, training_labels)
        parameters = fit_bg_nbd(compute_features(self.orders, origin))
        return {
            "constant": np.full(len(features), training_labels.mean()),
            "BG/NBD": predict_bg_nbd(parameters, features, self.horizon),
            "logistic regression": regression.predict_proba(np.log1p(features.clip(lower=0)))[:, 1],
            "LightGBM": trees.predict_proba(features)[:, 1],
        }


def read_purchase_history(features):
    """Return BG/NBD's x, t_x and T for `features`: repeat orders, the age at the last order, and the age."""
    age = features["tenure"].to_numpy(float)
    return features["order_days"].to_numpy(float) - 1, age - features["recency"].to_numpy(float), age


def compute_dropout_log_odds(parameters, x, t_x, age):
    """Return the log odds of having dropped out, under the BG/NBD `parameters`."""
    r, alpha, a, b = parameters
    log_odds = np.log(a / (b + np.maximum(x - 1, 0))) + (r + x) * np.log((alpha + age) / (alpha + t_x))
    return np.where(x > 0, log_odds, -np.inf)


def fit_bg_nbd(features):
    """Return the maximum likelihood r, alpha, a and b for `features` (Fader, Hardie and Lee 2005, equation 6)."""
    histories, counts = np.unique(np.column_stack(read_purchase_history(features)), axis=0, return_counts=True)
    x, t_x, age = histories.T

    def compute_loss(log_parameters):
        parameters = np.exp(log_parameters)
        r, alpha, a, b = parameters
        active_term = gammaln(r + x) - gammaln(r) + r * np.log(alpha) - (r + x) * np.log(alpha + age)
        active_term += betaln(a, b + x) - betaln(a, b)
        log_likelihoods = active_term + np.logaddexp(0, compute_dropout_log_odds(parameters, x, t_x, age))
        return -np.average(log_likelihoods, weights=counts)

    return np.exp(minimize(compute_loss, np.log([1, 20, 1, 5]), method="L-BFGS-B", bounds=[(-12, 12)] * 4).x)


def predict_bg_nbd(parameters, features, horizon):
    """Return the probability of no order within `horizon` days, for `features` under the BG/NBD `parameters`."""
    r, alpha, _, _ = parameters
    x, t_x, age = read_purchase_history(features)
    active_probability = expit(-compute_dropout_log_odds(parameters, x, t_x, age))
    order_probability = 1 - ((alpha + age) / (alpha + age + horizon)) ** (r + x)
    return (1 - active_probability * order_probability).clip(1e-6, 1 - 1e-6)
