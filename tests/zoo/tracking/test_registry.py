"""Model URIs, gates and promotion, against a real MLflow server."""

import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Barrier
from urllib.request import urlopen

import mlflow
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss
from typer.testing import CliRunner

import zoo
from tests.zoo.tracking_setup import find_free_port, format_url, start_command, wait_until
from zoo.cli.application import app
from zoo.tracking import alias_update
from zoo.tracking.alias_update import PENDING_TAG, AliasUpdate
from zoo.tracking.model_uri import AliasUri
from zoo.tracking.registry_client import RegistryClient

RECIPE = {"data": {"label": "y", "time": "when"}, "models": {"ftrl": {}}}
pytestmark = pytest.mark.filterwarnings("ignore::zoo.InputWarning")


def generate_days(*days):
    frames = []
    for day in days:
        rng = np.random.default_rng(day)
        times = pd.Timestamp(2025, 3, day) + pd.to_timedelta(np.arange(400) * 200, "s")
        frame = pd.DataFrame({"when": times, "ad": rng.choice(list("abcd"), 400), "site": rng.choice(list("xy"), 400)})
        frames.append(frame.assign(y=(rng.random(400) < np.where(frame["ad"] == "a", 0.7, 0.15)).astype(int)))
    return pd.concat(frames, ignore_index=True)


def create_gate(name, gate="not-worse"):
    return {"against": f"models:/{name}@champion", "gate": gate, "promote": f"{name}@champion"}


def list_versions(client, name):
    return sorted(int(version.version) for version in client.search_model_versions(f"name = '{name}'"))


def get_champion(client, name):
    return client.get_model_version_by_alias(name, "champion")


@pytest.fixture(scope="module")
def trainer(tmp_path_factory):
    return {"workspace": tmp_path_factory.mktemp("trainer"), "quiet": True}


@pytest.fixture
def reader(tmp_path):
    return {"workspace": tmp_path / "reader", "quiet": True}


@pytest.fixture
def name(request):
    return re.sub(r"\W", "_", request.node.name)


@pytest.fixture
def champion(client, trainer, name):
    """The run on days 1 to 3, as version 1 of the model `name`. It is trained and uploaded once."""
    return zoo.run(RECIPE, train=generate_days(1, 2, 3), promote=f"{name}@champion", **trainer).final


def test_uri_scores_like_its_run_in_another_workspace(client, champion, name, reader, tmp_path):
    rows = generate_days(4)
    expected = zoo.load(champion).predict(rows)
    uris = [f"models:/{name}@champion", f"models:/{name}/1", f"runs:/{get_champion(client, name).run_id}"]
    for uri in uris:
        np.testing.assert_array_equal(zoo.predict(uri, rows, **reader)["y"], expected)
    np.testing.assert_array_equal(zoo.load(zoo.export(uris[0], tmp_path / "export", **reader)).predict(rows), expected)
    np.testing.assert_array_equal(mlflow.pyfunc.load_model(uris[0]).predict(rows.astype({"when": str})), expected)
    assert zoo.evaluate(uris[1], rows, against=uris[2], **reader).standings[1].logloss_difference.value == 0
    assert not [path for path in reader["workspace"].rglob("*") if path.suffix in (".whl", ".py")]


def test_download_is_cached_verified_and_replaced_if_corrupt(client, trainer, name, reader, monkeypatch):
    zoo.run(RECIPE, train=generate_days(1, 2), promote=f"{name}@champion", **trainer)
    version = get_champion(client, name)
    uri = f"runs:/{version.run_id}"
    zoo.load(uri, **reader)
    with monkeypatch.context() as patch:
        patch.setattr(RegistryClient, "_exchange", lambda *_: pytest.fail("MLflow was contacted"))
        zoo.load(uri, **reader)
    cached_path = next(reader["workspace"].glob("tracking/downloads/*/model/*.state"))
    content = cached_path.read_bytes()
    cached_path.write_bytes(content[:-1])
    zoo.load(uri, **reader)
    assert cached_path.read_bytes() == content
    cached_path.unlink()
    (Path(version.source.removeprefix("file://")) / "data/model" / cached_path.name).write_bytes(content[:-1])
    with pytest.raises(zoo.UserError, match="in MLflow is invalid"):
        zoo.load(uri, **reader)


def test_ensemble_and_report_need_uploaded_predictions(client, trainer, name, reader, tmp_path):
    def train_member(alpha, **options):
        overrides = {"models.ftrl.alpha": alpha}
        promote = f"{name}@alpha{int(100 * alpha)}"
        run = zoo.run(RECIPE, train=generate_days(5, 6), set=overrides, promote=promote, **trainer, **options).final
        return run, f"models:/{promote}"

    with pytest.raises(zoo.UserError, match=r"no held-out predictions.*--upload-rows"):
        zoo.ensemble("logit", [train_member(0.1)[1]], **reader)
    runs, uris = zip(*(train_member(alpha, upload_rows=True) for alpha in (0.1, 0.5)), strict=True)
    assert zoo.ensemble("logit", uris, **reader).final.logloss == zoo.ensemble("logit", runs, **trainer).final.logloss
    assert zoo.report(uris, output=tmp_path / "a.html", **reader).standings[1].logloss.value == runs[1].logloss


