"""The model that an update continues, loaded and validated as for scoring."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from zoo.artifacts.loading import open_array_files
from zoo.artifacts.manifest import read_manifest
from zoo.artifacts.model_checks import check_stored_model
from zoo.artifacts.run import Run
from zoo.artifacts.stored_model import StoredModel, get_step_class
from zoo.scoring.overlap import TrainingSample, read_training_sample
from zoo_featurestore.errors import UserError
from zoo_featurestore.graph.pipeline import Pipeline
from zoo_featurestore.runtime.context import Runtime
from zoo_featurestore.storage.array_checks import refuse_malformed
from zoo_featurestore.storage.array_file import Pack
from zoo_featurestore.storage.cache import compute_content_key


@dataclass(frozen=True)
class ParentModel:
    """The `model` in `directory` with its open `files`. `run` is None for an export. Nothing in it is modified."""

    directory: Path
    run: Run | None
    model: StoredModel
    files: Mapping[str, Pack]
    sample: TrainingSample | None
    runtime: Runtime  # with the memory that the loaded model leaves

    @classmethod
    def from_directory(cls, directory: Path, run: Run | None, runtime: Runtime) -> Self:
        """Open the model in `directory` within `runtime`. Raise `UserError` if it cannot be updated at all."""
        with refuse_malformed(directory):
            model = StoredModel.from_directory(directory)
            _check_updatable(model)
            files, available_bytes = open_array_files(model.file_paths, runtime, f"Updating {model.run_summary.name}")
            check_stored_model(model, files)
            sample = TrainingSample.from_export(directory) or (read_training_sample(run) if run else None)
        return cls(directory, run, model, files, sample, runtime.limit_memory(available_bytes))

    def compute_key(self) -> str:
        """Return a digest of the model, which is the same for a run and for its export."""
        return compute_content_key(read_manifest(self.directory / "model.json"), sorted(self.model.update_file_paths))

    def open_pipeline(self, source_index: int, replaced_states: Mapping[str, Pack] | None = None) -> Pipeline:
        """Return a new pipeline, with dictionaries of its own, of source `source_index` with `replaced_states`."""
        with refuse_malformed(self.directory):
            stored = self.model.sources[source_index].pipeline
            return Pipeline(stored, get_step_class, self.files.__getitem__, replaced_states)


def _check_updatable(model: StoredModel) -> None:
    for source in model.sources:
        for name, step in source.pipeline.steps.items():
            if step.requires_history:
                cause = f"the feature {name} has window = 'all'"
                if step.kind == "model":
                    cause = f"the model {step.parameters['model']} has sort_by"
                raise UserError(
                    f"{model.run_summary.name} cannot be updated: {cause}, so it reads all training rows again for "
                    "each file. Retrain it with `zoo run`, or remove that key from the recipe."
                )
