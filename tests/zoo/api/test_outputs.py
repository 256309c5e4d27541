"""Output files: protected inputs, streams, permissions, formats and spreadsheet safety."""

import csv
import resource
import stat

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import zoo
from tests.zoo.logs import generate_click_log, run_cli
from zoo.workspace.output import write_table

RECIPE = """
[data]
train = "parts"
test = "test.csv"
label = "click"
id = "id"
categorical = ["site", "@ad"]

[tables.sites]
file = "sites.csv"
key = "site"
columns = ["region"]

[models.ftrl]
"""
INPUT_FILES = ["parts/0.csv", "test.csv", "sites.csv", "recipe.toml"]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("outputs")
    (directory / "parts").mkdir()
    rows = generate_click_log(900).rename(columns={"ad": "@ad"})
    rows[:600].to_csv(directory / "parts/0.csv", index=False)
    rows[600:800].to_csv(directory / "test.csv", index=False)
    rows[800:803].assign(id=["=1+1", "-007", "+4"]).to_csv(directory / "new.csv", index=False)
    sites = pd.DataFrame({"site": [f"s{index}" for index in range(40)], "region": ["north", "south"] * 20})
    sites.to_csv(directory / "sites.csv", index=False)
    (directory / "recipe.toml").write_text(RECIPE)
    options = {"workspace": directory / "workspace", "quiet": True}
    zoo.run(directory / "recipe.toml", **options)
    zoo.export("ftrl", directory / "export", **options)
    return directory, options


@pytest.mark.parametrize("name", INPUT_FILES)
def test_commands_refuse_to_overwrite_training_inputs(project, name, tmp_path):
    directory, options = project
    new_rows = directory / "new.csv"
    other_recipe = {"data": {"label": "click", "categorical": ["site"]}, "models": {"ftrl": {}}}
    output = directory / name
    expected = output.read_bytes()
    for command in (
        lambda: zoo.predict("ftrl", new_rows, output=output, **options),
        lambda: zoo.predict(directory / "export", new_rows, output=output, workspace=tmp_path),
        lambda: zoo.evaluate(directory / "export", new_rows, output=output, workspace=tmp_path),
        lambda: zoo.report("ftrl", output=output, **options),
        lambda: zoo.ensemble("logit", ["ftrl"], output=output, **options),
        lambda: zoo.sql("FROM runs", output=output, **options),
        lambda: zoo.run(other_recipe, train=generate_click_log(300), test=new_rows, output=output, **options),
    ):
        with pytest.raises(zoo.UserError, match="a run was trained on"):
            command()
    assert output.read_bytes() == expected


def test_predict_refuses_a_training_file_that_has_grown(project, tmp_path):
    directory, options = project
    output = tmp_path / "grown.csv"
    output.write_bytes((directory / "parts/0.csv").read_bytes() + b"appended\n")
    with pytest.raises(zoo.UserError, match="a run was trained on"):
        zoo.predict("ftrl", directory / "new.csv", output=output, **options)


@pytest.mark.parametrize("name", ["workspace/journal", "workspace/runs/new.csv", "export/training.hashes"])
def test_sql_refuses_workspace_and_export_files(project, name):
    directory, options = project
    with pytest.raises(zoo.UserError, match="workspace or an export"):
        zoo.sql("FROM runs", output=directory / name, **options)


def test_commands_refuse_a_new_part_in_an_input_directory(project):
    directory, options = project
    output = directory / "parts/scores.csv"
    for command in (
        lambda: zoo.run(directory / "recipe.toml", output=output, **options),
        lambda: zoo.predict("ftrl", directory / "parts", output=output, **options),
        lambda: zoo.predict("ftrl", directory / "parts/*.csv", output=output, **options),
    ):
        with pytest.raises(zoo.UserError, match="would become part of"):
            command()


def test_stored_files_hold_no_absolute_path(project):
    directory, _ = project
    for path in [*directory.glob("export/*"), *directory.glob("workspace/runs/*/provenance/*")]:
        assert directory.name.encode() not in path.read_bytes()


@pytest.mark.parametrize("name", ["out.xls", "out.xlsx.gz", "out.JSON", "out.jsonl.gz", "out.parquet.gz", "out.html"])
def test_predict_refuses_an_unsupported_extension(project, name, tmp_path):
    directory, options = project
    with pytest.raises(zoo.UserError, match="cannot write a"):
        zoo.predict("ftrl", directory / "new.csv", output=tmp_path / name, **options)


@pytest.mark.parametrize("strict", [False, True])
def test_predict_appends_to_a_descriptor(project, strict, tmp_path):
    directory, options = project
    path = tmp_path / "all.csv"
    path.write_text("earlier,0.5\n")
    with path.open("a") as file:
        zoo.predict("ftrl", directory / "new.csv", output=f"/dev/fd/{file.fileno()}", strict=strict, **options)
    first_cells = [line.partition(",")[0] for line in path.read_text().splitlines()]
    assert first_cells == ["earlier", "id", "=1+1", "-007", "+4"]


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_predict_keeps_the_file_mode_and_escapes_explanations(project, mode, tmp_path):
    directory, options = project
    path = tmp_path / "scores.tsv"
    path.touch()
    path.chmod(mode)
    zoo.predict("ftrl", directory / "new.csv", output=path, explain=True, top=9, **options)
    assert stat.S_IMODE(path.stat().st_mode) == mode
    table = pd.read_csv(path, sep="\t", dtype={"id": str})
    assert table["id"].tolist() == ["=1+1", "-007", "+4"]
    assert "'@ad" in table.filter(like="feature_").to_numpy()
    assert table["contribution_1"].dtype == float


def test_sql_escapes_formulas_and_keeps_every_column(project, tmp_path):
    query = """SELECT '=cmd' AS "+x", -1.5 AS n, '-2' AS n, [1, 2] AS list"""
    zoo.sql(query, output=tmp_path / "out.csv", **project[1])
    header, row = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header[0] == "'+x"
    assert row == ["'=cmd", "-1.5", "-2", "[1, 2]"]


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.text('=+-@\t\r\n",a é', max_size=4), min_size=1, max_size=5))
def test_write_table_escapes_text_and_keeps_ids_exact(tmp_path_factory, texts):
    path = tmp_path_factory.getbasetemp() / "property.csv"
    write_table([{"id": pa.array(texts), "text": pa.array(texts)}], path, ["id"])
    with path.open(newline="", encoding="utf-8") as file:
        rows = list(csv.reader(file))[1:]
    assert rows == [[text, "'" + text if text.startswith(tuple("=+-@\t\r")) else text] for text in texts]


@pytest.mark.parametrize("name", ["full.csv", "full.csv.gz", "full.parquet"])
def test_sql_reports_a_file_size_limit_and_keeps_the_existing_file(project, name, tmp_path):
    path = tmp_path / name
    path.write_text("earlier")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(zoo.UserError, match="disk is full"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (512, limits[1]))
        try:
            zoo.sql("SELECT hash(range) AS value FROM range(20000)", output=path, **project[1])
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "earlier"


def test_export_reports_a_file_size_limit_in_one_line(project, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (512, 512))

    arguments = ["export", "ftrl", tmp_path / "model", "--workspace", project[1]["workspace"]]
    status, _, errors = run_cli(*arguments, preexec_fn=limit_file_size)
    assert status == 2
    assert "file size limit" in errors
    assert len(errors.splitlines()) == 1
    assert not list(tmp_path.iterdir())
