"""The schema of a recipe's top level, and of its `[models]` and `[ensemble]` tables."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field

from zoo.core.registry import Role, get_registry
from zoo_featurestore.errors import UserError, format_suggestion
from zoo_featurestore.readers.schema import Expression
from zoo_featurestore.settings import Names, OneOrMany, Settings


class RecipeTables(Settings):
    """The top-level tables of a recipe, before their content is validated."""

    data: dict[str, Any]
    labels: dict[str, Any] | None = None
    validation: dict[str, Any] = {}
    tables: dict[str, dict[str, Any]] = {}
    events: dict[str, dict[str, Any]] = {}
    features: dict[str, dict[str, Any]] = {}
    models: dict[str, dict[str, Any]] = {}
    ensemble: dict[str, Any] | None = None


class PluginSpec(Settings):
    """A table that names a `plugin`. Keys that are not fields of this class are the plugin's `params`."""

    plugin: str
    params: Any = None

    @classmethod
    def from_table(cls, role: Role, table: Mapping[str, Any], error_location: str) -> Self:
        """Parse `table` for a plugin of `role`. `error_location` is the recipe key that errors name."""
        params_class = get_registry().get_plugin(role, table.get("plugin"), f"{error_location}.plugin").Params
        spec_keys = cls.model_fields.keys() - {"params"}
        known_keys = spec_keys | params_class.model_fields.keys()
        if unknown_keys := [key for key in table if key not in known_keys]:
            suggestion = format_suggestion(unknown_keys[0], known_keys)
            raise UserError(f"{error_location}: unknown key {unknown_keys[0]!r}. {suggestion}")
        spec_values = {key: value for key, value in table.items() if key in spec_keys}
        param_values = {key: value for key, value in table.items() if key not in spec_keys}
        params = params_class.parse(param_values, error_location)
        return cls.parse(spec_values | {"params": params}, error_location)


class FeatureSelection(Settings):
    """Restricts a model to the `top` columns of the model `by`."""

    by: str = Field(description="The model whose importances choose the columns.")
    top: int = Field(ge=1)


class ModelSpec(PluginSpec):
    """One `[models.NAME]` table."""

    features: Names | None = Field(None, description="Names or globs; by default every column and feature.")
    exclude: Names = ()
    select: FeatureSelection | None = None
    seeds: int = Field(1, ge=1, le=100, description="Average this many fits, in logit space.")
    refit_seeds: int | None = Field(None, ge=1, le=100, description="Replaces `seeds` in the refit on all rows.")
    keep_negatives: float = Field(1.0, gt=0, le=1, description="Train on this share of the negatives.")


class Adjustment(Settings):
    """Multiplies the ensemble's probability by `factor` in the rows where the SQL expression `when` is true."""

    when: Expression
    factor: float = Field(gt=0)


class EnsembleSpec(PluginSpec):
    """The `[ensemble]` table."""

    members: OneOrMany[str] = ()
    adjust: tuple[Adjustment, ...] = ()
