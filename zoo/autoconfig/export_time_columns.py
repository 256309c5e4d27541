"""Finds the columns of an entity table that were computed from the log's events, and so leak into past snapshots.

A table without dates holds each value as of its export. The sampled log is cut at its median time. A column that
explains the entities' later activity, beyond what their earlier events do, is taken to have been written after it.
"""

import numpy as np
import pyarrow.compute as pc

from zoo.autoconfig.column_types import ColumnProfile
from zoo.autoconfig.event_log_profile import EventLogProfile
from zoo.autoconfig.side_tables import SideTableProfile
from zoo_featurestore.columns.dictionary import Dictionary
from zoo_featurestore.readers.cells import read_texts
from zoo_featurestore.readers.level_matching import LevelMatcher

MIN_ENTITIES = 30
MIN_EXPLAINED_SHARE = 0.05  # of the variance that the earlier events leave unexplained
MAX_LEVELS = 12
_MIN_CHI_SQUARE_DEVIATIONS = 5


def find_export_time_columns(table: SideTableProfile, log: EventLogProfile) -> set[str]:
    """Return the columns of `table` that reveal the later events of its first key in `log`."""
    key = table.option.key[0]
    if key not in log.columns:
        return set()
    entities = Dictionary()
    entities_by_line = entities.add(read_texts(table.sample.columns[key]))
    event_entities = LevelMatcher(entities, match_nulls=False).find(log.columns[key].texts)
    is_matched = (event_entities >= 0) & ~np.isnan(log.time.seconds)
    if not is_matched.any():
        return set()
    times = log.time.seconds[is_matched]
    event_entities = event_entities[is_matched]
    is_earlier = times < np.median(times)
    earlier = _summarize_events(event_entities[is_earlier], times[is_earlier], len(entities))[entities_by_line]
    later = _summarize_events(event_entities[~is_earlier], times[~is_earlier], len(entities))[entities_by_line]
    lines = np.flatnonzero(earlier[:, 0])
    if len(lines) < MIN_ENTITIES:
        return set()
    controls = np.column_stack([np.ones(len(lines)), earlier[lines], *map(_compute_ranks, earlier[lines].T)])
    activity = np.column_stack([_compute_ranks(values) for values in later[lines].T])
    baseline = _sum_squared_residuals(controls, activity)
    names = set()
    for name, column in table.columns.items():
        inputs = _encode_column(column, lines)
        residuals = _sum_squared_residuals(np.column_stack([controls, inputs]), activity)
        share = ((baseline - residuals) / baseline.clip(1e-9)).max()
        chance_share = (inputs.shape[1] + _MIN_CHI_SQUARE_DEVIATIONS * np.sqrt(2 * inputs.shape[1])) / len(lines)
        if share > max(MIN_EXPLAINED_SHARE, chance_share):
            names.add(name)
    return names


def _summarize_events(entities: np.ndarray, times: np.ndarray, entity_count: int) -> np.ndarray:
    """Return (entities, 3): the logarithm of the event count plus 1, and the scaled last and first time; 0 if none."""
    summary = np.zeros((entity_count, 3))
    summary[:, 0] = np.log1p(np.bincount(entities, minlength=entity_count))
    if len(times):
        scaled_times = (times - times.min() + 1) / (np.ptp(times) + 2)
        np.maximum.at(summary[:, 1], entities, scaled_times)
        np.maximum.at(summary[:, 2], entities, 1 - scaled_times)
    return summary


def _compute_ranks(values: np.ndarray) -> np.ndarray:
    return pc.rank_quantile(values).to_numpy()


def _encode_column(column: ColumnProfile, lines: np.ndarray) -> np.ndarray:
    """Return the regressors of `column` on `lines`: its rank and missing flag, or flags of its most frequent levels."""
    if column.numbers is not None and (column.column_type == "number" or column.cardinality > MAX_LEVELS):
        return np.column_stack([_compute_ranks(np.nan_to_num(column.numbers[lines])), column.is_missing[lines]])
    codes = column.codes[lines]
    return codes[:, None] == np.bincount(codes).argsort(kind="stable")[-MAX_LEVELS:]


def _sum_squared_residuals(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    coefficients = np.linalg.lstsq(inputs, targets)[0]
    return np.square(targets - inputs @ coefficients).sum(axis=0)
