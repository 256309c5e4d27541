"""Event log refusals and `events.ignore`, through the Python API."""

import numpy as np
import pandas as pd
import pytest

import zoo
from zoo.config.recipe import Recipe

START = pd.Timestamp("2024-03-01")
USER_COUNT = 100
ACTIVITY = {"kind": "activity", "events": "log", "by": "user", "overall": ["count", "last"]}


def create_rows(row_count, seed, user_prefix="u"):
    generator = np.random.default_rng(seed)
    users = [f"{user_prefix}{user}" for user in generator.integers(0, USER_COUNT, row_count)]
    times = START + pd.to_timedelta(generator.integers(0, 10 * 86_400, row_count), "s")
    return pd.DataFrame({"user": users, "at": times.astype(str), "y": generator.integers(0, 2, row_count)})


def run_recipe(directory, log, log_keys, **data):
    log.drop(columns="y").to_csv(directory / "log.csv", index=False)
    recipe = {
        "data": {"train": create_rows(300, seed=1), "label": "y", "categorical": []} | data,
        "validation": {"holdout": 0.3} if "time" not in data else {"last_periods": 2},
        "events": {"log": {"file": "log.csv", "time": "at"} | log_keys},
        "features": {"history": ACTIVITY},
        "models": {"lr": {"iterations": 2}},
    }
    return zoo.run(recipe, directory, workspace=directory / "workspace", quiet=True, tracking=False).final


@pytest.fixture(scope="module")
def timed_run(tmp_path_factory):
    return run_recipe(tmp_path_factory.mktemp("timed"), create_rows(500, seed=2), {}, time="at")


def test_stale_row_is_refused_by_every_scoring_path(timed_run, tmp_path):
    rows = create_rows(50, seed=3)
    rows.loc[7, "at"] = "2024-03-20 08:00:00"
    options = {"workspace": timed_run.folder.parents[1], "quiet": True}
    for score in (
        lambda: zoo.load(timed_run).predict(rows.loc[7].to_dict()),
        lambda: zoo.predict(timed_run, rows, **options),
        lambda: zoo.evaluate(timed_run, rows, **options),
        lambda: run_recipe(tmp_path, create_rows(500, seed=2), {}, time="at", test=rows),
    ):
        with pytest.raises(zoo.UserError, match=r"2024-03-20 08:00:00, but the event log ends at 2024-03-10"):
            score()


@pytest.mark.parametrize("time", ["2024-03-05T08:00:00-08:00", pd.Timestamp("2024-03-05", tz="Asia/Tokyo")])
def test_row_with_utc_offset_is_refused_by_a_model_with_a_naive_log(timed_run, time):
    with pytest.raises(zoo.UserError, match=r"UTC offset.*time\.zone"):
        zoo.load(timed_run).predict(pd.DataFrame({"user": ["u1"], "at": [time]}))


def test_input_in_which_no_row_sees_an_event_is_refused_unless_it_has_few_keys(timed_run):
    model = zoo.load(timed_run)
    unknown_rows = create_rows(400, seed=3, user_prefix="customer-")
    with pytest.raises(zoo.UserError, match="None of the rows to score sees an event for its 'user'"):
        model.predict(unknown_rows)
    expected = model.predict(unknown_rows[:1])[0]
    assert (model.predict(unknown_rows.assign(user="new"), check_drift=False) == expected).all()
    mixed_rows = pd.concat([unknown_rows, create_rows(20, seed=4)])
    assert (model.predict(mixed_rows, check_drift=False)[:400] == expected).all()


def test_cutoff_that_hides_all_events_of_the_rows_to_score_is_refused(tmp_path):
    later_rows = create_rows(200, seed=3, user_prefix="later").assign(at="2024-04-01 10:00:00")
    log = pd.concat([create_rows(500, seed=2), later_rows])
    message = "events.cutoff = '2024-03-15' hides all later events"
    with pytest.raises(zoo.UserError, match=message):
        zoo.load(run_recipe(tmp_path, log, {"cutoff": "2024-03-15"})).predict(later_rows)
    with pytest.raises(zoo.UserError, match=f"data.test: .*{message}"):
        run_recipe(tmp_path, log, {"cutoff": "2024-03-15"}, test=later_rows)


def test_events_ignore_removes_the_column_from_every_derived_feature():
    log_keys = {"events": "log", "by": "user"}
    features = {
        "mixed": ACTIVITY | {"overall": ["count", "count/distinct(outcome)"], "recent": "new(outcome)"},
        "only": ACTIVITY | {"overall": "distinct(outcome)"},
        "keyed": ACTIVITY | {"by": "user=outcome"},
        "usual": {"kind": "favourite", "of": "outcome"} | log_keys,
        "usual_rate": {"kind": "likelihood", "by": "usual"},
        "bag": {"kind": "bag", "of": ["item", "outcome"]} | log_keys,
    }
    log = {"file": "log.csv", "time": "at", "cutoff": "end", "ignore": "outcome"}
    recipe = Recipe.load({"data": {"train": "rows.csv", "label": "y"}, "events": {"log": log}, "features": features})
    assert set(recipe.features) == {"mixed", "bag"}
    assert (recipe.features["mixed"].overall, recipe.features["mixed"].recent) == (("count",), ())
    assert recipe.features["bag"].of == ("item",)
