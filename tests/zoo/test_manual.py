"""The manual's commands and snippets work as printed, and its references exist."""

import importlib
import re
import shlex
import tomllib
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from zoo.cli import app
from zoo.config.recipe import Recipe, merge_tables

ROOT = Path(__file__).parents[2]
PAGES = {str(page.relative_to(ROOT)): page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}
MAX_DEMO_ROWS = 5000  # the minimum of `zoo demo orders`
PUBLIC_MODULES = ["zoo", "zoo.plugin", "zoo.kernels", "zoo.vectors", "zoo.testing", "zoo.sklearn"]


def find_code_blocks(page, *languages):
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)
    return [(language, text) for language, text in blocks if language in languages]


def parse_zoo_commands(text):
    lines = (shlex.split(line, comments=True) for line in text.replace("\\\n", " ").replace("&&", "\n").splitlines())
    return [words[1:] for words in lines if words[:1] == ["zoo"]]


def limit_demo_rows(arguments):
    """Return `arguments` with the value of `--rows` capped at MAX_DEMO_ROWS."""
    if "--rows" not in arguments:
        return arguments
    index = arguments.index("--rows") + 1
    return [*arguments[:index], str(min(int(arguments[index]), MAX_DEMO_ROWS)), *arguments[index + 1 :]]


@pytest.mark.parametrize("page", ["docs/quickstart.md", "docs/commands.md", "docs/orders.md"])
def test_tutorial_runs_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for language, text in find_code_blocks(page, "sh", "python"):
        if language == "python":
            exec(text, namespace)
            continue
        for arguments in parse_zoo_commands(text):
            result = CliRunner().invoke(app, limit_demo_rows(arguments))
            assert result.exit_code == 0, (arguments, result.exception)
    assert "model" in namespace


@pytest.mark.parametrize("page", PAGES)
def test_page_snippets_parse(page):
    commands = typer.main.get_command(app).commands
    for _, text in find_code_blocks(page, "sh"):
        for name, *arguments in parse_zoo_commands(text):
            commands[name].make_context(name, arguments)
    for _, text in find_code_blocks(page, "python"):
        compile(text, page, "exec")
    if page == "docs/plugins.md":
        return  # its recipe needs the example plugins, and is tested with them installed
    recipe = {"data": {"train": "train.csv", "label": "label"}, "events": {"log": {"file": "log.csv", "time": "at"}}}
    for _, text in find_code_blocks(page, "toml"):
        recipe = merge_tables(recipe, tomllib.loads(text if text.startswith("[") else f"[features]\n{text}"))
        Recipe.from_tables(recipe, page, ROOT)


@pytest.mark.parametrize("page", PAGES)
def test_page_links_and_source_paths_exist(page):
    text = PAGES[page].read_text()
    for source_path in re.findall(r"`((?:zoo|featurestore|plugins|tests)/[a-z0-9_/.-]*)`", text):
        assert (ROOT / source_path).exists(), source_path
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("module_name", PUBLIC_MODULES)
def test_api_reference_lists_every_exported_name(module_name):
    section = PAGES["docs/api.md"].read_text().split(f"## `{module_name}`\n")[1].split("\n## ")[0]
    documented_names = set(re.findall(r"`(\w+)[`(]", section))
    assert set(importlib.import_module(module_name).__all__) <= documented_names
