"""Generate `format-1-complete.tar.xz` with the unmodified code of release 0.1.0 (commit 7557cd8).

The archive is a compatibility fixture: never regenerate it to make a test pass. To reproduce it, run this from the
repository root, with the project's dependencies installed:

    mkdir ../release && git archive 7557cd8 | tar -x -C ../release
    PYTHONPATH=../release:../release/plugins python tests/zoo/stored/generate_format_1.py ../release OUTPUT.tar.xz

Predictions are reproducible; timestamps, durations and MLflow ids are not. The archive has one directory per case:

    CASE/recipe.toml, train.*, ...   the recipe and its input files, all generated from fixed seeds
    CASE/test.*                      the rows to score, within the time span of the case's event log
    CASE/later.*                     the same rows with labels, for `zoo evaluate`
    CASE/workspace/                  the runs, the journal and the cache
    CASE/export/                     the export of the final run
    CASE/expected.json               each run's metrics and predictions, and the final run's name
    row_time/mlflow_model/           the final run as an MLflow pyfunc model

The committed archive also has a directory `original/`, which no test reads and this script does not generate.
"""

import argparse
import json
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import zoo

START_TIME = pd.Timestamp("2024-03-01")
TRAIN_ROW_COUNT = 400
TEST_ROW_COUNT = 48
USER_COUNT = 40
SITE_COUNT = 8

CLICK_DATA = """
[data]
train = "train.csv"
test = "test.csv"
label = "click"
id = "id"
time = "when"
numeric = ["price"]
multi = { tags = " " }
"""

ROW_TIME_RECIPE = (
    CLICK_DATA
    + """weight = "weight"
negative_rate = 0.5
ignore = ["signup"]

[validation]
last_periods = 2

[events.log]
file = "log.csv"
time = "when"
row_time = "when"
action = "action"
numeric = ["amount"]

[tables.sites]
file = "sites.csv"
key = "site"
columns = ["region", "size"]
numeric = ["size"]

[features]
cheap = { kind = "sql", expr = "price < 1" }
placement = { kind = "sql", expr = "concat(region, '-', ad)" }
pair = { kind = "block", of = ["site", "ad"] }
cross = { kind = "crosses", of = ["site", "ad", "band"], evidence = 0.01, top = 2 }
by_region = { kind = "segments", by = "region", of = ["ad"] }
band = { kind = "bins", of = "price", bins = 4 }
hour = { kind = "clock", of = "when", part = "hour" }
weekday = { kind = "clock", of = "when", part = "weekday" }
account_age = { kind = "elapsed", of = "signup", format = "%Y-%m-%d", until = "when" }
ad_number = { kind = "ordinal", of = "ad" }
user_count = { kind = "count", by = "user", window = "past", last = 3 }
site_count = { kind = "count", by = "site", window = "previous_period" }
distinct_ads = { kind = "unique", by = "user", of = "ad" }
mean_price = { kind = "mean", by = "site", of = "price", spans = 3 }
interval = { kind = "since", by = "user", time = "when" }
frequent_user = { kind = "rare", of = "user" }
seen_ads = { kind = "seen", by = "user", of = "ad", top = 3 }
pair_rate = { kind = "likelihood", by = "pair" }
backoff_rate = { kind = "likelihood", by = ["site", "ad"], jumps = [1, 2], window = "past" }
last_labels = { kind = "history", by = "user", time = "when", length = 2 }
visited_sites = { kind = "visited", events = "log", by = "user", of = "site", top = 3 }
favourite_item = { kind = "favourite", events = "log", by = "user", of = "item" }
event_bag = { kind = "bag", events = "log", by = ["user", "site"] }
inner_probability = { kind = "model", model = "inner", folds = 2 }
leaf = { kind = "leaves", model = "leaf_trees", folds = 2 }

[features.user_activity]
kind = "activity"
events = "log"
by = "user"
actions = ["any", "buy"]
overall = ["count", "last", "sum(amount)", "distinct(item)"]
recent = ["count", "new(item)"]
windows = ["1d"]

# With l1 = 0, every feature has a nonzero weight and therefore affects the recorded predictions.
[models.ftrl]
l1 = 0
min_count = 1
bins = 4

[models.ftrl_batch]
features = ["site", "ad", "tags"]

[models.ffm]
features = ["site", "ad", "tags", "price", "leaf"]
epochs = 2

[models.gbrt]
features = ["site", "ad", "tags", "price", "size", "inner_probability"]
trees = 10
patience = 0

[models.rf]
features = ["site", "price", "pair_rate"]
trees = 4
seeds = 2

[models.lr]
features = ["site", "tags", "price", "account_age", "user_activity"]
iterations = 10
knots = 2

[models.mifm]
features = ["event_bag"]
iterations = 5

[models.inner]
plugin = "ftrl"
features = ["site", "ad"]

[models.leaf_trees]
plugin = "gbrt"
features = ["price", "ad_number"]
trees = 2

[ensemble]
plugin = "logit"
members = ["ftrl", "ftrl_batch", "ffm", "gbrt", "rf", "lr", "mifm"]
adjust = [{ when = "price > 2", factor = 0.9 }]
"""
)