def test_run_gates_on_newest_period_then_trains_on_it(client, champion, name, reader):
    result = zoo.run(RECIPE, train=generate_days(1, 2, 3, 4, 5), by="site", **create_gate(name), **reader)
    candidate = zoo.run(RECIPE, train=generate_days(1, 2, 3, 4), **reader).final
    rows = generate_days(5)
    expected_losses = [log_loss(rows["y"], zoo.load(run).predict(rows)) for run in (candidate, champion)]
    assert [model.logloss.value for model in result.judgement.standings[:2]] == pytest.approx(expected_losses)
    assert result.final == zoo.run(RECIPE, train=generate_days(1, 2, 3, 4, 5), **reader).final
    assert str(result.promotion) == f"Promoted: models:/{name}@champion is version 2, replacing version 1."
    assert client.get_run(get_champion(client, name).run_id).data.tags["zoo.id"] == result.final.run_id


def test_gate_refuses_rows_that_champion_has_seen(client, champion, name, reader):
    with pytest.raises(zoo.UserError, match="has seen the held-out rows"):
        zoo.run(RECIPE, train=generate_days(2, 3), **create_gate(name), **reader)
    challenger = zoo.run(RECIPE, train=generate_days(1, 2), **reader).final
    with pytest.raises(zoo.UserError, match="has seen the held-out rows"):
        zoo.evaluate(challenger, generate_days(3), **create_gate(name), **reader)
    with pytest.raises(zoo.UserError, match="has seen the held-out rows"):
        zoo.update(challenger, generate_days(3), **create_gate(name), **reader)
    assert list_versions(client, name) == [1]


def test_failed_gate_exits_with_1_and_moves_nothing(client, champion, name, reader, tmp_path):
    corrupted_day = generate_days(4).assign(y=lambda rows: 1 - rows["y"])
    pd.concat([corrupted_day, generate_days(5)]).to_csv(tmp_path / "new.csv", index=False)
    arguments = ["update", f"models:/{name}@champion", tmp_path / "new.csv", "-o", tmp_path / "next"]
    arguments += [f"--{key}={value}" for key, value in create_gate(name).items()]
    result = CliRunner().invoke(app, [*map(str, arguments), f"--workspace={reader['workspace']}", "--quiet"])
    assert "The gate not-worse failed" in result.stdout
    assert result.exit_code == 1
    assert list_versions(client, name) == [1]
    assert not (tmp_path / "next").exists()


def test_evaluate_promotes_export_of_another_workspace(client, champion, name, trainer, reader, tmp_path):
    export = zoo.export(zoo.update(champion, generate_days(4), **trainer).final, tmp_path / "export", **trainer)
    rows = generate_days(5)
    for previous_version in (1, 2):  # a repeated command adds no version
        promotion = zoo.evaluate(export, rows, **create_gate(name), **reader).summary()["promotion"]
        assert promotion == {"name": name, "alias": "champion", "version": 2, "previous_version": previous_version}
    np.testing.assert_array_equal(
        zoo.load(f"models:/{name}@champion", **reader).predict(rows), zoo.load(export).predict(rows)
    )


def test_only_absent_promotion_target_counts_as_no_champion(client, champion, name, reader, monkeypatch):
    def evaluate_champion(against, promote):
        return zoo.evaluate(champion, generate_days(4), against=against, gate="better", promote=promote, **reader)

    for against, promote, message in [
        ("models:/absent@champion", "fresh@champion", "there is no registered model 'absent'"),
        ("models:/fresh@champion", None, "there is no registered model 'fresh'"),
        (f"models:/{name}@champoin", f"{name}@champoin", "Did you mean 'champion'"),
        (f"models:/{name}s@champion", f"{name}s@champion", f"Did you mean '{name}'"),
        ("model:/fresh@champion", "fresh@champion", "is not a model URI"),
        (f"models:/{name}/9", "fresh@champion", "not found"),
        ("runs:/" + "0" * 32, "fresh@champion", "not found"),
        (None, "fresh", "write NAME@ALIAS"),
    ]:
        with pytest.raises(zoo.UserError, match=message):
            evaluate_champion(against, promote)
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", format_url(find_free_port()))
        with pytest.raises(zoo.UserError, match="Resolving models:/fresh@champion failed in MLflow"):
            evaluate_champion("models:/fresh@champion", "fresh@champion")
    assert list_versions(client, "fresh") == []
    assert evaluate_champion("models:/fresh@champion", "fresh@champion").promotion.version == 1


def test_promotion_of_model_with_rows_needs_upload_rows(client, trainer):
    recipe = RECIPE | {"models": {"ftrl_batch": {"sort_by": ["site"]}}}
    with pytest.raises(zoo.UserError, match="only with --upload-rows"):
        zoo.run(recipe, train=generate_days(1, 2), promote="sorted@champion", **trainer)


