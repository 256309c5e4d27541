"""The `lr` model and its loss, against scikit-learn and finite differences."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import OneHotEncoder, scale

from zoo.plugin import Input, Layout, Ragged, Sparse
from zoo_plugins.lr.loss import CenteredLoss
from zoo_plugins.lr.model import Lr


def generate_sparse_rows(row_count=3000, sizes=(3, 40, 400), numeric_count=3, has_values=False, seed=0):
    """Return the layout, the rows, the same rows as a SciPy matrix, labels and row weights."""
    rng = np.random.default_rng(seed)
    layout = Layout(tuple(f"f{i}" for i in range(len(sizes))), sizes, 0, tuple(f"n{i}" for i in range(numeric_count)))
    levels = (rng.random((row_count, len(sizes))) ** 2 * sizes + layout.offsets[:-1]).astype(np.int32)
    is_present = rng.random(levels.shape) < (0.7 if has_values else 1)
    values = rng.uniform(0.5, 2, is_present.sum()).astype(np.float32) if has_values else None
    hot = Ragged.from_lengths(is_present.sum(axis=1), levels[is_present], values)
    numbers = (rng.normal(size=(row_count, numeric_count)) + rng.normal(size=(row_count, 1)) + 0.5).astype(np.float32)
    one_hot = sparse.csr_matrix((hot.values, hot.levels, hot.starts), (row_count, layout.levels))
    matrix = sparse.hstack([sparse.csr_matrix(numbers), one_hot], "csr", np.float64)
    label = rng.random(row_count) < expit(matrix @ rng.normal(0, 0.5, matrix.shape[1]) - 1)
    label[:2] = True, False
    return layout, Sparse(hot, numbers), matrix, label, rng.uniform(0.5, 2, row_count).astype(np.float32)


def fit_model(layout, data, **params):
    model = Lr(Lr.Params(**params), layout, 0)
    list(model.fit(data, range(model.params.steps)))
    return model


@pytest.mark.parametrize("has_values", [False, True])
@pytest.mark.parametrize(("l2", "l1"), [(2, 0), (0.05, 0), (0, 2), (1, 1)])
def test_lr_reaches_the_optimum_of_scikit_learn(l2, l1, has_values):
    layout, x, matrix, label, weight = generate_sparse_rows(500, (3, 15, 60), has_values=has_values)
    model = fit_model(layout, Input.from_arrays(x, label, weight, rows=300), l2=l2, l1=l1, tolerance=0, iterations=1000)
    solver = "saga" if l1 else "newton-cholesky"
    reference = LogisticRegression(alpha=l1 + l2, l1_ratio=l1 / (l1 + l2), solver=solver, tol=1e-7, max_iter=5000)
    reference.set_params(random_state=0).fit(matrix, label, weight)
    np.testing.assert_allclose(model.predict(x), reference.predict_proba(matrix)[:, 1], atol=1e-3)
    if l1 and l2:  # without L2 the optimal weights of one-hot fields are not unique
        assert np.mean((model.state()["weights"] == 0) == (reference.coef_[0] == 0)) > 0.99


def test_lr_reaches_the_optimum_with_a_million_columns():
    layout, x, matrix, label, weight = generate_sparse_rows(sizes=(3, 40, 1_000_000))
    used_columns = matrix[:, np.unique(matrix.indices)]
    reference = LogisticRegression(alpha=1, solver="newton-cg", tol=1e-8).fit(used_columns, label, weight)
    model = fit_model(layout, Input.from_arrays(x, label, weight), l2=1, tolerance=1e-9)
    np.testing.assert_allclose(model.predict(x), reference.predict_proba(used_columns)[:, 1], atol=1e-3)


def compute_validation_loss(model, x, label):
    return log_loss(label, model.predict(x))


@pytest.mark.parametrize(("strength", "shift"), [(0.2, -1), (1, -1), (5, 0), (3, -9)])
def test_lr_estimated_penalties_match_the_best_global_penalty(strength, shift):
    layout, x, matrix, *_ = generate_sparse_rows(30_000, (3, 40, 400, 3000))
    rng = np.random.default_rng(1)
    score = matrix[:, :446] @ rng.normal(0, 0.3 * strength, 446)
    label = rng.random(len(x)) < expit(score - score.mean() + shift * min(1, score.std() / 3))
    data = Input.from_arrays(x[:5000], label[:5000], rows=2000)
    tuned_loss = min(
        compute_validation_loss(fit_model(layout, data, l2=l2), x[5000:], label[5000:])
        for l2 in (0.3, 1, 3, 10, 30, 100)
    )
    assert compute_validation_loss(fit_model(layout, data), x[5000:], label[5000:]) < tuned_loss * 1.003


@pytest.mark.skipif("ZOO_REAL_DATA" not in os.environ, reason="needs the real samples")
@pytest.mark.parametrize(("sample", "column"), [("avazu_10day", "click"), ("criteo", "label")])
def test_lr_estimated_penalties_match_tuned_scikit_learn_on_real_clicks(sample, column):
    frame = pd.read_csv(Path(os.environ["ZOO_REAL_DATA"], sample, "train.csv.gz"), dtype=str, index_col="id")
    label = frame.pop(column).astype(int).to_numpy()
    counts = frame.filter(regex="^I")
    numbers = np.log1p(counts.astype(float).fillna(0).clip(lower=0).to_numpy())
    numbers = np.ascontiguousarray(scale(numbers) if numbers.size else numbers, np.float32)
    encoder = OneHotEncoder()
    hot = encoder.fit_transform(frame.drop(columns=counts.columns).fillna(""))
    layout = Layout(tuple(encoder.feature_names_in_), tuple(map(len, encoder.categories_)), 0, tuple(counts))
    x = Sparse(Ragged.from_lengths(np.diff(hot.indptr), hot.indices), numbers)
    matrix = sparse.hstack([hot, numbers], "csr")
    grid = (LogisticRegression(alpha=l2, solver="newton-cg").fit(matrix[:5500], label[:5500]) for l2 in (3, 10, 30))
    tuned_loss = min(log_loss(label[5500:], model.predict_proba(matrix[5500:])) for model in grid)
    assert (
        compute_validation_loss(fit_model(layout, Input.from_arrays(x[:5500], label[:5500])), x[5500:], label[5500:])
        < tuned_loss * 1.003
    )


def test_lr_estimated_penalties_recover_the_variance_of_each_feature():
    layout, x, matrix, *_ = generate_sparse_rows(40_000, (200, 200), numeric_count=0)
    rng = np.random.default_rng(1)
    label = rng.random(len(x)) < expit(matrix @ rng.normal(0, np.repeat([1, 0.3], 200)) - 1)
    np.testing.assert_allclose(fit_model(layout, Input.from_arrays(x, label)).state()["l2"] ** -0.5, [1, 0.3], rtol=0.2)


def test_gradient_noise_covariance_equals_the_hessian():
    layout, x, matrix, label, weight = generate_sparse_rows(300, (3,), numeric_count=1)
    loss = CenteredLoss(Input.from_arrays(x, label, weight, rows=100), layout)
    point = np.array([1, 0.5, 0, -1, -1], np.float32)
    centered = np.column_stack([matrix.toarray() - np.average(matrix.toarray(), 0, weight), np.ones(len(x))])
    p = expit(centered @ point)
    hessian = centered.T @ (centered * (weight * p * (1 - p))[:, None])
    covariance = np.cov([loss.sample_gradient_noise(point, (0, probe)) for probe in range(1000)], rowvar=False)
    np.testing.assert_allclose(covariance, hessian, rtol=0.15, atol=0.05 * hessian.max())


def test_loss_gradient_matches_finite_differences():
    layout, x, matrix, label, weight = generate_sparse_rows(300, (3, 5), has_values=True)
    loss = CenteredLoss(Input.from_arrays(x, label, weight, rows=70), layout)
    point = np.random.default_rng(0).normal(0, 0.3, matrix.shape[1] + 1).astype(np.float32)
    steps = np.eye(len(point), dtype=np.float32) / 256
    np.testing.assert_allclose(
        loss(point)[1], [(loss(point + h)[0] - loss(point - h)[0]) * 128 for h in steps], atol=5e-3
    )


@pytest.mark.parametrize("stop", [1, 2, 3, 6])
@pytest.mark.parametrize("params", [{}, {"l2": 0.1}, {"l2": 0.1, "l1": 0.2}])
def test_lr_resumes_bit_identically_with_any_thread_count(params, stop):
    layout, x, _, label, weight = generate_sparse_rows()
    data = Input.from_arrays(x, label, weight, threads=2, rows=500)
    interrupted, resumed = (Lr(Lr.Params(**params), layout, 0) for _ in range(2))
    list(interrupted.fit(data, range(stop)))
    resumed.restore({name: array.copy() for name, array in interrupted.state().items()})
    list(resumed.fit(data, range(stop, resumed.params.steps)))
    uninterrupted = fit_model(layout, Input.from_arrays(x, label, weight, rows=500), **params)
    assert resumed.predict(x).tolist() == uninterrupted.predict(x).tolist()
    assert stop > 1 or interrupted.predict(x).tolist() != uninterrupted.predict(x).tolist()


def test_lr_importance_ranks_the_informative_feature_first():
    layout, x, *_ = generate_sparse_rows()
    importance = fit_model(layout, Input.from_arrays(x, x.hot.levels[1::3] % 2)).importance()
    assert max(importance, key=importance.get) == "f1"


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    st.integers(2, 60), st.sampled_from([(), (1,), (2, 90)]), st.sampled_from([0, 1, 37]), st.sampled_from([0, None])
)
def test_lr_predicts_valid_probabilities_independently_per_row(row_count, sizes, numeric_count, l2):
    layout, x, _, label, weight = generate_sparse_rows(
        row_count, sizes, numeric_count, has_values=row_count % 2, seed=row_count
    )
    restored = Lr(Lr.Params(), layout, 0)
    state = fit_model(layout, Input.from_arrays(x, label, weight), l2=l2).state()
    restored.restore({name: array for name, array in state.items() if not name.startswith("_")})
    batch_predictions = restored.predict(x)
    assert ((batch_predictions > 0) & (batch_predictions < 1)).all()
    assert batch_predictions.tolist() == [restored.predict(x[row : row + 1])[0] for row in range(row_count)]
    assert np.average(batch_predictions, weights=weight) == pytest.approx(np.average(label, weights=weight), abs=0.01)