HISTORY_RECIPE = (
    CLICK_DATA
    + """categorical = ["user", "site", "ad"]

[validation]
spans = 2

[features]
user_count = { kind = "count", by = "user", window = "all" }
distinct_ads = { kind = "unique", by = "user", of = "ad", window = "all" }

[models.ftrl_batch]
sort_by = "site"

[models.ffm]
features = ["site", "ad"]
sort_by = "site"
epochs = 1

[ensemble]
plugin = "geometric"
weights = { ftrl_batch = 0.6, ffm = 0.4 }
"""
)

WHOLE_LOG_RECIPE = """
[data]
train = "train.csv"
test = "test.csv"
label = "click"
id = "id"
group = "user"

[validation]
folds = 2

[events.log]
file = "log.csv"
time = { column = "when", period = "week" }
action = "action"
numeric = ["amount"]

[features]
pair_activity = { kind = "activity", events = "log", by = ["user", "site"], overall = ["count", "last"] }
visited_items = { kind = "visited", events = "log", by = "user", of = "item", top = 3 }
favourite_item = { kind = "favourite", events = "log", by = ["user", "site"], of = "item", action = "buy" }
similar_sites = { kind = "similar", events = "log", by = ["user", "site"], top = 2 }
event_bag = { kind = "bag", events = "log", by = ["user", "site"] }

[features.site_activity]
kind = "activity"
events = "log"
by = "site"
actions = ["buy"]
overall = [
    "count/days", "periods", "first", "age", "span", "days_over(user, 1)/distinct(user)", "periods_over(user, 1)",
    "spread(user)", "share(item)", "mean(amount)", "max(amount)", "filled(amount)", "count/count@any",
]
each_period = ["count"]
recent = ["count/count@all"]
windows = ["1d"]

[models.lr]
l2 = 10
iterations = 10

[models.mifm]
features = ["event_bag"]
iterations = 0

[models.selected]
plugin = "gbrt"
select = { by = "lr", top = 4 }
keep_negatives = 0.8
trees = 5

[ensemble]
plugin = "logit"
"""

CUTOFF_RECIPE = WHOLE_LOG_RECIPE.replace("[events.log]\n", '[events.log]\ncutoff = "2024-03-07"\n')

SPARSE_RECIPE = """
[data]
train = "train.{extension}"
test = "test.{extension}"
label = "click"

[validation]
holdout = 0.25

[models.{model}]
"""


def generate_rows(row_count, seed, first_day, day_count):
    """Return labelled rows, sorted by time, in `day_count` days that begin `first_day` days after `START_TIME`."""
    generator = np.random.default_rng(seed)
    users, sites, ads = (generator.integers(0, count, row_count) for count in (USER_COUNT, SITE_COUNT, 4))
    prices = (generator.lognormal(size=row_count) + 0.01).round(2)
    hours = first_day * 24 + np.sort(generator.integers(0, day_count * 24, row_count))
    logits = -1 + 1.5 * ((sites + ads) % 2) + 0.4 * (sites - 4) + 0.6 * (users % 3 - 1) - 0.8 * np.log(prices)
    return pd.DataFrame(
        {
            "id": [f"{seed}-{index:04d}" for index in range(row_count)],
            "when": START_TIME + pd.to_timedelta(hours, "h"),
            "user": [f"u{user}" for user in users],
            "site": [f"s{site}" for site in sites],
            "ad": ads,
            "price": np.where(generator.random(row_count) < 0.05, np.nan, prices),
            "tags": [f"t{site % 4} t{ad + 10}" if ad else "" for site, ad in zip(sites, ads, strict=True)],
            "signup": [f"2023-{user % 12 + 1:02d}-15" for user in users],
            "weight": generator.integers(1, 4, row_count),
            "click": (generator.random(row_count) < 1 / (1 + np.exp(-logits))).astype(int),
        }
    )


