"""`zoo tune`: the searches over parameters, features and sort orders."""

import signal
import tomllib
from itertools import permutations

import numpy as np
import pytest
from scipy.stats import spearmanr

import zoo
from tests.zoo.logs import RECIPE, generate_click_log, start_cli, write_click_dataset
from tests.zoo.tracking_setup import create_client, get_runs_by_name
from zoo.api.projects import open_model_project
from zoo.core.model import Range
from zoo.core.registry import get_registry
from zoo.training.spec import FitSpec
from zoo.tuning import sort_order_sample, sort_order_search
from zoo.workflow.fits import FitStore
from zoo.workspace.session import open_workspace


@pytest.fixture(scope="module")
def recipe_path(tmp_path_factory):
    return write_click_dataset(tmp_path_factory.mktemp("tuning"))


@pytest.fixture(scope="module")
def options(recipe_path):
    return {"workspace": recipe_path.with_name("w"), "quiet": True}


def create_recipe(models, **tables):
    recipe = tomllib.loads(RECIPE) | {"models": models, **tables}
    del recipe["ensemble"]
    return recipe


def train_printed_recipe(recipe_path, options, recipe, tuned):
    """Return the run of `recipe` with the model table that `tuned` prints."""
    pasted = recipe | {"models": recipe["models"] | tomllib.loads(tuned.lines)["models"]}
    return zoo.train(pasted, tuned.model, recipe_path.parent, **options).final


def test_tune_improves_poor_parameters_resumes_and_prints_reproducible_lines(recipe_path, options, monkeypatch):
    name = 'my "best".model é\x7f'
    recipe = create_recipe({name: {"plugin": "ftrl", "alpha": 0.002}})

    def run_search(**limits):
        return zoo.tune(recipe, name, recipe_path.parent, set={"l1": 0}, **limits, **options)

    short = run_search(trials=5)
    longer = run_search(trials=12)
    assert longer.trials[:6] == short.trials and len(longer.trials) == 13
    assert longer.after <= short.after < short.before - 0.01 and "l1" not in longer.changes
    assert train_printed_recipe(recipe_path, options, recipe, longer).logloss == pytest.approx(longer.after)
    monkeypatch.setattr(FitStore, "_train_model", lambda *_: pytest.fail("a cached fit was trained again"))
    assert run_search(trials=12, threads=1) == longer
    assert len(run_search(time=0).trials) == 1


def test_tune_prunes_poor_trials_and_keeps_the_highest_auc(recipe_path, options):
    recipe = create_recipe({"ftrl": {"alpha": 0.002}}, validation={"folds": 3, "metric": "auc"}, features={})
    tuned = zoo.tune(recipe, "ftrl", recipe_path.parent, trials=14, **options)
    assert any(trial.stopped == "pruned" for trial in tuned.trials)
    assert tuned.before < tuned.after == max(-trial.loss for trial in tuned.trials)
    assert np.mean(
        [curve[0] for curve in train_printed_recipe(recipe_path, options, recipe, tuned).curves]
    ) == pytest.approx(tuned.after)


@pytest.mark.parametrize("plugin", sorted(get_registry().get_registrations("model")))
def test_search_space_bounds_are_valid_parameters(plugin):
    kind = get_registry().get_plugin("model", plugin)
    assert kind.search
    for key, values in kind.search.items():
        for value in (values.low, values.high) if isinstance(values, Range) else values:
            assert getattr(kind.Params.parse({key: value}, plugin), key) == value


def test_tune_validates_a_feature_model_at_its_last_step(recipe_path, options):
    models = {"first": {"plugin": "ftrl", "epochs": 8, "alpha": 2, "min_count": 1}, "ftrl": {}}
    recipe = create_recipe(models, features={"prediction": {"kind": "model", "model": "first"}})
    tuned = zoo.tune(recipe, "first", recipe_path.parent, trials=2, **options)
    curve = zoo.train(recipe, "first", recipe_path.parent, set={"patience": 0}, **options).final.curves[0]
    assert tuned.before == curve[-1] > min(curve) and "patience" not in tuned.lines


@pytest.mark.parametrize("model", ["chooser", "chosen", "reader"])
def test_tune_prints_reproducible_lines_for_dependent_models(recipe_path, options, model):
    models = {"chooser": {"features": ["site", "ad", "price"]}, "first": {}, "reader": {}}
    models["chosen"] = {"select": {"by": "chooser", "top": 2}}
    models = {name: {"plugin": "ftrl", "alpha": 0.002, **table} for name, table in models.items()}
    recipe = create_recipe(models, features={"prediction": {"kind": "model", "model": "first"}})
    tuned = zoo.tune(recipe, model, recipe_path.parent, trials=2, **options)
    assert tuned.changes and train_printed_recipe(recipe_path, options, recipe, tuned).logloss == pytest.approx(
        tuned.after
    )


