"""The `ffm` model against a direct transcription of its algorithm, and against xLearn."""

import itertools
import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit

from tests.plugins.field_samples import (
    compute_log_loss,
    compute_validation_loss,
    draw_row_shapes,
    fit_model,
    generate_field_rows,
    generate_uneven_weights,
    get_row_entries,
    serialize_state,
)
from zoo.plugin import Input
from zoo_plugins.ffm.model import Ffm
from zoo_plugins.ftrl.model import Ftrl


def initialize_model(layout, data, **params):
    model = Ffm(Ffm.Params(**params), layout, 0)
    list(model.fit(data, range(0)))
    return model


def get_dense_factors(model):
    """Return w[level, field, h], with the padding."""
    group_count, slice_count, levels, *_ = model.factors.shape
    return model.factors.transpose(2, 0, 3, 1, 4).reshape(levels, 4 * group_count, 4 * slice_count).astype(np.float64)


class ReferenceFfm:
    """Algorithm 5, pair by pair and row by row, from the initial factors of `model`."""

    def __init__(self, model):
        self.params = model.params
        self.bias = model.bias
        self.w = get_dense_factors(model)
        self.tau = np.ones_like(self.w)
        self.scale = 2 / len(model.layout.names)

    def compute_forward(self, row):
        """Return the probability of `row`, and the score's derivative in each level's factors."""
        row = [[(level, value / sum(v for _, v in field)) for level, value in field] for field in row]
        field_factors = [sum((value * self.w[level] for level, value in field), 0 * self.w[0]) for field in row]
        score = self.bias
        derivatives = np.zeros((len(row), *self.w.shape[1:]))
        for i, j in itertools.combinations(range(len(row)), 2):
            score += self.scale * field_factors[i][j] @ field_factors[j][i]
            derivatives[i, j] = self.scale * field_factors[j][i]
            derivatives[j, i] = self.scale * field_factors[i][j]
        for i in range(len(row) if self.params.linear else 0):
            score += self.scale**0.5 * field_factors[i][i, 0]
            derivatives[i, i, 0] = self.scale**0.5
        return expit(score), [(level, value * derivatives[i]) for i, field in enumerate(row) for level, value in field]

    def train_rows(self, x, label, weight):
        probability = np.empty(len(x))
        for row in range(len(x)):
            probability[row], derivatives = self.compute_forward(get_row_entries(x, row))
            gradients = dict.fromkeys((level for level, _ in derivatives), 0)
            for level, derivative in derivatives:
                gradients[level] += weight[row] * (
                    (probability[row] - label[row]) * derivative + self.params.l2 * self.w[level]
                )
            for level, g in gradients.items():
                self.tau[level] += g * g
                self.w[level] -= self.params.learning_rate * g / np.sqrt(self.tau[level])
        return probability

    def predict(self, x):
        return np.array([self.compute_forward(get_row_entries(x, row))[0] for row in range(len(x))])


@settings(derandomize=True, deadline=None, max_examples=30)
@given(draw_row_shapes(), st.integers(1, 10), st.booleans(), st.sampled_from([0, 0.05]))
def test_ffm_updates_match_the_reference_at_block_size_one(shape, k, linear, l2):
    layout, x, label = generate_field_rows(6, **shape)
    weight = generate_uneven_weights(6)
    params = {"k": k, "linear": linear, "l2": l2, "learning_rate": 0.2, "block": 1, "epochs": 1}
    data = Input.from_arrays(x, label, weight, rows=4)
    reference = ReferenceFfm(initialize_model(layout, data, **params))
    model, _ = fit_model(Ffm, layout, data, **params)
    initial_factors = reference.w.copy()
    reference.train_rows(x, label, weight)
    update = reference.w - initial_factors
    np.testing.assert_allclose(
        get_dense_factors(model) - initial_factors, update, rtol=0.01, atol=1e-3 * abs(update).max()
    )
    np.testing.assert_allclose(model.predict(x), ReferenceFfm(model).predict(x), rtol=1e-5)
    assert not get_dense_factors(model)[:, len(layout.names) :].any()
    assert not get_dense_factors(model)[:, :, k:].any()


def test_ffm_updates_once_per_block_with_the_summed_gradient(monkeypatch):
    monkeypatch.setattr("zoo_plugins.ffm.model.MIN_BLOCKS_PER_EPOCH", 1)
    layout, x, label = generate_field_rows(40, (3, 4, 5, 2, 6, 4, 3), multi=2)
    weight = generate_uneven_weights(40)
    params = {"l2": 0.01, "learning_rate": 0.01, "epochs": 1}
    data = Input.from_arrays(x, label, weight)
    reference = ReferenceFfm(initialize_model(layout, data, **params))
    g = np.zeros_like(reference.w)
    for row in range(40):
        p, derivatives = reference.compute_forward(get_row_entries(x, row))
        for level, derivative in derivatives:
            g[level] += weight[row] * ((p - label[row]) * derivative + 0.01 * reference.w[level])
    update = get_dense_factors(fit_model(Ffm, layout, data, **params)[0]) - reference.w
    np.testing.assert_allclose(update, -0.01 * g / np.sqrt(1 + g * g), rtol=0.01, atol=1e-7)


