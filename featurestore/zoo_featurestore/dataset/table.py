"""The training rows as dictionary-encoded columns. A row's position never changes."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from zoo_featurestore.columns.column import Column, ColumnWriter, open_columns, repartition_values
from zoo_featurestore.columns.dictionary import Dictionary
from zoo_featurestore.dataset import table_checks
from zoo_featurestore.dataset.constant_columns import check_fixed_values, describe_fixed_values
from zoo_featurestore.dataset.maturity import (
    assess_maturity,
    describe_maturity,
    find_log_end,
    iter_row_times,
    read_selected_chunks,
)
from zoo_featurestore.dataset.metadata import RowCounts, TableMetadata
from zoo_featurestore.dataset.parsed_files import (
    ID_HASH,
    LABEL,
    WEIGHT,
    ColumnFiles,
    FileParser,
    ParsedFile,
    hash_ids,
    read_reencoded_chunks,
)
from zoo_featurestore.dataset.schema import DataSpec
from zoo_featurestore.dataset.shards import write_weighted_table
from zoo_featurestore.dataset.test_rows import TestRows, compute_partition_sizes
from zoo_featurestore.errors import UserError
from zoo_featurestore.events.log import EventLog
from zoo_featurestore.readers import locate, times
from zoo_featurestore.readers.source import Source
from zoo_featurestore.runtime.context import Runtime
from zoo_featurestore.settings import normalize_name
from zoo_featurestore.storage.array_file import PackWriter
from zoo_featurestore.storage.cache import Cache, compute_content_key

__all__ = ["ID_HASH", "LABEL", "WEIGHT", "Table", "hash_ids"]


class Table:
    """The training rows of `spec`, whose paths are relative to `data_directory`.

    The constructor reads only the files' headers. The rows are parsed into `cache` on first use. Of the names that
    features and models use, `referenced_names`, those that are columns are stored besides the default columns.
    Nothing but `test_rows`, `digests` and `notes` depends on the test files. With a horizon, the table has only the
    mature rows; unless `spec.origin` is set, the end of the point-in-time `event_logs` is the end of the data.
    """

    def __init__(
        self,
        spec: DataSpec,
        data_directory: Path | str,
        referenced_names: Collection[str],
        cache: Cache,
        runtime: Runtime,
        event_logs: Sequence[EventLog] = (),
    ) -> None:
        role_columns = {*spec.outcome_columns, *map(normalize_name, spec.id), *filter(None, [spec.weight, spec.group])}
        role_columns.update(spec.entity)
        expected = {*_list_declared_columns(spec), *role_columns, *referenced_names}
        sources = locate.open_sources(spec.train, data_directory, spec, expected, "data.train")
        if inferred_keys := sources[0].infer_recipe_keys():
            spec = spec.model_copy(update=inferred_keys)
            sources = locate.open_sources(spec.train, data_directory, spec, sources[0].columns, "data.train")
        self.spec = spec
        self.data_directory = data_directory
        self.cache = cache
        self.runtime = runtime
        self.training_sources = sources
        self._event_logs = event_logs if spec.horizon_seconds and not spec.origin else ()

        first = sources[0]
        declared = _list_declared_columns(spec)
        time_columns = [spec.time.column] if spec.time else []
        first.get_column_indices(sorted({*declared, *spec.outcome_columns, *spec.ignore, *spec.entity}))
        for source in sources[1:]:
            source.get_column_indices([*spec.outcome_columns, *time_columns])
        candidates = set(declared)
        if spec.categorical is None:
            candidates |= {name for name in first.columns if name and not name.startswith("unnamed:_")} - role_columns
        candidates -= {*spec.ignore, *spec.outcome_columns}
        referenced_columns = set(referenced_names).intersection(first.columns).difference(spec.outcome_columns)
        input_columns = {*candidates, *referenced_columns, *time_columns}
        default_columns = (name for name in candidates if spec.get_column_type(name) != "time")
        self.default_columns = sorted(default_columns, key=locate.get_natural_sort_key)
        grouping_columns = {*filter(None, [spec.group]), *spec.entity}
        self.column_names = sorted({*input_columns, *grouping_columns}, key=locate.get_natural_sort_key)
        self.headers = dict(zip(first.columns, map(str.strip, first.header), strict=True))
        if not self.column_names:
            raise UserError(f"{first.name} has no column to learn from, beside the label and the ids.")
        self._parser = FileParser(spec, self.column_names, self.column_names, True, cache, runtime)

        test_columns = [name for name in self.column_names if name in input_columns]  # the group may be absent
        self.test_sources = self._open_test_sources([name for name in test_columns if name not in spec.fixed])
        test_parser = FileParser(spec, self.column_names, test_columns, False, cache, runtime)
        self.test_rows = TestRows(self, self.test_sources, test_parser) if self.test_sources else None

    def _open_test_sources(self, required_columns: Sequence[str]) -> list[Source]:
        location = self.spec.test
        if location is None:
            return []
        if isinstance(location, str | Path) and not locate.has_files(location, self.data_directory):
            return []
        expected = {*self.column_names, *map(normalize_name, self.spec.id)}
        sources = locate.open_sources(
            location, self.data_directory, self.spec, expected, "data.test", keep_empty_rows=True
        )
        for source in sources:
            source.get_column_indices(required_columns)
        return sources

    @cached_property
    def training_digests(self) -> list[str]:
        """The content digest of each training file."""
        return [source.compute_digest() for source in self.training_sources]

    @property
    def digests(self) -> list[str]:
        """The content digests of the training files, then of the test files."""
        return [*self.training_digests, *(self.test_rows.digests if self.test_rows else ())]

    @cached_property
    def key(self) -> str:
        """The cache key of the training rows."""
        file_keys = list(map(self._parser.compute_key, self.training_digests))
        key = compute_content_key("table", file_keys, self.spec.last_periods)
        if not self.spec.checks_maturity:
            return key
        log_keys = [log.cache_key for log in self._event_logs]
        return compute_content_key(key, self.spec.horizon_seconds, self.spec.parse_origin(), log_keys)

    @property
    def origin(self) -> int | None:
        """The time of the fit in seconds since 1970, or None if the spec has neither a horizon nor an origin."""
        return self.metadata.maturity.origin if self.metadata.maturity else None

    @cached_property
    def files(self) -> ColumnFiles:
        """The stored training partitions."""
        write: Callable[[PackWriter, PackWriter], None] = self._write_rows
        if self.spec.weight or self.spec.trials:
            write = partial(write_weighted_table, self._write_rows, self.spec, self.cache.temporary_directory)
        return ColumnFiles(*self.cache.get_or_build(self.key, write, "state", "rows"))

    @cached_property
    def columns(self) -> dict[str, Column]:
        """The stored columns, by name, including `LABEL` and, where they exist, `WEIGHT` and `ID_HASH`."""
        columns = open_columns(*self.files)
        check_fixed_values(self.spec, columns)
        return columns

    @cached_property
    def metadata(self) -> TableMetadata:
        """The row counts and the warnings of the training rows."""
        return TableMetadata.deserialize(self.files.state.meta)

    @property
    def notes(self) -> list[str]:
        """Messages about skipped rows, repeated ids and a missing test file."""
        summaries = [self.metadata, self.test_rows.metadata] if self.test_rows else [self.metadata]
        counts = sum((summary.parsed_counts for summary in summaries), RowCounts())
        notes = list(table_checks.describe_skipped_rows(counts, self.spec))
        notes += describe_fixed_values(self.spec)
        if self.metadata.maturity:
            notes.append(describe_maturity(self.metadata.maturity, self.spec))
        notes += [warning for summary in summaries for warning in summary.warnings]
        if self.spec.test is not None and not self.test_sources:
            notes.append(f"There is no file {self.spec.test} to score (data.test).")
        return notes

    @property
    def periods(self) -> dict[int, tuple[int, int]]:
        """The number of training rows and of positive rows in each period, in time order."""
        return {counts.period: (counts.row_count, counts.positive_count) for counts in self.metadata.periods}

    @cached_property
    def partition_sizes(self) -> list[int]:
        """The number of rows in each training partition."""
        return compute_partition_sizes(self.metadata.row_count)

    @property
    def training_partition_count(self) -> int:
        """The number of training partitions."""
        return len(self.partition_sizes)

    def _write_rows(self, state: PackWriter, rows: PackWriter) -> None:
        spec = self.spec
        all_files = self._parser.parse_files(self.training_sources, self.training_digests)
        parsed_files = table_checks.select_nonempty_files(all_files, spec)
        maturity = None
        last_time = None
        if spec.checks_maturity:
            maturity = assess_maturity(all_files, spec, find_log_end(self._event_logs))
            last_time = maturity.origin - spec.horizon_seconds
        all_periods = table_checks.count_periods(table_checks.iter_periods(parsed_files, spec.time, last_time))
        periods = all_periods[-spec.last_periods :] if spec.last_periods else all_periods
        table_checks.check_both_classes(periods, self.training_sources[0].name)
        first_period = periods[0].period if len(periods) < len(all_periods) else None
        writer = ColumnWriter(state, rows)
        names = parsed_files[0].list_columns()
        for name in self.runtime.progress.track_items("encoding columns", names, len(names)):
            self._write_column(name, parsed_files, first_period, last_time, writer)
        checks_ids = spec.id and not spec.trials and set(map(normalize_name, spec.id)) != set(spec.entity)
        metadata = TableMetadata(
            row_count=sum(counts.row_count for counts in periods),
            parsed_counts=sum((parsed_file.counts for parsed_file in all_files), RowCounts()),
            warnings=table_checks.describe_repeated_ids(parsed_files[0], "training") if checks_ids else (),
            periods=tuple(periods),
            maturity=maturity,
        )
        state.meta |= metadata.serialize()
        state.meta["headers"] = {name: self.headers[name] for name in self.column_names}

    def _write_column(
        self,
        name: str,
        parsed_files: Sequence[ParsedFile],
        first_period: int | None,
        last_time: int | None,
        writer: ColumnWriter,
    ) -> None:
        """Write the column `name` of `parsed_files`, without the rows before `first_period` or after `last_time`."""
        dictionary = Dictionary()
        chunks = read_reencoded_chunks(name, parsed_files, dictionary.add)
        if last_time is not None:
            row_masks = self._iter_row_masks(parsed_files, first_period, last_time)
            chunks = read_selected_chunks(name, parsed_files, row_masks, dictionary.add)
        elif first_period is not None:
            masks = (periods >= first_period for periods, _ in table_checks.iter_periods(parsed_files, self.spec.time))
            chunks = (chunk[mask] for chunk, mask in zip(chunks, masks, strict=True))
        for values in repartition_values(chunks):
            writer.add(name, values)
        if parsed_files[0].get_column(name).type in ("level", "multi"):
            writer.dictionaries[name] = dictionary
        writer.flush()

    def _iter_row_masks(
        self, parsed_files: Sequence[ParsedFile], first_period: int | None, last_time: int
    ) -> Iterator[np.ndarray]:
        assert self.spec.time
        for seconds in iter_row_times(parsed_files, self.spec):
            mask = seconds <= last_time
            if first_period is not None:
                mask &= times.compute_periods(seconds, self.spec.time.period) >= first_period
            yield mask


def _list_declared_columns(spec: DataSpec) -> set[str]:
    return {*spec.numeric, *spec.multi, *(spec.categorical or ()), *([spec.time.column] if spec.time else ())}
