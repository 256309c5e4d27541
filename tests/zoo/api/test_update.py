"""`zoo.update` continues a run or an export on new rows."""

import os
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

import zoo
from tests.zoo.logs import generate_click_log
from zoo.artifacts.coverage import read_coverage
from zoo.artifacts.stored_model import StoredModel

pytestmark = pytest.mark.filterwarnings("ignore::zoo.InputWarning")

DATA = {"label": "click", "id": "id", "time": "when", "numeric": ["price"], "multi": {"tags": " "}}
LOG = generate_click_log(6300, days=9)
DAY_INDEXES = (LOG["when"] - LOG["when"].min()).dt.days
KILL_COUNT = int(os.environ.get("ZOO_KILLS", "2"))
# Runs an update in a directory. It prints the number of its writes, or kills itself at the write with the given index.
KILL_SCRIPT = """
import os, signal, sys
import zoo

parent, data, directory, kill_index = sys.argv[1:]
writes = []


def count_write(event, arguments):
    if event in ("os.rename", "os.link", "shutil.copyfile") and directory in os.fspath(arguments[1]):
        if len(writes) == int(kill_index):
            os.kill(os.getpid(), signal.SIGKILL)
        writes.append(event)


sys.addaudithook(count_write)
zoo.update(parent, data, output=f"{directory}/next", workspace=f"{directory}/workspace", quiet=True)
print(len(writes))
"""


def select_days(first, last=None):
    return LOG[DAY_INDEXES.between(first, first if last is None else last)]


def train_model(options, models, rows=None, data=None, **tables):
    data = DATA | {"train": select_days(0, 4) if rows is None else rows} | (data or {})
    data = {key: value for key, value in data.items() if value is not None}
    validation = {"last_periods": 1} if "time" in data else {"holdout": 0.2}
    return zoo.run({"data": data, "validation": validation, "models": models, **tables}, **options).final


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    return {"workspace": tmp_path_factory.mktemp("updates") / "workspace", "quiet": True}


@pytest.fixture(scope="module")
def parent(options):
    models = {"gbrt": {"trees": 30, "seeds": 2}, "ffm": {"epochs": 3}, "lr": {"iterations": 30, "min_count": 3}}
    features = {"pair": {"kind": "block", "of": ["site", "ad"]}, "cross": {"kind": "crosses", "of": ["site", "ad"]}}
    return train_model(options, models, features=features, ensemble={"plugin": "logit"})


@pytest.fixture(scope="module")
def child(parent, options):
    return zoo.update(parent, select_days(5), **options).final


@pytest.fixture(scope="module")
def ftrl_parent(options):
    return train_model(options, {"ftrl": {}})


def test_update_reports_the_parents_loss_on_the_new_rows(parent, child):
    rows = select_days(5)
    probabilities = zoo.load(parent.model).predict(rows)
    assert np.array_equal(child.scores()["held out"], probabilities)
    assert child.logloss == pytest.approx(log_loss(rows["click"], probabilities))
    assert child.parent == parent.run_id


def test_update_improves_on_the_frozen_model(parent, child, options):
    updated = zoo.update(child, select_days(6, 7), **options).final
    rows = generate_click_log(4000, seed=3)
    frozen_loss, updated_loss = (
        log_loss(rows["click"], zoo.load(run.model).predict(rows)) for run in (parent, updated)
    )
    assert updated_loss < frozen_loss


def test_update_is_a_run_for_the_other_commands(child, options, tmp_path):
    assert child.run_id in str(zoo.runs(**options))
    zoo.report(child, output=tmp_path / "report.html", **options)
    assert "scored by the parent" in (tmp_path / "report.html").read_text()
    rows = select_days(8)
    exported = zoo.load(zoo.export(child, tmp_path / "export", **options))
    assert np.array_equal(exported.predict(rows), zoo.load(child.model).predict(rows))


def test_update_of_an_export_has_the_bits_of_the_runs_update(parent, child, options, tmp_path):
    zoo.export(parent, tmp_path / "parent", **options)
    other_options = {"workspace": tmp_path / "workspace", "quiet": True, "threads": 1}
    repeated = zoo.update(tmp_path / "parent", select_days(5), **other_options).final
    assert read_files(repeated.model) == read_files(child.model)


