"""The keys of `sort_by`. Groups are ordered by value, so their order does not depend on the order of the file."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from zoo_featurestore.columns.column import Column
from zoo_featurestore.dataset.split import Split
from zoo_featurestore.features.crosses import Crosses
from zoo_featurestore.features.rowwise import Block
from zoo_featurestore.features.segments import Segments
from zoo_featurestore.graph.store import FeatureStore

_PLAIN_DECIMAL = r"^-?(0|[1-9]\d{0,14})(\.\d+)?$"


def expand_sort_keys(names: Iterable[str], store: FeatureStore, split: Split) -> list[str]:
    """Return the columns of `names`, with each combination of columns replaced by its members.

    A combination's codes follow first appearance, while its members have values to sort by. The groups are the same.
    """
    expanded = []
    for name in store.load_columns(names, split):
        members = _find_members(name, store, split)
        expanded += expand_sort_keys(members, store, split) if members else [name]
    return list(dict.fromkeys(expanded))


def _find_members(name: str, store: FeatureStore, split: Split) -> list[str]:
    """Return the columns that the column `name` combines; none if it is not a combination."""
    feature_name = store.find_producer(name)
    if feature_name is None:
        return []
    feature = store.features[feature_name]
    suffix = name.removeprefix(f"{feature_name}_")
    if isinstance(feature, Block):
        return list(feature.of)
    if isinstance(feature, Segments):
        return [feature.by, suffix]
    if isinstance(feature, Crosses):
        return list(feature.read_crosses(store.load_state(feature_name, split))[suffix])
    return []


def rank_levels(column: Column) -> np.ndarray:
    """Return the int32 rank of each code of a categorical `column`, in the order of the levels' values.

    Plain decimal numbers come first, in numeric order, then all other texts by code point. The order of two levels does
    not depend on the other levels. A column without texts, such as bin numbers, is in the order of its codes.
    """
    dictionary = column.load_dictionary()
    if dictionary is None or dictionary.width:
        return np.arange(column.cardinality, dtype=np.int32)
    texts = dictionary.get_texts()
    numbers = pc.if_else(pc.match_substring_regex(texts, _PLAIN_DECIMAL), texts, None).cast(pa.float64())
    order = pc.sort_indices(
        pa.table({"number": numbers, "text": texts}), [("number", "ascending"), ("text", "ascending")]
    )
    ranks = np.empty(len(texts), np.int32)
    ranks[order.to_numpy()] = np.arange(len(texts), dtype=np.int32)
    return ranks
