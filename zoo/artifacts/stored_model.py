"""A model as it is stored in a run and exported: `model.json` and the array files that it names."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from zoo.artifacts.format1 import migrate_model_from_format_1
from zoo.artifacts.manifest import read_manifest, write_manifest
from zoo.artifacts.manifest_schema import check_model_manifest
from zoo.artifacts.model_config import ENCODERS
from zoo.artifacts.model_records import EnsembleRecord, RunSummary, SourceRecord
from zoo.artifacts.profile import Profile
from zoo.artifacts.run import Run, link_or_copy_file
from zoo.core.registry import get_registry
from zoo.encoding.level_order import LevelOrder
from zoo_featurestore.features.base import Feature
from zoo_featurestore.storage.array_file import Pack

ENCODER_KINDS: dict[str, type[Feature]] = {f"{name} input": encoder_class for name, encoder_class in ENCODERS.items()}
ENCODER_KINDS["level order"] = LevelOrder


def get_step_class(name: str) -> Any:
    """Return the encoder or feature class of the step kind `name`."""
    return ENCODER_KINDS.get(name) or get_registry().get_plugin("feature kind", name, "This model needs a plugin")


def get_optimizer_file_name(state_file: str) -> str:
    """Return the name of the file with the optimizer state of the fit in `state_file`."""
    return str(Path(state_file).with_suffix(".optimizer"))


@dataclass(frozen=True)
class StoredModel:
    """Each source computes named outputs from rows, each ensemble combines earlier outputs, and `output` is final."""

    output: str
    sources: list[SourceRecord]
    ensembles: list[EnsembleRecord] = field(default_factory=list)
    file_paths: Mapping[str, Path] = field(default_factory=dict)  # of the array files, by file name
    run_summary: RunSummary = field(default_factory=RunSummary)  # empty until the model is read from its run
    update_file_paths: Mapping[str, Path] = field(default_factory=dict)  # by file name; scoring needs none of them

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        """Read and validate the manifest in `directory`, in any format. The array files are not opened."""
        content = read_manifest(directory / "model.json", migrate_model_from_format_1)
        check_model_manifest(content)
        return cls(
            output=content["output"],
            sources=[SourceRecord.deserialize(source) for source in content["sources"]],
            ensembles=[EnsembleRecord.deserialize(ensemble) for ensemble in content["ensembles"]],
            file_paths={name: directory / name for name in content["packs"]},
            run_summary=RunSummary.deserialize(content["about"]),
            update_file_paths={
                name: directory / name for name in content.get("update_files", ()) if (directory / name).exists()
            },
        )

    @classmethod
    def from_members(cls, models: Iterable[Self], output: str) -> Self:
        """Return the union of `models`, with the final `output`. Compatible sources merge, so a row is encoded once."""
        sources: list[SourceRecord] = []
        ensembles: dict[str, EnsembleRecord] = {}
        file_paths: dict[str, Path] = {}
        update_file_paths: dict[str, Path] = {}
        for model in models:
            for source in model.sources:
                for index, existing_source in enumerate(sources):
                    if existing_source.can_merge(source):
                        sources[index] = existing_source.merge(source)
                        break
                else:
                    sources.append(source)
            ensembles |= {ensemble.output: ensemble for ensemble in model.ensembles}
            file_paths |= model.file_paths
            update_file_paths |= model.update_file_paths
        return cls(output, sources, list(ensembles.values()), file_paths, update_file_paths=update_file_paths)

    def write_to_run(self, run: Run) -> None:
        """Create the model directory of `run`, with the manifest and links to the array files."""
        replace(self, run_summary=RunSummary.from_run(run)).write_to_directory(run.model)

    def write_to_directory(self, directory: Path) -> None:
        """Create `directory`, with the manifest and links to the array files."""
        directory.mkdir()
        for name, path in {**self.file_paths, **self.update_file_paths}.items():
            link_or_copy_file(path, directory / name)
        content = {
            "output": self.output,
            "sources": [source.serialize() for source in self.sources],
            "ensembles": [ensemble.serialize() for ensemble in self.ensembles],
            "packs": sorted(self.file_paths),
            "update_files": sorted(self.update_file_paths),
            "about": self.run_summary.serialize(),
        }
        write_manifest(directory / "model.json", content)

    @property
    def requires_history(self) -> bool:
        """Whether scoring replays the stored training rows."""
        return any(source.pipeline.list_history_files() for source in self.sources)

    @property
    def id_columns(self) -> list[str]:
        """The id columns of the first source, as the recipe spells them."""
        return self.sources[0].data["id"]

    def describe_label(self) -> str:
        """Return the label definition of the first source as text."""
        data = self.sources[0].data
        label = data["label"]
        description = label.casefold() if isinstance(label, str) else label["expr"]
        return description if data.get("positive") is None else f"{description} = {data['positive']}"

    def list_feature_state_files(self) -> list[str]:
        """Return the names of the files that summarize data, and may be replaced without a refit."""
        steps = (step for source in self.sources for step in source.pipeline.steps.values())
        return sorted({step.state_file for step in steps if get_step_class(step.kind).has_refreshable_state})

    def list_parameter_files(self) -> list[str]:
        """Return the names of the files with fitted parameters: those of ensembles and of all other steps."""
        names = {step.state_file for source in self.sources for step in source.pipeline.steps.values()}
        names |= {ensemble.state_file for ensemble in self.ensembles}
        return sorted(names.difference(self.list_feature_state_files()))

    def open_profile(self, source: SourceRecord) -> Profile:
        """Open the profile of the columns that `source` reads."""
        return Profile(Pack.open(self.file_paths[source.profile_file]), source.pipeline.raw_columns)
