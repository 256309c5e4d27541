"""Saves a run's model as an MLflow pyfunc model: the stored files, a signature, and wheels of the code."""

import tempfile
from pathlib import Path

import mlflow.pyfunc
import pyarrow.compute as pc
from mlflow.models import Model, ModelSignature
from mlflow.types.schema import AnyType, ColSpec, Schema

from zoo.artifacts.run import link_or_copy_file
from zoo.artifacts.stored_model import StoredModel
from zoo.core.distributions import CORE_DISTRIBUTION
from zoo.core.registry import Role, get_registry
from zoo.scoring.overlap import EXPORT_FILE_NAME as TRAINING_SAMPLE_FILE_NAME
from zoo.tracking.wheels import list_requirements, write_wheels
from zoo_featurestore.columns.column import PARTITION_ROWS, load_dictionary
from zoo_featurestore.dataset.schema import DataSpec
from zoo_featurestore.graph.stored_pipeline import StoredStep
from zoo_featurestore.storage.array_file import Pack

_EXACT_INTEGER_OR_EMPTY = r"^(0|-?[1-9]\d{0,14})?$"  # unchanged by a round trip through float64


def save_model(model_directory: Path, output_directory: Path, mlflow_run_id: str) -> None:
    """Copy `model_directory` to `output_directory`, as the `model` artifact of the MLflow run `mlflow_run_id`."""
    model = StoredModel.from_directory(model_directory)
    distribution_names = _find_required_distributions(model)
    with tempfile.TemporaryDirectory(dir=output_directory.parent) as temporary_directory:
        # MLflow would copy the stored files, so it gets an empty directory and they are hard-linked afterwards.
        empty_directory = Path(temporary_directory, "model")
        empty_directory.mkdir()
        mlflow.pyfunc.save_model(
            output_directory,
            loader_module="zoo.tracking.pyfunc",
            data_path=str(empty_directory),
            mlflow_model=Model("model", mlflow_run_id),
            signature=_create_signature(model),
            pip_requirements=list_requirements(distribution_names),
        )
    write_wheels(distribution_names, output_directory)
    for path in model_directory.iterdir():
        if path.name == TRAINING_SAMPLE_FILE_NAME:  # it derives from rows
            continue
        link_or_copy_file(path, output_directory / "data" / "model" / path.name)


def _list_steps(model: StoredModel) -> list[StoredStep]:
    return [step for source in model.sources for step in source.pipeline.steps.values()]


def _find_required_distributions(model: StoredModel) -> set[str]:
    """Return clickzoo and the distributions that provide the model's plugins and feature kinds."""
    steps = _list_steps(model)
    fits = (Pack.open(model.file_paths[step.state_file]) for step in steps if step.kind == "model")
    used_names: dict[Role, set[str]] = {
        "model": {fit.meta["blueprint"]["plugin"] for fit in fits},
        "ensemble": {ensemble.plugin for ensemble in model.ensembles},
        "feature kind": {step.kind for step in steps},
    }
    distribution_names = {CORE_DISTRIBUTION}
    for role, names in used_names.items():
        distribution_names |= {
            registration.package
            for name, registration in get_registry().get_registrations(role).items()
            if name in names
        }
    return distribution_names


def _create_signature(model: StoredModel) -> ModelSignature:
    """Type a column as `string` if parsing it as numbers would change a value, and otherwise as `any`.

    MLflow refuses numbers in a `string` column, and parses the other columns of a CSV request as numbers if it can.
    """
    requires_text: dict[str, bool] = {}
    for source in model.sources:
        spec = source.parse_data_spec()
        table = Pack.open(model.file_paths[source.pipeline.table_file])
        for column in source.pipeline.raw_columns:
            header = table.meta["headers"][column]
            requires_text[header] = requires_text.get(header) or _is_text_column(spec, table, column)
    inputs = [ColSpec("string" if is_text else AnyType(), header) for header, is_text in requires_text.items()]
    return ModelSignature(Schema(inputs), Schema([ColSpec("double")]))


def _is_text_column(spec: DataSpec, table: Pack, column: str) -> bool:
    if spec.time and column == spec.time.column:
        return not (spec.time.format or "epoch").startswith(("epoch", "%Y", "%y"))
    dictionary = load_dictionary(table, column)
    if dictionary is None:
        return False
    if column in spec.multi:
        return True
    levels = dictionary.get_texts()
    chunks = (levels.slice(start, PARTITION_ROWS) for start in range(0, len(levels), PARTITION_ROWS))
    return not all(pc.all(pc.match_substring_regex(chunk, _EXACT_INTEGER_OR_EMPTY)).as_py() for chunk in chunks)