def generate_events(event_count=500):
    """Return events from the day before the first training row to the day after the last test row."""
    generator = np.random.default_rng(3)
    seconds = np.sort(generator.integers(-86_400, 8 * 86_400, event_count))
    return pd.DataFrame(
        {
            "when": START_TIME + pd.to_timedelta(seconds, "s"),
            "user": [f"u{user}" for user in generator.integers(0, USER_COUNT, event_count)],
            "site": [f"s{site}" for site in generator.integers(0, SITE_COUNT, event_count)],
            "item": [f"i{item}" for item in generator.integers(0, 6, event_count)],
            "action": generator.choice(["view", "buy"], event_count, p=[0.6, 0.4]),
            "amount": generator.integers(1, 20, event_count),
        }
    )


def generate_splits():
    """Return the training rows and the labelled test rows. Two test rows have a level that training lacks."""
    train_rows = generate_rows(TRAIN_ROW_COUNT, seed=1, first_day=0, day_count=6)
    test_rows = generate_rows(TEST_ROW_COUNT, seed=2, first_day=6, day_count=1)
    test_rows.loc[0, "user"] = f"u{USER_COUNT}"
    test_rows.loc[1, "site"] = f"s{SITE_COUNT}"
    return train_rows, test_rows


def write_csv_files(directory, columns, has_event_log):
    train_rows, test_rows = generate_splits()
    train_rows[[*columns, "click"]].to_csv(directory / "train.csv", index=False)
    test_rows[columns].to_csv(directory / "test.csv", index=False)
    test_rows[[*columns, "click"]].to_csv(directory / "later.csv", index=False)
    if has_event_log:
        generate_events().to_csv(directory / "log.csv", index=False)


def write_sparse_files(directory, extension):
    """Write libsvm text if `extension` is "svm", and libffm text if it is "ffm"."""
    for stems, rows in zip((["train"], ["test", "later"]), generate_splits(), strict=True):
        lines = []
        for row in rows.fillna({"price": 1}).itertuples():
            entries = [f"{int(row.site[1:]) + 1}:1", f"{row.ad + 20}:1", f"30:{row.price}"]
            if extension == "ffm":
                entries = [f"{field}:{entry}" for field, entry in enumerate(entries)]
            lines.append(f"{row.click} {' '.join(entries)}\n")
        for stem in stems:
            (directory / f"{stem}.{extension}").write_text("".join(lines))


def write_cases(root):
    """Write the input files and `recipe.toml` of each case under `root`, and return the cases' directories."""
    click_columns = ["id", "when", "user", "site", "ad", "price", "tags"]
    pair_columns = ["id", "user", "site"]
    csv_cases = {
        "row_time": (ROW_TIME_RECIPE, [*click_columns, "signup", "weight"], True),
        "history": (HISTORY_RECIPE, click_columns, False),
        "cutoff": (CUTOFF_RECIPE, pair_columns, True),
        "whole_log": (WHOLE_LOG_RECIPE, pair_columns, True),
        "init": (None, click_columns, False),
    }
    for name, (recipe, columns, has_event_log) in csv_cases.items():
        (root / name).mkdir()
        write_csv_files(root / name, columns, has_event_log)
        if recipe:
            (root / name / "recipe.toml").write_text(recipe.lstrip())
    site_lines = [f"s{site},r{site % 3},{10 * site + 5}\n" for site in range(SITE_COUNT)]
    (root / "row_time" / "sites.csv").write_text("site,region,size\n" + "".join(site_lines))
    directory = root / "init"
    zoo.init(
        directory / "train.csv",
        label="click",
        test=directory / "test.csv",
        output=directory / "recipe.toml",
        **get_options(directory),
    )
    for name, extension, model in (("libsvm", "svm", "lr"), ("libffm", "ffm", "ffm")):
        (root / name).mkdir()
        write_sparse_files(root / name, extension)
        (root / name / "recipe.toml").write_text(SPARSE_RECIPE.format(extension=extension, model=model).lstrip())
    return sorted(root.iterdir())


