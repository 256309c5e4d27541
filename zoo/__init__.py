"""clickzoo: from a raw event log to calibrated click or repeat-buyer probabilities.

Each command of `zoo` is a function here. Its module is imported when it is first used.
"""

lazy from zoo.api.backtest import backtest
lazy from zoo.api.clean import clean
lazy from zoo.api.demo import demo
lazy from zoo.api.ensemble import ensemble
lazy from zoo.api.evaluate import evaluate
lazy from zoo.api.export import export
lazy from zoo.api.features import features
lazy from zoo.api.init import init
lazy from zoo.api.load import load
lazy from zoo.api.plugins import plugins
lazy from zoo.api.predict import predict
lazy from zoo.api.report import report
lazy from zoo.api.result import Result
lazy from zoo.api.runs import runs
lazy from zoo.api.serve import serve
lazy from zoo.api.sql import sql
lazy from zoo.api.train import run, train
lazy from zoo.api.tune import tune
lazy from zoo.api.update import UpdateResult, update
lazy from zoo.artifacts.run import Run
lazy from zoo.evaluation.backtest.result import Backtest
lazy from zoo.evaluation.judgement import Judgement
lazy from zoo.scoring.scorer import Scorer
lazy from zoo.tracking.ui import ui
lazy from zoo.warning_categories import InputWarning, LeakageWarning
lazy from zoo_featurestore.errors import UserError

__all__ = [
    "Backtest",
    "InputWarning",
    "Judgement",
    "LeakageWarning",
    "Result",
    "Run",
    "Scorer",
    "UpdateResult",
    "UserError",
    "backtest",
    "clean",
    "demo",
    "ensemble",
    "evaluate",
    "export",
    "features",
    "init",
    "load",
    "plugins",
    "predict",
    "report",
    "run",
    "runs",
    "serve",
    "sql",
    "train",
    "tune",
    "ui",
    "update",
]
