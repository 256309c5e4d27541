"""`zoo run --time-limit` chooses members by their validation loss, and its choices reproduce without a clock."""

import tomllib
from itertools import count
from types import SimpleNamespace

import pytest

import zoo
from tests.zoo.logs import generate_click_log
from zoo.tuning import member_candidates, member_search
from zoo.tuning.member_candidates import CandidateQueue

RECIPE = {
    "data": {
        "train": generate_click_log(2000)[["site", "ad", "click"]],
        "test": generate_click_log(200, seed=1)[["site", "ad"]],
        "label": "click",
    },
    "validation": {"folds": 2},
    "models": {"lr": {"iterations": 10, "l2": 1000}, "ftrl": {}},
    "ensemble": {"plugin": "logit"},
}


def read_choices(result):
    return tomllib.loads((result.final.folder / "choices.toml").read_text())


def test_time_limit_keeps_useful_variants_and_its_choices_reproduce(tmp_path, monkeypatch):
    monkeypatch.setattr(member_candidates, "VARIANT_SETTINGS", {"lr": ({"l2": 1}, {"l2": 1e9})})
    recipe = RECIPE | {"models": {"lr": RECIPE["models"]["lr"]}}
    limited = zoo.run(recipe, time_limit="1h", workspace=tmp_path / "first", quiet=True)
    assert list(limited.final.members) == read_choices(limited)["ensemble"]["members"] == ["lr", "lr_2"]
    assert read_choices(limited)["models"]["lr_2"] == {"plugin": "lr", "iterations": 10, "l2": 1}
    assert limited.final.logloss < limited.runs[0].logloss

    choices = limited.final.folder / "choices.toml"
    reproduced = zoo.run(recipe, choices=choices, workspace=tmp_path / "second", quiet=True)
    assert reproduced.final.run_id == limited.final.run_id
    assert reproduced.predictions() == limited.predictions()


def test_time_limit_returns_the_first_member_when_it_has_expired(tmp_path):
    result = zoo.run(RECIPE, time_limit=1e-9, workspace=tmp_path, quiet=True)
    assert list(result.final.members) == list(read_choices(result)["models"]) == ["lr"]
    assert len(result.predictions()) == 200


def test_fit_stops_in_the_step_after_its_deadline(monkeypatch):
    monkeypatch.setattr(member_search, "time", SimpleNamespace(time=count().__next__))
    steps = []

    def fetch_fit(spec, on_loss):
        for step in range(10):
            steps.append(step)
            on_loss(0.5)

    project = SimpleNamespace(fits=SimpleNamespace(fetch_fit=fetch_fit))
    assert not member_search._fit_before_deadline(project, None, deadline=2.5)
    assert steps == [0, 1, 2]


def test_candidate_priority_follows_the_recent_gain_per_second():
    trees = CandidateQueue.from_member("trees", "gbrt", weight=0.7, seconds=10)
    factors = CandidateQueue.from_member("factors", "ffm", weight=0.3, seconds=10)
    assert trees.compute_priority() > factors.compute_priority()
    trees.record_result(-0.001, 20)
    assert trees.compute_priority() < factors.compute_priority()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"time_limit": "soon"}, "--time-limit: 'soon' is not a duration"),
        ({"time_limit": "0s"}, "--time-limit must be positive"),
        ({"time_limit": "1m", "choices": "choices.toml"}, "Give one of the two"),
        ({"time_limit": "1m", "set": {"ensemble.weights": {"lr": 1, "ftrl": 1}}}, "ensemble.weights fixes them"),
        ({"choices": "missing.toml"}, "cannot be read as TOML"),
    ],
)
def test_invalid_time_limit_options_are_refused(tmp_path, arguments, message):
    with pytest.raises(zoo.UserError, match=message):
        zoo.run(RECIPE, workspace=tmp_path, quiet=True, **arguments)
