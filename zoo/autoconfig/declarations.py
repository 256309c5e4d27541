"""Writes the inferred column types of a file into its recipe table."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import pyarrow.compute as pc

from zoo.autoconfig.column_types import ColumnProfile
from zoo.autoconfig.recipe_writer import KeyPath, RecipeBuilder
from zoo.autoconfig.sampling import Sample
from zoo_featurestore.readers import locate
from zoo_featurestore.settings import normalize_name


def declare_types(builder: RecipeBuilder, path: KeyPath, columns: Sequence[ColumnProfile], sample: Sample) -> None:
    """Write `numeric` and `multi` for `columns` at `path`, and `decimal` if the first lines of `sample` lack it."""
    numeric = [column for column in columns if column.column_type == "number"]
    extend_column_list(builder, (*path, "numeric"), numeric)
    declared = builder.get_value(*path, "multi", default={})
    declared_names = set(map(normalize_name, declared))
    multi = [column for column in columns if column.column_type == "multi" and column.name not in declared_names]
    builder.set_value(*path, "multi", value=declared | {column.header: column.list_separator for column in multi})
    if not any(pc.any(pc.match_substring(column.distinct_texts, ",")).as_py() for column in numeric):
        return
    source = sample.sources[0]
    spec = source.spec.model_copy(update={"numeric": tuple(column.name for column in numeric)})
    if not (source.path and locate.open_sources(source.path, Path(), spec, sample.columns)[0].decimal):
        builder.set_value(*path, "decimal", value=numeric[0].decimal)


def extend_column_list(builder: RecipeBuilder, path: KeyPath, columns: Iterable[ColumnProfile]) -> None:
    """Write the headers of `columns` as the list at `path`, followed by any other names that the user has put there."""
    declared = builder.get_value(*path, default=[])
    headers = {column.name: column.header for column in columns}
    for header in [declared] if isinstance(declared, str) else declared:
        headers.setdefault(normalize_name(header), header)
    builder.set_value(*path, value=list(headers.values()))


def make_feature_name(template: str, column_name: str) -> str:
    """Return `template` with `{}` replaced by `column_name`, reduced to letters, digits and underscores."""
    return template.format(re.sub(r"\W+", "_", column_name).strip("_"))
