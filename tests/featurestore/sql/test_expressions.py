"""Which SQL row expressions are accepted, and which columns they read."""

import pytest

import zoo
from zoo_featurestore.sql.expressions import check_deterministic, find_referenced_columns


@pytest.mark.parametrize(
    "expression",
    [
        "epoch(age(t))",
        "t.age()",
        "t > ago(INTERVAL 30 DAY)",
        "epoch(transaction_timestamp()) - epoch(t)",
        "t < pg_postmaster_start_time()",
        "x + RANDOM()",
        "hash(x, t)",
        "x || current_setting('threads')",
        "list_transform(tags, lambda v: v || uuid())",
    ],
)
def test_check_deterministic_refuses_clock_random_and_session_functions(expression):
    with pytest.raises(ValueError, match="not deterministic"):
        check_deterministic(expression)


@pytest.mark.parametrize(
    "expression",
    [
        "age(t, s)",
        "hour(t) + date_diff('day', s, t) + len(strftime(t, '%Y'))",
        "date_trunc('week', t) - INTERVAL 1 DAY",
        "timezone('Europe/Paris', t)",
        "nullif(x, 0) + list_sum(tags) + len(split_part(x, '.', 1))",
        "if(x > 0, x, error('negative'))",
    ],
)
def test_check_deterministic_accepts_functions_of_their_arguments(expression):
    assert check_deterministic(expression) is None


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("len(list_filter(tags, lambda v, i: len(v) > limit_))", ("tags", "limit_")),
        ("[v || suffix for v in tags if v <> 'a']", ("tags", "suffix")),
        ("list_transform(v, lambda v: v + 1)", ("v",)),
        ("site.lower()", ("site",)),
    ],
)
def test_referenced_columns_exclude_lambda_parameters(expression, expected):
    assert find_referenced_columns(expression) == expected


def test_recipe_evaluates_a_lambda_and_refuses_the_clock(tmp_path):
    rows = {"tags": ["a|bb|ccc", "dd"] * 20, "t": ["2024-01-01"] * 40, "y": [0, 1, 1, 0] * 10}
    recipe = {"data": {"train": rows, "label": "y", "multi": {"tags": "|"}}}
    feature = {"kind": "sql", "expr": "len(list_filter(tags, lambda v: len(v) > 1))"}
    zoo.features(recipe | {"features": {"long_tags": feature}}, workspace=tmp_path, quiet=True)
    assert zoo.sql("SELECT long_tags FROM rows LIMIT 2", workspace=tmp_path)["long_tags"].to_pylist() == [2, 1]
    with pytest.raises(zoo.UserError, match=r"data\.where.*not deterministic"):
        zoo.features(recipe, set={"data.where": "t::DATE > ago(INTERVAL 9 DAY)"}, workspace=tmp_path, quiet=True)
