"""One command's state on a cluster, and the pickling of references to it.

A workspace or a project holds locks and open files, so it is never pickled. A task carries a reference instead, and
the worker substitutes its own instance, opened on shared storage.
"""

import io
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import cloudpickle

from zoo.config.options import Options
from zoo.config.recipe import Recipe
from zoo.workflow.fits import FitStore
from zoo.workflow.project import Project
from zoo.workspace.session import Workspace
from zoo_featurestore.readers import locate


@dataclass(frozen=True)
class RecipeSpec:
    """The picklable form of a recipe: its TOML `tables`, its `name`, and the `directory` of its files."""

    tables: Mapping[str, Any]
    name: str
    directory: Any

    @classmethod
    def from_recipe(cls, recipe: Recipe) -> Self:
        """Describe `recipe` independently of the working directory."""
        return cls(recipe.tables, recipe.name, locate.resolve_location(recipe.data_directory))

    def parse_recipe(self) -> Recipe:
        """Invert `from_recipe`."""
        return Recipe.from_tables(self.tables, self.name, self.directory)


@dataclass(frozen=True)
class SessionSpec:
    """Tells a worker how to open the command `session_id`. A scoring command has no `recipe`."""

    session_id: str
    options: Options
    recipe: RecipeSpec | None


@dataclass(frozen=True)
class _Reference:
    kind: Literal["workspace", "project", "fits"]
    variant: RecipeSpec | None = None  # a tuning trial's recipe; None for the command's own


@dataclass(frozen=True)
class Session:
    """The `workspace` and `project` that one process has opened for `spec`."""

    spec: SessionSpec
    workspace: Workspace
    project: Project | None

    def serialize(self, value: object) -> bytes:
        """Pickle `value`, replacing each workspace, project and fit store in it by a reference."""
        buffer = io.BytesIO()
        pickler = cloudpickle.Pickler(buffer)
        pickler.persistent_id = self._create_reference
        pickler.dump(value)
        return buffer.getvalue()

    def deserialize(self, payload: bytes) -> Any:
        """Invert `serialize`, resolving the references to this process's instances."""
        unpickler = pickle.Unpickler(io.BytesIO(payload))
        unpickler.persistent_load = self._resolve_reference  # type: ignore[method-assign,assignment]
        return unpickler.load()

    def _create_reference(self, value: object) -> _Reference | None:
        if isinstance(value, Workspace):
            return _Reference("workspace")
        if not isinstance(value, Project | FitStore):
            return None
        assert self.project is not None
        variant = None if value.recipe is self.project.recipe else RecipeSpec.from_recipe(value.recipe)
        return _Reference("project" if isinstance(value, Project) else "fits", variant)

    def _resolve_reference(self, reference: _Reference) -> Workspace | Project | FitStore:
        if reference.kind == "workspace":
            return self.workspace
        project = self.project
        assert project is not None
        if reference.variant is not None:
            project = Project(reference.variant.parse_recipe(), self.workspace, base=project)
        return project if reference.kind == "project" else project.fits
