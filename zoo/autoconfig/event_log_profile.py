"""Samples the event log of `[events.log]`, and writes its time column."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from zoo.autoconfig.column_types import ColumnProfile, profile_columns
from zoo.autoconfig.invalid_cells import check_times
from zoo.autoconfig.recipe_writer import KeyPath, RecipeBuilder
from zoo.autoconfig.sampling import Sample, draw_sample
from zoo.autoconfig.time_column import TimeColumn, parse_time_hint, write_time_table
from zoo_featurestore.events.schema import MAX_ACTIONS
from zoo_featurestore.readers import raw_batch
from zoo_featurestore.readers.schema import FileSpec
from zoo_featurestore.settings import normalize_name

LOG_PATH = ("events", "log")
_ACTION_WORDS = {"action", "event", "behavior", "behaviour", "activity", "interaction", "type"}


@dataclass(frozen=True)
class EventLogProfile:
    """A `sample` of a table with a `time`, the profiles of its `columns`, and the `ignored_names` among them."""

    sample: Sample
    columns: Mapping[str, ColumnProfile]
    time: TimeColumn
    ignored_names: frozenset[str]


def profile_event_log(
    builder: RecipeBuilder, expected: Collection[str], path: KeyPath = LOG_PATH, file_key: str = "file"
) -> EventLogProfile:
    """Profile the file under `file_key` of the table at `path` of `builder`, and write the format of its time.

    The `expected` column names identify the header.
    """
    table = builder.get_value(*path)
    spec = FileSpec.parse({key: table[key] for key in table.keys() & FileSpec.model_fields.keys()}, ".".join(path))
    assert spec.time
    sample = draw_sample(table[file_key], spec, {spec.time.column, *expected})
    sample.sources[0].get_column_indices([spec.time.column])
    time_hint = parse_time_hint(builder, path)
    columns = profile_columns(sample, lambda _: time_hint)
    event_time = write_time_table(builder, path, columns[spec.time.column])
    # `where` and `retime` may exclude or replace an invalid time, and `run` checks the remaining rows.
    if "where" not in table and "retime" not in table:
        check_times(path, sample, event_time, raw_batch.iter_raw_batches)
    ignored = table.get("ignore", ())
    ignored_names = frozenset(map(normalize_name, [ignored] if isinstance(ignored, str) else ignored))
    return EventLogProfile(sample, columns, event_time, ignored_names)


def is_action_column(column: ColumnProfile) -> bool:
    """Return whether `column` holds the type of each event, such as a view or a purchase."""
    return column.cardinality <= MAX_ACTIONS // 2 and not _ACTION_WORDS.isdisjoint(column.naming.words)
