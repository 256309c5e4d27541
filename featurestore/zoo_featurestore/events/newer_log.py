"""A newer version of a log that a model stores, parsed with the stored columns, codes and actions."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from zoo_featurestore.events import zones
from zoo_featurestore.events.ingestion import ingest_log
from zoo_featurestore.events.log import ParsedLog
from zoo_featurestore.events.log_schema import TABLES_PREFIX, EventCodebook
from zoo_featurestore.events.parsing import EventFiles, list_file_columns
from zoo_featurestore.events.queries import EventIndex
from zoo_featurestore.events.records import TIME
from zoo_featurestore.events.schema import EventsSpec
from zoo_featurestore.readers import locate
from zoo_featurestore.readers.source import Source
from zoo_featurestore.runtime.context import Runtime
from zoo_featurestore.storage.array_file import Pack, PackWriter
from zoo_featurestore.storage.cache import Cache, compute_code_version, compute_content_key

MIN_EXPORT_SHARE = 0.9  # of the stored events of a period, which a new export of that period repeats
START_TOLERANCE = 0.05  # of the stored log's duration, for a log whose longest gap is not recorded
MIN_HISTORY_SHARE = 0.1  # of the events that a constant rate would put in the first half of the stored log's period


class NewerLog(ParsedLog):
    """The events of `spec` in `inputs`, which are paths or in-memory tables, coded like the `stored` ones.

    `tables` are the states of the side tables to replace, by name. The others come from `stored`.
    """

    def __init__(
        self,
        spec: EventsSpec,
        inputs: Sequence[Any],
        stored: EventCodebook,
        tables: Mapping[str, Pack],
        cache: Cache,
        runtime: Runtime,
    ) -> None:
        super().__init__(spec, cache, runtime)
        self.stored_schema = stored.schema
        self._stored = stored
        self._replaced_tables = tables
        columns = list_file_columns(spec, stored.schema.columns)
        sources = [source for item in inputs for source in locate.open_sources(item, Path(), spec, columns)]
        for source in sources:
            source.get_column_indices(sorted(columns))
        self.files = EventFiles(spec, sources, stored.schema.columns, stored.schema.hidden_columns)

    @property
    def sources(self) -> list[Source]:
        """The opened inputs."""
        return self.files.sources

    @cached_property
    def cache_key(self) -> str:
        """The content key of the parsed log. The first access hashes the inputs, and refuses duplicates."""
        stored_files = [state.path.name for state in (self._stored.state, *self._replaced_tables.values())]
        settings = self.spec.model_dump(mode="json")
        return compute_content_key(compute_code_version(__name__), settings, self.files.compute_digests(), stored_files)

    def write_files(self, state: PackWriter, record_file: PackWriter) -> None:
        """Parse the inputs into `record_file` and `state`."""
        tables = {name: self._load_table(name) for name in self.spec.tables}
        stored_kinds = self._stored.schema.required_time_kinds
        ingest_log(
            self.files, tables, self.runtime, state, record_file, checks_zones=bool(stored_kinds), stored=self._stored
        )
        new_kinds = EventCodebook(state.open_unpublished()).schema.required_time_kinds
        zones.check_time_kinds(stored_kinds, new_kinds, self.files.sources[0].name)

    def _load_table(self, name: str) -> Pack:
        if name in self._replaced_tables:
            return self._replaced_tables[name]

        def copy_table(state: PackWriter) -> None:
            state.meta["matches_spellings"] = True
            state.update(self._stored.state.read_prefixed(f"{TABLES_PREFIX}{name}/"))

        key = compute_content_key("stored table", self._stored.state.path.name, name)
        return self.cache.get_or_build(key, copy_table, "state")[0]

    def repeats_index(self, index_state: Pack) -> bool:
        """Return whether this log starts no later than the stored `index_state`, and has about as many events in it."""
        stored = self._stored.schema
        event_count = sum(int((records[:, TIME] <= stored.last_time).sum()) for records in self.iter_records())
        has_as_many = event_count >= MIN_EXPORT_SHARE * EventIndex(index_state).key_starts[-1]
        return self.load_schema().first_time <= stored.first_time and bool(has_as_many)

    def has_full_history(self) -> bool:
        """Return whether this log starts when the stored one does, and not merely with a few misdated events."""
        stored = self._stored.schema
        schema = self.load_schema()
        stored_duration = stored.last_time - stored.first_time
        tolerance = START_TOLERANCE * stored_duration if stored.longest_gap is None else stored.longest_gap
        if schema.first_time > stored.first_time + tolerance:
            return False
        middle_time = stored.last_time - stored_duration // 2
        event_count = 0
        early_count = 0
        for records in self.iter_records():
            event_count += len(records)
            early_count += int((records[:, TIME] <= middle_time).sum())
        duration = max(schema.last_time, stored.last_time) - stored.first_time
        return early_count * duration >= MIN_HISTORY_SHARE * event_count * (middle_time - stored.first_time)