def get_options(directory):
    return {"workspace": directory / "workspace", "quiet": True, "tracking": False, "threads": 1}


def record_runs(directory, test_file):
    """Return the metrics of each run in the workspace of `directory`, and its predictions for `test_file`."""
    options = get_options(directory)
    return [
        {
            "name": run.name,
            "run_id": run.run_id,
            "plugin": run.plugin,
            "logloss": run.logloss,
            "auc": run.auc,
            "predictions": zoo.predict(run, test_file, **options)["click"].to_pylist(),
        }
        for run in zoo.runs(**options)
    ]


def train_case(directory):
    """Run the recipe in `directory`, export its final run, and write `expected.json`."""
    options = get_options(directory)
    final_run = zoo.run(directory / "recipe.toml", **options).final
    if directory.name == "row_time":
        for plugin in ("geometric", "stacking"):
            zoo.ensemble(plugin, ["ftrl", "gbrt"], name=plugin, **options)
    zoo.export(final_run, directory / "export", **options)
    [test_file] = directory.glob("test.*")
    [later_file] = directory.glob("later.*")
    expected = {
        "final": final_run.name,
        "runs": record_runs(directory, test_file),
        "later_logloss": zoo.evaluate(final_run, later_file, **options).leaderboard()[0]["logloss"],
    }
    (directory / "expected.json").write_text(json.dumps(expected))


def save_mlflow_model(directory, work_directory):
    """Log a copy of the workspace to MLflow, whose database holds absolute paths, and keep the final run's model."""
    import mlflow

    workspace = shutil.copytree(directory / "workspace", work_directory / "tracked")
    final_run = zoo.run(directory / "recipe.toml", workspace=workspace, quiet=True, tracking=True, threads=1).final
    mlflow.set_tracking_uri(f"sqlite:///{workspace / 'mlflow.db'}")
    [mlflow_run] = mlflow.search_runs(
        filter_string=f"tags.`zoo.id` = '{final_run.run_id}'", search_all_experiments=True, output_format="list"
    )
    model_directory = mlflow.artifacts.download_artifacts(f"{mlflow_run.info.artifact_uri}/model")
    shutil.copytree(model_directory, directory / "mlflow_model")


def normalize_entry(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def write_archive(root, output_path):
    """Archive the files under `root`. Raise `ValueError` for a pickle file or a file that contains a local path."""
    local_paths = [os.fsencode(path) for path in (root.parent, Path(zoo.__file__).parents[1], Path.home() / ".cache")]
    with tarfile.open(output_path, "x:xz", preset=9) as archive:
        for path in sorted(root.rglob("*")):
            name = path.relative_to(root)
            if path.is_dir() or {"locks", "scratch"} & set(name.parts):
                continue
            content = path.read_bytes()
            if path.suffix in (".pkl", ".pickle") or any(local_path in content for local_path in local_paths):
                raise ValueError(f"{name} is a pickle file or contains an absolute path")
            archive.add(path, name, filter=normalize_entry)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("release_directory", type=Path, help="an unmodified checkout of commit 7557cd8")
    parser.add_argument("output_path", type=Path, help="the archive to create; it must not exist")
    arguments = parser.parse_args()
    if not Path(zoo.__file__).resolve().is_relative_to(arguments.release_directory.resolve()):
        parser.error(f"zoo was imported from {zoo.__file__}, outside release_directory; set PYTHONPATH")
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    for variable in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "MLFLOW_EXPERIMENT_NAME"):
        os.environ.pop(variable, None)
    with tempfile.TemporaryDirectory() as temporary_directory:
        work_directory = Path(temporary_directory)
        root = work_directory / "cases"
        root.mkdir()
        for directory in write_cases(root):
            print(f"Training {directory.name}", flush=True)
            train_case(directory)
        save_mlflow_model(root / "row_time", work_directory)
        write_archive(root, arguments.output_path)


if __name__ == "__main__":
    main()
