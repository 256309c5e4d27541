"""The logged MLflow model: its requirements, and requests with cells that pandas reads as null."""

import io
import json
import subprocess
import sys
import sysconfig
import zipfile

import mlflow
import numpy as np
import pandas as pd
import pytest
from mlflow.pyfunc.scoring_server import invocations

import zoo
from zoo.tracking.mlflow_model import save_model
from zoo.tracking.wheels import build_wheel, list_requirements

LEVELS = {"Region": ["NA", "None", "EU"], "Plan": ["N/A", "", "gold"], "Country": ["NA", "FR"], "City": ["", "Oslo"]}
COMPLETE_ROW = {"Region": "EU", "Plan": "gold", "Country": "FR", "City": "Oslo"}


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({header: rng.choice(levels, 1500) for header, levels in LEVELS.items()})
    effect_count = sum(rows[header] == levels[0] for header, levels in LEVELS.items())
    rows["y"] = (rng.random(1500) < 0.1 + 0.2 * effect_count).astype(int)
    rows.to_csv(directory / "train.csv", index=False)
    recipe = {"data": {"train": str(directory / "train.csv"), "label": "y"}, "validation": {"holdout": 0.2}}
    run = zoo.train(recipe | {"models": {"ftrl": {}}}, "ftrl", workspace=directory / "workspace", quiet=True).final
    save_model(run.model, directory / "model", "0" * 32)
    return directory / "model"


@pytest.fixture(scope="module")
def model(model_directory):
    return mlflow.pyfunc.load_model(str(model_directory))


def request_prediction(model, row, content_type):
    """Call the scoring server's request handler, without a socket."""
    if content_type == "text/csv":
        body = pd.DataFrame([row]).to_csv(index=False)
    else:
        body = json.dumps({"dataframe_records": [row]})
    response = invocations(body, content_type, model, model.metadata.get_input_schema())
    return json.loads(response.response)["predictions"][0]


@pytest.mark.parametrize("cell", [{"Country": "NA"}, {"City": ""}])
def test_pyfunc_scores_only_null_like_level_equally_over_csv_and_json(model, cell):
    expected = request_prediction(model, COMPLETE_ROW | cell, "application/json")
    assert request_prediction(model, COMPLETE_ROW | cell, "text/csv") == expected
    assert expected > request_prediction(model, COMPLETE_ROW, "text/csv")


@pytest.mark.parametrize(("header", "level"), [("Region", "NA"), ("Region", "None"), ("Plan", "N/A"), ("Plan", "")])
def test_pyfunc_refuses_ambiguous_null_and_scores_its_text(model, model_directory, header, level):
    row = COMPLETE_ROW | {header: level}
    with pytest.raises(mlflow.MlflowException, match=f"(?i)row 1: '{header}' is NaN"):
        request_prediction(model, row, "text/csv")
    expected = zoo.load(model_directory / "data/model").predict(row)[0]
    assert request_prediction(model, row, "application/json") == expected


def test_model_requirements_install_clickzoo_from_bundled_wheel(model_directory, tmp_path):
    requirements = (model_directory / "requirements.txt").read_text().split()
    assert f"numpy=={np.__version__}" in requirements
    (wheel_path,) = (line for line in requirements if "clickzoo" in line)
    install = ["-m", "pip", "install", "--no-index", "--no-deps", "--no-compile", "--target", tmp_path, wheel_path]
    subprocess.run([sys.executable, *install], cwd=model_directory, check=True, capture_output=True)
    # Without `site`, an editable installation is not importable: only the wheel and the libraries are.
    script = """
import sys
sys.path += sys.argv[1:]
from zoo.core.registry import get_registry
from zoo.tracking.pyfunc import _load_pyfunc
print(sys.modules[get_registry().get_plugin("model", "ftrl").__module__].__file__, *get_registry().problems)
"""
    command = [sys.executable, "-I", "-S", "-c", script, tmp_path, sysconfig.get_path("purelib")]
    (plugin_path,) = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.split()
    assert plugin_path.startswith(str(tmp_path))


def test_plugin_wheel_contains_only_its_imported_modules(tmp_path, monkeypatch):
    files = {
        "shop_plugin.py": "import numpy\nimport zoo.plugin\ndef load():\n    from shop_tables import rates\n",
        "shop_tables/__init__.py": "",
        "shop_tables/rates.json": "{}",
        "private_script.py": "",
        "shop_plugin-2.dist-info/METADATA": "Name: shop-plugin\nVersion: 2\nRequires-Dist: clickzoo\n"
        "Requires-Dist: pytest\nRequires-Dist: sphinx; extra == 'docs'\n",
        "shop_plugin-2.dist-info/entry_points.txt": "[zoo]\nshop = shop_plugin\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    wheel = build_wheel("shop-plugin")
    with zipfile.ZipFile(io.BytesIO(wheel.content)) as archive:
        code_files = {name for name in archive.namelist() if "dist-info" not in name}
        assert archive.read("shop_plugin-2.dist-info/entry_points.txt") == b"[zoo]\nshop = shop_plugin\n"
    assert code_files == {"shop_plugin.py", "shop_tables/__init__.py", "shop_tables/rates.json"}
    requirements = list_requirements(["shop-plugin"])
    assert {wheel.relative_path, build_wheel("clickzoo").relative_path, f"pytest=={pytest.__version__}"} <= {
        *requirements
    }
    assert not any(line.startswith(("clickzoo", "shop", "sphinx")) for line in requirements)
