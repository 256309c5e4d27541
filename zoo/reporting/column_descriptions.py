"""Readable descriptions of a run's feature columns."""

from zoo.artifacts.run import Run
from zoo.artifacts.stored_model import StoredModel, get_step_class
from zoo.scoring.reasons import describe_features
from zoo_featurestore.graph.pipeline import Pipeline
from zoo_featurestore.storage.array_file import Pack


def describe_columns(run: Run) -> dict[str, str]:
    """Return the description of each column of the model of `run` that derives from an event log."""
    model = StoredModel.from_directory(run.model)
    descriptions: dict[str, str] = {}
    for source in model.sources:
        if any("events" in step.parameters for step in source.pipeline.steps.values()):
            pipeline = Pipeline(source.pipeline, get_step_class, lambda name: Pack.open(model.file_paths[name]))
            descriptions |= describe_features(pipeline)
    return descriptions
