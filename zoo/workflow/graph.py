"""Builds and runs the task graph of the features and fits that the requested runs depend on."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

from zoo.artifacts.run import Run
from zoo.training.spec import FitSpec
from zoo.workflow import data_summary
from zoo.workflow.fits import FitStore
from zoo.workflow.model_feature import ModelOutput, get_fit_store
from zoo.workflow.project import Project
from zoo.workflow.publish import build_model_run, compute_run_id
from zoo_featurestore.dataset.split import Split
from zoo_featurestore.dataset.table import Table
from zoo_featurestore.runtime.executor import Task
from zoo_featurestore.runtime.memory import check_disk_space

# Lower bounds, for the checks of free disk space.
MAX_COMPRESSION_RATIO = 4  # of an input file's size to the size of its encoded rows
MIN_FEATURE_BYTES_PER_ROW = 2


def read_data(project: Project) -> None:
    """Parse the files of `project` and create its splits, then log a summary. Raise `UserError` on late labels."""
    data_summary.check_feature_windows(project)
    project.runtime.executor.run_graph({"table": Task(_parse_and_split, (project,))})
    table = project.table
    log_message = project.workspace.log_message
    log_message(_describe_row_counts(table))
    for note in chain(data_summary.describe_periods(table), table.notes, data_summary.check_late_labels(table)):
        log_message(note)
    log_message(f"Validating on {project.validation.description}.")
    for note in data_summary.describe_purging(project):
        log_message(note)


def _describe_row_counts(table: Table) -> str:
    row_count = table.metadata.row_count
    if class_totals := table.metadata.class_totals:
        trial_count = sum(class_totals)
        positive_rate = class_totals[1] / trial_count
        summary = f"{trial_count:,.0f} trials, {positive_rate:.2%} positive, as {row_count:,} training rows"
    else:
        positive_rate = sum(counts.positive_count for counts in table.metadata.periods) / row_count
        summary = f"{row_count:,} training rows, {positive_rate:.2%} positive"
    if table.test_rows and table.test_rows.row_count:
        return f"{summary}; {table.test_rows.row_count:,} test rows."
    return f"{summary}."


def _parse_and_split(project: Project) -> None:
    table = project.table
    if not table.cache.has_rows(table.key):
        input_bytes = sum(source.get_file_size() for source in (*table.training_sources, *table.test_sources))
        check_disk_space(table.cache.directory, input_bytes // MAX_COMPRESSION_RATIO, "Reading the data")
    _ = project.validation, project.scoring_split


# The tasks below discard their results, which stay in the cache and must not travel between workers.


def _materialize_feature(project: Project, name: str, split: Split) -> None:
    project.store.materialize_feature(name, split)


def _fit_run_model(fits: FitStore, model_name: str, split: Split) -> None:
    fits.fetch_run_scores(model_name, split)


def _fit_feature_model(fits: FitStore, spec: FitSpec) -> None:
    fits.fetch_scores(spec)


class TaskGraphBuilder:
    """Collects the tasks of `project` in `graph`, keyed by their cache keys, so that shared work is added once."""

    def __init__(self, project: Project) -> None:
        self.project = project
        self.graph: dict[str, Task] = {}
        self._missing_feature_count = 0

    def execute(self, on_result: Callable[[Any], object] = lambda result: None) -> None:
        """Check the free disk space, then run the graph and pass each task's result to `on_result`."""
        table = self.project.table
        required_bytes = MIN_FEATURE_BYTES_PER_ROW * self._missing_feature_count * table.metadata.row_count
        check_disk_space(table.cache.directory, required_bytes, f"Materializing {self._missing_feature_count} features")
        self.project.runtime.executor.run_graph(self.graph, on_result)

    def add_features(self, columns: Iterable[str], split: Split) -> list[str]:
        """Add the tasks that materialize `columns` on `split`, and return the keys of their producers."""
        return [self._add_feature(name, split) for name in self.project.store.find_producers(columns)]

    def add_fit(self, model_name: str, split: Split) -> str:
        """Add the task that trains and scores `model_name` on `split` as a run does, and return its key."""
        fits = self.project.fits
        key = f"fit-{fits.compute_model_key(model_name)}{split.key}"
        if key not in self.graph:
            dependencies = self._add_model_inputs(model_name, split)
            for prerequisite in fits.list_prerequisite_splits(model_name, split):
                dependencies.append(self.add_fit(model_name, prerequisite))
            self.graph[key] = Task(_fit_run_model, (fits, model_name, split), dependencies)
        return key

    def add_run(self, model_name: str) -> None:
        """Add the task that publishes the run of `model_name`, after its validation fits and its refit."""
        project = self.project
        dependencies = [self.add_fit(model_name, split) for split in (*project.validation.splits, project.final_split)]
        key = f"run-{compute_run_id(project, model_name)}"
        self.graph[key] = Task(build_model_run, (project, model_name), dependencies)

    def _add_feature(self, name: str, split: Split) -> str:
        store = self.project.store
        cache_key = store.get_cache_key(name, split)
        key = f"feature-{cache_key}"
        if key in self.graph:
            return key
        feature = store.features[name]
        dependencies = self.add_features(feature.inputs(), split)
        if split.appended:  # the test values are looked up in the state that training produces
            dependencies.append(self._add_feature(name, split.without_test_rows()))
        else:
            if not store.table.cache.has_rows(cache_key):
                self._missing_feature_count += 1
            if isinstance(feature, ModelOutput):
                dependencies += self._add_feature_fits(feature, split)
        self.graph[key] = Task(_materialize_feature, (self.project, name, split), dependencies)
        return key

    def _add_feature_fits(self, feature: ModelOutput, split: Split) -> list[str]:
        fits = get_fit_store(self.project.store)
        keys = []
        for spec in feature.list_fit_specs(fits, split):
            key = f"fit-{fits.compute_fit_key(spec)}"
            dependencies = self._add_model_inputs(spec.model_name, spec.split)
            self.graph[key] = Task(_fit_feature_model, (fits, spec), dependencies)
            keys.append(key)
        return keys

    def _add_model_inputs(self, model_name: str, split: Split) -> list[str]:
        """Add the columns of `model_name`, with their test values for a refit, and the fit that selects among them."""
        project = self.project
        column_split = project.scoring_split if split == project.final_split else split
        keys = self.add_features(project.selector.list_required_columns(model_name), column_split)
        if selection := project.recipe.models[model_name].select:
            keys.append(self.add_fit(selection.by, split))
        return keys


def train_models(project: Project, model_names: Sequence[str]) -> list[Run]:
    """Return the runs of `model_names`. Those that the workspace lacks are trained concurrently."""
    workspace = project.workspace
    builder = TaskGraphBuilder(project)
    runs: dict[str, Run] = {}

    def record_run(result: Any) -> None:
        if isinstance(result, Run):
            runs[result.name] = workspace.repository.record_completion(result)

    for model_name in model_names:
        if completed_run := workspace.repository.find_completed_run(compute_run_id(project, model_name)):
            record_run(completed_run)
        else:
            workspace.hooks.zoo_run_started(name=model_name)
            builder.add_run(model_name)
    if runs:
        subject = "they read" if len(runs) > 1 else "it reads"
        workspace.log_message(f"Reusing {', '.join(runs)}: nothing that {subject} has changed.")
    if builder.graph:
        builder.execute(record_run)
    return [runs[model_name] for model_name in model_names]
