"""The runs and the report that the evaluation and reporting tests share. They are built once for each process."""

import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import zoo
from tests.zoo.logs import generate_click_log

HTML_INJECTION = "</style><script>alert(1)</script><img src=x>&"
DATA = {"label": "click", "id": "id", "time": "when", "numeric": ["price"], "categorical": ["user", "site", "ad"]}
MODELS = {
    "models": {HTML_INJECTION: {"plugin": "ftrl"}, "ffm": {"epochs": 6}, "lr": {}},
    "ensemble": {"plugin": "logit"},
}


def generate_rows(*arguments, **keywords):
    frame = generate_click_log(*arguments, **keywords)
    return frame.assign(ad=frame["ad"].astype(str).replace("3", HTML_INJECTION))


TRAIN = generate_rows(6000)
LATER = generate_rows(3000, seed=5, days=3)


@dataclass(frozen=True)
class Report:
    judgement: zoo.Judgement
    path: Path


def train_runs(directory, train=TRAIN, data=DATA, models=MODELS):
    recipe = {"data": data, "validation": {"folds": 3}, **models}
    return zoo.run(recipe, train=train, test=LATER, workspace=directory, quiet=True).runs


def read_held_out_scores(run):
    return run.scores()["held out"][run.rows()["position"].argsort()]


@cache
def get_shared_runs(root_directory):
    """Return the runs of `MODELS` by name. Their cache is removed, because a report needs only the run directories."""
    directory = root_directory / "report-workspace"
    runs = train_runs(directory)
    shutil.rmtree(directory / "cache")
    return {run.name: run for run in runs}


@cache
def get_shared_report(root_directory):
    path = root_directory / "report.html"
    return Report(zoo.report(get_shared_runs(root_directory)["ensemble"], output=path, quiet=True), path)
