"""Loads a recipe: the TOML file that declares the data, the features and the models."""

import os
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from zoo.config.ignored_columns import IgnoredColumns
from zoo.config.labels import parse_data_and_labels
from zoo.config.overrides import Overrides, apply_overrides, merge_tables, parse_overrides
from zoo.config.schema import EnsembleSpec, ModelSpec, RecipeTables
from zoo.config.validation import ValidationSpec
from zoo.core.registry import get_registry
from zoo_featurestore.dataset.schema import DataSpec, LabelExpression
from zoo_featurestore.errors import UserError, format_suggestion
from zoo_featurestore.events.schema import FileSetSpec
from zoo_featurestore.features.base import Feature
from zoo_featurestore.features.events import EventsSpec, TableSpec, create_table_features
from zoo_featurestore.features.rowwise import Sql
from zoo_featurestore.labels.schema import JoinedLabelSpec, LabelSpec
from zoo_featurestore.readers import locate
from zoo_featurestore.settings import normalize_name
from zoo_featurestore.sql.expressions import check_deterministic

MAX_RECIPE_BYTES = 1 << 20


@dataclass(frozen=True)
class Recipe:
    """A validated recipe."""

    name: str
    data_directory: Path | str  # a directory or URL, to which the recipe's file names are relative
    tables: Mapping[str, Any]  # the unparsed tables, with the overrides applied
    data: DataSpec
    validation: ValidationSpec
    features: Mapping[str, Feature]
    models: Mapping[str, ModelSpec]
    ensemble: EnsembleSpec | None
    path: Path | None = None
    ignored_features: tuple[str, ...] = ()  # removed because they derive from an ignored column
    labels: LabelSpec | None = None
    events: Mapping[str, EventsSpec] = field(default_factory=dict)

    @classmethod
    def load(cls, recipe: Any, data: str | os.PathLike[str] | None = None, overrides: Overrides = ()) -> Self:
        """Load `recipe`, a file, a built-in's name or a dict, with `overrides` applied.

        Its file names are relative to the directory `data`, or else to the recipe file's directory.
        """
        path = None
        name = "recipe"
        data_directory: Path | str = Path()
        if not isinstance(recipe, Mapping):
            path = Path(recipe)
            name = path.stem
            if path.is_file():
                data_directory = path.parent
            else:
                path = Path(get_registry().get_plugin("recipe", str(recipe), f"There is no file {recipe}"))
            recipe = _read_toml(path)
        if data is not None:
            data_directory = str(data) if locate.is_url(data) else Path(data).expanduser()
        if isinstance(data_directory, Path) and not data_directory.is_dir():
            raise UserError(f"--data {data_directory} is not a directory. Give the directory of the recipe's files.")
        return cls.from_tables(_select_tables(recipe, overrides, data_directory), name, data_directory, path)

    @classmethod
    def from_tables(
        cls, raw_tables: Mapping[str, Any], name: str, data_directory: Path | str, path: Path | None = None
    ) -> Self:
        """Validate `raw_tables`, the content of the recipe `name`. `path` is its file, if it has one."""
        tables = RecipeTables.parse(raw_tables, str(path or name))
        data, labels = parse_data_and_labels(tables)
        logs = _complete_event_tables(tables, data)
        events = {log_name: EventsSpec.parse(table, f"events.{log_name}") for log_name, table in logs.items()}
        features = _parse_features(tables, logs)
        models = {
            model_name: ModelSpec.from_table("model", {"plugin": model_name, **table}, f"models.{model_name}")
            for model_name, table in tables.models.items()
        }
        ensemble = None if tables.ensemble is None else EnsembleSpec.from_table("ensemble", tables.ensemble, "ensemble")
        validation = ValidationSpec.parse(tables.validation, "validation")
        recipe = cls(name, data_directory, raw_tables, data, validation, features, models, ensemble, path)
        recipe = replace(recipe, labels=labels, events=events)._apply_ignore()
        if ensemble:
            for member in ensemble.members:
                recipe.get_model_spec(member, "ensemble.members")
        for key, expression in recipe._iter_expressions():
            try:
                check_deterministic(expression)
            except ValueError as error:
                raise UserError(f"{key}: {error}.") from None
        return recipe

    def get_model_spec(self, name: str, error_location: str) -> ModelSpec:
        """Return the model `name`, or raise a `UserError` that names the recipe key `error_location`."""
        if name not in self.models:
            suggestion = format_suggestion(name, self.models)
            raise UserError(f"{error_location}: the recipe has no model {name!r}. {suggestion}")
        return self.models[name]

    def with_model(self, name: str, overrides: Overrides = ()) -> Self:
        """Return a copy that has the model `name`, added as a plugin with default parameters if absent.

        A key of `overrides` that does not start with a recipe table is a setting of that model.
        """
        known_names = {*self.models, *get_registry().get_registrations("model")}
        if name not in known_names:
            raise UserError(f"There is no model or plugin {name!r}. {format_suggestion(name, known_names)}")
        model_overrides = {}
        recipe_overrides = {}
        for key, value in parse_overrides(overrides).items():
            if "." in key and key.partition(".")[0] in RecipeTables.model_fields:
                recipe_overrides[key] = value
            else:
                model_overrides[key] = value
        tables = merge_tables(self.tables, {"models": {name: {}}})
        tables["models"][name] = apply_overrides(tables["models"][name], model_overrides)
        return self.from_tables(apply_overrides(tables, recipe_overrides), self.name, self.data_directory, self.path)

    def list_input_locations(self) -> list[Any]:
        """Return the files, directories, globs and in-memory tables that the recipe reads."""
        file_sets: list[FileSetSpec] = list(self.events.values())
        file_sets += [table for log in self.events.values() for table in log.tables.values()]
        file_sets += [TableSpec.parse(table, "tables") for table in self.tables.get("tables", {}).values()]
        if isinstance(self.labels, JoinedLabelSpec):
            file_sets.append(self.labels)
        data_locations = [location for location in (self.data.train, self.data.test) if location is not None]
        return [*data_locations, *(name for file_set in file_sets for name in file_set.file)]

    def _apply_ignore(self) -> Self:
        """Return this recipe without the columns in `data.ignore` and without everything derived from them."""
        if not self.data.ignore and not any(log.get("ignore") for log in self.tables.get("events", {}).values()):
            return self
        ignored = IgnoredColumns(self.data.ignore, self.features)
        models = {name: _remove_ignored_inputs(name, model, ignored) for name, model in self.models.items()}
        ensemble = self.ensemble
        if ensemble:
            rules = tuple(rule for rule in ensemble.adjust if not ignored.is_read_by(Sql(expr=rule.when)))
            ensemble = ensemble.model_copy(update={"adjust": rules})
        raw_columns = tuple(name for name in self.data.ignore if name not in self.features)
        return replace(
            self,
            data=self.data.model_copy(update={"ignore": raw_columns}),
            features=ignored.remaining_features,
            models=models,
            ensemble=ensemble,
            ignored_features=tuple(name for name in self.features if name not in ignored.remaining_features),
        )

    def _iter_expressions(self) -> Iterator[tuple[str, str]]:
        """Yield the recipe key and the text of each SQL expression."""
        if self.data.where:
            yield "data.where", self.data.where
        if isinstance(self.data.label, LabelExpression):
            yield "data.label", self.data.label.expr
        for name, table in self.tables.get("events", {}).items():
            if table.get("where"):
                yield f"events.{name}.where", table["where"]
            for column, expression in table.get("computed", {}).items():
                yield f"events.{name}.computed.{column}", expression
        for name, feature in self.features.items():
            if isinstance(feature, Sql):
                yield f"features.{name}", feature.expr
        if self.ensemble:
            for adjustment in self.ensemble.adjust:
                yield "ensemble.adjust", adjustment.when


