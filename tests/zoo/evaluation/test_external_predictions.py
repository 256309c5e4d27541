"""How another tool's predictions are identified and matched to the labelled rows."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

import zoo
from tests.zoo.report_runs import LATER


def test_external_predictions_match_by_id_or_position(runs, tmp_path):
    external = pd.DataFrame({"id": LATER["id"], "guess": zoo.load(runs["lr"]).predict(LATER)})
    external.sample(frac=1, random_state=0).to_csv(tmp_path / "shuffled.csv", index=False)
    external["guess"].to_csv(tmp_path / "bare.txt", index=False, header=False)
    expected = zoo.evaluate(runs["ffm"], LATER, against=runs["lr"], quiet=True).standings[1]
    for against in (tmp_path / "shuffled.csv", tmp_path / "bare.txt", external, runs["lr"].model):
        actual = zoo.evaluate(runs["ffm"], LATER, against=against, quiet=True).standings[1]
        assert actual.logloss_difference == expected.logloss_difference
    for against, message in (
        (external[1:], "row 1: the table has no line for this id"),
        (external[["guess"]][1:], "2,999 predictions, fewer than"),
        (pd.concat([external[["guess"]]] * 2), "6,000 predictions, more than"),
        (external.assign(guess=-2.0), "must be a probability"),
        (external.assign(more=0.5), "which column"),
    ):
        with pytest.raises(zoo.UserError, match=message):
            zoo.evaluate(runs["ffm"], LATER, against=against, quiet=True)


ROWS = LATER[:300].assign(order_number=np.arange(300) * 7)
PROBABILITY = np.random.default_rng(0).uniform(0.05, 0.45, 300) + 0.5 * ROWS["click"].to_numpy()
PREDICTED_CLASS = (PROBABILITY > 0.3).astype(int)


def evaluate_file(run, table, path, index=False):
    table.to_csv(path, index=index)
    return zoo.evaluate(run, ROWS, against=path, quiet=True).standings[1].logloss.value


@pytest.mark.parametrize(
    ("columns", "is_shuffled"),
    [
        ({"id": ROWS["id"], "0": 1 - PROBABILITY, "1": PROBABILITY}, True),
        ({"id": ROWS["id"], "prediction": PREDICTED_CLASS, "proba": PROBABILITY}, True),
        ({"id": ROWS["id"], "click": PROBABILITY}, True),
        ({"order_number": ROWS["order_number"], "p": PROBABILITY}, True),
        ({"site": ROWS["site"], "p": PROBABILITY}, False),
        ({"y_true": ROWS["click"], "p": PROBABILITY}, False),
    ],
)
def test_external_predictions_use_the_probability_and_key_columns(runs, tmp_path, columns, is_shuffled):
    table = pd.DataFrame(columns).sample(frac=1, random_state=0) if is_shuffled else pd.DataFrame(columns)
    actual = evaluate_file(runs["lr"], table, tmp_path / "other.csv")
    assert actual == pytest.approx(log_loss(ROWS["click"], PROBABILITY))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"customer_id": ROWS["id"], "p": PROBABILITY}, "identified by 'customer_id'.*Rename its id column to 'id'"),
        ({"site": ROWS["site"], "p": PROBABILITY}, "no line for this site"),
        ({"id": ROWS["id"], "click": ROWS["click"], "y_hat": PROBABILITY}, "'click' holds only 0 and 1.*'y_hat'"),
        ({"id": ROWS["id"], "prediction": PREDICTED_CLASS}, "'prediction' holds only 0 and 1"),
        ({"id": ROWS["id"], "a": PROBABILITY, "b": PROBABILITY}, "which column.*'a', 'b'"),
    ],
)
def test_external_predictions_refuse_ambiguous_columns(runs, tmp_path, columns, message):
    with pytest.raises(zoo.UserError, match=message):
        evaluate_file(runs["lr"], pd.DataFrame(columns).sample(frac=1, random_state=0), tmp_path / "other.csv")


def test_external_predictions_refuse_a_reordered_pandas_index(runs, tmp_path):
    table = pd.DataFrame({"p": PROBABILITY})
    actual = evaluate_file(runs["lr"], table, tmp_path / "ordered.csv", index=True)
    assert actual == pytest.approx(log_loss(ROWS["click"], PROBABILITY))
    with pytest.raises(zoo.UserError, match="index column is not ascending"):
        evaluate_file(runs["lr"], table.sort_values("p"), tmp_path / "sorted.csv", index=True)