def test_ffm_default_block_size_reaches_the_loss_of_per_row_updates():
    layout, x, label = generate_field_rows(60_000)
    batched_loss, per_row_loss = (
        compute_validation_loss(Ffm, layout, x, label, 40_000, epochs=1, **block) for block in ({}, {"block": 1})
    )
    assert batched_loss == pytest.approx(per_row_loss, abs=0.001)
    assert (
        batched_loss < compute_validation_loss(Ftrl, layout, x, label, 40_000) - 0.01
    )  # FTRL cannot fit the interaction


def test_ffm_loss_is_unaffected_by_runs_of_equal_levels():
    layout, x, label = generate_field_rows(80_000)
    order = np.append(np.lexsort((x.levels[:60_000, 2], np.arange(60_000) // 10_000)), np.arange(60_000, 80_000))
    losses = [
        compute_validation_loss(Ffm, layout, x[rows], label[rows], 60_000, epochs=2) for rows in (order, slice(None))
    ]
    assert losses[0] == pytest.approx(losses[1], abs=0.002)


@pytest.mark.parametrize(("fields", "k", "multi"), [(13, 4, 0), (22, 20, 3)])
def test_ffm_is_deterministic_for_any_thread_count(fields, k, multi, monkeypatch):
    monkeypatch.setattr(
        "zoo_plugins.ffm.model.MIN_BLOCKS_PER_EPOCH", 10
    )  # so that blocks are large enough for several workers
    layout, x, label = generate_field_rows(6000, [40] * fields, multi)
    inputs = (
        Input.from_arrays(x, label, generate_uneven_weights(6000), threads, rows=2500) for threads in (1, 2, 3, 16)
    )
    first_state, *other_states = (serialize_state(fit_model(Ffm, layout, data, k=k, epochs=2)[0]) for data in inputs)
    assert all(other_state == first_state for other_state in other_states)


def test_ffm_predicts_sorted_rows_after_all_preceding_training_rows():
    layout, x, label = generate_field_rows(200, multi=1)
    weight = generate_uneven_weights(200)
    params = {"sort_by": ["f0"], "l2": 2e-5, "learning_rate": 0.2, "epochs": 1}
    data = Input.from_arrays(x, label * (weight > 0), weight, rows=64)
    expected = ReferenceFfm(initialize_model(layout, data, **params)).train_rows(x, label, weight)
    np.testing.assert_allclose(fit_model(Ffm, layout, data, **params)[1], expected[weight == 0], rtol=1e-3)


def test_ffm_initialization_depends_only_on_the_seed():
    layout, x, label = generate_field_rows(50)
    first_state, repeated_state, other_state = (
        serialize_state(fit_model(Ffm, layout, Input.from_arrays(x, label), seed, epochs=1)[0]) for seed in (0, 0, 1)
    )
    assert first_state == repeated_state != other_state


def test_ffm_importance_ranks_the_interacting_pair_first():
    layout, x, label = generate_field_rows(20_000)
    importance = fit_model(Ffm, layout, Input.from_arrays(x, label), epochs=4)[0].importance()
    pairs = {name: value for name, value in importance.items() if " x " in name}
    assert len(pairs) == 10
    assert pairs.pop("f0 x f1") > 3 * max(pairs.values())


def test_field_models_reach_the_same_loss_on_a_generic_cpu():
    script = (
        "from tests.plugins.field_samples import compute_validation_loss, generate_field_rows; "
        "from zoo_plugins.ffm.model import Ffm; "
        "from zoo_plugins.ftrl.model import Ftrl; "
        "rows = generate_field_rows(4000, multi=1); "
        "print(*(compute_validation_loss(model, *rows, 3000, epochs=3) for model in (Ffm, Ftrl)))"
    )
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    expected = [
        compute_validation_loss(model, *generate_field_rows(4000, multi=1), 3000, epochs=3) for model in (Ffm, Ftrl)
    ]
    assert [float(loss) for loss in output.split()] == pytest.approx(expected, abs=1e-4)


def test_ffm_validation_loss_is_no_worse_than_xlearn(tmp_path, monkeypatch):
    xlearn = pytest.importorskip("xlearn")
    monkeypatch.setenv("USER", "test")  # xLearn crashes if USER is unset
    layout, x, label = generate_field_rows(30_000)
    tokens = (" ".join(f"{field}:{level}:1" for field, level in enumerate(row)) for row in x.levels)
    lines = [f"{y:d} {row}\n" for y, row in zip(label.tolist(), tokens, strict=True)]
    (tmp_path / "train").write_text("".join(lines[:20_000]))
    (tmp_path / "test").write_text("".join(lines[20_000:]))
    reference = xlearn.create_ffm()
    reference.setTrain(str(tmp_path / "train"))
    reference.setTest(str(tmp_path / "test"))
    reference.setSigmoid()
    reference.fit(
        {"task": "binary", "k": 4, "epoch": 4, "nthread": 1, "log": str(tmp_path / "log")}, str(tmp_path / "model")
    )
    reference.predict(str(tmp_path / "model"), str(tmp_path / "scores"))
    reference_loss = compute_log_loss(np.loadtxt(tmp_path / "scores"), label[20_000:])
    assert (
        min(compute_validation_loss(Ffm, layout, x, label, 20_000, epochs=epochs) for epochs in (2, 3, 4))
        < reference_loss + 0.001
    )
