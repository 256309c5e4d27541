"""The behaviour shared by `ftrl`, `ftrl_batch` and `ffm`."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.plugins.field_samples import (
    compute_log_loss,
    copy_through_state,
    draw_row_shapes,
    fit_model,
    generate_field_rows,
    generate_uneven_weights,
    serialize_state,
)
from zoo.plugin import Input, Range
from zoo_plugins.ffm.model import Ffm
from zoo_plugins.ftrl.model import Ftrl
from zoo_plugins.ftrl_batch.model import FtrlBatch

parametrize_models = pytest.mark.parametrize("model_class", [Ftrl, Ffm])


@pytest.mark.parametrize(
    ("model_class", "params"), [(Ftrl, {}), (FtrlBatch, {"sort_by": ["f0"]}), (Ffm, {}), (Ffm, {"sort_by": ["f0"]})]
)
@pytest.mark.parametrize("stop", [1, 2])
def test_model_resumes_bit_identically(model_class, params, stop):
    layout, x, label = generate_field_rows(2000, multi=1)
    data = Input.from_arrays(x, label, generate_uneven_weights(2000), rows=700)
    uninterrupted, expected_predictions = fit_model(model_class, layout, data, epochs=3, **params)
    interrupted = model_class(uninterrupted.params, layout, 0)
    list(interrupted.fit(data, range(stop)))
    resumed = copy_through_state(interrupted, resumable=True)
    *_, resumed_predictions = resumed.fit(data, range(stop, 3))
    assert serialize_state(resumed) == serialize_state(uninterrupted)
    np.testing.assert_array_equal(resumed_predictions, expected_predictions)


@parametrize_models
@settings(derandomize=True, deadline=None, max_examples=15)
@given(shape=draw_row_shapes())
def test_restored_model_predicts_independently_per_row(model_class, shape):
    layout, x, label = generate_field_rows(2100, **shape)
    model, _ = fit_model(model_class, layout, Input.from_arrays(x[:100], label[:100]), epochs=1)
    restored = copy_through_state(model, resumable=False)
    batch_predictions = model.predict(x)
    assert [restored.predict(x[row : row + 1])[0] for row in (0, 7, 2099)] == batch_predictions[[0, 7, 2099]].tolist()
    assert ((batch_predictions > 0) & (batch_predictions < 1)).all()
    assert restored.predict(x[:0]).shape == (0,)
    assert restored.importance() == model.importance()
    assert np.isfinite(list(restored.importance().values())).all()


@pytest.mark.parametrize("model_class", [FtrlBatch, Ffm])
@settings(derandomize=True, deadline=None, max_examples=15)
@given(shape=draw_row_shapes(), partition_size=st.integers(5, 80))
def test_prediction_rows_affect_neither_the_model_nor_each_other(model_class, shape, partition_size):
    layout, x, label = generate_field_rows(80, **shape)
    weight = generate_uneven_weights(80)
    row_subset = np.flatnonzero((weight > 0) | (np.arange(80) % 2 == 0))
    inputs = (
        Input.from_arrays(x[rows], label[rows], weight[rows], rows=partition_size)
        for rows in (slice(None), row_subset, weight > 0)
    )
    (full_model, all_predictions), (_, subset_predictions), (training_only_model, empty_predictions) = (
        fit_model(model_class, layout, data, sort_by=["f0"], epochs=2) for data in inputs
    )
    np.testing.assert_array_equal(full_model.predict(x), training_only_model.predict(x))
    np.testing.assert_array_equal(subset_predictions, all_predictions[np.flatnonzero(weight == 0) % 2 == 0])
    assert len(empty_predictions) == 0


@parametrize_models
def test_row_weights_correct_for_negative_sampling(model_class):
    layout, x, label = generate_field_rows(100_000, bias=-3.5)
    sampled_rows = np.flatnonzero(label[:60_000] | (np.arange(60_000) % 10 == 0))
    model, _ = fit_model(
        model_class,
        layout,
        Input.from_arrays(x[sampled_rows], label[sampled_rows], np.where(label[sampled_rows], 1, 10)),
        epochs=2,
    )
    probability = model.predict(x[60_000:])
    validation_label = label[60_000:]
    assert probability.mean() == pytest.approx(validation_label.mean(), rel=0.15)
    assert compute_log_loss(probability, validation_label) < compute_log_loss(validation_label.mean(), validation_label)


@parametrize_models
def test_memory_estimate_is_a_tight_upper_bound_on_the_state(model_class):
    layout, x, label = generate_field_rows(100, (5, 200_000, 9))
    model, _ = fit_model(model_class, layout, Input.from_arrays(x, label), epochs=1)
    assert 1 <= model.memory(100) / sum(array.nbytes for array in model.state().values()) < 1.5


@parametrize_models
def test_model_trains_at_every_bound_of_the_search_space(model_class):
    layout, x, label = generate_field_rows(500)
    assert model_class.step_setting in model_class.search
    for name, space in model_class.search.items():
        for value in (space.low, space.high) if isinstance(space, Range) else space:
            model, _ = fit_model(model_class, layout, Input.from_arrays(x, label), epochs=2, **{name: value})
            assert compute_log_loss(model.predict(x), label) < compute_log_loss(label.mean(), label)
