"""Generated rows with a known signal, and the inputs and fits that the model checks need."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from zoo.api.train import train
from zoo.artifacts.run import Run
from zoo.config.options import Options
from zoo.config.recipe import Recipe
from zoo.core.inputs import Partition
from zoo.core.model import Model, ParentFit
from zoo.core.partitioned_input import Input
from zoo.core.registry import get_registry
from zoo.metrics import sigmoid
from zoo.testing.assertions import save_and_load
from zoo.training.spec import FitSpec
from zoo.workflow.project import Project
from zoo.workspace.output import write_table
from zoo.workspace.session import Workspace

DAY_COUNT = 5  # the last day is the test set, and the day before it the validation set
ROWS_PER_DAY = 1500
ROWS_PER_PARTITION = 1000
MAX_STEPS = 3


class ModelHarness:
    """Runs the model `plugin` with `params` on generated rows, using `directory` and `workspace` for its files.

    The label depends on a colour and a size. A model of bags finds them in the user's events, which a few users lack.
    """

    def __init__(self, plugin: str, params: Mapping[str, Any], directory: Path, workspace: Workspace) -> None:
        self._plugin = plugin
        self._params = params
        self._workspace = workspace
        self._events_path = directory / "events.parquet"
        self._run: Run | None = None

        random = np.random.default_rng(0)
        row_count = DAY_COUNT * ROWS_PER_DAY
        days = np.arange(row_count) // ROWS_PER_DAY
        colours = random.integers(6, size=row_count)
        sizes = random.normal(size=row_count)
        sizes[random.random(row_count) < 0.05] = np.nan
        self.true_probabilities = sigmoid(-1.2 + np.linspace(-1.5, 1.5, 6)[colours] + np.nan_to_num(sizes))
        self.labels = (random.random(row_count) < self.true_probabilities).astype(np.int8)
        self.is_validation = days == DAY_COUNT - 2
        self.is_test = days == DAY_COUNT - 1
        self._columns = {
            "user": np.arange(row_count),
            "day": np.datetime64("2024-03-01") + days,
            "size": sizes,
            "colour": colours,
            "shop": random.integers(20, size=row_count),
            "tags": random.choice(["", "new", "sale", "new|sale"], row_count),
        }
        event_users = np.flatnonzero(random.random(row_count) < 0.95).repeat(2)
        events = {name: self._columns[name][event_users] for name in ("user", "colour", "size")}
        write_table([events | {"at": pa.repeat("2024-02-01", len(event_users))}], self._events_path)

        project = self._open_project(self.labels)
        step_count = min(MAX_STEPS, project.recipe.models[plugin].params.steps)
        spec = FitSpec(plugin, project.validation.splits[0], step_count)
        loader = project.fits.create_loader(spec)
        self.steps = range(step_count)
        self.training_rows: Partition[Any] = loader.load_training_rows(0)
        self.validation_rows: Any = loader.load_prediction_rows(0)
        self._layout = loader.encoding.layout
        self._model_config = project.fits.create_model_config(spec)

    @property
    def options(self) -> Options:
        """The options of the commands that the checks run."""
        return self._workspace.options

    @property
    def supports_update(self) -> bool:
        """Whether `zoo update` continues the model with these parameters."""
        return self._model_config.model_class.supports_update and not self._model_config.sort_by

    def select_rows(self, mask: np.ndarray, **extra_columns: np.ndarray) -> pa.Table:
        """Return the rows in `mask` of the generated columns and of `extra_columns`."""
        return pa.table({name: values[mask] for name, values in (self._columns | extra_columns).items()})

    def _build_recipe(self, labels: np.ndarray) -> dict[str, Any]:
        data = {
            "train": self.select_rows(~self.is_test, y=labels),
            "test": self.select_rows(self.is_test),
            "label": "y",
            "time": "day",
            "categorical": ["colour", "shop"],
            "numeric": ["size"],
            "multi": {"tags": "|"},
        }
        recipe = {"data": data, "validation": {"last_periods": 1}, "models": {self._plugin: dict(self._params)}}
        if get_registry().get_plugin("model", self._plugin).input == "bags":
            log = {"file": str(self._events_path), "time": "at", "numeric": ["size"], "cutoff": "end"}
            recipe |= {"events": {"log": log}, "features": {"bag": {"kind": "bag", "events": "log", "by": "user"}}}
        return recipe

    def _open_project(self, labels: np.ndarray) -> Project:
        return Project(Recipe.load(self._build_recipe(labels)), self._workspace)

    def train_run(self) -> Run:
        """Return the run of `zoo.train` on the generated rows. It is trained on the first call."""
        if self._run is None:
            self._run = train(self._build_recipe(self.labels), self._plugin, **self.options).final
        return self._run

    def refit_then_validate(self, labels: np.ndarray) -> np.ndarray:
        """Refit on all of `labels`, then fit on the validation split, and return its validation probabilities."""
        project = self._open_project(labels)
        project.fits.fetch_scores(FitSpec(self._plugin, project.final_split, len(self.steps)), project.scoring_split)
        validation_spec = FitSpec(self._plugin, project.validation.splits[0], len(self.steps))
        return project.fits.fetch_scores(validation_spec)["scores"]

    def create_model(self) -> Model[Any]:
        """Return an untrained model."""
        return self._model_config.create_model(self._layout)

    def create_input(
        self, threads: int = 1, weights: np.ndarray | None = None, labels: np.ndarray | None = None
    ) -> Input[Any]:
        """Return the training rows in several partitions, for `threads` threads, with other `weights` or `labels`."""
        labels = self.training_rows.label if labels is None else labels
        return Input.from_arrays(self.training_rows.x, labels, weights, threads, ROWS_PER_PARTITION)

    def fit_model(self, data: Input[Any]) -> Model[Any]:
        """Return a model trained on `data` for `steps`."""
        model = self.create_model()
        for _ in model.fit(data, self.steps):
            pass
        return model

    def update_model(self, parent: Model[Any], data: Input[Any]) -> Model[Any]:
        """Return a model that continues `parent` on `data`, with the same levels."""
        level_count = self._layout.levels
        parent_fit = ParentFit(
            model=parent,
            optimizer_state=save_and_load(parent.get_optimizer_state()),
            level_sources=np.arange(level_count),
            is_new_level=np.zeros(level_count, bool),
            row_count=len(self.training_rows),
            step_count=len(self.steps),
        )
        model = self.create_model()
        model.update(data, parent_fit)
        return model
