"""`data.ignore` removes a column from everything derived from it."""

import numpy as np
import pandas as pd
import pytest

import zoo


@pytest.fixture
def recipe():
    rng = np.random.default_rng(0)
    label = rng.integers(0, 2, 1500)
    rows = pd.DataFrame({"site": rng.integers(0, 5, 1500), "ad": rng.integers(0, 5, 1500), "click": label})
    rows["landing"] = 10 * label + rng.integers(0, 10, 1500)
    features = {
        "cross": {"kind": "crosses", "of": ["site", "ad", "landing"]},
        "landing_order": {"kind": "ordinal", "of": "landing"},
        "landing_bin": {"kind": "bins", "of": "landing_order"},
        "is_late": {"kind": "sql", "expr": "landing::INT >= 10"},
        "pair_rate": {"kind": "likelihood", "by": ["site", "landing"]},
        "site_count": {"kind": "count", "by": "site"},
    }
    return {
        "data": {"train": rows, "label": "click"},
        "validation": {"holdout": 0.5},
        "features": features,
        "models": {"ftrl": {"exclude": ["landing_order"]}},
    }


@pytest.mark.parametrize("selection", [{}, {"features": ["site*", "landing", "landing_b*", "is_late"]}])
def test_ignore_removes_every_derived_feature(recipe, selection, tmp_path):
    recipe["models"]["ftrl"] |= selection
    options = {"workspace": tmp_path, "quiet": True}
    assert zoo.run(recipe, **options).final.auc > 0.99
    run = zoo.run(recipe, set={"data.ignore": ["landing"]}, **options).final
    assert run.auc == pytest.approx(0.5, abs=0.06)
    assert "landing" not in zoo.load(run).columns
    assert "site_count" in run.importance


def test_ignore_refuses_a_model_without_remaining_features(recipe, tmp_path):
    overrides = {"data.ignore": ["landing"], "models.ftrl.features": ["landing_bin"]}
    with pytest.raises(zoo.UserError, match=r"every entry is in data\.ignore"):
        zoo.run(recipe, set=overrides, workspace=tmp_path, quiet=True)
