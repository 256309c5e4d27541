"""Plugins of other packages, installed beside the built-ins."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
from hatchling.builders.wheel import WheelBuilder

DOCS = Path(__file__).parents[3] / "docs"
FAULTY = {
    "unimportable": "import a_library_that_is_absent",
    "raising": "from zoo.plugin import hook\n@hook\ndef zoo_models(): raise RuntimeError('no licence')",
    "misspelt": "from zoo.plugin import hook\n@hook\ndef zoo_modles(): return {}",
    "mistyped": "from zoo.plugin import hook\n@hook\ndef zoo_ensembles(): return {'vote': dict}",
    "clashing": "from zoo_extras import LightGbm, hook\n@hook\ndef zoo_models(): return {'lr': LightGbm}",
}


@pytest.fixture(scope="module")
def run_python(tmp_path_factory):
    """Return a function that runs Python with the example's wheel installed, and with every faulty plugin too."""
    site = tmp_path_factory.mktemp("site")
    home = tmp_path_factory.mktemp("home")
    (wheel,) = WheelBuilder(str(DOCS / "examples")).build(directory=str(home), versions=["standard"])
    with ZipFile(wheel) as archive:
        archive.extractall(site)
    for name, source in FAULTY.items():
        (site / f"{name}.py").write_text(source)
        (info := site / f"{name}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[zoo]\nplugin = {name}\n")

    def run_process(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site)}
        process = subprocess.run(
            [sys.executable, *arguments], cwd=home, env=environment, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stderr
        return process.stdout

    run_process.home = home
    return run_process


def read_tutorial_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / "plugins.md").read_text(), re.DOTALL)


def test_plugins_command_reports_broken_plugins_and_lists_the_rest(run_python):
    listed = json.loads(run_python("-m", "cli", "plugins", "--json"))
    problems = [line["summary"] for line in listed if line["role"] == "problem"]
    assert sorted(name for name in FAULTY for problem in problems if f"{name}:plugin" in problem) == sorted(FAULTY)
    packages = {line["name"]: line["package"] for line in listed}
    assert [packages[name] for name in ("lightgbm", "rank_average", "surprise")] == ["zoo-extras"] * 3
    assert packages["lr"] == "clickzoo"


def test_tutorial_recipe_stacks_the_example_with_a_built_in(run_python):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"shop": rng.integers(40, size=3300), "price": rng.normal(size=3300)})
    rows["click"] = (rng.random(3300) < 0.05 + 0.4 * (rows.shop % 2) + 0.3 * (rows.price > 1)).astype(int)
    rows[:3000].to_csv(run_python.home / "train.csv", index=False)
    rows[3000:].to_csv(run_python.home / "test.csv", index=False)
    (run_python.home / "extras.toml").write_text(
        next(block for block in read_tutorial_blocks("toml") if "[data]" in block)
    )
    script = """
import json, zoo, pandas
result = zoo.run("extras.toml")
stack = zoo.ensemble("stacking", ["lightgbm", "lr"], name="stack").final
model, test = zoo.load(result.final), pandas.read_csv("test.csv")
assert [model.predict(test[row : row + 1])[0] for row in range(9)] == result.final.scores()["test"][:9].tolist()
print(json.dumps({run.plugin: run.auc for run in [*result.runs, stack]}))
"""
    auc = json.loads(run_python("-c", script))
    assert auc.keys() == {"lightgbm", "lr", "rank_average", "stacking"}
    assert min(auc.values()) > 0.72  # only with the shop, which LightGBM sees through the new feature kind alone


def test_example_conforms_as_the_tutorial_shows(run_python):
    tests = next(block for block in read_tutorial_blocks("python") if "zoo.testing" in block)
    run_python("-c", f"{tests}\ntest_lightgbm_conforms()\ntest_rank_average_conforms()")


def test_example_imports_only_the_public_api():
    source = (DOCS / "examples/zoo_extras.py").read_text()
    assert set(re.findall(r"(?:from|import) ((?:zoo|featurestore)[\w.]*)", source)) == {"zoo.plugin"}


def test_plugin_api_imports_no_compiler_or_database(run_python):
    heavy_modules = "{'numba', 'duckdb', 'mlflow'}"
    run_python("-c", f"import sys, zoo.plugin\nassert not {heavy_modules} & set(sys.modules)\nfrom zoo.plugin import *")
