"""Recognizes a table of snapshots: one row per entity and date, whose labels may cover overlapping windows."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from zoo.autoconfig.column_types import ColumnProfile
from zoo.autoconfig.recipe_writer import RecipeBuilder
from zoo.autoconfig.time_column import TimeColumn
from zoo_featurestore.durations import parse_duration
from zoo_featurestore.errors import UserError
from zoo_featurestore.readers.times import SECONDS_PER_DAY
from zoo_featurestore.settings import normalize_name

MIN_ENTITY_COUNT = 20
MIN_EXPECTED_COLLISIONS = 15  # so that their absence is not chance
MAX_COLLISION_RATIO = 0.02  # allows a few duplicate lines
MAX_PAIR_CANDIDATES = 32


def write_entity(
    builder: RecipeBuilder,
    columns: Sequence[ColumnProfile],
    row_time: TimeColumn | None,
    key_names: Collection[str],
    is_aggregated: bool,
) -> list[ColumnProfile]:
    """Write `data.entity` if the rows are snapshots with a horizon, and return those of `columns` that it lists.

    Refuses snapshots without `data.horizon`. `key_names` are the columns that the user has named as ids or keys.
    Rows that count trials, as `is_aggregated` says, are a report of past periods and not snapshots.
    """
    horizon = builder.get_value("data", "horizon")
    has_horizon = bool(horizon and parse_duration(horizon))
    if has_horizon and row_time is None:
        raise UserError("--horizon starts at the time of each row, and no column is evidently that. Give --time COL.")
    if declared := builder.get_value("data", "entity"):
        names = set(map(normalize_name, [declared] if isinstance(declared, str) else declared))
        return [column for column in columns if column.name in names]
    if row_time is None or is_aggregated or (horizon and not has_horizon) or builder.get_value("labels"):
        return []
    entity = _find_snapshot_entity(columns, row_time.seconds, key_names)
    names_text = " and ".join(repr(column.header) for column in entity)
    if entity and not horizon:
        raise UserError(
            f"The table has one row per {names_text} and date ({row_time.column.header!r}), so the labels of one "
            "entity may cover overlapping windows, which would leak into validation. Give the time that a label "
            "covers, like --horizon 60d. If each label is known on the date of its row, give --horizon 0d."
        )
    if entity:
        builder.set_value("data", "entity", value=[column.header for column in entity])
        builder.add_note("data", "entity", text=f"The rows are snapshots of {names_text}, which is not a feature.")
    return entity


def _find_snapshot_entity(
    columns: Sequence[ColumnProfile], row_seconds: np.ndarray, key_names: Collection[str]
) -> list[ColumnProfile]:
    """Return the one or two of `columns` whose values recur on several dates and never twice on one, if any do."""
    distinct_times, date_codes = np.unique(row_seconds, return_inverse=True)
    if len(np.unique(distinct_times // SECONDS_PER_DAY)) < len(distinct_times):
        return []  # rows at any time of day are events
    for entity in _iterate_candidates(columns, key_names):
        codes = np.zeros(len(date_codes), np.int64)
        for column in entity:
            codes = np.unique(codes * column.cardinality + column.codes, return_inverse=True)[1]
        if codes.max() >= MIN_ENTITY_COUNT and _is_unique_per_date(codes, date_codes):
            return entity
    return []


def _iterate_candidates(columns: Sequence[ColumnProfile], key_names: Collection[str]) -> Iterator[list[ColumnProfile]]:
    """Yield single columns, those named like an entity first, then pairs of an entity and another column."""
    categories = [column for column in columns if column.column_type == "level" and not column.is_missing.any()]
    entities = [column for column in categories if column.naming.is_entity or column.name in key_names]
    other_columns = [column for column in categories if column not in entities]
    yield from ([column] for column in (*entities, *other_columns))
    pairs = [[first, second] for first in entities for second in (*entities, *other_columns) if second is not first]
    yield from pairs[:MAX_PAIR_CANDIDATES]


def _count_pairs(codes: np.ndarray) -> int:
    counts = np.unique(codes, return_counts=True)[1]
    return int((counts * (counts - 1) // 2).sum())


def _is_unique_per_date(entity_codes: np.ndarray, date_codes: np.ndarray) -> bool:
    """Return whether far fewer pairs of rows share an entity and a date than if the two were independent."""
    same_date_probability = ((np.bincount(date_codes) / len(date_codes)) ** 2).sum()
    expected_count = _count_pairs(entity_codes) * same_date_probability
    collision_count = _count_pairs(entity_codes * (date_codes.max() + 1) + date_codes)
    return bool(expected_count >= MIN_EXPECTED_COLLISIONS and collision_count <= MAX_COLLISION_RATIO * expected_count)
