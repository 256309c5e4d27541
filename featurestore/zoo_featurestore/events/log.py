"""An event log: its files, parsed once into cached records in file order."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np

from zoo_featurestore.events import zones
from zoo_featurestore.events.cleaning import iter_clean_records
from zoo_featurestore.events.ingestion import EVENT_COUNTS_PREFIX, IngestionCounts, ingest_log
from zoo_featurestore.events.log_schema import EventCodebook, EventLogSchema
from zoo_featurestore.events.parsing import EventFiles
from zoo_featurestore.events.schema import EventsSpec
from zoo_featurestore.events.side_table import materialize_side_table, open_table_sources
from zoo_featurestore.readers.schema import TimeSpec
from zoo_featurestore.readers.source import Source
from zoo_featurestore.runtime.context import Runtime
from zoo_featurestore.runtime.threads import read_ahead
from zoo_featurestore.storage.array_file import Pack, PackWriter
from zoo_featurestore.storage.cache import Cache, compute_code_version, compute_content_key

_digests_by_cache: WeakKeyDictionary[Cache, dict[str, list[str]]] = WeakKeyDictionary()


class ParsedLog(ABC):
    """The events of `spec` as records: joined to the side tables, with the computed columns, and filtered."""

    def __init__(self, spec: EventsSpec, cache: Cache, runtime: Runtime) -> None:
        self.spec = spec
        self.stored_schema: EventLogSchema | None = None  # of the version in a model, if this log replaces it
        self.cache = cache
        self.runtime = runtime

    @property
    def sources(self) -> list[Source]:
        """The opened files, if the log is read from any."""
        return []

    @property
    @abstractmethod
    def cache_key(self) -> str:
        """The content key of the parsed log."""

    @abstractmethod
    def write_files(self, state: PackWriter, record_file: PackWriter) -> None:
        """Write the records to `record_file`, and their codebook and event counts to `state`."""

    def load_codebook(self) -> EventCodebook:
        """Return the log's schema, action slots and dictionaries."""
        state, _ = self._materialize_files()
        return EventCodebook(state)

    def load_schema(self) -> EventLogSchema:
        """Return the log's schema."""
        return self.load_codebook().schema

    def load_counts(self) -> IngestionCounts:
        """Return the numbers of events that `where` excluded, and that matched no line of a side table."""
        return IngestionCounts.from_state(self.load_codebook().state)

    def read_event_counts(self, column: str) -> np.ndarray:
        """Return the number of events with each code of the categorical `column`."""
        codebook = self.load_codebook()
        codebook.schema.get_field(column)
        return codebook.state[EVENT_COUNTS_PREFIX + column]

    def iter_records(self) -> Iterator[np.ndarray]:
        """Yield the cleaned records as int32 (events, fields) chunks, in file order."""
        state, record_file = self._materialize_files()
        chunks = iter_clean_records(self.spec, state, record_file)
        for records in read_ahead(chunks) if self.runtime.executor.thread_count > 1 else chunks:
            self.runtime.progress.check_cancelled()
            yield records

    def _materialize_files(self) -> tuple[Pack, ...]:
        return self.cache.get_or_build(self.cache_key, self.write_files, "state", "rows")


class EventLog(ParsedLog):
    """The log that `spec` describes, with paths relative to `directory`.

    Construction reads only the headers; the events are parsed into `cache` on first use. `row_time_spec` is the time
    column of the rows that will be compared with the events, if there are such rows.
    """

    def __init__(
        self,
        spec: EventsSpec,
        directory: Path | str,
        cache: Cache,
        runtime: Runtime,
        row_time_spec: TimeSpec | None = None,
    ) -> None:
        super().__init__(spec, cache, runtime)
        spec.check_ignored_columns()
        is_compared = bool(row_time_spec or spec.cutoff_time)
        self._checks_zones = is_compared and not zones.is_zone_declared(spec.time, row_time_spec)
        self._files = EventFiles.from_spec(spec, directory)
        self._table_sources = {name: open_table_sources(table, directory) for name, table in spec.tables.items()}

    @property
    def sources(self) -> list[Source]:
        """The opened files."""
        return self._files.sources

    @cached_property
    def cache_key(self) -> str:
        """The content key of the parsed log. The first access hashes the files, and refuses duplicates."""
        settings = self.spec.model_dump(mode="json", exclude={"file", "name", "lag"})
        digests = self._compute_digests()
        table_digests = [[source.compute_digest() for source in sources] for sources in self._table_sources.values()]
        return compute_content_key(compute_code_version(__name__), settings, digests, table_digests, self._checks_zones)

    def _compute_digests(self) -> list[str]:
        """Return the digest of each file. The labels and the features of one command share a pass over local files."""
        paths = [source.path for source in self.sources if source.path]
        if len(paths) < len(self.sources):
            return self._files.compute_digests()
        versions = [(str(path), (status := path.stat()).st_size, status.st_ctime_ns) for path in paths]
        key = compute_content_key(self.spec.digest, versions)
        known_digests = _digests_by_cache.setdefault(self.cache, {})
        if key not in known_digests:
            known_digests[key] = self._files.compute_digests()
        return known_digests[key]

    def require_columns(self, columns: Collection[str]) -> None:
        """Raise `UserError` if a file lacks one of the key `columns`, since its events would match no row."""
        self._files.require_columns(columns)

    def write_files(self, state: PackWriter, record_file: PackWriter) -> None:
        """Parse the files into `record_file` and `state`."""
        tables = {
            name: materialize_side_table(self.spec.tables[name], sources, self.cache, self.runtime)
            for name, sources in self._table_sources.items()
        }
        ingest_log(self._files, tables, self.runtime, state, record_file, checks_zones=self._checks_zones)
