"""Profiles the side tables of `--table`, and writes their recipe tables."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Self

from zoo.autoconfig import screening
from zoo.autoconfig.column_types import ColumnProfile, profile_columns
from zoo.autoconfig.declarations import declare_types, extend_column_list, make_feature_name
from zoo.autoconfig.invalid_cells import TypedColumn, report_invalid_cells
from zoo.autoconfig.recipe_writer import KeyPath, RecipeBuilder
from zoo.autoconfig.sampling import Sample, draw_sample
from zoo.autoconfig.task import SideTableOption
from zoo_featurestore.errors import UserError, format_suggestion
from zoo_featurestore.readers import raw_batch
from zoo_featurestore.readers.schema import FileSpec, TimeSpec
from zoo_featurestore.settings import normalize_name

MUTABLE_REASON = "its name suggests a value that is overwritten after the event, which would leak the future"


@dataclass(frozen=True)
class SideTableProfile:
    """The sampled side table of `option`. `name` is that of its recipe table."""

    name: str
    option: SideTableOption
    sample: Sample
    columns: Mapping[str, ColumnProfile]  # without the key

    @classmethod
    def from_option(cls, option: SideTableOption, reserved_names: Collection[str]) -> Self:
        """Sample the table of `option`, and name it after its file, unlike any of `reserved_names`."""
        sample = draw_sample(option.location, FileSpec(), option.key)
        sample.sources[0].get_column_indices(option.key)
        columns = profile_columns(sample, lambda name: TimeSpec(column=name))
        stem = PurePosixPath(str(option.location)).name.partition(".")[0]
        name = normalize_name(make_feature_name("{}", stem)) or "table"
        while name in reserved_names:
            name += "_"
        return cls(name, option, sample, {key: column for key, column in columns.items() if key not in option.key})

    def check_key(self, available_names: Collection[str], file_name: str) -> None:
        """Raise `UserError` unless the key is among `available_names`, the columns of the file `file_name`."""
        for key in self.option.key:
            if key not in available_names:
                suggestion = format_suggestion(key, available_names)
                raise UserError(f"--table-key: {file_name} has no column {key!r}. {suggestion}")

    def write_table(
        self, builder: RecipeBuilder, parent: KeyPath, columns: Sequence[ColumnProfile], key_names: Collection[str] = ()
    ) -> None:
        """Write this table with `columns` under `parent`. Those in `key_names` are categories, whatever they hold."""
        path = (*parent, self.name)
        builder.set_value(*path, "file", value=self.option.location)
        builder.set_value(*path, "key", value=[self.sample.get_header(key) for key in self.option.key])
        extend_column_list(builder, (*path, "columns"), columns)
        numeric = [column for column in columns if column.column_type == "number" and column.name not in key_names]
        declare_types(builder, path, numeric, self.sample)
        report_invalid_cells(builder, path, self.sample, map(TypedColumn, numeric), raw_batch.iter_raw_batches)


def profile_side_tables(options: Sequence[SideTableOption]) -> list[SideTableProfile]:
    """Return the profile of each of `options`, with distinct names."""
    tables: list[SideTableProfile] = []
    for option in options:
        tables.append(SideTableProfile.from_option(option, [table.name for table in tables]))
    return tables


def write_row_tables(
    builder: RecipeBuilder,
    tables: Sequence[SideTableProfile],
    row_columns: Collection[str],
    find_leaking_columns: Callable[[SideTableProfile], Collection[str]] = lambda _: (),
) -> list[ColumnProfile]:
    """Write `tables` as joins to rows that have `row_columns`, and return the columns that they add.

    Those that `find_leaking_columns` gives for a table are excluded, unless the user has listed them.
    """
    added: list[ColumnProfile] = []
    for table in tables:
        reserved_names = {*row_columns, *(column.name for column in added)}
        columns = []
        for column in table.columns.values():
            if reason := _find_exclusion_reason(column, table, reserved_names):
                builder.add_note("data", text=f"Excluded {column.header!r} of the table {table.name!r}: {reason}.")
            else:
                columns.append(column)
        if not columns:
            raise UserError(" ".join([f"--table {table.option.location} has no column to learn from.", *builder.notes]))
        columns = _exclude_leaking_columns(builder, table, columns, find_leaking_columns(table))
        if not columns:
            continue
        table.write_table(builder, ("tables",), columns)
        headers = ", ".join(repr(column.header) for column in columns)
        builder.add_note("data", text=f"Every row gets {headers} of the table {table.name!r} as they are now.")
        comment = "Joined to the rows as it is now. Remove any column that changes over time: it would leak the future."
        builder.comments.setdefault(("tables", table.name), []).append(comment)
        added += columns
    return added


def _exclude_leaking_columns(
    builder: RecipeBuilder, table: SideTableProfile, columns: Sequence[ColumnProfile], leaking_names: Collection[str]
) -> list[ColumnProfile]:
    listed = builder.get_value("tables", table.name, "columns", default=())
    excluded_names = set(leaking_names).difference(map(normalize_name, [listed] if isinstance(listed, str) else listed))
    if headers := [repr(column.header) for column in columns if column.name in excluded_names]:
        builder.add_note(
            "data",
            text=f"Excluded {', '.join(headers)} of the table {table.name!r}: each reveals the later events of past "
            "snapshots, as a value computed at the time of the export does. If one never changes, list the columns to "
            f"join with --set tables.{table.name}.columns=...",
        )
    return [column for column in columns if column.name not in excluded_names]


def _find_exclusion_reason(
    column: ColumnProfile, table: SideTableProfile, reserved_names: Collection[str]
) -> str | None:
    if column.name in reserved_names:
        return "the rows have a column of that name"
    if column.column_type in ("time", "multi"):
        return "a side table adds only categories and numbers"
    if column.naming.is_mutable_state:
        return MUTABLE_REASON
    if screening.is_row_id(column, len(table.sample), table.sample.is_complete):
        return "it only identifies the line"
    return screening.find_unusable_reason(column)
