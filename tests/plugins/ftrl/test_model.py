"""`ftrl` and `ftrl_batch` against a direct transcription of their algorithms, and against Vowpal Wabbit."""

import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit

from tests.benchmarks.harness import older_peer
from tests.plugins.field_samples import (
    compute_log_loss,
    compute_validation_loss,
    draw_row_shapes,
    fit_model,
    generate_field_rows,
    generate_uneven_weights,
    get_row_entries,
)
from zoo.plugin import Input
from zoo_plugins.ftrl.model import Ftrl
from zoo_plugins.ftrl_batch.model import FtrlBatch


def run_reference_ftrl(level_count, x, label, weight, alpha, beta, l1, l2, epochs):
    """Algorithms 3 and 4, level by level. Return the final weights, and each row's probability in the last pass."""
    z = np.zeros(level_count)
    n = np.zeros(level_count)
    probability = np.empty(len(x))
    bias = math.log((weight * label).sum() / (weight * ~label).sum())

    def compute_weight(j):
        return 0 if abs(z[j]) <= l1 else -(z[j] - np.sign(z[j]) * l1) / ((beta + math.sqrt(n[j])) / alpha + l2)

    for row in list(range(len(x))) * epochs:
        values = Counter()
        for field in get_row_entries(x, row):
            for j, value in field:
                values[j] += value
        w = {j: compute_weight(j) for j in values}
        probability[row] = expit(bias + sum(w[j] * values[j] for j in values))
        for j in values:
            g = weight[row] * (probability[row] - label[row]) * values[j]
            z[j] += g - (math.sqrt(n[j] + g * g) - math.sqrt(n[j])) / alpha * w[j]
            n[j] += g * g
    return [compute_weight(j) for j in range(level_count)], probability


PARAMETER_VALUES = {"alpha": [0.02, 0.2], "beta": [0, 1], "l1": [0, 0.5], "l2": [0, 2], "epochs": [1, 2]}


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    draw_row_shapes(),
    st.fixed_dictionaries({name: st.sampled_from(values) for name, values in PARAMETER_VALUES.items()}),
)
def test_ftrl_weights_and_predictions_match_the_reference(shape, params):
    layout, x, label = generate_field_rows(60, **shape)
    weight = generate_uneven_weights(60)
    weights, probability = run_reference_ftrl(layout.levels, x, label, weight, **params)
    data = Input.from_arrays(x, label * (weight > 0), weight, rows=25)
    model, unsorted_predictions = fit_model(Ftrl, layout, data, **params)
    _, sorted_predictions = fit_model(FtrlBatch, layout, data, sort_by=["f0"], **params)
    assert unsorted_predictions is None
    np.testing.assert_allclose(model.weights, weights, atol=2e-5)
    np.testing.assert_allclose(sorted_predictions, probability[weight == 0], rtol=1e-4)
    scores = [sum(weights[j] * value for field in get_row_entries(x, row) for j, value in field) for row in range(60)]
    np.testing.assert_allclose(model.predict(x), expit(model.bias + np.array(scores)), rtol=1e-4)


def test_ftrl_predictions_match_vowpal_wabbit(tmp_path, monkeypatch):
    pytest.importorskip("uv", reason="needs the benchmarks' peers")
    monkeypatch.chdir(tmp_path)
    layout, x, label = generate_field_rows(3000)
    balanced_rows = np.sort(
        np.append(np.flatnonzero(label)[:700], np.flatnonzero(~label)[:700])
    )  # so that the bias is 0
    x = x[balanced_rows]
    label = label[balanced_rows]
    model, _ = fit_model(Ftrl, layout, Input.from_arrays(x, label), alpha=0.1, beta=1, l1=0.5, l2=1)
    lines = (f"{2 * y - 1} | {' '.join(map(str, row))}\n" for y, row in zip(label, x.levels, strict=True))
    (tmp_path / "rows").write_text("".join(lines))
    options = "--ftrl --ftrl_alpha 0.1 --ftrl_beta 1 --l1 0.5 --l2 1 --loss_function logistic --noconstant"
    older_peer("vowpal_wabbit", f"-d rows {options} -f model", "-d rows -t -i model --noconstant -p scores")
    np.testing.assert_allclose(model.predict(x), expit(np.loadtxt("scores")), atol=1e-4)


def test_ftrl_l1_penalty_zeroes_most_weights():
    layout, x, label = generate_field_rows(2000)
    dense_count, sparse_count = (
        np.count_nonzero(fit_model(Ftrl, layout, Input.from_arrays(x, label), l1=l1)[0].weights) for l1 in (0, 3)
    )
    assert 0 < sparse_count < dense_count / 3


@pytest.mark.parametrize(("field_count", "bias"), [(3, -1), (60, -1), (20, -6.5)])
def test_ftrl_default_alpha_is_near_optimal_for_any_field_count_and_base_rate(field_count, bias):
    layout, x, label = generate_field_rows(80_000, [50] * field_count, bias=bias)
    best_loss = min(
        compute_validation_loss(Ftrl, layout, x, label, 30_000, alpha=alpha) for alpha in np.geomspace(0.01, 1, 9)
    )
    assert compute_validation_loss(Ftrl, layout, x, label, 30_000) < 1.01 * best_loss


def test_ftrl_batch_in_pass_predictions_have_lower_loss_than_the_final_weights():
    layout, x, _ = generate_field_rows(20_000, (10, 4))
    x = x[np.argsort(x.levels[:, 0], kind="stable")]
    label = np.random.default_rng(0).random(20_000) < np.where(x.levels.sum(axis=1) % 2, 0.6, 0.1)
    weight = np.arange(20_000) % 5 > 0
    model, sorted_predictions = fit_model(
        FtrlBatch, layout, Input.from_arrays(x, label * weight, weight), sort_by=["f0"]
    )
    assert (
        compute_log_loss(sorted_predictions, label[~weight])
        < compute_log_loss(model.predict(x[~weight]), label[~weight]) - 0.03
    )


def test_ftrl_importance_ranks_the_informative_field_first():
    layout, x, _ = generate_field_rows(5000)
    label = x.levels[:, 2] % 2 == 0
    importance = fit_model(Ftrl, layout, Input.from_arrays(x, label))[0].importance()
    assert importance.pop("f2") > 5 * max(importance.values())
