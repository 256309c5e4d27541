"""`zoo init`: the row time, the group and the limit on events, none of which may leak the label."""

import contextlib
import tempfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import zoo

ROW_COUNT = 500
START = pd.Timestamp("2025-03-01")
EVENT_OPTIONS = {"events": "log.csv", "key": "member", "event_time": "at"}


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def init_recipe(table, **options):
    table.to_csv("train.csv", index=False)
    return zoo.init("train.csv", label="y", quiet=True, **options)


def measure_auc(recipe, model="lr"):
    settings = {"trees": 15, "seeds": 1, "refit_seeds": 1} if model == "gbrt" else {}
    return zoo.train(recipe, model, set=settings, quiet=True).final.auc


def make_noise_rows(seed=0):
    """One row per member, with a label that is independent of every column."""
    generator = np.random.default_rng(seed)
    return pd.DataFrame({
        "member": [f"m{index}" for index in range(ROW_COUNT)],
        "sent_at": START + pd.to_timedelta(generator.integers(0, 30 * 86_400, ROW_COUNT), "s"),
        "spend": generator.lognormal(3, 1, ROW_COUNT).round(2),
        "age": generator.integers(18, 80, ROW_COUNT),
        "y": generator.integers(0, 2, ROW_COUNT),
    })  # fmt: skip


def write_outcome_log(rows, utc_offset=""):
    """Write random events for every member, and a purchase two hours after `sent_at` for each positive."""
    generator = np.random.default_rng(1)
    offsets = pd.to_timedelta(generator.integers(-60 * 86_400, 45 * 86_400, 3 * len(rows)), "s")
    noise = pd.DataFrame({"member": np.tile(rows.member, 3), "at": START + offsets, "action": "view"})
    positives = rows[rows.y == 1]
    outcomes = pd.DataFrame({"member": positives.member, "at": positives.sent_at + pd.Timedelta(hours=2)})
    log = pd.concat([noise, outcomes.assign(action="buy")])
    log.assign(at=log["at"].dt.strftime(f"%Y-%m-%dT%H:%M:%S{utc_offset}")).to_csv("log.csv", index=False)


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: rows.drop(columns="sent_at"),
        lambda rows: rows.assign(expires_at=rows.sent_at + pd.Timedelta(days=7)),
        lambda rows: rows.assign(report_date=START + pd.Timedelta(days=40)),
        lambda rows: rows.rename(columns={"sent_at": "updated_at"}),
    ],
)
def test_init_refuses_events_without_evident_row_time(change):
    rows = make_noise_rows()
    write_outcome_log(rows)
    with pytest.raises(zoo.UserError, match=r"--time.*--cutoff"):
        init_recipe(change(rows), **EVENT_OPTIONS)


def test_init_takes_constant_as_of_date_as_row_time():
    rows = make_noise_rows()
    write_outcome_log(rows)
    recipe = init_recipe(rows.drop(columns="sent_at").assign(as_of=START), **EVENT_OPTIONS)
    assert recipe["events"]["log"]["row_time"] == "as_of"
    assert measure_auc(recipe) < 0.6


def test_init_refuses_utc_offset_on_one_side():
    rows = make_noise_rows()
    write_outcome_log(rows, "+09:00")
    with pytest.raises(zoo.UserError, match=r"data\.time\.zone"):
        init_recipe(rows, **EVENT_OPTIONS)
    with pytest.raises(zoo.UserError, match=r"events\.log\.time\.zone"):
        init_recipe(rows.drop(columns="sent_at"), cutoff="2025-03-01", **EVENT_OPTIONS)
    recipe = init_recipe(rows, set=["data.time.zone=Asia/Tokyo"], **EVENT_OPTIONS)
    assert recipe["events"]["log"]["time"]["zone"] == "Asia/Tokyo"


def test_init_refuses_several_plausible_row_times():
    rows = make_noise_rows().assign(order_date=make_noise_rows(1).sent_at)
    with pytest.raises(zoo.UserError, match=r"'sent_at' or 'order_date'.*--time"):
        init_recipe(rows)
    assert init_recipe(rows, time="order_date")["data"]["time"]["column"] == "order_date"
    assert "time" not in init_recipe(rows, set=["data.time=false"])["data"]