def test_update_of_ftrl_equals_one_pass_over_all_rows(options):
    settings = {"models": {"ftrl": {"min_count": 1, "features": ["user", "site", "tags"]}}}
    rows = select_days(0, 5)
    # The bias is fixed at the first fit's base rate, so both fits get the same one from a repeated label pattern.
    rows = rows.assign(click=np.arange(len(rows)) % 4 == 0).iloc[: len(rows) // 4 * 4]
    boundary = 4 * (len(select_days(0, 4)) // 4)
    rows = rows.assign(when=rows["when"] + pd.to_timedelta((np.arange(len(rows)) >= boundary) * 1, "D"))
    updated = zoo.update(train_model(options, rows=rows[:boundary], **settings), rows[boundary:], **options).final
    retrained = train_model(options, rows=rows, **settings)
    new_rows = select_days(6)
    assert np.array_equal(zoo.load(updated.model).predict(new_rows), zoo.load(retrained.model).predict(new_rows))


def test_update_gives_a_level_to_a_category_that_reaches_min_count(ftrl_parent, options):
    model = ftrl_parent
    probe = pd.concat([select_days(8)[:1].assign(user=user) for user in ("newcomer", "never seen")])
    differences = []
    for day in (5, 6, 7):
        rows = select_days(day).copy()
        rows.loc[rows.index[0], ["user", "click"]] = ["newcomer", 1]
        model = zoo.update(model, rows, **options).final
        differences.append(-np.diff(zoo.load(model.model).predict(probe)).item())
    assert differences[:2] == [0, 0]
    assert differences[2] > 0


def test_update_refuses_rows_that_are_not_later(child, options):
    with pytest.raises(zoo.UserError, match="already been trained on rows up to 2024-03-06 23:00"):
        zoo.update(child, select_days(5).sample(frac=1, random_state=0), **options)
    with pytest.raises(zoo.UserError, match="--skip-seen"):
        zoo.update(child, select_days(5, 6), **options)
    result = zoo.update(child, select_days(5, 6), skip_seen=True, **options)
    assert result.final.train_rows == len(select_days(6))
    assert f"Excluded {len(select_days(5)):,} rows" in result.notes[0]


def test_update_without_a_time_column_refuses_seen_content(options, tmp_path):
    model = train_model(options, {"ftrl": {}}, data={"time": None, "ignore": ["when"]})
    model = zoo.update(model, select_days(5), **options).final
    select_days(5).sample(frac=1, random_state=0).to_parquet(tmp_path / "resaved.parquet")
    for data in (tmp_path / "resaved.parquet", select_days(5, 6), select_days(2)):
        with pytest.raises(zoo.UserError, match="must not count a row twice"):
            zoo.update(model, data, **options)
    assert zoo.update(model, select_days(6), **options).final.parent == model.run_id


def test_update_takes_immature_rows_once_they_are_mature(options):
    model = train_model(options, {"ftrl": {}}, select_days(0, 5), {"horizon": "1d", "origin": "2024-03-06 23:00"})
    first = zoo.update(model, select_days(5, 6), **options)
    assert first.final.train_rows == len(select_days(5))
    assert f"Excluded {len(select_days(6)):,} immature rows" in " ".join(first.notes)
    second = zoo.update(first.final, select_days(5, 6), set={"data.origin": "2024-03-09"}, **options).final
    assert second.train_rows == len(select_days(6))
    assert read_coverage(StoredModel.from_directory(second.model)).row_count == len(select_days(0, 6))


def test_update_names_the_parts_that_keep_their_parameters(options):
    features = {"sites": {"kind": "unique", "by": "user", "of": "site"}}
    result = zoo.update(train_model(options, {"rf": {"trees": 10}}, features=features), select_days(5), **options)
    assert "rf keeps its parameters" in " ".join(result.notes)
    assert "sites keeps its state" in " ".join(result.notes)


def test_update_refuses_a_model_that_replays_history(options):
    model = train_model(options, {"ftrl_batch": {"sort_by": "site"}})
    with pytest.raises(zoo.UserError, match="ftrl_batch has sort_by"):
        zoo.update(model, select_days(5), **options)


def test_scoring_needs_no_optimizer_state(ftrl_parent, options, tmp_path):
    export = zoo.export(ftrl_parent, tmp_path / "export", **options)
    (optimizer_path,) = export.glob("*.optimizer")
    optimizer_path.unlink()
    assert np.array_equal(zoo.load(export).predict(LOG), zoo.load(ftrl_parent.model).predict(LOG))
    with pytest.raises(zoo.UserError, match="no optimizer state"):
        zoo.update(export, select_days(5), **options)


def test_update_continues_a_format_1_export(options, tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "stored/format-1-complete.tar.xz") as archive:
        archive.extractall(tmp_path, [member for member in archive if member.name.startswith("init/")], filter="data")
    export = tmp_path / "init/export"
    rows = pd.read_csv(tmp_path / "init/train.csv", parse_dates=["when"])
    with pytest.raises(zoo.UserError, match="already been trained"):
        zoo.update(export, rows, **options)
    rows = rows.assign(when=rows["when"] + pd.Timedelta(days=7))
    result = zoo.update(export, rows.assign(click=rows["click"] | (rows["ad"] < 2)), **options)
    assert [note.split()[0] for note in result.notes if "no optimizer state" in note] == ["ffm", "lr"]
    assert zoo.load(result.final.model).predict(rows).mean() > zoo.load(export).predict(rows).mean()


def test_update_holds_out_the_newest_period_for_a_gate(ftrl_parent, options):
    gated = zoo.update(ftrl_parent, select_days(5, 6), against=ftrl_parent, **options)
    without_newest = zoo.update(ftrl_parent, select_days(5), **options).final
    expected = log_loss(select_days(6)["click"], zoo.load(without_newest.model).predict(select_days(6)))
    assert gated.judgement.standings[0].logloss.value == pytest.approx(expected)
    assert gated.final.train_rows == len(select_days(5, 6))


@pytest.mark.parametrize(
    "data", [{}, {"group": "user"}, {"entity": "user", "horizon": "1d", "origin": "2024-03-06 23:00"}]
)
def test_update_gates_a_candidate_on_a_sample_of_rows_with_one_time(options, data):
    parent = train_model(options, {"ftrl": {}}, data=data)
    rows = select_days(5).assign(when=pd.Timestamp("2024-03-06"), user=lambda day: np.arange(len(day)) // 4)
    gate_options = options | {"against": parent, "gate": "not-worse", "set": {"data.origin": "2024-03-08"}}
    result = zoo.update(parent, rows.assign(click=1 - rows["click"]), **gate_options)
    candidate, champion = result.judgement.standings[:2]
    assert candidate.logloss.value < champion.logloss.value - 0.05  # only the candidate has seen inverted labels
    assert result.judgement.rows == pytest.approx(len(rows) / 4, rel=0.4)
    assert result.final.train_rows == len(rows)


def test_update_gate_hides_the_sampled_groups_from_the_candidate(options):
    models = {"ftrl": {"features": "user", "min_count": 1, "alpha": 1}}
    parent = train_model(options, models, data={"group": "user"})
    users = np.arange(4000) // 20
    labels = np.random.default_rng(0).integers(2, size=200)[users]
    rows = generate_click_log(4000, seed=3).assign(when=pd.Timestamp("2024-03-06"), user=users, click=labels)
    judgement = zoo.update(parent, rows, against=parent, **options).judgement
    assert judgement.rows % 20 == 0
    assert judgement.standings[0].logloss.value > 0.65  # a user's own rows would reveal the label


@pytest.mark.parametrize("extra_count", [1, 12])
def test_update_gate_is_not_limited_to_a_few_rows_after_midnight(ftrl_parent, options, extra_count):
    rows = pd.concat([select_days(5), select_days(6)[:extra_count]])
    assert zoo.update(ftrl_parent, rows, against=ftrl_parent, **options).judgement.rows >= len(rows) / 4


def test_run_gate_is_not_limited_to_a_few_rows_after_midnight(options):
    rows = pd.concat([select_days(0, 4), select_days(5)[:12]])
    result = zoo.run({"data": DATA, "models": {"ftrl": {}}}, train=rows, gate="not-worse", **options)
    assert result.judgement.rows == len(select_days(4)) + 12


def test_update_gate_counts_the_drift_that_the_candidate_has_adapted_to(ftrl_parent, options):
    rows = select_days(5)
    assert zoo.update(ftrl_parent, rows, gate="no-warnings", **options).passed
    assert not zoo.update(ftrl_parent, rows.assign(site="new " + rows["site"]), gate="no-warnings", **options).passed
    with pytest.warns(zoo.InputWarning, match="largest training magnitude in 'price'"):
        result = zoo.update(ftrl_parent, rows.assign(price=1000 * rows["price"]), gate="no-warnings", **options)
    assert not result.passed


def test_update_refuses_a_calibration_gate_with_a_fixed_column(options):
    parent = train_model(options, {"ftrl": {}}, data={"fixed": {"ad": 1}})
    with pytest.raises(zoo.UserError, match=r"with data\.fixed"):
        zoo.update(parent, select_days(5), gate="calibration<1.1", **options)


def test_update_refuses_a_row_in_the_future(ftrl_parent, options):
    rows = pd.concat([select_days(5), select_days(6)[:1].assign(when=pd.Timestamp.now() + pd.Timedelta(days=30))])
    with pytest.raises(zoo.UserError, match="'when' is in the future"):
        zoo.update(ftrl_parent, rows, **options)
    result = zoo.update(ftrl_parent, rows, set={"data.where": "\"when\" < '2025-01-01'"}, **options)
    assert result.final.train_rows == len(select_days(5))


@pytest.mark.parametrize("data", [{}, {"id": None, "ignore": ["id"]}])
def test_update_refuses_files_that_overlap(options, tmp_path, data):
    parent = train_model(options, {"ftrl": {}}, data=data)
    rows = select_days(5)
    rows[:400].to_csv(tmp_path / "a.csv", index=False)
    rows[300:].to_csv(tmp_path / "b.csv", index=False)
    with pytest.raises(zoo.UserError, match="100 of the new rows are in more than one"):
        zoo.update(parent, tmp_path, **options)
    rows[400:].to_csv(tmp_path / "b.csv", index=False)
    assert zoo.update(parent, tmp_path, **options).final.train_rows == len(rows)


def test_update_never_overwrites_a_model(ftrl_parent, options, tmp_path):
    export = zoo.export(ftrl_parent, tmp_path / "parent", **options)
    with pytest.raises(zoo.UserError, match="never modifies its parent"):
        zoo.update(export, select_days(5), output=export, **options)
    for _ in range(2):
        zoo.update(export, select_days(5), output=tmp_path / "next", **options)
    with pytest.raises(zoo.UserError, match="holds another model"):
        zoo.update(export, select_days(6), output=tmp_path / "next", **options)


def test_update_killed_at_any_write_leaves_the_parent_and_repeats_exactly(ftrl_parent, options, tmp_path):
    """Each rename, link and copy is a point at which the files on disk change. ZOO_KILLS of them are tried."""
    export = zoo.export(ftrl_parent, tmp_path / "parent", **options)
    parent_files = read_files(export)
    data = tmp_path / "new.csv"
    select_days(5).to_csv(data, index=False)

    def run_script(directory, kill_index):
        command = [sys.executable, "-c", KILL_SCRIPT, export, data, directory, str(kill_index)]
        return subprocess.run(command, stdout=subprocess.PIPE, check=False)

    write_count = int(run_script(tmp_path / "reference", -1).stdout)
    for kill_index in set(np.linspace(write_count - 1, 0, KILL_COUNT, endpoint=False, dtype=int)):
        directory = tmp_path / f"killed{kill_index}"
        assert run_script(directory, kill_index).returncode == -signal.SIGKILL
        assert not (directory / "next").exists()
        assert read_files(export) == parent_files
        zoo.update(export, data, output=directory / "next", workspace=directory / "workspace", quiet=True)
        assert read_files(directory / "next") == read_files(tmp_path / "reference/next")
