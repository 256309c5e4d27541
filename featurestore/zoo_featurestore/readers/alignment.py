"""Gives all parts of a data set one schema: the union of their columns and their partition keys."""

from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass

import pyarrow as pa

from zoo_featurestore.errors import UserError
from zoo_featurestore.readers.schema import FileSpec
from zoo_featurestore.readers.source import Batch, Source
from zoo_featurestore.settings import normalize_name
from zoo_featurestore.storage.cache import compute_content_key


@dataclass(frozen=True)
class UnionColumn:
    """A column of the union schema: its `header` as first written, and its Arrow `type` in that part."""

    header: str
    type: pa.DataType


class AlignedSource(Source):
    """A `part` with the columns of `schema`: its stored columns, its partition keys, and nulls for the others.

    `cooccurring_columns` maps each column to those that occur together with it in some part.
    """

    def __init__(
        self, part: Source, schema: Mapping[str, UnionColumn], cooccurring_columns: Mapping[str, Set[str]] | None = None
    ) -> None:
        self.part = part
        self._cooccurring_columns = cooccurring_columns or {}
        self._schema = schema
        self._partition_columns = _get_partition_columns(part)
        super().__init__(part.name, [column.header for column in schema.values()], part.spec)
        self.columns = list(schema)
        self.file = part.file
        self.path = part.path
        self.decimal = part.decimal
        self.has_implicit_row_ids = part.has_implicit_row_ids
        self.is_line_based = part.is_line_based
        self.is_pandas = part.is_pandas
        self.keep_empty_rows = part.keep_empty_rows
        self.partition_values = part.partition_values
        self.absent_columns = frozenset(schema.keys() - {*part.columns, *self._partition_columns})

    @classmethod
    def with_schema_of(cls, reference: Source, part: Source) -> AlignedSource:
        """Return `part` with the columns of `reference`."""
        return cls(part, _get_schema(reference))

    def get_column_type(self, column: str) -> pa.DataType:
        """Return the type of `column` in the first part that has it."""
        return self._schema[column].type

    def get_column_indices(self, requested_columns: Collection[str]) -> dict[str, int]:
        """Return the index of each of `requested_columns`. Raise `UserError` if the part lacks a required one."""
        if absent := sorted(self.absent_columns & _get_required_columns(self.spec) & set(requested_columns)):
            raise UserError(
                f"{self.name} has no column {absent[0]!r}, which the other parts have and every row needs. "
                "Add the column, or exclude the file with a glob."
            )
        return super().get_column_indices(requested_columns)

    def _refuse_renamed_columns(self, requested_columns: Collection[str]) -> None:
        """Refuse to score a column as missing if the part has an unused one that never occurs together with it."""
        unused_columns = set(self.part.columns) - {"", *requested_columns, *_get_required_columns(self.spec)}
        for column in sorted(self.absent_columns.intersection(requested_columns, self._cooccurring_columns)):
            if substitutes := sorted(unused_columns - self._cooccurring_columns[column]):
                raise UserError(
                    f"{self.name} has no column {column!r}, which the other parts have, and has {substitutes[0]!r} "
                    "instead. Rename the column, or add an empty one if its values are missing."
                )

    def locate_row(self, row: int) -> str:
        """Return the location of `row` in the part."""
        return self.part.locate_row(row)

    def compute_digest(self) -> str:
        """Return a digest of the part's content and its partition values."""
        digest = self.part.compute_digest()
        return compute_content_key(digest, self._partition_columns) if self._partition_columns else digest

    def iter_batches(self, requested_columns: Collection[str]) -> Iterator[Batch]:
        """Yield the columns in `requested_columns`. No batch is empty."""
        self.get_column_indices(requested_columns)
        if self.keep_empty_rows:  # rows to score
            self._refuse_renamed_columns(requested_columns)
        part_columns = set(self.part.columns)
        # One stored column is always read, for the row count.
        stored = [column for column in requested_columns if column in part_columns] or [
            next(filter(None, self.part.columns))
        ]
        for batch in self.part.iter_batches(stored):
            row_count = len(batch[stored[0]])
            yield {
                name: batch[name] if name in batch else self._fill_column(name, row_count) for name in requested_columns
            }
        self.empty_row_count = self.part.empty_row_count

    def _fill_column(self, column: str, row_count: int) -> pa.Array:
        if column in self._partition_columns:
            return pa.repeat(self._partition_columns[column] or "", row_count)
        column_type = self._schema[column].type
        return pa.repeat("", row_count) if column_type == pa.string() else pa.nulls(row_count, column_type)


