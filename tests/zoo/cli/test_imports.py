"""What the `zoo` command and package import."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import zoo


@pytest.fixture
def user_directory(tmp_path):
    for name in ("cli", "featurestore", "plugins"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('imported the user module {name}')")
    return tmp_path


def run_process(command, directory, **environment):
    process = subprocess.run(command, cwd=directory, env=os.environ | environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_api_ignores_user_modules_beside_a_script(user_directory):
    script = user_directory / "script.py"
    script.write_text("import zoo\nprint(zoo.runs(), [plugin for plugin in zoo.plugins() if plugin.role == 'problem'])")
    assert run_process([sys.executable, script], user_directory) == "[] []\n"


def test_command_ignores_user_modules_on_pythonpath(user_directory):
    import_path = os.pathsep.join([str(user_directory), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [Path(sys.executable).with_name("zoo"), "runs", "--json"]
    assert run_process(command, user_directory, PYTHONPATH=import_path) == "[]\n"


def test_local_scoring_imports_no_dask(tmp_path):
    rows = {"site": ["a", "b", "c"] * 100, "click": [0, 0, 1, 0] * 75}
    zoo.run({"data": {"label": "click"}, "models": {"ftrl": {}}}, train=rows, workspace=tmp_path, quiet=True)
    code = (
        "import sys, zoo; zoo.predict('ftrl', {'site': ['a']}, workspace='.'); "
        "print([name for name in ('dask', 'distributed', 'mlflow') if name in sys.modules])"
    )
    assert run_process([sys.executable, "-c", code], tmp_path) == "[]\n"
