"""The `--time-limit` and `--choices` options of `run`."""

import tomllib
from pathlib import Path
from typing import Any

from zoo.api.arguments import PathLike
from zoo.artifacts.run import Run
from zoo.autoconfig.recipe_writer import RecipeBuilder
from zoo.workflow.project import Project
from zoo.workspace.output import replace_atomically
from zoo_featurestore.durations import parse_duration
from zoo_featurestore.errors import UserError

CHOICES_FILE_NAME = "choices.toml"
_CHOICE_TABLES = ("models", "ensemble")


def parse_time_limit(time_limit: str | float | None, choices: PathLike | None) -> float | None:
    """Return the seconds in `time_limit`, a duration like "10m" or a number of seconds. It excludes `choices`."""
    if time_limit is None:
        return None
    if choices is not None:
        raise UserError("--choices fixes the members, and --time-limit chooses them. Give one of the two.")
    try:
        seconds = parse_duration(time_limit) if isinstance(time_limit, str) else time_limit
    except UserError as error:
        raise UserError(f"--time-limit: {error}.") from None
    if not seconds > 0:
        raise UserError(f"--time-limit must be positive, got {time_limit!r}.")
    return seconds


def write_choices(project: Project, ensemble_run: Run) -> None:
    """Store the `[models]` and `[ensemble]` tables of `project` in `ensemble_run`."""
    tables = {name: project.recipe.tables[name] for name in _CHOICE_TABLES}
    path = ensemble_run.folder / CHOICES_FILE_NAME
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(RecipeBuilder(tables).format_toml(Path()), "utf-8")
    project.workspace.log_message(f"To reproduce this run without a time limit, pass --choices {path}")


def read_choices(choices: PathLike | None) -> dict[str, Any]:
    """Return the recipe overrides in `choices`, a file that `write_choices` wrote; none if it is None."""
    if choices is None:
        return {}
    expected = f"Give the {CHOICES_FILE_NAME} of a run with --time-limit."
    try:
        tables = tomllib.loads(Path(choices).expanduser().read_text("utf-8-sig"))
    except (OSError, UnicodeError, tomllib.TOMLDecodeError) as error:
        raise UserError(f"--choices {choices} cannot be read as TOML: {error}. {expected}") from None
    if tables.keys() != set(_CHOICE_TABLES):
        raise UserError(f"--choices {choices} must have exactly the tables [models] and [ensemble]. {expected}")
    return tables
