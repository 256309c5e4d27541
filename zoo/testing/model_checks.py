"""The checks of a model. Some train a complete run; the others call the class directly with encoded inputs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from zoo.api.load import load
from zoo.api.update import update
from zoo.metrics import compute_log_loss
from zoo.testing.assertions import assert_identical, assert_true, save_and_load
from zoo.testing.harness import ModelHarness

SINGLE_ROW_COUNT = 60
MIN_UPDATE_CORRELATION = 0.9
MIN_UPDATE_SHIFT = 0.01


def check_accuracy(harness: ModelHarness) -> None:
    """Check that the test log loss is closer to that of the true probabilities than to a constant's."""
    labels = harness.labels[harness.is_test]

    def compute_loss(probabilities: np.ndarray) -> float:
        return compute_log_loss([(probabilities, labels, np.ones(len(labels)))])

    loss = compute_loss(harness.train_run().scores()["test"])
    constant_loss = compute_loss(np.full(len(labels), labels.mean()))
    best_loss = compute_loss(harness.true_probabilities[harness.is_test])
    message = f"its log loss is {loss:.3f}; a constant has {constant_loss:.3f}, the true probabilities {best_loss:.3f}"
    assert_true(loss < (constant_loss + best_loss) / 2, message)


def check_determinism(harness: ModelHarness) -> None:
    """Check that fits with one seed are bit-identical, on any number of threads."""
    first, second, threaded = (
        harness.fit_model(harness.create_input(threads)).predict(harness.validation_rows) for threads in (1, 1, 3)
    )
    assert_identical(second, first, "two fits with one seed predict differently")
    assert_identical(threaded, first, "fits on 1 and 3 threads predict differently")


def check_serialization(harness: ModelHarness) -> None:
    """Check that a restored state, and a run's stored model, reproduce the predictions."""
    model = harness.fit_model(harness.create_input())
    restored = harness.create_model()
    restored.restore(save_and_load({name: array for name, array in model.state().items() if not name.startswith("_")}))
    message = "restored from its state, without the names that start with _, it predicts differently"
    assert_identical(restored.predict(harness.validation_rows), model.predict(harness.validation_rows), message)
    run = harness.train_run()
    probabilities = load(run.model).predict(harness.select_rows(harness.is_test))
    assert_identical(probabilities, run.scores()["test"], "the stored model does not reproduce the run's predictions")


def check_resumption(harness: ModelHarness) -> None:
    """Check that a fit resumed from the checkpoint of any step ends as the uninterrupted fit does."""
    model = harness.create_model()
    data = harness.create_input()
    checkpoints = [save_and_load(model.state()) for _ in model.fit(data, harness.steps)]
    expected = model.predict(harness.validation_rows)
    for step, checkpoint in enumerate(checkpoints[:-1], 1):
        resumed = harness.create_model()
        resumed.restore(checkpoint)
        for _ in resumed.fit(data, harness.steps[step:]):
            pass
        message = f"resumed after step {step}, it ends as a different model"
        assert_identical(resumed.predict(harness.validation_rows), expected, message)


def check_row_independence(harness: ModelHarness) -> None:
    """Check that a row gets one probability alone, in a batch, and from the incremental predictor."""
    model = harness.create_model()
    x = harness.validation_rows
    predict_incrementally = model.create_incremental_predictor()
    for _ in model.fit(harness.create_input(), harness.steps):
        is_close = np.allclose(predict_incrementally(x), model.predict(x), rtol=1e-5, atol=0)
        assert_true(is_close, "create_incremental_predictor and predict disagree")
    batched = model.predict(x)
    message = f"predict must return float64 {(len(x),)}, not {batched.dtype} {batched.shape}"
    assert_true(batched.shape == (len(x),) and batched.dtype == np.float64, message)
    with ThreadPoolExecutor(3) as pool:
        single = np.concatenate(list(pool.map(lambda row: model.predict(x[row : row + 1]), range(SINGLE_ROW_COUNT))))
    message = "a single row, on one of three threads, gets a different probability than in a batch"
    assert_identical(single, batched[:SINGLE_ROW_COUNT], message)