def test_init_refuses_row_time_of_plain_numbers():
    rows = make_noise_rows().drop(columns="sent_at").assign(date=45_000 + np.arange(ROW_COUNT) // 5)
    with pytest.raises(zoo.UserError, match="--time 'date'"):
        init_recipe(rows)
    assert init_recipe(rows, time="date")["data"]["time"]["format"] == "days"


def test_init_takes_timestamp_of_impression_log_as_row_time():
    rows = make_noise_rows()
    rows = rows.assign(
        member=np.arange(ROW_COUNT) % 60, day=rows.sent_at.dt.date, joined=START - (rows.sent_at - START)
    )
    recipe = init_recipe(rows.rename(columns={"sent_at": "created_at"}))
    assert recipe["data"]["time"]["column"] == "created_at"
    assert recipe["data"]["categorical"] == ["member"]
    assert recipe["features"]["days_since_joined"]["until"] == "created_at"
    assert "validation" not in recipe


@pytest.mark.parametrize("header", ["join_date", "Dt_Customer", "created_at", "kunde_seit"])
def test_init_takes_join_date_as_tenure(header):
    generator = np.random.default_rng(2)
    tenure = generator.integers(0, 900, ROW_COUNT)
    rows = make_noise_rows().drop(columns="sent_at").assign(**{header: START - pd.to_timedelta(tenure, "D")})
    recipe = init_recipe(rows.assign(y=(generator.random(ROW_COUNT) < tenure / 900).astype(int)))
    assert "time" not in recipe["data"]
    run = zoo.train(recipe, "lr", quiet=True).final
    assert run.auc > 0.75
    model = zoo.load(run)
    with_later_row = pd.concat([rows[:5], rows[:1].assign(**{header: START + pd.Timedelta(days=300)})])
    assert np.array_equal(model.predict(rows[:5]), model.predict(with_later_row)[:5])


@pytest.mark.parametrize("header", ["customer_id", "pid"])
def test_init_groups_repeated_entity(header):
    rows = make_noise_rows().drop(columns=["sent_at", "member"]).assign(**{header: range(ROW_COUNT)})
    data = init_recipe(pd.concat([rows, rows.assign(spend=rows.spend + 0.5)]))["data"]
    assert data["group"] == header
    assert header not in (*data["numeric"], *data["categorical"])


def test_init_keeps_shared_high_cardinality_ids_as_features():
    generator = np.random.default_rng(3)
    rows = make_noise_rows().drop(columns=["sent_at", "member"])
    rows = rows.assign(**{name: generator.integers(0, 80, ROW_COUNT) for name in ("ad_id", "MGR_ID", "user_id")})
    data = init_recipe(rows)["data"]
    assert data["group"] == "user_id"
    assert data["categorical"] == ["ad_id", "MGR_ID"]
    rows[:100].to_csv("test.csv", index=False)
    data = init_recipe(rows, test="test.csv")["data"]
    assert "group" not in data
    assert data["categorical"] == ["ad_id", "MGR_ID", "user_id"]


def test_init_excludes_sequential_ids():
    rows = make_noise_rows().assign(order_no=np.arange(ROW_COUNT) // 3, line=7 * np.arange(ROW_COUNT) ** 2)
    data = init_recipe(rows)["data"]
    assert data["numeric"] == ["spend", "age"]
    assert data["categorical"] == []


@settings(derandomize=True, max_examples=12, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    seed=st.integers(0, 1000),
    repeats=st.sampled_from(["none", "exact", "perturbed"]),
    has_sorted_ids=st.booleans(),
    extra_dates=st.sets(st.sampled_from(["expires_at", "signup_date", "report_date"])),
    has_row_time=st.booleans(),
    log_offset=st.sampled_from([None, "", "+09:00"]),
)
def test_init_recipe_validates_at_chance_on_noise(seed, repeats, has_sorted_ids, extra_dates, has_row_time, log_offset):
    generator = np.random.default_rng(seed + 1)
    rows = make_noise_rows(seed)
    delays = pd.to_timedelta(generator.integers(3, 9, ROW_COUNT), "D")
    dates = {
        "expires_at": rows.sent_at + delays,
        "signup_date": (START - 40 * delays).normalize(),
        "report_date": START + pd.Timedelta(days=40),
    }
    table = rows.assign(**{name: dates[name] for name in sorted(extra_dates)})
    if not has_row_time:
        table = table.drop(columns=["sent_at", "report_date"], errors="ignore")
    if has_sorted_ids:
        table = table.sort_values("y").assign(record=np.cumsum(generator.integers(1, 50, ROW_COUNT)))
    if repeats != "none":
        table = pd.concat([table, table.assign(spend=table.spend + (0.01 if repeats == "perturbed" else 0))])
    # The true answer to each question that init may ask.
    answers = {"zone": {"set": ["events.log.time.zone=Asia/Tokyo"]}}
    answers["--time"] = {"time": "sent_at"} if has_row_time else {"cutoff": str(START)}
    options = {} if log_offset is None else dict(EVENT_OPTIONS)
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        write_outcome_log(rows, log_offset or "")
        while True:
            try:
                recipe = init_recipe(table, **options)
                break
            except zoo.UserError as error:
                named = [option for option in answers if option in str(error)]
                assert named, error
                options |= answers.pop(named[0])
        assert abs(measure_auc(recipe, "gbrt") - 0.5) < 0.12


def make_aggregated_rows():
    generator = np.random.default_rng(0)
    trials = generator.integers(10, 3000, 200)
    rates = generator.beta(2, 60, 200)
    positives = generator.binomial(trials, rates)
    return pd.DataFrame({"ad": generator.choice(list("abcdef"), 200), "trials": trials, "y": positives, "prior": rates})


def test_init_excludes_columns_computed_from_the_positive_count():
    rows = make_aggregated_rows().sort_values("y")
    rows = rows.assign(ctr=(rows.y / rows.trials).round(4), cost=rows.y * 0.3, budget=rows.trials * 0.002)
    assert init_recipe(rows, trials="trials")["data"]["numeric"] == ["prior", "budget"]


@pytest.mark.parametrize("label", ["Total", ""])
def test_init_refuses_total_row(label):
    rows = make_aggregated_rows()
    rows.loc[len(rows)] = [label, rows.trials.sum(), rows.y.sum(), np.nan]
    with pytest.raises(zoo.UserError, match="count their trials twice"):
        init_recipe(rows, trials="trials")


def test_init_excludes_recorded_date_after_row_time_and_keeps_planned_one():
    rows = make_noise_rows()
    later = rows.sent_at + pd.to_timedelta(np.arange(ROW_COUNT) % 20, "D")
    earlier = rows.sent_at - pd.to_timedelta(np.arange(ROW_COUNT) % 20, "D")
    features = init_recipe(rows.assign(updated_at=later, due_date=later, last_login=earlier), time="sent_at")[
        "features"
    ]
    assert {name for name in features if name.startswith("days_since")} == {
        "days_since_due_date",
        "days_since_last_login",
    }
