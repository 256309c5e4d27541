"""Publishes a run in the workspace: its metrics, its held-out and test predictions, and its stored model."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from zoo.artifacts.held_out_rows import HeldOutMetadata
from zoo.artifacts.run import Run, link_or_copy_file
from zoo.artifacts.stored_model import StoredModel
from zoo.metrics import compute_metrics
from zoo.workflow.cache_keys import compute_column_keys, get_model_settings
from zoo.workflow.model_export import export_fit
from zoo.workflow.project import Project
from zoo.workspace.column_manifest import ColumnManifest
from zoo.workspace.session import Workspace
from zoo_featurestore.storage.array_file import Pack, PackWriter
from zoo_featurestore.storage.cache import compute_content_key

MAX_RUN_IMPORTANCES = 200
RUN_ID_LENGTH = 20


def compute_run_id(project: Project, model_name: str) -> str:
    """Return the id of the run of `model_name`. It covers the test file, because a run holds test predictions."""
    validation_key = [project.validation.rows.path.name, project.recipe.validation.metric]
    model_key = project.fits.compute_model_key(model_name)
    return compute_content_key("run", model_name, model_key, validation_key, project.scoring_split.key)[:RUN_ID_LENGTH]


def build_model_run(project: Project, model_name: str) -> Run:
    """Publish the run of `model_name` from its validation fits and its refit, training those that are not cached."""
    fits = project.fits
    validation = project.validation
    run_id = compute_run_id(project, model_name)
    validation_specs = [fits.resolve_spec(model_name, split) for split in validation.splits]
    validation_fits = [fits.fetch_fit(spec) for spec in validation_specs]
    refit_spec = fits.resolve_spec(model_name, project.final_split)
    refit = fits.fetch_fit(refit_spec)
    rows = validation.fetch_run_rows(project.table)
    settings = get_model_settings(project.recipe, model_name)
    column_keys = compute_column_keys(model_name, project.selector, project.store, project.final_split)
    create_run = partial(
        Run,
        name=model_name,
        run_id=run_id,
        plugin=settings["plugin"],
        recipe=project.recipe.name,
        params={key: value for key, value in settings.items() if key != "plugin"},
        validation=validation.description,
        metric=project.recipe.validation.metric,
        fingerprints={
            "data": compute_content_key(project.table.digests),
            "recipe": compute_content_key(settings, column_keys),
            "rows": HeldOutMetadata.deserialize(rows.meta).fingerprint,
        },
        train_rows=validation_fits[0].record.training_row_count,
        epochs=validation_fits[0].record.step_count,
        train_seconds=round(validation_fits[0].train_seconds, 4),
        steps=refit.record.step_count,
        curves=[fit.record.curve for fit in validation_fits],
        importance=dict(islice(refit.record.importance.items(), MAX_RUN_IMPORTANCES)),
    )
    held_out_scores = (chunk for spec in validation_specs for chunk in fits.fetch_scores(spec).iter_chunks("scores"))
    test_scores = fits.fetch_scores(refit_spec, project.scoring_split).iter_chunks("scores")
    stored_model = export_fit(project, refit_spec, run_id)
    return publish_run(project.workspace, create_run, rows, held_out_scores, test_scores, stored_model)


def publish_run(
    workspace: Workspace,
    create_run: Callable[..., Run],
    rows: Pack,
    held_out_scores: Iterable[np.ndarray],
    test_scores: Iterable[np.ndarray],
    stored_model: StoredModel,
) -> Run:
    """Measure `held_out_scores` against `rows`, and store all of them atomically with `stored_model` as one run.

    The run id is the output of `stored_model`. `create_run` is `Run`, with every field bound except its directory, its
    creation time and its metrics.
    """

    def write_files(directory: Path) -> None:
        with PackWriter(workspace.temporary_directory) as writer:
            scores = _write_chunks(writer, "held out", held_out_scores)
            metrics = compute_metrics(zip(scores, rows.iter_chunks("label"), rows.iter_chunks("weight"), strict=True))
            for chunk in test_scores:
                writer.add("test", chunk)
            writer.publish(directory / "scores")
        link_or_copy_file(rows.path, directory / "rows")
        run = create_run(directory, created=datetime.now(UTC).isoformat(timespec="milliseconds"), **asdict(metrics))
        run.write_manifest_file(directory)
        stored_model.write_to_run(run)

    return workspace.repository.publish_run(stored_model.output, write_files)


def write_column_manifest(project: Project) -> None:
    """Record in the workspace which cached columns of `project` make up the `rows` view of `zoo sql`."""
    store = project.store
    test_rows = project.table.test_rows
    names = [name for name in project.recipe.features if not store.resolve_column(name).is_internal]
    ColumnManifest(
        table_key=project.table.key,
        feature_keys={name: store.get_cache_key(name, project.final_split) for name in names},
        test_table_key=test_rows.key if test_rows else None,
        test_feature_keys={name: store.get_cache_key(name, project.scoring_split) for name in names if test_rows},
    ).write_to_workspace(project.workspace)


def _write_chunks(writer: PackWriter, name: str, chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield each of `chunks` after adding it to the array `name` of `writer`."""
    for chunk in chunks:
        writer.add(name, chunk)
        yield chunk