def check_unseen_levels(harness: ModelHarness) -> None:
    """Check that one unseen level or missing cell does not make a probability extreme."""
    row = {"user": "0", "day": "2024-03-05", "colour": "2", "shop": "1", "size": 0.0, "tags": "new"}
    changes = [{name: value} for name in ("user", "colour", "shop", "tags") for value in ("never seen", None)]
    changes.append({"size": None})
    probabilities = load(harness.train_run().model).predict([{**row, **change} for change in changes])
    is_moderate = (probabilities > 0.01) & (probabilities < 0.9)
    assert_true(is_moderate.all(), f"a typical row with one unseen or empty cell gets {probabilities[~is_moderate]}")


def check_weights(harness: ModelHarness) -> None:
    """Check that the mean prediction follows the weighted base rate."""
    labels = harness.training_rows.label

    def compute_mean_prediction(positive_weight: int) -> float:
        model = harness.fit_model(harness.create_input(weights=np.where(labels, positive_weight, 1)))
        return model.predict(harness.validation_rows).mean()

    shift = compute_mean_prediction(4) - compute_mean_prediction(1)
    base_rate = labels.mean()
    expected = 4 * base_rate / (1 + 3 * base_rate) - base_rate
    message = f"with positives of weight 4, its mean changes by {shift:.3f}, and the base rate by {expected:.3f}"
    assert_true(abs(shift - expected) < expected / 2, message)


def check_label_isolation(harness: ModelHarness) -> None:
    """Check that validation labels do not leak, from an earlier refit in the process or in a sorted pass."""
    flipped_labels = np.where(harness.is_validation, 1 - harness.labels, harness.labels)
    expected = harness.refit_then_validate(harness.labels)
    message = "flipping the validation rows' labels changes their probabilities"
    assert_identical(harness.refit_then_validate(flipped_labels), expected, message)
    if not getattr(harness.create_model().params, "sort_by", ()):
        return
    is_training = np.arange(len(harness.training_rows)) % 3 > 0

    def run_sorted_pass(hidden_label: int) -> np.ndarray:
        labels = np.where(is_training, harness.training_rows.label, hidden_label)
        results = list(harness.create_model().fit(harness.create_input(1, is_training, labels), harness.steps))
        return np.asarray(results[-1])

    probabilities = run_sorted_pass(0)
    message = "a sorted pass must yield one probability per row of weight 0"
    assert_true(probabilities.shape == (np.sum(~is_training),), message)
    assert_identical(run_sorted_pass(1), probabilities, "a sorted pass trains on rows of weight 0")


def check_update(harness: ModelHarness) -> None:
    """Check, if the model `supports_update`, that an update is deterministic, learns, and preserves its parent."""
    if not harness.supports_update:
        return
    x = harness.validation_rows
    labels = harness.training_rows.label
    parent = harness.fit_model(harness.create_input())
    expected = parent.predict(x)
    updated = harness.update_model(parent, harness.create_input())
    assert_identical(parent.predict(x), expected, "update modifies its parent")
    threaded = harness.update_model(parent, harness.create_input(3))
    assert_identical(threaded.predict(x), updated.predict(x), "updates on 1 and 3 threads predict differently")
    correlation = np.corrcoef(updated.predict(x), expected)[0, 1]
    message = f"updated with its own training rows, its predictions have a correlation of {correlation:.2f} with before"
    assert_true(correlation > MIN_UPDATE_CORRELATION, message)
    shifted = harness.update_model(updated, harness.create_input(weights=np.where(labels, 4, 1)))
    message = "a second update, with positives of weight 4, does not raise its mean prediction"
    assert_true(shifted.predict(x).mean() > updated.predict(x).mean() + MIN_UPDATE_SHIFT, message)
    run = update(harness.train_run(), harness.select_rows(harness.is_test, y=harness.labels), **harness.options).final
    is_finite = np.isfinite(load(run.model).predict(harness.select_rows(harness.is_test), check_drift=False)).all()
    assert_true(is_finite, "the stored model of `zoo update` gives probabilities that are not finite")


CHECKS = (
    check_accuracy,
    check_determinism,
    check_serialization,
    check_resumption,
    check_row_independence,
    check_unseen_levels,
    check_weights,
    check_label_isolation,
    check_update,
)