def align_parts(parts: Sequence[Source], check_related: bool = True) -> list[Source]:
    """Return `parts` with the same columns. With `check_related`, refuse a part that shares too few with the rest."""
    first = parts[0]
    if all(part.columns == first.columns and not part.partition_values for part in parts):
        return list(parts)
    if check_related:
        _refuse_unrelated_parts(parts)
    schema: dict[str, UnionColumn] = {}
    for part in parts:
        for column, header in zip(part.columns, part.header, strict=True):
            if column not in schema or (column and pa.types.is_null(schema[column].type)):
                schema[column] = UnionColumn(header, part.get_column_type(column))
    for part in parts:
        for key in part.partition_values:
            schema.setdefault(_normalize_key(key, part.spec), UnionColumn(key, pa.string()))
    cooccurring_columns = _find_cooccurring_columns(parts)
    return [AlignedSource(part, schema, cooccurring_columns) for part in parts]


def _find_cooccurring_columns(parts: Sequence[Source]) -> dict[str, set[str]]:
    """Return, for each column that only some of `parts` store, all columns of those parts."""
    column_sets = {frozenset(part.columns) for part in parts}
    common_columns = frozenset.intersection(*column_sets)
    cooccurring_columns: dict[str, set[str]] = {}
    for columns in column_sets:
        for column in columns - common_columns:
            cooccurring_columns.setdefault(column, set()).update(columns)
    return cooccurring_columns


def add_null_struct_fields(source: Source, expected: Collection[str]) -> Source:
    """Return `source` with the `expected` fields of each struct that is null in every row, and so has no schema."""
    fields = [name for name in expected if "." in name and name not in source.columns]
    if not fields:
        return source
    schema = _get_schema(source)
    prefixes = tuple(f"{name}." for name, column in schema.items() if pa.types.is_null(column.type))
    null_fields = {name: UnionColumn(name, pa.string()) for name in sorted(fields) if name.startswith(prefixes)}
    return AlignedSource(source, schema | null_fields) if null_fields else source


def _get_schema(source: Source) -> dict[str, UnionColumn]:
    names = zip(source.columns, source.header, strict=True)
    return {column: UnionColumn(header, source.get_column_type(column)) for column, header in names}


def _normalize_key(key: str, spec: FileSpec) -> str:
    return spec.aliases.get(normalize_name(key), normalize_name(key))


def _get_partition_columns(part: Source) -> dict[str, str | None]:
    """Return the partition values by column. A column stored in the file takes precedence over a key of its name."""
    values = {_normalize_key(key, part.spec): value for key, value in part.partition_values.items()}
    return {column: value for column, value in values.items() if column not in part.columns}


def _get_required_columns(spec: FileSpec) -> set[str]:
    """Return the columns for which a missing value is never a valid substitute, in any subclass of `FileSpec`."""
    names = [spec.time.column] if spec.time else []
    for attribute in ("label_columns", "id", "key", "group", "action"):
        value = getattr(spec, attribute, None) or ()
        names += [value] if isinstance(value, str) else value
    return set(map(normalize_name, names))


def _refuse_unrelated_parts(parts: Sequence[Source]) -> None:
    """Refuse a file that would become rows of missing values, such as a sample submission among the parts.

    Among the columns that can be features, a part must share with the widest part more than half of its own
    and more than a third of the widest part's.
    """
    excluded = {"", *_get_required_columns(parts[0].spec)}
    widest = max(parts, key=lambda part: len(set(part.columns) - excluded))
    widest_columns = set(widest.columns) - excluded
    for part in parts:
        columns = set(part.columns) - excluded
        shared_count = len(columns & widest_columns)
        is_related = 2 * shared_count > len(columns) and 3 * shared_count > len(widest_columns)
        if columns != widest_columns and not is_related:
            raise UserError(
                f"{part.name} and {widest.name} share too few columns to be parts of one table: "
                f"{_format_header(part)} against {_format_header(widest)}. "
                "Move the unrelated file, select the parts with a glob, or map renamed columns with aliases."
            )


def _format_header(part: Source) -> str:
    names = [name[:40] for name in part.columns[:8]]
    return str(names if len(part.columns) <= 8 else [*names, "..."])