def test_feature_search_excludes_noise_and_keeps_signal(recipe_path, options):
    """A few hundred rows cannot separate noise from a weak signal, so this uses 20,000."""
    one, two = np.random.default_rng(0).integers(0, 1000, (2, 20_000))
    changes = {"features": ["site", "price", "one", "two"], "alpha": 0.3, "data.test": False}
    train = generate_click_log(20_000).assign(one=one, two=two)
    tuned = zoo.tune(recipe_path, "ftrl", search="features", train=train, set=changes, **options)
    assert sorted(tuned.changes["exclude"]) == ["one", "two"]


def test_sort_order_search_matches_an_exhaustive_search(recipe_path, options, monkeypatch):
    """A pass over all rows equals the full fit. A pass over half of them gives a similar ranking."""
    columns = ["site", "ad", "user", "pair"]
    changes = {
        "data.train": generate_click_log(20_000),
        "data.test": False,
        "features": [*columns[:3], "tags"],
        "sort_by": "user",
    }
    orders = [order for length in (1, 2, 3) for order in permutations(columns[:3], length)]
    with open_workspace(options) as workspace:
        project = open_model_project(workspace, recipe_path, "batch", None, changes)
        spec = FitSpec("batch", project.validation.splits[0])
        fit_stores = [project.create_variant("batch", {"sort_by": order}).fits for order in orders]
        exhaustive = [fits.fetch_fit(spec).record.curve[0] for fits in fit_stores]
        full_sample = sort_order_sample.SortOrderSample(fit_stores[0], spec, columns)
        assert list(map(full_sample.compute_loss, orders)) == pytest.approx(exhaustive)
        monkeypatch.setattr(sort_order_sample, "MAX_TRAINING_ROWS", 8000)
        half_sample = sort_order_sample.SortOrderSample(fit_stores[0], spec, columns)
        halved = list(map(half_sample.compute_loss, orders))
        assert halved != pytest.approx(exhaustive) and spearmanr(halved, exhaustive).statistic > 0.7
    tuned = zoo.tune(recipe_path, "batch", search="order", trials=4, set=changes, **options)
    assert tuned.after == min(exhaustive) < tuned.before
    assert tomllib.loads(tuned.lines)["models"]["batch"]["sort_by"] == list(orders[np.argmin(exhaustive)])


def test_sort_order_search_covers_folds_and_the_empty_order(recipe_path, options):
    recipe = create_recipe({"ffm": {"epochs": 2, "sort_by": "user"}}, validation={"folds": 2}, features={})
    tuned = zoo.tune(recipe, "ffm", recipe_path.parent, search="order", trials=2, **options)
    assert tuned.trials[2].changes == {"sort_by": []} and len(tuned.trials[2].losses) == 2
    assert train_printed_recipe(recipe_path, options, recipe, tuned).logloss == pytest.approx(tuned.after)


def test_beam_search_reaches_a_second_column_and_lists_each_order_once():
    losses = {("a",): 3, ("b",): 4, ("c",): 9, ("d",): 5, ("b", "c"): 1}
    actual = sort_order_search.beam_search(
        "abcd", lambda orders: [losses.get(order[:2], losses[order[:1]]) for order in orders]
    )
    assert actual == sorted(losses, key=losses.get)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"search": "orders"}, "choose parameters, features or order"),
        ({"search": "order"}, "lr takes no sort_by"),
        ({"time": "soon"}, "write a duration"),
        ({"trials": 0}, "--trials must"),
        ({"set": {"l1": 0, "models.lr.l2": 1}}, "no parameter to tune"),
    ],
)
def test_tune_refuses_an_invalid_search(recipe_path, options, arguments, message):
    with pytest.raises(zoo.UserError, match=message):
        zoo.tune(recipe_path, "lr", **arguments, **options)


def test_tune_prints_the_best_trial_on_interrupt_and_logs_each_trial_once(recipe_path, options, tmp_path):
    arguments = ("tune", recipe_path, "ftrl", "--time", "1h", "--workspace", tmp_path, "--tracking")
    with start_cli(*arguments, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as command:
        assert any(line.startswith("Trial 3") for line in command.stderr)
        command.send_signal(signal.SIGINT)
        errors = command.stderr.read()
    assert command.returncode == 130 and "[models.ftrl]" in errors and "Traceback" not in errors
    tuned = zoo.tune(recipe_path, "ftrl", trials=6, workspace=tmp_path, tracking=True, quiet=True)
    runs = get_runs_by_name(create_client(tmp_path), "recipe")
    (parent,) = (run for name, run in runs.items() if name.startswith("tune ftrl parameters"))
    for number, trial in enumerate(tuned.trials):
        logged = runs[f"trial {number}"].data
        assert logged.tags["mlflow.parentRunId"] == parent.info.run_id
        assert logged.params == {key: str(value) for key, value in trial.changes.items()}
        assert logged.metrics == {"logloss": trial.loss}
