"""Normalized entropy, group AUC and the metrics by value, against scikit-learn and pandas."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score
from typer.testing import CliRunner

import zoo
from tests.zoo.report_runs import HTML_INJECTION, read_held_out_scores
from zoo.cli.application import app
from zoo.evaluation import group_auc
from zoo.evaluation.breakdown import MAX_VALUE_COUNT

pytestmark = pytest.mark.filterwarnings("ignore::zoo.InputWarning")


def generate_rows(seed, row_count=1500):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame({"user": rng.integers(200, size=row_count), "ad": rng.integers(6, size=row_count)})
    rows["w"] = rng.integers(1, 4, row_count)
    return rows.assign(y=(rng.random(row_count) < 0.05 + 0.1 * rows["ad"]).astype(int))


def compute_expected_group_auc(rows, column):
    groups = [group for _, group in rows.groupby(column) if group["y"].nunique() == 2]
    aucs = [roc_auc_score(group["y"], group["p"], sample_weight=group["w"]) for group in groups]
    return np.average(aucs, weights=[group["w"].sum() for group in groups])


def compute_expected_metrics(rows):
    rate = np.average(rows["y"], weights=rows["w"])
    loss = log_loss(rows["y"], rows["p"], sample_weight=rows["w"])
    return {
        "logloss": loss,
        "normalized_entropy": loss / log_loss(rows["y"], np.full(len(rows), rate), sample_weight=rows["w"]),
        "calibration": np.average(rows["p"], weights=rows["w"]) / rate,
    }


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    recipe = {
        "data": {"label": "y", "group": "user", "weight": "w"},
        "validation": {"folds": 2},
        "models": {"ftrl": {}},
    }
    return zoo.run(recipe, train=generate_rows(0), workspace=tmp_path_factory.mktemp("ads"), quiet=True).final


@pytest.fixture(scope="module")
def rows(run):
    """Later rows with their scores, and a column `slot` that the model does not know."""
    later = generate_rows(1)
    later["slot"] = np.resize(["007", "7", "", HTML_INJECTION], len(later))
    return later.assign(p=zoo.load(run).predict(later))


def test_evaluate_matches_reference_metrics(run, rows, tmp_path):
    rows.to_csv(tmp_path / "later.csv", index=False)
    arguments = [str(run.model), str(tmp_path / "later.csv"), "--by", "Slot", "--by", "ad", "--json", "--quiet"]
    summary = json.loads(CliRunner().invoke(app, ["evaluate", *arguments]).stdout)
    model, constant = summary["models"]
    expected = compute_expected_metrics(rows) | {"group_auc": compute_expected_group_auc(rows, "user")}
    assert {key: model[key] for key in expected} == pytest.approx(expected)
    assert constant["normalized_entropy"] == 1
    assert summary["group"] == {"column": "user", "count": (rows.groupby("user")["y"].nunique() == 2).sum()}
    assert len(summary["by"]) == 4 + 6
    for entry in summary["by"]:
        segment = rows[rows[entry["column"]].astype(str) == entry["value"]]
        expected = compute_expected_metrics(segment) | {"rows": len(segment)}
        assert {key: entry[key] for key in expected} == pytest.approx(expected)


def test_report_gives_group_auc_of_held_out_rows(run, tmp_path):
    held_out_rows = generate_rows(0).assign(p=read_held_out_scores(run))
    judgement = zoo.report(run, output=tmp_path / "report.html", workspace=tmp_path, quiet=True)
    assert judgement.group_auc.values[0] == pytest.approx(compute_expected_group_auc(held_out_rows, "user"))
    assert f"{judgement.group_auc.values[0]:.4f}" in (tmp_path / "report.html").read_text()


def test_evaluation_page_lists_every_value_as_text(run, rows, tmp_path):
    zoo.evaluate(run, rows, by="slot", output=tmp_path / "page.html", workspace=tmp_path, quiet=True)
    page = (tmp_path / "page.html").read_text()
    assert f"{compute_expected_metrics(rows[rows['slot'] == '007'])['logloss']:.4f}" in page
    assert HTML_INJECTION not in page


def test_gates_limit_worst_segment_and_group_auc(run, rows):
    rare_rows = rows[:3].assign(slot="rare", y=0)
    all_rows = pd.concat([rows, rare_rows])
    calibrations = [compute_expected_metrics(segment)["calibration"] for _, segment in rows.groupby("slot")]
    limits = [
        ("segment_calibration<", max(calibrations)),
        ("segment_calibration>", min(calibrations)),
        ("group_auc>", compute_expected_group_auc(all_rows, "slot")),
        ("normalized_entropy<", compute_expected_metrics(all_rows)["normalized_entropy"]),
    ]
    gate = [f"{condition}{value + offset}" for condition, value in limits for offset in (1e-6, -1e-6)]
    checks = zoo.evaluate(run, all_rows, by="slot", group="slot", gate=gate, quiet=True).checks
    assert [check.passed for check in checks] == [True, False, False, True, False, True, True, False]
    assert checks[0].reason.endswith("untested values, with under 10 positives: 1")


def test_undefined_metrics_fail_their_gates(run, rows):
    gate = ["group_auc>0", "segment_logloss<9"]
    judgement = zoo.evaluate(run, rows[:300].assign(row=range(300)), by="row", group="row", gate=gate, quiet=True)
    assert [check.passed for check in judgement.checks] == [False, False]
    json.dumps(judgement.summary(), allow_nan=False)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"by": "row"}, f"more than {MAX_VALUE_COUNT:,} distinct values"),
        ({"by": "slto"}, "has no column 'slto'"),
        ({"gate": "segment_calibration<2"}, "needs --by COLUMN"),
    ],
)
def test_evaluate_refuses_invalid_metric_columns(run, rows, keywords, message):
    with pytest.raises(zoo.UserError, match=message):
        zoo.evaluate(run, rows.assign(row=range(len(rows))), quiet=True, **keywords)


@settings(max_examples=15, derandomize=True, deadline=None)
@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 3), st.integers(0, 1), st.integers(1, 3)), max_size=30),
    st.integers(0, 32),
)
def test_group_auc_kernel_is_independent_of_batch_boundary(tuples, boundary):
    matrix = np.array(sorted([*tuples, (0, 1, 0, 1), (0, 1, 1, 1)]), np.float64)
    state = np.zeros(group_auc._GROUP_COUNT + 1)
    for batch in (matrix[:boundary], matrix[boundary:], np.array([[np.nan, 0, 0, 0]])):
        group_auc._accumulate_sorted_rows(state, batch)
    expected = compute_expected_group_auc(pd.DataFrame(matrix, columns=["user", "p", "y", "w"]), "user")
    assert state[group_auc._AUC_SUM] / state[group_auc._WEIGHT_SUM] == pytest.approx(expected)


def test_evaluate_excludes_immature_rows(tmp_path):
    times = pd.Timestamp(2025, 1, 1) + pd.to_timedelta(np.arange(1500) // 100, "D")
    recipe = {"data": {"label": "y", "time": "when", "horizon": "2d", "origin": "2025-01-17"}, "models": {"ftrl": {}}}
    run = zoo.run(recipe, train=generate_rows(0).assign(when=times), workspace=tmp_path, quiet=True).final
    later = generate_rows(1).assign(when=times + pd.Timedelta(days=31))
    assert zoo.evaluate(run, later, quiet=True).rows == 1500
    judgement = zoo.evaluate(run, later, set={"data.origin": "2025-02-10"}, quiet=True)
    assert judgement.rows == 800
    assert judgement.standings[0].logloss.value == pytest.approx(
        log_loss(later["y"][:800], zoo.load(run).predict(later[:800]))
    )


def test_run_gate_gives_baseline_the_current_events(tmp_path):
    rng = np.random.default_rng(0)
    times = pd.Timestamp(2025, 1, 1) + pd.to_timedelta(np.arange(3000) * 4, "h")
    orders = pd.DataFrame({"customer": rng.zipf(1.2, 3000) % 300, "at": times})
    snapshots = pd.DataFrame({"customer": np.tile(range(300), 3), "at": np.repeat(times[[1000, 1500, 2900]], 300)})
    snapshots["y"] = (rng.random(900) < np.where(snapshots["customer"] < 30, 0.8, 0.1)).astype(int)
    recipe = {
        "data": {"label": "y", "time": "at"},
        "events": {"orders": {"file": "orders.csv", "time": "at"}},
        "features": {"recent": {"kind": "activity", "events": "orders", "by": "customer"}},
        "models": {"ftrl": {}},
    }
    options = {"workspace": tmp_path / "workspace", "quiet": True}
    orders[:1600].to_csv(tmp_path / "orders.csv", index=False)
    champion = zoo.run(recipe, tmp_path, train=snapshots[:600], **options).final
    orders.to_csv(tmp_path / "orders.csv", index=False)
    expected = log_loss(snapshots["y"][600:], zoo.predict(champion, snapshots[600:], events=orders, **options)["y"])
    gated = zoo.run(recipe, tmp_path, train=snapshots, against=champion, gate="not-worse", **options)
    assert gated.judgement.standings[1].logloss.value == pytest.approx(expected)
    assert zoo.evaluate(champion, snapshots[600:], events=orders, **options).standings[
        0
    ].logloss.value == pytest.approx(expected)


def test_evaluate_takes_the_origin_from_the_end_of_the_given_events(tmp_path):
    rng = np.random.default_rng(0)
    days = pd.date_range("2025-01-01", periods=41)
    orders = pd.DataFrame({"customer": rng.integers(50, size=820), "at": days.repeat(20) + pd.Timedelta(hours=12)})
    rows = pd.DataFrame({"customer": np.tile(range(50), 41), "at": days.repeat(50), "y": rng.integers(2, size=2050)})
    orders[orders["at"] < days[20]].to_csv(tmp_path / "orders.csv", index=False)
    recipe = {
        "data": {"label": "y", "time": "at", "horizon": "3d"},
        "events": {"orders": {"file": "orders.csv", "time": "at"}},
        "features": {"recent": {"kind": "activity", "events": "orders", "by": "customer"}},
        "models": {"ftrl": {}},
    }
    run = zoo.run(recipe, tmp_path, train=rows[rows["at"] < days[20]], workspace=tmp_path / "w", quiet=True).final
    judgement = zoo.evaluate(run, rows[rows["at"] >= days[20]], events=orders, quiet=True)
    mature_rows = rows[rows["at"].between(days[20], days[37])]
    probabilities = zoo.load(run).predict(mature_rows, events=orders, check_drift=False)
    assert judgement.rows == len(mature_rows)
    assert judgement.standings[0].logloss.value == pytest.approx(log_loss(mature_rows["y"], probabilities))