def _read_toml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise UserError(f"{path} is over {MAX_RECIPE_BYTES:,} bytes, the limit for a recipe. Is it a data file?")
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except UnicodeError:
        raise UserError(f"{path} is not UTF-8 text. Save the recipe as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UserError(f"{path} is not a TOML recipe: {error}. `zoo init` writes one for a data file.") from None


def _select_tables(recipe: Mapping[str, Any], overrides: Overrides, data_directory: Path | str) -> dict[str, Any]:
    """Apply `overrides`, and the `[otherwise]` tables if only their training file exists in `data_directory`."""
    base_tables = {key: table for key, table in recipe.items() if key != "otherwise"}
    tables = apply_overrides(base_tables, overrides)
    training_file = tables["data"].get("train") if isinstance(tables.get("data"), dict) else None
    if "otherwise" in recipe and isinstance(training_file, str) and not locate.has_files(training_file, data_directory):
        fallback_tables = apply_overrides(merge_tables(base_tables, recipe["otherwise"]), overrides)
        if locate.has_files(fallback_tables["data"]["train"], data_directory):
            return fallback_tables
    return tables


def _complete_event_tables(tables: RecipeTables, data: DataSpec) -> dict[str, dict[str, Any]]:
    """Return each `[events]` table with its name and, unless it has a cutoff, the time column and the lag of `data`."""
    defaults = {"row_time": data.time.column} if data.time else {}
    if data.lag_seconds and data.lag:
        defaults["lag"] = data.lag
    return {
        name: {"name": name} | (table if "cutoff" in table else defaults | table)
        for name, table in tables.events.items()
    }


def _parse_features(tables: RecipeTables, logs: Mapping[str, Any]) -> dict[str, Feature]:
    """Return the side tables' features and the declared ones, by normalized name."""
    side_tables = {name: TableSpec.parse(table, f"tables.{name}") for name, table in tables.tables.items()}
    features: dict[str, Feature] = dict(create_table_features(side_tables))
    for name, table in tables.features.items():
        normalized_name = normalize_name(name)
        if not normalized_name or normalized_name in features:
            raise UserError(f"features: the name {name!r} is empty or a duplicate. Names are case-insensitive.")
        features[normalized_name] = _parse_feature(table, logs, f"features.{name}")
    return features


def _parse_feature(table: Mapping[str, Any], logs: Mapping[str, Any], error_location: str) -> Feature:
    feature_class = get_registry().get_plugin("feature kind", table.get("kind"), f"{error_location}.kind")
    params = {key: value for key, value in table.items() if key != "kind"}
    log_name = params.get("events")
    if isinstance(log_name, str):
        if log_name not in logs:
            suggestion = format_suggestion(log_name, logs)
            raise UserError(f"{error_location}.events: the recipe has no table [events.{log_name}]. {suggestion}")
        params["events"] = logs[log_name]
    return feature_class.parse(params, error_location)


def _remove_ignored_inputs(name: str, model: ModelSpec, ignored: IgnoredColumns) -> ModelSpec:
    """Return `model` without the entries of `features`, `exclude` and `sort_by` that name only ignored columns."""
    update: dict[str, Any] = {"exclude": ignored.filter_patterns(model.exclude)}
    if model.features:
        update["features"] = ignored.filter_patterns(model.features)
        if not update["features"]:
            raise UserError(f"models.{name}.features: every entry is in data.ignore, or derives from such a column.")
    if sort_keys := getattr(model.params, "sort_by", ()):
        update["params"] = model.params.model_copy(update={"sort_by": ignored.filter_patterns(sort_keys)})
    return model.model_copy(update=update)
