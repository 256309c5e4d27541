"""Promotion gates and their exit status."""

import json

import pandas as pd
import pytest

import zoo
from tests.zoo.logs import start_cli
from tests.zoo.report_runs import LATER, TRAIN


def test_gate_conditions_pass_and_fail(runs):
    def get_outcomes(gate, rows=LATER, **keywords):
        return [check.passed for check in zoo.evaluate(runs["lr"], rows, gate=gate, quiet=True, **keywords).checks]

    oracle = pd.DataFrame({"p": 0.1 + 0.8 * LATER["click"]})
    comparisons = ["better", "not-worse"]
    assert get_outcomes(comparisons) == [True, True]
    assert get_outcomes(comparisons, against=runs["lr"]) == [False, True]
    assert get_outcomes(comparisons, against=oracle) == [False, False]
    assert get_outcomes(["auc > 0.6", "auc>0.99", "logloss<=0.1", "no-warnings"]) == [True, False, False, True]
    assert get_outcomes("no-warnings", TRAIN) == [False]
    with pytest.raises(zoo.UserError, match="--gate good"):
        get_outcomes("good")
    with pytest.raises(zoo.UserError, match="no label 1"):
        get_outcomes([], LATER.assign(click=0))


def test_failed_gate_exits_with_status_1_and_writes_page(runs, tmp_path):
    file = tmp_path / "later.csv"
    LATER.to_csv(file, index=False)
    process = start_cli(
        "evaluate", runs["lr"].model, file, "--gate", "auc>0.99", "--json", "-o", tmp_path / "page.html"
    )
    assert json.loads(process.communicate()[0])["passed"] is False
    assert process.returncode == 1
    assert "The gate auc&gt;0.99 failed" in (tmp_path / "page.html").read_text()
