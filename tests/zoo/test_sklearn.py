"""The zoo's models as scikit-learn classifiers."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.feature_selection import SelectFromModel
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import check_estimator

import zoo
from zoo.core.registry import get_registry
from zoo.sklearn import EXPECTED_FAILED_CHECKS, ZooClassifier

TABULAR = [
    name
    for name, registration in get_registry().get_registrations("model").items()
    if registration.value.input != "bags"
]


def generate_shoppers(rows, seed):
    """`Visitor` is nearly unique and means nothing: a likelihood that leaked would make it look perfect."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"Visitor": rng.integers(10 * rows, size=rows).astype(str), "code": rng.integers(8, size=rows)})
    X["colour"] = pd.Categorical(rng.choice(["red", "blue", None], rows))
    X["price"] = np.where(rng.random(rows) < 0.2, np.nan, rng.normal(size=rows))
    true_probabilities = 1 / (1 + np.exp(2 - 2 * (X.code % 2) - (X.colour == "red") - X.price.fillna(0))).to_numpy()
    return X, np.where(rng.random(rows) < true_probabilities, "stayed", "left"), true_probabilities


@pytest.mark.parametrize("plugin", TABULAR)
def test_classifier_fits_a_mixed_frame_without_leakage_and_can_be_pickled(plugin):
    X, y, _ = generate_shoppers(3000, 0)
    test_rows, test_labels, true_probabilities = generate_shoppers(2000, 1)
    model = ZooClassifier(plugin, categorical=["code"]).fit(X, y)
    probability = model.predict_proba(test_rows)
    best = log_loss(test_labels, true_probabilities)
    constant = log_loss(test_labels, np.full(len(test_rows), true_probabilities.mean()))
    assert log_loss(test_labels, probability) < best + (constant - best) / 3
    saved = pickle.dumps(model)
    del model
    np.testing.assert_array_equal(pickle.loads(saved).predict_proba(test_rows), probability)


def test_classifier_equals_the_model_of_a_recipe(tmp_path):
    X, y, _ = generate_shoppers(1000, 0)
    weight = 1.0 + X.index % 3
    data = {"train": X.assign(y=y == "stayed", w=weight), "label": "y", "weight": "w", "numeric": ["code", "price"]}
    recipe = {"data": data, "validation": {"holdout": 0.2}}
    run = zoo.train(recipe, "gbrt", set={"trees": 20}, seed=3, workspace=tmp_path).final
    model = ZooClassifier(trees=20, random_state=3).fit(X, y, weight)
    np.testing.assert_array_equal(model.predict_proba(X)[:, 1], zoo.load(run).predict(X))
    np.testing.assert_array_equal(model.predict_proba(pl.from_pandas(X)), model.predict_proba(X))


def test_grid_search_over_a_pipeline_sets_model_parameters():
    X, y, _ = generate_shoppers(1000, 0)
    pipeline = make_pipeline(FunctionTransformer(pd.DataFrame.to_numpy), ZooClassifier("lr", categorical=[1]))
    search = GridSearchCV(pipeline, {"zooclassifier__l2": np.array([1e6, 3.0])}, scoring="neg_log_loss", cv=2)
    assert search.fit(X, y).best_params_ == {"zooclassifier__l2": 3.0}
    assert clone(search.best_estimator_)[-1].get_params()["l2"] == 3.0
    assert set(search.predict(X)) == {"left", "stayed"}


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (ZooClassifier(leafs=3), "Did you mean 'leaves'"),
        (ZooClassifier("mifm"), "event log"),
        (ZooClassifier(categorical=["color"]), "Did you mean 'colour'"),
    ],
)
def test_classifier_names_an_invalid_parameter(model, message):
    with pytest.raises(zoo.UserError, match=message):
        model.fit(*generate_shoppers(100, 0)[:2])


def test_classifier_passes_the_estimator_checks_except_those_listed():
    results = check_estimator(ZooClassifier("lr"), expected_failed_checks=EXPECTED_FAILED_CHECKS, on_fail=None)
    failed = {result["check_name"]: result["exception"] for result in results if result["status"] == "failed"}
    assert not failed
    assert {result["check_name"] for result in results if result["status"] == "xfail"} == EXPECTED_FAILED_CHECKS.keys()


def test_classifier_keywords_are_attributes():
    classifier = ZooClassifier("gbrt", leaves=8).set_params(trees=5)
    assert (classifier.leaves, classifier.trees) == (8, 5)
    classifier.leaves = 4
    assert clone(classifier).get_params()["leaves"] == 4


@pytest.mark.parametrize("plugin", ["gbrt", "lr"])
def test_selector_finds_the_informative_column_among_names_that_differ_by_case(plugin):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.normal(size=600), "A": rng.choice(["p", "q"], 600), "a_1": rng.normal(size=600)})
    y = rng.random(600) < np.where(X["A"] == "p", 0.9, 0.1)
    selector = SelectFromModel(ZooClassifier(plugin)).fit(X, y)
    assert selector.get_feature_names_out().tolist() == ["A"]
