"""The public conformance suite passes every built-in, and catches the fault that each of its checks is for."""

import re

import numpy as np
import pytest

from zoo.core.registry import get_registry
from zoo.plugin import Ensemble, Model, SortedParams
from zoo.testing import check_ensemble, check_model


def get_built_ins(role):
    return {
        name: registration.value
        for name, registration in get_registry().get_registrations(role).items()
        if registration.package == "clickzoo"
    }


@pytest.mark.parametrize("name", get_built_ins("model"))
def test_built_in_model_conforms(name):
    check_model(name)


@pytest.mark.parametrize(
    "name", [n for n, kind in get_built_ins("model").items() if issubclass(kind.Params, SortedParams)]
)
def test_built_in_model_conforms_when_sorted(name):
    check_model(name, sort_by="shop")


@pytest.mark.parametrize("name", get_built_ins("ensemble"))
def test_built_in_ensemble_conforms(name):
    check_ensemble(name)


class Bayes(Model):
    """Naive Bayes, which conforms. Each subclass has one fault."""

    input = "fields"
    prior = 5.0

    class Params(Model.Params):
        steps = property(lambda self: 2)

    def fit(self, data, steps):
        for step in steps:
            self.counts = self.counts if step else np.zeros((2, self.layout.levels))
            for part in data:
                np.add.at(self.counts, (part.label.astype(int)[:, None], part.x.levels), self.get_weights(part, data))
            yield None

    def get_weights(self, part, data):
        return part.weight[:, None]

    def predict(self, x):
        negative, positive = self.counts.sum(axis=1)
        evidence = np.log((self.counts[1] + self.prior * positive / negative) / (self.counts[0] + self.prior + 1e-9))
        base = np.log(positive / negative)
        return 1 / (1 + np.exp(-base - np.nan_to_num(evidence - base)[x.levels].sum(axis=1)))

    def state(self):
        return {"counts": self.counts}

    def restore(self, state):
        self.counts = state["counts"]


class Constant(Bayes):
    prior = 1e9


class Unsmoothed(Bayes):
    prior = 0.0


class Racy(Bayes):
    def get_weights(self, part, data):
        return part.weight[:, None] + 1e-3 * data.threads


class Unweighted(Bayes):
    def get_weights(self, part, data):
        return 1


class Lossy(Bayes):
    def state(self):
        return {"counts": self.counts // 3 * 3}


class Restarting(Bayes):
    def fit(self, data, steps):
        return super().fit(data, range(len(steps)))


class Relative(Bayes):
    def predict(self, x):
        return (probability := super().predict(x)) * 0.99 + 0.01 * probability.mean()


class LeakingRefit(Bayes):
    """Starts from the base rate of the largest fit so far, which is the refit."""

    rows = 0
    rate = 0.0

    def fit(self, data, steps):
        if data.rows >= LeakingRefit.rows:
            LeakingRefit.rows = data.rows
            LeakingRefit.rate = data.base_rate
        return super().fit(data, steps)

    def get_weights(self, part, data):
        return part.weight[:, None] * (1 + LeakingRefit.rate)


class Mean(Ensemble):
    def fit(self, held_out, label, weight):
        return {"scale": np.array([(label * weight).sum() / (held_out.mean(axis=1) * weight).sum()]).clip(0, 1)}

    def predict(self, state, predictions):
        return predictions.mean(axis=1) * state["scale"]


class RankedTogether(Mean):
    def predict(self, state, predictions):
        return (super().predict(state, predictions).argsort().argsort() + 0.5) / len(predictions)


class Stateful(Mean):
    def fit(self, held_out, label, weight):
        self.latest = super().fit(held_out, label, weight)
        return self.latest

    def predict(self, state, predictions):
        return super().predict(self.latest, predictions)


class EvenlyWeighted(Mean):
    def fit(self, held_out, label, weight):
        return super().fit(held_out, label, np.ones_like(weight))


def test_correct_plugins_pass_as_classes_and_stay_unregistered():
    check_model(Bayes)
    check_ensemble(Mean)
    assert "Bayes" not in get_registry().get_registrations("model")


@pytest.mark.parametrize(
    ("faulty_class", "check_name"),
    [
        (Constant, "check_accuracy"),
        (Racy, "check_determinism"),
        (Lossy, "check_serialization"),
        (Restarting, "check_resumption"),
        (Relative, "check_row_independence"),
        (Unsmoothed, "check_unseen_levels"),
        (Unweighted, "check_weights"),
        (LeakingRefit, "check_label_isolation"),
        (RankedTogether, "check_row_independence"),
        (RankedTogether, "check_accuracy"),
        (Stateful, "check_statelessness"),
        (EvenlyWeighted, "check_weights"),
    ],
)
def test_check_detects_its_fault(faulty_class, check_name):
    with pytest.raises(AssertionError, match=re.escape(f"{check_name}: AssertionError")):
        (check_model if issubclass(faulty_class, Model) else check_ensemble)(faulty_class)