def test_alias_update_lets_one_of_racing_jobs_win(client, champion, name, monkeypatch):
    monkeypatch.setattr(alias_update, "POLL_INTERVAL_SECONDS", 0.02)
    barrier = Barrier(2)

    class RacingClient:
        """Both jobs have checked the alias before either registers its version."""

        has_waited = False

        def create_model_version(self, *arguments):
            if not self.has_waited:
                self.has_waited = True
                barrier.wait(60)
            return client.create_model_version(*arguments)

        def __getattr__(self, attribute):
            return getattr(client, attribute)

    run_ids = [
        client.create_run(client.get_run(get_champion(client, name).run_id).info.experiment_id).info.run_id
        for _ in range(2)
    ]
    with ThreadPoolExecutor() as executor:
        updates = [AliasUpdate(RacingClient(), AliasUri(name, "champion"), 1, run_id) for run_id in run_ids]
        futures = [executor.submit(update.execute) for update in updates]
    (winner,) = (index for index, future in enumerate(futures) if not future.exception())
    assert "changed while this command ran" in str(futures[1 - winner].exception())
    assert get_champion(client, name).run_id == run_ids[winner]
    assert list_versions(client, name) == [1, futures[winner].result()]


@pytest.mark.parametrize("method", ["create_model_version", "set_registered_model_alias"])
def test_promotion_is_repeatable_after_server_failure(client, champion, name, trainer, method, monkeypatch):
    def raise_server_error(*_):
        raise mlflow.MlflowException("503")

    keywords = {"train": generate_days(5, 6), "promote": f"{name}@champion", **trainer}
    with monkeypatch.context() as patch:
        patch.setattr(mlflow.MlflowClient, method, raise_server_error)
        with pytest.raises(zoo.UserError, match="failed in MLflow"):
            zoo.run(RECIPE, **keywords)
    assert int(get_champion(client, name).version) == 1
    clock = SimulatedClock()
    monkeypatch.setattr(alias_update, "time", clock)
    promotion = zoo.run(RECIPE, **keywords).promotion
    assert list_versions(client, name) == [1, promotion.version]
    assert PENDING_TAG not in get_champion(client, name).tags
    assert (clock.seconds >= alias_update.LEASE_SECONDS) == (method == "set_registered_model_alias")


class SimulatedClock:
    """Replaces the `time` module. Each sleep takes half a lease."""

    seconds = 0.0

    def monotonic(self):
        return self.seconds

    def sleep(self, _):
        self.seconds += alias_update.LEASE_SECONDS / 2


def test_local_scoring_does_not_import_mlflow(trainer):
    run = zoo.run(RECIPE, train=generate_days(1, 2, 3), **trainer).final
    script = "import sys, zoo; zoo.evaluate; zoo.predict(sys.argv[1], [{'ad': 'a', 'site': 'x'}]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, run.model], text=True).split()
    assert "zoo.tracking.registry" in modules
    assert "mlflow" not in modules


def read_readiness(port):
    """Return the body of `/ready`, which names the served model, or "" if the server is not ready."""
    with suppress(OSError), urlopen(f"{format_url(port)}/ready") as response:
        return response.read().decode()
    return ""


def test_nightly_script_promotes_for_three_nights(client, tmp_path, monkeypatch):
    manual = Path(__file__).parents[3] / "docs/production.md"
    (tmp_path / "nightly.sh").write_text(re.search(r"```sh\n(#!/bin/sh.*?)```", manual.read_text(), re.DOTALL)[1])
    (tmp_path / "clicks.toml").write_text('[data]\ntrain = "logs"\nlabel = "y"\ntime = "when"\n[models.ftrl]\n')
    (tmp_path / "logs").mkdir()
    generate_days(1, 2).to_csv(tmp_path / "logs/history.csv", index=False)
    monkeypatch.chdir(tmp_path)
    port = find_free_port()
    try:
        for version, day in enumerate((3, 4, 5), 1):
            generate_days(day).to_csv(f"logs/{day}.csv", index=False)
            process = start_command("nightly.sh", f"logs/{day}.csv", program="sh", PORT=str(port), ZOO_TRACKING="off")
            stderr = process.communicate()[1]
            assert process.returncode == 0, stderr
            assert int(get_champion(client, "clicks").version) == version
            shutil.rmtree("zoo-workspace/runs")  # the registry alone carries the model to the next night
        run_id = client.get_run(get_champion(client, "clicks").run_id).data.tags["zoo.id"]
        wait_until(lambda: run_id in read_readiness(port))
    finally:
        with suppress(FileNotFoundError, ProcessLookupError):
            os.kill(int(Path("serve.pid").read_text()), signal.SIGTERM)
    second, third = (client.get_run(client.get_model_version("clicks", version).run_id) for version in (2, 3))
    assert third.data.tags["zoo.parent"] == second.data.tags["zoo.id"]
